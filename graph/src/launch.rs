//! The launch plan: the one value that the printed launcher, the runtime and the emulator all read.

use crate::program::Tensor;
use crate::target::Arch;
use crate::thread::Kernel;
use serde::{Deserialize, Serialize};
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
}
