"""A task of tasks.py as sequences of tokens: an endless stream to train on, and another to score."""

from __future__ import annotations

import functools
import re
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np

from extras.puzzles.tokenizer import PuzzleTokenizer, find_task, name_of
from model import ModelConfig
from support import board
from support.data.sequences import ENDLESS, NO_TARGET, Example, Sequences, hash_ints
from support.data.tokenizer import described
from support.data.word_tokenizer import numbered
from support.errors import UserError, blaming, note, require
from support.files import digest

if TYPE_CHECKING:
    from tasks import Problem

_TRAINING, _SCORED = 0, 1
_HARDEST = 10_000
_note_once = functools.cache(note)


def read_difficulty(given: int | str) -> range:
    """From `8`, or from `2..12` with both ends included."""
    match = re.fullmatch(r"\s*(\d{1,30})(?:\s*\.\.\s*(\d{1,30}))?\s*", str(given), re.ASCII)
    if not match:
        raise UserError(f"difficulty takes a whole number, or a range such as 2..12, but got {given!r}")
    low, high = int(match[1]), int(match[2] or match[1])
    if not 1 <= low <= high:
        raise UserError(f"difficulty={given} is no range of problems: it must start at 1 or more, and not end lower")
    if high > _HARDEST:
        raise UserError(f"difficulty={given} is too large: the limit is {_HARDEST:,}")
    return range(low, high + 1)


class Problems(Sequences):
    """Problem i is a function of (seed, i). With no seed it is the scored stream, which is the same for every run."""

    def __init__(
        self,
        data: str,
        difficulties: range,
        seed: int | None = None,
        count: int = ENDLESS,
        grid: str = "",
        required: Any = None,
    ) -> None:
        self.data, self.difficulties, self._count, self._grid = name_of(data), difficulties, count, grid
        self.task, self._required = find_task(data), required
        self._stream = (_SCORED,) if seed is None else (_TRAINING, seed)
        self._example = functools.lru_cache(4096)(self._make_example)  # a step asks for its size before it reads it

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The task's own. A trained model's, if there is one, is `required` to mean the same by its ids."""
        task, required = self.task, self._required
        if not task.alphabet:
            require(required and required.reads_words, f"data={self.data} is in words, which takes --train_on=label")
            return required.for_task(self.data)
        chars = "".join(dict.fromkeys(task.alphabet))
        own = PuzzleTokenizer(
            described("task", task=self.data, chars=chars, feeds_back=task.feeds_back, unasked=task.unasked)
        )
        if required and required.fingerprint != own.fingerprint:
            raise UserError(
                f"data={self.data} has a vocabulary of its own, but the model's tokenizer is {required.name}"
            )
        return own

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> Example:
        return self._example(i)

    def pose(self, i: int) -> tuple[int, Problem]:
        """Problem i as text, after its difficulty."""
        rng: Any = Random(hash_ints(*self._stream, i))
        rng.is_scored = self._stream == (_SCORED,)  # for a task that keeps its scored problems apart
        difficulty = rng.choice(self.difficulties)
        with blaming(f"data={self.data}: ", ValueError):
            problem = self.task.pose(difficulty, rng)
        if not all(isinstance(getattr(problem, line, None), str) for line in ("inputs", "targets")):
            raise UserError(f"data={self.data} should give a Problem of two strings, but gave {problem!r:.80}")
        return difficulty, problem

    def fingerprint(self) -> str:
        """Changes when the task's code poses other problems."""
        first, again = ([self.pose(i) for i in range(64)] for _ in range(2))
        if first != again:
            raise UserError(f"data={self.data} poses other problems each time: take all its randomness from rng")
        return digest([self.data, self.task.feeds_back, first])

    def _make_example(self, i: int) -> Example:
        difficulty, (inputs, targets, answer_length) = self.pose(i)
        if not self.task.alphabet:
            return self._in_words(inputs, targets, difficulty)
        self._check(inputs, targets)
        id_of = self.tokenizer.chars.index
        read = [self.tokenizer.bos, *map(id_of, inputs)]
        if self.task.feeds_back:
            written = list(map(id_of, targets))
            wanted = [NO_TARGET] * len(inputs) + written + [self.tokenizer.eos]
            read += written
            answer_length += answer_length > 0  # and its end
        else:
            wanted = [NO_TARGET, *(NO_TARGET if char == " " else id_of(char) for char in targets)]
        first = 1 if self._grid else 0  # a board has no start token
        return Example(np.array(read[first:]), np.array(wanted[first:]), difficulty, answer_length or len(wanted))

    def _in_words(self, inputs: str, targets: str, difficulty: int) -> Example:
        problem = numbered(inputs, targets, self.tokenizer.names)
        for word in self.tokenizer.unknown_in(problem):
            _note_once(f"the model has no id for the word {word!r}")
        if problem.answer not in self.tokenizer.answers:
            unknown = f"the answer {problem.answer!r}, which is not in the model's set"
            require(self._stream == (_SCORED,), f"data={self.data} can't be trained on, since it has {unknown}")
            _note_once(f"counted as wrong: {unknown}")
        return self.tokenizer.example(problem, difficulty)

    def _check(self, inputs: str, targets: str) -> None:
        spelled = inputs + (targets if self.task.feeds_back else targets.replace(" ", ""))
        if unknown := set(spelled) - set(self.task.alphabet):
            fault = f"has {min(unknown)!r}, which its alphabet lacks"
        elif not targets.strip():
            fault = "has no target"
        elif len(inputs) != len(targets) and not self.task.feeds_back:
            fault = f"has {len(inputs)} inputs and {len(targets)} targets; put a space where nothing is asked"
        elif self._grid and len(inputs) != board.cells(self._grid):
            fault = f"has {len(inputs)} inputs, which are not the cells of grid={self._grid}"
        else:
            return
        raise UserError(f"data={self.data}: the problem {inputs!r}, with the targets {targets!r}, {fault}")


def trained_range(options: dict[str, Any], config: ModelConfig) -> dict[str, list[int]]:
    """The least and the greatest difficulty, and number of loops, that a run with these options was trained at."""
    difficulties = read_difficulty(options["difficulty"])
    easiest, hardest = difficulties[0], difficulties[-1]
    if config.depth_sampling == "difficulty":
        least, most = max(easiest, config.min_loops), max(hardest + config.depth_slack, config.min_loops)
    elif config.depth_sampling == "fixed" or config.min_loops == config.n_loops:
        least = most = config.n_loops
    else:
        least, most = config.min_loops, 2 * config.n_loops
    least = config.min_loops if options.get("loops_from") else least
    return {"difficulty": [easiest, hardest], "n_loops": [least, most]}
