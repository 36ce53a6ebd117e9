"""What the forward and backward graphs of one captured function share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import MutationType
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload

from .options import LOG, Options

_PURE_NAMESPACES = ("aten", "prims", "superopt")
_PURE_HIGHER_ORDER = (
    "cond",
    "while_loop",
    "scan",
    "associative_scan",
    "flex_attention",
    "flex_attention_backward",
    "run_and_save_rng_state",
    "run_with_rng_state",
)


@dataclass
class Compilation:
    options: Options
    # Each size that the user gave a `max`, and that.
    marks: list[tuple[torch.SymInt, int]]
    # The positions of the arguments that a call overwrites. None if a call does more than can be undone.
    overwritten: list[int] | None = None
    # While a race of the whole function is on: the time to beat.
    rival_us: float | None = None
    has_backward: bool = False
    # What is saved for it, if that is within `max_workspace`.
    saved_bytes: int = 0
    has_kernels: bool = False
    # Whether CUDA graphs can hold its graphs so far.
    can_replay: bool = True
    # Whether it has an unknown operator, which might wait for the GPU. A capture that fails so spoils later calls.
    may_wait: bool = False

    def note_saved(self, size: int) -> None:
        """While AOTAutograd parts the joint graph."""
        self.has_backward, limit = True, self.options.settings.max_workspace
        if limit is not None and size > limit:
            LOG.warning("superopt: the backward pass needs %d saved bytes, beyond max_workspace", size)
        else:
            self.saved_bytes = size

    def find_overwritten(self, arguments: int) -> None:
        """While AOTAutograd compiles the forward graph of a function that takes this many."""
        metadata: Any = TracingContext.get().fw_metadata
        inputs = metadata.input_info
        changes_more = any(
            one.mutation_type == MutationType.MUTATED_OUT_GRAPH or one.mutates_metadata for one in inputs
        )
        if len(inputs) == arguments and not changes_more:
            self.overwritten = [at for at, one in enumerate(inputs) if one.mutates_data]


def is_pure(module: fx.GraphModule) -> bool:
    """Others' operators may count their calls, and ranks must all run a collective equally often."""
    graphs = (one.graph for one in module.modules() if isinstance(one, fx.GraphModule))
    targets = {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}
    return all(
        (not isinstance(target, OpOverload) or target.namespace in _PURE_NAMESPACES)
        and (not isinstance(target, HigherOrderOperator) or target.name() in _PURE_HIGHER_ORDER)
        for target in targets
    )


def writes(module: fx.GraphModule) -> bool:
    return any(isinstance(node.target, OpOverload) and node.target._schema.is_mutable for node in module.graph.nodes)
