"""Runs the studies behind docs/pruning.md and writes their tables into it. Needs no GPU.

python bench/pruning.py SUPEROPT OUT

The cost model and the pruners are judged on the recording that the model is fitted to, and on one that it is not.
"""

import csv
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

Row = dict[str, str]

BENCH = Path(__file__).parent
GRAPHS = sorted(map(str, (BENCH / "workloads/paper").glob("*.json")))
SUITE = sorted(map(str, BENCH.glob("workloads/*/*.json")))
FITTED, HELD_OUT = BENCH / "recordings/paper-h200.json", BENCH / "recordings/held-out/paper-h100.json"
PAGE = BENCH.parent / "docs/pruning.md"
PRUNERS = ["infeasible", "dominated", "floor", "slow-plans", "slow-families", "slow-instances"]
GROUNDS = ["plan", "engine", "intervals", "core", "solver"]
# The others only act on measured times.
BEFORE_TIMING = ["infeasible", "floor", "slow-plans", "slow-families"]


def study(name: str, *options: str, graphs: list[str] = GRAPHS) -> list[Row]:
    folder = Path(sys.argv[2]) / name
    subprocess.run([sys.argv[1], "study", *graphs, *options, "-o", folder], check=True, stdout=subprocess.DEVNULL)
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


def where(rows: list[Row], **wanted: str) -> list[Row]:
    return [row for row in rows if wanted.items() <= row.items()]


def numbers(rows: list[Row], column: str) -> list[float]:
    return [float(row[column]) for row in rows]


def total(rows: list[Row], column: str, digits: int = 0) -> str:
    return f"{sum(numbers(rows, column)):,.{digits}f}"


def share(rows: list[Row], column: str, combine: Callable[[list[float]], float] = max) -> str:
    return f"{combine(numbers(rows, column)):.1%}"


def table(title: str, head: str, rows: Iterable[list[str]]) -> None:
    """Replaces the table under the page's heading, and prints it."""
    lines = [f"| {head} |", f"|{'---|' * (head.count('|') + 1)}", *(f"| {' | '.join(row)} |" for row in rows)]
    block = "\n".join([f"### {title}", *lines, ""])
    text, found = re.subn(rf"### {re.escape(title)}\n(\|.*\n)*", lambda _: block, PAGE.read_text())
    if not found:
        sys.exit(f"{PAGE} has no heading {title}")
    PAGE.write_text(text)
    print(block)


def whole_space(rows: list[Row]) -> None:
    base = where(rows, pruners="all")

    def line(label: str, removed: str) -> list[str]:
        own = where(rows, pruners=label)
        gain = max(1 - a / b for a, b in zip(numbers(own, "predicted_us"), numbers(base, "predicted_us")))
        work = [total(own, "families"), total(own, "costed"), total(own, "cpu_seconds", 1)]
        return [label, removed, *work, f"{gain:.1%}"]

    lines = [line("all", ""), *(line(f"without:{name}", total(base, f"removed:{name}")) for name in BEFORE_TIMING)]
    head = "pruners | it had removed | families | instances costed | CPU s | largest gain in predicted time"
    table("Pruners on the whole space", head, lines)


def sound_removals(rows: list[Row]) -> None:
    def line(label: str, own: list[Row]) -> list[str]:
        sides = where(own, pruners="none"), where(own, pruners="sound")
        work = [total(side, column, digits) for column, digits in (("costed", 0), ("cpu_seconds", 1)) for side in sides]
        return [label, *work, *(total(sides[1], f"refuted:{ground}") for ground in GROUNDS)]

    folders = {Path(graph).stem: Path(graph).parent.name for graph in SUITE}
    lines = [line(name, [r for r in rows if folders[r["graph"]] == name]) for name in sorted(set(folders.values()))]
    head = " | ".join(["workloads | costed: none | sound | CPU s: none | sound", *GROUNDS])
    table("Sound pruners with a known best time", head, [*lines, line("all", rows)])


def recorded_space(title: str, rows: list[Row]) -> None:
    def line(label: str) -> list[str]:
        own = where(rows, pruners=label)
        removed = sum(float(row[f"recorded_removed:{name}"]) for row in own for name in PRUNERS)
        count = "" if label == "all" else f"{removed:,.0f}"
        regrets = [share(own, "kept_regret"), total(own, "timed"), share(own, "regret", statistics.mean)]
        return [label, count, *regrets, share(own, "regret")]

    labels = ["none", *(f"only:{name}" for name in PRUNERS), "sound", "all"]
    head = "pruners | candidates removed | worst regret of those left | timed | search's mean regret | worst"
    table(title, head, map(line, labels))


def cost_model(by_recording: dict[str, list[Row]]) -> None:
    def line(recording: str, row: Row) -> list[str]:
        counts = [row["recorded"], row["stale"], row["below_bound"], total([row], "recorded_best_us", 2)]
        regrets = [share([row], column) for column in ("top1_regret", "top10_regret", "top30_regret", "regret")]
        return [recording, row["graph"], *counts, *regrets]

    head = "recording | workload | candidates | stale | below their bound | best µs | top 1 | top 10 | top 30 | tuned"
    table("The cost model's regret", head, (line(name, row) for name, rows in by_recording.items() for row in rows))


def concrete(recorded: list[list[Row]], whole: list[list[Row]]) -> None:
    def line(symbolic: Row, listed: Row, free: Row, unbounded: Row) -> list[str]:
        a, b, c, d = numbers([symbolic, listed, free, unbounded], "cpu_seconds")
        projected = d * float(free["combinations"]) / float(unbounded["enumerated"])
        slower = float(unbounded["predicted_us"]) / float(free["predicted_us"])
        return [symbolic["graph"], f"{a:.2f}", f"{b:.2f}", f"{b / a:.0f}x", f"{c:.2f}", f"{d:.1f}"] + [
            f"{slower:.2f}x",
            f"{projected:.0e}",
        ]

    head = "workload | recording: symbolic | concrete | ratio | whole space: symbolic | concrete, cut off"
    table(
        "Symbolic against concrete, in CPU s", f"{head} | its predicted time | to finish", map(line, *recorded, *whole)
    )


def enumeration(rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        return [
            row["operators_completed"],
            total([row], "prefixes"),
            row["discoveries"],
            total([row], "cpu_seconds", 1),
        ]

    def line(pruned: Row, whole: Row) -> list[str]:
        return [pruned["graph"], pruned["operators"], *cells(pruned), *cells(whole)]

    columns = "complete to | prefixes | new programs | CPU s"
    lines = map(line, where(rows, pruners="all"), where(rows, pruners="without:subterm"))
    table(
        "Enumeration with and without `subterm`", f"workload | operators | with: {columns} | without: {columns}", lines
    )


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    without = ",".join(f"without:{name}" for name in BEFORE_TIMING)
    whole = study("whole", "--no-tune", "--pruners", f"all,{without}", "--budget", "600")
    only = ",".join(f"only:{name}" for name in PRUNERS)
    replay = ["--replay", str(FITTED)]
    each = ["--pruners", f"all,sound,none,{only}", "--budget", "600"]
    replayed = study("replay", *replay, *each)
    names = {sweep["graph"]["name"] for sweep in json.loads(HELD_OUT.read_text())["sweeps"]}
    held_out = study("held-out", "--replay", str(HELD_OUT), *each, graphs=[g for g in GRAPHS if Path(g).stem in names])
    listed = study("concrete-replay", *replay, "--strategies", "concrete", "--budget", "600")
    unbounded = study("concrete", "--no-tune", "--strategies", "concrete", "--budget", "10")
    enumerated = study(
        "enumerate", "--no-tune", "--strategies=enumerate", "--pruners=all,without:subterm", "--budget=10"
    )
    best = ["--best-from", str(BENCH / "recordings/tuning/suite-h200.json")]
    sound_removals(study("sound", *best, "--pruners", "none,sound", "--budget", "600", graphs=SUITE))
    whole_space(whole)
    recorded_space("Pruners on the fitted recording", replayed)
    recorded_space("Pruners on the held-out recording", held_out)
    cost_model({"fitted": where(replayed, pruners="all"), "held out": where(held_out, pruners="all")})
    concrete([where(replayed, pruners="all"), listed], [where(whole, pruners="all"), unbounded])
    enumeration(enumerated)


if __name__ == "__main__":
    main()
