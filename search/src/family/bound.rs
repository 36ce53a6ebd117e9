//! Times that no instance can beat. Each choice that is made can only raise them: first the fusion, then the engine,
//! then the tile program with its sizes.

use super::needs::Folds;
use super::sizes::{greatest, product, sum};
use crate::floor::{Floor, volume};
use std::collections::BTreeMap;
use superopt_ir::dtype::Kind;
use superopt_ir::family::{Dot, Engine, Mapping};
use superopt_ir::formula::Formula;
use superopt_ir::scalar::Func;
use superopt_ir::target::Target;
use superopt_ir::term::{Term, TermId};
use superopt_ir::tile::{Phase, Role, Source, Statement};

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

/// In nanoseconds, for each resource that may be the limit.
pub fn bounds_ns(pieces: &[Folds], mapping: &Mapping<Formula>, floor: Floor, target: &Target) -> Vec<Formula> {
    let ns = |us: f64| Formula::from((us * 1000.0 / BOOST) as u64);
    let cycles = |count: f64| ns(count * floor.unmasked / target.cycles_per_us);
    let is_certain = pieces.iter().all(|piece| piece.limited_axes().next().is_none());
    let mut bounds = Vec::from_iter(is_certain.then(|| ns(floor.least_us(None, target) * BOOST)));
    for (piece, schedule) in pieces.iter().zip(&mapping.schedules).filter_map(|(own, s)| Some((own, s.as_ref()?))) {
        let (busy, statements) = (piece.blocks().min(target.multiprocessors), piece.certain());
        let once = (is_certain && pieces.len() == 1).then(|| ns(floor.bytes / INTAKE / target.cycles_per_us));
        let loads = piece.loads(&statements).map(|(read, bytes, rate)| cycles(bytes / rate) * piece.repeats_of(read));
        bounds.push(greatest(once.into_iter().chain([sum(loads)])).ceil_div(busy.clone()));
        if schedule.engine != Engine::Fma {
            let per_cycle = target.matrix_flops_per_us / target.multiprocessors as f64 / target.cycles_per_us;
            let products =
                piece.dots(&statements).map(|(dot, flops)| cycles(flops / per_cycle) * piece.repeats_of(dot));
            bounds.push(sum(products).ceil_div(busy));
        }
        // An operation shares its instruction with at most one other, or with three where it unpacks a pair of fields.
        let work = piece.arithmetic(&statements).map(|(term, count)| cycles(count / 2.0) * piece.repeats_of(term));
        let lanes = (piece.blocks() * mapping.threads.clone().min(LANES)).min(LANES * target.multiprocessors);
        bounds.push(sum(work).ceil_div(lanes) + (LEAST_GAP * target.launch_us * 1000.0) as u64);
    }
    bounds
}

/// A statement, and the phase that it is in.
type Placed<'a> = (&'a Phase, &'a Statement);

impl Folds<'_> {
    /// How many blocks load or compute the same values of a term.
    fn repeats_of(&self, term: TermId) -> Formula {
        let apart = self.program.grid.iter().filter(|axis| !self.fusion.terms.free(term).contains(axis));
        product(apart.map(|&axis| Formula::from(axis.extent).ceil_div(self.tile_of(axis))))
    }

    /// The statements that run whatever the data, which may leave a loop with no steps.
    fn certain(&self) -> Vec<Placed<'_>> {
        let phases = self.program.phases.iter().filter(|phase| matches!(phase.role, Role::Prologue | Role::Main));
        let mut open = Vec::from_iter(phases.flat_map(|phase| phase.body.iter().map(move |own| (phase, own))));
        let mut certain = Vec::new();
        while let Some((phase, statement)) = open.pop() {
            match statement {
                Statement::Loop { pass, .. } if pass.is_some_and(|pass| !phase.passes[pass].limits.is_empty()) => {}
                Statement::Loop { body, .. } => open.extend(body.iter().map(|own| (phase, own))),
                _ => certain.push((phase, statement)),
            }
        }
        certain
    }

    /// Each read from global memory, its bytes, and how many of them a multiprocessor can get in a cycle.
    fn loads(&self, statements: &[Placed]) -> impl Iterator<Item = (TermId, f64, f64)> {
        let mut seen = Vec::new();
        statements.iter().filter_map(move |(_, statement)| {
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

    /// Each dot, and its flops. Those on bytes count half.
    fn dots(&self, statements: &[Placed]) -> impl Iterator<Item = (TermId, f64)> {
        let of_statement = |&(phase, statement): &Placed| match statement {
            Statement::Multiply { pass, totals } => totals.iter().map(|&total| phase.dot(*pass, total)).collect(),
            _ => Vec::new(),
        };
        let dots = BTreeMap::from_iter(statements.iter().flat_map(of_statement).map(|dot: Dot| (dot.term, dot.dtype)));
        dots.into_iter().map(|(term, dtype)| (term, dtype.bytes().min(2) as f64 * self.steps(term)))
    }

    /// How many times a reduction combines two values.
    fn steps(&self, term: TermId) -> f64 {
        let terms = &self.fusion.terms;
        volume(terms, term) * terms[term].binder().map_or(0.0, |axis| axis.extent as f64 - 1.0)
    }

    /// Each real operation that takes at least half an instruction, and how often it is done.
    fn arithmetic(&self, statements: &[Placed]) -> impl Iterator<Item = (TermId, f64)> {
        use Func::*;
        let terms = &self.fusion.terms;
        let is_of_data = |arg: &TermId| terms.reachable([*arg]).iter().any(|&own| matches!(terms[own], Term::Read(..)));
        let is_work = |term: TermId| {
            terms.kind(term) == Kind::Real
                && !self.halos.contains_key(&term)
                && matches!(&terms[term], Term::Map(func, args)
                    if !matches!(func, Fit(_) | Cast(_) | Neg | Abs | Select) && args.iter().all(is_of_data))
        };
        let counted = |&(phase, statement): &Placed| match *statement {
            Statement::Compute { tile, .. } if is_work(tile.term) => {
                let is_of_integers = terms.reachable([tile.term]).into_iter().any(|own| terms.kind(own) == Kind::Int);
                Some((tile.term, volume(terms, tile.term) / if is_of_integers { 2.0 } else { 1.0 }))
            }
            Statement::Fold { pass, total } => {
                let term = phase.passes[pass].totals[total].reduction.term;
                Some((term, self.steps(term)))
            }
            _ => None,
        };
        BTreeMap::from_iter(statements.iter().filter_map(counted)).into_iter()
    }
}
