"""Translates one operator: by a rule of ours, or else by PyTorch's decomposition into operators that have one.

A rule takes the spec of the result (a list of them for several), then the operator's arguments with nodes for tensors.
"""

import inspect
import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from .foreach import is_foreach, one_by_one
from .nodes import Node, Spec, Unsupported, cast, constant, filled, missing, reshape, specs_of
from .symbols import Symbols

Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: dict[str, tuple[Callable[..., Any], inspect.Signature]] = {}
_META = torch.device("meta")


def rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for operators (`add`) or single overloads (`max.dim`), separated by spaces."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            qualified = name if name.startswith(("prims.", "superopt.")) else f"aten.{name}"
            _RULES[qualified] = function, inspect.signature(function)
        return function

    return register


def describe(node: torch.fx.Node) -> str:
    return str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.name)


def is_bookkeeping(node: torch.fx.Node) -> bool:
    """Whether it only checks what was known when the graph was traced."""
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def translate(node: torch.fx.Node, args: Any, kwargs: Any, out: Any) -> Any:
    """The node, or list of nodes, for a call of a traced graph. `out` is what `specs_of` gives for its value."""
    if node.target is operator.getitem and isinstance(args[0], list | tuple):
        return args[0][args[1]]
    if node.target is torch.ops.aten.as_strided.default and _keeps_places(node):
        return reshape(args[0].usable(), out.shape)
    higher_order = isinstance(node.target, HigherOrderOperator) and _RULES.get(f"aten.{node.target.name()}")
    if not higher_order and not isinstance(node.target, OpOverload):
        raise Unsupported("it is no ATen operator")
    if is_foreach(node.target) and len({one.device for one in node.meta.get("val") or ()}) > 1:
        raise Unsupported("its tensors are on several devices")
    try:
        if higher_order:
            return _stamped(higher_order[0](out, *args), out)
        assert isinstance(node.target, OpOverload)
        return _apply(node.target, args, kwargs, out, ())
    except Unsupported:
        raise
    except Exception as cause:
        # PyTorch can still run it. Ordering run-time sizes raises a TypeError on purpose.
        raise Unsupported(f"its translation failed with {type(cause).__name__}: {cause}") from cause


def traced(function: Callable[..., torch.Tensor], *operands: Any) -> Node:
    """What a function of tensors makes of nodes."""
    tracer = _Tracer(())
    tensors = [tracer.tensor(operand) for operand in operands]
    with tracer:
        result = function(*tensors)
    node: Node = tracer.node(result)
    return node


def _keeps_places(view: torch.fx.Node) -> bool:
    """Whether it only changes the strides of axes of one element, as a global pool does to look channels-last."""

    def places(tensor: torch.Tensor) -> str:
        return repr(
            (
                tensor.storage_offset(),
                [own for own in zip(tensor.shape, tensor.stride(), strict=True) if repr(own[0]) != "1"],
            )
        )

    return places(view.meta["val"]) == places(view.all_input_nodes[0].meta["val"])


def has_rule(op: OpOverload) -> bool:
    return _rule_for(op) is not None


def _rule_for(op: OpOverload) -> tuple[Callable[..., Any], inspect.Signature] | None:
    return _RULES.get(str(op)) or _RULES.get(str(op.overloadpacket))


def _apply(op: OpOverload, args: Any, kwargs: Any, out: Any, enclosing: tuple[OpOverload, ...]) -> Any:
    if op._schema.is_mutable:
        raise Unsupported("it changes a tensor in place")
    if out is None:
        raise Unsupported("its result is no tensor")
    if found := _rule_for(op):
        function, signature = found
        try:
            signature.bind(out, *args, **kwargs)
        except TypeError:
            raise Unsupported("this form of it is not supported") from None
        is_empty = isinstance(out, Spec) and 0 in out.shape
        return _stamped(filled(out, 0) if is_empty else function(out, *args, **kwargs), out)
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Unsupported("it draws random numbers")
    if op.overloadpacket in (torch.ops.aten.linspace, torch.ops.aten.logspace) and out.dtype != torch.float32:
        raise Unsupported("its decomposition rounds otherwise than PyTorch's kernel")
    tracer = _Tracer(enclosing)
    args, kwargs = map_aggregate((args, kwargs), tracer.tensor)
    try:
        result = map_aggregate(tracer.decompose(op, args, kwargs), tracer.node)
    except Unsupported:
        raise
    except Exception as cause:
        raise Unsupported("PyTorch cannot decompose it") from cause
    return _stamped(result, out)


def _stamped(result: Any, out: Any) -> Any:
    if isinstance(out, list):
        return [_stamped(part, spec) for part, spec in zip(result, out, strict=True)]
    if not isinstance(out, Spec) or not isinstance(result, Node):
        return None
    # On a CPU, some statistics have the input's type where the decomposition keeps f32.
    if result.spec and result.spec == out._replace(dtype=torch.float32) and out.dtype.is_floating_point:
        result = cast(result, out.dtype)
    if result.spec not in (None, out):
        return (
            filled(out, 0) if 0 in out.shape else missing("its decomposition gives another shape or type").having(*out)
        )
    return result.having(*out)


class _Tracer(TorchDispatchMode):
    """Runs a decomposition on tensors without data, each of which stands for a node."""

    def __init__(self, enclosing: tuple[OpOverload, ...]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._enclosing, self._symbols = enclosing, Symbols()
        # Earlier nodes are the user's.
        self._first_serial = Node("cast").serial
        # The tensors are kept so that their ids stay theirs.
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}

    def tensor(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return _META
        if not isinstance(value, Node):
            return self._symbols.theirs(value)
        tensor = torch.empty([self._symbols.theirs(extent) for extent in value.shape], dtype=value.dtype, device=_META)
        self._nodes[id(tensor)] = tensor, value
        return tensor

    def node(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self._symbols.ours(value)
        if node := self._nodes[id(value)][1] if id(value) in self._nodes else constant(value):
            return node
        raise Unsupported("its decomposition makes a tensor of its own")

    def decompose(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        enclosing, self._enclosing = self._enclosing, (*self._enclosing, op)
        result: Any = NotImplemented
        if op not in enclosing:
            steps = partial(one_by_one, op) if is_foreach(op) else decomposition_table.get(op, op.decompose)
            with self:
                result = steps(*args, **kwargs)
        self._enclosing = enclosing
        if result is NotImplemented:
            raise Unsupported(f"no graph operator computes {f'its step {op}' if enclosing else 'it'}")
        return map_aggregate(result, partial(self._unrounded, args[0] if args else None))

    def _unrounded(self, operand: Any, result: Any) -> Any:
        """A decomposition computes in f32 and casts back. That is no step of the user's, so it need not round."""
        is_narrow = isinstance(operand, torch.Tensor) and operand.dtype in (torch.float16, torch.bfloat16)
        if not is_narrow or result is operand or id(result) not in self._nodes or result.dtype != operand.dtype:
            return result
        node = self.node(result)
        if node.serial < self._first_serial or not (wide := node.under("cast")) or wide.dtype != torch.float32:
            return result
        return self.tensor(Node("cast", wide, **node.attributes | {"rounds": False}).having(node.shape, node.dtype))

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = map_aggregate((args, kwargs or {}), self.node)
        if not _rule_for(func):
            return self.decompose(func, args, kwargs or {})
        args, kwargs = map_aggregate(operands, self.tensor)
        # Many of PyTorch's shape functions take symbols only in their Python form.
        with enable_python_dispatcher() if self._symbols else nullcontext():
            out = specs_of(func(*args, **kwargs), self._symbols.ours)
        result = _apply(func, *operands, out, self._enclosing)
        return [self.tensor(part) for part in result] if isinstance(result, list) else self.tensor(result)
