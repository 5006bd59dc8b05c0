"""What a run will cost, and how many steps its budget buys. Arithmetic only: no folder is opened."""

import functools
import math
from collections import Counter
from typing import Any

from model import LanguageModel
from support.batches import ENDLESS
from support.errors import UserError


class Cost:
    """The FLOPs of training on rows, each given by its size: its numbers of inputs and of targets."""

    def __init__(self, model: LanguageModel) -> None:
        self._below_head = functools.cache(model.flops)
        self._head = (4 + 2 * model.head.requires_grad) * model.head.numel()

    def of_row(self, size: tuple[int, int], depth: int) -> float:
        inputs, targets = size
        return inputs * self._below_head(inputs, depth, True) + targets * self._head

    def expected(self, sizes: list[tuple[int, int]], least_depths: list[int], draws: list[int]) -> float:
        """Of one row, from a sample of rows and a sample of the loops that are drawn on top of their least depths."""
        counts = Counter(draws)
        rows = zip(sizes, least_depths, strict=True)
        total = sum(self.of_row(size, least + drawn) * n for size, least in rows for drawn, n in counts.items())
        return total / len(sizes) / len(draws)


def count_steps(s: Any, n_rows: int, flops_a_step: float) -> int:
    if s.max_steps:
        count = s.max_steps
    elif s.max_flops:
        count = max(round(s.max_flops / flops_a_step), 1)
    elif n_rows == ENDLESS:
        raise UserError("a task's problems never end, so it has no epochs: give max_steps or max_flops")
    else:
        count = math.ceil((s.epochs or 1) * n_rows / s.batch_size)
    if s.warmup_steps >= count:
        raise UserError(f"warmup_steps={s.warmup_steps:g} is as long as the whole run of {count} steps")
    return int(count)
