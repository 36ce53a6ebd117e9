//! Operators on whole lines of a tensor.

use super::Call;
use super::tensor::Tensor;
use crate::op::Reduction;
use superopt_ir::dtype::Kind;
use superopt_ir::error::Result;
use superopt_ir::scalar::{Func, Monoid, Scalar};

fn largest(line: &[f64]) -> f64 {
    line.iter().fold(f64::NEG_INFINITY, |best, &x| Func::Max.on_reals(best, x))
}

fn shifted_total(line: &[f64], shift: f64) -> f64 {
    line.iter().map(|x| (x - shift).exp()).sum()
}

pub(super) fn softmax(line: &mut [f64]) {
    let shift = largest(line);
    line.iter_mut().for_each(|x| *x = (*x - shift).exp());
    let total: f64 = line.iter().sum();
    line.iter_mut().for_each(|x| *x /= total);
}

pub(super) fn log_softmax(line: &mut [f64]) {
    let shift = largest(line);
    let log = shifted_total(line, shift).ln();
    line.iter_mut().for_each(|x| *x = *x - shift - log);
}

fn reals(line: &[Scalar]) -> Vec<f64> {
    line.iter().map(|x| x.to_f64()).collect()
}

/// `line` holds integers or reals, as `kind` says.
fn reduce(reduction: Reduction, kind: Kind, line: &[Scalar]) -> Scalar {
    let fold = |monoid: Monoid| line.iter().fold(monoid.identity(kind), |total, &x| monoid.func().apply(&[total, x]));
    let first = |best: Scalar| {
        let is_best = |&x: &Scalar| x.to_f64().is_nan() || Func::Eq.apply(&[x, best]) == Scalar::Bool(true);
        Scalar::Int(line.iter().position(is_best).unwrap_or(0) as i64)
    };
    match reduction {
        Reduction::Sum => fold(Monoid::Sum),
        Reduction::Prod => fold(Monoid::Prod),
        Reduction::Max => fold(Monoid::Max),
        Reduction::Min => fold(Monoid::Min),
        Reduction::Mean => Scalar::real(fold(Monoid::Sum).to_f64() / line.len() as f64),
        Reduction::ArgMax => first(fold(Monoid::Max)),
        Reduction::ArgMin => first(fold(Monoid::Min)),
        Reduction::LogSumExp => {
            let line = reals(line);
            let shift = Some(largest(&line)).filter(|shift| !shift.is_infinite()).unwrap_or(0.0);
            Scalar::real(shifted_total(&line, shift).ln() + shift)
        }
    }
}

impl Call<'_> {
    /// The first operand as a matrix with `axes` along its rows, and the order that this puts all axes in.
    fn lines(&self, axes: &[usize]) -> Result<(Tensor, Vec<usize>)> {
        let x = &self.operands[0];
        let (along, across): (Vec<usize>, Vec<usize>) = (0..x.shape.len()).partition(|axis| axes.contains(axis));
        let shape = [&across, &along].map(|axes| axes.iter().map(|&axis| x.shape[axis]).product());
        let order = [across, along].concat();
        Ok((x.permuted(&order)?.reshaped(&shape), order))
    }

    /// Truth values count as integers.
    fn line(lines: &Tensor, at: &[u64]) -> Vec<Scalar> {
        let number = |&word: &u64| if lines.kind == Kind::Real { Scalar::Real(word) } else { Scalar::Int(word as i64) };
        lines.row(at).iter().map(number).collect()
    }

    pub fn reduce(&self, reduction: Reduction, axes: &[usize]) -> Result<Tensor> {
        let (lines, _) = self.lines(axes)?;
        let element = |at: &[u64]| self.store(reduce(reduction, lines.kind.max(Kind::Int), &Self::line(&lines, at)));
        Ok(Tensor::generate(&lines.shape[..1], self.result.dtype.kind(), element)?.reshaped(&self.result.shape))
    }

    /// Replaces each line along `axis` by one of the same length.
    fn along(&self, axis: usize, change: impl Fn(Vec<Scalar>) -> Vec<Scalar> + Sync) -> Result<Tensor> {
        let (lines, order) = self.lines(&[axis])?;
        let changed = Tensor::by_rows(&lines.shape, self.result.dtype.kind(), |at| {
            change(Self::line(&lines, at)).into_iter().map(|x| self.store(x)).collect()
        })?;
        let moved: Vec<u64> = order.iter().map(|&axis| self.result.shape[axis]).collect();
        let mut back: Vec<usize> = (0..order.len()).collect();
        back.sort_by_key(|&position| order[position]);
        changed.reshaped(&moved).permuted(&back)
    }

    pub fn along_reals(&self, axis: usize, change: impl Fn(&mut [f64]) + Sync) -> Result<Tensor> {
        self.along(axis, |line| {
            let mut line = reals(&line);
            change(&mut line);
            line.into_iter().map(Scalar::real).collect()
        })
    }

    pub fn norm(&self, eps: f64, centred: bool) -> Result<Tensor> {
        self.along_reals(self.result.shape.len() - 1, |line| {
            let count = line.len() as f64;
            let mean = if centred { line.iter().sum::<f64>() / count } else { 0.0 };
            let size = (line.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count + eps).sqrt();
            for (at, x) in (0..).zip(line) {
                let optional = |operand: usize| self.operands.get(operand).map(|tensor| tensor.at(&[at]).to_f64());
                *x = (*x - mean) / size * optional(1).unwrap_or(1.0) + optional(2).unwrap_or(0.0);
            }
        })
    }
}
