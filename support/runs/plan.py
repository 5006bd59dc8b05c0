"""What each step trains on, what it costs, and how many steps the budget buys. No folder is opened here."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from model import LanguageModel
from support.batches import ENDLESS, as_row, hash_ints, shuffled
from support.errors import UserError
from support.evaluate import evenly_spaced
from support.hardware import World
from support.loop import _trained_loops
from support.runs.checks import inert_depth_keys
from support.runs.job import Job


class Cost:
    """The FLOPs of training on sequences, each given by its size: its numbers of inputs and of targets."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._below_head = functools.cache(model.flops)
        self._head = (4 + 2 * model.head.requires_grad) * model.head.numel()

    def of_row(self, size: tuple[int, int], depth: int) -> float:
        inputs, targets = size
        heads = _trained_loops(self._model.config, depth) if self._model._has_loss_at_every_loop() else 1
        return inputs * self._below_head(inputs, depth, True) + heads * targets * self._head

    def expected(
        self, sizes: list[tuple[int, int]], difficulties: list[int], draws: list[int], depth: Callable[[int, int], int]
    ) -> float:
        """The mean over a sample of sequences and one of draws. `depth` is a function of a difficulty and a draw."""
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

    def _flops_from(self, step: int) -> float:
        return self.flops - self._cost(step, min(step, self.shallow_steps))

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
        """A fraction of the steps are shallow, so under max_flops their number depends on itself."""
        if not self._s.max_flops or not 0 < self._loops_from < 1:
            return self.steps_with(int(self._loops_from))
        about = int(self._s.max_flops / self._cost(1, self._loops_from))
        return min(about, about + 1, key=lambda n: abs(self._cost(n, self._shallow_part(n)) - self._s.max_flops))

    def _shallow_part(self, steps: int) -> int:
        return int(self._loops_from if self._loops_from >= 1 else self._loops_from * steps)

    def _cost(self, steps: int, shallow_steps: float) -> float:
        return shallow_steps * self._shallow_flops + (steps - shallow_steps) * self._looped_flops


def _budget_at(s: Any, step: int, steps: int) -> int:
    """The run's length as it was planned at this step. It has `steps` now."""
    extensions = zip(s.earlier_budgets[::2], s.earlier_budgets[1::2], strict=True)
    return next((budget for until, budget in extensions if step < until), steps)


class Steps:
    """What each step trains on. It is known before any folder is opened, and so is the number of steps."""

    def __init__(self, s: Any, job: Job) -> None:
        self.s, self.job, self.model = s, job, job.model
        self._by_difficulty = job.model.config.depth_sampling == "difficulty" and not job.lora
        self._cost = Cost(job.model)

        # What a step costs, from a sample of the sequences and of the drawn depths
        sample = evenly_spaced(job.train, 64 * job.model.config.seq_len)
        sizes = [job.train.size(i) for i in sample]
        difficulties, draws = [self._difficulty(i) for i in sample], self._draw(100_000, seed=0)
        self.greatest_depth = self._depth(max(difficulties), max(draws))
        self._least_depth = self._depth(min(difficulties), min(draws))
        counts = Counter(draws)
        total = sum(self._depth(hard, drawn) * n for hard in difficulties for drawn, n in counts.items())
        self._mean_depth = total / len(difficulties) / len(draws)  # below n_loops where the cap cuts off the draws
        self.mean_tokens = s.batch_size * sum(inputs for inputs, _ in sizes) / len(sizes)
        looped = s.batch_size * self._cost.expected(sizes, difficulties, draws, self._depth)
        shallow = s.batch_size * sum(self.flops(size, job.model.config.min_loops) for size in sizes) / len(sizes)

        loops_from = 0 if "loops_from" in inert_depth_keys(job.model.config) else s.loops_from
        self.budget = Budget(s, len(job.train), loops_from, shallow, looped)

    @property
    def count(self) -> int:
        return self.budget.steps

    @property
    def mean_flops(self) -> float:
        return self.budget.flops / self.count

    def _describe_depths(self) -> str:
        """The plan's line on them; empty for a model that never loops."""
        config, shallow_steps = self.model.config, self.budget.shallow_steps
        if self.greatest_depth == 1:
            return ""
        drawn = f"{self._least_depth} to {self.greatest_depth} loops, {self._mean_depth:.2f} on average"
        line = f"depth   {drawn if self._least_depth < self.greatest_depth else f'{self.greatest_depth} loops'}"
        line += f", after {shallow_steps:,} steps at {config.min_loops}" if shallow_steps else ""
        return f"{line}; validation at {config.n_loops}"

    def rows(self, step: int) -> tuple[list[int], list[int]]:
        """The indices of a step's sequences, and their depths. Each epoch visits every sequence once."""
        s, n = self.s, len(self.job.train)
        positions = range(step * s.batch_size, (step + 1) * s.batch_size)
        indices = [shuffled(position, n, s.seed) for position in positions]
        if getattr(self.job.train, "varies_by_epoch", False):  # then an index also names the epoch
            indices = [i + position // n * n for i, position in zip(indices, positions, strict=True)]
        if step < self.budget.shallow_steps:
            return indices, [self.model.config.min_loops] * s.batch_size
        drawn = self._draw(s.batch_size, hash_ints(s.seed, step))
        if self.model.config.depth_per == "update" and not self._by_difficulty:
            drawn = drawn[:1] * s.batch_size
        return indices, [self._depth(self._difficulty(i), loops) for i, loops in zip(indices, drawn, strict=True)]

    def _depth(self, difficulty: int, drawn: int) -> int:
        return max(difficulty + drawn, self.model.config.min_loops)

    def _difficulty(self, i: int) -> int:
        return as_row(self.job.train[i]).difficulty if self._by_difficulty else 0

    def _draw(self, n: int, seed: int) -> list[int]:
        """The loops that n sequences run on top of their difficulties."""
        config, generator = self.model.config, torch.Generator().manual_seed(seed)
        if self.job.lora and not self.job.lora_draws_depths:
            return [config.n_loops] * n
        if self._by_difficulty:
            return torch.randint(config.depth_slack + 1, (n,), generator=generator).tolist()
        return self.model.draw_depths(n, generator)

    def flops(self, size: tuple[int, int], depth: int) -> float:
        return self._cost.of_row(size, depth)

    def compiles(self, world: World) -> bool:
        return world.compiling_pays(self.budget.flops) if self.s.compile == "auto" else self.s.compile
