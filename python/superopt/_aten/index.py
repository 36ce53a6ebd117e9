"""Rules for operators whose positions are data. A position out of range reads 0 and writes nothing."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch

from .nodes import Node, Number, Operand, Spec, Unsupported, broadcast, cast, filled, permute, positions, reshape, where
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
    if by_frequency:
        raise Unsupported("it scales by frequency")
    line = _line(index)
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


def _scatter(adds: bool, out: Spec, x: Node, dim: int, index: Node, values: Operand) -> Node:
    """Only with one position for each line along `dim`, as a loss or a maximum's gradient has."""
    dim %= len(_with_axes(x).shape)
    single = tuple(1 if axis == dim else extent for axis, extent in enumerate(x.shape))
    if index.shape != single or isinstance(values, Node) and values.shape != single:
        raise Unsupported("it writes several elements of a line")
    values = cast(values, out.dtype)
    return where(Node("eq", positions(x.shape, dim), index), x + values if adds else values, x)


rule("scatter.src scatter.value")(partial(_scatter, False))
rule("scatter_add")(partial(_scatter, True))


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
