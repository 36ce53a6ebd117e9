"""The rule for the fused operator that `nn.TransformerEncoderLayer` uses in inference."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .nodes import Node, Spec, Unsupported
from .translate import rule, traced


def _self_attention(x: Tensor, heads: int, *weights: Tensor) -> Tensor:
    qkv_weight, qkv_bias, out_weight, out_bias = weights
    q, k, v = F.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(
    out: Spec,
    src: Node,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Node,
    qkv_bias: Node,
    proj_weight: Node,
    proj_bias: Node,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Node,
) -> Node:
    """`rest` has the gain and bias of both norms, the weight and bias of both linear layers, and perhaps a mask."""
    if any(rest[8:9]):
        raise Unsupported("it has a mask")

    def layer(x: Tensor, *weights: Tensor) -> Tensor:
        first_norm, second_norm, up, down = zip(weights[4::2], weights[5::2], strict=True)
        steps: tuple[tuple[tuple[Tensor, Tensor], Callable[[Tensor], Tensor]], ...] = (
            (first_norm, lambda y: _self_attention(y, num_heads, *weights[:4])),
            (second_norm, lambda y: F.linear((F.gelu if use_gelu else F.relu)(F.linear(y, *up)), *down)),
        )
        for (gain, bias), step in steps:
            if norm_first:
                x = x + step(F.layer_norm(x, [embed_dim], gain, bias, eps))
            else:
                x = F.layer_norm(x + step(x), [embed_dim], gain, bias, eps)
        return x

    return traced(layer, src, qkv_weight, qkv_bias, proj_weight, proj_bias, *rest[:8])
