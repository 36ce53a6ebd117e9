//! The launch plan: the one value that the printed launcher, the runtime and the emulator all read.

use crate::error::Result;
use crate::program::Tensor;
use crate::size::{Dim, Size, check, shape_at};
use crate::target::Arch;
use crate::thread::Kernel;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Buffer {
    Input(u32),
    Output(u32),
    /// A 256-byte aligned part of the workspace. Parts whose lifetimes do not overlap may share bytes.
    Workspace {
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
    pub fn select<'a, T>(&self, dims: &[u64], launches: &'a [T]) -> Result<&'a [T]> {
        check(&self.dims, dims)?;
        let holds =
            |one: &&SizeBox| one.bounds.iter().zip(dims).all(|(&(low, high), size)| (low..=high).contains(size));
        Ok(self.boxes.iter().find(holds).map_or(launches, |served| &launches[served.launches.clone()]))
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

impl Plan {
    pub fn launches_at(&self, dims: &[u64]) -> Result<&[Launch]> {
        self.calling.select(dims, &self.launches)
    }
}
