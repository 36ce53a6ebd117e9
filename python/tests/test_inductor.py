"""Inductor compiles what superopt leaves, and superopt's kernels stay only where they beat its code."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from superopt._backend import build, graph, inductor, kernels, options, region, replay, screen, timing
from torch._dynamo import lookup_backend
from torch._inductor import compile_fx
from torch.testing import assert_close

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def lowered(monkeypatch):
    """The operators of each graph that reaches Inductor."""
    graphs, forward = [], compile_fx.compile_fx_forward

    def record(module, *args, **kwargs):
        graphs.append({str(node.target) for node in module.graph.nodes if node.op == "call_function"})
        return forward(module, *args, **kwargs)

    monkeypatch.setattr(compile_fx, "compile_fx_forward", record)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield graphs


@pytest.fixture
def launches(monkeypatch):
    made, launch = [], kernels.Launcher.launch
    monkeypatch.setattr(kernels.Launcher, "launch", lambda *args: made.append(1) or launch(*args))
    return made


@pytest.fixture
def racing(monkeypatch, launches):
    """Races in the emulator, where a call takes `times[True]` if it launches superopt's kernels."""
    times = {True: 1e3, False: 2e3, "host": 20.0, "their host": 10.0}

    def race(calls, device, undo=lambda: None):
        def time(call):
            undo()
            before = len(launches)
            call()
            return times[len(launches) > before]

        return [(time(call), time(call))[1] for call in calls]

    monkeypatch.setattr(options.Options, "races", True)
    monkeypatch.setattr(timing, "race", race)
    monkeypatch.setattr(timing, "host_us", lambda calls, undo: [times["host"], times["their host"]])
    monkeypatch.setattr(region, "_RACED", {})
    monkeypatch.setattr(build, "slow_operators", lambda *_: {})
    monkeypatch.setattr(compile_fx, "compile_fx", lambda module, *_, **__: module.forward)
    return times


def test_what_is_left_is_compiled_around_the_regions(compiled, caplog, lowered, monkeypatch):
    def function(cache, at, row):
        cache.index_copy_(0, at, row.exp())
        return cache.sum(0).double().cos().float().tanh(), cache[1]

    monkeypatch.setattr(options.Options, "races", False)
    ours = compiled(function, fallback=True)
    theirs = [torch.randn(5, 4), torch.tensor([1]), torch.randn(1, 4)]
    mine = [tensor.clone() for tensor in theirs]
    with torch.inference_mode():
        for _ in range(2):
            assert_close(ours(*mine), function(*theirs), check_stride=True)
            assert_close(mine, theirs)
    (operators,) = lowered
    assert {"aten.cos.default", "superopt.region_1.default"} <= operators
    assert not {"aten.exp.default", "aten.tanh.default"} & operators
    assert "Inductor fails" not in caplog.text


def test_one_compilation_serves_a_range_of_sizes_in_both_passes(compiled, caplog, lowered, monkeypatch):
    def function(x):
        return (x.exp().T.atan() * x.shape[0]).sum(1)

    monkeypatch.setattr(options.Options, "races", False)
    ours = compiled(function, fallback=True)
    for rows in (5, 7, 6):
        x = torch.randn(rows, 3)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        assert_close(ours(x), function(x))
    assert len(lowered) == 1
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(one(x).sum(), x) for one in (ours, function)))
    assert "Inductor fails" not in caplog.text


def test_cpu_tensors_go_to_inductor_unless_emulated(caplog, lowered):
    assert torch.compile(lambda x: x.view(1, 1), backend="superopt")(torch.ones(1)) == 1
    assert 'it runs on cpu; options={"device": "emulator"}' in caplog.text
    assert len(lowered) == 1


def test_without_inductor_the_rest_runs_eagerly(compiled, caplog, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(compile_fx, "compile_fx", fail)
    ours, x = compiled(lambda x: x.exp().atan(), fallback=True), torch.randn(4)
    assert_close([ours(x), ours(x)], [x.exp().atan()] * 2)
    assert "since Inductor fails: no compiler" in caplog.text


@pytest.mark.parametrize(
    ("fallback", "time", "kept"), [(True, 3e3, False), (True, 1990.0, False), (True, 1e3, True), (False, 3e3, True)]
)
def test_a_slower_function_stays_with_pytorch(compiled, caplog, racing, launches, monkeypatch, fallback, time, kept):
    def step(count, x):
        return count.add_(1) * x

    racing[True] = time
    monkeypatch.setattr(options.Options, "races", fallback)
    function, count = compiled(step, fallback=fallback), torch.zeros(2)
    assert function(count, torch.ones(2)).tolist() == [1, 1]
    launches.clear()
    assert function(count, torch.ones(2)).tolist() == [2, 2]
    assert bool(launches) == kept
    assert (f"left to PyTorch: {time} us against torch.compile's 2000.0 us" in caplog.text) != kept


CALLS = []


@torch.library.custom_op("superopt_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(1)
    return x.clone()


counted.register_fake(torch.empty_like)


@pytest.mark.parametrize(("time", "kept"), [(3e3, False), (1e3, True)])
def test_beside_a_foreign_operator_only_the_regions_race(compiled, caplog, racing, launches, time, kept):
    racing[True] = time
    CALLS.clear()
    function, count = compiled(lambda count: counted(count.add_(1) * 2), fallback=True), torch.zeros(2)
    assert function(count).tolist() == [2, 2]
    launches.clear()
    assert function(count).tolist() == [4, 4]
    assert (len(CALLS), bool(launches)) == (2, kept)
    assert ("3000.0 us against PyTorch's 2000.0 us: slower" in caplog.text) != kept


@pytest.mark.parametrize("is_foreign", [False, True])
def test_pytorch_is_timed_only_on_an_operators_real_operands(compiled, racing, monkeypatch, is_foreign):
    def function(table, counts):
        table = counted(table) if is_foreign else table
        return table.index_select(0, counts.cumsum(0))

    raced, race = [], timing.race
    monkeypatch.setattr(build, "slow_operators", screen.slow_operators)
    monkeypatch.setattr(screen, "_SCREENED", {})
    monkeypatch.setattr(timing, "bytes_per_us", lambda _: math.inf)
    monkeypatch.setattr(timing, "race", lambda calls, *rest: raced.append(calls) or race(calls, *rest))
    table, counts = torch.randn(64, 64), torch.randint(3, (20,))
    compiled(function, fallback=True)(table, counts)
    alone = [call.args for call, *others in raced if not others and len(getattr(call, "args", ())) == 2]
    gathers = [operands for operands in alone if torch.equal(operands[1], counts.cumsum(0))]
    assert_close(gathers, [] if is_foreign else [(table, counts.cumsum(0))])


@torch._inductor.config.patch(fallback_random=True)
def test_a_race_leaves_no_trace_in_training(compiled, caplog, racing):
    def step(wrap):
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())
        function, hooked = wrap(lambda x: model(x) * torch.rand(4, device=x.device)), []
        model[0].weight.register_hook(hooked.append)
        function(torch.randn(5, 3)).square().sum().backward()
        return model.state_dict(), model[0].weight.grad, hooked, torch.rand(2)

    assert_close(step(lambda one: compiled(one, fallback=True)), step(lambda one: one), rtol=1e-4, atol=1e-4)
    assert "the whole graph takes" in caplog.text


def test_a_race_inside_a_checkpoint(compiled, racing):
    x = torch.randn(4, requires_grad=True)
    ours = compiled(lambda x: x.sin().exp(), fallback=True)
    result = torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False)
    assert_close(torch.autograd.grad(result.sum(), x)[0], x.sin().exp() * x.cos())


def test_kernels_that_keep_the_host_too_busy_serve_only_in_cuda_graphs(compiled, racing, launches, monkeypatch):
    racing["host"] = 3e3
    ours, x = compiled(torch.exp, fallback=True), torch.zeros(2)
    ours(x)
    for is_captured in (False, True):
        launches.clear()
        monkeypatch.setattr(timing, "is_capturing", lambda now=is_captured: now)
        assert ours(x).tolist() == [1, 1]
        assert bool(launches) == is_captured


@pytest.mark.parametrize(
    ("captured_us", "their_host_us", "host_us", "serves"),
    [
        (3e3, 1.5e3, 20.0, [True, False]),
        (None, 1.5e3, 20.0, [True, False]),
        (3e3, 1.5e3, 3e3, [False, False]),
        (1.9e3, 1.5e3, 20.0, [True, True]),
        (None, 10.0, 20.0, [True, True]),
    ],
    ids=["loses", "cannot be captured", "loses both ways", "wins", "is too far ahead to be raced"],
)
def test_a_cuda_graph_gets_the_winner_of_captured_calls(
    compiled, racing, launches, monkeypatch, captured_us, their_host_us, host_us, serves
):
    def replays(calls, device, undo):
        if captured_us is None:
            raise torch.OutOfMemoryError("no room for a pool")
        racing[True] = captured_us
        return calls

    racing |= {"their host": their_host_us, "host": host_us}
    monkeypatch.setattr(timing, "replays", replays)
    monkeypatch.setattr(replay, "obstacle", lambda _: None)
    ours, x = compiled(torch.exp, fallback=True), torch.zeros(2)
    ours(x)
    for is_captured, is_ours in zip((False, True), serves, strict=True):
        launches.clear()
        monkeypatch.setattr(timing, "is_capturing", lambda now=is_captured: now)
        assert ours(x).tolist() == [1, 1]
        assert bool(launches) == is_ours


@pytest.mark.parametrize(("other", "is_captured"), [(torch.lgamma, True), (torch.linalg.inv, False)])
def test_an_operator_that_may_wait_for_the_gpu_is_not_captured(compiled, racing, monkeypatch, other, is_captured):
    captures = []
    racing["their host"] = 1.5e3
    monkeypatch.setattr(timing, "replays", lambda calls, *_: captures.append(calls) or calls)
    monkeypatch.setattr(replay, "obstacle", lambda _: None)
    x = torch.eye(3)
    assert_close(compiled(lambda x: other(x.exp()), fallback=True)(x), other(x.exp()))
    assert bool(captures) == is_captured


def test_training_that_loses_in_a_cuda_graph_is_left_to_pytorch(compiled, racing, caplog, monkeypatch):
    racing["their host"] = 1.5e3
    monkeypatch.setattr(timing, "replays", lambda calls, *_: racing.update({True: 3e3}) or calls)
    monkeypatch.setattr(replay, "obstacle", lambda _: None)
    compiled(torch.sin, fallback=True)(torch.zeros(2, requires_grad=True))
    assert "left to PyTorch: in a CUDA graph, they take 3000.0 us" in caplog.text


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_graph_can_be_retained_after_a_race_where_it_can_without(compiled, caplog, racing, monkeypatch, dynamic):
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda module, examples, **_: lookup_backend("aot_eager")(module, examples)
    )
    racing[True] = 3e3
    x, w = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    total = compiled(lambda x, w: (x @ w @ w).sum(), fallback=True, dynamic=dynamic)(x, w)
    gradient = torch.autograd.grad(total, w, retain_graph=not dynamic)
    assert_close(gradient, torch.autograd.grad((x @ w @ w).sum(), w))
    assert "no race" not in caplog.text


def test_a_backward_pass_that_writes_is_not_rehearsed(compiled, caplog, racing):
    class Tally(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seen):
            ctx.save_for_backward(seen)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].add_(gradient.abs().sum())
            return gradient * 2, None

    seen = torch.zeros(())
    compiled(lambda x, seen: Tally.apply(x, seen), fallback=True)(
        torch.ones(3, requires_grad=True), seen
    ).sum().backward()
    assert seen == 3
    assert "cannot be repeated" in caplog.text


def test_negative_integers_beyond_the_last_build(compiled, caplog, monkeypatch):
    monkeypatch.setattr(options.Options, "races", False)
    monkeypatch.setattr(graph, "_MOST_BUILDS", 1)
    monkeypatch.setattr(compile_fx, "compile_fx", lambda module, *_, **__: module.forward)
    ours = compiled(lambda x, k: x + k, fallback=True)
    assert [ours(torch.zeros(1), k).item() for k in range(-2, -8, -1)] == list(range(-2, -8, -1))
    assert "other sizes are left" in caplog.text
    assert "Inductor fails" not in caplog.text


def test_a_failing_race_leaves_the_function_to_pytorch(compiled, caplog, racing, monkeypatch):
    monkeypatch.setattr(build, "slow_operators", lambda *_: 1 / 0)
    count = torch.zeros(1)
    assert compiled(lambda count: count.add_(1) * 3, fallback=True)(count) == 3
    assert "left to PyTorch: ZeroDivisionError" in caplog.text


def test_compiled_code_is_only_reused_where_its_guards_hold(monkeypatch):
    def guarding(module, examples, **_):
        assert examples[0] < 10
        return module

    monkeypatch.setattr(compile_fx, "compile_fx", guarding)
    sizes = torch.fx.experimental.symbolic_shapes.ShapeEnv()
    size = sizes.create_symintnode(sizes.create_symbol(5, torch._dynamo.source.LocalSource("n")), hint=5)
    symbol = size.node.expr
    serves = inductor.compiled(lambda n: [n], [size], {symbol: 5}, options.parse({}, None)).serves
    assert [serves({symbol: value}) for value in (5, 9, 10)] == [True, True, False]


@needs_gpu
def test_a_tuned_function_is_timed_against_inductor(caplog):
    def function(x, gain, w):
        return F.linear(F.rms_norm(x, (1024,), gain), w)

    args = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((8, 1024), 1024, (1024, 1024))]
    ours = torch.compile(function, backend="superopt", options={"budget": 2})
    assert_close(ours(*args), function(*args), rtol=0.03, atol=0.5)
    assert "the whole graph takes" in caplog.text


@needs_gpu
def test_one_slow_operator_is_cut_out_alone(caplog):
    def function(table, ids, gain):
        return F.rms_norm(F.embedding(ids, table), (256,), gain)

    table, gain = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((50000, 256), 256))
    args = table, torch.randint(50000, (8192,), device="cuda"), gain
    ours = torch.compile(function, backend="superopt", options={"budget": 1})
    gradients = [torch.autograd.grad(one(*args).sin().sum(), (table, gain)) for one in (ours, function)]
    assert_close(*gradients, rtol=1e-3, atol=1e-2)
    assert "backward graph\n  region 1" in caplog.text
    assert "embedding_dense_backward.default (slow" in caplog.text


@needs_gpu
@pytest.mark.parametrize("fallback", [False, True])
def test_reduce_overhead_replays(caplog, launches, monkeypatch, fallback):
    monkeypatch.setattr(timing, "MARGIN", 0)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Tanh()).cuda()
    twin, how = copy.deepcopy(model), {"mode": "reduce-overhead", "fallback": fallback, "tune": False}
    ours = torch.compile(model, backend="superopt", options=how)
    for _ in range(6):
        launches.clear()
        x = torch.randn(8, 64, device="cuda")
        results = [
            torch.autograd.grad(one(x).square().sum(), own[0].weight) for one, own in ((ours, model), (twin, twin))
        ]
        assert_close(*results, rtol=1e-3, atol=1e-3)
        assert_close(model.state_dict(), twin.state_dict())
        del results
    assert torch._inductor.cudagraph_trees.get_manager(0).roots
    assert not launches
    assert "left to PyTorch" not in caplog.text
