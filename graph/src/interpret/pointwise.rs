//! Elementwise operators.

use super::Call;
use super::tensor::Tensor;
use crate::op::{Binary, Unary};
use std::f64::consts::{PI, SQRT_2};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::Result;
use superopt_ir::scalar::{Func, Scalar};

fn on_real(unary: Unary, x: f64) -> f64 {
    match unary {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.exp_m1(),
        Unary::Log => x.ln(),
        Unary::Log1p => x.ln_1p(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => x.sqrt().recip(),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Erf => libm::erf(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Floor => x.floor(),
        Unary::Round => x.round_ties_even(),
        Unary::Relu if x < 0.0 => 0.0,
        Unary::Silu => x / (1.0 + (-x).exp()),
        Unary::Softplus if x < 40.0 => x.exp().ln_1p(),
        Unary::Gelu => x / 2.0 * libm::erfc(-x / SQRT_2),
        Unary::GeluTanh => x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Unary::Relu | Unary::Softplus | Unary::Not => x,
    }
}

fn on_pair(binary: Binary, a: Scalar, b: Scalar) -> Scalar {
    let func = match binary {
        Binary::Ne => return Func::Not.apply(&[Func::Eq.apply(&[a, b])]),
        Binary::Gt => return Func::Lt.apply(&[b, a]),
        Binary::Ge => return Func::Le.apply(&[b, a]),
        Binary::Add if a.kind() == Kind::Bool => Func::Or,
        Binary::Add => Func::Add,
        Binary::Sub => Func::Sub,
        Binary::Mul => Func::Mul,
        Binary::Div => Func::Div,
        Binary::Pow => Func::Pow,
        Binary::FloorDiv => Func::FloorDiv,
        Binary::Mod => Func::Mod,
        Binary::Maximum => Func::Max,
        Binary::Minimum => Func::Min,
        Binary::Eq => Func::Eq,
        Binary::Lt => Func::Lt,
        Binary::Le => Func::Le,
        Binary::And => Func::And,
        Binary::Or => Func::Or,
        Binary::Shl => Func::Shl,
        Binary::Shr => Func::Shr,
    };
    func.apply(&[a, b])
}

impl Call<'_> {
    pub fn unary(&self, unary: Unary) -> Result<Tensor> {
        self.each(|at| match (unary, self.operands[0].at(at)) {
            (_, x) if self.result.dtype.kind() == Kind::Real => Scalar::real(on_real(unary, x.to_f64())),
            (Unary::Neg, x) => Func::Neg.apply(&[x]),
            (Unary::Abs, x) => Func::Abs.apply(&[x]),
            (Unary::Not, x) => Func::Not.apply(&[x]),
            (Unary::Relu, x) => Scalar::Int(x.to_i64().max(0)),
            (_, x) => x,
        })
    }

    pub fn binary(&self, binary: Binary) -> Result<Tensor> {
        let common = self.graph.operand_type(binary, &self.node.operands)?;
        // As in PyTorch, arithmetic does not round a number to a 16-bit type.
        let stays_wide = |side: usize| self.node.operands[side].value().is_none() && !binary.is_comparison();
        let types = [0, 1].map(|side| if common.is_half() && stays_wide(side) { DType::F32 } else { common });
        let operand = |side: usize, at: &[u64]| self.precision.convert(self.operands[side].at(at), types[side]);
        self.each(|at| on_pair(binary, operand(0, at), operand(1, at)))
    }
}
