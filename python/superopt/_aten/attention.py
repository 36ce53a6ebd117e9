"""Rules for PyTorch's fused attention operators and their gradients, which dissolve into products and a softmax.

As in PyTorch's kernels, only the factors of products and the results have 16 bits.
"""

import math
from functools import partial
from typing import Any

import torch

from .layout import repeated, sliced
from .nodes import Node, Spec, Unsupported, cast, narrowed, positions, reduced, reshape, transposed, where, wide_product
from .translate import rule


def _constant(node: Any) -> Any:
    while isinstance(node, Node) and node.op == "broadcast":
        node = node.inputs[0]
    return node.attributes["value"] if isinstance(node, Node) and node.op == "literal" else node


def _unexpanded(mask: Node) -> Node:
    return mask.under("broadcast") or mask


def _as_condition(mask: Node) -> Node | None:
    """The boolean mask that PyTorch has turned into this sum of zeros and -inf."""
    mask = _unexpanded(mask)
    if mask.dtype == torch.bool:
        return mask
    is_converted = mask.op == "where" and [_constant(branch) for branch in mask.inputs[1:]] == [0, -math.inf]
    condition = mask.under("where") if is_converted else None
    return _unexpanded(condition) if condition and condition.dtype == torch.bool else None


class _Attention:
    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        space, _, own = name.rpartition(".")
        parameters = getattr(getattr(torch.ops, space or "aten"), own).default._schema.arguments
        self.given = given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        self.q, self.k, self.v = given["query"], given["key"], given["value"]
        self.scale = self.q.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
        self.mask: Node | None = given.get("attn_mask") or given.get("attn_bias")
        self.causal = bool(given.get("is_causal"))
        rows, keys = self.q.shape[-2], self.k.shape[-2]
        if given.get("dropout_p") or given.get("return_debug_mask"):
            raise Unsupported("it draws random numbers")
        if keys == 0 or self.causal and rows != keys and "flash" in name and "cpu" not in name:
            raise Unsupported("it has no keys, or a causal mask that is aligned to the last key")

        scores = wide_product(self.q, transposed(self.for_each_head(self.k))) * self.scale
        shape = [rows, keys]
        visible = Node("ge", positions(shape, 0), positions(shape, 1)) if self.causal else None
        # Rows that see no key. The mask alone tells, which keeps the test out of the softmax's loop.
        self.blind: Node | None = None
        if self.mask and (condition := _as_condition(self.mask)):
            visible = Node("and", visible, condition) if visible else condition
            # By the first key that a row sees, which a loop over the keys may want to know anyway.
            nowhere = torch.iinfo(torch.int64).max
            self.blind = Node("eq", reduced("min", where(visible, positions(shape, 1), nowhere)), nowhere)
        elif self.mask:
            scores += cast(self.mask, torch.float32)
            self.blind = Node(
                "eq", reduced("max", where(visible, self.mask, -math.inf) if visible else self.mask), -math.inf
            )
        self.scores = where(visible, scores, -math.inf) if visible else scores

    def group(self, x: Node) -> int:
        """How many query heads share each head of `x`."""
        return self.q.shape[-3] // x.shape[-3] if min(len(self.q.shape), len(x.shape)) > 2 and x.shape[-3] else 1

    def for_each_head(self, x: Node) -> Node:
        return repeated(x, -3, self.group(x), each=True) if self.group(x) > 1 else x

    def sighted(self, x: Node) -> Node:
        return where(self.blind, 0, x) if self.blind else x

    def dropped(self, x: Node) -> Node:
        """After dropout, if there is any."""
        return x * where(self.given["kept"], self.given["gain"], 0.0) if "kept" in self.given else x

    def output(self) -> Node:
        weights = narrowed(self.dropped(Node("softmax", self.scores)), self.q.dtype)
        return self.sighted(weights @ self.for_each_head(self.v))

    def log_sum_exp(self, out: Spec) -> Node:
        """In the form that the operator's own gradient reads: some pad the rows, and some add an axis."""
        rows = self.q.shape[:-1]
        sums = reshape(self.sighted(reduced("logsumexp", self.scores)), rows)
        if len(out.shape) == len(rows) and out.shape[-1] > rows[-1]:
            return Node("pad", sums, pads=[[0, 0]] * (len(rows) - 1) + [[0, out.shape[-1] - rows[-1]]], value=math.inf)
        return reshape(sums, out.shape)

    def gradients(self, upstream: Node, output: Node, log_sums: Node) -> list[Node]:
        """The sums are those given: where the keys come in parts, as in ring attention, they cover all the parts."""
        rows = self.q.shape[:-1]
        log_sums = reshape(sliced(log_sums, len(rows) - 1, 0, rows[-1]), [*rows, 1])
        shape, dtype = [*self.q.shape[:-1], self.k.shape[-2]], self.q.dtype
        weights = narrowed(self.sighted(Node("exp", self.scores - log_sums)), dtype).having(shape, dtype)
        # These two nearly cancel in a row that one key dominates.
        of_weights = self.dropped(wide_product(upstream, transposed(self.for_each_head(self.v))))
        expected = reduced("sum", cast(upstream, torch.float32) * cast(output, torch.float32))
        of_scores = narrowed(weights * (of_weights - expected), dtype).having(shape, dtype)
        of_q = narrowed(wide_product(of_scores, self.for_each_head(self.k)) * self.scale, dtype)
        of_k = self.over_group(narrowed(wide_product(transposed(of_scores), self.q) * self.scale, dtype), self.k)
        used = narrowed(self.dropped(weights), dtype).having(shape, dtype) if "kept" in self.given else weights
        return [of_q, of_k, self.over_group(transposed(used) @ upstream, self.v), of_scores]

    def over_group(self, gradient: Node, x: Node) -> Node:
        if self.group(x) == 1:
            return gradient
        return reduced("sum", reshape(gradient, [*x.shape[:-2], self.group(x), *x.shape[-2:]]), [-3], keepdims=False)


@rule("scaled_dot_product_attention superopt.attention")
def _whole(out: Spec, *args: Any, **kwargs: Any) -> Node:
    return _Attention("scaled_dot_product_attention", args, kwargs).output()


def _forward(name: str, out: list[Spec], *args: Any, **kwargs: Any) -> list[Node | None]:
    """Seeds and the like, which nothing reads without dropout, are `None`."""
    attention = _Attention(name, args, kwargs)
    wanted = out[1] and 0 not in out[1].shape and attention.given.get("compute_log_sumexp", True)
    return [attention.output(), attention.log_sum_exp(out[1]) if wanted else None, *[None] * (len(out) - 2)]


def _backward(name: str, out: list[Spec], *args: Any, **kwargs: Any) -> list[Node]:
    attention = _Attention(name, args, kwargs)
    return attention.gradients(args[0], attention.given["out"], attention.given["logsumexp"])[: len(out)]


_KINDS = "flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"
for _name in (*(f"_scaled_dot_product_{kind}" for kind in _KINDS), "superopt.dropout_attention"):
    rule(_name)(partial(_forward, _name))
    rule(f"{_name}_backward")(partial(_backward, f"{_name}_backward"))
