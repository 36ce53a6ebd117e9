"""Rules for products."""

from .nodes import Node, Number, Spec, Unsupported, narrowed, reshape, transposed, wide_product
from .promotion import scaled
from .translate import rule


def floats(x: Node) -> Node:
    if not x.dtype.is_floating_point:
        raise Unsupported("it multiplies integers")
    return x


def _unflattened(x: Node, kept: int) -> Node:
    """The tensor from before PyTorch merged all but its last `kept` axes: fusion follows axes more easily unmerged."""
    inner = x.under("reshape")
    return inner if inner and len(inner.shape) > kept and inner.shape[-kept:] == x.shape[-kept:] else x


@rule("matmul mv dot")
def _matmul(out: Spec, a: Node, b: Node) -> Node:
    return floats(a) @ b


@rule("linear")
def _linear(out: Spec, x: Node, weight: Node, bias: Node | None = None) -> Node:
    return Node("linear", floats(x), weight, *([bias] if bias else []))


@rule("_int_mm")
def _int_mm(out: Spec, a: Node, b: Node) -> Node:
    return a @ b


@rule("mm.default")
def _mm(out: Spec, a: Node, b: Node, bias: Node | None = None) -> Node:
    rows = _unflattened(a, 1)
    return reshape(_linear(out, rows, transposed(b), bias).having([*rows.shape[:-1], b.shape[1]], out.dtype), out.shape)


def _batches(a: Node, b: Node) -> tuple[Node, Node]:
    left, right = _unflattened(a, 2), _unflattened(b, 2)
    return (left, right) if left.shape[:-2] == right.shape[:-2] else (a, b)


@rule("bmm.default")
def _bmm(out: Spec, a: Node, b: Node) -> Node:
    left, right = _batches(a, b)
    return reshape(_matmul(out, left, right).having([*left.shape[:-1], b.shape[2]], out.dtype), out.shape)


@rule("addmm.default baddbmm.default")
def _addmm(out: Spec, bias: Node, a: Node, b: Node, beta: Number = 1, alpha: Number = 1) -> Node:
    if (beta, alpha, len(bias.shape), len(a.shape)) == (1, 1, 1, 2):
        return _mm(out, a, b, bias)
    left, right = (_unflattened(a, 1), b) if len(a.shape) == 2 else _batches(a, b)
    product = reshape(wide_product(floats(left), right), out.shape)
    product = product if alpha == 1 else product * alpha
    return narrowed(product if beta == 0 else product + scaled(bias, beta, out.dtype), out.dtype)
