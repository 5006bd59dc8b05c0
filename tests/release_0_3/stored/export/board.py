"""The geometry of a board whose cells are numbered row by row: which cells are related, and its symmetries."""

import functools
import math
import re
from random import Random
from typing import Literal

import numpy as np

Relation = Literal["row", "column", "box", "peers", "neighbours", "all"]
_MOST_CELLS = 10_000


def _shape(grid: str) -> tuple[int, int]:
    """The numbers of rows and of columns, from `9x9`."""
    if not (match := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX\u00d7]\s*([1-9]\d{0,4})\s*", str(grid))):
        raise ValueError(f"grid={grid} should be the rows and the columns of a board, as in 9x9")
    if int(match[1]) * int(match[2]) > _MOST_CELLS:
        raise ValueError(f"grid={grid} is too large: the limit is {_MOST_CELLS:,} cells")
    return int(match[1]), int(match[2])


def _box_shape(grid: str) -> tuple[int, int]:
    """As in Sudoku: 3 x 3 on a board of 9 x 9, and 2 x 3 on one of 6 x 6."""
    rows, columns = _shape(grid)
    height = max(n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0)
    if rows != columns or height == 1:
        raise ValueError(f"grid={grid} has no boxes: those need a board such as 4x4, 6x6 or 9x9")
    return height, rows // height


@functools.cache
def _related(grid: str, relation: Relation, causal: bool = False) -> np.ndarray:
    """(cells, cells) whether a cell sees another. It does not see itself in its own row, column or box."""
    rows, columns = _shape(grid)
    row, column = np.divmod(np.arange(rows * columns), columns)
    itself = np.eye(rows * columns, dtype=bool)

    def same(values: np.ndarray) -> np.ndarray:
        return (values[:, None] == values) & ~itself

    if relation in ("row", "column"):
        sees = same(row if relation == "row" else column)
    elif relation == "box":
        height, width = _box_shape(grid)
        sees = same(row // height * columns + column // width)
    elif relation == "peers":
        sees = _related(grid, "row") | _related(grid, "column") | _related(grid, "box")
    elif relation == "neighbours":
        sees = (abs(row[:, None] - row) <= 1) & (abs(column[:, None] - column) <= 1)
    else:
        sees = np.ones_like(itself)
    sees = np.tril(sees) if causal else sees
    return sees | (itself & ~sees.any(1))  # a softmax needs at least one key


def _sudoku_symmetry(grid: str, rng: Random) -> np.ndarray:
    """A random order of the cells that keeps a Sudoku valid: bands, stacks, and the lines within them are shuffled."""
    height, width = _box_shape(grid)

    def lines(groups: int, size: int) -> list[int]:
        return [group * size + i for group in rng.sample(range(groups), groups) for i in rng.sample(range(size), size)]

    cells = np.add.outer(np.array(lines(width, height)) * height * width, lines(height, width))
    is_transposed = height == width and rng.random() < 0.5
    return (cells.T if is_transposed else cells).ravel()


@functools.cache
def _square_symmetries(grid: str) -> np.ndarray:
    """(8, cells) the orders of the cells under the four rotations, each with and without a reflection."""
    rows, columns = _shape(grid)
    if rows != columns:
        raise ValueError(f"grid={grid} is not a square")
    cells = np.arange(rows * columns).reshape(rows, columns)
    return np.array([np.rot90(side, turns).ravel() for side in (cells, cells.T) for turns in range(4)])


def _sudoku_classes(clues: np.ndarray, grid: str) -> np.ndarray:
    """A hash (N,) of puzzles (N, cells), with 0 for a blank, that none of Sudoku's symmetries changes.

    By colour refinement: a cell's hash takes in those of its row and column, its box, and the clues with its digit.
    """
    height, width = _box_shape(grid)
    clues = clues.reshape(-1, width, height, height, width)  # band, row in it, stack, column in it

    def mixed(x: np.ndarray, salt: int) -> np.ndarray:
        x = (x + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
        return (x ^ x >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(7)

    def summed(x: np.ndarray, *axes: int) -> np.ndarray:
        return x.sum(axes, keepdims=True, dtype=np.uint64)

    colour = mixed((clues > 0).astype(np.uint64), 1)
    for _ in range(3):
        lines = mixed(summed(colour, 3, 4), 2) + mixed(summed(colour, 1, 2), 2)  # alike, since they may be transposed
        digits = sum((clues == digit) * summed(colour * (clues == digit), 1, 2, 3, 4) for digit in np.unique(clues))
        colour = mixed(colour + lines + mixed(summed(colour, 2, 4), 3) + mixed(np.asarray(digits), 4), 5)
    return summed(colour, 1, 2, 3, 4).ravel()
