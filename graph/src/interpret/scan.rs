//! Running results along an axis, one element after the other.

use super::Call;
use super::tensor::Tensor;
use crate::op::Running;
use superopt_ir::dtype::Kind;
use superopt_ir::error::Result;
use superopt_ir::scalar::{Func, Scalar};

fn log_add_exp(a: f64, b: f64) -> f64 {
    let shift = Some(a.max(b)).filter(|shift| shift.is_finite()).unwrap_or(0.0);
    ((a - shift).exp() + (b - shift).exp()).ln() + shift
}

impl Call<'_> {
    pub fn scan(&self, running: Running, axis: usize, reverse: bool) -> Result<Tensor> {
        let (shape, kind) = (&self.result.shape, self.result.dtype.kind());
        let number =
            |own: Scalar| if kind == Kind::Real { Scalar::real(own.to_f64()) } else { Scalar::Int(own.to_i64()) };
        let spread = |operand: &Tensor| Tensor::generate(shape, kind.max(Kind::Int), |at| number(operand.at(at)));
        let mut operands = Vec::new();
        for operand in &self.operands {
            operands.push(Vec::from_iter(spread(operand)?.values()));
        }
        let mut values = operands.pop().unwrap_or_default();
        let extent = shape.get(axis).map_or(1, |&extent| extent as usize);
        let stride = shape.iter().skip(axis + 1).product::<u64>() as usize;
        let count = values.len();
        let place = |step: usize| if reverse { count - 1 - step } else { step };
        for step in (0..count).filter(|step| !(step / stride).is_multiple_of(extent)) {
            let (before, own) = (values[place(step - stride)], values[place(step)]);
            values[place(step)] = match running {
                Running::Sum => Func::Add.apply(&[before, own]),
                Running::Prod => Func::Mul.apply(&[before, own]),
                Running::Max => Func::Max.apply(&[before, own]),
                Running::Min => Func::Min.apply(&[before, own]),
                Running::LogSumExp => Scalar::real(log_add_exp(before.to_f64(), own.to_f64())),
                Running::Recurrence => Scalar::real(operands[0][place(step)].to_f64() * before.to_f64() + own.to_f64()),
            };
        }
        self.each(|at| values[at.iter().zip(shape).fold(0, |offset, (at, extent)| offset * extent + at) as usize])
    }
}
