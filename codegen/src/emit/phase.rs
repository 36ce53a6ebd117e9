//! Lays out the phases of an instance: a prologue, the main work, and the merges of partial results.
//!
//! Phases pass values through shared memory, so each can spread the block's tile over threads in its own way.

use super::spread::spread;
use crate::tile::{Deferral, Setting, build, sink_of};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::family::{Digit, Merge, Schedule, Tiling};
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::index::{Axis, Index};
use superopt_ir::passes::Reduction;
use superopt_ir::program::Tensor;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{TensorId, Term, TermId};
use superopt_ir::tile::{Phase, Role, Sink};

/// Where an axis lies in a phase: `origin` plus a position below `span`, which tiles cover in turn.
#[derive(Clone, Debug)]
pub struct Layout {
    pub tiling: Tiling<u64>,
    pub origin: Index,
    pub span: u64,
    /// The block's number among those that take the axis's tiles in turn.
    pub part: Option<Axis>,
    /// How far before `origin` the first tile starts, as a function of other axes.
    pub shift: Option<Index>,
}

/// Reductions that a phase leaves unfinished.
#[derive(Clone, Debug, Default)]
pub struct Partial {
    pub terms: Vec<TermId>,
    pub across_warps: bool,
    pub across_blocks: bool,
}

/// A phase, and where its axes lie.
pub struct LaidOut {
    pub phase: Rc<Phase>,
    pub layouts: BTreeMap<Axis, Layout>,
    /// Axes that number a warp's or a block's partial results.
    pub fixed: Vec<(Axis, Index)>,
    pub partial: Partial,
}

/// A split reduction: `partials` are stored for each part, and `merged` finishes from them.
struct Deferred {
    partials: Vec<Store>,
    merged: Vec<Store>,
}

impl Layout {
    pub fn parts(&self) -> u64 {
        self.part.map_or(1, |part| part.extent)
    }

    pub fn steps(&self) -> u64 {
        self.tiling.steps(self.span, self.parts(), self.shift.is_some())
    }
}

/// The digit in which the warps that share an axis differ.
pub fn across_warps(tiling: &Tiling<u64>) -> Digit<u64> {
    let Digit { stride, size } = tiling.lanes;
    if stride * size <= 32 {
        tiling.warps
    } else {
        Digit { stride: stride.max(32), size: stride * size / stride.max(32) }
    }
}

/// Splits the last reductions along the new axis `part`. Unless the merge is `last`, all its parts may be empty.
fn defer(fusion: &mut Fusion, stores: &[Store], reductions: &[Reduction], part: Axis, last: bool) -> Deferred {
    let axes = fusion.axes(stores);
    let mut partials = Vec::new();
    let (mut reads, mut merged) = (FxHashMap::default(), FxHashMap::default());
    for reduction in reductions {
        let dtype = if fusion.terms.kind(reduction.term) == Kind::Real { DType::F32 } else { DType::I64 };
        let tensor = Tensor::new(format!("partial_{}", reduction.monoid), Vec::new(), dtype);
        let along = [vec![part], axes.ordered(fusion.terms.free(reduction.term))].concat();
        let (store, read) = fusion.name(tensor, &along, reduction.term);
        let terms = &mut fusion.terms;
        let mut body = read;
        if let Some(stream) = reduction.stream {
            let mut max = merged[&stream.max];
            if !last {
                let (never, zero) = (terms.constant(Monoid::Max.identity(Kind::Real)), terms.real(0.0));
                let empty = terms.map(Func::Eq, &[max, never]);
                max = terms.map(Func::Select, &[empty, zero, max]);
            }
            let drop = terms.map(Func::Sub, &[reads[&stream.max], max]);
            let correction = terms.map(Func::Exp, &[drop]);
            body = (0..stream.power).fold(body, |body, _| terms.map(Func::Mul, &[body, correction]));
        }
        reads.insert(reduction.term, read);
        merged.insert(reduction.term, terms.reduce(reduction.monoid, part, body));
        partials.push(store);
    }
    let finish = |store: &Store| Store { value: fusion.terms.replace(store.value, &merged), ..store.clone() };
    Deferred { merged: stores.iter().map(finish).collect(), partials }
}

/// A piece's phases, and what is left for a second kernel.
#[derive(Default)]
pub struct Phases {
    pub phases: Vec<LaidOut>,
    /// The warps' partial results, which are stored when the rings are no longer in use.
    pub warp_partials: Vec<Store>,
    /// The blocks' partial results in a cluster, and the axis that numbers them.
    pub peer_partials: Option<(Axis, Vec<Store>)>,
    pub next_kernel: Vec<Store>,
}

/// What the phases of a block have in common.
pub struct Block {
    pub threads: u64,
    /// For each outer axis, where the block's tile starts and how long it is.
    pub tiles: BTreeMap<Axis, (Index, u64)>,
    /// The block's number among those that share the split axis.
    pub part: Axis,
}

/// A phase whose tile program is still to be derived.
struct Draft {
    role: Role,
    stores: Vec<Store>,
    fixed: Vec<(Axis, Index)>,
}

impl Block {
    fn bounds(&self, axis: Axis) -> (Index, u64) {
        self.tiles.get(&axis).cloned().unwrap_or((0.into(), axis.extent))
    }

    /// `warp` is the axis that numbers the warps that share the split axis. `common` holds for every phase.
    pub fn phases(
        &self,
        fusion: &mut Fusion,
        piece: &Piece,
        schedule: &Schedule<u64>,
        warp: Axis,
        common: &Setting,
    ) -> Phases {
        let (mut result, mut partial) = (Phases::default(), Partial::default());
        let mut drafts = vec![Draft { role: Role::Main, stores: piece.stores.clone(), fixed: Vec::new() }];
        if let Some(split) = &schedule.split
            && let Some(deferral) = Deferral::of(fusion, piece, split.axis)
        {
            partial.across_blocks = split.parts > 1 && split.merge != Merge::Everywhere;
            partial.across_warps = split.defer_warps && warp.extent > 1;
            if partial.across_blocks || partial.across_warps {
                partial.terms = deferral.terms();
            }
            let unused = schedule.tilings.iter().map(|tiling| tiling.axis.name + 1).max().unwrap_or(0);
            let (mut stores, mut fixed) = (deferral.waiting, Vec::new());
            if partial.across_blocks {
                let part = Axis { name: unused, extent: split.parts };
                let Deferred { partials, merged } = defer(fusion, &stores, &deferral.reductions, part, true);
                if split.merge == Merge::Slices {
                    drafts.push(Draft { role: Role::MergeCluster, stores: merged, fixed: Vec::new() });
                    result.peer_partials = Some((part, partials.clone()));
                } else {
                    result.next_kernel = merged;
                }
                (stores, fixed) = (partials, vec![(part, self.part.into())]);
            }
            if partial.across_warps {
                let part = Axis { name: unused + 1, extent: warp.extent };
                let Deferred { partials, merged } =
                    defer(fusion, &stores, &deferral.reductions, part, !partial.across_blocks);
                drafts.insert(1, Draft { role: Role::MergeWarps, stores: merged, fixed });
                result.warp_partials = partials.clone();
                (stores, fixed) = (partials, vec![(part, warp.into())]);
            }
            drafts[0] = Draft { role: Role::Main, stores: [deferral.finished, stores].concat(), fixed };
        }
        if !piece.prologue.is_empty() {
            drafts.insert(0, Draft { role: Role::Prologue, stores: piece.prologue.clone(), fixed: Vec::new() });
        }

        let peers = result.peer_partials.iter().flat_map(|(_, partials)| partials);
        let on_chip: Vec<TensorId> =
            piece.prologue.iter().chain(&result.warp_partials).chain(peers).map(|own| own.tensor).collect();
        let sink = |store: &Store| match on_chip.contains(&store.tensor) {
            true => Sink::Shared,
            false => sink_of(piece, schedule, store).unwrap_or(Sink::Global),
        };
        let lay_out = |draft: Draft| {
            let is_main = draft.role == Role::Main;
            let layouts =
                if is_main { self.main_layouts(fusion, schedule) } else { self.minor_layouts(fusion, &draft) };
            let looped: Vec<Axis> = layouts.iter().filter(|(_, own)| own.steps() > 1).map(|(&axis, _)| axis).collect();
            let mut setting = Setting { role: draft.role, on_chip: &on_chip, looped: &looped, ..common.clone() };
            if is_main {
                let overwrites_rings = partial.across_warps && !schedule.rings.is_empty();
                setting = Setting { partial: &partial.terms, overwrites_rings, ..setting.scheduled(schedule) };
            }
            let phase = Rc::new(build(fusion, &setting, draft.stores, sink));
            LaidOut {
                phase,
                layouts,
                fixed: draft.fixed,
                partial: if is_main { partial.clone() } else { Partial::default() },
            }
        };
        Phases { phases: drafts.into_iter().map(lay_out).collect(), ..result }
    }

    /// The fixed rule spreads the block's tile. The blocks that merge a cluster's results each take a slice of it.
    fn minor_layouts(&self, fusion: &Fusion, Draft { role, stores, fixed }: &Draft) -> BTreeMap<Axis, Layout> {
        let span = |axis: Axis| self.bounds(axis).1.min(axis.extent);
        let slice =
            fusion.axes(stores).outer.into_iter().filter(|_| *role == Role::MergeCluster).rev().max_by_key(|&axis| {
                // Prefer a slow axis that divides evenly, so that slices keep whole rows.
                (span(axis).is_multiple_of(self.part.extent), span(axis).min(self.part.extent))
            });
        let share = |axis| if Some(axis) == slice { span(axis).div_ceil(self.part.extent) } else { span(axis) };
        let is_fixed = |axis: Axis| fixed.iter().any(|(own, _)| *own == axis);
        let tilings = spread(fusion, stores, self.threads, &|axis| if is_fixed(axis) { 1 } else { share(axis) }, false);
        let layouts = tilings.into_iter().filter(|tiling| !is_fixed(tiling.axis)).map(|tiling| {
            let axis = tiling.axis;
            let part = Some(self.part).filter(|_| Some(axis) == slice);
            (axis, Layout { tiling, origin: self.bounds(axis).0, span: span(axis), part, shift: None })
        });
        layouts.collect()
    }

    fn main_layouts(&self, fusion: &Fusion, schedule: &Schedule<u64>) -> BTreeMap<Axis, Layout> {
        let layout = |tiling: &Tiling<u64>| {
            let axis = tiling.axis;
            let (origin, span) = self.bounds(axis);
            let shift = schedule.align.filter(|(aligned, _)| *aligned == axis && tiling.vector > 1).map(|(_, read)| {
                let Term::Read(_, offset, _) = &fusion.terms[read] else { unreachable!("only reads are aligned") };
                (offset[0].clone() - axis).modulo(tiling.vector as i64)
            });
            let part = Some(self.part).filter(|_| schedule.parts(axis) > 1);
            (axis, Layout { tiling: *tiling, origin, span, part, shift })
        };
        schedule.tilings.iter().map(layout).collect()
    }
}
