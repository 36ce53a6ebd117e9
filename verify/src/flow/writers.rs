//! Each byte of a written buffer has exactly one writer, by marking every store of every block.
//!
//! The stores are marked as lattices of long runs. Where that fails, each is visited, which also finds whom to blame.

use super::lanes::{Lanes, each_lane};
use super::lattice::Lattice;
use super::slice::{Node, slice};
use super::stores::{self, Stores};
use super::verdict::{Checked, refuted, unknown};
use super::walk::Walker;
use crate::deadline::Deadline;
use rayon::prelude::*;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use superopt_ir::thread::{Address, Expr, Kernel, Space, Stmt, TensorMap};
use superopt_ir::thread_walk::statements;

/// The most bits kept for one buffer: 256 MB.
const MOST_UNITS: u64 = 1 << 31;
/// The grid is visited in so many parts, each with a walker's limit on work. That must not depend on the machine.
const PARTS: u32 = 16;
/// Cutting lattices may take about as long as visiting would: one cut for so many bytes, within these bounds.
const BYTES_PER_CUT: u64 = 1 << 13;
const CUTS: (u64, u64) = (1 << 7, 1 << 18);

/// Which units of a buffer have been written. A unit is as large as the narrowest store allows.
struct Coverage {
    unit_bits: u32,
    units: u64,
    words: Vec<AtomicU64>,
}

/// The buffer that a statement writes, the bytes that its addresses and lengths are multiples of, and its operands.
fn written<'k>(kernel: &Kernel, stmt: &'k Stmt) -> Option<(usize, u32, Vec<&'k Expr>)> {
    match stmt {
        Stmt::Store { to: Address { space: Space::Global(buffer), offset }, bytes, .. } => {
            Some((*buffer as usize, *bytes, vec![offset]))
        }
        Stmt::TmaStore { map, coordinates, .. } => {
            let map = &kernel.maps[*map as usize];
            Some((map.buffer as usize, map.element_bytes, coordinates.iter().collect()))
        }
        _ => None,
    }
}

pub(super) fn check<'k>(kernel: &'k Kernel, sizes: &[u64], deadline: Deadline) -> Checked<'k> {
    let mut unit_bits: Vec<u32> = sizes.iter().map(|size| size.trailing_zeros().min(4)).collect();
    for (buffer, bytes, _) in statements(&kernel.body).filter_map(|stmt| written(kernel, stmt)) {
        unit_bits[buffer] = unit_bits[buffer].min(bytes.trailing_zeros());
    }
    let mut coverage = Vec::new();
    for ((parameter, size), unit_bits) in kernel.buffers.iter().zip(sizes).zip(unit_bits) {
        let units = if parameter.written { size >> unit_bits } else { 0 };
        if units > MOST_UNITS {
            return unknown(None, format!("`{}` is too large to count the writers of", parameter.name));
        }
        let words = (0..units.div_ceil(64)).map(|_| 0.into()).collect();
        coverage.push(Coverage { unit_bits, units, words });
    }
    let stores = slice(kernel, &|stmt| written(kernel, stmt).map(|(.., operands)| operands), &[])?;
    if is_covered_by_lattices(kernel, &stores, &coverage, deadline) {
        return Ok(());
    }
    let clear = || coverage.iter().flat_map(|own| &own.words).for_each(|word| word.store(0, Relaxed));
    clear();
    let size = kernel.blocks.div_ceil(PARTS);
    let part = |number: u32| {
        visit(kernel, &stores, number * size..kernel.blocks.min((number + 1) * size), &coverage, deadline)
    };
    let outcomes = Vec::from_par_iter((0..PARTS).into_par_iter().map(part));
    if outcomes.iter().any(|own| own.as_ref().is_err_and(|failure| failure.is_refuted)) {
        // Which of two writers comes second is a matter of chance, unless the parts take turns.
        clear();
        (0..PARTS).try_for_each(part)?;
    }
    outcomes.into_iter().collect::<Checked>()?;
    for (parameter, coverage) in kernel.buffers.iter().zip(&coverage) {
        if let Some(offset) = coverage.first_gap() {
            return refuted(None, format!("no thread writes byte {offset} of `{}`", parameter.name));
        }
    }
    Ok(())
}

fn is_covered_by_lattices(kernel: &Kernel, slice: &[Node], coverage: &[Coverage], deadline: Deadline) -> bool {
    let bytes: u64 = coverage.iter().map(|own| own.units << own.unit_bits).sum();
    let mut cuts_left = (bytes / BYTES_PER_CUT).clamp(CUTS.0, CUTS.1);
    let is_marked = |Stores { buffer, bytes, accesses }| {
        let mark = |lattice: &Lattice| coverage[buffer].mark_lattice(lattice, bytes, deadline);
        !deadline.has_passed() && accesses.lattices(&mut cuts_left).is_some_and(|all| all.par_iter().all(mark))
    };
    stores::of_grid(kernel, slice).is_some_and(|all| all.into_iter().all(is_marked))
        && coverage.iter().all(|own| own.first_gap().is_none())
}

fn visit<'k>(
    kernel: &'k Kernel,
    stores: &[Node<'k>],
    blocks: Range<u32>,
    coverage: &[Coverage],
    deadline: Deadline,
) -> Checked<'k> {
    let mut walker = Walker::new(kernel, deadline);
    for block in blocks {
        walker.run(stores, block, &mut |walker, node, operands| {
            let (buffer, outcome) = match node.stmt {
                Stmt::Store { to: Address { space: Space::Global(buffer), .. }, bytes, .. } => {
                    (*buffer, coverage[*buffer as usize].store(walker.active, &operands[0], *bytes))
                }
                Stmt::TmaStore { map, .. } => {
                    let map = &kernel.maps[*map as usize];
                    (map.buffer, coverage[map.buffer as usize].store_boxes(walker.active, map, operands))
                }
                _ => unreachable!("only stores are wanted"),
            };
            outcome.or_else(|(lane, offset, complaint)| {
                let name = &kernel.buffers[buffer as usize].name;
                let element = node.note.map(|note| format!(" (element {})", offset / i64::from(note.bytes)));
                let place = walker.place(lane);
                refuted(
                    node.stmt,
                    format!("byte {offset}{} of `{name}` {complaint}, in {place}", element.unwrap_or_default()),
                )
            })
        })?;
    }
    Ok(())
}

/// A lane, a byte offset, and what is wrong with writing there.
type Marked = Result<(), (usize, i64, &'static str)>;

impl Coverage {
    fn store(&self, lanes: u32, offsets: &Lanes, bytes: u32) -> Marked {
        // Neighbouring lanes usually write one run.
        let mut run = (0, 0..0);
        for lane in each_lane(lanes) {
            let offset = offsets.at(lane);
            if offset != run.1.end || run.1.is_empty() {
                self.mark_lanes(lanes, std::mem::replace(&mut run, (lane, offset..offset)), bytes)?;
            }
            run.1.end = offset.saturating_add(bytes.into());
        }
        self.mark_lanes(lanes, run, bytes)
    }

    /// Marks the run that the lanes from `first` on write.
    fn mark_lanes(&self, lanes: u32, (first, run): (usize, Range<i64>), bytes: u32) -> Marked {
        self.mark(run.clone()).map_err(|(offset, complaint)| {
            let lane = each_lane(lanes >> first << first).nth(((offset - run.start) / i64::from(bytes)) as usize);
            (lane.unwrap_or(first), offset, complaint)
        })
    }

    fn store_boxes(&self, lanes: u32, map: &TensorMap, corner: &[Lanes]) -> Marked {
        let rows: u32 = map.box_extents[1..].iter().product();
        for lane in each_lane(lanes) {
            if corner.iter().any(|at| at.at(lane) < 0) {
                return Err((lane, 0, "lies after the corner of a stored box"));
            }
            let first = corner[0].at(lane);
            let columns = (first + i64::from(map.box_extents[0])).min(map.extents[0] as i64) - first;
            for mut row in 0..rows {
                let start = (1..corner.len()).try_fold(
                    map.offset_bytes as i64 + first * i64::from(map.element_bytes),
                    |sum, axis| {
                        let at = corner[axis].at(lane) + i64::from(row % map.box_extents[axis]);
                        row /= map.box_extents[axis];
                        (at < map.extents[axis] as i64)
                            .then(|| sum.saturating_add(at.saturating_mul(map.stride_bytes[axis] as i64)))
                    },
                );
                let run =
                    start.map_or(0..0, |start| start..start.saturating_add(columns * i64::from(map.element_bytes)));
                self.mark(run).map_err(|(offset, complaint)| (lane, offset, complaint))?;
            }
        }
        Ok(())
    }

    /// Whether none of its bytes was written before.
    fn mark_lattice(&self, lattice: &Lattice, bytes: u32, deadline: Deadline) -> bool {
        let (mut run, mut steps) = (i64::from(bytes), &lattice.steps[..]);
        while let [(stride, extent), rest @ ..] = steps
            && *stride == run
        {
            (run, steps) = (run * *extent as i64, rest);
        }
        self.mark_runs(lattice.first..lattice.first + run, steps, deadline)
    }

    fn mark_runs(&self, run: Range<i64>, steps: &[(i64, u64)], deadline: Deadline) -> bool {
        let Some((&(stride, extent), inner)) = steps.split_last() else { return self.mark(run).is_ok() };
        (inner.len() < 2 || !deadline.has_passed())
            && (0..extent as i64)
                .all(|at| self.mark_runs(run.start + at * stride..run.end + at * stride, inner, deadline))
    }

    fn mark(&self, bytes: Range<i64>) -> Result<(), (i64, &'static str)> {
        let size = (self.units << self.unit_bits) as i64;
        if bytes.is_empty() {
            return Ok(());
        } else if bytes.start < 0 || bytes.end > size {
            return Err((if bytes.start < 0 { bytes.start } else { bytes.start.max(size) }, "does not exist"));
        } else if bytes.start.trailing_zeros() < self.unit_bits {
            return Err((bytes.start, "is not aligned"));
        }
        let (mut unit, end) = (bytes.start as u64 >> self.unit_bits, bytes.end as u64 >> self.unit_bits);
        while unit < end {
            let count = (64 - unit % 64).min(end - unit);
            let bits = u64::MAX >> (64 - count) << (unit % 64);
            let taken = self.words[unit as usize / 64].fetch_or(bits, Relaxed) & bits;
            if taken != 0 {
                let twice = unit / 64 * 64 + u64::from(taken.trailing_zeros());
                return Err(((twice << self.unit_bits) as i64, "is written a second time"));
            }
            unit += count;
        }
        Ok(())
    }

    fn first_gap(&self) -> Option<u64> {
        let word = self.words.iter().position(|word| word.load(Relaxed) != u64::MAX)?;
        let unit = word as u64 * 64 + u64::from(self.words[word].load(Relaxed).trailing_ones());
        (unit < self.units).then_some(unit << self.unit_bits)
    }
}
