"""Where a translation could differ from PyTorch: types, positions, changing integers, and 16-bit steps."""

import pytest
import superopt
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

aten = torch.ops.aten


def assert_same(got, wanted):
    assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_operands_are_promoted_before_anything_is_computed(compiled):
    def fn(x, signed, unsigned):
        scaled = x.sub(signed, alpha=3), torch.rsub(signed, x, alpha=3), unsigned[0].add(200, alpha=2)
        wrapped = unsigned.div(-2, rounding_mode="trunc"), unsigned.clamp(-1, 2.5), signed < unsigned
        return *scaled, *wrapped, torch.full_like(signed, 2.0**24 + 1, dtype=torch.int32), x.bfloat16() % 0.7

    signed = torch.tensor([100, -100, 50, -1], dtype=torch.int8)
    inputs = torch.tensor([0.0, 9, -40, 100]), signed, torch.tensor([255, 0, 7, 254], dtype=torch.uint8)
    assert_same(compiled(fn)(*inputs), fn(*inputs))


def test_the_default_type_decides_where_no_float_tensor_does(compiled):
    def fn(n):
        return n.sqrt(), n.reciprocal(), n * 0.3, n == 256.0, torch.where(n > 5, 0.1, n), n.new_full([2], 257.0)

    torch.set_default_dtype(torch.bfloat16)
    try:
        n = torch.tensor([3, 7, 257])
        assert_close(compiled(fn)(n), fn(n))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_changing_integer_acts_as_a_number(compiled):
    def fn(small, half, wide, n):
        return small * n, small < n, wide + n * 2**33, wide + (7 - n * n), half / (n * 1000) > 0

    ours = compiled(fn)
    tensors = torch.tensor(100, dtype=torch.uint8), torch.full([2], 6e4, dtype=torch.float16), torch.arange(3)
    for n in (3, 270, 300):
        assert_same(ours(*tensors, n), fn(*tensors, n))


def test_logarithms_are_exact_at_powers_and_keep_their_limits(compiled):
    def fn(twos, tens, others):
        return twos.log2(), tens.log10(), others.log2(), others.log10()

    others = torch.tensor([0, -1, torch.inf, torch.nan, 1e-44, 3e38, 1.001, 0.7])
    twos, tens = torch.tensor([2.0**k for k in range(-126, 128)]), torch.tensor([10.0**k for k in range(11)])
    got = compiled(fn)(twos, tens, others)
    assert_same(got[:2], (torch.arange(-126.0, 128), torch.arange(11.0)))
    assert_close(got[2:], fn(twos, tens, others)[2:], rtol=1e-6, atol=0, equal_nan=True)


def test_a_position_outside_its_axis_reads_zero_and_writes_nothing(compiled):
    def fn(x, rows, columns):
        return x[rows, columns], x.index_put((rows, columns), -x[0, 0], accumulate=True)

    x, rows, columns = torch.ones(3, 4), torch.tensor([0, 1, -4, 3, -1]), torch.tensor([4, -5, 5, -4, -1])
    changed = x.clone()
    changed[2, 3] = 0
    assert_same(compiled(fn)(x, rows, columns), (torch.tensor([0.0, 0, 0, 0, 1]), changed))


def test_the_gradient_of_attention_to_one_key_cancels(compiled):
    """Whatever the query, the result is that key's value. Here that needs `dO V` and `sum(dO O)` in f32."""
    q, k, v, upstream = torch.randn(4, 1, 2, 16, 64, dtype=torch.bfloat16)
    attend = compiled(lambda q: F.scaled_dot_product_attention(q, k, v, is_causal=True), numerics="strict")
    (gradient,) = torch.autograd.grad(attend(q.requires_grad_()), q, upstream)
    assert gradient[:, :, 0].abs().max() < 1e-4 < gradient[:, :, 1].abs().max()


def test_the_gradient_of_attention_may_cover_a_part_of_the_keys():
    def fn(upstream, q, k, v, out, sums):
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(upstream, q, k[:, :, :3], v[:, :, :3], out, sums, 0.0, False)

    upstream, q, k, v = torch.randn(4, 1, 2, 6, 8)
    inputs = upstream, q, k, v, *aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    ours = torch.compile(fn, backend="superopt", options={"device": "emulator", "fallback": False})
    assert_close(ours(*inputs), fn(*inputs))


def test_a_decomposed_operator_may_stay_wide_and_a_cast_may_not(compiled):
    # The probabilities take few values, so the roundings of `t * log(t)` add up to 2% of the divergence.
    p, t = ((torch.rand(4, 16384) * spread).softmax(-1).bfloat16() for spread in (0.5, 1))

    def divergence(p, t):
        return F.kl_div(p.log(), t, reduction="batchmean")

    assert_close(compiled(divergence)(p, t).double(), divergence(p.double(), t.double()), rtol=4e-3, atol=0)

    def lost(x):
        return x - F.hardtanh(x.bfloat16(), -9.0, 9.0).float(), x - x.type_as(t).float()

    x = torch.randn(64)
    assert_same(compiled(lost)(x), lost(x))
    strict = compiled(lambda t: t.xlogy(t).float(), numerics="strict")(t)
    assert_same(strict, strict.bfloat16().float())


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_an_encoder_layer_in_inference_is_taken_apart(compiled, caplog, activation, norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation=activation, norm_first=norm_first, batch_first=True).eval()
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_(0, 0.4)
    x, padding = torch.randn(2, 5, 16), torch.tensor([[0, 0, 0, 1, 1], [0] * 5]).bool()

    with torch.no_grad():
        assert_close(compiled(layer, budget=0)(x), layer(x), rtol=1e-4, atol=1e-4)
        padded = compiled(layer, budget=0, fallback=True)(x, src_key_padding_mask=padding)
        assert_close(padded, layer(x, src_key_padding_mask=padding), rtol=1e-4, atol=1e-4)
    assert "it has a mask" in caplog.text


def test_the_mean_of_a_product_is_accurate_where_its_bias_cancels(compiled, tmp_path):
    x, w = (torch.randn(128, 64, 256) + 8).bfloat16(), (torch.randn(512, 256) / 16).bfloat16()
    bias = (-8 * w.double().sum(1)).bfloat16()

    def fn(x, w, bias):
        return F.linear(x, w, bias).mean(1)

    exact = fn(x.double(), w.double(), bias.double())
    assert (compiled(fn, tune=False, save=tmp_path)(x, w, bias) - exact).norm() < 4e-3 * exact.norm()
    assert '"spread"' in next(tmp_path.glob("*/certificate.json")).read_text()


def test_a_scaled_product_is_rounded_once(compiled):
    def fn(bias, a, b):
        return torch.baddbmm(bias, a, b, alpha=2**-10), torch.addmm(bias[0], a[0], b[0], alpha=2**-10, beta=2)

    bias, a, b = (torch.full([2, 16, 16], value, dtype=torch.float16) for value in (1.0, 128.0, 128.0))
    assert_same(compiled(fn, numerics="strict")(bias, a, b), (bias * 257, bias[0] * 258))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(), nn.CircularPad1d(1), nn.MaxPool1d(2)),
        lambda: nn.GRU(6, 3),
    ],
)
def test_export_takes_composite_operators_apart(make):
    module, x = make().eval().requires_grad_(False), torch.randn(2, 4, 6)
    graph = superopt.export(module, [x])
    state = {one["name"]: module.get_parameter(one["name"]) for one in graph["inputs"][1:]}
    assert_close(superopt.optimize(graph, device="emulator", tune=False)(x, **state), module(x))
