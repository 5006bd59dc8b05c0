"""A task of tasks.py as rows of tokens: an endless stream to train on, and another to score."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from model import LanguageModel
from support.batches import ENDLESS, NO_TARGET, Row, hash_ints
from support.board import _shape
from support.data.boards import _CELLS, _cells, _in_alphabet
from support.data.tokenizer import TaskTokenizer, Tokenizer, task_tokenizer
from support.errors import UserError, _as_user_error
from support.files import digest

if TYPE_CHECKING:
    from tasks import Problem, Task

PREFIX = "task:"
_TRAINING, _SCORED = 0, 1
_HARDEST = 10_000


def find_task(data: str) -> Task:
    from tasks import TASKS, Task  # not sooner: a program that uses none may have a tasks.py of its own

    if (name := data.removeprefix(PREFIX)) not in TASKS:
        raise UserError(f"data={data}: there is no task {name!r} in tasks.py; there are {', '.join(TASKS)}")
    if not isinstance(TASKS[name], Task):
        raise UserError(f"data={data}: its line in TASKS should be Task(function, alphabet)")
    return TASKS[name]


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


def tokenizer_of(data: str, required: Tokenizer | None = None) -> TaskTokenizer:
    """The task's own. A trained model's, if there is one, is `required` to mean the same by its ids."""
    tokenizer = task_tokenizer(data, "".join(dict.fromkeys(find_task(data).alphabet)))
    if required and required.fingerprint != tokenizer.fingerprint:
        raise UserError(f"data={data} has a vocabulary of its own, but the model's tokenizer is {required.name}")
    return tokenizer


class Problems:
    """Row i is a function of (seed, i). With no seed it is the scored stream, which is the same for every run."""

    def __init__(
        self, data: str, difficulties: range, seed: int | None = None, count: int = ENDLESS, grid: str = ""
    ) -> None:
        self.data, self.difficulties, self._count, self._grid = data, difficulties, count, grid
        self.task, self.tokenizer = find_task(data), tokenizer_of(data)
        self._stream = (_SCORED,) if seed is None else (_TRAINING, seed)
        self._row = functools.lru_cache(4096)(self._make_row)  # a step asks for a row's size before it reads it

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> Row:
        return self._row(i)

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, range(self._count))

    def size(self, i: int) -> tuple[int, int]:
        row = self[i]
        return len(row.inputs), int(np.count_nonzero(row.targets != NO_TARGET))

    def pose(self, i: int) -> tuple[int, Problem]:
        """Problem i as text, after its difficulty."""
        rng: Any = Random(hash_ints(*self._stream, i))
        rng.is_scored = self._stream == (_SCORED,)  # for a task that keeps its scored problems apart
        difficulty = rng.choice(self.difficulties)
        with _as_user_error(ValueError, f"data={self.data}: "):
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

    def _make_row(self, i: int) -> Row:
        difficulty, (inputs, targets, answer_length) = self.pose(i)
        self._check(inputs, targets)
        ids = self.tokenizer.ids
        read = [self.tokenizer.bos, *(ids[char] for char in inputs)]
        if self.task.feeds_back:
            written = [ids[char] for char in targets]
            wanted = [NO_TARGET] * len(inputs) + written + [self.tokenizer.eos]
            read += written
            answer_length += answer_length > 0  # and its end
        else:
            wanted = [NO_TARGET, *(NO_TARGET if char == " " else ids[char] for char in targets)]
        first = 1 if self._grid else 0  # a board has no start token
        return Row(np.array(read[first:]), np.array(wanted[first:]), difficulty, answer_length or len(wanted))

    def _check(self, inputs: str, targets: str) -> None:
        spelled = inputs + (targets if self.task.feeds_back else targets.replace(" ", ""))
        if unknown := set(spelled) - set(self.task.alphabet):
            fault = f"has {min(unknown)!r}, which its alphabet lacks"
        elif not targets.strip():
            fault = "has no target"
        elif len(inputs) != len(targets) and not self.task.feeds_back:
            fault = f"has {len(inputs)} inputs and {len(targets)} targets; put a space where nothing is asked"
        elif self._grid and len(inputs) != math.prod(_shape(self._grid)):
            fault = f"has {len(inputs)} inputs, which are not the cells of grid={self._grid}"
        else:
            return
        raise UserError(f"data={self.data}: the problem {inputs!r}, with the targets {targets!r}, {fault}")


def answers_in_place(tokenizer: Tokenizer) -> bool:
    """Whether a model with this tokenizer says its targets under a problem's inputs, and never continues a text."""
    if not isinstance(tokenizer, TaskTokenizer):
        return False
    return tokenizer.name == _CELLS or not find_task(tokenizer.name).feeds_back


def _has_start_token(config: Any, tokenizer: Tokenizer) -> bool:
    return not config.grid and tokenizer.name != _CELLS


def _as_read(inputs: str, config: Any, tokenizer: Any) -> str:
    """A problem as a user types it, as the model reads it. It is refused if it has a character that the model lacks."""
    with _as_user_error(ValueError, "the prompt "):
        inputs = _in_alphabet(_cells(inputs, config.grid), tokenizer.ids)
    tokenizer.encode(inputs)
    return inputs


@torch.inference_mode()
def answer(
    model: LanguageModel, tokenizer: Tokenizer, inputs: str, n_loops: int | None, choose: Callable[[Tensor], Tensor]
) -> list[tuple[str, int]]:
    """What the model says under each input, or a space where nothing is asked, with the loops that it took."""
    inputs = _as_read(inputs, model.config, tokenizer)
    start = tokenizer.start() if _has_start_token(model.config, tokenizer) else []
    tokens = torch.tensor([[*start, *tokenizer.encode(inputs).tolist()]], device=model.head.device)
    logits, depth = model.logits(tokens, n_loops)
    said = tokenizer.decode(choose(logits[0, len(start) :, : tokenizer.eos]).tolist())
    unasked = "" if tokenizer.name == _CELLS else find_task(tokenizer.name).unasked
    chars = [" " if char in unasked else target for char, target in zip(inputs, said, strict=True)]
    return list(zip(chars, depth[0, len(start) :].long().tolist(), strict=True))
