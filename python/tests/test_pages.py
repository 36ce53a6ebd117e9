"""report.html and study.html in a real browser. `make test-extras` runs them."""

import json
import shutil
import subprocess
import sys

import pytest

playwright = pytest.importorskip("playwright.sync_api")

NAME = "</title></pre><img src=x onerror=alert(1)>&amp;"
GRAPH = {
    "name": NAME,
    "inputs": [
        {"name": "x", "shape": [512, 1024], "dtype": "bf16"},
        {"name": "up", "shape": [4096, 1024], "dtype": "bf16"},
        {"name": "down", "shape": [1024, 4096], "dtype": "bf16"},
    ],
    "nodes": [
        {"name": NAME, "op": "rms_norm", "inputs": ["x"]},
        {"name": "h", "op": "linear", "inputs": [NAME, "up"]},
        {"name": "a", "op": "gelu", "inputs": ["h"]},
        {"name": "y", "op": "linear", "inputs": ["a", "down"]},
    ],
    "outputs": ["y"],
}


@pytest.fixture
def opened(tmp_path):
    """Runs commands, and opens a page that they wrote, which may neither complain nor load anything."""
    (tmp_path / "g.json").write_text(json.dumps(GRAPH))
    events = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def opened(path, *commands):
            for command in commands:
                subprocess.run([sys.executable, "-m", "superopt", *command.split()], cwd=tmp_path, check=True)
            for event in ["request", "console", "pageerror", "dialog"]:
                page.on(event, lambda _, event=event: events.append(event))
            page.goto((tmp_path / path).as_uri())
            return page

        yield opened
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert events == ["request"]


def test_the_report(opened, tmp_path):
    page = opened("out/report.html", "g.json --no-tune -o out")
    assert page.title() == page.inner_text("h1") == NAME
    assert page.locator("h2").all_inner_texts() == ["Graph", "Derivation", "Kernels", "Pruning", "Candidates", "Proof"]

    nodes = page.locator(".node").all()
    boxes = [node.bounding_box() for node in nodes]
    apart = [
        abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]
        for a in boxes
        for b in boxes
        if a is not b
    ]
    assert len(nodes) == 7 and all(apart)
    colour = "element => getComputedStyle(element).color"
    kernels = json.loads((tmp_path / "out/report.json").read_text())["kernels"]
    last = next(number for number, kernel in enumerate(kernels) if "y" in kernel["fuses"])
    assert nodes[-1].evaluate(colour) == page.locator("h3 .swatch").nth(last).evaluate(colour)
    assert nodes[-1].evaluate(colour) != nodes[3].evaluate(colour)

    source = page.locator("details pre").first
    assert not source.is_visible()
    page.locator("summary").first.click()
    assert source.is_visible() and "__global__" in source.inner_text()


def test_the_study(opened):
    record = "record g.json -o r.json --dry-run --draws 2 --rounds 1"
    page = opened("out/study.html", record, "study g.json --replay r.json --pruners all,none -o out")
    assert page.inner_text("h2") == NAME and page.locator("figure").count() == 3
    inside = """svg => {
        const frame = svg.getBoundingClientRect();
        return [...svg.querySelectorAll('circle')].map(dot => dot.getBoundingClientRect()).map(dot =>
            frame.left <= dot.left && dot.right <= frame.right && frame.top <= dot.top && dot.bottom <= frame.bottom);
    }"""
    for plot in page.locator("figure svg").all():
        dots = plot.evaluate(inside)
        assert dots and all(dots)
