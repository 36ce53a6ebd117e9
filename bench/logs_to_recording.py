"""Turns the logs of `superopt -v` into a recording of the candidates that tuning timed, for `make fit`.

    python3 bench/logs_to_recording.py LIKE OUT LOG...

LIKE is any recording from the same kind of card. NAME.log must lie beside the output folder NAME, as suite.py leaves it.
"""

import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

TRIED = re.compile(r"([\d.]+) us \([\d.]+ predicted\) plan (\d+) \((.*?)\) (\[.*)")
KERNEL = re.compile(r"\[(\d+)\.\.(\d+)\] (.*?): (.*)")

# Its first and last definition, its family and its sizes.
Kernel = tuple[int, int, str, str]


def candidates(log: str) -> dict[tuple[str, tuple[Kernel, ...]], list[float]]:
    """The times of each variant and its kernels. Within a round, a line names only the kernel that it changes."""
    times, bases = defaultdict(list), dict[str, dict[int, Kernel]]()
    for line in log.splitlines():
        if " timing" in line:
            bases.clear()
        elif tried := TRIED.search(line):
            us, plan, variant, text = tried.groups()
            named = {int(a): (int(a), int(b), *rest) for part in text.split("; ") for a, b, *rest in KERNEL.findall(part)}
            kernels = tuple((bases.setdefault(plan, named) | named).values())
            # A kernel that is launched twice is named once, which leaves a gap.
            if [kernel[0] for kernel in kernels] == [0, *(kernel[1] for kernel in kernels[:-1])]:
                times[variant, kernels].append(float(us))
    return times


def position(items: list[Any], item: Any) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


def sweep(log: Path) -> dict[str, Any]:
    kernels: dict[tuple[str, int, int], Any] = {}
    plans = defaultdict(list)
    for (variant, parts), times in candidates(log.read_text()).items():
        places, picks = [], []
        for start, end, label, text in parts:
            new = {"variant": variant, "definitions": {"start": start, "end": end}, "families": [], "instances": []}
            kernel, sizes = kernels.setdefault((variant, start, end), new), dict(re.findall(r"(\w+)=(\d+)", text))
            family = position(kernel["families"], [label, list(sizes)])
            places.append(list(kernels).index((variant, start, end)))
            picks.append(position(kernel["instances"], [family, list(map(int, sizes.values()))]))
        plans[tuple(places)].append([picks, round(statistics.median(times), 3)])
    return {
        "graph": json.loads((log.with_suffix("") / "input.graph.json").read_text()),
        **{"draws": 0, "rounds": 0, "seconds": 0},
        "kernels": list(kernels.values()),
        "plans": [{"kernels": places, "times": times} for places, times in plans.items()],
    }


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    like, out, *logs = map(Path, sys.argv[1:])
    recording = json.loads(like.read_text()) | {"sweeps": list(map(sweep, logs))}
    out.write_text(json.dumps(recording, separators=(",", ":")))
