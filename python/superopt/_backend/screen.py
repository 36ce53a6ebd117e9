"""Finds the operators that superopt would run so much slower than PyTorch that no fusion can make up for it."""

import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .._error import Error
from .._library import native
from .._settings import Settings
from . import timing
from .compilation import is_pure, writes
from .kernels import Kernels
from .partition import Part, Partition

# How far off a prediction is taken to be at most.
_DOUBT = 1.5
# An operator on fewer bytes cannot take long.
_LEAST_BYTES = 1 << 14
# Of the searches that run side by side.
_THREADS = 8
# By the graph file of the operator alone: why it is slow, or None.
_SCREENED: dict[tuple[str, Settings], str | None] = {}


def slow_operators(partition: Partition, arguments: Sequence[Any], settings: Settings) -> dict[fx.Node, str]:
    """Each with the reason. The partition's sizes are all numbers."""
    members = ((node, part.device) for part in partition.parts for node in part.members if _can_be_slow(node))
    parts = {node: _alone(partition, node, device) for node, device in members}
    large = {node: part for node, part in parts.items() if _bytes(part) >= _LEAST_BYTES}
    keys = {node: (Kernels(part, set()).text, settings.on(part.device)) for node, part in large.items()}
    new = {key: large[node] for node, key in keys.items() if key not in _SCREENED}
    with ThreadPoolExecutor(_THREADS) as pool:
        predictions = list(pool.map(_predict, new))
    for (key, part), optimized in zip(new.items(), predictions, strict=True):
        _SCREENED[key] = None if optimized is None else _verdict(part, optimized.predicted_us(), arguments)
    return {node: reason for node, key in keys.items() if (reason := _SCREENED[key])}


def _can_be_slow(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and torch.Tag.pointwise not in node.target.tags


def _alone(partition: Partition, node: fx.Node, device: torch.device) -> Part:
    part = Part(partition, device)
    results = [user for user in node.users if user.target is operator.getitem and user.users]
    for member in (node, *results):
        part.members[member] = part.translated(member)
    part.outputs = dict.fromkeys(results if isinstance(part.members[node], list) else [node])
    return part


def _tensors(part: Part) -> list[torch.Tensor]:
    """Like the operator's operands and results, without data."""
    nodes = (*next(iter(part.members)).all_input_nodes, *part.outputs)
    return [leaf for leaf in tree_leaves(list(map(part.whole.sizes.example, nodes))) if isinstance(leaf, torch.Tensor)]


def _bytes(part: Part) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in _tensors(part))


def _predict(key: tuple[str, Settings]) -> native.Optimized | None:
    text, settings = key
    try:
        # Nothing beats such a rival, so the search ends with its prediction.
        return native.optimize_text(text, replace(settings, tune=False, rival_us=0.0))
    except Error:
        return None


def _verdict(part: Part, ours_us: float, arguments: Sequence[Any]) -> str | None:
    # A fusion can save at most that the operands and results are written and read again.
    saving_us = 2 * _bytes(part) / timing.bytes_per_us(part.device)
    if ours_us <= saving_us or (theirs_us := _pytorch_us(part, arguments)) is None:
        return None
    is_slow = ours_us > _DOUBT * theirs_us + saving_us
    return f"slow: {ours_us:.0f} us predicted against PyTorch's {theirs_us:.0f} us" if is_slow else None


def _pytorch_us(part: Part, arguments: Sequence[Any]) -> float | None:
    """On its real operands: on others a kernel may fail an assertion, which ends the process's use of the GPU."""
    before = part.whole.computing(part.inputs())
    if not is_pure(before) or writes(before):
        return None
    try:
        with timing.keeping_random_state(part.device):
            operands = before.forward(*arguments)
        return timing.race([partial(part.as_traced().forward, *operands)], part.device)[0]
    except torch.OutOfMemoryError:
        return None
