"""Describes real tensors as `sample` entries, so that kernels are checked and timed on data like the user's."""

import math
import statistics
from typing import Any

import torch

_MOST_ELEMENTS = 1 << 11
# Zeros, or equal values, would let a wrong kernel pass its check: this is the least spread, as a share of the mean.
_LEAST_SPREAD = 0.1
# Draws around a mean of this many deviations stay positive.
_POSITIVE = 6
# Fewer integers may be in order by chance, and those of a wider range are seldom indices.
_LEAST_ORDERED, _WIDEST_ORDERED = 16, 1 << 26


def _order(indices: torch.Tensor, span: int) -> dict[str, str]:
    if indices.numel() < _LEAST_ORDERED or not 1 < span <= _WIDEST_ORDERED:
        return {}
    if indices.shape[-1] >= _LEAST_ORDERED and bool((indices[..., 1:] >= indices[..., :-1]).all()):
        return {"order": "sorted"}
    return {"order": "permutation"} if span >= indices.numel() == len(indices.unique()) else {}


def sample_like(tensor: torch.Tensor) -> dict[str, Any]:
    """The `sample` field of an input, or nothing where the default will do."""
    if tensor.numel() == 0 or tensor.is_meta or tensor.dtype == torch.bool:
        return {}
    if not tensor.is_floating_point():
        most = torch.iinfo(torch.int64).max - 1
        low, high = min(int(tensor.min()), most), min(int(tensor.max()), most) + 1
        return {"sample": {"low": low, "high": high} | _order(tensor, high - low)}
    # In Python: on a busy host, PyTorch's threads take far longer to meet than this takes to compute.
    drawn = tensor.detach().flatten()[:: tensor.numel() // _MOST_ELEMENTS | 1].tolist()
    # Zeros are mostly padding, and huge values masks.
    huge = torch.finfo(tensor.dtype).max / 2
    if not (values := [value for value in drawn if 0 < abs(value) < huge]):
        return {"sample": {"std": _LEAST_SPREAD}}
    mean = statistics.fmean(values)
    std = max(math.sqrt(statistics.fmean((value - mean) ** 2 for value in values)), _LEAST_SPREAD * abs(mean))
    if min(values) > 0:
        std = min(std, mean / _POSITIVE)
    return {"sample": {"mean": float(f"{mean:.2g}"), "std": float(f"{std:.2g}")}}
