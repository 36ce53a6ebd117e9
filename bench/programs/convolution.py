"""Convolutions with what surrounds them in vision, diffusion, video and state-space models."""

import torch
import torch.nn.functional as F
from program import Expert, Program, activation, channels_last, program, size, vector, weight
from torch import Tensor


def cudnn_relu(x: Tensor, w: Tensor, b: Tensor, padding: int) -> Tensor:
    return torch.cudnn_convolution_relu(x, w, b, (1, 1), (padding, padding), (1, 1), 1)


@program
def conv3x3_relu() -> Program:
    n, c, hw = size((128, 128, 28), (2, 16, 6))
    inputs = channels_last(activation(n, c, hw, hw)), channels_last(weight(c, c, 3, 3)), vector(c)
    return Program(
        lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(),
        inputs,
        {"cudnn": Expert(lambda x, w, b: cudnn_relu(x, w, b, 1))},
    )


@program
def bottleneck() -> Program:
    n, c, hw = size((64, 64, 56), (1, 8, 6))

    def fn(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, w3: Tensor, b3: Tensor) -> Tensor:
        y = F.conv2d(F.conv2d(x, w1, b1).relu(), w2, b2, padding=1).relu()
        return (F.conv2d(y, w3, b3) + x).relu()

    def fused(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, w3: Tensor, b3: Tensor) -> Tensor:
        y = cudnn_relu(cudnn_relu(x, w1, b1, 0), w2, b2, 1)
        return torch.cudnn_convolution_add_relu(y, w3, x, 1, b3, (1, 1), (0, 0), (1, 1), 1)

    shapes = (c, 4 * c, 1, 1), (c, c, 3, 3), (4 * c, c, 1, 1)
    weights = [t for shape in shapes for t in (channels_last(weight(*shape)), vector(shape[0]))]
    return Program(fn, (channels_last(activation(n, 4 * c, hw, hw)), *weights), {"cudnn": Expert(fused)})


@program
def stem() -> Program:
    n, c, hw = size((64, 64, 224), (1, 8, 20))
    return Program(
        lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, stride=2, padding=3).relu(), 3, 2, 1),
        (activation(n, 3, hw, hw), weight(c, 3, 7, 7), vector(c)),
    )


@program
def depthwise_norm() -> Program:
    n, c, hw = size((64, 192, 28), (1, 16, 8))

    def fn(x: Tensor, w: Tensor, b: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(F.conv2d(x, w, b, padding=3, groups=c).permute(0, 2, 3, 1), (c,), gain, shift)

    return Program(
        fn, (channels_last(activation(n, c, hw, hw)), weight(c, 1, 7, 7), vector(c), vector(c, 1), vector(c))
    )


@program
def norm_silu_conv() -> Program:
    n, c, hw = size((2, 320, 128), (2, 32, 6))

    def fn(x: Tensor, gain: Tensor, shift: Tensor, w: Tensor, b: Tensor, time: Tensor) -> Tensor:
        return F.conv2d(F.silu(F.group_norm(x, 32, gain, shift)), w, b, padding=1) + time[:, :, None, None]

    return Program(
        fn, (activation(n, c, hw, hw), vector(c, 1), vector(c), weight(c, c, 3, 3), vector(c), activation(n, c))
    )


@program
def transposed_conv() -> Program:
    n, c, hw = size((32, 128, 32), (1, 8, 4))
    inputs = channels_last(activation(n, 2 * c, hw, hw)), channels_last(weight(2 * c, c, 4, 4)), vector(c)
    return Program(lambda x, w, b: F.leaky_relu(F.conv_transpose2d(x, w, b, stride=2, padding=1), 0.2), inputs)


@program
def conv3d_silu() -> Program:
    c, t, hw = size((128, 16, 64), (8, 3, 4))
    inputs = channels_last(activation(1, c, t, hw, hw)), channels_last(weight(c, c, 3, 3, 3)), vector(c)
    return Program(lambda x, w, b: F.silu(F.conv3d(x, w, b, padding=1)), inputs)


@program
def causal_conv1d() -> Program:
    n, c, t = size((8, 4096, 2048), (2, 8, 24))
    return Program(
        lambda x, w, b: F.silu(F.conv1d(x, w, b, padding=3, groups=c)[..., :t]),
        (activation(n, c, t), weight(c, 1, 4), vector(c)),
    )
