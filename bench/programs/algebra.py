"""Scans, and programs whose plain spelling does far more work than they need. Each expert is the rewritten form."""

import torch
import torch.nn.functional as F
from program import F32, Expert, Program, activation, program, size, weight
from torch import Tensor


@program
def running_mean() -> Program:
    rows, length = size((2048, 32768), (3, 200))
    return Program(
        lambda x: x.cumsum(-1) / torch.arange(1, length + 1, device=x.device), (activation(rows, length, dtype=F32),)
    )


@program
def gated_recurrence() -> Program:
    """h[t] = (1 - z[t]) h[t-1] + z[t] v[t], in logarithms."""
    batch, length, width = size((64, 512, 1024), (2, 20, 8))

    def fn(gate: Tensor, value: Tensor) -> Tensor:
        decay = (-F.softplus(gate.float())).cumsum(1)
        return (decay + (value.float() - F.softplus(-gate.float()) - decay).logcumsumexp(1)).exp().to(value.dtype)

    return Program(fn, (activation(batch, length, width), activation(batch, length, width)))


@program
def causal_linear_attention() -> Program:
    batch, heads, length, dim, chunk = size((2, 16, 8192, 64, 128), (1, 2, 32, 16, 8))

    def chunked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.unflatten(2, (-1, chunk)) for t in (q, k, v))
        state = (k.mT @ v).float()
        return (q @ (state.cumsum(2) - state).to(q.dtype) + (q @ k.mT).tril() @ v).flatten(2, 3)

    inputs = tuple(activation(batch, heads, length, dim, std=0.25) for _ in range(3))
    return Program(
        lambda q, k, v: (q @ k.mT).tril() @ v,
        inputs,
        {"chunked": Expert(chunked, compiled=True)},
        flops=4 * batch * heads * length * dim * dim,
    )


@program
def latent_attention() -> Program:
    """One decode step whose keys and values are projections of a cached latent."""
    batch, heads, length, latent, dim = size((16, 32, 4096, 512, 128), (2, 4, 24, 32, 16))

    def fn(q: Tensor, cache: Tensor, wk: Tensor, wv: Tensor) -> Tensor:
        k, v = (torch.einsum("btc,hdc->bhtd", cache, w) for w in (wk, wv))
        return F.scaled_dot_product_attention(q[:, :, None], k, v)[:, :, 0]

    def absorbed(q: Tensor, cache: Tensor, wk: Tensor, wv: Tensor) -> Tensor:
        p = (torch.einsum("bhd,hdc->bhc", q, wk) @ cache.mT * dim**-0.5).softmax(-1)
        return torch.einsum("bhc,hdc->bhd", p @ cache, wv)

    inputs = (
        activation(batch, heads, dim),
        activation(batch, length, latent),
        *(weight(heads, dim, latent, fan_in=latent) for _ in range(2)),
    )
    return Program(fn, inputs, {"absorbed": Expert(absorbed, compiled=True)}, flops=4 * batch * heads * length * latent)


@program
def kronecker_linear() -> Program:
    tokens, side = size((8192, 64), (8, 8))
    factored = Expert(lambda x, a, b: (a @ (x.view(tokens, side, side) @ b.T)).flatten(1), compiled=True)
    return Program(
        lambda x, a, b: x @ torch.kron(a, b).T,
        (activation(tokens, side * side), weight(side, side), weight(side, side)),
        {"factored": factored},
        flops=4 * tokens * side**3,
    )


@program
def quadratic_forms() -> Program:
    points, dim = size((16384, 256), (24, 16))
    rowwise = Expert(lambda x, a: (x @ a * x).sum(-1), compiled=True)
    return Program(
        lambda x, a: (x @ a @ x.T).diagonal().clone(),
        (activation(points, dim), weight(dim, dim)),
        {"rowwise": rowwise},
        flops=2 * points * dim * dim,
    )


@program
def one_hot_dispatch() -> Program:
    """Tokens go to their slots through a product with a one-hot matrix."""
    tokens, hidden = size((8192, 2048), (16, 32))

    def fn(x: Tensor, source: Tensor, w: Tensor) -> Tensor:
        chosen = (source[:, None] == torch.arange(tokens, device=x.device)).to(x.dtype)
        return F.gelu(chosen @ x @ w.T)

    gathered = Expert(lambda x, source, w: F.gelu(x[source] @ w.T), compiled=True)
    return Program(
        fn,
        (activation(tokens, hidden), torch.randperm(tokens), weight(hidden // 4, hidden)),
        {"gathered": gathered},
        flops=tokens * hidden * hidden // 2,
    )
