"""Times calls by what the GPU does for them, leaving out the host's share."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

_ROUNDS = 5
# More than the clock of any GPU, so that a wait is long enough.
_CYCLES_PER_SECOND = 3e9


def race(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float] | None:
    """Each call's median in microseconds, from a cold L2. Nothing where the device cannot be timed."""
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        evictor = torch.zeros(
            2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device
        )
        return [_time(call, evictor) for call in calls]


def _time(call: Callable[[], object], evictor: torch.Tensor) -> float:
    call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    queueing = time.perf_counter() - began
    times = []
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        evictor.max()
        # The GPU waits while the host queues the call.
        torch.cuda._sleep(int((queueing + 1e-4) * _CYCLES_PER_SECOND))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return float(statistics.median(times))
