"""Rules for operators whose positions are data. A position out of range reads 0 and writes nothing."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from .layout import sliced
from .nodes import (
    Node,
    Number,
    Operand,
    Spec,
    Unsupported,
    broadcast,
    cast,
    filled,
    missing,
    permute,
    positions,
    reshape,
    where,
)
from .promotion import scaled
from .translate import rule


def _line(index: Node) -> Node:
    return reshape(index, [math.prod(index.shape)])


def _with_axes(x: Node) -> Node:
    if not x.shape:
        raise Unsupported("it indexes a tensor without axes")
    return x


def _from_start(index: Node, extent: int) -> Node:
    """A graph file's `scatter` skips a negative position."""
    index = cast(index, torch.int64)
    return where(Node("lt", index, 0), index + extent, index).having(index.shape, torch.int64)


def _is_below(index: Node, extent: int) -> Node:
    return Node("and", Node("ge", index, 0), Node("lt", index, extent))


@rule("embedding")
def _embedding(out: Spec, table: Node, index: Node, *gradient_options: object) -> Node:
    return Node("gather", table, index, axis=0)


@rule("embedding_dense_backward")
def _embedding_backward(out: Spec, gradient: Node, index: Node, rows: int, padding: int, by_frequency: bool) -> Node:
    line = _line(index)
    if by_frequency:
        counts = Node("gather", Node("bincount", line, size=rows), reshape(index, [*index.shape, 1]))
        gradient = cast(cast(gradient, torch.float32) / counts, out.dtype)
    targets = line if padding < 0 else where(Node("eq", line, padding), rows, line)
    return Node("scatter_add", filled(out, 0), targets, reshape(gradient, [*line.shape, out.shape[1]]), axis=0)


@rule("index_select")
def _index_select(out: Spec, x: Node, dim: int, index: Node) -> Node:
    return Node("gather", _with_axes(x), _line(index), axis=dim)


@rule("gather")
def _gather(out: Spec, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    return Node("take_along", _with_axes(x), _with_axes(index), axis=dim) if 0 not in out.shape else filled(out, 0)


@rule("index_copy")
def _index_copy(out: Spec, x: Node, dim: int, index: Node, rows: Node) -> Node:
    return Node("scatter", _with_axes(x), _line(index), _with_axes(rows), axis=dim)


@rule("index_add")
def _index_add(out: Spec, x: Node, dim: int, index: Node, rows: Node, alpha: Number = 1) -> Node:
    rows = rows if alpha == 1 else cast(scaled(rows, alpha, out.dtype), out.dtype)
    return Node("scatter_add", _with_axes(x), _line(index), _with_axes(rows), axis=dim)


@rule("index_fill")
def _index_fill(out: Spec, x: Node, dim: int, index: Node, value: Operand) -> Node:
    indices = [*[None] * (dim % len(_with_axes(x).shape)), _line(index)]
    return _index_put(out, x, indices, cast(value, out.dtype))


def _cropped(x: Node, shape: Sequence[int]) -> Node:
    for axis, extent in enumerate(shape):
        x = sliced(x, axis, 0, extent)
    return x


def _scatter(op: str, out: Spec, x: Node, dim: int, index: Node, values: Operand) -> Node:
    dim %= len(_with_axes(x).shape)
    if 0 in _with_axes(index).shape:
        return x
    values = cast(values, out.dtype)
    values = _cropped(values, index.shape) if values.shape else values
    shape = tuple(index.shape[dim] if axis == dim else extent for axis, extent in enumerate(x.shape))
    # One position for each line, as a loss or a maximum's gradient has, needs no reduction.
    if index.shape == shape and shape[dim] == 1 and op in ("scatter", "scatter_add"):
        return where(Node("eq", positions(x.shape, dim), index), x + values if op == "scatter_add" else values, x)
    values = broadcast(values, index.shape)
    if index.shape != shape:
        pads = [[0, extent - own] for extent, own in zip(shape, index.shape, strict=True)]
        index, values = Node("pad", index, pads=pads, value=-1), Node("pad", values, pads=pads)
    return Node(op, x, index, values, axis=dim)


rule("scatter.src scatter.value")(partial(_scatter, "scatter"))
rule("scatter_add")(partial(_scatter, "scatter_add"))


@rule("scatter.reduce scatter.value_reduce")
def _scatter_by(out: Spec, x: Node, dim: int, index: Node, values: Operand, reduce: str) -> Node:
    return _scatter("scatter_add" if reduce == "add" else "scatter_mul", out, x, dim, index, values)


def _reduced(send: Callable[[str, Node, Node], Node], x: Node, values: Node, reduce: str, include_self: bool) -> Node:
    """`send` makes a scatter of some values into a tensor."""
    op = {"prod": "scatter_mul", "amax": "scatter_max", "amin": "scatter_min"}.get(reduce, "scatter_add")
    if not include_self:
        # Any of a group's own values will do to start a maximum or a minimum.
        first = values if reduce in ("amax", "amin") else filled(Spec(values.shape, x.dtype), int(reduce == "prod"))
        x = send("scatter", x, first).having(x.shape, x.dtype)
    total = send(op, x, values)
    if reduce != "mean":
        return total
    start = filled(Spec(x.shape, torch.int64), int(include_self))
    count = Node("maximum", send("scatter_add", start, filled(Spec(values.shape, torch.int64), 1)), 1)
    if not x.dtype.is_floating_point:
        return cast(Node("floor_div", total, count), x.dtype)
    return cast(cast(total, torch.float32) / count, x.dtype)


@rule("scatter_reduce")
def _scatter_reduce(
    out: Spec, x: Node, dim: int, index: Node, values: Node, reduce: str, include_self: bool = True
) -> Node:
    def send(op: str, into: Node, sent: Node) -> Node:
        return _scatter(op, Spec(into.shape, into.dtype), into, dim, index, sent)

    return _reduced(send, x, values, reduce, include_self)


@rule("index_reduce")
def _index_reduce(
    out: Spec, x: Node, dim: int, index: Node, rows: Node, reduce: str, include_self: bool = True
) -> Node:
    def send(op: str, into: Node, sent: Node) -> Node:
        return Node(op, _with_axes(into), _line(index), sent, axis=dim)

    return _reduced(send, x, rows, reduce, include_self)


@rule("_embedding_bag_forward_only")
def _embedding_bag(
    out: list[Spec],
    table: Node,
    index: Node,
    starts: Node,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Node | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> list[Node]:
    bags = Node("searchsorted", starts, positions(index.shape, 0), right=True) - 1
    bags = (bags if padding < 0 else where(Node("eq", index, padding), -1, bags)).having(index.shape, torch.int64)
    rows = Node("gather", table, index)
    rows = rows * reshape(weights, [*index.shape, 1]) if weights else rows
    rows, reduce = rows.having([*index.shape, table.shape[1]], table.dtype), ("sum", "mean", "amax")[mode]
    reduced = _reduced(lambda op, into, sent: Node(op, into, bags, sent), filled(out[0], 0), rows, reduce, mode == 0)
    return [reduced, *(missing("only its first result is supported") for _ in out[1:])]


class _Indexing:
    """NumPy's advanced indexing as one index into one axis: the indexed axes, brought together and merged."""

    def __init__(self, x: Node, indices: Sequence[Node | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Unsupported("it indexes by a mask")
        others = [axis for axis in range(len(x.shape)) if axis not in given]
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        self.arranged = permute(x, self.order)
        self._rest = [x.shape[axis] for axis in others]
        self.merged = reshape(self.arranged, self.around([math.prod(x.shape[axis] for axis in given)]))
        self.given = [(cast(index, torch.int64), x.shape[axis]) for axis, index in given.items()]
        columns = itertools.zip_longest(*(index.shape[::-1] for index in given.values()), fillvalue=1)
        self.shape = [next((extent for extent in column if extent != 1), 1) for column in columns][::-1]

    def around(self, middle: Sequence[int]) -> list[int]:
        return [*self._rest[: self.axis], *middle, *self._rest[self.axis :]]

    def index(self) -> Node:
        (flat, _), *others = [(_from_start(index, extent), extent) for index, extent in self.given]
        if not others:
            return flat
        # A position outside its own axis must not become one inside the next row.
        inside = _is_below(flat, self.given[0][1])
        for index, extent in others:
            flat, inside = flat * extent + index, Node("and", inside, _is_below(index, extent))
        return where(inside, flat, self.merged.shape[self.axis]).having(self.shape, torch.int64)


@rule("index.Tensor _unsafe_index.Tensor")
def _index(out: Spec, x: Node, indices: Sequence[Node | None]) -> Node:
    indexing = _Indexing(x, indices)
    index = indexing.given[0][0] if len(indexing.given) == 1 else indexing.index()
    return Node("gather", indexing.merged, index, axis=indexing.axis)


@rule("index_put _unsafe_index_put")
def _index_put(out: Spec, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype == torch.bool and math.prod(values.shape) == 1:
        value = reshape(cast(values, out.dtype), [])
        return where(
            reshape(mask, [*mask.shape, *[1] * len(x.shape)][: len(x.shape)]), x + value if accumulate else value, x
        )
    indexing = _Indexing(x, indices)
    shape, line = indexing.around(indexing.shape), _line(indexing.index())
    values = reshape(cast(values, out.dtype), values.shape[max(len(values.shape) - len(shape), 0) :])
    rows = reshape(broadcast(values, shape), indexing.around(line.shape))
    result = Node("scatter_add" if accumulate else "scatter", indexing.merged, line, rows, axis=indexing.axis)
    arranged = reshape(result.having(indexing.merged.shape, out.dtype), indexing.arranged.shape)
    return permute(arranged, [indexing.order.index(axis) for axis in range(len(x.shape))])
