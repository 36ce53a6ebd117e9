"""More programs whose plain spelling wastes work. Each expert is the form derived by hand."""

import torch
import torch.nn.functional as F
from program import F32, Expert, Program, activation, program, size, vector, weight
from torch import Tensor


@program
def kernel_alignment() -> Program:
    """The inner product of two Gram matrices, which compares two networks' features."""
    samples, width = size((8192, 256), (96, 8))
    inputs = tuple(activation(samples, width, std=width**-0.5) for _ in range(2))
    expert = Expert(lambda x, y: (x.T @ y).float().square().mean() * (width / samples) ** 2, compiled=True)
    return Program(lambda x, y: ((x @ x.T) * (y @ y.T)).float().mean(), inputs, {"features": expert})


@program
def polynomial_kernel() -> Program:
    """Predictions of a kernel machine of degree two."""
    queries, support, width = size((16384, 16384, 16), (96, 128, 4))
    inputs = activation(queries, width, std=0.25), activation(support, width), vector(support)
    expert = Expert(lambda x, s, alpha: (x @ (s.T * alpha @ s) * x).sum(-1), compiled=True)
    return Program(lambda x, s, alpha: (x @ s.T).square() @ alpha, inputs, {"moments": expert})


@program
def factor_risk() -> Program:
    """The variance of many portfolios, under a covariance of a few factors and a diagonal."""
    portfolios, assets, factors = size((1024, 8192, 32), (8, 128, 4))

    def by_factors(w: Tensor, loadings: Tensor, own: Tensor) -> Tensor:
        return (w @ loadings).square().sum(-1) + (w * w * own).sum(-1)

    inputs = activation(portfolios, assets), weight(assets, factors), vector(assets, mean=1.0)
    return Program(
        lambda w, loadings, own: (w @ (loadings @ loadings.T + torch.diag(own)) * w).sum(-1),
        inputs,
        {"factors": Expert(by_factors, compiled=True)},
    )


@program
def leverage_scores() -> Program:
    """The diagonal of a regression's hat matrix."""
    samples, width = size((16384, 128), (96, 8))
    inputs = activation(samples, width, dtype=F32), weight(width, width, dtype=F32)
    expert = Expert(lambda x, inverse: (x @ inverse * x).sum(-1), compiled=True)
    return Program(lambda x, inverse: torch.diag(x @ inverse @ x.T), inputs, {"rowwise": expert})


@program
def discounted_returns() -> Program:
    """Each step's discounted sum of later rewards, through a matrix of discounts."""
    episodes, steps, discount = *size((4096, 4096), (8, 128)), 0.99

    def fn(rewards: Tensor) -> Tensor:
        time = torch.arange(steps, device=rewards.device)
        return rewards @ (discount ** (time[:, None] - time)).tril()

    return Program(fn, (activation(episodes, steps, dtype=F32),))


@program
def retention() -> Program:
    """Causal linear attention with a decay for each head."""
    heads, length, dim = size((16, 8192, 64), (2, 256, 16))

    def fn(q: Tensor, k: Tensor, v: Tensor, rate: Tensor) -> Tensor:
        time = torch.arange(length, device=q.device)
        decay = (-rate[:, None, None] * (time[:, None] - time)).exp().tril()
        return (q @ k.mT * decay).to(v.dtype) @ v

    rates = 2.0 ** -torch.linspace(5, 12, heads)
    return Program(fn, (*(activation(heads, length, dim, std=0.25) for _ in range(3)), rates))


@program
def state_space_layer() -> Program:
    """Mamba-2's layer as masked attention, with a decay for each token."""
    heads, length, dim, state = size((16, 8192, 64, 64), (2, 256, 16, 16))

    def fn(x: Tensor, step: Tensor, b: Tensor, c: Tensor) -> Tensor:
        elapsed = (-F.softplus(step) / 16).cumsum(-1)
        is_later = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        decay = (elapsed[:, :, None] - elapsed[:, None]).masked_fill(is_later, -torch.inf).exp()
        return (c @ b.T * decay).to(x.dtype) @ x

    projections = (activation(length, state, std=0.25) for _ in range(2))
    return Program(fn, (activation(heads, length, dim), activation(heads, length, dtype=F32), *projections))


@program
def separable_operator() -> Program:
    """One step on a grid, whose operator is a Kronecker product of one for each direction."""
    fields, side = size((512, 96), (8, 12))
    inputs = activation(fields, side * side, dtype=F32), *(weight(side, side, dtype=F32) for _ in range(2))
    expert = Expert(lambda u, a, b: (a.T @ u.view(fields, side, side) @ b).flatten(1), compiled=True)
    return Program(lambda u, a, b: u @ torch.kron(a, b), inputs, {"factored": expert})


@program
def item_neighbours() -> Program:
    """Scores from the similarities between items, looked up through a one-hot matrix."""
    requests, items, width = size((2048, 16384, 64), (16, 128, 8))
    inputs = torch.randint(items, (requests,)), weight(items, width)
    expert = Expert(lambda seen, table: table[seen] @ table.T, compiled=True)

    def fn(seen: Tensor, table: Tensor) -> Tensor:
        return F.one_hot(seen, items).to(table.dtype) @ (table @ table.T)

    return Program(fn, inputs, {"gathered": expert})


@program
def last_step_readout() -> Program:
    """A head that runs on every step, of which only the last is used."""
    batch, length, width = size((64, 512, 1024), (4, 32, 16))

    def head(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.gelu(x @ up.T) @ down.T

    inputs = activation(batch, length, width), weight(4 * width, width), weight(width, 4 * width)
    expert = Expert(lambda x, up, down: head(x[:, -1], up, down), compiled=True)
    return Program(lambda x, up, down: head(x, up, down)[:, -1].clone(), inputs, {"sliced": expert})
