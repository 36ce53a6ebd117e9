"""Records PyTorch's answers for random graphs of one node, with awkward shapes, types and values.

    python3 bench/torch_answers.py > tests/torch_answers.jsonl

The tests of the graph crate hold the interpreter and the lowering to these, and so need no PyTorch.
"""

import argparse
import json
import math
import random
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))
import graph_torch

Shape = list[int]
Json = dict[str, Any]

FLOATS = ["f32", "f16", "bf16"]
NAMES = {dtype: name for name, dtype in graph_torch.DTYPES.items()}
OPERATORS = [*graph_torch.OPS, "cast", "iota", "literal"]
BINARY = "add sub mul div pow floor_div mod maximum minimum eq ne lt le gt ge and or shl shr".split()
INDEXED = ["gather", "take_along", "scatter", "scatter_add"]
PRODUCTS = ["matmul", "linear", "einsum", "attention"]
WINDOWS = [op for op in OPERATORS if op.endswith(("1d", "2d", "3d"))]
CHANNEL_NORMS = ["group_norm", "instance_norm", "batch_norm"]
FLOAT_ONLY = ["softmax", "log_softmax", "attention", "einsum", "resize", "recurrence", *WINDOWS, *CHANNEL_NORMS]
EQUATIONS = ["ij,jk->ik", "ii->i", "ii", "ij->", "ij->ji", "bij,bkj->bik", "i,j", "ij,j,jk->ki", "...j,j", "ij,k->i"]
TOLERANCE = {"f32": 1e-5, "f16": 2e-3, "bf16": 1.6e-2}
rng = random.Random(0)


def shape(least: int = 0, most: int = 3) -> Shape:
    return [rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]) for _ in range(rng.randint(least, most))]


def narrowed(full: Shape) -> Shape:
    """A shape that broadcasts to `full`."""
    return [rng.choice([1, extent, extent]) for extent in full[rng.randint(0, len(full)) :]]


def some(**options: Any) -> Json:
    return {key: value for key, value in options.items() if rng.random() < 0.7}


def indexed(op: str) -> tuple[list[Shape], Json]:
    x, count = [max(extent, 1) for extent in shape(1)], rng.randint(0, 3)
    axis = rng.randrange(len(x))
    rows = [*x[:axis], count, *x[axis + 1 :]]
    others = {"gather": [shape(0, 2)], "take_along": [rows]}.get(op, [[count], rows])
    return [x, *others], {"axis": axis - rng.choice([0, len(x)])}


def product(op: str) -> tuple[list[Shape], Json]:
    batch, (m, k, n) = shape(0, 1), shape(3, 3)
    if op == "matmul":
        return [rng.choice([[k], [*narrowed(batch), m, k]]), rng.choice([[k], [*narrowed(batch), k, n]])], {}
    if op == "linear":
        return [[*batch, k], [n, k], [n]][: rng.randint(2, 3)], {}
    if op == "einsum":
        equation, sizes = rng.choice(EQUATIONS), {"i": m, "j": k, "k": n, "b": 2, ".": 2}
        terms = equation.split("->")[0].replace("...", ".").split(",")
        return [[sizes[letter] for letter in term] for term in terms], {"equation": equation}
    heads, keys, depth = rng.randint(1, 2), m + rng.randint(1, 2), max(k, 1)
    shapes = [[*batch, heads * rng.randint(1, 2), m, depth], [*batch, heads, keys, depth], [*batch, heads, keys, n]]
    return shapes, some(causal=True, scale=0.3)


def window(op: str) -> tuple[list[Shape], Json]:
    rank = int(op[-2]) if op in WINDOWS else rng.randint(1, 3)

    def sizes(least: int, most: int) -> Shape:
        return [rng.randint(least, most) for _ in range(rank)]

    groups, extents, kernel = rng.randint(1, 2), sizes(2, 6 - rank), sizes(1, 3)
    moves = some(stride=sizes(1, 3), padding=sizes(0, 1), dilation=sizes(1, 2))
    if op.startswith("conv"):
        weights = [2, 2 // groups, *kernel]
        moves |= some(output_padding=sizes(0, 1)) if "transpose" in op else {}
        return [[*shape(0, 1), 2, *extents], weights, [2]][: rng.randint(2, 3)], {"groups": groups, **moves}
    if op == "resize":
        return [[1, 1, *extents]], {
            "size": sizes(1, 7 - rank),
            **rng.choice([{}, {"mode": "linear", **some(align_corners=True)}]),
        }
    if op.startswith("adaptive"):
        return [[1, *extents]], {"size": sizes(1, 4)}
    counts = some(count_include_pad=False) if op.startswith("avg") else {}
    return [[1, *extents]], {"kernel": kernel, **moves, **some(ceil_mode=True), **counts}


def channel_norm(op: str) -> tuple[list[Shape], Json]:
    shapes = [[2, 4, *shape(0, 2)], [4], [4], [4], [4]][: rng.choice([1, 2, 3, 5])]
    return shapes, {"eps": 4.0, **({"groups": 2} if op == "group_norm" else {})}


def signature(op: str) -> tuple[list[Shape], Json]:
    """The shapes of some operands, and attributes that suit them."""
    x, line = shape(), shape(1)
    axis, along = rng.randint(-max(len(x), 1), max(len(x), 1) - 1), rng.randrange(len(line))
    dtype = rng.choice(list(graph_torch.DTYPES))
    axes = [a - rng.choice([0, len(x)]) for a in rng.sample(range(len(x)), rng.randint(0, len(x)))]
    bounds = some(start=rng.randint(-4, 2), stop=rng.randint(-2, 5), step=rng.randint(1, 3))
    pads = [[rng.randint(-1, 2), rng.randint(0, 1)] for _ in line]
    border = rng.choice(["reflect", "replicate", "circular"])
    kinds: list[tuple[list[str], list[Shape], Json]] = [
        (BINARY, [narrowed(x), narrowed(x)], {}),
        (["where"], [narrowed(x), narrowed(x), narrowed(x)], {}),
        ("sum mean max min prod logsumexp".split(), [x], some(axes=axes, keepdims=True)),
        (["argmax", "argmin"], [x], some(axis=axis, keepdims=True)),
        (["softmax", "log_softmax"], [x], some(axis=axis)),
        ("cumsum cumprod cummax cummin logcumsumexp".split(), [x], some(axis=axis, reverse=True)),
        (["recurrence"], [line, line], some(axis=along, reverse=True)),
        (["gelu"], [x], some(approximate="tanh")),
        (["cast"], [x], {"dtype": dtype}),
        (["iota"], [], {"size": line[0], **some(dtype=dtype)}),
        (["literal"], [], {"value": rng.choice([3, [], [[1, 1], [0, 7]]]), "dtype": dtype}),
        (["reshape"], [x], {"shape": rng.choice([x[::-1], [-1], [1, *x[1:], -1]])}),
        (["broadcast"], [narrowed(x)], {"shape": x}),
        (["transpose"], [x], {"perm": rng.sample(range(len(x)), len(x))} if len(x) < 3 else {}),
        (["slice"], [line], {"axis": along, **bounds}),
        (["concat"], [line, [*line[:along], rng.randint(0, 2), *line[along + 1 :]], line], {"axis": along}),
        (["pad"], [line], {"pads": pads, **rng.choice([some(value=rng.choice([1, 2.5, "-inf"])), {"mode": border}])}),
        (["rms_norm"], [line, line[-1:]][: rng.randint(1, 2)], some(eps=0.5)),
        (["layer_norm"], [line, line[-1:], line[-1:]][: rng.randint(1, 3)], {"eps": 0.5}),
    ]
    if op in [*WINDOWS, "resize", *CHANNEL_NORMS]:
        return channel_norm(op) if op in CHANNEL_NORMS else window(op)
    if op in INDEXED + PRODUCTS:
        return indexed(op) if op in INDEXED else product(op)
    return next(((shapes, attributes) for ops, shapes, attributes in kinds if op in ops), ([x], {}))


def element(op: str, dtype: str, wild: bool) -> float:
    if dtype in FLOATS:
        if wild and rng.random() < 0.3:
            return rng.choice([math.inf, -math.inf, math.nan, 0.0, 30.0, -30.0])
        return rng.randint(-12, 12) / 4
    if dtype == "bool":
        return rng.randint(0, 1)
    most = 127 if wild and op != "pow" else 5
    return rng.randint(0 if dtype == "u8" else -most, most)


def listed(tensor: torch.Tensor) -> list[Any]:
    values = [float(f"{v:.7g}") if tensor.is_floating_point() else int(v) for v in tensor.flatten().tolist()]
    return [value if math.isfinite(value) else str(value) for value in values]


def answer(op: str) -> Json:
    """Raises an error where PyTorch does."""
    shapes, attributes = signature(op)
    usual = rng.choice([*FLOATS, *FLOATS, *graph_torch.DTYPES] if op not in PRODUCTS else [*FLOATS, "i32"])
    usual = rng.choice(FLOATS) if op in FLOAT_ONLY else usual
    mixed = op in [*BINARY, "where", "concat"] and rng.random() < 0.5
    # PyTorch leaves open what a cast makes of NaN, and which terms a fused kernel skips.
    wild = (
        rng.random() < 0.3 and op not in ["cast", "attention", "einsum", "resize", *CHANNEL_NORMS] and "conv" not in op
    )
    tensors: dict[str, torch.Tensor] = {}
    for position, (name, extents) in enumerate(zip("abcde", shapes)):
        dtype = rng.choice(list(graph_torch.DTYPES)) if mixed else usual
        dtype = "bool" if (op, position) == ("where", 0) else dtype
        values = [element(op, dtype, wild) for _ in range(math.prod(extents))]
        if op in INDEXED and position == 1:
            dtype, values = "i64", [rng.randrange(shapes[0][attributes["axis"]]) for _ in values]
        tensors[name] = torch.tensor(values, dtype=torch.float64).reshape(extents).to(graph_torch.DTYPES[dtype])
    operands: list[Any] = list(tensors)
    if op in [*BINARY, "where"] and rng.random() < 0.4:
        operands[-rng.randint(1, 2)] = rng.choice([2, 3, -1, 0, 0.5, -0.5, 2.0, 0.1, 100, "-inf"])
    tensors = {name: tensor for name, tensor in tensors.items() if name in operands} or {"a": torch.tensor(0.0)}
    inputs = [{"name": name, "shape": list(t.shape), "dtype": NAMES[t.dtype]} for name, t in tensors.items()]
    graph = {"inputs": inputs, "nodes": [{"name": "y", "op": op, "inputs": operands, **attributes}], "outputs": ["y"]}
    (y,) = graph_torch.function(graph)(*tensors.values())
    if {"i8", "u8"} <= {spec["dtype"] for spec in inputs}:
        raise TypeError("these promote to i16, which the format lacks")
    if op in ["gelu", "layer_norm", *CHANNEL_NORMS]:  # near 0, PyTorch's own f32 results are mostly rounding error
        y = graph_torch.function(graph, exact=True)(*tensors.values())[0].round(decimals=12).to(y.dtype)
    values_by_name = {name: listed(tensor) for name, tensor in tensors.items()}
    tolerance = TOLERANCE.get(NAMES[y.dtype], 0)
    case = {"graph": graph, "values": values_by_name, "expect": {"y": listed(y)}, "tolerance": tolerance}
    return {"shape": list(y.shape), "dtype": NAMES[y.dtype], "case": case}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=6, help="graphs for each operator")
    count = parser.parse_args().count
    for op in OPERATORS:
        written = 0
        while written < count:
            try:
                print(json.dumps(answer(op), separators=(",", ":")))
                written += 1
            except (RuntimeError, IndexError, TypeError, ValueError, KeyError, OverflowError):
                continue


if __name__ == "__main__":
    main()
