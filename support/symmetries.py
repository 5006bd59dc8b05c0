"""The symmetries of a board, as orders of its cells."""

import functools
from random import Random

import numpy as np

from support.board import box_shape, shape
from support.errors import require


def sudoku_symmetry(grid: str, rng: Random) -> np.ndarray:
    """A random order of the cells that keeps a Sudoku valid: bands, stacks, and the lines within them are shuffled."""
    height, width = box_shape(grid)

    def lines(groups: int, size: int) -> list[int]:
        return [group * size + i for group in rng.sample(range(groups), groups) for i in rng.sample(range(size), size)]

    cells = np.add.outer(np.array(lines(width, height)) * height * width, lines(height, width))
    is_transposed = height == width and rng.random() < 0.5
    return (cells.T if is_transposed else cells).ravel()


@functools.cache
def square_symmetries(grid: str) -> np.ndarray:
    """(8, cells) the orders of the cells under the four rotations, each with and without a reflection."""
    rows, columns = shape(grid)
    require(rows == columns, f"grid={grid} is not a square")
    cells = np.arange(rows * columns).reshape(rows, columns)
    return np.array([np.rot90(side, turns).ravel() for side in (cells, cells.T) for turns in range(4)])


def sudoku_classes(clues: np.ndarray, grid: str) -> np.ndarray:
    """A hash (N,) of puzzles (N, cells), with 0 for a blank, that none of Sudoku's symmetries changes.

    By colour refinement: a cell's hash takes in those of its row and column, its box, and the clues with its digit.
    """
    height, width = box_shape(grid)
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
