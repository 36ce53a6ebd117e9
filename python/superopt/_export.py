"""From a module to a graph file, by way of `torch.export`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

from ._aten import Node, Unsupported, describe, document, is_bookkeeping, source, translate
from ._aten.nodes import constant, spec_of
from ._error import Error
from ._samples import sample_like


def graph_of(module: torch.nn.Module, example_inputs: Sequence[Any] | torch.Tensor) -> dict[str, Any]:
    examples = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    with torch.no_grad():
        exported = torch.export.export(module, examples).run_decompositions({})
    signature = exported.graph_signature
    given = iter(tree_leaves(examples))
    stored = {**exported.state_dict, **exported.constants}
    changed = [spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    if changed:
        raise Error(f"the module changes {changed[0]}, which a graph file cannot say", "unsupported")

    values: dict[torch.fx.Node, Any] = {}
    declared: dict[Node, dict[str, Any]] = {}
    placeholders = zip(exported.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    for placeholder, spec in sorted(placeholders, key=lambda pair: pair[1].kind != InputKind.USER_INPUT):
        value = next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target or ""]
        name = spec.target or placeholder.name
        try:
            if spec.kind == InputKind.CONSTANT_TENSOR and (small := constant(value)):
                value = small
            elif isinstance(value, torch.Tensor) and (placeholder.users or spec.kind == InputKind.USER_INPUT):
                frozen = spec.kind == InputKind.PARAMETER and not value.requires_grad
                fields = {"name": name, **({"constant": True} if frozen else {}), **sample_like(value)}
                value = source(spec_of(value)).usable()
                declared[value] = fields
        except Unsupported as cause:
            raise Error(f"input {name!r}: {cause}", "unsupported") from None
        values[placeholder] = value

    problems: dict[str, None] = {}
    for node in exported.graph.nodes:
        if node.op in ("placeholder", "output") or is_bookkeeping(node):
            continue
        try:
            operands = torch.fx.map_arg((node.args, node.kwargs), lambda operand: values.get(operand, operand))
            values[node] = translate(node, *operands)
        except Unsupported as cause:
            problems[f"{describe(node)} ({cause})"] = None
            values[node] = torch.fx.node.map_aggregate(node.meta.get("val"), _stand_in)
    outputs = [values[node] for node in exported.graph.output_node().args[0] if isinstance(node, torch.fx.Node)]
    problems |= {output.flaw: None for output in outputs if isinstance(output, Node) and output.flaw}
    if problems:
        raise Error("a graph file cannot hold " + ", ".join(problems), "unsupported")
    return document(type(module).__name__, declared, [output for output in outputs if isinstance(output, Node)], {})


def _stand_in(value: Any) -> Any:
    """In place of an unsupported operator's result, so that the others are found too."""
    try:
        return source(spec_of(value)) if isinstance(value, torch.Tensor) else value
    except Unsupported:
        return None
