"""Rules for convolution, pooling and resizing, and for their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .layout import sliced
from .nodes import (
    Node,
    Spec,
    Unsupported,
    cast,
    filled,
    missing,
    narrowed,
    permute,
    positions,
    reduced,
    reshape,
    where,
)
from .product import floats
from .translate import rule

Sizes = Sequence[int]


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _swapped(x: Node) -> Node:
    return permute(x, [1, 0, *range(2, len(x.shape))])


@rule("convolution")
def _convolution(
    out: Spec,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Node:
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    window |= {"output_padding": output_padding} if is_transposed else {}
    op = f"conv{'_transpose' * is_transposed}{len(weight.shape) - 2}d"
    return Node(op, floats(x), weight, *([bias] if bias else []), **window)


@rule("convolution_backward")
def _convolution_backward(
    out: list[Spec | None],
    gradient: Node,
    x: Node,
    weight: Node,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> list[Node]:
    if 0 in (*x.shape, *gradient.shape):
        raise Unsupported("a tensor is empty")
    kernel = weight.shape[2:]
    rank = len(kernel)
    stride, padding, dilation = (_each(sizes, rank) for sizes in (stride, padding, dilation))
    dense, strided = (gradient, x) if is_transposed else (x, gradient)
    # What the windows leave over at the end of each axis.
    spare = [
        dense.shape[2 + at] + 2 * padding[at] - dilation[at] * (kernel[at] - 1) - 1 - (count - 1) * stride[at]
        for at, count in enumerate(strided.shape[2:])
    ]
    if any(own >= step for own, step in zip(spare, stride, strict=True)):
        raise Unsupported("its output padding is not less than its stride")
    of_input = _convolution(
        Spec(x.shape, x.dtype), gradient, weight, None, stride, padding, dilation, not is_transposed, spare, groups
    )
    # In the gradient of the weights, the images are the channels of a convolution, and the positions are its taps.
    images, depth, extents = dense.shape[0], weight.shape[1], dense.shape[2:]
    grouped = permute(reshape(dense, [images, groups, depth, *extents]), [2, 1, 0, *range(3, 3 + rank)])
    window: dict[str, Any] = {"stride": dilation, "padding": padding, "dilation": stride, "groups": groups}
    sums = Node(f"conv{rank}d", reshape(grouped, [depth, groups * images, *extents]), _swapped(strided), **window)
    taps = [size + own // step for size, own, step in zip(kernel, spare, dilation, strict=True)]
    sums = _swapped(sums.having([depth, weight.shape[0], *taps], x.dtype))
    for axis, size in enumerate(kernel, 2):
        sums = sliced(sums, axis, 0, size)
    return [of_input, sums, reduced("sum", gradient, [0, *range(2, 2 + rank)], keepdims=False)]


class _Slide(NamedTuple):
    """Windows along one axis. A formula gives a window's first position, and another one past its last."""

    extent: int
    windows: int
    start: Callable[[Node], Node]
    end: Callable[[Node], Node]
    dilation: int
    longest: int
    # The first window that may hold a position, and how many may.
    first: Callable[[Node], Node]
    most: int

    @staticmethod
    def regular(extent: int, count: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> "_Slide":
        span = (kernel - 1) * dilation + 1
        most = -(-span // stride)
        return _Slide(
            extent,
            count,
            lambda window: window * stride - padding,
            lambda window: window * stride + (span - padding),
            dilation,
            kernel,
            lambda position: Node("floor_div", position + padding, stride) - (most - 1),
            most,
        )

    @staticmethod
    def adaptive(extent: int, count: int) -> "_Slide":
        return _Slide(
            extent,
            count,
            lambda window: Node("floor_div", window * extent, count),
            lambda window: Node("floor_div", window * extent + (extent + count - 1), count),
            1,
            max(-(-(at + 1) * extent // count) - at * extent // count for at in range(count)),
            lambda position: Node("floor_div", position * count, extent),
            max(-(-(at + 1) * count // extent) - at * count // extent for at in range(extent)),
        )


def _within(value: Node, low: Node | int, high: Node | int) -> Node:
    return Node("and", Node("ge", value, low), Node("lt", value, high))


class _Grid:
    """For each spatial position of a result, some cells of a source. Its values broadcast to [*result, cells]."""

    def __init__(self, result: Sizes, cells: Sizes) -> None:
        self.shape = [*result, math.prod(cells)]
        self.at = [positions(self.shape, axis) for axis in range(len(result))]
        steps = [math.prod(cells[axis + 1 :]) for axis in range(len(cells))]
        cell = positions(self.shape, -1)
        self.taps = [Node("mod", Node("floor_div", cell, step), size) for step, size in zip(steps, cells, strict=True)]

    def read(self, source: Node, place: Sequence[Node]) -> Node:
        """Anything, where a position is outside the source."""
        front, extents = source.shape[: -len(place)], source.shape[-len(place) :]
        offset = _offset([Node("mod", own, extent) for own, extent in zip(place, extents, strict=True)], extents)
        index = Node("broadcast", offset, shape=self.shape)
        return Node("gather", reshape(source, [*front, math.prod(extents)]), index, axis=len(front))


def _offset(place: Sequence[Node], extents: Sizes) -> Node:
    offset = place[0]
    for own, extent in zip(place[1:], extents[1:], strict=True):
        offset = offset * extent + own
    return offset


def _all(conditions: Sequence[Node]) -> Node:
    return conditions[0] if len(conditions) == 1 else Node("and", conditions[0], _all(conditions[1:]))


def _with_positions(out: list[Spec], maxima: Node, x: Node, slides: Sequence[_Slide]) -> list[Node]:
    """Of equal maxima the first wins, and of NaNs the last."""
    if not all(isinstance(extent, int) for extent in x.shape[-len(slides) :]):
        return [maxima, missing("the positions of pooled maxima are used at run-time sizes")]
    grid = _Grid([slide.windows for slide in slides], [slide.longest for slide in slides])
    along = list(zip(slides, grid.at, strict=True))
    place = [slide.start(at) + tap * slide.dilation for (slide, at), tap in zip(along, grid.taps, strict=True)]
    inside = _all(
        [
            Node("and", _within(own, 0, slide.extent), Node("lt", own, slide.end(at)))
            for (slide, at), own in zip(along, place, strict=True)
        ]
    )
    extents, values = [slide.extent for slide in slides], grid.read(x, place)
    offset, best = _offset(place, extents), reshape(maxima.having(*out[0]), [*out[0].shape, 1])
    rank = where(
        Node("ne", values, values), offset * -1 - 1, where(Node("eq", values, best), offset, math.prod(extents))
    )
    least = reduced("min", where(inside, rank, math.prod(extents)), keepdims=False)
    return [maxima, where(Node("lt", least, 0), least * -1 - 1, least)]


def _spread(out: Spec, gradient: Node, slides: Sequence[_Slide], chosen: Node | None = None) -> Node:
    """For each position, the sum of the gradients of the windows that hold it, or that have `chosen` it."""
    extents = [slide.extent for slide in slides]
    grid = _Grid(extents, [slide.most for slide in slides])
    along = list(zip(slides, grid.at, strict=True))
    windows = [slide.first(at) + tap for (slide, at), tap in zip(along, grid.taps, strict=True)]
    counts = [_within(window, 0, slide.windows) for slide, window in zip(slides, windows, strict=True)]
    if chosen:
        counts.append(Node("eq", grid.read(chosen, windows), _offset(grid.at, extents)))
    else:
        counts += (
            _within(at, slide.start(own), slide.end(own)) for (slide, at), own in zip(along, windows, strict=True)
        )
    values = grid.read(cast(gradient, torch.float32), windows)
    return narrowed(reduced("sum", where(_all(counts), values, 0), keepdims=False), out.dtype)


def _regular(rank: int, x: Node, result: Sizes, kernel: Sizes, stride: Sizes, *more: Sizes) -> list[_Slide]:
    lists = (_each(sizes, rank) for sizes in (kernel, stride or kernel, *more))
    return [_Slide.regular(*own) for own in zip(x.shape[-rank:], result[-rank:], *lists, strict=True)]


def _adaptive(rank: int, x: Node, result: Sizes) -> list[_Slide]:
    return [_Slide.adaptive(*own) for own in zip(x.shape[-rank:], result[-rank:], strict=True)]


def _max_pool(
    rank: int,
    out: list[Spec],
    x: Node,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[Node]:
    window: dict[str, Any] = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}
    maxima = Node(f"max_pool{rank}d", x, **window, ceil_mode=ceil_mode)
    return _with_positions(out, maxima, x, _regular(rank, x, out[0].shape, kernel, stride, padding, dilation))


def _max_pool_backward(
    rank: int,
    out: Spec,
    gradient: Node,
    x: Node,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    chosen: Node,
) -> Node:
    return _spread(out, gradient, _regular(rank, x, gradient.shape, kernel, stride, padding, dilation), chosen)


def _divided(gradient: Node, slides: Sequence[_Slide], margins: Sizes) -> Node:
    """By how many cells of each window lie in the input and so far beyond it."""
    wide = cast(gradient, torch.float32)
    for axis, (slide, margin) in enumerate(zip(slides, margins, strict=True), -len(slides)):
        window = positions(gradient.shape, axis)
        end, start = Node("minimum", slide.end(window), slide.extent + margin), slide.start(window)
        wide = wide / (end - Node("maximum", start, -margin))
    return wide.having(gradient.shape, torch.float32)


def _avg_pool(
    rank: int,
    out: Spec,
    x: Node,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Node:
    if divisor is not None or not x.dtype.is_floating_point:
        raise Unsupported("it averages integers, or has a special divisor")
    window: dict[str, Any] = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "ceil_mode": ceil_mode}
    return Node(f"avg_pool{rank}d", x, **window, count_include_pad=count_include_pad)


def _avg_pool_backward(
    rank: int,
    out: Spec,
    gradient: Node,
    x: Node,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Node:
    if divisor is not None:
        raise Unsupported("it has a special divisor")
    slides = _regular(rank, x, gradient.shape, kernel, stride, padding)
    return _spread(out, _divided(gradient, slides, _each(padding if count_include_pad else [0], rank)), slides)


def _adaptive_avg_pool(rank: int, out: Spec, x: Node, size: Sizes) -> Node:
    return Node(f"adaptive_avg_pool{rank}d", x, size=size)


def _adaptive_avg_pool_backward(rank: int, out: Spec, gradient: Node, x: Node) -> Node:
    slides = _adaptive(rank, x, gradient.shape)
    return _spread(out, _divided(gradient, slides, [0] * rank), slides)


def _adaptive_max_pool(rank: int, out: list[Spec], x: Node, size: Sizes) -> list[Node]:
    if 0 in size:
        return [filled(spec, 0) for spec in out]
    return _with_positions(out, Node(f"adaptive_max_pool{rank}d", x, size=size), x, _adaptive(rank, x, size))


def _adaptive_max_pool_backward(rank: int, out: Spec, gradient: Node, x: Node, chosen: Node) -> Node:
    return _spread(out, gradient, _adaptive(rank, x, gradient.shape), chosen)


_POOLS: dict[str, Callable[..., object]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
}
for _rank in (2, 3):
    for _name, _function in _POOLS.items():
        rule(_name.format(_rank))(partial(_function, _rank))
