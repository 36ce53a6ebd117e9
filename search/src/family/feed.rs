//! Decides which reads come through rings in shared memory, and which stores leave through it.

use super::sizes::{Sizes, product};
use std::collections::BTreeMap;
use superopt_ir::family::{Ring, Schedule, Tiling, switch};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::{Access, Fusion, Piece, Store};
use superopt_ir::index::Axis;
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId};
use superopt_ir::tile::RingSource;

/// The symbol for the depth of the rings, and its values.
pub const STAGES: &str = "stages";
const DEPTHS: [u64; 9] = [2, 3, 4, 5, 6, 8, 10, 12, 16];
/// Each ring has a producer warp, and producers fill at most one warpgroup.
const MOST_RINGS: usize = 4;

/// The tiled axes of a source, the contiguous one first, if its tiles are boxes that TMA can copy. Only a load
/// by TMA can end a row within a chunk of 16 bytes.
fn box_axes(
    fusion: &Fusion,
    schedule: &Schedule<Formula>,
    source: &RingSource,
    loads_by_tma: bool,
) -> Option<Vec<Axis>> {
    let (contiguous, length) = source.run()?;
    let may_end = (length * source.element_bytes).is_multiple_of(16)
        || (loads_by_tma && source.offset.is_affine() && source.offset.parts().len() > 1);
    let is_tiled = |axis: Axis| *schedule.tiling(axis) != Tiling::single(axis);
    let mut others = fusion.terms.free_in(std::slice::from_ref(&source.offset));
    others.retain(|&axis| axis != contiguous && is_tiled(axis));
    // Only the second axis of a dot's rows has warps and no lanes.
    let is_of_warps = |axis: &Axis| !schedule.dots.is_empty() && schedule.tiling(*axis).lanes.size == 1.into();
    others.sort_by_key(is_of_warps);
    let is_box = source.view(&others)?.suits_copies(source.element_bytes, fusion.tensor(source.tensor).elements());
    let has_rows = others.iter().skip(1).all(is_of_warps) && !others.first().is_some_and(is_of_warps);
    (is_box && may_end && is_tiled(contiguous) && has_rows).then(|| [vec![contiguous], others].concat())
}

/// The tiled axes of a source whose rows data picks: the contiguous one, and that of the rows.
fn picked_axes(fusion: &Fusion, schedule: &Schedule<Formula>, source: &RingSource) -> Option<Vec<Axis>> {
    let (contiguous, _) = source.run()?;
    let mut tiled = fusion.terms.free_in(std::slice::from_ref(&source.offset));
    tiled.retain(|&axis| *schedule.tiling(axis) != Tiling::single(axis));
    tiled.sort_by_key(|&axis| axis != contiguous);
    (tiled.len() == 2 && tiled[0] == contiguous).then_some(tiled)
}

/// Rings for those of the `wanted` reads that can have one. Reads that advance together share a ring, unless
/// only one of them may start before the previous kernel ends, or has its rows picked. With `picks_rows`, some
/// must.
pub fn rings(
    (fusion, piece, stores): (&Fusion, &Piece, &[Store]),
    schedule: &Schedule<Formula>,
    (picks_rows, by_tma): (bool, bool),
    sizes: &mut Sizes,
    wanted: impl Fn(&Access) -> bool,
) -> Option<Vec<Ring<Formula>>> {
    let inner = fusion.axes(&piece.stores).inner;
    let mut groups: BTreeMap<(Vec<Axis>, bool, bool), Vec<_>> = BTreeMap::new();
    let operands = || schedule.dots.iter().flat_map(|dot| [dot.left, dot.right]);
    let is_global = |tensor| piece.prologue.iter().all(|store| store.tensor != tensor);
    let fetch = |term: TermId| {
        // A window holds the tiles to its runs, which pays only for a whole operand.
        let source =
            RingSource::of(fusion, term).filter(|own| own.offset.is_affine() || operands().any(|own| own == term))?;
        let is_off_chip = |part: TermId| !matches!(fusion.terms[part], Term::Read(tensor, ..) if !is_global(tensor));
        let tiled = match source.is_picked() {
            false => box_axes(fusion, schedule, &source, by_tma),
            true => picked_axes(fusion, schedule, &source).filter(|_| picks_rows),
        };
        Some((term, tiled.filter(|_| fusion.terms.reachable([term]).into_iter().all(is_off_chip))?, source))
    };
    // Only the producers read what picks the rows.
    let picked = operands().filter(|_| picks_rows).filter_map(fetch).filter(|(.., source)| source.is_picked());
    let picking = fusion.terms.reachable(picked.flat_map(|(.., own)| [own.data(), own.conditions].concat()));
    for access in fusion.accesses(stores).iter().filter(|access| wanted(access)) {
        let Some(read) = access.read.filter(|read| !picking.contains(read)) else { continue };
        // An operand's zeros come with it, if they can.
        let bordered = operands().filter(|&operand| operand != read && unmasked(fusion, operand) == read);
        let Some((read, tiled, source)) = bordered.chain([read]).find_map(fetch) else { continue };
        // No tile lies across a jump, and none lies beyond the last.
        for (axis, length) in source.jumps(&tiled).into_iter().filter(|_| !source.is_picked()) {
            let tile = schedule.tiling(axis).tile();
            let step = tile.clone() * schedule.parts(axis);
            sizes.require("whole runs", Formula::from(length).ceil_div(tile.clone()) * tile, length);
            sizes.require("whole runs", Formula::from(axis.extent).ceil_div(step.clone()) * step, axis.extent);
        }
        let tensor = fusion.tensor(access.tensor);
        sizes.require_multiple("alignment", schedule.tiling(tiled[0]).tile() * tensor.dtype.bytes(), 16);
        if let Some(&rows) = tiled.get(1) {
            sizes.require_multiple("alignment", schedule.tiling(rows).tile(), 8);
            sizes.require("box size", schedule.tiling(rows).tile(), 256);
        }
        let along = access.axes.iter().copied().filter(|axis| inner.contains(axis)).collect();
        groups.entry((along, tensor.constant && !source.is_picked(), source.is_picked())).or_default().push(read);
    }
    if groups.is_empty() || groups.len() > MOST_RINGS || picks_rows != groups.keys().any(|&(.., is_picked)| is_picked) {
        return None;
    }
    let stages = sizes.symbol(STAGES, &DEPTHS);
    // A persistent block has the next tile to load as well.
    let tiles = sizes.symbol("persistent", switch(false));
    let steps = |axis: Axis| Formula::from(axis.extent).ceil_div(schedule.tiling(axis).tile() * schedule.parts(axis));
    let ring = |((along, _, is_picked), reads): ((Vec<Axis>, bool, bool), _)| Ring {
        reads,
        is_picked,
        stages: stages.clone().min(product(along.into_iter().map(steps)) * tiles.clone()),
    };
    Some(groups.into_iter().map(ring).collect())
}

/// What a term is wherever the masks around it hold.
fn unmasked(fusion: &Fusion, term: TermId) -> TermId {
    match &fusion.terms[term] {
        Term::Map(Func::Select, args) => unmasked(fusion, args[1]),
        _ => term,
    }
}

/// The positions of the stores that can leave through `stmatrix` and TMA.
pub fn staged_stores(fusion: &Fusion, piece: &Piece, schedule: &Schedule<Formula>, sizes: &mut Sizes) -> Vec<usize> {
    let stores = fusion.accesses(&piece.stores).into_iter().filter(|access| access.read.is_none());
    let mut staged = Vec::new();
    for (position, store) in stores.enumerate() {
        if store.offset.is_affine()
            && let Some([columns, rows, ..]) =
                box_axes(fusion, schedule, &RingSource::at(fusion, store.tensor, &store.offset), false).as_deref()
            && *rows == schedule.dots[0].rows
            && schedule.split.as_ref().is_none_or(|split| split.axis == *columns)
            && fusion.tensor(store.tensor).dtype.is_half()
        {
            sizes.require_multiple("alignment", schedule.tiling(*columns).tile(), 64);
            staged.push(position);
        }
    }
    staged
}
