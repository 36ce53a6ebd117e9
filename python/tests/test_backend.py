"""What the back end keeps, what it leaves to PyTorch, and that neither changes a result."""

import json
import logging
import math
import subprocess
import sys

import pytest
import superopt
import torch
from superopt._backend import graph, kernels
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


def test_the_back_end_is_found_without_an_import():
    code = """if True:
        import torch
        options = {"device": "emulator", "fallback": False}
        print(torch.compile(lambda x: (x + 1).sum(), backend="superopt", options=options)(torch.ones(3)).item())
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "6.0\n"


def angle_twice(x):
    for _ in range(2):
        x = (x.sin() * 2).atan()
    return x


def test_unsupported_operators_are_named_and_equal_regions_solved_once(compiled, caplog, searched, untimed):
    x = torch.randn(3, 5)
    assert_close(compiled(angle_twice, fallback=True)(x), angle_twice(x))
    assert len(searched) == 1 and "as an earlier region" in caplog.text
    assert (
        "left to PyTorch: aten.atan.default (no graph operator computes its step prims.atan.default), 2 times"
        in caplog.text
    )
    assert [record.levelno for record in caplog.records if record.name == "superopt"] == [logging.WARNING]


def test_without_fallback_they_are_an_error(compiled):
    with pytest.raises(superopt.Error, match=r"aten.atan.*float64") as raised:
        compiled(lambda x: angle_twice(x).double())(torch.randn(3))
    assert raised.value.kind == "unsupported"


def test_independent_operators_do_not_split_a_region_and_random_numbers_keep_their_order(compiled, searched, untimed):
    def noisy(x):
        return (x.exp() + torch.rand(4, device=x.device)) * torch.randn(4, device=x.device)

    x = torch.randn(4)
    with torch._inductor.config.patch(fallback_random=True):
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


@pytest.mark.parametrize(
    "options",
    [{"falback": False}, {"fallback": 0}, {"device": "tpu"}, {"budget": -1}, {"save": 1}, {"exclude": "cumsun"}],
)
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
    return (cache * row).atan() + old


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
        return longer[:, -1], longer.flatten().atan()[: x.shape[0]], x.shape[0] + 1

    ours = compiled(function, fallback=True)
    for rows in (5, 2, 4, 7):
        x, row = torch.randn(rows, 3), torch.randn(1, 3)
        if rows == 5:
            torch._dynamo.mark_dynamic(x, 0, min=2, max=7)
        assert_close(ours(x, row), function(x, row), check_stride=True)
    assert caplog.text.count("forward graph") == 1 and "from 2 to 7" in caplog.text


def test_other_sizes_are_built_by_octaves(compiled, caplog):
    ours = compiled(lambda x: x.exp().mean(0), dynamic=True)
    for rows in [5, 17, 64, 65, 100, 128, 129, 256]:
        x = torch.randn(rows)
        assert_close(ours(x), x.exp().mean(0))
    assert caplog.text.count("forward graph") == 3
    assert all(f"from {ends}" in caplog.text for ends in ("2 to 64", "65 to 128", "129 to 256"))


def test_short_sizes_keep_their_octaves_where_padding_would_cost(compiled, caplog):
    compiled(lambda x: x[:, :4].exp(), dynamic=None)(maybe_dynamic(torch.randn(5, 1 << 14)))
    assert "from 5 to 8" in caplog.text


def maybe_dynamic(x):
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def test_python_floats_that_change_neither_split_a_region_nor_rebuild_it(compiled, caplog):
    def function(x, scale):
        return (x.exp() * scale + (1 - scale)) / math.sqrt(x.shape[0])

    ours = compiled(function, dynamic=True)
    for rows, scale in ((5, 0.5), (7, 2.5), (8, -3.0)):
        x = torch.randn(rows)
        assert_close(ours(x, scale), function(x, scale))
    assert caplog.text.count("forward graph") == 1 and "region 2" not in caplog.text


def test_sizes_that_cannot_stay_open_are_built_one_by_one_up_to_a_limit(compiled, caplog, monkeypatch, untimed):
    monkeypatch.setattr(graph, "_MOST_BUILDS", 2)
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


def test_regions_are_saved_and_the_log_gives_each_kernel(compiled, caplog, searched, tmp_path):
    compiled(lambda x: x.exp().sum(0), save=tmp_path / "regions")(torch.randn(3, 5))
    (folder,) = (tmp_path / "regions").iterdir()
    assert json.loads((folder / "report.json").read_text())["proof"]["status"] == "proved"
    assert f"saved in {folder}" in caplog.text and "bytes of workspace" in caplog.text and "floor" in caplog.text


@pytest.mark.parametrize("name", ["linear", "aten.addmm.default", ["cumsum", torch.ops.aten.addmm]])
def test_an_operator_can_be_kept_out(compiled, caplog, searched, untimed, name):
    def function(x, w, b):
        return torch.nn.functional.linear(x, w, b).tanh()

    args = torch.randn(2, 3), torch.randn(4, 3), torch.randn(4)
    assert_close(compiled(function, exclude=name)(*args), function(*args))
    assert [node["op"] for node in searched[0]["nodes"]] == ["tanh"] and "addmm.default (excluded)" in caplog.text


def test_a_workspace_limit_reaches_the_search(compiled, monkeypatch):
    limits, optimize = [], kernels.native.optimize_text
    monkeypatch.setattr(
        kernels.native, "optimize_text", lambda text, how: limits.append(how.max_workspace) or optimize(text, how)
    )
    compiled(lambda x: x.sin().sum(1), max_workspace=512)(torch.randn(3, 7))
    assert limits == [512]


def test_an_update_that_copies_its_buffer_is_warned_of(compiled, caplog, untimed):
    def function(cache, at, row):
        before = cache.atan()
        return cache.index_copy_(0, at, row).sum(0) + before

    compiled(function, fallback=True)(torch.randn(5, 4), torch.tensor([1]), torch.randn(1, 4))
    assert "copies its whole buffer" in caplog.text


def test_a_write_into_pages_touches_only_its_rows(compiled, caplog):
    def function(pool, pages, slots, rows):
        pool[pages, slots] = rows
        return pool[pages].sum((1, 2))

    inputs = torch.randn(5, 4, 3), torch.tensor([3, 0]), torch.tensor([1, 2]), torch.randn(2, 3)
    ours, theirs = ([one.clone() for one in inputs] for _ in range(2))
    assert_close((compiled(function)(*ours), ours), (function(*theirs), theirs))
    assert "whole buffer" not in caplog.text


def masked_attention(q, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)


def test_attention_keeps_its_forward_gradient(compiled):
    def function(q, tangent, mask):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.func.jvp(lambda q: masked_attention(q, mask), (q,), (tangent,))

    args = torch.randn(1, 1, 3, 4), torch.randn(1, 1, 3, 4), torch.ones(3, 3, dtype=torch.bool).tril()
    assert_close(compiled(function, budget=0)(*args), function(*args))


def test_attention_on_distributed_tensors(untimed):
    from torch.distributed import HashStore, destroy_process_group, init_process_group
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the group "fake")

    def function(q, mask):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return masked_attention(q, mask)

    init_process_group("fake", store=HashStore(), rank=0, world_size=1)
    try:
        local = torch.randn(1, 2, 3, 4), torch.ones(3, 3, dtype=torch.bool).tril()
        spread = [DTensor.from_local(tensor, init_device_mesh("cpu", (1,))) for tensor in local]
        ours = torch.compile(function, backend="superopt", options={"device": "emulator"}, fullgraph=True)
        assert_close(ours(*spread).to_local(), function(*local))
    finally:
        destroy_process_group()
