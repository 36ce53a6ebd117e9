"""Keeps attention whole while PyTorch traces it.

PyTorch would pick one of its kernels and prepare the mask for it: as a large finite bias, or with padding. Either hides
that a mask is boolean, and with it that a loop can end early.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves


@torch.library.custom_op("superopt::attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


_attention.register_fake(F.scaled_dot_product_attention)


@contextmanager
def attention_kept_whole(module: fx.GraphModule) -> Iterator[None]:
    calls = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    # Forward-mode gradients are in no example value.
    has_tangents = any("dual" in str(node.target) for node in module.graph.nodes if node.op == "call_function")
    swapped = [] if has_tangents else list(filter(_can_swap, calls))

    def point_at(target: Any) -> None:
        for node in swapped:
            node.target = target
        module.recompile()

    point_at(torch.ops.superopt.attention.default)
    try:
        yield
    finally:
        point_at(F.scaled_dot_product_attention)


def _can_swap(node: fx.Node) -> bool:
    """Only where a mask is boolean, and there is no gradient, dropout, autocast, subclass or transform to lose."""
    given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), node.args, strict=False)) | node.kwargs
    values: Any = fx.map_arg(given, lambda operand: operand.meta.get("example_value"))
    result, mask = node.meta.get("example_value"), values.get("attn_mask")
    if not isinstance(result, Tensor) or not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return False
    is_plain = all(isinstance(leaf, FakeTensor | float | int | None) for leaf in tree_leaves(values))
    is_cast = any(values[name].dtype != result.dtype for name in ("query", "key", "value"))
    return is_plain and not is_cast and not result.requires_grad and not given.get("dropout_p")
