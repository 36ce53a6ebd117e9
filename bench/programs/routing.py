"""Programs whose data decide what is read: experts, pages, packed documents, samples and segments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from program import F32, Expert, Program, activation, program, size, weight
from torch import Tensor


def route(x: Tensor, router: Tensor, top: int) -> tuple[Tensor, Tensor]:
    scores, chosen = (x.float() @ router.float().T).topk(top, -1)
    return scores.softmax(-1).to(x.dtype), chosen


def gathered_experts(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top: int) -> Tensor:
    share, chosen = route(x, router, top)
    gate, value = torch.einsum("th,teih->tei", x, up[chosen]).chunk(2, -1)
    return (torch.einsum("tei,tehi->teh", F.silu(gate) * value, down[chosen]) * share[..., None]).sum(1)


def grouped_experts(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top: int) -> Tensor:
    share, chosen = route(x, router, top)
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(up), device=x.device), right=True).int()
    gate, value = torch._grouped_mm(x[order // top], up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * value, down.mT, ends)
    return (rows[order.argsort()].view(len(x), top, -1) * share[..., None]).sum(1)


def mixture(tokens: int, fn: Callable[..., Tensor]) -> Program:
    experts, top, hidden, inner = size((128, 8, 2048, 768), (4, 2, 32, 16))
    x, router = activation(tokens, hidden), weight(experts, hidden)
    up, down = weight(experts, 2 * inner, hidden, fan_in=hidden), weight(experts, hidden, inner, fan_in=inner)
    used = len(route(x, router, top)[1].unique())
    others = {"grouped_mm": Expert(lambda x, r, u, d: grouped_experts(x, r, u, d, top), compiled=True)}
    return Program(
        lambda *inputs: fn(*inputs, top),
        (x, router, up, down),
        {} if fn is grouped_experts else others,
        bytes=used * 6 * inner * hidden + 2 * x.nbytes,
        flops=tokens * top * 6 * inner * hidden,
    )


@program
def moe_decode() -> Program:
    return mixture(size(8, 3), gathered_experts)


@program
def moe_prefill() -> Program:
    return mixture(size(4096, 16), grouped_experts)


@program
def paged_decode() -> Program:
    batch, heads, groups, dim, page, pages = size((32, 8, 4, 128, 16, 256), (2, 2, 2, 16, 4, 3))

    def fn(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (keys, values))
        visible = torch.arange(page * pages, device=q.device) < lengths[:, None]
        return F.scaled_dot_product_attention(q, k, v, visible[:, None, None])

    pools = [activation(batch * pages, page, heads, dim) for _ in range(2)]
    lengths = torch.linspace(page, page * pages, batch).int()[torch.randperm(batch)]
    table = torch.randperm(batch * pages).view(batch, pages).int()
    return Program(
        fn,
        (activation(batch, heads, groups, dim), *pools, table, lengths),
        bytes=int(lengths.sum()) * heads * dim * 4,
        flops=0,
    )


@program
def packed_attention() -> Program:
    heads, dim, lengths = size((16, 128, [3000, 700, 1900, 92, 2500]), (2, 16, [9, 4, 11]))
    total, counts = sum(lengths), torch.tensor(lengths)

    def fn(q: Tensor, k: Tensor, v: Tensor, document: Tensor) -> Tensor:
        at = torch.arange(total, device=q.device)
        visible = (document[:, None] == document) & (at[:, None] >= at)
        q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, visible)[0].transpose(0, 1)

    def varlen(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Any:
        return torch.ops.aten._flash_attention_forward(
            q, k, v, starts, starts, max(lengths), max(lengths), 0.0, True, False
        )[0]

    starts = F.pad(counts.cumsum(0), (1, 0)).int()
    inputs = (*(activation(total, heads, dim) for _ in range(3)), torch.repeat_interleave(counts).int())
    return Program(
        fn,
        inputs,
        {"varlen": Expert(varlen, lambda q, k, v, _: (q, k, v, starts))},
        flops=sum(2 * heads * dim * n * n for n in lengths),
    )


@program
def sampling() -> Program:
    batch, vocabulary, top = size((64, 151936, 50), (3, 100, 5))

    def fn(logits: Tensor, noise: Tensor) -> Tensor:
        scores, tokens = (logits / 0.7).topk(top, -1)
        p = scores.softmax(-1)
        p = p.masked_fill(p.cumsum(-1) - p > 0.9, 0)
        return tokens.gather(-1, (p / noise).argmax(-1, keepdim=True))

    return Program(fn, (activation(batch, vocabulary, std=3, dtype=F32), torch.empty(batch, top).exponential_()))


@program
def message_passing() -> Program:
    nodes, edges, width = size((100_000, 1_000_000, 128), (10, 40, 8))

    def fn(x: Tensor, source: Tensor, target: Tensor, strength: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, target, x[source] * strength[:, None])

    source, target = torch.randint(nodes, (2, edges))
    return Program(fn, (activation(nodes, width, dtype=F32), source.clone(), target.sort().values, torch.rand(edges)))
