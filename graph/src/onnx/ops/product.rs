//! Matrix products.

use super::{Call, Entry};
use crate::build::Build;
use crate::graph::ValueId;
use crate::op::Op;
use crate::parse::equation;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};

pub(super) const OPERATORS: &[Entry] =
    &[("MatMul", |c| multiply(c, Op::Matmul, &c.inputs()?)), ("Gemm", gemm), ("Einsum", einsum)];

fn multiply(c: &Call, op: Op, factors: &[ValueId]) -> Result<ValueId> {
    let dtype = c.dtype(factors[0]);
    if dtype == DType::I64 && factors.len() > 1 {
        fail!(Unsupported, "a product of the type int64 is not supported");
    }
    c.cast(c.apply(op, factors)?, dtype)
}

fn gemm(c: &Call) -> Result<ValueId> {
    let factor = |position, flag| {
        let (x, shape) = c.ranked(position, position + 1)?;
        match (c.flag(flag, false)?, shape.len().checked_sub(2)) {
            (true, Some(rows)) => c.transpose(x, &(0..rows).chain([rows + 1, rows]).collect::<Vec<_>>()),
            _ => Ok(x),
        }
    };
    let scaled = |x, factor: f64| match factor {
        1.0 => Ok(x),
        _ if c.dtype(x).kind() == Kind::Int && factor.fract() == 0.0 => c.mul(x, factor as i64),
        _ => c.mul(x, factor),
    };
    let product =
        scaled(multiply(c, Op::Matmul, &[factor(0, "transA")?, factor(1, "transB")?])?, c.float("alpha", 1.0)?)?;
    let beta = c.float("beta", 1.0)?;
    let sum = c.optional(2).filter(|_| beta != 0.0).map_or(Ok(product), |bias| c.add(product, scaled(bias, beta)?))?;
    c.cast(sum, c.dtype(c.input(0)?))
}

fn einsum(c: &Call) -> Result<ValueId> {
    let (inputs, Some(text)) = (c.inputs()?, c.text("equation")?) else { fail!(Syntax, "\"equation\" is missing") };
    let shapes: Vec<Vec<u64>> = inputs.iter().map(|&input| c.shape(input)).collect();
    multiply(c, Op::Einsum(equation::read(&text, &shapes.iter().map(Vec::as_slice).collect::<Vec<_>>())?), &inputs)
}
