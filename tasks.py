"""Generated problems with a difficulty, for `data=task:NAME`. A new task is one function, and one line in TASKS.

A problem is two lines of text, one token per character. Below each input is what the model should predict there, or a
space for no target. The model only ever reads the first line, so it can't lean on an earlier target.
A problem in words is a story with its question, and then the answer.
"""

import functools
import itertools
import string
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from support.sudoku import SUDOKUS, sudoku_with
from support.symmetries import sudoku_symmetry


class Problem(NamedTuple):
    inputs: str
    targets: str  # as long as the inputs
    answer_length: int = 0  # only the last n targets are the answer that exact_match compares; 0: all


class Task(NamedTuple):
    pose: Callable[[int, Random], Problem]  # from a difficulty, and the source of all its randomness
    alphabet: str = ""  # every character of the inputs and the targets; none: they are words, for train_on=label
    feeds_back: bool = False  # instead, the targets are text that follows the inputs, written and read as by any LM
    unasked: str = ""  # inputs that never have a target, under which sample.py therefore prints nothing


# A permutation is named by its index in lexicographic order: in S3, 0 is (0, 1, 2), 1 is (0, 2, 1), ... 5 is (2, 1, 0).
_NAMES = string.digits + string.ascii_letters + "".join(filter(str.isalpha, map(chr, range(0xC0, 0x100))))


@functools.cache
def _permutations(n: int) -> dict[tuple[int, ...], str]:
    return dict(zip(itertools.permutations(range(n)), _NAMES, strict=False))


def running_product(n: int, length: int, rng: Random) -> Problem:
    """Permutations of n things, applied from left to right. Under each, the product so far; the answer is the last.

    31042
    35520
    """
    names = _permutations(n)
    elements = rng.choices(list(names), k=length)
    products = itertools.accumulate(elements, lambda so_far, element: tuple(element[i] for i in so_far))
    return Problem("".join(names[e] for e in elements), "".join(names[p] for p in products), answer_length=1)


_NODES = "abcdefghijklmnop"


def pointers(hops: int, rng: Random) -> Problem:
    """A table (Ac: from a, go to c), a start, and a dot for each hop. Under each dot, where that hop ends.

    AcBaCdDb=a...
              cdb
    """
    cycle = rng.sample(_NODES, len(_NODES))  # one long cycle: a random table has short ones, which make many hops easy
    following = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    prompt = "".join(node.upper() + following[node] for node in _NODES) + "=" + cycle[0]
    path = "".join(cycle[hop % len(cycle)] for hop in range(1, hops + 1))
    return Problem(prompt + "." * hops, " " * len(prompt) + path, answer_length=1)


def addition(digits: int, rng: Random) -> Problem:
    """Two numbers column by column, from the units on. Under each comma a digit of the sum, and under = the last carry.

    75,82,=      87 + 25
      2  11      = 112
    """
    inputs, targets, carry = "", "", 0
    for _ in range(digits):
        a, b = rng.randrange(10), rng.randrange(10)
        carry, digit = divmod(a + b + carry, 10)
        inputs += f"{a}{b},"
        targets += f"  {digit}"
    return Problem(inputs + "=", targets + str(carry))


def sudoku(blanks: int, rng: Random) -> Problem:
    """81 cells, row by row, with a dot for each blank. Under them, the only solution.

    Making a puzzle is slow, so a problem is one of a few hundred, under a random symmetry. Scored ones are others.
    """
    solution, removable = sudoku_with(blanks, rng.randrange(SUDOKUS), getattr(rng, "is_scored", False))
    cells, digits, hidden = sudoku_symmetry("9x9", rng).tolist(), rng.sample("123456789", 9), set(removable[:blanks])
    inputs = "".join("." if cell in hidden else digits[solution[cell]] for cell in cells)
    return Problem(inputs, "".join(digits[solution[cell]] for cell in cells))


_PEOPLE = ["Alex", "Eva", "Max", "Sally", "Tom"]
_KINDS = [f"{a}{b}{c}pus" for a in "bdfgjklnprstvwyz" for b in "aeiou" for c in "lmr"]


def prosqa(hops: int, rng: Random) -> Problem:
    """In the wording of ProsQA (arXiv 2412.06769): which of two kinds does a chain of so many sentences lead to?

    Tom is a lorpus. Eva is a wumpus. Every wumpus is a zelpus. Every lorpus is a dirpus. Is Tom a zelpus or dirpus?
    Tom is a dirpus.

    The graph has two mirrored halves, and the options are each other's image, so no count tells them apart.
    """
    # One half. Node 0 is the person, the chain leads to node `hops`, and no edge skips a level
    clutter = rng.choice([0, 0, 4, 8])  # the rule is learned from plain problems, and made robust by the others
    levels = [*range(hops + 1), *rng.choices(range(1, hops + 2), k=clutter)]
    nodes = sorted(range(len(levels)), key=levels.__getitem__)
    possible = [(a, b) for a, b in itertools.combinations(nodes, 2) if levels[b] <= levels[a] + 1]
    edges = {*itertools.pairwise(range(hops + 1)), *rng.choices(possible, k=2 * clutter)}

    # The halves share the kinds that lead nowhere, or that nothing leads to. One follows both the person and the
    # option, so that both options are equally near if the edges' directions are ignored
    nodes.append(len(nodes))
    edges |= {(0, nodes[-1]), (hops, nodes[-1])}
    sources, targets = map(set, zip(*edges, strict=True))
    own = sources & targets | {hops}
    if 2 * len(nodes) > len(_KINDS):
        raise ValueError(f"difficulty={hops} is too large: there are {len(_KINDS)} kinds")
    kinds = rng.sample(_KINDS, 2 * len(nodes))
    names, mirrored = kinds[::2], [kinds[2 * node + (node in own)] for node in range(len(nodes))]
    names[0], mirrored[0] = rng.sample(_PEOPLE, 2)

    facts = sorted({f"{'Every ' * (a > 0)}{half[a]} is a {half[b]}." for half in (names, mirrored) for a, b in edges})
    rng.shuffle(facts)
    options = " or ".join(rng.sample([names[hops], mirrored[hops]], 2))
    return Problem(f"{' '.join(facts)} Is {names[0]} a {options}?", f"{names[0]} is a {names[hops]}.")


TASKS = {
    "s3": Task(functools.partial(running_product, 3), _NAMES[:6]),
    "s4": Task(functools.partial(running_product, 4), _NAMES[:24]),
    "s5": Task(functools.partial(running_product, 5), _NAMES[:120]),
    "pointers": Task(pointers, _NODES + _NODES.upper() + "=.", unasked=_NODES + _NODES.upper() + "="),
    "addition": Task(addition, string.digits + ",=", unasked=string.digits),
    "sudoku": Task(sudoku, ".123456789"),
    "prosqa": Task(prosqa),
}
