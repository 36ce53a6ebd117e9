//! The formulas that may stand for functions, and how far each is from its function.

use super::value::{Id, Value, Values};
use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};
use superopt_ir::scalar::Func;
use superopt_ir::thread::Approx;

/// Below this size the three longer formulas take a series.
const SMALL: f32 = 1.0 / 128.0;
/// `log2(1 - erf(x)) / x`, highest power first.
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

#[derive(Clone, Copy)]
enum Step {
    Number(f32),
    Exact(Func),
    Unit(Approx),
}

/// The formula for `Exp`, `Tanh`, `Log1p` or `Erf`, on values of any sort, with or without its series.
fn formula<T: Copy>(func: Func, x: T, has_series: bool, step: &mut impl FnMut(Step, &[T]) -> T) -> T {
    use {Func::*, Step::*};
    let with = |step: &mut dyn FnMut(Step, &[T]) -> T, func, value, number| {
        let number = step(Number(number), &[]);
        step(Exact(func), &[value, number])
    };
    let (one, size) = (step(Number(1.0), &[]), step(Exact(Abs), &[x]));
    let (near, far) = match func {
        Tanh => {
            let exponent = with(step, Mul, x, 2.0 * LOG2_E);
            let power = step(Unit(Approx::Exp2), &[exponent]);
            let sum = with(step, Add, power, 1.0);
            let share = step(Unit(Approx::Recip), &[sum]);
            let twice = with(step, Mul, share, 2.0);
            (x, step(Exact(Sub), &[one, twice]))
        }
        Log1p => {
            let (half, sum) = (with(step, Mul, x, -0.5), with(step, Add, x, 1.0));
            let (factor, log) = (with(step, Add, half, 1.0), step(Unit(Approx::Log2), &[sum]));
            (step(Exact(Mul), &[x, factor]), with(step, Mul, log, LN_2))
        }
        Erf => {
            let mut exponent = with(step, Mul, size, ERF_EXPONENT[0] as f32);
            for &coefficient in &ERF_EXPONENT[1..] {
                let sum = with(step, Add, exponent, coefficient as f32);
                exponent = step(Exact(Mul), &[sum, size]);
            }
            let (is_negative, minus_one) = (with(step, Lt, x, 0.0), step(Number(-1.0), &[]));
            let (sign, tail) =
                (step(Exact(Select), &[is_negative, minus_one, one]), step(Unit(Approx::Exp2), &[exponent]));
            let rest = step(Exact(Sub), &[one, tail]);
            (with(step, Mul, x, FRAC_2_SQRT_PI), step(Exact(Mul), &[sign, rest]))
        }
        _ => {
            let exponent = with(step, Mul, x, LOG2_E);
            return step(Unit(Approx::Exp2), &[exponent]);
        }
    };
    if !has_series {
        return far;
    }
    let is_small = with(step, Lt, size, SMALL);
    step(Exact(Select), &[is_small, near, far])
}

/// The function whose formula is the choice with these operands.
pub(super) fn recognise(values: &mut Values, choice: &[Id]) -> Option<Id> {
    let [size, _] = values.call(choice[0], Func::Lt).filter(|&[_, bound]| values.is_real(bound, SMALL))?;
    let [x] = values.call(size, Func::Abs)?;
    let found = values.add(Value::Map(Func::Select, choice.to_vec()));
    let func = [Func::Tanh, Func::Log1p, Func::Erf].into_iter().find(|&func| built(values, func, x, true) == found)?;
    Some(values.map(func, &[x]))
}

/// The function whose formula this is but for the series, which is as good once 1 is added.
pub(super) fn recognise_far(values: &mut Values, far: Id) -> Option<Id> {
    let first = |id: Id, func: Func| values.call::<2>(id, func).map(|[own, _]| own);
    let of_erf = || first(values.call::<3>(first(far, Func::Mul)?, Func::Select)?[0], Func::Lt);
    let of_tanh = || {
        let [sum] = values.call(first(values.call::<2>(far, Func::Sub)?[1], Func::Mul)?, Func::Recip)?;
        let Value::Approx(Approx::Exp2, exponent) = values[first(sum, Func::Add)?] else { return None };
        first(exponent, Func::Mul)
    };
    let (func, x) = of_erf().map(|x| (Func::Erf, x)).or_else(|| of_tanh().map(|x| (Func::Tanh, x)))?;
    (built(values, func, x, false) == far).then(|| values.map(func, &[x]))
}

fn built(values: &mut Values, func: Func, x: Id, has_series: bool) -> Id {
    formula(func, x, has_series, &mut |step, args: &[Id]| match step {
        Step::Number(number) => values.real(number),
        Step::Exact(func) => values.add(Value::Map(func, args.to_vec())),
        Step::Unit(unit) => values.approx(unit, args[0]),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use superopt_ir::dtype::DType;

    /// The formula in f32, with each instruction as far off as it may be, in the directions that `signs` gives.
    fn at_worst(func: Func, x: f32, has_series: bool, mut signs: u32) -> f32 {
        let flushed = |value: f32| if value.is_subnormal() { 0.0 } else { value };
        formula(func, x, has_series, &mut |step, args: &[f32]| match step {
            Step::Number(number) => number,
            Step::Exact(Func::Lt) => f32::from(args[0] < args[1]),
            Step::Exact(Func::Select) => args[if args[0] == 1.0 { 1 } else { 2 }],
            Step::Exact(func) => func.on_reals(args[0].into(), args[args.len() - 1].into()) as f32,
            Step::Unit(unit) => {
                let (operand, sign) = (f64::from(flushed(args[0])), if signs & 1 == 0 { 1.0 } else { -1.0 });
                signs >>= 1;
                let (exact, least) = match unit {
                    Approx::Exp2 => (operand.exp2(), 0.0),
                    Approx::Log2 => (operand.log2(), 3e-7),
                    Approx::Recip | Approx::Rsqrt => (operand.recip(), 0.0),
                };
                let error =
                    if exact.is_finite() { (exact.abs() * f64::from(2.0 * f32::EPSILON)).max(least) } else { 0.0 };
                flushed((exact + sign * error) as f32)
            }
        })
    }

    fn inputs() -> Vec<f32> {
        let narrow =
            [DType::F16, DType::Bf16].into_iter().flat_map(|dtype| (0..1 << 16).map(move |bits| dtype.decode(bits)));
        Vec::from_iter(narrow.chain((0..u32::MAX).step_by(40_009).map(f32::from_bits)))
    }

    #[test]
    fn with_1_added_a_curve_needs_no_series() {
        for x in inputs().into_iter().filter(|x| x.abs() < SMALL) {
            for (func, signs) in [Func::Tanh, Func::Erf].into_iter().flat_map(|func| (0..4).map(move |own| (func, own)))
            {
                let (found, exact) = (at_worst(func, x, false, signs) + 1.0, func.on_reals(x.into(), 0.0) + 1.0);
                assert!((f64::from(found) - exact).abs() <= 6e-7, "1 + {func}({x}) = {found}, and not {exact}");
            }
        }
    }

    /// The bounds are those of `docs/arithmetic.md`.
    #[test]
    fn each_formula_is_near_its_function_on_every_16_bit_value() {
        let inputs = inputs();
        for (func, bound) in [(Func::Exp, 1e-5), (Func::Tanh, 6e-5), (Func::Log1p, 4e-5), (Func::Erf, 4e-5)] {
            let mut worst: f64 = 0.0;
            for (&x, signs) in inputs.iter().flat_map(|x| (0..4).map(move |signs| (x, signs))) {
                let (found, exact) = (at_worst(func, x, true, signs), func.on_reals(x.into(), 0.0));
                let (is_special, error) = (!(exact as f32).is_finite(), (f64::from(found) - exact).abs());
                assert!(
                    !is_special || found == exact as f32 || (found.is_nan() && exact.is_nan()),
                    "{func}({x}) = {found}"
                );
                if !is_special && (error.is_nan() || error > 2.0 * f64::from(f32::MIN_POSITIVE)) {
                    assert!(error <= bound * exact.abs(), "{func}({x}) = {found}, and not {exact}");
                    worst = worst.max(error / exact.abs());
                }
            }
            assert!(worst > bound / 10.0, "{func} is within {worst}");
        }
    }
}
