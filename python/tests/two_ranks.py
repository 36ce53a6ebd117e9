"""Trains under DDP and FSDP2 in two processes, in the emulator and eagerly, and fails unless the two agree."""

import logging
import logging.handlers
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

OPTIONS = {"device": "emulator", "fallback": False, "tune": False}
Wrap = Callable[[Any], Any]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.linear(x).tanh()


class Model(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self[1](self[0](x))


def replicated(model: nn.Sequential, wrap: Wrap) -> Any:
    # Buckets this small make Dynamo cut the graph.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 100
    return wrap(DistributedDataParallel(model, bucket_cap_mb=1e-4))


def sharded(model: nn.Sequential, wrap: Wrap) -> Any:
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        fully_shard(block, mesh=mesh)
    return wrap(fully_shard(model, mesh=mesh))


def trained(spread: Callable[[nn.Sequential, Wrap], Any], wrap: Wrap) -> list[torch.Tensor]:
    """The gradients and weights after each step."""
    torch.manual_seed(0)
    model = spread(Model(Block(), Block()), wrap)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, foreach=True), []
    step = wrap(optimizer.step)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(4, 6)).square().mean().backward()
        step()
        tensors = (tensor for one in model.parameters() for tensor in (one.grad, one.detach()))
        seen += [one.full_tensor() if isinstance(one, DTensor) else one.clone() for one in tensors]
    return seen


def compare(rank: int, store: Path) -> None:
    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=5), world_size=2, rank=rank)
    log, records = logging.getLogger("superopt"), logging.handlers.BufferingHandler(1000)
    log.setLevel(logging.INFO)
    log.addHandler(records)
    for spread in (replicated, sharded):
        records.flush()
        ours = trained(spread, lambda one: torch.compile(one, backend="superopt", options=OPTIONS))
        assert_close(ours, trained(spread, lambda one: one))
        assert any("backward graph\n  region 1" in record.getMessage() for record in records.buffer)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(compare, (Path(folder, "store"),), nprocs=2)
    print("DDP and FSDP2 agree with eager PyTorch")
