//! Operators over spatial axes.

use super::builder::{Builder, with_index};
use crate::infer::with_extent;
use crate::op::Binary;
use crate::window::{Border, Interpolation, Pooling, Side, Windowed};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{TensorId, TermId};

/// The indices into the padded input of a window's cell.
fn cell(front: &[Index], at: &[Index], within: &[Index], sides: &[Side]) -> Vec<Index> {
    let along = at[front.len()..].iter().zip(within).zip(sides);
    let place = along.map(|((at, tap), side)| at.clone() * side.stride as i64 + tap.clone() * side.dilation as i64);
    front.iter().cloned().chain(place).collect()
}

/// Amounts for the last axes of a tensor, as amounts for all.
pub(super) fn spatial(rank: usize, pads: impl ExactSizeIterator<Item = [i64; 2]>) -> Vec<[i64; 2]> {
    vec![[0, 0]; rank - pads.len()].into_iter().chain(pads).collect()
}

fn monoid_of(pooling: Pooling) -> Monoid {
    if pooling == Pooling::Max { Monoid::Max } else { Monoid::Sum }
}

impl Builder {
    pub fn windowed(&mut self, op: &Windowed, operands: &[TensorId], shape: &[u64]) -> TensorId {
        let (x, first) = (operands[0], shape.len() - op.rank());
        match op {
            Windowed::Conv { sides, groups } => {
                let product = self.conv([x, operands[1]], self.dtype(x), sides, *groups, shape);
                operands.get(2).map_or(product, |&bias| self.biased(product, bias, sides.len()))
            }
            Windowed::ConvTranspose { sides, groups, .. } => self.conv_transpose(operands, sides, *groups, shape),
            Windowed::Pool { pooling, kernel, sides, count_include_pad, .. } => {
                self.pool(*pooling, x, (kernel, sides), *count_include_pad, shape)
            }
            Windowed::AdaptivePool { pooling, .. } => self.adaptive_pool(*pooling, x, first, shape),
            Windowed::Resize { interpolation: Interpolation::Nearest, .. } => {
                let source = self.shape(x);
                let scaled =
                    |(axis, at): (usize, &Index)| (at.clone() * source[axis] as i64).floor_div(shape[axis] as i64);
                self.view(x, shape, |at| at.iter().enumerate().map(scaled).collect())
            }
            Windowed::Resize { align_corners, .. } => {
                (first..shape.len()).fold(x, |x, axis| self.interpolate(x, axis, shape[axis], *align_corners))
            }
        }
    }

    /// With a value added for each channel, which so many spatial axes follow.
    pub fn biased(&mut self, product: TensorId, bias: TensorId, rank: usize) -> TensorId {
        let bias = self.reshape(bias, &[self.shape(bias), vec![1; rank]].concat());
        self.binary(Binary::Add, product, bias)
    }

    /// With its padding, and with whatever more the last windows of a result of this shape reach over.
    fn bordered(&mut self, x: TensorId, (kernel, sides): (&[u64], &[Side]), shape: &[u64], value: Scalar) -> TensorId {
        let (source, first) = (self.shape(x), shape.len() - sides.len());
        let pads = sides.iter().enumerate().map(|(at, side)| {
            let reach = shape[first + at].saturating_sub(1) * side.stride + side.span(kernel[at]);
            [side.padding, side.padding.max(reach.saturating_sub(side.padding + source[first + at]))]
                .map(|own| own as i64)
        });
        self.pad(x, &spatial(shape.len(), pads), value)
    }

    pub fn conv(
        &mut self,
        [x, w]: [TensorId; 2],
        dtype: DType,
        sides: &[Side],
        groups: u64,
        shape: &[u64],
    ) -> TensorId {
        let (weights, channel_axis) = (self.shape(w), shape.len() - sides.len() - 1);
        let x = self.bordered(x, (&weights[2..], sides), shape, Scalar::Int(0).cast(dtype));
        self.contract(("product", shape), ([x, w], dtype), &weights[1..], |at, k| {
            let filter = &at[channel_axis];
            let channel = filter.floor_div((weights[0] / groups) as i64) * weights[1] as i64 + k[0].clone();
            let front = [&at[..channel_axis], &[channel]].concat();
            [cell(&front, at, &k[1..], sides), [std::slice::from_ref(filter), k].concat()]
        })
    }

    fn pool(
        &mut self,
        pooling: Pooling,
        x: TensorId,
        (kernel, sides): (&[u64], &[Side]),
        count_include_pad: bool,
        shape: &[u64],
    ) -> TensorId {
        let (monoid, kind, source, first) =
            (monoid_of(pooling), self.kind(x), self.shape(x), shape.len() - sides.len());
        let x = self.bordered(x, (kernel, sides), shape, monoid.identity(kind));
        let total = self.fold(&monoid.to_string(), shape, (monoid, kind), kernel, |b, at, within| {
            b.read(x, &cell(&at[..first], at, within, sides))
        });
        if pooling == Pooling::Max {
            return total;
        }
        // How many cells count at a position along an axis: the taps from the first inside up to the last.
        let counted = |b: &mut Builder, axis: usize, at: &Index| {
            let (side, taps) = (sides[axis], kernel[axis] as i64);
            let margin = if count_include_pad { 0 } else { side.padding as i64 };
            let (start, step) = (at.clone() * side.stride as i64, side.dilation as i64);
            let last = (source[first + axis] + 2 * side.padding) as i64 - margin - 1;
            let low = b.clamped((-start.clone() + (margin + step - 1)).floor_div(step), 0, taps);
            let high = b.clamped((-start + last).floor_div(step) + 1, 0, taps);
            b.map(Func::Sub, &[high, low])
        };
        self.averaged(total, first, counted)
    }

    fn adaptive_pool(&mut self, pooling: Pooling, x: TensorId, first: usize, shape: &[u64]) -> TensorId {
        let (monoid, kind, source) = (monoid_of(pooling), self.kind(x), self.shape(x));
        let range = |axis: usize, at: &Index| {
            let (from, to) = (source[first + axis] as i64, shape[first + axis] as i64);
            [(at.clone() * from).floor_div(to), (at.clone() * from + (from + to - 1)).floor_div(to)]
        };
        let longest =
            |(&from, &to): (&u64, &u64)| (0..to).map(|at| ((at + 1) * from).div_ceil(to) - at * from / to).max();
        let over = Vec::from_iter(source.iter().zip(shape).skip(first).filter_map(longest));
        let total = self.fold(&monoid.to_string(), shape, (monoid, kind), &over, |b, at, within| {
            let (mut inside, mut place) = (b.constant(Scalar::Bool(true)), at[..first].to_vec());
            for (axis, tap) in within.iter().enumerate() {
                let [start, end] = range(axis, &at[first + axis]);
                let holds = b.test(end - start.clone() - tap.clone() - 1);
                inside = b.map(Func::And, &[inside, holds]);
                place.push((start + tap.clone()).modulo(source[first + axis] as i64));
            }
            let (value, identity) = (b.read(x, &place), b.constant(monoid.identity(kind)));
            b.choose(inside, value, identity)
        });
        if pooling == Pooling::Max {
            return total;
        }
        self.averaged(total, first, |b, axis, at| {
            let [start, end] = range(axis, at);
            b.index(end - start)
        })
    }

    /// Sums over the product of what `counted` gives for their position along each spatial axis.
    fn averaged(
        &mut self,
        sums: TensorId,
        first: usize,
        counted: impl Fn(&mut Self, usize, &Index) -> TermId,
    ) -> TensorId {
        let shape = self.shape(sums);
        let count = |b: &mut Builder, at: &[Index]| {
            at.iter().enumerate().fold(b.constant(Scalar::Int(1)), |done, (axis, at)| {
                let own = counted(b, axis, at);
                b.map(Func::Mul, &[done, own])
            })
        };
        let axes = Axis::of_shape(&shape[first..]).into_iter().map(Index::from);
        let everywhere = count(self, &Vec::from_iter(axes));
        if let Some(count) = self.program.terms.as_constant(everywhere) {
            return self.share(sums, count.to_i64() as u64);
        }
        let counts = self.define("count", &shape[first..], Kind::Int, count);
        let counts = self.cast(counts, DType::F32);
        self.binary(Binary::Div, sums, counts)
    }

    /// An index held to `low..=high`.
    fn clamped(&mut self, index: Index, low: i64, high: i64) -> TermId {
        let (least, most) = index.range();
        if most <= low || least >= high {
            return self.constant(Scalar::Int(least.clamp(low, high)));
        }
        let bounds = [(Func::Max, low, least < low), (Func::Min, high, most > high)];
        bounds.into_iter().filter(|(.., binds)| *binds).fold(self.index(index), |value, (func, bound, _)| {
            let bound = self.constant(Scalar::Int(bound));
            self.map(func, &[value, bound])
        })
    }

    /// The index that an integer term in `0..extent` is.
    fn position(&mut self, term: TermId, extent: u64) -> Index {
        self.program.terms.as_index(term).unwrap_or_else(|| Atom::Data(term, extent).into())
    }

    /// The source of a position is a fraction, so its two neighbours and their weights are exact.
    fn interpolate(&mut self, x: TensorId, axis: usize, size: u64, align_corners: bool) -> TensorId {
        let source = self.shape(x);
        let (from, to) = (source[axis] as i64, size as i64);
        self.define("linear", &with_extent(&source, axis, size), Kind::Real, |b, at| {
            let (above, below) = match align_corners {
                true => (at[axis].clone() * (from - 1), (to - 1).max(1)),
                false => (at[axis].clone() * (2 * from) + (from - to), 2 * to),
            };
            let shares = [-above.modulo(below) + below, above.modulo(below)];
            let parts = [0, 1].map(|side| {
                let neighbour = b.clamped(above.floor_div(below) + side as i64, 0, from - 1);
                let place = with_index(at, axis, b.position(neighbour, source[axis]));
                let (share, unit) = (b.index(shares[side].clone()), b.constant(Scalar::real(1.0 / below as f64)));
                let share = b.map(Func::Cast(DType::F32), &[share]);
                let (weight, value) = (b.map(Func::Mul, &[share, unit]), b.read(x, &place));
                b.map(Func::Mul, &[weight, value])
            });
            b.map(Func::Add, &parts)
        })
    }

    pub fn extend(&mut self, x: TensorId, pads: &[[i64; 2]], border: Border, shape: &[u64]) -> TensorId {
        let source = self.shape(x);
        self.define("pad", shape, self.kind(x), |b, at| {
            let along = |((at, pad), &extent): ((&Index, &[i64; 2]), &u64)| {
                let (position, last) = (at.clone() - pad[0], extent as i64 - 1);
                let term = match border {
                    _ if *pad == [0, 0] || border == Border::Circular => return position.modulo(last + 1),
                    Border::Replicate => b.clamped(position, 0, last),
                    _ => {
                        let [own, mirrored] = [position.clone(), -position + 2 * last].map(|index| b.index(index));
                        let (own, first, last) = (b.map(Func::Abs, &[own]), b.zero(Kind::Int), b.index(last.into()));
                        // The clamp changes nothing, and shows that the read is in range.
                        let reflected = b.map(Func::Min, &[own, mirrored]);
                        let raised = b.map(Func::Max, &[reflected, first]);
                        b.map(Func::Min, &[raised, last])
                    }
                };
                b.position(term, extent)
            };
            let place = Vec::from_iter(at.iter().zip(pads).zip(&source).map(along));
            b.read(x, &place)
        })
    }
}
