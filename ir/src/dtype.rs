//! Element types, and the three kinds of value that they widen to.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of a tensor's elements in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    F32,
    F16,
    Bf16,
    I64,
    I32,
    I8,
    U8,
    Bool,
    /// PyTorch's `float8_e4m3fn`, which has no infinity.
    F8e4m3,
    F8e5m2,
}

/// What a term computes with: truth values, wrapping 64-bit integers, or reals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Bool,
    Int,
    Real,
}

impl DType {
    pub const ALL: [DType; 10] = [
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::I64,
        Self::I32,
        Self::I8,
        Self::U8,
        Self::Bool,
        Self::F8e4m3,
        Self::F8e5m2,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I64 => "i64",
            Self::I32 => "i32",
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::Bool => "bool",
            Self::F8e4m3 => "f8e4m3",
            Self::F8e5m2 => "f8e5m2",
        }
    }

    pub fn bytes(self) -> u64 {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::I8 | Self::U8 | Self::Bool | Self::F8e4m3 | Self::F8e5m2 => 1,
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 | Self::F8e4m3 | Self::F8e5m2 => Kind::Real,
            Self::I64 | Self::I32 | Self::I8 | Self::U8 => Kind::Int,
            Self::Bool => Kind::Bool,
        }
    }

    /// Whether this is one of the 16-bit float types, which tensor cores take.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    /// Whether this is one of the 8-bit float types. Rounding to one is a step of the mathematics, as `floor` is.
    pub fn is_f8(self) -> bool {
        matches!(self, Self::F8e4m3 | Self::F8e5m2)
    }

    /// The greatest finite value of an 8-bit float type.
    pub fn f8_limit(self) -> Option<f64> {
        match self {
            Self::F8e4m3 => Some(448.0),
            Self::F8e5m2 => Some(57344.0),
            _ => None,
        }
    }

    /// Whether every value of `other` is one of this type.
    pub fn holds(self, other: DType) -> bool {
        match (self, other) {
            _ if self == other => true,
            (_, Self::Bool) | (Self::F32, Self::F16 | Self::Bf16) | (Self::I64, Self::I32) => true,
            (_, Self::I8 | Self::U8) => self.bytes() > 1,
            (Self::F32 | Self::F16 | Self::Bf16, Self::F8e4m3 | Self::F8e5m2) => true,
            _ => false,
        }
    }

    /// The least and greatest value of an integer type.
    pub fn int_range(self) -> Option<(i64, i64)> {
        match self {
            Self::I64 => Some((i64::MIN, i64::MAX)),
            Self::I32 => Some((i32::MIN.into(), i32::MAX.into())),
            Self::I8 => Some((-128, 127)),
            Self::U8 => Some((0, 255)),
            _ => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
