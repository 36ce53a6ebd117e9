"""Random numbers: their quality, how they follow PyTorch's seed, and that the backward pass repeats them."""

import math

import pytest
import superopt
import torch
import torch.nn.functional as F
from superopt._aten.nodes import wrapped
from superopt._backend import options, random
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def with_saved(function, *args):
    """The result, and what was saved for the backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        return function(*args), saved


def test_the_generator_gives_splitmix64s_known_answers(compiled):
    answers = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431, 16408922859458223821]
    # The count at which its state is their seed.
    start = wrapped(1234567 * pow(0x9E3779B97F4A7C15, -1, 2**64), torch.int64)
    counts = start + torch.arange(1, 6)
    for function in (compiled(random.hashed), random.hashed):
        assert function(counts).tolist() == [answer >> 40 for answer in answers]


def test_distributions_independence_and_the_seed(compiled, caplog):
    def draw(x):
        return torch.rand(x.shape, device=x.device), torch.rand_like(x), torch.randn_like(x), torch.bernoulli(x)

    ours, chances = compiled(draw), torch.full((64, 128), 0.25)
    first, second = ours(chances), ours(chances)
    torch.manual_seed(0)
    assert_close(ours(chances), first, rtol=0, atol=0)
    assert "region 2" not in caplog.text

    # Bounds are four standard errors, or the like.
    count = chances.numel()
    steps = (torch.arange(count) + 0.5) / count
    for below in (first[0], first[1], torch.special.ndtr(first[2])):
        assert (below.flatten().sort().values - steps).abs().max() < 2.2 / math.sqrt(count)
    moments = [(0.5, 1 / 12, 1.8), (0.5, 1 / 12, 1.8), (0, 1, 3), (0.25, 3 / 16, 7 / 3)]
    for sample, (mean, variance, kurtosis) in zip(first, moments, strict=True):
        assert abs(sample.mean() - mean) < 4 * math.sqrt(variance / count)
        assert abs(sample.var() / variance - 1) < 4 * math.sqrt((kurtosis - 1) / count)
    neighbours = [first[0].roll(shift) for shift in (1, 2, 128)]
    correlations = torch.stack([*first, *second, *neighbours]).flatten(1).corrcoef()
    assert correlations.triu(1).abs().max() < 4 / math.sqrt(count)


def test_types_strides_and_ranges(compiled):
    def draw(x):
        return torch.rand_like(x), torch.empty_like(x).uniform_(-3, -2), F.dropout(x, 1.0), F.dropout1d(x, 0.5)

    x = torch.ones(64, 32, dtype=torch.bfloat16).T
    results = compiled(draw)(x)
    assert [(one.dtype, one.stride()) for one in results] == [(one.dtype, one.stride()) for one in draw(x)]
    unit, shifted, nothing, rows = results
    assert 0 <= unit.min() < unit.max() < 1
    assert -3 <= shifted.min() < shifted.max() < -2
    assert not nothing.any()
    assert set(rows.sum(1).tolist()) == {0, 128}


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)])
def test_the_backward_pass_repeats_dropout_from_the_seeds(compiled, wrap):
    def twice(x):
        return F.dropout(F.dropout(x, 0.2), 0.5)

    x = torch.ones(40, 50, requires_grad=True)
    y, saved = with_saved(compiled(lambda x: wrap(twice, x)), x)
    assert [(one.dtype, one.numel()) for one in saved] == [(torch.int64, 2)]
    assert y.unique().tolist() == [0, 2.5]
    assert abs((y != 0).float().mean() - 0.4) < 4 * math.sqrt(0.24 / x.numel())
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("left", [False, True])
def test_attention_with_dropout(compiled, left, caplog, monkeypatch, untimed):
    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p=0.25, enable_gqa=True)

    monkeypatch.setattr(options.Options, "excludes", lambda _, node: "dropout_attention" in node.name)
    # With these values the result shows the weights.
    q, k, v, bias = torch.randn(4, 6, 4), torch.randn(2, 8, 4), torch.eye(8).repeat(2, 1, 1), torch.randn(6, 8)
    inputs = [one.requires_grad_() for one in (q, k, v, bias)]
    y, saved = with_saved(compiled(attend, budget=0, exclude=["atan"] * left), *inputs)
    assert torch.bool not in [one.dtype for one in saved]
    assert abs((y == 0).float().mean() - 0.25) < 4 * math.sqrt(3 / 16 / y.numel())
    weights = (q @ k.repeat_interleave(2, 0).mT / 2 + bias).softmax(-1)
    expected, upstream = (weights * (y != 0) / 0.75) @ v.repeat_interleave(2, 0), torch.randn_like(y)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, inputs, upstream), torch.autograd.grad(expected, inputs, upstream))
    assert caplog.text.count("(excluded)") == 2 * left


def test_a_range_of_sizes_shares_one_build(compiled, caplog):
    ours = compiled(lambda x: F.dropout(x, 0.5), dynamic=True, budget=0)
    for size in (20, 31):
        kept = ours(torch.ones(size, size))
        assert kept.unique().tolist() == [0, 2]
        assert len(kept.unique(dim=0)) == size
    assert caplog.text.count("forward graph") == 1


def test_eager_numbers_can_be_asked_for(compiled, untimed):
    def noisy(x):
        return x + torch.rand_like(x)

    x = torch.randn(4)
    expected = torch.manual_seed(1) and noisy(x)
    assert_close(torch.manual_seed(1) and compiled(noisy, exclude="rand_like")(x), expected)
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True), pytest.raises(superopt.Error, match="random numbers"):
        compiled(noisy)(x)


@pytest.mark.parametrize("draw", [lambda x: x.bernoulli_(1.5), lambda x: x.uniform_(2, 1), lambda x: x.normal_(0, -1)])
def test_impossible_distributions_are_errors(compiled, draw):
    with pytest.raises(RuntimeError, match=r"probability|uniform|deviation|std"):
        compiled(draw)(torch.ones(3))


def test_a_cuda_graph_draws_anew_at_each_replay(compiled, device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    ours, x, graph = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(256), torch.cuda.CUDAGraph()
    expected = [ours(x), ours(x)]
    with torch.cuda.graph(graph):
        y = ours(x)
    torch.manual_seed(0)
    for one in expected:
        graph.replay()
        assert_close(y, one)
