//! Reductions, softmax and normalisations.

use super::pointwise::{divide, square_root};
use super::{Call, Entry, product};
use crate::build::{Build, highest, lowest};
use crate::graph::ValueId;
use crate::infer::reduced;
use crate::onnx::call::{axes, axis};
use crate::op::Reduction::{self, *};
use crate::op::{Op, Running, Unary};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;

pub(super) const OPERATORS: &[Entry] = &[
    ("ReduceSum", |c| reduce(c, Sum, c.input(0)?, None)),
    ("ReduceMean", |c| reduce(c, Mean, c.input(0)?, None)),
    ("ReduceMax", |c| reduce(c, Max, c.input(0)?, None)),
    ("ReduceMin", |c| reduce(c, Min, c.input(0)?, None)),
    ("ReduceProd", |c| reduce(c, Prod, c.input(0)?, None)),
    ("ReduceLogSumExp", |c| reduce(c, LogSumExp, c.input(0)?, None)),
    ("ReduceLogSum", |c| reduce(c, Sum, wide(c, c.input(0)?)?, Some(|c, sum| c.unary(Unary::Log, sum)))),
    ("ReduceL1", |c| reduce(c, Sum, c.unary(Unary::Abs, c.input(0)?)?, None)),
    ("ReduceL2", |c| reduce(c, Sum, square(c, c.input(0)?)?, Some(square_root))),
    ("ReduceSumSquare", |c| reduce(c, Sum, square(c, c.input(0)?)?, None)),
    ("GlobalAveragePool", |c| global(c, Mean)),
    ("GlobalMaxPool", |c| global(c, Max)),
    ("ArgMax", |c| position(c, ArgMax)),
    ("ArgMin", |c| position(c, ArgMin)),
    ("CumSum", |c| cumulative(c, Running::Sum, Scalar::Int(0))),
    ("CumProd", |c| cumulative(c, Running::Prod, Scalar::Int(1))),
    ("Softmax", |c| softmax(c, |axis| Op::Softmax { axis })),
    ("LogSoftmax", |c| softmax(c, |axis| Op::LogSoftmax { axis })),
    ("RMSNormalization", rms_norm),
    ("BatchNormalization", batch_norm),
    ("InstanceNormalization", |c| group_norm(c, c.ranked(0, 2)?.1[1])),
    ("GroupNormalization", |c| group_norm(c, c.count("num_groups")?)),
    ("LpNormalization", unit_length),
];

/// What is done to a reduction's result.
type Finish = fn(&Call, ValueId) -> Result<ValueId>;

/// As f32 or i64, so that the square of a narrower type cannot overflow.
fn wide(c: &Call, x: ValueId) -> Result<ValueId> {
    c.cast(x, if c.dtype(x).kind() == Kind::Real { DType::F32 } else { DType::I64 })
}

fn square(c: &Call, x: ValueId) -> Result<ValueId> {
    let x = wide(c, x)?;
    c.mul(x, x)
}

fn reduce(c: &Call, reduction: Reduction, x: ValueId, finish: Option<Finish>) -> Result<ValueId> {
    let (shape, dtype) = (c.shape(x), c.dtype(c.input(0)?));
    let mut axes = axes(&c.list("axes", 1)?.unwrap_or_default(), shape.len())?;
    if !c.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes = (0..shape.len()).collect();
    }
    let (keepdims, count) = (c.flag("keepdims", true)?, axes.iter().map(|&axis| shape[axis]).product::<u64>());
    let total = match reduction {
        Max | Min if count == 0 => c.filled(
            &reduced(&shape, &axes, keepdims),
            dtype,
            if reduction == Max { lowest(dtype) } else { highest(dtype) },
        )?,
        Mean if dtype.kind() != Kind::Real => {
            divide(c, c.reduce(Sum, x, &axes, keepdims)?, c.filled(&[], DType::I64, Scalar::Int(count as i64))?)?
        }
        _ => c.reduce(reduction, x, &axes, keepdims)?,
    };
    c.cast(finish.map_or(Ok(total), |finish| finish(c, total))?, dtype)
}

fn global(c: &Call, reduction: Reduction) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 2)?;
    c.reduce(reduction, x, &(2..shape.len()).collect::<Vec<_>>(), true)
}

fn reversed(c: &Call, x: ValueId, axis: usize) -> Result<ValueId> {
    let extent = c.shape(x)[axis];
    c.gather(x, axis, c.sub(extent as i64 - 1, c.iota(extent)?)?)
}

fn position(c: &Call, reduction: Reduction) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 1)?;
    let (axis, keepdims) = (c.axis(0, shape.len())?, c.flag("keepdims", true)?);
    if !c.flag("select_last_index", false)? {
        return c.reduce(reduction, x, &[axis], keepdims);
    }
    c.sub(shape[axis] as i64 - 1, c.reduce(reduction, reversed(c, x, axis)?, &[axis], keepdims)?)
}

fn cumulative(c: &Call, running: Running, first: Scalar) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 1)?;
    let (axis, reverse) = (axis(c.number(1)?.to_i64(), shape.len())?, c.flag("reverse", false)?);
    let shift = i64::from(c.flag("exclusive", false)? && shape[axis] > 0);
    let terms = c.pad_axis(x, axis, if reverse { [-shift, shift] } else { [shift, -shift] }, first)?;
    c.cast(c.apply(Op::Scan { running, axis, reverse }, &[terms])?, c.dtype(x))
}

/// `x` with the axes from `axis` on as one.
fn merged_from(c: &Call, x: ValueId, axis: usize) -> Result<ValueId> {
    let shape = c.shape(x);
    c.reshape(x, &[&shape[..axis], &[product(&shape[axis..])]].concat())
}

/// Before opset 13, all axes from `axis` on count as one.
fn softmax(c: &Call, op: fn(usize) -> Op) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 1)?;
    if c.opset >= 13 {
        return c.apply(op(c.axis(-1, shape.len())?), &[x]);
    }
    let axis = c.axis(1, shape.len())?;
    c.reshape(c.apply(op(axis), &[merged_from(c, x, axis)?])?, &shape)
}

/// Statistics are kept in f32 whatever a narrower `stash_type` allows.
fn epsilon(c: &Call) -> Result<f64> {
    c.dtype_attribute("stash_type", DType::F32)?;
    c.float("epsilon", 1e-5)
}

/// Normalises the axes from `axis` on, then applies the gain and the bias.
fn normalise(c: &Call, op: Op, axis: usize, affine: &[ValueId]) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 1)?;
    if axis + 1 == shape.len() && affine.iter().all(|&vector| c.shape(vector) == shape[axis..]) {
        return c.apply(op, &[&[x], affine].concat());
    }
    let scaled = c.mul(c.reshape(c.apply(op, &[merged_from(c, x, axis)?])?, &shape)?, affine[0])?;
    affine.get(1).map_or(Ok(scaled), |&bias| c.add(scaled, bias))
}

pub(super) fn layer_norm(c: &Call) -> Result<Vec<ValueId>> {
    let ((x, shape), eps) = (c.ranked(0, 1)?, epsilon(c)?);
    let (axis, affine) = (c.axis(-1, shape.len())?, [c.input(1)?].into_iter().chain(c.optional(2)));
    let y = normalise(c, Op::LayerNorm { eps }, axis, &affine.collect::<Vec<_>>())?;
    if !c.wants(1) && !c.wants(2) {
        return Ok(vec![y]);
    }
    let (x, axes): (_, Vec<usize>) = (wide(c, x)?, (axis..shape.len()).collect());
    let mean = c.reduce(Mean, x, &axes, true)?;
    let variance = c.reduce(Mean, square(c, c.sub(x, mean)?)?, &axes, true)?;
    let stashed = c.dtype_attribute("stash_type", DType::F32)?;
    Ok(vec![y, c.cast(mean, stashed)?, c.cast(c.unary(Unary::Rsqrt, c.add(variance, eps)?)?, stashed)?])
}

fn rms_norm(c: &Call) -> Result<ValueId> {
    let (axis, gain) = (c.axis(-1, c.ranked(0, 1)?.1.len())?, c.input(1)?);
    c.cast(normalise(c, Op::RmsNorm { eps: epsilon(c)? }, axis, &[gain])?, c.dtype(gain))
}

fn batch_norm(c: &Call) -> Result<ValueId> {
    c.ignore(&["momentum"]);
    if c.flag("training_mode", false)? {
        fail!(Unsupported, "training mode is not supported");
    }
    let (x, shape) = c.ranked(0, 1)?;
    let channels = |position| c.along(wide(c, c.input(position)?)?, 1.min(shape.len() - 1), shape.len());
    let scale = c.mul(channels(1)?, c.unary(Unary::Rsqrt, c.add(channels(4)?, c.float("epsilon", 1e-5)?)?)?)?;
    c.cast(c.add(c.mul(c.sub(x, channels(3)?)?, scale)?, channels(2)?)?, c.dtype(x))
}

fn group_norm(c: &Call, groups: u64) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 2)?;
    if groups == 0 || !shape[1].is_multiple_of(groups) {
        fail!(Shape, "{groups} groups do not divide the channels of {shape:?}");
    }
    let grouped = c.reshape(x, &[shape[0], groups, product(&shape[1..]) / groups])?;
    let mut y = c.apply(Op::LayerNorm { eps: epsilon(c)? }, &[grouped])?;
    // Until opset 21 the gain and the bias are for each group, and from then on for each channel.
    if c.shape(c.input(1)?) != [groups] {
        y = c.reshape(y, &shape)?;
    }
    let channels = |position| c.along(c.input(position)?, 1, c.shape(y).len());
    c.reshape(c.add(c.mul(y, channels(1)?)?, channels(2)?)?, &shape)
}

fn unit_length(c: &Call) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 1)?;
    let sum = |terms| c.reduce(Sum, terms, &[c.axis(-1, shape.len())?], true);
    let length = match c.int("p", 2)? {
        1 => sum(c.unary(Unary::Abs, wide(c, x)?)?)?,
        2 => c.unary(Unary::Sqrt, sum(square(c, x)?)?)?,
        p => fail!(Syntax, "\"p\" must be 1 or 2, and is {p}"),
    };
    c.cast(c.select(c.equal(length, 0)?, 0, c.div(x, length)?)?, c.dtype(x))
}
