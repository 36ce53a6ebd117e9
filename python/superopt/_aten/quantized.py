"""Rules for products of narrow types with their scales, as plain arithmetic."""

import math

import torch

from .nodes import Node, Spec, Unsupported, broadcast, cast, permute, positions, reshape, transposed
from .translate import rule

# How many elements of an axis share a scale, where it is not one or all of them.
_BLOCK = 128


def _spread(scale: Node, shape: tuple[int, ...]) -> Node:
    """A scale for each element of a matrix, from one for each block."""
    for axis, (given, extent) in enumerate(zip(scale.shape, shape, strict=True)):
        if given not in (1, extent):
            before, after = scale.shape[:axis], scale.shape[axis + 1 :]
            copies = broadcast(reshape(scale, [*before, given, 1, *after]), [*before, given, _BLOCK, *after])
            merged = reshape(copies, [*before, given * _BLOCK, *after])
            scale = Node("slice", merged, axis=axis, stop=extent).having([*before, extent, *after], scale.dtype)
    return scale


@rule("_scaled_mm")
def _scaled_mm(
    out: Spec,
    a: Node,
    b: Node,
    scale_a: Node,
    scale_b: Node,
    bias: Node | None = None,
    scale_result: Node | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Node:
    if scale_result or {scale_a.dtype, scale_b.dtype} != {torch.float32}:
        raise Unsupported("it scales its result, or has scales of 8 bits")
    if out.dtype.itemsize == 1:
        raise Unsupported("its result has 8 bits")
    left, right = (reshape(one, [1, 1]) if math.prod(one.shape) == 1 else one for one in (scale_a, scale_b))
    wide_a, wide_b = cast(a, torch.float32), cast(b, torch.float32)
    if left.shape[1] == right.shape[0] == 1:
        product = Node("linear", wide_a, transposed(wide_b)) * _spread(left, out.shape) * _spread(right, out.shape)
    else:
        # PyTorch pads the scales of square blocks along the contracted axis.
        product = (wide_a * _spread(left, a.shape)) @ (wide_b * _spread(right, b.shape))
    return cast(product + cast(bias, torch.float32) if bias else product, out.dtype)


@rule("_weight_int8pack_mm")
def _int8_weights(out: Spec, x: Node, weights: Node, scales: Node) -> Node:
    sums = Node("matmul", x, transposed(cast(weights, x.dtype)), dtype="f32")
    return cast(sums * cast(scales, torch.float32), out.dtype)


@rule("_weight_int4pack_mm")
def _int4_weights(out: Spec, x: Node, packed: Node, group: int, scales_and_zeros: Node) -> Node:
    """The words lie as `mma.sync` wants them. The sum follows their order, so that only `x` is rearranged.

    Four lanes share a row of weights. A word holds two neighbours from each of the four eights in a run of 32.
    """
    if len(packed.shape) != 4:
        raise Unsupported("its weights are not packed as on an NVIDIA GPU")
    (rows, depth), (tiles, steps, _, runs) = x.shape, packed.shape
    columns = out.shape[1]
    by_lane = permute(reshape(packed, [tiles, steps, 8, 4, runs]), [0, 2, 1, 3, 4])
    words = reshape(by_lane, [columns, steps, 4, runs, 1])
    codes = Node("and", Node("shr", words, cast(positions([8], 0), torch.int32) * 4), 15)
    by_run = broadcast(
        reshape(scales_and_zeros, [depth // group, 1, columns, 2]), [depth // group, group // 32, columns, 2]
    )
    by_word = permute(reshape(by_run, [steps, 1, runs, columns, 2]), [3, 0, 1, 2, 4])
    scale, zero = (Node("slice", by_word, axis=4, start=at, stop=at + 1) for at in (0, 1))
    weights = ((cast(codes, x.dtype) - 8) * scale + zero).having([columns, steps, 4, runs, 8], x.dtype)
    ordered = permute(reshape(x, [rows, steps, runs, 4, 4, 2]), [0, 1, 4, 2, 5, 3])
    return Node("linear", reshape(ordered, [rows, depth]), reshape(weights, [columns, depth]))
