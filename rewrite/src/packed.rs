//! Deals out a product whose operand has several fields of the contracted axis in each integer.
//!
//! There is then one product for each field. All read the integers as a plain matrix, so vectors and rings can fetch it,
//! and each has a shift and a mask that are constants.

use crate::restructure::Restructured;
use crate::tensors_read;
use rustc_hash::FxHashMap;
use superopt_ir::derivation::{Context, Step};
use superopt_ir::dtype::Kind;
use superopt_ir::fusion::Product;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::law::Law;
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// Each field's product is a definition with an operand, and all have to fit one kernel.
const MOST_FIELDS: u64 = 8;

/// The steps for each such product. `readers` counts the definitions that read each tensor.
pub fn dealt(context: &mut Context, readers: &[u32]) -> Restructured {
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
            let opened = steps.iter().try_fold(definition.body, |term, step| context.try_step(term, step, &[]))?;
            steps.push(Step::at_root(Law::Deal(fields(&context.terms, opened)?)));
            let result = context.try_step(opened, &steps[steps.len() - 1], &[])?;
            Some((definition.tensor, (steps, result)))
        })
    };
    program.definitions.iter().filter_map(deal).collect()
}

/// How many consecutive summands share an integer that they read.
fn fields(terms: &Terms, sum: TermId) -> Option<u64> {
    let axis = terms[sum].binder()?;
    let divisor = |(atom, _): &(Atom, i64)| match atom {
        Atom::Div(inner, by) if inner.as_axis() == Some(axis) => Some(*by as u64),
        _ => None,
    };
    let of_integers =
        terms.reachable([sum]).into_iter().filter(|&part| matches!(terms[part], Term::Read(.., Kind::Int)));
    let divisors = of_integers.flat_map(|read| terms[read].indices()).flat_map(Index::parts).filter_map(divisor);
    divisors.filter(|&by| by <= MOST_FIELDS).min()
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
            let Some(by) = last.stride(axis).filter(|&by| by > 1 && axis.extent * by as u64 == extent) else {
                continue;
            };
            let copy = *copies.entry((tensor, by)).or_insert_with(|| define_copy(&mut program, tensor, by));
            let read = Term::Read(copy, [front, &[last.modulo(by), last.floor_div(by)]].concat(), kind);
            let replacement = FxHashMap::from_iter([(operand, program.terms.add(read))]);
            definition.body = program.terms.replace(definition.body, &replacement);
        }
        program.definitions.push(definition);
    }
    program
}

/// `copy[.., r, q] = tensor[.., q * by + r]`
fn define_copy(program: &mut Program, tensor: TensorId, by: i64) -> TensorId {
    let Tensor { name, mut shape, dtype, .. } = program.tensor(tensor).clone();
    let last = shape.len() - 1;
    shape.splice(last.., [by as u64, shape[last] / by as u64]);
    let axes = Axis::of_shape(&shape);
    let indices = axes[..last].iter().map(|&axis| axis.into()).chain([Index::from(axes[last + 1]) * by + axes[last]]);
    let body = program.terms.add(Term::Read(tensor, indices.collect(), dtype.kind()));
    let copy = TensorId(program.tensors.len() as u32);
    program.tensors.push(Tensor::new(format!("{name}.dealt"), shape, dtype));
    program.definitions.push(Definition { tensor: copy, axes, body });
    copy
}
