"""What a run's batches cost, and so how many of them a budget buys. Nothing here knows how they are drawn."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from support.aliases import Model
from support.archs import is_ours
from support.data.sequences import ENDLESS, Draw
from support.errors import require

BUDGETS = ("max_steps", "epochs", "max_flops")

# Sequences that are counted one by one. After them, a step stands for several, and for more and more
_COUNTED, _COUNTED_ROUGHLY = 20_000, 2_000
_COSTLY = 1e11  # FLOPs of a sequence. Beside that, drawing it takes no time, so ten times as many are counted


class Cost(NamedTuple):
    sequences: int = 0
    loops: int = 0  # summed over the sequences
    tokens: int = 0
    flops: float = 0


def flops_of(model: Model) -> Callable[[int, int, bool], float]:
    """The model's `flops`. Only ours may leave that to the default, which knows how often their blocks run."""
    if is_ours(model) or model.overrides("flops"):
        return model.flops
    from support.trial import counted_flops

    return counted_flops(model)


def cost_counter(model: Model) -> Callable[[Sequence[Draw]], Cost]:
    """A function from a batch to what training on it takes."""
    below_head = functools.cache(flops_of(model))
    head = (4 + 2 * model.head.requires_grad) * model.head.numel()
    at_every_loop = model.config.loop_loss == "every" and model.has_shared_loop()

    def cost_of(draw: Draw) -> Cost:
        inputs, targets = draw.size
        heads = model.config.trained_loops(draw.depth) if at_every_loop else 1
        return Cost(1, draw.depth, inputs, inputs * below_head(inputs, draw.depth, True) + heads * targets * head)

    return lambda draws: _summed([cost_of(draw) for draw in draws])


def _summed(costs: Sequence[Sequence[float]]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _stretches(cost_at: Callable[[int], Cost], steps: range, is_rough: bool) -> Iterator[tuple[range, Cost]]:
    """The steps in stretches, each with the cost of the step in its middle."""
    counted, covered, done = _COUNTED_ROUGHLY if is_rough else _COUNTED, 0, 0
    while done < len(steps):
        # Large batches must not make the sample too small, since all of a step's sequences may share a drawn depth
        stretch = steps[done : done + 1 + min(covered, 200 * done) // counted]
        cost = cost_at(stretch[len(stretch) // 2])
        yield stretch, cost
        if not (done or is_rough) and cost.flops > _COSTLY * cost.sequences:
            counted *= 10
        covered, done = covered + len(stretch) * cost.sequences, done + len(stretch)


def total(batch_at: Callable[[int], list[Draw]], model: Model, steps: range, is_rough: bool = False) -> Cost:
    cost_of = cost_counter(model)
    stretches = _stretches(lambda step: cost_of(batch_at(step)), steps, is_rough)
    return _summed([[len(stretch) * amount for amount in cost] for stretch, cost in stretches])


def step_counter(
    draw: Callable[[int, bool], list[Draw]],
    model: Model,
    max_steps: int | None,
    max_flops: float | None,
    epochs: float,
    an_epoch: int,
) -> Callable[[int], int]:
    """A function from the number of shallow steps to those that the budget buys. `an_epoch` is in sequences."""
    cost_of = cost_counter(model)
    cost_at = functools.cache(lambda step, is_shallow: cost_of(draw(step, is_shallow)))

    def steps_with(shallow: int) -> int:
        if max_steps:
            return max_steps
        require(
            max_flops or an_epoch < ENDLESS,
            "a task's problems never end, so it has no epochs: give max_steps or max_flops",
        )
        left = max_flops or epochs * an_epoch
        for stretch, cost in _stretches(lambda step: cost_at(step, step < shallow), range(sys.maxsize), not max_flops):
            a_step = cost.flops if max_flops else cost.sequences
            if left <= len(stretch) * a_step:
                break
            left -= len(stretch) * a_step
        steps = stretch.start + left / a_step
        return max(round(steps), 1) if max_flops else math.ceil(steps)

    return steps_with


def shallow_steps(loops_from: float, steps_with: Callable[[int], int]) -> int:
    """As a fraction under max_flops, their number depends on itself: they are cheap, and so buy more steps."""
    if not 0 < loops_from < 1:
        return int(loops_from)
    shallow = 0
    while (more := int(loops_from * steps_with(shallow))) > shallow:
        shallow = more
    return shallow


def count_parameters(model: Model) -> dict[str, int]:
    total = sum(p.numel() for p in model.parameters())
    return {
        "params": total,
        "params_non_embedding": total - sum(table.numel() for table in tables_of(model)),
        "params_active": total - sum(getattr(module, "n_idle", 0) for module in model.modules()),
        "params_trainable": sum(p.numel() for p in model.parameters() if p.requires_grad),
    }


def tables_of(model: Model) -> set[nn.Parameter]:
    """The embeddings and the head."""
    return {m.weight for name, m in model.named_modules() if isinstance(m, nn.Embedding) or name == "lm_head"}
