"""Races a whole function, its backward pass included, against what plain `torch.compile` makes of it.

Regions can each win and still lose together, since Inductor fuses across their borders, chooses layouts, and saves
other tensors for the backward pass.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._error import Error
from . import replay, timing
from .compilation import Compilation
from .options import LOG

# Sizes whose predecessors agree in this many leading bits share a verdict, so a power of two ends its group, as it
# ends a padded range.
_SIZE_BITS = 3
# How much longer the host may take for our call, where the GPU would wait for it.
_HOST_MARGIN = 1.05

Function = Callable[..., Sequence[Any]]


class Contest:
    def __init__(
        self, ours: Function, theirs: Function, compilation: Compilation, examples: Sequence[Any], device: torch.device
    ) -> None:
        self._ours, self._theirs, self._compilation, self._device = ours, theirs, compilation, device
        self._sizes = [at for at, example in enumerate(examples) if isinstance(example, torch.SymInt)]
        self._winners: dict[tuple[int, ...], Function] = {}
        self._deciding = threading.Lock()

    def __call__(self, *args: Any) -> Sequence[Any]:
        key = tuple([_rounded(args[at] - 1) for at in self._sizes])
        return (self._winners.get(key) or self._decide(key, args))(*args)

    def _decide(self, key: tuple[int, ...], args: Sequence[Any]) -> Function:
        if timing.is_capturing():
            if not self._winners:
                raise Error("the first call compiles, so it cannot be captured in a CUDA graph; call once before")
            return self._theirs
        with self._deciding:
            if key not in self._winners:
                try:
                    with self._rehearsal(args) as undo:
                        self._winners[key] = self._race(args, undo)
                except Exception as cause:
                    LOG.debug("superopt: the race failed", exc_info=True)
                    self._winners[key] = self._give_up(f"{type(cause).__name__}: {cause}")
        return self._winners[key]

    def _give_up(self, why: str) -> Function:
        LOG.warning("superopt: the whole graph is left to PyTorch: %s", why)
        return self._theirs

    def _race(self, args: Sequence[Any], undo: timing.Call) -> Function:
        ours, theirs, compilation = _Step(self._ours, args), _Step(self._theirs, args), self._compilation
        try:
            (compilation.rival_us,) = timing.race([theirs], self._device, undo)
        except Exception as cause:
            LOG.warning("superopt: there is no race, since torch.compile's code fails: %s", cause)
            return self._ours
        try:
            undo()
            ours()
        finally:
            compilation.rival_us = None
        if not compilation.has_kernels:
            return self._give_up("no region is kept")
        if compilation.options.replays and not compilation.can_replay:
            return self._give_up("only Inductor can replay parts of it as CUDA graphs")
        return self._faster([ours, theirs], undo)

    def _faster(self, steps: Sequence[timing.Call], undo: timing.Call) -> Function:
        """Plain and captured calls may have different winners."""
        compilation, replays = self._compilation, self._compilation.options.replays
        ours_us, theirs_us = timing.race(steps, self._device, undo)
        if ours_us * timing.MARGIN > theirs_us:
            return self._give_up(_against(ours_us, theirs_us))
        ours_host_us, theirs_host_us = timing.host_us(steps, undo)
        # A CUDA graph closes the gaps between kernels. Those are shorter than it takes the host to launch them.
        could_turn = ours_us > theirs_us - theirs_host_us
        can_capture = compilation.can_replay and (replays or not compilation.may_wait)
        captured_loss = self._captured_loss(steps, undo) if could_turn and can_capture else None
        keeps_up = ours_host_us <= _HOST_MARGIN * max(theirs_us, theirs_host_us)
        # Inductor's backward pass cannot serve captures alone: its libraries must first run in autograd's own thread.
        if captured_loss and (replays or compilation.has_backward or not keeps_up):
            return self._give_up(f"in a CUDA graph, {captured_loss}")
        LOG.info("superopt: the whole graph takes %s", _against(ours_us, theirs_us))
        if captured_loss:
            LOG.warning("superopt: its kernels serve only outside CUDA graphs, since in one, %s", captured_loss)
            return lambda *args: (self._theirs if timing.is_capturing() else self._ours)(*args)
        if keeps_up or replays:
            return self._ours
        LOG.warning(
            "superopt: its kernels serve only in CUDA graphs, since a call takes the host %.0f us against %.0f us",
            ours_host_us,
            theirs_host_us,
        )
        return lambda *args: (self._ours if timing.is_capturing() else self._theirs)(*args)

    def _captured_loss(self, steps: Sequence[timing.Call], undo: timing.Call) -> str | None:
        try:
            ours_us, theirs_us = timing.race(timing.replays(steps, self._device, undo), self._device, undo)
        except Exception as cause:
            LOG.debug("superopt: the race of captured calls failed", exc_info=True)
            return f"they could not be timed: {cause}"
        return f"they take {_against(ours_us, theirs_us)}" if ours_us * timing.MARGIN > theirs_us else None

    @contextmanager
    def _rehearsal(self, args: Sequence[Any]) -> Iterator[timing.Call]:
        """Calls made within leave no trace: not in tensors, random numbers, CUDA graphs or a checkpoint's count."""
        with ExitStack() as stack:
            stack.enter_context(timing.keeping_random_state(self._device))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self._compilation.options.replays:
                stack.enter_context(replay.suspended(self._device))
            yield stack.enter_context(timing.undoing([args[at] for at in self._compilation.overwritten or ()]))


class _Step:
    """A call, and its backward pass if it has one, apart from the caller's autograd graph."""

    def __init__(self, function: Function, args: Sequence[Any]) -> None:
        self._function, self._has_grad = function, torch.is_grad_enabled()
        self._args = [arg.detach().requires_grad_() if self._is_tracked(arg) else arg for arg in args]
        self._leaves = list(filter(self._is_tracked, self._args))
        self._seeds: list[torch.Tensor] = []
        self._retains = True

    def _is_tracked(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.requires_grad

    def __call__(self) -> None:
        # A graph may end in another mode than it began in.
        with torch.set_grad_enabled(self._has_grad):
            results = self._function(*self._args)
        outputs = [result for result in results if self._is_tracked(result) and result.grad_fn]
        if outputs and self._leaves:
            self._seeds = self._seeds or [torch.randn_like(output) for output in outputs]
            self._backward(outputs)

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        """A backward pass whose first run did not retain its graph never can, and the caller may want to."""
        try:
            torch.autograd.grad(outputs, self._leaves, self._seeds, self._retains, allow_unused=True)
        except RuntimeError as error:
            # It was compiled beforehand, so that is settled.
            if not self._retains or "donated buffers" not in str(error):
                raise
            self._retains = False
            self()


def _against(ours_us: float, theirs_us: float) -> str:
    return f"{ours_us:.1f} us against torch.compile's {theirs_us:.1f} us"


def _rounded(size: int) -> int:
    dropped = max(size.bit_length() - _SIZE_BITS, 0)
    return size >> dropped << dropped
