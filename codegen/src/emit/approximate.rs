//! Functions by way of the special-function unit, for kernels whose results are rounded to 16 bits.

use super::value::Value;
use std::f64::consts::{LN_2, LOG2_E};
use superopt_ir::scalar::Func;
use superopt_ir::thread::Approx;

/// Below this size, a function that passes through 0 takes its series, since the instruction's error is absolute.
const SMALL: f64 = 1.0 / 128.0;

/// Within 3e-7 or two ulps, and within 4e-5 of the result. Any other function is exact.
pub fn approximately(func: Func, args: &[Value]) -> Value {
    let of = |func, args: &[&Value]| Value::Apply(func, args.iter().copied().cloned().collect());
    let times = |value: &Value, factor: f64| of(Func::Mul, &[value, &Value::real(factor)]);
    let unit = |approx, operand: Value| Value::Approx(approx, operand.into());
    let (x, one) = (&args[0], &Value::real(1.0));
    let unless_small = |far: Value, near: &Value| {
        of(Func::Select, &[&of(Func::Lt, &[&of(Func::Abs, &[x]), &Value::real(SMALL)]), near, &far])
    };
    match func {
        Func::Recip => unit(Approx::Recip, x.clone()),
        Func::Rsqrt => unit(Approx::Rsqrt, x.clone()),
        Func::Exp => unit(Approx::Exp2, times(x, LOG2_E)),
        // Its own instruction is too coarse where an exponential follows.
        Func::Tanh => {
            let share = unit(Approx::Recip, of(Func::Add, &[&unit(Approx::Exp2, times(x, 2.0 * LOG2_E)), one]));
            unless_small(of(Func::Sub, &[one, &times(&share, 2.0)]), x)
        }
        Func::Log1p => {
            let series = of(Func::Mul, &[x, &of(Func::Add, &[&times(x, -0.5), one])]);
            unless_small(times(&unit(Approx::Log2, of(Func::Add, &[x, one])), LN_2), &series)
        }
        _ => Value::apply(func, args.to_vec()),
    }
}
