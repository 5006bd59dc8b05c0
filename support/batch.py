"""What a model's `forward` is given: B sequences of T positions, with N targets among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Batch:
    tokens: Tensor  # (B, T)
    targets: Tensor  # (N,) what each scored position should predict
    depths: list[int]  # the number of loops for each sequence
    scored: Tensor | None = None  # (N,) the scored positions, as indices into B * T; None: all of them
    cu_seqlens: Tensor | None = None  # if examples are packed into one sequence: where each starts, and then T
    padding: Tensor | None = None  # (B, T) true after the end of a shorter sequence; None: there is no padding
    answers: Tensor | None = None  # (N,) for exact match: the problem that a target answers, from 1; 0: none
    places: Sequence[int] = ()  # of its sequences in the step's whole batch; none: it is a filler
    edit: Callable[[Any], Any] | None = None  # changes the model's Recurrence before that is run

    @property
    def labels(self) -> Tensor:
        """(B, T) the targets in their places, and elsewhere -100, which torch's losses ignore."""
        if self.scored is None:
            return self.targets.view_as(self.tokens)
        labels = self.tokens.new_full((self.tokens.numel(),), -100)
        labels[self.scored] = self.targets
        return labels.view_as(self.tokens)

    def at_targets(self, values: Tensor) -> Tensor:
        """From (B, T, ...) to (N, ...)."""
        values = values.flatten(0, 1)
        return values if self.scored is None else values.index_select(0, self.scored)

    def for_each_target(self, values: Tensor) -> Tensor:
        """From (B,) to (N,)."""
        return self.at_targets(values[:, None].expand_as(self.tokens))
