"""Cuts an ATen graph into the largest parts that can be translated, and stitches it together around them.

Views and small constants belong to no part. Each part that reads one repeats it, and so does the stitched graph,
where a view costs nothing and aliases what it does in PyTorch.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .._aten import Node, Unsupported, describe, is_bookkeeping, source, translate
from .._aten.nodes import Number, constant, missing, permute
from .random import draws_seeds
from .sizes import Sizes

aten = torch.ops.aten


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Its axes from the outermost in memory to the innermost, if it has neither gaps nor overlaps."""
    axes = list(range(tensor.dim()))
    if tensor.is_contiguous():
        return axes
    step, order = 1, sorted(axes, key=tensor.stride().__getitem__, reverse=True)
    for axis in reversed(order):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != step:
            return None
        step *= tensor.shape[axis]
    return order


def device_of(node: fx.Node) -> torch.device | None:
    return next((leaf.device for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)), None)


def is_host_number(value: Any) -> bool:
    """Whether it is a CPU tensor without axes, which PyTorch lets operators on any device take."""
    return isinstance(value, torch.Tensor) and value.dim() == 0 and value.device.type == "cpu"


def _is_python_arithmetic(node: fx.Node) -> bool:
    """Dynamo turns the Python floats that may change, and the arithmetic on them, into such tensors of float64."""
    values = [one.meta.get("val") for one in (node, *node.all_input_nodes)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if not is_host_number(values[0]) or not all(map(is_host_number, tensors)):
        return False
    if node.target is aten.scalar_tensor.default and all(map(_is_python_arithmetic, node.users)):
        return True
    return any(tensor.dtype == torch.float64 for tensor in tensors)


class Part:
    """Consecutive operators on one device, and their translation."""

    def __init__(self, whole: "Partition", device: torch.device) -> None:
        self.whole, self.device = whole, device
        self.members: dict[fx.Node, Any] = {}
        # What it is offered from outside: the input of the graph file, and its axes as positions in the tensor.
        self.sources: dict[fx.Node, tuple[Node, list[int]]] = {}
        self.outputs: dict[fx.Node, None] = {}
        # The `copy_` nodes that it does itself, by computing into an input.
        self.write_backs: list[fx.Node] = []
        self._values: dict[fx.Node, Any] = {}

    def translated(self, node: fx.Node) -> Any:
        return translate(node, *fx.map_arg((node.args, node.kwargs), self.value), self.whole.sizes.specs(node))

    def value(self, node: fx.Node) -> Any:
        if node in self.members:
            return self.members[node]
        if node not in self._values:
            self._values[node] = self._from_outside(node)
        return self._values[node]

    def _from_outside(self, node: fx.Node) -> Any:
        if (number := self.whole.sizes.number(node)) is not None:
            return number
        if node in self.whole.repeated and node.op == "get_attr":
            attribute = self.whole.attribute(node)
            return attribute if isinstance(attribute, fx.GraphModule) else constant(attribute)
        if node in self.whole.repeated:
            return self.translated(node)
        example = self.whole.sizes.example(node)
        if not isinstance(example, torch.Tensor):
            raise Unsupported("an operand depends on data, or is no tensor")
        shape, dtype = spec = self.whole.sizes.specs(node)
        if device_of(node) != self.device and not is_host_number(node.meta["val"]):
            return missing(f"an operand is on {device_of(node)}").having(shape, dtype)
        order = memory_order(example) or list(range(len(shape)))
        self.sources[node] = source(spec._replace(shape=tuple(shape[axis] for axis in order))), order
        dense = self.sources[node][0]
        return dense if dense.flaw else permute(dense, [order.index(axis) for axis in range(len(shape))])

    def inputs(self) -> list[fx.Node]:
        read = (root for member in self.members for root in self.whole.roots(member))
        return [node for node in dict.fromkeys(read) if node not in self.members] + self.whole.sizes.placeholders

    def as_traced(self) -> fx.GraphModule:
        """The part for PyTorch to run."""
        copier = _Copier(self.whole)
        copier.copies |= {node: copier.graph.placeholder(node.name) for node in self.inputs()}
        for node in [*self.members, *self.write_backs]:
            copier.copy(node)
        return copier.finish(list(self.outputs))


class Partition:
    """`kept_out` gives a reason for each operator that no part may take."""

    def __init__(self, module: fx.GraphModule, sizes: Sizes, device_type: str, kept_out: Mapping[fx.Node, str]) -> None:
        self.module, self.sizes, self.device_type, self.kept_out = module, sizes, device_type, kept_out
        self.repeated: set[fx.Node] = set()
        # Each operator that stays with PyTorch, and why.
        self.left: dict[fx.Node, str] = {}
        self.parts: list[Part] = []
        self._steps: list[fx.Node | Part] = []
        self._owners: dict[fx.Node, Part] = {}
        self._open: Part | None = None
        for node in module.graph.nodes:
            self._place(node)
        self._find_write_backs()
        for step in [*self._steps, module.graph.output_node()]:
            for node in step.inputs() if isinstance(step, Part) else self.roots(step):
                if node in self._owners:
                    self._owners[node].outputs[node] = None

    def attribute(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)

    def roots(self, node: fx.Node) -> Iterator[fx.Node]:
        """What a node reads, looking through views."""
        for operand in node.all_input_nodes:
            if operand in self.repeated:
                yield from self.roots(operand)
            elif self.sizes.number(operand) is None:
                yield operand

    def _place(self, node: fx.Node) -> None:
        if node.op in ("placeholder", "output") or is_bookkeeping(node) or self.sizes.number(node) is not None:
            return
        if node.target is aten._assert_scalar.default and self.sizes.number(node.all_input_nodes[0]):
            return
        if self._can_repeat(node):
            self.repeated.add(node)
        elif node.op == "get_attr" or node.target is operator.getitem and node.args[0] not in self._owners:
            self._leave(node)
        elif node.target is aten.copy_.default or _is_python_arithmetic(node) or draws_seeds(node):
            self._leave(node)
        else:
            try:
                self._take(node)
            except Unsupported as cause:
                self.left[node] = f"{describe(node)} ({cause})"
                self._leave(node)

    def _can_repeat(self, node: fx.Node) -> bool:
        if node.op == "get_attr":
            return isinstance(value := self.attribute(node), fx.GraphModule) or constant(value) is not None
        if node.target in (operator.getitem, aten.lift_fresh_copy.default):
            return node.args[0] in self.repeated
        device = device_of(node)
        if not device or not (getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default):
            return False
        try:
            Part(self, device).translated(node)
        except Unsupported:
            return False
        return True

    def _take(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            part = self._owners[node.all_input_nodes[0]]
            part.members[node], self._owners[node] = part.translated(node), part
            return
        if node in self.kept_out:
            raise Unsupported(self.kept_out[node])
        device = device_of(node)
        if not device:
            raise Unsupported("its result is no tensor")
        if device.type != self.device_type:
            hint = '; options={"device": "emulator"} takes CPU tensors' if device.type == "cpu" else ""
            raise Unsupported(f"it runs on {device}{hint}")
        part = self._open if self._open and self._open.device == device else Part(self, device)
        value = part.translated(node)
        used = (
            [translate(user, (value, user.args[1]), {}, None) for user in node.users if user.users]
            if isinstance(value, list)
            else [value]
        )
        for result in filter(None, used):
            result.usable()
        if part is not self._open:
            self._open = part
            self.parts.append(part)
            self._steps.append(part)
        part.members[node], self._owners[node] = value, part

    def _leave(self, node: fx.Node) -> None:
        """It goes ahead of the open part if it can, so that the part need not end."""
        schema = getattr(node.target, "_schema", None)
        is_pure = not schema.is_mutable if schema else node.op == "get_attr" or node.target is operator.getitem
        if self._open and is_pure and all(self._owners.get(root) is not self._open for root in self.roots(node)):
            self._steps.insert(len(self._steps) - 1, node)
        else:
            self._open = None
            self._steps.append(node)

    def _find_write_backs(self) -> None:
        """A part may overwrite an input whose old value nothing else needs."""

        @cache
        def readers(node: fx.Node) -> set[fx.Node | Part]:
            users = (user for user in node.users if not is_bookkeeping(user) and self.sizes.number(user) is None)
            return set().union(
                *(readers(user) if user in self.repeated else {self._owners.get(user, user)} for user in users)
            )

        for node in self.module.graph.find_nodes(op="call_function", target=aten.copy_.default):
            target, new = node.args[:2]
            *_, root = self.roots(node)
            part = self._owners.get(root)
            if not part or target not in part.sources or target.op != "placeholder" or part.value(new) is None:
                continue
            same_form = part.value(new).spec == part.value(target).spec and device_of(target) == part.device
            if same_form and readers(target) == {node, part} and memory_order(self.sizes.example(target)) is not None:
                part.write_backs.append(node)
                self._steps.remove(node)

    def computing(self, wanted: Sequence[fx.Node]) -> fx.GraphModule:
        """As much of the graph as these nodes need, for PyTorch to run on the graph's arguments."""
        needed, copier = set(wanted), _Copier(self)
        for node in reversed(self.module.graph.nodes):
            needed.update(self.roots(node) if node in needed else ())
        for node in self.module.graph.nodes:
            if node in needed or node.op == "placeholder":
                copier.copy(node)
        return copier.finish(list(wanted))

    def stitched(self, runners: Mapping[Part, Callable[..., Sequence[Any]]]) -> fx.GraphModule:
        """The whole graph, with a call of its runner in place of each part."""
        copier = _Copier(self)
        for node in self.module.graph.find_nodes(op="placeholder"):
            copier.copy(node)
        for step in self._steps:
            if isinstance(step, fx.Node):
                copier.copy(step)
                continue
            call = copier.graph.call_function(_as_function(runners[step]), tuple(map(copier.operand, step.inputs())))
            copier.copies |= {
                node: copier.graph.call_function(operator.getitem, (call, at)) for at, node in enumerate(step.outputs)
            }
            copier.copies |= {node: copier.copies[node.all_input_nodes[0]] for node in step.write_backs}
        return copier.finish(self.module.graph.output_node().args[0])


def _as_function(runner: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """FX can only call a function that has a name and a module."""

    def region(*args: Any) -> Sequence[Any]:
        return runner(*args)

    return region


class _Copier:
    """Builds a graph from nodes of the traced one."""

    def __init__(self, whole: Partition) -> None:
        self._whole = whole
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}

    def operand(self, node: fx.Node) -> Any:
        number = self._whole.sizes.number(node)
        if isinstance(number, sympy.Expr) and node not in self.copies:
            sizes = self._whole.sizes
            self.copies[node] = self.graph.call_function(
                sizes.function(number), tuple(map(self.operand, sizes.placeholders))
            )
        return number if isinstance(number, Number) else self.copies.get(node) or self.copy(node)

    def copy(self, node: fx.Node) -> fx.Node:
        self.copies[node] = self.graph.node_copy(node, self.operand)
        if node.target is torch.ops.superopt.attention.default:
            self.copies[node].target = torch.nn.functional.scaled_dot_product_attention
        return self.copies[node]

    def finish(self, outputs: Any) -> fx.GraphModule:
        self.graph.output(fx.map_arg(outputs, self.operand))
        return fx.GraphModule(self._whole.module, self.graph)
