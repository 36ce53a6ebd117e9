//! Operations on lanes. A lane is 64 bits: integers are sign-extended, and other types zero-extended.

use super::warp::Lanes;
use half::f16;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::thread::{Approx, Ty};

/// A function of two lanes; unary ones ignore the second. None panics, whatever the bits.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Copy,
    Xor,
    Int(Func),
    Real(Func),
    Approx(Approx),
    Cast(Ty, DType),
    Bits(DType),
    FromBits(DType),
    /// Element `b` of the word `a`, as this type.
    Unpack(DType, Ty),
    /// A word with `a` as its element `b`.
    Place(DType),
}

/// What must hold in every active lane.
#[derive(Clone, Copy)]
pub(super) enum Guard {
    None,
    ResultFitsI32,
    FirstNotNegative,
    SecondBelow(u64),
}

impl Guard {
    #[inline(always)]
    pub fn holds(self, a: u64, b: u64, result: u64) -> bool {
        match self {
            Self::None => true,
            Self::ResultFitsI32 => result as i32 as u64 == result,
            Self::FirstNotNegative => a as i64 >= 0,
            Self::SecondBelow(limit) => b < limit,
        }
    }

    /// A quick test over all lanes, active or not.
    pub fn holds_everywhere(self, a: &Lanes, b: &Lanes, result: &Lanes) -> bool {
        match self {
            Self::None => true,
            Self::ResultFitsI32 => result.iter().fold(0, |bits, value| bits | value.wrapping_add(1 << 31)) >> 32 == 0,
            Self::FirstNotNegative => a.iter().fold(0, |bits, value| bits | value) >> 63 == 0,
            Self::SecondBelow(limit) => b.iter().fold(0, |bits, value| bits | value) < limit,
        }
    }

    pub fn complaint(self, a: u64, b: u64, result: u64) -> String {
        match self {
            Self::FirstNotNegative => format!("the dividend {} is negative", a as i64),
            Self::SecondBelow(limit) => format!("a word of {limit} elements has no part {}", b as i64),
            _ => format!("{} overflows an I32", result as i64),
        }
    }
}

pub(super) fn real(lane: u64) -> f32 {
    f32::from_bits(lane as u32)
}

pub(super) fn from_real(value: f32) -> u64 {
    value.to_bits().into()
}

/// The value of an f16 or a bf16.
#[inline(always)]
pub(super) fn from_half(dtype: DType, bits: u16) -> f32 {
    if dtype == DType::F16 { f16::from_bits(bits).to_f32_const() } else { f32::from_bits(u32::from(bits) << 16) }
}

fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}

fn approximate(approx: Approx, value: f32) -> f32 {
    flush(match approx {
        Approx::Exp2 => flush(value).exp2(),
        Approx::Recip => flush(value).recip(),
        Approx::Log2 => flush(value).log2(),
        Approx::Rsqrt => flush(value).sqrt().recip(),
    })
}

fn cast(from: Ty, dtype: DType, lane: u64) -> u64 {
    let value = match (from, dtype.kind()) {
        (Ty::F32, _) => Scalar::real(real(lane).into()),
        (_, Kind::Real) => Scalar::real((lane as i64 as f32).into()),
        _ => Scalar::Int(lane as i64),
    };
    let value = value.cast(dtype);
    if dtype.kind() == Kind::Real { from_real(value.to_f64() as f32) } else { value.to_i64() as u64 }
}

fn unpack_integer(dtype: DType, ty: Ty, word: u64, part: u64) -> u64 {
    let byte = (word >> (8 * (part & 3))) as u8;
    let value = match dtype {
        DType::I32 => i64::from(word as i32),
        DType::I8 => i64::from(byte as i8),
        DType::U8 => i64::from(byte),
        _ => i64::from(byte != 0),
    };
    if ty == Ty::F32 { from_real(value as f32) } else { value as u64 }
}

fn place(dtype: DType, value: u64, part: u64) -> u64 {
    let bits = match dtype {
        _ if dtype.kind() == Kind::Real => dtype.encode(real(value)).into(),
        DType::I32 => value & 0xffff_ffff,
        _ => value & 0xff,
    };
    bits << (8 * dtype.bytes() * (part & 3) % 32)
}

/// A way to apply a function to lanes, compiled once for each function.
trait Applier: Sized {
    type Output;

    fn bits(self, function: impl Fn(u64, u64) -> u64) -> Self::Output;

    #[inline(always)]
    fn ints(self, function: impl Fn(i64, i64) -> i64) -> Self::Output {
        self.bits(|a, b| function(a as i64, b as i64) as u64)
    }

    #[inline(always)]
    fn reals(self, function: impl Fn(f32, f32) -> f32) -> Self::Output {
        self.bits(|a, b| from_real(function(real(a), real(b))))
    }
}

impl Applier for (u64, u64) {
    type Output = u64;

    #[inline(always)]
    fn bits(self, function: impl Fn(u64, u64) -> u64) -> u64 {
        function(self.0, self.1)
    }
}

impl Applier for (&Lanes, &Lanes, &mut Lanes) {
    type Output = ();

    #[inline(always)]
    fn bits(self, function: impl Fn(u64, u64) -> u64) {
        let (a, b, result) = self;
        for lane in 0..result.len() {
            result[lane] = function(a[lane], b[lane]);
        }
    }
}

impl Operation {
    pub fn on_one(self, a: u64, b: u64) -> u64 {
        self.apply((a, b))
    }

    pub fn on_all(self, a: &Lanes, b: &Lanes, result: &mut Lanes) {
        self.apply((a, b, result))
    }

    /// The commonest functions are spelled out so that they compile to tight loops.
    #[inline(always)]
    fn apply<A: Applier>(self, to: A) -> A::Output {
        match self {
            Self::Copy => to.bits(|a, _| a),
            Self::Xor => to.bits(|a, b| a ^ b),
            Self::Int(Func::Add) => to.bits(u64::wrapping_add),
            Self::Int(Func::Sub) => to.bits(u64::wrapping_sub),
            Self::Int(Func::Mul) => to.bits(u64::wrapping_mul),
            Self::Int(Func::And) => to.bits(|a, b| a & b),
            Self::Int(Func::Or) => to.bits(|a, b| a | b),
            Self::Int(Func::Shr) => to.ints(|a, b| a >> (b as u64).min(63)),
            Self::Int(Func::Eq) => to.ints(|a, b| (a == b).into()),
            Self::Int(Func::Lt) => to.ints(|a, b| (a < b).into()),
            Self::Int(Func::Le) => to.ints(|a, b| (a <= b).into()),
            Self::Int(func) => to.ints(|a, b| func.on_ints(a, b)),
            Self::Real(Func::Add) => to.reals(|a, b| a + b),
            Self::Real(Func::Sub) => to.reals(|a, b| a - b),
            Self::Real(Func::Mul) => to.reals(|a, b| a * b),
            Self::Real(func @ (Func::Eq | Func::Lt | Func::Le)) => {
                to.bits(|a, b| func.compare(real(a), real(b)).into())
            }
            Self::Real(func) => to.reals(|a, b| func.on_reals(a.into(), b.into()) as f32),
            Self::Approx(approx) => to.reals(|a, _| approximate(approx, a)),
            Self::Cast(from, dtype) => to.bits(|a, _| cast(from, dtype, a)),
            Self::Unpack(dtype @ (DType::F16 | DType::Bf16), _) => {
                to.bits(|word, part| from_real(from_half(dtype, (word >> (16 * (part & 1))) as u16)))
            }
            Self::Bits(dtype) => to.bits(|a, _| dtype.encode(real(a)).into()),
            Self::FromBits(dtype) => to.bits(|a, _| from_real(dtype.decode(a as u32))),
            Self::Unpack(dtype @ (DType::F8e4m3 | DType::F8e5m2), _) => {
                to.bits(|word, part| from_real(dtype.decode((word >> (8 * (part & 3))) as u32)))
            }
            Self::Unpack(dtype, ty) => to.bits(|word, part| unpack_integer(dtype, ty, word, part)),
            Self::Place(dtype) => to.bits(|value, part| place(dtype, value, part)),
        }
    }
}
