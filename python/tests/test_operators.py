"""Each translated operator against PyTorch, several to a graph."""

import itertools
import math

import pytest
import superopt
import torch
import torch.nn.functional as F
from superopt._aten.nodes import DTYPES, document
from superopt._backend.kernels import Kernels
from superopt._backend.partition import Partition
from superopt._backend.sizes import Sizes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

aten = torch.ops.aten


def unary(x, y, n, m):
    p = x.abs() + 0.5
    exact = (-x, x.floor(), x.ceil(), x.round(), x.trunc(), x.sign(), n.sign(), x.relu(), ~n, n.logical_not())
    smooth = (x.exp(), x.exp2(), p.log(), p.log2(), p.log10(), p.sqrt(), p.rsqrt(), p.reciprocal(), n.sin(), x.cos())
    tests = (x.log().isnan(), (x / (n > 0)).isinf(), x.log().isfinite(), x.log().nan_to_num(2.0))
    near_zero = ((p * 1e-9).log1p() * 1e9, (x * 1e-9).expm1() * 1e9, p.log1p(), x.expm1(), F.elu(x), F.logsigmoid(x))
    return *exact, *smooth, *tests, *near_zero, x.tanh(), x.erf(), x.sigmoid()


def activations(x, y, n, m):
    gelus = (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x), F.softplus(x, beta=2), F.glu(x))
    return *gelus, F.leaky_relu(x, 0.2), F.hardtanh(x), F.relu6(x), F.hardswish(x), F.hardsigmoid(x), F.mish(x)


def binary(x, y, n, m):
    sums = (x + y, x.add(y, alpha=2), x - n, 1 - x, torch.rsub(x, y, alpha=3), n * 2.5, n / m, x**2, 2**x, n**2)
    quotients = (n // m, n % m, x % 0.7, *(a.div(m, rounding_mode=way) for a in (x, n) for way in ("trunc", "floor")))
    bits = (n & m, n | 3, n ^ m, n << 2, n >> 1, (x > y) ^ (n < m), torch.logical_and(x, n), torch.logical_xor(x, n))
    return *sums, *quotients, *bits, x.lerp(y, 0.3), torch.addcmul(x, y, y, value=2)


def selections(x, y, n, m):
    limits = (x.clamp(-0.5, 0.5), x.clamp(max=y), n.clamp(min=0.5), torch.max(x, y), x.minimum(y), n == m, x >= 0)
    masked = (x.masked_fill(n > 0, -math.inf), n.masked_fill(x > 0, 7), torch.where(x > y, 1.0, y), x.tril(1), x.triu())
    return *limits, *masked, x.half(), x.int(), n.to(torch.int8), x.bool(), (x > 0).float()


def reductions(x, y, n, m):
    sums = (
        x.sum(),
        x.sum((0, -1), True),
        n.sum(1, dtype=torch.int32),
        (x > 0).sum(),
        x.mean(1),
        x.prod(0),
        x.cumsum(1),
    )
    extremes = (x.max(), x.amin(1), *x.max(1), *n.min(0, True), x.argmax(), n.argmin(1), (n > 3).any(1), n.all())
    return *sums, *extremes, x.logsumexp(1), x.var(1), x.std(0, correction=0), *torch.var_mean(x), x.norm(dim=1)


def scans(x, y, n, m):
    return x.cumprod(0), n.cumprod(1), x.logcumsumexp(-1), *x.cummax(1), *n.cummin(0), x.flip(1).cumsum(1).flip(1)


def norms(x, y, n, m):
    softmaxes = (
        x.softmax(0),
        x.log_softmax(1),
        F.cross_entropy(x, m[:, 0].abs(), ignore_index=2),
        F.mse_loss(x, x * y),
    )
    layers = (F.layer_norm(x, [6], y, y), F.layer_norm(x, [6], None, y), F.layer_norm(x, [4, 6]), F.rms_norm(x, [6], y))
    return *softmaxes, *layers, F.normalize(x), F.group_norm(x, 2, y, y), F.batch_norm(x, y, y.abs() + 1, y, y)


def products(x, y, n, m):
    cube = x.view(2, 3, 4)
    plain = (x @ x.T, x @ y, y @ y, cube @ cube.mT, cube @ x, F.linear(cube, x.T, y), torch.outer(y, y))
    scaled = (torch.addmm(x[:, :4], x, x.T, beta=2, alpha=3), torch.baddbmm(y[:3], cube, cube.mT))
    return *plain, *scaled, torch.einsum("abc,cd->dab", cube, x)


def windows(x, y, n, m):
    image, filters, block = x.view(1, 2, 3, 4), x[:, :4].reshape(2, 2, 2, 2), x.view(1, 1, 2, 3, 4)
    convolutions = (F.conv2d(image, filters, y[:2], 2, 1), F.conv1d(x[None], x.view(4, 2, 3), padding=2, groups=2))
    transposed = F.conv_transpose2d(image, filters, y[:2], (2, 3), 1, (1, 0), dilation=(2, 1))
    pools = (F.max_pool2d(image, 2), F.avg_pool2d(image, 2, 1, 1), F.avg_pool3d(block, 2, 2, 1, True, False))
    adaptive = (F.adaptive_avg_pool2d(image, 1), *F.adaptive_max_pool2d(image, (2, 3), return_indices=True))
    positions = F.max_pool2d(image.round(), 2, 1, 1, (1, 2), True, return_indices=True)
    views = (x.unfold(1, 3, 2), x.diagonal(1), block.diagonal(-1, 3, 4))
    return *convolutions, transposed, F.conv3d(block, filters[:, None]), *pools, *adaptive, *positions, *views


def test_a_global_pool_of_channels_last(compiled):
    image, pool = torch.randn(2, 5, 3, 4).to(memory_format=torch.channels_last), torch.nn.AdaptiveAvgPool2d(1)
    assert_close(compiled(pool)(image), pool(image), check_stride=True)


def test_associative_scans(compiled):
    def fn(a, b):
        def combine(a, b, c, next_a, next_b, next_c):
            return [next_a * a, next_b + b * next_a, torch.maximum(c, next_c)]

        # The public function insists on a GPU.
        return torch.ops.higher_order.associative_scan(combine, [a, b, b + 1], ())

    a, b = torch.rand(9, 4), torch.randn(9, 4)
    states = list(itertools.accumulate(range(1, 9), lambda state, at: a[at] * state + b[at], initial=b[0]))
    assert_close(list(compiled(fn)(a, b)), [a.cumprod(0), torch.stack(states), b.cummax(0).values + 1])


def test_gradients_of_windows(compiled):
    def fn(image, filters, back):
        y = F.conv2d(image, filters, filters[:, 0, 0, 0], (2, 1), 1, (1, 2), groups=2)
        z = F.conv_transpose2d(y, back, None, 2, 1, (1, 0))
        pools = (F.max_pool2d(z, 3, 2, 1), F.avg_pool2d(z, 3, 2, 1, True, False))
        return sum(own.square().sum() for own in (*pools, F.adaptive_avg_pool2d(z, 4), F.adaptive_max_pool2d(z, 4)))

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 6, 7), (2, 2, 3, 2), (2, 1, 3, 3))]
    got, wanted = (torch.autograd.grad(own(*inputs), inputs) for own in (compiled(fn), fn))
    assert_close(got, wanted, rtol=1e-4, atol=1e-3)


def layouts(x, y, n, m):
    views = (
        x.T,
        x[1:, ::2],
        x[-1],
        x[:, None].expand(4, 2, 6),
        *x.split([1, 5], 1),
        *x.chunk(3),
        x.unbind(1)[2],
        x[9:],
    )
    joined = (torch.cat([x, n, y[None]]), torch.stack([x, x], 2), F.pad(x, [1, -2, 0, 1], value=3), x.repeat(2, 1, 2))
    changed = x.clone()
    changed[1], changed[:, 1:3], changed[::2, 5] = y, 0, y[:2]
    return *(view + 1 for view in views), *joined, changed, x.flip(0, 1), x.roll(2, 1), x.repeat_interleave(2, 0)


def constants(x, y, n, m):
    here = {"device": x.device}
    ranges = [torch.arange(*ends, **here) for ends in ([4], [9, 2, -3], [0.5, 2, 0.25])]
    typed = torch.arange(3, dtype=torch.float16, **here), torch.full([2], 3.7, dtype=torch.int32, **here)
    filled = torch.zeros_like(n), x.new_ones(2), torch.eye(3, **here)
    return *ranges, *typed, *filled, torch.tensor([1.0, -math.inf], **here) + x[0, :2]


def indexing(x, y, n, m):
    rows, columns, cube = torch.tensor([3, 0], device=x.device), n[0].abs(), x.view(2, 3, 4)
    reads = (
        F.embedding(m.abs(), x.T),
        x.index_select(1, columns),
        x.gather(1, m.abs()),
        x[:, n],
        x[rows[:, None], n[0]],
    )
    writes = (x.index_copy(0, rows, x[:2]), x.index_add(1, columns, x, alpha=2), x.scatter(1, m[:, :1].abs(), 9))
    puts = (x.index_put((rows, -rows), y[:2]), x.T.index_put((n[0],), y[0], True), x.index_put((n > 0,), y[0]))
    return *reads, *writes, *puts, cube[rows // 2, :, rows], aten.index_put(cube, (rows // 2, None, rows), y[:3])


def orders(x, y, n, m):
    odd = torch.where(n > 3, math.nan, x.round() * 0 + n)
    sorts = (
        *x.sort(),
        *odd.sort(dim=1, descending=True, stable=True),
        n.argsort(dim=0, stable=True),
        *x.topk(2, 0, False),
    )
    searches = (torch.searchsorted(x.sort()[0], x.round()), torch.bucketize(n, m[0].sort()[0], right=True))
    return *sorts, *searches, x.histc(5, -2, 3)


def scatters(x, y, n, m):
    targets, ends = m.abs() % 4, torch.tensor([0, 2, 2], device=x.device)
    plain = (x.scatter(1, x.argsort(1)[:3, :4], y.expand(4, 6)), x.scatter_add(0, targets[:, :5], x))
    ways = itertools.product(("sum", "prod", "mean", "amax", "amin"), (True, False))
    reduced = [x.scatter_reduce(1, targets, x * 0.5, way, include_self=own) for way, own in ways]
    bags = [F.embedding_bag(targets[0], x, ends, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")]
    return *plain, *reduced, *bags, n.index_reduce(1, targets[0], m, "mean")


def bits(x, y, n, m):
    narrow = (x * 150).to(torch.float8_e4m3fn), (x * 3e4).to(torch.float8_e5m2), (x / 500).to(torch.float8_e4m3fn)
    views = x.view(torch.int32), x.view(torch.uint8), x.bfloat16().view(torch.float32), n.int().view(torch.int64)
    return *(one.float() for one in narrow), narrow[2].T.view(torch.int8), (n > 0).view(torch.uint8), *views


def test_products_of_8_bits_and_of_groups(compiled):
    def products(a, b, rows, columns, x, codes, experts, ends):
        scaled = torch._scaled_mm(a, b.T, rows, columns, out_dtype=torch.bfloat16)
        return scaled, aten._weight_int8pack_mm(x, codes, columns[0].bfloat16()), torch._grouped_mm(x, experts.mT, ends)

    a, b = (torch.randn(16, 32).to(torch.float8_e4m3fn) for _ in range(2))
    rows, columns, x = torch.rand(16, 1), torch.rand(1, 16), torch.randn(16, 32).bfloat16()
    codes, experts = torch.randint(-127, 128, (16, 32), dtype=torch.int8), torch.randn(3, 16, 32).bfloat16()
    got = compiled(products)(a, b, rows, columns, x, codes, experts, torch.tensor([5, 5, 16], dtype=torch.int32))
    grouped = torch.cat([x[:5].float() @ experts[0].float().T, x[5:].float() @ experts[2].float().T])
    wanted = a.float() @ b.float().T * rows * columns, x.float() @ codes.float().T * columns.bfloat16(), grouped
    assert_close(got, tuple(one.bfloat16() for one in wanted))


@pytest.mark.parametrize(("rows", "ends"), [(5, [1, 1, 4]), (70, [0, 33, 33, 49, 66]), (200, [130, 200])])
def test_groups_may_be_empty_uneven_or_end_early(compiled, rows, ends):
    x, experts = torch.randn(rows, 16).bfloat16(), torch.randn(len(ends), 16, 8).bfloat16()
    got = compiled(lambda *inputs: torch._grouped_mm(*inputs))(x, experts, torch.tensor(ends, dtype=torch.int32))
    wanted = torch.zeros(rows, 8)
    for expert, start, end in zip(experts, [0, *ends], ends, strict=False):
        wanted[start:end] = x[start:end].float() @ expert.float()
    assert_close(got, wanted.bfloat16())


@pytest.mark.parametrize("second", [[20, 21, 50, 70], None])
def test_products_in_groups_follow_each_other(compiled, second):
    def fn(x, up, down, ends, others):
        gate, value = torch._grouped_mm(x, up, ends).chunk(2, -1)
        return torch._grouped_mm((gate + 1).relu() * value, down, others if second else ends)

    def by_groups(x, experts, ends):
        groups = [x[start:end] @ own for own, start, end in zip(experts, [0, *ends], ends, strict=False)]
        return F.pad(torch.cat(groups), (0, 0, 0, len(x) - ends[-1]))

    # Small integers, so that no order of a sum and no rounding matters.
    x, up, down = (torch.randint(-1, 2, shape).bfloat16() for shape in ((70, 8), (4, 8, 16), (4, 8, 8)))
    ends = [0, 33, 33, 66]
    gate, value = by_groups(x, up, ends).chunk(2, -1)
    wanted = by_groups((gate + 1).relu() * value, down, second or ends)
    assert_close(compiled(fn)(x, up, down, torch.tensor(ends).int(), torch.tensor(second or ends).int()), wanted)


def packed_for_tensor_cores(codes, inner):
    if codes.is_cuda:
        return torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), inner)
    words = torch.zeros(len(codes) // 8, codes.shape[1] // (16 * inner), 32, inner // 2, dtype=torch.int64)
    for tile, step, lane, run in itertools.product(*map(range, words.shape)):
        start = (step * inner + 2 * run) * 16 + lane % 4 * 2
        fields = (codes[tile * 8 + lane // 4, start + offset] for offset in (0, 8, 16, 24, 1, 9, 17, 25))
        words[tile, step, lane, run] = sum(field << 4 * at for at, field in enumerate(fields))
    return words.int()


@pytest.mark.parametrize(("group", "inner"), [(32, 4), (128, 2)])
def test_int4_weights_packed_by_pytorch(compiled, group, inner):
    x, codes = torch.randint(-3, 4, (3, 256)).bfloat16(), torch.randint(16, (16, 256))
    pairs = torch.randint(-4, 5, (256 // group, 16, 2)).bfloat16() / 4
    run = compiled(lambda x, packed, pairs: torch._weight_int4pack_mm(x, packed, group, pairs))
    scale, zero = pairs.float().repeat_interleave(group, 0).unbind(-1)
    wanted = x.float() @ ((codes.T - 8) * scale + zero)
    assert_close(run(x, packed_for_tensor_cores(codes, inner), pairs), wanted.bfloat16())


ELEMENTWISE = unary, activations, binary, selections, constants, bits
ALONG_AXES = reductions, scans, norms, products, windows, layouts, indexing, orders, scatters


@pytest.mark.parametrize("group", ELEMENTWISE + ALONG_AXES)
def test_operators(compiled, group):
    nonzero = torch.randint(1, 6, (4, 6)) * (torch.randint(0, 2, (4, 6)) * 2 - 1)
    inputs = torch.randn(4, 6) * 2, torch.randn(6), torch.randint(-5, 6, (4, 6)), nonzero
    got = compiled(group)(*inputs)
    assert_close(got, group(*inputs), equal_nan=True, rtol=1e-5, atol=1e-5)


def attention(q, k, v, mask, bias):
    attend = F.scaled_dot_product_attention
    plain = attend(q, q, q * 2, is_causal=True), attend(q, k, v, enable_gqa=True, scale=0.3)
    return *plain, attend(q[:, :2], k, v, mask), attend(q[:, 2:], k, v, bias)


@pytest.mark.parametrize("fallback", [False, True])
def test_a_boolean_mask_reaches_the_search_as_it_is(compiled, monkeypatch, fallback):
    def attend(q, k, v, last):
        mask = torch.arange(7, device=q.device) <= last
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, scale=0.3).transpose(1, 2).flatten(2)

    def refuse(self, args, settings):
        raise superopt.Error(self.text, "failed")

    q, k, v = (torch.randn(shape, dtype=torch.bfloat16) for shape in [(1, 3, 2, 8), (1, 2, 7, 8), (1, 2, 7, 8)])
    inputs = q, k, v, torch.tensor([[0], [3], [9]])
    assert_close(compiled(attend)(*inputs), attend(*inputs), rtol=2e-2, atol=2e-2)
    torch.compiler.reset()
    monkeypatch.setattr(Kernels, "solve", refuse)
    if fallback:
        assert torch.equal(compiled(attend, fallback=True)(*inputs), attend(*inputs))
    else:
        with pytest.raises(superopt.Error, match=r'"op": "where", "inputs": \["le_0", "mul_0", "-inf"\]'):
            compiled(attend)(*inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_and_its_gradient_with_rows_that_see_nothing(compiled, dtype):
    shapes = (1, 4, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    mask, bias = torch.rand(5, 7) > 0.4, torch.randn(5, 7, dtype=dtype)
    mask[1], bias[2], bias[3, :4] = False, -math.inf, -math.inf
    # PyTorch gives cuDNN a finite bias for a mask, so there a row that sees nothing has no zeros to compare.
    mask[1, 0] = mask.is_cuda and dtype == torch.bfloat16

    def results(function, dtype):
        outputs = function(*(tensor.to(dtype) for tensor in tensors), mask, bias.to(dtype))
        gradients = torch.autograd.grad(sum(output.float().sin().sum() for output in outputs), tensors)
        return [result.float() for result in (*outputs, *gradients)]

    for got, wanted in zip(results(compiled(attention), dtype), results(attention, torch.float32)):
        assert (got - wanted).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * wanted.norm()


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_the_attention_operators_of_cuda_translate_to_their_own_shapes(kind):
    """This runs nothing, so that the operators that only a GPU has are covered without one."""

    def both_ways(q, k, v, bias):
        forward = getattr(aten, f"_scaled_dot_product_{kind}_attention")
        backward = getattr(aten, f"_scaled_dot_product_{kind}_attention_backward")
        if kind == "flash":
            out, sums, *sizes, seed, offset, _ = forward(q, k, v)
            return out, sums, seed, *backward(q, q, k, v, out, sums, *sizes, 0.0, False, seed, offset)
        if kind == "efficient":
            out, sums, *seeds = forward(q, k, v, bias, True)
            return out, sums, *seeds, *backward(q, q, k, v, bias, out, sums, *seeds, 0.0, [True] * 4)
        out, sums, *sizes, seed, offset, _ = forward(q, k, v, bias, True)
        return out, sums, seed, *backward(q, q, k, v, out, sums, seed, offset, bias, *sizes, 0.0, False)

    shapes = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (2, 4, 5, 7)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    partition = Partition(make_fx(both_ways, tracing_mode="fake")(*tensors), Sizes([], {}), "meta", {})
    assert not partition.left and len(partition.parts) == 1
    part = partition.parts[0]
    outputs = [part.members[node] for node in part.outputs if part.members[node]]
    inputs = {node: {"name": traced.name} for traced, (node, _) in part.sources.items()}
    report = superopt.optimize(document(kind, inputs, outputs, {}), tune=False).report
    assert len(outputs) >= 5
    assert [(tuple(one["shape"]), one["dtype"]) for one in report["outputs"]] == [
        (node.shape, DTYPES[node.dtype]) for node in outputs
    ]
