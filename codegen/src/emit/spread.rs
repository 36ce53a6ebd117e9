//! The fixed rule that spreads minor work (a prologue, a merge, a small piece) over a block's threads.

use superopt_ir::family::{Digit, Tiling};
use superopt_ir::fusion::{Access, Fusion, Store};
use superopt_ir::index::Axis;
use superopt_ir::masks::Limit;

/// The most elements of one value that a thread holds at a time.
const REGISTER_BUDGET: u64 = 128;
/// Work with reductions is shared among this many blocks before it is vectorised.
const BLOCKS: u64 = 64;
/// A reduction no longer than this stays within one thread.
const SHORT: u64 = 16;

/// A tiling for each axis of the stores, of which the block covers `span`.
/// With `on_grid`, what one tile does not cover of an outer axis goes to other blocks.
pub fn spread(
    fusion: &Fusion,
    stores: &[Store],
    threads: u64,
    span: &dyn Fn(Axis) -> u64,
    on_grid: bool,
) -> Vec<Tiling<u64>> {
    let threads = 1 << threads.ilog2();
    let (axes, course) = (fusion.axes(stores), fusion.course(stores));
    let mut accesses = fusion.accesses(stores);
    let volume = |axes: &[Axis]| axes.iter().fold(1u64, |volume, &axis| volume.saturating_mul(span(axis)));
    accesses.sort_by_key(|access| std::cmp::Reverse(volume(&access.axes)));
    let outputs = volume(&axes.outer);

    let mut order: Vec<Axis> = Vec::new();
    for axis in accesses.iter().filter_map(Access::contiguous).chain(axes.outer.iter().rev().copied()).chain(axes.all())
    {
        if !order.contains(&axis) {
            order.push(axis);
        }
    }
    // A loop of two steps that data ends is there to be skipped.
    let is_limited = |axis: Axis| {
        let mut limits = fusion.needed(stores).into_iter().filter_map(|term| Limit::of(&fusion.terms, term));
        limits.any(|limit| limit.index.mentions(axis))
    };
    // A long loop's largest reads are all in flight together.
    let sharing = |axis: Axis| {
        let is_largest = |own: &&Access| own.read.is_some() && volume(&own.axes) == volume(&accesses[0].axes);
        let is_long = on_grid && axes.inner.contains(&axis) && span(axis) >= REGISTER_BUDGET;
        if is_long { accesses.iter().filter(is_largest).count().max(1) as u64 } else { 1 }
    };
    let mut tilings: Vec<Tiling<u64>> = Vec::new();
    for axis in order {
        let is_inner = axes.inner.contains(&axis);
        let met: Vec<&Tiling<u64>> = tilings.iter().filter(|other| axes.meet(axis, other.axis)).collect();
        let stride = met.iter().map(|other| other.lanes.stride * other.lanes.size).max().unwrap_or(1);
        let held: u64 = met.iter().map(|other| other.registers()).product();
        let budget = (REGISTER_BUDGET / held).max(1);

        let widest = accesses.iter().find(|access| access.contiguous() == Some(axis));
        let mut vector = widest.map_or(1, |access| 16 / fusion.tensor(access.tensor).dtype.bytes());
        vector = vector.min(1 << span(axis).trailing_zeros()).min(1 << budget.ilog2());
        if !is_inner {
            // Latency decides minor work, so more threads with less to do are faster.
            let sharers = if on_grid && !axes.inner.is_empty() { threads * BLOCKS } else { threads };
            vector = vector.min(outputs.div_ceil(sharers).next_power_of_two());
        }
        let wanted = match span(axis).div_ceil(vector).next_power_of_two() {
            _ if is_inner && span(axis) <= SHORT => 1,
            // Rows get warps of their own before a row gets a second warp.
            all if is_inner => all.min((threads / outputs.min(threads).next_power_of_two()).max(32)),
            all => all,
        };
        let is_scanned = course.as_ref().is_some_and(|course| course.axis == axis);
        let lanes = wanted.min((if is_scanned { 32 } else { threads } / stride).max(1));
        let needed = span(axis).div_ceil(vector * lanes);
        let repeats = match &course {
            _ if on_grid && !is_inner => 1,
            _ if is_inner && axis.extent == 2 && is_limited(axis) => 1,
            Some(course) if course.held.contains(&axis) => needed,
            _ => needed.div_ceil(needed.div_ceil((budget / vector / sharing(axis)).max(1))),
        };
        let lanes = if lanes > 1 { Digit { stride, size: lanes } } else { Digit::none() };
        tilings.push(Tiling { axis, vector, lanes, repeats, warps: Digit::none() });
    }
    tilings
}
