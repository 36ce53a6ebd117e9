//! Orders along an axis, from reductions and gathers alone, so that they fuse and are proved as anything else is.
//!
//! All of it sorts integer keys upwards, and equal ones by position. A short line ranks each element against all the
//! others. A long one is narrowed to a few candidates if few are wanted, and is otherwise merged from ranked blocks.

use super::builder::{Builder, with_index};
use crate::infer::with_extent;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Index};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{TensorId, TermId};

/// The longest line that is ranked whole, and the blocks that a longer one is ranked in.
const SHORT: u64 = 512;
const BLOCK: u64 = 128;
/// A line is narrowed if it is this many times as long as what is wanted of it.
const SPARSE: u64 = 16;
/// Without their sign, the bits of an f32 are in the order of its size. Those of every NaN are at least these.
const SIZE_BITS: i64 = 0x7fff_ffff;
const NAN_BITS: i64 = 0x7f80_0001;

/// The key of the element at these indices.
pub(super) type Key<'a> = &'a dyn Fn(&mut Builder, &[Index]) -> TermId;

/// The lines of a shape along one axis.
#[derive(Clone)]
pub(super) struct Lines {
    pub shape: Vec<u64>,
    pub axis: usize,
}

impl Lines {
    pub fn length(&self) -> u64 {
        self.shape[self.axis]
    }

    pub fn of_length(&self, length: u64) -> Lines {
        Lines { shape: with_extent(&self.shape, self.axis, length), ..*self }
    }

    /// The indices of another element of the same line.
    pub fn moved(&self, at: &[Index], to: Index) -> Vec<Index> {
        with_index(at, self.axis, to)
    }
}

impl Builder {
    /// The positions of the first `count` elements of each line, in order.
    pub fn argsort(&mut self, x: TensorId, axis: usize, descending: bool, count: u64) -> TensorId {
        let lines = Lines { shape: self.shape(x), axis };
        if lines.shape.is_empty() || lines.length() == 1 || count == 0 || lines.shape.contains(&0) {
            let shape = if lines.shape.is_empty() { Vec::new() } else { lines.of_length(count).shape };
            return self.define("order", &shape, Kind::Int, |b, _| b.int(0));
        }
        let key = |b: &mut Builder, at: &[Index]| {
            let key = b.key(x, at);
            if descending { b.map(Func::Not, &[key]) } else { key }
        };
        self.least(&key, &lines, count)
    }

    /// The elements of `x` at positions that are in range.
    pub fn arranged(&mut self, x: TensorId, order: TensorId, axis: usize) -> TensorId {
        let Some(&length) = self.shape(x).get(axis) else { return x };
        self.define("take", &self.shape(order), self.kind(x), |b, at| {
            let position = b.read_place(order, at, length);
            b.read(x, &with_index(at, axis, position))
        })
    }

    /// For each value, how many elements of its line of `sorted` are below it, or with `right`, not above it.
    pub fn search_sorted(&mut self, sorted: TensorId, values: TensorId, right: bool) -> TensorId {
        let (line, shape) = (self.shape(sorted), self.shape(values));
        self.count_leading(&shape, line[line.len() - 1], &|b, at, position| {
            let place = if line.len() == 1 { vec![position] } else { with_index(at, line.len() - 1, position) };
            let keys = [b.key(sorted, &place), b.key(values, at)];
            b.map(if right { Func::Le } else { Func::Lt }, &keys)
        })
    }

    /// An integer in the order of the elements. NaN is greatest, and the two zeros are equal.
    fn key(&mut self, x: TensorId, at: &[Index]) -> TermId {
        let value = self.read(x, at);
        if !self.is_real(x) {
            return if self.kind(x) == Kind::Bool { self.map(Func::Cast(DType::I64), &[value]) } else { value };
        }
        let (bits, zero) = (self.map(Func::Bits(DType::F32), &[value]), self.zero(Kind::Real));
        let size = self.with_int(Func::And, bits, SIZE_BITS);
        let size = self.with_int(Func::Min, size, NAN_BITS);
        let (is_negative, negated) = (self.map(Func::Lt, &[value, zero]), self.map(Func::Neg, &[size]));
        self.choose(is_negative, negated, size)
    }

    /// The positions of the `count` least keys of each line, which is not empty.
    pub(super) fn least(&mut self, key: Key, lines: &Lines, count: u64) -> TensorId {
        match lines.length() {
            length @ ..=SHORT => self.ranked(key, lines, length, count),
            length if length / SPARSE >= count => self.narrowed(key, lines, count),
            _ => {
                let order = self.merged(key, lines);
                self.view(order, &lines.of_length(count).shape, <[_]>::to_vec)
            }
        }
    }

    /// The first `count` positions, once each block is in order.
    fn ranked(&mut self, key: Key, lines: &Lines, block: u64, count: u64) -> TensorId {
        let (axis, length) = (lines.axis, lines.length());
        let keys = self.define("keys", &lines.shape, Kind::Int, key);
        let start = |at: &[Index]| at[axis].floor_div(block as i64) * block as i64;
        let ranks = self.fold("rank", &lines.shape, (Monoid::Sum, Kind::Int), &[block], |b, at, within| {
            let other = start(at) + within[0].clone();
            let is_earlier = b.test(at[axis].clone() - other.clone() - 1);
            let pair = [b.padded(&|b, at| b.read(keys, at), lines, at, other), b.read(keys, at)];
            let (at_most, below) = (b.map(Func::Le, &pair), b.map(Func::Lt, &pair));
            let precedes = b.choose(is_earlier, at_most, below);
            b.map(Func::Cast(DType::I64), &[precedes])
        });
        self.fold("order", &lines.of_length(count).shape, (Monoid::Max, Kind::Int), &[block], |b, at, within| {
            let other = start(at) + within[0].clone();
            let rank = b.padded(&|b, at| b.read(ranks, at), lines, at, other.clone());
            let wanted = b.index(at[axis].modulo(block as i64));
            let (is_it, position, none) =
                (b.map(Func::Eq, &[rank, wanted]), b.index(other.modulo(length as i64)), b.int(0));
            b.choose(is_it, position, none)
        })
    }

    /// The least keys lie in the chunks whose own least ones are least, so the line is read whole only once.
    fn narrowed(&mut self, key: Key, lines: &Lines, count: u64) -> TensorId {
        let (axis, length) = (lines.axis, lines.length());
        let chunk = (length / count).isqrt().next_power_of_two();
        let (chunks, wanted) = (lines.of_length(length.div_ceil(chunk)), lines.of_length(count));
        let minima = self.fold("least", &chunks.shape, (Monoid::Min, Kind::Int), &[chunk], |b, at, within| {
            b.padded(key, lines, at, at[axis].clone() * chunk as i64 + within[0].clone())
        });
        let best = self.least(&|b, at| b.read(minima, at), &chunks, count);
        // Ties among the candidates go by position, so the chunks stay in the line's order.
        let in_line = self.least(&|b, at| b.read(best, at), &wanted, count);
        let best = self.arranged(best, in_line, axis);
        let candidates = lines.of_length(count * chunk);
        let positions = self.define("candidates", &candidates.shape, Kind::Int, |b, at| {
            let number = b.read(best, &lines.moved(at, at[axis].floor_div(chunk as i64)));
            let (start, within) = (b.with_int(Func::Mul, number, chunk as i64), b.index(at[axis].modulo(chunk as i64)));
            b.map(Func::Add, &[start, within])
        });
        let key_of_candidate = |b: &mut Builder, at: &[Index]| {
            let position = b.read(positions, at);
            b.padded_at(key, lines, at, position)
        };
        let chosen = self.least(&key_of_candidate, &candidates, count);
        self.arranged(positions, chosen, axis)
    }

    /// The whole order. Each place of a merged run finds by bisection how many of those before it are from the first half.
    fn merged(&mut self, key: Key, lines: &Lines) -> TensorId {
        let (axis, length) = (lines.axis, lines.length());
        let mut order = self.ranked(key, lines, BLOCK, length);
        let mut keys = self.define("keys", &lines.shape, Kind::Int, |b, at| {
            let position = b.read_place(order, at, length);
            key(b, &lines.moved(at, position))
        });
        for run in std::iter::successors(Some(BLOCK as i64), |run| Some(2 * run)).take_while(|&run| run < length as i64)
        {
            // The positions of the first half's element `taken`, and of the second's after `count` of both.
            let heads = |b: &mut Builder, at: &[Index], taken: TermId, count: Index| {
                let start = at[axis].floor_div(2 * run) * (2 * run);
                let [first, end] = [start.clone(), start + count + run].map(|index| b.index(index));
                [b.map(Func::Add, &[first, taken]), b.map(Func::Sub, &[end, taken])]
            };
            let is_in_order = |b: &mut Builder, at: &[Index], [first, second]: [TermId; 2]| {
                let pair = [first, second].map(|position| b.padded_at(&|b, at| b.read(keys, at), lines, at, position));
                let end = b.index((at[axis].floor_div(2 * run) + 1) * (2 * run));
                let (at_most, is_spent) = (b.map(Func::Le, &pair), b.map(Func::Le, &[end, second]));
                b.map(Func::Or, &[at_most, is_spent])
            };
            let taken = self.count_leading(&lines.shape, run as u64, &|b, at, position| {
                let (before, number) = (at[axis].modulo(2 * run), b.index(position));
                let (pair, limit) = (heads(b, at, number, before.clone() - 1), b.index(before));
                let (has_room, is_first) = (b.map(Func::Lt, &[number, limit]), is_in_order(b, at, pair));
                b.map(Func::And, &[has_room, is_first])
            });
            let sources = self.define("source", &lines.shape, Kind::Int, |b, at| {
                let number = b.read(taken, at);
                let pair = heads(b, at, number, at[axis].modulo(2 * run));
                let (is_left, is_first) = (b.with_int(Func::Lt, number, run), is_in_order(b, at, pair));
                let is_next = b.map(Func::And, &[is_left, is_first]);
                b.choose(is_next, pair[0], pair[1])
            });
            (keys, order) = (self.arranged(keys, sources, axis), self.arranged(order, sources, axis));
        }
        order
    }

    /// For each element of `shape`, at how many of `length` positions a test holds. Those must come first.
    pub(super) fn count_leading(
        &mut self,
        shape: &[u64],
        length: u64,
        holds: &dyn Fn(&mut Builder, &[Index], Index) -> TermId,
    ) -> TensorId {
        let none = self.define("count", shape, Kind::Int, |b, _| b.int(0));
        (0..length.checked_ilog2().map_or(0, |bit| bit + 1)).rev().fold(none, |found, bit| {
            self.define("count", shape, Kind::Int, |b, at| {
                let known = b.read(found, at);
                let (more, last) =
                    (b.with_int(Func::Add, known, 1 << bit), b.with_int(Func::Add, known, (1 << bit) - 1));
                let (exists, position) = (b.with_int(Func::Le, more, length as i64), b.place(last, length));
                let passes = holds(b, at, position);
                let is_more = b.map(Func::And, &[exists, passes]);
                b.choose(is_more, more, known)
            })
        })
    }

    /// The key at a position of the line of `at`. Beyond the end it is the greatest, and so comes last.
    fn padded(&mut self, key: Key, lines: &Lines, at: &[Index], position: Index) -> TermId {
        let length = lines.length() as i64;
        let (is_inside, last) = (self.test(-position.clone() + (length - 1)), self.int(i64::MAX));
        let own = key(self, &lines.moved(at, position.modulo(length)));
        self.choose(is_inside, own, last)
    }

    /// As `padded`, at a position that is data.
    fn padded_at(&mut self, key: Key, lines: &Lines, at: &[Index], position: TermId) -> TermId {
        let (is_inside, last) = (self.with_int(Func::Lt, position, lines.length() as i64), self.int(i64::MAX));
        let place = self.place(position, lines.length());
        let own = key(self, &lines.moved(at, place));
        self.choose(is_inside, own, last)
    }

    /// An integer as an index below `extent`, to which it is clamped.
    pub(super) fn place(&mut self, position: TermId, extent: u64) -> Index {
        let raised = self.with_int(Func::Max, position, 0);
        let clamped = self.with_int(Func::Min, raised, extent as i64 - 1);
        self.program.terms.as_constant(clamped).map_or(Atom::Data(clamped, extent).into(), |at| at.to_i64().into())
    }

    pub(super) fn read_place(&mut self, positions: TensorId, at: &[Index], extent: u64) -> Index {
        let position = self.read(positions, at);
        self.place(position, extent)
    }

    pub(super) fn int(&mut self, value: i64) -> TermId {
        self.constant(Scalar::Int(value))
    }

    pub(super) fn with_int(&mut self, func: Func, term: TermId, value: i64) -> TermId {
        let value = self.int(value);
        self.map(func, &[term, value])
    }
}
