"""Gives programs a process each, and lets them share the GPU as far as its memory allows.

A program's process stops twice for its turn. A batch compiles its peers side by side, then runs superopt's searches a
few at a time, and then each has the GPU alone.
"""

import argparse
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

# What a program needs of the GPU's memory, in footprints: to compile its peers, and for a search.
COMPILING, SEARCHING = 2.5, 6
Row = dict[str, Any]
Work = Callable[[str, argparse.Namespace, Connection], None]


def batches(shares: dict[str, float], jobs: int) -> list[list[str]]:
    """`shares` are footprints, as parts of the GPU's memory. The largest go first, each to a batch with room."""
    found: list[list[str]] = []
    for name in sorted(shares, key=lambda name: -shares[name]):
        free = (b for b in found if len(b) < jobs and COMPILING * sum(shares[own] for own in (*b, name)) <= 1)
        if batch := next(free, None):
            batch.append(name)
        else:
            found.append([name])
    return found


def answer(pipe: Connection, deadline: float) -> Any:
    try:
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv()
        return {"failed": {"harness": "timed out"}}
    except (EOFError, OSError):
        return {"failed": {"harness": "the process died"}}


def run_batch(work: Work, shares: dict[str, float], args: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    context, started = multiprocessing.get_context("fork"), []
    for name in shares:
        ours, theirs = context.Pipe()
        (process := context.Process(target=work, args=(name, args, theirs))).start()
        theirs.close()
        started.append((process, ours))
    deadline = time.monotonic() + args.timeout
    early = [answer(pipe, deadline) for _, pipe in started]
    for (process, _), row in zip(started, early, strict=True):
        if row:
            process.kill()

    def turn(process: BaseProcess, pipe: Connection, row: Row | None) -> Any:
        if not row:
            pipe.send(None)
            row = answer(pipe, time.monotonic() + (args.turn or args.timeout))
        if row:
            process.kill()
            process.join()
        return row

    searching: list[float] = []
    room = threading.Condition()

    def search(share: float, process: BaseProcess, pipe: Connection, row: Row | None) -> Any:
        with room:
            room.wait_for(lambda: not searching or SEARCHING * (sum(searching) + share) <= 1)
            searching.append(share)
        try:
            return turn(process, pipe, row)
        finally:
            with room:
                searching.remove(share)
                room.notify_all()

    processes, pipes = zip(*started, strict=True)
    with ThreadPoolExecutor(args.together) as pool:
        searched = list(pool.map(search, shares.values(), processes, pipes, early))
    yield from zip(shares, map(turn, processes, pipes, searched), strict=True)
