//! Predicts an instance's time from its blocks' demands, the waves that they run in, and the traffic to memory.
//!
//! The constants are an H100's. They only rank candidates: with a GPU, measurements correct them.

mod block;
mod work;

use crate::family::{Expanded, epilogue, main_stores};
use crate::floor::Floor;
use block::{Demand, Tiles};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, PoisonError};
use superopt_codegen::lower::default_schedule;
use superopt_graph::family::{Engine, Mapping, Merge, Schedule};
use superopt_graph::fusion::{Fusion, Piece, Store};
use superopt_graph::index::Axis;
use superopt_graph::target::{Arch, Target};
use superopt_graph::term::TermId;
use work::Work;

/// The share of a launch's cost that remains when the next kernel's blocks fit beside this one's.
pub const OVERLAPPED_LAUNCH: f64 = 0.6;
/// A round trip to memory under load, by a thread's own load and through a ring.
const LOAD_US: f64 = 0.55;
const FILL_US: f64 = 0.9;
const CLUSTER_BARRIER_US: f64 = 0.35;
/// Starting a block in the place of one that has ended.
const BLOCK_US: f64 = 0.3;
/// Bytes a cycle between L2 and one multiprocessor, and L2's whole rate as a multiple of memory's.
const INTAKE: f64 = 60.0;
const L2_RATE: f64 = 4.2;
/// The share of the tensor cores' rate that `mma.sync` reaches where `wgmma` exists.
const MMA_RATE: f64 = 0.62;
/// Cycles between two instructions of one warp.
const ISSUE_GAP: f64 = 2.2;

/// The cost model, prepared for one family.
pub struct Model {
    floor: Floor,
    pieces: Vec<PieceModel>,
}

struct PieceModel {
    outer: Vec<Axis>,
    main: Vec<Store>,
    prologue: Vec<TermId>,
    /// What follows the merge of partial results.
    epilogue: Vec<TermId>,
    /// By the number of threads.
    defaults: Mutex<FxHashMap<u64, Arc<Schedule<u64>>>>,
    /// By the axes that are looped.
    works: Mutex<FxHashMap<Vec<Axis>, Arc<Work>>>,
}

/// A piece's time on each resource, of which the slowest counts, and what follows them all.
#[derive(Default)]
struct Times {
    memory: f64,
    l2: f64,
    multiprocessor: f64,
    tail: f64,
    blocks: f64,
}

fn memoized<K: Eq + std::hash::Hash, V>(
    table: &Mutex<FxHashMap<K, Arc<V>>>,
    key: K,
    make: impl FnOnce(&K) -> V,
) -> Arc<V> {
    let mut table = table.lock().unwrap_or_else(PoisonError::into_inner);
    table.entry(key).or_insert_with_key(|key| Arc::new(make(key))).clone()
}

/// Nearly the greatest, and more when the others come close to it.
fn slowest<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(8)).sum::<f64>().powf(0.125)
}

impl Model {
    pub fn new(expanded: &Expanded) -> Model {
        let (fusion, schedules) = (&*expanded.family.fusion, &expanded.family.mapping.schedules);
        let piece = |(piece, schedule): (&Piece, &Option<Schedule<_>>)| {
            let main = main_stores(fusion, piece, schedule.as_ref().and_then(|schedule| schedule.split.as_ref()));
            let epilogue = epilogue(fusion, piece, &Vec::from_iter(main.iter().map(|store| store.value)));
            let (outer, prologue) = (fusion.axes(&piece.stores).outer, fusion.needed(&piece.prologue));
            PieceModel { outer, main, prologue, epilogue, defaults: Mutex::default(), works: Mutex::default() }
        };
        Model { floor: expanded.floor, pieces: fusion.pieces.iter().zip(schedules).map(piece).collect() }
    }

    pub fn us(&self, expanded: &Expanded, values: &[u64], target: &Target) -> f64 {
        let (fusion, mapping) = (&*expanded.family.fusion, expanded.family.instance(values));
        let occupancy = expanded.needs.occupancy(values, mapping.resident, target) as f64;
        let mut total = Times::default();
        let mut longest: f64 = 0.0;
        for ((model, piece), schedule) in self.pieces.iter().zip(&fusion.pieces).zip(&mapping.schedules) {
            let default = |&threads: &u64| default_schedule(fusion, piece, threads);
            let default = schedule.is_none().then(|| memoized(&model.defaults, mapping.threads, default));
            let Some(schedule) = schedule.as_ref().or(default.as_deref()) else { continue };
            let times = model.times((fusion, piece), (&mapping, schedule), occupancy, target);
            longest = longest.max(times.multiprocessor);
            total.memory += times.memory;
            total.l2 += times.l2;
            total.multiprocessor += times.multiprocessor * (times.blocks / target.multiprocessors as f64).min(1.0);
            total.tail = total.tail.max(times.tail);
            total.blocks += times.blocks;
        }
        let has_room = total.blocks * 2.0 <= occupancy * target.multiprocessors as f64 || occupancy > 2.0;
        let overlap = match (target.arch, has_room, mapping.early > 1) {
            (Arch::Sm90a, true, true) => OVERLAPPED_LAUNCH,
            (Arch::Sm90a, true, false) => (1.0 + OVERLAPPED_LAUNCH) / 2.0,
            _ => 1.0,
        };
        let memory = self.floor.memory_us(target) + total.memory;
        target.launch_us * overlap + total.tail + slowest([memory, total.l2, total.multiprocessor.max(longest)])
    }
}

impl PieceModel {
    fn times(
        &self,
        (fusion, piece): (&Fusion, &Piece),
        (mapping, schedule): (&Mapping<u64>, &Schedule<u64>),
        occupancy: f64,
        target: &Target,
    ) -> Times {
        let count = |axis: Axis| axis.extent.div_ceil(schedule.tiling(axis).tile() * schedule.parts(axis));
        let steps = |axis: Axis| if self.outer.contains(&axis) { 1 } else { count(axis) };
        let axes = || schedule.tilings.iter().map(|tiling| tiling.axis);
        let looped = axes().filter(|&axis| steps(axis) > 1).collect();
        let work = memoized(&self.works, looped, |looped| Work::new(fusion, piece, &self.main, schedule, looped));
        let mut demand = Tiles { schedule, steps: axes().map(steps).collect(), threads: mapping.threads }.demand(&work);

        let span = |axis: Axis| match self.outer.contains(&axis) {
            true => schedule.tiling(axis).tile().min(axis.extent) as f64,
            false => axis.extent as f64,
        };
        if !self.prologue.is_empty() {
            demand.add_minor(fusion, &self.prologue, span, mapping.threads);
        }
        let parts = schedule.split.as_ref().map_or(1.0, |split| split.parts as f64);
        let blocks = parts * self.outer.iter().map(|&axis| count(axis) as f64).product::<f64>();
        let mut merge = Demand { cluster_merges: demand.cluster_merges, ..Demand::default() };
        let mut second_kernel = 0.0;
        if let Some(split) = schedule.split.as_ref().filter(|split| split.defer_warps) {
            let volume = |store: &Store| fusion.terms.free(store.value).iter().map(|&axis| span(axis)).product::<f64>();
            let partials: f64 = self.main.iter().filter(|store| !store.offset.mentions(split.axis)).map(volume).sum();
            let tiling = schedule.tiling(split.axis);
            let warps = ((tiling.lanes.stride * tiling.lanes.size).div_ceil(32).min(tiling.lanes.size)
                * tiling.warps.size) as f64;
            merge.add_minor(fusion, &self.epilogue, span, mapping.threads);
            merge.slots += partials * (2.0 * warps + 2.0) / mapping.threads as f64;
            if split.merge == Merge::NextKernel {
                demand.l2_bytes += 8.0 * partials;
                second_kernel = target.launch_us * OVERLAPPED_LAUNCH + LOAD_US;
            } else if split.parts > 1 {
                merge.cluster_merges += 2.0;
                merge.l2_bytes += 4.0 * partials;
            }
            demand.l2_bytes += merge.l2_bytes;
        }

        let card = Card { target, engine: schedule.engine, threads: mapping.threads as f64 };
        let cluster = schedule.cluster() as f64;
        // Clusters cannot straddle groups of multiprocessors, which leaves some idle.
        let usable = target.multiprocessors as f64 - if cluster > 2.0 { 1.5 * cluster / occupancy.sqrt() } else { 0.0 };
        let queue = (blocks / usable).ceil();
        let together = if mapping.persistent > 1 { mapping.resident as f64 } else { occupancy }.min(queue);
        let waves = if queue > 3.0 * together { queue / together } else { (queue / together).ceil() };
        let merging = card.alone(&merge, false);
        let (alone, busy) = (card.alone(&demand, mapping.persistent > 1), card.busy(&demand) + card.busy(&merge));
        let restarts = (waves - 1.0) * (merging + if mapping.persistent > 1 { 0.0 } else { BLOCK_US });
        let (in_turn, side_by_side) = (waves * alone + restarts, queue * busy);
        let contention = if together > 1.0 { 0.2 * in_turn.min(side_by_side) } else { 0.0 };
        Times {
            memory: extra_bytes(&demand, (mapping, schedule), (blocks, together * usable), target)
                / target.memory_bytes_per_us,
            l2: blocks * demand.l2_bytes / (L2_RATE * target.memory_bytes_per_us),
            multiprocessor: in_turn.max(side_by_side) + contention,
            tail: merging + second_kernel,
            blocks,
        }
    }
}

/// What memory moves beyond the floor: narrow rows waste its bursts, and what L2 cannot keep is read again.
fn extra_bytes(
    demand: &Demand,
    (mapping, schedule): (&Mapping<u64>, &Schedule<u64>),
    (blocks, running): (f64, f64),
    target: &Target,
) -> f64 {
    let kept = 0.4 * target.l2_bytes as f64;
    let row_tiles = schedule.dots.first().map_or(1, |dot| dot.rows.extent.div_ceil(schedule.tiling(dot.rows).tile()));
    let bands = row_tiles.div_ceil(mapping.band) as f64;
    let extra = |stream: &block::Stream| {
        let reads = stream.block_bytes * blocks / stream.all_bytes.max(1.0);
        let again = match () {
            _ if stream.all_bytes < kept => 1.0,
            _ if !stream.spans_rows => bands,
            // The rows of a band wait in L2 for the other tiles.
            _ if stream.all_bytes / bands > kept && row_tiles > 1 => blocks / running,
            _ => 1.0,
        };
        let moved = stream.all_bytes * again.min(reads).max(1.0) * (0.88 + 16.0 / stream.width).max(1.0);
        match stream.is_repeat {
            true => moved * (stream.block_bytes * running / kept / 2.0).min(1.0) * f64::from(stream.all_bytes > kept),
            false => moved - stream.all_bytes,
        }
    };
    demand.streams.iter().map(extra).sum()
}

/// A multiprocessor, as one kind of block uses it.
struct Card<'a> {
    target: &'a Target,
    engine: Engine,
    threads: f64,
}

impl Card<'_> {
    fn matrix_us(&self, demand: &Demand) -> f64 {
        let is_slow = self.engine == Engine::Mma && self.target.arch == Arch::Sm90a;
        let rate = self.target.matrix_flops_per_us / self.target.multiprocessors as f64;
        demand.matrix_flops / rate / if is_slow { MMA_RATE } else { 1.0 }
    }

    /// How long the block keeps the busiest unit from other blocks.
    fn busy(&self, demand: &Demand) -> f64 {
        let cycles = (demand.slots * self.threads / 128.0).max(demand.shared_cycles).max(demand.l2_bytes / INTAKE);
        self.matrix_us(demand).max(cycles / self.target.cycles_per_us)
    }

    /// How long the block takes with the multiprocessor to itself.
    fn alone(&self, demand: &Demand, is_prefetched: bool) -> f64 {
        let us = |cycles: f64| cycles / self.target.cycles_per_us;
        // A scheduler's warps hide each other's waits, and a tensor core serves one scheduler.
        let per_scheduler = self.threads / 128.0;
        let matrix = self.matrix_us(demand) / per_scheduler.min(1.0);
        let issue = us(demand.slots * per_scheduler.max(ISSUE_GAP) + demand.stalls);
        let exposed = matrix.min(issue) / per_scheduler.max(1.0);
        let compute = (matrix.max(issue) + exposed).max(self.busy(demand));
        let start = if !demand.rings.is_empty() && !is_prefetched { FILL_US } else { 0.0 };
        // A stage is filled, then read, and with `wgmma` held for a further step.
        let held = if self.engine == Engine::Wgmma { 1.7 } else { 1.0 };
        let circling =
            |&(fills, stages): &(f64, f64)| (fills - stages).max(0.0) / stages * (FILL_US + held * compute / fills);
        let streaming = slowest([compute, demand.rings.iter().map(circling).fold(0.0, f64::max)]);
        let waits = demand.direct_rounds * LOAD_US + demand.cluster_merges * CLUSTER_BARRIER_US;
        start + streaming + waits + us(demand.stored_bytes / 32.0)
    }
}
