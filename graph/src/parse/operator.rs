//! Reads a node's attributes, resolving defaults and negative positions against its operands' shapes.

use super::fields::{Field, Object};
use super::{equation, window};
use crate::infer::check_arity;
use crate::op::{ACCUMULATIONS, Binary, Op, Reduction, Running, Unary};
use crate::window::Border;
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{ErrorKind, Result, fail, nearest, quoted};
use superopt_ir::scalar::Scalar;

/// The operators that are not a [`Unary`], [`Binary`], [`Reduction`] or [`Running`] and have no window, and the attributes of each.
const ATTRIBUTES: &[(&str, &[&str])] = &[
    ("gelu", &["approximate"]),
    ("cast", &["dtype", "rounds"]),
    ("bitcast", &["dtype"]),
    ("where", &[]),
    ("matmul", &["dtype"]),
    ("linear", &[]),
    ("einsum", &["equation"]),
    ("reshape", &["shape"]),
    ("broadcast", &["shape"]),
    ("transpose", &["perm"]),
    ("slice", &["axis", "start", "stop", "step"]),
    ("concat", &["axis"]),
    ("pad", &["pads", "value", "mode"]),
    ("iota", &["size", "dtype"]),
    ("literal", &["value", "dtype"]),
    ("gather", &["axis"]),
    ("take_along", &["axis"]),
    ("scatter", &["axis"]),
    ("bincount", &["size"]),
    ("sort", &["axis", "descending"]),
    ("argsort", &["axis", "descending"]),
    ("topk", &["k", "axis", "largest"]),
    ("argtopk", &["k", "axis", "largest"]),
    ("searchsorted", &["right"]),
    ("softmax", &["axis"]),
    ("log_softmax", &["axis"]),
    ("rms_norm", &["eps"]),
    ("layer_norm", &["eps"]),
    ("attention", &["scale", "causal"]),
    ("group_norm", &["groups", "eps"]),
    ("instance_norm", &["eps"]),
    ("batch_norm", &["eps"]),
];

fn operators() -> impl Iterator<Item = (&'static str, &'static [&'static str])> {
    let plain = Unary::ALL.iter().map(|unary| unary.name()).chain(Binary::ALL.iter().map(|binary| binary.name()));
    let reductions = Reduction::ALL.iter().map(|reduction| {
        (reduction.name(), if reduction.is_arg() { &["axis", "keepdims"][..] } else { &["axes", "keepdims"] })
    });
    let scans = Running::ALL.iter().map(|running| (running.name(), &["axis", "reverse"][..]));
    ATTRIBUTES
        .iter()
        .copied()
        .chain(plain.map(|name| (name, &[][..])))
        .chain(reductions)
        .chain(scans)
        .chain(ACCUMULATIONS.map(|(name, _)| (name, &["axis"][..])))
        .chain(window::operators())
}

/// The node's operator, once its keys are known to suit it.
pub(super) fn name(node: &Object) -> Result<&'static str> {
    let field = node.require("op")?;
    let word = field.keyword()?;
    // `LayerNorm` is `layer_norm` in another letter case.
    let letters = |name| str::bytes(name).filter(|&letter| letter != b'_');
    let Some((name, attributes)) = operators().find(|(name, _)| letters(name).eq(letters(&word))) else {
        let hint = nearest(&word, operators().map(|(name, _)| name));
        return Err(field.error(ErrorKind::Name, format!("unknown operator {}{hint}", quoted(field.text()?))));
    };
    node.allow(&[attributes, &["name", "op", "inputs"]].concat())?;
    Ok(name)
}

pub(super) fn read(name: &str, node: &Object, shapes: &[&[u64]]) -> Result<Op> {
    check_arity(name, shapes.len())?;
    let shape = shapes.first().copied().unwrap_or_default();
    let last = shape.len().saturating_sub(1);
    let any_axis = |field| axis(field, shape);
    let axis_or = |default| node.or("axis", default, any_axis);
    Ok(match name {
        "gelu" => Op::Unary(node.or("approximate", Unary::Gelu, |field| match field.keyword().as_deref() {
            Ok("none") => Ok(Unary::Gelu),
            Ok("tanh") => Ok(Unary::GeluTanh),
            _ => field.expected("\"none\" or \"tanh\""),
        })?),
        _ if let Some(unary) = Unary::from_name(name) => Op::Unary(unary),
        _ if let Some(binary) = Binary::from_name(name) => Op::Binary(binary),
        _ if let Some(reduction) = Reduction::from_name(name) => {
            let listed = || node.or("axes", (0..shape.len()).collect(), |field| field.each(any_axis));
            let axes = if reduction.is_arg() { vec![axis_or(last)?] } else { listed()? };
            Op::Reduce { reduction, axes, keepdims: node.or("keepdims", false, Field::flag)? }
        }
        "cast" if !node.or("rounds", true, Field::flag)? => Op::Narrow(node.require("dtype")?.dtype()?),
        "cast" => Op::Cast(node.require("dtype")?.dtype()?),
        "bitcast" => Op::Bitcast(node.require("dtype")?.dtype()?),
        "where" => Op::Where,
        _ if let Some(running) = Running::from_name(name) => {
            let shape = crate::infer::broadcast(shapes)?;
            let axis = node.or("axis", shape.len().saturating_sub(1), |field| axis(field, &shape))?;
            Op::Scan { running, axis, reverse: node.or("reverse", false, Field::flag)? }
        }
        "matmul" => node.or("dtype", Op::Matmul, |field| match field.dtype()? {
            DType::F32 => Ok(Op::WideMatmul),
            _ => field.expected("\"f32\""),
        })?,
        "linear" => Op::Linear,
        "einsum" => Op::Einsum(equation::read(node.require("equation")?.text()?, shapes)?),
        "reshape" => Op::Reshape(reshaped(node.require("shape")?, shape)?),
        "broadcast" => Op::Broadcast(expanded(node.require("shape")?, shape)?),
        "transpose" => Op::Transpose(match node.get("perm") {
            Some(perm) => perm.each(any_axis)?,
            None if last == 0 => fail!(Shape, "cannot swap the last two axes of {shape:?}"),
            None => (0..last - 1).chain([last, last - 1]).collect(),
        }),
        "slice" => slice(node, shape)?,
        "concat" => Op::Concat { axis: any_axis(node.require("axis")?)? },
        "pad" => {
            let amounts = |field: Field| match field.each(Field::integer)?[..] {
                [before, after] => Ok([before, after]),
                _ => field.expected("a [before, after] for each axis"),
            };
            let value = node.or("value", Scalar::Int(0), Field::scalar)?;
            let pads = node.require("pads")?.each(amounts)?;
            match node.or("mode", None, border)? {
                None => Op::Pad { pads, value },
                Some(_) if node.get("value").is_some() => fail!(Syntax, "\"value\" needs the mode \"constant\""),
                Some(border) => Op::Extend { pads, border },
            }
        }
        "iota" => Op::Iota { size: node.require("size")?.size()?, dtype: node.or("dtype", DType::I32, Field::dtype)? },
        "literal" => Op::Literal(literal(node.require("value")?, node.require("dtype")?.dtype()?)?),
        "gather" => Op::Gather { axis: axis_or(0)? },
        "take_along" => Op::TakeAlong { axis: axis_or(last)? },
        "scatter" => Op::Scatter { axis: axis_or(0)? },
        _ if let Some(&(_, monoid)) = ACCUMULATIONS.iter().find(|own| own.0 == name) => {
            Op::Accumulate { axis: axis_or(0)?, monoid }
        }
        "bincount" => Op::Bincount { size: node.require("size")?.size()? },
        "sort" | "argsort" => {
            let descending = node.or("descending", false, Field::flag)?;
            Op::Sort { axis: axis_or(last)?, descending, count: None, gives_positions: name == "argsort" }
        }
        "topk" | "argtopk" => {
            let (descending, count) = (node.or("largest", true, Field::flag)?, Some(node.require("k")?.size()?));
            Op::Sort { axis: axis_or(last)?, descending, count, gives_positions: name == "argtopk" }
        }
        "searchsorted" => Op::SearchSorted { right: node.or("right", false, Field::flag)? },
        "softmax" => Op::Softmax { axis: axis_or(last)? },
        "log_softmax" => Op::LogSoftmax { axis: axis_or(last)? },
        "rms_norm" => Op::RmsNorm { eps: node.or("eps", 1e-6, Field::real)? },
        "layer_norm" => Op::LayerNorm { eps: node.or("eps", 1e-5, Field::real)? },
        "attention" => {
            let scale = node.or("scale", (shape.last().copied().unwrap_or(1) as f64).powf(-0.5), Field::real)?;
            Op::Attention { scale, causal: node.or("causal", false, Field::flag)? }
        }
        "group_norm" => {
            Op::GroupNorm { groups: node.require("groups")?.size()?, eps: node.or("eps", 1e-5, Field::real)? }
        }
        "instance_norm" => {
            Op::GroupNorm { groups: shape.get(1).map_or(1, |&own| own.max(1)), eps: node.or("eps", 1e-5, Field::real)? }
        }
        "batch_norm" => Op::BatchNorm { eps: node.or("eps", 1e-5, Field::real)? },
        _ => Op::Windowed(window::read(name, node, shapes)?),
    })
}

pub(super) fn axis(field: Field, shape: &[u64]) -> Result<usize> {
    let (axis, rank) = (field.integer()?, shape.len().max(1) as i64);
    if !(-rank..rank).contains(&axis) {
        return Err(field.error(ErrorKind::Shape, format!("shape {shape:?} has no axis {axis}")));
    }
    Ok(axis.rem_euclid(rank) as usize)
}

/// Sizes, with `None` for each -1.
fn open_sizes(field: Field) -> Result<Vec<Option<u64>>> {
    field.each(|size| if size.integer()? == -1 { Ok(None) } else { size.size().map(Some) })
}

fn reshaped(field: Field, shape: &[u64]) -> Result<Vec<u64>> {
    let sizes = open_sizes(field)?;
    let known = sizes.iter().flatten().fold(1u64, |product, &size| product.saturating_mul(size));
    let elements: u64 = shape.iter().product();
    match sizes.iter().filter(|size| size.is_none()).count() {
        2.. => fail!(Shape, "\"shape\" may hold only one -1"),
        1 if known == 0 || !elements.is_multiple_of(known) => {
            fail!(Shape, "cannot work out the -1: {shape:?} has {elements} elements, and the other sizes give {known}")
        }
        _ => Ok(sizes.iter().map(|size| size.unwrap_or_else(|| elements / known)).collect()),
    }
}

fn expanded(field: Field, shape: &[u64]) -> Result<Vec<u64>> {
    let sizes = open_sizes(field)?;
    let size = |position: usize| match (sizes[position], (position + shape.len()).checked_sub(sizes.len())) {
        (Some(size), _) => Ok(size),
        (None, Some(axis)) => Ok(shape[axis]),
        (None, None) => fail!(Shape, "-1 keeps an extent of {shape:?}, and cannot stand for a new axis"),
    };
    (0..sizes.len()).map(size).collect()
}

fn slice(node: &Object, shape: &[u64]) -> Result<Op> {
    let axis = axis(node.require("axis")?, shape)?;
    let extent = shape.get(axis).copied().unwrap_or(0);
    let bound = |field: Field| {
        field.integer().map(|at| if at < 0 { extent.saturating_add_signed(at) } else { extent.min(at as u64) })
    };
    let step = node.or("step", 1, |field| match field.integer()? {
        step @ 1.. => Ok((step as u64).min(extent.max(1))),
        _ => field.expected("a step of 1 or more"),
    })?;
    let start = node.or("start", 0, bound)?;
    Ok(Op::Slice { axis, start, stop: node.or("stop", extent, bound)?.max(start), step })
}

fn border(field: Field) -> Result<Option<Border>> {
    match field.keyword()?.as_str() {
        "constant" => Ok(None),
        word if let Some(border) = Border::from_name(word) => Ok(Some(border)),
        _ => field.expected("\"constant\", \"reflect\", \"replicate\" or \"circular\""),
    }
}

fn literal(field: Field, dtype: DType) -> Result<Array> {
    let (mut shape, mut level) = (Vec::new(), vec![field]);
    while let Some(first) = level.first().filter(|first| first.is_list()) {
        let extent = first.items().len();
        if let Some(odd) = level.iter().find(|list| !list.is_list() || list.items().len() != extent) {
            return odd.expected(&format!("a list of {extent}, like the first at this depth,"));
        }
        shape.push(extent as u64);
        level = level.into_iter().flat_map(Field::items).collect();
    }
    let element = |field: Field| {
        let value = field.scalar()?;
        let fits = dtype.kind() != Kind::Int || value.cast(dtype).to_f64() == value.to_f64();
        if fits { Ok(value) } else { field.expected(&format!("a value of {dtype}")) }
    };
    Ok(Array::from_values(shape, dtype, level.into_iter().map(element).collect::<Result<Vec<_>>>()?))
}
