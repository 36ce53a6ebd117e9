"""A program written against the Python package: it uses every public name and argument. Give it an empty folder."""

import json
import subprocess
import sys
from pathlib import Path

import superopt
import torch
from superopt import Error, Program, export, load, optimize
from torch.testing import assert_close

HERE = Path(__file__).parent


def programs(scratch):
    assert {"Error", "Program", "export", "load", "optimize"} <= set(superopt.__all__) and superopt.__version__
    options = {"target": "sm_80", "budget": 60, "tune": False, "seed": 1, "numerics": "strict", "cache": False}
    layer = optimize(graph=HERE / "layer.onnx", device="emulator", dims={"batch": 2}, **options)
    assert isinstance(layer, Program) and "proof" in str(layer) and "layer_launch" in layer.cuda_source
    assert (layer.report["target"], layer.report["numerics"]) == ("sm_80", "strict")
    layer.write(folder=scratch / "layer")
    for folder in (str(scratch / "layer"), HERE / "folders/layer"):
        assert load(folder=folder, device="emulator")(torch.eye(2)).tolist() == [[1, 2], [3, 0]]

    searched = optimize(json.loads((HERE / "tally.json").read_text()), device="emulator")
    for tally in (searched, load(HERE / "folders/tally", device="emulator")):
        x, total = torch.arange(12.0).view(3, 4), torch.full([4], 100.0)
        twice, new_total = tally(x, total=total)
        assert twice.equal(2 * x) and total.tolist() == new_total.tolist() == [112, 115, 118, 121]

    try:
        load(scratch / "nowhere", device=torch.device("cuda:0"))
    except Error as error:
        assert error.kind == "io"
    else:
        raise AssertionError("a missing folder was loaded")
    assert (Error("why").kind, Error(message="why", kind="failed").kind) == ("invalid", "failed")


def modules(scratch):
    module, x = torch.nn.Linear(4, 2).requires_grad_(False), torch.randn(3, 4)
    graph = export(module=module, example_inputs=[x], path=scratch / "linear.json")
    assert graph == json.loads((scratch / "linear.json").read_text())
    assert_close(optimize(graph, device="emulator")(x, **module.state_dict()), module(x))

    options = {"target": "sm_80", "budget": 60, "tune": False, "seed": 1, "numerics": "stable", "cache": False}
    compiled = torch.compile(module, backend="superopt", options={"device": "emulator", "fallback": False, **options})
    assert_close(compiled(x), module(x))


def commands(scratch):
    def output(*words):
        return subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True, text=True)

    assert superopt.__version__ in output("superopt", "--version").stdout
    # With nothing left to do, a sweep needs no cluster.
    command = ["--command", f"{sys.executable} -m superopt", "--address", "local"]
    done = output("superopt.sweep", "tune", "-o", HERE / "folders", *command, HERE / "tally.json", "--", "--no-tune")
    assert "done before" in done.stderr
    study = ["study", "--output", scratch / "study", HERE / "layer.onnx", "--dim", "batch=2", "--no-tune"]
    output("superopt", *study)
    assert "layer" in output("superopt.sweep", *study, *command).stdout


if __name__ == "__main__":
    for part in (programs, modules, commands):
        part(Path(sys.argv[1]))
