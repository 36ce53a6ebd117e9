"""Runs one part of a graph: by optimized kernels, unless those cannot be had or are slower than PyTorch's."""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from .._error import Error
from .._settings import Settings
from . import timing
from .kernels import Kernels
from .partition import Part


class Region:
    """It compiles at its first call."""

    def __init__(self, part: Part, frozen: set[fx.Node], settings: Settings, fallback: bool) -> None:
        self._part, self._fallback = part, fallback
        self.kernels = Kernels(part, frozen)
        self._settings = (
            replace(settings, tune=False) if settings.emulated else replace(settings, device=str(part.device))
        )
        self._run: Callable[..., Sequence[Any]] = self._first_call
        self.deserves_warning = True
        self.verdict = f"{sum(node.target is not operator.getitem for node in part.members)} operators"

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._run(*args)

    def _first_call(self, *args: Any) -> Sequence[Any]:
        try:
            was_solved = self.kernels.solve(args, self._settings)
        except Error as error:
            if not self._fallback:
                raise
            self.verdict += f" left to PyTorch: {error}"
            self._run = self._part.as_traced().forward
            return self(*args)
        optimized = self.kernels.launcher.optimized
        self.verdict += f" in {optimized.kernels()} kernels" + " for all sizes together" * bool(self.kernels.dims)
        self.verdict += ", as an earlier region" * was_solved
        if faults := json.loads(optimized.report_json())["search"]["faults"]:
            self.verdict += f", after {len(faults)} candidates failed their checks (a bug of superopt)"
        self._run, self.deserves_warning = self.kernels, bool(faults)
        if self._fallback:
            self._race(args)
        return self(*args)

    def _race(self, args: Sequence[Any]) -> None:
        kernels, traced = self.kernels, self._part.as_traced().forward
        copies = [arg.clone() if at in kernels.overwritten else arg for at, arg in enumerate(args)]
        if times := timing.race([lambda: kernels(*copies), lambda: traced(*copies)], self._part.device):
            self.verdict += f", {times[0]:.1f} us against PyTorch's {times[1]:.1f} us"
            if times[0] > times[1]:
                self.verdict += ": slower, so left to PyTorch"
                self._run, self.deserves_warning = traced, True
