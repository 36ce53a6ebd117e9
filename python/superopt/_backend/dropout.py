"""Attention with dropout, as operators that are given the mask of the weights to keep.

PyTorch's fused kernels draw numbers that nothing else can repeat, and its plain form saves all the weights.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .options import Options
from .random import can_draw, chosen

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = query.float() @ key.float().mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf) if is_causal else scores


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    kept: Tensor,
    gain: float,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, attn_mask, is_causal, scale)
        log_sums = scores.logsumexp(-1)
        log_sums = log_sums.where(log_sums != -math.inf, 0)
        output = ((scores - log_sums[..., None]).exp() * kept) @ value.float() * gain
    return output.to(query.dtype).contiguous(), log_sums.contiguous()


def _backward(
    upstream: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    kept: Tensor,
    gain: float,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    with torch.autocast(query.device.type, enabled=False):
        weights, wide = (
            (_scores(query, key, attn_mask, is_causal, scale) - logsumexp[..., None]).exp(),
            upstream.float(),
        )
        of_scores = weights * (wide @ value.float().mT * kept * gain - (wide * out).sum(-1, keepdim=True))
        of_query, of_key = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale
        of_value = (weights * kept).mT @ wide * gain
    of_query, of_key, of_value, of_scores = (
        one.to(query.dtype).contiguous() for one in (of_query, of_key, of_value, of_scores)
    )
    return of_query, of_key, of_value, of_scores


# PyTorch runs the functions above only where it is left the operators.
_attention = torch.library.custom_op("superopt::dropout_attention", _forward, mutates_args=())
_gradients = torch.library.custom_op("superopt::dropout_attention_backward", _backward, mutates_args=())
_attention.register_fake(_forward)
_gradients.register_fake(_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.numbers = inputs[5:]


def _differentiate(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *gradients, of_scores = _gradients(upstream, *ctx.saved_tensors, *ctx.numbers)
    return *gradients, of_scores if ctx.needs_input_grad[3] else None, None, None, None, None


_attention.register_autograd(_differentiate, setup_context=_save)


def _traced(
    options: Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors = [one for one in (query, key, value, attn_mask) if one is not None]
    is_plain = all(type(one) in (FunctionalTensor, FakeTensor) and 0 not in one.shape for one in tensors)
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    if not (0 < dropout_p < 1 and is_plain and not has_tangents and can_draw(options, query)):
        given = query, key, value, attn_mask, dropout_p, is_causal
        return _ATTENTION._op_dk(DispatchKey.CompositeImplicitAutograd, *given, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa:
        key, value = (one.repeat_interleave(query.shape[-3] // one.shape[-3], -3) for one in (key, value))
    batch = torch.broadcast_shapes(*(one.shape[:-2] for one in (query, key, value)))
    query, key, value = (one.expand(*batch, -1, -1) for one in (query, key, value))
    kept = chosen(query.new_empty(*query.shape[:-1], key.shape[-2]), 1 - dropout_p)
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    return _attention(query, key, value, attn_mask, kept, 1 / (1 - dropout_p), is_causal, scale)[0]


@contextmanager
def attention_dropout_taken(options: Options) -> Iterator[None]:
    """While PyTorch traces. Its dispatcher sees each call after autocast, even in `nn.MultiheadAttention`."""
    before = dict(_ATTENTION.py_kernels)
    if not any("scaled_dot_product" in name for name in options.exclude):
        _ATTENTION.py_kernels[DispatchKey.CompositeImplicitAutograd] = partial(_traced, options)
    _ATTENTION._dispatch_cache.clear()
    try:
        yield
    finally:
        _ATTENTION.py_kernels = before
        _ATTENTION._dispatch_cache.clear()
