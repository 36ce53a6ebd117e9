"""Runs ONNX's own node tests through `superopt run`, for every operator that docs/onnx.md lists.

    pip install onnx safetensors
    python bench/onnx_nodes.py [--on reference|emulator|gpu] [--superopt PATH] [PATTERN]

A test passes, is refused as unsupported, or fails. The status is 1 if an operator has no passing test, or a test fails
that docs/onnx.md does not explain.
"""

import argparse
import collections
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from safetensors import deserialize
from safetensors.numpy import save_file

ROOT = Path(__file__).parent.parent
TYPES = {"F32": "FLOAT", "F16": "FLOAT16", "BF16": "BFLOAT16", "I64": "INT64", "I32": "INT32", "I8": "INT8",
         "U8": "UINT8", "BOOL": "BOOL", "F8_E4M3": "FLOAT8E4M3FN", "F8_E5M2": "FLOAT8E5M2"}
NUMPY_TYPES = {name: onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, t)) for name, t in TYPES.items()}
OLDEST_OPSET = 11
EXPLAINED = (r"test_logsoftmax_small_log_probability_float32_|test_attention_4d_(causal_)?fp16"
             r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True")


def documented_operators() -> set[str]:
    section = (ROOT / "docs/onnx.md").read_text().split("## Operators")[1].split("\n\n")[0]
    return {name for names in re.findall(r"`([^`]+)`", section) for name in names.split()}


def nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        for attribute in node.attribute:
            yield from nodes(attribute.g)
        yield node


def operators(graph: Any) -> set[str]:
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes(graph)}


def as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def sources(graph: Any, name: str) -> set[str]:
    """The inputs whose values, and not only their shapes, a tensor depends on."""
    needed = {name}
    for node in reversed(list(nodes(graph))):
        if needed & set(node.output) and node.op_type not in ("Shape", "Size"):
            needed |= {*node.input, *(output.name for attribute in node.attribute for output in attribute.g.output)}
    return needed & {value.name for value in graph.input}


def run(test: Any, command: list[str], folder: Path) -> tuple[str, str]:
    """The outcome, and its reason."""
    model, (given, expected) = onnx.ModelProto.FromString(test.model.SerializeToString()), test.data_sets[0]
    if not all(value.type.HasField("tensor_type") for value in [*model.graph.input, *model.graph.output]):
        return "refused", "sequences and optionals"
    inputs = {value.name: as_array(array) for value, array in zip(model.graph.input, given)}
    save_file({name: array.copy() for name, array in inputs.items() if array.dtype in NUMPY_TYPES.values()},
              folder / "in")
    # The tests of operators that have not changed for long are of the opset that brought them.
    for opset in model.opset_import:
        opset.version = max(opset.version, OLDEST_OPSET)
    while True:
        onnx.save(model, folder / "model.onnx")
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        # The tests give shapes and axes as inputs, where models have constants.
        needed = re.search(r'the value of "(.*)" is needed at import', ended.stderr)
        frozen = sources(model.graph, needed[1]) - {tensor.name for tensor in model.graph.initializer} if needed else ()
        if not frozen:
            break
        model.graph.initializer.extend(onnx.numpy_helper.from_array(inputs[name], name) for name in frozen)
    if ended.returncode == 2 and "not supported" in ended.stderr:
        reason = ended.stderr.strip().rsplit('": ', 1)[-1]
        return "refused", "other types" if re.match("the type|quantising to", reason) else reason
    if ended.returncode:
        return "failed", ended.stderr.strip()
    outputs = dict(deserialize((folder / "out").read_bytes()))
    for value, wanted in zip(model.graph.output, map(as_array, expected)):
        stored = outputs[value.name]
        got = np.frombuffer(stored["data"], NUMPY_TYPES[stored["dtype"]]).reshape(stored["shape"])
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return "failed", f"{value.name} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        # ONNX's own runner allows bfloat16 two steps.
        rtol = max(test.rtol, 2**-6) if stored["dtype"] == "BF16" else test.rtol
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        close = np.isclose(got, wanted, rtol=rtol, atol=test.atol, equal_nan=True)
        if not close.all():
            return "failed", f"{value.name} has {got[~close][:3]} for {wanted[~close][:3]}, {(~close).sum()} in all"
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--on", default="emulator")
    parser.add_argument("--superopt", type=Path, default=ROOT / "target/release/superopt")
    arguments = parser.parse_args()
    command = [str(arguments.superopt.absolute()), "run", "model.onnx", "--inputs", "in", "--outputs", "out",
               "--on", arguments.on, "--no-tune", "--no-cache"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = load_model_tests(kind="node")
    supported = documented_operators()
    tests = [t for t in everything if re.search(arguments.pattern, t.name) and operators(t.model.graph) <= supported]
    outcomes: collections.Counter[tuple[str, str]] = collections.Counter()
    untested = set() if arguments.pattern else set(supported)
    unexplained = 0
    for test in tests:
        with tempfile.TemporaryDirectory() as folder:
            outcome, reason = run(test, command, Path(folder))
        if outcome == "failed":
            print(f"{test.name}: {reason}", flush=True)
            unexplained += not (re.match(EXPLAINED, test.name) and reason.endswith("in all"))
        if outcome == "passed":
            untested -= operators(test.model.graph)
        outcomes[outcome, reason if outcome == "refused" else ""] += 1
    print(f"onnx {onnx.__version__}: {len(tests)} of {len(everything)} tests use only the {len(supported)} operators")
    for (outcome, reason), count in outcomes.most_common():
        print(f"{count:6} {outcome} {reason}".rstrip())
    if untested:
        print("no passing test:", *sorted(untested))
    return int(bool(untested or unexplained))


if __name__ == "__main__":
    sys.exit(main())
