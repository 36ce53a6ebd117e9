//! Decides which reads come through rings in shared memory, and which stores leave through it.

use super::sizes::{Sizes, product};
use std::collections::BTreeMap;
use superopt_ir::family::{Ring, Schedule, Tiling, switch};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::{Access, Fusion, Piece, Store};
use superopt_ir::index::Axis;
use superopt_ir::tile::RingSource;

/// The symbol for the depth of the rings, and its values.
pub const STAGES: &str = "stages";
const DEPTHS: [u64; 9] = [2, 3, 4, 5, 6, 8, 10, 12, 16];
/// Each ring has a producer warp, and producers fill at most one warpgroup.
const MOST_RINGS: usize = 4;

/// The tiled axes of an access, the contiguous one first, if its tiles are boxes that TMA can copy.
pub fn box_axes(fusion: &Fusion, schedule: &Schedule<Formula>, access: &Access) -> Option<Vec<Axis>> {
    let element = fusion.tensor(access.tensor).dtype.bytes() as i64;
    let contiguous = access.contiguous()?;
    let is_aligned = |elements: i64| elements >= 0 && (elements * element) % 16 == 0;
    let mut others: Vec<Axis> = access.axes.iter().copied().filter(|&axis| axis != contiguous).collect();
    let is_box = access.offset.is_affine()
        && access.axes.len() <= 5
        && access.axes.iter().all(|axis| axis.extent < 1 << 30)
        && is_aligned(access.offset.constant())
        && is_aligned(contiguous.extent as i64)
        && others.iter().all(|&axis| access.offset.stride(axis).is_some_and(is_aligned));
    let is_tiled = |axis: Axis| *schedule.tiling(axis) != Tiling::single(axis);
    others.retain(|&axis| is_tiled(axis));
    (is_box && is_tiled(contiguous) && others.len() <= 1).then(|| [vec![contiguous], others].concat())
}

/// Rings for those of the `wanted` reads that can have one. Reads that advance together share a ring, unless
/// only one of them may start before the previous kernel ends.
pub fn rings(
    (fusion, piece, stores): (&Fusion, &Piece, &[Store]),
    schedule: &Schedule<Formula>,
    sizes: &mut Sizes,
    wanted: impl Fn(&Access) -> bool,
) -> Option<Vec<Ring<Formula>>> {
    let inner = fusion.axes(&piece.stores).inner;
    let mut groups: BTreeMap<(Vec<Axis>, bool), Vec<_>> = BTreeMap::new();
    for access in fusion.accesses(stores).iter().filter(|access| wanted(access)) {
        let is_global = piece.prologue.iter().all(|store| store.tensor != access.tensor);
        let Some(read) = access.read.filter(|_| is_global) else { continue };
        let tiled = RingSource::of(fusion, read).and_then(|source| match source {
            RingSource::Rectangle { .. } => box_axes(fusion, schedule, access),
        });
        let Some(tiled) = tiled else { continue };
        let tensor = fusion.tensor(access.tensor);
        sizes.require_multiple("alignment", schedule.tiling(tiled[0]).tile() * tensor.dtype.bytes(), 16);
        if let Some(&rows) = tiled.get(1) {
            sizes.require_multiple("alignment", schedule.tiling(rows).tile(), 8);
            sizes.require("box size", schedule.tiling(rows).tile(), 256);
        }
        let along = access.axes.iter().copied().filter(|axis| inner.contains(axis)).collect();
        groups.entry((along, tensor.constant)).or_default().push(read);
    }
    if groups.is_empty() || groups.len() > MOST_RINGS {
        return None;
    }
    let stages = sizes.symbol(STAGES, &DEPTHS);
    // A persistent block has the next tile to load as well.
    let tiles = sizes.symbol("persistent", switch(false));
    let steps = |axis: Axis| Formula::from(axis.extent).ceil_div(schedule.tiling(axis).tile() * schedule.parts(axis));
    let ring = |((along, _), reads): ((Vec<Axis>, bool), _)| Ring {
        reads,
        stages: stages.clone().min(product(along.into_iter().map(steps)) * tiles.clone()),
    };
    Some(groups.into_iter().map(ring).collect())
}

/// The positions of the stores that can leave through `stmatrix` and TMA.
pub fn staged_stores(fusion: &Fusion, piece: &Piece, schedule: &Schedule<Formula>, sizes: &mut Sizes) -> Vec<usize> {
    let stores = fusion.accesses(&piece.stores).into_iter().filter(|access| access.read.is_none());
    let mut staged = Vec::new();
    for (position, store) in stores.enumerate() {
        if let Some([columns, rows]) = box_axes(fusion, schedule, &store).as_deref()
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
