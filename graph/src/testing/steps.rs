//! The steps of a random graph: the parts of real models, and every operator somewhere.
//!
//! A step takes and gives a float tensor of rank 2 or more, of about unit size. Functions that jump
//! see only inputs, so that no rounding can change their results.

use super::generator::Generator as G;
use crate::graph::ValueId;
use crate::infer::with_extent;
use crate::op::Binary::*;
use crate::op::{Equation, Op, Reduction, Running, Unary};
use crate::window::{Border, Interpolation, Pooling, Side, Windowed};
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::error::Result;
use superopt_ir::scalar::{Monoid, Scalar};

type Step = fn(&mut G, ValueId) -> Result<ValueId>;

/// With how often each is drawn.
pub(super) const STEPS: &[(usize, Step)] = &[
    (10, product),
    (3, gated_product),
    (2, quantised_product),
    (2, einsum),
    (6, norm),
    (3, softmax),
    (4, spelled_attention),
    (3, attention),
    (5, activation),
    (2, positive_function),
    (6, combine),
    (4, reduce),
    (3, scan),
    (5, rearrange),
    (3, resize),
    (4, index),
    (2, jump),
    (2, integer_arithmetic),
    (4, window),
    (2, order),
    (2, narrow_product),
    (5, gradients),
];

fn product(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (depth, width) = (g.last(x).1, g.extent());
    if g.rng.bool() {
        let w = g.weights(&[depth, width], depth)?;
        return g.node(Op::Matmul, &[x, w]);
    }
    let mut operands = vec![x, g.weights(&[width, depth], depth)?];
    if g.rng.u8(..3) == 0 {
        operands.push(g.normal(&[width], 0.0, 0.5)?);
    }
    g.node(Op::Linear, &operands)
}

fn gated_product(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (depth, width) = (g.last(x).1, g.extent());
    let mut project = || g.weights(&[width, depth], depth).and_then(|w| g.node(Op::Linear, &[x, w]));
    let (gate, up) = (project()?, project()?);
    let gate = activation(g, gate)?;
    g.binary(Mul, gate, up)
}

fn quantised_product(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (depth, width) = (g.last(x).1, g.extent());
    let (codes, scales) = (g.integers(&[width, depth], DType::I8, -127, 128)?, g.normal(&[width, 1], 0.003, 0.0005)?);
    let codes = g.node(Op::Cast(g.dtype), &[codes])?;
    let w = g.binary(Mul, codes, scales)?;
    g.node(Op::Linear, &[x, w])
}

fn einsum(g: &mut G, x: ValueId) -> Result<ValueId> {
    let ((last, depth), width) = (g.last(x), g.extent());
    let own: Vec<char> = ('a'..).take(last + 1).collect();
    let w = g.weights(&[g.shape(x)[0], width, depth], depth)?;
    let result = [&own[..last], &['z']].concat();
    g.node(Op::Einsum(Equation { operands: vec![own.clone(), vec!['a', 'z', own[last]]], result }), &[x, w])
}

fn reduced(g: &mut G, reduction: Reduction, x: ValueId, axis: usize) -> Result<ValueId> {
    g.node(Op::Reduce { reduction, axes: vec![axis], keepdims: true }, &[x])
}

fn norm(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (last, width) = g.last(x);
    let (form, mut operands) = (g.rng.u8(..5), vec![x]);
    if form == 0 {
        let wide = g.node(Op::Cast(DType::F32), &[x])?;
        let square = g.binary(Pow, wide, 2)?;
        let mean = reduced(g, Reduction::Mean, square, last)?;
        let padded = g.binary(Add, mean, 1e-2)?;
        let scale = g.node(Op::Unary(Unary::Rsqrt), &[padded])?;
        let scaled = g.binary(Mul, wide, scale)?;
        let may_stay_wide = g.dtype.is_half() && width % 2 == 0;
        return g.node(if may_stay_wide { Op::Narrow(g.dtype) } else { Op::Cast(g.dtype) }, &[scaled]);
    }
    for mean in [1.0, 0.0].into_iter().take(g.rng.usize(..=if form < 3 { 1 } else { 2 })) {
        operands.push(g.normal(&[width], mean, 0.1)?);
    }
    // A short row can have a variance near 0.
    let eps = if width < 8 { 0.1 } else { 1e-5 };
    g.node(if form < 3 { Op::RmsNorm { eps } } else { Op::LayerNorm { eps } }, &operands)
}

fn softmax_along(g: &mut G, x: ValueId, axis: usize) -> Result<ValueId> {
    if g.rng.u8(..3) > 0 {
        return g.node(Op::Softmax { axis }, &[x]);
    }
    let max = reduced(g, Reduction::Max, x, axis)?;
    let shifted = g.binary(Sub, x, max)?;
    let exp = g.node(Op::Unary(Unary::Exp), &[shifted])?;
    let sum = reduced(g, Reduction::Sum, exp, axis)?;
    g.binary(Div, exp, sum)
}

fn softmax(g: &mut G, x: ValueId) -> Result<ValueId> {
    let axis = g.axis(x).0;
    if g.rng.u8(..3) == 0 { g.node(Op::LogSoftmax { axis }, &[x]) } else { softmax_along(g, x, axis) }
}

/// Hides some columns of each row, by their positions or by lengths in an input. One stays.
fn mask(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (last, columns) = g.last(x);
    let column = g.node(Op::Iota { size: columns, dtype: DType::I32 }, &[])?;
    let visible = if g.rng.bool() {
        let shape: Vec<u64> = g.shape(x)[..last].iter().map(|&extent| g.pick(&[1, extent])).chain([1]).collect();
        let (limit, comparison) = (g.integers(&shape, DType::I32, 0, columns as i64)?, g.pick(&[Le, Le, Ge]));
        g.binary(comparison, column, limit)?
    } else {
        let size = g.shape(x)[last - 1];
        let row = g.node(Op::Iota { size, dtype: DType::I32 }, &[])?;
        let (row, lead) = (g.node(Op::Reshape(vec![size, 1]), &[row])?, g.rng.i64(0..4));
        let limit = g.binary(Add, row, lead)?;
        g.binary(Le, column, limit)?
    };
    g.select(visible, x, f64::NEG_INFINITY)
}

fn spelled_attention(g: &mut G, q: ValueId) -> Result<ValueId> {
    let ((last, depth), keys, width) = (g.last(q), g.extent(), g.extent());
    let batch = &g.shape(q)[..last - 1];
    let k = g.normal(&[batch, &[keys, depth]].concat(), 0.0, 1.0)?;
    let v = g.normal(&[batch, &[keys, width]].concat(), 0.0, 1.0)?;
    let turned = g.node(Op::Transpose((0..last - 1).chain([last, last - 1]).collect()), &[k])?;
    let mut scores = g.node(Op::Matmul, &[q, turned])?;
    scores = g.binary(Div, scores, (depth as f64).sqrt())?;
    if g.rng.u8(..4) == 0 {
        scores = g.node(Op::Unary(Unary::Tanh), &[scores])?;
    }
    if g.rng.bool() {
        scores = mask(g, scores)?;
    }
    let weights = softmax_along(g, scores, last)?;
    g.node(Op::Matmul, &[weights, v])
}

fn attention(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (last, depth) = g.last(x);
    let (rows, heads) = (g.shape(x)[last - 1], g.shape(x)[..last - 1].iter().product());
    let q = g.node(Op::Reshape(vec![heads, rows, depth]), &[x])?;
    let (key_heads, keys, other) = (g.pick(&[1, heads]), g.extent(), g.extent());
    let width = g.pick(&[depth, other]);
    let (k, v) = (g.normal(&[key_heads, keys, depth], 0.0, 1.0)?, g.normal(&[key_heads, keys, width], 0.0, 1.0)?);
    let causal = keys >= rows && g.rng.bool();
    g.node(Op::Attention { scale: (depth as f64).powf(-0.5), causal }, &[q, k, v])
}

fn activation(g: &mut G, x: ValueId) -> Result<ValueId> {
    use Unary::*;
    let unary =
        g.pick(&[Neg, Abs, Exp, Tanh, Sigmoid, Erf, Sin, Cos, Relu, Relu, Silu, Silu, Softplus, Gelu, GeluTanh]);
    g.node(Op::Unary(unary), &[x])
}

fn positive_function(g: &mut G, x: ValueId) -> Result<ValueId> {
    let square = g.binary(Mul, x, x)?;
    let positive = g.binary(Add, square, 0.5)?;
    match g.rng.usize(..5) {
        3 => g.binary(Pow, positive, 0.75),
        4 => g.binary(Div, x, positive),
        which => g.node(Op::Unary([Unary::Log, Unary::Sqrt, Unary::Rsqrt][which]), &[positive]),
    }
}

/// With an earlier link, as a residual is, or with an input that may broadcast.
fn combine(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (binary, earlier) = (g.pick(&[Add, Add, Add, Sub, Mul, Mul, Maximum, Minimum]), g.pick(&g.links.clone()));
    if earlier != x && g.shape(earlier) == g.shape(x) {
        return g.binary(binary, earlier, x);
    }
    let shape: Vec<u64> = g.shape(x).into_iter().map(|extent| g.pick(&[1, extent, extent])).collect();
    let first = g.rng.usize(..=shape.len());
    let other = g.normal(&shape[first..], 0.5, 0.5)?;
    g.binary(binary, x, other)
}

fn reduce(g: &mut G, mut x: ValueId) -> Result<ValueId> {
    use Reduction::*;
    let (source, axis, reduction) = (x, g.axis(x).0, g.pick(&[Sum, Sum, Mean, Max, Min, Prod, LogSumExp]));
    if reduction == Prod {
        x = g.binary(Mul, x, 0.125)?;
        x = g.binary(Add, x, 1)?;
    }
    let axes = if axis > 0 && g.rng.u8(..4) == 0 { vec![0, axis] } else { vec![axis] };
    let keepdims = g.rng.u8(..3) > 0;
    let result = g.node(Op::Reduce { reduction, axes, keepdims }, &[x])?;
    if keepdims && g.rng.bool() { g.binary(Sub, source, result) } else { Ok(result) }
}

fn scan(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (axis, running, reverse) = (g.axis(x).0, g.pick(Running::ALL), g.rng.u8(..3) == 0);
    let operands = match running {
        Running::Prod | Running::Recurrence => {
            let factor = g.node(Op::Unary(Unary::Cos), &[x])?;
            [factor, x][..if running == Running::Prod { 1 } else { 2 }].to_vec()
        }
        _ => vec![x],
    };
    g.node(Op::Scan { running, axis, reverse }, &operands)
}

fn rearrange(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (mut shape, (axis, extent)) = (g.shape(x), g.axis(x));
    let op = match g.rng.u8(..6) {
        0 | 1 => {
            let mut perm: Vec<usize> = (0..shape.len()).collect();
            g.rng.shuffle(&mut perm);
            Op::Transpose(perm)
        }
        2 => {
            let factor = g.pick(&(1..=extent).filter(|factor| extent % factor == 0).collect::<Vec<_>>());
            Op::Reshape([&shape[..axis], &[factor, extent / factor], &shape[axis + 1..]].concat())
        }
        3 => Op::Reshape(vec![shape[..axis].iter().product(), shape[axis..].iter().product()]),
        4 => {
            g.rng.shuffle(&mut shape);
            Op::Reshape(shape)
        }
        _ => Op::Broadcast([&[g.rng.u64(2..4)], &shape[..]].concat()),
    };
    g.node(op, &[x])
}

fn resize(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (shape, (axis, extent)) = (g.shape(x), g.axis(x));
    let slice = |g: &mut G, start, stop, step| g.node(Op::Slice { axis, start, stop, step }, &[x]);
    match g.rng.u8(..4) {
        0 => {
            let (start, step) = (g.rng.u64(..=extent / 2), g.rng.u64(1..4));
            slice(g, start, extent, step)
        }
        1 => {
            let (low, high) = (slice(g, 0, extent / 2, 1)?, slice(g, extent / 2, extent, 1)?);
            let negated = g.node(Op::Unary(Unary::Neg), &[high])?;
            g.node(Op::Concat { axis }, &[negated, low])
        }
        2 => {
            let more = with_extent(&shape, axis, g.extent());
            let other = g.normal(&more, 0.0, 1.0)?;
            g.node(Op::Concat { axis }, &[x, other])
        }
        _ => {
            let pads = shape.iter().map(|_| [g.rng.i64(-1..3), g.rng.i64(-1..3)]).collect();
            g.node(Op::Pad { pads, value: Scalar::real(0.5) }, &[x])
        }
    }
}

/// The indices repeat, and a few are negative or out of range.
fn index(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (shape, (axis, extent), count) = (g.shape(x), g.axis(x), g.extent());
    let (rows, form) = (with_extent(&shape, axis, count), g.rng.u8(..4));
    let dtype = g.pick(&[DType::I32, DType::I64]);
    let is_by_element = form == 0 || (form > 1 && g.rng.bool());
    let index = g.integers(if is_by_element { &rows } else { &rows[axis..=axis] }, dtype, -2, extent as i64 + 1)?;
    if form < 2 {
        return g.node(if form == 0 { Op::TakeAlong { axis } } else { Op::Gather { axis } }, &[x, index]);
    }
    let rows = g.normal(&rows, 0.0, 1.0)?;
    let monoid = g.pick(&[Monoid::Sum, Monoid::Sum, Monoid::Prod, Monoid::Max, Monoid::Min]);
    g.node(if form == 2 { Op::Scatter { axis } } else { Op::Accumulate { axis, monoid } }, &[x, index, rows])
}

fn order(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (fresh, (axis, extent)) = (g.normal(&g.shape(x), 0.0, 1.0)?, g.axis(x));
    let (descending, count) = (g.rng.bool(), g.rng.bool().then(|| g.rng.u64(1..=extent.min(9))));
    match g.rng.u8(..5) {
        0 => g.node(Op::Sort { axis, descending, count, gives_positions: false }, &[x]),
        1 => {
            let (edges, right) = (g.normal(&[extent], 0.0, 1.0)?, g.rng.bool());
            let edges =
                g.node(Op::Sort { axis: 0, descending: false, count: None, gives_positions: false }, &[edges])?;
            let bins = g.node(Op::SearchSorted { right }, &[edges, fresh])?;
            g.node(Op::TakeAlong { axis }, &[x, bins])
        }
        2 => {
            let (size, count) = (g.last(x).1, g.extent());
            let (bins, weights) =
                (g.integers(&[count], DType::I32, -1, size as i64 + 1)?, g.normal(&[count], 0.0, 0.5)?);
            let totals = g.node(Op::Bincount { size }, &[bins, weights])?;
            g.binary(Add, x, totals)
        }
        _ => {
            let positions = g.node(Op::Sort { axis, descending, count, gives_positions: true }, &[fresh])?;
            g.node(Op::TakeAlong { axis }, &[x, positions])
        }
    }
}

/// A product with weights in an 8-bit float type, which may come by way of their bits.
fn narrow_product(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (depth, width, dtype) = (g.last(x).1, g.extent(), g.pick(&[DType::F8e4m3, DType::F8e5m2]));
    let wide = g.normal(&[width, depth], 0.0, 8.0)?;
    let mut w = g.node(Op::Cast(dtype), &[wide])?;
    if g.rng.bool() {
        let word = g.pick(&[DType::U8, DType::I8, DType::I32, DType::I64]);
        let words = g.node(Op::Bitcast(word), &[w])?;
        w = g.node(Op::Bitcast(dtype), &[words])?;
    }
    let w = g.node(Op::Cast(g.dtype), &[w])?;
    let product = g.node(Op::Linear, &[x, w])?;
    g.binary(Mul, product, 0.125 / (depth as f64).sqrt())
}

fn jump(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (fresh, axis) = (g.normal(&g.shape(x), 0.0, 2.0)?, g.axis(x).0);
    let stepped = match g.rng.usize(..9) {
        which @ (0 | 1) => g.node(Op::Unary([Unary::Floor, Unary::Round][which]), &[fresh])?,
        which @ (2 | 3) => g.binary([FloorDiv, Mod][which - 2], fresh, 1.5)?,
        which @ (4 | 5) => {
            let position = reduced(g, [Reduction::ArgMax, Reduction::ArgMin][which - 4], fresh, axis)?;
            g.node(Op::TakeAlong { axis }, &[x, position])?
        }
        _ => {
            let comparison = g.pick(&[Lt, Le, Gt, Ge]);
            let holds = g.binary(comparison, fresh, 0.5)?;
            return g.select(holds, x, fresh);
        }
    };
    g.binary(Add, x, stepped)
}

fn integer_arithmetic(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (width, dtype) = (g.last(x).1, g.pick(&[DType::I64, DType::I32, DType::I8, DType::U8]));
    let mut codes = g.integers(&g.shape(x), dtype, if dtype == DType::U8 { 0 } else { -100 }, 100)?;
    let table = Array::from_values(vec![width], dtype, (0..width).map(|_| Scalar::Int(g.rng.i64(1..6))));
    let table = g.node(Op::Literal(table), &[])?;
    for _ in 0..2 {
        let binary = g.pick(&[Add, Sub, Mul, FloorDiv, Mod, Maximum, And, Or, Shl, Shr]);
        codes = g.binary(binary, codes, table)?;
    }
    let (low, comparison) = (g.binary(Mod, codes, 3)?, g.pick(&[Eq, Ne]));
    let holds = g.binary(comparison, low, 1)?;
    let fails = g.node(Op::Unary(Unary::Not), &[holds])?;
    if g.rng.u8(..3) == 0 {
        g.graph.add_output(codes)?;
    }
    g.select(fails, x, 0.25)
}

fn window(g: &mut G, x: ValueId) -> Result<ValueId> {
    let (shape, rank) = (g.shape(x), g.pick(&[1, 2, 2, 3]));
    let (front, extents) = shape.split_at(shape.len().saturating_sub(rank));
    let (channels, rank) = (front.iter().product(), extents.len());
    let image = g.node(Op::Reshape([&[1, channels], extents].concat()), &[x])?;
    let kernel = Vec::from_iter((0..rank).map(|_| g.rng.u64(2..=3)));
    let side = |_| Side { stride: g.rng.u64(1..=2), padding: g.rng.u64(0..=1), dilation: g.rng.u64(1..=2) };
    let sides = Vec::from_iter((0..rank).map(side));
    let (pooling, flag) = (g.pick(Pooling::ALL), g.rng.bool());
    let size = Vec::from_iter(extents.iter().map(|&extent| g.rng.u64(1..=extent + extent / 2)));
    let groups = g.pick(&[1, channels]);
    let (filters, depth) = (groups * g.rng.u64(1..4), channels / groups);
    let op = match g.rng.u8(..11) {
        0 | 1 => {
            let count_include_pad = pooling == Pooling::Max || g.rng.bool();
            Windowed::Pool { pooling, kernel, sides, ceil_mode: flag, count_include_pad }
        }
        2 => Windowed::AdaptivePool { pooling, size },
        3 => {
            let interpolation = g.pick(Interpolation::ALL);
            Windowed::Resize { interpolation, size, align_corners: flag && interpolation == Interpolation::Linear }
        }
        4 => {
            let pads = [[0, 0]; 2].into_iter().chain(kernel.iter().map(|&own| [own as i64 - 1, 1])).collect();
            let border = g.pick(Border::ALL);
            return g.node(Op::Extend { pads, border }, &[image]);
        }
        5 => {
            let (gain, bias) = (g.normal(&[channels], 1.0, 0.1)?, g.normal(&[channels], 0.0, 0.5)?);
            let op = if flag { Op::GroupNorm { groups, eps: 0.1 } } else { Op::BatchNorm { eps: 0.1 } };
            return g.node(op, &[image, gain, bias]);
        }
        kind => {
            let output_padding = sides.iter().map(|side| g.rng.u64(..side.stride)).collect();
            let (op, front) = match kind {
                6 | 7 => (Windowed::ConvTranspose { sides, groups, output_padding }, [channels, filters / groups]),
                _ => (Windowed::Conv { sides, groups }, [filters, depth]),
            };
            let w = g.weights(&[&front[..], &kernel].concat(), depth * kernel.iter().product::<u64>())?;
            let bias = g.normal(&[filters], 0.0, 0.5)?;
            return g.node(Op::Windowed(op), &[image, w, bias]);
        }
    };
    g.node(Op::Windowed(op), &[image])
}

/// As in a backward pass, tensors serve several products or reductions, along different axes.
fn gradients(g: &mut G, x: ValueId) -> Result<ValueId> {
    let ((_, depth), width) = (g.last(x), g.extent());
    let rows = g.graph.value(x).elements() / depth;
    let x = g.node(Op::Reshape(vec![rows, depth]), &[x])?;
    let (result, along_rows) = if g.rng.u8(..3) == 0 {
        let up = g.normal(&[rows, depth], 0.0, 1.0)?;
        let product = g.binary(Mul, x, up)?;
        let mean = reduced(g, Reduction::Mean, product, 1)?;
        (g.binary(Sub, up, mean)?, reduced(g, Reduction::Sum, product, 0)?)
    } else {
        let w = g.weights(&[width, depth], depth)?;
        let scores = g.node(Op::Linear, &[x, w])?;
        let p = if g.rng.u8(..3) == 0 { norm(g, scores)? } else { activation(g, scores)? };
        let turned = g.node(Op::Transpose(vec![1, 0]), &[p])?;
        (g.node(Op::Matmul, &[p, w])?, g.node(Op::Matmul, &[turned, x])?)
    };
    if g.rng.u8(..4) > 0 {
        g.graph.add_output(along_rows)?;
    }
    if g.rng.bool() { g.binary(Add, result, x) } else { Ok(result) }
}
