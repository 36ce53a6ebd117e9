//! Linear quantisation to 8-bit integers and floats.

use super::{Call, Entry};
use crate::build::Build;
use crate::graph::ValueId;
use crate::op::{Op, Reduction, Unary};
use superopt_ir::dtype::DType;
use superopt_ir::error::{Result, fail};

pub(super) const OPERATORS: &[Entry] =
    &[("QuantizeLinear", quantize), ("DequantizeLinear", dequantize), ("MatMulInteger", multiply)];

/// A scale or zero point for the whole tensor, for each position along an axis, or for each block along it.
fn parameter(c: &Call, value: ValueId) -> Result<ValueId> {
    let (shape, block, _) = (c.shape(c.input(0)?), c.int("block_size", 0)?, c.int("axis", 1)?);
    let value = if c.dtype(value).is_f8() { c.cast(value, DType::F32)? } else { value };
    if c.describe(value).elements() == 1 {
        return c.reshape(value, &[]);
    }
    let axis = c.axis(1, shape.len())?;
    if block > 0 {
        c.gather(value, axis, c.floor_div(c.iota(shape[axis])?, block)?)
    } else {
        c.along(value, axis, shape.len())
    }
}

/// A cast that, unless the node says otherwise, stops at the ends of an 8-bit float's range.
pub(super) fn convert(c: &Call, x: ValueId, dtype: DType) -> Result<ValueId> {
    match (c.flag("saturate", true)?, dtype.f8_limit()) {
        (true, Some(limit)) => c.cast(c.min(c.max(c.cast(x, DType::F32)?, -limit)?, limit)?, dtype),
        _ => c.cast(x, dtype),
    }
}

fn saturated(c: &Call, steps: ValueId, zero: Option<ValueId>, dtype: DType) -> Result<ValueId> {
    if dtype.is_f8() {
        return convert(c, zero.map_or(Ok(steps), |zero| c.add(steps, zero))?, dtype);
    }
    let Some((least, most)) = dtype.int_range().filter(|_| dtype.bytes() == 1) else {
        fail!(Unsupported, "quantising to the type {dtype} is not supported")
    };
    let rounded = c.unary(Unary::Round, steps)?;
    c.cast(c.min(c.max(zero.map_or(Ok(rounded), |zero| c.add(rounded, zero))?, least)?, most)?, dtype)
}

fn quantize(c: &Call) -> Result<ValueId> {
    c.ignore(&["saturate"]);
    let (scale, zero) = (parameter(c, c.input(1)?)?, c.optional(2).map(|zero| parameter(c, zero)).transpose()?);
    let precision = c.dtype_attribute("precision", c.dtype(scale))?;
    let steps = c.div(c.cast(c.input(0)?, precision)?, c.cast(scale, precision)?)?;
    let dtype = c.dtype_attribute("output_dtype", c.optional(2).map_or(DType::U8, |zero| c.dtype(zero)))?;
    saturated(c, steps, zero, dtype)
}

fn dequantize(c: &Call) -> Result<ValueId> {
    let (x, scale) = (c.cast(c.input(0)?, DType::F32)?, parameter(c, c.input(1)?)?);
    let centred = c.optional(2).map_or(Ok(x), |zero| c.sub(x, parameter(c, zero)?))?;
    c.cast(c.mul(centred, scale)?, c.dtype_attribute("output_dtype", c.dtype(scale))?)
}

pub(super) fn dynamic(c: &Call) -> Result<Vec<ValueId>> {
    let (x, shape) = c.ranked(0, 0)?;
    let extreme = |reduction| c.reduce(reduction, x, &(0..shape.len()).collect::<Vec<_>>(), false);
    let (low, high) = (c.min(extreme(Reduction::Min)?, 0)?, c.max(extreme(Reduction::Max)?, 0)?);
    let scale = c.select(c.equal(low, high)?, 1.0, c.div(c.sub(high, low)?, 255.0)?)?;
    let zero = saturated(c, c.div(c.unary(Unary::Neg, low)?, scale)?, None, DType::U8)?;
    Ok(vec![saturated(c, c.div(x, scale)?, Some(zero), DType::U8)?, scale, zero])
}

fn multiply(c: &Call) -> Result<ValueId> {
    let centred = |side: usize| {
        let x = c.cast(c.input(side)?, DType::I32)?;
        match c.optional(side + 2) {
            Some(rows) if side == 0 && c.shape(rows).len() == 1 && c.shape(x).len() > 1 => {
                c.sub(x, c.along(rows, 0, 2)?)
            }
            Some(zero) => c.sub(x, zero),
            None => Ok(x),
        }
    };
    c.apply(Op::Matmul, &[centred(0)?, centred(1)?])
}
