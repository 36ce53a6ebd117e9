"""Runs one part of a graph: by optimized kernels, unless those cannot be had or are slower than PyTorch's."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from .._error import Error
from .._settings import Settings
from . import inductor, timing
from .compilation import Compilation
from .kernels import Kernels
from .partition import Part

# No code is much faster than the floor, so a region this close to it is spared the wait for Inductor's.
_NEAR_FLOOR = 1.1
# Whether each region won its race, and the times in words, so that equal ones race once.
_RACED: dict[tuple[str, Settings], tuple[bool, str]] = {}


class Region:
    """It compiles at its first call. With `is_all`, the race of the whole function is its race."""

    def __init__(self, part: Part, frozen: set[fx.Node], compilation: Compilation, is_all: bool) -> None:
        self.part, self.kernels = part, Kernels(part, frozen)
        self._compilation, self._options, self._is_all = compilation, compilation.options, is_all
        self._settings = self._options.settings.on(part.device)
        self._run: Callable[..., Sequence[Any]] = self._first_call
        self.is_given_up = self.deserves_warning = False
        self.verdict = f"{sum(node.target is not operator.getitem for node in part.members)} operators"
        self.details: list[str] = []
        self.proof: list[str] = []
        self.warnings: list[str] = []

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._run(*args)

    def _first_call(self, *args: Any) -> Sequence[Any]:
        try:
            is_kept = self._race(args) if self._options.races else self._solve(args, None)
        except Error as error:
            if not self._options.fallback:
                raise
            self.verdict, is_kept = f"{self.verdict} left to PyTorch: {error}", False
        self._run = self.kernels if is_kept else self.part.as_traced().forward
        self._compilation.has_kernels |= is_kept
        self.is_given_up = not is_kept
        self.deserves_warning |= not is_kept
        return self(*args)

    def _solve(self, args: Sequence[Any], rival_us: float | None) -> bool:
        # Predictions are for the largest sizes, and the rival's time is for these.
        was_solved = self._solve_beside_saved(
            args, replace(self._settings, rival_us=None if self.kernels.dims else rival_us)
        )
        optimized = self.kernels.launcher.optimized
        self.verdict += f" in {optimized.kernels()} kernels" + " for all sizes together" * bool(self.kernels.dims)
        self.verdict += f" and {optimized.workspace_bytes()} bytes of workspace" + ", as an earlier region" * was_solved
        if faults := optimized.faults():
            self.verdict += f", after {faults} candidates failed their checks (by rounding, or a bug of superopt)"
        self.details = [] if was_solved else optimized.kernel_lines()
        summary = [] if was_solved else optimized.summary().splitlines()
        self.proof = [line for line in summary if line.startswith(("proof:", "bug:"))]
        self.warnings += optimized.warnings()
        if (why := optimized.untimed()) and self._settings.tune and self.part.device.type == "cuda":
            self.verdict += f", not tuned ({why})"
        self.deserves_warning = bool(faults)
        if self._options.save:
            optimized.write(folder := self._options.save / f"region_{self.kernels.digest[:10]}")
            self.details.append(f"saved in {folder}")
        return True

    def _solve_beside_saved(self, args: Sequence[Any], settings: Settings) -> bool:
        if settings.max_workspace is not None and (saved := self._compilation.saved_bytes):
            try:
                return self.kernels.solve(args, replace(settings, max_workspace=settings.max_workspace - saved))
            except Error as error:
                if "workspace limit" not in str(error):
                    raise
                self.warnings.append(f"max_workspace does not cover the {saved} bytes that are saved")
        return self.kernels.solve(args, settings)

    def _race(self, args: Sequence[Any]) -> bool:
        whole_us, key = self._compilation.rival_us, (self.kernels.digest, self._settings)
        if whole_us and self._is_all:
            return self._solve(args, whole_us)
        if key in _RACED:
            self._solve(args, None)
        else:
            try:
                _RACED[key] = self._times(args)
            except torch.OutOfMemoryError:
                raise Error("the GPU has too little memory to time it", "out_of_memory") from None
        is_faster, times = _RACED[key]
        self.verdict += f", {times}" + ": slower, so left to PyTorch" * (not is_faster)
        return is_faster

    def _times(self, args: Sequence[Any]) -> tuple[bool, str]:
        traced, device = self.part.as_traced().forward, self.part.device
        with timing.undoing([args[at] for at in self.kernels.overwritten]) as undo:
            self._solve(args, self._compilation.rival_us or timing.race([partial(traced, *args)], device, undo)[0])
            ours = partial(self.kernels, *args)
            ours_us, theirs_us = timing.race([ours, partial(traced, *args)], device, undo)
            if _NEAR_FLOOR * self.kernels.launcher.optimized.floor_us() < ours_us < theirs_us:
                theirs = inductor.compiled(traced, args, {}, self._options).run
                ours_us, theirs_us = timing.race([ours, partial(theirs, *args)], device, undo)
        return ours_us <= theirs_us, f"{ours_us:.1f} us against PyTorch's {theirs_us:.1f} us"
