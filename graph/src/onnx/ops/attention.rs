//! ONNX's operators for transformers.

use super::{Call, Entry};
use crate::build::Build;
use crate::graph::{Operand, ValueId};
use crate::infer::with_extent;
use crate::op::{Op, Reduction, Unary};
use superopt_ir::dtype::DType;
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;

pub(super) const OPERATORS: &[Entry] = &[("RotaryEmbedding", rotate)];

const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];
const HIDDEN: f64 = f64::NEG_INFINITY;

/// An input as `[batch, heads, positions, width]`.
fn by_heads(c: &Call, position: usize, heads: &str) -> Result<ValueId> {
    c.ignore(&[heads]);
    let (x, shape) = c.ranked(position, 3)?;
    match shape[..] {
        [batch, positions, hidden] => {
            let heads = c.count(heads)?;
            c.transpose(c.reshape(x, &[batch, positions, heads, hidden / heads])?, &SWAP_HEADS)
        }
        [_, _, _, _] => Ok(x),
        _ => fail!(Shape, "input {} needs 3 or 4 axes, and is {shape:?}", position + 1),
    }
}

/// The result with its heads joined again, if the first input had them so.
fn restored(c: &Call, y: ValueId) -> Result<ValueId> {
    let shape = c.shape(y);
    if c.shape(c.input(0)?).len() == 4 {
        return Ok(y);
    }
    c.reshape(c.transpose(y, &SWAP_HEADS)?, &[shape[0], shape[2], shape[1] * shape[3]])
}

pub(super) fn attention(c: &Call) -> Result<Vec<ValueId>> {
    c.dtype_attribute("softmax_precision", DType::F32)?;
    let with_past = |position: usize| {
        let new = by_heads(c, position, "kv_num_heads")?;
        c.optional(position + 3).map_or(Ok(new), |past| c.apply(Op::Concat { axis: 2 }, &[past, new]))
    };
    let (q, k, v) = (by_heads(c, 0, "q_num_heads")?, with_past(1)?, with_past(2)?);
    let scores_shape = with_extent(&c.shape(q), 3, c.shape(k)[2]);
    let scale = c.float("scale", (c.shape(q)[3] as f64).powf(-0.5))?;
    let (cap, shown) = (c.float("softcap", 0.0)?, c.int("qk_matmul_output_mode", 0)?);
    let mask = mask(c, &scores_shape)?;
    // A row that sees no key gives zeros.
    let emptied = |x| match mask
        .filter(|_| c.optional(3).or(c.optional(6)).is_some() || c.int("left_window_size", -1) != Ok(-1))
    {
        Some(mask) if scores_shape[3] > 0 => {
            let visible = if c.dtype(mask) == DType::Bool { mask } else { c.differs(mask, HIDDEN)? };
            let last = c.shape(visible).len().saturating_sub(1);
            c.select(c.reduce(Reduction::Max, visible, &[last], true)?, x, 0)
        }
        _ => Ok(x),
    };
    // This also checks the shapes for the steps below.
    let whole =
        c.apply(Op::Attention { scale, causal: false }, &[q, k, v].into_iter().chain(mask).collect::<Vec<_>>())?;
    if cap == 0.0 && !c.wants(3) {
        return Ok(vec![restored(c, emptied(whole)?)?, k, v]);
    }
    let group = (scores_shape[1] / c.shape(k)[1].max(1)) as i64;
    let repeated = |x| if group == 1 { Ok(x) } else { c.gather(x, 1, c.floor_div(c.iota(scores_shape[1])?, group)?) };
    let scores = c.mul(c.apply(Op::Matmul, &[q, c.transpose(repeated(k)?, &[0, 1, 3, 2])?])?, scale)?;
    let capped = if cap == 0.0 { scores } else { c.mul(c.unary(Unary::Tanh, c.div(scores, cap)?)?, cap)? };
    let masked = match mask {
        Some(visible) if c.dtype(visible) == DType::Bool => c.select(visible, capped, HIDDEN)?,
        Some(bias) => c.add(capped, c.cast(bias, c.dtype(q))?)?,
        None => capped,
    };
    let weights = emptied(c.apply(Op::Softmax { axis: 3 }, &[masked])?)?;
    let Some(&shown) = [scores, capped, masked, weights].get(shown as usize) else {
        fail!(Syntax, "\"qk_matmul_output_mode\" cannot be {shown}")
    };
    Ok(vec![restored(c, c.apply(Op::Matmul, &[weights, repeated(v)?])?)?, k, v, shown])
}

/// The given mask, the lengths, causality and the window as one mask: truth values, or a bias.
fn mask(c: &Call, scores: &[u64]) -> Result<Option<ValueId>> {
    let (keys, lengths) = (c.positions(scores, 3)?, c.optional(6).map(|lengths| c.along(lengths, 0, 4)).transpose()?);
    let first: Operand = match (c.optional(4), lengths) {
        (Some(past), _) => (c.shape(past)[2] as i64).into(),
        (None, Some(lengths)) => c.sub(lengths, scores[2] as i64)?.into(),
        (None, None) => 0.into(),
    };
    let ahead = c.sub(keys, c.add(c.positions(scores, 2)?, first)?)?;
    let (left, right) = (c.int("left_window_size", -1)?, c.int("right_window_size", -1)?);
    let conditions = [
        c.flag("is_causal", false)?.then(|| c.at_most(ahead, 0)),
        (right >= 0).then(|| c.at_most(ahead, right)),
        (left >= 0).then(|| c.at_most(-left, ahead)),
        lengths.map(|lengths| c.less(keys, lengths)),
    ];
    let visible = conditions.into_iter().flatten().reduce(|a, b| c.and(a?, b?)).transpose()?;
    let Some(given) = c.optional(3) else { return Ok(visible) };
    let is_bool = c.dtype(given) == DType::Bool;
    let given = match c.shape(given)[..] {
        [ref front @ .., width] if width < scores[3] => {
            let hidden = if is_bool { Scalar::Bool(false) } else { Scalar::real(HIDDEN) };
            c.pad_axis(given, front.len(), [0, (scores[3] - width) as i64], hidden)?
        }
        _ => given,
    };
    match visible {
        Some(visible) if is_bool => c.and(visible, given).map(Some),
        Some(visible) => c.select(visible, given, HIDDEN).map(Some),
        None => Ok(Some(given)),
    }
}

fn rotate(c: &Call) -> Result<ValueId> {
    let x = by_heads(c, 0, "num_heads")?;
    let (shape, interleaved) = (c.shape(x), c.flag("interleaved", false)?);
    let turned = c.int("rotary_embedding_dim", 0).map(|width| if width == 0 { shape[3] } else { width as u64 })?;
    if turned > shape[3] || turned % 2 == 1 {
        fail!(Shape, "cannot rotate {turned} of {} elements in pairs", shape[3]);
    }
    let half = turned / 2;
    let table = |position| {
        let rows = c.optional(3).map_or(c.input(position), |rows| c.gather(c.input(position)?, 0, rows))?;
        c.reshape(c.broadcast(rows, &[shape[0], shape[2], half])?, &[shape[0], 1, shape[2], half])
    };
    let (cos, sin) = (table(1)?, table(2)?);
    let part = |part: u64| match interleaved {
        true => c.slice(x, 3, part.min(turned)..turned, 2),
        false => c.slice(x, 3, part * half..(part + 1) * half, 1),
    };
    let (a, b) = (part(0)?, part(1)?);
    let parts = [c.sub(c.mul(a, cos)?, c.mul(b, sin)?)?, c.add(c.mul(a, sin)?, c.mul(b, cos)?)?];
    let mut y = if interleaved {
        let [a, b] = parts.map(|part| c.reshape(part, &[&shape[..3], &[half, 1]].concat()));
        c.reshape(c.apply(Op::Concat { axis: 4 }, &[a?, b?])?, &with_extent(&shape, 3, turned))?
    } else {
        c.apply(Op::Concat { axis: 3 }, &parts)?
    };
    if turned < shape[3] {
        y = c.apply(Op::Concat { axis: 3 }, &[y, c.slice(x, 3, turned..shape[3], 1)?])?;
    }
    restored(c, y)
}
