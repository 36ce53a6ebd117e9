//! Arithmetic in a pair of finite fields, in place of the reals.
//!
//! A number is a residue mod P and one mod Q. As Q divides P - 1, there is a root of unity of order Q mod P, and
//! exp(x) is its power by the second residue. Other functions are hashes of their operands.

use superopt_ir::dtype::{DType, Kind};
use superopt_ir::scalar::{Func, Scalar};

/// Both are prime.
const Q: u64 = (1 << 61) - 5283;
const P: u64 = 2 * Q + 1;
/// Any square but 1 has order Q.
const ROOT_OF_UNITY: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub enum Value {
    /// An exponential has no residue mod Q, and nor has what is computed from one.
    Number(u64, Option<u64>),
    /// An integer, a truth value, an infinity or NaN.
    Plain(Scalar),
}

/// SplitMix64's mixing function, over several words.
pub fn hash(words: &[u64]) -> u64 {
    words.iter().fold(0, |state: u64, word| {
        let mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    })
}

fn times<const M: u64>(a: u64, b: u64) -> u64 {
    (u128::from(a) * u128::from(b) % u128::from(M)) as u64
}

fn power<const M: u64>(base: u64, exponent: u64) -> u64 {
    let step =
        |result, bit: u32| times::<M>(times::<M>(result, result), if exponent >> bit & 1 == 1 { base } else { 1 });
    (0..u64::BITS - exponent.leading_zeros()).rev().fold(1, step)
}

/// `whole * 2^shift`
fn residue<const M: u64>(whole: i64, shift: i64) -> u64 {
    let base = if shift < 0 { M.div_ceil(2) } else { 2 };
    times::<M>(whole.rem_euclid(M as i64) as u64, power::<M>(base, shift.unsigned_abs()))
}

impl Value {
    pub fn random(bits: u64) -> Value {
        Value::Number(bits % P, Some(hash(&[bits]) % Q))
    }

    pub fn of(value: Scalar) -> Value {
        let number = value.to_f64();
        if value.kind() != Kind::Real || !number.is_finite() {
            return Value::Plain(value);
        }
        let (whole, shift, sign) = num_traits::Float::integer_decode(number);
        let (whole, shift) = (whole as i64 * i64::from(sign), i64::from(shift));
        Value::Number(residue::<P>(whole, shift), Some(residue::<Q>(whole, shift)))
    }

    pub fn integer(self) -> i64 {
        self.stand_in().to_i64()
    }

    pub fn is(self, value: f64) -> bool {
        matches!(self, Value::Plain(own) if own == Scalar::real(value))
    }

    /// What equal values share.
    pub fn key(self) -> u64 {
        match self {
            Value::Number(p, _) => p,
            Value::Plain(Scalar::Real(bits)) => bits,
            Value::Plain(other) => other.to_i64() as u64,
        }
    }

    /// Beside an infinity, a number counts as positive unless it is 0.
    fn stand_in(self) -> Scalar {
        match self {
            Value::Number(p, _) => Scalar::real(f64::from(p != 0)),
            Value::Plain(value) => value,
        }
    }

    pub fn apply(func: Func, args: &[Value]) -> Value {
        let (a, b) = (args[0], args[args.len() - 1]);
        match (func, a, b) {
            (Func::Select, ..) => args[if a.integer() == 1 { 1 } else { 2 }],
            (Func::Cast(to), Value::Plain(Scalar::Int(whole)), _) if to.kind() == Kind::Real => {
                Value::Number(residue::<P>(whole, 0), Some(residue::<Q>(whole, 0)))
            }
            (_, Value::Number(x, u), Value::Number(y, v)) => match Self::on_numbers(func, (x, u), (y, v)) {
                Value::Number(0, _) => Value::Number(0, Some(0)),
                other => other,
            },
            (Func::Max, ..) if a.is(f64::NEG_INFINITY) => b,
            (Func::Max, ..) if b.is(f64::NEG_INFINITY) => a,
            (Func::Min, ..) if a.is(f64::INFINITY) => b,
            (Func::Min, ..) if b.is(f64::INFINITY) => a,
            _ => Value::of(func.apply(&[a.stand_in(), b.stand_in()])),
        }
    }

    fn on_numbers(func: Func, (x, u): (u64, Option<u64>), (y, v): (u64, Option<u64>)) -> Value {
        // So that a shift can change after an earlier exp, a lost residue is made up from the other where it is needed.
        let revived = |p: u64, q: Option<u64>| q.unwrap_or_else(|| hash(&[p]) % Q);
        let signed = |p: u64| if p > P / 2 { p as i64 - P as i64 } else { p as i64 };
        let (a, b) = (Value::Number(x, u), Value::Number(y, v));
        match func {
            Func::Fit(_) | Func::Cast(DType::F32 | DType::F16 | DType::Bf16) => a,
            Func::Cast(DType::Bool) => Value::Plain(Scalar::Bool(x != 0)),
            Func::Bits(_) => Value::Plain(Scalar::Int((hash(&[x]) % 16) as i64)),
            Func::Cast(to) if !to.is_f8() => Value::Plain(Scalar::Int((hash(&[x]) % 16) as i64).cast(to)),
            Func::Neg => Value::Number((P - x) % P, u.map(|u| (Q - u) % Q)),
            Func::Add => Value::Number((x + y) % P, u.zip(v).map(|(u, v)| (u + v) % Q)),
            Func::Sub => Value::Number((x + P - y) % P, Some((revived(x, u) + Q - revived(y, v)) % Q)),
            Func::Mul => Value::Number(times::<P>(x, y), u.zip(v).map(|(u, v)| times::<Q>(u, v))),
            Func::Recip if x == 0 => Value::Plain(Scalar::real(f64::NAN)),
            Func::Recip => Value::Number(power::<P>(x, P - 2), u.map(|u| power::<Q>(u, Q - 2))),
            Func::Div => Value::apply(Func::Mul, &[a, Value::apply(Func::Recip, &[b])]),
            Func::Exp if x == 0 => Value::Number(1, None),
            Func::Exp => Value::Number(power::<P>(ROOT_OF_UNITY, revived(x, u)), None),
            Func::Max | Func::Min => [a, b][usize::from((signed(x) < signed(y)) == (func == Func::Max))],
            Func::Eq | Func::Lt | Func::Le => Value::Plain(Scalar::Bool(func.compare(signed(x), signed(y)))),
            _ => Value::random(hash(&[std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, func), x, y])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_laws_of_the_reals_hold() {
        let [a, b] = [1, 2].map(|seed| Value::random(hash(&[seed])));
        let (one, two) = (|f, x| Value::apply(f, &[x]), |f, x, y| Value::apply(f, &[x, y]));
        let number = |value| Value::of(Scalar::real(value));
        assert_eq!(
            one(Func::Exp, two(Func::Add, a, b)).key(),
            two(Func::Mul, one(Func::Exp, a), one(Func::Exp, b)).key()
        );
        assert_eq!(two(Func::Mul, two(Func::Div, a, b), b).key(), a.key());
        assert_eq!(two(Func::Mul, number(-0.375), number(8.0)).key(), number(-3.0).key());
        assert_eq!(one(Func::Exp, two(Func::Sub, number(f64::NEG_INFINITY), a)).key(), 0);
        assert_ne!(one(Func::Sin, a).key(), one(Func::Cos, a).key());
        assert!([2, 3, 5, 7, 11].iter().all(|&base| power::<P>(base, P - 1) == 1 && power::<Q>(base, Q - 1) == 1));
    }
}
