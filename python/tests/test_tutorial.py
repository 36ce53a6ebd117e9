import re
import subprocess
import sys
from pathlib import Path

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def test_the_steps_that_need_no_gpu_do_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, []
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if language == "sh":
            printed.append(subprocess.check_output([sys.executable, "-m", *code.split()], text=True))
        elif "cuda" not in code:
            exec(code, names)
    assert names["error"] < 0.005
    assert "cumsum" in printed[0]
    assert "the kernels are proved" in printed[1]
