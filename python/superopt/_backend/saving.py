"""Chooses what a forward pass saves, and what the backward pass computes again: a minimum cut of the joint graph.

Every cost is in bytes of traffic.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import networkx
import torch
from torch import Tensor, fx
from torch._functorch.partitioners import _size_of, must_recompute
from torch.fx.experimental.symbolic_shapes import size_hint, statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from . import parts, totals

aten = torch.ops.aten

# What tensor cores do while memory moves one byte.
_MULTIPLY_ADDS_PER_BYTE = 128
# As in the planner, which may compute a value so much larger than its sources in each kernel that reads it.
_MUCH_LARGER = 4
# What a saved byte is made to cost in addition, in turn, until a limit holds.
_PENALTIES = (1, 4, 16, 256)
# It is read, written, and read again.
_TRIPS_OF_COPY = 3
# Finite, since a checkpoint may leave no other cut.
_LAST_RESORT = 1 << 60
# For a size that depends on data.
_USUAL_EXTENT = 4096
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
_READ_WHOLE = (*_PRODUCTS, aten.convolution, aten.convolution_backward)
_POINTWISE = (aten.arange, aten._to_copy, aten.scalar_tensor)
# They are repeated whole, since saved totals would not fit scores that the two passes round differently.
_SOFTMAXES = (aten._softmax, aten._safe_softmax, aten._log_softmax)


def is_backward(node: fx.Node) -> bool:
    """The backward steps of an `autograd.Function` have no tag."""
    return node.op == "call_function" and node.meta.get("partitioner_tag") not in ("is_forward", "must_be_in_forward")


def _reads_in_backward(node: fx.Node) -> bool:
    return is_backward(node) and not isinstance(node.meta.get("val"), torch.SymInt)


def repeat_in_backward(joint: fx.GraphModule, limit: int | None) -> int:
    """Gives the backward pass its own copy of what it should not read. Says how many bytes are left to save."""
    parts.as_views(joint.graph)
    repeated, size = _best_cut(joint.graph, limit)
    if [node for node in sorted(repeated) if _gets_totals(node, repeated, limit)]:
        repeated, size = _best_cut(joint.graph, limit)
    _copy(joint.graph, repeated, _cloned_inputs(joint.graph, repeated))
    joint.recompile()
    return size


def _best_cut(graph: fx.Graph, limit: int | None) -> tuple[set[fx.Node], int]:
    """The fastest within the limit, or else the fastest."""
    costs = _Costs([node for node in graph.nodes if _is_tensor(node) and not is_backward(node)])
    fastest = costs.cut(0)
    cuts = chain([fastest], map(costs.cut, _PENALTIES))
    return next((cut for cut in cuts if limit is None or cut[1] <= limit), fastest)


def _gets_totals(node: fx.Node, repeated: set[fx.Node], limit: int | None) -> bool:
    """A log-softmax of a product does, if both passes see the same scores: saved ones, or ones that none can store."""
    if _packet(node) is not aten._log_softmax:
        return False
    product = _base(totals.scores_of(node))
    is_saved = product not in repeated
    is_same = is_saved or (limit is not None and _size_of(product) > limit)
    if applies := is_same and _packet(product) in _PRODUCTS and product.meta["val"].itemsize == 2:
        totals.with_totals(node, [user for user in node.users if is_backward(user) or user in repeated], is_saved)
    return applies


class _Costs:
    def __init__(self, forward: list[fx.Node]) -> None:
        self._forward = forward
        # The least that the backward pass must read to have a node's value.
        self._sources: dict[fx.Node, int] = {}
        for node in forward:
            sources = sum(self._sources.get(operand, 0) for operand in node.all_input_nodes)
            self._sources[node] = min(sources, _size_of(node)) if _can_repeat(node) else _size_of(node)

    def cut(self, penalty: int) -> tuple[set[fx.Node], int]:
        """The nodes to repeat, and the bytes to save. Each node is an edge from its operator to its value."""
        network = networkx.DiGraph()
        network.add_nodes_from(["forward", "backward"])

        def connect(start: object, end: object, cost: float = math.inf) -> None:
            network.add_edge(start, end, **{"capacity": round(cost)} if cost < math.inf else {})

        for node in self._forward:
            connect("forward", (node, "operator"), self._repeating(node))
            connect((node, "operator"), (node, "value"), self._saving(node, penalty))
            for user in node.users:
                if user in self._sources:
                    connect((node, "value"), (user, "operator"))
                elif _reads_in_backward(user):
                    connect((node, "value"), "backward")
        _, (_, later) = networkx.minimum_cut(network, "forward", "backward")
        repeated = {node for node in self._forward if (node, "operator") in later}
        saved = {node for node in self._forward if (node, "value") in later and node not in repeated}
        stored = {base for base in map(_base, saved) if not _is_given(base) and not must_recompute(base)}
        return repeated, sum(map(_size_of, stored | set(filter(_is_cloned, saved))))

    def _is_stored_for(self, node: fx.Node, backward: bool) -> bool:
        """Whether one of the passes needs it in memory."""
        is_operand = any(_packet(user) in _READ_WHOLE and is_backward(user) == backward for user in _readers(node))
        return is_operand and not self._is_huge(node)

    def _is_huge(self, node: fx.Node) -> bool:
        return _MUCH_LARGER * self._sources[node] <= _size_of(node)

    def _saving(self, node: fx.Node, penalty: int) -> float:
        # PyTorch sees to the rest of a checkpoint.
        if must_recompute(node):
            return math.inf if self._repeating(node) < math.inf else 0
        base = _base(node)
        # The caller may write over a result that eager PyTorch would not have saved.
        if base.op == "call_function" and _is_given(base) and not any(map(_reads_in_backward, node.users)):
            return _LAST_RESORT
        trips = 1 if _is_given(base) else 2 - self._is_stored_for(base, backward=False) + penalty
        if _is_unsaved_input(base):
            if not _is_cloned(node):
                return _LAST_RESORT
            trips = _TRIPS_OF_COPY + penalty
        # A part of a tensor has gaps, which a copy must close. And one tensor is quicker to hand over than its views.
        trips += 2 * (_size_of(node) < _size_of(base))
        return trips * _size_of(node) + 2 * _is_view(node)

    def _repeating(self, node: fx.Node) -> float:
        """Beyond reading its operands. It is never 0, so that a tie saves what eager PyTorch would."""
        if not _can_repeat(node):
            return math.inf
        if _packet(node) in _SOFTMAXES:
            return self._sources[node.all_input_nodes[0]] + 2 * _size_of(node) * self._is_stored_for(
                node, backward=True
            )
        if _packet(node) not in _PRODUCTS:
            return 1 + 2 * _size_of(node) * (not _is_view(node) and self._is_stored_for(node, backward=True))
        right: Any = node.args[-1]
        elements, depth = _size_of(node) // node.meta["val"].itemsize, right.meta["val"].shape[-2]
        multiply_adds = elements * size_hint(depth, fallback=_USUAL_EXTENT)
        return 1 + multiply_adds / _MULTIPLY_ADDS_PER_BYTE if self._is_huge(node) else math.inf


def _is_unsaved_input(node: fx.Node) -> bool:
    """Whether eager PyTorch lets the caller write over it before the backward pass, as in `x += f(x)`."""
    return node.op == "placeholder" and not any(
        _reads_in_backward(one) or must_recompute(one) for one in _readers(node)
    )


def _is_cloned(node: fx.Node) -> bool:
    """Whether it is saved as a clone. That needs its strides, or what follows from it would get another layout."""
    value = node.meta["val"]
    return _is_unsaved_input(_base(node)) and statically_known_true(sym_eq(value.clone().stride(), value.stride()))


def _cloned_inputs(graph: fx.Graph, repeated: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    """The forward pass clones each unsaved input, or view of one, that something is computed from again."""
    read = {operand for node in repeated for operand in node.all_input_nodes} - repeated
    clones = {}
    for node in sorted(one for one in read if _is_tensor(one) and _is_cloned(one)):
        with graph.inserting_before(min(node.users)):
            clones[node] = graph.call_function(aten.clone.default, (node,))
        clones[node].meta = {"val": node.meta["val"].clone(), "partitioner_tag": "is_forward"}
    return clones


def _copy(graph: fx.Graph, repeated: set[fx.Node], clones: dict[fx.Node, fx.Node]) -> None:
    """Each copy goes just before its first reader."""
    copies = dict(clones)
    for reader in list(filter(is_backward, graph.nodes)):
        waiting = [operand for operand in reader.all_input_nodes if operand in repeated]
        needed: set[fx.Node] = set()
        while waiting:
            if (node := waiting.pop()) in repeated and node not in copies and node not in needed:
                needed.add(node)
                waiting += node.all_input_nodes
        with graph.inserting_before(reader):
            for node in sorted(needed):
                copies[node] = graph.node_copy(node, lambda operand: copies.get(operand, operand))
                copies[node].meta["partitioner_tag"] = "is_backward"
                copies[node].meta.pop("recompute", None)
        for operand in repeated.intersection(reader.all_input_nodes):
            reader.replace_input_with(operand, copies[operand])


def _can_repeat(node: fx.Node) -> bool:
    op = node.target
    if (
        not isinstance(op, torch._ops.OpOverload)
        or op._schema.is_mutable
        # It may reach beyond a view, and so beyond its clone.
        or op is aten.as_strided.default
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return False
    operands = list(filter(_is_tensor, node.all_input_nodes))
    return (
        (_is_view(node) or torch.Tag.pointwise in op.tags or _packet(node) in (*_POINTWISE, *_PRODUCTS, *_SOFTMAXES))
        and node.meta.get("recompute") != CheckpointPolicy.MUST_SAVE
        and all(one.meta["val"].device == node.meta["val"].device for one in operands)
        and not any(_is_overwritten(_base(one)) for one in operands)
    )


def _is_overwritten(node: fx.Node) -> bool:
    schemas = (getattr(user.target, "_schema", None) for user in node.users if user.args[:1] == (node,))
    return any(schema and schema.is_mutable for schema in schemas)


def _is_given(node: fx.Node) -> bool:
    """Whether the caller has it: an input, a constant or a result."""
    return node.op != "call_function" or any(reader.op == "output" for reader in _readers(node))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Through views."""
    for user in node.users:
        yield from _readers(user) if _is_view(user) else [user]


def _base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_view(node: fx.Node) -> bool:
    return _is_tensor(node) and (getattr(node.target, "is_view", False) or _packet(node) is aten._unsafe_view)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
