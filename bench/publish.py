"""Writes a run of suite.py into docs/performance.md, between the comments that name the section, and draws its chart.

    python3 bench/publish.py SECTION out/suite/results.json
"""

import re
import statistics
import sys
from pathlib import Path

from suite import BENCH, Record, read

DOCS = BENCH.parent / "docs"
ROW_HEIGHT, LABEL_WIDTH, BAR_WIDTH = 20, 190, 430


def ratio(result: Record) -> float:
    return float(result["peer"] / result["us"]["superopt"])


def seconds_of(report: Record) -> float:
    return float(report["search"]["seconds"] + report["proof"]["seconds"])


def cell(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def table(results: Record) -> str:
    targets = read(BENCH / "yardstick/targets.json")
    rows = []
    for name, result in results.items():
        report, us = result["report"], result["us"]["superopt"]
        peers = {peer: time for peer, time in result["us"].items() if peer != "superopt"}
        rows.append(
            {
                "workload": name,
                "µs": cell(us),
                "target": cell(targets.get(name, {}).get("target_us") if "H100" in result["device"] else None),
                "best peer": f"{min(peers, key=peers.__getitem__)} {cell(result['peer'])}",
                "ratio": f"{ratio(result):.2f}x",
                "floor / time": f"{report['floor_us'] / us:.0%}",
                "kernels": str(len(report["kernels"])),
                "serial µs": cell(result.get("serial_us")),
                "tuning s": cell(seconds_of(report)),
            }
        )
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] + ["--:"] * (len(columns) - 1), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(results: Record) -> str:
    reports = [result["report"] for result in results.values()]
    seconds = [seconds_of(report) for report in reports]
    untuned = [report["first_choice_us"] / report["time_us"] for report in reports if report["first_choice_us"]]
    lost = [f"{name} ({ratio(result):.2f}x)" for name, result in results.items() if round(ratio(result), 2) < 1]
    proved = sum(report["proof"]["status"] == "proved" for report in reports)
    devices = " and ".join(sorted({result["device"] for result in results.values()}))
    mean = statistics.geometric_mean(map(ratio, results.values()))
    return (
        f"- On an {devices}, the geometric mean over the best peer is **{mean:.2f}x**.\n"
        f"- Slower than the best peer: {', '.join(lost) or 'none'}.\n"
        f"- {proved} of {len(reports)} are proved.\n"
        f"- Tuning takes {statistics.median(seconds):.1f} s in the median, and at most {max(seconds):.1f} s.\n"
        f"- The cost model's first choice takes {statistics.geometric_mean(untuned):.2f} times as long as the tuned "
        f"kernels in the geometric mean, and at most {max(untuned):.2f} times."
    )


def chart(results: Record) -> str:
    ranked = sorted(((ratio(result), name) for name, result in results.items()), reverse=True)
    unit, height = BAR_WIDTH / max(ranked[0][0], 1), ROW_HEIGHT * (len(ranked) + 2)
    parts = [f'<rect width="100%" height="100%" fill="white"/><text x="{LABEL_WIDTH}" y="16" font-weight="bold">']
    parts.append("Speed relative to the best of PyTorch's options</text>")
    for row, (value, name) in enumerate(ranked):
        top, colour = ROW_HEIGHT * (row + 1.5), "#2b6cb0" if round(value, 2) >= 1 else "#a0aec0"
        parts.append(
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 12}" text-anchor="end">{name}</text>'
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{value * unit:.0f}" height="15" fill="{colour}"/>'
            f'<text x="{LABEL_WIDTH + max(value, 1) * unit + 6:.0f}" y="{top + 12}">{value:.2f}x</text>'
        )
    parts.append(f'<path d="M{LABEL_WIDTH + unit:.0f} 24V{height - 8}" stroke="#1a202c" stroke-dasharray="3"/>')
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 60}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main(section: str, path: str) -> None:
    results, page = read(Path(path)), DOCS / "performance.md"
    if failed := [name for name, result in results.items() if "superopt" not in result["us"]]:
        sys.exit(f"nothing is published, since these failed: {', '.join(failed)}")
    block = f"<!-- {section} -->\n{summary(results)}\n\n{table(results)}\n<!-- end -->"
    text, found = re.subn(rf"<!-- {re.escape(section)} -->.*?<!-- end -->", block, page.read_text(), flags=re.DOTALL)
    if not found:
        sys.exit(f"{page} has no section called {section}")
    page.write_text(text)
    if f"{section}.svg" in text:
        (DOCS / f"{section}.svg").write_text(chart(results))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
