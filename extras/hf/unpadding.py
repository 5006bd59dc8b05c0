"""From transformers' attention_mask and position_ids to a batch that our models take, and back. Exports carry this."""

import torch
from torch import Tensor

from support.errors import require


class Unpadded:
    """Each sequence's real tokens move to its front, where causal attention never sees what follows them.

    If position_ids restart, the real tokens of the whole batch become one sequence of packed examples instead.
    `cached` is the mask of the positions in the cache. With `is_relative`, only differences of positions matter.
    """

    def __init__(
        self, inputs: Tensor, mask: Tensor | None, positions: Tensor | None, cached: Tensor | None, is_relative: bool
    ) -> None:
        B, T = inputs.shape[:2]
        if cached is None or not cached.numel():
            cached = inputs.new_zeros(B, 0, dtype=torch.bool)
        require(len(cached) == B, f"the cache holds {len(cached)} sequences, but {B} were given")
        self.n_cached = cached.size(1)
        self._real = _new_part(mask, cached, T)  # (B, T)
        self.real_so_far = torch.cat([cached, self._real], dim=1)
        counts = self._real.sum(1).tolist()
        width = max(*counts, 1)
        self.padding = [width - count for count in counts]  # at the end of each sequence that the model gets
        self._places = torch.arange(width, device=inputs.device) < self._real.sum(1, keepdim=True)

        self.cu_seqlens = None if positions is None else self._packed_examples(positions, is_relative)
        self.is_packed = self.cu_seqlens is not None
        self.is_whole = min(counts) == T and not self.is_packed
        if self.is_packed:
            self._places = self._real.new_ones(1, sum(counts))

    def _packed_examples(self, positions: Tensor, is_relative: bool) -> Tensor | None:
        """Where each starts, and then the number of tokens. None if no sequence holds more than one."""
        real, (B, T), S = self._real, self._real.shape, self.real_so_far.size(1)
        require(positions.shape in ((B, T), (1, T)), f"position_ids must have the shape {(B, T)}")
        positions = positions.expand(B, T)[real]  # (N,)
        counted = (self.real_so_far.cumsum(1) - 1)[:, -T:][real]
        columns = torch.arange(S - T, S, device=real.device).expand(B, T)[real]  # transformers' default
        if torch.equal(positions, counted) or torch.equal(positions, columns):
            return None

        require(S == T, "position_ids must go on from those in the cache; to generate, pad on the left")
        begins_row = counted == 0
        starts = begins_row | (positions == 0)
        goes_on = positions == positions.roll(1) + 1
        require(bool((starts | goes_on).all()), "position_ids must count up by 1, or restart at 0")
        require(is_relative or not positions[starts].any(), "position_ids must start at 0 for this model")
        if torch.equal(starts, begins_row):
            return None
        return torch.cat([starts, starts.new_ones(1)]).nonzero()[:, 0].int()

    def boundaries(self) -> list[int]:
        """Where each example starts among the real tokens, and then their number."""
        return [0, *self._real.sum(1).cumsum(0).tolist()] if self.cu_seqlens is None else self.cu_seqlens.tolist()

    def to_model(self, values: Tensor) -> Tensor:
        return values if self.is_whole else _moved(values, self._real, self._places)

    def from_model(self, values: Tensor) -> Tensor:
        return values if self.is_whole else _moved(values, self._places, self._real)


def _new_part(mask: Tensor | None, cached: Tensor, T: int) -> Tensor:
    """(B, T) which of the new tokens are real. The mask may cover the cached positions too."""
    B, n_cached = cached.shape
    if mask is None:
        return cached.new_ones(B, T)
    shapes = (B, n_cached + T), (B, T)
    require(getattr(mask, "shape", None) in shapes, f"attention_mask must be a tensor of the shape {shapes[0]}")
    real = mask.bool()
    require(bool((mask == real).all()), "attention_mask must hold only 0 and 1")
    is_as_cached = real.size(1) == T or torch.equal(real[:, :n_cached], cached)
    require(is_as_cached, "attention_mask can't change for the positions that are in the cache")
    return real[:, -T:]


def _moved(values: Tensor, source: Tensor, target: Tensor) -> Tensor:
    moved = values.new_zeros(*target.shape, *values.shape[2:])
    moved[target] = values[source]
    return moved
