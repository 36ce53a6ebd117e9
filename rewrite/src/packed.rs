//! Deals out a product whose operand has several fields of the contracted axis in each integer.
//!
//! There is then one product for each field. All read the integers as a plain matrix, so vectors and rings can fetch it,
//! and each has a shift and a mask that are constants.
//!
//! A product of narrow values with a scale for each block becomes a sum over the blocks of their scaled products.

use crate::restructure::Restructured;
use crate::tensors_read;
use rustc_hash::FxHashMap;
use superopt_ir::derivation::{Context, Step};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::fusion::Product;
use superopt_ir::index::{Atom, Axis, Index, gcd};
use superopt_ir::law::{Contraction, Join, Law};
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// Each field's product is a definition with an operand, and all have to fit one kernel.
const MOST_FIELDS: u64 = 8;
/// The fields of one integer are at most so far apart in the other operand.
const MOST_ROWS: i64 = 64;
/// It fills a matrix instruction.
const SHORTEST_BLOCK: u64 = 16;

/// The steps for each such product. `readers` counts the definitions that read each tensor.
pub fn unpacked(context: &mut Context, readers: &[u32]) -> Restructured {
    let program = context.program;
    let deal = |definition: &Definition| {
        let Product { operands, .. } = Product::of(&context.terms, definition.body)?;
        let is_own = |tensor: &TensorId| {
            let is_pointwise = |own: &Definition| context.terms[own.body].binder().is_none();
            readers[tensor.0 as usize] == 1 && context.definition(*tensor).is_some_and(is_pointwise)
        };
        let decoded = operands.into_iter().flat_map(|operand| tensors_read(&context.terms, operand)).filter(is_own);
        let openings = Vec::from_iter([None].into_iter().chain(decoded.map(|tensor| Some(Law::Inline(tensor)))));
        openings.into_iter().find_map(|opening| {
            let mut steps = Vec::from_iter(opening.map(Step::at_root));
            let opened = context.follow(definition.body, &steps, &[]).ok()?.pop()?;
            let dealt = fields(&context.terms, opened).map(|by| vec![Law::Deal(by)]);
            let laws = Vec::from_iter(dealt.or_else(|| by_blocks(context, opened))?.into_iter().map(Step::at_root));
            let result = context.follow(opened, &laws, &[]).ok()?.pop()?;
            steps.extend(laws);
            Some((definition.tensor, (steps, result)))
        })
    };
    program.definitions.iter().filter_map(deal).collect()
}

/// For each read of this kind that consecutive summands share, how many do.
fn sharers(terms: &Terms, sum: TermId, kind: Kind) -> impl Iterator<Item = u64> {
    let mut divisors = Vec::new();
    let mut note = |atom: &Atom| match atom {
        Atom::Div(inner, by) if inner.as_axis() == terms[sum].binder() => divisors.push(*by as u64),
        _ => {}
    };
    let is_of_kind = |&part: &TermId| matches!(terms[part], Term::Read(.., own) if own == kind);
    let reads = terms.reachable([sum]).into_iter().filter(is_of_kind);
    reads.flat_map(|read| terms[read].indices()).for_each(|index| index.walk(&mut note));
    divisors.into_iter()
}

fn fields(terms: &Terms, sum: TermId) -> Option<u64> {
    sharers(terms, sum, Kind::Int).filter(|&by| by <= MOST_FIELDS).min()
}

/// The laws that take the scales out of a product of f32, if tensor cores can have what is left as it is.
fn by_blocks(context: &mut Context, sum: TermId) -> Option<Vec<Law>> {
    let Product { axis, .. } = Product::of(&context.terms, sum).filter(|own| own.dtype == DType::F32)?;
    let length =
        sharers(&context.terms, sum, Kind::Real).fold(axis.extent as i64, |all, by| gcd(all, by as i64)) as u64;
    let mut laws = Vec::from_iter((length < axis.extent).then_some(Law::Split(length)));
    let split = laws.iter().try_fold(sum, |term, law| law.apply(context, term).ok())?;
    let Contraction { binders, factors, masks, .. } = Contraction::of(context, split);
    let varies = |&at: &usize| binders.last().is_some_and(|inner| context.terms.free(factors[at]).contains(inner));
    let (operands, scales): (Vec<usize>, Vec<usize>) = (0..factors.len()).partition(varies);
    let mut joins = vec![Join { operands: operands.try_into().ok()?, is_product: true }];
    let mut join = |operands| {
        joins.push(Join { operands, is_product: false });
        factors.len() + joins.len() - 1
    };
    // The scales come first, so that they are on their way while the product runs.
    let scale = scales.into_iter().reduce(|done, next| join([done, next]))?;
    join([scale, factors.len()]);
    laws.push(Law::Order(joins));
    let ordered = laws[laws.len() - 1].apply(context, split).ok()?;
    let forms = |part: TermId| Product::forms(&context.terms, &context.program.tensors, part);
    let is_narrow = context.terms.reachable([ordered]).into_iter().flat_map(forms).any(|own| own.dtype != DType::F32);
    (is_narrow && masks.is_empty() && length >= SHORTEST_BLOCK).then_some(laws)
}

/// Each product of a field reads every so many elements of its other operand. They now come from a copy that has them
/// side by side.
pub fn with_dealt_operands(written: Program) -> Program {
    let (mut program, mut copies) = (Program { definitions: Vec::new(), ..written.clone() }, FxHashMap::default());
    for mut definition in written.definitions {
        let product = Product::of(&program.terms, definition.body);
        for (axis, operand) in product.into_iter().flat_map(|own| own.operands.map(|operand| (own.axis, operand))) {
            let Term::Read(tensor, indices, kind) = program.terms[operand].clone() else { continue };
            let (Some((last, front)), Some(&extent)) = (indices.split_last(), program.tensor(tensor).shape.last())
            else {
                continue;
            };
            let (row, along) = (last.constant(), last.clone() - last.constant());
            let (first, reach) = along.range();
            let rows = (extent as i64).saturating_sub(reach);
            let is_dealt = program.terms.free_in(std::slice::from_ref(last)) == [axis]
                && program.terms[operand].operands().is_empty()
                && first == 0
                && (0..rows).contains(&row)
                && extent.is_multiple_of(axis.extent.max(1))
                && (2..=MOST_ROWS).contains(&rows);
            if !is_dealt {
                continue;
            }
            let copy = *copies
                .entry((tensor, along.clone()))
                .or_insert_with(|| define_copy(&mut program, tensor, rows as u64, (axis, &along)));
            let read = Term::Read(copy, [front, &[row.into(), axis.into()]].concat(), kind);
            let replacement = FxHashMap::from_iter([(operand, program.terms.add(read))]);
            definition.body = program.terms.replace(definition.body, &replacement);
        }
        program.definitions.push(definition);
    }
    program
}

/// `copy[.., r, q] = tensor[.., along(q) + r]`
fn define_copy(program: &mut Program, tensor: TensorId, rows: u64, (axis, along): (Axis, &Index)) -> TensorId {
    let Tensor { name, mut shape, dtype, .. } = program.tensor(tensor).clone();
    let last = shape.len() - 1;
    shape.splice(last.., [rows, axis.extent]);
    let axes = Axis::of_shape(&shape);
    let dealt = along.with(axis, &axes[last + 1].into()) + axes[last];
    let indices = axes[..last].iter().map(|&axis| axis.into()).chain([dealt]);
    let body = program.terms.add(Term::Read(tensor, indices.collect(), dtype.kind()));
    let copy = TensorId(program.tensors.len() as u32);
    program.tensors.push(Tensor::new(format!("{name}.dealt"), shape, dtype));
    program.definitions.push(Definition { tensor: copy, axes, body });
    copy
}
