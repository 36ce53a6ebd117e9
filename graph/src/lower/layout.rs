//! Operators that move elements: by index arithmetic, or by indices that are data.

use super::builder::{Builder, with_index};
use rustc_hash::FxHashSet;
use std::cmp::Ordering;
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::normalise::inline_all;
use superopt_ir::program::Program;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{TensorId, TermId};

/// The most tensors that one definition joins. A kernel's arguments have room for 4,088.
const MOST_JOINED: usize = 4080;
/// In definitions and in terms, of a formula for positions.
const DEEPEST_FORMULA: usize = 24;
const LARGEST_FORMULA: usize = 64;

impl Builder {
    pub fn reshape(&mut self, x: TensorId, shape: &[u64]) -> TensorId {
        let source = self.shape(x);
        self.view(x, shape, |at| Index::flatten(at, shape).unflatten(&source))
    }

    pub fn transpose(&mut self, x: TensorId, perm: &[usize], shape: &[u64]) -> TensorId {
        self.view(x, shape, |at| {
            let mut source = at.to_vec();
            perm.iter().zip(at).for_each(|(&axis, index)| source[axis] = index.clone());
            source
        })
    }

    pub fn slice(&mut self, x: TensorId, axis: usize, start: u64, step: u64, shape: &[u64]) -> TensorId {
        self.view(x, shape, |at| with_index(at, axis, at[axis].clone() * step as i64 + start as i64))
    }

    /// The last of the `(start, value)` pairs that starts at or before `position`, by bisection.
    fn segment_at(&mut self, position: &Index, segments: &[(i64, TermId)]) -> TermId {
        if let [(_, only)] = segments {
            return *only;
        }
        let (early, late) = segments.split_at(segments.len() / 2);
        let is_late = self.test(position.clone() - late[0].0);
        let (early, late) = (self.segment_at(position, early), self.segment_at(position, late));
        self.choose(is_late, late, early)
    }

    pub fn concat(&mut self, tensors: &[TensorId], axis: usize, shape: &[u64]) -> TensorId {
        if tensors.iter().collect::<FxHashSet<_>>().len() > MOST_JOINED {
            let join = |some: &[TensorId]| {
                let mut shape = shape.to_vec();
                shape[axis] = some.iter().map(|&tensor| self.shape(tensor)[axis]).sum();
                self.concat(some, axis, &shape)
            };
            let joined: Vec<TensorId> = tensors.chunks(MOST_JOINED).map(join).collect();
            return self.concat(&joined, axis, shape);
        }
        self.define("concat", shape, self.kind(tensors[0]), |b, at| {
            let (mut start, mut segments) = (0, Vec::new());
            for &tensor in tensors {
                let length = b.shape(tensor)[axis] as i64;
                if length > 0 {
                    segments.push((
                        start,
                        b.read(tensor, &with_index(at, axis, (at[axis].clone() - start).modulo(length))),
                    ));
                }
                start += length;
            }
            b.segment_at(&at[axis], &segments)
        })
    }

    pub fn pad(&mut self, x: TensorId, pads: &[[i64; 2]], value: Scalar) -> TensorId {
        let source = self.shape(x);
        let padded = |(extent, [before, after]): (&u64, &[i64; 2])| (*extent as i64 + before + after) as u64;
        let shape: Vec<u64> = source.iter().zip(pads).map(padded).collect();
        self.define("pad", &shape, self.kind(x), |b, at| {
            let (mut inside, mut place) = (b.constant(Scalar::Bool(!source.contains(&0))), Vec::new());
            for ((index, &extent), [before, _]) in at.iter().zip(&source).zip(pads) {
                let (index, extent) = (index.clone() - *before, extent.max(1) as i64);
                place.push(index.modulo(extent));
                for margin in [index.clone(), -index + (extent - 1)] {
                    let holds = b.test(margin);
                    inside = b.map(Func::And, &[inside, holds]);
                }
            }
            let (element, value) = (b.read(x, &place), b.constant(value));
            b.choose(inside, element, value)
        })
    }

    /// The bytes of each row, which come least significant first, as elements of `dtype`.
    pub fn bitcast(&mut self, x: TensorId, dtype: DType, shape: &[u64]) -> TensorId {
        let (from, last) = (self.dtype(x), shape.len().saturating_sub(1));
        let x = self.arithmetic(x);
        let (old, new) = (i64::from(from.bits()), i64::from(dtype.bits()));
        self.define("bits", shape, dtype.kind(), |b, at| {
            let bits_at = |b: &mut Builder, place: &[Index]| {
                let value = b.read(x, place);
                if b.is_real(x) { b.map(Func::Bits(from), &[value]) } else { value }
            };
            let bits = match old.cmp(&new) {
                Ordering::Equal => bits_at(b, at),
                Ordering::Greater => {
                    let whole = bits_at(b, &with_index(at, last, at[last].floor_div(old / new)));
                    let shift = b.index(at[last].modulo(old / new) * new);
                    b.map(Func::Shr, &[whole, shift])
                }
                Ordering::Less => (0..new / old).fold(b.int(0), |done, part| {
                    let own = bits_at(b, &with_index(at, last, at[last].clone() * (new / old) + part));
                    let unsigned = b.with_int(Func::And, own, (1 << old) - 1);
                    let placed = b.with_int(Func::Shl, unsigned, part * old);
                    b.map(Func::Or, &[done, placed])
                }),
            };
            b.map(if dtype.kind() == Kind::Real { Func::FromBits(dtype) } else { Func::Cast(dtype) }, &[bits])
        })
    }

    pub fn iota(&mut self, shape: &[u64], dtype: DType) -> TensorId {
        let positions = self.define("iota", shape, Kind::Int, |b, at| b.index(at[0].clone()));
        self.cast(positions, dtype)
    }

    pub fn literal(&mut self, array: &Array) -> TensorId {
        self.define("literal", &array.shape, array.dtype.kind(), |b, at| {
            let mut runs: Vec<(i64, TermId)> = (0..).zip(array.values().map(|value| b.constant(value))).collect();
            runs.dedup_by_key(|(_, value)| *value);
            b.segment_at(&Index::flatten(at, &array.shape), &runs)
        })
    }

    /// The element of `x` at the indices that `place` makes of `position`, or `otherwise` unless `0 <= position < extent`.
    pub(super) fn read_if_inside(
        &mut self,
        x: TensorId,
        (position, extent): (TermId, u64),
        place: impl FnOnce(Index) -> Vec<Index>,
        otherwise: TermId,
    ) -> TermId {
        if extent == 0 {
            return otherwise;
        }
        let (first, last) = (self.zero(Kind::Int), self.constant(Scalar::Int(extent as i64 - 1)));
        let raised = self.map(Func::Max, &[position, first]);
        let clamped = self.map(Func::Min, &[raised, last]);
        let inside = self.map(Func::Eq, &[clamped, position]);
        let known = self.program.terms.as_constant(clamped);
        let element = self.read(x, &place(known.map_or(Atom::Data(clamped, extent).into(), |at| at.to_i64().into())));
        self.choose(inside, element, otherwise)
    }

    /// As `read_if_inside`, with a negative position counting from the end and 0 outside.
    fn look_up(
        &mut self,
        x: TensorId,
        axis: usize,
        position: TermId,
        place: impl FnOnce(Index) -> Vec<Index>,
    ) -> TermId {
        let extent = self.shape(x)[axis];
        let (first, length) = (self.zero(Kind::Int), self.constant(Scalar::Int(extent as i64)));
        let (is_negative, from_end) =
            (self.map(Func::Lt, &[position, first]), self.map(Func::Add, &[position, length]));
        let (position, zero) = (self.choose(is_negative, from_end, position), self.zero(self.kind(x)));
        self.read_if_inside(x, (position, extent), place, zero)
    }

    pub fn gather(&mut self, x: TensorId, index: TensorId, axis: usize, shape: &[u64]) -> TensorId {
        let after = axis + self.shape(index).len();
        self.define("gather", shape, self.kind(x), |b, at| {
            let position = b.read(index, &at[axis..after]);
            b.look_up(x, axis, position, |row| [&at[..axis], &[row], &at[after..]].concat())
        })
    }

    /// A gather is only a view if its positions are index arithmetic, and certain to be in range.
    pub fn gather_by_formula(&mut self, x: TensorId, index: TensorId, axis: usize, shape: &[u64]) -> Option<TensorId> {
        let after = axis + self.shape(index).len();
        let at = Vec::from_iter(Axis::of_shape(shape).into_iter().map(Index::from));
        let mut position = self.read(index, &at[axis..after]);
        let Program { terms, definitions, inputs, .. } = &mut self.program;
        for _ in 0..DEEPEST_FORMULA {
            let parts = terms.reachable([position]);
            let is_plain = |&part: &TermId| terms.kind(part) == Kind::Int && terms[part].binder().is_none();
            if parts.len() > LARGEST_FORMULA || !parts.iter().all(is_plain) || terms.is_bulky(&parts) {
                return None;
            }
            position =
                inline_all(terms, position, |tensor| definitions.get((tensor.0 as usize).checked_sub(inputs.len())?));
        }
        let row = terms.as_index(position).filter(|_| terms[position].operands().is_empty())?;
        (row.range().0 >= 0 && row.range().1 < self.shape(x)[axis] as i64)
            .then(|| self.view(x, shape, |at| [&at[..axis], &[row], &at[after..]].concat()))
    }

    pub fn take_along(&mut self, x: TensorId, index: TensorId, axis: usize) -> TensorId {
        self.define("take", &self.shape(index), self.kind(x), |b, at| {
            let position = b.read(index, at);
            b.look_up(x, axis, position, |row| with_index(at, axis, row))
        })
    }
}
