//! Constants, shapes, and operators that move elements by their positions alone.

use super::{Call, Entry, product};
use crate::build::Build;
use crate::graph::ValueId;
use crate::infer::{broadcast, check_shape, reduced, with_extent};
use crate::onnx::call::{axes, axis};
use crate::onnx::data::sizes;
use crate::onnx::proto::AttributeKind;
use crate::op::{Op, Unary};
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;

pub(super) const OPERATORS: &[Entry] = &[
    ("Constant", constant),
    ("ConstantOfShape", constant_of_shape),
    ("Range", range),
    ("Shape", shape),
    ("Size", |c| c.filled(&[], DType::I64, Scalar::Int(c.describe(c.input(0)?).elements() as i64))),
    ("Reshape", reshape),
    ("Flatten", flatten),
    ("Squeeze", squeeze),
    ("Unsqueeze", unsqueeze),
    ("Transpose", transpose),
    ("Expand", expand),
    ("Tile", tile),
    ("Concat", |c| c.apply(Op::Concat { axis: axis(c.required_int("axis")?, c.ranked(0, 1)?.1.len())? }, &c.inputs()?)),
    ("Slice", slice),
    ("Pad", pad),
    ("DepthToSpace", |c| blocks(c, true)),
    ("SpaceToDepth", |c| blocks(c, false)),
];

fn constant(c: &Call) -> Result<ValueId> {
    let real = |&value: &f32| Scalar::real(value.into());
    let vector = |dtype, values: Vec<Scalar>| Array::from_values(vec![values.len() as u64], dtype, values);
    c.constant(if let Some(array) = c.tensor("value")? {
        array
    } else if let Some(found) = c.attribute("value_float", AttributeKind::Float)? {
        Array::from_values(Vec::new(), DType::F32, [real(&found.float)])
    } else if let Some(found) = c.attribute("value_floats", AttributeKind::Floats)? {
        vector(DType::F32, found.floats.iter().map(real).collect())
    } else if let Some(ints) = c.ints("value_ints")? {
        vector(DType::I64, ints.iter().copied().map(Scalar::Int).collect())
    } else if let Some(found) = c.attribute("value_int", AttributeKind::Int)? {
        Array::from_values(Vec::new(), DType::I64, [Scalar::Int(found.int)])
    } else {
        fail!(Unsupported, "a constant that is not a dense tensor of numbers is not supported")
    })
}

fn constant_of_shape(c: &Call) -> Result<ValueId> {
    let (dtype, value) = match c.tensor("value")? {
        None => (DType::F32, Scalar::Int(0)),
        Some(array) if array.len() == 1 => (array.dtype, array.get(0)),
        Some(_) => fail!(Shape, "\"value\" must have one element"),
    };
    c.filled(&sizes(&c.required_numbers(0)?)?, dtype, value)
}

fn range(c: &Call) -> Result<ValueId> {
    c.ignore(&["stash_type"]);
    let (dtype, [start, limit, step]) = (c.dtype(c.input(0)?), [c.number(0)?, c.number(1)?, c.number(2)?]);
    if step.to_f64() == 0.0 {
        fail!(Shape, "the step is 0");
    }
    let count = if dtype.kind() == Kind::Real {
        // As in ONNX Runtime, the difference is rounded to f32 and the quotient is not.
        (f64::from(limit.to_f64() as f32 - start.to_f64() as f32) / step.to_f64()).ceil() as u64
    } else {
        steps(start.to_i64(), limit.to_i64(), step.to_i64())
    };
    let positions = c.cast(c.iota(count)?, if dtype.kind() == Kind::Real { DType::F32 } else { DType::I64 })?;
    c.cast(c.add(c.mul(positions, step)?, start)?, dtype)
}

/// How many steps from `start` fall short of `stop`.
fn steps(start: i64, stop: i64, step: i64) -> u64 {
    if (start < stop) == (step > 0) { start.abs_diff(stop).div_ceil(step.unsigned_abs()) } else { 0 }
}

/// A position that may count from the end, within `low..=high`.
fn clamped(position: i64, extent: i64, low: i64, high: i64) -> i64 {
    (if position < 0 { position + extent } else { position }).max(low).min(high)
}

fn shape(c: &Call) -> Result<ValueId> {
    let shape = c.shape(c.input(0)?);
    let rank = shape.len() as i64;
    let [start, end] = [c.int("start", 0)?, c.int("end", rank)?].map(|bound| clamped(bound, rank, 0, rank) as usize);
    let extents = shape[start..end.max(start)].iter().map(|&extent| Scalar::Int(extent as i64));
    c.emit(Op::Literal(Array::from_values(vec![extents.len() as u64], DType::I64, extents)), &[])
}

fn reshape(c: &Call) -> Result<ValueId> {
    let ((x, shape), mut target) = (c.ranked(0, 0)?, c.required_numbers(1)?);
    if !c.flag("allowzero", false)? {
        target.iter_mut().zip(&shape).filter(|(size, _)| **size == 0).for_each(|(size, &kept)| *size = kept as i64);
    }
    if let Some(open) = target.iter().position(|&size| size == -1) {
        target[open] = 1;
        let (known, elements) = (product(&sizes(&target)?), product(&shape));
        if known == 0 || !elements.is_multiple_of(known) {
            fail!(Shape, "cannot work out the -1: {shape:?} has {elements} elements, and the other sizes give {known}");
        }
        target[open] = (elements / known) as i64;
    }
    c.reshape(x, &sizes(&target)?)
}

fn flatten(c: &Call) -> Result<ValueId> {
    let ((x, shape), at) = (c.ranked(0, 0)?, c.int("axis", 1)?);
    let (front, back) = shape.split_at(if at == shape.len() as i64 { shape.len() } else { axis(at, shape.len())? });
    c.reshape(x, &[product(front), product(back)])
}

fn squeeze(c: &Call) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 0)?;
    let axes = match c.list("axes", 1)?.filter(|list| !list.is_empty()) {
        Some(list) => axes(&list, shape.len())?,
        None => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
    };
    c.reshape(x, &reduced(&shape, &axes, false))
}

fn unsqueeze(c: &Call) -> Result<ValueId> {
    let (x, mut shape) = c.ranked(0, 0)?;
    let Some(list) = c.list("axes", 1)? else { fail!(Syntax, "the axes are missing") };
    check_shape(&vec![1; shape.len() + list.len()])?;
    let mut axes = axes(&list, shape.len() + list.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    c.reshape(x, &shape)
}

fn transpose(c: &Call) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 0)?;
    let perm = c.ints("perm")?.map_or(Ok((0..shape.len()).rev().collect()), |perm| axes(perm, shape.len()))?;
    c.transpose(x, &perm)
}

fn expand(c: &Call) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 0)?;
    c.broadcast(x, &broadcast(&[&shape, &sizes(&c.required_numbers(1)?)?])?)
}

fn tile(c: &Call) -> Result<ValueId> {
    let ((mut x, mut shape), repeats) = (c.ranked(0, 0)?, sizes(&c.required_numbers(1)?)?);
    if repeats.len() != shape.len() {
        fail!(Shape, "it needs one count for each axis of {shape:?}, and has {}", repeats.len());
    }
    for (axis, count) in repeats.into_iter().enumerate().filter(|&(_, count)| count != 1) {
        let rows = [product(&shape[..axis]), 1, product(&shape[axis..])];
        let copies = c.broadcast(c.reshape(x, &rows)?, &with_extent(&rows, 1, count))?;
        shape[axis] *= count;
        x = c.reshape(copies, &shape)?;
    }
    Ok(x)
}

pub(super) fn split(c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["num_outputs"]);
    let ((x, shape), parts) = (c.ranked(0, 1)?, c.node.outputs.len() as u64);
    let axis = c.axis(0, shape.len())?;
    let (extent, even) = (shape[axis], shape[axis].div_ceil(parts.max(1)));
    let lengths = match c.list("split", 1)? {
        Some(lengths) => sizes(&lengths)?,
        None => (0..parts).map(|part| extent.saturating_sub(part * even).min(even)).collect(),
    };
    if lengths.len() as u64 != parts || lengths.iter().try_fold(extent, |left, &part| left.checked_sub(part)) != Some(0)
    {
        fail!(Shape, "the lengths must be one for each output, and add up to {extent}");
    }
    let ranges = lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end));
    ranges.map(|range| c.slice(x, axis, range, 1)).collect()
}

/// The axes that an optional input lists, or else the first `count`.
fn listed_axes(c: &Call, position: usize, count: usize, rank: usize) -> Result<Vec<usize>> {
    axes(&c.numbers(position)?.unwrap_or_else(|| (0..count as i64).collect()), rank)
}

fn slice(c: &Call) -> Result<ValueId> {
    let ((mut x, shape), starts, ends) = (c.ranked(0, 0)?, c.required_numbers(1)?, c.required_numbers(2)?);
    let axes = listed_axes(c, 3, starts.len(), shape.len())?;
    let strides = c.numbers(4)?.unwrap_or(vec![1; axes.len()]);
    if [starts.len(), ends.len(), strides.len()] != [axes.len(); 3] || strides.contains(&0) {
        fail!(Shape, "it needs a start, an end and a step other than 0 for each axis");
    }
    for (at, axis) in axes.into_iter().enumerate() {
        let extent = shape[axis] as i64;
        let step = strides[at].clamp(-extent.max(1), extent.max(1));
        x = if step > 0 {
            let [start, end] = [starts[at], ends[at]].map(|bound| clamped(bound, extent, 0, extent) as u64);
            c.slice(x, axis, start..end.max(start), step as u64)?
        } else {
            let (start, end) = (clamped(starts[at], extent, 0, extent - 1), clamped(ends[at], extent, -1, extent - 1));
            c.gather(x, axis, c.add(c.mul(c.iota(steps(start, end, step))?, step)?, start)?)?
        };
    }
    Ok(x)
}

fn pad(c: &Call) -> Result<ValueId> {
    let ((mut x, shape), amounts) = (c.ranked(0, 0)?, c.required_numbers(1)?);
    let axes = listed_axes(c, 3, shape.len(), shape.len())?;
    if amounts.len() != 2 * axes.len() {
        fail!(Shape, "it needs two amounts for each of {} axes, and has {}", axes.len(), amounts.len());
    }
    let mut pads = vec![[0, 0]; shape.len()];
    axes.iter().enumerate().for_each(|(at, &axis)| pads[axis] = [amounts[at], amounts[at + axes.len()]]);
    let (mode, has_value) = (c.choice("mode", &["constant", "edge", "reflect", "wrap"])?, c.optional(2).is_some());
    let value = if has_value { c.number(2)? } else { Scalar::Int(0) };
    let by = |x, part: fn(i64, i64) -> i64| {
        c.pad(x, &pads.iter().map(|pad| pad.map(|amount| part(amount, 0))).collect::<Vec<_>>(), value)
    };
    let constant = by(by(x, i64::max)?, i64::min)?;
    if mode == "constant" {
        return Ok(constant);
    }
    let padded = c.shape(constant);
    x = by(x, i64::min)?;
    for (axis, [before, _]) in pads.into_iter().enumerate().filter(|(_, [before, after])| *before > 0 || *after > 0) {
        let (source, last) = (c.sub(c.iota(padded[axis])?, before.max(0))?, c.shape(x)[axis] as i64 - 1);
        let source = match mode {
            "edge" => c.min(c.max(source, 0)?, last)?,
            "wrap" => c.modulo(source, last + 1)?,
            _ => c.sub(last, c.unary(Unary::Abs, c.sub(c.modulo(source, 2 * last)?, last)?)?)?,
        };
        x = c.gather(x, axis, source)?;
    }
    Ok(x)
}

/// Moves square blocks from the channels to the image, or back.
fn blocks(c: &Call, to_space: bool) -> Result<ValueId> {
    let ((x, shape), side) = (c.ranked(0, 4)?, c.count("blocksize")?);
    let (batch, depth, height, width) = match to_space {
        true => (shape[0], shape[1] / (side * side), shape[2], shape[3]),
        false => (shape[0], shape[1], shape[2] / side, shape[3] / side),
    };
    let spread = [batch, depth, height, side, width, side];
    // The axes of `spread` in the order that they have among the channels.
    let packed = if c.choice("mode", &["DCR", "CRD"])? == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    if to_space {
        let mut back = [0, 1, 2, 3, 4, 5];
        back.sort_by_key(|&position| packed[position]);
        let moved = c.transpose(c.reshape(x, &packed.map(|axis| spread[axis]))?, &back)?;
        return c.reshape(moved, &[batch, depth, height * side, width * side]);
    }
    let moved = c.transpose(c.reshape(x, &spread)?, &packed)?;
    c.reshape(moved, &[batch, depth * side * side, height, width])
}
