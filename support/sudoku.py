"""Making Sudoku puzzles that have exactly one solution. Digits are 0 to 8 here, and a set of digits is a bit mask."""

import functools
import itertools
from random import Random

SUDOKUS = 256  # for training; as many others are for scoring
_MOST_BLANKS = 58  # few of these puzzles have more
_ALL_DIGITS = 2**9 - 1
_UNITS_OF = [(cell // 9, 9 + cell % 9, 18 + cell // 27 * 3 + cell % 9 // 3) for cell in range(81)]  # row, column, box


def sudoku_with(blanks: int, number: int, scored: bool) -> tuple[list[int], list[int]]:
    """The puzzle of this number, among those that can have so many blanks."""
    if blanks > _MOST_BLANKS:
        raise ValueError(f"difficulty={blanks} is too large: a puzzle has at most {_MOST_BLANKS} blanks")
    puzzles = (_puzzle(number + attempt * SUDOKUS, scored) for attempt in itertools.count())
    return next(puzzle for puzzle in puzzles if len(puzzle[1]) >= blanks)


@functools.cache
def _puzzle(number: int, scored: bool) -> tuple[list[int], list[int]]:
    """A solution, and cells that can be blanked in this order. Each is forced by the clues that are left."""
    rng = Random(2 * number + scored)
    solution, blanks = _random_solution(rng), list[int]()
    for cell in rng.sample(range(81), 81):
        if _singles_find(cell, solution, {cell, *blanks}):
            blanks.append(cell)
    return solution, blanks


def _random_solution(rng: Random) -> list[int]:
    """By backtracking."""
    solution, used = [0] * 81, [0] * 27

    def fill(cell: int) -> bool:
        if cell == 81:
            return True
        row, column, box = _UNITS_OF[cell]
        for digit in rng.sample(range(9), 9):
            if not (used[row] | used[column] | used[box]) >> digit & 1:
                solution[cell] = digit
                _toggle(used, cell, digit)
                if fill(cell + 1):
                    return True
                _toggle(used, cell, digit)
        return False

    fill(0)
    return solution


def _toggle(used: list[int], cell: int, digit: int) -> None:
    for unit in _UNITS_OF[cell]:
        used[unit] ^= 1 << digit


def _singles_find(wanted: int, solution: list[int], blanks: set[int]) -> bool:
    """Whether propagation fills this blank: by cells with one candidate, and digits with one place in a unit."""
    used = [_ALL_DIGITS] * 27
    for cell in blanks:
        _toggle(used, cell, solution[cell])
    while wanted in blanks:
        candidates, once, twice = {}, [0] * 27, [0] * 27
        for cell in blanks:
            row, column, box = _UNITS_OF[cell]
            candidates[cell] = digits = _ALL_DIGITS & ~(used[row] | used[column] | used[box])
            for unit in (row, column, box):
                twice[unit] |= once[unit] & digits
                once[unit] |= digits
        forced = set()
        for cell, digits in candidates.items():
            row, column, box = _UNITS_OF[cell]
            if digits.bit_count() == 1 or digits & ~(twice[row] & twice[column] & twice[box]):
                forced.add(cell)
                _toggle(used, cell, solution[cell])
        if not forced:
            return False
        blanks = blanks - forced
    return True
