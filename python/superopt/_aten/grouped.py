"""Products in groups whose ends are data."""

import torch

from .nodes import Node, Spec, Unsupported, cast, filled, permute, positions, reshape, where
from .translate import rule

# Tiles of so many rows serve groups of at least so many in the mean. Smaller ones gain nothing from sharing weights.
_TILES = ((128, 96), (64, 24), (16, 2))


def _group_of(ends: Node, count: int) -> Node:
    return Node("searchsorted", ends, positions([count], 0), right=True).having([count], torch.int64)


def _by_tiles(a: Node, weights: Node, ends: Node, tile: int) -> Node:
    """Each group is padded to whole tiles of rows, so that every tile is a plain product with one group's weights."""
    (rows, _), (groups, columns, _) = a.shape, weights.shape
    count = (rows + groups * (tile - 1)) // tile
    ends = cast(ends, torch.int64)
    starts = Node("pad", ends, pads=[[1, -1]])
    tiles = Node("floor_div", ends - starts + (tile - 1), tile)
    tile_ends = Node("cumsum", tiles)
    padding = (tile_ends - tiles) * tile - starts

    of_tile = _group_of(tile_ends, count)
    places = reshape(positions([count * tile], 0), [count, tile])
    sources = places - reshape(Node("gather", padding, of_tile).having([count], torch.int64), [count, 1])
    padded = Node("einsum", Node("gather", a, sources), Node("gather", weights, of_tile), equation="tmk,tnk->tmn")

    of_row = _group_of(ends, rows)
    place = where(Node("lt", of_row, groups), positions([rows], 0) + Node("gather", padding, of_row), count * tile)
    return Node("gather", reshape(padded.having([count, tile, columns], a.dtype), [count * tile, columns]), place)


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
