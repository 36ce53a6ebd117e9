"""Brings operands to the type in which PyTorch computes.

A graph file promotes as PyTorch does, but it knows no default type other than f32, and it takes a run-time size for a
tensor of i64, where PyTorch sees a Python number.
"""

from typing import Any

import sympy
import torch

from .nodes import Node, Operand, cast, narrowed, wrapped


def common_type(a: Operand, b: Operand) -> torch.dtype:
    def stand_in(x: Operand) -> Any:
        if isinstance(x, Node):
            return torch.empty([1] if x.shape else [], dtype=x.dtype, device="meta")
        return 0 if isinstance(x, sympy.Expr) else x

    dtype = torch.result_type(stand_in(a), stand_in(b))
    # Where i8 meets u8.
    return torch.int32 if dtype == torch.int16 else dtype


def _has_floats(*operands: Operand) -> bool:
    return any(isinstance(x, Node) and x.dtype.is_floating_point for x in operands)


def promoted(dtype: torch.dtype, *operands: Operand) -> list[Operand]:
    """Operands that meet in `dtype`. Floats stay as they are, since a cast would round what may stay wide."""
    if not any(isinstance(x, Node) for x in operands):
        return [cast(x, dtype) for x in operands]
    if not dtype.is_floating_point:
        return [cast(x, dtype) if isinstance(x, Node | sympy.Expr) else wrapped(x, dtype) for x in operands]
    if _has_floats(*operands):
        return list(operands)
    return [cast(x, dtype) if isinstance(x, Node) else x for x in operands]


def working_type(dtype: torch.dtype) -> torch.dtype:
    """That of the steps inside one operator."""
    return torch.float32 if dtype.is_floating_point else dtype


def arithmetic(op: str, dtype: torch.dtype, a: Operand, b: Operand) -> Node:
    operands = promoted(dtype, a, b)
    follows_from_operands = _has_floats(a, b) and not any(isinstance(x, sympy.Expr) for x in (a, b))
    if dtype == working_type(dtype) or follows_from_operands:
        return Node(op, *operands)
    # As in PyTorch, a number or a size keeps its 32 bits, and only the result is rounded.
    return narrowed(Node(op, *(cast(x, torch.float32) for x in operands)), dtype)


def scaled(x: Operand, factor: Operand, dtype: torch.dtype) -> Node:
    """In the working type of `dtype`."""
    wide = cast(x, working_type(dtype))
    return wide if factor == 1 else arithmetic("mul", wide.dtype, wide, factor).having(wide.shape, wide.dtype)
