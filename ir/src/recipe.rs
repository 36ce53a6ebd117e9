//! A recipe: everything that was decided on the way from a program to its kernels.

use crate::derivation::Derivation;
use crate::family::Mapping;
use crate::fusion::Fusion;
use crate::program::Program;
use crate::term::TensorId;
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    /// The variant in the plan's order, and the steps that lead to it from the normalised input.
    pub program: Program,
    pub derivation: Derivation,
    /// `None` for the plain lowering, which has one kernel for each definition.
    pub cuts: Option<Vec<Cut>>,
    pub instances: Vec<Instance>,
}

/// Consecutive definitions that one instance computes. Those in no cut are recomputed, or have no needed elements.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    pub definitions: Range<usize>,
    /// The earlier definitions that it computes again instead of reading their tensors, in order.
    #[serde(default)]
    pub recomputed: Vec<usize>,
    /// A position in `Recipe::instances`. Equal cuts share one.
    pub instance: usize,
    /// The program's tensor behind each of the fusion's. Those of the fusion that follow stay on chip.
    pub tensors: Vec<TensorId>,
}

/// A family with values for its symbols.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Instance {
    pub fusion: Fusion,
    pub mapping: Mapping<u64>,
    /// For the kernel's comment.
    pub description: String,
}

/// What the tile programs of an instance store. The proof holds it to the instance, and the kernels to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Witness {
    /// The instance's, with the tensors and terms of partial results added, and a piece for each phase.
    pub fusion: Fusion,
    /// For each kernel, the tensor behind each of its buffers.
    pub kernels: Vec<Vec<TensorId>>,
}

impl Cut {
    /// The positions of all the definitions that it computes, in order.
    pub fn computed(&self) -> impl Iterator<Item = usize> {
        self.recomputed.iter().copied().chain(self.definitions.clone())
    }
}

impl Recipe {
    /// The program as it is, by the plain lowering.
    pub fn plain(program: &Program) -> Recipe {
        Recipe { program: program.clone(), derivation: Derivation::default(), cuts: None, instances: Vec::new() }
    }
}
