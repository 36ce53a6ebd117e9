"""Rules for products, convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .nodes import Node, Number, Spec, Unsupported, missing, narrowed, reshape, transposed, wide_product
from .promotion import scaled
from .translate import rule


def _floats(x: Node) -> Node:
    if not x.dtype.is_floating_point:
        raise Unsupported("it multiplies integers")
    return x


def _unflattened(x: Node, kept: int) -> Node:
    """The tensor from before PyTorch merged all but its last `kept` axes: fusion follows axes more easily unmerged."""
    inner = x.under("reshape")
    return inner if inner and len(inner.shape) > kept and inner.shape[-kept:] == x.shape[-kept:] else x


@rule("matmul mv dot")
def _matmul(out: Spec, a: Node, b: Node) -> Node:
    return _floats(a) @ b


@rule("linear")
def _linear(out: Spec, x: Node, weight: Node, bias: Node | None = None) -> Node:
    return Node("linear", _floats(x), weight, *([bias] if bias else []))


@rule("_int_mm")
def _int_mm(out: Spec, a: Node, b: Node) -> Node:
    return a @ b


@rule("mm.default")
def _mm(out: Spec, a: Node, b: Node, bias: Node | None = None) -> Node:
    rows = _unflattened(a, 1)
    return reshape(_linear(out, rows, transposed(b), bias).having([*rows.shape[:-1], b.shape[1]], out.dtype), out.shape)


def _batches(a: Node, b: Node) -> tuple[Node, Node]:
    left, right = _unflattened(a, 2), _unflattened(b, 2)
    return (left, right) if left.shape[:-2] == right.shape[:-2] else (a, b)


@rule("bmm.default")
def _bmm(out: Spec, a: Node, b: Node) -> Node:
    left, right = _batches(a, b)
    return reshape(_matmul(out, left, right).having([*left.shape[:-1], b.shape[2]], out.dtype), out.shape)


@rule("addmm.default baddbmm.default")
def _addmm(out: Spec, bias: Node, a: Node, b: Node, beta: Number = 1, alpha: Number = 1) -> Node:
    if (beta, alpha, len(bias.shape), len(a.shape)) == (1, 1, 1, 2):
        return _mm(out, a, b, bias)
    left, right = (_unflattened(a, 1), b) if len(a.shape) == 2 else _batches(a, b)
    product = reshape(wide_product(_floats(left), right), out.shape)
    product = product if alpha == 1 else product * alpha
    return narrowed(product if beta == 0 else product + scaled(bias, beta, out.dtype), out.dtype)


@rule("convolution")
def _convolution(
    out: Spec,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Node:
    if is_transposed or len(weight.shape) > 4:
        raise Unsupported("it is transposed, or has three dimensions")
    if len(weight.shape) == 3:
        x, weight = (reshape(part, [*part.shape, 1]) for part in (x, weight))
        stride, padding, dilation = [*stride, 1], [*padding, 0], [*dilation, 1]
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    result = Node("conv2d", _floats(x), weight, *([bias] if bias else []), **window)
    return reshape(result.having([*out.shape, 1][:4], out.dtype), out.shape)


def _pool(op: str, x: Node, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], plain: bool) -> Node:
    if not plain:
        raise Unsupported("it has dilation, ceil_mode or a special divisor")
    return Node(op, x, kernel=kernel, stride=stride or kernel, padding=padding)


@rule("max_pool2d_with_indices")
def _max_pool(
    out: list[Spec],
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Node]:
    pooled = _pool("max_pool2d", x, kernel, stride, padding, math.prod(dilation) == 1 and not ceil_mode)
    return [pooled, missing("the positions of pooled maxima are used")]


@rule("avg_pool2d")
def _avg_pool(
    out: Spec,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Node:
    plain = not ceil_mode and (count_include_pad or not any(padding)) and divisor is None
    return _pool("avg_pool2d", x, kernel, stride, padding, plain and x.dtype != torch.int64)
