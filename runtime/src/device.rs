//! The GPU that is present, and the target that describes it.

use crate::driver::{self, call};
use crate::error::{Error, Result};
use cudarc::driver::sys::CUdevice_attribute::*;
use superopt_graph::target::{Arch, Target};

/// The share of the memory bus's peak rate that a kernel which only reads reaches.
const REACHABLE_BANDWIDTH: f64 = 0.94;

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub ordinal: u32,
    pub name: String,
    pub capability: (u64, u64),
    /// The newest CUDA version that the driver runs.
    pub driver: (i32, i32),
    pub memory_bytes: u64,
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

    /// This GPU, held to what `arch` allows. Fails if it cannot run such kernels.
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
