//! What can go wrong between a plan and its results.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("no usable GPU: {0}")]
    NoGpu(String),
    #[error("no usable NVRTC: {0}")]
    NoNvrtc(String),
    #[error("NVRTC refused a generated kernel: {0}")]
    Compile(String),
    #[error("too little GPU memory: {} MiB more are needed, and {} MiB are free", needed.div_ceil(1 << 20), free >> 20)]
    OutOfMemory { needed: u64, free: u64 },
    #[error("{call} failed with {name}")]
    Driver { call: String, name: String },
    #[error("the kernels did not end within {} ms", .0.as_millis())]
    Hang(std::time::Duration),
    #[error("the timing process {0}")]
    Worker(String),
    /// Tensors or pointers that do not fit the plan.
    #[error("{0}")]
    Argument(String),
}

pub type Result<T> = std::result::Result<T, Error>;
