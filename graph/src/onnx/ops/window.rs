//! Convolution, pooling and resizing.

use super::{Call, Entry};
use crate::build::{Build, lowest};
use crate::graph::ValueId;
use crate::limits;
use crate::op::Op;
use crate::window::{Pooling, Side, Windowed};
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;

pub(super) const OPERATORS: &[Entry] = &[
    ("Conv", conv),
    ("ConvTranspose", conv_transpose),
    ("MaxPool", max_pool),
    ("AveragePool", average_pool),
    ("Resize", resize),
];

/// A window along one axis. Its padding may differ at the two ends, so it is added apart, and `side` has none.
struct Geometry {
    kernel: u64,
    side: Side,
    pads: [u64; 2],
    /// What `ceil_mode` adds at the end.
    overhang: u64,
}

/// The first input, and its spatial extents.
fn image(c: &Call) -> Result<(ValueId, Vec<u64>)> {
    match c.ranked(0, 3)? {
        (x, shape) if shape.len() <= 5 => Ok((x, shape[2..].to_vec())),
        _ => fail!(Unsupported, "a window over more than three axes is not supported"),
    }
}

fn sizes(c: &Call, name: &str, count: usize, least: u64) -> Result<Option<Vec<u64>>> {
    let Some(list) = c.ints(name)? else { return Ok(None) };
    if list.len() != count || list.iter().any(|&size| !(least..=limits::WINDOW).contains(&(size as u64))) {
        fail!(Shape, "{name:?} needs {count} sizes from {least} to {}", limits::WINDOW);
    }
    Ok(Some(list.iter().map(|&size| size as u64).collect()))
}

/// The windows as listed, and the `auto_pad` that may overrule their padding.
fn listed(c: &Call, rank: usize, weights: Option<ValueId>) -> Result<(Vec<Geometry>, &'static str)> {
    let kernel = weights.map(|w| c.shape(w)[2..].to_vec()).or(sizes(c, "kernel_shape", rank, 1)?);
    let Some(kernel) = kernel else { fail!(Syntax, "\"kernel_shape\" is missing") };
    if kernel.len() != rank || kernel.iter().any(|size| !(1..=limits::WINDOW).contains(size)) {
        fail!(Shape, "the kernel {kernel:?} needs {rank} sizes from 1 to {}", limits::WINDOW);
    }
    let [stride, dilation] = ["strides", "dilations"].map(|name| sizes(c, name, rank, 1));
    let (stride, dilation) = (stride?.unwrap_or(vec![1; rank]), dilation?.unwrap_or(vec![1; rank]));
    let pads = sizes(c, "pads", 2 * rank, 0)?.unwrap_or(vec![0; 2 * rank]);
    let mode = c.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let geometry = |at: usize| Geometry {
        kernel: kernel[at],
        side: Side { stride: stride[at], padding: 0, dilation: dilation[at] },
        pads: if mode == "NOTSET" { [pads[at], pads[rank + at]] } else { [0, 0] },
        overhang: 0,
    };
    Ok(((0..rank).map(geometry).collect(), mode))
}

fn sliding(c: &Call, extents: &[u64], weights: Option<ValueId>) -> Result<Vec<Geometry>> {
    let (mut all, mode) = listed(c, extents.len(), weights)?;
    let rounds_up = weights.is_none() && c.flag("ceil_mode", false)? && mode == "NOTSET";
    for (own, &extent) in all.iter_mut().zip(extents) {
        let (stride, span) = (own.side.stride, own.side.span(own.kernel));
        let same = (extent.saturating_sub(1) / stride * stride + span).saturating_sub(extent);
        match mode {
            "SAME_UPPER" => own.pads = [same / 2, same - same / 2],
            "SAME_LOWER" => own.pads = [same - same / 2, same / 2],
            _ => {}
        }
        let padded = own.pads[0] + extent + own.pads[1];
        let last_start = padded.saturating_sub(span).next_multiple_of(stride);
        if rounds_up && last_start < own.pads[0] + extent {
            own.overhang = (last_start + span).saturating_sub(padded);
        }
    }
    Ok(all)
}

fn padded(c: &Call, x: ValueId, all: &[Geometry], value: Scalar) -> Result<ValueId> {
    let pads = all.iter().map(|own| [own.pads[0] as i64, (own.pads[1] + own.overhang) as i64]);
    c.pad(x, &Vec::from_iter([[0, 0]; 2].into_iter().chain(pads)), value)
}

fn convolved(c: &Call, op: Windowed, x: ValueId) -> Result<ValueId> {
    c.apply(Op::Windowed(op), &Vec::from_iter([x, c.input(1)?].into_iter().chain(c.optional(2))))
}

fn conv(c: &Call) -> Result<ValueId> {
    let (x, extents) = image(c)?;
    let all = sliding(c, &extents, Some(c.ranked(1, 3)?.0))?;
    let (sides, groups) = (all.iter().map(|own| own.side).collect(), c.int("group", 1)?.max(0) as u64);
    convolved(c, Windowed::Conv { sides, groups }, padded(c, x, &all, Scalar::Int(0))?)
}

/// What both ends lose is the operator's padding, and the rest is cropped or added afterwards.
fn conv_transpose(c: &Call) -> Result<ValueId> {
    let ((x, extents), w) = (image(c)?, c.ranked(1, 3)?.0);
    let rank = extents.len();
    let ((all, mode), wanted) = (listed(c, rank, Some(w))?, sizes(c, "output_shape", rank, 1)?);
    let extra = sizes(c, "output_padding", rank, 0)?.unwrap_or(vec![0; rank]);
    let (mut sides, mut rest) = (Vec::new(), vec![[0, 0]; 2]);
    for (at, own) in all.iter().enumerate() {
        let whole = (extents[at].saturating_sub(1) * own.side.stride + own.side.span(own.kernel) + extra[at]) as i64;
        let same = mode.starts_with("SAME").then_some(extents[at] * own.side.stride);
        let lost = wanted.as_ref().map(|sizes| sizes[at]).or(same).map_or(own.pads.map(|pad| pad as i64), |size| {
            let (total, half) = (whole - size as i64, (whole - size as i64).div_euclid(2));
            if mode == "SAME_UPPER" { [half, total - half] } else { [total - half, half] }
        });
        let padding = lost[0].min(lost[1]).max(0);
        sides.push(Side { padding: padding as u64, ..own.side });
        rest.push(lost.map(|own| padding - own));
    }
    let op = Windowed::ConvTranspose { sides, groups: c.int("group", 1)?.max(0) as u64, output_padding: extra };
    if rest.iter().flatten().all(|&amount| amount <= 0) {
        return c.pad(convolved(c, op, x)?, &rest, Scalar::Int(0));
    }
    let y = c.pad(c.apply(Op::Windowed(op), &[x, w])?, &rest, Scalar::Int(0))?;
    c.optional(2).map_or(Ok(y), |bias| c.add(y, c.along(bias, 1, rank + 2)?))
}

fn pooled(c: &Call, pooling: Pooling, x: ValueId, all: &[Geometry]) -> Result<ValueId> {
    let x = padded(c, x, all, if pooling == Pooling::Max { lowest(c.dtype(x)) } else { Scalar::Int(0) })?;
    let (kernel, sides) = all.iter().map(|own| (own.kernel, own.side)).unzip();
    c.apply(Op::Windowed(Windowed::Pool { pooling, kernel, sides, ceil_mode: false, count_include_pad: true }), &[x])
}

fn max_pool(c: &Call) -> Result<ValueId> {
    c.ignore(&["storage_order"]);
    let (x, extents) = image(c)?;
    pooled(c, Pooling::Max, x, &sliding(c, &extents, None)?)
}

/// The average with zeros outside, over the share of each window that counts.
fn average_pool(c: &Call) -> Result<ValueId> {
    let (x, mut counted) = image(c)?;
    let mut all = sliding(c, &counted, None)?;
    let average = pooled(c, Pooling::Average, x, &all)?;
    if c.flag("count_include_pad", false)? {
        counted
            .iter_mut()
            .zip(&mut all)
            .for_each(|(extent, own)| *extent += std::mem::take(&mut own.pads).iter().sum::<u64>());
    }
    if all.iter().all(|own| (own.pads, own.overhang) == ([0, 0], 0)) {
        return Ok(average);
    }
    let ones = c.filled(&[&[1, 1], &counted[..]].concat(), c.dtype(x), Scalar::Int(1))?;
    c.div(average, pooled(c, Pooling::Average, ones, &all)?)
}

/// Each axis in turn, by tables of positions and weights, since ONNX has many ways to place them.
fn resize(c: &Call) -> Result<ValueId> {
    let (x, shape) = c.ranked(0, 1)?;
    c.ignore(&["cubic_coeff_a", "extrapolation_value", "exclude_outside"]);
    c.optional(1);
    c.choice("keep_aspect_ratio_policy", &["stretch"])?;
    if c.flag("antialias", false)? {
        fail!(Unsupported, "antialiasing is not supported");
    }
    let is_linear = c.choice("mode", &["nearest", "linear"])? == "linear";
    let rounding = c.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?;
    let placings = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"];
    let placing = c.choice("coordinate_transformation_mode", &placings)?;
    let axes =
        c.ints("axes")?.map_or(Ok((0..shape.len()).collect()), |list| super::super::call::axes(list, shape.len()))?;
    let listed = |position| c.optional(position).map_or(Ok(Vec::new()), |_| c.known(position));
    let (scales, sizes) = (listed(2)?, listed(3)?);
    if scales.len() + sizes.len() != axes.len() || scales.is_empty() == sizes.is_empty() {
        fail!(Shape, "it needs either a scale or a size for each of {} axes", axes.len());
    }
    let mut y = if is_linear && c.dtype(x).kind() == Kind::Real { c.cast(x, DType::F32)? } else { x };
    for (at, &axis) in axes.iter().enumerate() {
        let from = shape[axis] as f64;
        let exact = sizes.get(at).map_or_else(|| scales[at].to_f64() * from, |size| size.to_f64());
        let (to, scale) = (exact.floor(), exact / from);
        if scale == 1.0 {
            continue;
        }
        if from == 0.0 || !(1.0..=limits::LITERAL_ELEMENTS as f64).contains(&to) {
            fail!(
                Limit,
                "it cannot resize {from} to {to}: the result needs 1 to {} positions",
                limits::LITERAL_ELEMENTS
            );
        }
        let source = |own: f64| match placing {
            "asymmetric" => own / scale,
            "align_corners" if to > 1.0 => own * (from - 1.0) / (to - 1.0),
            "align_corners" | "pytorch_half_pixel" if to == 1.0 => 0.0,
            "half_pixel_symmetric" => from / 2.0 * (1.0 - to / exact) + (own + 0.5) / scale - 0.5,
            _ => (own + 0.5) / scale - 0.5,
        };
        let table = |dtype: DType, value: &dyn Fn(f64) -> f64| {
            let values = (0..to as u64).map(|own| Scalar::real(value(source(own as f64).clamp(0.0, from - 1.0))));
            c.constant(Array::from_values(vec![to as u64], dtype, values))
        };
        let taken = |round: &dyn Fn(f64) -> f64| c.gather(y, axis, table(DType::I64, round)?);
        y = match rounding {
            _ if is_linear && c.dtype(y) != DType::F32 => fail!(Unsupported, "linear resizing needs a float type"),
            _ if is_linear => {
                let share = |value: &dyn Fn(f64) -> f64| c.along(table(DType::F32, value)?, axis, shape.len());
                let below = c.mul(taken(&f64::floor)?, share(&|own| 1.0 - own.fract())?)?;
                c.add(below, c.mul(taken(&f64::ceil)?, share(&f64::fract)?)?)?
            }
            "floor" => taken(&f64::floor)?,
            "ceil" => taken(&f64::ceil)?,
            "round_prefer_ceil" => taken(&|own| (own + 0.5).floor())?,
            _ => taken(&|own| (own - 0.5).ceil())?,
        };
    }
    c.cast(y, c.dtype(x))
}
