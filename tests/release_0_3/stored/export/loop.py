"""What the loop in model.py needs: drawing depths, and a batch whose sequences leave it at different depths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from .kernels import reorder_rows, to_device
from .model_config import require

State = TypeVar("State")  # h (B, T, C), or a tuple that starts with h. Each tensor in it has the sequences first


class Loop(NamedTuple):
    """What a model's step is told."""

    t: int  # the loop's number, from 0; it names the loop's slot in the cache
    done: Tensor  # (B,) loops that each sequence has run so far. That is t, except with backprop_loops
    last: Tensor  # (B,) whether the sequence ends with this loop
    depth: Tensor | None = None  # (B,) loops that each sequence runs in all


class Recurrence(NamedTuple, Generic[State]):
    start: State
    step: Callable[[State, Loop], State]  # gets only the sequences that are still running
    finish: Callable[[State], Any]  # returns a Hidden


@dataclass
class _Stages:
    """A step in two parts, of which only the cheap second one reads `loop.last`. An early exit repeats just that."""

    first: Callable[[Any, Loop], Any]
    second: Callable[[Any, Loop], Any]

    def __call__(self, state: Any, loop: Loop) -> Any:
        return self.second(self.first(state, loop), loop)


def _draw_depths(config: Any, n: int, generator: torch.Generator) -> list[int]:
    mean, least = config.n_loops, config.min_loops
    more = torch.full((n,), float(mean - least))
    if config.depth_sampling == "poisson":
        more = torch.poisson(more, generator)
    elif config.depth_sampling == "geometric" and mean > least:
        more = more.geometric_(1 / (mean - least + 1), generator=generator) - 1
    return (least + more).clamp(max=2 * mean).long().tolist()


class _ShrinkingBatch:
    """Sorts the sequences, deepest first, so that those which finish can be sliced off the end and cost nothing more.

    With backprop_loops=2, sequences of depths 5 and 3 first run 3 and 1 loops without gradient. Then both run their
    last two loops side by side.
    """

    def __init__(self, state: Any, depths: list[int], backprop_loops: int) -> None:
        self.has_gradient = torch.is_grad_enabled()  # in the current loop
        self._device, self._backprop_loops = _h(state).device, backprop_loops
        self._order = sorted(range(len(depths)), key=lambda i: -depths[i])
        self._depths = [depths[i] for i in self._order]
        self._size: int | None = None  # sequences in the current loop; None before the first
        self._waiting: list[Any] = []  # the states that were sliced off
        self._first_h = _h(state)
        self._is_cut_off = False  # from the first state's gradient, by loops that had none

    def loops(self) -> Iterator[Loop]:
        done = [0] * len(self._depths)
        if self.has_gradient and 0 < self._backprop_loops < self._depths[0]:
            untrained = [max(depth - self._backprop_loops, 0) for depth in self._depths]
            self.has_gradient = False
            yield from self._between(done, untrained)
            torch.clear_autocast_cache()  # the weights that were cast above have no gradient, and must not be reused
            self.has_gradient, self._is_cut_off, done = True, self._first_h.requires_grad, untrained
        yield from self._between(done, self._depths)

    def _between(self, start: list[int], stop: list[int]) -> Iterator[Loop]:
        """The loops that take sequence i from `start[i]` to `stop[i]`."""
        depth = to_device(self._depths, self._device)  # (B,)
        done = to_device(start, self._device) + torch.arange(stop[0] - start[0], device=self._device)[:, None]  # (L, B)
        for t, tensors in enumerate(zip(done, done + 1 == depth, depth.expand_as(done), strict=True)):
            n = sum(a + t < b for a, b in zip(start, stop, strict=True))
            yield Loop(start[0] + t, *(tensors if n == len(start) else [each[:n] for each in tensors]))

    def without_finished(self, state: State, loop: Loop) -> State:
        state = self._resized(state, len(loop.done))
        if not self._is_cut_off:
            return state
        # Whatever made the first state gets a gradient of zero and not None, which DDP and FSDP would wait for
        self._is_cut_off = False
        (h, *others), structure = tree_flatten(state)
        return tree_unflatten([h + 0 * self._first_h.flatten()[0], *others], structure)

    def all_sequences(self, state: State) -> State:
        """With those that left early, and in the batch's own order."""
        undo = sorted(range(len(self._order)), key=self._order.__getitem__)
        return reorder_rows(self._rejoined(state), undo, self._device)

    def _rejoined(self, state: State) -> State:
        if self._size is None:
            return reorder_rows(state, self._order, self._device)
        self._check_size(state)
        return tree_map(_concatenate, state, *reversed(self._waiting)) if self._waiting else state

    def _check_size(self, state: Any) -> None:
        has_its_size = len(_h(state)) == self._size
        require(has_its_size, "a step mixed in finished sequences: put every tensor that has the batch in its state")

    def _resized(self, state: State, n: int) -> State:
        if self._size is None or n > self._size:
            state, self._size, self._waiting = self._rejoined(state), len(self._order), []
        self._check_size(state)
        if n < self._size:
            self._waiting.append(tree_map_only(Tensor, lambda t: t[n:], state))
            state = tree_map_only(Tensor, lambda t: t[:n].clone(), state)  # a view would make the blocks compile again
        self._size = n
        return state


def _trained_loops(config: Any, depth: int) -> int:
    return min(depth, config.backprop_loops or depth)


def _losses_per_target(config: Any, depth: int) -> int:
    """How often training runs the coda and the head on a sequence of this depth."""
    return _trained_loops(config, depth) if config.loop_loss == "every" else 1


def _concatenate(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0]


def _h(state: Any) -> Tensor:
    return state if isinstance(state, Tensor) else state[0]


def _with_depths(out: Any, depths: list[int]) -> Any:
    """A Hidden in which, unless the model says otherwise, every token took its sequence's loops."""
    if out.depth is not None:
        return out
    return out._replace(depth=_per_token(depths, out.states))


def _per_token(numbers: list[int], like: Tensor) -> Tensor:
    """(B, T) from a number for each sequence."""
    return to_device(numbers, like.device)[:, None].expand(like.shape[:2])


def run_loops(step: Callable[[State, Loop], State], state: State, depths: list[int], backprop_loops: int = 0) -> State:
    """For a model that has a `hidden` of its own: apply `step` to sequence i `depths[i]` times."""
    batch = _ShrinkingBatch(state, depths, backprop_loops)
    for loop in batch.loops():
        state = batch.without_finished(state, loop)
        with torch.set_grad_enabled(batch.has_gradient):
            state = step(state, loop)
    return batch.all_sequences(state)


def _repeat_rows(step: Callable[[State, int, int], State], state: State, counts: list[int]) -> State:
    return run_loops(lambda state, loop: step(state, loop.t, len(loop.done)), state, counts)
