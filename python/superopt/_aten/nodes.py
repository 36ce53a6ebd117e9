"""The nodes of a graph file as expressions, and the file that a set of them makes."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

DTYPES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}
_FLOATS_OF_8_BITS = (torch.float8_e4m3fn, torch.float8_e5m2)
# All that a graph file does with those.
_MOVES = {
    "cast",
    "bitcast",
    "where",
    "gather",
    "take_along",
    "scatter",
    "reshape",
    "broadcast",
    "transpose",
    "slice",
    "concat",
    "pad",
}
MOST_AXES = 8
# A literal becomes code, so a larger constant is better an input.
_MOST_LITERAL_ELEMENTS = 64

Number = bool | int | float
# A whole number, or a SymPy formula in run-time sizes. Ordering two formulas raises a TypeError where it depends on them.
Extent = Any


class Unsupported(Exception):
    """Why an operator cannot be translated."""


class Spec(NamedTuple):
    shape: tuple[Extent, ...]
    dtype: torch.dtype

    def flaw(self) -> str | None:
        if self.dtype not in DTYPES:
            return f"{self.dtype} is not supported"
        return f"a tensor has more than {MOST_AXES} axes" if len(self.shape) > MOST_AXES else None


def simplified(extent: Extent) -> Extent:
    if not isinstance(extent, sympy.Expr):
        return extent
    return int(extent) if (extent := extent.expand()).is_Integer else extent


def spec_of(tensor: torch.Tensor, resolve: Callable[[Any], Extent] = lambda extent: extent) -> Spec:
    """`resolve` turns PyTorch's symbolic sizes into extents where it can."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported("a tensor is sparse or nested")
    shape = tuple(map(resolve, tensor.shape))
    if not all(isinstance(extent, int | sympy.Expr) for extent in shape):
        raise Unsupported("a size depends on data")
    return Spec(shape, tensor.dtype)


def specs_of(result: Any, resolve: Callable[[Any], Extent] = lambda extent: extent) -> Any:
    """A spec, a list of them, or `None` for what is no tensor."""
    if isinstance(result, list | tuple):
        return [specs_of(part, resolve) for part in result]
    return spec_of(result, resolve) if isinstance(result, torch.Tensor) else None


class Node:
    """An operator on earlier nodes. Operands and results of ATen operators have a spec; steps between need none.

    One with a `flaw` stands for a tensor that cannot be computed or read, which matters only if it is used.
    """

    _serials = itertools.count()

    def __init__(self, op: str, *inputs: Operand, **attributes: Any) -> None:
        self.op, self.inputs, self.attributes = op, tuple(map(_operand, inputs)), attributes
        if op not in _MOVES and any(isinstance(x, Node) and x.spec and x.dtype in _FLOATS_OF_8_BITS for x in inputs):
            raise Unsupported("it computes with 8-bit floats")
        self.spec: Spec | None = None
        self.flaw: str | None = None
        self.serial = next(self._serials)

    def usable(self) -> Node:
        if self.flaw:
            raise Unsupported(self.flaw)
        return self

    def having(self, shape: Iterable[int], dtype: torch.dtype) -> Node:
        self.spec = Spec(tuple(map(simplified, shape)), dtype)
        self.flaw = self.flaw or self.spec.flaw()
        return self

    @property
    def shape(self) -> tuple[Extent, ...]:
        assert self.spec
        return self.spec.shape

    @property
    def dtype(self) -> torch.dtype:
        assert self.spec
        return self.spec.dtype

    def under(self, op: str) -> Node | None:
        """The operand of this node, if it is such an operator on a tensor whose spec is known."""
        operand = self.inputs[0] if self.op == op else None
        return operand if isinstance(operand, Node) and operand.spec else None

    def __add__(self, other: Operand) -> Node:
        return Node("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return Node("sub", self, other)

    def __mul__(self, other: Operand) -> Node:
        return Node("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return Node("div", self, other)

    def __matmul__(self, other: Node) -> Node:
        return Node("matmul", self, other)


Operand = Node | Number


def _operand(value: Any) -> Operand:
    if isinstance(value := simplified(value), sympy.Expr):
        return _computed(value)
    if not isinstance(value, Node | Number):
        raise Unsupported("an operand depends on data, or is no real number")
    if isinstance(value, int) and value != wrapped(value, torch.int64):
        raise Unsupported("an integer has more than 64 bits")
    return value.usable() if isinstance(value, Node) else value


def _computed(formula: sympy.Expr) -> Node:
    """Step by step, since the result may be negative, or too large to be a size."""
    if formula.is_Symbol:
        # A file has no operand for a run-time size, but it is the last of so many positions.
        last = Node("slice", Node("iota", size=formula + 1, dtype="i64"), axis=0, start=formula)
        return reshape(last.having([1], torch.int64), [])
    if not (formula.is_polynomial() and formula.is_integer):
        raise Unsupported("a number is no sum of products of sizes")
    op = "add" if formula.is_Add else "mul" if formula.is_Mul else "pow"
    result: Node = functools.reduce(functools.partial(Node, op), formula.args)
    return result.having((), torch.int64)


def wrapped(number: Number, dtype: torch.dtype) -> int:
    """As a value of an integer type, or of bool."""
    if dtype == torch.bool:
        return bool(number)
    limits = torch.iinfo(dtype)
    return (int(number) - limits.min) % (limits.max - limits.min + 1) + limits.min


def source(spec: Spec) -> Node:
    return Node("input").having(*spec)


def missing(flaw: str) -> Node:
    node = Node("missing")
    node.flaw = flaw
    return node


def type_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return DTYPES[dtype]


def cast(x: Operand, dtype: torch.dtype) -> Node:
    if not isinstance(x, Node):
        return filled(Spec((), dtype), x)
    if x.spec and x.dtype == dtype:
        return x
    node = Node("cast", x, dtype=type_name(dtype))
    return node.having(x.shape, dtype) if x.spec else node


def wide_product(a: Node, b: Node) -> Node:
    """The f32 sums of a product, whose factors may have 16 bits."""
    return a @ b if b.dtype == torch.float32 else Node("matmul", a, b, dtype="f32")


def narrowed(wide: Node, dtype: torch.dtype) -> Node:
    """The one rounding that ends steps in f32."""
    return cast(wide, dtype) if dtype in (torch.float16, torch.bfloat16) else wide


def _layout(op: str, x: Node, result: Sequence[int], /, **attributes: Any) -> Node:
    node = Node(op, x, **attributes)
    return node.having(result, x.dtype) if x.spec else node


def reshape(x: Node, shape: Sequence[int]) -> Node:
    x = x.under("reshape") or x
    return x if x.spec and x.shape == tuple(shape) else _layout("reshape", x, shape, shape=list(shape))


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    return x if x.spec and x.shape == tuple(shape) else _layout("broadcast", x, shape, shape=list(shape))


def permute(x: Node, order: Sequence[int]) -> Node:
    if inner := x.under("transpose"):
        x, order = inner, [x.attributes["perm"][axis] for axis in order]
    if list(order) == sorted(order):
        return x
    return _layout("transpose", x, [x.shape[axis] for axis in order] if x.spec else [], perm=list(order))


def transposed(x: Node) -> Node:
    rank = len(x.shape)
    return permute(x, [*range(rank - 2), rank - 1, rank - 2])


def positions(shape: Sequence[int], axis: int) -> Node:
    """Each element's position along an axis, in a form that broadcasts to `shape`."""
    iota = Node("iota", size=shape[axis], dtype="i64").having([shape[axis]], torch.int64)
    return reshape(iota, [shape[axis]] + [1] * (len(shape) - 1 - axis % len(shape)))


def where(condition: Node, then: Operand, otherwise: Operand) -> Node:
    return Node("where", condition, then, otherwise)


def reduced(op: str, x: Node, axes: Sequence[int] = (-1,), keepdims: bool = True) -> Node:
    return Node(op, x, axes=list(axes), keepdims=keepdims)


def filled(spec: Spec, value: Number) -> Node:
    name, number = type_name(spec.dtype), _operand(value)
    if isinstance(number, Node):
        return broadcast(cast(number, spec.dtype), spec.shape)
    value = float(number) if spec.dtype.is_floating_point else wrapped(number, spec.dtype)
    return broadcast(Node("literal", value=value, dtype=name).having((), spec.dtype), spec.shape)


def constant(value: Any) -> Node | None:
    """A literal, if this is a small tensor with data."""
    if type(value) is not torch.Tensor or value.is_meta or not 0 < value.numel() <= _MOST_LITERAL_ELEMENTS:
        return None
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        return None
    return Node("literal", value=value.tolist(), dtype=DTYPES.get(value.dtype)).having(*spec_of(value))


def reachable(roots: Iterable[Node]) -> list[Node]:
    """In the order in which they were made."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += (operand for operand in node.inputs if isinstance(operand, Node))
    return sorted(found, key=lambda node: node.serial)


def _siblings_together(nodes: list[Node]) -> list[Node]:
    """Moves up each product of stored weights to the first that has the same operand: neighbours can share a launch."""
    firsts: dict[Operand, int] = {}

    def place(node: Node) -> int:
        is_ready = node.op == "linear" and all(isinstance(one, Node) and one.op == "input" for one in node.inputs[1:])
        return firsts.setdefault(node.inputs[0], node.serial) if is_ready else node.serial

    return sorted(nodes, key=place)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, sympy.Expr):
        if not value.is_polynomial():
            raise Unsupported("a size is no sum of products")
        return int(value) if value.is_Integer else re.sub(r"(\w+)\*\*(\d+)", _product, str(value.expand()))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _product(power: re.Match[str]) -> str:
    return "*".join([power[1]] * int(power[2]))


class _Rows:
    """The nodes of a file. Equal ones become one, and names depend on nothing but the structure."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.by_text: dict[str, dict[str, Any]] = {}
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def add(self, op: str, inputs: list[Any], attributes: Mapping[str, Any]) -> str:
        row = {"op": op, "inputs": _plain(inputs)} | {key: _plain(value) for key, value in attributes.items()}
        if (text := json.dumps(row)) not in self.by_text:
            while (name := f"{op}_{self._counts[op]}") in self._taken:
                self._counts[op] += 1
            self._taken.add(name)
            self.by_text[text] = {"name": name, **row}
        return str(self.by_text[text]["name"])


def document(
    name: str, inputs: Mapping[Node, Mapping[str, Any]], outputs: Sequence[Node], updates: Mapping[Node, Node]
) -> dict[str, Any]:
    """The graph file, with `updates` as further outputs that each overwrite an input."""
    names: dict[Node, str] = {node: fields["name"] for node, fields in inputs.items()}
    rows = _Rows(names.values())
    for node in _siblings_together(reachable([*outputs, *updates.values()])):
        if node not in names:
            operands = [names[operand] if isinstance(operand, Node) else operand for operand in node.inputs]
            names[node] = rows.add(node.op, operands, node.attributes)
    homes: dict[str, str] = {}

    def homeless(node: Node) -> str:
        """A name that says nothing yet about where the value lives."""
        name = names[node]
        while name in homes:
            name = rows.add("reshape", [name], {"shape": node.shape})
        return name

    for home, update in updates.items():
        homes[homeless(update)] = names[home]
    listed = [*map(homeless, outputs), *homes]
    return {
        "version": 1,
        "name": name,
        "inputs": [
            {"name": names[node], "shape": _plain(node.shape), "dtype": DTYPES[node.dtype], **fields}
            for node, fields in inputs.items()
        ],
        "nodes": list(rows.by_text.values()),
        "outputs": listed,
    } | ({"in_place": homes} if homes else {})
