//! How long a multiprocessor takes over a block's demands.

use super::block::Demand;
use super::rates::Rates;
use crate::family::Needs;
use superopt_graph::family::{Engine, Mapping, Schedule};
use superopt_graph::target::{Arch, Target};

/// A multiprocessor, as one kernel uses it.
#[derive(Clone, Copy)]
pub struct Card<'a> {
    pub mapping: &'a Mapping<u64>,
    pub target: &'a Target,
    pub rates: &'a Rates,
    /// Blocks that fit at once.
    pub occupancy: f64,
    /// What a lack of registers multiplies the time by.
    pub spilling: f64,
}

impl<'a> Card<'a> {
    pub fn new(mapping: &'a Mapping<u64>, needs: &Needs, values: &[u64], target: &'a Target, rates: &'a Rates) -> Self {
        let (all, totals) = (needs.registers.evaluate(values) as f64, needs.totals.evaluate(values) as f64);
        let wanted = totals + (all - totals) * rates.register_appetite;
        let missing = (wanted / needs.register_limit(mapping, values) as f64 - 1.0).max(0.0);
        let occupancy = needs.occupancy(values, mapping.resident, target) as f64;
        Card { mapping, target, rates, occupancy, spilling: 1.0 + rates.spill * missing }
    }

    /// Nearly the greatest, and more when the others come close to it.
    pub fn slowest<const N: usize>(&self, times: [f64; N]) -> f64 {
        times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt() * self.rates.sharing
            + times.into_iter().fold(0.0, f64::max) * (1.0 - self.rates.sharing)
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
        demand.matrix_flops / rate / if is_slow { self.rates.mma_rate } else { self.rates.wgmma_rate }
    }

    /// How long the block keeps the busiest unit from other blocks.
    pub fn busy(&self, demand: &Demand, schedule: &Schedule<u64>) -> f64 {
        let issue = demand.slots * self.crowd();
        self.matrix_us(demand, schedule)
            .max(self.us(issue.max(demand.shared_cycles).max(demand.l2_bytes / self.rates.intake)))
    }

    /// How long the block takes with the multiprocessor to itself, if this share of the wait for its first data remains.
    pub fn alone(&self, demand: &Demand, schedule: &Schedule<u64>, first_wait: f64) -> f64 {
        // A scheduler's warps hide each other's waits, and a tensor core serves one scheduler.
        let matrix = self.matrix_us(demand, schedule) / self.crowd().min(1.0);
        let issue = self.us(demand.slots * self.crowd().max(self.rates.issue_gap) + demand.stalls);
        let exposed = if self.mapping.overlap > 1 { self.rates.exposed_overlapped } else { self.rates.exposed }
            / self.crowd().max(1.0);
        let compute = (matrix.max(issue) + exposed * matrix.min(issue)).max(self.busy(demand, schedule));
        // A stage is filled, and then held while it is read.
        let held = if schedule.engine == Engine::Wgmma { self.rates.wgmma_hold } else { 1.0 };
        let circling = |&(fills, stages): &(f64, f64)| {
            (fills - stages * first_wait.ceil()).max(0.0) / stages * (self.rates.fill_us + held * compute / fills)
        };
        let streaming = self.slowest([compute, demand.rings.iter().map(circling).fold(0.0, f64::max)]);
        let fill = if demand.rings.is_empty() { 0.0 } else { self.rates.fill_us };
        let start = first_wait
            * (fill.max(demand.first_rounds * self.rates.first_load_us)
                + self.us(demand.code * self.rates.fetch_cycles));
        let cluster_barrier = self.rates.cluster_barrier_us + self.rates.cluster_block_us * schedule.cluster() as f64;
        let waits = demand.later_rounds * self.rates.load_us + demand.cluster_merges * cluster_barrier;
        start + streaming + waits + self.us(demand.stored_bytes / self.rates.outflow)
    }
}
