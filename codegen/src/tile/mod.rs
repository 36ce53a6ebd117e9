//! From a family's choices to its tile program.

mod phase;

pub use phase::{Setting, build, of_values};

use superopt_ir::family::Schedule;
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::index::{Axis, Index};
use superopt_ir::passes::{Reduction, deferrable};
use superopt_ir::term::{TensorId, TermId};
use superopt_ir::tile::{Program, Role, Sink};

/// A piece whose reductions over one axis end as partial results.
pub struct Deferral {
    pub reductions: Vec<Reduction>,
    /// The stores along the axis, which need no merge, and the others.
    pub finished: Vec<Store>,
    pub waiting: Vec<Store>,
}

impl Deferral {
    pub fn of(fusion: &Fusion, piece: &Piece, axis: Axis) -> Option<Deferral> {
        let reductions = deferrable(fusion, &piece.stores, axis)?;
        let (finished, waiting) = piece.stores.iter().cloned().partition(|store| store.offset.mentions(axis));
        Some(Deferral { reductions, finished, waiting })
    }

    pub fn terms(&self) -> Vec<TermId> {
        self.reductions.iter().map(|reduction| reduction.term).collect()
    }

    /// What the main phase stores while the number of parts is open: each total is laid out along its own axes.
    pub fn main_stores(&self, fusion: &Fusion, piece: &Piece) -> Vec<Store> {
        let axes = fusion.axes(&piece.stores);
        let partial = |value| {
            let along = axes.ordered(fusion.terms.free(value));
            let offset = along.iter().fold(Index::from(0), |offset, &axis| offset * axis.extent as i64 + axis);
            Store { tensor: piece.stores[0].tensor, offset, value }
        };
        self.finished.iter().cloned().chain(self.terms().into_iter().map(partial)).collect()
    }
}

/// How a store of the main phase leaves, if it is one of the piece's own.
pub fn sink_of<S>(piece: &Piece, schedule: &Schedule<S>, store: &Store) -> Option<Sink> {
    let position = piece.stores.iter().position(|own| own == store)?;
    Some(if schedule.staged_stores.contains(&position) { Sink::Staged } else { Sink::Global })
}

/// The program of all instances in which the axes `looped` take several steps, but for those that a scan holds.
/// Its merges are one epilogue.
pub fn open<S: Clone>(fusion: &Fusion, piece: &Piece, schedule: &Schedule<S>, looped: &[Axis]) -> Program<S> {
    let held = fusion.course(&piece.stores).map_or(Vec::new(), |course| course.held);
    let looped = &Vec::from_iter(looped.iter().copied().filter(|axis| !held.contains(axis)));
    let split = schedule.split.as_ref().filter(|split| split.defer_warps);
    let deferral = split.and_then(|split| Deferral::of(fusion, piece, split.axis));
    let partial = deferral.as_ref().map_or(Vec::new(), Deferral::terms);
    let on_chip: Vec<TensorId> = piece.prologue.iter().map(|store| store.tensor).collect();
    let minor = |role| Setting { on_chip: &on_chip, ..Setting::new(role) };
    let mut phases = Vec::new();
    if !piece.prologue.is_empty() {
        phases.push(build(fusion, &minor(Role::Prologue), piece.prologue.clone(), |_| Sink::Shared));
    }
    let main = Setting { looped, partial: &partial, ..minor(Role::Main).scheduled(schedule) };
    let stores = deferral.as_ref().map_or(piece.stores.clone(), |deferral| deferral.main_stores(fusion, piece));
    let is_partial =
        |store: &Store| partial.contains(&store.value) && !deferral.iter().any(|own| own.finished.contains(store));
    let sink = |store: &Store| sink_of(piece, schedule, store).filter(|_| !is_partial(store)).unwrap_or(Sink::Partials);
    phases.push(build(fusion, &main, stores, sink));
    if let Some(deferral) = deferral {
        let epilogue = Setting { looped, merged: &partial, ..minor(Role::Epilogue) };
        phases.push(build(fusion, &epilogue, deferral.waiting, |_| Sink::Global));
    }
    Program { grid: fusion.axes(&piece.stores).outer, schedule: schedule.clone(), phases }
}
