"""Describes real tensors as `sample` entries, so that kernels are checked and timed on data like the user's."""

import math
from typing import Any

import torch

_MOST_ELEMENTS = 1 << 16
# Zeros, or equal values, would let a wrong kernel pass its check: this is the least spread, as a share of the mean.
_LEAST_SPREAD = 0.1
# Draws around a mean of this many deviations stay positive.
_POSITIVE = 6


def sample_like(tensor: torch.Tensor) -> dict[str, Any]:
    """The `sample` field of an input, or nothing where the default will do."""
    if tensor.numel() == 0 or tensor.is_meta or tensor.dtype == torch.bool:
        return {}
    if not tensor.is_floating_point():
        most = torch.iinfo(torch.int64).max - 1
        return {"sample": {"low": min(int(tensor.min()), most), "high": min(int(tensor.max()), most) + 1}}
    values = tensor.detach().flatten()[:: tensor.numel() // _MOST_ELEMENTS | 1].cpu().double()
    # Zeros are mostly padding, and huge values masks.
    values = values[(values != 0) & (values.abs() < torch.finfo(tensor.dtype).max / 2)]
    if values.numel() == 0:
        return {"sample": {"std": _LEAST_SPREAD}}
    mean = float(values.mean())
    std = max(math.sqrt(float((values - mean).square().mean())), _LEAST_SPREAD * abs(mean))
    if float(values.min()) > 0:
        std = min(std, mean / _POSITIVE)
    return {"sample": {"mean": float(f"{mean:.2g}"), "std": float(f"{std:.2g}")}}
