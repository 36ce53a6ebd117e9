"""Lets the backward pass of a log-softmax of 16-bit scores use the forward pass's totals, which spares it a pass."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def scores_of(softmax: fx.Node) -> fx.Node:
    """Its operand, before any widening."""
    operand = softmax.all_input_nodes[0]
    is_widened = operand.target is aten._to_copy.default and operand.kwargs == {"dtype": torch.float32}
    return operand.all_input_nodes[0] if is_widened else operand


def with_totals(softmax: fx.Node, readers: list[fx.Node], rounded: bool) -> None:
    """Gives the readers the scores less their totals.

    Totals fit only the very scores that they were made from. So scores that will be saved must be `rounded` first.
    """
    scores, graph = scores_of(softmax), softmax.graph

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = graph.call_function(op, args, kwargs)
        value = op(*fx.map_arg(args, lambda operand: operand.meta["val"]), **kwargs)
        node.meta = {"val": value, "partitioner_tag": softmax.meta.get("partitioner_tag")}
        return node

    def cast(node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if node.meta["val"].dtype == dtype else call(aten._to_copy.default, node, dtype=dtype)

    with graph.inserting_before(softmax):
        if rounded:
            scores = cast(cast(scores, torch.float32), scores.meta["val"].dtype)
            softmax.update_arg(0, cast(scores, softmax.all_input_nodes[0].meta["val"].dtype))
        wide = cast(scores, torch.float32)
        # The maximum stays apart from the logarithm, which a huge one would absorb.
        shifted = call(aten.sub.Tensor, wide, call(aten.amax.default, wide, [softmax.args[1]], True))
        sums = call(aten.sum.dim_IntList, call(aten.exp.default, shifted), [softmax.args[1]], True)
        result = cast(call(aten.sub.Tensor, shifted, call(aten.log.default, sums)), softmax.meta["val"].dtype)
    for reader in readers:
        reader.replace_input_with(softmax, result)
