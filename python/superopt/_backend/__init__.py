"""The `torch.compile` back end. Each graph is cut into regions at its first call, when sizes and data are known."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from .._aten import Unsupported
from .._error import Error
from .._library import native
from .._settings import Settings
from .attention import keep_attention_whole
from .partition import Part, Partition
from .region import Region
from .sizes import Sizes, ranges_around, varying

_LOG = logging.getLogger("superopt")
_OPTIONS = ("device", "fallback", "target", "budget", "tune", "seed", "numerics", "cache")
# Each build costs a search, so sizes that would need more than this many of one graph are left to PyTorch.
_MOST_BUILDS = 16


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    chosen = dict(options or {})
    for name in chosen.keys() - _OPTIONS:
        raise Error(f"there is no option {name!r}; the options are {', '.join(_OPTIONS)}")
    if not isinstance(fallback := chosen.pop("fallback", True), bool):
        raise Error(f"fallback must be True or False, and is {fallback!r}")
    if mode:
        _LOG.warning("superopt: mode=%r is ignored", mode)
    settings = Settings(str(chosen.pop("device", "cuda")), **chosen, any_samples=True)
    compiler = partial(_Graph, settings=settings, fallback=fallback)
    keep_attention_whole(graph)
    return aot_autograd(
        fw_compiler=partial(compiler, role="forward"),
        bw_compiler=partial(compiler, role="backward"),
        keep_inference_input_mutations=True,
    )(graph, example_inputs)


class _Graph:
    """One ATen graph, with a compiled form for each set or range of sizes that it has met."""

    def __init__(
        self, module: torch.fx.GraphModule, examples: Any, role: str, settings: Settings, fallback: bool
    ) -> None:
        self._module, self._role, self._settings, self._fallback = module, role, settings, fallback
        # AOTAutograd then passes the arguments as one list.
        self._boxed_call = True
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._varying = [at for at, node in enumerate(self._placeholders) if varying(node)]
        metadata = getattr(TracingContext.try_get(), "fw_metadata", None) if role == "forward" else None
        self._unwritten = {
            at for at, info in enumerate(metadata.input_info if metadata else ()) if not info.mutates_data
        }
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._ranged: dict[str, Callable[..., Any]] = {}
        self._builds = 0
        self._device_type = "cpu" if settings.emulated else "cuda"
        self._compiling = threading.Lock()

    def __call__(self, boxed: list[Any]) -> Any:
        args = tuple(boxed)
        boxed.clear()
        key = tuple(_sizes_of(args[at]) for at in self._varying)
        if key not in self._compiled:
            with self._compiling:
                if key not in self._compiled:
                    return self._first_call(key, args)
        return self._compiled[key](*args)

    def _first_call(self, key: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
        arguments = list(zip(self._placeholders, args, strict=True))
        around = ranges_around(arguments)
        open_sizes, ranges = Sizes(arguments, around), repr(around)
        if ranges in self._ranged:
            return self._compiled.setdefault(key, self._ranged[ranges])(*args)
        if self._fallback and self._builds >= _MOST_BUILDS:
            if self._builds == _MOST_BUILDS:
                _LOG.warning(
                    "superopt: a %s graph was built %d times; other sizes are left to PyTorch", self._role, _MOST_BUILDS
                )
            self._builds += 1
            return self._compiled.setdefault(key, self._module.forward)(*args)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise Error("the first call compiles, so it cannot be captured in a CUDA graph; call once before")

        frozen = {self._placeholders[at] for at in self._unwritten if _is_frozen(args[at])}
        partition = Partition(self._module, Sizes(arguments, {}), self._device_type)
        if partition.left and not self._fallback:
            raise Error(f"not supported: {'; '.join(_counted(partition.left))}", "unsupported")
        ranged = self._over_range(open_sizes, partition.left, frozen) if open_sizes.all_open else None
        partition, regions = ranged or (partition, self._regions(partition, frozen))
        compiled = partition.stitched(regions).forward
        results = compiled(*args)
        self._compiled[key], self._builds = compiled, self._builds + 1
        self._ranged |= {ranges: compiled} if ranged else {}
        self._summarise(partition, list(regions.values()))
        return results

    def _regions(self, partition: Partition, frozen: set[torch.fx.Node]) -> dict[Part, Region]:
        return {part: Region(part, frozen, self._settings, self._fallback) for part in partition.parts}

    def _over_range(
        self, sizes: Sizes, left: list[str], frozen: set[torch.fx.Node]
    ) -> tuple[Partition, dict[Part, Region]] | None:
        """Nothing if open sizes would leave more to PyTorch, or if a rule or a graph file needs numbers for them."""
        try:
            partition = Partition(self._module, sizes, self._device_type)
            regions = self._regions(partition, frozen)
            for region in regions.values():
                native.check_graph(region.kernels.text)
        except (TypeError, Unsupported, Error):
            _LOG.debug("superopt: the sizes cannot stay open", exc_info=True)
            return None
        return (partition, regions) if len(partition.left) == len(left) else None

    def _summarise(self, partition: Partition, regions: list[Region]) -> None:
        left, ranges = (
            partition.left,
            (f", {dim['name']} from {dim['min']} to {dim['max']}" for dim in partition.sizes.dims),
        )
        lines = [f"superopt: {self._role} graph" + "".join(ranges)]
        lines += [f"region {number}: {region.verdict}" for number, region in enumerate(regions, 1)]
        lines += [f"left to PyTorch: {line}" for line in _counted(left)]
        is_whole = not left and not any(region.deserves_warning for region in regions)
        _LOG.log(logging.INFO if is_whole else logging.WARNING, "%s", "\n  ".join(lines))


def _sizes_of(arg: Any) -> Any:
    return (arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else arg


def _is_frozen(arg: Any) -> bool:
    return isinstance(arg, torch.nn.Parameter) and not arg.requires_grad


def _counted(reasons: list[str]) -> list[str]:
    return [reason if count == 1 else f"{reason}, {count} times" for reason, count in Counter(reasons).items()]
