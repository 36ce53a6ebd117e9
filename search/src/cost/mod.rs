//! Predicts an instance's time from its blocks' demands, the waves that they run in, and the traffic to memory.
//!
//! It only has to rank candidates: with a GPU, measurements correct them.

mod block;
mod card;
mod rates;
mod work;

use crate::family::{Expanded, epilogue, main_stores};
use crate::floor::Floor;
use block::{Demand, Tiles};
use card::Card;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, PoisonError};
use superopt_codegen::lower::default_schedule;
use superopt_graph::family::{Merge, Schedule};
use superopt_graph::fusion::{Fusion, Piece, Store};
use superopt_graph::index::Axis;
use superopt_graph::target::Target;
use superopt_graph::term::TermId;
use work::Work;

pub use rates::Rates;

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

    pub fn us(&self, expanded: &Expanded, values: &[u64], target: &Target, rates: &Rates) -> f64 {
        let (fusion, mapping) = (&*expanded.family.fusion, expanded.family.instance(values));
        let card = Card::new(&mapping, &expanded.needs, values, target, rates);
        let mut total = Times::default();
        let mut longest: f64 = 0.0;
        for ((model, piece), schedule) in self.pieces.iter().zip(&fusion.pieces).zip(&mapping.schedules) {
            let default = |&threads: &u64| default_schedule(fusion, piece, threads);
            let default = schedule.is_none().then(|| memoized(&model.defaults, mapping.threads, default));
            let Some(schedule) = schedule.as_ref().or(default.as_deref()) else { continue };
            let times = model.times((fusion, piece), schedule, &card);
            longest = longest.max(times.multiprocessor);
            total.memory += times.memory;
            total.l2 += times.l2;
            total.multiprocessor += times.multiprocessor * (times.blocks / target.multiprocessors as f64).min(1.0);
            total.tail = total.tail.max(times.tail);
            total.blocks += times.blocks;
        }
        let overlap = if card.has_room(total.blocks) { rates.overlapped_launch } else { 1.0 };
        let risk = if mapping.schedules[0].is_none() { 1.0 + rates.default_risk } else { 1.0 };
        let memory = self.floor.memory_us(target) + total.memory;
        target.launch_us * overlap
            + total.tail
            + risk * card.spilling * card.slowest([memory, total.l2, total.multiprocessor.max(longest)])
    }
}

impl PieceModel {
    fn times(&self, (fusion, piece): (&Fusion, &Piece), schedule: &Schedule<u64>, card: &Card) -> Times {
        let Card { mapping, target, rates, occupancy, .. } = *card;
        let count = |axis: Axis| axis.extent.div_ceil(schedule.tiling(axis).tile() * schedule.parts(axis));
        let steps = |axis: Axis| if self.outer.contains(&axis) { 1 } else { count(axis) };
        let axes = || schedule.tilings.iter().map(|tiling| tiling.axis);
        let looped = axes().filter(|&axis| steps(axis) > 1).collect();
        let work = memoized(&self.works, looped, |looped| Work::new(fusion, piece, &self.main, schedule, looped));
        let mut demand =
            Tiles { schedule, steps: axes().map(steps).collect(), threads: mapping.threads, rates }.demand(&work);

        let span = |axis: Axis| match self.outer.contains(&axis) {
            true => schedule.tiling(axis).tile().min(axis.extent) as f64,
            false => axis.extent as f64,
        };
        if !self.prologue.is_empty() {
            demand.add_minor(fusion, &self.prologue, span, card);
        }
        let parts = schedule.split.as_ref().map_or(1.0, |split| split.parts as f64);
        let blocks = parts * self.outer.iter().map(|&axis| count(axis) as f64).product::<f64>();
        let mut merge = Demand { cluster_merges: demand.cluster_merges, ..Demand::default() };
        let (mut second_kernel, mut partial_bytes) = (0.0, 0.0);
        if let Some(split) = schedule.split.as_ref().filter(|split| split.defer_warps) {
            let volume = |store: &Store| fusion.terms.free(store.value).iter().map(|&axis| span(axis)).product::<f64>();
            let partials: f64 = self.main.iter().filter(|store| !store.offset.mentions(split.axis)).map(volume).sum();
            let tiling = schedule.tiling(split.axis);
            let warps = ((tiling.lanes.stride * tiling.lanes.size).div_ceil(32).min(tiling.lanes.size)
                * tiling.warps.size) as f64;
            merge.add_minor(fusion, &self.epilogue, span, card);
            merge.slots += partials * (2.0 * warps + 2.0) / mapping.threads as f64;
            if split.merge == Merge::NextKernel {
                demand.stored_bytes += 4.0 * partials;
                partial_bytes = 4.0 * partials * blocks * rates.partial_traffic;
                second_kernel = rates.merge_kernel_us;
            } else if split.parts > 1 {
                merge.cluster_merges += 2.0;
                merge.stalls += 4.0 * partials / rates.peer_rate;
            }
            demand.l2_bytes += merge.l2_bytes;
        }

        let cluster = schedule.cluster() as f64;
        // Clusters cannot straddle groups of multiprocessors, which leaves some idle.
        let idle = if cluster > 2.0 { rates.cluster_waste * cluster / occupancy.sqrt() } else { 0.0 };
        let usable = (target.multiprocessors as f64 - idle).max(1.0);
        let queue = (blocks / usable).ceil();
        let is_persistent = mapping.persistent > 1;
        let together = if is_persistent { mapping.resident as f64 } else { occupancy }.min(queue);
        let mut waves = if queue > 3.0 * together { queue / together } else { (queue / together).ceil() };
        if is_persistent && work.nests.iter().any(|nest| nest.narrowed.is_some()) {
            waves *= 1.0 + rates.imbalance;
        }
        let merging = card.alone(&merge, schedule, 1.0);
        let alone = card.alone(&demand, schedule, if is_persistent { 0.0 } else { 1.0 });
        let is_early = mapping.early > 1 && card.has_room(blocks);
        let first = if is_early { card.alone(&demand, schedule, rates.early_wait).min(alone) } else { alone };
        let restart = merging + if is_persistent { 0.0 } else { rates.block_us };
        let in_turn = first + (waves - 1.0) * (alone + restart);
        let side_by_side = queue * (card.busy(&demand, schedule) + card.busy(&merge, schedule));
        let contention = if together > 1.0 { rates.contention * in_turn.min(side_by_side) } else { 0.0 };
        let extra_bytes = partial_bytes + extra_bytes(&demand, schedule, (blocks, together * usable), card);
        Times {
            memory: extra_bytes / target.memory_bytes_per_us + rates.ramp * first,
            l2: blocks * demand.l2_bytes / (rates.l2_rate * target.memory_bytes_per_us),
            multiprocessor: in_turn.max(side_by_side) + contention,
            tail: merging + second_kernel,
            blocks,
        }
    }
}

/// What memory moves beyond the floor: narrow rows waste its bursts, and what L2 cannot keep is read again.
fn extra_bytes(demand: &Demand, schedule: &Schedule<u64>, (blocks, running): (f64, f64), card: &Card) -> f64 {
    let Card { mapping, target, rates, .. } = *card;
    let kept = 0.4 * target.l2_bytes as f64;
    let row_tiles = schedule.dots.first().map_or(1, |dot| dot.rows.extent.div_ceil(schedule.tiling(dot.rows).tile()));
    let bands = row_tiles.div_ceil(mapping.band) as f64;
    // What passes through L2 from one band to the next pushes out what all bands read.
    let in_band = |stream: &block::Stream| if stream.spans_rows { stream.all_bytes / bands } else { stream.all_bytes };
    let pushed_out = ((demand.streams.iter().map(in_band).sum::<f64>() / kept - 1.6) * 1.2).clamp(0.0, 1.0);
    let extra = |stream: &block::Stream| {
        let reads = stream.block_bytes * blocks / stream.all_bytes.max(1.0);
        let again = match () {
            _ if !stream.spans_rows => 1.0 + (bands - 1.0) * pushed_out,
            _ if stream.all_bytes < kept => 1.0,
            // The rows of a band wait in L2 for the other tiles.
            _ if stream.all_bytes / bands > kept && row_tiles > 1 => blocks / running,
            _ => 1.0,
        };
        let moved = stream.all_bytes
            * again.min(reads).max(1.0)
            * (1.0 + rates.row_waste / stream.width.max(8.0) + rates.store_surcharge * f64::from(stream.is_store));
        match stream.is_repeat {
            true => moved * (stream.block_bytes * running / kept / 2.0).min(1.0) * f64::from(stream.all_bytes > kept),
            false => moved - stream.all_bytes,
        }
    };
    demand.streams.iter().map(extra).sum()
}
