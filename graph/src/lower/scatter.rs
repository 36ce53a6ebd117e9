//! Writes at positions that are data.
//!
//! Each result gathers what is sent to it, so there are no atomics. It looks through all of a short index. A long one is
//! sorted, which makes each result's share one range of it.

use super::builder::{Builder, with_index};
use super::sort::{Items, Keys, Lines};
use crate::op::Binary;
use rustc_hash::FxHashMap;
use superopt_ir::dtype::Kind;
use superopt_ir::index::{Axis, Index};
use superopt_ir::program::Definition;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{TensorId, Term, TermId};

/// An index is sorted if it is longer than this, and looking through it would take more comparisons than this in all.
const LONG: (u64, u64) = (512, 1 << 26);
/// How many totals of one level make one of the next: for narrow rows, and for those that fill a warp. Only there does
/// a block have few enough groups to end its loops with the longest.
const FANS: (i64, i64) = (8, 64);
const WIDE: u64 = 32;
/// Through how many pointwise steps rows are computed a second time.
const COPIED: u32 = 5;

/// An index, sorted along its lines.
struct Groups {
    lines: Lines,
    order: Items,
    /// For each target, and one more, where in the order its group starts.
    starts: TensorId,
}

/// The operands of a scatter. Its index has one axis if it sends whole rows, and otherwise the shape of the rows.
pub(super) struct Scatter {
    pub x: TensorId,
    pub index: TensorId,
    pub rows: TensorId,
    pub axis: usize,
    pub may_sort: bool,
}

impl Scatter {
    pub fn of(operands: &[TensorId], axis: usize) -> Scatter {
        Scatter { x: operands[0], index: operands[1], rows: operands[2], axis, may_sort: true }
    }
}

impl Builder {
    /// The indices of `index` among those of a result or of a row.
    fn of_index<'a, T>(&self, scatter: &Scatter, all: &'a [T]) -> &'a [T] {
        if self.shape(scatter.index).len() > 1 { all } else { &all[scatter.axis..=scatter.axis] }
    }

    /// Whether the index sends row `from` to the result at `to`, which has the index's axes.
    fn sends(&mut self, scatter: &Scatter, from: &Index, to: &[Index]) -> TermId {
        let axis = scatter.axis.min(to.len() - 1);
        let (target, to) =
            (self.read(scatter.index, &with_index(to, axis, from.clone())), self.index(to[axis].clone()));
        self.map(Func::Eq, &[target, to])
    }

    /// Nothing if it is cheaper to look through the whole index for each element of `results`.
    fn groups(&mut self, scatter: &Scatter, results: &[u64]) -> Option<Groups> {
        let (index, count) = (scatter.index, self.shape(scatter.rows)[scatter.axis]);
        if !scatter.may_sort || count <= LONG.0 || count.saturating_mul(results.iter().product()) <= LONG.1 {
            return None;
        }
        let lines = Lines { shape: self.shape(index), axis: scatter.axis.min(self.shape(index).len() - 1) };
        let targets = self.shape(scatter.x)[scatter.axis];
        let range = (-1, targets as i64);
        let key = |b: &mut Builder, at: &[Index]| {
            let target = b.read(index, at);
            b.within(target, range)
        };
        let order = self.sorted(&Keys { at: &key, range, lines: lines.clone() });
        let starts = self.count_leading(&lines.of_length(targets + 1).shape, count, &|b, at, position| {
            let pair = [b.key_of(&order, &lines.moved(at, position)), b.index(at[lines.axis].clone())];
            b.map(Func::Lt, &pair)
        });
        Some(Groups { lines, order, starts })
    }

    /// The start and the end of the group of the result at `to`, which has the index's axes.
    fn range(&mut self, groups: &Groups, to: &[Index]) -> [TermId; 2] {
        [0, 1].map(|next| self.read(groups.starts, &groups.lines.moved(to, to[groups.lines.axis].clone() + next)))
    }

    pub(super) fn scatter(&mut self, scatter: &Scatter) -> TensorId {
        let &Scatter { x, rows, axis, .. } = scatter;
        let (shape, count) = (self.shape(x), self.shape(rows)[axis]);
        let targets = self.of_index(scatter, &shape);
        let last = match self.groups(scatter, targets) {
            None => self.fold("last", targets, (Monoid::Max, Kind::Int), &[count], |b, to, from| {
                let (sent, row, none) = (b.sends(scatter, &from[0], to), b.index(from[0].clone()), b.int(-1));
                b.choose(sent, row, none)
            }),
            Some(groups) => self.define("last", targets, Kind::Int, |b, to| {
                let range = b.range(&groups, to);
                let (has_any, last) = (b.map(Func::Lt, &range), b.with_int(Func::Sub, range[1], 1));
                let place = b.place(last, count);
                let (row, none) = (b.origin_of(&groups.order, &groups.lines.moved(to, place)), b.int(-1));
                b.choose(has_any, row, none)
            }),
        };
        self.define("scatter", &shape, self.kind(x), |b, at| {
            let (source, old) = (b.read(last, b.of_index(scatter, at)), b.read(x, at));
            b.read_if_inside(rows, (source, count), |row| with_index(at, axis, row), old)
        })
    }

    pub(super) fn accumulate(&mut self, scatter: &Scatter, monoid: Monoid) -> TensorId {
        let (x, rows, axis) = (self.arithmetic(scatter.x), self.arithmetic(scatter.rows), scatter.axis);
        let (shape, count, kind) = (self.shape(x), self.shape(rows)[axis], self.kind(x));
        let totals = match self.groups(scatter, &shape) {
            Some(groups) => self.group_totals(&Scatter { rows, ..*scatter }, &groups, monoid),
            None => vec![self.fold(&monoid.to_string(), &shape, (monoid, kind), &[count], |b, at, from| {
                let (sent, none) =
                    (b.sends(scatter, &from[0], b.of_index(scatter, at)), b.constant(monoid.identity(kind)));
                let value = b.read(rows, &with_index(at, axis, from[0].clone()));
                b.choose(sent, value, none)
            })],
        };
        let binary = match monoid {
            Monoid::Sum => Binary::Add,
            Monoid::Prod => Binary::Mul,
            Monoid::Max => Binary::Maximum,
            Monoid::Min => Binary::Minimum,
        };
        totals.into_iter().fold(x, |done, total| self.binary(binary, done, total))
    }

    /// Parts that together are each group's total. Levels hold the totals of ever longer aligned runs of the sorted rows,
    /// and a group takes from each level what no run of the next covers. So a huge group costs no more than a small one.
    fn group_totals(&mut self, scatter: &Scatter, groups: &Groups, monoid: Monoid) -> Vec<TensorId> {
        let &Scatter { rows, axis, .. } = scatter;
        let (shape, lines, kind) = (self.shape(scatter.x), Lines { shape: self.shape(rows), axis }, self.kind(rows));
        let is_wide = lines.shape.iter().product::<u64>() >= WIDE * groups.lines.shape.iter().product::<u64>();
        let fan = if is_wide { FANS.1 } else { FANS.0 };
        // Few runs are summed at all, which is not worth storing the rows for, or sharing a kernel.
        let rows_of_runs = if is_wide { self.anew(rows, COPIED) } else { rows };
        let (mut level, mut length, mut run, mut parts) = (None, lines.length(), 1, Vec::new());
        while length > 0 {
            // Unused slots all read one place, which stays in the cache.
            let element = |b: &mut Builder, rows: TensorId, at: &[Index], is_used: TermId, position: TermId| {
                let (zero, none) = (b.int(0), b.constant(monoid.identity(kind)));
                let position = b.choose(is_used, position, zero);
                let at = lines.moved(at, b.place(position, length));
                let value = match level {
                    Some(level) => b.read(level, &at),
                    None => {
                        let row = b.origin_of(&groups.order, b.of_index(scatter, &at));
                        let row = b.place(row, length);
                        b.read(rows, &lines.moved(&at, row))
                    }
                };
                b.choose(is_used, value, none)
            };
            let is_last = length <= 4 * fan as u64;
            let slots = if is_last { length } else { 2 * fan as u64 - 2 };
            parts.push(self.fold("part", &shape, (monoid, kind), &[slots], |b, at, slot| {
                let [start, end] = b.range(groups, b.of_index(scatter, at));
                let (mut is_used, position) = b.loose_end([start, end], run, (!is_last).then_some(fan), &slot[0]);
                if is_wide {
                    // It follows from the other test, but a loop can end at this one.
                    let pair = [b.index((slot[0].clone() + 1) * run), b.map(Func::Sub, &[end, start])];
                    let fits = b.map(Func::Le, &pair);
                    is_used = b.map(Func::And, &[fits, is_used]);
                }
                element(b, rows, at, is_used, position)
            }));
            let next = lines.of_length(if is_last { 0 } else { length / fan as u64 }).shape;
            level = Some(self.fold("runs", &next, (monoid, kind), &[fan as u64], |b, at, within| {
                // Only a run that lies within one group is ever read.
                let (own, first) = (b.of_index(scatter, at), at[axis].clone() * fan);
                let ends = [0, fan * run - 1].map(|step| groups.lines.moved(own, first.clone() * run + step));
                let ends = ends.map(|end| b.key_of(&groups.order, &end));
                let (is_whole, all, none) = (b.map(Func::Eq, &ends), b.int(fan), b.int(0));
                let pair = [b.index(within[0].clone()), b.choose(is_whole, all, none)];
                let (is_used, position) = (b.map(Func::Lt, &pair), b.index(first + within[0].clone()));
                element(b, rows_of_runs, at, is_used, position)
            }));
            (length, run) = (next[axis], run * fan);
        }
        parts
    }

    /// The same tensor by pointwise definitions of its own, to this depth.
    fn anew(&mut self, x: TensorId, depth: u32) -> TensorId {
        let is_pointwise = |&body: &TermId| depth > 0 && self.program.terms[body].binder().is_none();
        let Some(body) = self.body(x).filter(is_pointwise) else { return x };
        let (mut copies, own) = (FxHashMap::default(), self.program.tensor(x).clone());
        for part in self.program.terms.reachable([body]) {
            if let Term::Read(read, at, kind) = self.program.terms[part].clone()
                && self.program.tensor(read).elements() >= own.elements()
            {
                let copy = Term::Read(self.anew(read, depth - 1), at, kind);
                copies.insert(part, self.program.terms.add(copy));
            }
        }
        let (axes, body) = (Axis::of_shape(&own.shape), self.program.terms.replace(body, &copies));
        let tensor = self.declare(own);
        self.program.definitions.push(Definition { tensor, axes, body });
        tensor
    }

    /// Among the runs of this length within a range, whether there is a `slot`th that lies in none of `fan` times the
    /// length, and which it is.
    fn loose_end(&mut self, [start, end]: [TermId; 2], run: i64, fan: Option<i64>, slot: &Index) -> (TermId, TermId) {
        let mut whole_runs = |run: i64| {
            let raised = self.with_int(Func::Add, start, run - 1);
            [raised, end].map(|edge| self.with_int(Func::Shr, edge, run.ilog2().into()))
        };
        let ([first, end], longer) = (whole_runs(run), fan.map(|fan| (fan, whole_runs(run * fan))));
        let slot = self.index(slot.clone());
        let mut position = self.map(Func::Add, &[first, slot]);
        if let Some((fan, longer)) = longer {
            let [covered_from, covered_to] = longer.map(|edge| self.with_int(Func::Mul, edge, fan));
            let covered = self.map(Func::Sub, &[covered_to, covered_from]);
            let covered = self.with_int(Func::Max, covered, 0);
            let pair = (self.map(Func::Lt, &[position, covered_from]), self.map(Func::Add, &[position, covered]));
            position = self.choose(pair.0, position, pair.1);
        }
        (self.map(Func::Lt, &[position, end]), position)
    }

    /// The number of each value below `size`, or the sum of its weights.
    pub fn bincount(&mut self, operands: &[TensorId], size: u64) -> TensorId {
        let (index, shape) = (operands[0], self.shape(operands[0]));
        let rows = operands.get(1).copied().unwrap_or_else(|| self.define("one", &shape, Kind::Int, |b, _| b.int(1)));
        let kind = self.kind(rows).max(Kind::Int);
        let x = self.define("zero", &[size], kind, |b, _| b.zero(kind));
        self.accumulate(&Scatter::of(&[x, index, rows], 0), Monoid::Sum)
    }
}
