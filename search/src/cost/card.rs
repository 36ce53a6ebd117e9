//! How long a multiprocessor takes over a block's demands.

use super::block::Demand;
use super::rates::*;
use crate::family::Needs;
use superopt_graph::family::{Engine, Mapping, Schedule};
use superopt_graph::target::{Arch, Target};

/// A multiprocessor, as one kernel uses it.
#[derive(Clone, Copy)]
pub struct Card<'a> {
    pub mapping: &'a Mapping<u64>,
    pub target: &'a Target,
    /// Blocks that fit at once.
    pub occupancy: f64,
    /// What a lack of registers multiplies the time by.
    pub spilling: f64,
}

/// Nearly the greatest, and more when the others come close to it.
pub fn slowest<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt() * SHARING
        + times.into_iter().fold(0.0, f64::max) * (1.0 - SHARING)
}

impl<'a> Card<'a> {
    pub fn new(mapping: &'a Mapping<u64>, needs: &Needs, values: &[u64], target: &'a Target) -> Self {
        let (all, totals) = (needs.registers.evaluate(values) as f64, needs.totals.evaluate(values) as f64);
        let wanted = totals + (all - totals) * REGISTER_APPETITE;
        let missing = (wanted / needs.register_limit(mapping, values) as f64 - 1.0).max(0.0);
        let occupancy = needs.occupancy(values, mapping.resident, target) as f64;
        Card { mapping, target, occupancy, spilling: 1.0 + SPILL * missing }
    }

    /// Whether the next kernel's blocks can start while these run.
    pub fn has_room(&self, blocks: f64) -> bool {
        let places = self.occupancy * self.target.multiprocessors as f64;
        self.target.arch == Arch::Sm90a && (2.0 * blocks <= places || self.occupancy > 2.0)
    }

    fn us(&self, cycles: f64) -> f64 {
        cycles / self.target.cycles_per_us
    }

    /// Warps for each scheduler.
    fn crowd(&self) -> f64 {
        self.mapping.threads as f64 / 128.0
    }

    fn matrix_us(&self, demand: &Demand, schedule: &Schedule<u64>) -> f64 {
        let is_slow = schedule.engine == Engine::Mma && self.target.arch == Arch::Sm90a;
        let rate = self.target.matrix_flops_per_us / self.target.multiprocessors as f64;
        demand.matrix_flops / rate / if is_slow { MMA_RATE } else { WGMMA_RATE }
    }

    /// How long the block keeps the busiest unit from other blocks.
    pub fn busy(&self, demand: &Demand, schedule: &Schedule<u64>) -> f64 {
        let issue = demand.slots * self.crowd();
        self.matrix_us(demand, schedule).max(self.us(issue.max(demand.shared_cycles).max(demand.l2_bytes / INTAKE)))
    }

    /// How long the block takes with the multiprocessor to itself, if this share of the wait for its first data remains.
    pub fn alone(&self, demand: &Demand, schedule: &Schedule<u64>, first_wait: f64) -> f64 {
        // A scheduler's warps hide each other's waits, and a tensor core serves one scheduler.
        let matrix = self.matrix_us(demand, schedule) / self.crowd().min(1.0);
        let issue = self.us(demand.slots * self.crowd().max(ISSUE_GAP) + demand.stalls);
        let exposed = if self.mapping.overlap > 1 { EXPOSED_OVERLAPPED } else { EXPOSED } / self.crowd().max(1.0);
        let compute = (matrix.max(issue) + exposed * matrix.min(issue)).max(self.busy(demand, schedule));
        // A stage is filled, and then held while it is read.
        let held = if schedule.engine == Engine::Wgmma { WGMMA_HOLD } else { 1.0 };
        let circling = |&(fills, stages): &(f64, f64)| {
            (fills - stages * first_wait.ceil()).max(0.0) / stages * (FILL_US + held * compute / fills)
        };
        let streaming = slowest([compute, demand.rings.iter().map(circling).fold(0.0, f64::max)]);
        let fill = if demand.rings.is_empty() { 0.0 } else { FILL_US };
        let start = first_wait * (fill.max(demand.first_rounds * FIRST_LOAD_US) + self.us(demand.code * FETCH_CYCLES));
        let cluster_barrier = CLUSTER_BARRIER_US + CLUSTER_BLOCK_US * schedule.cluster() as f64;
        let waits = demand.later_rounds * LOAD_US + demand.cluster_merges * cluster_barrier;
        start + streaming + waits + self.us(demand.stored_bytes / OUTFLOW)
    }
}
