"""FlexAttention, which dissolves into products and a softmax around the user's functions of scores and positions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .layout import repeated
from .nodes import Node, Spec, cast, missing, narrowed, positions, reduced, reshape, transposed, where, wide_product
from .translate import rule, traced


def _at_each_score(function: fx.GraphModule, shape: Sequence[int], scores: list[Node], captured: Sequence[Any]) -> Node:
    """The function takes any score, then its batch, head, row and key, then what it has captured."""
    mapped: Any = function
    for axis in reversed(range(4)):
        places = [0 if own == axis else None for own in range(4)]
        mapped = torch.vmap(mapped, (*[0] * len(scores), *places, *[None] * len(captured)))
    return traced(mapped, *scores, *(positions([extent], 0) for extent in shape), *captured)


def _listed(counts: Node, blocks: Node, sizes: Sequence[int], shape: Sequence[int]) -> Node:
    """Whether each score lies in one of the first so many blocks that are listed for its row of blocks."""
    entries = [*blocks.shape, math.ceil(shape[3] / sizes[1])]
    is_counted = Node("lt", positions(entries, 3), reshape(counts, [*counts.shape, 1, 1]))
    is_named = Node("eq", positions(entries, 4), reshape(blocks, [*blocks.shape, 1]))
    table = reduced("max", Node("and", is_counted, is_named), [3], keepdims=False)
    for axis, size in zip((2, 3), sizes, strict=True):
        table = Node("gather", table, Node("floor_div", positions([shape[axis]], 0), size), axis=axis)
    return table


def _stays_finite(step: fx.Node) -> bool:
    """Whether it is plain arithmetic with finite numbers."""
    if step.op in ("placeholder", "output"):
        return True
    name = getattr(getattr(step.target, "overloadpacket", None), "__name__", None)
    if name == "div":
        return isinstance(divisor := step.args[1], int | float) and abs(divisor) > 0
    numbers = [operand for operand in step.args if isinstance(operand, float)]
    return name in ("add", "sub", "mul", "tanh", "neg", "abs") and all(map(math.isfinite, numbers))


@rule("flex_attention")
def _flex_attention(
    out: list[Spec],
    q: Node,
    k: Node,
    v: Node,
    modify: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    options: object,
    of_scores: Sequence[Any] = (),
    of_mask: Sequence[Any] = (),
) -> list[Node]:
    """As in PyTorch's kernel, full blocks ignore the mask's function, and blocks that are not listed are hidden."""
    _, _, counts, blocks, full_counts, full_blocks, *_, block_rows, block_keys, admits = block_mask
    shape, sizes = [*q.shape[:3], k.shape[2]], (block_rows, block_keys)
    k, v = (repeated(x, 1, q.shape[1] // x.shape[1], each=True) for x in (k, v))
    scores = (wide_product(q, transposed(k)) * scale).having(shape, torch.float32)
    places = admits.graph.find_nodes(op="placeholder")
    varying = [extent if place.users else 1 for extent, place in zip(shape, places, strict=False)]
    visible = Node("and", _at_each_score(admits, varying, [], of_mask), _listed(counts, blocks, sizes, shape))
    if full_blocks:
        visible = Node("or", visible, _listed(full_counts, full_blocks, sizes, shape))
    scores = where(visible, cast(_at_each_score(modify, shape, [scores], of_scores), torch.float32), -math.inf)
    # A test of the scores holds them to exact arithmetic, so the mask alone tells where it can.
    may_hide = bool(of_scores) or not all(map(_stays_finite, modify.graph.nodes))
    is_blind = Node("eq", reduced("max", scores), -math.inf) if may_hide else Node("not", reduced("max", visible))
    output = where(is_blind, 0, narrowed(Node("softmax", scores), q.dtype) @ v)
    return [output, *(missing("its sums or maxima are used") for _ in out[1:])]
