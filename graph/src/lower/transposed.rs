//! A transposed convolution as a dense one, whose channels are the results that lie between two inputs.
//!
//! A result's remainder by the stride, its phase, picks its taps. So no tap multiplies a zero between two inputs.

use super::builder::Builder;
use super::window::spatial;
use crate::window::Side;
use superopt_ir::index::{Index, gcd};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{TensorId, TermId};

/// One spatial axis.
#[derive(Clone, Copy)]
struct Phases {
    kernel: u64,
    padding: u64,
    /// Inputs reach only results that are so far apart. The stride and the dilation count those.
    gap: u64,
    stride: u64,
    dilation: u64,
    /// How many inputs reach a result, and how far apart they are.
    taps: u64,
    step: u64,
    /// The dense positions that the result needs.
    first: u64,
    count: u64,
}

impl Phases {
    fn new(side: Side, kernel: u64, extent: u64) -> Phases {
        let gap = gcd(side.stride as i64, side.dilation as i64) as u64;
        let (stride, dilation) = (side.stride / gap, side.dilation / gap);
        let (taps, step) = if stride == 1 { (kernel, dilation) } else { (side.span(kernel).div_ceil(side.stride), 1) };
        let (padding, first) = (side.padding, side.padding / side.stride);
        let count = (padding + extent).div_ceil(side.stride) - first;
        Phases { kernel, padding, gap, stride, dilation, taps, step, first, count }
    }

    fn pads(&self, inputs: u64) -> [i64; 2] {
        [((self.taps - 1) * self.step) as i64 - self.first as i64, (self.first + self.count) as i64 - inputs as i64]
    }
}

/// A dense channel's group, then its phase along each axis, then its channel within the group.
struct Channels(Vec<u64>);

impl Builder {
    pub fn conv_transpose(&mut self, operands: &[TensorId], sides: &[Side], groups: u64, shape: &[u64]) -> TensorId {
        let (x, w, bias) = (operands[0], operands[1], operands.get(2).copied());
        let (dtype, source, weights, first) = (self.dtype(x), self.shape(x), self.shape(w), shape.len() - sides.len());
        let all = Vec::from_iter((0..sides.len()).map(|at| Phases::new(sides[at], weights[2 + at], shape[first + at])));
        let (width, has_phases) = (weights[1] as i64, all.iter().any(|own| own.stride > 1));
        let channels = Channels([vec![groups], all.iter().map(|own| own.stride).collect(), vec![weights[1]]].concat());
        let count = channels.0.iter().product();

        let pads = all.iter().zip(&source[first..]).map(|(own, &inputs)| own.pads(inputs));
        let x = self.pad(x, &spatial(shape.len(), pads), Scalar::Int(0).cast(dtype));
        let taps = self.taps(w, &all, &channels);
        let windows = Vec::from_iter(all.iter().map(|own| Side { stride: 1, padding: 0, dilation: own.step }));
        let positions = [&shape[..first - 1], &[count], &Vec::from_iter(all.iter().map(|own| own.count))].concat();
        let mut dense = self.conv([x, taps], dtype, &windows, groups, &positions);
        if let Some(bias) = bias {
            let repeated = self.view(bias, &[count], |at| {
                let digits = at[0].unflatten(&channels.0);
                vec![digits[0].clone() * width + digits[sides.len() + 1].clone()]
            });
            // A kernel would split its channels where an index divides them, and have narrower tiles.
            if has_phases {
                self.offer_cut(repeated, self.dtype(bias));
            }
            dense = self.biased(dense, repeated, sides.len());
        }
        if has_phases {
            self.offer_cut(taps, self.dtype(w));
        }
        if sides.iter().any(|side| side.stride > 1) {
            self.offer_cut(dense, dtype);
        }

        self.define("phase", shape, dtype.kind(), |b, at| {
            let (channel, mut margins) = (&at[first - 1], Vec::new());
            let (mut digits, mut place) = (vec![channel.floor_div(width)], Vec::new());
            for (at, own) in at[first..].iter().zip(&all) {
                let padded = at.clone() + (own.padding - own.first * own.stride * own.gap) as i64;
                margins.push(-padded.modulo(own.gap as i64));
                digits.push(padded.floor_div(own.gap as i64).modulo(own.stride as i64));
                place.push(padded.floor_div((own.gap * own.stride) as i64));
            }
            digits.push(channel.modulo(width));
            let reached = b.read(dense, &[&at[..first - 1], &[Index::flatten(&digits, &channels.0)], &place].concat());
            let missed = match bias {
                Some(bias) => b.read(bias, std::slice::from_ref(channel)),
                None => b.zero(dtype.kind()),
            };
            b.where_all_hold(margins, reached, missed)
        })
    }

    /// The dense convolution's weights, with zeros where a phase has fewer taps than another.
    fn taps(&mut self, w: TensorId, all: &[Phases], Channels(digits): &Channels) -> TensorId {
        let (depth, kind) = (self.shape(w)[0] / digits[0], self.kind(w));
        let shape = [vec![digits.iter().product(), depth], all.iter().map(|own| own.taps).collect()].concat();
        self.define("taps", &shape, kind, |b, at| {
            let (channel, mut margins) = (at[0].unflatten(digits), Vec::new());
            let mut place = vec![channel[0].clone() * depth as i64 + at[1].clone(), channel[all.len() + 1].clone()];
            for ((phase, tap), own) in channel[1..].iter().zip(&at[2..]).zip(all) {
                let spread = phase.clone() + (-tap.clone() + (own.taps as i64 - 1)) * own.stride as i64;
                let apart = (own.dilation / own.step) as i64;
                place.push(spread.floor_div(apart).modulo(own.kernel as i64));
                margins.extend([-spread.modulo(apart), -spread.floor_div(apart) + (own.kernel as i64 - 1)]);
            }
            let (weight, zero) = (b.read(w, &place), b.zero(kind));
            b.where_all_hold(margins, weight, zero)
        })
    }

    fn where_all_hold(&mut self, margins: Vec<Index>, value: TermId, otherwise: TermId) -> TermId {
        let all = margins.into_iter().fold(self.constant(Scalar::Bool(true)), |all, margin| {
            let holds = self.test(margin);
            self.map(Func::And, &[all, holds])
        });
        self.choose(all, value, otherwise)
    }
}
