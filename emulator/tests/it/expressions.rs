//! Every function on every type that it takes.

use crate::samples::expressions::{TYPES, table};
use superopt_emulator::run;
use superopt_ir::array::Array;
use superopt_ir::dtype::Kind;
use superopt_ir::scalar::Scalar;
use superopt_ir::thread::Ty;

const REALS: [f64; 8] = [0.0, 1.0, -1.0, 0.3125, -2.5, 300.5, f64::INFINITY, f64::NAN];
const INTS: [i64; 8] = [0, 1, -1, 3, -7, 64, i64::MAX, i64::MIN];
/// Small enough that nothing overflows an `I32`.
const SMALL_INTS: [i64; 8] = [0, 1, -1, 2, -2, 3, 5, 7];

#[test]
fn every_expression_has_its_exact_value() {
    for ty in TYPES {
        let values = match ty {
            Ty::F32 => REALS.map(Scalar::real),
            Ty::I64 => INTS.map(Scalar::Int),
            Ty::I32 => SMALL_INTS.map(Scalar::Int),
            _ => SMALL_INTS.map(|value| Scalar::Bool(value != 0)),
        };
        let (plan, all) = table(ty);
        let output = &run(&plan, &[Array::from_values(vec![8], plan.inputs[0].dtype, values)]).unwrap()[0];
        for (position, got) in output.values().map(Scalar::to_i64).enumerate() {
            let ((value, exact), a, b) = (&all[position / 64], values[position / 8 % 8], values[position % 8]);
            let right = if plan.launches[0].kernel.type_of(value) == Ty::of(Kind::Real) {
                let (got, exact) = (f32::from_bits(got as u32), exact(a, b).to_f64() as f32);
                got == exact || (got - exact).abs() <= 3e-7 * exact.abs() || got.is_nan() && exact.is_nan()
            } else {
                got == exact(a, b).to_i64()
            };
            assert!(right, "{value:?} of {a} and {b} gave the bits {got:#x}, not {}", exact(a, b));
        }
    }
}
