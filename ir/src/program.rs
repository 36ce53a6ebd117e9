//! A program in index algebra: each tensor is an input or is defined by a term over earlier tensors.
//!
//! The definitions are the places where a plan may cut: a defined tensor either reaches global
//! memory, in its `dtype`, or is inlined into its readers unrounded.

use crate::dtype::DType;
use crate::index::Axis;
use crate::term::{TensorId, TermId, Terms};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tensor {
    /// For people only: any text, and not unique.
    pub name: String,
    pub shape: Vec<u64>,
    pub dtype: DType,
    /// No unfinished work in the stream writes it.
    pub constant: bool,
    /// Of an input: its values are the same in every call.
    #[serde(default)]
    pub frozen: bool,
    /// Normalising keeps its definition, since a plan may gain by storing it.
    #[serde(default)]
    pub stays: bool,
}

/// `tensor[axes] = body`, with one axis for each dimension.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Definition {
    pub tensor: TensorId,
    pub axes: Vec<Axis>,
    pub body: TermId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub tensors: Vec<Tensor>,
    pub terms: Terms,
    pub inputs: Vec<TensorId>,
    /// Each reads only inputs and earlier definitions.
    pub definitions: Vec<Definition>,
    /// Distinct defined tensors: an output that is an input, or is listed twice, is a copy.
    pub outputs: Vec<TensorId>,
}

impl Tensor {
    /// Neither constant nor frozen.
    pub fn new(name: String, shape: Vec<u64>, dtype: DType) -> Tensor {
        Tensor { name, shape, dtype, constant: false, frozen: false, stays: false }
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> u64 {
        self.elements() * self.dtype.bytes()
    }
}

impl Program {
    pub fn tensor(&self, tensor: TensorId) -> &Tensor {
        &self.tensors[tensor.0 as usize]
    }
}
