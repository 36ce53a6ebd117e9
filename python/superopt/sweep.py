"""Spreads a study, or the tuning of many graphs, over a Ray cluster. Needs the `ray` extra.

    python -m superopt.sweep study -o DIR GRAPH... [options of superopt study]
    python -m superopt.sweep tune -o DIR GRAPH... [-- options of superopt]

Every node needs the same build of superopt, and no shared file system: files travel with each task.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# How often a task starts again after its worker or its node died.
_RETRIES = 3
_FAILED, _BAD_INPUT = 1, 2


class _SweepError(Exception):
    pass


@dataclass(frozen=True)
class _File:
    """An argument that names a file, with what the file holds."""

    name: str
    contents: bytes


@dataclass(frozen=True)
class _Result:
    status: int
    complaint: str
    # By path within the output folder, and by name within the cache.
    output: dict[str, bytes]
    cache: dict[str, bytes]


def _packed(words: Sequence[str]) -> list[str | _File]:
    split = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return [_File(Path(word).name, Path(word).read_bytes()) if os.path.isfile(word) else word for word in split]


def _contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _work(command: list[str], words: list[str | _File], more: list[str]) -> _Result:
    """Runs superopt on a node, in a folder and with a cache of its own."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)

        def unpacked(position: int, word: str | _File) -> str:
            if isinstance(word, str):
                return word
            _write(home / str(position) / word.name, word.contents)
            return f"{position}/{word.name}"

        arguments = [*command, *(unpacked(*entry) for entry in enumerate(words)), *more, "-o", "output"]
        environment = {**os.environ, "SUPEROPT_CACHE_DIR": str(home / "cache")}
        ended = subprocess.run(arguments, cwd=home, env=environment, capture_output=True, text=True, errors="replace")
        return _Result(ended.returncode, ended.stderr.strip(), _contents(home / "output"), _contents(home / "cache"))


def _write(path: Path, contents: bytes) -> None:
    """Readers see the old file or the new one, whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(contents)
    partial.replace(path)


def _cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SUPEROPT_CACHE_DIR") or shared / "superopt")


def _spread(
    options: argparse.Namespace, tasks: dict[str, tuple[list[str | _File], list[str]]], needs_gpu: bool
) -> Iterator[tuple[str, _Result | None]]:
    """Gives each task's name and result as it ends. One that failed is reported here, and has none."""
    if not tasks:
        return
    try:
        import ray
    except ImportError:
        raise _SweepError("Ray is not installed; run `pip install ray`") from None
    try:
        ray.init(address=options.address, log_to_driver=False)
    except (ConnectionError, ValueError) as cause:
        raise _SweepError(f"cannot join the cluster: {cause}") from None
    gpus = int(needs_gpu and ray.cluster_resources().get("GPU", 0) > 0)
    if needs_gpu and not gpus:
        print("the cluster has no GPU, so nothing is timed", file=sys.stderr)
    remote: Any = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_work)
    running = {remote.remote(options.command, words, more): name for name, (words, more) in tasks.items()}
    while running:
        [ended], _ = ray.wait(list(running))
        name = running.pop(ended)
        try:
            result = ray.get(ended)
        except ray.exceptions.RayError as cause:
            result = _Result(_FAILED, str(cause), {}, {})
        news = "done" if result.status == 0 else f"failed with status {result.status}: {result.complaint}"
        print(f"{len(tasks) - len(running)} of {len(tasks)}: {name} {news}", file=sys.stderr)
        yield name, result if result.status == 0 else None


def _needs_gpu(words: Sequence[str]) -> bool:
    return not any(word.split("=")[0] in ("--no-tune", "--replay", "--best-from") for word in words)


def _study(options: argparse.Namespace, words: list[str]) -> int:
    here = [*options.command, "study", *words, "-o", str(options.output)]
    listing = subprocess.run([*here, "--pending"], stdout=subprocess.PIPE, text=True)
    if listing.returncode:
        return listing.returncode
    packed: list[str | _File] = ["study", *_packed(words)]
    failures = 0
    for run, result in _spread(
        options, {run: (packed, ["--only", run]) for run in listing.stdout.split()}, _needs_gpu(words)
    ):
        if result:
            _write(options.output / "runs" / f"{run}.json", result.output[f"runs/{run}.json"])
        failures += result is None
    if failures:
        print(f"{failures} runs failed; the same command resumes with them", file=sys.stderr)
    # With every run at hand, this only writes the results.
    return _FAILED if failures else subprocess.run(here).returncode


def _tune(options: argparse.Namespace, words: list[str]) -> int:
    end = words.index("--") if "--" in words else len(words)
    graphs, shared = [Path(word) for word in words[:end]], words[end + 1 :]
    if not graphs:
        raise _SweepError("no graph was given")
    tasks: dict[str, tuple[list[str | _File], list[str]]] = {}
    for graph in graphs:
        if not graph.is_file():
            raise _SweepError(f"{graph} is not a file; options for superopt go after --")
        if [other.stem for other in graphs].count(graph.stem) > 1:
            raise _SweepError(f"several graphs would be written to {options.output / graph.stem}")
        if (options.output / graph.stem / "report.json").exists():
            print(f"{graph.stem} was done before", file=sys.stderr)
        elif os.path.lexists(options.output / graph.stem):
            raise _SweepError(f"{options.output / graph.stem} is in the way; move it, or choose another folder")
        else:
            tasks[graph.stem] = (_packed([str(graph), *shared]), [])
    options.output.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name, result in _spread(options, tasks, _needs_gpu(shared)):
        failures += result is None
        if result:
            for entry, contents in result.cache.items():
                _write(_cache_folder() / entry, contents)
            with tempfile.TemporaryDirectory(dir=options.output, prefix=".superopt") as stage:
                for path, contents in result.output.items():
                    _write(Path(stage, "folder", path), contents)
                Path(stage, "folder").rename(options.output / name)
    return _FAILED if failures else 0


def _main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m superopt.sweep",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    jobs: dict[str, Callable[[argparse.Namespace, list[str]], int]] = {"study": _study, "tune": _tune}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--address", help="of the cluster's head [default: the running cluster, else this machine]")
    parser.add_argument("--command", type=shlex.split, default="superopt", help="what starts superopt on every node")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options, words = parser.parse_known_args(arguments[:end])
    try:
        if not options.command or not shutil.which(options.command[0]):
            raise _SweepError(f"there is no command {shlex.join(options.command)!r}; name one with --command")
        return jobs[options.job](options, [*words, *arguments[end:]])
    except (_SweepError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_INPUT


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
