"""Attention in which each head sees only some cells of a board. It equals full attention under a mask, for less work.

A head that sees its row needs only the scores within each row. So the board is cut into tiles, here the rows, and
attention runs inside each tile. A relation such as `peers` takes several tilings, which share one softmax.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support.board import Relation, _box_shape, _related, _shape

_WORTH_TILING = 1 / 4  # of all pairs of cells; with more pairs in the tiles, the fused kernel with a mask is faster


class _Tiling(NamedTuple):
    rows: int  # of the board
    columns: int
    height: int  # of a tile
    width: int
    has_margin: bool = False  # a tile's keys also include the tiles above and below it

    def split(self, x: Tensor) -> Tensor:
        """From (B, cells, D) to (B, tiles, cells of a tile, D)."""
        down, across = self.rows // self.height, self.columns // self.width
        x = x.unflatten(1, (down, self.height, across, self.width)).transpose(2, 3)
        return x.flatten(3, 4).flatten(1, 2)

    def split_keys(self, x: Tensor) -> Tensor:
        tiles = self.split(x)
        return torch.cat([tiles.roll(1, 1), tiles, tiles.roll(-1, 1)], dim=2) if self.has_margin else tiles

    def join(self, tiles: Tensor) -> Tensor:
        x = tiles.unflatten(2, (self.height, self.width)).unflatten(1, (self.rows // self.height, -1))
        return x.transpose(2, 3).flatten(1, 4)


class _View(NamedTuple):
    """What one head sees."""

    visible: Tensor  # (cells, cells)
    tilings: tuple[tuple[_Tiling, Tensor], ...]  # each with its (tiles, queries, keys) bias of 0 or -inf; may be empty


def _views(config: Any, device: torch.device) -> tuple[_View, ...]:
    """For each of `attend_to`."""
    views = []
    for relation in config.attend_to:
        visible = torch.from_numpy(_related(config.grid, relation, config.causal)).to(device)
        tilings = _tilings(config.grid, relation, config.causal)
        views.append(_View(visible, tuple((tiling, torch.from_numpy(bias).to(device)) for tiling, bias in tilings)))
    return tuple(views)


@functools.cache
def _tilings(grid: str, relation: Relation, causal: bool) -> list[tuple[_Tiling, Any]]:
    """Every pair of related cells is in exactly one tile. None, if tiles would not pay."""
    rows, columns = _shape(grid)
    shapes: dict[str, Any] = {"row": [(1, columns)], "column": [(rows, 1)], "neighbours": [(1, columns, True)]}
    if relation in ("box", "peers"):
        shapes |= {"box": [_box_shape(grid)], "peers": [(1, columns), (rows, 1), _box_shape(grid)]}
    tilings = [_Tiling(rows, columns, *shape) for shape in shapes.get(relation, [])]
    keys = sum(tiling.height * tiling.width * (3 if tiling.has_margin else 1) for tiling in tilings)
    if keys > _WORTH_TILING * rows * columns:
        return []

    found, not_covered = [], _related(grid, relation, causal).copy()
    for tiling in tilings:
        queries, keys = _cells_of_tiles(tiling)
        pairs = queries[:, :, None], keys[:, None, :]
        found.append((tiling, np.where(not_covered[pairs], 0, -math.inf).astype("float32")))
        not_covered[pairs] = False
    return found


def _cells_of_tiles(tiling: _Tiling) -> tuple[Any, Any]:
    """The numbers of each tile's queries and keys: `split` and `split_keys` in numpy, which no torch mode can fake."""
    rows, columns, height, width, has_margin = tiling
    cells = np.arange(rows * columns).reshape(rows // height, height, -1, width)
    tiles = cells.swapaxes(1, 2).reshape(-1, height * width)
    return tiles, np.hstack([np.roll(tiles, 1, 0), tiles, np.roll(tiles, -1, 0)]) if has_margin else tiles


def _attend_on_board(q: Tensor, k: Tensor, v: Tensor, views: tuple[_View, ...]) -> Tensor:
    """The heads take the views in turn. q is (B, H, cells, D)."""
    keys, values, group = k.unbind(1), v.unbind(1), q.size(1) // k.size(1)
    heads = []
    for h, query in enumerate(q.unbind(1)):  # (B, cells, D)
        key, value, (visible, tilings) = keys[h // group], values[h // group], views[h % len(views)]
        if tilings:
            heads.append(_attend_in_tiles(query, key, value, tilings))
        else:
            heads.append(F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None], visible)[:, 0])
    return torch.stack(heads, dim=2).transpose(1, 2).to(q.dtype)


def _attend_in_tiles(q: Tensor, k: Tensor, v: Tensor, tilings: tuple[tuple[_Tiling, Tensor], ...]) -> Tensor:
    scale = q.size(-1) ** -0.5
    scores = [torch.add(bias, tiling.split(q) @ tiling.split_keys(k).mT, alpha=scale) for tiling, bias in tilings]
    tops = [
        tiling.join(score.detach().amax(-1, keepdim=True)) for (tiling, _), score in zip(tilings, scores, strict=True)
    ]
    top = functools.reduce(torch.maximum, tops)  # (B, cells, 1)
    sums, totals = [], []
    for (tiling, _), score in zip(tilings, scores, strict=True):
        weights = (score - tiling.split(top)).exp()
        sums.append(tiling.join(weights.to(v.dtype) @ tiling.split_keys(v)))
        totals.append(tiling.join(weights.sum(-1, keepdim=True)))
    return functools.reduce(torch.add, sums) / functools.reduce(torch.add, totals)
