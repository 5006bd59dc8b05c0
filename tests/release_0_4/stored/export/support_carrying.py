"""carry_loops, inside the model: a sequence's state leaves one update detached, and enters the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from . import support_kernels as kernels
from .support_errors import require

if TYPE_CHECKING:
    from .model import Batch, Hidden, Objective, Recurrence, State


class Carried(NamedTuple):
    """Of one sequence."""

    age: int = 0  # its loops so far
    tensors: dict[int, Tensor] = {}  # noqa: RUF012 (its part of the state's tensors, by their place in the state)
    is_done: bool = False


def per_sequence(value: Any, n: int, name: str) -> Tensor:
    is_right = isinstance(value, Tensor) and value.shape == (n,) and value.dtype == torch.bool
    require(is_right, f"{name} must be bools of shape ({n},), one for each sequence")
    return value


def resumed(recurrence: Recurrence, carried: list[Carried]) -> Recurrence:
    """With a first state in which the sequences that are not new have what they carry."""
    leaves, structure = tree_flatten(recurrence.start)
    for place in {place for each in carried for place in each.tensors}:
        rows = [i for i, each in enumerate(carried) if place in each.tensors]
        old = torch.stack([carried[i].tensors[place] for i in rows]).to(leaves[place].device)
        leaves[place] = leaves[place].to(old.dtype).index_copy(0, kernels.to_device(rows, old.device), old)
    return recurrence._replace(start=tree_unflatten(leaves, structure))


def handed_on(batch: Batch, start: State, last: Hidden, objective: Objective) -> list[Carried]:
    """A tensor that no update has changed, such as the embedded input, is not carried: it needs its gradient."""
    state, B = last.loop_state if objective.state is None else objective.state, len(batch.tokens)
    (before, structure), (after, new_structure) = tree_flatten(start), tree_flatten(state)
    is_alike = structure == new_structure and last.tally is None
    require(is_alike, "carry_loops needs a state that keeps its form from the first loop to the last, and no tally")
    changed = {}
    for place, (old, new) in enumerate(zip(before, after, strict=True)):
        if isinstance(new, Tensor) and new is not old:
            shapes = f"tensor {place} began with the shape {tuple(old.shape)} and ends with {tuple(new.shape)}"
            is_per_sequence = new.shape == old.shape and new.shape[:1] == (B,)
            require(is_per_sequence, f"carry_loops needs a state per sequence, and there are {B}, but its {shapes}")
            changed[place] = new.detach()

    # An objective that says which sequences are done has the last word, since it knows the targets
    is_done = last.is_done if objective.is_done is None else objective.is_done
    ends = [False] * B if is_done is None else per_sequence(is_done, B, "is_done").tolist()
    return [
        Carried(each.age + batch.depths[i], each.tensors | {place: new[i] for place, new in changed.items()}, ends[i])
        for i, each in enumerate(batch.carried or [])
    ]
