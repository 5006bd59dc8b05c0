"""Looking inside the loop: the state and the output after every loop, from one pass."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from .kernels import autocast_for
from .loop import Loop, _h, _Stages, _with_depths
from .model_config import require


@dataclass
class Trace:
    states: Tensor  # (loops, B, T, C) h after each loop; a stopped token keeps its last one
    depth: Tensor  # (B, T) loops that each token took
    _compute_logits: Callable[[], Tensor] = field(repr=False)

    @cached_property
    def logits(self) -> Tensor:
        """(loops, B, T, V) the output of a run of 1, 2, ... loops. Only the head's matmul waits until it is read."""
        return self._compute_logits()


class _WatchedLoop(Loop):
    """Records which of its fields a step reads."""

    read: set[str]

    def __getattribute__(self, name: str) -> Any:
        if name in Loop._fields:
            self.read.add(name)
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[Any]:
        self.read.update(Loop._fields)
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


class _EarlyExits:
    """A model's step, which can also give the state that a run would have if it ended after one of the loops `after`.

    Such a run differs from a deeper one only by `loop.last`, so a step that reads that is repeated for the exit.
    If a step reads `loop.depth`, the runs have nothing in common, and `is_valid` is false.
    """

    def __init__(self, after: Collection[int], keep_states: bool = False) -> None:
        self.after = after
        self.states: list[Tensor] = []
        self.is_valid = True
        self._keep_states = keep_states
        self._as_last: Callable[[], Any] | None = None

    def watched(self, step: Callable[[Any, Loop], Any], state: Any, loop: Loop) -> Any:
        if isinstance(step, _Stages):
            state, step = step.first(state, loop), step.second
        watched = _WatchedLoop(*loop)
        watched.read = set()
        after = step(state, watched)
        self.is_valid &= "depth" not in watched.read
        as_last = loop._replace(last=torch.ones_like(loop.last))
        self._as_last = partial(step, state, as_last) if "last" in watched.read else None
        self.states += [_h(after)] * self._keep_states
        return after

    def as_if_last(self, state: Any) -> Any:
        return self._as_last() if self._as_last else state


def _kept_once_stopped(states: list[Tensor], depth: Tensor) -> list[Tensor]:
    kept = states[:1]
    for t, state in enumerate(states[1:], start=1):
        kept.append(torch.where(depth[..., None] > t, state, kept[-1]))
    return kept


class _Traceable(nn.Module):
    """The part of LanguageModel that serves Python users and eval.py."""

    def trace(self: Any, tokens: Tensor, n_loops: int | None = None) -> Trace:
        """Run the model, and keep its state and its output after every loop."""
        tokens, n_loops = self._checked_tokens(tokens), self._checked_depth(n_loops)
        depths, B = range(1, n_loops + 1), len(tokens)
        with autocast_for(self.head):
            exits = outputs = None
            if not self._overrides("hidden"):
                exits = _EarlyExits(depths[:-1], keep_states=True)
                recurrence = self.recurrence(*self._embed_batch(tokens), None)
                outputs = list(self._shared_loop(recurrence, [n_loops] * B, 0, exits))
            if not (outputs and exits and exits.is_valid) or self.step_reads_depth():
                outputs = [self.hidden(*self._embed_batch(tokens), [n] * B, None) for n in depths]
            states = exits.states if exits else [out.states for out in outputs]
            if self._overrides("logits"):
                before_head, head = [self.logits(tokens, n)[0] for n in depths], nn.Identity()
            else:
                before_head, head = [self.norm(out.states) for out in outputs], self._apply_head
        depth = _with_depths(outputs[-1], [n_loops] * B).depth
        states = _kept_once_stopped(states, depth)
        return Trace(torch.stack(states), depth.long(), lambda: torch.stack([head(x) for x in before_head]))

    def _hidden_and_states(self: Any, x: Tensor, pos: Any, n_loops: int, cache: Any) -> tuple[Any, list[Tensor]]:
        """What `hidden` returns, and the state after each loop."""
        require(
            not self._overrides("hidden"), "this model has no states to show, since it does not run the shared loop"
        )
        exits = _EarlyExits((), keep_states=True)
        [out] = self._shared_loop(self.recurrence(x, pos, cache), [n_loops] * len(x), self.config.backprop_loops, exits)
        return out, _kept_once_stopped(exits.states, out.depth)

    def sums_by_depth(self: Any, batch: Any, depths: Sequence[int]) -> list[dict[str, Tensor]]:
        """What `forward` returns for a Batch with all its sequences at each of these depths."""
        B, ordered = len(batch.tokens), sorted(set(depths))
        if len(ordered) > 1 and not (self.step_reads_depth() or self._overrides("hidden", "forward")):
            with autocast_for(self.head):
                x, pos = self._embed_batch(batch.tokens, None, batch.bounds, batch.padding)
                exits = _EarlyExits(ordered[:-1])
                outputs = self._shared_loop(self.recurrence(x, pos, None), [ordered[-1]] * B, 0, exits)
                sums = {depth: self._summed_loss(out, batch) for depth, out in zip(ordered, outputs, strict=True)}
            if exits.is_valid:
                return [sums[depth] for depth in depths]
        return [self(replace(batch, depths=[depth] * B)) for depth in depths]

    def step_reads_depth(self) -> bool:
        """If it does not, a shallow run is the start of a deep one, and one pass can serve all depths."""
        return False

    def _checked_depth(self: Any, n_loops: int | None) -> int:
        n_loops = self.config.n_loops if n_loops is None else n_loops
        self.check_depth(n_loops)
        return n_loops

    def _checked_tokens(self: Any, tokens: Any) -> Tensor:
        """(B, T) on the model's device, also from one sequence as `tokenizer.encode` gives it."""
        require(not isinstance(tokens, str), "tokens must be ids, not text: tokenizer.prompt(text) gives them")
        ids = torch.atleast_2d(tokens if isinstance(tokens, Tensor) else torch.tensor(tokens))
        are_ids = ids.ndim == 2 and ids.numel() > 0 and not ids.is_floating_point()
        require(are_ids, f"tokens must be ids of shape (B, T) or (T,), not {ids.dtype} of shape {tuple(ids.shape)}")
        return ids.to(self.head.device, torch.long)

    # Subclasses

    @classmethod
    def _overrides(cls, *methods: str) -> bool:
        return any(getattr(cls, name) is not getattr(cls._language_model(), name) for name in methods)

    @classmethod
    def _language_model(cls) -> Any:
        """The class of model.py, which can't be imported here because it imports this file."""
        return cls.__mro__[cls.__mro__.index(_Traceable) - 1]

    def __init_subclass__(cls: Any) -> None:
        """A subclass of Transformer that defines `recurrence` loops, in place of the transformer's one pass."""
        if "recurrence" in vars(cls) and cls.hidden.__qualname__ == "Transformer.hidden":
            cls.hidden = cls._language_model().hidden

    def __setattr__(self, name: str, value: Any) -> None:
        """A submodule may have the name of a method that a later release added, such as `trace`."""
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and hasattr(type(self), name):
            vars(self)[name] = value
