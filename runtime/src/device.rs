//! The GPU that is present, and the target that describes it.

use crate::compile::{Compiler, Grid};
use crate::driver::{self, Context, call};
use crate::error::{Error, Result};
use crate::launch::Function;
use cudarc::driver::sys::CUdevice_attribute::*;
use superopt_ir::launch::Plan;
use superopt_ir::target::{Arch, Target};

/// The share of the memory bus's peak rate that a kernel which only reads reaches.
const REACHABLE_BANDWIDTH: f64 = 0.94;
/// A cluster lies within one of a card's groups of multiprocessors.
const MOST_GROUPS: u64 = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub ordinal: u32,
    pub name: String,
    pub capability: (u64, u64),
    /// The newest CUDA version that the driver runs.
    pub driver: (i32, i32),
    pub memory_bytes: u64,
    /// Only one process at a time may have a context on it.
    pub is_exclusive: bool,
    multiprocessors: u64,
    shared_bytes: u64,
    pub(crate) l2_bytes: u64,
    peak_bytes_per_us: f64,
}

impl Device {
    /// Asks the driver, without making a context.
    pub fn open(ordinal: u32) -> Result<Device> {
        let driver = driver::start()?;
        let handle = driver::device(ordinal)?;
        let ask = |attribute| {
            let mut value = 0;
            // SAFETY: the result goes to a live integer.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, handle)) }.map(|()| value as u64)
        };
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: the buffer has the stated length.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, handle))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, handle))?;
        }
        let memory_mhz = ask(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? as f64 / 1e3;
        let device = Device {
            ordinal,
            name: String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into(),
            capability: (
                ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            driver,
            memory_bytes: memory_bytes as u64,
            is_exclusive: ask(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? != 0,
            multiprocessors: ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: ask(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            peak_bytes_per_us: 2.0 * memory_mhz * ask(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? as f64 / 8.0,
        };
        if device.capability.0 < 8 {
            return Err(Error::NoGpu(format!("the {} is {}, older than sm_80", device.name, device.chip())));
        }
        Ok(device)
    }

    /// The richest architecture that it runs.
    pub fn arch(&self) -> Arch {
        if self.capability == (9, 0) { Arch::Sm90a } else { Arch::Sm80 }
    }

    /// What to compile for.
    pub fn chip(&self) -> String {
        match self.arch() {
            Arch::Sm90a => Arch::Sm90a.name().into(),
            Arch::Sm80 => format!("sm_{}{}", self.capability.0, self.capability.1),
        }
    }

    /// The most blocks in a cluster when each fills a multiprocessor. It needs sm_90a, and on a part of a card also
    /// NVRTC and a context.
    pub fn largest_cluster(&self) -> Result<u64> {
        let largest = Target::typical(Arch::Sm90a).max_cluster;
        // Multiprocessors come in pairs, so with this many some group of them holds the largest cluster.
        if self.multiprocessors > MOST_GROUPS * (largest - 2) {
            return Ok(largest);
        }
        let context = Context::primary(self.ordinal)?;
        let _entered = context.enter()?;
        let cubin = Compiler::new(&self.chip())?.cubin("extern \"C\" __global__ void probe() {}")?;
        let (cluster, shared_bytes) = (largest as u32, self.shared_bytes as u32);
        let grid = Grid { blocks: cluster, threads: 128, cluster, shared_bytes, dependent: false };
        Function::load(context, &cubin, "probe", grid)?.largest_cluster(grid)
    }

    /// Fails if the plan's kernels are for another architecture, or need more shared memory than this GPU has.
    pub fn admit(&self, plan: &Plan) -> Result<()> {
        self.target(plan.arch)?;
        let needed = plan.launches.iter().map(|launch| u64::from(launch.kernel.shared_bytes)).max().unwrap_or(0);
        if needed > self.shared_bytes {
            return Err(Error::NoGpu(format!(
                "a kernel needs {needed} bytes of shared memory, and the {} has {}; optimize the graph again on this \
                 card, or for the target sm_86",
                self.name, self.shared_bytes
            )));
        }
        Ok(())
    }

    /// This GPU, held to what `arch` allows. Fails if it cannot run such kernels. Its clusters are not asked about.
    pub fn target(&self, arch: Arch) -> Result<Target> {
        if arch != Arch::Sm80 && arch != self.arch() {
            return Err(Error::NoGpu(format!("the {} is {}, and cannot run {arch} kernels", self.name, self.chip())));
        }
        let typical = Target::typical(arch);
        let measured = (self.peak_bytes_per_us > 0.0).then_some(REACHABLE_BANDWIDTH * self.peak_bytes_per_us);
        let size = self.multiprocessors as f64 / typical.multiprocessors as f64;
        Ok(Target {
            multiprocessors: self.multiprocessors,
            shared_bytes: self.shared_bytes.min(typical.shared_bytes),
            l2_bytes: self.l2_bytes,
            memory_bytes_per_us: measured.unwrap_or(typical.memory_bytes_per_us),
            matrix_flops_per_us: typical.matrix_flops_per_us * size,
            ..typical
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;
    use superopt_ir::Numerics;

    #[test]
    fn a_small_card_refuses_kernels_that_do_not_fit_it() {
        let card = Device {
            ordinal: 0,
            name: "L4".into(),
            capability: (8, 9),
            driver: (13, 0),
            memory_bytes: 24 << 30,
            is_exclusive: false,
            multiprocessors: 58,
            shared_bytes: 99 << 10,
            l2_bytes: 48 << 20,
            peak_bytes_per_us: 3e5,
        };
        let text = r#"{"inputs": [{"name": "x", "shape": [4], "dtype": "f32"}],
            "nodes": [{"name": "y", "op": "exp", "inputs": ["x"]}], "outputs": ["y"]}"#;
        let program = superopt_graph::lower(&superopt_graph::parse(text.as_bytes(), "").unwrap(), Numerics::Stable);
        let admit = |bytes| {
            let mut plan = superopt_codegen::naive::naive(&program, Arch::Sm80, false);
            Arc::make_mut(&mut plan.launches[0].kernel).shared_bytes = bytes;
            card.admit(&plan).map_err(|error| error.to_string())
        };
        assert_eq!(admit(99 << 10), Ok(()));
        assert!(admit(100 << 10).unwrap_err().contains("needs 102400 bytes of shared memory, and the L4 has 101376"));
    }
}
