"""Runs output folders under compute-sanitizer's memcheck and racecheck.

    python3 bench/sanitize.py FOLDER...
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

TOOLS = ("memcheck", "racecheck")
CALLER = """
#include "{source}"
static void* filled(size_t bytes, int byte) {{
  void* memory = nullptr;
  if (bytes && (cudaMalloc(&memory, bytes) || cudaMemset(memory, byte, bytes))) exit(1);
  return memory;
}}
int main() {{
  const void* inputs[] = {{{inputs} nullptr}};
  void* outputs[] = {{{outputs} nullptr}};
  void* workspace = filled({name}_workspace_bytes(nullptr), 0);
  // Twice, so that one call's kernels overlap the other's.
  for (int call = 0; call < 2; ++call) if ({name}_launch(inputs, outputs, nullptr, workspace, nullptr)) return 1;
  return cudaDeviceSynchronize() != cudaSuccess;
}}
"""


def allocations(tensors: list[dict[str, Any]]) -> str:
    """Floats are filled with a small number, and integers with 0, which is a valid index."""
    calls = []
    for tensor in tensors:
        bits = re.search(r"\d+", tensor["dtype"])
        size = math.prod(tensor["shape"]) * (int(bits[0]) if bits else 8) // 8
        calls.append(f"filled({size}ull, {0x2C if 'f' in tensor['dtype'] else 0}), ")
    return "".join(calls)


def problems(folder: Path) -> list[str]:
    report = json.loads((folder / "report.json").read_text())
    (name,) = re.findall(r"int (\w+)_launch\(", (folder / "kernel.h").read_text())
    tensors = {key: allocations(report[key]) for key in ("inputs", "outputs")}
    arch = report["target"].removeprefix("sm_")
    with tempfile.TemporaryDirectory() as scratch:
        caller, program = Path(scratch, "caller.cu"), Path(scratch, "caller")
        caller.write_text(CALLER.format(source=(folder / "kernel.cu").resolve(), name=name, **tensors))
        flags = f"-gencode=arch=compute_{arch},code=[sm_{arch},compute_{arch}]"
        subprocess.run(["nvcc", "-O3", "-lineinfo", flags, caller, "-o", program], check=True)
        found = []
        for tool in TOOLS:
            command: list[str | Path] = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", program]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
            if run.returncode or not re.search(r"SUMMARY: 0 (errors|hazards)", run.stdout):
                found.append(f"{tool}:\n{run.stdout[:1200]}{run.stderr[:300]}")
    print(f"{folder.name}: {''.join(found) or 'clean'}", flush=True)
    return found


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        sys.exit(any(list(pool.map(problems, map(Path, sys.argv[1:])))))
