"""Rules for operators that make tensors, or move their elements to fixed places."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy
import torch

from .nodes import (
    Extent,
    Node,
    Number,
    Spec,
    Unsupported,
    broadcast,
    cast,
    filled,
    permute,
    positions,
    reshape,
    simplified,
    type_name,
    where,
)
from .translate import rule

# A position plus this still fits 64 bits.
_BEYOND_ANY_AXIS = 2**40


@rule("view.dtype")
def _bitcast(out: Spec, x: Node, dtype: torch.dtype) -> Node:
    if dtype == torch.bool:
        raise Unsupported("it views bytes as bool")
    return Node("bitcast", x, dtype=type_name(dtype))


@rule("view.default _unsafe_view reshape squeeze unsqueeze clone alias detach lift_fresh lift_fresh_copy contiguous")
def _reshape(out: Spec, x: Node, *arguments: Any, **options: Any) -> Node:
    return reshape(x, out.shape)


@rule("expand")
def _expand(out: Spec, x: Node, size: Sequence[int], implicit: bool = False) -> Node:
    return broadcast(x, out.shape)


@rule("permute")
def _permute(out: Spec, x: Node, dims: Sequence[int]) -> Node:
    return permute(x, [axis % len(dims) for axis in dims])


@rule("transpose.int t")
def _transpose(out: Spec, x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


def _resized(shape: Sequence[int], dim: int, extent: int) -> list[int]:
    return [extent if axis == dim % len(shape) else old for axis, old in enumerate(shape)]


def _start(x: Node, dim: int, start: Extent | None) -> Extent:
    if not isinstance(start, int | sympy.Expr | None):
        raise Unsupported("a bound depends on data")
    return max(start + x.shape[dim], 0) if start and start < 0 else start or 0


def sliced(x: Node, dim: int, start: Extent | None, count: Extent, step: int = 1) -> Node:
    if simplified(count) == x.shape[dim]:
        return x
    start = 0 if count == 0 else _start(x, dim, start)
    node = Node("slice", x, axis=dim, start=start, stop=count and start + (count - 1) * step + 1, step=step)
    return node.having(_resized(x.shape, dim, count), x.dtype)


@rule("slice.Tensor")
def _slice(out: Spec, x: Node, dim: int = 0, start: Extent = None, end: Extent = None, step: int = 1) -> Node:
    return sliced(x, dim, start, out.shape[dim], step)


@rule("select.int")
def _select(out: Spec, x: Node, dim: int, index: Extent) -> Node:
    return reshape(sliced(x, dim, index, 1), out.shape)


@rule("split.Tensor split_with_sizes unsafe_split.Tensor")
def _split(out: list[Spec], x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    counts = [spec.shape[dim] for spec in out]
    return [sliced(x, dim, *part) for part in zip(itertools.accumulate(counts, initial=0), counts, strict=False)]


@rule("unbind.int")
def _unbind(out: list[Spec], x: Node, dim: int = 0) -> list[Node]:
    return [_select(spec, x, dim, index) for index, spec in enumerate(out)]


@rule("cat")
def _cat(out: Spec, tensors: Sequence[Node], dim: int = 0) -> Node:
    parts = [cast(x, out.dtype) for x in tensors if 0 not in x.shape]
    if len(parts) < 2:
        return parts[0] if parts else filled(out, 0)
    return Node("concat", *parts, axis=dim)


@rule("constant_pad_nd")
def _pad(out: Spec, x: Node, pad: Sequence[int], value: Number = 0) -> Node:
    pairs = [list(pad[at : at + 2]) for at in reversed(range(0, len(pad), 2))]
    return Node("pad", x, pads=[[0, 0]] * (len(x.shape) - len(pairs)) + pairs, value=value)


@rule("repeat")
def _repeat(out: Spec, x: Node, repeats: Sequence[int]) -> Node:
    x = reshape(x, [1] * (len(repeats) - len(x.shape)) + list(x.shape))
    for axis, count in enumerate(repeats):
        x = repeated(x, axis, count, each=False)
    return x


def repeated(x: Node, axis: int, count: int, each: bool) -> Node:
    """With each element along an axis, or else the whole axis, `count` times over."""
    shape, at = list(x.shape), axis % len(x.shape) + each
    copies = broadcast(reshape(x, [*shape[:at], 1, *shape[at:]]), [*shape[:at], count, *shape[at:]])
    return reshape(copies, _resized(shape, axis, shape[axis] * count))


@rule("flip")
def _flip(out: Spec, x: Node, dims: Sequence[int]) -> Node:
    for axis in dims if out.shape else ():
        x = Node("gather", x, Node("sub", out.shape[axis] - 1, positions([out.shape[axis]], 0)), axis=axis)
    return x


@rule("unfold")
def _unfold(out: Spec, x: Node, dim: int, size: int, step: int) -> Node:
    x = x if x.shape else reshape(x, [1])
    dim %= len(x.shape)
    windows = [(x.shape[dim] - size) // step + 1, size]
    taken = Node("gather", x, positions(windows, 0) * step + positions(windows, 1), axis=dim)
    taken.having([*x.shape[:dim], *windows, *x.shape[dim + 1 :]], x.dtype)
    return reshape(permute(taken, [*range(dim + 1), *range(dim + 2, len(x.shape) + 1), dim + 1]), out.shape)


@rule("diagonal")
def _diagonal(out: Spec, x: Node, offset: int = 0, first: int = 0, second: int = 1) -> Node:
    pair = [first % len(x.shape), second % len(x.shape)]
    rows, columns = (x.shape[axis] for axis in pair)
    arranged = permute(x, [*(axis for axis in range(len(x.shape)) if axis not in pair), *pair])
    index = positions(out.shape, -1) * (columns + 1) + (offset if offset > 0 else -offset * columns)
    return Node("gather", reshape(arranged, [*out.shape[:-1], rows * columns]), index, axis=-1)


@rule("roll")
def _roll(out: Spec, x: Node, shifts: Sequence[int], dims: Sequence[int] = ()) -> Node:
    x = x if dims else reshape(x, [math.prod(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut, spec = -shift % max(x.shape[dim], 1), Spec(x.shape, x.dtype)
        x = _cat(spec, [sliced(x, dim, cut, x.shape[dim] - cut), sliced(x, dim, 0, cut)], dim).having(*spec)
    return reshape(x, out.shape)


@rule("slice_scatter")
def _slice_scatter(
    out: Spec, x: Node, part: Node, dim: int = 0, start: Extent = None, end: Extent = None, step: int = 1
) -> Node:
    start, count, part = _start(x, dim, start), part.shape[dim], cast(part, out.dtype)
    if count == 0:
        return x
    if step == 1:
        return _cat(
            out, [sliced(x, dim, 0, start), part, sliced(x, dim, start + count, x.shape[dim] - start - count)], dim
        )
    return Node("scatter", x, positions([count], 0) * step + start, part, axis=dim)


@rule("select_scatter")
def _select_scatter(out: Spec, x: Node, part: Node, dim: int, index: Extent) -> Node:
    return _slice_scatter(out, x, reshape(part, _resized(x.shape, dim, 1)), dim, index)


def _triangle(keeps: str, out: Spec, x: Node, diagonal: int = 0) -> Node:
    if isinstance(diagonal, int):
        diagonal = max(-_BEYOND_ANY_AXIS, min(diagonal, _BEYOND_ANY_AXIS))
    kept = Node(keeps, positions(out.shape, -1), positions(out.shape, -2) + diagonal)
    return Node("and", kept, x) if out.dtype == torch.bool else where(kept, x, cast(0, out.dtype))


rule("tril")(partial(_triangle, "le"))
rule("triu")(partial(_triangle, "ge"))


def _constant(value: Number, out: Spec, *arguments: Any, **options: Any) -> Node:
    return filled(out, value)


rule("zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided")(partial(_constant, 0))
rule("ones ones_like new_ones")(partial(_constant, 1))


@rule("full full_like new_full scalar_tensor")
def _full(out: Spec, *arguments: Any, **options: Any) -> Node:
    return filled(out, arguments[-1])


@rule("arange")
def _arange(out: Spec, *bounds: Number, **options: Any) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not out.dtype.is_floating_point and any(isinstance(bound, float) for bound in (start, step)):
        raise Unsupported("it counts integers from or by a float")
    steps = positions(out.shape, 0)
    if (start, step) != (0, 1):
        steps = (steps * step + start).having(
            out.shape, torch.float32 if isinstance(start + step, float) else torch.int64
        )
    return cast(steps, out.dtype)
