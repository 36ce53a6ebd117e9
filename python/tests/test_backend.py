"""What the back end keeps, what it leaves to PyTorch, and that neither changes a result."""

import json
import logging
import math
import subprocess
import sys

import pytest
import superopt
import torch
from superopt._backend import kernels, timing
from torch.testing import assert_close


@pytest.fixture
def searched(monkeypatch):
    """The graph files that reach the search."""
    graphs, optimize = [], kernels.native.optimize_text
    monkeypatch.setattr(kernels, "_SOLVED", {})
    monkeypatch.setattr(
        kernels.native, "optimize_text", lambda text, how: graphs.append(json.loads(text)) or optimize(text, how)
    )
    return graphs


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "race", lambda calls, device: None)


def test_the_back_end_is_found_without_an_import():
    code = """if True:
        import torch
        options = {"device": "emulator", "fallback": False}
        print(torch.compile(lambda x: (x + 1).sum(), backend="superopt", options=options)(torch.ones(3)).item())
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "6.0\n"


def sorted_twice(x):
    for _ in range(2):
        x = (x.sin() * 2).sort().values
    return x


def test_unsupported_operators_are_named_and_equal_regions_solved_once(compiled, caplog, searched, untimed):
    x = torch.randn(3, 5)
    assert_close(compiled(sorted_twice, fallback=True)(x), sorted_twice(x))
    assert len(searched) == 1 and "as an earlier region" in caplog.text
    assert "left to PyTorch: aten.sort.default (no graph operator computes it), 2 times" in caplog.text
    assert [record.levelno for record in caplog.records if record.name == "superopt"] == [logging.WARNING]


def test_without_fallback_they_are_an_error(compiled):
    with pytest.raises(superopt.Error, match=r"aten.sort.*float64") as raised:
        compiled(lambda x: sorted_twice(x).double())(torch.randn(3))
    assert raised.value.kind == "unsupported"


def test_independent_operators_do_not_split_a_region_and_random_numbers_keep_their_order(compiled, searched, untimed):
    def noisy(x):
        return (x.exp() + torch.rand(4, device=x.device)) * torch.randn(4, device=x.device)

    x = torch.randn(4)
    results = [torch.manual_seed(1) and function(x) for function in (compiled(noisy, fallback=True), noisy)]
    assert_close(*results)
    assert len(searched) == 1


def test_sizes_that_depend_on_data_stay_with_pytorch(compiled, caplog, untimed):
    def positives(x):
        return (x * 2)[x > 0].exp().sum() + 1

    x = torch.randn(9)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(positives, fallback=True)(x), positives(x))
    assert "depends on data" in caplog.text and "region 2" in caplog.text


def test_cpu_tensors_stay_with_pytorch_unless_emulated(caplog):
    assert torch.compile(torch.exp, backend="superopt")(torch.zeros(1)) == 1
    assert 'it runs on cpu; options={"device": "emulator"}' in caplog.text


@pytest.mark.parametrize("fallback, ours, kept", [(True, 3.0, False), (True, 1.0, True), (False, 3.0, True)])
def test_a_slower_region_stays_with_pytorch(compiled, caplog, monkeypatch, fallback, ours, kept):
    def step(count, x):
        return count.add_(1) * x

    monkeypatch.setattr(timing, "race", lambda calls, device: [call() for call in calls] and [ours, 2.0])
    function, count = compiled(step, fallback=fallback), torch.zeros(2)
    assert function(count, torch.ones(2)).tolist() == [1, 1]
    launches, launch = [], kernels.Launcher.launch
    monkeypatch.setattr(kernels.Launcher, "launch", lambda *args: launches.append(1) or launch(*args))
    assert function(count, torch.ones(2)).tolist() == [2, 2]
    assert bool(launches) == kept and ("3.0 us against PyTorch's 2.0 us: slower" in caplog.text) != kept


@pytest.mark.parametrize("options", [{"falback": False}, {"fallback": 0}, {"device": "tpu"}, {"budget": -1}])
def test_wrong_options_are_named(options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=next(iter(options))):
        torch.compile(torch.exp, backend="superopt", options=options)(torch.zeros(1))


def test_strided_and_misaligned_inputs(compiled):
    def function(x):
        return x * 2 + x.sum(1, keepdim=True)

    base, ours = torch.randn(80), compiled(function, dynamic=False)
    for x in (
        base[:24].view(4, 6),
        base[1:25].view(4, 6),
        base[:24].view(6, 4).T,
        base.view(4, 20)[:, 3:15:2],
        base[:6].expand(4, 6),
    ):
        assert_close(ours(x), function(x), check_stride=True)


def test_outputs_alias_what_they_do_in_pytorch(compiled):
    def function(x):
        y = x.T + 1
        return y, y[1], x.view(-1), x.clone(), x.clone()

    x = torch.randn(3, 4)
    outputs = compiled(function)(x)
    assert_close(outputs, function(x), check_stride=True)
    homes = [tensor.untyped_storage().data_ptr() for tensor in (x, *outputs)]
    assert [homes.index(home) for home in homes] == [0, 1, 1, 0, 4, 5]


def update(cache, count, row):
    before = cache.sum(0)
    cache.index_copy_(0, count, row[None])
    count += 1
    return before, cache.sum(0)


def shift(cache, count, row):
    cache.copy_(cache.flip(0) + row)
    return cache[1]


def swap(cache, count, row):
    old = cache[0].clone()
    cache[0] = row
    row.copy_(old)
    return old


def read_late(cache, count, row):
    old = cache.clone()
    cache *= 2
    return (cache * row).sort().values + old


@pytest.mark.parametrize("function", [update, shift, swap, read_late])
def test_mutation(compiled, function, untimed):
    ours = compiled(function, fallback=function is read_late, dynamic=False)
    for view in (
        lambda base: base[:20].view(5, 4),
        lambda base: base[1:21].view(5, 4),
        lambda base: base[:20].view(4, 5).T,
    ):
        theirs = [torch.randn(24), torch.tensor([1]), torch.randn(4)]
        mine = [tensor.clone() for tensor in theirs]
        for _ in range(2):
            assert_close(ours(view(mine[0]), *mine[1:]), function(view(theirs[0]), *theirs[1:]))
            assert_close(mine, theirs)


def test_a_cache_is_updated_in_place(compiled, searched):
    compiled(update)(torch.randn(6, 4), torch.tensor([1]), torch.randn(4))
    assert searched[0]["in_place"].keys() == {"scatter_0", "add_0"}


def test_a_mutated_input_that_overlaps_another(compiled, untimed):
    def function(a, b):
        a.mul_(2)
        return a[:2].sum() + b

    mine, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close(compiled(function, fallback=True)(mine[:4], mine[2:]), function(theirs[:4], theirs[2:]))
    assert_close(mine, theirs)


def test_only_frozen_parameters_are_constant(compiled, searched):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
            self.trained = torch.nn.Parameter(torch.ones(3))
            self.written = torch.nn.Parameter(torch.ones(4), requires_grad=False)
            self.buffer = torch.nn.Buffer(torch.ones(5))

        def forward(self, x):
            return torch.cat([self.frozen, self.trained, self.written.mul_(2), self.buffer, x])

    with torch.no_grad():
        compiled(Model())(torch.ones(6))
    constant = {declared["shape"][0]: declared["constant"] for declared in searched[0]["inputs"]}
    assert constant == {2: True, 3: False, 4: False, 5: False, 6: False}


def test_a_marked_range_of_sizes_is_built_once(compiled, caplog, untimed):
    def function(x, row):
        longer = torch.cat([x, row]).T.softmax(1) / x.shape[0] + torch.arange(x.shape[0] + 1, device=x.device)
        return longer[:, -1], longer.flatten().sort().values[: x.shape[0]], x.shape[0] + 1

    ours = compiled(function, fallback=True)
    for rows in (5, 2, 4, 7):
        x, row = torch.randn(rows, 3), torch.randn(1, 3)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=7)
        assert_close(ours(x, row), function(x, row), check_stride=True)
    assert caplog.text.count("forward graph") == 1 and "from 2 to 7" in caplog.text


def test_other_sizes_are_built_by_octaves(compiled, caplog):
    ours = compiled(lambda x: x.exp().mean(0), dynamic=True)
    for rows in range(5, 17):
        x = torch.randn(rows)
        assert_close(ours(x), x.exp().mean(0))
    assert caplog.text.count("forward graph") == 2 and "from 5 to 8" in caplog.text and "from 9 to 16" in caplog.text


def test_python_floats_that_change_neither_split_a_region_nor_rebuild_it(compiled, caplog):
    def function(x, scale):
        return (x.exp() * scale + (1 - scale)) / math.sqrt(x.shape[0])

    ours = compiled(function, dynamic=True)
    for rows, scale in ((5, 0.5), (7, 2.5), (8, -3.0)):
        x = torch.randn(rows)
        assert_close(ours(x, scale), function(x, scale))
    assert caplog.text.count("forward graph") == 1 and "region 2" not in caplog.text


def test_sizes_that_cannot_stay_open_are_built_one_by_one_up_to_a_limit(compiled, caplog, monkeypatch, untimed):
    monkeypatch.setattr(superopt._backend, "_MOST_BUILDS", 2)
    ours = compiled(lambda x: x[::2] * 2, dynamic=True, fallback=True)
    for rows in range(9, 14):
        x = torch.randn(rows)
        assert_close(ours(x), x[::2] * 2)
    assert caplog.text.count("region 1") == 2 and caplog.text.count("other sizes are left to PyTorch") == 1


def test_training_with_changing_sizes_and_an_optimizer(compiled, untimed):
    def train(wrap):
        torch.manual_seed(2)
        layers = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.ReLU(), torch.nn.Linear(6, 1)
        model = torch.nn.Sequential(*layers)
        function, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for rows in (3, 5, 7):
            optimizer.zero_grad()
            function(torch.randn(rows, 4)).mul_(2).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    assert_close(train(compiled), train(lambda model: model), rtol=1e-4, atol=1e-5)


def test_a_later_process_finds_the_search_in_the_cache_whatever_its_data(compiled, searched):
    reports = []
    for scale in (1, 100):
        torch.compiler.reset()
        kernels._SOLVED.clear()
        compiled(lambda x: x.cos().sum(0) * 0.37)(torch.randn(3, 11) * scale)
        reports += [json.loads(launcher.optimized.report_json()) for launcher in kernels._SOLVED.values()]
    assert [report["cached"] for report in reports] == [False, True] and searched[0] != searched[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_tuned_region_is_timed_against_pytorch(caplog):
    def function(x):
        return (x.sin() * x.cos() + 1).softmax(-1)

    x = torch.randn(1024, 1024, device="cuda")
    assert_close(torch.compile(function, backend="superopt", options={"budget": 3})(x), function(x))
    assert "us against PyTorch's" in caplog.text and "slower" not in caplog.text
