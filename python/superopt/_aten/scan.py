"""Rules for running results along an axis."""

from functools import partial

import torch

from .nodes import Node, Spec, cast, filled, positions, where
from .translate import rule


def _accumulate(op: str, out: Spec, x: Node, dim: int, dtype: object = None) -> Node:
    results = Node(op, cast(x, out.dtype), axis=dim)
    # A graph file accumulates every integer type in 64 bits.
    return results if out.dtype.is_floating_point else cast(results, out.dtype)


def _extremes(op: str, out: list[Spec], x: Node, dim: int) -> list[Node]:
    values = Node(op, x, axis=dim).having(*out[0])
    if not x.shape:
        return [values, filled(out[1], 0)]
    # The last of equal values wins, and so does each NaN.
    is_new = Node("or", Node("eq", x, values), Node("ne", x, x))
    return [values, Node("cummax", where(is_new, positions(x.shape, dim), 0), axis=dim)]


for _op in ("cumsum", "cumprod", "logcumsumexp"):
    rule(_op)(partial(_accumulate, _op))
for _op in ("cummax", "cummin"):
    rule(_op)(partial(_extremes, _op))
