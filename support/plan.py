"""What each step trains on, what it costs, and how many steps the budget buys. No file is opened here."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch

from model import LanguageModel
from support.data.sequences import ENDLESS, evenly_spaced, hash_ints
from support.errors import require
from support.experiment import Experiment, never_deepens
from support.hardware import World
from support.runs.weights import describe_base

if TYPE_CHECKING:
    from train import Settings


Size = tuple[int, int]  # of a sequence: its inputs and its targets


class _Average(NamedTuple):
    """Of a step, from a sample of the sequences and of the drawn depths."""

    tokens: float
    flops: float
    shallow_flops: float  # of a step at min_loops
    depth: float  # below n_loops where the cap cuts off the draws
    least_depth: int
    greatest_depth: int


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    schedule: Callable[[Settings, int, int], float]  # train.py's learning_rate
    flops_of: Callable[[Size, int], float]  # of training on one sequence at one depth
    average: _Average
    shallow_steps: int = 0  # the first steps, which loops_from holds at min_loops

    @property
    def s(self) -> Settings:
        return self.experiment.s

    @cached_property
    def steps(self) -> int:
        s, average, n_sequences = self.s, self.average, len(self.experiment.data.train)
        if s.max_steps:
            return s.max_steps
        if s.max_flops:
            saved = self.shallow_steps * (average.flops - average.shallow_flops)
            return max(round(min((s.max_flops + saved) / average.flops, s.max_flops / average.shallow_flops)), 1)
        require(n_sequences < ENDLESS, "a task's problems never end, so it has no epochs: give max_steps or max_flops")
        return math.ceil((s.epochs or 1) * n_sequences / s.batch_size)

    def flops(self, first_step: int = 0) -> float:
        """Expected, from this step to the end."""
        shallow = max(self.shallow_steps - first_step, 0)
        return shallow * self.average.shallow_flops + (self.steps - first_step - shallow) * self.average.flops

    def every(self, interval: float) -> int:
        """In steps, from steps or from a fraction of the run."""
        return math.ceil(interval if interval >= 1 else interval * self.steps)

    def is_due(self, interval: float, step: int) -> bool:
        return step % self.every(interval) == 0 or step == self.steps

    def batch(self, step: int) -> tuple[list[int], list[int]]:
        """The indices of a step's sequences, and their depths. They depend on nothing but the seed and the step."""
        experiment, n, seed = self.experiment, self.s.batch_size, self.s.seed
        config = experiment.model.config
        indices = [experiment.data.train.index_at(position, seed) for position in range(step * n, (step + 1) * n)]
        if step < self.shallow_steps:
            return indices, [config.min_loops] * n
        drawn = _draw(experiment, n, hash_ints(seed, step))
        if config.depth_per == "update" and not _goes_by_difficulty(experiment):
            drawn = drawn[:1] * n
        depths = [_difficulty(experiment, i) + loops for i, loops in zip(indices, drawn, strict=True)]
        return indices, [max(depth, config.min_loops) for depth in depths]

    def compiles(self, world: World) -> bool:
        return world.compiling_pays(self.flops()) if self.s.compile == "auto" else self.s.compile

    def describe(self, world: World, sharded: bool) -> str:
        experiment, data, average = self.experiment, self.experiment.data, self.average
        total, without_embeddings, active, trainable = experiment.params.values()
        count, epochs = f"{len(data.train):,}", f"{self.steps * self.s.batch_size / len(data.train):.3g} epochs, "
        if len(data.train) == ENDLESS:
            count, epochs = "endless", ""
        how = str(world.dtype).removeprefix("torch.") + ", compiled" * self.compiles(world) + ", fsdp" * sharded
        lines = [
            f"model   {experiment.arch}: {total:,} parameters ({without_embeddings:,} without embeddings, "
            f"{active:,} active, {trainable:,} train)",
            f"data    {count} training sequences, {len(data.val):,} to validate, tokenizer {data.tokenizer.name}",
            f"budget  {self.steps:,} steps of {average.tokens:,.0f} tokens: {epochs}{self.flops():.3g} FLOPs",
            f"device  {world.size} x {world.name}, {how}; writing to {self.s.folder}",
            *describe_base(experiment),
        ]
        if average.greatest_depth > 1:
            config, depths = experiment.model.config, f"{average.greatest_depth} loops"
            if average.least_depth < average.greatest_depth:
                depths = f"{average.least_depth} to {depths}, {average.depth:.2f} on average"
            if self.shallow_steps:
                depths += f", after {self.shallow_steps:,} steps at {config.min_loops}"
            lines.append(f"depth   {depths}; validation at {config.default_depth()}")
        return "\n".join(lines)


def make_plan(experiment: Experiment, schedule: Callable[[Settings, int, int], float]) -> Plan:
    """For a run from the start. support/runs/resuming.py derives from it the plan of one that goes on."""
    experiment.check_data()
    s, flops_of = experiment.s, flop_counter(experiment.model)
    plan = Plan(experiment, schedule, flops_of, _average_step(experiment, flops_of))
    loops_from = 0 if never_deepens(experiment.model.config) else s.loops_from
    plan = replace(plan, shallow_steps=int(loops_from * _first_budget(plan) if 0 < loops_from < 1 else loops_from))
    for option, steps in (("warmup_steps", s.warmup_steps), ("loops_from", loops_from)):
        require(steps < plan.steps, f"{option}={steps:g} is as long as the whole run of {plan.steps} steps")
    return plan


def _first_budget(plan: Plan) -> int:
    """The steps of which loops_from is a fraction. Under max_flops their number depends on itself."""
    s, average, budget = plan.s, plan.average, plan.s.max_flops
    if s.earlier_budgets:
        return s.earlier_budgets[1]
    if not budget:
        return plan.steps
    saving = average.flops - average.shallow_flops
    about = int(budget / (average.flops - s.loops_from * saving))
    return min(about, about + 1, key=lambda n: abs(n * average.flops - int(s.loops_from * n) * saving - budget))


def flop_counter(model: LanguageModel) -> Callable[[Size, int], float]:
    below_head = functools.cache(model.flops)
    head = (4 + 2 * model.head.requires_grad) * model.head.numel()
    at_every_loop = model.config.loop_loss == "every" and model.has_shared_loop()

    def flops_of(size: Size, depth: int) -> float:
        inputs, targets = size
        heads = model.config.trained_loops(depth) if at_every_loop else 1
        return inputs * below_head(inputs, depth, True) + heads * targets * head

    return flops_of


def _average_step(experiment: Experiment, flops_of: Callable[[Size, int], float]) -> _Average:
    train, config = experiment.data.train, experiment.model.config
    sample, draws = evenly_spaced(train, 64 * config.seq_len), Counter(_draw(experiment, 100_000, seed=0))
    cases: dict[tuple[Size, int], int] = Counter()  # how often each size meets each depth
    for i in sample:
        for loops, count in draws.items():
            cases[train.size(i), max(_difficulty(experiment, i) + loops, config.min_loops)] += count

    def mean(value: Callable[[Size, int], float]) -> float:
        return sum(value(*case) * count for case, count in cases.items()) / sum(cases.values())

    n, depths = experiment.s.batch_size, [depth for _, depth in cases]
    return _Average(
        tokens=n * mean(lambda size, _: size[0]),
        flops=n * mean(flops_of),
        shallow_flops=n * mean(lambda size, _: flops_of(size, config.min_loops)),
        depth=mean(lambda _, depth: depth),
        least_depth=min(depths),
        greatest_depth=max(depths),
    )


def _goes_by_difficulty(experiment: Experiment) -> bool:
    return experiment.model.config.depth_sampling == "difficulty" and not experiment.lora


def _difficulty(experiment: Experiment, i: int) -> int:
    return experiment.data.train[i].difficulty if _goes_by_difficulty(experiment) else 0


def _draw(experiment: Experiment, n: int, seed: int) -> list[int]:
    """The loops that n sequences run on top of their difficulties."""
    model, generator = experiment.model, torch.Generator().manual_seed(seed)
    if not experiment.draws_depths:
        return [model.config.n_loops] * n
    if _goes_by_difficulty(experiment):
        return torch.randint(model.config.depth_slack + 1, (n,), generator=generator).tolist()
    return model.draw_depths(n, generator)
