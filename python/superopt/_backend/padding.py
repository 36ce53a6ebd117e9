"""Paddings whose strides PyTorch's tracing gets wrong, decomposed so that it gets them right."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._prims_common import suggest_memory_format


def _padded(op: Any, x: torch.Tensor, padding: Sequence[int]) -> Any:
    """On a CPU, PyTorch's kernel keeps channels last, which its tracing does not know."""
    if x.device.type != "cpu" or x.dim() != len(padding) // 2 + 2:
        return NotImplemented
    return decomposition_table[op](x, padding).contiguous(memory_format=suggest_memory_format(x))


PADDINGS = {
    (op := getattr(torch.ops.aten, name).default): partial(_padded, op)
    for name in ("reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d")
}
