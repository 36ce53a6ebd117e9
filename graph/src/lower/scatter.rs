//! Writes at positions that are data.
//!
//! Each result gathers what is sent to it, so there are no atomics. It looks through all of a short index. A long one is
//! sorted, which makes each result's share one range of it.

use super::builder::{Builder, with_index};
use super::sort::Lines;
use crate::op::Binary;
use superopt_ir::dtype::Kind;
use superopt_ir::index::Index;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{TensorId, TermId};

/// An index is sorted if it is longer than this, and looking through it would take more comparisons than this in all.
const LONG: (u64, u64) = (512, 1 << 26);
/// How many totals of one level make one of the next.
const FAN: i64 = 8;

/// An index, sorted along its lines.
struct Groups {
    lines: Lines,
    order: TensorId,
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
        let order = self.least(&|b, at| b.read(index, at), &lines, count);
        let (sorted, targets) = (self.arranged(index, order, lines.axis), self.shape(scatter.x)[scatter.axis]);
        let starts = self.count_leading(&lines.of_length(targets + 1).shape, count, &|b, at, position| {
            let pair = [b.read(sorted, &lines.moved(at, position)), b.index(at[lines.axis].clone())];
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
                let (row, none) = (b.read(groups.order, &groups.lines.moved(to, place)), b.int(-1));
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
        let (mut level, mut length, mut run, mut parts) = (None, lines.length(), 1, Vec::new());
        while length > 0 {
            let element = |b: &mut Builder, at: &[Index]| match level {
                Some(level) => b.read(level, at),
                None => {
                    let row = b.read_place(groups.order, b.of_index(scatter, at), lines.length());
                    b.read(rows, &lines.moved(at, row))
                }
            };
            parts.push(self.fold("part", &shape, (monoid, kind), &[2 * FAN as u64 - 2], |b, at, slot| {
                let [start, end] = b.range(groups, b.of_index(scatter, at));
                let (is_used, position) = b.loose_end([start, end], run, &slot[0]);
                let place = b.place(position, length);
                let (value, none) = (element(b, &lines.moved(at, place)), b.constant(monoid.identity(kind)));
                b.choose(is_used, value, none)
            }));
            let next = lines.of_length(length / FAN as u64).shape;
            level = Some(self.fold("runs", &next, (monoid, kind), &[FAN as u64], |b, at, within| {
                element(b, &lines.moved(at, at[axis].clone() * FAN + within[0].clone()))
            }));
            (length, run) = (next[axis], run * FAN);
        }
        parts
    }

    /// Among the runs of this length within a range, the `slot`th that lies in no longer one, and whether there is one.
    fn loose_end(&mut self, [start, end]: [TermId; 2], run: i64, slot: &Index) -> (TermId, TermId) {
        let mut whole_runs = |run: i64| {
            let raised = self.with_int(Func::Add, start, run - 1);
            [raised, end].map(|edge| self.with_int(Func::Shr, edge, run.ilog2().into()))
        };
        let ([first, end], longer) = (whole_runs(run), whole_runs(run * FAN));
        let [covered_from, covered_to] = longer.map(|edge| self.with_int(Func::Mul, edge, FAN));
        let covered = self.map(Func::Sub, &[covered_to, covered_from]);
        let (covered, slot) = (self.with_int(Func::Max, covered, 0), self.index(slot.clone()));
        let before = self.map(Func::Add, &[first, slot]);
        let (is_before, after) = (self.map(Func::Lt, &[before, covered_from]), self.map(Func::Add, &[before, covered]));
        let position = self.choose(is_before, before, after);
        let (is_used, zero) = (self.map(Func::Lt, &[position, end]), self.int(0));
        // Unused slots all read one place, which stays in the cache.
        (is_used, self.choose(is_used, position, zero))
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
