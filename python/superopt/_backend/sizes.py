"""A traced graph's symbolic sizes: as the numbers of one call, or as formulas that hold over a range around them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .._aten.nodes import Number, simplified, specs_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A range that the user marked is tuned at the powers of this.
_TUNING_RATIO = 4

Arguments = Sequence[tuple[fx.Node, Any]]


def varying(placeholder: fx.Node) -> bool:
    value = placeholder.meta.get("val")
    return isinstance(value, (torch.Tensor, *_SYMBOLIC)) and has_free_symbols(value)


def _symbol(value: Any) -> sympy.Symbol | None:
    return value.node.expr if isinstance(value, _SYMBOLIC) and value.node.expr.is_Symbol else None


def _dim(entry: Mapping[str, Any]) -> sympy.Symbol:
    return sympy.Symbol(entry["name"], integer=True, positive=True)


def ranges_around(arguments: Arguments) -> dict[fx.Node, dict[str, Any]]:
    """An entry of `dims` for each placeholder that is a size: up to the `max` of `mark_dynamic`, or else an octave.

    Sizes that are equal now share an entry, since PyTorch often leaves unsaid that they must be.
    """
    marked, ranges = {}, {}
    for placeholder, argument in arguments:
        for mark in getattr(argument, "_dynamo_dynamic_range", ()):
            marked[_symbol(placeholder.meta["val"].shape[mark.dim])] = mark.max
    by_value: dict[int, dict[str, Any]] = {}
    for placeholder, value in arguments:
        traced = placeholder.meta.get("val")
        if not isinstance(traced, torch.SymInt) or not (symbol := _symbol(traced)) or value < 2:
            continue
        known, top = traced.node.shape_env.var_to_range[symbol], 1 << (value - 1).bit_length()
        low, high = (2, marked[symbol]) if marked.get(symbol) else (top // 2 + 1, top)
        dim = ranges[placeholder] = by_value.setdefault(value, {"name": f"n{len(by_value)}", "min": low, "max": high})
        dim["min"], dim["max"] = int(max(dim["min"], low, known.lower)), int(min(dim["max"], high, known.upper))
        powers = (_TUNING_RATIO**power for power in range(dim["max"].bit_length()))
        dim["tune"] = [size for size in powers if dim["min"] <= size < dim["max"]] + [dim["max"]]
    return ranges


class Sizes:
    """The sizes in `ranges` stay open. The others are what this call makes them."""

    def __init__(self, arguments: Arguments, ranges: Mapping[fx.Node, dict[str, Any]]) -> None:
        # One for each of `dims`.
        self.placeholders = list({dim["name"]: node for node, dim in ranges.items()}.values())
        self.dims = [ranges[node] for node in self.placeholders]
        self._open = {_symbol(node.meta["val"]): _dim(dim) for node, dim in ranges.items()}
        self._values: dict[sympy.Symbol, Any] = {}
        for placeholder, argument in arguments:
            if not varying(placeholder):
                continue
            traced = placeholder.meta["val"]
            pairs = [(traced, argument)]
            if isinstance(traced, torch.Tensor):
                pairs = list(zip((*traced.shape, *traced.stride()), (*argument.shape, *argument.stride()), strict=True))
            self._values |= {symbol: value for symbolic, value in pairs if (symbol := _symbol(symbolic))}
        self.all_open = bool(ranges) and self._values.keys() == self._open.keys()

    def specs(self, node: fx.Node) -> Any:
        return specs_of(node.meta.get("val"), self.resolve)

    def number(self, node: fx.Node) -> Number | sympy.Expr | None:
        """A node's value, if it is a number that the sizes decide."""
        value = self.resolve(node.meta.get("val"))
        return value if isinstance(value, Number | sympy.Expr) else None

    def resolve(self, value: Any) -> Any:
        """A number or a formula for a symbolic value, unless it depends on data."""
        if not self._open or not isinstance(value, torch.SymInt):
            return value if self._open else self._now(value)
        formula = value.node.expr
        is_open = formula.free_symbols <= self._open.keys() and formula.is_polynomial()
        return simplified(formula.xreplace(self._open)) if is_open else value

    def function(self, formulas: Any) -> Callable[..., Any]:
        """Evaluates a formula, or tuples of them, given the open sizes."""
        if not self._open:
            return lambda: formulas
        function = sympy.lambdify([_dim(dim) for dim in self.dims], formulas, "math")
        # FX can only call a function that has a module.
        return lambda *sizes: function(*sizes)

    def example(self, node: fx.Node) -> Any:
        """A node's value in this call. A tensor has no data."""
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and value._has_symbolic_sizes_strides:
            shape, strides = ([self._now(size) for size in sizes] for sizes in (value.shape, value.stride()))
            if all(isinstance(size, int) for size in shape + strides):
                return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        return value

    def _now(self, value: Any) -> Any:
        if not isinstance(value, _SYMBOLIC) or not value.node.expr.free_symbols <= self._values.keys():
            return value
        return value.node.pytype(
            value.node.expr.subs({symbol: self._values[symbol] for symbol in value.node.expr.free_symbols})
        )
