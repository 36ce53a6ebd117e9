//! Times that no instance can beat. Each choice that is made can only raise them: first the fusion, then the engine,
//! then the tile program with its sizes.

use super::needs::Folds;
use super::sizes::{greatest, product, sum};
use crate::floor::Floor;
use superopt_ir::dtype::Kind;
use superopt_ir::family::{Engine, Mapping};
use superopt_ir::formula::Formula;
use superopt_ir::index::Axis;
use superopt_ir::scalar::Func;
use superopt_ir::target::Target;
use superopt_ir::term::{Term, TermId};
use superopt_ir::tile::{Source, Statement};

/// How far a card may exceed its usual rates when it is cool.
const BOOST: f64 = 1.3;
/// In each cycle, a multiprocessor takes in so many bytes, reads so many from its L1, and issues for so many lanes.
const INTAKE: f64 = 64.0;
const L1_BYTES: f64 = 128.0;
const LANES: u64 = 128;
/// The share of a launch's usual cost that even a dependent launch leaves between two kernels' work.
const LEAST_GAP: f64 = 0.3;

impl Floor {
    /// The part of a kernel's time that no other kernel of its plan can overlap. Constants may be loaded early.
    pub fn serial_us(&self, target: &Target) -> f64 {
        let intake = INTAKE * target.multiprocessors as f64 * target.cycles_per_us;
        let busy = (self.matrix_flops / target.matrix_flops_per_us).max((self.bytes - self.constant_bytes) / intake);
        LEAST_GAP * target.launch_us + busy / BOOST
    }

    /// For every family of a fusion with this engine, or with any.
    pub fn least_us(&self, engine: Option<Engine>, target: &Target) -> f64 {
        let lanes = (LANES * target.multiprocessors) as f64 * target.cycles_per_us;
        let scalar =
            if engine == Some(Engine::Fma) { (self.matrix_flops + self.scalar_flops) / 2.0 / lanes } else { 0.0 };
        self.serial_us(target).max(self.memory_us(target).max(scalar) / BOOST)
    }
}

/// In nanoseconds, for each resource that may be the limit. Data may leave nothing to do.
pub fn bounds_ns(pieces: &[Folds], mapping: &Mapping<Formula>, floor: Floor, target: &Target) -> Vec<Formula> {
    if pieces.iter().any(|piece| piece.limited_axes().next().is_some()) {
        return Vec::new();
    }
    let ns = |us: f64| Formula::from((us * 1000.0 / BOOST) as u64);
    let mut bounds = vec![ns(floor.least_us(None, target) * BOOST)];
    let ([Some(schedule)], [piece]) = (&mapping.schedules[..], pieces) else { return bounds };
    let busy = piece.blocks().min(target.multiprocessors);
    let cycles = |count: f64| ns(count * floor.unmasked / target.cycles_per_us);
    if schedule.engine != Engine::Fma {
        let alone = floor.matrix_flops * target.multiprocessors as f64 / target.matrix_flops_per_us;
        bounds.push(ns(alone).ceil_div(busy.clone()));
    }
    let loads = piece.loads().map(|(read, bytes, rate)| cycles(bytes / rate) * piece.repeats_of(read));
    let once = ns(floor.bytes / INTAKE / target.cycles_per_us);
    bounds.push(greatest([sum(loads), once]).ceil_div(busy));
    // An operation shares its instruction with at most one other.
    let work = piece.arithmetic().map(|(term, count)| cycles(count / 2.0) * piece.repeats_of(term));
    let lanes = (piece.blocks() * mapping.threads.clone().min(LANES)).min(LANES * target.multiprocessors);
    bounds.push(sum(work).ceil_div(lanes) + (LEAST_GAP * target.launch_us * 1000.0) as u64);
    bounds
}

fn volume(axes: &[Axis]) -> f64 {
    axes.iter().map(|axis| axis.extent as f64).product()
}

impl Folds<'_> {
    /// How many blocks load or compute the same values of a term.
    fn repeats_of(&self, term: TermId) -> Formula {
        let apart = self.program.grid.iter().filter(|axis| !self.fusion.terms.free(term).contains(axis));
        product(apart.map(|&axis| Formula::from(axis.extent).ceil_div(self.tile_of(axis))))
    }

    /// Each read from global memory, its bytes, and how many of them a multiprocessor can get in a cycle.
    fn loads(&self) -> impl Iterator<Item = (TermId, f64, f64)> {
        let mut seen = Vec::new();
        self.program.main().statements().filter_map(move |statement| {
            let (read, rate) = match statement {
                Statement::Take { tile, .. } | Statement::Load { tile, from: Source::Ring(_) } => (tile.term, INTAKE),
                Statement::Load { tile, from: Source::Global } => (tile.term, L1_BYTES),
                _ => return None,
            };
            let Term::Read(tensor, offset, _) = &self.fusion.terms[read] else { return None };
            let is_new = !seen.contains(&read) && offset[0].is_affine();
            seen.push(read);
            is_new.then(|| (read, self.fusion.bytes(&self.fusion.access(*tensor, &offset[0], Some(read))) as f64, rate))
        })
    }

    /// Each real operation that takes at least half an instruction, and how often it is done.
    fn arithmetic(&self) -> impl Iterator<Item = (TermId, f64)> {
        use Func::*;
        let (main, terms) = (self.program.main(), &self.fusion.terms);
        let is_work = move |term: &TermId| {
            let is_of_data =
                |arg: &TermId| terms.reachable([*arg]).iter().any(|&own| matches!(terms[own], Term::Read(..)));
            terms.kind(*term) == Kind::Real
                && matches!(&terms[*term], Term::Map(func, args)
                    if !matches!(func, Fit(_) | Cast(_) | Neg | Abs | Select) && args.iter().all(is_of_data))
        };
        let maps = main.tiles().map(|(tile, _)| tile.term).filter(is_work).map(|term| (term, volume(terms.free(term))));
        let mut folds =
            Vec::from_iter(main.passes.iter().flat_map(|pass| &pass.totals).filter(|total| total.dot.is_none()));
        folds.sort_by_key(|total| total.reduction.term);
        folds.dedup_by_key(|total| total.reduction.term);
        let steps = move |term: TermId| {
            volume(terms.free(term)) * terms[term].binder().map_or(0.0, |axis| axis.extent as f64 - 1.0)
        };
        maps.chain(folds.into_iter().map(move |total| (total.reduction.term, steps(total.reduction.term))))
    }
}
