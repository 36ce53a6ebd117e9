"""Runs PyTorch's own samples of its operators (`OpInfo`) through the `torch.compile` back end, with no fallback.

    python3 bench/opinfo.py [OPERATOR]... [--device cuda] [--dtypes TYPE...] [--samples N] [--jobs N] [--json FILE]

right        The results, and the arguments afterwards, have eager PyTorch's types, shapes and values.
unsupported  The back end would leave an operator to PyTorch.
wrong        They differ, and PyTorch's own `aot_eager` back end gets them right.
error        The back end raised another error, crashed or hung.
skipped      PyTorch itself fails on the sample, eagerly or with `aot_eager`. It is in no rate.

The exit status is 1 if a sample is wrong or an error.
"""

import argparse
import ctypes.util
import faulthandler
import fnmatch
import json
import logging
import multiprocessing
import random
import sys
import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import superopt
import torch
import torch._inductor.config
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_leaves, tree_map_only

# Dynamo cannot trace its seeding of operators that may be random, such as attention. `observed` seeds instead.
opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # type: ignore[attr-defined]
# superopt's random numbers are not eager's, so they cannot be compared.
torch._inductor.config.fallback_random = True

OPERATORS: dict[str, Any] = {op.full_name: op for op in opinfo.op_db}
DTYPES = ["float32", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool"]
# The relative and absolute tolerances of `torch.testing.assert_close`.
TOLERANCES = {torch.float32: (1.3e-6, 1e-5), torch.float16: (1e-3, 1e-5), torch.bfloat16: (1.6e-2, 1e-5)}
# Their results hold whatever was in memory.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# They convert a float, which C++ leaves undefined if it does not fit.
TO_INTEGERS = {"byte", "char", "int", "long"}
# Larger samples would take the emulator long.
MOST_ELEMENTS = 1 << 14
# An operator whose first samples are all unsupported is not tried further.
MOST_REFUSALS = 2
FAULTS = ("wrong", "error")
# A fork saves importing PyTorch again, but the imports above start CUDA's driver, which does not survive one.
FORKS = not (torch.cuda.is_available() or ctypes.util.find_library("cuda"))


@dataclass(frozen=True)
class Task:
    operator: str
    dtype: str
    first_sample: int = 0


@dataclass(frozen=True)
class Outcome:
    operator: str
    dtype: str
    sample: int
    verdict: str
    detail: str
    arguments: str = ""


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def samples_of(task: Task, options: argparse.Namespace) -> list[Any]:
    """A seeded choice, each as positional and keyword arguments."""
    op, device = OPERATORS[task.operator], "cuda" if options.device == "cuda" else "cpu"
    make = op.reference_inputs if options.extreme else op.sample_inputs
    made = make(device, getattr(torch, task.dtype), requires_grad=options.gradients)
    samples = [((sample.input, *sample.args), sample.kwargs) for sample in made]
    samples = [sample for sample in samples if all(one.numel() <= MOST_ELEMENTS for one in tensors_in(sample))]
    if task.operator in TO_INTEGERS and getattr(torch, task.dtype).is_floating_point:
        samples = [(args, kwargs) for args, kwargs in samples if (args[0].abs() < 128).all()]
    random.Random(f"{options.seed} {task.operator} {task.dtype}").shuffle(samples)
    return samples[: options.samples]


def copied(tensor: torch.Tensor, exactly: bool) -> torch.Tensor:
    """With its strides and offset, or else in f64."""
    if exactly and tensor.is_floating_point():
        copy = tensor.detach().double().clone()
    elif tensor.layout != torch.strided:
        copy = tensor.detach().clone()
    else:
        storage = tensor.untyped_storage().clone()
        copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def observed(function: Callable[..., Any], sample: Any, exactly: bool = False) -> list[Any]:
    """The results of a call, its arguments afterwards, and the gradients of those that want one."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: copied(tensor, exactly), sample)
    torch.manual_seed(0)
    results, given = function(*args, **kwargs), tensors_in((args, kwargs))
    seen = [*tree_leaves(results), *given]
    if outputs := [one for one in tensors_in(results) if one.requires_grad]:
        # Eighths are the same numbers in every type.
        weights = [(torch.arange(one.numel()) * 5 % 13 - 4).div(8).view(one.shape).to(one) for one in outputs]
        leaves = [one for one in given if one.requires_grad]
        seen += torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    return seen


def difference(got: Any, eager: Any, exact: Callable[[], torch.Tensor]) -> str | None:
    """A float may be near eager's, or as near the result in f64 as twice eager's worst error and the tolerance."""
    if not isinstance(eager, torch.Tensor) or not isinstance(got, torch.Tensor):
        return None if type(got) is type(eager) and got == eager else f"{got!r}, not {eager!r}"
    if (got.dtype, got.shape) != (eager.dtype, eager.shape):
        return f"{got.dtype}{list(got.shape)}, not {eager.dtype}{list(eager.shape)}"
    got, eager, (rtol, atol) = got.detach().to_dense(), eager.detach().to_dense(), TOLERANCES.get(got.dtype, (0, 0))
    is_near = torch.isclose(got, eager, rtol, atol, equal_nan=True) if rtol else (got == eager) | eager.isnan()
    if rtol and not is_near.all():
        truth = exact().detach().double()
        slack = 2 * float((eager - truth).nan_to_num(0, 0, 0).abs().max())
        is_near |= torch.isclose(got.double(), truth, rtol, atol + slack, equal_nan=True)
    if is_near.all():
        return None
    return f"{got[~is_near][:3].tolist()}, not {eager[~is_near][:3].tolist()}, in {int((~is_near).sum())} elements"


def refusal_in(error: BaseException | None) -> str | None:
    while error and not (isinstance(error, superopt.Error) and error.kind == "unsupported"):
        error = getattr(error, "inner_exception", error.__cause__)
    return str(error) if error else None


def judge(name: str, sample: Any, options: argparse.Namespace) -> tuple[str, str]:
    """A verdict, and its reason."""
    operator = OPERATORS[name].op

    def call(*args: Any, **kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if name == "topk" and args[0].dim():
            # PyTorch leaves open which of equal elements it takes, so positions count by what they hold.
            return result.values, args[0].gather(args[2] if len(args) > 2 else -1, result.indices)
        return result.zero_() if name in UNINITIALISED else result

    def exact(at: int) -> Any:
        try:
            return observed(call, sample, exactly=True)[at]
        except RuntimeError:
            return eager[at]

    def attempt(**how: Any) -> tuple[str, str]:
        torch.compiler.reset()
        try:
            got = observed(torch.compile(call, fullgraph=True, dynamic=False, **how), sample)
        except Exception as error:
            refusal = refusal_in(error)
            return ("unsupported", refusal) if refusal else ("error", f"{type(error).__name__}: {error}"[:400])
        for at, pair in enumerate(zip(got, eager, strict=True)):
            if found := difference(*pair, lambda at=at: exact(at)):  # type: ignore[misc]
                return "wrong", f"value {at} is {found}"
        return "right", ""

    try:
        eager = observed(call, sample)
    except Exception as error:
        return "skipped", str(error)[:200]
    ours = {"device": options.device, "fallback": False, "tune": False, "numerics": options.numerics}
    verdict, detail = attempt(backend="superopt", options=ours)
    is_pytorchs = verdict in FAULTS and attempt(backend="aot_eager")[0] != "right"
    return "skipped" if is_pytorchs else verdict, detail


def outcomes_of(task: Task, options: argparse.Namespace) -> Iterator[Outcome]:
    refusals = 0
    for at, sample in list(enumerate(samples_of(task, options)))[task.first_sample :]:
        shown = tree_map_only(torch.Tensor, lambda one: f"{one.dtype}{list(one.shape)}"[len("torch.") :], sample)
        outcome = Outcome(task.operator, task.dtype, at, *judge(task.operator, sample, options), repr(shown)[:300])
        yield outcome
        refusals += outcome.verdict in ("unsupported", "skipped")
        if refusals == at + 1 == MOST_REFUSALS:
            return


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def serve(pipe: Connection, options: argparse.Namespace) -> None:
    """Answers each task with its outcomes, and then `None`."""
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    while task := pipe.recv():
        for outcome in outcomes_of(task, options):
            if torch.cuda.is_initialized():
                # A fault of the GPU spoils the process, so it must end at the sample that caused it.
                torch.cuda.synchronize()
            pipe.send(outcome)
        pipe.send(None)


class Worker:
    """A process of its own, so that a crash or a hang costs one sample."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context(options.start).Process(target=serve, args=(theirs, options))
        self.process.start()
        theirs.close()

    def begin(self, task: Task) -> None:
        self.task, self.heard = task, time.monotonic()
        self.pipe.send(task)

    def receive(self) -> Outcome | None:
        outcome: Outcome | None = self.pipe.recv()
        self.task, self.heard = replace(self.task, first_sample=self.task.first_sample + 1), time.monotonic()
        return outcome

    def stop(self) -> int | None:
        """Gives the exit status, which for a signal is negative."""
        self.process.kill()
        self.process.join()
        status: int | None = self.process.exitcode
        return status


def run(tasks: deque[Task], options: argparse.Namespace) -> Iterator[Outcome]:
    """It leaves in `tasks` those for which there was no time."""
    end = time.monotonic() + options.seconds
    busy: list[Worker] = []
    idle: list[Worker] = []
    try:
        while (tasks or busy) and time.monotonic() < end:
            while tasks and len(busy) < options.jobs:
                busy.append(idle.pop() if idle else Worker(options))
                busy[-1].begin(tasks.popleft())
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                try:
                    if worker.pipe not in ready:
                        if time.monotonic() > worker.heard + options.timeout:
                            raise TimeoutError
                    elif outcome := worker.receive():
                        yield outcome
                    else:
                        busy.remove(worker)
                        idle.append(worker)
                except (EOFError, TimeoutError) as cause:
                    status = worker.stop()
                    busy.remove(worker)
                    task, how = (
                        worker.task,
                        "hung" if isinstance(cause, TimeoutError) else f"ended with status {status}",
                    )
                    yield Outcome(task.operator, task.dtype, task.first_sample, "error", f"the process {how}")
                    if task.first_sample + 1 < options.samples:
                        tasks.appendleft(replace(task, first_sample=task.first_sample + 1))
    finally:
        tasks.extend(worker.task for worker in busy)
        for worker in busy + idle:
            worker.stop()


def tasks_of(options: argparse.Namespace) -> deque[Task]:
    """In a seeded order, so that a run which is cut short is a fair sample."""
    device = "cuda" if options.device == "cuda" else "cpu"
    tasks = [
        Task(name, dtype)
        for name, op in OPERATORS.items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.operators)
        for dtype in options.dtypes
        if getattr(torch, dtype) in (op.supported_backward_dtypes if options.gradients else op.supported_dtypes)(device)
    ]
    random.Random(options.seed).shuffle(tasks)
    return deque(tasks)


def rates(outcomes: Sequence[Outcome]) -> dict[str, dict[str, int]]:
    verdicts = defaultdict(set)
    for outcome in outcomes:
        if outcome.verdict != "skipped":
            verdicts[outcome.operator].add(outcome.verdict)
    classes = (
        "faulty" if seen & {*FAULTS} else "partly supported" if len(seen) > 1 else min(seen)
        for seen in verdicts.values()
    )
    return {"samples": dict(Counter(outcome.verdict for outcome in outcomes)), "operators": dict(Counter(classes))}


def parsed(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("operators", nargs="*", default=["*"], help="names or patterns, such as add or 'nn.functional.*' (all)")
    add("--device", choices=["emulator", "cuda"], default="emulator")
    add("--dtypes", nargs="+", choices=DTYPES, default=["float32", "bfloat16", "int64"])
    add("--numerics", choices=["stable", "strict"], default="stable")
    add("--samples", type=int, default=4, help="for each operator and type (4)")
    add("--extreme", action="store_true", help="draw from the reference inputs: infinities, NaN, mixed types, strides")
    add("--gradients", action="store_true", help="check the backward pass too")
    add("--seed", type=int, default=0, help="chooses the samples and their order")
    add("--jobs", type=int, default=1)
    add("--start", choices=["fork", "spawn"], default="fork" if FORKS else "spawn", help="how a worker starts")
    add("--timeout", type=float, default=90, help="seconds for one sample, and a worker's start (90)")
    add("--seconds", type=float, default=float("inf"), help="for the whole run")
    add("--json", type=Path, help="a file for every outcome")
    options = parser.parse_args(words)
    if unknown := [pattern for pattern in options.operators if not fnmatch.filter(OPERATORS, pattern)]:
        parser.error(f"no operator is named {unknown[0]!r}")
    return options


def main() -> int:
    options = parsed(sys.argv[1:])
    tasks, outcomes = tasks_of(options), []
    for outcome in run(tasks, options):
        outcomes.append(outcome)
        if outcome.verdict in FAULTS:
            print(*asdict(outcome).values(), flush=True)
    summary = rates(outcomes)
    for unit, counts in summary.items():
        total = sum(count for verdict, count in counts.items() if verdict != "skipped")
        shares = (
            f"{count} {verdict} ({count / total:.1%})" for verdict, count in counts.items() if verdict != "skipped"
        )
        print(f"{total} {unit}: {', '.join(sorted(shares))}")
    print(f"{summary['samples'].get('skipped', 0)} samples skipped; no time for {len(tasks)} operators in some type")
    if options.json:
        record = {"version": 1, "torch": torch.__version__, "command": sys.argv[1:], "unfinished": len(tasks)}
        options.json.write_text(json.dumps(record | summary | {"outcomes": list(map(asdict, outcomes))}, indent=1))
    return any(outcome.verdict in FAULTS for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
