"""The work that libraries outside PyTorch are known for, each with that library as an expert.

A library is imported only when its expert runs, so one that is missing fails that peer alone.
"""

import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from program import BF16, BUILDERS, Expert, Function, Program, activation, load, program, size, vector, weight
from torch import Tensor
from torch.utils.dlpack import from_dlpack


def borrowed(file: str, name: str, **experts: Expert) -> Program:
    """Another file's program with more experts. That file is loaded this late so that its programs are not raced."""
    if name not in BUILDERS:
        load(Path(__file__).with_name(file))
    task = BUILDERS[name][1]()
    task.experts |= experts
    return task


def tokens_before_heads(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous()


def flashinfer_workspace(device: torch.device) -> Tensor:
    return torch.zeros(128 << 20, dtype=torch.uint8, device=device)


def flashinfer_decode(use_tensor_cores: bool) -> Expert:
    def plan(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> tuple[Any, ...]:
        import flashinfer

        (_, heads, groups, dim), page = q.shape, keys.shape[1]
        page_counts = (lengths + page - 1) // page
        starts = F.pad(page_counts.cumsum(0), (1, 0)).int()
        used_pages = table[torch.arange(table.shape[1], device=q.device) < page_counts[:, None]]
        in_last_page = (lengths - 1) % page + 1
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            flashinfer_workspace(q.device), use_tensor_cores=use_tensor_cores
        )
        wrapper.plan(starts, used_pages, in_last_page, heads * groups, heads, dim, page, q_data_type=q.dtype)
        return wrapper, q, (keys, values)

    return Expert(lambda wrapper, q, pools: wrapper.run(q.flatten(1, 2), pools).view_as(q), plan)


@program
def flashinfer_paged_decode() -> Program:
    return borrowed(
        "routing.py", "paged_decode", flashinfer=flashinfer_decode(False), flashinfer_mma=flashinfer_decode(True)
    )


@program
def flashinfer_add_rms_norm() -> Program:
    tokens, hidden = size((8192, 4096), (12, 32))

    def fn(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, (hidden,), gain, 1e-6), total

    def in_place(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        import flashinfer

        flashinfer.fused_add_rmsnorm(x, residual, gain, 1e-6)
        return x, residual

    inputs = activation(tokens, hidden), activation(tokens, hidden), vector(hidden, 1)
    return Program(fn, inputs, {"flashinfer": Expert(in_place, lambda *inputs: [t.clone() for t in inputs])})


def causal_attention(dtype: torch.dtype, **experts: Expert) -> Program:
    batch, heads, kv_heads, length, dim = size((2, 32, 8, 4096, 128), (2, 4, 2, 24, 16))
    q = activation(batch, heads, length, dim, std=2, dtype=dtype)
    k, v = (activation(batch, kv_heads, length, dim, dtype=dtype) for _ in range(2))
    return Program(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        (q, k, v),
        experts,
        flops=2 * batch * heads * length * length * dim,
    )


@program
def flashinfer_attention() -> Program:
    def plan(q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
        import flashinfer

        batch, heads, length, dim = q.shape
        starts = length * torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(flashinfer_workspace(q.device))
        wrapper.plan(starts, starts, heads, k.shape[1], dim, causal=True, q_data_type=q.dtype)
        return wrapper, *map(tokens_before_heads, (q, k, v))

    def attend(wrapper: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return wrapper.run(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)).view_as(q).transpose(1, 2)

    return causal_attention(BF16, flashinfer=Expert(attend, plan))


def mosaic_attention(block_kv: int) -> Expert:
    def to_jax(q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
        # JAX would otherwise take most of the GPU's memory.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        # The kernel does not scale the scores.
        return [jax.dlpack.from_dlpack(tokens_before_heads(t)) for t in (q * q.shape[-1] ** -0.5, k, v)]

    def attend(q: Any, k: Any, v: Any) -> Tensor:
        from jax.experimental.pallas.ops.gpu import attention_mgpu

        config = attention_mgpu.TuningConfig(block_q=64, block_kv=block_kv, max_concurrent_steps=2, causal=True)
        return from_dlpack(attention_mgpu.attention(q, k, v, config)).transpose(1, 2)

    # JAX launches on a stream of its own.
    return Expert(attend, to_jax, capturable=False)


@program
def jax_attention() -> Program:
    """In f16, the only type that this kernel's shared memory holds."""
    return causal_attention(torch.float16, jax_64=mosaic_attention(64), jax_128=mosaic_attention(128))


@program
def liger_loss_step() -> Program:
    """Unlike that of `loss_step`, this vocabulary gives aligned rows, without which Liger's products are slow."""
    tokens, hidden, vocabulary = size((8192, 1024, 49152), (16, 32, 64))

    def in_chunks(logits_per_input: int) -> Expert:
        def loss(x: Tensor, w: Tensor, labels: Tensor) -> Any:
            from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

            total = liger_fused_linear_cross_entropy(x, w, labels, reduction="sum", chunk_mem_const=logits_per_input)
            return total.to(x.dtype)

        # The host waits for a count of the labels.
        return Expert(loss, capturable=False)

    x, w = activation(tokens, hidden).requires_grad_(), weight(vocabulary, hidden).requires_grad_()
    return Program(
        lambda x, w, labels: F.cross_entropy(F.linear(x, w).float(), labels, reduction="sum").to(x.dtype),
        (x, w, torch.randint(vocabulary, (tokens,))),
        {"liger": in_chunks(1), "liger_one_chunk": in_chunks(vocabulary // hidden)},
        train=True,
    )


@program
def liger_layer_norm_step() -> Program:
    def normalize(x: Tensor, gain: Tensor, shift: Tensor) -> Any:
        from liger_kernel.transformers.functional import liger_layer_norm

        return liger_layer_norm(x, gain, shift, 1e-5)

    return borrowed("training.py", "layer_norm_step", liger=Expert(normalize))


def fla_experts(prepare: Function) -> dict[str, Expert]:
    """With no decay, these are the kernels behind the library's linear attention too."""

    def through(name: str) -> Expert:
        def attend(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None = None) -> Any:
            from fla.ops import simple_gla

            return getattr(simple_gla, name)(q, k, v, g_gamma=log_decay, scale=1.0)[0].transpose(1, 2).squeeze(0)

        return Expert(attend, prepare)

    return {"fla": through("chunk_simple_gla"), "fla_fused": through("fused_chunk_simple_gla")}


@program
def fla_linear_attention() -> Program:
    experts = fla_experts(lambda *inputs: [tokens_before_heads(t) for t in inputs])
    return borrowed("algebra.py", "causal_linear_attention", **experts)


@program
def fla_retention() -> Program:
    experts = fla_experts(lambda q, k, v, rate: (*(tokens_before_heads(t[None]) for t in (q, k, v)), -rate))
    return borrowed("wasteful.py", "retention", **experts)


def gemlite_linear(tune_anew: bool) -> Expert:
    def repack(x: Tensor, packed: Tensor, scale: Tensor) -> tuple[Any, ...]:
        import gemlite

        levels = torch.stack((packed >> 4, packed & 15), -1).flatten(1)
        (n, k), bf16 = levels.shape, gemlite.DType.BF16
        layer = gemlite.GemLiteLinear(4, k // scale.shape[1], k, n, input_dtype=bf16, output_dtype=bf16)
        if tune_anew:
            gemlite.reset_config()
        # Triton keeps one tuning for each set of types, so the two experts give the zero point in different types.
        layer.pack(levels, scale.detach(), 8 if tune_anew else torch.full_like(scale, 8))
        return layer, x

    return Expert(lambda layer, x: layer(x), repack)


def gemlite_int4(name: str) -> Program:
    # The tuning that comes with the library goes first, since the other expert drops it.
    return borrowed("low_precision.py", name, gemlite=gemlite_linear(False), gemlite_tuned=gemlite_linear(True))


@program
def gemlite_batch_1() -> Program:
    return gemlite_int4("int4_batch_1")


@program
def gemlite_batch_16() -> Program:
    return gemlite_int4("int4_batch_16")


def helion_expert(kernel: str) -> Expert:
    def run(*inputs: Tensor) -> Any:
        import helion_kernels

        return helion_kernels.KERNELS[kernel](*inputs)

    return Expert(run, lambda *inputs: [t.detach() for t in inputs])


@program
def helion_softmax() -> Program:
    rows, length = size((8192, 8192), (4, 64))
    return Program(lambda x: x.softmax(-1), (activation(rows, length, std=3),), {"helion": helion_expert("softmax")})


@program
def helion_linear_gelu() -> Program:
    m, n, k = size((4096, 4096, 4096), (32, 48, 64))
    return Program(
        lambda x, w, bias: F.gelu(F.linear(x, w, bias)),
        (activation(m, k), weight(n, k), vector(n)),
        {"helion": helion_expert("linear_gelu")},
    )
