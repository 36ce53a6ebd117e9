//! Reads the attributes of operators over spatial axes.

use super::fields::{Field, Object};
use crate::window::{ADAPTIVE_AVG, ADAPTIVE_MAX, AVG_POOL, CONV, CONV_TRANSPOSE, MAX_POOL};
use crate::window::{Interpolation, Pooling, Side, Windowed};
use superopt_ir::error::{Result, fail};

const ATTRIBUTES: [([&str; 3], &[&str]); 6] = [
    (CONV, &["stride", "padding", "dilation", "groups"]),
    (CONV_TRANSPOSE, &["stride", "padding", "dilation", "groups", "output_padding"]),
    (MAX_POOL, &["kernel", "stride", "padding", "dilation", "ceil_mode"]),
    (AVG_POOL, &["kernel", "stride", "padding", "dilation", "ceil_mode", "count_include_pad"]),
    (ADAPTIVE_MAX, &["size"]),
    (ADAPTIVE_AVG, &["size"]),
];

pub(super) fn operators() -> impl Iterator<Item = (&'static str, &'static [&'static str])> {
    let ranked = ATTRIBUTES.into_iter().flat_map(|(names, attributes)| names.map(|name| (name, attributes)));
    ranked.chain([("resize", &["size", "mode", "align_corners"][..])])
}

pub(super) fn read(name: &str, node: &Object, shapes: &[&[u64]]) -> Result<Windowed> {
    let find = |(names, _): ([&'static str; 3], _)| Some((names, 1 + names.iter().position(|own| *own == name)?));
    let Some((names, rank)) = ATTRIBUTES.into_iter().find_map(find) else { return resize(node, shapes[0]) };
    let sizes_or = |key: &str, default: u64| node.or(key, vec![default; rank], |field| sizes(field, rank));
    let pooling = if names == MAX_POOL || names == ADAPTIVE_MAX { Pooling::Max } else { Pooling::Average };
    if names == ADAPTIVE_MAX || names == ADAPTIVE_AVG {
        return Ok(Windowed::AdaptivePool { pooling, size: sizes(node.require("size")?, rank)? });
    }
    let dilation = sizes_or("dilation", 1)?;
    let sides = |stride: Vec<u64>, padding: Vec<u64>| {
        (0..rank).map(|at| Side { stride: stride[at], padding: padding[at], dilation: dilation[at] }).collect()
    };
    if names == MAX_POOL || names == AVG_POOL {
        let kernel = sizes(node.require("kernel")?, rank)?;
        let sides = sides(node.or("stride", kernel.clone(), |field| sizes(field, rank))?, sizes_or("padding", 0)?);
        let ceil_mode = node.or("ceil_mode", false, Field::flag)?;
        let count_include_pad = node.or("count_include_pad", true, Field::flag)?;
        return Ok(Windowed::Pool { pooling, kernel, sides, ceil_mode, count_include_pad });
    }
    let (stride, groups) = (sizes_or("stride", 1)?, node.or("groups", 1, Field::size)?);
    if names == CONV_TRANSPOSE {
        let (sides, output_padding) = (sides(stride, sizes_or("padding", 0)?), sizes_or("output_padding", 0)?);
        return Ok(Windowed::ConvTranspose { sides, groups, output_padding });
    }
    let padding = node.or("padding", vec![0; rank], |field| match field.keyword().as_deref() {
        Ok("valid") => Ok(vec![0; rank]),
        Ok("same") => {
            let reach =
                |at: usize| shapes[1].get(2 + at).map_or(0, |k| k.saturating_sub(1).saturating_mul(dilation[at]));
            if (0..rank).any(|at| stride[at] != 1 || reach(at) % 2 == 1) {
                fail!(Unsupported, "\"same\" needs stride 1 and equal padding on both sides; use a pad node");
            }
            Ok((0..rank).map(|at| reach(at) / 2).collect())
        }
        _ => sizes(field, rank),
    })?;
    Ok(Windowed::Conv { sides: sides(stride, padding), groups })
}

fn sizes(field: Field, rank: usize) -> Result<Vec<u64>> {
    match field.each(Field::size)? {
        one if one.len() == 1 => Ok(one.repeat(rank)),
        each if each.len() == rank => Ok(each),
        _ => {
            field.expected(["one size", "one size or [height, width]", "one size or [depth, height, width]"][rank - 1])
        }
    }
}

/// As in PyTorch, the input has a batch, so one size stands for all its axes but two.
fn resize(node: &Object, shape: &[u64]) -> Result<Windowed> {
    if !(3..=5).contains(&shape.len()) {
        fail!(Shape, "resize needs an input of [N, C] and one to three more axes, and has {shape:?}");
    }
    let interpolation = node.or("mode", Interpolation::Nearest, |field| match field.keyword().as_deref() {
        Ok("nearest") => Ok(Interpolation::Nearest),
        Ok("linear" | "bilinear" | "trilinear") => Ok(Interpolation::Linear),
        _ => field.expected("\"nearest\" or \"linear\""),
    })?;
    let align_corners = node.or("align_corners", false, Field::flag)?;
    if align_corners && interpolation == Interpolation::Nearest {
        fail!(Syntax, "\"align_corners\" needs the mode \"linear\"");
    }
    Ok(Windowed::Resize { interpolation, size: sizes(node.require("size")?, shape.len() - 2)?, align_corners })
}
