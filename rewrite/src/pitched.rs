//! Copies the operands of large products whose rows have an odd pitch, which no ring can fetch, into longer rows.

use crate::{Variant, volume};
use rustc_hash::FxHashMap;
use superopt_ir::dtype::DType;
use superopt_ir::fusion::Product;
use superopt_ir::index::{Axis, Index};
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term};

/// In bytes: what rings need of a pitch, and what a copy's pitch is a multiple of, so that its rows start in a new sector.
const LEAST_ALIGNMENT: u64 = 16;
const ALIGNMENT: u64 = 64;
/// A product must use each element so often, and have so many multiply-adds, to pay for a copy and its launch.
const LEAST_USES: u64 = 128;
const LEAST_WORK: u64 = 1 << 22;

/// The variant with such copies, if it needs any.
pub fn pitched(base: &Variant) -> Option<Variant> {
    let mut program = Program { definitions: Vec::new(), ..base.program.clone() };
    let mut copies = FxHashMap::default();
    for mut definition in base.program.definitions.clone() {
        let product = Product::of(&program.terms, definition.body).filter(|own| own.dtype.is_half());
        for Product { axis, dtype, operands } in product.into_iter() {
            let work = volume(&program.terms, definition.body).saturating_mul(axis.extent);
            for operand in operands.into_iter().filter(|_| work >= LEAST_WORK) {
                let Term::Read(tensor, indices, kind) = program.terms[operand].clone() else { continue };
                let Tensor { shape, dtype: own, .. } = program.tensor(tensor);
                let is_matrix = indices.len() > 1 && indices.iter().all(|index| index.as_axis().is_some());
                let is_odd = shape.last().is_some_and(|&n| n >= ALIGNMENT && n * dtype.bytes() % LEAST_ALIGNMENT != 0);
                if is_matrix && is_odd && *own == dtype && work / volume(&program.terms, operand) >= LEAST_USES {
                    let copy = *copies.entry(tensor).or_insert_with(|| define_copy(&mut program, tensor, dtype));
                    let read = program.terms.add(Term::Read(copy, indices, kind));
                    definition.body = program.terms.replace(definition.body, &FxHashMap::from_iter([(operand, read)]));
                }
            }
        }
        program.definitions.push(definition);
    }
    let label = format!("{}, pitched", base.label);
    (!copies.is_empty()).then(|| Variant { label, program, derivation: base.derivation.clone() })
}

/// Its rows end in zeros, which nothing reads.
fn define_copy(program: &mut Program, tensor: TensorId, dtype: DType) -> TensorId {
    let Tensor { name, mut shape, .. } = program.tensor(tensor).clone();
    let last = shape.len() - 1;
    let length = shape[last];
    shape[last] = length.next_multiple_of(ALIGNMENT / dtype.bytes());
    let (axes, terms) = (Axis::of_shape(&shape), &mut program.terms);
    let mut at = Vec::from_iter(axes.iter().map(|&axis| Index::from(axis)));
    let is_inside = terms.add(Term::Test(Index::from(length as i64 - 1) - axes[last]));
    at[last] = at[last].modulo(length as i64);
    let (value, zero) = (terms.add(Term::Read(tensor, at, dtype.kind())), terms.real(0.0));
    let body = terms.map(Func::Select, &[is_inside, value, zero]);
    let copy = TensorId(program.tensors.len() as u32);
    program.tensors.push(Tensor::new(format!("{name}.pitched"), shape, dtype));
    program.definitions.push(Definition { tensor: copy, axes, body });
    copy
}
