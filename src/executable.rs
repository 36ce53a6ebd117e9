//! Optimized kernels on a GPU.

use crate::error::{Error, Result};
use crate::graph::{Graph, tensors};
use crate::optimized::Optimized;
use crate::tensor::Tensor;
use std::ffi::c_void;
use std::fmt;
use superopt_runtime::{Compiler, Device, Loaded, Pointers};

/// Kernels that are ready to launch on one GPU, in its primary context. Any number of threads may share them.
pub struct Executable {
    graph: Graph,
    loaded: Loaded,
    workspace_bytes: u64,
}

impl Executable {
    pub(crate) fn new(optimized: &Optimized, ordinal: u32) -> superopt_runtime::Result<Executable> {
        let (device, plan) = (Device::open(ordinal)?, &optimized.found.outcome.plan);
        device.admit(plan)?;
        let compiled = match &optimized.found.compiled {
            Some((chip, compiled)) if *chip == device.chip() && compiled.cuda <= device.driver.0 => compiled.clone(),
            _ => Compiler::new(&device.chip())?.compile(plan)?,
        };
        let loaded = Loaded::new(compiled, ordinal)?;
        Ok(Executable { graph: optimized.graph().clone(), loaded, workspace_bytes: plan.workspace_bytes })
    }

    /// Copies the inputs to the GPU, runs the kernels, and copies the outputs back.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_at(&self.graph.dims_for(inputs.iter().map(Tensor::shape))?, inputs)
    }

    /// As [`run`](Self::run), with a value for each of the graph's [`dims`](Graph::dims).
    pub fn run_at(&self, dims: &[u64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.loaded.run_at(dims, &self.graph.at(dims)?.arrays(inputs)?).map(tensors).map_err(Error::from_runtime)
    }

    /// The size of the workspace that [`launch`](Self::launch) needs, whatever the run-time sizes.
    pub fn workspace_bytes(&self) -> u64 {
        self.workspace_bytes
    }

    /// The size of the buffer that [`prepare`](Self::prepare) fills, if the graph has a `frozen` input.
    pub fn prepared_bytes(&self) -> Option<u64> {
        self.loaded.prepared_bytes()
    }

    /// Queues the work that depends only on `frozen` inputs; the addresses of the others are not used. `prepared` then
    /// goes to each [`launch`](Self::launch), of any sizes, as one more, last input.
    ///
    /// # Safety
    /// As for `launch`. `prepared` is 256-byte aligned, and has room for [`prepared_bytes`](Self::prepared_bytes).
    #[allow(unsafe_code)]
    pub unsafe fn prepare(&self, inputs: &[u64], prepared: u64, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.loaded.prepare(inputs, prepared, stream) }.map_err(Error::from_runtime)
    }

    /// Queues the kernels on a stream, given the device addresses of the graph's inputs and outputs, and a
    /// value for each of its [`dims`](Graph::dims) if it has any.
    ///
    /// It never allocates device memory or synchronises, so it can be captured in a CUDA graph.
    ///
    /// # Safety
    /// - Each tensor is dense and row-major, has the shape that [`Graph::at`] gives, and stays allocated until the
    ///   kernels end. It is an error, and harmless, if one is not 16-byte aligned.
    /// - Outputs overlap nothing, except that one which is `in_place` has its input's address.
    /// - No unfinished work in the stream writes a `constant` input.
    /// - The workspace is 256-byte aligned, was zeroed before its first use, and serves one stream at a time.
    /// - `stream` is null, or a `cudaStream_t` or `CUstream` of this GPU's primary context.
    #[allow(unsafe_code)]
    pub unsafe fn launch(
        &self,
        dims: &[u64],
        inputs: &[u64],
        outputs: &[u64],
        workspace: u64,
        stream: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.loaded.launch_at(dims, Pointers { inputs, outputs, workspace }, stream) }
            .map_err(Error::from_runtime)
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Executable").field("graph", &self.graph.name()).finish_non_exhaustive()
    }
}
