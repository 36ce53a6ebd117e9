"""The Helion experts of specialists.py. They have a file of their own because a kernel's names must be globals."""

import helion
import helion.language as hl
import torch
from torch import Tensor


def softmax(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        scores = x[rows, :].float()
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        y[rows, :] = (powers * powers.sum(-1, keepdim=True).reciprocal()).to(y.dtype)
    return y


def linear_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    y = x.new_empty(x.size(0), w.size(0))
    for rows, columns in hl.tile(y.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for inner in hl.tile(x.size(1)):
            total = hl.dot(x[rows, inner], w[columns, inner].T, acc=total)
        y[rows, columns] = torch.nn.functional.gelu(total + bias[columns][None, :]).to(y.dtype)
    return y


# Helion's full search takes many minutes.
SHORT_SEARCH = {
    "autotune_effort": "quick",
    "autotune_budget_seconds": 40,
    "autotune_compile_timeout": 15,
    # Such a process would first import the whole harness, within the time allowed for one configuration.
    "autotune_benchmark_subprocess": False,
    "autotune_ignore_errors": True,
    "autotune_progress_bar": False,
}
# A short search would not get from the default's small tiles to these. Helion seeds reductions by itself.
LARGE_TILES = [
    helion.Config(block_sizes=[128, columns, 64], num_warps=8, num_stages=3, l2_groupings=[8], indexing=indexing)
    for columns in (128, 256)
    for indexing in ("pointer", "tensor_descriptor")
]
KERNELS = {
    "softmax": helion.kernel(softmax, **SHORT_SEARCH),
    "linear_gelu": helion.kernel(linear_gelu, autotune_seed_configs=LARGE_TILES, **SHORT_SEARCH),
}
