//! Tensors on the host, and the descriptions of a graph's inputs and outputs.

use crate::error::{Error, ErrorKind, Result};
use std::fmt;
use std::sync::Arc;
use superopt_graph::graph::Value;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType as Inner;
use superopt_ir::scalar::Scalar;

/// The type of a tensor's elements. It displays as its name in a graph file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F32,
    F16,
    Bf16,
    I64,
    I32,
    I8,
    U8,
    Bool,
    F8e4m3,
    F8e5m2,
}

macro_rules! same_variants {
    ($value:expr, $from:ident => $to:ident) => {
        match $value {
            $from::F32 => $to::F32,
            $from::F16 => $to::F16,
            $from::Bf16 => $to::Bf16,
            $from::I64 => $to::I64,
            $from::I32 => $to::I32,
            $from::I8 => $to::I8,
            $from::U8 => $to::U8,
            $from::Bool => $to::Bool,
            $from::F8e4m3 => $to::F8e4m3,
            $from::F8e5m2 => $to::F8e5m2,
        }
    };
}

impl DType {
    fn inner(self) -> Inner {
        same_variants!(self, DType => Inner)
    }

    fn of(inner: Inner) -> DType {
        same_variants!(inner, Inner => DType)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner().fmt(f)
    }
}

/// An input or an output of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its name in the graph.
    pub name: String,
    /// Its extents, outermost first.
    pub shape: Vec<u64>,
    /// The type of its elements.
    pub dtype: DType,
}

impl TensorSpec {
    pub(crate) fn of(value: &Value) -> Self {
        TensorSpec { name: value.name.clone(), shape: value.shape.clone(), dtype: DType::of(value.dtype) }
    }
}

/// A dense, row-major tensor in host memory. It is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor(Arc<Array>);

impl Tensor {
    pub(crate) fn new(array: Array) -> Tensor {
        Tensor(Arc::new(array))
    }

    pub(crate) fn array(&self) -> &Array {
        &self.0
    }

    /// A tensor of these little-endian elements.
    pub fn from_bytes(shape: &[u64], dtype: DType, bytes: Vec<u8>) -> Result<Tensor> {
        check_count(shape, dtype.inner().bytes(), bytes.len(), "bytes")?;
        Ok(Tensor::new(Array { shape: shape.to_vec(), dtype: dtype.inner(), bytes }))
    }

    /// A tensor of these values, each cast to `dtype`.
    pub fn from_values(shape: &[u64], dtype: DType, values: &[f64]) -> Result<Tensor> {
        check_count(shape, 1, values.len(), "values")?;
        Ok(Tensor::new(Array::from_values(
            shape.to_vec(),
            dtype.inner(),
            values.iter().map(|&value| Scalar::real(value)),
        )))
    }

    /// Its extents, outermost first.
    pub fn shape(&self) -> &[u64] {
        &self.0.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        DType::of(self.0.dtype)
    }

    /// Its elements, little-endian.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Its elements as numbers.
    pub fn values(&self) -> Vec<f64> {
        self.0.values().map(Scalar::to_f64).collect()
    }
}

fn check_count(shape: &[u64], each: u64, given: usize, unit: &str) -> Result<()> {
    let needed = shape.iter().fold(each, |count, &extent| count.saturating_mul(extent));
    if needed == given as u64 {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Invalid, format!("a tensor of shape {shape:?} takes {needed} {unit}, and got {given}")))
}
