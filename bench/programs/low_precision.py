"""Products in fp8, int8 and int4, spelled as arithmetic or with PyTorch's operators for them."""

import torch
import torch.nn.functional as F
from program import BF16, F32, FP8, Expert, Program, activation, frozen, program, size, vector
from torch import Tensor


def scales(*shape: int, about: float) -> Tensor:
    return (0.5 + torch.rand(shape)) * about


def scaled_mm(a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == F32 or not a.is_cuda:
        return (a.float() @ w.float().T * a_scale * w_scale).to(dtype)
    return torch._scaled_mm(a, w.T, a_scale, w_scale, out_dtype=dtype)


@program
def fp8_gemm() -> Program:
    m, n, k = size((4096, 4096, 4096), (32, 48, 64))
    inputs = (
        activation(m, k, dtype=FP8),
        frozen(activation(n, k, dtype=FP8)),
        scales(m, 1, about=1),
        frozen(scales(1, n, about=k**-0.5)),
    )
    experts = {
        name: Expert(lambda a, w, s, t, fast=fast: torch._scaled_mm(a, w.T, s, t, out_dtype=BF16, use_fast_accum=fast))
        for name, fast in (("scaled_mm", False), ("fast_accum", True))
    }
    return Program(lambda a, w, s, t: scaled_mm(a, w, s, t, F32).to(BF16), inputs, experts, tflops=1600)


@program
def fp8_gated_projection() -> Program:
    m, n, k = size((4096, 8192, 2048), (32, 32, 64))

    def fn(x: Tensor, gain: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
        normed = F.rms_norm(x, (k,), gain, 1e-6).float()
        scale = normed.abs().amax(-1, keepdim=True) / 448
        gate, up = scaled_mm((normed / scale).clamp(-448, 448).to(FP8), w, scale, w_scale, x.dtype).chunk(2, -1)
        return F.silu(gate) * up

    inputs = (
        activation(m, k),
        vector(k, 1),
        frozen(activation(2 * n, k, dtype=FP8)),
        frozen(scales(1, 2 * n, about=k**-0.5)),
    )
    return Program(fn, inputs, flops=4 * m * n * k, tflops=1600)


@program
def fp8_block_gemm() -> Program:
    m, n, k = size((4096, 4096, 7168), (16, 128, 256))

    def fn(a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor) -> Tensor:
        a = a.float().view(m, -1, 128) * a_scale[:, :, None]
        w = w.float().view(n // 128, 128, -1, 128) * w_scale[:, None, :, None]
        return (a.view(m, k) @ w.view(n, k).T).to(BF16)

    inputs = (
        activation(m, k, dtype=FP8),
        frozen(activation(n, k, dtype=FP8)),
        scales(m, k // 128, about=1),
        frozen(scales(n // 128, k // 128, about=k**-0.5)),
    )
    blockwise = Expert(
        lambda a, w, s, t: torch._scaled_mm(a, w.T, s, t.T, out_dtype=BF16),
        lambda a, w, s, t: (a, w, s.T.contiguous().T, t),
    )
    return Program(fn, inputs, {"scaled_mm": blockwise}, tflops=1600)


@program
def int8_gemm() -> Program:
    m, n, k = size((4096, 4096, 4096), (32, 48, 64))
    a, w = (torch.randint(-127, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    return Program(
        lambda a, w, s, t: (torch._int_mm(a, w.T) * s * t).to(BF16),
        (a, frozen(w), scales(m, 1, about=0.01), frozen(scales(n, about=2e-4))),
        flops=2 * m * n * k,
        tflops=1600,
    )


def int4_linear(m: int) -> Program:
    n, k = size((14336, 4096), (16, 256))

    def fn(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
        levels = torch.stack((packed >> 4, packed & 15), -1).view(n, -1, 128).to(x.dtype) - 8
        return F.linear(x, (levels * scale[:, :, None]).view(n, k))

    def repack(x: Tensor, packed: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        pairs = torch.stack((scale.T, torch.zeros_like(scale.T)), -1).contiguous()
        return x, torch._convert_weight_to_int4pack(packed, 8), pairs

    inputs = (
        activation(m, k),
        frozen(torch.randint(0, 256, (n, k // 2), dtype=torch.uint8)),
        frozen(scales(n, k // 128, about=0.004).to(BF16)),
    )
    return Program(
        fn, inputs, {"tinygemm": Expert(lambda x, w, pairs: torch._weight_int4pack_mm(x, w, 128, pairs), repack)}
    )


@program
def int4_batch_1() -> Program:
    return int4_linear(1)


@program
def int4_batch_16() -> Program:
    return int4_linear(16)
