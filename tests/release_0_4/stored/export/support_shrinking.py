"""The loop's state while sequences leave the batch. It is copied when one leaves, and not in every loop."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from .support_errors import require
from .support_kernels import to_device


def h_of(state: Any) -> Tensor:
    """A state is h, or a tuple that starts with h."""
    return state if isinstance(state, Tensor) else state[0]


class Shrinking(NamedTuple):
    part: Any  # the state of the sequences that are running
    running: list[int]
    earlier: Any  # the state of all sequences, when the last of the others left
    earlier_part: Any  # and `part` at that time

    @staticmethod
    def of(state: Any) -> Shrinking:
        return Shrinking(state, list(range(len(h_of(state)))), state, state)

    def only(self, running: list[int]) -> Shrinking:
        if running == self.running:
            return self
        whole = self.whole()
        index = to_device(running, h_of(whole).device)
        part = tree_map_only(Tensor, lambda tensor: tensor.index_select(0, index), whole)
        return Shrinking(part, running, whole, part)

    def with_part(self, part: Any) -> Shrinking:
        has_its_size = len(h_of(part)) == len(self.running)
        require(has_its_size, "a step mixed in finished sequences: put every tensor that has the batch in its state")
        return self._replace(part=part)

    def whole(self) -> Any:
        """The state of all sequences."""
        if self.earlier_part is self.earlier:
            return self.part
        index = to_device(self.running, h_of(self.part).device)

        def merged(whole: Any, old: Any, new: Any) -> Any:
            if not isinstance(new, Tensor):
                return new
            dtype = torch.promote_types(whole.dtype, new.dtype)
            return whole if new is old else whole.to(dtype).index_copy(0, index, new.to(dtype))

        return tree_map(merged, self.earlier, self.earlier_part, self.part)


def after_no_grad(state: Any, first_h: Tensor) -> Any:
    """Whatever made the first h gets a gradient of zero, and not None, which DDP and FSDP would wait for."""
    torch.clear_autocast_cache()  # the weights that were cast so far have no gradient, and must not be reused
    (h, *others), structure = tree_flatten(state)
    return tree_unflatten([h + 0 * first_h.flatten()[0], *others], structure) if first_h.requires_grad else state
