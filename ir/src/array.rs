//! A tensor's elements on the host.

use crate::dtype::DType;
use crate::scalar::Scalar;

/// Dense, row-major and little-endian, as on the GPU and in a safetensors file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    pub shape: Vec<u64>,
    pub dtype: DType,
    pub bytes: Vec<u8>,
}

impl Array {
    /// The values cast to `dtype`.
    pub fn from_values(shape: Vec<u64>, dtype: DType, values: impl IntoIterator<Item = Scalar>) -> Self {
        let mut bytes = Vec::new();
        for value in values {
            let bits = match dtype {
                DType::F32 => u64::from((value.to_f64() as f32).to_bits()),
                DType::F16 => half::f16::from_f32(value.to_f64() as f32).to_bits().into(),
                DType::Bf16 => half::bf16::from_f32(value.to_f64() as f32).to_bits().into(),
                _ => value.cast(dtype).to_i64() as u64,
            };
            bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.bytes() as usize]);
        }
        Array { shape, dtype, bytes }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.bytes() as usize
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The element at a row-major offset.
    #[inline]
    pub fn get(&self, offset: usize) -> Scalar {
        let size = self.dtype.bytes() as usize;
        let mut word = [0; 8];
        word[..size].copy_from_slice(&self.bytes[offset * size..][..size]);
        let bits = u64::from_le_bytes(word);
        match self.dtype {
            DType::F32 => Scalar::real(f32::from_bits(bits as u32).into()),
            DType::F16 => Scalar::real(half::f16::from_bits(bits as u16).to_f64()),
            DType::Bf16 => Scalar::real(half::bf16::from_bits(bits as u16).to_f64()),
            _ => Scalar::Int(bits as i64).cast(self.dtype),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = Scalar> + '_ {
        (0..self.len()).map(|offset| self.get(offset))
    }
}
