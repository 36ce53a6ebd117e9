//! Scalar values, the primitive functions on them, and the monoids that reductions use.

use crate::dtype::{DType, Kind};
use serde::{Deserialize, Serialize};
use std::fmt;

/// A constant. Reals are kept as the bits of an `f64`, so that NaN equals itself and survives JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scalar {
    Bool(bool),
    Int(i64),
    Real(u64),
}

/// A primitive function. The operands of one call have one kind, apart from `Select`'s condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Func {
    Neg,
    Abs,
    /// 1/x. Real division is a product with this, so that the rules for products apply to it.
    Recip,
    Exp,
    Log,
    Log1p,
    Sqrt,
    Rsqrt,
    Tanh,
    Erf,
    Sin,
    Cos,
    Floor,
    /// To the nearest integer, ties to even.
    Rint,
    /// Logical on truth values and bitwise on integers, as are `And` and `Or`.
    Not,
    /// Conversion to a type and on to its kind: rounds reals, wraps integers, truncates a real to an integer.
    Cast(DType),
    /// The identity. It marks a product's operand, which may be rounded to this float type.
    Fit(DType),
    Add,
    Sub,
    Mul,
    /// Correctly rounded real division, for results that `x * (1/y)` would spoil.
    Div,
    Pow,
    /// Rounds down, and `Mod` takes the divisor's sign. For integers both give 0 when the divisor is 0.
    FloorDiv,
    Mod,
    /// `Max` and `Min` pass NaN on.
    Max,
    Min,
    Eq,
    Lt,
    Le,
    And,
    Or,
    /// A count outside 0..64 shifts every bit out.
    Shl,
    Shr,
    /// (condition, then, else)
    Select,
    /// The bits of a real as an element of this float type, with zeros above. A NaN has its own payload only where
    /// the operand is a read of that type.
    Bits(DType),
    /// The element of this float type that an integer's low bits stand for.
    FromBits(DType),
}

/// An associative, commutative function with an identity, on integers or reals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Monoid {
    Sum,
    Prod,
    Max,
    Min,
}

impl Scalar {
    #[inline]
    pub fn real(value: f64) -> Self {
        Self::Real(if value.is_nan() { f64::NAN } else { value }.to_bits())
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) => Kind::Int,
            Self::Real(_) => Kind::Real,
        }
    }

    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(b) => f64::from(u8::from(b)),
            Self::Int(i) => i as f64,
            Self::Real(bits) => f64::from_bits(bits),
        }
    }

    #[inline]
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(i) => i,
            other => other.to_f64() as i64,
        }
    }

    /// The nearest value of `dtype`, as `Func::Cast` defines it.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::real(f64::from(self.to_f64() as f32)),
            DType::F16 => Self::real(half::f16::from_f32(self.to_f64() as f32).to_f64()),
            DType::Bf16 => Self::real(half::bf16::from_f32(self.to_f64() as f32).to_f64()),
            DType::F8e4m3 | DType::F8e5m2 if self.to_f64().is_nan() => Self::real(f64::NAN),
            DType::F8e4m3 | DType::F8e5m2 => Self::from_bits(dtype, self.to_bits(dtype)),
            DType::I64 => Self::Int(self.to_i64()),
            DType::I32 => Self::Int((self.to_i64() as i32).into()),
            DType::I8 => Self::Int((self.to_i64() as i8).into()),
            DType::U8 => Self::Int((self.to_i64() as u8).into()),
            DType::Bool => Self::Bool(self.to_f64() != 0.0),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bool(b) => write!(f, "{b}"),
            Self::Int(i) => write!(f, "{i}"),
            Self::Real(_) => write!(f, "{:?}", self.to_f64()),
        }
    }
}

impl Func {
    pub fn arity(self) -> usize {
        use Func::*;
        match self {
            Select => 3,
            Add | Sub | Mul | Div | Pow | FloorDiv | Mod | Max | Min | Eq | Lt | Le | And | Or | Shl | Shr => 2,
            _ => 1,
        }
    }

    /// The kind of the result, given the kind of the last operand.
    pub fn result(self, operand: Kind) -> Kind {
        match self {
            Self::Eq | Self::Lt | Self::Le => Kind::Bool,
            Self::Cast(dtype) => dtype.kind(),
            Self::Bits(_) => Kind::Int,
            Self::FromBits(_) => Kind::Real,
            _ => operand,
        }
    }

    /// The function's value, with reals as `f64`.
    #[inline]
    pub fn apply(self, args: &[Scalar]) -> Scalar {
        let (a, b) = (args[0], args[args.len() - 1]);
        match (self, b.kind()) {
            (Self::Select, _) => args[if a == Scalar::Bool(true) { 1 } else { 2 }],
            (Self::Cast(dtype), _) => a.cast(dtype),
            (Self::Bits(dtype), _) => Scalar::Int(a.to_bits(dtype) as i64),
            (Self::FromBits(dtype), _) => Scalar::from_bits(dtype, a.to_i64() as u64),
            (Self::Eq | Self::Lt | Self::Le, Kind::Real) => Scalar::Bool(self.compare(a.to_f64(), b.to_f64())),
            (Self::Eq | Self::Lt | Self::Le, _) => Scalar::Bool(self.compare(a.to_i64(), b.to_i64())),
            (_, Kind::Real) => Scalar::real(self.on_reals(a.to_f64(), b.to_f64())),
            (_, Kind::Int) => Scalar::Int(self.on_ints(a.to_i64(), b.to_i64())),
            (_, Kind::Bool) => Scalar::Bool(self.on_ints(a.to_i64(), b.to_i64()) & 1 == 1),
        }
    }

    /// `Eq`, `Lt` or `Le`.
    pub fn compare<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Eq => a == b,
            Self::Lt => a < b,
            _ => a <= b,
        }
    }

    /// A function from reals to a real; unary ones ignore `b`.
    #[inline]
    pub fn on_reals(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Neg => -a,
            Self::Abs => a.abs(),
            Self::Recip => 1.0 / a,
            Self::Exp => a.exp(),
            Self::Log => a.ln(),
            Self::Log1p => a.ln_1p(),
            Self::Sqrt => a.sqrt(),
            Self::Rsqrt => 1.0 / a.sqrt(),
            Self::Tanh => a.tanh(),
            Self::Erf => libm::erf(a),
            Self::Sin => a.sin(),
            Self::Cos => a.cos(),
            Self::Floor => a.floor(),
            Self::Rint => a.round_ties_even(),
            Self::Fit(_) => a,
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => a.powf(b),
            Self::FloorDiv if b == 0.0 => a / b,
            Self::FloorDiv => ((a - a % b) / b).round() - f64::from(u8::from(a % b * b.signum() < 0.0)),
            Self::Mod if a % b * b.signum() < 0.0 => a % b + b,
            Self::Mod => a % b,
            Self::Max | Self::Min if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            _ => unreachable!("{self:?} does not map reals to a real"),
        }
    }

    /// A function from integers to an integer; unary ones ignore `b`.
    #[inline]
    pub fn on_ints(self, a: i64, b: i64) -> i64 {
        let inexact_and_negative = || a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
        match self {
            Self::Neg => a.wrapping_neg(),
            Self::Abs => a.wrapping_abs(),
            Self::Not => !a,
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Pow if b < 0 && a.unsigned_abs() != 1 => 0,
            Self::Pow => (0..64)
                .rev()
                .fold(1i64, |power, bit| power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })),
            Self::FloorDiv | Self::Mod if b == 0 => 0,
            Self::FloorDiv => a.wrapping_div(b) - i64::from(inexact_and_negative()),
            Self::Mod => a.wrapping_rem(b) + if inexact_and_negative() { b } else { 0 },
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Shl if (0..64).contains(&b) => a << b,
            Self::Shl => 0,
            Self::Shr => a >> if (0..64).contains(&b) { b } else { 63 },
            _ => unreachable!("{self:?} does not map integers to an integer"),
        }
    }
}

impl fmt::Display for Func {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cast(dtype) => write!(f, "cast_{dtype}"),
            Self::Fit(dtype) => write!(f, "fit_{dtype}"),
            Self::Bits(dtype) => write!(f, "bits_{dtype}"),
            Self::FromBits(dtype) => write!(f, "from_bits_{dtype}"),
            Self::FloorDiv => f.write_str("floor_div"),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

impl Monoid {
    pub fn func(self) -> Func {
        match self {
            Self::Sum => Func::Add,
            Self::Prod => Func::Mul,
            Self::Max => Func::Max,
            Self::Min => Func::Min,
        }
    }

    pub fn identity(self, kind: Kind) -> Scalar {
        let (int, real) = match self {
            Self::Sum => (0, 0.0),
            Self::Prod => (1, 1.0),
            Self::Max => (i64::MIN, f64::NEG_INFINITY),
            Self::Min => (i64::MAX, f64::INFINITY),
        };
        if kind == Kind::Real { Scalar::real(real) } else { Scalar::Int(int) }
    }
}

impl fmt::Display for Monoid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
