"""Rules for operators on single elements."""

import math
from functools import partial
from typing import Any

import torch

from .nodes import Node, Number, Operand, Spec, Unsupported, broadcast, cast, narrowed, where
from .promotion import arithmetic, common_type, promoted, scaled
from .translate import rule


def _unary(op: str, out: Spec, x: Node) -> Node:
    if out.dtype == torch.bool and op != "not":
        raise Unsupported("it does arithmetic on truth values")
    return Node(op, cast(x, out.dtype))


def _binary(op: str, out: Spec, a: Operand, b: Operand) -> Node:
    if out.dtype == torch.bool and op not in ("mul", "maximum", "minimum", "and", "or"):
        raise Unsupported("it does arithmetic on truth values")
    return arithmetic(op, out.dtype, a, b)


def _comparison(op: str, out: Spec, a: Operand, b: Operand) -> Node:
    return Node(op, *promoted(common_type(a, b), a, b))


def _logical(op: str, out: Spec, *operands: Node) -> Node:
    return Node(op, *(cast(x, torch.bool) for x in operands))


for _name in "neg abs exp expm1 log log1p sqrt rsqrt tanh sigmoid erf sin cos floor round relu silu".split():
    rule(_name)(partial(_unary, _name))
for _name in "mul pow maximum minimum".split():
    rule(_name)(partial(_binary, _name))
for _name in "eq ne lt le gt ge".split():
    rule(_name)(partial(_comparison, _name))
for _op, _names in {
    "floor_div": "floor_divide",
    "maximum": "max.other clamp_min",
    "minimum": "min.other clamp_max",
    "and": "bitwise_and __and__",
    "or": "bitwise_or __or__",
    "shl": "bitwise_left_shift __lshift__",
    "shr": "bitwise_right_shift __rshift__",
}.items():
    rule(_names)(partial(_binary, _op))
rule("bitwise_not")(partial(_unary, "not"))
for _op, _name in {"and": "logical_and", "or": "logical_or", "ne": "logical_xor", "not": "logical_not"}.items():
    rule(_name)(partial(_logical, _op))


def _sum(op: str, out: Spec, a: Operand, b: Operand, alpha: Number = 1) -> Node:
    if alpha == 1:
        return arithmetic(op, out.dtype, a, b)
    term = scaled(b, alpha, out.dtype)
    return narrowed(Node(op, cast(a, term.dtype), term), out.dtype)


rule("add")(partial(_sum, "add"))
rule("sub")(partial(_sum, "sub"))


@rule("rsub")
def _rsub(out: Spec, a: Operand, b: Operand, alpha: Number = 1) -> Node:
    return _sum("sub", out, b, a, alpha)


@rule("div true_divide")
def _div(out: Spec, a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode != "trunc":
        return _binary("floor_div" if rounding_mode else "div", out, a, b)
    if out.dtype.is_floating_point and isinstance(b, Node):
        return _trunc(out, arithmetic("div", out.dtype, a, b).having(*out))
    if out.dtype.is_floating_point:
        # PyTorch rounds the quotient to 16 bits first only if the divisor is a tensor.
        return narrowed(_trunc(out, cast(a, torch.float32) / b), out.dtype)
    a, b = promoted(out.dtype, a, b)
    rounded_down = Node("and", Node("ne", Node("mod", a, b), 0), Node("ne", Node("lt", a, 0), Node("lt", b, 0)))
    return Node("floor_div", a, b) + rounded_down


@rule("remainder")
def _remainder(out: Spec, a: Operand, b: Operand) -> Node:
    """Unlike other arithmetic, it rounds a number to the result's type."""
    return Node("mod", cast(a, out.dtype), cast(b, out.dtype))


@rule("ceil")
def _ceil(out: Spec, x: Node) -> Node:
    return Node("neg", Node("floor", Node("neg", x)))


@rule("trunc")
def _trunc(out: Spec, x: Node) -> Node:
    return where(Node("lt", x, 0), _ceil(out, x), Node("floor", x))


@rule("sign sgn")
def _sign(out: Spec, x: Node) -> Node:
    return x if x.dtype == torch.bool else cast(Node("gt", x, 0), out.dtype) - cast(Node("lt", x, 0), out.dtype)


@rule("bitwise_xor __xor__")
def _xor(out: Spec, a: Operand, b: Operand) -> Node:
    a, b = promoted(out.dtype, a, b)
    return Node("and", Node("or", a, b), Node("not", Node("and", a, b)))


@rule("reciprocal")
def _reciprocal(out: Spec, x: Node) -> Node:
    # As a batch norm decomposes. A product's threads would each take the two slow steps for every channel.
    if out.dtype == torch.float32 and (square := x.under("sqrt")) and square.dtype == out.dtype:
        return Node("rsqrt", square)
    return Node("div", 1.0, cast(x, out.dtype))


@rule("exp2")
def _exp2(out: Spec, x: Node) -> Node:
    return Node("pow", 2.0, cast(x, out.dtype))


def _logarithm(base: int, out: Spec, x: Node) -> Node:
    """The nearest whole exponent plus a small rest, so that a power of the base gives just its exponent."""
    wide, most = cast(x, torch.float32), int(-math.log(torch.finfo(torch.float32).tiny, base))
    whole = Node("minimum", Node("maximum", Node("round", Node("log", wide) / math.log(base)), -most), most)
    return narrowed(whole + Node("log", wide / Node("pow", float(base), whole)) / math.log(base), out.dtype)


rule("log2")(partial(_logarithm, 2))
rule("log10")(partial(_logarithm, 10))


@rule("isnan")
def _isnan(out: Spec, x: Node) -> Node:
    return Node("ne", x, x)


@rule("gelu")
def _gelu(out: Spec, x: Node, approximate: str = "none") -> Node:
    return Node("gelu", x, approximate=approximate)


@rule("softplus")
def _softplus(out: Spec, x: Node, beta: Number = 1, threshold: Number = 20) -> Node:
    if threshold != 20:
        raise Unsupported("its threshold is not 20")
    return (
        Node("softplus", x) if beta == 1 else narrowed(Node("softplus", scaled(x, beta, out.dtype)) / beta, out.dtype)
    )


@rule("clamp")
def _clamp(out: Spec, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = cast(x, out.dtype)
    x = x if min is None else Node("maximum", x, cast(min, out.dtype))
    return x if max is None else Node("minimum", x, cast(max, out.dtype))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(out: Spec, condition: Node, then: Operand, otherwise: Operand) -> Node:
    return where(condition, *promoted(out.dtype, then, otherwise))


@rule("masked_fill")
def _masked_fill(out: Spec, x: Node, mask: Node, value: Operand) -> Node:
    return where(mask, cast(value, out.dtype), x)


@rule("_to_copy to.dtype prims.convert_element_type prims.device_put")
def _convert(out: Spec, x: Node, *arguments: Any, **options: Any) -> Node:
    return cast(x, out.dtype)


@rule("copy fill")
def _copy(out: Spec, old: Node, new: Operand, non_blocking: bool = False) -> Node:
    return broadcast(cast(new, out.dtype), out.shape)
