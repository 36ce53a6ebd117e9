"""Has Inductor compile what superopt does not take. Regions are opaque operators to it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import sympy
import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .kernels import Kernels
from .options import LOG, Options

Function = Callable[..., Sequence[Any]]
Symbols = Mapping[sympy.Symbol, Any]

# The graph around replays and prepares weights, if anything does. Random numbers stay those of eager PyTorch.
_NESTED = {"triton.cudagraphs": False, "freezing": False, "fallback_random": True}
_LIBRARY = torch.library.Library("superopt", "FRAGMENT")
_OPAQUE: "WeakValueDictionary[str, Opaque]" = WeakValueDictionary()


class Compiled(NamedTuple):
    run: Function
    # Whether it is valid for these values of the symbolic sizes.
    serves: Callable[[Symbols], bool]


def compiled(function: Function, values: Sequence[Any], symbols: Symbols, options: Options) -> Compiled:
    """`values` are like the arguments, and `symbols` has a value for each symbolic size in them.

    Where Inductor fails, as without a C compiler, the function runs as it is.
    """
    from torch._inductor.compile_fx import compile_fx

    sizes = ShapeEnv()
    mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
    try:
        opened = [_open(sizes, symbol, value) for symbol, value in symbols.items()]
        # This is in the middle of a call, whose modes must not see the tracing.
        with (
            compile_lock,
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            tracing(TracingContext(mode)),
        ):
            with mode:
                examples = [_example(value, dict(zip(symbols, opened, strict=True))) for value in values]
            with torch._functorch.config.patch(enable_autograd_cache=False):
                run: Any = compile_fx(_Module(function), examples, config_patches={**options.inductor, **_NESTED})  # type: ignore[arg-type]
        guards = sizes.produce_guards_expression(opened, ignore_static=False) or "True"
    except Exception as cause:
        LOG.warning("superopt: PyTorch's share of a graph runs eagerly, since Inductor fails: %s", cause)
        LOG.debug("superopt: Inductor failed", exc_info=True)
        return Compiled(function, lambda _: True)
    order = list(symbols)
    return Compiled(run, lambda now: sizes.evaluate_guards_expression(guards, [now[symbol] for symbol in order]))


def _open(sizes: ShapeEnv, symbol: sympy.Symbol, value: int) -> Any:
    """Sizes that are equal now become one. An integer that is no size may have any sign."""
    source = LocalSource(str(symbol))
    if value > 1:
        return sizes.create_symintnode(sizes.create_symbol(value, source, DimDynamic.DUCK), hint=value)
    return sizes.create_symintnode(sizes.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC), hint=value)


class _Module(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Any) -> tuple[Any, ...]:
        return tuple(self._function(*args))


def _example(value: Any, opened: Symbols) -> Any:
    if isinstance(value, torch.SymInt):
        return sympy_interp(PythonReferenceAnalysis, dict(opened), value.node.expr)
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        raise TypeError("an input is no plain strided tensor")
    shape, strides = ([_example(size, opened) for size in sizes] for sizes in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


class Opaque:
    """Calls a region as one operator, which can be traced. That is valid for as long as this lives."""

    _serials = itertools.count()

    def __init__(self, run: Function, kernels: Kernels) -> None:
        self._run, self._kernels = run, kernels
        # Inductor's cache sees the key and the operands, but not the results, so the key must stand for those.
        self._key = f"{kernels.digest}-{next(self._serials)}"
        self._overwritten = sorted(kernels.overwritten)
        _OPAQUE[self._key] = self

    def __call__(self, *args: Any) -> list[Any]:
        tensors, sizes = args[: self._kernels.first_size], args[self._kernels.first_size :]
        read = [tensor for at, tensor in enumerate(tensors) if at not in self._overwritten]
        written, are_tensors = [tensors[at] for at in self._overwritten], self._kernels.are_tensors
        results = _operator(sum(are_tensors), bool(written))(self._key, read, written, sizes)
        rest = iter([results] if isinstance(results, torch.Tensor) else results or ())
        return [next(rest) if is_tensor else None for is_tensor in are_tensors]

    @staticmethod
    def perform(key: str, read: list[torch.Tensor], written: list[torch.Tensor], sizes: list[int]) -> Any:
        own, tensors = _OPAQUE[key], list(read)
        for at, tensor in zip(own._overwritten, written, strict=True):
            tensors.insert(at, tensor)
        return _returned(own._run(*tensors, *sizes))

    @staticmethod
    def pretend(key: str, read: Any, written: Any, sizes: list[int]) -> Any:
        return _returned(_OPAQUE[key]._kernels.blank_results(sizes))


def _returned(results: Sequence[Any]) -> Any:
    tensors = tuple([result for result in results if result is not None])
    return tensors[0] if len(tensors) == 1 else tensors or None


@cache
def _operator(results: int, writes: bool) -> Any:
    """One for each number of results, since an operator that writes to its operands cannot return a list."""
    name, returns = f"region_{results}{'_writing' * writes}", ", ".join(["Tensor"] * results)
    schema = f"{name}(str key, Tensor[] read, Tensor{'(a!)' * writes}[] written, SymInt[] sizes) -> ({returns})"
    _LIBRARY.define(schema, tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, Opaque.perform, "CompositeExplicitAutograd")
    torch.library.register_fake(f"superopt::{name}", Opaque.pretend, lib=_LIBRARY)
    return getattr(torch.ops.superopt, name).default
