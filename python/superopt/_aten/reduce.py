"""Rules for reductions and normalisations."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from .nodes import Node, Number, Spec, Unsupported, cast, filled, reduced, reshape, where
from .translate import rule

Axes = int | Sequence[int] | None


def _axes(x: Node, dim: Axes) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(len(x.shape)))


def _reduce(op: str, out: Spec, x: Node, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Node:
    result = reduced(op, cast(x, out.dtype), _axes(x, dim), keepdim)
    # A graph file sums every integer type in 64 bits.
    return result if out.dtype.is_floating_point or op in ("max", "min") else cast(result, out.dtype)


for _op, _names in {
    "sum": "sum",
    "mean": "mean",
    "prod": "prod",
    "logsumexp": "logsumexp",
    "max": "amax max.default",
    "min": "amin min.default",
}.items():
    rule(_names)(partial(_reduce, _op))


def _quantify(op: str, out: Spec, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    if 0 in x.shape:
        return filled(out, op == "min")
    axes = [] if dim in ([], ()) else _axes(x, dim)
    return cast(reduced(op, cast(x, torch.bool), axes, keepdim).having(out.shape, torch.bool), out.dtype)


def _position(op: str, out: Spec, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    line = reshape(x, [math.prod(x.shape)]) if dim is None else x
    found = Node(op, line, axis=dim or 0, keepdims=keepdim)
    return reshape(found, out.shape) if dim is None else found


def _extreme(op: str, out: list[Spec], x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    return [_reduce(op, out[0], x, dim, keepdim), _position(f"arg{op}", out[1], x, dim, keepdim)]


for _op, _quantifier in (("max", "any"), ("min", "all")):
    rule(_quantifier)(partial(_quantify, _op))
    rule(f"arg{_op}")(partial(_position, f"arg{_op}"))
    rule(f"{_op}.dim")(partial(_extreme, _op))


@rule("var_mean.correction")
def _var_mean(
    out: list[Spec], x: Node, dim: Axes = None, correction: Number | None = 1, keepdim: bool = False
) -> list[Node]:
    axes, wide = _axes(x, dim), cast(x, torch.float32)
    count = math.prod(x.shape[axis] for axis in axes) if x.shape else 1
    mean = reduced("mean", wide, axes)
    squares = reduced("sum", (wide - mean) * (wide - mean), axes, keepdim)
    variance = squares / float(max(count - (1 if correction is None else correction), 0))
    return [_narrowed(variance, out[0]), _narrowed(reshape(mean, out[1].shape), out[1])]


@rule("var.correction")
def _var(out: Spec, x: Node, dim: Axes = None, correction: Number | None = 1, keepdim: bool = False) -> Node:
    return _var_mean([out, out], x, dim, correction, keepdim)[0]


def _narrowed(wide: Node, out: Spec) -> Node:
    return cast(wide.having(out.shape, torch.float32), out.dtype)


def _softmax(op: str, out: Spec, x: Node, dim: int, widening: object = None) -> Node:
    return Node(op, cast(x, out.dtype), axis=dim)


rule("_softmax softmax.int")(partial(_softmax, "softmax"))
rule("_log_softmax log_softmax.int")(partial(_softmax, "log_softmax"))


@rule("_safe_softmax")
def _safe_softmax(out: Spec, x: Node, dim: int, dtype: object = None) -> Node:
    return where(Node("eq", reduced("max", x, [dim]), -math.inf), 0, _softmax("softmax", out, x, dim))


def _rows(x: Node, normalized: Sequence[int], *affine: Node | None) -> tuple[Node, list[Node | None]]:
    """With the normalised axes as one."""
    width = math.prod(normalized)
    if width == 0:
        raise Unsupported("it normalises an empty axis")
    rows = reshape(x, [*x.shape[: len(x.shape) - len(normalized)], width])
    return rows, [part and reshape(part, [width]) for part in affine]


def _inverse_root(x: Node, eps: float, out: Spec) -> Node:
    return _narrowed(reshape(Node("rsqrt", reduced("mean", x * x) + eps), out.shape), out)


@rule("native_layer_norm")
def _layer_norm(
    out: list[Spec], x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    rows, (weight, bias) = _rows(x, shape, weight, bias)
    y = Node("layer_norm", rows, weight or 1.0, *([bias] if bias else []), eps=eps).having(rows.shape, x.dtype)
    wide = cast(rows, torch.float32)
    mean = reduced("mean", wide)
    return [
        reshape(y, x.shape),
        _narrowed(reshape(mean, out[1].shape), out[1]),
        _inverse_root(wide - mean, eps, out[2]),
    ]


@rule("rms_norm")
def _rms_norm(out: Spec, x: Node, shape: Sequence[int], weight: Node | None = None, eps: float | None = None) -> Node:
    rows, (weight,) = _rows(x, shape, weight)
    y = Node("rms_norm", rows, *([weight] if weight else []), eps=_epsilon(eps)).having(rows.shape, x.dtype)
    return reshape(y, x.shape)


@rule("_fused_rms_norm")
def _fused_rms_norm(
    out: list[Spec], x: Node, shape: Sequence[int], weight: Node | None, eps: float | None
) -> list[Node]:
    wide = cast(_rows(x, shape)[0], torch.float32)
    return [_rms_norm(out[0], x, shape, weight, eps), _inverse_root(wide, _epsilon(eps), out[1])]


def _epsilon(eps: float | None) -> float:
    return torch.finfo(torch.float32).eps if eps is None else eps
