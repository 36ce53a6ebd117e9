"""Random numbers as arithmetic on a seed and each element's position, which fuses and can be repeated.

The generator is SplitMix64 (Steele, Lea and Flood, 2014): a hash of a counter. Each operator starts at a random count.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config, inductor_prims
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm, invert_perm

from .._aten.nodes import DTYPES, wrapped
from .options import Options
from .saving import is_backward

aten = torch.ops.aten

_STEP = 0x9E3779B97F4A7C15
# A shift and a factor each. SplitMix64 ends with one more shift, which changes none of the top 31 bits.
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
# As many as an f32 holds.
_BITS = 24
_SEEDS = 1 << 62
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _shifted(word: Tensor, by: int) -> Tensor:
    """To the right, as if it had no sign."""
    return torch.bitwise_right_shift(word, by) & ((1 << 64 - by) - 1)


def hashed(counts: Tensor) -> Tensor:
    """The top bits of SplitMix64's numbers at these counts."""
    word = counts * wrapped(_STEP, torch.int64)
    for shift, factor in _ROUNDS:
        word = (word ^ _shifted(word, shift)) * wrapped(factor, torch.int64)
    return _shifted(word, 64 - _BITS)


def _bits(like: Tensor) -> Tensor:
    """New ones, with its order in memory."""
    order, _ = compute_elementwise_output_logical_to_physical_perm(like)
    # Axis by axis, since a view of one long count would turn symbolic sizes into quotients.
    first, *others = [like.shape[axis] for axis in order] or [1]
    positions = torch.arange(first, device=like.device)
    for extent in others:
        positions = positions.unsqueeze(-1) * extent + torch.arange(extent, device=like.device)
    positions = positions.permute(invert_perm(order)) if order else positions[0]
    return hashed(positions + inductor_prims.seed(like.device))


def _unit(like: Tensor) -> Tensor:
    return _bits(like).float() * 2.0**-_BITS


def chosen(like: Tensor, chance: float | Tensor) -> Tensor:
    if isinstance(chance, Tensor):
        return _unit(like) < chance.float()
    if not 0 <= chance <= 1:
        raise ValueError(f"a probability must be between 0 and 1, and is {chance}")
    return _bits(like).lt(round(chance * 2**_BITS))


def _uniform(like: Tensor, low: float = 0, high: float = 1) -> Tensor:
    if low > high:
        raise ValueError(f"a uniform distribution cannot range from {low} to {high}")
    if (low, high, like.dtype) == (0, 1, torch.float32):
        return _unit(like)
    rounded = (_unit(like) * (high - low) + low).to(like.dtype)
    # Rounding must not reach the open end.
    return torch.where(rounded < high, rounded, low)


def _normal(like: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    """By Box and Muller's method."""
    if std < 0:
        raise ValueError(f"a standard deviation cannot be negative, and is {std}")
    radius = (-2 * (1 - _unit(like)).log()).sqrt()
    return (radius * (math.tau * _unit(like)).cos() * std + mean).to(like.dtype)


def _bernoulli(like: Tensor, p: float | Tensor = 0.5) -> Tensor:
    return chosen(like, p).to(like.dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = chosen(x, 1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _new(draw: Callable[[Tensor], Tensor], takes: Callable[[Tensor], bool], source: Any, **options: Any) -> Any:
    """`source` is a tensor or a shape."""
    if options.pop("generator", None) or options.get("pin_memory"):
        return NotImplemented
    like = (torch.empty_like if isinstance(source, Tensor) else torch.empty)(source, **options)
    return draw(like) if takes(like) else NotImplemented


def _of(draw: Callable[..., Any], takes: Callable[[Tensor], bool], x: Tensor, *args: Any, **options: Any) -> Any:
    return draw(x, *args, **options) if not options.pop("generator", None) and takes(x) else NotImplemented


_OF_ANY_TYPE = aten.bernoulli.p, aten.bernoulli.Tensor
_DRAWS: dict[Any, Callable[..., Any]] = {
    aten.rand.default: partial(_new, _uniform),
    aten.rand.generator: partial(_new, _uniform),
    aten.rand_like.default: partial(_new, _uniform),
    aten.randn.default: partial(_new, _normal),
    aten.randn.generator: partial(_new, _normal),
    aten.randn_like.default: partial(_new, _normal),
    aten.uniform.default: partial(_of, _uniform),
    aten.normal_functional.default: partial(_of, _normal),
    aten.bernoulli.default: partial(_of, lambda chances: _bernoulli(chances, chances)),
    **dict.fromkeys(_OF_ANY_TYPE, partial(_of, _bernoulli)),
    aten.native_dropout.default: partial(_of, _dropout),
}


def can_draw(options: Options, like: Tensor, types: Collection[torch.dtype] = _FLOATS) -> bool:
    is_here = like.device.type == options.device_type and like.layout == torch.strided
    return is_here and like.dtype in types and not config.fallback_random


def decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    """What they make of a graph is to go through `merge_seeds`."""
    excluded = options.exclude | {f"native_{name}" for name in options.exclude}
    taken = (op for op in _DRAWS if op.overloadpacket.__name__ not in excluded)
    return {
        op: partial(_DRAWS[op], partial(can_draw, options, types=DTYPES if op in _OF_ANY_TYPE else _FLOATS))
        for op in taken
    }


def draws_seeds(node: fx.Node) -> bool:
    return "superopt_seeds" in node.meta


def merge_seeds(module: fx.GraphModule) -> None:
    """One launch at the start draws the seeds of all operators, or two if the backward pass has some of its own."""
    for inner in module.children():
        if isinstance(inner, fx.GraphModule):
            merge_seeds(inner)
    graph, groups = module.graph, dict[tuple[Any, bool], list[fx.Node]]()
    for node in graph.find_nodes(op="call_function", target=inductor_prims.seed):
        groups.setdefault((node.args[0], is_backward(node)), []).append(node)
    for (device, is_late), nodes in groups.items():
        first = next(node for node in graph.nodes if node.op != "placeholder" and is_backward(node) == is_late)
        with graph.inserting_before(first):
            seeds = graph.call_function(aten.randint.default, (_SEEDS, [len(nodes)]), {"device": device})
        seeds.meta = {"val": nodes[0].meta["val"].new_empty(len(nodes)), "superopt_seeds": True}
        seeds.meta["partitioner_tag"] = nodes[0].meta.get("partitioner_tag")
        for at, node in enumerate(nodes):
            node.target, node.args, node.meta["val"] = aten.select.int, (seeds, 0, at), seeds.meta["val"][at]
    module.recompile()
