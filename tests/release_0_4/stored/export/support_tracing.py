"""Looking inside the loop: the state and the output after every loop, from one pass where that is possible."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .support_errors import require
from .support_kernels import autocast_for
from .support_shrinking import h_of

if TYPE_CHECKING:
    from .model import Hidden, LanguageModel
    from .support_positions import Positions


@dataclass
class Trace:
    states: Tensor  # (loops, B, T, C) h after each loop; a stopped token keeps its last one
    depth: Tensor  # (B, T) loops that each token took
    _compute_logits: Callable[[], list[Tensor]] = field(repr=False)

    @cached_property
    def logits(self) -> Tensor:
        """(loops, B, T, V) the output of a run of 1, 2, ... loops. Only the head's matmul waits until it is read."""
        return torch.stack(self._compute_logits())


def trace(model: LanguageModel, tokens: Tensor, n_loops: int | None) -> Trace:
    tokens, depths = as_tokens(model, tokens), range(1, as_depth(model, n_loops) + 1)
    with autocast_for(model.head):
        x, pos = model.embed(tokens)
        outputs = [] if model.overrides("hidden") else _from_one_pass(model, x, pos, depths)
        states = [h_of(out.loop_state) for out in outputs]
        if not outputs or model.step_reads_depth():
            outputs = [model.hidden(x, pos, [n] * len(x), None) for n in depths]
        normed = [model.norm(out.states) for out in outputs]
    own_logits = [model.logits(tokens, n)[0] for n in depths] if model.overrides("logits") else None
    depth = torch.full_like(tokens, depths[-1]) if outputs[-1].depth is None else outputs[-1].depth.long()
    states = kept_once_stopped(states or [out.states for out in outputs], depth)
    return Trace(torch.stack(states), depth, lambda: own_logits or list(map(model.apply_head, normed)))


def outputs_by_depth(model: LanguageModel, x: Tensor, pos: Positions, depths: Sequence[int]) -> list[Hidden]:
    """What `hidden` gives at each of these depths, which are sorted."""
    if model.has_shared_loop() and not model.step_reads_depth():
        outputs = _from_one_pass(model, x, pos, depths)
        if not model.step_reads_depth():  # that pass may have been the first to show it
            return outputs
    return [model.hidden(x, pos, [n] * len(x), None) for n in depths]


def _from_one_pass(model: LanguageModel, x: Tensor, pos: Positions, depths: Sequence[int]) -> list[Hidden]:
    return model.loop_outputs(x, pos, [depths[-1]] * len(x), None, exits=depths[:-1])


def kept_once_stopped(states: list[Tensor], depth: Tensor) -> list[Tensor]:
    kept = states[:1]
    for t, state in enumerate(states[1:], start=1):
        kept.append(torch.where(depth[..., None] > t, state, kept[-1]))
    return kept


def as_depth(model: LanguageModel, n_loops: int | None) -> int:
    n_loops = model.config.default_depth() if n_loops is None else n_loops
    model.check_depth(n_loops)
    return n_loops


def as_tokens(model: LanguageModel, tokens: Any) -> Tensor:
    """(B, T) on the model's device, also from one sequence as `tokenizer.encode` gives it."""
    require(not isinstance(tokens, str), "tokens must be ids, not text: tokenizer.prompt(text) gives them")
    ids = torch.atleast_2d(tokens if isinstance(tokens, Tensor) else torch.tensor(tokens))
    are_ids = ids.ndim == 2 and ids.numel() > 0 and not ids.is_floating_point()
    require(are_ids, f"tokens must be ids of shape (B, T) or (T,), not {ids.dtype} of shape {tuple(ids.shape)}")
    return ids.to(model.head.device, torch.long)
