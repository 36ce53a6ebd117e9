//! Functions by way of the special-function unit, for kernels whose results do not show the difference.

use super::value::Value;
use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};
use superopt_ir::index::Axis;
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::scan::Combine;
use superopt_ir::term::{Term, TermId, Terms};
use superopt_ir::thread::Approx;

/// Below this size, a function that passes through 0 takes its series, since the instruction's error is absolute.
const SMALL: f64 = 1.0 / 128.0;
/// `log2(1 - erf(x)) / x` for positive `x`, highest power first: a minimax fit that leaves `erf` within 2e-8.
const ERF_EXPONENT: [f64; 8] = [
    -4.53608377e-5,
    4.45523505e-4,
    -1.4894856e-3,
    -7.74568744e-4,
    0.0282536365,
    -0.148481598,
    -0.918416396,
    -1.62790859,
];

/// Whether approximations could cost a term its accuracy as an f32. In a sum of `exp(s - max s)` they cannot: the
/// summands that count have small arguments.
pub fn would_show(terms: &Terms, term: TermId) -> bool {
    let is_weight = |part: TermId, along: Axis| match &terms[part] {
        Term::Map(Func::Exp, args) => matches!(&terms[args[0]], Term::Map(Func::Sub, pair)
            if matches!(terms[pair[1]], Term::Reduce(Monoid::Max, axis, score) if (axis, score) == (along, pair[0]))),
        _ => false,
    };
    let is_approximated = |part: TermId| match &terms[part] {
        Term::Map(Func::Recip | Func::Rsqrt | Func::Exp | Func::Tanh | Func::Log1p | Func::Erf, _) => true,
        Term::Scan(scan) => scan.combine == Combine::LogSumExp,
        _ => false,
    };
    let shows_in = |user: TermId| match terms[user] {
        Term::Reduce(Monoid::Sum, axis, body) if is_weight(body, axis) => false,
        _ => terms[user].operands().into_iter().any(is_approximated),
    };
    is_approximated(term) || terms.reachable([term]).into_iter().any(shows_in)
}

/// Which of two summands is a `tanh` or an `erf`, if the other is 1, as in a GELU. Such a sum needs no series near 0.
pub fn curve_beside_one(terms: &Terms, summands: &[TermId]) -> Option<usize> {
    (0..2).find(|&at| {
        matches!(terms[summands[at]], Term::Map(Func::Tanh | Func::Erf, _))
            && terms.as_constant(summands[1 - at]) == Some(Scalar::real(1.0))
    })
}

/// What `approximately` gave, unless that is in registers already, with an error near 0 that is only absolute.
pub fn without_series(curve: &Value) -> Value {
    match curve {
        Value::Apply(Func::Select, arms) => arms[2].clone(),
        _ => curve.clone(),
    }
}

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
        Func::Erf => {
            let size = of(Func::Abs, &[x]);
            let step = |sum: Value, &next: &f64| of(Func::Mul, &[&of(Func::Add, &[&sum, &Value::real(next)]), &size]);
            let exponent = ERF_EXPONENT[1..].iter().fold(times(&size, ERF_EXPONENT[0]), step);
            let sign = of(Func::Select, &[&of(Func::Lt, &[x, &Value::real(0.0)]), &Value::real(-1.0), one]);
            let far = of(Func::Mul, &[&sign, &of(Func::Sub, &[one, &unit(Approx::Exp2, exponent)])]);
            unless_small(far, &times(x, FRAC_2_SQRT_PI))
        }
        _ => Value::apply(func, args.to_vec()),
    }
}
