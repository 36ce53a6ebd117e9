//! The interpreter's tensors, whose elements are all 64 bits wide.

use crate::limits::RANK;
use rayon::prelude::*;
use std::sync::Arc;
use superopt_ir::array::Array;
use superopt_ir::dtype::Kind;
use superopt_ir::error::Result;
use superopt_ir::memory::allocate;
use superopt_ir::scalar::Scalar;

/// The elements that are worth handing to a thread.
const CHUNK: usize = 1024;

#[derive(Clone)]
pub(super) struct Tensor {
    pub shape: Vec<u64>,
    pub kind: Kind,
    /// The bits of an `f64` or an `i64` for each element.
    words: Arc<Vec<u64>>,
}

fn word(value: Scalar) -> u64 {
    if let Scalar::Real(bits) = value { bits } else { value.to_i64() as u64 }
}

/// The indices of a row-major offset, followed by zeros.
fn position(mut offset: u64, shape: &[u64]) -> [u64; RANK] {
    let mut at = [0; RANK];
    for (index, extent) in at.iter_mut().zip(shape).rev() {
        (*index, offset) = (offset % extent, offset / extent);
    }
    at
}

impl Tensor {
    pub fn scalar(value: Scalar) -> Self {
        Tensor { shape: Vec::new(), kind: value.kind(), words: vec![word(value)].into() }
    }

    pub fn from_array(array: &Array) -> Result<Self> {
        let flat = Self::generate(&[array.len() as u64], array.dtype.kind(), |at| {
            Scalar::from_bits(array.dtype, array.bits(at[0] as usize))
        })?;
        Ok(flat.reshaped(&array.shape))
    }

    /// From the element at each position.
    pub fn generate(shape: &[u64], kind: Kind, element: impl Fn(&[u64]) -> Scalar + Sync) -> Result<Self> {
        let mut words = allocate(shape.iter().product())?;
        words.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, words)| {
            let at = &mut position((chunk * CHUNK) as u64, shape)[..shape.len()];
            for slot in words {
                *slot = word(element(at));
                for (index, &extent) in at.iter_mut().zip(shape).rev() {
                    *index += 1;
                    if *index < extent {
                        break;
                    }
                    *index = 0;
                }
            }
        });
        Ok(Tensor { shape: shape.to_vec(), kind, words: words.into() })
    }

    /// From the row at each position of all axes but the last, which is not empty.
    pub fn by_rows(shape: &[u64], kind: Kind, row: impl Fn(&[u64]) -> Vec<Scalar> + Sync) -> Result<Self> {
        let (front, width) = (&shape[..shape.len() - 1], shape[shape.len() - 1] as usize);
        let mut words = allocate(shape.iter().product())?;
        words.par_chunks_mut(width).with_min_len(CHUNK.div_ceil(width)).enumerate().for_each(|(number, words)| {
            let values = row(&position(number as u64, front)[..front.len()]);
            words.iter_mut().zip(values).for_each(|(slot, value)| *slot = word(value));
        });
        Ok(Tensor { shape: shape.to_vec(), kind, words: words.into() })
    }

    pub fn reshaped(&self, shape: &[u64]) -> Self {
        Tensor { shape: shape.to_vec(), ..self.clone() }
    }

    pub fn permuted(&self, perm: &[usize]) -> Result<Self> {
        if perm.is_sorted() {
            return Ok(self.clone());
        }
        let shape: Vec<u64> = perm.iter().map(|&axis| self.shape[axis]).collect();
        let strides: Vec<u64> = perm.iter().map(|&axis| self.shape[axis + 1..].iter().product()).collect();
        Self::generate(&shape, self.kind, |at| self.get(at.iter().zip(&strides).map(|(i, stride)| i * stride).sum()))
    }

    pub fn get(&self, offset: u64) -> Scalar {
        self.decode(self.words[offset as usize])
    }

    pub fn decode(&self, word: u64) -> Scalar {
        match self.kind {
            Kind::Real => Scalar::Real(word),
            Kind::Int => Scalar::Int(word as i64),
            Kind::Bool => Scalar::Bool(word != 0),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = Scalar> + '_ {
        self.words.iter().map(|&word| self.decode(word))
    }

    /// An element, with broadcasting: leading indices and those of unit axes are ignored.
    pub fn at(&self, at: &[u64]) -> Scalar {
        self.get(offset(&self.shape, at))
    }

    /// The element at `at` with one index replaced.
    pub fn along(&self, at: &[u64], axis: usize, index: u64) -> Scalar {
        let indices = at.iter().enumerate().map(|(other, &own)| if other == axis { index } else { own });
        self.get(indices.zip(&self.shape).fold(0, |offset, (index, extent)| offset * extent + index))
    }

    /// The words along the last axis, with broadcasting of the other indices.
    pub fn row(&self, at: &[u64]) -> &[u64] {
        let (front, width) = (&self.shape[..self.shape.len() - 1], self.shape[self.shape.len() - 1]);
        &self.words[(offset(front, at) * width) as usize..][..width as usize]
    }
}

fn offset(shape: &[u64], at: &[u64]) -> u64 {
    let own = at[at.len() - shape.len()..].iter().zip(shape);
    own.fold(0, |offset, (&index, &extent)| if extent == 1 { offset } else { offset * extent + index })
}

/// `indices` in a buffer that can be changed, and needs no allocation.
pub(super) fn copied(indices: &[u64]) -> [u64; RANK] {
    let mut copy = [0; RANK];
    copy[..indices.len()].copy_from_slice(indices);
    copy
}
