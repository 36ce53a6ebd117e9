"""A part of a graph as a graph file and its kernels, and how its tensors map to those of the file."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from .._aten import Node, Unsupported, document
from .._aten.nodes import permute, reachable, simplified
from .._error import Error
from .._launch import Launcher
from .._library import native
from .._samples import sample_like
from .._settings import Settings
from .partition import Part, device_of, memory_order

# By graph file without its samples, so that equal regions are solved once.
_SOLVED: dict[tuple[str, Settings], Launcher] = {}


class Kernels:
    """It takes the part's inputs, of which the last are the open sizes."""

    launcher: Launcher

    def __init__(self, part: Part, frozen: set[fx.Node]) -> None:
        self._device, sizes, arguments = part.device, part.whole.sizes, part.inputs()
        self._results = [_Result(part, node) for node in part.outputs]
        self.first_size = len(arguments) - len(sizes.dims)
        self.overwritten = {arguments.index(copy.all_input_nodes[0]) for copy in part.write_backs}
        outputs, updates = [result.node for result in self._results if result.node], {}
        for copy in part.write_backs:
            home, order = part.sources[copy.all_input_nodes[0]]
            updates[home] = permute(part.value(copy.all_input_nodes[1]), order)

        read = {*reachable([*outputs, *updates.values()]), *updates}
        declared: dict[Node, dict[str, Any]] = {}
        # The position among the arguments, and the order of the axes if it is not theirs.
        self._inputs: list[tuple[int, list[int] | None]] = []
        # Positions among those, of numbers that come in CPU tensors.
        self._from_host: list[int] = []
        for at, traced in enumerate(arguments):
            node, order = part.sources.get(traced, (None, []))
            if node and node in read:
                is_here = device_of(traced) == self._device
                self._from_host += [] if is_here else [len(declared)]
                declared[node] = {"name": f"input_{len(declared)}", "constant": is_here and traced in frozen}
                self._inputs.append((at, None if order == sorted(order) else order))
        self._dtypes = [node.dtype for node in [*outputs, *updates]]
        graph = document("region", declared, outputs, updates)
        words = set(re.findall(r"\w+", json.dumps(graph))) if sizes.dims else set()
        dims = {at: dim for at, dim in enumerate(sizes.dims) if dim["name"] in words}
        self.dims, self.text = list(dims), json.dumps(graph | {"dims": list(dims.values())})
        self._checked: set[tuple[int, ...]] = set()
        self.are_tensors = [result.form is not None for result in self._results]
        strides = [repr(node.meta["val"].stride()) for node in arguments[: self.first_size]]
        form = self.text, self._inputs, strides, [result.form for result in self._results]
        self.digest = hashlib.sha256(repr(form).encode()).hexdigest()

    def solve(self, args: Sequence[Any], settings: Settings) -> bool:
        """Gets the kernels, and says whether an equal part already had them."""
        was_solved = (key := (self.text, replace(settings, rival_us=None))) in _SOLVED
        if not was_solved:
            graph = json.loads(self.text)
            for fields, (at, _) in zip(graph["inputs"], self._inputs, strict=True):
                fields |= sample_like(args[at])
            optimized = native.optimize_text(json.dumps(graph), settings)
            if settings.rival_us and optimized.time_us() is None and optimized.predicted_us() > 10 * settings.rival_us:
                raise Error(f"{optimized.predicted_us():.0f} us predicted against {settings.rival_us:.0f} us")
            launcher = Launcher(optimized, settings.emulated, settings.wait_first)
            launcher.load(self._device)
            _SOLVED[key] = launcher
        self.launcher, sizes = _SOLVED[key], args[self.first_size :]
        wanted = [result.room(sizes) for result in self._results if result.node]
        _, outputs = self.launcher.specs(tuple(sizes[at] for at in self.dims))
        if [spec.dtype for spec in outputs] != self._dtypes or [
            spec.shape for spec in outputs[: len(wanted)]
        ] != wanted:
            raise Error("its translation has other shapes or types, which is a bug of superopt", "failed")
        return was_solved

    def __call__(self, *args: Any) -> list[Any]:
        inputs = [args[at] if order is None else args[at].permute(order) for at, order in self._inputs]
        for at in self._from_host:
            # Unlike a copy, this does not wait for the stream.
            inputs[at] = torch.full((), inputs[at].item(), dtype=inputs[at].dtype, device=self._device)
        sizes = args[self.first_size :]
        made = [(result, result.make(sizes)) for result in self._results]
        written = [tensor for result, tensor in made if result.node]
        dims = tuple([sizes[at] for at in self.dims])
        # PyTorch's guards see to it that later calls are like the first.
        if dims not in self._checked:
            self.launcher.check(dims, inputs, self._device)
            self._checked.add(dims)
        self.launcher.launch(dims, inputs, written, self._device)
        return [result.finish(tensor, sizes) for result, tensor in made]

    def blank_results(self, sizes: Sequence[int]) -> list[Any]:
        return [result.finish(result.make(sizes), sizes) for result in self._results]


class _Result:
    """An output, with the strides that PyTorch gives it, since later operators and the caller rely on them."""

    def __init__(self, part: Part, traced: fx.Node) -> None:
        value: Node | None = part.members[traced]
        self.node = value
        self._traced: Any = traced.meta.get("val")
        self.form: Any = None
        if self._traced is None:
            return
        sizes = part.whole.sizes
        shape = sizes.specs(traced).shape
        example = sizes.example(traced)
        # Tracing gives a write into an expanded tensor that tensor's strides, where PyTorch's kernel gives dense ones.
        is_expanded = any(
            stride == 0 and extent > 1 for extent, stride in zip(example.shape, example.stride(), strict=True)
        )
        self._order = list(range(len(shape))) if is_expanded else memory_order(example)
        self._axes = self._order or range(len(shape))
        self.node = value and permute(value, self._axes)
        # Written as what it was reshaped from, which other operators may read, it is not stored twice.
        self._written: tuple[int, ...] | None = None
        while self.node and self._order is not None and not sizes.dims and (source := self.node.under("reshape")):
            self.node, self._written = source, tuple(source.shape)
        strides = [sizes.resolve(stride) for stride in self._traced.stride()]
        if is_expanded or not all(isinstance(stride, int | sympy.Expr) for stride in strides):
            strides = _dense_strides(shape, self._order)
        self._layout = sizes.function((shape, tuple(strides)))
        self._kind = {"dtype": self._traced.dtype, "device": self._traced.device}
        self.form = shape, strides, self._kind, bool(value)

    def room(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The shape that the kernels write."""
        shape, _ = self._layout(*sizes)
        return tuple(shape[axis] for axis in self._axes) if self._written is None else self._written

    def make(self, sizes: Sequence[int]) -> Any:
        """What the kernels write. A result that they do not compute is one that nothing reads."""
        if self._traced is None:
            return None
        if self.node and self._order is not None:
            return self._strided(sizes)
        return torch.empty(self._layout(*sizes)[0], **self._kind)

    def finish(self, made: Any, sizes: Sequence[int]) -> Any:
        return self._strided(sizes).copy_(made) if self.node and self._order is None else made

    def _strided(self, sizes: Sequence[int]) -> torch.Tensor:
        return torch.empty_strided(*self._layout(*sizes), **self._kind)


def _dense_strides(shape: Sequence[Any], order: list[int] | None) -> list[Any]:
    """For where PyTorch's formulas guard against empty axes, which a range of sizes does not have."""
    if order is None:
        raise Unsupported("a stride is no sum of products")
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = simplified(step), step * shape[axis]
    return strides
