"""A traced graph's symbolic sizes: as the numbers of one call, or as formulas that hold over a range around them."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .._aten.nodes import Number, simplified, specs_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A range that the user marked is tuned at the powers of this.
_TUNING_RATIO = 4
# The octaves up to this size are one range, where padding adds at most this share of the bytes, or this many.
_SHORT, _CHEAP_SHARE, _CHEAP_BYTES = 64, 0.1, 1 << 20
# Kernels may hold a position along an open size in 32 bits.
_LARGEST_OPEN = 1 << 30

Arguments = Sequence[tuple[fx.Node, Any]]


def varying(placeholder: fx.Node) -> bool:
    value = placeholder.meta.get("val")
    return isinstance(value, (torch.Tensor, *_SYMBOLIC)) and has_free_symbols(value)


def _symbol(value: Any) -> sympy.Symbol | None:
    return value.node.expr if isinstance(value, _SYMBOLIC) and value.node.expr.is_Symbol else None


def _dim(entry: Mapping[str, Any]) -> sympy.Symbol:
    return sympy.Symbol(entry["name"], integer=True, positive=True)


def marked(captured: fx.GraphModule, examples: Sequence[Any]) -> list[tuple[torch.SymInt, int]]:
    """Each size that `mark_dynamic` gave a `max`, and that. Later calls' tensors need not be marked again."""
    return [
        (placeholder.meta["example_value"].shape[mark.dim], mark.max)
        for placeholder, example in zip(captured.graph.find_nodes(op="placeholder"), examples, strict=False)
        for mark in getattr(example, "_dynamo_dynamic_range", ())
        if mark.max
    ]


def ranges_around(
    module: fx.GraphModule, arguments: Arguments, marks: Sequence[tuple[torch.SymInt, int]]
) -> dict[fx.Node, dict[str, Any]]:
    """An entry of `dims` for each placeholder that is a size: up to the `max` of `mark_dynamic`, or else an octave.

    Sizes that are equal now share an entry, since PyTorch often leaves unsaid that they must be.
    """
    tops = {_symbol(size): top for size, top in marks}
    sizes = [(node, value) for node, value in arguments if isinstance(node.meta.get("val"), torch.SymInt)]
    values = {_symbol(node.meta["val"]): value for node, value in sizes}
    is_short = _is_padding_cheap(module, frozenset(symbol for symbol, value in values.items() if value <= _SHORT))
    ranges, by_value = {}, dict[int, dict[str, Any]]()
    for placeholder, value in sizes:
        traced = placeholder.meta["val"]
        if not (symbol := _symbol(traced)) or not 2 <= value <= _LARGEST_OPEN:
            continue
        # A size that is one behind another, as a cache is behind its mask, enters each octave together with it.
        lag = value + 1 in values.values()
        known, top = traced.node.shape_env.var_to_range[symbol], 1 << (value + lag - 1).bit_length()
        low, high = (2, _SHORT) if is_short and top <= _SHORT else (top // 2 + 1 - lag, top)
        low, high = (2, min(tops[symbol], _LARGEST_OPEN)) if value <= tops.get(symbol, 0) else (low, high)
        dim = ranges[placeholder] = by_value.setdefault(value, {"name": f"n{len(by_value)}", "min": low, "max": high})
        dim["min"], dim["max"] = int(max(dim["min"], low, known.lower)), int(min(dim["max"], high, known.upper))
        powers = (_TUNING_RATIO**power for power in range(dim["max"].bit_length()) if symbol in tops)
        dim["tune"] = [size for size in powers if dim["min"] <= size < dim["max"]] + [dim["max"]]
    return ranges


@lru_cache(maxsize=16)
def _is_padding_cheap(module: fx.GraphModule, short: frozenset[sympy.Symbol]) -> bool:
    """Whether padding these sizes to `_SHORT` adds little to the bytes of the graph's tensors."""
    fixed, growth = 0, 0
    for node in module.graph.nodes if short else ():
        if isinstance(value := node.meta.get("val"), torch.Tensor) and not getattr(node.target, "is_view", False):
            count = value.numel()
            formula = count.node.expr if isinstance(count, torch.SymInt) else sympy.Integer(count)
            if not formula.free_symbols <= short:
                return False
            size = value.itemsize * int(formula.xreplace(dict.fromkeys(short, sympy.Integer(_SHORT))))
            fixed, growth = (fixed, growth + size) if formula.free_symbols else (fixed + size, growth)
    return growth <= max(_CHEAP_SHARE * fixed, _CHEAP_BYTES)


class Sizes:
    """The sizes in `ranges` stay open. The others are what this call makes them."""

    def __init__(self, arguments: Arguments, ranges: Mapping[fx.Node, dict[str, Any]]) -> None:
        # One for each of `dims`.
        self.placeholders = list({dim["name"]: node for node, dim in ranges.items()}.values())
        self.dims = [ranges[node] for node in self.placeholders]
        self._open = {_symbol(node.meta["val"]): _dim(dim) for node, dim in ranges.items()}
        self.symbols: dict[sympy.Symbol, Any] = {}
        for placeholder, argument in arguments:
            if not varying(placeholder):
                continue
            traced = placeholder.meta["val"]
            pairs = [(traced, argument)]
            if isinstance(traced, torch.Tensor):
                pairs = list(zip((*traced.shape, *traced.stride()), (*argument.shape, *argument.stride()), strict=True))
            self.symbols |= {symbol: value for symbolic, value in pairs if (symbol := _symbol(symbolic))}
        self.all_open = bool(ranges) and self.symbols.keys() == self._open.keys()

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
        if not isinstance(value, _SYMBOLIC) or not value.node.expr.free_symbols <= self.symbols.keys():
            return value
        return value.node.pytype(
            value.node.expr.subs({symbol: self.symbols[symbol] for symbol in value.node.expr.free_symbols})
        )
