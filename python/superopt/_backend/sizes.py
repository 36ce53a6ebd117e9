"""A traced graph's symbolic sizes: as the numbers of one call, or as formulas that hold over a range around them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .._aten.nodes import Number, simplified, specs_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A range that the user marked is tuned at the powers of this.
_TUNING_RATIO = 4

Arguments = Iterable[tuple[fx.Node, Any]]


def varying(placeholder: fx.Node) -> bool:
    value = placeholder.meta.get("val")
    return isinstance(value, (torch.Tensor, *_SYMBOLIC)) and has_free_symbols(value)


def _symbol(value: Any) -> sympy.Symbol | None:
    return value.node.expr if isinstance(value, _SYMBOLIC) and value.node.expr.is_Symbol else None


def ranges_around(arguments: Arguments) -> dict[fx.Node, dict[str, Any]]:
    """An entry of `dims` for each placeholder that is a size: the range that `mark_dynamic` gave it, or else an octave."""
    marked, ranges = {}, {}
    for placeholder, argument in (arguments := list(arguments)):
        for mark in getattr(argument, "_dynamo_dynamic_range", ()):
            marked[_symbol(placeholder.meta["val"].shape[mark.dim])] = mark.max
    for placeholder, value in arguments:
        traced = placeholder.meta.get("val")
        if not isinstance(traced, torch.SymInt) or not (symbol := _symbol(traced)) or value < 2:
            continue
        known, top = traced.node.shape_env.var_to_range[symbol], 1 << (value - 1).bit_length()
        low, high = (2, marked[symbol]) if marked.get(symbol) else (top // 2 + 1, top)
        low, high = int(max(low, known.lower)), int(min(high, known.upper))
        powers = (_TUNING_RATIO**power for power in range(high.bit_length()))
        tuned = [size for size in powers if low <= size < high] + [high]
        ranges[placeholder] = {"name": symbol.name, "min": low, "max": high, "tune": tuned}
    return ranges


class Sizes:
    """The sizes in `ranges` stay open. The others are what this call makes them."""

    def __init__(self, arguments: Arguments, ranges: Mapping[fx.Node, dict[str, Any]]) -> None:
        self.placeholders, self.dims = list(ranges), list(ranges.values())
        self._open = [_symbol(node.meta["val"]) for node in ranges]
        self._values: dict[sympy.Symbol, Any] = {}
        for placeholder, argument in arguments:
            if not varying(placeholder):
                continue
            traced = placeholder.meta["val"]
            pairs = [(traced, argument)]
            if isinstance(traced, torch.Tensor):
                pairs = list(zip((*traced.shape, *traced.stride()), (*argument.shape, *argument.stride()), strict=True))
            self._values |= {symbol: value for symbolic, value in pairs if (symbol := _symbol(symbolic))}
        self.all_open = bool(ranges) and sorted(map(str, self._values)) == sorted(map(str, self._open))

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
        return simplified(formula) if formula.free_symbols <= set(self._open) and formula.is_polynomial() else value

    def function(self, formulas: Any) -> Callable[..., Any]:
        """Evaluates a formula, or tuples of them, given the open sizes."""
        if not self._open:
            return lambda: formulas
        function = sympy.lambdify(self._open, formulas, "math")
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
