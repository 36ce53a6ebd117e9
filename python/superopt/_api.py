"""`optimize`, `load` and `export`, and the programs that they give."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._error import Error
from ._library import native
from ._settings import Settings

if TYPE_CHECKING:
    import torch

    from ._launch import Launcher


class Program:
    """Kernels that compute a graph, as `optimize` and `load` give them. `str` gives a short summary."""

    def __init__(self, optimized: native.Optimized, settings: Settings) -> None:
        self._optimized = optimized
        self._settings = settings
        # Loaded now, the kernels can have their first call inside a CUDA graph capture.
        if not settings.emulated and "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            self._launcher.preload(settings.ordinal)

    @cached_property
    def _launcher(self) -> Launcher:
        from ._launch import Launcher

        return Launcher(self._optimized, self._settings.emulated)

    def __call__(self, /, *tensors: torch.Tensor, **named: torch.Tensor) -> Any:
        """Queues the kernels on the current stream, and gives the output, or a tuple if there is not just one.

        The inputs come in the graph's order or by name; an ONNX model brings its weights.
        Run-time sizes follow from the shapes. Autograd records nothing.
        """
        outputs = self._launcher.call(tensors, named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def report(self) -> dict[str, Any]:
        """The contents of `report.json`."""
        return dict(json.loads(self._optimized.report_json()))

    @property
    def cuda_source(self) -> str:
        """The text of `kernel.cu`."""
        return self._optimized.cuda_source()

    def write(self, folder: str | PathLike[str]) -> None:
        """Writes the output folder, whole or not at all, and never over a file that superopt did not write."""
        self._optimized.write(folder)

    def __str__(self) -> str:
        return self._optimized.summary()


def optimize(
    graph: str | PathLike[str] | Mapping[str, Any],
    *,
    device: str | torch.device = "cuda",
    dims: Mapping[str, int] | None = None,
    target: str | None = None,
    budget: float | None = None,
    tune: bool = True,
    seed: int = 0,
    numerics: str = "stable",
    cache: bool = True,
    max_workspace: int | None = None,
    freeze: bool = False,
) -> Program:
    """Searches for the fastest kernels that compute a graph, given as a path (graph file or ONNX) or as a dict.

    `device` is the GPU to tune on, or "emulator" for a program that takes CPU tensors. The other options are those of
    the command line. With no GPU the search still succeeds, and the cost model chooses.
    """
    settings = Settings(
        str(device), target, budget, tune and device != "emulator", seed, numerics, cache, max_workspace, freeze
    )
    sizes = list((dims or {}).items())
    if not all(isinstance(name, str) and isinstance(size, int) and 0 <= size < 2**63 for name, size in sizes):
        raise Error(f"dims must give a whole number for each name, and is {dims!r}")
    if sizes and isinstance(graph, Mapping):
        raise Error("dims fixes the named sizes of a file; in a dict, write the numbers in place of the names")
    if not isinstance(graph, Mapping):
        return Program(native.optimize_file(graph, sizes, settings), settings)
    try:
        text = json.dumps(dict(graph), indent=1)
    except (TypeError, ValueError) as cause:
        raise Error(f"the graph is not JSON: {cause}") from None
    return Program(native.optimize_text(text, settings), settings)


def load(folder: str | PathLike[str], *, device: str | torch.device = "cuda") -> Program:
    """Reads an output folder back. Fails if its graph, weights, plan or certificate were changed.

    One that another build of superopt wrote keeps its tuned choices, and is rebuilt from its certificate. If anything
    is lost in that, such as its measurements, the logger `superopt` gets a warning.
    """
    program = Program(native.read(folder), Settings(str(device)))
    if lost := str(program).partition("\nlost:")[2]:
        logging.getLogger("superopt").warning("superopt: %s is from another build, and lost %s", folder, lost.strip())
    return program


def export(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | Mapping[str, Any] | torch.Tensor,
    path: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """The contents of a graph file that computes `module(*example_inputs)`. With a `path`, it is also written there.

    A mapping gives the examples by keyword. The graph's inputs are the tensors among them, then those of the module
    that it reads, each under its path of attributes.
    What the module changes in place follows its outputs, as `in_place` ones.
    """
    from ._export import graph_of

    graph = graph_of(module, example_inputs)
    lists = ((key, ",\n    ".join(map(json.dumps, graph[key]))) for key in ("inputs", "nodes"))
    fields = {key: json.dumps(value) for key, value in graph.items()} | {
        key: f"[\n    {rows}\n  ]" for key, rows in lists
    }
    text = "{\n" + ",\n".join(f'  "{key}": {value}' for key, value in fields.items()) + "\n}\n"
    native.check_graph(text)
    if path is not None:
        try:
            Path(path).write_text(text)
        except OSError as cause:
            raise Error(f"cannot write {path}: {cause.strerror}", "io") from None
    return graph
