//! The GPU that kernels are made for: its limits, and the rates that the cost model uses.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The shared memory and the size of a cluster that a kernel may have without asking.
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
pub const PORTABLE_CLUSTER: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Arch {
    #[serde(rename = "sm_80")]
    Sm80,
    #[serde(rename = "sm_90a")]
    Sm90a,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub arch: Arch,
    pub multiprocessors: u64,
    /// The most that one block may use.
    pub shared_bytes: u64,
    pub l2_bytes: u64,
    pub max_cluster: u64,
    pub cycles_per_us: f64,
    pub memory_bytes_per_us: f64,
    /// Dense 16-bit matrix work, counting a multiply-add as two.
    pub matrix_flops_per_us: f64,
    /// What a launch costs beyond its traffic.
    pub launch_us: f64,
    /// Candidates are checked on the card, which some choices of arithmetic rely on.
    #[serde(default)]
    pub is_checked: bool,
    /// The kernel just before a call may have written a constant, so the call's first kernel waits for it at once.
    #[serde(default)]
    pub wait_first: bool,
}

/// What an architecture has beyond sm_80. Its matrix instructions are rows of [`crate::instruction::MATRIX`].
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub clusters: bool,
    /// Rings are filled by TMA, and not by `cp.async`.
    pub tma: bool,
    /// A kernel can start while the one before it still runs.
    pub dependent_launch: bool,
}

impl Arch {
    pub fn abilities(self) -> Abilities {
        match self {
            Self::Sm80 => Abilities { clusters: false, tma: false, dependent_launch: false },
            Self::Sm90a => Abilities { clusters: true, tma: true, dependent_launch: true },
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm90a => "sm_90a",
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Target {
    /// The usual card of an architecture (an A100 or an H100), for when none is present to be asked.
    pub fn typical(arch: Arch) -> Self {
        match arch {
            Arch::Sm80 => Target {
                arch,
                multiprocessors: 108,
                shared_bytes: 163 << 10,
                l2_bytes: 40 << 20,
                max_cluster: 1,
                cycles_per_us: 1410.0,
                memory_bytes_per_us: 1.8e6,
                matrix_flops_per_us: 300e6,
                launch_us: 2.0,
                wait_first: false,
                is_checked: false,
            },
            Arch::Sm90a => Target {
                arch,
                multiprocessors: 132,
                shared_bytes: 227 << 10,
                l2_bytes: 50 << 20,
                max_cluster: 16,
                cycles_per_us: 1750.0,
                memory_bytes_per_us: 3.15e6,
                matrix_flops_per_us: 800e6,
                launch_us: 1.6,
                wait_first: false,
                is_checked: false,
            },
        }
    }
}
