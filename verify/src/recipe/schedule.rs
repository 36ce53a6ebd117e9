//! A mapping is legal for its fusion: it meets the premises of the lemmas, and the GPU's limits.

use crate::error::ensure;
use crate::lemmas::Lemma;
use superopt_ir::dtype::DType;
use superopt_ir::family::{Digit, Dot, Engine, Mapping, Merge, Schedule, Split, Tiling};
use superopt_ir::fusion::{Fusion, Piece, Product};
use superopt_ir::index::Axis;
use superopt_ir::passes::{deferrable, reductions};
use superopt_ir::recipe::Instance;
use superopt_ir::scan::Course;
use superopt_ir::target::{Arch, Target};
use superopt_ir::term::{Term, TermId};
use superopt_ir::tile::RingSource;

const WARP: u64 = 32;
const MOST_THREADS: u64 = 1024;
/// Along one axis in one thread, and in a ring. No GPU has room for more.
const MOST_REGISTERS: u64 = 1024;
const MOST_STAGES: u64 = 256;
const MOST_PARTS: u64 = 1 << 16;

/// Gives the lemmas that the instance relies on. Its fusion has passed `check_cuts`.
pub(crate) fn check_schedule(
    Instance { fusion, mapping, .. }: &Instance,
    target: &Target,
) -> Result<Vec<Lemma>, String> {
    let Mapping { threads, resident, early, persistent, band, schedules, overlap } = mapping;
    let is_whole = (WARP..=MOST_THREADS).contains(threads) && threads % WARP == 0;
    ensure(is_whole, || format!("{threads} threads are not a whole number of warps in a block"))?;
    let is_sized = (1..=32).contains(resident) && *band > 0 && (1..=1 << 16).contains(&target.multiprocessors);
    let are_switches = [early, persistent, overlap].iter().all(|switch| (1..=2).contains(*switch));
    ensure(is_sized && are_switches, || "the resident blocks, the band or a switch are out of range".into())?;
    ensure(schedules.len() == fusion.pieces.len(), || "there is not one schedule for each piece".into())?;

    let mut lemmas = vec![Lemma::Order];
    for (piece, schedule) in fusion.pieces.iter().zip(schedules) {
        let is_streamed = reductions(fusion, &piece.stores, |_, _| true).iter().any(|sum| sum.stream.is_some());
        lemmas.extend(is_streamed.then_some(Lemma::Streaming));
        let course = Course::of(fusion, &piece.stores)?;
        let has_scan = course.is_some() || Course::of(fusion, &piece.prologue) != Ok(None);
        ensure(!has_scan || piece.prologue.is_empty(), || "a piece has a scan and a prologue".into())?;
        let grid = fusion.axes(&piece.stores).outer;
        ensure(fusion.axes(&piece.prologue).inner.iter().all(|axis| !grid.contains(axis)), || {
            "a prologue reduces along an axis that the blocks share out".into()
        })?;
        lemmas.extend(has_scan.then_some(Lemma::Scan));
        let Some(schedule) = schedule else { continue };
        let check = Check { fusion, piece, schedule, needed: fusion.needed(&piece.stores) };
        check.tilings(*threads)?;
        course.iter().try_for_each(|course| check.scans(course))?;
        schedule.dots.iter().try_for_each(|dot| check.dot(dot))?;
        schedule.split.iter().try_for_each(|split| check.split(split, target))?;
        check.feeds(target.arch)?;
        lemmas.extend(schedule.align.map(|_| Lemma::Alignment));
        lemmas.extend(schedule.rings.first().map(|_| Lemma::Ring));
    }
    Ok(lemmas)
}

struct Check<'a> {
    fusion: &'a Fusion,
    piece: &'a Piece,
    schedule: &'a Schedule<u64>,
    needed: Vec<TermId>,
}

/// Whether two digits of a thread's number take all pairs of values.
fn are_independent(a: Digit<u64>, b: Digit<u64>) -> bool {
    a.size == 1
        || b.size == 1
        || a.stride.is_multiple_of(b.stride * b.size)
        || b.stride.is_multiple_of(a.stride * a.size)
}

impl Check<'_> {
    fn tilings(&self, threads: u64) -> Result<(), String> {
        let (axes, tilings) = (self.fusion.axes(&self.piece.stores), &self.schedule.tilings);
        let is_tiled =
            tilings.len() == axes.all().count() && axes.all().all(|axis| tilings.iter().any(|t| t.axis == axis));
        ensure(is_tiled, || "the tilings are not one for each axis".into())?;
        for &Tiling { axis, vector, lanes, repeats, warps } in tilings {
            let has_registers =
                vector.is_power_of_two() && (1..=MOST_REGISTERS).contains(&vector.saturating_mul(repeats));
            ensure(has_registers, || format!("a thread cannot hold {repeats} vectors of {vector} along {axis}"))?;
            let fits =
                |digit: Digit<u64>| digit.stride > 0 && threads.is_multiple_of(digit.stride.saturating_mul(digit.size));
            let is_proper = fits(lanes) && fits(warps) && lanes.size.is_power_of_two() && are_independent(lanes, warps);
            ensure(is_proper && (warps.size == 1 || warps.stride % WARP == 0), || {
                format!("the lanes and warps along {axis} are not digits of the number of one of {threads} threads")
            })?;
        }
        for (a, b) in tilings.iter().flat_map(|a| tilings.iter().map(move |b| (a, b))) {
            // Where the columns of a dot meet its contracted axis, the instruction has its own layout.
            let in_dot = |tiling: &Tiling<u64>| {
                self.schedule.dots.iter().any(|d| [d.columns, d.contracted].contains(&tiling.axis))
            };
            let are_apart = (are_independent(a.lanes, b.lanes) || (in_dot(a) && in_dot(b)))
                && are_independent(a.lanes, b.warps)
                && are_independent(a.warps, b.warps);
            ensure(are_apart || !axes.meet(a.axis, b.axis), || {
                format!("{} and {} share threads, so no thread holds some pairs of their values", a.axis, b.axis)
            })?;
        }
        Ok(())
    }

    fn scans(&self, Course { axis, held, .. }: &Course) -> Result<(), String> {
        let Schedule { dots, split, rings, .. } = self.schedule;
        let Tiling { lanes, warps, .. } = self.schedule.tiling(*axis);
        let in_warp = warps.size == 1 && (lanes.size == 1 || WARP.is_multiple_of(lanes.stride * lanes.size));
        let is_held = |&axis: &_| {
            self.schedule.tiling(axis).tile() >= axis.extent && self.schedule.align.is_none_or(|(own, _)| own != axis)
        };
        ensure(in_warp && held.iter().all(is_held) && dots.is_empty() && split.is_none() && rings.is_empty(), || {
            format!("the scans along {axis} are not walked by one warp, with all their states in registers")
        })
    }

    fn dot(&self, dot: &Dot) -> Result<(), String> {
        let terms = &self.fusion.terms;
        let forms = || {
            let narrow = Product::forms(terms, &self.fusion.tensors, dot.term);
            narrow.into_iter().chain(Product::of(terms, dot.term))
        };
        let is_product = self.needed.contains(&dot.term)
            && forms().any(|own| {
                (own.axis, own.dtype) == (dot.contracted, dot.dtype)
                    && [[dot.left, dot.right], [dot.right, dot.left]].contains(&own.operands)
            });
        let instruction = self.schedule.engine.instruction(dot.dtype);
        let depth = instruction.filter(|own| dot.dtype != DType::F32 || !own.is_asynchronous).map(|own| own.depth);
        ensure(is_product && depth.is_some(), || {
            format!("the dot {} is not that product, of a type that its engine takes", dot.term)
        })?;
        let has = |operand, axis| terms.free(operand).contains(&axis);
        let has_columns = match dot.column_axis() {
            Some(columns) => has(dot.right, columns) && !has(dot.left, columns),
            None => self.schedule.engine == Engine::Mma && dot.dtype.is_half(),
        };
        ensure(has_columns && has(dot.left, dot.rows) && !has(dot.right, dot.rows), || {
            format!("the operands of the dot {} do not have the rows and the columns apart", dot.term)
        })?;
        let lanes = |axis| self.schedule.tiling(axis).lanes;
        let is_in_groups = |axis| lanes(axis) == Digit { stride: 1, size: 4 };
        let has_shape = lanes(dot.rows) == Digit { stride: 4, size: 8 }
            && dot.column_axis().into_iter().chain([dot.contracted]).all(is_in_groups)
            && depth.is_some_and(|depth| self.schedule.tiling(dot.contracted).registers().is_multiple_of(depth / 4));
        ensure(has_shape, || format!("the tiles of the dot {} do not have the instruction's shape", dot.term))
    }

    fn split(&self, &Split { axis, parts, merge, .. }: &Split<u64>, target: &Target) -> Result<(), String> {
        let (terms, stores) = (&self.fusion.terms, &self.piece.stores);
        let inner = self.fusion.axes(stores).inner;
        let most = if merge == Merge::NextKernel {
            MOST_PARTS
        } else {
            target.max_cluster.min(Target::typical(target.arch).max_cluster)
        };
        ensure(inner.contains(&axis) && (1..=most).contains(&parts), || {
            format!("{axis} cannot be split in {parts} parts")
        })?;
        let mut over_axis = reductions(self.fusion, stores, |_, _| true).into_iter().filter(|r| r.axis == axis);
        let is_merged = match merge {
            Merge::Everywhere => over_axis.all(|r| terms.free(r.term).iter().all(|free| !inner.contains(free))),
            _ => deferrable(self.fusion, stores, axis).is_some_and(|deferred| deferred.len() == over_axis.count()),
        };
        ensure(parts == 1 || is_merged, || format!("a reduction over {axis} is needed before its parts are merged"))
    }

    /// The ways by which data comes and goes.
    fn feeds(&self, arch: Arch) -> Result<(), String> {
        let Schedule { engine, dots, rings, align, staged_stores, .. } = self.schedule;
        let is_hopper = *engine == Engine::Wgmma || !staged_stores.is_empty();
        let has_engine = dots.is_empty() == (*engine == Engine::Fma) && (arch == Arch::Sm90a || !is_hopper);
        ensure(has_engine, || format!("the engine does not suit the dots, or {arch}"))?;
        let offset = |read: &TermId| match self.needed.contains(read).then(|| &self.fusion.terms[*read]) {
            Some(Term::Read(_, offset, _)) => {
                Some(&offset[0]).filter(|offset| offset.is_affine() && !offset.parts().is_empty())
            }
            _ => None,
        };
        let is_box = |read: &TermId, is_picked: bool| {
            let source = self.needed.contains(read).then(|| RingSource::of(self.fusion, *read))?;
            let source = source.filter(|own| own.is_picked() == is_picked)?;
            let (run, _) = source.run()?;
            let tile = |axis| self.schedule.tiling(axis).tile();
            let mut tiled = self.fusion.terms.free(*read).to_vec();
            tiled.retain(|&axis| axis != run && tile(axis) > 1);
            if is_picked {
                return (tiled.len() == 1 && (tile(run) * source.element_bytes).is_multiple_of(16)).then_some(());
            }
            source.view(&tiled)?;
            let is_whole = |(axis, length): (Axis, u64)| {
                length.is_multiple_of(tile(axis)) && axis.extent.is_multiple_of(tile(axis) * self.schedule.parts(axis))
            };
            source.jumps(&[&[run], &tiled[..]].concat()).into_iter().all(is_whole).then_some(())
        };
        let are_rings = rings.iter().all(|ring| {
            (1..=MOST_STAGES).contains(&ring.stages)
                && !ring.reads.is_empty()
                && ring.reads.iter().all(|r| is_box(r, ring.is_picked).is_some())
        });
        ensure(are_rings, || {
            "a ring has no stages, or holds something other than boxes of views of tensors, or picked rows".into()
        })?;
        let is_row =
            align.is_none_or(|(axis, read)| offset(&read).is_some_and(|offset| offset.stride(axis) == Some(1)));
        ensure(is_row, || "the aligned axis is not a row of the aligned read".into())?;
        ensure(staged_stores.iter().all(|&at| at < self.piece.stores.len()), || "a staged store does not exist".into())
    }
}
