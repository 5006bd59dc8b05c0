"""Looking inside the loop: the state and the output after every loop, from one pass where that is possible."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from support.aliases import Model
from support.kernels import autocast_for
from support.positions import Positions
from support.shrinking import h_of


@dataclass
class Trace:
    states: Tensor  # (loops, B, T, C) h after each loop; a stopped token keeps its last one
    depth: Tensor  # (B, T) loops that each token took
    _compute_logits: Callable[[], list[Tensor]] = field(repr=False)

    @cached_property
    def logits(self) -> Tensor:
        """(loops, B, T, V) the output of a run of 1, 2, ... loops. Only the head's matmul waits until it is read."""
        return torch.stack(self._compute_logits())


def trace(model: Model, tokens: Tensor, n_loops: int, padding: Tensor | None = None) -> Trace:
    depths = range(1, n_loops + 1)
    with autocast_for(model.head):
        x, pos = model.embed(tokens, padding=padding)
        outputs, reads_depth = ([], True) if model.overrides("hidden") else _one_pass(model, x, pos, depths)
        states = [h for out in outputs if (h := h_of(out.loop_state)).shape[:2] == tokens.shape]  # else the outputs
        if reads_depth:
            outputs = _a_pass_each(model, x, pos, depths)
        normed = [model.norm(out.states) for out in outputs]
    own_logits = [model.logits(tokens, n)[0] for n in depths] if model.overrides("logits") else None
    depth = torch.full_like(tokens, n_loops) if outputs[-1].depth is None else outputs[-1].depth.long()
    states = kept_once_stopped(states or [out.states for out in outputs], depth)
    return Trace(torch.stack(states), depth, lambda: own_logits or list(map(model.apply_head, normed)))


def outputs_by_depth(model: Model, x: Tensor, pos: Positions, depths: Sequence[int]) -> list[Any]:
    """What `hidden` gives at each of these depths, which are sorted."""
    if model.has_shared_loop() and not model.step_reads_depth():
        outputs, reads_depth = _one_pass(model, x, pos, depths)
        if not reads_depth:
            return outputs
    return _a_pass_each(model, x, pos, depths)


def _one_pass(model: Model, x: Tensor, pos: Positions, depths: Sequence[int]) -> tuple[list[Any], bool]:
    """The outputs on the way of the deepest run, and whether its step read that depth, so that they are not theirs."""
    loops = []

    def watched(recurrence: Any) -> Any:
        def step(state: Any, loop: Any) -> Any:
            loops.append(loop)
            return recurrence.step(state, loop)

        return recurrence._replace(step=step)

    outputs = model.loop_outputs(x, pos, [depths[-1]] * len(x), None, depths[:-1], watched)
    return outputs, model.step_reads_depth() or any("depth" in loop.read for loop in loops)


def _a_pass_each(model: Model, x: Tensor, pos: Positions, depths: Sequence[int]) -> list[Any]:
    return [model.hidden(x, pos, [n] * len(x), None) for n in depths]


def kept_once_stopped(states: list[Tensor], depth: Tensor) -> list[Tensor]:
    kept = states[:1]
    for t, state in enumerate(states[1:], start=1):
        kept.append(torch.where(depth[..., None] > t, state, kept[-1]))
    return kept
