"""Run-time sizes as PyTorch's symbolic integers, so that its decompositions hold for a whole range."""

from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .nodes import Extent, Unsupported, simplified


class Symbols:
    """They have no value, so a decomposition that would branch on one raises an error."""

    def __init__(self) -> None:
        self._theirs: dict[sympy.Symbol, Any] = {}
        self._ours: dict[sympy.Symbol, sympy.Symbol] = {}

    @cached_property
    def _environment(self) -> ShapeEnv:
        return ShapeEnv()

    def __bool__(self) -> bool:
        return bool(self._theirs)

    def theirs(self, value: Any) -> Any:
        if not isinstance(value, sympy.Expr):
            return value
        for symbol in value.free_symbols - self._theirs.keys():
            size = self._theirs[symbol] = self._environment.create_unbacked_symint()
            self._ours[size.node.expr] = symbol
            # No range of sizes has 0 or 1.
            torch._check(size >= 2)
        return sympy_interp(PythonReferenceAnalysis, self._theirs, value)

    def ours(self, value: Any) -> Extent:
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        if not isinstance(value, torch.SymInt) or not value.node.expr.is_polynomial():
            raise Unsupported("a number is no sum of products of sizes")
        return simplified(value.node.expr.xreplace(self._ours))
