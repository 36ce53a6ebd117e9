"""Races one half of KernelBench through the back end, with its default options, against `torch.compile`.

    python3 bench/kernelbench.py CHECKOUT {odd,even} [--levels 1 2 3] [-- RACE OPTIONS]

CHECKOUT is a clone of ScalingIntelligence/KernelBench. Results are kept in --out as they come, and a second run goes
on where the first one stopped. superopt is developed on the odd half alone. For a card with less than 82 GB, add
`-- --memory GB`.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from suite import BENCH, Record, read

RACE = ["--fallback", "--peers", "compile", "--budget", "3", "--jobs", "16", "--memory", "82", "--resume"]
# Within this, a problem may just as well have stayed with Inductor.
TIE = 1.02


def problems(checkout: Path, half: str, levels: list[int]) -> list[Path]:
    def number(path: Path) -> int:
        return int(path.stem.split("_")[0])

    folders = (checkout / "KernelBench" / f"level{level}" for level in levels)
    paths = (path for folder in folders for path in sorted(folder.glob("[0-9]*_*.py"), key=number))
    return [path for path in paths if number(path) % 2 == (half == "odd")]


def ratio(row: Record) -> float | None:
    times = row.get("us", {})
    return float(times["compile"] / times["superopt"]) if {"compile", "superopt"} <= times.keys() else None


def is_right(row: Record) -> bool:
    return not row["failed"].keys() & {"superopt", "harness"}


def unjudged(row: Record) -> str | None:
    """Why a failure says nothing of superopt's kernels."""
    if "superopt" in row["failed"] and row.get("is_eager_off"):
        return "eager PyTorch is itself over 10% off"
    if "superopt" in row["failed"] and any("whole graph is left to PyTorch" in text for text in row["log"]):
        return f"it stays with Inductor, which fails: {row['failed']['superopt']}"
    cause: str | None = row["failed"].get("harness")
    return cause


def is_uniform(row: Record) -> bool:
    return bool(row.get("is_constant") or row.get("collapses"))


def table(rows: Record) -> list[str]:
    """A line for each level, and one for all. A problem whose output is constant or collapses counts in no speed."""
    lines = [
        "| level | problems | right | need no fallback | timed | faster | geometric mean | lowest |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for level in [*sorted({name.split("/")[0] for name in rows}), "all"]:
        own = [row for name, row in rows.items() if level in ("all", name.split("/")[0])]
        right = list(filter(is_right, own))
        ratios = [gain for row in right if not is_uniform(row) and (gain := ratio(row))]
        supported = [row for row in own if row.get("unsupported") == []]
        counts = [own, right, supported, ratios, [gain for gain in ratios if gain > TIE]]
        speeds = (f"{mean(ratios):.2f}x" if ratios else "" for mean in (statistics.geometric_mean, min))
        lines.append("| " + " | ".join([level, *(str(len(some)) for some in counts), *speeds]) + " |")
    return lines


def exceptions(rows: Record) -> list[str]:
    causes: dict[str, Callable[[Record], object]] = {
        "Wrong or failed": lambda row: not unjudged(row) and row["failed"].get("superopt"),
        "Not judged": unjudged,
        "Output is constant, or alike for the whole batch": lambda row: is_uniform(row) and f"{ratio(row) or 0:.2f}x",
        "Needs the fallback": lambda row: "; ".join(row.get("unsupported", [])),
    }
    found = ((title, name, cause(row)) for title, cause in causes.items() for name, row in rows.items())
    return [f"- {title}: {name}: {' '.join(str(why).split())}" for title, name, why in found if why]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("half", choices=["odd", "even"])
    parser.add_argument("--levels", type=int, nargs="+", choices=[1, 2, 3], default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=Path("out/kernelbench"))
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    args, options = parser.parse_args(words[:split]), words[split + 1 :]
    if not (files := problems(args.checkout, args.half, args.levels)):
        parser.error(f"{args.checkout} has no {args.half} problems in KernelBench/level*")
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / f"{args.half}.json"
    race = subprocess.run([sys.executable, BENCH / "yardstick/race.py", *files, *RACE, "--json", results, *options])
    if results.exists():
        rows = read(results)
        print("", *table(rows), "", *exceptions(rows), sep="\n")
    return race.returncode


if __name__ == "__main__":
    sys.exit(main())
