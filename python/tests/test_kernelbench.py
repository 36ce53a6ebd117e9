import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "bench/kernelbench.py"
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.closure = lambda x: self.linear(x)

    def forward(self, x):
        return {}

def get_init_inputs():
    return []

def get_inputs():
    return [torch.rand(4, 8)]
"""


def test_a_half_is_counted_and_a_second_run_goes_on(tmp_path):
    def run(problems):
        for name, result in problems.items():
            (path := tmp_path / "KernelBench" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(PROBLEM.format(result))
        command = [sys.executable, SCRIPT, tmp_path, "odd", "--out", tmp_path, "--", "--small"]
        return subprocess.run(command, capture_output=True, text=True).stdout

    run({"level1/1_a": "self.closure(x).softmax(-1)", "level1/2_even": "1 / 0", "level1/3_b": "x - x"})
    report = run({"level1/1_a": "1 / 0", "level2/1_c": "torch.rand_like(x)", "level2/3_d": "x.tolist() and x + 1"})
    assert "| level1 | 2 | 2 | 2 | 0 |" in report
    assert "| level2 | 2 | 1 | 1 | 0 |" in report
    assert "alike for the whole batch: level1/3" in report
    assert "Not judged: level2/1" in report
    assert "Needs the fallback: level2/3: not traced" in report
