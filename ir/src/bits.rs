//! The bits of elements, and rounding to the 8-bit floats.

use crate::dtype::{DType, Kind};
use crate::scalar::Scalar;
use half::{bf16, f16};

const F64_MANTISSA: u32 = 52;
const F8_SIGN: u32 = 0x80;
const F8_NAN: u32 = 0x7f;
const E5M2_INFINITY: u32 = 0x7c;

fn low(bits: u32) -> u64 {
    u64::MAX >> (64 - bits)
}

impl DType {
    pub fn bits(self) -> u32 {
        8 * self.bytes() as u32
    }

    /// The stored bits of a float type's mantissa.
    fn mantissa(self) -> u32 {
        match self {
            Self::F8e5m2 => 2,
            Self::F8e4m3 => 3,
            Self::Bf16 => 7,
            Self::F16 => 10,
            _ => 23,
        }
    }

    /// The bits of the nearest value of a float type, ties to even. What rounds beyond its range becomes an infinity,
    /// or NaN in f8e4m3, which has none.
    #[inline]
    pub fn encode(self, value: f32) -> u32 {
        let (least_exponent, overflow) = match self {
            Self::F8e4m3 => (-6, F8_NAN),
            Self::F8e5m2 => (-14, E5M2_INFINITY),
            Self::F16 => return f16::from_f32(value).to_bits().into(),
            Self::Bf16 => return bf16::from_f32(value).to_bits().into(),
            _ => return value.to_bits(),
        };
        let exponent = libm::ilogbf(value).clamp(least_exponent, f32::MAX_EXP);
        let steps = libm::ldexpf(value.abs(), self.mantissa() as i32 - exponent).round_ties_even() as u32;
        let size = steps.saturating_add(((exponent - least_exponent) as u32) << self.mantissa()).min(overflow);
        (value.to_bits() >> 24) & F8_SIGN | if value.is_nan() { F8_NAN } else { size }
    }

    /// The value of a float type that the low bits stand for.
    #[inline]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            Self::F8e4m3 if bits & F8_NAN == F8_NAN => f32::from_bits((bits & F8_SIGN) << 24 | f32::NAN.to_bits()),
            // As an f16, its exponent is 8 too low.
            Self::F8e4m3 => 256.0 * Self::F16.decode((bits & F8_SIGN) << 8 | (bits & F8_NAN) << 7),
            Self::F8e5m2 => Self::F16.decode(bits << 8),
            Self::F16 => f16::from_bits(bits as u16).to_f32_const(),
            Self::Bf16 => f32::from_bits(bits << 16),
            _ => f32::from_bits(bits),
        }
    }
}

impl Scalar {
    /// The element of `dtype` with these low bits. A NaN keeps its sign and payload.
    #[inline]
    pub fn from_bits(dtype: DType, bits: u64) -> Scalar {
        if dtype.kind() != Kind::Real {
            return Scalar::Int((bits & low(dtype.bits())) as i64).cast(dtype);
        }
        let value = dtype.decode(bits as u32);
        if !value.is_nan() {
            return Scalar::real(value.into());
        }
        let payload = (bits & low(dtype.mantissa())) << (F64_MANTISSA - dtype.mantissa());
        Scalar::Real((bits >> (dtype.bits() - 1)) << 63 | f64::INFINITY.to_bits() | payload)
    }

    /// The bits of the value as an element of `dtype`, with zeros above.
    #[inline]
    pub fn to_bits(self, dtype: DType) -> u64 {
        match self {
            _ if dtype.kind() != Kind::Real => self.cast(dtype).to_i64() as u64 & low(dtype.bits()),
            Self::Real(bits) if self.to_f64().is_nan() => {
                let kept = (bits & low(F64_MANTISSA)) >> (F64_MANTISSA - dtype.mantissa());
                let payload = if kept == 0 { low(dtype.mantissa()) } else { kept };
                (bits >> 63) << (dtype.bits() - 1) | u64::from(dtype.encode(f32::INFINITY)) | payload
            }
            _ => dtype.encode(self.to_f64() as f32).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_of_a_float_comes_back() {
        for dtype in [DType::F8e4m3, DType::F8e5m2, DType::F16, DType::Bf16] {
            for bits in 0..1 << dtype.bits() {
                assert_eq!(Scalar::from_bits(dtype, bits).to_bits(dtype), bits, "{dtype}");
            }
        }
    }

    #[test]
    fn a_type_holds_just_the_narrow_types_whose_values_it_has() {
        for (wide, narrow) in DType::ALL.into_iter().flat_map(|wide| DType::ALL.map(|narrow| (wide, narrow))) {
            let stays = |bits| {
                let value = Scalar::from_bits(narrow, bits);
                Scalar::real(value.cast(wide).to_f64()) == Scalar::real(value.to_f64())
            };
            if narrow.bytes() == 1 {
                assert_eq!(wide.holds(narrow), (0..256).all(stays), "{wide} and {narrow}");
            }
        }
    }
}
