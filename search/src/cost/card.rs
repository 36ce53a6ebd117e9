//! How long a multiprocessor takes over a block's demands.

use super::block::Demand;
use super::rates::Rates;
use crate::family::Needs;
use superopt_ir::family::{Engine, Mapping, ON, Schedule};
use superopt_ir::target::Target;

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
    newest: Engine,
}

/// How far a block's first data has come when its work may begin.
#[derive(Clone, Copy)]
pub struct Start {
    /// The shares of the wait that remain, for the threads' own loads, for rings, and for rings of constants.
    pub load_wait: f64,
    pub wait: f64,
    pub constant_wait: f64,
    /// The share of those rings that is full.
    pub ahead: f64,
}

impl Start {
    pub const COLD: Start = Start { load_wait: 1.0, wait: 1.0, constant_wait: 1.0, ahead: 0.0 };
    /// A persistent block's producers run ahead from one tile to the next.
    pub const RUNNING: Start = Start { load_wait: 0.0, wait: 0.0, constant_wait: 0.0, ahead: 0.0 };

    /// Once this share of what remained has arrived as well.
    pub fn advanced(self, share: f64) -> Start {
        let rest = 1.0 - share;
        Start {
            load_wait: self.load_wait * rest,
            wait: self.wait * rest,
            constant_wait: self.constant_wait * rest,
            ahead: 1.0 - (1.0 - self.ahead) * rest,
        }
    }
}

impl<'a> Card<'a> {
    pub fn new(mapping: &'a Mapping<u64>, needs: &Needs, values: &[u64], target: &'a Target, rates: &'a Rates) -> Self {
        let (all, totals) = (needs.registers.evaluate(values) as f64, needs.totals.evaluate(values) as f64);
        let hoisted = if mapping.early == ON { rates.early_appetite } else { 0.0 };
        let wanted = totals + (all - totals) * (rates.register_appetite + hoisted);
        let missing = |wanted: f64| (wanted / needs.register_limit(mapping, values) as f64 - 1.0).max(0.0);
        let spilling = 1.0 + rates.spill * missing(wanted).max(missing(needs.widened.evaluate(values) as f64));
        let occupancy = needs.occupancy(values, mapping.resident, target) as f64;
        let newest = Engine::of(target.arch).pop().unwrap_or(Engine::Fma);
        Card { mapping, target, rates, occupancy, spilling, newest }
    }

    /// Nearly the greatest, and more when the others come close to it.
    pub fn slowest<const N: usize>(&self, times: [f64; N]) -> f64 {
        times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt() * self.rates.sharing
            + times.into_iter().fold(0.0, f64::max) * (1.0 - self.rates.sharing)
    }

    /// Whether the next kernel's blocks can start while these run.
    pub fn has_room(&self, blocks: f64) -> bool {
        let places = self.occupancy * self.target.multiprocessors as f64;
        self.target.arch.abilities().dependent_launch && (2.0 * blocks <= places || self.occupancy > 2.0)
    }

    fn us(&self, cycles: f64) -> f64 {
        cycles / self.target.cycles_per_us
    }

    /// Warps for each scheduler.
    fn crowd(&self) -> f64 {
        self.mapping.threads as f64 / 128.0
    }

    fn matrix_us(&self, demand: &Demand, schedule: &Schedule<u64>) -> f64 {
        // Only the architecture's newest engine reaches its rate.
        let is_slow = schedule.engine != self.newest;
        let rate = self.target.matrix_flops_per_us / self.target.multiprocessors as f64;
        demand.matrix_flops / rate / if is_slow { self.rates.mma_rate } else { self.rates.wgmma_rate }
    }

    /// From the end of one kernel to the start of the next one's work.
    pub fn launch_us(&self, blocks: f64) -> f64 {
        let (rates, multiprocessors) = (self.rates, self.target.multiprocessors as f64);
        let spare = (multiprocessors / blocks - 1.0).clamp(0.0, 1.0);
        let share = match self.target.arch.abilities().dependent_launch {
            false => 1.0,
            true => rates.dependent_launch * (1.0 - rates.spare_gain * spare),
        };
        self.target.launch_us * share + rates.dispatch_us * blocks.min(multiprocessors)
    }

    /// How long the block keeps the busiest unit from other blocks.
    pub fn busy(&self, demand: &Demand, schedule: &Schedule<u64>, start: Start) -> f64 {
        let rates = self.rates;
        let issue = demand.slots.max(demand.specials * rates.special_cycles) * self.crowd();
        let cold_bytes: f64 = demand.streams.iter().map(|stream| stream.cold_bytes).sum();
        let (mut bytes, mut rows) = (demand.l2_bytes + rates.cold_surcharge * cold_bytes, 0.0);
        for ring in &demand.rings {
            bytes -= (ring.bytes + rates.cold_surcharge * ring.cold_bytes) * ring.ahead() * start.ahead;
            rows += ring.rows * (1.0 - ring.ahead() * start.ahead);
        }
        let intake = (bytes / rates.intake).max(rows * rates.row_cycles);
        self.matrix_us(demand, schedule).max(self.us(issue.max(demand.shared_cycles).max(intake)))
    }

    /// How long the block takes with the multiprocessor to itself.
    pub fn alone(&self, demand: &Demand, schedule: &Schedule<u64>, start: Start) -> f64 {
        let rates = self.rates;
        // A scheduler's warps hide each other's waits, and a tensor core serves one scheduler. The fullest counts.
        let crowd = self.crowd().ceil();
        let matrix = self.matrix_us(demand, schedule) * crowd / self.crowd();
        let chain = demand.slots * rates.dependence + demand.latency;
        let issue = self.us((demand.slots * crowd).hypot(chain) + demand.stalls);
        // The first step and the last have nothing to overlap with.
        let overlapped = f64::from(self.mapping.overlap == ON) * (1.0 - 1.0 / demand.steps.max(1.0));
        let exposed = (rates.exposed + overlapped * (rates.exposed_overlapped - rates.exposed)) / crowd;
        let compute = (matrix.max(issue) + exposed * matrix.min(issue)).max(self.busy(demand, schedule, start));
        // A stage is filled, and then held while it is read.
        let held = if schedule.engine.is_asynchronous() { rates.wgmma_hold } else { rates.hold };
        let (mut circling, mut producing, mut first_data) = (0.0, 0.0, 0.0);
        for ring in demand.rings.iter().filter(|ring| ring.count > 0.0) {
            let refills = (ring.count - if start.wait > 0.0 { ring.stages } else { 0.0 }).max(0.0);
            let copies = self.us(ring.boxes * rates.box_cycles + ring.count * rates.producer_cycles);
            let wait = if ring.starts_early { start.constant_wait } else { start.wait };
            circling = f64::max(circling, refills / ring.stages * (rates.fill_us + held * compute / ring.count));
            producing = f64::max(producing, copies * (1.0 - ring.ahead() * start.ahead));
            first_data = f64::max(first_data, wait * rates.first_fill_us);
        }
        let first_data = f64::max(first_data, start.load_wait * demand.first_rounds * rates.first_load_us);
        let fetching = start.wait * self.us(demand.code * rates.fetch_cycles);
        let cluster_barrier = rates.cluster_barrier_us + rates.cluster_block_us * schedule.cluster() as f64;
        let waits = demand.waits_us + demand.cluster_merges * cluster_barrier;
        first_data
            + fetching
            + self.slowest([compute, circling, producing])
            + waits
            + self.us(demand.stored_bytes / rates.outflow)
    }
}
