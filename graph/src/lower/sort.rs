//! Orders along an axis, from reductions and gathers alone, so that they fuse and are proved as anything else is.
//!
//! All of it sorts items upwards, each an integer key and its position, so that no two are equal. A short line ranks each
//! item against all the others. A long one is narrowed to a few candidates if few are wanted, and is otherwise merged
//! from ranked blocks.

use super::builder::{Builder, with_index};
use crate::infer::with_extent;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Index};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{TensorId, Term, TermId};

/// Blocks are as long as keeps the comparisons of all lines within this, which take about as long as a further kernel.
const COMPARISONS: u64 = 1 << 24;
const BLOCKS: (u64, u64) = (16, 512);
/// A line is narrowed if it is this many times as long as what is wanted of it.
const SPARSE: u64 = 16;
/// The least keys of shorter chunks are not worth storing.
const STORED_CHUNK: u64 = 32;
/// How many operators are looked through for the range of an integer.
const DEPTH: u32 = 12;
/// Without their sign, the bits of an f32 are in the order of its size. Those of every NaN are at least these.
const SIZE_BITS: i64 = 0x7fff_ffff;
const NAN_BITS: i64 = 0x7f80_0001;

/// The least and the greatest of some integers.
type Range = (i64, i64);
const ANY: Range = (i64::MIN, i64::MAX);

/// The integer at these indices.
type Element<'a> = &'a dyn Fn(&mut Builder, &[Index]) -> TermId;
/// Those of the item at a place in the line of these indices.
type KeyAndPosition<'a> = &'a dyn Fn(&mut Builder, &[Index], Index) -> [TermId; 2];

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

    fn count(&self) -> u64 {
        self.of_length(1).shape.iter().product()
    }

    /// How long they may be, and yet be ranked whole.
    fn longest_block(&self) -> u64 {
        (COMPARISONS / self.count()).isqrt().clamp(BLOCKS.0, BLOCKS.1)
    }
}

/// What is to be sorted.
pub(super) struct Keys<'a> {
    pub at: Element<'a>,
    pub range: Range,
    pub lines: Lines,
}

/// Lines of items. A key and a position share one word if they fit, and otherwise have one each.
#[derive(Clone)]
pub(super) struct Items {
    words: Vec<TensorId>,
    lines: Lines,
    /// How many of a shared word's bits are the position's.
    shift: Option<u32>,
    /// The length of the blocks that they are ranked in.
    block: u64,
}

impl Items {
    /// The lengths of the sorted runs that are merged, one after the other.
    fn runs(&self) -> impl Iterator<Item = i64> + use<> {
        let block = self.block as i64;
        (0..(self.lines.length() / self.block).ilog2()).map(move |level| block << level)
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
        let (length, shape) = (lines.length(), lines.of_length(count).shape);
        if let Some(&inverse) = self.inverses.get(&(x, axis)).filter(|_| !descending) {
            return self.view(inverse, &shape, <[_]>::to_vec);
        }
        let key = |b: &mut Builder, at: &[Index]| {
            let key = b.key(x, at);
            if descending { b.map(Func::Not, &[key]) } else { key }
        };
        let (low, high) = if self.is_real(x) { (-NAN_BITS, NAN_BITS) } else { self.range_of(x, DEPTH) };
        let keys = Keys { at: &key, range: if descending { (!high, !low) } else { (low, high) }, lines };
        let (least, inverse) = if length / SPARSE >= count && length > keys.lines.longest_block() {
            (self.narrowed(&keys, count), None)
        } else {
            let all = self.all_items(&keys);
            let least = self.in_order(&all, count);
            let precedes = |b: &mut Builder, at: &[Index], place: Index| {
                let pair = [b.item(&least, &all.lines.moved(at, place)), b.item(&all, at)];
                b.precedes(&pair[0], &pair[1])
            };
            let inverse = (count == length).then(|| self.count_leading(&shape, length - 1, &precedes));
            (least, inverse)
        };
        let order = self.define("order", &shape, Kind::Int, |b, at| {
            let position = b.origin_of(&least, at);
            b.within(position, (0, length as i64 - 1))
        });
        self.inverses.extend(inverse.map(|inverse| ((order, axis), inverse)));
        order
    }

    /// The elements of `x` at positions that are in range.
    pub fn arranged(&mut self, x: TensorId, order: TensorId, axis: usize) -> TensorId {
        let Some(&length) = self.shape(x).get(axis) else { return x };
        self.define("take", &self.shape(order), self.kind(x), |b, at| {
            let position = b.read(order, at);
            let place = b.place(position, length);
            b.read(x, &with_index(at, axis, place))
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

    /// Bounds on an integer tensor, from its type or from how it is made.
    fn range_of(&self, x: TensorId, depth: u32) -> Range {
        let of_type = if self.kind(x) == Kind::Bool { (0, 1) } else { self.dtype(x).int_range().unwrap_or(ANY) };
        let made = self.body(x).map_or(ANY, |body| self.range_of_term(body, depth));
        (of_type.0.max(made.0), of_type.1.min(made.1))
    }

    fn range_of_term(&self, term: TermId, depth: u32) -> Range {
        let terms = &self.program.terms;
        let of = |operand| self.range_of_term(operand, depth - 1);
        match &terms[term] {
            _ if depth == 0 || terms.kind(term) != Kind::Int => ANY,
            Term::Const(value) => (value.to_i64(), value.to_i64()),
            Term::Index(index) => index.range(),
            Term::Read(tensor, ..) => self.range_of(*tensor, depth - 1),
            Term::Map(Func::Cast(dtype), args) => {
                let (own, all) = (of(args[0]), dtype.int_range().unwrap_or(ANY));
                if all.0 <= own.0 && own.1 <= all.1 { own } else { all }
            }
            Term::Map(func @ (Func::Min | Func::Max | Func::Select), args) => {
                let (a, b) = (of(args[args.len() - 2]), of(args[args.len() - 1]));
                let low = if *func == Func::Max { a.0.max(b.0) } else { a.0.min(b.0) };
                (low, if *func == Func::Min { a.1.min(b.1) } else { a.1.max(b.1) })
            }
            _ => ANY,
        }
    }

    /// Each line's items in order, and then some padding. Keys that come in order skip the merging.
    pub(super) fn sorted(&mut self, keys: &Keys) -> Items {
        let (lines, all) = (&keys.lines, self.all_items(keys));
        let pairs = lines.of_length(lines.length() - 1).shape;
        let is_mixed = self.fold("mixed", &[], (Monoid::Max, Kind::Int), &pairs, |b, _, at| {
            let pair = [1, 0].map(|next| (keys.at)(b, &lines.moved(at, at[lines.axis].clone() + next)));
            let falls = b.map(Func::Lt, &pair);
            b.map(Func::Cast(DType::I64), &[falls])
        });
        let blocks = self.ranked(&all, all.lines.length());
        let merged = blocks.runs().fold(blocks.clone(), |runs, run| self.merged(&runs, run, Some(is_mixed)));
        let word = |(&as_given, &merged): (&TensorId, &TensorId)| {
            self.define("sorted", &all.lines.shape, Kind::Int, |b, at| {
                let (is_mixed, either) = (b.read(is_mixed, &[]), [as_given, merged].map(|own| b.read(own, at)));
                let is_in_order = b.with_int(Func::Le, is_mixed, 0);
                b.choose(is_in_order, either[0], either[1])
            })
        };
        Items { words: blocks.words.iter().zip(&merged.words).map(word).collect(), ..blocks.clone() }
    }

    fn all_items(&mut self, keys: &Keys) -> Items {
        self.items(keys, keys.lines.length(), &|b, at, place| {
            [(keys.at)(b, &keys.lines.moved(at, place.clone())), b.index(place)]
        })
    }

    /// Lines of `length` keys and positions, padded to what [`Self::in_order`] needs with items that come last.
    fn items(&mut self, keys: &Keys, length: u64, of: KeyAndPosition) -> Items {
        let Keys { range: (low, high), ref lines, .. } = *keys;
        let (block, merges) = blocks(&lines.of_length(length));
        let (padded, beyond) = (lines.of_length(block << merges), 2 * lines.length() as i64);
        let bits = (beyond as u64 + padded.length()).ilog2() + 1;
        let shift = (low.checked_mul(1 << bits).and(high.checked_mul(1 << bits))).map(|_| bits);
        let word = |number: usize| {
            self.define("items", &padded.shape, Kind::Int, |b, at| {
                let place = at[lines.axis].clone();
                let is_inside = b.test(-place.clone() + (length as i64 - 1));
                let (own, last) = (of(b, at, place.modulo(length as i64)), [b.int(high), b.index(place + beyond)]);
                let [key, position] = [0, 1].map(|part| b.choose(is_inside, own[part], last[part]));
                let Some(shift) = shift else { return [key, position][number] };
                let shifted = b.with_int(Func::Mul, key, 1 << shift);
                b.map(Func::Add, &[shifted, position])
            })
        };
        Items { words: (0..if shift.is_some() { 1 } else { 2 }).map(word).collect(), lines: padded, shift, block }
    }

    fn item(&mut self, items: &Items, at: &[Index]) -> Vec<TermId> {
        items.words.iter().map(|&word| self.read(word, at)).collect()
    }

    pub(super) fn key_of(&mut self, items: &Items, at: &[Index]) -> TermId {
        let word = self.read(items.words[0], at);
        items.shift.map_or(word, |shift| self.with_int(Func::Shr, word, shift.into()))
    }

    pub(super) fn origin_of(&mut self, items: &Items, at: &[Index]) -> TermId {
        let word = self.read(items.words[items.words.len() - 1], at);
        items.shift.map_or(word, |shift| self.with_int(Func::And, word, (1 << shift) - 1))
    }

    fn precedes(&mut self, a: &[TermId], b: &[TermId]) -> TermId {
        let is_below = self.map(Func::Lt, &[a[0], b[0]]);
        if a.len() == 1 {
            return is_below;
        }
        let (is_earlier, is_at_most) = (self.map(Func::Lt, &[a[1], b[1]]), self.map(Func::Le, &[a[0], b[0]]));
        self.choose(is_earlier, is_at_most, is_below)
    }

    /// At least the first `count` items of each line, in order.
    fn in_order(&mut self, items: &Items, count: u64) -> Items {
        let length = items.lines.length();
        let blocks = self.ranked(items, if items.block == length { count } else { length });
        items.runs().fold(blocks, |runs, run| self.merged(&runs, run, None))
    }

    /// The first `count` items, once each block is in order.
    fn ranked(&mut self, items: &Items, count: u64) -> Items {
        let (lines, block, sum) = (&items.lines, items.block, (Monoid::Sum, Kind::Int));
        let other = |at: &[Index], within: &[Index]| {
            lines.moved(at, at[lines.axis].floor_div(block as i64) * block as i64 + within[0].clone())
        };
        let ranks = self.fold("rank", &lines.shape, sum, &[block], |b, at, within| {
            let pair = [b.item(items, &other(at, within)), b.item(items, at)];
            let precedes = b.precedes(&pair[0], &pair[1]);
            b.map(Func::Cast(DType::I64), &[precedes])
        });
        let first = lines.of_length(count);
        let word = |&word: &TensorId| {
            self.fold("ranked", &first.shape, sum, &[block], |b, at, within| {
                let (rank, wanted) = (b.read(ranks, &other(at, within)), b.index(at[lines.axis].modulo(block as i64)));
                let (is_it, own, none) = (b.map(Func::Eq, &[rank, wanted]), b.read(word, &other(at, within)), b.int(0));
                b.choose(is_it, own, none)
            })
        };
        Items { words: items.words.iter().map(word).collect(), lines: first, ..*items }
    }

    /// Merges pairs of sorted runs. Each place finds by bisection how many of those before it are from the first run.
    /// Where `is_wanted` is 0 rather than 1, the result is arbitrary and takes no work.
    fn merged(&mut self, runs: &Items, run: i64, is_wanted: Option<TensorId>) -> Items {
        let lines = &runs.lines;
        // Whether the first run's item `taken` precedes the second's that would fill `places` with those before it.
        let heads = |b: &mut Builder, at: &[Index], taken: Index, places: Index| {
            let (start, other) = (at[lines.axis].floor_div(2 * run) * (2 * run), places - taken.clone());
            let pair = [taken.modulo(run), other.modulo(run) + run].map(|own| lines.moved(at, start.clone() + own));
            let pair = pair.map(|own| b.item(runs, &own));
            let (precedes, is_spent) = (b.precedes(&pair[0], &pair[1]), b.test(other - run));
            (b.map(Func::Or, &[precedes, is_spent]), pair)
        };
        let next = |b: &mut Builder, at: &[Index], zero: TermId, word: usize| {
            let places = at[lines.axis].modulo(2 * run);
            let taken = b.bisected(zero, run as u64, &|b, taken| {
                let both = [b.test(places.clone() - taken.clone() - 1), heads(b, at, taken, places.clone() - 1).0];
                b.map(Func::And, &both)
            });
            let taken = b.place(taken, (run as u64 + 1).next_power_of_two());
            let is_left = b.test(-taken.clone() + (run - 1));
            let (is_first, pair) = heads(b, at, taken, places);
            let is_next = b.map(Func::And, &[is_left, is_first]);
            b.choose(is_next, pair[0][word], pair[1][word])
        };
        let word = |word: usize| match is_wanted {
            None => self.define("merged", &lines.shape, Kind::Int, |b, at| {
                let zero = b.int(0);
                next(b, at, zero, word)
            }),
            // Only a loop can be skipped. This one takes its first step or none, and all the work depends on that step.
            Some(is_wanted) => self.fold("merged", &lines.shape, (Monoid::Max, Kind::Int), &[2], |b, at, step| {
                let pair = [b.index(step[0].clone()), b.read(is_wanted, &[])];
                let (is_taken, item, none) = (b.map(Func::Lt, &pair), next(b, at, pair[0], word), b.int(i64::MIN));
                b.choose(is_taken, item, none)
            }),
        };
        Items { words: (0..runs.words.len()).map(word).collect(), ..runs.clone() }
    }

    /// The `count` least items lie in the `count` chunks whose own least ones are least. So chunks are divided again and
    /// again, only those are kept, and the line is read whole only once.
    fn narrowed(&mut self, keys: &Keys, count: u64) -> Items {
        let (lines, length) = (&keys.lines, keys.lines.length());
        // As few rounds as leave candidates that one block holds, or else two.
        let longest = lines.longest_block().max(4 * count.min(BLOCKS.1 / 4));
        let fan_of = |rounds: u32| {
            (1..).map(|bits| 1u64 << bits).find(|fan| fan.saturating_pow(rounds) >= length.div_ceil(count))
        };
        let fitting = (2..=length.ilog2()).filter_map(fan_of).find(|&fan| fan > 2 && count * fan <= longest);
        let fan = fitting.or(fan_of(2)).unwrap_or(length);
        let wider = |&span: &u64| (length.div_ceil(span) > count * fan).then_some(span * fan);
        let spans = Vec::from_iter(std::iter::successors(Some(1), wider));

        let stored = spans.iter().copied().find(|&span| span >= STORED_CHUNK).unwrap_or(spans[spans.len() - 1]);
        let chunks = lines.of_length(length.div_ceil(stored));
        let minima = self.minima(keys, stored, &chunks, None);
        let of_chunks = Keys { at: &|b, at| b.read(minima, at), lines: chunks, ..*keys };
        let mut best: Option<Items> = None;
        for &span in spans.iter().rev() {
            let number = |b: &mut Builder, at: &[Index]| {
                let place = &at[lines.axis];
                let Some(best) = &best else { return b.index(place.clone()) };
                let parent = b.origin_of(best, &lines.moved(at, place.floor_div(fan as i64)));
                let parts = [b.with_int(Func::Mul, parent, fan as i64), b.index(place.modulo(fan as i64))];
                b.map(Func::Add, &parts)
            };
            let candidates = lines.of_length(if best.is_some() { count * fan } else { length.div_ceil(span) });
            let (below, each) = if span < stored { (keys, span) } else { (&of_chunks, span / stored) };
            let least = self.minima(below, each, &candidates, best.is_some().then_some(&number));
            let items = self.items(keys, candidates.length(), &|b, at, place| {
                let at = lines.moved(at, place);
                [b.read(least, &at), number(b, &at)]
            });
            best = Some(self.in_order(&items, count));
        }
        best.expect("there is a span")
    }

    /// The least key of each chunk, or of those with these numbers. Beyond a line's end, keys are the greatest.
    fn minima(&mut self, keys: &Keys, chunk: u64, results: &Lines, number: Option<Element>) -> TensorId {
        let (lines, length) = (&keys.lines, keys.lines.length() as i64);
        self.fold("least", &results.shape, (Monoid::Min, Kind::Int), &[chunk], |b, at, within| {
            let chunks = keys.lines.length().div_ceil(chunk);
            let (exists, own) = match number.map(|number| number(b, at)) {
                Some(number) => (Some(b.with_int(Func::Lt, number, chunks as i64)), b.place(number, chunks)),
                None => (None, at[lines.axis].clone()),
            };
            let (position, last) = (own * chunk as i64 + within[0].clone(), b.int(keys.range.1));
            let is_inside = b.test(-position.clone() + (length - 1));
            let key = (keys.at)(b, &lines.moved(at, position.modulo(length)));
            exists.into_iter().chain([is_inside]).fold(key, |key, test| b.choose(test, key, last))
        })
    }

    /// For each element of `shape`, at how many of `length` positions a test holds. Those must come first.
    pub(super) fn count_leading(
        &mut self,
        shape: &[u64],
        length: u64,
        holds: &dyn Fn(&mut Builder, &[Index], Index) -> TermId,
    ) -> TensorId {
        self.define("count", shape, Kind::Int, |b, at| {
            let zero = b.int(0);
            b.bisected(zero, length, &|b, place| holds(b, at, place))
        })
    }

    fn bisected(&mut self, zero: TermId, length: u64, holds: &dyn Fn(&mut Builder, Index) -> TermId) -> TermId {
        // The count is one of so many numbers from `known` on.
        let (mut known, mut open) = (zero, length + 1);
        while let half @ 1.. = open / 2 {
            let place = self.place(known, (length + 2 - open).next_power_of_two().max(2)) + (half as i64 - 1);
            let passes = holds(self, place.modulo(length as i64));
            let more = self.with_int(Func::Add, known, half as i64);
            (known, open) = (self.choose(passes, more, known), open - half);
        }
        known
    }

    /// An integer as an index below `extent`. One that is not becomes some other, by a mask if that serves.
    pub(super) fn place(&mut self, position: TermId, extent: u64) -> Index {
        let last = extent as i64 - 1;
        let kept = match extent.is_power_of_two() {
            true => self.with_int(Func::And, position, last),
            false => self.within(position, (0, last)),
        };
        self.program.terms.as_constant(kept).map_or(Atom::Data(kept, extent).into(), |at| at.to_i64().into())
    }

    pub(super) fn within(&mut self, value: TermId, (low, high): Range) -> TermId {
        let raised = self.with_int(Func::Max, value, low);
        self.with_int(Func::Min, raised, high)
    }

    pub(super) fn int(&mut self, value: i64) -> TermId {
        self.constant(Scalar::Int(value))
    }

    pub(super) fn with_int(&mut self, func: Func, term: TermId, value: i64) -> TermId {
        let value = self.int(value);
        self.map(func, &[term, value])
    }
}

/// The length of the blocks that lines are ranked in, and how many times those are merged in pairs.
fn blocks(lines: &Lines) -> (u64, u32) {
    let (length, elements) = (lines.length(), lines.count().saturating_mul(lines.length().next_power_of_two()));
    let longest = (COMPARISONS / elements).next_power_of_two().clamp(BLOCKS.0, BLOCKS.1);
    let merges = length.div_ceil(longest).next_power_of_two().ilog2();
    // A line that is ranked whole needs only those of its items placed that are wanted.
    if merges <= 2 && length <= BLOCKS.1 { (length, 0) } else { (length.div_ceil(1 << merges), merges) }
}
