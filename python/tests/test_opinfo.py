"""A seeded part of bench/opinfo.py. It runs in a process of its own, since PyTorch's test package changes settings."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
OPERATORS = [
    "add",
    "rsub",
    "div.trunc_rounding",
    "remainder",
    "pow",
    "clamp",
    "lt",
    "where",
    "log10",
    "bitwise_xor",
    "sum",
    "var_mean",
    "logsumexp",
    "argmax",
    "all",
    "cumsum",
    "cummax",
    "softmax",
    "addmm",
    "baddbmm",
    "index_fill",
    "index_add",
    "index_put",
    "__getitem__",
    "take",
    "roll",
    "tril",
    "arange",
    "slice_scatter",
    "cat",
    "nn.functional.group_norm",
    "nn.functional.pad.constant",
    "nn.functional.conv1d",
    "nn.functional.nll_loss",
]
SCRIPT = """
import json, os, sys, time
import opinfo
from superopt._aten import Node
from superopt._aten.translate import rule

def verdicts(*words):
    options = opinfo.parsed(words)
    return [opinfo.asdict(outcome) for outcome in opinfo.run(opinfo.tasks_of(options), options)]

# So that each worker need not load Dynamo.
opinfo.torch.compile(lambda x: x + 1, backend="aot_eager")(opinfo.torch.ones(1))
seeded = verdicts(*sys.argv[1:], "--dtypes", "bfloat16", "int8", "--samples", "1")
rule("neg")(lambda out, x: x)
rule("exp")(lambda out, x: Node("no_such_operator", x))
rule("abs")(lambda out, x: os._exit(1))
rule("cos")(lambda out, x: 1 / 0)
rule("sin")(lambda out, x: time.sleep(600))
# An empty result needs no rule, so one sample may not do.
few = "--dtypes", "float32", "--samples", "2"
spoiled = opinfo.FORKS and verdicts("neg", "exp", "abs", "cos", "tanh", *few) + verdicts("sin", *few, "--timeout", "1")
print(json.dumps([seeded, spoiled]))
"""


def test_samples_are_right_and_spoiled_rules_are_noticed():
    script = f"import sys; sys.path.insert(0, {str(BENCH)!r})\n{SCRIPT}"
    done = subprocess.run([sys.executable, "-c", script, *OPERATORS], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    seeded, spoiled = json.loads(done.stdout.splitlines()[-1])
    assert [one for one in seeded if one["verdict"] in ("wrong", "error")] == []
    assert {one["operator"] for one in seeded if one["verdict"] == "right"} == set(OPERATORS)
    if spoiled is False:
        pytest.skip("only a forked worker has the spoiled rules")
    assert {one["operator"]: one["verdict"] for one in spoiled if one["verdict"] != "right"} == {
        "neg": "wrong",
        "exp": "error",
        "abs": "error",
        "sin": "error",
        "cos": "unsupported",
    }
