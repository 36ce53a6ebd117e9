//! Operators that take positions as data, or compare positions.

use super::{Call, Entry, product};
use crate::build::Build;
use crate::graph::{Operand, ValueId};
use crate::infer::with_extent;
use crate::onnx::data::sizes;
use crate::op::{ACCUMULATIONS, Op};
use superopt_ir::dtype::DType;
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;

pub(super) const OPERATORS: &[Entry] = &[
    ("Gather", |c| c.gather(c.input(0)?, c.axis(0, c.ranked(0, 1)?.1.len())?, c.input(1)?)),
    ("GatherElements", |c| c.apply(Op::TakeAlong { axis: c.axis(0, c.ranked(0, 1)?.1.len())? }, &c.inputs()?)),
    ("GatherND", gather_tuples),
    ("ScatterND", scatter_tuples),
    ("ScatterElements", scatter_elements),
    ("TensorScatter", update_cache),
    ("OneHot", one_hot),
    ("Trilu", triangle),
    ("EyeLike", eye),
];

/// The row-major offset of one index for each of `extents`, with the given shape.
fn offset(c: &Call, extents: &[u64], shape: &[u64], index: impl Fn(usize) -> Result<ValueId>) -> Result<ValueId> {
    let zero = c.filled(shape, DType::I64, Scalar::Int(0))?;
    (0..extents.len()).try_fold(zero, |offset, axis| c.add(c.mul(offset, extents[axis] as i64)?, index(axis)?))
}

/// The row that each tuple of the second input names, after `batch` axes that it shares with the first; and the
/// number of axes that this takes.
fn rows_of_tuples(c: &Call, batch: usize) -> Result<(ValueId, usize)> {
    let ((_, shape), (tuples, listed)) = (c.ranked(0, 0)?, c.ranked(1, 1)?);
    let (front, last) = (&listed[..listed.len() - 1], listed.len() - 1);
    let depth = batch.saturating_add(listed[last] as usize);
    if batch > last || depth > shape.len() || shape[..batch] != front[..batch] {
        fail!(Shape, "indices of {listed:?} do not fit {shape:?}");
    }
    let index = |axis: usize| match axis.checked_sub(batch).map(|part| part as u64) {
        None => c.positions(front, axis),
        Some(part) => {
            c.counted_from_end(c.reshape(c.slice(tuples, last, part..part + 1, 1)?, front)?, shape[axis] as i64)
        }
    };
    Ok((offset(c, &shape[..depth], front, index)?, depth))
}

fn gather_tuples(c: &Call) -> Result<ValueId> {
    let ((x, shape), (rows, depth)) = (c.ranked(0, 1)?, rows_of_tuples(c, c.int("batch_dims", 0)? as usize)?);
    c.gather(c.reshape(x, &[&[product(&shape[..depth])], &shape[depth..]].concat())?, 0, rows)
}

/// Writes the third input to `rows` of the first, whose leading `depth` axes count as one.
fn scatter_rows(c: &Call, rows: ValueId, depth: usize) -> Result<ValueId> {
    let ((x, shape), count) = (c.ranked(0, 1)?, c.describe(rows).elements());
    let (table, width) = (product(&shape[..depth]), product(&shape[depth..]));
    let operands =
        [c.reshape(x, &[table, width])?, c.reshape(rows, &[count])?, c.reshape(c.input(2)?, &[count, width])?];
    c.reshape(c.apply(scatter(c, 0)?, &operands)?, &shape)
}

fn scatter(c: &Call, axis: usize) -> Result<Op> {
    let reduction = c.choice("reduction", &["none", "add", "mul", "max", "min"])?;
    let named = ACCUMULATIONS.into_iter().find(|(name, _)| name.ends_with(reduction));
    Ok(named.map_or(Op::Scatter { axis }, |(_, monoid)| Op::Accumulate { axis, monoid }))
}

pub(super) fn top(c: &Call) -> Result<Vec<ValueId>> {
    let ((x, shape), count) = (c.ranked(0, 1)?, Some(sizes(&[c.number(1)?.to_i64()])?[0]));
    let (axis, descending) = (c.axis(-1, shape.len())?, c.flag("largest", true)?);
    c.ignore(&["sorted"]);
    let positions = c.apply(Op::Sort { axis, descending, count, gives_positions: true }, &[x])?;
    Ok(vec![c.apply(Op::TakeAlong { axis }, &[x, positions])?, positions])
}

fn scatter_tuples(c: &Call) -> Result<ValueId> {
    rows_of_tuples(c, 0).and_then(|(rows, depth)| scatter_rows(c, rows, depth))
}

fn scatter_elements(c: &Call) -> Result<ValueId> {
    let ((_, shape), (indices, listed)) = (c.ranked(0, 1)?, c.ranked(1, 1)?);
    let along = c.axis(0, shape.len())?;
    if listed.len() != shape.len() {
        fail!(Shape, "indices of {listed:?} do not fit {shape:?}");
    }
    let index =
        |axis| if axis == along { c.counted_from_end(indices, shape[axis] as i64) } else { c.positions(&listed, axis) };
    scatter_rows(c, offset(c, &shape, &listed, index)?, shape.len())
}

fn update_cache(c: &Call) -> Result<ValueId> {
    let ((cache, shape), (update, new)) = (c.ranked(0, 2)?, c.ranked(1, 2)?);
    let (axis, wraps) = (c.axis(-2, shape.len())?, c.choice("mode", &["linear", "circular"])? == "circular");
    if axis == 0 || new.len() != shape.len() || with_extent(&new, axis, shape[axis]) != shape {
        fail!(Shape, "cannot write {new:?} into {shape:?} along axis {axis}");
    }
    let starts = c.optional(2).map_or_else(|| c.filled(&[1], DType::I64, Scalar::Int(0)), Ok)?;
    let wrapped = |position| if wraps { c.modulo(position, shape[axis] as i64) } else { Ok(position) };
    if c.shape(starts) == [1] {
        return c.apply(Op::Scatter { axis }, &[cache, wrapped(c.add(starts, c.iota(new[axis])?)?)?, update]);
    }
    let source = wrapped(c.sub(c.positions(&shape, axis)?, c.along(starts, 0, shape.len())?)?)?;
    let is_new = c.and(c.at_most(0, source)?, c.less(source, new[axis] as i64)?)?;
    c.select(is_new, c.apply(Op::TakeAlong { axis }, &[update, c.broadcast(source, &shape)?])?, cache)
}

fn one_hot(c: &Call) -> Result<ValueId> {
    let ((indices, mut shape), depth) = (c.ranked(0, 0)?, sizes(&[c.number(1)?.to_i64()])?[0]);
    let axis = c.axis(-1, shape.len() + 1)?;
    shape.insert(axis, 1);
    let indices = c.counted_from_end(c.reshape(indices, &shape)?, depth as i64)?;
    let is_hot = c.equal(indices, c.positions(&with_extent(&shape, axis, depth), axis)?)?;
    let value = |at: u64| c.slice(c.input(2)?, 0, at..at + 1, 1);
    c.select(is_hot, value(1)?, value(0)?)
}

/// Each element's column less its row.
fn diagonals(c: &Call) -> Result<ValueId> {
    let (_, shape) = c.ranked(0, 2)?;
    c.sub(c.positions(&shape, shape.len() - 1)?, c.positions(&shape, shape.len() - 2)?)
}

fn triangle(c: &Call) -> Result<ValueId> {
    let (x, diagonals, edge) = (c.input(0)?, diagonals(c)?, c.optional(1).map_or(Operand::from(0), Operand::from));
    let kept = if c.flag("upper", true)? { c.at_most(edge, diagonals) } else { c.at_most(diagonals, edge) };
    c.select(kept?, x, Scalar::Bool(false))
}

fn eye(c: &Call) -> Result<ValueId> {
    c.cast(c.equal(diagonals(c)?, c.int("k", 0)?)?, c.dtype_attribute("dtype", c.dtype(c.input(0)?))?)
}
