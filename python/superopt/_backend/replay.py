"""`mode="reduce-overhead"`: a graph's launches are recorded and replayed by Inductor's trees of CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.cudagraphs import find_input_mutations, get_device_node_mapping, get_stack_traces
from torch._inductor import config, cudagraph_trees
from torch._inductor.compile_fx import cudagraphify, get_static_input_idxs
from torch._inductor.cudagraph_utils import check_multiple_devices_or_any_cpu_nodes, get_placeholder_info
from torch._inductor.utils import count_tangents, get_first_incompatible_cudagraph_node

Boxed = Callable[[list[Any]], Any]


def obstacle(module: fx.GraphModule) -> str | None:
    """Why a CUDA graph cannot hold it."""
    if node := get_first_incompatible_cudagraph_node(module):
        return f"{node.target} cannot be recorded"
    return check_multiple_devices_or_any_cpu_nodes(get_device_node_mapping(module))


def replayed(run: Boxed, module: fx.GraphModule, is_backward: bool, is_inference: bool) -> Boxed:
    """While AOTAutograd compiles `module`, which `run` computes."""
    return cudagraphify(
        run,
        range(count_tangents(module)) if is_backward else get_static_input_idxs(0),
        device_index=next(device for device in get_device_node_mapping(module) if device.type == "cuda").index,
        stack_traces=get_stack_traces(module),
        is_backward=is_backward,
        is_inference=is_inference,
        placeholders=get_placeholder_info(module.graph),
        mutated_input_idxs=tuple(find_input_mutations(module.graph)),
    )


def note_backward(module: fx.GraphModule) -> None:
    """A backward pass that is not replayed must still release what its forward pass saved."""
    for device in get_device_node_mapping(module):
        if device.type == "cuda" and (manager := cudagraph_trees.get_manager(device.index, False)):
            manager.set_to_running_backward()


def suspended(device: torch.device) -> AbstractContextManager[Any]:
    """Within, nothing is recorded or replayed, by Inductor either."""
    # Inductor's backward passes take it for granted.
    cudagraph_trees.get_manager(device.index)
    suspension: AbstractContextManager[Any] = config.patch({"triton.cudagraph_capture_sizes": ()})
    return suspension
