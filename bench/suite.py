"""Optimizes workloads, measures the output folders with the yardstick, and prints one table.

    python3 bench/suite.py [GROUP | WORKLOAD | FILE]... [--superopt PATH] [-- SUPEROPT OPTIONS]

Each workload's folder and standard error, and the yardstick's figures, are kept in --out.
`publish.py` turns its results.json into the tables of docs/performance.md.
"""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
Record = dict[str, Any]


def choose(words: list[str]) -> list[Path]:
    suite = sorted((BENCH / "workloads").glob("*/*.json"))
    known = suite + sorted((BENCH / "varied").glob("*.json"))
    chosen: list[Path] = []
    for word in words:
        found = [path for path in known if word in (path.stem, path.parent.name)]
        if not found and not Path(word).is_file():
            sys.exit(f"{word} is no group, workload or file")
        chosen += found or [Path(word)]
    return list(dict.fromkeys(chosen)) or suite


def run(command: list[str | Path], log: Path, timeout: float) -> str | None:
    """Why the command failed, or None. A command that runs too long is killed with its children."""
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True) as process:
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            return f"no result in {timeout:g} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    last_line = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    return f"exit {process.returncode}: {last_line[:120]}" if process.returncode else None


def read(path: Path) -> Record:
    record: Record = json.loads(path.read_text())
    return record


def name_of(graph: Path) -> str:
    return str(read(graph).get("name", graph.stem))


def measure(graphs: list[Path], args: argparse.Namespace) -> tuple[Record, dict[str, str]]:
    """The yardstick's rows, and why any is missing. After a crash it starts again with the next workload."""
    rows: Record = {}
    failures: dict[str, str] = {}
    figures = args.out / "measure.json"
    while graphs:
        figures.unlink(missing_ok=True)
        command: list[str | Path] = [sys.executable, BENCH / "yardstick/measure.py", *graphs, "--bundles", args.out]
        command += ["--peers", args.peers, "--json", figures]
        failure = run(command, args.out / f"measure.{len(failures)}.log", args.timeout + 10 * len(graphs))
        if figures.exists():
            measured = read(figures)
            recorded = [read(path) for path in (BENCH / "yardstick").glob("h*.json")]
            same_card: Record = next((r["workloads"] for r in recorded if r["device"] == measured["device"]), {})
            for name, row in measured["workloads"].items():
                times = (same_card.get(name, row) if args.peers == "none" else row)["us"]
                rows[name] = row | {"device": measured["device"]}
                rows[name] |= {"peer": min(us for peer, us in times.items() if peer != "superopt")}
        graphs = [graph for graph in graphs if name_of(graph) not in rows]
        if graphs:
            failures[name_of(graphs.pop(0))] = f"yardstick: {failure}"
    figures.write_text(json.dumps(rows, indent=1))
    return rows, failures


def first_choice_us(log: Path) -> float | None:
    """The time of the cost model's own choice, which tuning tries first."""
    found = re.search(r"([\d.]+) us \([\d.]+ predicted\) plan 0 ", log.read_text(errors="replace"))
    return float(found[1]) if found else None


def without_dependent_launch(graphs: list[Path], args: argparse.Namespace) -> Record:
    """The yardstick's rows for the same kernels, each launched only when the one before has ended."""
    out = args.out / "serial"
    for name in map(name_of, graphs):
        (out / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(args.out / name / "kernel.h", out / name)
        source = (args.out / name / "kernel.cu").read_text()
        serial, changes = re.subn(r"(programmaticStreamSerializationAllowed = )1", r"\g<1>0", source)
        if not changes:
            sys.exit(f"{name} has no dependent launch to switch off")
        (out / name / "kernel.cu").write_text(serial)
    return measure(graphs, argparse.Namespace(out=out, peers="none", timeout=args.timeout))[0]


def table(reports: dict[str, Record], rows: Record, failures: dict[str, str]) -> str:
    targets = read(BENCH / "yardstick/targets.json")
    columns = ("seconds", "timed", "kernels", "own us", "floor", "target", "us", "peer", "ratio")
    lines = [f"{'workload':26}" + "".join(f"{column:>9}" for column in columns)]
    ratios = []
    for name, report in reports.items():
        row = rows.get(name, {})
        us, peer = row.get("us", {}).get("superopt"), row.get("peer")
        ratio = peer / us if us else None
        ratios += [ratio] if ratio else []
        cells = [report["wall_s"], report["search"]["timed"], len(report["kernels"]), report["time_us"]]
        cells += [report["floor_us"], targets.get(name, {}).get("target_us"), us, peer, ratio]
        texts = ("-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells)
        lines.append(f"{name:26}" + "".join(f"{text:>9}" for text in texts))
    lines += [f"{name:26}FAILED {why}" for name, why in failures.items()]
    if ratios:
        lines.append(f"geometric mean over {len(ratios)}: {statistics.geometric_mean(ratios):.2f}x")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--superopt", default=str(BENCH.parent / "target/release/superopt"))
    parser.add_argument("--out", type=Path, default=Path("out/suite"))
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each run of superopt")
    parser.add_argument("--peers", choices=["none", "best", "all"], default="none", help="as in measure.py")
    parser.add_argument("--no-measure", action="store_true", help="skip the yardstick")
    parser.add_argument("--serial", nargs="+", default=[], help="workloads to time without dependent launch too")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    args, options = parser.parse_args(words[:split]), words[split + 1 :]
    args.out.mkdir(parents=True, exist_ok=True)

    graphs = {name_of(graph): graph for graph in choose(args.workloads)}
    reports: dict[str, Record] = {}
    failures: dict[str, str] = {}
    for name, graph in graphs.items():
        start = time.monotonic()
        command: list[str | Path] = [args.superopt, graph, "-o", args.out / name, "-v", *options]
        if failure := run(command, args.out / f"{name}.log", args.timeout):
            failures[name] = failure
        else:
            reports[name] = read(args.out / name / "report.json") | {"wall_s": time.monotonic() - start}
            reports[name]["first_choice_us"] = first_choice_us(args.out / f"{name}.log")
        print(f"{name}: {failure or reports[name]['time_us']}", file=sys.stderr, flush=True)

    rows, missing = measure([] if args.no_measure else [graphs[name] for name in reports], args)
    failures |= missing | {name: row["failed"]["superopt"] for name, row in rows.items() if "superopt" in row["failed"]}
    print(table(reports, rows, failures), flush=True)
    results = {name: {"group": graphs[name].parent.name, "report": reports[name]} | rows[name] for name in rows}
    (args.out / "results.json").write_text(json.dumps(results))
    if args.serial:
        for name, row in without_dependent_launch(choose(args.serial), args).items():
            results[name]["serial_us"] = row["us"]["superopt"]
        (args.out / "results.json").write_text(json.dumps(results))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
