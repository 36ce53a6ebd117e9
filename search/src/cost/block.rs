//! What one block of a piece asks of its multiprocessor and of memory.

use super::card::Card;
use super::rates::Rates;
use super::work::{Action, Effort, Move, Nest, Operation, Place, Window, Work};
use superopt_codegen::emit::Panels;
use superopt_ir::family::{Digit, Engine, Ring, Schedule, Tiling};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::Fusion;
use superopt_ir::index::Axis;
use superopt_ir::instruction::Matrix;
use superopt_ir::term::{Term, TermId};

/// The elements of a minor phase that one thread loads at a time.
const MINOR_ELEMENTS: f64 = 128.0;
const SECTOR_BYTES: f64 = 32.0;

#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// Issue slots of one thread.
    pub slots: f64,
    /// Those of them that are special functions.
    pub specials: f64,
    /// Cycles in which a warp waits for its own results, and other warps can run.
    pub latency: f64,
    /// Cycles in which a warp only waits for its neighbours.
    pub stalls: f64,
    pub matrix_flops: f64,
    /// Cycles of the path that shared memory and L1 share.
    pub shared_cycles: f64,
    pub l2_bytes: f64,
    /// The steps of the longest loop.
    pub steps: f64,
    /// Round trips to memory in sequence, by the threads' own loads: those that can start at once, and the time of the rest.
    pub first_rounds: f64,
    pub waits_us: f64,
    /// Instructions, each counted once.
    pub code: f64,
    pub rings: Vec<Fills>,
    /// Bytes that the threads store themselves.
    pub stored_bytes: f64,
    pub cluster_merges: f64,
    pub streams: Vec<Stream>,
}

/// All that a block brings through one ring.
#[derive(Clone, Debug, Default)]
pub struct Fills {
    pub count: f64,
    pub stages: f64,
    pub bytes: f64,
    pub cold_bytes: f64,
    /// The copies that the producer starts, and their rows.
    pub boxes: f64,
    pub rows: f64,
    /// Before the previous kernel has ended, as a ring of constants does.
    pub starts_early: bool,
}

/// A thread's own loads in one step of a loop, and the shares of steps in which any of them misses a cache.
#[derive(Clone, Default)]
struct Loads {
    instructions: f64,
    beyond_l1: f64,
    beyond_l2: f64,
}

impl Fills {
    /// The share of them that can arrive before the previous kernel has ended.
    pub fn ahead(&self) -> f64 {
        f64::from(self.starts_early) * (self.stages / self.count).min(1.0)
    }
}

/// A block's part in one access to global memory.
#[derive(Clone, Debug)]
pub struct Stream {
    pub block_bytes: f64,
    /// Those of them that the block is the first to read.
    pub cold_bytes: f64,
    pub all_bytes: f64,
    /// Consecutive bytes that are asked for together.
    pub width: f64,
    /// The bytes of a row that one copy takes.
    pub copied: f64,
    pub spans_rows: bool,
    /// Its consecutive elements are those of a dot's rows.
    pub runs_along_rows: bool,
    pub is_repeat: bool,
    pub is_store: bool,
}

/// A schedule with the number of steps along each of its axes.
pub struct Tiles<'a> {
    pub schedule: &'a Schedule<u64>,
    pub steps: Vec<u64>,
    pub threads: u64,
    pub blocks: f64,
    pub rates: &'a Rates,
}

/// How a thread moves its elements of a tile.
struct Vectors {
    elements: f64,
    /// The instructions, and the bytes of each.
    count: f64,
    bytes: f64,
    /// The bytes that one thread's run spans, the lanes whose runs lie together, and those that differ at all.
    run_bytes: f64,
    neighbours: f64,
    distinct: f64,
}

/// The values of a digit within one warp.
fn in_warp(digit: Digit<u64>) -> u64 {
    digit.size.min((32 / digit.stride.max(1)).max(1))
}

impl Tiles<'_> {
    fn tiling(&self, axis: usize) -> &Tiling<u64> {
        &self.schedule.tilings[axis]
    }

    fn span(&self, axis: usize) -> f64 {
        self.tiling(axis).tile().min(self.tiling(axis).axis.extent) as f64
    }

    /// A thread's elements.
    fn elements(&self, operation: &Operation) -> f64 {
        let own = |&axis: &usize| match operation.view == Some(axis) {
            true => self.tiling(axis).repeats,
            false => self.tiling(axis).registers(),
        };
        let run = |axis| self.schedule.tiling(axis).run().into();
        let all = Formula::from(operation.axes.iter().map(own).fold(1, u64::saturating_mul));
        operation.halos.iter().fold(all, |all, halo| halo.distinct(all, run)).evaluate(&[]) as f64
    }

    pub fn demand(&self, work: &Work) -> Demand {
        let turns = |nest: &Nest| {
            let all: f64 = nest.loops.iter().map(|&axis| self.steps[axis] as f64).product();
            // Tiles that a mask cuts are run whole.
            let rows = self.schedule.dots.first().map_or(0.0, |dot| self.schedule.tiling(dot.rows).tile() as f64);
            let cut = nest.narrowed.map_or(0.0, |at| (self.span(at) + rows) / 2.0 / self.tiling(at).axis.extent as f64);
            all * (nest.share + cut).min(1.0)
        };
        let turns: Vec<f64> = work.nests.iter().map(turns).collect();
        let (rates, steps) = (self.rates, turns[1..].iter().sum::<f64>());
        let ring = |ring: &Ring<u64>| Fills { stages: ring.stages as f64, ..Fills::default() };
        let mut demand = Demand {
            slots: rates.start_slots + rates.step_slots * steps,
            steps: turns.iter().copied().fold(1.0, f64::max),
            latency: rates.step_cycles * steps,
            rings: self.schedule.rings.iter().map(ring).collect(),
            ..Demand::default()
        };
        let (mut loads, mut filled) = (vec![Loads::default(); turns.len()], Vec::new());
        for operation in &work.operations {
            let (times, before) = (turns[operation.nest], demand.slots);
            match &operation.action {
                Action::Arithmetic(effort) => {
                    let count = times * self.elements(operation);
                    demand.slots += count * effort.slots(rates);
                    demand.specials += count * f64::from(effort.is_special());
                }
                &Action::Merge(axis) => self.merge(axis, self.elements(operation), times, &mut demand),
                &Action::Dot { instruction, axes, columns, left_is_shared } => {
                    self.dot(instruction, (axes, columns), left_is_shared, times, &mut demand);
                }
                Action::Move(movement) => {
                    let instructions = self.transfer(operation, movement, times, &mut demand);
                    match (movement.place, demand.streams.last()) {
                        (Place::Global, Some(stream)) => {
                            let (own, misses) =
                                (&mut loads[operation.nest], self.miss_share(work, operation, movement));
                            own.instructions += instructions;
                            own.beyond_l1 = own.beyond_l1.max(misses);
                            own.beyond_l2 = own.beyond_l2.max(misses * stream.cold_bytes / stream.block_bytes);
                        }
                        (Place::Ring(ring), _) if !filled.contains(&(ring, operation.nest)) => {
                            filled.push((ring, operation.nest));
                            demand.rings[ring].count += times;
                        }
                        _ => {}
                    }
                }
            }
            demand.code += (demand.slots - before) / times;
        }
        for (nest, (own, turns)) in loads.iter().zip(&turns).enumerate() {
            let rounds = turns * (own.instructions / rates.loads_in_flight).max(1.0);
            let later = if nest == 0 { rounds - 1.0 } else { rounds };
            demand.first_rounds += (rounds - later) * own.beyond_l1;
            demand.waits_us += later * (own.beyond_l1 * rates.load_us + own.beyond_l2 * rates.miss_us);
        }
        let fills: f64 = demand.rings.iter().map(|ring| ring.count).sum();
        let is_wgmma = self.schedule.engine.is_asynchronous();
        demand.slots += fills * rates.ring_slots;
        demand.latency += fills * if is_wgmma { rates.wgmma_ring_cycles } else { rates.ring_cycles };
        demand
    }

    /// The share of a load's steps that do not find their data in L1.
    fn miss_share(&self, work: &Work, operation: &Operation, movement: &Move) -> f64 {
        let along = movement.divided.filter(|(axis, _)| work.nests[operation.nest].loops.last() == Some(axis));
        along.map_or(self.new_share(operation, movement), |(axis, by)| {
            (self.span(axis) * movement.element_bytes as f64 / by as f64 / SECTOR_BYTES)
                .clamp(self.rates.hit_share, 1.0)
        })
    }

    /// The share of a block's loads from a window that no earlier tap has brought into L1.
    fn new_share(&self, operation: &Operation, movement: &Move) -> f64 {
        let Some(Window { taps, halos, .. }) = &movement.window else { return 1.0 };
        let taps = self.tiling(*taps).axis;
        let span = |axis: Axis| if axis == taps { axis.extent } else { self.schedule.tiling(axis).tile() };
        let all: u64 = operation.axes.iter().map(|&axis| span(self.tiling(axis).axis)).product();
        let distinct = halos.iter().fold(Formula::from(all), |all, halo| halo.distinct(all, |axis| span(axis).into()));
        distinct.evaluate(&[]) as f64 / all as f64
    }

    fn merge(&self, axis: usize, elements: f64, times: f64, demand: &mut Demand) {
        let tiling = self.tiling(axis);
        let shuffles = f64::from(in_warp(tiling.lanes).ilog2());
        demand.slots += times * elements * shuffles * 3.0;
        demand.stalls += times * shuffles * self.rates.shuffle_cycles;
        let split = self.schedule.split.as_ref().filter(|split| split.axis == tiling.axis);
        let warps = tiling.lanes.size / in_warp(tiling.lanes) * tiling.warps.size;
        if warps > 1 && split.is_none_or(|split| !split.defer_warps) {
            demand.slots += times * elements * (2.0 + 1.3 * warps as f64);
            demand.stalls += times * self.rates.barrier_cycles;
        }
        if split.is_some_and(|split| !split.defer_warps && split.parts > 1) {
            demand.cluster_merges += times * self.rates.exchange_barriers;
        }
    }

    fn dot(
        &self,
        instruction: &Matrix,
        (axes, columns): ([usize; 2], Option<usize>),
        left_is_shared: bool,
        times: f64,
        demand: &mut Demand,
    ) {
        let [rows, contracted] = axes.map(|axis| self.tiling(axis));
        let column_groups = columns.map_or(1, |axis| self.tiling(axis).repeats);
        let warps = (self.threads / 32) as f64;
        // Four lanes share an instruction's depth.
        let turns = (4 * contracted.registers()) as f64 / instruction.depth as f64;
        let instructions = (rows.repeats.div_ceil(2) * column_groups) as f64 * turns;
        demand.matrix_flops += times * warps * instructions * instruction.flops() as f64;
        if self.schedule.engine.is_asynchronous() {
            let wide = column_groups * instruction.columns + if left_is_shared { 64 } else { 0 };
            demand.shared_cycles +=
                times * warps / 4.0 * (wide * contracted.tile() * instruction.operand_bytes()) as f64 / 128.0;
            demand.slots += times * 4.0 * turns;
            demand.stalls += times * if left_is_shared { 10.0 } else { self.rates.wgmma_cycles };
        } else {
            demand.slots += times * instructions;
            // Instructions on one accumulator wait for each other.
            demand.latency += times * turns * self.rates.mma_cycles;
        }
    }

    /// Adds an access to the demand, and gives its instructions in one step.
    fn transfer(&self, operation: &Operation, movement: &Move, times: f64, demand: &mut Demand) -> f64 {
        let vectors = self.vectors(operation, movement);
        if !movement.is_bypassed {
            self.issue(operation, movement, &vectors, times, demand);
        }
        if movement.place != Place::Shared {
            self.traffic(operation, movement, &vectors, times, demand);
        }
        vectors.count
    }

    /// How many of `size` elements along a divided axis share a quotient, and so one load.
    fn sharing(&self, movement: &Move, size: impl Fn(usize) -> f64) -> f64 {
        movement.divided.map_or(1.0, |(axis, by)| size(axis) / (self.span(axis) / by as f64).ceil()).max(1.0)
    }

    fn vectors(&self, operation: &Operation, movement: &Move) -> Vectors {
        let element_bytes = movement.element_bytes as f64;
        let elements = self.elements(operation) / self.sharing(movement, |axis| self.tiling(axis).registers() as f64);
        let lanes_of = |axis: usize| if operation.view == Some(axis) { 8 } else { in_warp(self.tiling(axis).lanes) };
        let unviewed = movement.contiguous.filter(|&axis| operation.view != Some(axis));
        let run_bytes = unviewed.map_or(1, |axis| self.tiling(axis).vector) as f64 * element_bytes;
        let bytes = run_bytes.min(movement.aligned_bytes as f64);
        let is_whole = unviewed.is_some_and(|axis| self.tiling(axis).vector == self.tiling(axis).axis.extent);
        let neighbours = movement.continued.filter(|_| is_whole).or(movement.contiguous).map_or(1, lanes_of) as f64;
        // Runs that lie in one line cost no more than a longer one.
        let in_line = |(run, next): (u64, Option<usize>)| {
            let pitch = (run * next.map_or(1, |axis| self.tiling(axis).axis.extent)) as f64 * element_bytes;
            run as f64 * element_bytes / run_bytes * (128.0 / pitch).max(next.map_or(1, lanes_of) as f64)
        };
        Vectors {
            elements,
            count: elements * element_bytes / bytes,
            bytes,
            run_bytes: run_bytes * movement.step as f64,
            neighbours: movement.wraps.map_or(neighbours, |own| neighbours.min(in_line(own).max(1.0))),
            distinct: operation.axes.iter().map(|&axis| lanes_of(axis)).product::<u64>() as f64,
        }
    }

    /// What the threads spend on moving and unpacking their elements.
    fn issue(&self, operation: &Operation, movement: &Move, vectors: &Vectors, times: f64, demand: &mut Demand) {
        let (rates, warps, bytes) = (self.rates, (self.threads / 32) as f64, movement.element_bytes as f64);
        let stays_packed = self.schedule.engine != Engine::Fma && bytes == 2.0;
        let unpacking = if bytes < 4.0 && !stays_packed && !movement.stays_packed {
            vectors.elements * (3.0 - bytes) * rates.unpack_slots
        } else {
            0.0
        };
        if matches!(movement.place, Place::Global | Place::Output) {
            let is_ragged = |&axis: &usize| !self.tiling(axis).axis.extent.is_multiple_of(self.tiling(axis).tile());
            let mut lines =
                vectors.distinct / vectors.neighbours * (vectors.run_bytes * vectors.neighbours / 128.0).ceil();
            demand.slots +=
                times * vectors.elements * rates.edge_slots * f64::from(operation.axes.iter().any(is_ragged));
            demand.slots += times * (rates.global_move_slots * vectors.count + unpacking);
            if self.schedule.align.is_some() && operation.nest == 0 {
                demand.slots += times * vectors.elements * rates.shifted_slots;
            }
            if let Some(Window { taps, pitch_bytes, .. }) = movement.window {
                if vectors.bytes < 4.0 {
                    // Halves of a register come from different rows or planes.
                    lines = lines.min(rates.scattered_lines);
                    demand.slots += times * vectors.count * rates.scattered_slots;
                } else {
                    // Neighbouring windows lie in the same lines, but for those taps that are in another row.
                    lines = lines.min(rates.window_lines * (8.0 * pitch_bytes as f64 / 128.0).ceil().max(1.0));
                }
                let along = self.tiling(taps).registers() as f64 * vectors.count / vectors.elements;
                demand.slots += times * (rates.tap_slots * along + rates.window_slots * vectors.count);
            }
            demand.shared_cycles += times * warps * vectors.count * lines.max(1.0) * rates.line_cycles;
        } else {
            let is_fragment = stays_packed && movement.place != Place::Shared && operation.axes.len() > 1;
            let instructions = if is_fragment { vectors.elements * bytes / 16.0 } else { vectors.count };
            demand.slots += times * (rates.shared_move_slots * instructions + unpacking);
            demand.shared_cycles +=
                times * warps * (vectors.elements * bytes * vectors.distinct / 128.0).max(instructions);
        }
    }

    /// What the access asks of L2 and of memory, and of its ring's producer.
    fn traffic(&self, operation: &Operation, movement: &Move, vectors: &Vectors, times: f64, demand: &mut Demand) {
        let (bytes, along) = (movement.element_bytes as f64, movement.contiguous.map(|axis| self.tiling(axis)));
        let tile: f64 = operation.axes.iter().map(|&axis| self.span(axis)).product();
        let whole = |axis| self.schedule.tiling(axis).tile().into();
        let distinct = operation.halos.iter().fold(Formula::from(tile as u64), |all, halo| halo.distinct(all, whole));
        let shared = self.sharing(movement, |axis| self.span(axis)) / self.new_share(operation, movement);
        let block_bytes = times * bytes * distinct.evaluate(&[]) as f64 / shared;
        let mut width = bytes * movement.contiguous.map_or(1.0, |axis| self.span(axis));
        if along.is_some_and(|tiling| tiling.tile() >= tiling.axis.extent) || tile == 1.0 || movement.divided.is_some()
        {
            width = width.max(128.0);
        }
        if let Some((run, next)) = movement.wraps {
            width = width.min(bytes * run as f64 * next.map_or(1.0, |axis| self.span(axis)));
        }
        let (is_store, is_repeat) = (matches!(movement.place, Place::Output | Place::StagedOutput), movement.is_repeat);
        let cold_bytes = block_bytes.min(movement.bytes as f64 / self.blocks) * f64::from(!is_repeat && !is_store);
        let mut copied = width;
        if let (Place::Ring(ring), Some(tiling)) = (movement.place, along) {
            let rows =
                (operation.axes.iter().map(|&axis| self.tiling(axis).tile()).product::<u64>() / tiling.tile()).max(1);
            let panels = Panels::new(rows, tiling.tile() * movement.element_bytes, movement.element_bytes);
            let fills = &mut demand.rings[ring];
            copied = panels.width as f64;
            fills.bytes += block_bytes;
            fills.cold_bytes += cold_bytes;
            fills.boxes += times * panels.count as f64;
            fills.rows += block_bytes / copied.min(128.0);
            fills.starts_early = movement.is_constant;
        }
        // Loads that fill less than a sector find the rest of it in L1, but stores do not.
        let filled = if movement.place == Place::Output { vectors.bytes * vectors.neighbours } else { copied };
        let filled = filled.min(SECTOR_BYTES) / movement.step as f64;
        let sector_bytes = block_bytes * (SECTOR_BYTES / filled).max(1.0);
        demand.l2_bytes += sector_bytes;
        match movement.place {
            Place::Ring(_) => demand.shared_cycles += block_bytes / 128.0,
            Place::Output => demand.stored_bytes += sector_bytes,
            _ => {}
        }
        let is_rows = |&axis: &usize| self.schedule.dots.first().is_none_or(|dot| dot.rows == self.tiling(axis).axis);
        let (spans_rows, all_bytes) = (operation.axes.iter().any(is_rows), movement.bytes as f64);
        demand.streams.push(Stream {
            block_bytes,
            cold_bytes,
            all_bytes,
            width,
            copied,
            spans_rows,
            runs_along_rows: movement.contiguous.as_ref().is_some_and(is_rows),
            is_repeat,
            is_store,
        });
    }
}

impl Demand {
    /// Adds a phase that the fixed rule spreads: `terms`, of whose axes the block covers `span`.
    pub fn add_minor(&mut self, fusion: &Fusion, terms: &[TermId], span: impl Fn(Axis) -> f64, card: &Card) {
        let (threads, rates) = (card.mapping.threads, card.rates);
        let mut rounds: f64 = 0.0;
        for &term in terms {
            let mut volume: f64 = fusion.terms.free(term).iter().map(|&axis| span(axis)).product();
            match fusion.terms[term] {
                Term::Read(tensor, ..) => {
                    let bytes = fusion.tensor(tensor).dtype.bytes() as f64;
                    let run = fusion.loaded(term).and_then(|own| own.contiguous()).map_or(volume, &span);
                    self.l2_bytes += volume * bytes.max(SECTOR_BYTES / run);
                    rounds = rounds.max((volume / threads as f64 / MINOR_ELEMENTS).ceil());
                }
                Term::Reduce(_, axis, _) => {
                    self.stalls += 5.0 * rates.shuffle_cycles;
                    volume *= span(axis);
                }
                _ => {}
            }
            let each = Effort::of(fusion, term, true).slots(rates) * rates.minor_slowdown;
            self.slots += (volume / threads as f64).ceil() * each;
            self.code += (volume / threads as f64).ceil().min(MINOR_ELEMENTS) * each;
        }
        self.stalls += rates.barrier_cycles;
        self.waits_us += rounds * rates.minor_load_us;
        self.first_rounds += rounds.min(1.0);
    }
}
