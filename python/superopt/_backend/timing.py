"""Times calls by what the GPU does for them, apart from the host's share."""

import fcntl
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

# A tie goes to PyTorch: timings differ by this much from one run to the next.
MARGIN = 1.02
_ROUNDS, _HOST_ROUNDS = 7, 3
# No further round starts after this long.
_SECONDS = 0.5
# A process that holds the card for more seconds has probably been stopped.
_PATIENCE = 20
# More than the clock of any GPU, so that a wait is long enough.
_CYCLES_PER_SECOND = 3e9

Call = Callable[[], object]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def bytes_per_us(device: torch.device) -> float:
    """The peak rate of its memory."""
    card = torch.cuda.get_device_properties(device)
    return float(2 * card.memory_clock_rate * card.memory_bus_width / 8e3)


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] * (device.type == "cuda"))


@contextmanager
def undoing(tensors: Sequence[torch.Tensor]) -> Iterator[Call]:
    """Gives a function that puts back what the tensors hold now, and calls it at the end."""
    # By way of `data`, which autograd does not watch.
    pairs = [(tensor.data, tensor.data.clone()) for tensor in tensors]

    def undo() -> None:
        for tensor, original in pairs:
            tensor.copy_(original)

    try:
        yield undo
    finally:
        undo()


def race(calls: Sequence[Call], device: torch.device, undo: Call = lambda: None) -> list[float]:
    """Each call's median in microseconds, in turns and from a cold L2. `undo` runs before each, and is not timed."""
    with torch.cuda.device(device):
        size = 2 * torch.cuda.get_device_properties(device).L2_cache_size
        evictor = torch.zeros(size, dtype=torch.uint8, device=device)
        turns: list[tuple[Call, float, list[float]]] = [(call, _queueing(call, undo), []) for call in calls]
        with _having_the_card(device):
            deadline = time.monotonic() + _SECONDS
            for done in range(_ROUNDS):
                for call, queueing, times in turns[:: -1 if done % 2 else 1]:
                    undo()
                    evictor.max()
                    times.append(_microseconds(call, queueing))
                if time.monotonic() > deadline:
                    break
        return [statistics.median(times) for _, _, times in turns]


def replays(calls: Sequence[Call], device: torch.device, undo: Call) -> list[Call]:
    """Each call as a CUDA graph. They share their memory, so only one may run at a time."""
    with torch.cuda.device(device):
        stream, pool = _capturing_stream(device), torch.cuda.graph_pool_handle()
        graphs = [torch.cuda.CUDAGraph() for _ in calls]
        for call, graph in zip(calls, graphs, strict=True):
            undo()
            torch.cuda.synchronize()
            # This also restores the caller's stream, which a capture that fails does not.
            with torch.cuda.stream(stream):
                # What libraries allocate at their first call in a stream must outlive the graph.
                call()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    call()
        return [graph.replay for graph in graphs]


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _having_the_card(device: torch.device) -> Iterator[None]:
    """Takes a turn among the searches of other processes, by the file that they lock."""
    number = str(torch.cuda.get_device_properties(device).uuid).replace("-", "")
    with ExitStack() as stack:
        # As for a search, a lock that cannot be had costs only the protection.
        with suppress(OSError):
            file = stack.enter_context(Path(tempfile.gettempdir(), f"superopt-{number}.lock").open("rb"))
            deadline = time.monotonic() + _PATIENCE
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(5e-4)
        yield


def host_us(calls: Sequence[Call], undo: Call) -> list[float]:
    """The least time that the host takes to queue each call."""
    turns = [[_queueing(call, undo) for call in calls] for _ in range(_HOST_ROUNDS)]
    return [min(seconds) * 1e6 for seconds in zip(*turns, strict=True)]


def _queueing(call: Call, undo: Call) -> float:
    """The host's seconds for a call, after a first one that may compile."""
    for _ in range(2):
        undo()
        torch.cuda.synchronize()
        began = time.perf_counter()
        call()
    return time.perf_counter() - began


def _microseconds(call: Call, queueing: float) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU waits while the host queues the call.
    torch.cuda._sleep(int((queueing + 1e-4) * _CYCLES_PER_SECOND))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
