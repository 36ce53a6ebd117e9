"""One ATen graph. It is built at its first call with each set or range of sizes, when those and the data are known."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from .._error import Error
from . import inductor, replay, timing
from .build import Build
from .compilation import Compilation
from .options import LOG
from .sizes import Arguments, Sizes, ranges_around, varying

# Each build costs a search, so sizes that would need more than this many of one graph are left to PyTorch.
_MOST_BUILDS = 16

Key = tuple[Any, ...]


class Graph:
    """`role` is "inference", "forward" or "backward"."""

    def __init__(self, module: fx.GraphModule, role: str, compilation: Compilation) -> None:
        self._module, self._role, self._compilation = module, role, compilation
        # AOTAutograd then passes the arguments as one list.
        self._boxed_call = True
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._varying = [at for at, node in enumerate(self._placeholders) if varying(node)]
        metadata = getattr(TracingContext.try_get(), "fw_metadata", None) if role != "backward" else None
        self._unwritten = {
            at for at, info in enumerate(metadata.input_info if metadata else ()) if not info.mutates_data
        }
        self._settled: dict[Key, Callable[..., Sequence[Any]]] = {}
        # By the sizes, or by their ranges in words.
        self._builds: dict[Key | str, Build] = {}
        # Inductor's forms of all of it, for sizes beyond the last build.
        self._beyond: list[inductor.Compiled] = []
        self._compiling = threading.Lock()
        self._replayed = self._for_replay() if compilation.can_replay else None

    def _for_replay(self) -> replay.Boxed | None:
        obstacle = replay.obstacle(self._module)
        self._compilation.can_replay = not obstacle
        if not self._compilation.options.replays:
            return None
        if obstacle:
            LOG.warning("superopt: a %s graph is not replayed as a CUDA graph: %s", self._role, obstacle)
            return None
        return replay.replayed(self._run, self._module, self._role == "backward", self._role == "inference")

    def __call__(self, boxed: list[Any]) -> Any:
        if self._replayed and self._key(boxed) in self._settled:
            return self._replayed(boxed)
        if self._role == "backward" and self._compilation.options.replays:
            replay.note_backward(self._module)
        return self._run(boxed)

    def _key(self, args: Sequence[Any]) -> Key:
        return tuple([_sizes_of(args[at]) for at in self._varying])

    def _run(self, boxed: list[Any]) -> Any:
        args, key = tuple(boxed), self._key(boxed)
        boxed.clear()
        if key not in self._settled:
            with self._compiling:
                if key not in self._settled:
                    return self._settle(key, list(zip(self._placeholders, args, strict=True)))
        return self._settled[key](*args)

    def _settle(self, key: Key, arguments: Arguments) -> Any:
        around = ranges_around(self._module, arguments, self._compilation.marks)
        build = self._builds.get(key) or self._builds.get(repr(around))
        if not build:
            if self._compilation.options.fallback and len(self._builds) >= _MOST_BUILDS:
                return self._settled.setdefault(key, self._left_whole(arguments))(*(value for _, value in arguments))
            if timing.is_capturing():
                raise Error("the first call compiles, so it cannot be captured in a CUDA graph; call once before")
            frozen = {arguments[at][0] for at in self._unwritten if _is_frozen(arguments[at][1])}
            build = Build(self._module, arguments, Sizes(arguments, around), frozen, self._compilation, self._role)
            self._builds[repr(around) if build.is_ranged else key] = build
        results, settled = build.run(arguments)
        if settled:
            self._settled[key] = settled
        return results

    def _left_whole(self, arguments: Arguments) -> Callable[..., Sequence[Any]]:
        if not self._beyond:
            LOG.warning("superopt: a graph was built %d times; other sizes are left to PyTorch", _MOST_BUILDS)
        symbols = Sizes(arguments, {}).symbols
        if not any(one.serves(symbols) for one in self._beyond):
            values = [node.meta.get("val", value) for node, value in arguments]
            self._beyond.append(inductor.compiled(self._module, values, symbols, self._compilation.options))
            return self._beyond[-1].run
        return next(one.run for one in self._beyond if one.serves(symbols))


def _sizes_of(arg: Any) -> Any:
    return (arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else arg


def _is_frozen(arg: Any) -> bool:
    return isinstance(arg, torch.nn.Parameter) and not arg.requires_grad
