"""Runs one part of a graph: by optimized kernels, unless those cannot be had or are slower than PyTorch's."""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from .._aten import Node, document
from .._aten.nodes import permute, reachable
from .._error import Error
from .._launch import Launcher
from .._library import native
from .._samples import sample_like
from .._settings import Settings
from . import timing
from .partition import Part, memory_order

# By graph file without its samples, so that equal regions are solved once.
_SOLVED: dict[tuple[str, Settings], Launcher] = {}


class Region:
    """It compiles at its first call."""

    def __init__(self, part: Part, frozen: set[fx.Node], settings: Settings, fallback: bool) -> None:
        self._part, self._frozen, self._fallback = part, frozen, fallback
        self._settings = (
            replace(settings, tune=False) if settings.emulated else replace(settings, device=str(part.device))
        )
        self._run: Callable[..., Sequence[Any]] = self._first_call
        self.optimized = False
        self.verdict = f"{sum(node.target is not operator.getitem for node in part.members)} operators"

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._run(*args)

    def _first_call(self, *args: Any) -> Sequence[Any]:
        try:
            kernels = _Kernels(self._part, args, self._frozen, self._settings)
        except Error as error:
            if not self._fallback:
                raise
            self.verdict += f" left to PyTorch: {error}"
            self._run = self._part.as_traced().forward
            return self(*args)
        self.verdict += f" in {kernels.launcher.optimized.kernels()} kernels"
        self.verdict += ", as an earlier region" * kernels.was_solved
        self._run, self.optimized = kernels, True
        if self._fallback:
            self._race(kernels, args)
        return self(*args)

    def _race(self, kernels: "_Kernels", args: Sequence[Any]) -> None:
        traced = self._part.as_traced().forward
        copies = [arg.clone() if at in kernels.overwritten else arg for at, arg in enumerate(args)]
        if times := timing.race([lambda: kernels(*copies), lambda: traced(*copies)], self._part.device):
            self.verdict += f", {times[0]:.1f} us against PyTorch's {times[1]:.1f} us"
            if times[0] > times[1]:
                self.verdict += ": slower, so left to PyTorch"
                self._run, self.optimized = traced, False


class _Kernels:
    """The part as a graph file, and how its tensors map to those of the file."""

    def __init__(self, part: Part, args: Sequence[Any], frozen: set[fx.Node], settings: Settings) -> None:
        self._device = part.device
        self._results = [_Result(part, node) for node in part.outputs]
        outputs = [result.node for result in self._results if result.node]
        targets = [copy.all_input_nodes[0] for copy in part.write_backs]
        updates = [
            permute(part.value(copy.all_input_nodes[1]), part.sources[target][1])
            for copy, target in zip(part.write_backs, targets, strict=True)
        ]
        read = {*reachable(outputs + updates), *(part.sources[target][0] for target in targets)}

        declared: dict[Node, dict[str, Any]] = {}
        # The position among the arguments, and the order of the axes if it is not theirs.
        self._inputs: list[tuple[int, list[int] | None]] = []
        self.overwritten: set[int] = set()
        for at, traced in enumerate(part.inputs()):
            node, order = part.sources.get(traced, (None, []))
            if node and node in read:
                declared[node] = {"name": f"input_{len(declared)}", "constant": traced in frozen}
                self._inputs.append((at, None if order == sorted(order) else order))
                self.overwritten |= {at} if traced in targets else set()
        graph = document(
            "region",
            declared,
            outputs,
            {part.sources[target][0]: update for target, update in zip(targets, updates, strict=True)},
        )

        key = json.dumps(graph), settings
        self.was_solved = key in _SOLVED
        if not self.was_solved:
            for fields, (at, _) in zip(graph["inputs"], self._inputs, strict=True):
                fields |= sample_like(args[at])
            launcher = Launcher(native.optimize_text(json.dumps(graph), settings), settings.emulated)
            if launcher.outputs != [node.spec for node in outputs + updates]:
                raise Error("its translation has other shapes or types, which is a bug of superopt", "failed")
            launcher.load(self._device)
            _SOLVED[key] = launcher
        self.launcher = _SOLVED[key]

    def __call__(self, *args: Any) -> list[Any]:
        inputs = [args[at] if order is None else args[at].permute(order) for at, order in self._inputs]
        made = [result.make() for result in self._results]
        pairs = list(zip(self._results, made, strict=True))
        self.launcher.launch(inputs, [tensor for result, tensor in pairs if result.node], self._device)
        return [result.finish(tensor) for result, tensor in pairs]


class _Result:
    """An output, with the strides that PyTorch gives it, since later operators and the caller rely on them."""

    def __init__(self, part: Part, traced: fx.Node) -> None:
        self._example = example = part.whole.sizes.example(traced)
        value: Node | None = part.members[traced]
        self._device = part.device if value or example is None else traced.meta["val"].device
        self._order = None if example is None else memory_order(example)
        self.node = value and permute(value, self._order or range(len(value.shape)))

    def make(self) -> Any:
        """What the kernels write. A result that they do not compute is one that nothing reads."""
        if self._example is None:
            return None
        shape, dtype = self._example.shape, self._example.dtype
        if not self.node:
            return torch.zeros(shape, dtype=dtype, device=self._device)
        return torch.empty(shape, dtype=dtype, device=self._device) if self._order is None else self._strided()

    def finish(self, made: Any) -> Any:
        return self._strided().copy_(made) if self.node and self._order is None else made

    def _strided(self) -> torch.Tensor:
        return torch.empty_strided(
            self._example.shape, self._example.stride(), dtype=self._example.dtype, device=self._device
        )
