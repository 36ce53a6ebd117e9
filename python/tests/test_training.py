"""The rest of a training step, with nothing left to PyTorch. two_ranks.py has DDP and FSDP2."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from superopt._backend import saving
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"padding_idx": -1, "scale_grad_by_freq": True}])
def test_embedding_gradients(compiled, options):
    table, upstream = torch.randn(7, 4, requires_grad=True), torch.randn(2, 3, 4)
    embed = partial(F.embedding, torch.tensor([[0, 1, 1], [6, 1, 0]]), **options)
    ours, theirs = compiled(lambda table: embed(table), budget=0)(table), embed(table)
    assert_close(*(torch.autograd.grad(rows, table, upstream) for rows in (ours, theirs)))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1)])
def test_clipping_and_a_foreach_optimizer(engine, caplog, kind):
    def train(wrap):
        torch.manual_seed(1)
        weights = [nn.Parameter(torch.randn(shape)) for shape in ((3, 4), (5,))]
        optimizer, norms = kind(weights, 0.1, foreach=True), []
        clip, step = wrap(lambda: nn.utils.clip_grad_norm_(weights, 0.5, foreach=True)), wrap(optimizer.step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            norms.append(clip())
            step()
        return norms, weights

    # Dynamo cannot take an optimizer's step with `fullgraph`.
    options = {"device": engine, "fallback": False, "tune": False}
    assert_close(train(partial(torch.compile, backend="superopt", options=options)), train(lambda function: function))
    assert caplog.text.count("region 1") >= 2


def test_autocast_is_as_close_to_f32_as_eager(compiled, device):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), torch.randn(16, 8)

    def step(function, enabled):
        with torch.autocast(device, torch.bfloat16, enabled):
            y = function(x)
        gradients = torch.autograd.grad(y.float().square().sum(), list(model.parameters()))
        return y.dtype, torch.cat([gradient.flatten() for gradient in gradients])

    (dtype, ours), (_, theirs), (_, exact) = (
        step(compiled(model, budget=0), True),
        step(model, True),
        step(model, False),
    )
    assert dtype == torch.bfloat16
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_a_checkpoint_saves_only_its_inputs(compiled):
    model, x = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 4)), torch.randn(5, 4, requires_grad=True)
    y = compiled(lambda x: checkpoint(model, x, use_reentrant=False), budget=0)(x)
    leaves = [x, *model.parameters()]
    assert {one.data_ptr() for one in y.grad_fn.saved_tensors} <= {one.data_ptr() for one in leaves}
    assert_close(*(torch.autograd.grad(result.sin().sum(), leaves) for result in (y, model(x))))


def test_a_range_of_lengths_shares_one_backward_build(compiled, caplog):
    norm = nn.LayerNorm(4)

    def loss(x, labels):
        return F.cross_entropy(F.gelu(norm(x)), labels)

    ours = compiled(loss, budget=0)
    for length in (5, 11):
        x, labels = torch.randn(length, 4, requires_grad=True), torch.randint(4, (length,))
        torch._dynamo.maybe_mark_dynamic(x, 0)
        torch._dynamo.maybe_mark_dynamic(labels, 0)
        assert_close(*(torch.autograd.grad(function(x, labels), [x, *norm.parameters()]) for function in (ours, loss)))
    assert caplog.text.count("backward graph") == caplog.text.count("backward graph, n0 from 2 to 64") == 1


def saved_by(result, leaves):
    given = {leaf.data_ptr() for leaf in leaves}
    return sorted(tuple(one.shape) for one in result.grad_fn.saved_tensors if one.data_ptr() not in given)


def plain_attention(q, k, v):
    return (q @ k.T).tanh().softmax(-1) @ v


def gated(x, w):
    return (F.silu(x @ w) * (x @ w.T).tanh()).exp() @ w


def split_twice(x, w):
    a, b = (x @ w).split(4, -1)
    c, d = (x @ w.T).view(-1, 2, 4).unbind(1)
    return torch.cat([a * b, c * d], -1)


def heads_of_one_product(x, w):
    q, k, v = (part.view(1, 6, 2, 4).transpose(1, 2) for part in (x @ w).split(8, -1))
    return F.scaled_dot_product_attention(q, k, v) * 2


def first_class(x, w):
    return (x @ w.T).log_softmax(-1)[:, 0].sum()


@pytest.mark.parametrize(
    ("function", "shapes", "saved"),
    [
        (plain_attention, [(40, 4)] * 3, []),
        (gated, [(6, 8), (8, 8)], [(6, 8)] * 3),
        (split_twice, [(6, 8), (8, 8)], [(6, 8)] * 2),
        (heads_of_one_product, [(6, 8), (8, 24)], [(1, 2, 6), (1, 2, 6, 4), (6, 24)]),
        (lambda x, w: x.cos().exp().sin() @ w, [(6, 8), (8, 8)], [(6, 8)]),
    ],
)
def test_only_what_is_dear_to_repeat_is_saved(compiled, function, shapes, saved):
    leaves = [(0.3 * torch.randn(shape)).requires_grad_() for shape in shapes]
    ours = compiled(function, budget=0)(*leaves)
    assert saved_by(ours, leaves) == saved
    assert_close(*(torch.autograd.grad(result.sin().sum(), leaves) for result in (ours, function(*leaves))))


def test_max_workspace_bounds_what_is_saved(compiled, caplog):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((48, 4), (56, 4))]
    with pytest.MonkeyPatch.context() as patch:
        # As if the product were deep.
        patch.setattr(saving, "_MULTIPLY_ADDS_PER_BYTE", 0.25)
        assert (48, 56) in saved_by(compiled(first_class, budget=0)(*leaves), leaves)
        ours = compiled(first_class, max_workspace=4096)(*leaves)
    assert saved_by(ours, leaves) == []
    assert_close(
        *(torch.autograd.grad(result, leaves) for result in (ours, first_class(*leaves))), rtol=1e-4, atol=1e-4
    )
    assert "max_workspace" not in caplog.text
    compiled(gated, max_workspace=0)(*(torch.randn(8, 8, requires_grad=True) for _ in range(2)))
    assert "saved bytes, beyond max_workspace" in caplog.text


def test_an_input_that_is_overwritten_is_not_read_again(compiled):
    def function(x, scale):
        y = (x * scale.exp()).sin()
        scale.add_(1)
        return y

    x, scale = torch.randn(8, requires_grad=True), torch.randn(8)
    results = compiled(function, budget=0)(x, scale.clone()), function(x, scale.clone())
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))


@pytest.mark.parametrize("shape", [(6, 8), (2, 3, 8)])
@pytest.mark.parametrize("parts", [lambda y: y.chunk(2, -1), lambda y: (y, y)])
def test_the_caller_may_overwrite_a_result_that_eager_does_not_save(compiled, shape, parts):
    def function(x, w):
        a, b = parts(y := F.linear(x, w))
        return y, (a + 1) * (b + 2)

    def gradients(function):
        y, z = function(*leaves)
        return torch.autograd.grad(y.mul_(2).sum() + z.sum(), leaves)

    leaves = [torch.randn(own, requires_grad=True) for own in (shape, (8, 8))]
    assert_close(gradients(compiled(function, budget=0)), gradients(function))


@pytest.mark.parametrize("values", [1, 6])
@pytest.mark.parametrize("part", [lambda x: x, torch.t, lambda x: x[1], lambda x: x[::4, 2:6].unsqueeze(0)])
def test_the_caller_may_add_to_an_input_that_eager_does_not_save(compiled, part, values):
    def block(x, w):
        x = part(x)
        return sum((x + shift).sin() for shift in range(1, values + 1)).reshape(-1, 8) @ w

    def gradients(block):
        x = leaves[0] * 2
        return torch.autograd.grad(x.add_(block(x, leaves[1])).sum(), leaves)

    leaves = [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
    assert_close(gradients(compiled(block, budget=0)), gradients(block))


def test_what_follows_from_an_expanded_input_keeps_its_layout(compiled):
    def function(x, w):
        return sum((x + w.t() + shift).t().view(-1).sin() for shift in range(6))

    # In f64, PyTorch runs the steps that are repeated.
    x, w = torch.rand(1, 8).double().expand(8, 8), torch.rand(8, 8).double().requires_grad_()
    results = compiled(function, budget=0, fallback=True)(x, w), function(x, w)
    assert_close(*(torch.autograd.grad(result.sum(), w) for result in results))


def test_the_workspace_counts_only_the_part_of_an_input_that_is_cloned(compiled, caplog):
    def function(x, w):
        row = x[0]
        return sum((row + shift).sin() * w for shift in range(6))

    inputs = torch.randn(512, 8), torch.randn(8, requires_grad=True)
    assert saved_by(compiled(function, budget=0, max_workspace=1000)(*inputs), inputs) == [(8,)]
    assert "beyond max_workspace" not in caplog.text


def test_a_batch_norm_trains_in_bf16(compiled):
    leaves = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((6, 3, 4), (3,), (3,))]

    def function(x, gain, shift):
        return F.batch_norm(x, None, None, gain, shift, training=True)

    results = compiled(function, budget=0)(*leaves), function(*leaves)
    gradients = [torch.autograd.grad(result.sin().sum(), leaves) for result in results]
    assert_close(*gradients, rtol=0.05, atol=0.1)


@pytest.mark.parametrize("limit", [None, 4096])
def test_saved_totals_fit_the_scores_of_the_backward_pass(compiled, monkeypatch, limit):
    def loss(x, w):
        return F.linear(x, w).float().log_softmax(-1).gather(1, labels[:, None])[:, 0]

    monkeypatch.setattr(saving, "_MULTIPLY_ADDS_PER_BYTE", 0.25)
    # Each label wins by far, with a score that 16 bits round by up to 8.
    labels, w = torch.arange(48), 6 * F.normalize(torch.randn(72, 6), dim=1)
    x, w = (4000 * w[:48] / 36).bfloat16().requires_grad_(), w.bfloat16()
    ours = compiled(loss, max_workspace=limit)(x, w)
    assert (48, 1) in saved_by(ours, [x, w])
    assert ((48, 72) in saved_by(ours, [x, w])) == (limit is None)
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in (ours, loss(x, w))), rtol=0, atol=0.01)


def test_saved_totals_serve_a_row_that_is_masked_whole(compiled):
    def loss(mask, x, w):
        return F.cross_entropy(torch.addmm(mask, x, w).float(), labels, reduction="sum")

    labels, mask = torch.arange(3), torch.tensor([[0], [-1e9], [-3e38]]).repeat(1, 16).bfloat16().requires_grad_()
    inputs = mask, torch.randn(3, 32).bfloat16() / 8, torch.randn(32, 16).bfloat16()
    ours = compiled(loss)(*inputs)
    assert (3, 1) in saved_by(ours, inputs)
    assert_close(*(torch.autograd.grad(result, mask) for result in (ours, loss(*inputs))), rtol=0, atol=0.01)
