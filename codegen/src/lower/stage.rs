//! Cuts a piece into stages: a prologue, the main work, and the merges of partial results.
//!
//! Stages pass values through shared memory, so each can spread the block's tile over threads in its own way.

use super::spread::spread;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use superopt_graph::dtype::{DType, Kind};
use superopt_graph::family::{Digit, Dot, Merge, Schedule, Tiling};
use superopt_graph::fusion::{Fusion, Piece, Store};
use superopt_graph::index::{Axis, Index};
use superopt_graph::passes::{Reduction, deferrable};
use superopt_graph::program::Tensor;
use superopt_graph::scalar::{Func, Monoid};
use superopt_graph::term::{Term, TermId};

/// Where an axis lies in a stage: `origin` plus a position below `span`, which tiles cover in turn.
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

/// Reductions that a stage leaves unfinished.
#[derive(Clone, Debug, Default)]
pub struct Partial {
    pub terms: Vec<TermId>,
    pub across_warps: bool,
    pub across_blocks: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub title: &'static str,
    pub stores: Vec<Store>,
    pub layouts: BTreeMap<Axis, Layout>,
    /// Axes that number a warp's or a block's partial results.
    pub fixed: Vec<(Axis, Index)>,
    pub partial: Partial,
    pub dots: Vec<Dot>,
    pub staged_stores: Vec<usize>,
    pub is_main: bool,
    /// It reads other blocks' shared memory.
    pub reads_peers: bool,
}

/// A split reduction: `partials` are stored for each value of `part`, and `merged` finishes from them.
pub struct Deferred {
    pub part: Axis,
    pub partials: Vec<Store>,
    pub merged: Vec<Store>,
}

impl Layout {
    pub fn parts(&self) -> u64 {
        self.part.map_or(1, |part| part.extent)
    }

    pub fn steps(&self) -> u64 {
        let slack = if self.shift.is_some() { self.tiling.vector - 1 } else { 0 };
        (self.span + slack).div_ceil(self.tiling.tile() * self.parts())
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

/// Splits the last reductions over `axis` into `parts`. Unless the merge is `last`, all its parts may be empty.
fn defer(fusion: &mut Fusion, stores: &[Store], reductions: &[Reduction], parts: u64, last: bool) -> Deferred {
    let axes = fusion.axes(stores);
    let part = Axis { name: (1 << 20) + fusion.tensors.len() as u32, extent: parts };
    let mut partials = Vec::new();
    let (mut reads, mut merged) = (FxHashMap::default(), FxHashMap::default());
    for reduction in reductions {
        let dtype = if fusion.terms.kind(reduction.term) == Kind::Real { DType::F32 } else { DType::I64 };
        let tensor =
            Tensor { name: format!("partial_{}", reduction.monoid), shape: Vec::new(), dtype, constant: false };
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
    Deferred { part, merged: stores.iter().map(finish).collect(), partials }
}

/// A piece's stages, and what is left for a second kernel.
pub struct Stages {
    pub stages: Vec<Stage>,
    /// The warps' partial results, which are stored when the rings are no longer in use.
    pub warp_partials: Vec<Store>,
    /// The blocks' partial results in a cluster, and the axis that numbers them.
    pub peer_partials: Option<(Axis, Vec<Store>)>,
    pub next_kernel: Vec<Store>,
}

/// What the stages of a block have in common.
pub struct Block {
    pub threads: u64,
    /// For each outer axis, where the block's tile starts and how long it is.
    pub tiles: BTreeMap<Axis, (Index, u64)>,
    /// The block's number among those that share the split axis.
    pub part: Axis,
}

impl Block {
    fn bounds(&self, axis: Axis) -> (Index, u64) {
        self.tiles.get(&axis).cloned().unwrap_or((0.into(), axis.extent))
    }

    /// A stage that spreads the block's tile by the fixed rule. With `sliced`, the cluster's blocks each take a slice.
    fn minor_stage(&self, fusion: &Fusion, title: &'static str, stores: Vec<Store>, sliced: bool) -> Stage {
        let axes = fusion.axes(&stores);
        let span = |axis: Axis| self.bounds(axis).1.min(axis.extent);
        let slice = axes.outer.iter().copied().filter(|_| sliced).rev().max_by_key(|&axis| {
            // Prefer a slow axis that divides evenly, so that slices keep whole rows.
            (span(axis).is_multiple_of(self.part.extent), span(axis).min(self.part.extent))
        });
        let share = |axis| if Some(axis) == slice { span(axis).div_ceil(self.part.extent) } else { span(axis) };
        let fixed = |axis: Axis| axis.name >= 1 << 20 && axes.outer.contains(&axis);
        let tilings = spread(fusion, &stores, self.threads, &|axis| if fixed(axis) { 1 } else { share(axis) }, false);
        let layouts = tilings.into_iter().filter(|tiling| !fixed(tiling.axis)).map(|tiling| {
            let axis = tiling.axis;
            let part = Some(self.part).filter(|_| Some(axis) == slice);
            (axis, Layout { tiling, origin: self.bounds(axis).0, span: span(axis), part, shift: None })
        });
        Stage { title, layouts: layouts.collect(), stores, reads_peers: sliced, ..Stage::default() }
    }

    /// `warp` is the axis that numbers the warps that share the split axis.
    pub fn stages(&self, fusion: &mut Fusion, piece: &Piece, schedule: &Schedule<u64>, warp: Axis) -> Stages {
        let mut result = Stages { stages: vec![], warp_partials: vec![], peer_partials: None, next_kernel: vec![] };
        let mut main = self.main_stage(fusion, piece, schedule);
        let mut merges = Vec::new();
        let split = schedule.split.as_ref();
        if let Some(split) = split
            && let Some(reductions) = deferrable(fusion, &piece.stores, split.axis)
        {
            let across_blocks = split.parts > 1 && split.merge != Merge::Everywhere;
            let across_warps = split.defer_warps && warp.extent > 1;
            let (finished, waiting): (Vec<Store>, Vec<Store>) =
                piece.stores.iter().cloned().partition(|store| store.offset.mentions(split.axis));
            main.stores = waiting;
            if across_blocks {
                let Deferred { part, partials, merged } = defer(fusion, &main.stores, &reductions, split.parts, true);
                if split.merge == Merge::Slices {
                    merges.push(self.minor_stage(fusion, "merge the cluster's partial results", merged, true));
                    result.peer_partials = Some((part, partials.clone()));
                } else {
                    result.next_kernel = merged;
                }
                main.stores = partials;
                main.fixed.push((part, self.part.into()));
            }
            if across_warps {
                let Deferred { part, partials, merged } =
                    defer(fusion, &main.stores, &reductions, warp.extent, !across_blocks);
                let mut merge = self.minor_stage(fusion, "merge the warps' partial results", merged, false);
                merge.fixed = std::mem::replace(&mut main.fixed, vec![(part, warp.into())]);
                merges.insert(0, merge);
                main.stores = partials.clone();
                result.warp_partials = partials;
            }
            if across_blocks || across_warps {
                main.partial =
                    Partial { terms: reductions.iter().map(|r| r.term).collect(), across_warps, across_blocks };
            }
            let place = |&at: &usize| finished.iter().position(|store| *store == piece.stores[at]);
            main.staged_stores = main.staged_stores.iter().filter_map(place).collect();
            main.stores.splice(0..0, finished);
        }
        if !piece.prologue.is_empty() {
            result.stages.push(self.minor_stage(fusion, "prologue", piece.prologue.clone(), false));
        }
        result.stages.push(main);
        result.stages.extend(merges);
        result
    }

    fn main_stage(&self, fusion: &Fusion, piece: &Piece, schedule: &Schedule<u64>) -> Stage {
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
        Stage {
            title: "",
            stores: piece.stores.clone(),
            layouts: schedule.tilings.iter().map(layout).collect(),
            dots: schedule.dots.clone(),
            staged_stores: schedule.staged_stores.clone(),
            is_main: true,
            ..Stage::default()
        }
    }
}
