"""Makes each part of a split a view of its own, which the backward pass can take again. Saved, it would need a copy."""

from itertools import accumulate
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def as_views(graph: fx.Graph) -> None:
    for target in (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int):
        for node in graph.find_nodes(op="call_function", target=target):
            _replace(node)


def _replace(split: fx.Node) -> None:
    graph, is_unbind = split.graph, split.target is aten.unbind.int
    dim: Any = (*split.args[1 if is_unbind else 2 :], split.kwargs.get("dim", 0))[0]
    edges = [0, *accumulate(1 if is_unbind else part.shape[dim] for part in split.meta["val"])]
    if not all(isinstance(edge, int) for edge in edges):
        return
    for part in list(split.users):
        at: Any = part.args[1]
        op, place = (aten.select.int, [at]) if is_unbind else (aten.slice.Tensor, edges[at : at + 2])
        with graph.inserting_before(part):
            view = graph.call_function(op, (split.args[0], dim, *place))
        part.replace_all_uses_with(view, propagate_meta=True)
        graph.erase_node(part)
    graph.erase_node(split)
