//! Operators over spatial axes.

use super::Call;
use super::tensor::{Tensor, copied};
use crate::window::{Border, Interpolation, Pooling, Side, Windowed};
use superopt_ir::error::Result;
use superopt_ir::scalar::{Func, Monoid, Scalar};

/// Calls `visit` with each way to take one item of every list, in row-major order.
fn combinations<T: Copy>(lists: &[Vec<T>], taken: &mut Vec<T>, visit: &mut impl FnMut(&[T])) {
    let Some(list) = lists.get(taken.len()) else { return visit(taken) };
    for &item in list {
        taken.push(item);
        combinations(lists, taken, visit);
        taken.pop();
    }
}

/// The position that a window's tap meets, counted from the input's first.
fn met(side: Side, window: u64, tap: u64) -> i64 {
    (window * side.stride + tap * side.dilation) as i64 - side.padding as i64
}

fn inside(position: i64, extent: u64) -> Option<u64> {
    u64::try_from(position).ok().filter(|&position| position < extent)
}

impl Call<'_> {
    pub fn windowed(&self, op: &Windowed) -> Result<Tensor> {
        let x = &self.operands[0];
        let first = x.shape.len() - op.rank();
        let extents = &x.shape[first..];
        self.each(|at| {
            let (axes, place) = (0..op.rank(), &at[first..]);
            match op {
                Windowed::Conv { sides, groups } => self.convolved(at, *groups, false, |axis, tap| {
                    Some(inside(met(sides[axis], place[axis], tap), extents[axis]))
                }),
                Windowed::ConvTranspose { sides, groups, .. } => self.convolved(at, *groups, true, |axis, tap| {
                    let Side { stride, padding, dilation } = sides[axis];
                    let start = (place[axis] + padding).checked_sub(tap * dilation)?;
                    (start.is_multiple_of(stride) && start / stride < extents[axis]).then_some(Some(start / stride))
                }),
                Windowed::Pool { pooling, kernel, sides, count_include_pad, .. } => {
                    let window = |axis: usize| (0..kernel[axis]).map(move |tap| met(sides[axis], place[axis], tap));
                    let counted = |axis: usize| {
                        let margin = if *count_include_pad { sides[axis].padding } else { 0 };
                        window(axis).filter_map(|own| inside(own + margin as i64, extents[axis] + 2 * margin)).count()
                    };
                    let cells = |axis: usize| window(axis).filter_map(|own| inside(own, extents[axis])).collect();
                    self.pooled(at, *pooling, &Vec::from_iter(axes.clone().map(cells)), axes.map(counted).product())
                }
                Windowed::AdaptivePool { pooling, size } => {
                    let start = |axis: usize| place[axis] * extents[axis] / size[axis];
                    let end = |axis: usize| ((place[axis] + 1) * extents[axis]).div_ceil(size[axis]);
                    let cells = Vec::from_iter(axes.map(|axis| Vec::from_iter(start(axis)..end(axis))));
                    self.pooled(at, *pooling, &cells, cells.iter().map(Vec::len).product())
                }
                Windowed::Resize { interpolation: Interpolation::Nearest, size, .. } => {
                    self.cell(at, axes.map(|axis| place[axis] * extents[axis] / size[axis]))
                }
                Windowed::Resize { size, align_corners, .. } => {
                    let neighbours = |axis: usize| {
                        let (from, to, own) = (extents[axis] as f64, size[axis] as f64, place[axis] as f64);
                        let exact = match align_corners {
                            true => own * (from - 1.0) / (to - 1.0).max(1.0),
                            false => ((own + 0.5) * from / to - 0.5).max(0.0),
                        };
                        vec![
                            (exact as u64, 1.0 - exact.fract()),
                            ((exact as u64 + 1).min(extents[axis] - 1), exact.fract()),
                        ]
                    };
                    let mut sum = 0.0;
                    combinations(&Vec::from_iter(axes.map(neighbours)), &mut Vec::new(), &mut |corner| {
                        let weight: f64 = corner.iter().map(|(_, weight)| weight).product();
                        sum += weight * self.cell(at, corner.iter().map(|(position, _)| *position)).to_f64();
                    });
                    Scalar::real(sum)
                }
            }
        })
    }

    /// The input's element at `at`, with other spatial positions.
    fn cell(&self, at: &[u64], place: impl ExactSizeIterator<Item = u64>) -> Scalar {
        let source = &mut copied(at)[..at.len()];
        source[at.len() - place.len()..].iter_mut().zip(place).for_each(|(slot, position)| *slot = position);
        self.operands[0].at(source)
    }

    fn pooled(&self, at: &[u64], pooling: Pooling, cells: &[Vec<u64>], count: usize) -> Scalar {
        let monoid = if pooling == Pooling::Max { Monoid::Max } else { Monoid::Sum };
        let mut total = monoid.identity(self.operands[0].kind);
        combinations(cells, &mut Vec::new(), &mut |place| {
            total = monoid.func().apply(&[total, self.cell(at, place.iter().copied())]);
        });
        if pooling == Pooling::Max { total } else { Scalar::real(total.to_f64() / count as f64) }
    }

    /// `meets` gives the position that a tap meets along an axis: none if it meets nothing, and an empty one for padding.
    fn convolved(
        &self,
        at: &[u64],
        groups: u64,
        is_transposed: bool,
        meets: impl Fn(usize, u64) -> Option<Option<u64>>,
    ) -> Scalar {
        let (x, w) = (&self.operands[0], &self.operands[1]);
        let channel_axis = at.len() + 1 - w.shape.len();
        let (filter, zero) = (at[channel_axis], Monoid::Sum.identity(w.kind));
        let (depth, width) = (x.shape[channel_axis] / groups, self.result.shape[channel_axis] / groups);
        let taps =
            |(axis, &kernel): (usize, &u64)| (0..kernel).filter_map(|tap| Some((tap, meets(axis, tap)?))).collect();
        let taps: Vec<Vec<_>> = w.shape[2..].iter().enumerate().map(taps).collect();
        let (mut sum, mut taken) = (self.operands.get(2).map_or(zero, |bias| bias.get(filter)), Vec::new());
        for own in 0..depth {
            let mut source = copied(at);
            source[channel_axis] = filter / width * depth + own;
            let mut weight =
                copied(&if is_transposed { [source[channel_axis], filter % width] } else { [filter, own] });
            combinations(&taps, &mut taken, &mut |cell| {
                weight[2..].iter_mut().zip(cell).for_each(|(slot, (tap, _))| *slot = *tap);
                let value = match cell.iter().all(|(_, position)| position.is_some()) {
                    true => self.cell(&source[..at.len()], cell.iter().map(|(_, position)| position.unwrap_or(0))),
                    false => zero,
                };
                sum = Func::Add.apply(&[sum, Func::Mul.apply(&[value, w.at(&weight[..w.shape.len()])])]);
            });
        }
        sum
    }

    pub fn extend(&self, pads: &[[i64; 2]], border: Border) -> Result<Tensor> {
        let x = &self.operands[0];
        self.each(|at| {
            let source = &mut copied(at)[..at.len()];
            for ((index, [before, _]), &extent) in source.iter_mut().zip(pads).zip(&x.shape) {
                let (position, last) = (*index as i64 - before, extent as i64 - 1);
                *index = match border {
                    Border::Reflect => last - (last - position.abs()).abs(),
                    Border::Replicate => position.clamp(0, last),
                    Border::Circular => position.rem_euclid(last + 1),
                } as u64;
            }
            x.at(source)
        })
    }

    /// Each set of elements that shares statistics is one group of channels of an image, or one channel of all images.
    pub fn channel_norm(&self, groups: Option<u64>, eps: f64) -> Result<Tensor> {
        let x = &self.operands[0];
        let (channels, area) = (x.shape[1], x.shape[2..].iter().product::<u64>());
        let set =
            |image: u64, channel: u64| groups.map_or(channel, |all| image * all + channel / (channels / all)) as usize;
        let mut members = vec![Vec::new(); set(x.shape[0] - 1, channels - 1) + 1];
        for (offset, value) in (0..).zip(x.values()) {
            members[set(offset / area / channels, offset / area % channels)].push(value.to_f64());
        }
        let moments = |values: &Vec<f64>| {
            let mean = values.iter().sum::<f64>() / values.len() as f64;
            [mean, values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64]
        };
        let moments = Vec::from_iter(members.iter().map(moments));
        self.each(|at| {
            let given =
                |operand: usize, default| self.operands.get(operand).map_or(default, |own| own.at(&at[1..2]).to_f64());
            let [mean, variance] = moments[set(at[0], at[1])];
            let normal = (x.at(at).to_f64() - given(3, mean)) / (given(4, variance) + eps).sqrt();
            Scalar::real(normal * given(1, 1.0) + given(2, 0.0))
        })
    }
}
