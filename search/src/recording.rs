//! A recording: the times of a stated set of candidates, each named by what it is, so that any build can replay it.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use superopt_ir::Numerics;
use superopt_ir::target::{Arch, Target};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recording {
    pub version: u32,
    pub gpu: String,
    pub card: Card,
    pub numerics: Numerics,
    pub seed: u64,
    #[serde(rename = "sweeps")]
    pub sections: Vec<Section>,
}

/// What tells a card from the typical one of its architecture.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Card {
    pub arch: Arch,
    pub multiprocessors: u64,
    pub shared_bytes: u64,
    pub l2_bytes: u64,
    pub memory_bytes_per_us: f64,
}

/// The candidates of one graph.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Section {
    /// The graph file.
    pub graph: serde_json::Value,
    /// How many instances were drawn from each family, and how many rounds of neighbours followed.
    pub draws: usize,
    pub rounds: usize,
    /// What compiling, checking and timing took.
    pub seconds: f64,
    pub kernels: Vec<Kernel>,
    pub plans: Vec<Plan>,
}

/// A run of a variant's definitions, and some ways to compute it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    pub variant: String,
    pub definitions: Range<usize>,
    /// Each family's label, and the names of its symbols.
    pub families: Vec<(String, Vec<String>)>,
    /// A position in `families`, and a value for each symbol.
    pub instances: Vec<(usize, Vec<u64>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Positions in `Section::kernels`, in the order of launch.
    pub kernels: Vec<usize>,
    /// An instance of each kernel and their time together, which is missing if they failed or were wrong.
    pub times: Vec<(Vec<usize>, Option<f64>)>,
}

impl Recording {
    pub const VERSION: u32 = 1;
}

impl Card {
    pub fn of(target: &Target) -> Card {
        let &Target { arch, multiprocessors, shared_bytes, l2_bytes, memory_bytes_per_us, .. } = target;
        Card { arch, multiprocessors, shared_bytes, l2_bytes, memory_bytes_per_us }
    }

    /// Nothing if no card is like this.
    pub fn target(self) -> Option<Target> {
        let Card { arch, multiprocessors, shared_bytes, l2_bytes, memory_bytes_per_us } = self;
        let typical = Target::typical(arch);
        let size = multiprocessors as f64 / typical.multiprocessors as f64;
        let is_possible = (1..1 << 16).contains(&multiprocessors)
            && (1..=typical.shared_bytes).contains(&shared_bytes)
            && l2_bytes > 0
            && memory_bytes_per_us >= 1.0;
        let matrix_flops_per_us = typical.matrix_flops_per_us * size;
        let target =
            Target { multiprocessors, shared_bytes, l2_bytes, memory_bytes_per_us, matrix_flops_per_us, ..typical };
        is_possible.then_some(target)
    }
}

impl Section {
    pub fn best_us(&self) -> Option<f64> {
        self.plans.iter().flat_map(|plan| &plan.times).filter_map(|(_, us)| *us).filter(|us| *us > 0.0).reduce(f64::min)
    }

    pub fn candidates(&self) -> usize {
        self.plans.iter().map(|plan| plan.times.len()).sum()
    }
}
