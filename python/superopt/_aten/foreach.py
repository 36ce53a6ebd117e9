"""The `_foreach` operators of optimizers and gradient clipping: one operator, for each tensor of a list."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten

_PREFIX = "_foreach_"
# Those that differ from the operator of their name, or have none.
_SINGLE: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: aten.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: aten.addcmul(x, a, b, value=value),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, ord=2, dtype=None: aten.linalg_vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: aten.sum(x.to(dtype or x.dtype).abs() ** ord),
    "zero": aten.zeros_like,
}


def is_foreach(op: object) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "aten" and op.__name__.startswith(_PREFIX)


def one_by_one(op: OpOverload, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    name = op.overloadpacket.__name__.removeprefix(_PREFIX)
    single = _SINGLE.get(name) or getattr(aten, name)
    count = next(len(arg) for arg in args if isinstance(arg, Sequence))
    return [single(*(arg[at] if isinstance(arg, Sequence) else arg for arg in args), **kwargs) for at in range(count)]
