"""Times what the host does for one call of a small compiled function, through superopt and through Inductor.

    python3 bench/host_time.py

The GPU keeps up with these calls, and no CUDA graph is used.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

CALLS, ROUNDS, WIDTH = 30, 20, 256


def layers(count: int) -> nn.Module:
    blocks = (nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(count))
    return nn.Sequential(*blocks)


def host_us(call: Callable[[Tensor], Tensor], x: Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call(x)
    return (time.perf_counter() - start) * 1e6 / CALLS


def main() -> None:
    torch.set_grad_enabled(False)
    x = torch.randn(16, WIDTH, dtype=torch.bfloat16, device="cuda")
    for name, model in {"a softmax": nn.Softmax(-1), "one layer": layers(1), "twelve layers": layers(12)}.items():
        model.to(x).requires_grad_(False)
        torch.compiler.reset()
        # Two functions, so that neither call has the other's guards to try first.
        ours = torch.compile(lambda x, f=model: f(x), backend="superopt", options={"fallback": False, "tune": False})
        theirs = torch.compile(lambda x, f=model: f(x))
        rounds = [[host_us(call, x) for call in (ours, theirs)] for _ in range(ROUNDS)]
        print("{}: superopt {:.1f} us, Inductor {:.1f} us".format(name, *map(min, zip(*rounds, strict=True))))


if __name__ == "__main__":
    main()
