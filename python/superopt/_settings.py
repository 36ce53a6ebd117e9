"""The options of a search, checked."""

import re
from dataclasses import dataclass, replace

from ._error import Error


@dataclass(frozen=True)
class Settings:
    device: str = "cuda"
    target: str | None = None
    budget: float | None = None
    tune: bool = True
    seed: int = 0
    numerics: str = "stable"
    cache: bool = True
    max_workspace: int | None = None
    freeze: bool = False
    # A cached search serves whatever the inputs' `sample` entries say.
    any_samples: bool = False
    # The kernel just before a call may have written a `constant` input.
    wait_first: bool = False
    # The time of the code that would run instead. Kernels predicted to take ten times as long are not timed or proved.
    rival_us: float | None = None

    def __post_init__(self) -> None:
        budget_fits = self.budget is None or isinstance(self.budget, int | float) and self.budget >= 0
        room_fits = self.max_workspace is None or type(self.max_workspace) is int and 0 <= self.max_workspace < 2**64
        rules = {
            "device": (re.fullmatch(r"emulator|cuda(:\d{1,4})?", self.device), '"cuda", "cuda:N" or "emulator"'),
            "target": (self.target in (None, "sm_80", "sm_86", "sm_90a"), '"sm_80", "sm_86" or "sm_90a"'),
            "budget": (budget_fits, "a number of seconds, 0 or more"),
            "tune": (isinstance(self.tune, bool), "True or False"),
            "seed": (isinstance(self.seed, int) and 0 <= self.seed < 2**64, "a whole number of 64 bits, 0 or more"),
            "numerics": (self.numerics in ("stable", "strict"), '"stable" or "strict"'),
            "max_workspace": (room_fits, "a whole number of bytes, 0 or more"),
            "freeze": (isinstance(self.freeze, bool), "True or False"),
            "cache": (isinstance(self.cache, bool), "True or False"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise Error(f"{name} must be {wanted}, and is {getattr(self, name)!r}")

    def on(self, device: object) -> "Settings":
        """For kernels that run on this device of PyTorch's."""
        return replace(self, tune=False) if self.emulated else replace(self, device=str(device))

    @property
    def emulated(self) -> bool:
        return self.device == "emulator"

    @property
    def ordinal(self) -> int:
        return int(self.device.partition(":")[2] or 0)
