"""Kernels are tuned on indices that are ordered as the caller's are."""

import pytest
import torch
from superopt._samples import sample_like


@pytest.mark.parametrize(
    ("indices", "order"),
    [
        (torch.arange(64).view(2, 32) // 5, "sorted"),
        (torch.arange(64).view(8, 8).T, "permutation"),
        (torch.arange(64) % 5, None),
        (torch.zeros(64, dtype=torch.int32), None),
        (torch.arange(3), None),
    ],
)
def test_the_order_of_indices_is_noticed(indices, order):
    assert sample_like(indices)["sample"].get("order") == order
