//! Chooses the inner axis that blocks and warps share, and what is left of a piece when its merge is deferred.

use super::sizes::{Sizes, product, rounded_up, sum, up_to};
use crate::workspace::ALIGNMENT;
use rustc_hash::FxHashSet;
use superopt_codegen::tile::Deferral;
use superopt_ir::dtype::Kind;
use superopt_ir::family::{Family, Merge, Schedule, Split};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::index::Axis;
use superopt_ir::passes::{deferrable, reductions};
use superopt_ir::target::Target;
use superopt_ir::term::{Term, TermId};

const CLUSTER_PARTS: [u64; 9] = [1, 2, 3, 4, 5, 6, 7, 8, 16];
const GRID_PARTS: [u64; 17] = [2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512];
const MOST_DIVISOR_PARTS: u64 = 64;
/// A part shorter than this costs more to merge than it saves.
const SHORTEST_PART: u64 = 32;

/// The split of the longest inner axis that `merge` can finish.
pub fn split(
    fusion: &Fusion,
    piece: &Piece,
    (merge, is_joined): (Merge, bool),
    sizes: &mut Sizes,
    target: &Target,
) -> Option<Split<Formula>> {
    let inner = fusion.axes(&piece.stores).inner;
    let is_stored = |axis: Axis| piece.stores.iter().any(|store| store.offset.mentions(axis));
    let is_last = |axis: Axis| deferrable(fusion, &piece.stores, axis).is_some();
    let long = inner.iter().copied().filter(|axis| axis.extent >= 2 * SHORTEST_PART);
    let axis = long.max_by_key(|&axis| (merge != Merge::Everywhere && is_last(axis), axis.extent))?;
    let over_axis: Vec<_> =
        reductions(fusion, &piece.stores, |_, _| true).into_iter().filter(|r| r.axis == axis).collect();
    let deferred = deferrable(fusion, &piece.stores, axis);
    let in_cluster = up_to(&CLUSTER_PARTS, target.max_cluster.min(axis.extent / SHORTEST_PART));
    // Blocks can only share an axis if every reduction over it waits for the merge.
    let all_wait = deferred.as_ref().is_some_and(|deferred| deferred.len() == over_axis.len());
    let in_no_loop = over_axis.iter().all(|r| fusion.terms.free(r.term).iter().all(|free| !inner.contains(free)));
    // The prologue's values are gone by the time that a second kernel runs.
    let needs_prologue = || {
        let merged: Vec<TermId> = over_axis.iter().map(|r| r.term).collect();
        let is_home = |tensor| piece.prologue.iter().any(|store| store.tensor == tensor);
        epilogue(fusion, piece, &merged)
            .into_iter()
            .any(|term| matches!(fusion.terms[term], Term::Read(tensor, ..) if is_home(tensor)))
    };
    let parts = match merge {
        Merge::Everywhere if in_no_loop && !all_wait && in_cluster.len() > 1 => &in_cluster[1..],
        Merge::Slices if is_stored(axis) => return None,
        Merge::Slices if all_wait => in_cluster,
        Merge::Slices if deferred.is_some() => &[1],
        Merge::NextKernel if all_wait && !needs_prologue() && is_stored(axis) && !is_joined => {
            return Some(Split { axis, parts: 1.into(), merge, defer_warps: true });
        }
        Merge::NextKernel if all_wait && !needs_prologue() => &grid_parts(fusion, piece, axis),
        _ => return None,
    };
    let parts = sizes.symbol("parts", parts);
    // The first piece chose the values, which must suit this one too.
    sizes.require("cluster size", parts.clone(), if all_wait || merge == Merge::Everywhere { u64::MAX } else { 1 });
    Some(Split { axis, parts, merge, defer_warps: merge != Merge::Everywhere })
}

/// Rings need equal parts of an axis along which their source jumps. Its own divisors may then fill the card better.
fn grid_parts(fusion: &Fusion, piece: &Piece, axis: Axis) -> Vec<u64> {
    let (most, mut parts) = (axis.extent / SHORTEST_PART, up_to(&GRID_PARTS, axis.extent / SHORTEST_PART).to_vec());
    if fusion.accesses(&piece.stores).iter().any(|access| access.offset.stride(axis).is_none()) {
        parts.extend((2..=MOST_DIVISOR_PARTS).filter(|&own| most.is_multiple_of(own)));
        parts.sort_unstable();
        parts.dedup();
    }
    parts
}

/// Gives each tile of a split axis a part of its own if the axis is stored too, and the parts are no symbol.
pub fn fit_parts(piece: &Piece, schedule: &mut Schedule<Formula>, sizes: &mut Sizes) {
    let tilings = &schedule.tilings;
    let Some(split) = schedule.split.as_mut().filter(|split| split.defer_warps && split.parts == 1.into()) else {
        return;
    };
    for tiling in tilings.iter().filter(|tiling| tiling.axis == split.axis) {
        if piece.stores.iter().any(|store| store.offset.mentions(split.axis)) {
            split.parts = Formula::from(split.axis.extent).ceil_div(tiling.tile());
            sizes.require("nothing to merge", 2, split.parts.clone());
        }
    }
}

/// The workspace for the partial results that a family leaves to a second kernel.
pub fn partial_bytes(family: &Family) -> Formula {
    let (fusion, mut tensors) = (&family.fusion, Vec::new());
    for (piece, schedule) in fusion.pieces.iter().zip(&family.mapping.schedules) {
        let split = schedule.as_ref().and_then(|schedule| schedule.split.as_ref());
        let Some(split) = split.filter(|split| split.merge == Merge::NextKernel) else { continue };
        for reduction in deferrable(fusion, &piece.stores, split.axis).unwrap_or_default() {
            let elements = product(fusion.terms.free(reduction.term).iter().map(|axis| axis.extent.into()));
            let bytes: u64 = if fusion.terms.kind(reduction.term) == Kind::Real { 4 } else { 8 };
            tensors.push(rounded_up(elements * bytes * split.parts.clone(), ALIGNMENT));
        }
    }
    sum(tensors)
}

/// What the main phase will store, before the rest of the schedule is chosen.
pub fn main_stores(fusion: &Fusion, piece: &Piece, split: Option<&Split<Formula>>) -> Vec<Store> {
    let deferral = split.filter(|split| split.defer_warps).and_then(|split| Deferral::of(fusion, piece, split.axis));
    deferral.map_or_else(|| piece.stores.clone(), |deferral| deferral.main_stores(fusion, piece))
}

/// The terms that lead from the `merged` ones to the piece's stores.
fn epilogue(fusion: &Fusion, piece: &Piece, merged: &[TermId]) -> Vec<TermId> {
    let mut seen: FxHashSet<TermId> = merged.iter().copied().collect();
    let (mut found, mut open) = (Vec::new(), Vec::from_iter(piece.stores.iter().map(|store| store.value)));
    while let Some(term) = open.pop() {
        if seen.insert(term) {
            found.push(term);
            open.extend(fusion.terms[term].operands());
        }
    }
    found
}
