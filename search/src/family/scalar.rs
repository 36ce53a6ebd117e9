//! Families without tensor cores. The thread's number has a fast and a slow digit, and axes that never meet share one.

use super::sizes::{Sizes, up_to};
use super::split::{fit_parts, main_stores};
use super::{Sketch, Structure, feed};
use superopt_ir::family::{Digit, Schedule, Split, Tiling};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::{Access, Axes, Fusion, Piece};
use superopt_ir::halo::Halo;
use superopt_ir::index::Axis;
use superopt_ir::scan::Course;
use superopt_ir::term::{Term, TermId};

const LANES: [u64; 11] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024];
const REPEATS: [u64; 13] = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32];
/// An access of less than this share of the largest one's bytes does not shape the tiles.
const MINOR_SHARE: u64 = 8;
/// Along an axis of a halo, the most neighbours that a lane holds, and the most taps.
const LONGEST_RUN: u64 = 8;
const MOST_TAPS: u64 = 64;

pub fn sketch(
    fusion: &Fusion,
    piece: &Piece,
    structure: Structure,
    split: Option<Split<Formula>>,
    sizes: &mut Sizes,
) -> Option<Sketch> {
    if (structure.rings || split.is_some()) && fusion.course(&piece.stores).is_some() {
        return None;
    }
    let stores = main_stores(fusion, piece, split.as_ref());
    let axes = fusion.axes(&piece.stores);
    let mut accesses = fusion.accesses(&stores);
    accesses.sort_by_key(|access| std::cmp::Reverse(fusion.bytes(access)));
    let is_major = |access: &Access| fusion.bytes(access) * MINOR_SHARE >= fusion.bytes(&accesses[0]);

    let halos =
        accesses.iter().filter(|own| structure.has_halos && is_major(own)).flat_map(|own| Halo::all_in(&own.offset));
    let in_halos = Vec::from_iter(halos.flat_map(|halo| Vec::from_iter(halo.axes())));
    if structure.has_halos && in_halos.is_empty() {
        return None;
    }
    let mut left = by_importance(&fusion.axes(&stores), &accesses, structure.has_halos);
    let first = *left.first()?;
    let is_contiguous = |axis| accesses.iter().any(|access| access.contiguous() == Some(axis));
    let fast = take_class(&axes, &mut left, first, is_contiguous);
    let slow = match left.get(structure.lead) {
        Some(&lead) => take_class(&axes, &mut left, lead, |_| true),
        None if structure.lead == 0 => Vec::new(),
        None => return None,
    };
    // Registers along a further axis pay if they unroll a loop, or if some read is shared along it.
    let is_shared =
        |axis: &Axis| in_halos.contains(axis) || accesses.iter().any(|a| is_major(a) && !a.axes.contains(axis));
    // Or if it is a short run that lanes along another axis continue.
    let is_short_run =
        |axis: &Axis| accesses.iter().any(|a| is_major(a) && short_run(a).is_some_and(|run| run[0] == *axis));
    left.retain(|axis| axes.inner.contains(axis) || is_shared(axis) || is_short_run(axis));
    left.sort_by_key(|axis| !(in_halos.contains(axis) && axes.inner.contains(axis)));
    left.truncate(2);

    let longest = |class: &[Axis]| class.iter().map(|axis| axis.extent).max().unwrap_or(1);
    let fast_lanes = sizes.symbol("fast_lanes", up_to(&LANES, longest(&fast).max(32)));
    let slow_lanes = sizes.symbol("slow_lanes", up_to(&LANES, longest(&slow)));
    let threads = fast_lanes.clone() * slow_lanes.clone();
    sizes.require("whole warps", 32, threads.clone());

    let classes = [
        ("fast", fast.clone(), Digit::new(1, fast_lanes.clone())),
        ("slow", slow.clone(), Digit::new(fast_lanes, slow_lanes)),
        ("third", Vec::from_iter(left.first().copied()), Digit::none()),
        ("fourth", Vec::from_iter(left.get(1).copied()), Digit::none()),
    ];
    let mut tilings: Vec<Tiling<Formula>> = axes.all().map(Tiling::single).collect();
    for tiling in &mut tilings {
        let axis = tiling.axis;
        let Some((name, class, lanes)) = classes.iter().find(|(_, class, _)| class.contains(&axis)) else { continue };
        let name = match class.iter().position(|other| other.extent == axis.extent) {
            Some(0) | None => name.to_string(),
            Some(number) => format!("{name}{}", number + 1),
        };
        let has_runs =
            |a: &Access| a.contiguous() == Some(axis) || (axes.inner.contains(&axis) && runs_in_parts(a, axis));
        let along = accesses.iter().filter(|a| has_runs(a) && (is_major(a) || fast.contains(&axis)));
        let widest = along.map(|access| 16 / fusion.tensor(access.tensor).dtype.bytes()).max().unwrap_or(1);
        let (mut repeats, is_in_halo) = (up_to(&REPEATS, axis.extent).to_vec(), in_halos.contains(&axis));
        let widest = if is_in_halo && lanes.size != 1.into() { widest.max(LONGEST_RUN) } else { widest };
        if is_in_halo {
            // Whole rows of taps, or all of them.
            repeats.extend((2..=MOST_TAPS).filter(|&own| axis.extent.is_multiple_of(own)));
            repeats.sort_unstable();
            repeats.dedup();
        }
        tiling.vector = sizes.symbol(&format!("{name}_vector"), up_to(&LANES, widest.min(axis.extent)));
        tiling.repeats = sizes.symbol(&format!("{name}_repeats"), &repeats);
        tiling.lanes = lanes.clone();
    }
    let align = alignment(fusion, piece, &accesses[0]).filter(|(axis, _)| *axis == first && !structure.rings);
    if let Some(course) = fusion.course(&piece.stores) {
        fit_scans(&course, &tilings, sizes);
    }
    let mut schedule = Schedule { split, align, ..Schedule::scalar(tilings) };
    fit_parts(piece, &mut schedule, sizes);
    if structure.rings {
        let is_reduced = |access: &Access| access.axes.iter().any(|axis| axes.inner.contains(axis));
        schedule.rings =
            feed::rings((fusion, piece, &stores), &schedule, (false, false), sizes, |a| is_major(a) && is_reduced(a))?;
    }
    let lead = match slow.first() {
        Some(slow) => format!("threads over {slow} x {first}"),
        None => format!("threads over {first}"),
    };
    Some(Sketch { schedule, threads, lead })
}

/// A contiguous axis that one thread can hold, and the axis whose steps are its runs.
pub fn short_run(access: &Access) -> Option<[Axis; 2]> {
    let run = access.contiguous().filter(|axis| axis.extent <= LONGEST_RUN && axis.extent.is_power_of_two())?;
    let next = access.axes.iter().find(|&&axis| access.offset.stride(axis) == Some(run.extent as i64))?;
    Some([run, *next])
}

/// Whether elements are consecutive along an axis until its remainder by some even number wraps around.
pub fn runs_in_parts(access: &Access, axis: Axis) -> bool {
    access.wraps_after(axis).is_some_and(|run| run % 2 == 0)
}

/// A line is scanned within one warp, and the states are all in registers at once.
fn fit_scans(course: &Course, tilings: &[Tiling<Formula>], sizes: &mut Sizes) {
    for tiling in tilings {
        if tiling.axis == course.axis {
            sizes.require(
                "a scan's lanes",
                tiling.lanes.size.clone(),
                Formula::from(32).ceil_div(tiling.lanes.stride.clone()),
            );
        } else if course.held.contains(&tiling.axis) {
            sizes.require("a scan's states", tiling.axis.extent, tiling.tile());
        }
    }
}

/// The axes of the largest access from the most contiguous on, then those of the next, and so on.
/// An axis of a padded window counts by its stride inside the border. With `taps_last`, those that have none come last.
fn by_importance(axes: &Axes, accesses: &[Access], taps_last: bool) -> Vec<Axis> {
    let ordered = accesses.iter().flat_map(|access| {
        let mut own = access.axes.clone();
        own.sort_by_key(|&axis| {
            // Lanes along the taps would have to merge their totals.
            let inside = || {
                if axes.inner.contains(&axis) && access.offset.stride(axis).is_none() {
                    0
                } else {
                    access.offset.slope(axis)
                }
            };
            let bordered = || Some(inside()).filter(|&slope| taps_last || slope != 0);
            let stride = access.offset.stride(axis).filter(|_| !taps_last).or_else(bordered);
            stride.map_or(2, |stride| if stride == 0 { i64::MAX } else { stride.abs() })
        });
        own
    });
    let mut order = Vec::new();
    for axis in ordered.chain(axes.all()) {
        if !order.contains(&axis) {
            order.push(axis);
        }
    }
    order
}

/// Removes `lead` from `left`, and with it every suitable axis that meets none of those removed.
fn take_class(axes: &Axes, left: &mut Vec<Axis>, lead: Axis, suits: impl Fn(Axis) -> bool) -> Vec<Axis> {
    let mut class = vec![lead];
    for &axis in left.iter() {
        if axis != lead && suits(axis) && class.iter().all(|&other| !axes.meet(axis, other)) {
            class.push(axis);
        }
    }
    left.retain(|axis| !class.contains(axis));
    class
}

/// The contiguous inner axis of a read whose rows have an odd pitch, if each row may start at a place of its own.
fn alignment(fusion: &Fusion, piece: &Piece, access: &Access) -> Option<(Axis, TermId)> {
    let (axis, read) = (access.contiguous()?, access.read?);
    let axes = fusion.axes(&piece.stores);
    let start = access.offset.clone() - axis;
    let rows: Vec<Axis> = access.axes.iter().copied().filter(|&other| other != axis).collect();
    let keeps_rows = |free: &[Axis]| rows.iter().all(|row| free.contains(row));
    let reductions_agree = fusion.needed(&piece.stores).into_iter().all(|term| {
        let free = fusion.terms.free(term);
        match fusion.terms[term] {
            Term::Reduce(_, binder, _) => (binder != axis || keeps_rows(free)) && !free.contains(&axis),
            Term::Scan(_) => keeps_rows(free),
            _ => true,
        }
    });
    let stores = fusion.accesses(&piece.stores).into_iter().filter(|a| a.read.is_none() && a.axes.contains(&axis));
    let applies = axes.inner.contains(&axis)
        && start.is_affine()
        && !start.is_multiple_of(16 / fusion.tensor(access.tensor).dtype.bytes() as i64)
        && rows.iter().all(|row| axes.outer.contains(row))
        && reductions_agree
        && stores.into_iter().all(|store| keeps_rows(&store.axes));
    applies.then_some((axis, read))
}
