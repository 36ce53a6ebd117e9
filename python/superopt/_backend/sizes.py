"""The values that one call gives to a traced graph's symbolic sizes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_aggregate

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def varying(placeholder: torch.fx.Node) -> bool:
    value = placeholder.meta.get("val")
    return isinstance(value, (torch.Tensor, *_SYMBOLIC)) and has_free_symbols(value)


class Sizes:
    def __init__(self, arguments: Iterable[tuple[torch.fx.Node, Any]]) -> None:
        self._values: dict[Any, Any] = {}
        for placeholder, argument in arguments:
            if not varying(placeholder):
                continue
            traced = placeholder.meta["val"]
            pairs = [(traced, argument)]
            if isinstance(traced, torch.Tensor):
                pairs = [
                    *zip(traced.shape, argument.shape, strict=True),
                    *zip(traced.stride(), argument.stride(), strict=True),
                ]
            for symbolic, value in pairs:
                if isinstance(symbolic, _SYMBOLIC) and symbolic.node.expr.is_Symbol:
                    self._values.setdefault(symbolic.node.expr, value)

    def example(self, node: torch.fx.Node) -> Any:
        """A node's value, with tensors that have no data. Sizes that depend on data stay symbolic."""
        return map_aggregate(node.meta.get("val"), self._concrete)

    def number(self, node: torch.fx.Node) -> bool | int | float | None:
        """A node's value, if it is a number that the sizes decide."""
        value = node.meta.get("val")
        value = self._concrete(value) if isinstance(value, _SYMBOLIC) else value
        return value if isinstance(value, bool | int | float) else None

    def _concrete(self, value: Any) -> Any:
        if isinstance(value, _SYMBOLIC):
            result = value.node.expr.subs(
                {symbol: self._values.get(symbol, symbol) for symbol in value.node.expr.free_symbols}
            )
            return value if result.free_symbols else value.node.pytype(result)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and value._has_symbolic_sizes_strides:
            shape, strides = ([self._concrete(size) for size in sizes] for sizes in (value.shape, value.stride()))
            if all(isinstance(size, int) for size in shape + strides):
                return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        return value
