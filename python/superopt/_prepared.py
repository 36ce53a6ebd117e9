"""The results of the work on frozen inputs, kept for as long as those inputs live."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass
class _Entry:
    buffer: torch.Tensor
    versions: list[int] | None = None


class Prepared:
    """Equal layers share their kernels, so there is one buffer for each set of frozen tensors."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[tuple[object, ...], _Entry] = {}

    def get(self, frozen: Sequence[torch.Tensor], device: torch.device, fill: Callable[[int], None]) -> torch.Tensor:
        """`fill` queues the work, given the buffer's address."""
        key = (device, *((tensor.data_ptr(), tensor.stride()) for tensor in frozen))
        # An inference tensor has no version, so nothing would show that it was written.
        versions = None if any(map(torch.is_inference, frozen)) else [tensor._version for tensor in frozen]
        entry = self._entries.get(key)
        if entry and versions is not None and entry.versions == versions:
            return entry.buffer
        if versions is None or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            buffer = self._new_buffer(device)
            fill(buffer.data_ptr())
            return buffer
        if not entry:
            entry = self._entries[key] = _Entry(self._new_buffer(device))
            for tensor in frozen:
                # Another tensor may get its address.
                weakref.finalize(tensor.untyped_storage(), self._entries.pop, key, None)
        # In place, since a CUDA graph may hold the address.
        fill(entry.buffer.data_ptr())
        if device.type == "cuda":
            # Later calls may come on other streams.
            torch.cuda.current_stream(device).synchronize()
        entry.versions = versions
        return entry.buffer

    def _new_buffer(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self._size, dtype=torch.uint8, device=device)
