//! Lays a program out for tensor cores, where a product's axis is several axes in one, as a convolution's is.
//!
//! Rings fetch runs of consecutive elements. So the part of the axis that both operands have as an axis of their own
//! goes innermost, in the sum and in memory. What is computed from such a tensor keeps its layout.

use crate::digits::Dependence;
use crate::{Variant, readers, volume};
use rustc_hash::FxHashMap;
use superopt_ir::derivation::{Chain, Context, Step};
use superopt_ir::dtype::DType;
use superopt_ir::fusion::Product;
use superopt_ir::halo::Halo;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::law::Law;
use superopt_ir::layout::Layout;
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// The shortest run that fills a matrix instruction's depth.
const SHORTEST_RUN: u64 = 16;
/// One that fills a swizzled row.
const WIDEST_RUN: u64 = 64;
/// The elements of a thread's widest load.
const LONGEST_VECTOR: u64 = 8;
/// In elements. No card would hold more.
const LARGEST_GATHERED: u64 = 1 << 35;

struct Arranger<'a> {
    base: &'a Program,
    readers: Vec<u32>,
    program: Program,
    /// For each tensor that has to have some axis innermost, that one.
    innermost: FxHashMap<TensorId, usize>,
    copies: FxHashMap<(TensorId, usize), TensorId>,
}

/// What becomes of a product whose runs are too short for rings.
#[derive(Clone, Copy, PartialEq)]
pub enum FewChannels {
    /// They are padded to a vector, which a thread loads for each tap.
    Padded,
    /// They are gathered with their taps into a matrix.
    Gathered,
}

/// The variant with such products turned, if it has any that its own chains leave as they are written.
pub fn laid_out(context: &mut Context, base: &Variant, few: FewChannels) -> Option<Variant> {
    let (mut derivation, written) = (base.derivation.clone(), &base.program);
    let program = Program { definitions: Vec::new(), ..written.clone() };
    let mut arranger = Arranger {
        base: written,
        readers: readers(written),
        program,
        innermost: FxHashMap::default(),
        copies: FxHashMap::default(),
    };
    let mut turned = Vec::new();
    for definition in &written.definitions {
        let is_as_written = derivation.chains.iter().all(|chain| chain.tensor != definition.tensor);
        let original = context.definition(definition.tensor).filter(|_| is_as_written);
        let mut definition = definition.clone();
        if let Some(original) = original
            && let Some((by, dimensions)) = turn_of(&context.terms, original.body)
            && let step = Step::at_root(Law::Turn(by))
            && let Some(body) = context.try_step(original.body, &step, &[])
        {
            let body = arranger.program.terms.import(&context.terms, body);
            definition.body = arranger.with_innermost(body, dimensions)?;
            derivation.chains.push(Chain { tensor: definition.tensor, steps: vec![step] });
            turned.push(definition.tensor);
        } else if let Some(original) = original
            && few == FewChannels::Padded
            && let Some((steps, dimensions)) = padding(&context.terms, original.body)
            && let Ok(&[.., body]) = context.follow(original.body, &steps, &[]).as_deref()
        {
            let body = arranger.program.terms.import(&context.terms, body);
            definition.body = arranger.with_padded_operands(body, dimensions)?;
            derivation.chains.push(Chain { tensor: definition.tensor, steps });
            turned.push(definition.tensor);
        } else if let Some(original) = original
            && let Some(steps) = gathering(&context.terms, original.body, context.program)
            && let Ok(&[.., body]) = context.follow(original.body, &steps, &[]).as_deref()
        {
            let body = arranger.program.terms.import(&context.terms, body);
            definition.body = arranger.with_gathered_operands(definition.tensor, body)?;
            derivation.chains.push(Chain { tensor: definition.tensor, steps });
            turned.push(definition.tensor);
        } else if let Some(dimensions) =
            channels_of_depthwise(&written.terms, definition.body).filter(|_| original.is_some())
        {
            definition.body = arranger.with_innermost(definition.body, dimensions)?;
            turned.push(definition.tensor);
        } else {
            arranger.keep_flattened(definition.body);
        }
        arranger.program.definitions.push(definition);
    }
    turned.first()?;
    derivation.layouts = arranger.layouts(&turned);
    for Definition { tensor, body, .. } in &mut arranger.program.definitions {
        let is_as_written = !turned.contains(tensor) && derivation.chains.iter().all(|chain| chain.tensor != *tensor);
        if let Some(original) = context.definition(*tensor).filter(|_| is_as_written)
            && let Some(by) = turn_to_follow(&context.terms, original.body, &derivation.layouts)
            && let step = Step::at_root(Law::Turn(by))
            && let Some(result) = context.try_step(original.body, &step, &[])
        {
            *body = arranger.program.terms.import(&context.terms, result);
            derivation.chains.push(Chain { tensor: *tensor, steps: vec![step] });
        }
    }
    let program = arranger.program.with_layouts(&derivation.layouts)?;
    let how = if few == FewChannels::Gathered { "gathered" } else { "laid out" };
    Some(Variant { label: format!("{}, {how}", base.label), program, derivation })
}

/// The first of a term's reads that have most axes.
fn main_read(terms: &Terms, term: TermId) -> Option<&Term> {
    let reads = terms.reachable([term]).into_iter().filter(|&part| matches!(terms[part], Term::Read(..)));
    Some(&terms[reads.max_by_key(|&read| (terms.free(read).len(), std::cmp::Reverse(read)))?])
}

/// The divisor of a reduction's top digit, if a tensor that it reads now has that digit innermost.
fn turn_to_follow(terms: &Terms, body: TermId, layouts: &[Layout]) -> Option<u64> {
    let Term::Reduce(_, axis, _) = terms[body] else { return None };
    terms.reachable([body]).into_iter().find_map(|part| {
        let Term::Read(tensor, indices, _) = &terms[part] else { return None };
        top_divisor(&indices[*layouts.iter().find(|own| own.tensor == *tensor)?.order.last()?], axis)
    })
}

/// The divisor, if an index has an axis only as its quotient.
fn top_divisor(index: &Index, axis: Axis) -> Option<u64> {
    let mut parts = index.parts().iter().filter(|(atom, _)| Index::from(atom.clone()).mentions(axis));
    match (parts.next(), parts.next()) {
        (Some((Atom::Div(inner, by), 1)), None) if inner.as_axis() == Some(axis) => Some(*by as u64),
        _ => None,
    }
}

/// As `top_digit`, if that digit's runs are whole instructions.
fn turn_of(terms: &Terms, body: TermId) -> Option<(u64, [usize; 2])> {
    let extent = terms[body].binder()?.extent;
    top_digit(terms, body).filter(|(by, _)| extent.is_multiple_of(by * SHORTEST_RUN))
}

/// Where each operand of a window's product has the channels, if those are many and none is summed over.
fn channels_of_depthwise(terms: &Terms, body: TermId) -> Option<[usize; 2]> {
    let [Term::Read(_, left, _), Term::Read(_, right, _)] = Product::of(terms, body)?.operands.map(|own| &terms[own])
    else {
        return None;
    };
    let is_channels = |index: &Index| {
        index.as_axis().is_some_and(|axis| axis.extent >= SHORTEST_RUN && terms.free(body).contains(&axis))
    };
    let shared =
        |(at, index): (usize, &Index)| Some([at, right.iter().position(|own| own == index && is_channels(own))?]);
    left.iter().enumerate().find_map(shared).filter(|_| left.iter().any(|index| !Halo::all_in(index).is_empty()))
}

/// The steps that make a window's channels a whole vector and innermost, and where each operand has them.
fn padding(terms: &Terms, body: TermId) -> Option<(Vec<Step>, [usize; 2])> {
    let ((by, dimensions), Product { axis, dtype, operands }) = (top_digit(terms, body)?, Product::of(terms, body)?);
    let channels = axis.extent / by;
    let padded = channels.next_multiple_of(channels.next_power_of_two().min(LONGEST_VECTOR));
    let has_groups = terms[operands[0]].indices()[dimensions[0]].parts().len() > 1;
    let laws = (padded > channels).then_some(Law::Extend(padded * by)).into_iter().chain([Law::Turn(by)]);
    (dtype.is_half()
        && axis.extent >= SHORTEST_RUN
        && axis.extent.is_multiple_of(by)
        && (padded == channels || !has_groups))
        .then(|| (laws.map(Step::at_root).collect(), dimensions))
}

/// The steps for a window of few channels, whose operands are gathered into matrices. The sum follows the order in which
/// the left one lies.
fn gathering(terms: &Terms, body: TermId, program: &Program) -> Option<Vec<Step>> {
    let ((by, [channels, _]), Product { axis, dtype, operands }) = (top_digit(terms, body)?, Product::of(terms, body)?);
    let is_last = |(tensor, at): (TensorId, usize)| program.tensor(tensor).shape[at + 1..].iter().all(|&own| own == 1);
    let Term::Read(source, ..) = terms[operands[0]] else { return None };
    let laws = is_last((source, channels)).then_some(Law::Turn(by)).into_iter();
    let laws = laws.chain([Law::Extend(axis.extent.next_multiple_of(SHORTEST_RUN))]);
    let is_shared = |own: &Axis| *own != axis && terms.free(operands[1]).contains(own);
    let is_matrix = !terms.free(operands[0]).iter().any(is_shared) && volume(terms, operands[0]) <= LARGEST_GATHERED;
    (dtype.is_half() && axis.extent >= SHORTEST_RUN && is_matrix).then(|| laws.map(Step::at_root).collect())
}

/// The divisor that gives the top digit of a matrix product's axis, and where each operand has that digit by itself.
fn top_digit(terms: &Terms, body: TermId) -> Option<(u64, [usize; 2])> {
    let Product { axis, operands, .. } = Product::of(terms, body)?;
    let [left, right] = operands.map(|operand| {
        let indices = if let Term::Read(_, indices, _) = &terms[operand] { &indices[..] } else { &[] };
        indices.iter().enumerate().find_map(|(at, index)| Some((top_divisor(index, axis)?, at)))
    });
    let ((by, first), (other, second)) = (left?, right?);
    // With groups, the left operand has a quotient of the right one's axis.
    let [left, right] = operands.map(|operand| Dependence::default().of(terms, operand));
    let both_are_reused = left.with(&right).volume() > left.volume().max(right.volume());
    (by == other && both_are_reused).then_some((by, [first, second]))
}

impl Arranger<'_> {
    /// A product whose operands are read from tensors that have these axes innermost.
    fn with_innermost(&mut self, body: TermId, dimensions: [usize; 2]) -> Option<TermId> {
        let mut replacements = FxHashMap::default();
        let Product { operands, dtype, .. } = Product::of(&self.program.terms, body)?;
        for (operand, axis) in operands.into_iter().zip(dimensions) {
            let Term::Read(tensor, indices, kind) = self.program.terms[operand].clone() else { return None };
            // Tensor cores also take an operand that runs along its rows or columns, which spares it a copy.
            let is_long =
                |own: Axis| own.extent.is_multiple_of(WIDEST_RUN) && self.program.terms.free(body).contains(&own);
            let given = self.given_innermost(tensor).filter(|&at| indices[at].as_axis().is_some_and(is_long));
            let tensor = self.having_innermost(tensor, given.filter(|_| dtype.is_half()).unwrap_or(axis), dtype);
            replacements.insert(operand, self.program.terms.add(Term::Read(tensor, indices, kind)));
        }
        Some(self.program.terms.replace(body, &replacements))
    }

    /// An operand that a product flattens, as a classifier does its features, must run as the other operand does.
    fn keep_flattened(&mut self, body: TermId) {
        let Some(Product { axis, operands, .. }) = Product::of(&self.program.terms, body) else { return };
        for operand in operands {
            if let Term::Read(tensor, indices, _) = &self.program.terms[operand]
                && Index::flatten(indices, &self.program.tensor(*tensor).shape).stride(axis) == Some(1)
                && indices.iter().filter(|index| index.mentions(axis)).count() > 1
            {
                self.innermost.entry(*tensor).or_insert(indices.len() - 1);
            }
        }
    }

    /// The axis that a tensor has innermost, or would have if it lay as the tensor that it is mainly made from.
    fn given_innermost(&self, tensor: TensorId) -> Option<usize> {
        let (mut current, mut way) = (tensor, Vec::new());
        while !self.is_fixed(current) && !self.innermost.contains_key(&current) {
            let definition = self.program.definitions.iter().rfind(|own| own.tensor == current)?;
            let Term::Read(source, indices, _) = main_read(&self.program.terms, definition.body)? else { return None };
            way.push((&definition.axes, indices));
            current = *source;
        }
        let last = self.program.tensor(current).shape.iter().rposition(|&extent| extent > 1);
        let follow = |at: usize, (axes, indices): (&Vec<Axis>, &Vec<Index>)| {
            axes.iter().position(|&axis| indices[at].as_axis() == Some(axis))
        };
        way.into_iter().rev().try_fold(self.innermost.get(&current).copied().or(last)?, follow)
    }

    /// A product whose operands are read from tensors of its type, which have these axes innermost and hold all zeros.
    fn with_padded_operands(&mut self, body: TermId, dimensions: [usize; 2]) -> Option<TermId> {
        let (Product { operands, dtype, .. }, mut replacements) =
            (Product::of(&self.program.terms, body)?, FxHashMap::default());
        for (operand, innermost) in operands.into_iter().zip(dimensions).rev() {
            let terms = &mut self.program.terms;
            let is_extended = matches!(terms[operand], Term::Map(Func::Select, _));
            let read = if is_extended { terms[operand].arguments()[1] } else { operand };
            let Term::Read(tensor, mut indices, kind) = terms[read].clone() else { return None };
            let Tensor { mut shape, dtype: own, .. } = self.program.tensor(tensor).clone();
            let channels = shape[innermost] as i64;
            let stored = if is_extended || own != dtype {
                if is_extended {
                    let [(Atom::Mod(padded, _), 1)] = indices[innermost].parts() else { return None };
                    shape[innermost] = padded.range().1 as u64 + 1;
                    indices[innermost] = (**padded).clone();
                }
                let (axes, terms) = (Axis::of_shape(&shape), &mut self.program.terms);
                let mut at = Vec::from_iter(axes.iter().map(|&axis| Index::from(axis)));
                let is_channel = terms.add(Term::Test(Index::from(channels - 1) - axes[innermost]));
                at[innermost] = at[innermost].modulo(channels);
                let (value, zero) = (terms.add(Term::Read(tensor, at, kind)), terms.real(0.0));
                let value = terms.map(Func::Select, &[is_channel, value, zero]);
                let copy = self.define((tensor, "copy"), (axes, value), innermost, self.program.definitions.len());
                self.program.tensors[copy.0 as usize].dtype = dtype;
                copy
            } else {
                self.having_innermost(tensor, innermost, dtype)
            };
            replacements.insert(operand, self.program.terms.add(Term::Read(stored, indices, kind)));
        }
        Some(self.program.terms.replace(body, &replacements))
    }

    /// A product whose operands are stored, with the contracted axis innermost.
    fn with_gathered_operands(&mut self, owner: TensorId, body: TermId) -> Option<TermId> {
        let (Product { operands, dtype, .. }, mut replacements) =
            (Product::of(&self.program.terms, body)?, FxHashMap::default());
        for operand in operands.into_iter().rev() {
            let terms = &mut self.program.terms;
            let from = terms.free(operand).to_vec();
            let axes = Axis::of_shape(&Vec::from_iter(from.iter().map(|axis| axis.extent)));
            let value = terms
                .substitute(operand, &Vec::from_iter(from.iter().zip(&axes).map(|(&from, &to)| (from, to.into()))));
            let tensor = self.define((owner, "operand"), (axes, value), from.len() - 1, self.program.definitions.len());
            self.program.tensors[tensor.0 as usize].dtype = dtype;
            let read = Term::Read(tensor, from.into_iter().map(Index::from).collect(), dtype.kind());
            replacements.insert(operand, self.program.terms.add(read));
        }
        Some(self.program.terms.replace(body, &replacements))
    }

    /// For a product of `dtype`: the tensor, if it has or may have that axis innermost, and otherwise a copy.
    fn having_innermost(&mut self, tensor: TensorId, axis: usize, dtype: DType) -> TensorId {
        let is_fixed = self.is_fixed(tensor);
        if is_fixed && self.program.tensor(tensor).shape[axis + 1..].iter().all(|&extent| extent == 1) {
            return tensor;
        }
        if !is_fixed && *self.innermost.entry(tensor).or_insert(axis) == axis {
            // What only this product reads is rounded to its type anyway, and its rings hold no other.
            if let Some(inside) = self.cut_inside_of_border(tensor, axis)
                && self.readers.get(tensor.0 as usize) == Some(&1)
            {
                self.program.tensors[inside.0 as usize].dtype = dtype;
            }
            return tensor;
        }
        if let Some(&copy) = self.copies.get(&(tensor, axis)) {
            return copy;
        }
        let (axes, kind) =
            (Axis::of_shape(&self.program.tensor(tensor).shape), self.program.tensor(tensor).dtype.kind());
        let body = self.program.terms.add(Term::Read(tensor, axes.iter().map(|&own| own.into()).collect(), kind));
        let copy = self.define((tensor, "copy"), (axes, body), axis, self.program.definitions.len());
        self.copies.insert((tensor, axis), copy);
        copy
    }

    fn define(
        &mut self,
        like: (TensorId, &str),
        (axes, body): (Vec<Axis>, TermId),
        innermost: usize,
        at: usize,
    ) -> TensorId {
        let Tensor { name, dtype, .. } = self.program.tensor(like.0).clone();
        let (tensor, shape) =
            (TensorId(self.program.tensors.len() as u32), axes.iter().map(|axis| axis.extent).collect());
        self.program.tensors.push(Tensor::new(format!("{name}.{}", like.1), shape, dtype));
        self.program.definitions.insert(at, Definition { tensor, axes, body });
        self.innermost.insert(tensor, innermost);
        tensor
    }

    /// A ring adds a border of zeros itself. So what lies inside one gets a definition, which its producer can store.
    fn cut_inside_of_border(&mut self, tensor: TensorId, innermost: usize) -> Option<TensorId> {
        let position = self.program.definitions.iter().position(|own| own.tensor == tensor)?;
        let (Definition { axes, body, .. }, terms) =
            (self.program.definitions[position].clone(), &mut self.program.terms);
        let Term::Map(Func::Select, args) = terms[body].clone() else { return None };
        let parts = terms.reachable([args[1]]);
        // Inside the border, each padded axis occurs only as one remainder.
        let mut places = Vec::from_iter(axes.iter().map(|&axis| Index::from(axis)));
        for index in parts.iter().flat_map(|&part| terms[part].indices()) {
            index.walk(&mut |atom| {
                if let Atom::Mod(inner, _) = atom
                    && inner.constant() != 0
                    && let Some(at) = axes.iter().position(|&axis| (**inner).clone() - inner.constant() == axis.into())
                {
                    places[at] = atom.clone().into();
                }
            });
        }
        let inside = Axis::of_shape(&Vec::from_iter(places.iter().map(|place| place.range().1 as u64 + 1)));
        let shifted = |(at, place): (usize, &Index)| match place.parts() {
            [(Atom::Mod(inner, _), _)] => (axes[at], Index::from(inside[at]) - inner.constant()),
            _ => (axes[at], inside[at].into()),
        };
        let value = terms.substitute(args[1], &Vec::from_iter(places.iter().enumerate().map(shifted)));
        let back = terms.substitute(value, &Vec::from_iter(inside.iter().copied().zip(places.clone())));
        if back != args[1] || matches!(terms[value], Term::Const(_)) || inside == axes {
            return None;
        }
        let kind = terms.kind(value);
        if let Term::Read(source, at, _) = terms[value].clone()
            && self.can_serve(source, &at, inside[innermost])
        {
            return None;
        }
        let cut = self.define((tensor, "inside"), (inside, value), innermost, position);
        let read = self.program.terms.add(Term::Read(cut, places, kind));
        self.program.definitions[position + 1].body = self.program.terms.map(Func::Select, &[args[0], read, args[2]]);
        Some(cut)
    }

    /// Whether a read runs along an axis, or does once its tensor is laid out so.
    fn can_serve(&mut self, tensor: TensorId, at: &[Index], along: Axis) -> bool {
        if self.is_fixed(tensor) {
            return Index::flatten(at, &self.program.tensor(tensor).shape).stride(along) == Some(1);
        }
        let axis = at.iter().position(|index| index.as_axis() == Some(along));
        axis.is_some_and(|axis| *self.innermost.entry(tensor).or_insert(axis) == axis)
    }

    fn is_fixed(&self, tensor: TensorId) -> bool {
        self.base.inputs.contains(&tensor) || self.base.outputs.contains(&tensor)
    }

    fn layouts(&self, turned: &[TensorId]) -> Vec<Layout> {
        let (mut layouts, mut chosen) = (Vec::<Layout>::new(), FxHashMap::<TensorId, usize>::default());
        for definition @ Definition { tensor, axes, .. } in &self.program.definitions {
            let mut order = Vec::from_iter(0..axes.len());
            if let Some(innermost) = self.innermost.get(tensor) {
                order.sort_by_key(|axis| axis == innermost);
            } else if let Some(strides) =
                self.strides_to_follow(definition, |own| chosen.get(&own).map(|&at| &layouts[at]), turned)
            {
                order.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
            }
            if !order.is_sorted() && !self.base.outputs.contains(tensor) {
                chosen.insert(*tensor, layouts.len());
                layouts.push(Layout { tensor: *tensor, order });
            }
        }
        layouts
    }

    /// The stride of each of a definition's axes in the read that has most of them, if that tensor is laid out anew or
    /// by the caller, or the definition is turned. An axis that the read lacks takes the place of the reduced one.
    fn strides_to_follow<'l>(
        &self,
        Definition { tensor, axes, body }: &Definition,
        layout_of: impl Fn(TensorId) -> Option<&'l Layout>,
        turned: &[TensorId],
    ) -> Option<Vec<i64>> {
        let terms = &self.program.terms;
        let Term::Read(source, indices, _) = main_read(terms, *body)? else { return None };
        let (shape, is_pointwise) = (&self.program.tensor(*source).shape, terms[*body].binder().is_none());
        let offset = match layout_of(*source) {
            Some(layout) => Index::flatten(&layout.arrange(indices), &layout.arrange(shape)),
            None if turned.contains(tensor) || (self.is_fixed(*source) && is_pointwise) => {
                Index::flatten(indices, shape)
            }
            None => return None,
        };
        let stride = |axis: Axis| {
            let at = |step: i64| offset.evaluate(&mut |atom| if *atom == Atom::Axis(axis) { step } else { 0 });
            Some((at(1) - at(0)).abs()).filter(|&stride| stride > 0 && axis.extent > 1)
        };
        let reduced = terms[*body].binder().and_then(stride).unwrap_or(i64::MAX);
        Some(
            axes.iter().map(|&axis| stride(axis).unwrap_or(if axis.extent > 1 { reduced } else { i64::MAX })).collect(),
        )
    }
}
