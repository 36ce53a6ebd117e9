"""What a benchmark program is: PyTorch code as its users write it, its inputs, and how an expert would run it."""

import importlib.util
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
SMALL = False
T = TypeVar("T")
Function = Callable[..., Any]
Builder = Callable[[], "Program"]
BUILDERS: dict[str, tuple[str, Builder]] = {}


@dataclass
class Expert:
    """Another way to the same result. `prepare` converts the inputs beforehand, and is not timed.

    One that is not `capturable` in a CUDA graph is timed by the wall clock.
    """

    fn: Function
    prepare: Function = lambda *inputs: inputs
    compiled: bool = False
    capturable: bool = True


@dataclass
class Program:
    """With `train`, a call also gives the gradients of whatever requires them.

    `bytes` and `flops` are the least work, where that is less than the inputs' sizes and the code suggest.
    """

    fn: Function
    inputs: tuple[Any, ...]
    experts: dict[str, Expert] = field(default_factory=dict)
    train: bool = False
    bytes: int | None = None
    flops: int | None = None
    tflops: int = 800


def program(build: Builder) -> Builder:
    BUILDERS[build.__name__] = Path(build.__code__.co_filename).stem, build
    return build


def size(real: T, small: T) -> T:
    """The small sizes suit the emulator."""
    return small if SMALL else real


def activation(*shape: int, std: float = 1.0, dtype: torch.dtype = BF16) -> Tensor:
    return (torch.randn(shape) * std).to(dtype)


def frozen(tensor: Tensor) -> Tensor:
    return torch.nn.Parameter(tensor, requires_grad=False)


def weight(*shape: int, fan_in: int | None = None, dtype: torch.dtype = BF16) -> Tensor:
    return frozen(activation(*shape, std=(fan_in or math.prod(shape[1:])) ** -0.5, dtype=dtype))


def vector(length: int, mean: float = 0.0, dtype: torch.dtype = BF16) -> Tensor:
    return frozen((mean + 0.1 * torch.randn(length)).to(dtype))


def channels_last(tensor: Tensor) -> Tensor:
    moved = tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1)
    return frozen(moved) if isinstance(tensor, torch.nn.Parameter) else moved


def load(path: Path) -> None:
    """Registers a file's programs. One in KernelBench's form is a single program: in bf16, for inference."""
    spec = importlib.util.spec_from_file_location(f"programs_{path.parent.name}_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ValueError(f"{path} is not a Python file")
    execute = spec.loader.exec_module
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if "def get_init_inputs" not in path.read_text():
        execute(module)
        return

    def build() -> Program:
        execute(module)
        model = module.Model(*module.get_init_inputs()).to(BF16).eval().requires_grad_(False)
        narrow = (t.to(BF16) if torch.is_tensor(t) and t.is_floating_point() else t for t in module.get_inputs())
        return Program(model, tuple(narrow))

    BUILDERS[f"{path.parent.name}/{path.stem.split('_')[0]}"] = path.parent.name, build
