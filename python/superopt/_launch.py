"""Runs optimized kernels on PyTorch's tensors, on the GPU or in the emulator."""

import contextlib
import ctypes
import json
from collections.abc import Mapping, Sequence

import torch

from ._aten.nodes import DTYPES, Spec
from ._error import Error
from ._library import native
from ._prepared import Prepared

_ALIGNMENT = 16
_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}

Dims = tuple[int, ...]


class Launcher:
    """It keeps only loaded kernels, weights and what is prepared of them, so threads and streams can share it."""

    def __init__(self, optimized: native.Optimized, emulated: bool, waits_first: bool = False) -> None:
        self.optimized = optimized
        self.emulated = emulated
        graph = json.loads(optimized.graph_json())
        self._names = [declared["name"] for declared in graph["inputs"]]
        self._has_dims = "dims" in graph
        self._specs: dict[Dims, tuple[list[Spec], list[Spec]]] = {}
        constants = [at for at, declared in enumerate(graph["inputs"]) if declared.get("constant")]
        # The inputs that the first kernel may read while the work just before it runs.
        self._early = [] if waits_first else constants
        self._workspace_bytes = optimized.workspace_bytes()
        self._frozen = [at for at, declared in enumerate(graph["inputs"]) if declared.get("frozen")]
        self._prepared = Prepared(size) if (size := optimized.prepared_bytes()) else None
        homes = graph.get("in_place", {})
        # For each output that lives in an input, that input.
        self._in_place = dict(
            sorted((graph["outputs"].index(new), self._names.index(old)) for new, old in homes.items())
        )
        self._needed = [name for name in self._names if not optimized.has_weight(name)]
        self._uploaded: dict[torch.device, dict[str, torch.Tensor]] = {}
        self._executables: dict[int, native.Executable] = {}

    def load(self, device: torch.device) -> native.Executable | None:
        if not self.emulated and device.index not in self._executables:
            self._executables[device.index] = self.optimized.load(device.index)
        return self._executables.get(device.index)

    def preload(self, ordinal: int) -> None:
        # Whatever is wrong is said at the first call.
        with contextlib.suppress(Error):
            self.load(device := torch.device("cuda", ordinal))
            self._weights(device)

    def specs(self, dims: Dims) -> tuple[list[Spec], list[Spec]]:
        """Those of the inputs and of the outputs."""
        if dims not in self._specs:
            inputs, outputs = (
                [Spec(tuple(shape), _BY_NAME[dtype]) for shape, dtype in side] for side in self.optimized.specs(dims)
            )
            self._specs[dims] = inputs, outputs
        return self._specs[dims]

    def _weights(self, device: torch.device) -> dict[str, torch.Tensor]:
        if device not in self._uploaded:
            # Only graphs with fixed sizes have weights.
            stored = [(at, name) for at, name in enumerate(self._names) if self.optimized.has_weight(name)]
            self._uploaded[device] = {
                name: _from_bytes(self.optimized.weight(name), self.specs(())[0][at]).to(device) for at, name in stored
            }
        return self._uploaded[device]

    def call(self, tensors: Sequence[torch.Tensor], named: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Checks a user's arguments, and gives new outputs."""
        if len(tensors) > len(self._needed):
            raise Error(f"expected {len(self._needed)} inputs, and got {len(tensors)}")
        given = dict(zip(self._needed, tensors, strict=False))
        for name in named:
            if name in given or name not in self._names:
                raise Error(f"input {name!r} is given twice" if name in given else f"there is no input {name!r}")
        given |= named
        if missing := [name for name in self._needed if name not in given]:
            raise Error(f"input {missing[0]!r} is missing")
        for name, tensor in given.items():
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
                kind = "sparse or nested" if isinstance(tensor, torch.Tensor) else f"of type {type(tensor).__name__}"
                raise Error(f"input {name!r} must be a dense tensor, and is {kind}")
        device = self._device_of(given)
        given = self._weights(device) | given
        inputs = [given[name] for name in self._names]
        dims = tuple(self.optimized.dims_for([tensor.shape for tensor in inputs])) if self._has_dims else ()
        fresh = (spec for at, spec in enumerate(self.specs(dims)[1]) if at not in self._in_place)
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in fresh]
        self.check(dims, inputs, device)
        outputs = self.launch(dims, self._apart(inputs), outputs, device)
        # Autograd can then tell that a tensor which it saved has changed.
        torch.autograd.graph.increment_version([inputs[at] for at in self._in_place.values()])
        return outputs

    def _apart(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """With a copy in place of each input that overlaps one which the kernels overwrite."""
        apart, homes = list(inputs), self._in_place.values()
        by_storage: dict[int, list[int]] = {}
        for at, tensor in enumerate(inputs if homes else ()):
            by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(at)
        for home in homes:
            for at in by_storage[inputs[home].untyped_storage().data_ptr()]:
                if at != home and _overlap(inputs[at], inputs[home]):
                    if at in homes:
                        raise Error(f"inputs {self._names[home]!r} and {self._names[at]!r} overlap, and both change")
                    apart[at] = inputs[at].detach().clone()
        return apart

    def launch(
        self, dims: Dims, inputs: Sequence[torch.Tensor], fresh: Sequence[torch.Tensor], device: torch.device
    ) -> list[torch.Tensor]:
        """Gives all the outputs, from inputs that would pass `check`. `fresh` has room for those not in place."""
        dense, outputs = [_dense(tensor) for tensor in inputs], list(fresh)
        for at, own in self._in_place.items():
            outputs.insert(at, dense[own])
        if executable := self._executables.get(device.index) or self.load(device):
            if self._early and any(dense[at] is not inputs[at] for at in self._early):
                # The work just before must not be the copy.
                torch.ones(1, device=device)
            # PyTorch's allocator ties it to this stream or capture. Kernels write each part before they read it.
            room = (
                torch.empty(self._workspace_bytes, dtype=torch.uint8, device=device) if self._workspace_bytes else None
            )
            workspace, stream = 0 if room is None else room.data_ptr(), torch._C._cuda_getCurrentRawStream(device.index)
            addresses = _addresses(dense)
            if self._prepared:
                frozen, given = [inputs[at] for at in self._frozen], addresses
                prepared = self._prepared.get(frozen, device, lambda to: executable.prepare(given, to, stream))
                addresses = [*addresses, prepared.data_ptr()]
            elif self._frozen:
                addresses.append(0)
            executable.launch(dims, addresses, _addresses(outputs), workspace, stream)
        else:
            computed = self.optimized.emulate(
                dims, [ctypes.string_at(tensor.data_ptr(), tensor.nbytes) for tensor in dense]
            )
            for tensor, result in zip(outputs, computed, strict=True):
                ctypes.memmove(tensor.data_ptr(), result, tensor.nbytes)
        for at, own in self._in_place.items():
            outputs[at] = inputs[own]
            if dense[own] is not inputs[own]:
                inputs[own].detach().copy_(dense[own])
        return outputs

    def check(self, dims: Dims, inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        for name, (shape, dtype), tensor in zip(self._names, self.specs(dims)[0], inputs, strict=True):
            if tensor.shape != shape or tensor.dtype != dtype:
                raise Error(f"input {name!r} must be {dtype}{list(shape)}, and is {tensor.dtype}{list(tensor.shape)}")
            if tensor.device != device:
                raise Error(f"input {name!r} is on {tensor.device}, and others are on {device}")

    def _device_of(self, given: Mapping[str, torch.Tensor]) -> torch.device:
        device = next((tensor.device for tensor in given.values()), None)
        if device is None and not self.emulated and not torch.cuda.is_available():
            raise Error('there is no GPU; device="emulator" needs none', "unavailable")
        device = device or (torch.device("cpu") if self.emulated else torch.device("cuda", torch.cuda.current_device()))
        if device.type != ("cpu" if self.emulated else "cuda"):
            wanted = "CPU tensors" if self.emulated else 'CUDA tensors, or CPU tensors with device="emulator"'
            raise Error(f"the inputs are on {device}, and the program takes {wanted}")
        return device


def _overlap(*pair: torch.Tensor) -> bool:
    """Strided tensors do not count, since the kernels get copies of them."""
    starts, ends = _addresses(pair), [tensor.data_ptr() + tensor.nbytes for tensor in pair]
    return all(tensor.is_contiguous() for tensor in pair) and max(starts) < min(ends)


def _addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def _from_bytes(data: bytes, spec: Spec) -> torch.Tensor:
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
    return tensor


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and not tensor.is_neg():
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)
