//! Reductions, and the composite operators that are made of them.

use super::builder::Builder;
use crate::infer::reduced;
use crate::op::{Binary, Reduction, Unary};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::Index;
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{TensorId, TermId};

impl Builder {
    pub fn reduction(&mut self, reduction: Reduction, x: TensorId, axes: &[usize], keepdims: bool) -> TensorId {
        let x = self.arithmetic(x);
        match reduction {
            Reduction::Sum => self.reduce(Monoid::Sum, x, axes, keepdims),
            Reduction::Prod => self.reduce(Monoid::Prod, x, axes, keepdims),
            Reduction::Max => self.reduce(Monoid::Max, x, axes, keepdims),
            Reduction::Min => self.reduce(Monoid::Min, x, axes, keepdims),
            Reduction::Mean => self.mean(x, axes, keepdims),
            Reduction::LogSumExp => self.log_sum_exp(x, axes, keepdims),
            Reduction::ArgMax => self.position_of(Monoid::Max, x, axes, keepdims),
            Reduction::ArgMin => self.position_of(Monoid::Min, x, axes, keepdims),
        }
    }

    /// Reduces a term over `axes` of `shape`. `body` gets indices into `shape`.
    fn reduce_term(
        &mut self,
        step: &str,
        (monoid, kind): (Monoid, Kind),
        (shape, axes, keepdims): (&[u64], &[usize], bool),
        body: impl FnOnce(&mut Self, &[Index]) -> TermId,
    ) -> TensorId {
        let over: Vec<u64> = (0..shape.len()).filter(|axis| axes.contains(axis)).map(|axis| shape[axis]).collect();
        self.fold(step, &reduced(shape, axes, keepdims), (monoid, kind), &over, |b, at, bound| {
            let (mut at, mut bound) = (at.iter(), bound.iter());
            let index = |axis| match (axes.contains(&axis), keepdims) {
                (true, true) => at.next().and(bound.next()),
                (true, false) => bound.next(),
                (false, _) => at.next(),
            };
            body(b, &(0..shape.len()).filter_map(index).cloned().collect::<Vec<_>>())
        })
    }

    fn reduce(&mut self, monoid: Monoid, x: TensorId, axes: &[usize], keepdims: bool) -> TensorId {
        let space = (&self.shape(x)[..], axes, keepdims);
        self.reduce_term(&monoid.to_string(), (monoid, self.kind(x)), space, |b, at| b.read(x, at))
    }

    /// A sum of `count` terms as their mean.
    pub fn share(&mut self, sum: TensorId, count: u64) -> TensorId {
        self.with_number(Binary::Div, sum, count as f64)
    }

    fn mean(&mut self, x: TensorId, axes: &[usize], keepdims: bool) -> TensorId {
        let (shape, sum) = (self.shape(x), self.reduce(Monoid::Sum, x, axes, keepdims));
        self.share(sum, axes.iter().filter_map(|&axis| shape.get(axis)).product())
    }

    /// The first position of the extreme value, or of a NaN.
    fn position_of(&mut self, monoid: Monoid, x: TensorId, axes: &[usize], keepdims: bool) -> TensorId {
        let (shape, best) = (self.shape(x), self.reduce(monoid, x, axes, true));
        let Some(&extent) = shape.get(axes[0]) else { return self.number(Scalar::Int(0)) };
        self.reduce_term("position", (Monoid::Min, Kind::Int), (&shape, axes, keepdims), |b, at| {
            let (value, best) = (b.read(x, at), b.read(best, at));
            let mut hit = b.map(Func::Le, &if monoid == Monoid::Max { [best, value] } else { [value, best] });
            if b.is_real(x) {
                let is_number = b.map(Func::Eq, &[value, value]);
                let is_nan = b.map(Func::Not, &[is_number]);
                hit = b.map(Func::Or, &[hit, is_nan]);
            }
            let (here, last) = (b.index(at[axes[0]].clone()), b.constant(Scalar::Int(extent as i64 - 1)));
            b.choose(hit, here, last)
        })
    }

    /// The maximum, `x` less it, the exponential of that, and the sum of those.
    fn shifted_exponentials(&mut self, x: TensorId, axes: &[usize]) -> [TensorId; 4] {
        let max = self.reduce(Monoid::Max, x, axes, true);
        let shifted = self.binary(Binary::Sub, x, max);
        let exp = self.unary(Unary::Exp, shifted);
        [max, shifted, exp, self.reduce(Monoid::Sum, exp, axes, true)]
    }

    pub fn softmax(&mut self, x: TensorId, axis: usize) -> TensorId {
        let [_, _, exp, sum] = self.shifted_exponentials(x, &[axis]);
        self.binary(Binary::Div, exp, sum)
    }

    pub fn log_softmax(&mut self, x: TensorId, axis: usize) -> TensorId {
        let [_, shifted, _, sum] = self.shifted_exponentials(x, &[axis]);
        let log = self.unary(Unary::Log, sum);
        self.binary(Binary::Sub, shifted, log)
    }

    fn log_sum_exp(&mut self, x: TensorId, axes: &[usize], keepdims: bool) -> TensorId {
        let x = self.cast(x, DType::F32);
        let [max, _, _, sum] = self.shifted_exponentials(x, axes);
        // An infinite maximum makes the sum NaN, and is itself the answer.
        let kept = self.zip("log", Kind::Real, [max, sum], |b, [max, sum]| {
            let (size, infinity) = (b.map(Func::Abs, &[max]), b.constant(Scalar::real(f64::INFINITY)));
            let (is_infinite, log) = (b.map(Func::Eq, &[size, infinity]), b.map(Func::Log, &[sum]));
            let total = b.map(Func::Add, &[log, max]);
            b.choose(is_infinite, max, total)
        });
        if keepdims { kept } else { self.reshape(kept, &reduced(&self.shape(x), axes, false)) }
    }

    /// `affine` holds the gain and the bias, as far as they are given.
    pub fn rms_norm(&mut self, x: TensorId, affine: &[TensorId], eps: f64) -> TensorId {
        let square = self.binary(Binary::Mul, x, x);
        let mean = self.mean(square, &[self.shape(x).len() - 1], true);
        let padded = self.with_number(Binary::Add, mean, eps);
        let scale = self.unary(Unary::Rsqrt, padded);
        let steps = [(Binary::Mul, &scale)].into_iter().chain([Binary::Mul, Binary::Add].into_iter().zip(affine));
        steps.fold(x, |x, (binary, &operand)| self.binary(binary, x, operand))
    }

    pub fn layer_norm(&mut self, x: TensorId, affine: &[TensorId], eps: f64) -> TensorId {
        let mean = self.mean(x, &[self.shape(x).len() - 1], true);
        let centred = self.binary(Binary::Sub, x, mean);
        self.rms_norm(centred, affine, eps)
    }

    pub fn group_norm(&mut self, x: TensorId, affine: &[TensorId], groups: u64, eps: f64) -> TensorId {
        let shape = self.shape(x);
        let grouped = self.reshape(x, &[shape[0], groups, shape[1..].iter().product::<u64>() / groups]);
        let normal = self.layer_norm(grouped, &[], eps);
        let normal = self.reshape(normal, &shape);
        self.with_channel_affine(normal, affine)
    }

    /// `given` holds the gain, the bias, the mean and the variance, as far as they are given.
    pub fn batch_norm(&mut self, x: TensorId, given: &[TensorId], eps: f64) -> TensorId {
        let rank = self.shape(x).len();
        let others = Vec::from_iter((0..rank).filter(|&axis| axis != 1));
        let moment = |b: &mut Builder, position: usize, of: TensorId| match given.get(position) {
            Some(&own) => b.along_channels(own, rank),
            None => b.mean(of, &others, true),
        };
        let mean = moment(self, 2, x);
        let centred = self.binary(Binary::Sub, x, mean);
        let square = self.binary(Binary::Mul, centred, centred);
        let variance = moment(self, 3, square);
        let padded = self.with_number(Binary::Add, variance, eps);
        let scale = self.unary(Unary::Rsqrt, padded);
        let normal = self.binary(Binary::Mul, centred, scale);
        self.with_channel_affine(normal, given)
    }

    fn along_channels(&mut self, vector: TensorId, rank: usize) -> TensorId {
        self.reshape(vector, &[vec![self.shape(vector).iter().product()], vec![1; rank - 2]].concat())
    }

    fn with_channel_affine(&mut self, x: TensorId, affine: &[TensorId]) -> TensorId {
        let rank = self.shape(x).len();
        [Binary::Mul, Binary::Add].into_iter().zip(affine).fold(x, |x, (binary, &operand)| {
            let operand = self.along_channels(operand, rank);
            self.binary(binary, x, operand)
        })
    }
}
