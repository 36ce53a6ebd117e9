"""Products in groups whose ends are data."""

import functools

import torch

from .nodes import Node, Spec, Unsupported, cast, filled, permute, positions, reshape, where
from .translate import rule

# Tiles of so many rows serve groups of at least so many in the mean. Smaller ones gain nothing from sharing weights.
_TILES = ((128, 96), (64, 24), (16, 2))
# What activations between two products are made of. Each works on one element at a time.
_POINTWISE = {"add", "sub", "mul", "div", "neg", "pow", "exp", "erf", "tanh", "sigmoid", "silu", "gelu", "relu"}
_POINTWISE |= {"minimum", "maximum", "cast"}


class _Rows(Node):
    """The rows of a product in groups, taken out of its tiles."""

    ends: Node
    tiles: Node


def _in_tiles(a: Node, ends: Node) -> Node | None:
    """The padded form of an operand that is made, row by row, from nothing but products with the same groups."""

    @functools.cache
    def padded(x: Node) -> Node | None:
        if isinstance(x, _Rows):
            return x.tiles if x.ends is ends and x.shape[0] == a.shape[0] else None
        takes_columns = x.op == "slice" and x.attributes["axis"] in (1, -1)
        if not takes_columns and x.op not in _POINTWISE:
            return None
        operands = [padded(own) if isinstance(own, Node) else own for own in x.inputs]
        known = [own for own in operands if own is not None]
        attributes = x.attributes | ({"axis": -1} if takes_columns else {})
        return Node(x.op, *known, **attributes) if len(known) == len(operands) else None

    return padded(a)


def _group_of(ends: Node, count: int) -> Node:
    return Node("searchsorted", ends, positions([count], 0), right=True).having([count], torch.int64)


def _by_tiles(a: Node, weights: Node, offs: Node, tile: int) -> Node:
    """Each group is padded to whole tiles of rows, so that every tile is a plain product with one group's weights."""
    (rows, _), (groups, columns, _) = a.shape, weights.shape
    count = (rows + groups * (tile - 1)) // tile
    ends = cast(offs, torch.int64)
    starts = Node("pad", ends, pads=[[1, -1]])
    tiles = Node("floor_div", ends - starts + (tile - 1), tile)
    tile_ends = Node("cumsum", tiles)
    padding = (tile_ends - tiles) * tile - starts

    of_tile = _group_of(tile_ends, count)
    places = reshape(positions([count * tile], 0), [count, tile])
    sources = places - reshape(Node("gather", padding, of_tile).having([count], torch.int64), [count, 1])
    # The count is that of the worst case. Said this way, the tiles that are left over run no loop.
    is_used = Node("lt", positions([count, 1, 1], 0), Node("slice", tile_ends, axis=0, start=groups - 1))
    factors = _in_tiles(a, offs) or Node("gather", a, sources), where(is_used, Node("gather", weights, of_tile), 0)
    padded = Node("einsum", *factors, equation="tmk,tnk->tmn").having([count, tile, columns], a.dtype)

    of_row = _group_of(ends, rows)
    place = where(Node("lt", of_row, groups), positions([rows], 0) + Node("gather", padding, of_row), count * tile)
    result = _Rows("gather", reshape(padded, [count * tile, columns]), place)
    result.ends, result.tiles = offs, padded
    return result


@rule("_grouped_mm")
def _grouped_mm(
    out: Spec, a: Node, b: Node, offs: Node | None = None, bias: Node | None = None, out_dtype: object = None
) -> Node:
    """Each group ends at its entry of `offs`. What lies beyond the last gives zeros."""
    if bias or out.dtype != a.dtype:
        raise Unsupported("it has a bias, or a wider result")
    if not offs:
        return a @ b
    if len(b.shape) == 3:
        weights, rows = permute(b, [0, 2, 1]), a.shape[0]
        fitting = (tile for tile, mean in _TILES if isinstance(rows, int) and rows >= mean * b.shape[0])
        if tile := next(fitting, None):
            return _by_tiles(a, weights, offs, tile)
        return Node("einsum", a, Node("gather", weights, _group_of(offs, rows)), equation="mk,mnk->mn")
    if len(a.shape) == 3:
        return Node("einsum", Node("gather", a, _group_of(offs, b.shape[1])), b, equation="nmk,kn->mn")
    is_own = Node("eq", positions(out.shape, 0), _group_of(offs, a.shape[1]))
    is_own, zero = is_own.having([out.shape[0], 1, a.shape[1]], torch.bool), filled(Spec((), a.dtype), 0)
    return where(is_own, a, zero) @ where(permute(is_own, [0, 2, 1]), b, zero)
