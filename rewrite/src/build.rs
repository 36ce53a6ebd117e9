//! Builds a variant: follows each chain, and cuts the term that it ends in back into definitions of the front end's form.

use crate::digits::{Dependence, Digit};
use crate::tensors_read;
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::derivation::{Context, Derivation, Step};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::fusion::Product;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::normalise::inline_all;
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::rule::Rule;
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// The variant that a derivation leads to. It is the checker's job to confirm that.
pub fn apply(program: &Program, derivation: &Derivation, rules: &[Rule]) -> Result<Program, String> {
    if derivation.chains.is_empty() {
        Ok(program.clone())
    } else {
        build(&mut Context::new(program), derivation, rules)
    }
}

/// The program whose only output is `term`, over the axes of `output`. `terms` extends the program's own.
pub fn cut(program: &Program, terms: &mut Terms, output: &Definition, term: TermId) -> Program {
    let mut cutter = Cutter::new(program);
    cutter.define(terms, output, (&[], term));
    cutter.finish(terms)
}

pub(crate) fn build(context: &mut Context, derivation: &Derivation, rules: &[Rule]) -> Result<Program, String> {
    let program = context.program;
    let chains: FxHashMap<TensorId, _> = derivation.chains.iter().map(|chain| (chain.tensor, &chain.steps)).collect();
    let mut cutter = Cutter::new(program);
    for definition in &program.definitions {
        let Some(steps) = chains.get(&definition.tensor) else {
            cutter.definitions.push(definition.clone());
            continue;
        };
        let chain = context.follow(definition.body, steps, rules).map_err(|(at, fault)| {
            format!("step {} ({}) for {:?}: {fault}", at + 1, steps[at].by, program.tensor(definition.tensor).name)
        })?;
        cutter.define(&mut context.terms, definition, (steps, chain[steps.len()]));
    }
    Ok(cutter.finish(&context.terms))
}

/// Whether `term` cuts into well-formed definitions that unfold to it again, and none of them is larger than
/// the definition's own tensor or than `largest`.
pub(crate) fn can_cut(
    context: &mut Context,
    definition: &Definition,
    (steps, term): (&[Step], TermId),
    largest: u64,
) -> bool {
    let (program, terms) = (context.program, &mut context.terms);
    let mut cutter = Cutter::new(program);
    cutter.define(terms, definition, (steps, term));
    let largest = largest.max(program.tensor(definition.tensor).elements());
    let fits = |tensor: &Tensor| tensor.shape.iter().fold(1, |n: u64, &extent| n.saturating_mul(extent)) <= largest;
    let Some((own, new)) = cutter.definitions.split_last() else { return false };
    let unfolded = new.iter().rev().fold(own.body, |body, d| inline_all(terms, body, |t| (t == d.tensor).then_some(d)));
    cutter.tensors.iter().all(fits)
        && has_only_whole_products(terms, term)
        && terms.with_standard_binders(unfolded) == terms.with_standard_binders(term)
}

/// Whether `Fit` occurs only as in `Sum(Fit(a) * Fit(b))`.
pub(crate) fn has_only_whole_products(terms: &Terms, term: TermId) -> bool {
    let (mut open, mut seen) = (vec![term], FxHashSet::default());
    while let Some(part) = open.pop() {
        if matches!(terms[part], Term::Map(Func::Fit(_), _)) {
            return false;
        }
        let below = Product::of(terms, part).map_or_else(|| terms[part].operands(), |own| own.operands.to_vec());
        open.extend(below.into_iter().filter(|&own| seen.insert(own)));
    }
    true
}

struct Cutter<'a> {
    program: &'a Program,
    /// The new ones, which are numbered after the program's.
    tensors: Vec<Tensor>,
    definitions: Vec<Definition>,
    /// So that products which shared an operand still do.
    known: FxHashMap<(Vec<Axis>, TermId, DType), TensorId>,
    /// Whether laws made the term at hand, which then has nothing of the front end's cuts and layouts left to keep.
    is_restructured: bool,
}

impl<'a> Cutter<'a> {
    fn new(program: &'a Program) -> Self {
        Cutter {
            program,
            tensors: Vec::new(),
            definitions: Vec::new(),
            known: FxHashMap::default(),
            is_restructured: false,
        }
    }

    fn define(&mut self, terms: &mut Terms, owner: &Definition, (steps, term): (&[Step], TermId)) {
        self.is_restructured = steps.iter().any(Step::is_law);
        let body = self.cut_below(terms, owner, term);
        let body = rename(terms, body, &owner.axes, &owner.axes);
        self.definitions.push(Definition { body, ..owner.clone() });
    }

    /// `term` with every reduction below it, and every computed operand of a product, replaced by a read.
    fn cut_below(&mut self, terms: &mut Terms, owner: &Definition, term: TermId) -> TermId {
        let own_reads = tensors_read(terms, owner.body);
        let mut done: FxHashMap<TermId, TermId> = FxHashMap::default();
        let mut operand_types = FxHashMap::default();
        let parts = terms.reachable([term]);
        for &part in &parts {
            if let Term::Map(Func::Fit(dtype), args) = &terms[part] {
                operand_types.insert(args[0], *dtype);
            }
        }
        for part in parts {
            let mut result = terms.add(terms[part].rebuilt(|operand| done[&operand], |_| None));
            let operand_type = operand_types.get(&part).copied();
            // What the front end left inside a product, such as dequantising, stays there.
            let was_inside =
                || !self.is_restructured && tensors_read(terms, result).iter().all(|tensor| own_reads.contains(tensor));
            match (&terms[result], operand_type) {
                _ if part == term => {}
                (Term::Reduce(..), _) => result = self.name(terms, owner, result, ("inner", operand_type)),
                (Term::Scan(_), _) => result = self.name(terms, owner, result, ("state", operand_type)),
                (gather @ Term::Read(..), Some(_)) if self.is_restructured && !gather.operands().is_empty() => {
                    result = self.name(terms, owner, result, ("operand", operand_type));
                }
                (Term::Map(..), Some(_)) if !was_inside() && !is_widened_read(terms, result) => {
                    result = self.name(terms, owner, result, ("operand", operand_type));
                }
                _ => {}
            }
            done.insert(part, result);
        }
        done[&term]
    }

    /// Defines a tensor for `term`, and reads it.
    fn name(&mut self, terms: &mut Terms, owner: &Definition, term: TermId, role: (&str, Option<DType>)) -> TermId {
        let free = terms.free(term).to_vec();
        let fills_owner = owner.axes.iter().filter(|axis| axis.extent != 1).eq(&free);
        let over = if fills_owner { owner.axes.clone() } else { free };
        let mut axes: Vec<Axis> = (0..).zip(&over).map(|(name, axis)| Axis { name, ..*axis }).collect();
        let (mut body, mut indices) = (rename(terms, term, &over, &axes), over.iter().map(|&a| a.into()).collect());
        if self.is_restructured
            && let by_digits = self.over_digits(terms, term)
            && (!fills_owner || elements(&by_digits.0) < elements(&axes))
        {
            (axes, body, indices) = by_digits;
        }
        if let Some(by_index) = over_indices(terms, term)
            && elements(&by_index.0) <= elements(&axes)
        {
            (axes, body, indices) = by_index;
        }
        let kind = terms.kind(term);
        let dtype = role.1.unwrap_or(if kind == Kind::Real { DType::F32 } else { DType::I64 });
        let next = TensorId((self.program.tensors.len() + self.tensors.len()) as u32);
        let tensor = *self.known.entry((axes.clone(), body, dtype)).or_insert(next);
        if tensor == next {
            let mut name = format!("{}.{}", self.program.tensor(owner.tensor).name, role.0);
            if let earlier @ 1.. =
                self.tensors.iter().filter(|own| self.is_restructured && own.name.starts_with(&name)).count()
            {
                name = format!("{name}{}", earlier + 1);
            }
            self.tensors.push(Tensor::new(name, axes.iter().map(|a| a.extent).collect(), dtype));
            self.definitions.push(Definition { tensor, axes, body });
        }
        terms.add(Term::Read(tensor, indices, kind))
    }

    /// A term as a definition with one axis for each digit that it depends on, and those digits as indices. They are in
    /// the order of their strides in the largest tensor that it reads along them.
    fn over_digits(&self, terms: &mut Terms, term: TermId) -> (Vec<Axis>, TermId, Vec<Index>) {
        let mut digits = Dependence::default().of(terms, term).0;
        let tensor = |id: TensorId| self.program.tensors.iter().chain(&self.tensors).nth(id.0 as usize);
        let read = |part: TermId| match &terms[part] {
            Term::Read(id, at, _) => tensor(*id).map(|own| (own.elements(), Index::flatten(at, &own.shape))),
            _ => None,
        };
        let reads = Vec::from_iter(terms.reachable([term]).into_iter().filter_map(read));
        let stride = |digit: &Digit| {
            let scanned = terms.as_scan(term).filter(|scan| scan.at.mentions(digit.axis));
            let (axis, unit) = scanned.map_or((digit.axis, digit.unit as i64), |scan| (scan.binder, 1));
            let at = |offset: &Index, value: i64| {
                offset.evaluate(&mut |atom| if *atom == Atom::Axis(axis) { value } else { 0 })
            };
            let strides = reads.iter().map(|(size, offset)| (*size, (at(offset, unit) - at(offset, 0)).abs()));
            strides.filter(|&(_, stride)| stride > 0).max().map(|(_, stride)| stride)
        };
        digits.sort_by_cached_key(|digit| std::cmp::Reverse(stride(digit)));
        let axes = Vec::from_iter((0..).zip(&digits).map(|(name, digit)| Axis { name, extent: digit.extent() }));
        let value = |whole: Axis| {
            let own = digits.iter().zip(&axes).filter(|(digit, _)| digit.axis == whole);
            (whole, own.fold(Index::from(0), |sum, (digit, &axis)| sum + Index::from(axis) * digit.unit as i64))
        };
        let values = terms.free(term).iter().copied().map(value).collect();
        (axes.clone(), placed(terms, term, values, &axes), digits.iter().map(|digit| digit.index()).collect())
    }

    /// The program of the live definitions, in an arena of its own.
    fn finish(self, terms: &Terms) -> Program {
        let Program { inputs, outputs, tensors, .. } = self.program;
        let tensors = [&tensors[..], &self.tensors].concat();
        let mut live = vec![false; tensors.len()];
        outputs.iter().for_each(|output| live[output.0 as usize] = true);
        for definition in self.definitions.iter().rev() {
            if live[definition.tensor.0 as usize] {
                tensors_read(terms, definition.body).into_iter().for_each(|tensor| live[tensor.0 as usize] = true);
            }
        }
        let mut program = Program { tensors, inputs: inputs.clone(), outputs: outputs.clone(), ..Program::default() };
        for definition in self.definitions.into_iter().filter(|definition| live[definition.tensor.0 as usize]) {
            let body = program.terms.import(terms, definition.body);
            program.definitions.push(Definition { body, ..definition });
        }
        program
    }
}

fn elements(axes: &[Axis]) -> u64 {
    axes.iter().fold(1, |elements, axis| elements.saturating_mul(axis.extent))
}

fn is_widened_read(terms: &Terms, term: TermId) -> bool {
    matches!(&terms[term], Term::Map(Func::Cast(_), args) if matches!(terms[args[0]], Term::Read(..)))
}

/// `term` over the axes `to` instead of `from`.
fn rename(terms: &mut Terms, term: TermId, from: &[Axis], to: &[Axis]) -> TermId {
    placed(terms, term, from.iter().zip(to).map(|(&from, &to)| (from, to.into())).collect(), to)
}

/// `term` with values in a definition's `axes` for its own, and a binder at its root named by their number.
fn placed(terms: &mut Terms, term: TermId, mut values: Vec<(Axis, Index)>, axes: &[Axis]) -> TermId {
    let named = |binder: Axis| Axis { name: axes.iter().map(|axis| axis.name + 1).max().unwrap_or(0), ..binder };
    if let Term::Reduce(monoid, binder, body) = terms[term] {
        values.insert(0, (binder, named(binder).into()));
        let body = terms.substitute(body, &values);
        return terms.reduce(monoid, named(binder), body);
    }
    let term = terms.substitute(term, &values);
    let Some(scan) = terms.as_scan(term).cloned() else { return term };
    let scan = scan.rebound(terms, named(scan.binder));
    terms.scan(scan)
}

/// A pointwise term as a definition with one axis for each distinct index that it reads at, and those indices.
/// That keeps the layout of what it reads, and computes once what `k[h / 4]` or `x[i + j]` would repeat.
fn over_indices(terms: &mut Terms, term: TermId) -> Option<(Vec<Axis>, TermId, Vec<Index>)> {
    let mut reads = Vec::new();
    for part in terms.reachable([term]) {
        match &terms[part] {
            Term::Const(_) | Term::Map(..) => {}
            read @ Term::Read(..) if read.operands().is_empty() => reads.push(part),
            _ => return None,
        }
    }
    reads.sort_by_key(|&read| std::cmp::Reverse(crate::volume(terms, read)));
    let mut indices: Vec<Index> = Vec::new();
    for index in reads.iter().flat_map(|&read| terms[read].indices()) {
        if index.as_constant().is_none() && !indices.contains(index) {
            indices.push(index.clone());
        }
    }
    // Only of an index that reaches both ends of its range is it certain that the whole range may be read.
    let reaches_ends = |index: &Index| match index.parts() {
        [(Atom::Div(inner, _), 1)] => inner.is_affine(),
        _ => index.is_affine(),
    };
    if !indices.iter().all(|index| index.range().0 == 0 && reaches_ends(index)) {
        return None;
    }
    let axes: Vec<Axis> = (0..).zip(&indices).map(|(name, i)| Axis { name, extent: i.range().1 as u64 + 1 }).collect();
    let general = |index: &Index| indices.iter().position(|i| i == index).map_or(index.clone(), |at| axes[at].into());
    let mut replacements = FxHashMap::default();
    for read in reads {
        let Term::Read(tensor, at, kind) = terms[read].clone() else { continue };
        replacements.insert(read, terms.add(Term::Read(tensor, at.iter().map(general).collect(), kind)));
    }
    let body = terms.replace(term, &replacements);
    Some((axes, body, indices))
}
