"""Attention in which each head sees only some cells of a board. It equals full attention under a mask.

A head that sees its row needs only the scores within each row. So its cells are put in an order in which each row (or
column, or box) is one tile, and attention runs inside the tiles. Heads whose tiles have one shape run together.
"""

import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support import board
from support.aliases import Config
from support.attention import Mask
from support.errors import require

_FEW_CELLS = 64  # up to here, one fused kernel with a mask is always faster than tiles
_MANY_CELLS = 256  # from here on, tiles pay even if only some heads have them
_VECTOR = 16  # a CPU's softmax is slow on fewer numbers than this


class _Heads(NamedTuple):
    """Heads whose tiles have one shape."""

    n_heads: int
    has_margin: bool  # a tile's keys also include the tile before it and the one after
    bias: Any  # (heads, 1, tiles, queries, keys) 0 or -inf


class BoardPlan(NamedTuple):
    groups: tuple[_Heads, ...]
    order: Any  # (H, T) for each head of each group in turn, its cells tile by tile, as indices into T * H
    slots: Any  # (2, T * H) the inverse: where in `order` each cell of each head stands


def on_board(mask: Mask, config: Config, tokens: Tensor) -> Mask:
    cells = board.cells(config.grid)
    is_one_board = tokens.size(1) == cells and mask.cu_seqlens is None
    require(is_one_board, f"grid={config.grid} has {cells} cells, but got {tokens.size(1)} tokens")
    if set(config.attend_to) <= {"all"}:
        return mask
    groups, *indices = _planned(config.grid, board.relations_of_heads(config), config.causal)
    groups = tuple(group._replace(bias=torch.from_numpy(group.bias).to(tokens.device)) for group in groups)
    plan = BoardPlan(groups, *(torch.from_numpy(each).to(tokens.device) for each in indices))
    return mask._replace(board=plan, kernel=_attend_on_board)


def by_row_and_column(cells: Tensor, frequencies: Tensor, grid: str) -> tuple[Tensor, Tensor]:
    """RoPE's steps and frequencies, where the pairs of channels turn alternately by a cell's row and by its column."""
    columns, pair = board.shape(grid)[1], torch.arange(len(frequencies), device=cells.device)
    return torch.where(pair % 2 == 0, cells // columns, cells % columns), frequencies[pair // 2 * 2]


@functools.cache
def _planned(grid: str, relations: tuple[str, ...], causal: bool) -> BoardPlan:
    """In numpy, so that it can be cached whatever mode torch is in."""
    cells, H = board.cells(grid), len(relations)
    tiles = [board.tiles_of(grid, relation) for relation in relations]  # (tiles, cells of a tile) for each head
    are_alike = len({each.shape for each in tiles}) == 1 and "neighbours" not in relations
    if cells <= _FEW_CELLS or (cells < _MANY_CELLS and not are_alike):
        tiles = [board.tiles_of(grid, "all")] * H

    by_shape = defaultdict(list)
    for head, (relation, queries) in enumerate(zip(relations, tiles, strict=True)):
        has_margin = relation == "neighbours" and len(queries) > 1
        keys = np.hstack([np.roll(queries, 1, 0), queries, np.roll(queries, -1, 0)]) if has_margin else queries
        visible = board.related(grid, relation, causal)[queries[:, :, None], keys[:, None, :]]
        by_shape[queries.shape, has_margin].append((head, np.where(visible, 0, -math.inf).astype("float32")))

    groups = []
    for (_, has_margin), heads in by_shape.items():
        groups.append(_Heads(len(heads), has_margin, np.stack([bias for _, bias in heads])[:, None]))
    order = np.stack([tiles[head].ravel() * H + head for heads in by_shape.values() for head, _ in heads])
    return BoardPlan(tuple(groups), order, np.stack(np.divmod(order.ravel().argsort(), cells)))


def _attend_on_board(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    (B, H, T, D), plan = q.shape, mask.board
    k, v = (t if t.size(1) == H else t.repeat_interleave(H // t.size(1), dim=1) for t in (k, v))
    if len(plan.groups) == 1 and plan.groups[0].bias.size(2) == 1:  # each head has the whole board as its tile
        return F.scaled_dot_product_attention(q, k, v, plan.groups[0].bias[None, :, 0, 0].to(q.dtype))

    sequence = torch.arange(B, device=q.device)[:, None]
    order = (sequence * T * H + plan.order[:, None]).flatten()  # of (H, B, T), as indices into B * T * H
    inverse = ((plan.slots[0] * B + sequence) * T + plan.slots[1]).flatten()
    sorted_heads = (t.transpose(1, 2).reshape(-1, D).index_select(0, order).view(H, B, T, D) for t in (q, k, v))
    if len(plan.groups) == 1:
        out = _attend_in_tiles(plan.groups[0], *sorted_heads)
    else:
        parts = (t.split([group.n_heads for group in plan.groups]) for t in sorted_heads)
        out = torch.cat([_attend_in_tiles(*each) for each in zip(plan.groups, *parts, strict=True)])
    return out.reshape(-1, D).index_select(0, inverse).view(B, T, H, D).transpose(1, 2)


def _attend_in_tiles(heads: _Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each of q, k and v is (heads, B, T, D), with its cells tile by tile."""
    _, _, tiles, size, keys = heads.bias.shape
    if tiles == 1:
        return F.scaled_dot_product_attention(q, k, v, heads.bias[:, :, 0].to(q.dtype))
    q, k, v = (t.unflatten(2, (tiles, size)) for t in (q, k, v))
    if heads.has_margin:
        k, v = (torch.cat([t.roll(1, 2), t, t.roll(-1, 2)], dim=3) for t in (k, v))
    scores = torch.add(heads.bias, q @ k.mT, alpha=q.size(-1) ** -0.5)
    scores = F.pad(scores, (0, _VECTOR - keys), value=-math.inf) if keys < _VECTOR else scores
    return (scores.softmax(-1)[..., :keys].to(v.dtype) @ v).flatten(2, 3)
