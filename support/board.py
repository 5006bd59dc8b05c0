"""The geometry of a board whose cells are numbered row by row: which cells are related."""

import functools
import itertools
import math
import re

import numpy as np

from support.aliases import Config
from support.errors import UserError, require

_MOST_CELLS = 10_000


def shape(grid: str) -> tuple[int, int]:
    """The numbers of rows and of columns, from `9x9`."""
    if not (match := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX\u00d7]\s*([1-9]\d{0,4})\s*", str(grid))):
        raise UserError(f"grid={grid} should be the rows and the columns of a board, as in 9x9")
    rows, columns = map(int, match.groups())
    require(rows * columns <= _MOST_CELLS, f"grid={grid} is too large: the limit is {_MOST_CELLS:,} cells")
    return rows, columns


def cells(grid: str) -> int:
    return math.prod(shape(grid))


def box_shape(grid: str) -> tuple[int, int]:
    """As in Sudoku: 3 x 3 on a board of 9 x 9, and 2 x 3 on one of 6 x 6."""
    rows, columns = shape(grid)
    height = max(n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0)
    require(rows == columns and height > 1, f"grid={grid} has no boxes: those need a board such as 4x4, 6x6 or 9x9")
    return height, rows // height


@functools.cache
def related(grid: str, relation: str, causal: bool = False) -> np.ndarray:
    """(cells, cells) whether a cell sees another. It does not see itself in its own row, column or box."""
    rows, columns = shape(grid)
    row, column = np.divmod(np.arange(rows * columns), columns)
    itself = np.eye(rows * columns, dtype=bool)

    def same(values: np.ndarray) -> np.ndarray:
        return (values[:, None] == values) & ~itself

    if relation in ("row", "column"):
        sees = same(row if relation == "row" else column)
    elif relation == "box":
        height, width = box_shape(grid)
        sees = same(row // height * columns + column // width)
    elif relation == "peers":
        sees = related(grid, "row") | related(grid, "column") | related(grid, "box")
    elif relation == "neighbours":
        sees = (abs(row[:, None] - row) <= 1) & (abs(column[:, None] - column) <= 1)
    else:
        sees = np.ones_like(itself)
    sees = np.tril(sees) if causal else sees
    return sees | (itself & ~sees.any(1))  # a softmax needs at least one key


def tiles_of(grid: str, relation: str) -> np.ndarray:
    """(tiles, cells of a tile) the rows, the columns or the boxes; else the whole board."""
    rows, columns = shape(grid)
    cells = np.arange(rows * columns).reshape(rows, columns)
    if relation == "row" or (relation == "neighbours" and rows > 3):
        return cells
    if relation == "column":
        return cells.T
    if relation == "box":
        height, width = box_shape(grid)
        return cells.reshape(-1, height, columns // width, width).swapaxes(1, 2).reshape(-1, height * width)
    return cells.reshape(1, -1)


def cells_seen(config: Config) -> float:
    """By a head, on average."""
    counts = [related(config.grid, relation).sum(1).mean() for relation in relations_of_heads(config)]
    return float(sum(counts)) / config.n_heads


def relations_of_heads(config: Config) -> tuple[str, ...]:
    return tuple(itertools.islice(itertools.cycle(config.attend_to), config.n_heads))


def checked_grid(config: Config) -> str:
    """The config's grid in its usual spelling, if its other options go with it."""
    require(not config.sliding_window, "sliding_window is for a line of tokens; on a grid, use attend_to=neighbours")
    require(len(config.attend_to) <= config.n_heads, f"attend_to names more than n_heads={config.n_heads} relations")
    cells_seen(config)  # to refuse boxes on a board that has none
    return "{}x{}".format(*shape(config.grid))
