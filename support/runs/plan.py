"""What a run will cost, and how many steps its budget buys. Arithmetic only: no folder is opened."""

import functools
import math
from collections import Counter
from collections.abc import Callable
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

    def expected(
        self, sizes: list[tuple[int, int]], difficulties: list[int], draws: list[int], depth: Callable[[int, int], int]
    ) -> float:
        """Of one row, from a sample of rows and a sample of draws. `depth` is a function of a difficulty and a draw."""
        counts = Counter(draws)
        rows = zip(sizes, difficulties, strict=True)
        total = sum(self.of_row(size, depth(hard, drawn)) * n for size, hard in rows for drawn, n in counts.items())
        return total / len(sizes) / len(draws)


class Budget:
    """The run's `steps`, of which the first `shallow_steps` are at min_loops and cost less than the others."""

    def __init__(self, s: Any, n_rows: int, loops_from: float, shallow_flops: float, looped_flops: float) -> None:
        self._s, self._n_rows, self._loops_from = s, n_rows, loops_from
        self._shallow_flops, self._looped_flops = shallow_flops, looped_flops
        first_planned = s.earlier_budgets[1] if s.earlier_budgets else self._first_plan()
        self.shallow_steps = self._shallow_part(first_planned)
        for key, steps in (("warmup_steps", s.warmup_steps), ("loops_from", loops_from)):
            if steps >= self.steps:
                raise UserError(f"{key}={steps:g} is as long as the whole run of {self.steps} steps")

    @property
    def steps(self) -> int:
        return self.steps_with(self.shallow_steps)

    @property
    def flops(self) -> float:
        return self._cost(self.steps, self.shallow_steps)

    def steps_with(self, shallow_steps: int) -> int:
        s = self._s
        if s.max_steps:
            return s.max_steps
        if s.max_flops:
            saved = shallow_steps * (self._looped_flops - self._shallow_flops)
            return max(round(min((s.max_flops + saved) / self._looped_flops, s.max_flops / self._shallow_flops)), 1)
        if self._n_rows == ENDLESS:
            raise UserError("a task's problems never end, so it has no epochs: give max_steps or max_flops")
        return math.ceil((s.epochs or 1) * self._n_rows / s.batch_size)

    def _first_plan(self) -> int:
        """A share of the steps is shallow, so under max_flops their number depends on itself."""
        if not self._s.max_flops or not 0 < self._loops_from < 1:
            return self.steps_with(int(self._loops_from))
        about = int(self._s.max_flops / self._cost(1, self._loops_from))
        return min(about, about + 1, key=lambda n: abs(self._cost(n, self._shallow_part(n)) - self._s.max_flops))

    def _shallow_part(self, steps: int) -> int:
        return int(self._loops_from if self._loops_from >= 1 else self._loops_from * steps)

    def _cost(self, steps: int, shallow_steps: float) -> float:
        return shallow_steps * self._shallow_flops + (steps - shallow_steps) * self._looped_flops
