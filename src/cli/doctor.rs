//! `superopt doctor`: what it finds on this machine.

use super::{DONE, FAILED, say};
use crate::Result;
use superopt_runtime::{Device, Nvrtc};

/// Fails only if not even a search can run.
pub(super) fn main() -> Result<u8> {
    let (z3, nvrtc, device) = (superopt_verify::z3_version(), Nvrtc::get(), Device::open(0));
    let row = |name: &str, text: String| say(format_args!("{name:9}{text}"));
    row("superopt", env!("CARGO_PKG_VERSION").into())?;
    row("Z3", z3.clone().unwrap_or_else(|old| old.to_string()))?;
    match &nvrtc {
        Ok(Nvrtc { version: (major, minor), path, .. }) => row("NVRTC", format!("{major}.{minor}, {}", path.display())),
        Err(missing) => row("NVRTC", missing.to_string()),
    }?;
    match &device {
        Ok(device @ Device { name, driver: (major, minor), memory_bytes, .. }) => {
            row("driver", format!("for CUDA {major}.{minor}"))?;
            row("GPU", format!("{name}, {}, {} GiB", device.chip(), memory_bytes >> 30))
        }
        Err(missing) => {
            row("GPU", format!("{missing}; tuning needs sm_80 or newer, with NVIDIA's driver 570 or newer"))
        }
    }?;
    row(
        "cache",
        crate::cache::folder().map_or("none; set SUPEROPT_CACHE_DIR".into(), |path| path.display().to_string()),
    )?;
    say(match (&z3, nvrtc.is_ok() && device.is_ok()) {
        (Err(_), _) => "superopt cannot search here.",
        (Ok(_), false) => {
            "superopt can search, write and emulate kernels here, but cannot time them or run them on a GPU."
        }
        (Ok(_), true) => "superopt can do everything here.",
    })?;
    Ok(if z3.is_ok() { DONE } else { FAILED })
}
