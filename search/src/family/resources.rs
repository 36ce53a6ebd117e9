//! What a family needs of a multiprocessor, and how fast it could possibly be, as formulas in its symbols.

use super::sizes::{Sizes, greatest, product, rounded_up, sum};
use super::split::main_stores;
use crate::floor::Floor;
use std::collections::BTreeMap;
use superopt_codegen::lower::staging_bytes;
use superopt_graph::family::{Engine, Mapping, Merge, Schedule};
use superopt_graph::formula::Formula;
use superopt_graph::fusion::{Fusion, Piece, Store};
use superopt_graph::index::Axis;
use superopt_graph::masks::limited_axes;
use superopt_graph::target::Target;
use superopt_graph::term::{Term, TermId};

pub const SHARED_MEMORY: &str = "shared memory";
pub const REGISTER_FILE: u64 = 1 << 16;
const MOST_REGISTERS: u64 = 240;
/// Addresses, counters and temporaries.
const SPARE_REGISTERS: u64 = 24;
const LATE_REGISTERS: u64 = 40;
/// What the hardware sets aside for each block.
const RESERVED_SHARED_BYTES: u64 = 1024;
/// Beyond this many unrolled operations, compiling takes too long and the instruction cache thrashes.
const MOST_OPERATIONS: u64 = 6000;
/// An axis this long keeps a loop if data can cut it short.
const WORTH_NARROWING: u64 = 1024;
/// How far a card may exceed its usual rates when it is cool.
const BOOST: f64 = 1.3;

/// Estimates for one block, which the compiler has the last word on.
#[derive(Clone, Debug)]
pub struct Needs {
    /// With producers.
    pub threads: Formula,
    pub registers: Formula,
    /// Those of the registers that hold totals, which are known exactly.
    pub totals: Formula,
    pub shared_bytes: Formula,
}

impl Needs {
    /// The registers that the compiler may give a thread. A lone block's `wgmma` producers give nearly all of theirs up.
    pub fn register_limit(&self, mapping: &Mapping<u64>, values: &[u64]) -> u64 {
        let is_shifted =
            mapping.resident == 1 && mapping.schedules.iter().flatten().any(|own| own.engine == Engine::Wgmma);
        let threads = if is_shifted { mapping.threads + 16 } else { self.threads.evaluate(values) * mapping.resident };
        (REGISTER_FILE / threads / 8 * 8).min(255)
    }
    /// How many blocks fit on a multiprocessor, of which the compiler was told to allow for `resident`.
    pub fn occupancy(&self, values: &[u64], resident: u64, target: &Target) -> u64 {
        let threads = self.threads.evaluate(values);
        let unbounded = (self.registers.evaluate(values) * 3 / 2).clamp(32, 255);
        let by_shared = (target.shared_bytes + RESERVED_SHARED_BYTES)
            / (self.shared_bytes.evaluate(values) + RESERVED_SHARED_BYTES);
        (REGISTER_FILE / (threads * unbounded)).max(resident).min(by_shared).min(2048 / threads).clamp(1, 32)
    }
}

pub fn constrain(fusion: &Fusion, mapping: &Mapping<Formula>, sizes: &mut Sizes, target: &Target) -> Needs {
    let scheduled =
        || fusion.pieces.iter().zip(&mapping.schedules).filter_map(|(p, s)| Some(Tiled::new(fusion, p, s.as_ref()?)));
    let producers = scheduled().map(|tiled| tiled.schedule.producer_warps()).max().unwrap_or(0);
    let needs = Needs {
        threads: mapping.threads.clone() + 32 * producers,
        registers: greatest(scheduled().map(|tiled| tiled.totals() + tiled.in_passing())) + SPARE_REGISTERS,
        totals: greatest(scheduled().map(|tiled| tiled.totals())),
        shared_bytes: greatest(scheduled().map(|tiled| tiled.shared_bytes(&mapping.threads))),
    };
    let resident = mapping.resident.clone();
    sizes.require("threads", needs.threads.clone(), 1024);
    sizes.require("threads", needs.threads.clone() * resident.clone(), 2048);
    sizes.require("registers", needs.registers.clone(), MOST_REGISTERS);
    // Registers go to warps in fours. A lone block's `wgmma` producers give nearly all of theirs up.
    let threads = rounded_up(needs.threads.clone() * resident.clone(), 128);
    let mut in_use = rounded_up(needs.registers.clone(), 8) * threads;
    if scheduled().any(|tiled| tiled.schedule.engine == Engine::Wgmma) {
        let shifted = rounded_up(needs.registers.clone(), 8) * mapping.threads.clone() + 128 * 32;
        in_use = in_use.min(shifted * resident.clone() * resident.clone() * resident.clone());
    }
    sizes.require("registers", in_use, REGISTER_FILE);
    let shared_bytes = (needs.shared_bytes.clone() + RESERVED_SHARED_BYTES) * resident;
    sizes.require(SHARED_MEMORY, shared_bytes, target.shared_bytes + RESERVED_SHARED_BYTES);
    for tiled in scheduled() {
        sizes.require("code size", tiled.operations(), MOST_OPERATIONS);
        sizes.require("blocks", tiled.blocks(), 1 << 30);
        for axis in limited_axes(fusion, &tiled.piece.stores).into_iter().filter(|axis| axis.extent >= WORTH_NARROWING)
        {
            let split = tiled.schedule.split.as_ref().filter(|split| split.axis == axis);
            let step = tiled.schedule.tiling(axis).tile() * split.map_or(1.into(), |split| split.parts.clone());
            sizes.require("a loop for data to narrow", step * 2, axis.extent);
        }
        for dot in tiled.schedule.dots.iter().filter(|_| tiled.schedule.engine == Engine::Wgmma) {
            // The assembler holds each instruction against the registers that the block starts with.
            let instruction = rounded_up(tiled.schedule.tiling(dot.columns).registers() * 2 + SPARE_REGISTERS + 6, 8);
            sizes.require("registers", instruction * needs.threads.clone() * mapping.resident.clone(), REGISTER_FILE);
        }
    }
    // Values that would change nothing: room for more than this kernel and the next, and a loop over one tile.
    if let Some(first) = scheduled().next().filter(|_| fusion.pieces.len() == 1) {
        let room = mapping.resident.clone() * target.multiprocessors;
        sizes.require("idle", mapping.resident.clone(), first.blocks().ceil_div(target.multiprocessors) * 2);
        sizes.require("idle", mapping.persistent.clone() * room.clone() + 1, first.blocks() + room);
    }
    needs
}

/// The floor of the first piece, on the share of the card that its blocks can occupy. Data may leave nothing to do.
pub fn bound_ns(fusion: &Fusion, mapping: &Mapping<Formula>, floor: Floor, target: &Target) -> Formula {
    if fusion.pieces.iter().any(|piece| !limited_axes(fusion, &piece.stores).is_empty()) {
        return 0.into();
    }
    let ns = |us: f64| Formula::from((us * 1000.0 / BOOST) as u64);
    let whole_card = ns(floor.memory_us(target));
    let [Some(schedule)] = &mapping.schedules[..] else { return whole_card };
    let busy = Tiled::new(fusion, &fusion.pieces[0], schedule).blocks().min(target.multiprocessors);
    let products_us = match schedule.engine {
        Engine::Fma => (floor.matrix_flops + floor.scalar_flops) / 256.0 / target.cycles_per_us,
        _ => floor.matrix_flops * target.multiprocessors as f64 / target.matrix_flops_per_us,
    };
    // A multiprocessor takes in at most 64 bytes a cycle.
    whole_card.max(ns(products_us.max(floor.bytes / 64.0 / target.cycles_per_us)).ceil_div(busy))
}

struct Tiled<'a> {
    fusion: &'a Fusion,
    piece: &'a Piece,
    schedule: &'a Schedule<Formula>,
    stores: Vec<Store>,
    outer: Vec<Axis>,
}

impl<'a> Tiled<'a> {
    fn new(fusion: &'a Fusion, piece: &'a Piece, schedule: &'a Schedule<Formula>) -> Self {
        let stores = main_stores(fusion, piece, schedule.split.as_ref());
        Tiled { fusion, piece, schedule, stores, outer: fusion.axes(&piece.stores).outer }
    }

    fn blocks(&self) -> Formula {
        let tiles =
            self.outer.iter().map(|&axis| Formula::from(axis.extent).ceil_div(self.schedule.tiling(axis).tile()));
        product(tiles.chain(self.schedule.split.as_ref().map(|split| split.parts.clone())))
    }

    /// A thread's elements of a value. A right operand has one column where other values have two.
    fn elements(&self, term: TermId) -> Formula {
        let viewed =
            self.schedule.dots.iter().find(|dot| self.fusion.terms.contains(dot.right, term)).map(|dot| dot.columns);
        product(self.fusion.terms.free(term).iter().map(|&axis| {
            let tiling = self.schedule.tiling(axis);
            if Some(axis) == viewed { tiling.repeats.clone() } else { tiling.registers() }
        }))
    }

    fn is_staged(&self, read: TermId) -> bool {
        self.schedule.rings.iter().any(|ring| ring.reads.contains(&read))
    }

    fn totals(&self) -> Formula {
        let needed = self.fusion.needed(&self.stores).into_iter();
        sum(needed.filter(|&term| matches!(self.fusion.terms[term], Term::Reduce(..))).map(|term| self.elements(term)))
    }

    /// The registers of the loads in flight, or of the largest value that is kept for several uses.
    fn in_passing(&self) -> Formula {
        let (terms, needed) = (&self.fusion.terms, self.fusion.needed(&self.stores));
        let load = |&term: &TermId| match terms[term] {
            Term::Read(tensor, ..) if !self.is_staged(term) => {
                Some((self.elements(term) * self.fusion.tensor(tensor).dtype.bytes()).ceil_div(4))
            }
            _ => None,
        };
        // What the dots' results meet afterwards is loaded a part at a time.
        let dots = &self.schedule.dots;
        let is_late = |term: &&TermId| !dots.is_empty() && dots.iter().all(|dot| !terms.contains(dot.term, **term));
        let late = sum(needed.iter().filter(is_late).filter_map(load)).min(LATE_REGISTERS);
        let loads = needed.iter().filter(|term| !is_late(term)).filter_map(load).chain([late]);
        let held = if self.schedule.engine == Engine::Fma {
            let uses = |term| needed.iter().filter(|&&user| terms[user].operands().contains(&term)).count();
            let kept = needed.iter().filter(|&&term| matches!(terms[term], Term::Map(..)) && uses(term) > 1);
            let mut kept: Vec<TermId> = kept.copied().collect();
            kept.sort_by_key(|&term| terms.free(term));
            kept.dedup_by_key(|term| terms.free(*term));
            greatest(kept.into_iter().map(|term| self.elements(term)))
        } else {
            let computed = self
                .schedule
                .dots
                .iter()
                .filter(|dot| !(self.schedule.engine == Engine::Wgmma && self.is_staged(dot.left)));
            // A product of f32 has three pieces of each operand, and a sum for the tile.
            greatest(computed.map(|dot| match dot.dtype.is_half() {
                true => self.elements(dot.left).ceil_div(2),
                false => {
                    self.elements(dot.term) + ((self.elements(dot.left) + self.elements(dot.right)) * 3).ceil_div(2)
                }
            }))
        };
        sum(loads).max(held)
    }

    fn operations(&self) -> Formula {
        let terms = &self.fusion.terms;
        let in_dots: Vec<TermId> = self.schedule.dots.iter().flat_map(|dot| terms[dot.term].operands()).collect();
        let mut counts: BTreeMap<&[Axis], (TermId, u64)> = BTreeMap::new();
        for term in self.fusion.needed(&self.stores) {
            let is_free =
                matches!(terms[term], Term::Map(superopt_graph::scalar::Func::Fit(_), _)) || self.is_staged(term);
            if !in_dots.contains(&term) && !is_free {
                counts.entry(terms.free(term)).or_insert((term, 0)).1 += 1;
            }
        }
        sum(counts.into_values().map(|(term, count)| self.elements(term) * count))
    }

    /// The block's share of a value that passes between stages, with its rows padded.
    fn home_bytes(&self, store: &Store, element_bytes: u64) -> Formula {
        let mut axes = self.fusion.terms.free_in(std::slice::from_ref(&store.offset));
        axes.sort_by_key(|&axis| store.offset.stride(axis));
        let spans = axes.into_iter().enumerate().map(|(number, axis)| {
            let span = match self.outer.contains(&axis) {
                true => self.schedule.tiling(axis).tile().min(axis.extent),
                false => axis.extent.into(),
            };
            if number == 0 { rounded_up(span, 8) + 8 } else { span }
        });
        product(spans) * element_bytes
    }

    fn shared_bytes(&self, threads: &Formula) -> Formula {
        let schedule = self.schedule;
        let tile_bytes = |&read: &TermId| {
            let Term::Read(tensor, ..) = self.fusion.terms[read] else { unreachable!("rings hold reads") };
            let elements = product(self.fusion.terms.free(read).iter().map(|&axis| schedule.tiling(axis).tile()));
            rounded_up(elements * self.fusion.tensor(tensor).dtype.bytes(), 1024)
        };
        let mut bytes =
            sum(schedule.rings.iter().map(|ring| (sum(ring.reads.iter().map(tile_bytes)) + 16) * ring.stages.clone()));
        if let Some(split) = schedule.split.as_ref().filter(|split| split.defer_warps) {
            let waiting = self.stores.iter().filter(|store| !store.offset.mentions(split.axis));
            let partials = sum(waiting.map(|store| self.home_bytes(store, 4)));
            let tiling = schedule.tiling(split.axis);
            let across =
                (tiling.lanes.stride.clone() * tiling.lanes.size.clone()).ceil_div(32).min(tiling.lanes.size.clone());
            bytes = bytes.max(partials.clone() * across * tiling.warps.size.clone());
            if split.merge == Merge::Slices {
                bytes = bytes + partials;
            }
        }
        if !schedule.staged_stores.is_empty() {
            bytes = bytes + threads.clone() * (staging_bytes(32) / 32);
        }
        bytes
            + sum(self
                .piece
                .prologue
                .iter()
                .map(|store| self.home_bytes(store, self.fusion.tensor(store.tensor).dtype.bytes())))
    }
}
