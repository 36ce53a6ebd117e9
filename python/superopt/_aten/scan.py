"""Rules for running results along an axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy
import torch

from .nodes import Node, Spec, Unsupported, cast, filled, positions, where
from .product import floats
from .translate import rule


def _accumulate(op: str, out: Spec, x: Node, dim: int, dtype: object = None) -> Node:
    results = Node(op, cast(x, out.dtype), axis=dim)
    # A graph file accumulates every integer type in 64 bits.
    return results if out.dtype.is_floating_point else cast(results, out.dtype)


def _extremes(op: str, out: list[Spec], x: Node, dim: int) -> list[Node]:
    values = Node(op, x, axis=dim).having(*out[0])
    if not x.shape:
        return [values, filled(out[1], 0)]
    # The last of equal values wins, and so does each NaN.
    is_new = Node("or", Node("eq", x, values), Node("ne", x, x))
    return [values, Node("cummax", where(is_new, positions(x.shape, dim), 0), axis=dim)]


_FORMULAS = {"add": sympy.Add, "mul": sympy.Mul, "maximum": sympy.Max, "minimum": sympy.Min}
_SCANS = {sympy.Add: "cumsum", sympy.Mul: "cumprod", sympy.Max: "cummax", sympy.Min: "cummin"}


def _formulas(combine: torch.fx.GraphModule, arguments: Sequence[sympy.Symbol]) -> list[sympy.Expr]:
    """What a function of its arguments' elements gives, multiplied out."""
    values: dict[torch.fx.Node, Any] = dict(zip(combine.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in combine.graph.nodes:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
        if name in _FORMULAS and not node.kwargs:
            values[node] = _FORMULAS[name](*torch.fx.map_arg(node.args, values.__getitem__))
        elif node.op not in ("placeholder", "output"):
            raise Unsupported(f"its function uses {node.target}")
    results: Any = combine.graph.output_node().args[0]
    return [values[result].expand() for result in results]


@rule("associative_scan")
def _associative_scan(
    out: list[Spec], combine: torch.fx.GraphModule, xs: Sequence[Node], others: Sequence[Node]
) -> list[Node]:
    """Each result must be a running monoid, or a recurrence whose factors another one multiplies up."""
    if others or any(x.dtype == torch.bool for x in xs):
        raise Unsupported("its function takes further tensors, or truth values")
    earlier, later = (sympy.symbols(f"{side}:{len(xs)}", real=True) for side in "ab")
    formulas = _formulas(combine, [*earlier, *later])

    def scan(at: int) -> Node:
        for function, op in _SCANS.items():
            if formulas[at] == function(earlier[at], later[at]):
                return _accumulate(op, out[at], xs[at], 0)
        for other, factors in enumerate(xs):
            is_linear = formulas[at] == later[other] * earlier[at] + later[at]
            if is_linear and formulas[other] == earlier[other] * later[other] and factors.spec == xs[at].spec:
                return Node("recurrence", floats(factors), xs[at], axis=0)
        raise Unsupported("its function is no sum, product, extreme or linear recurrence")

    return [scan(at) for at in range(len(xs))]


for _op in ("cumsum", "cumprod", "logcumsumexp"):
    rule(_op)(partial(_accumulate, _op))
for _op in ("cummax", "cummin"):
    rule(_op)(partial(_extremes, _op))
