//! One piece's blocks: their phases, and the waves in which they run.

use super::block::{Demand, Tiles};
use super::card::{Card, Start};
use super::traffic::extra_bytes;
use super::work::Work;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, PoisonError};
use superopt_codegen::emit::default_schedule;
use superopt_codegen::tile;
use superopt_ir::family::{Engine, Merge, ON, Schedule};
use superopt_ir::fusion::{Fusion, Piece};
use superopt_ir::index::Axis;
use superopt_ir::term::TermId;

/// A handicap for rings that fill shared memory in a kernel without tensor cores. Among other kernels they gain or lose
/// some microseconds, which the model cannot tell, so this is set, not fitted, to keep both feeds among the candidates.
const SCALAR_RING_US: f64 = 1.8;

pub struct PieceModel {
    outer: Vec<Axis>,
    /// By the number of threads.
    defaults: Mutex<FxHashMap<u64, Arc<Schedule<u64>>>>,
    /// By the axes that are looped.
    works: Mutex<FxHashMap<Vec<Axis>, Arc<Work>>>,
}

/// What each of a piece's blocks does in turn.
struct Phases {
    blocks: f64,
    prologue: Demand,
    demand: Demand,
    merge: Demand,
    /// Whether masks give the blocks unequal work.
    is_masked: bool,
    /// A kernel that merges partial results, and the traffic that they cost.
    second_kernel_us: f64,
    partial_bytes: f64,
}

/// A piece's time on each resource, of which the slowest counts, and what follows them all.
#[derive(Default)]
pub struct Times {
    pub memory: f64,
    /// For how long memory has no requests as blocks start and end, and during their prologues.
    pub idle: f64,
    pub preparing: f64,
    /// For how long the rings of constants can give it some beforehand.
    pub ahead: f64,
    pub l2: f64,
    pub multiprocessor: f64,
    /// The share that early requests add where they come too late.
    pub futile: f64,
    pub tail: f64,
    pub blocks: f64,
}

fn memoized<K: Eq + std::hash::Hash, V>(
    table: &Mutex<FxHashMap<K, Arc<V>>>,
    key: K,
    make: impl FnOnce(&K) -> V,
) -> Arc<V> {
    let mut table = table.lock().unwrap_or_else(PoisonError::into_inner);
    table.entry(key).or_insert_with_key(|key| Arc::new(make(key))).clone()
}

impl PieceModel {
    pub fn new(fusion: &Fusion, piece: &Piece) -> PieceModel {
        PieceModel { outer: fusion.axes(&piece.stores).outer, defaults: Mutex::default(), works: Mutex::default() }
    }

    /// Without a schedule, the fixed rule spreads the piece.
    pub fn times(&self, (fusion, piece): (&Fusion, &Piece), schedule: Option<&Schedule<u64>>, card: &Card) -> Times {
        match schedule {
            Some(schedule) => self.phases((fusion, piece), schedule, card).times(schedule, card),
            None => {
                let default = |&threads: &u64| default_schedule(fusion, piece, threads);
                self.times((fusion, piece), Some(&memoized(&self.defaults, card.mapping.threads, default)), card)
            }
        }
    }

    fn phases(&self, (fusion, piece): (&Fusion, &Piece), schedule: &Schedule<u64>, card: &Card) -> Phases {
        let Card { mapping, rates, .. } = *card;
        let is_aligned = |axis: Axis| schedule.align.is_some_and(|(own, _)| own == axis);
        let count = |axis: Axis| schedule.tiling(axis).steps(axis.extent, schedule.parts(axis), is_aligned(axis));
        let steps = |axis: Axis| if self.outer.contains(&axis) { 1 } else { count(axis) };
        let axes = || schedule.tilings.iter().map(|tiling| tiling.axis);
        let looped = axes().filter(|&axis| steps(axis) > 1).collect();
        let work =
            memoized(&self.works, looped, |looped| Work::new(fusion, &tile::open(fusion, piece, schedule, looped)));
        let parts = schedule.split.as_ref().map_or(1.0, |split| split.parts as f64);
        let blocks = parts * self.outer.iter().map(|&axis| count(axis) as f64).product::<f64>();
        let tiles = Tiles { schedule, steps: axes().map(steps).collect(), threads: mapping.threads, blocks, rates };
        let mut demand = tiles.demand(&work);

        let span = |axis: Axis| match self.outer.contains(&axis) {
            true => schedule.tiling(axis).tile().min(axis.extent) as f64,
            false => axis.extent as f64,
        };
        let mut prologue = Demand::default();
        if !work.prologue.is_empty() {
            prologue.add_minor(fusion, &work.prologue, span, card);
        }
        let mut merge = Demand { cluster_merges: std::mem::take(&mut demand.cluster_merges), ..Demand::default() };
        let (mut second_kernel_us, mut partial_bytes) = (0.0, 0.0);
        if let Some(split) = schedule.split.as_ref().filter(|split| split.defer_warps) {
            let volume = |&total: &TermId| fusion.terms.free(total).iter().map(|&axis| span(axis)).product::<f64>();
            let partials: f64 = work.partials.iter().map(volume).sum();
            let tiling = schedule.tiling(split.axis);
            let warps = ((tiling.lanes.stride * tiling.lanes.size).div_ceil(32).min(tiling.lanes.size)
                * tiling.warps.size) as f64;
            merge.add_minor(fusion, &work.epilogue, span, card);
            merge.slots += partials * (2.0 * warps + 2.0) / mapping.threads as f64;
            if split.merge == Merge::NextKernel {
                demand.stored_bytes += 4.0 * partials;
                partial_bytes = 4.0 * partials * blocks * rates.partial_traffic;
                second_kernel_us = rates.merge_kernel_us
                    + rates.merge_part_us * parts.sqrt()
                    + rates.merge_total_us * (work.stores - 1) as f64;
            } else if split.parts > 1 {
                merge.cluster_merges += 2.0;
                merge.stalls += 4.0 * partials / rates.peer_rate;
            }
            demand.l2_bytes += merge.l2_bytes;
        }
        let is_masked = work.nests.iter().any(|nest| nest.narrowed.is_some());
        Phases { blocks, prologue, demand, merge, is_masked, second_kernel_us, partial_bytes }
    }
}

impl Phases {
    fn times(self, schedule: &Schedule<u64>, card: &Card) -> Times {
        let Phases { blocks, prologue, demand, merge, is_masked, second_kernel_us, partial_bytes } = self;
        let Card { mapping, target, rates, occupancy, .. } = *card;
        let cluster = schedule.cluster() as f64;
        // Clusters cannot straddle groups of multiprocessors, which leaves some idle.
        let idle = if cluster > 2.0 { rates.cluster_waste * cluster / occupancy.sqrt() } else { 0.0 };
        let usable = (target.multiprocessors as f64 - idle).max(1.0);
        let queue = (blocks / usable).ceil();
        let is_persistent = mapping.persistent == ON;
        let together = if is_persistent { mapping.resident as f64 } else { occupancy }.min(queue);
        let mut waves = if queue > 3.0 * together { queue / together } else { (queue / together).ceil() };
        if is_persistent && is_masked {
            waves *= 1.0 + rates.imbalance;
        }

        let (has_room, is_early) = (card.has_room(blocks), mapping.early == ON);
        // Early requests only help blocks that wait beside the previous kernel, and a merge kernel is in their way.
        let gains = is_early && has_room && second_kernel_us == 0.0;
        let start = match target.arch.abilities().dependent_launch {
            false => Start::COLD,
            true => Start {
                load_wait: if gains { rates.early_load_wait } else { 1.0 },
                wait: 1.0,
                constant_wait: if has_room { rates.ahead_wait } else { rates.behind_wait },
                ahead: if has_room { rates.ahead_share } else { rates.behind_share },
            },
        };
        let later = if is_persistent { Start::RUNNING } else { Start::COLD };
        let alone = |demand: &Demand, start: Start| card.alone(demand, schedule, start);
        let busy = |demand: &Demand, start: Start| card.busy(demand, schedule, start);
        let (merging, preparing) = (alone(&merge, Start::COLD), alone(&prologue, start));
        // The rings fill during the prologue.
        let start = start.advanced(preparing / (preparing + rates.first_fill_us * rates.prologue_fill));
        let first = preparing + alone(&demand, start);
        let restart = merging + preparing + if is_persistent { 0.0 } else { rates.block_us };
        let in_turn = first + (waves - 1.0) * (alone(&demand, later) + restart);
        let side_by_side = together * busy(&demand, start)
            + (queue - together) * busy(&demand, later)
            + queue * (busy(&merge, later) + busy(&prologue, later));
        let mut multiprocessor = in_turn.max(side_by_side);
        if together > 1.0 {
            let power =
                if schedule.engine.is_asynchronous() { rates.wgmma_contention_power } else { rates.contention_power };
            multiprocessor = (in_turn.powf(power) + side_by_side.powf(power)).powf(power.recip());
        } else if occupancy > 1.0 && !is_persistent {
            // Blocks that start while the previous kernel runs take the places that it leaves, so some share.
            multiprocessor += rates.huddling * (blocks / usable).min(1.0).powi(2) * in_turn.min(side_by_side);
        }

        let extra_bytes = partial_bytes + extra_bytes(&demand, schedule, (blocks, together * usable), card);
        let ahead: f64 = demand.rings.iter().map(|ring| ring.cold_bytes * ring.ahead()).sum();
        let held: f64 = demand.rings.iter().map(|ring| ring.bytes * (ring.stages / ring.count).min(1.0)).sum();
        let scalar_rings = f64::from(schedule.engine == Engine::Fma) * held * together / target.shared_bytes as f64;
        Times {
            memory: extra_bytes / target.memory_bytes_per_us,
            idle: rates.ramp_us + (rates.ramp + rates.drain / demand.steps) * (first - preparing) / together,
            preparing,
            ahead: ahead * blocks.min(together * usable) / target.memory_bytes_per_us,
            l2: blocks * (demand.l2_bytes + prologue.l2_bytes) / (rates.l2_rate * target.memory_bytes_per_us),
            multiprocessor,
            futile: if is_early && (!gains || waves > 1.0) { rates.early_cost } else { 0.0 },
            tail: merging + second_kernel_us + SCALAR_RING_US * scalar_rings.sqrt(),
            blocks,
        }
    }
}
