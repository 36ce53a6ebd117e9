//! Convolution and pooling over one or two axes. One axis is two, with a height of 1.

use super::{Call, Entry};
use crate::build::{Build, lowest};
use crate::graph::ValueId;
use crate::limits;
use crate::op::{Op, Window};
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;

pub(super) const OPERATORS: &[Entry] = &[("Conv", conv), ("MaxPool", max_pool), ("AveragePool", average_pool)];

struct Geometry {
    kernel: [u64; 2],
    stride: [u64; 2],
    dilation: [u64; 2],
    /// Before and after each axis.
    pads: [[u64; 2]; 2],
    /// What `ceil_mode` adds after each axis.
    overhang: [u64; 2],
}

/// An input as `[N, C, H, W]`.
fn planar(c: &Call, position: usize) -> Result<ValueId> {
    match c.ranked(position, 3)? {
        (x, shape) if shape.len() == 3 => c.reshape(x, &[shape[0], shape[1], 1, shape[2]]),
        (x, shape) if shape.len() == 4 => Ok(x),
        _ => fail!(Unsupported, "a window over more than two axes is not supported"),
    }
}

/// The result with as many axes as the first input.
fn restored(c: &Call, y: ValueId) -> Result<ValueId> {
    let shape = c.shape(y);
    if c.shape(c.input(0)?).len() == 3 { c.reshape(y, &[shape[0], shape[1], shape[3]]) } else { Ok(y) }
}

impl Geometry {
    fn read(c: &Call, x: ValueId, kernel: Option<[u64; 2]>) -> Result<Self> {
        let (sides, extents) = (c.shape(c.input(0)?).len() - 2, c.shape(x));
        let pair = |name: &str, list: &[i64], least: u64| {
            if list.len() != sides || list.iter().any(|&size| !(least..=limits::WINDOW).contains(&(size as u64))) {
                fail!(Shape, "{name:?} needs sizes from {least} to {} for {sides} axes", limits::WINDOW);
            }
            Ok([if sides == 2 { list[0] as u64 } else { least }, list[sides - 1] as u64])
        };
        let sizes = |name| c.ints(name)?.map(|list| pair(name, list, 1)).transpose();
        let Some(kernel) = kernel.or(sizes("kernel_shape")?) else { fail!(Syntax, "\"kernel_shape\" is missing") };
        let (stride, dilation) = (sizes("strides")?.unwrap_or([1, 1]), sizes("dilations")?.unwrap_or([1, 1]));
        let listed = c.ints("pads")?.unwrap_or(&[0; 4][..2 * sides]);
        let (before, after) = listed.split_at(listed.len() / 2);
        let (before, after) = (pair("pads", before, 0)?, pair("pads", after, 0)?);
        let mode = c.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
        let rounds_up = c.node.op != "Conv" && c.flag("ceil_mode", false)? && mode == "NOTSET";
        let mut geometry = Geometry { kernel, stride, dilation, pads: [[0; 2]; 2], overhang: [0; 2] };
        for side in 0..2 {
            let (extent, stride) = (extents[2 + side], stride[side]);
            let span = kernel[side].saturating_sub(1) * dilation[side] + 1;
            let same = (extent.saturating_sub(1) / stride * stride + span).saturating_sub(extent);
            let [before, after] = match mode {
                "NOTSET" => [before[side], after[side]],
                "VALID" => [0, 0],
                "SAME_UPPER" => [same / 2, same - same / 2],
                _ => [same - same / 2, same / 2],
            };
            geometry.pads[side] = [before, after];
            let last_start = (before + extent + after).saturating_sub(span).next_multiple_of(stride);
            if rounds_up && last_start < before + extent {
                geometry.overhang[side] = (last_start + span).saturating_sub(before + extent + after);
            }
        }
        Ok(geometry)
    }

    fn of_pool(c: &Call, x: ValueId) -> Result<Self> {
        match Self::read(c, x, None)? {
            geometry @ Geometry { dilation: [1, 1], .. } => Ok(geometry),
            _ => fail!(Unsupported, "pooling with dilation is not supported"),
        }
    }

    /// `x` with all padding added, and the window to move over it.
    fn padded(&self, c: &Call, x: ValueId, value: Scalar) -> Result<(ValueId, Window)> {
        let side = |side: usize| [self.pads[side][0] as i64, (self.pads[side][1] + self.overhang[side]) as i64];
        Ok((c.pad(x, &[[0, 0], [0, 0], side(0), side(1)], value)?, Window { stride: self.stride, padding: [0, 0] }))
    }

    fn average(&self, c: &Call, x: ValueId) -> Result<ValueId> {
        let (x, window) = self.padded(c, x, Scalar::Int(0))?;
        c.apply(Op::AvgPool2d { kernel: self.kernel, window }, &[x])
    }
}

fn conv(c: &Call) -> Result<ValueId> {
    let (x, weights) = (planar(c, 0)?, planar(c, 1)?);
    let geometry = Geometry::read(c, x, Some([2, 3].map(|axis| c.shape(weights)[axis])))?;
    let (x, window) = geometry.padded(c, x, Scalar::Int(0))?;
    let op = Op::Conv2d { window, dilation: geometry.dilation, groups: c.int("group", 1)?.max(0) as u64 };
    restored(c, c.apply(op, &[x, weights].into_iter().chain(c.optional(2)).collect::<Vec<_>>())?)
}

fn max_pool(c: &Call) -> Result<ValueId> {
    c.ignore(&["storage_order"]);
    let x = planar(c, 0)?;
    let geometry = Geometry::of_pool(c, x)?;
    let (x, window) = geometry.padded(c, x, lowest(c.dtype(x)))?;
    restored(c, c.apply(Op::MaxPool2d { kernel: geometry.kernel, window }, &[x])?)
}

/// The average with zeros outside, over the share of each window that counts.
fn average_pool(c: &Call) -> Result<ValueId> {
    let x = planar(c, 0)?;
    let mut geometry = Geometry::of_pool(c, x)?;
    let (mut average, mut counted) = (geometry.average(c, x)?, c.shape(x));
    if c.flag("count_include_pad", false)? {
        (0..2).for_each(|side| counted[2 + side] += std::mem::take(&mut geometry.pads[side]).iter().sum::<u64>());
    }
    if (geometry.pads, geometry.overhang) != Default::default() {
        let ones = c.filled(&[1, 1, counted[2], counted[3]], c.dtype(x), Scalar::Int(1))?;
        average = c.div(average, geometry.average(c, ones)?)?;
    }
    restored(c, average)
}
