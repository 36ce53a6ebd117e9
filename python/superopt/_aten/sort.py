"""Rules for operators that order elements, or count them by value."""

import math

import torch

from .nodes import Node, Number, Operand, Spec, Unsupported, cast, reshape, where
from .translate import rule


def _with_values(out: list[Spec], x: Node, dim: int, order: Node) -> list[Node]:
    order = order.having(*out[1])
    return [Node("take_along", x, order, axis=dim) if x.shape else x, order]


@rule("sort.default sort.stable")
def _sort(out: list[Spec], x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Node]:
    return _with_values(out, x, dim, Node("argsort", x, axis=dim, descending=descending))


@rule("topk")
def _topk(out: list[Spec], x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    return _with_values(out, x, dim, Node("argtopk", x, k=k if x.shape else 1, axis=dim, largest=largest))


@rule("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    out: Spec,
    line: Node,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    line = Node("take_along", line, sorter) if sorter else line
    return cast(Node("searchsorted", line, values, right=right or side == "right"), out.dtype)


@rule("bucketize.Tensor bucketize.Scalar")
def _bucketize(out: Spec, values: Operand, edges: Node, out_int32: bool = False, right: bool = False) -> Node:
    return _searchsorted(out, edges, values, right=right)


@rule("histc")
def _histc(out: Spec, x: Node, bins: int = 100, min: Number = 0, max: Number = 0) -> Node:
    if min == max:
        raise Unsupported("its range depends on data")
    line = reshape(x, [math.prod(x.shape)])
    if x.dtype.is_floating_point:
        line = cast(line, torch.float32)
        steps = cast((line - float(min)) * float(bins) / float(max - min), torch.int64)
    else:
        steps = Node("floor_div", (cast(line, torch.int64) - int(min)) * bins, int(max - min))
    is_inside = Node("and", Node("ge", line, min), Node("le", line, max))
    return cast(Node("bincount", where(is_inside, Node("minimum", steps, bins - 1), -1), size=bins), out.dtype)
