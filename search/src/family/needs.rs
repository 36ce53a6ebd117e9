//! What a block needs of a multiprocessor: folds over its tile program, as formulas in the family's symbols.

use super::sizes::{greatest, product, rounded_up, sum};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use superopt_codegen::emit::staging_bytes;
use superopt_ir::dtype::DType;
use superopt_ir::family::{Dot, Engine, Merge, ON};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::{Access, Fusion, Store};
use superopt_ir::halo::Halo;
use superopt_ir::index::Axis;
use superopt_ir::instruction::MOST_COARSE_COLUMNS;
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId};
use superopt_ir::tile::{Pass, Program, Role, Side, Sink, Source, Statement, Tile, View};

/// What the dots' results meet afterwards is loaded a part at a time: into this many registers, or half at once.
const LATE_REGISTERS: u64 = 40;
/// A stage's full and empty barriers.
const BARRIER_BYTES: u64 = 16;

/// A piece's tile program, with a loop along every axis that may have one.
pub struct Folds<'a> {
    pub fusion: &'a Fusion,
    pub program: &'a Program<Formula>,
    /// Those of the main phase's terms, where threads share their loads.
    pub halos: FxHashMap<TermId, Vec<Halo>>,
}

/// The halos of a main phase's terms. Tensor cores' fragments have none.
pub fn halos<S>(fusion: &Fusion, program: &Program<S>) -> FxHashMap<TermId, Vec<Halo>> {
    let is_scalar = program.schedule.engine == Engine::Fma && program.schedule.rings.is_empty();
    Halo::of_terms(&fusion.terms, &fusion.needed(if is_scalar { &program.main().stores } else { &[] }))
}

impl<'a> Folds<'a> {
    pub fn new(fusion: &'a Fusion, program: &'a Program<Formula>) -> Self {
        Folds { fusion, program, halos: halos(fusion, program) }
    }

    pub fn tile_of(&self, axis: Axis) -> Formula {
        self.program.schedule.tiling(axis).tile()
    }

    pub fn blocks(&self) -> Formula {
        let tiles = self.program.grid.iter().map(|&axis| Formula::from(axis.extent).ceil_div(self.tile_of(axis)));
        product(tiles.chain(self.program.schedule.split.as_ref().map(|split| split.parts.clone())))
    }

    /// The axes whose loops data can cut short.
    pub fn limited_axes(&self) -> impl Iterator<Item = Axis> {
        self.program
            .phases
            .iter()
            .flat_map(|phase| &phase.passes)
            .filter(|pass| !pass.limits.is_empty())
            .map(|pass| pass.axis)
    }

    /// A thread's elements. A right operand has one column where other values have two.
    fn elements(&self, tile: Tile) -> Formula {
        let tiling = |axis| self.program.schedule.tiling(axis);
        let along = |&axis: &Axis| {
            if Some(axis) == tile.view { tiling(axis).repeats.clone() } else { tiling(axis).registers() }
        };
        let (all, halos) = (product(self.fusion.terms.free(tile.term).iter().map(along)), self.halos.get(&tile.term));
        halos.into_iter().flatten().fold(all, |all, halo| halo.distinct(all, |axis| tiling(axis).run()))
    }

    /// The elements of each shape among some tiles, and how many have it.
    fn by_shape(&self, tiles: impl Iterator<Item = Tile>) -> impl Iterator<Item = (Formula, u64)> {
        let mut shapes: BTreeMap<(&[Axis], View, bool), (Tile, u64)> = BTreeMap::new();
        for tile in tiles {
            shapes
                .entry((self.fusion.terms.free(tile.term), tile.view, self.halos.contains_key(&tile.term)))
                .or_insert((tile, 0))
                .1 += 1;
        }
        shapes.into_values().map(|(tile, count)| (self.elements(tile), count))
    }

    pub fn total_registers(&self) -> Formula {
        sum(self.program.main().totals(&self.fusion.terms).into_iter().map(|tile| self.elements(tile)))
    }

    /// The registers of the loads in flight, or of the largest value that is held meanwhile.
    pub fn passing_registers(&self, overlap: &Formula, is_joined: bool) -> Formula {
        self.loading_registers().max(match self.program.schedule.engine {
            // What one direction's totals need is still needed after the other's are finished.
            Engine::Fma if is_joined => sum(self.kept().map(|(elements, count)| elements * count)),
            Engine::Fma => greatest(self.kept().map(|(elements, _)| elements)),
            _ => self.largest_operands().max(self.delayed_operands(overlap)),
        })
    }

    fn loading_registers(&self) -> Formula {
        let (terms, dots) = (&self.fusion.terms, &self.program.schedule.dots);
        let (mut early, mut late) = (Vec::new(), Vec::new());
        for (tile, statement) in self.program.main().tiles() {
            if let (Statement::Load { from: Source::Global | Source::Shared, .. }, Term::Read(tensor, ..)) =
                (statement, &terms[tile.term])
            {
                let is_late = !dots.is_empty() && dots.iter().all(|dot| !terms.contains(dot.term, tile.term));
                // A halo's elements serve many taps, so they are held widened.
                let bytes = self.fusion.tensor(*tensor).dtype.bytes();
                let bytes = if self.halos.contains_key(&tile.term) { bytes.max(4) } else { bytes };
                let registers = (self.elements(tile) * bytes).ceil_div(4);
                if is_late { late.push(registers) } else { early.push(registers) }
            }
        }
        let late = sum(late);
        sum(early) + late.clone().min(LATE_REGISTERS).max(late.ceil_div(2))
    }

    /// The elements of the largest load that several statements use. The compiler keeps those widened.
    pub fn reused_elements(&self) -> Formula {
        let (main, terms) = (self.program.main(), &self.fusion.terms);
        let users = Vec::from_iter(main.tiles().map(|(tile, _)| tile).chain(main.totals(terms)));
        let uses = |tile: Tile| users.iter().filter(|user| terms[user.term].operands().contains(&tile.term)).count();
        let loads = main.tiles().filter(|(_, statement)| matches!(statement, Statement::Load { .. }));
        let reused =
            loads.map(|(tile, _)| tile).filter(|&tile| self.program.schedule.engine == Engine::Fma && uses(tile) > 1);
        greatest(self.by_shape(reused).map(|(elements, _)| elements))
    }

    /// The values that have several uses, by shape.
    fn kept(&self) -> impl Iterator<Item = (Formula, u64)> {
        let is_kept = |(tile, statement): &(Tile, &Statement)| {
            matches!(
                (statement, &self.fusion.terms[tile.term]),
                (Statement::Compute { is_kept: true, .. }, Term::Map(..)) | (Statement::Scan { .. }, _)
            )
        };
        let kept = self.program.main().tiles().filter(is_kept).map(|(tile, _)| tile);
        self.by_shape(kept)
    }

    fn largest_operands(&self) -> Formula {
        let (main, terms) = (self.program.main(), &self.fusion.terms);
        let operands = |dot: &Dot| {
            let [left, right] = [Side::Left, Side::Right].map(|side| self.elements(dot.operand(terms, side)));
            // A product of f32 has three limbs of each operand, and a sum for the tile.
            let tile_sum = self.elements(Tile { term: dot.term, view: None });
            match dot.dtype {
                DType::F32 => tile_sum + ((left + right) * 3).ceil_div(2),
                // One of 8-bit floats has a sum for the step, unless it takes only one.
                dtype if dtype.is_f8() && dot.contracted.extent > 128 => tile_sum.min(MOST_COARSE_COLUMNS / 2),
                _ if main.takes(dot.left) => 0.into(),
                dtype => left.ceil_div(4 / dtype.bytes()),
            }
        };
        greatest(self.program.schedule.dots.iter().map(operands))
    }

    /// Where the dots of one pass run a step late, all their left operands wait together. Else it is at most half of them.
    fn delayed_operands(&self, overlap: &Formula) -> Formula {
        let of_pass = |pass: &Pass| {
            let dots =
                pass.totals.iter().filter_map(|total| total.dot).filter(|dot| !self.program.main().takes(dot.left));
            let words =
                |dot: Dot| self.elements(dot.operand(&self.fusion.terms, Side::Left)).ceil_div(4 / dot.dtype.bytes());
            let lefts = dots.unique_by(|dot| dot.left).map(words).collect_vec();
            (lefts.len() > 1).then(|| (sum(lefts) * overlap.clone()).ceil_div(ON))
        };
        let passes = self.program.main().passes.iter().filter(|_| self.program.schedule.engine.is_asynchronous());
        greatest(passes.filter_map(of_pass))
    }

    /// Those of one step, unrolled.
    pub fn operations(&self) -> Formula {
        let (main, terms) = (self.program.main(), &self.fusion.terms);
        let is_free = |(tile, statement): &(Tile, &Statement)| {
            matches!(statement, Statement::Load { from: Source::Ring(_), .. })
                || matches!(terms[tile.term], Term::Map(Func::Fit(_), _))
        };
        let tiles = main.tiles().filter(|own| !is_free(own)).map(|(tile, _)| tile).chain(main.totals(terms));
        sum(self.by_shape(tiles).map(|(elements, count)| elements * count))
    }

    pub fn shared_bytes(&self, threads: &Formula) -> Formula {
        let (schedule, main) = (&self.program.schedule, self.program.main());
        let stored_to = |sink: Sink| {
            main.statements().filter_map(move |statement| match *statement {
                Statement::Store { store, to } if to == sink => Some(&main.stores[store]),
                _ => None,
            })
        };
        let mut bytes = self.ring_bytes();
        if let Some(split) = schedule.split.as_ref().filter(|split| split.defer_warps) {
            // The warps' partial results take the place of the rings, and the cluster's lie beside them.
            let partials = sum(stored_to(Sink::Partials).map(|store| self.home_bytes(store, 4)));
            let tiling = schedule.tiling(split.axis);
            let across =
                (tiling.lanes.stride.clone() * tiling.lanes.size.clone()).ceil_div(32).min(tiling.lanes.size.clone());
            bytes = bytes.max(partials.clone() * across * tiling.warps.size.clone());
            if split.merge == Merge::Slices {
                bytes = bytes + partials;
            }
        }
        if stored_to(Sink::Staged).next().is_some() {
            bytes = bytes + threads.clone() * (staging_bytes(32) / 32);
        }
        let prologue = self.program.phase(Role::Prologue).into_iter().flat_map(|phase| &phase.stores);
        bytes + sum(prologue.map(|store| self.home_bytes(store, self.fusion.tensor(store.tensor).dtype.bytes())))
    }

    fn ring_bytes(&self) -> Formula {
        let stage_bytes = |&read: &TermId| {
            let Access { tensor, axes, .. } = self.fusion.loaded(read).expect("a ring holds only reads");
            let elements = product(axes.into_iter().map(|axis| self.tile_of(axis)));
            rounded_up(elements * self.fusion.tensor(tensor).dtype.bytes(), 1024)
        };
        let rings = self.program.schedule.rings.iter();
        sum(rings.map(|ring| (sum(ring.reads.iter().map(stage_bytes)) + BARRIER_BYTES) * ring.stages.clone()))
    }

    /// The block's share of a value that passes between phases, with its rows padded.
    fn home_bytes(&self, store: &Store, element_bytes: u64) -> Formula {
        let mut axes = self.fusion.terms.free_in(std::slice::from_ref(&store.offset));
        axes.sort_by_key(|&axis| store.offset.stride(axis));
        let spans = axes.into_iter().enumerate().map(|(number, axis)| {
            let span = if self.program.grid.contains(&axis) {
                self.tile_of(axis).min(axis.extent)
            } else {
                axis.extent.into()
            };
            if number == 0 { rounded_up(span, 8) + 8 } else { span }
        });
        product(spans) * element_bytes
    }
}
