"""`optimize`, `load`, `export` and the command."""

import json
import operator
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import superopt
import torch
from torch.testing import assert_close

GRAPH = {
    "name": "project",
    "inputs": [
        {"name": "x", "shape": [3, 16], "dtype": "f32"},
        {"name": "w", "shape": [8, 16], "dtype": "f32", "constant": True},
    ],
    "nodes": [{"name": "n", "op": "rms_norm", "inputs": ["x"]}, {"name": "y", "op": "linear", "inputs": ["n", "w"]}],
    "outputs": ["y"],
}


def project(x, w):
    return torch.nn.functional.rms_norm(x, [16], eps=1e-6) @ w.T


@pytest.fixture
def program(engine):
    return superopt.optimize(GRAPH, device=engine, tune=False)


def test_a_program_takes_any_layout_by_position_or_name(program):
    x, w = torch.randn(49)[1:].view(3, 16), torch.randn(16, 8).T
    assert_close(program(x, w), project(x, w))
    assert_close(program(w=w, x=x), project(x, w))
    assert program.report["name"] == "project" and "project_launch" in program.cuda_source and "proof" in str(program)


def test_threads_share_a_program(program, device):
    def agrees(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return all(torch.allclose(program(*inputs), project(*inputs), atol=1e-5) for _ in range(5))

    inputs = [(torch.randn(3, 16), torch.randn(8, 16)) for _ in range(8)]
    float(inputs[-1][-1].sum())
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, inputs))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_first_call_can_be_captured():
    x, w = torch.randn(3, 16, device="cuda"), torch.randn(16, 8, device="cuda").T
    program, graph = superopt.optimize(GRAPH, budget=2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = program(x, w)
    x.normal_()
    graph.replay()
    assert_close(y, project(x, w))
    assert program.report["tuned"]


def test_wrong_arguments_are_named():
    program, x, w = superopt.optimize(GRAPH, device="emulator"), torch.zeros(3, 16), torch.zeros(8, 16)
    for call, message in [
        (lambda: program(x), "input 'w' is missing"),
        (lambda: program(x, w, w), "expected 2 inputs, and got 3"),
        (lambda: program(x, w, x=x), "input 'x' is given twice"),
        (lambda: program(x, v=w), "there is no input 'v'"),
        (lambda: program(x.half(), w), r"must be torch.float32\[3, 16\], and is torch.float16"),
        (lambda: program(x, 1), "input 'w' must be a dense tensor"),
        (lambda: program(x, w.to("meta")), "input 'w' is on meta"),
        (lambda: superopt.optimize(GRAPH, tune=False)(x, w), 'CPU tensors with device="emulator"'),
        (lambda: superopt.optimize(GRAPH | {"outputs": ["z"]}), '"z"'),
        (lambda: superopt.optimize(GRAPH | {"outputs": {1}}), "not JSON"),
        (lambda: superopt.optimize(GRAPH, numerics="fast"), "numerics must be"),
        (lambda: superopt.optimize(GRAPH, seed=-1), "seed must be"),
    ]:
        with pytest.raises(superopt.Error, match=message):
            call()
    with pytest.raises(superopt.Error, match="cannot read") as raised:
        superopt.load("/no/such/folder")
    assert pickle.loads(pickle.dumps(raised.value)).kind == "io"


def test_the_command_writes_a_folder_that_loads(tmp_path, engine):
    (tmp_path / "g.json").write_text(json.dumps(GRAPH))
    command = shutil.which("superopt", path=Path(superopt.__file__).parents[1] / "bin") or "superopt"
    subprocess.run([command, "g.json", "-o", "out", "--no-tune"], cwd=tmp_path, check=True)
    assert subprocess.run([command, "none.json"], cwd=tmp_path).returncode == 2
    x, w = torch.randn(3, 16), torch.randn(8, 16)
    assert_close(superopt.load(tmp_path / "out", device=engine)(x, w), project(x, w))


def test_searching_needs_no_pytorch(tmp_path):
    code = (
        f"import superopt, sys; superopt.optimize({GRAPH}, tune=False).write('out'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "out/kernel.cu").exists()


def test_an_exported_module_gives_its_results(tmp_path, engine):
    module = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    module.linear1.requires_grad_(False)
    x, mask = torch.randn(2, 5, 16), torch.rand(5, 5).triu(1) > 0.5
    graph = superopt.export(module, (x, mask), tmp_path / "layer.json")
    assert json.loads((tmp_path / "layer.json").read_text()) == graph
    assert [declared["name"] for declared in graph["inputs"]][:2] == ["src", "src_mask"]
    assert [declared["name"] for declared in graph["inputs"] if declared.get("constant")] == [
        "linear1.weight",
        "linear1.bias",
    ]
    program = superopt.optimize(tmp_path / "layer.json", device=engine, tune=False)
    assert_close(program(x, mask, **module.state_dict()), module(x, mask))


def test_a_module_that_changes_a_buffer_exports_in_place(engine):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.ones(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    program = superopt.optimize(superopt.export(Counter(), torch.ones(3)), device=engine, tune=False)
    base = torch.ones(6)
    doubled, total = program(torch.arange(3.0), base[::2])
    assert doubled.tolist() == [2, 4, 6] and base.tolist() == [1, 1, 2, 1, 3, 1] and total.data_ptr() == base.data_ptr()


def test_an_exported_graph_finds_every_tensor_of_its_module(engine):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Embedding(70, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 70)
            )
            self.layers[2].weight = self.layers[0].weight
            self.unsaved = torch.nn.Buffer(torch.randn(70), persistent=False)
            self.plain = torch.randn(70)

        def forward(self, ids, shift):
            return self.layers(ids) * self.unsaved + self.plain * torch.tensor([*range(70)]) - shift

    module, examples = Model().eval(), {"shift": torch.randn(70), "ids": torch.tensor([3, 69])}
    graph = superopt.export(module, examples)
    state = {one["name"]: operator.attrgetter(one["name"])(module) for one in graph["inputs"][2:]}
    program = superopt.optimize(graph, device=engine, tune=False)
    assert_close(program(**examples, **state), module(**examples), rtol=1e-4, atol=1e-4)


def test_an_input_that_is_overwritten_may_overlap_others_and_autograd_notices(engine):
    inputs = [{"name": name, "shape": [4], "dtype": "f32"} for name in ("cache", "rows")]
    nodes = [
        {"name": "at", "op": "literal", "value": [3, 2, 1, 0], "dtype": "i64"},
        {"name": "new", "op": "scatter", "inputs": ["cache", "at", "rows"]},
        {"name": "y", "op": "sub", "inputs": ["new", "rows"]},
    ]
    graph = {"inputs": inputs, "nodes": nodes, "outputs": ["y", "new"], "in_place": {"new": "cache"}}
    program, cache = superopt.optimize(graph, device=engine, tune=False), torch.arange(4.0)
    loss = (torch.ones(4, requires_grad=True) * cache).sum()
    assert [result.tolist() for result in program(cache, cache)] == [[3, 1, -1, -3], [3, 2, 1, 0]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    both = graph | {"in_place": {"new": "cache", "y": "rows"}}
    with pytest.raises(superopt.Error, match="overlap, and both change"):
        superopt.optimize(both, device=engine, tune=False)(cache, cache)


def test_export_names_every_unsupported_operator():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x.atan().lgamma() + 1

    with pytest.raises(superopt.Error, match="aten.atan.*aten.lgamma"):
        superopt.export(Model(), torch.ones(3))


def test_run_time_sizes_follow_from_the_inputs(engine):
    inputs = [{**GRAPH["inputs"][0], "shape": ["rows", 16]}, GRAPH["inputs"][1]]
    graph = GRAPH | {"dims": [{"name": "rows", "min": 0, "max": 6, "tune": [3]}], "inputs": inputs}
    program, w = superopt.optimize(graph, device=engine, tune=False), torch.randn(8, 16)
    for x in (torch.randn(rows, 16) for rows in range(7)):
        assert_close(program(x, w), project(x, w))
    with pytest.raises(superopt.Error, match="rows must be from 0 to 6, and is 7"):
        program(torch.randn(7, 16), w)
