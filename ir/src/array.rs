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
            bytes.extend_from_slice(&value.to_bits(dtype).to_le_bytes()[..dtype.bytes() as usize]);
        }
        Array { shape, dtype, bytes }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.bytes() as usize
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The bits of the element at a row-major offset.
    #[inline]
    pub fn bits(&self, offset: usize) -> u64 {
        let size = self.dtype.bytes() as usize;
        let mut word = [0; 8];
        word[..size].copy_from_slice(&self.bytes[offset * size..][..size]);
        u64::from_le_bytes(word)
    }

    /// The element at a row-major offset. All NaNs are one.
    #[inline]
    pub fn get(&self, offset: usize) -> Scalar {
        match Scalar::from_bits(self.dtype, self.bits(offset)) {
            real @ Scalar::Real(_) => Scalar::real(real.to_f64()),
            other => other,
        }
    }

    pub fn values(&self) -> impl Iterator<Item = Scalar> + '_ {
        (0..self.len()).map(|offset| self.get(offset))
    }
}
