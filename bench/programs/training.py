"""Forward and backward together."""

import torch
import torch.nn.functional as F
from program import Expert, Program, activation, channels_last, program, size, vector, weight
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def trained(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(t.requires_grad_(t.is_floating_point()) for t in tensors)


@program
def attention_step() -> Program:
    batch, heads, length, dim = size((4, 16, 4096, 128), (1, 2, 24, 16))

    def fn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def through(backend: SDPBackend) -> Expert:
        def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return fn(q, k, v)

        return Expert(run)

    experts = {"cudnn": through(SDPBackend.CUDNN_ATTENTION), "flash": through(SDPBackend.FLASH_ATTENTION)}
    return Program(
        fn,
        trained(*(activation(batch, heads, length, dim) for _ in range(3))),
        experts,
        train=True,
        flops=7 * batch * heads * length * length * dim,
    )


@program
def mlp_step() -> Program:
    tokens, hidden, inner = size((8192, 2048, 5632), (16, 32, 48))

    def fn(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        normed = F.rms_norm(x, (hidden,), gain, 1e-6)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    inputs = (
        activation(tokens, hidden),
        vector(hidden, 1),
        weight(inner, hidden),
        weight(inner, hidden),
        weight(hidden, inner),
    )
    return Program(fn, trained(*inputs), train=True)


@program
def loss_step() -> Program:
    tokens, hidden, vocabulary = size((8192, 1024, 50257), (16, 32, 51))
    inputs = activation(tokens, hidden), weight(vocabulary, hidden), torch.randint(vocabulary, (tokens,))
    return Program(
        lambda x, w, labels: F.cross_entropy(F.linear(x, w).float(), labels, reduction="sum").to(x.dtype),
        trained(*inputs),
        train=True,
    )


@program
def layer_norm_step() -> Program:
    tokens, hidden = size((16384, 4096), (12, 32))
    return Program(
        lambda x, gain, shift: F.layer_norm(x, (hidden,), gain, shift),
        trained(activation(tokens, hidden), vector(hidden, 1), vector(hidden)),
        train=True,
        bytes=10 * tokens * hidden,
    )


@program
def conv_step() -> Program:
    n, c, hw = size((128, 128, 28), (2, 8, 5))

    def fn(x: Tensor, w: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.silu(F.batch_norm(F.conv2d(x, w, padding=1), None, None, gain, shift, training=True))

    inputs = channels_last(activation(n, c, hw, hw)), channels_last(weight(c, c, 3, 3)), vector(c, 1), vector(c)
    return Program(fn, trained(*inputs), train=True)
