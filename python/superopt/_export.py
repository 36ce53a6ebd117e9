"""From a module to a graph file, by way of `torch.export`."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

from ._aten import Node, Unsupported, describe, document, has_rule, is_bookkeeping, source, translate
from ._aten.nodes import constant, spec_of, specs_of, type_name
from ._error import Error
from ._samples import sample_like


def graph_of(module: torch.nn.Module, examples: Sequence[Any] | Mapping[str, Any] | torch.Tensor) -> dict[str, Any]:
    examples = [examples] if isinstance(examples, torch.Tensor) else examples
    args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    with torch.no_grad():
        exported = torch.export.export(module, args, kwargs).run_decompositions(_composites())
    signature = exported.graph_signature
    given = iter(tree_leaves((args, kwargs)))
    stored = {**exported.state_dict, **exported.constants}
    changed = {spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT}

    values: dict[torch.fx.Node, Any] = {}
    declared: dict[Node, dict[str, Any]] = {}
    placeholders = zip(exported.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    for placeholder, spec in sorted(placeholders, key=lambda pair: pair[1].kind != InputKind.USER_INPUT):
        value = next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target or ""]
        name = spec.target or placeholder.name
        try:
            if spec.kind == InputKind.CONSTANT_TENSOR and name not in changed and (small := constant(value)):
                value = small
            elif spec.kind == InputKind.CONSTANT_TENSOR and not _has(module, name):
                # It was made while tracing, so no caller could pass it.
                value = Node("literal", value=value.tolist(), dtype=type_name(value.dtype)).having(*spec_of(value))
            elif isinstance(value, torch.Tensor) and (
                placeholder.users or name in changed or spec.kind == InputKind.USER_INPUT
            ):
                frozen = spec.kind == InputKind.PARAMETER and not value.requires_grad and name not in changed
                fields = {"name": name, **({"constant": True} if frozen else {}), **sample_like(value)}
                value = source(spec_of(value)).usable()
                declared[value] = fields
        except Unsupported as cause:
            raise Error(f"input {name!r}: {cause}", "unsupported") from None
        values[placeholder] = value

    problems: dict[str, None] = {}
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(str(node.target))(exported.graph_module)
        if node.op in ("placeholder", "get_attr", "output") or is_bookkeeping(node):
            continue
        try:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda operand: values.get(operand, operand))
            values[node] = translate(node, args, kwargs, specs_of(node.meta.get("val")))
        except Unsupported as cause:
            problems[f"{describe(node)} ({cause})"] = None
            values[node] = torch.fx.node.map_aggregate(node.meta.get("val"), _stand_in)
    returned = zip(signature.output_specs, exported.graph.output_node().args[0], strict=True)
    results = [(spec.target, values[node]) for spec, node in returned if isinstance(values.get(node), Node)]
    problems |= {result.flaw: None for _, result in results if result.flaw}
    if problems:
        raise Error("a graph file cannot hold " + ", ".join(problems), "unsupported")
    homes = {fields["name"]: node for node, fields in declared.items()}
    updates = {homes[target]: result for target, result in results if target}
    return document(type(module).__name__, declared, [result for target, result in results if not target], updates)


@functools.cache
def _composites() -> dict[Any, Any]:
    """Autograd takes these apart before the back end sees them, so the rules are written for their parts."""
    table = torch.export.default_decompositions()
    return {op: function for op, function in table.items() if op._can_decompose() and not has_rule(op)}


def _has(module: torch.nn.Module, path: str) -> bool:
    try:
        return operator.attrgetter(path)(module) is not None
    except AttributeError:
        return False


def _stand_in(value: Any) -> Any:
    """In place of an unsupported operator's result, so that the others are found too."""
    try:
        return source(spec_of(value)) if isinstance(value, torch.Tensor) else value
    except Unsupported:
        return None
