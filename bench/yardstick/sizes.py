"""Checks and times one build for a range of sizes beside a static build for each size, on the GPU.

    python3 sizes.py GRAPH SIZE... --superopt BIN [--position INPUT] [--out DIR] [-- SUPEROPT OPTIONS]

The graph has one entry in `dims`, whose name stands alone wherever it is a size. `--position` names the input that
says how far a cache is filled. It is set to SIZE - 1, and the static build for the largest size is timed with it too.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import bundle
import graph_torch
import timing

Graph = dict[str, Any]


def at_size(graph: Graph, size: int) -> Graph:
    fixed = {key: value for key, value in graph.items() if key != "dims"}
    sized: Graph = json.loads(json.dumps(fixed).replace(json.dumps(graph["dims"][0]["name"]), str(size)))
    return sized


def checked_timer(graph: Graph, library: Path, dims: list[int], given: dict[str, int], used_bytes: int) -> Any:
    """Raises an error if the result is wrong. `given` has the values of some inputs."""
    names = [spec["name"] for spec in graph["inputs"]]
    sets = [graph_torch.sample_inputs(graph, "cuda", seed) for seed in range(timing.rotation(used_bytes))]
    for inputs in sets:
        for name, value in given.items():
            inputs[names.index(name)].fill_(value)
    exact, eager = (graph_torch.function(graph, exact)(*sets[0]) for exact in (True, False))
    homes = {graph["outputs"].index(new): names.index(old) for new, old in graph.get("in_place", {}).items()}
    ours = bundle.function(library, graph["name"], eager, dims, homes)
    for got, wide, plain in zip(ours(*sets[0]), exact, eager):
        if problem := graph_torch.excess(got, wide, graph_torch.allowed_errors(plain, wide)):
            raise ValueError(f"wrong result: {problem}")
    return timing.capture(ours, sets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("graph")
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--superopt", required=True)
    parser.add_argument("--position")
    parser.add_argument("--out", type=Path, default=Path("out/sizes"))
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    args, options = parser.parse_args(words[:split]), words[split + 1 :]
    graph, largest = graph_torch.load(args.graph), max(args.sizes)
    (dim,) = graph["dims"]

    folders = {size: args.out / f"{graph['name']}_{size or 'any'}" for size in [None, *args.sizes]}
    for size, folder in folders.items():
        fixed = ["--dim", f"{dim['name']}={size}"] if size else []
        # The cache would hand a static build the very kernels of the other.
        command = [args.superopt, args.graph, "-o", folder, "--no-cache", *fixed, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    libraries = dict(zip(folders, ThreadPoolExecutor().map(bundle.build, folders.values())))

    print(f"{graph['name']} on an {torch.cuda.get_device_name()}; microseconds per call")
    for size in args.sizes:
        sized, given = at_size(graph, size), {args.position: size - 1} if args.position else {}
        builds = {"static": (sized, libraries[size], []), "dims": (sized, libraries[None], [size])}
        if args.position:
            builds["masked"] = (at_size(graph, largest), libraries[largest], [])
        used_bytes = timing.nbytes(graph_torch.sample_inputs(sized, "cuda"))
        times = timing.race({name: checked_timer(*build, given, used_bytes) for name, build in builds.items()})
        cells = "  ".join(f"{name} {us:7.2f} ({us / times['static']:.2f})" for name, us in times.items())
        print(f"{dim['name']} = {size:<6} {'tuned' if size in dim['tune'] else '':6}{cells}", flush=True)


if __name__ == "__main__":
    main()
