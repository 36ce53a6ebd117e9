//! Compiles the kernels of plans, in parallel and each once.

use crate::error::{Error, Result};
use crate::nvrtc::Nvrtc;
use crate::resources::Resources;
use crate::rig::Helpers;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use superopt_codegen::cuda::kernel_source;
use superopt_codegen::preparation::with_preparation;
use superopt_ir::launch::{Buffer, Calling, Plan};
use superopt_ir::program::Tensor;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Kernel, TensorMap};

pub(crate) type Cubin = Arc<[u8]>;

/// A kernel's machine code, and how it is launched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Binary {
    pub cubin: Cubin,
    pub maps: Vec<TensorMap>,
    pub grid: Grid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub cluster: u32,
    pub shared_bytes: u32,
    pub dependent: bool,
}

/// A plan with machine code in place of its thread programs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compiled {
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) outputs: Vec<Tensor>,
    pub(crate) workspace_bytes: u64,
    pub(crate) binaries: Vec<Binary>,
    /// A position in `binaries`, and the arguments.
    pub(crate) launches: Vec<(usize, Vec<Buffer>)>,
    pub(crate) calling: Calling,
    /// The major version of the NVRTC that made it. An older driver cannot load it.
    pub cuda: i32,
}

pub(crate) type Launches<'a> = Vec<&'a (usize, Vec<Buffer>)>;

impl Compiled {
    /// For each launch.
    pub fn resources(&self) -> Vec<Option<Resources>> {
        self.launches.iter().map(|&(binary, _)| Resources::of(&self.binaries[binary].cubin)).collect()
    }

    /// Nothing unless an input is frozen.
    pub fn prepared_bytes(&self) -> Option<u64> {
        self.calling.preparation.as_ref().map(|own| own.bytes)
    }

    /// The launches, inputs and outputs of a call.
    pub(crate) fn at(&self, dims: &[u64]) -> Result<(Launches<'_>, [Cow<'_, [Tensor]>; 2])> {
        let launches = self.calling.select(dims, &self.launches).map_err(|error| Error::Argument(error.to_string()))?;
        Ok((launches, self.calling.tensors(dims, &self.inputs, &self.outputs)))
    }
}

pub struct Compiler {
    nvrtc: &'static Nvrtc,
    chip: String,
    by_source: Mutex<FxHashMap<String, Arc<OnceLock<Result<Cubin>>>>>,
    helpers: Helpers,
}

impl Compiler {
    /// A compiler for a chip such as `sm_90a`.
    pub fn new(chip: &str) -> Result<Self> {
        Ok(Compiler {
            nvrtc: Nvrtc::get()?,
            chip: chip.into(),
            by_source: Mutex::default(),
            helpers: Helpers::default(),
        })
    }

    pub fn compile(&self, plan: &Plan) -> Result<Compiled> {
        self.prepare([plan]);
        self.collect(plan)
    }

    /// The helper processes that have compiled for it, and wait for more.
    pub fn helpers(&self) -> usize {
        self.helpers.idle()
    }

    /// Compiles the plans' kernels on all cores, earlier plans first, for `collect` to find.
    pub(crate) fn prepare<'a>(&self, plans: impl IntoIterator<Item = &'a Plan>) {
        self.prepare_while(plans, || true);
    }

    /// As `prepare`, but it begins no kernel once they are no longer wanted.
    pub(crate) fn prepare_while<'a>(
        &self,
        plans: impl IntoIterator<Item = &'a Plan>,
        are_wanted: impl Fn() -> bool + Sync,
    ) {
        let mut seen = FxHashSet::default();
        let kernels = plans.into_iter().flat_map(|plan| plan.launches.iter().map(|launch| (&launch.kernel, plan.arch)));
        let distinct: Vec<_> = kernels.filter(|&kernel| seen.insert(kernel)).collect();
        let threads = rayon::current_num_threads().min(distinct.len());
        let wanted = distinct.into_iter().take_while(|_| are_wanted());
        // Not on rayon's threads: these often wait, and would keep a search from running.
        let queue = Mutex::new(wanted);
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| std::iter::from_fn(next).for_each(|(kernel, arch)| drop(self.binary(kernel, arch))));
            }
        });
    }

    /// Compiles on this thread whatever no other has begun, and waits for the rest.
    pub(crate) fn collect(&self, plan: &Plan) -> Result<Compiled> {
        let plan = &*with_preparation(plan);
        let (mut positions, mut binaries, mut launches) = (FxHashMap::default(), Vec::new(), Vec::new());
        for launch in &plan.launches {
            let position = *positions.entry(&launch.kernel).or_insert(binaries.len());
            if position == binaries.len() {
                binaries.push(self.binary(&launch.kernel, plan.arch)?);
            }
            launches.push((position, launch.buffers.clone()));
        }
        let (inputs, outputs) = (plan.inputs.clone(), plan.outputs.clone());
        Ok(Compiled {
            inputs,
            outputs,
            workspace_bytes: plan.workspace_bytes,
            binaries,
            launches,
            calling: plan.calling.clone(),
            cuda: self.nvrtc.version.0,
        })
    }

    /// Whether `collect` would not have to wait.
    pub(crate) fn has(&self, plan: &Plan) -> bool {
        let kernels = FxHashSet::from_iter(plan.launches.iter().map(|launch| &launch.kernel));
        kernels.into_iter().map(|kernel| kernel_source(kernel, plan.arch)).all(|source| {
            let by_source = self.by_source.lock().unwrap_or_else(PoisonError::into_inner);
            by_source.get(&source).is_some_and(|slot| slot.get().is_some())
        })
    }

    fn binary(&self, kernel: &Kernel, arch: Arch) -> Result<Binary> {
        let &Kernel { blocks, threads, cluster, shared_bytes, dependent, .. } = kernel;
        let grid = Grid { blocks, threads, cluster, shared_bytes, dependent };
        Ok(Binary { cubin: self.cubin(&kernel_source(kernel, arch))?, maps: kernel.maps.clone(), grid })
    }

    pub(crate) fn cubin(&self, source: &str) -> Result<Cubin> {
        let mut by_source = self.by_source.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = by_source.entry(source.into()).or_default().clone();
        drop(by_source);
        slot.get_or_init(|| self.helpers.compile(self.nvrtc, source, &self.chip).map(Cubin::from)).clone()
    }
}
