"""The `torch.compile` back end: superopt's kernels where they win, and Inductor's everywhere else."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._functorch.partitioners import default_partition
from torch.utils._pytree import tree_leaves

from . import random, saving
from .attention import attention_kept_whole
from .compilation import Compilation, is_pure, writes
from .contest import Contest
from .dropout import attention_dropout_taken
from .graph import Graph
from .options import LOG, Options, parse
from .padding import PADDINGS
from .sizes import marked

Function = Callable[..., Any]


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Function:
    chosen = parse(options or {}, mode)
    compilation = Compilation(chosen, marked(graph, example_inputs))
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    gpus = [device for device in devices if device.type == chosen.device_type]
    if chosen.races and devices and not gpus:
        hint = '; options={"device": "emulator"} takes CPU tensors' * (torch.device("cpu") in devices)
        LOG.warning("superopt: a graph is left to PyTorch: it runs on %s%s", ", ".join(map(str, devices)), hint)
        return _theirs(graph, example_inputs, chosen) or graph.forward
    is_plain = all(map(_is_plain, example_inputs)) and len(gpus) == 1
    # DDP's bookkeeping of its buckets allows only one tracing.
    is_training = torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in example_inputs)
    if chosen.races and is_training and not is_plain:
        return _unraced(graph, example_inputs, chosen) or _ours(graph, example_inputs, compilation)
    # Ours comes first, since Inductor changes the graph.
    ours = _ours(graph, example_inputs, compilation)
    if not chosen.races:
        return ours
    if is_plain and compilation.overwritten is not None:
        theirs = _theirs(graph, example_inputs, chosen)
        return Contest(ours, theirs, compilation, example_inputs, gpus[0]) if theirs else ours
    if compilation.has_backward:
        return _unraced(graph, example_inputs, chosen) or ours
    LOG.info("superopt: a graph's calls cannot be repeated, so only its regions race")
    return ours


def _unraced(graph: fx.GraphModule, examples: Sequence[Any], options: Options) -> Function | None:
    """Regions alone cannot tell which is faster in training, where the two save different tensors."""
    LOG.warning("superopt: a graph that trains is left to PyTorch, since its calls cannot be repeated for a race")
    return _theirs(graph, examples, options)


def _ours(graph: fx.GraphModule, examples: Sequence[Any], compilation: Compilation) -> Function:
    backwards: list[fx.GraphModule] = []

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        random.merge_seeds(joint)
        compilation.note_saved(saving.repeat_in_backward(joint, compilation.options.settings.max_workspace))
        halves = default_partition(joint, *args, **kwargs)
        backwards.append(halves[1])
        return halves

    def forward(module: fx.GraphModule, _: Any) -> Graph:
        if not backwards:
            random.merge_seeds(module)
        if all(map(is_pure, (module, *backwards))) and not any(map(writes, backwards)):
            compilation.find_overwritten(len(examples))
        return Graph(module, "forward" if backwards else "inference", compilation)

    with (
        attention_kept_whole(graph),
        attention_dropout_taken(compilation.options),
        # Regions never write over what was saved, so a backward pass can always run again.
        torch._functorch.config.patch(donated_buffer=False),
    ):
        return aot_autograd(
            fw_compiler=forward,
            bw_compiler=lambda module, _: Graph(module, "backward", compilation),
            partition_fn=partition,
            decompositions=PADDINGS | random.decompositions(compilation.options),
            keep_inference_input_mutations=True,
        )(graph, examples)


def _theirs(graph: fx.GraphModule, examples: Sequence[Any], options: Options) -> Function | None:
    """What plain `torch.compile` gives, if it can."""
    from torch._inductor.compile_fx import compile_fx

    try:
        compiled: Any = compile_fx(graph, examples, config_patches=dict(options.inductor))
    except (RestartAnalysis, SkipFrame):
        raise
    except Exception as cause:
        LOG.warning("superopt: Inductor cannot compile a graph: %s", cause)
        return None
    return compiled  # type: ignore[no-any-return]


def _is_plain(example: Any) -> bool:
    return type(example) in (torch.Tensor, torch.nn.Parameter, torch.SymInt, torch.SymFloat, int, float, bool)
