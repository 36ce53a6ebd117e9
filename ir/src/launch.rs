//! The launch plan: the one value that the printed launcher, the runtime and the emulator all read.

use crate::error::Result;
use crate::program::Tensor;
use crate::size::{Dim, Size, check, shape_at};
use crate::target::Arch;
use crate::thread::Kernel;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

pub const WORKSPACE_ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Buffer {
    Input(u32),
    Output(u32),
    /// A 256-byte aligned part of the workspace. Parts whose lifetimes do not overlap may share bytes.
    Workspace {
        offset: u64,
        bytes: u64,
    },
    /// A part, aligned likewise, of the buffer that the preparation fills.
    Prepared {
        offset: u64,
        bytes: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Launch {
    /// Equal kernels are printed and compiled once.
    pub kernel: Arc<Kernel>,
    /// One for each of the kernel's `buffers`.
    pub buffers: Vec<Buffer>,
}

/// Launches, in stream order, that compute the outputs from the inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Plan {
    pub arch: Arch,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub workspace_bytes: u64,
    pub launches: Vec<Launch>,
    pub calling: Calling,
}

/// Positions among a graph's outputs and inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InPlace {
    pub output: usize,
    pub input: usize,
}

/// What a caller must know beyond the inputs and outputs. With dims, a plan's tensors have their shapes at the
/// largest sizes, its workspace serves all sizes, and a call makes only the launches of one box of sizes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Calling {
    /// `Buffer::Input` names such a buffer until it is written, and `Buffer::Output` from then on.
    pub in_place: Vec<InPlace>,
    /// The lists that follow are empty if this is.
    pub dims: Vec<Dim>,
    pub input_shapes: Vec<Vec<Size>>,
    pub output_shapes: Vec<Vec<Size>>,
    /// A call takes the first whose bounds hold its sizes.
    pub boxes: Vec<SizeBox>,
    /// Only a plan with a frozen input gets one, just before it is printed or run.
    pub preparation: Option<Preparation>,
}

/// The work that is done once for all calls, of any sizes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Preparation {
    /// Positions among the plan's launches.
    pub launches: BTreeSet<usize>,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SizeBox {
    /// The least and the greatest value of each dim.
    pub bounds: Vec<(u64, u64)>,
    pub launches: Range<usize>,
    pub workspace_bytes: u64,
}

impl Calling {
    /// Which of a plan's launches a call makes. Fails unless there is a size for each dim, within its range.
    pub fn select<'a, T>(&self, dims: &[u64], launches: &'a [T]) -> Result<Vec<&'a T>> {
        check(&self.dims, dims)?;
        let holds =
            |one: &&SizeBox| one.bounds.iter().zip(dims).all(|(&(low, high), size)| (low..=high).contains(size));
        let served = self.boxes.iter().find(holds).map_or(0..launches.len(), |served| served.launches.clone());
        Ok(served.filter(|&at| !self.prepares(at)).map(|at| &launches[at]).collect())
    }

    pub fn prepares(&self, launch: usize) -> bool {
        self.preparation.as_ref().is_some_and(|own| own.launches.contains(&launch))
    }

    /// Those of a plan's launches that prepare. One that several boxes have is made once.
    pub fn preparing<'a, T: Eq + Hash>(&self, launches: &'a [T]) -> Vec<&'a T> {
        let mut seen = FxHashSet::default();
        let all = self.preparation.iter().flat_map(|own| &own.launches).map(|&at| &launches[at]);
        all.filter(|&launch| seen.insert(launch)).collect()
    }

    /// A plan's inputs and outputs, with their shapes in one call.
    pub fn tensors<'a>(&self, dims: &[u64], inputs: &'a [Tensor], outputs: &'a [Tensor]) -> [Cow<'a, [Tensor]>; 2] {
        [(inputs, &self.input_shapes), (outputs, &self.output_shapes)].map(|(tensors, shapes)| {
            let mut tensors = Cow::from(tensors);
            shapes.iter().enumerate().for_each(|(at, shape)| tensors.to_mut()[at].shape = shape_at(shape, dims));
            tensors
        })
    }
}
