"""carry_loops: the batch has numbered slots, and a sequence stays in its slot, with its state, until it is done.

The n-th sequence of slot i is the one in place i of step n's batch. So the layout changes nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from model import Batch, Loop, Output, Recurrence, State
from support.data.sequences import Draw
from support.errors import require
from support.hardware import World
from support.kernels import to_device


class Slots:
    def __init__(self, batch_at: Callable[[int], list[Draw]], carry_loops: int, world: World) -> None:
        self._batch_at, self._most_loops, self._world = batch_at, carry_loops, world
        self._counts = [0] * len(batch_at(0))  # of the sequences that each slot has finished
        self._batches: dict[int, list[Draw]] = {}  # that those counts stand for

        # Of this rank's slots
        self._ages: dict[int, int] = defaultdict(int)  # the loops so far
        self._tensors: dict[int, dict[int, Tensor]] = defaultdict(dict)  # by their place in the state
        self._ending: set[int] = set()

    def fill(self, draws: list[Draw]) -> list[Draw]:
        """The sequences that are in the slots, at the depths of a step's batch."""
        require(len(draws) == len(self._counts), "carry_loops needs batches of one size")
        self._batches = {n: self._batches.get(n) or self._batch_at(n) for n in set(self._counts)}
        return [replace(self._batches[n][slot], depth=draws[slot].depth) for slot, n in enumerate(self._counts)]

    def resume(self, batch: Batch) -> None:
        """Have the batch's sequences go on from where the last update left them."""
        ages = [self._ages[slot] for slot in batch.places] or [0]  # a filler has no slot

        def edit(recurrence: Recurrence) -> Recurrence:
            def step(state: State, loop: Loop) -> State:
                done = loop.done + to_device([ages[i] for i in loop.running], loop.done.device)
                depths = [age + depth for age, depth in zip(ages, loop.depths, strict=True)]
                return recurrence.step(state, replace(loop, done=done, depths=depths))

            self._start = _with_carried(recurrence.start, [self._tensors[slot] for slot in batch.places])
            return recurrence._replace(start=self._start, step=step)

        batch.edit = edit

    def keep(self, batch: Batch, out: Output) -> None:
        """A tensor that no update has changed, such as the embedded input, is not carried: it needs its gradient."""
        state = out.last.loop_state if out.objective.state is None else out.objective.state
        (before, structure), (after, new_structure) = tree_flatten(self._start), tree_flatten(state)
        is_alike = structure == new_structure and out.last.tally is None
        require(is_alike, "carry_loops needs a state that keeps its form from the first loop to the last, and no tally")
        for place, (old, new) in enumerate(zip(before, after, strict=True)):
            if isinstance(new, Tensor) and new is not old:
                shapes = f"tensor {place} began with the shape {tuple(old.shape)} and ends with {tuple(new.shape)}"
                is_per_sequence = new.shape == old.shape and new.shape[:1] == batch.tokens.shape[:1]
                require(is_per_sequence, f"carry_loops needs a state per sequence, but its {shapes}")
                for i, slot in enumerate(batch.places):
                    self._tensors[slot][place] = new[i].detach()

        # An objective that says which sequences are done has the last word, since it knows the targets
        is_done = out.last.is_done if out.objective.is_done is None else out.objective.is_done
        ends = [False] * len(batch.tokens) if is_done is None else is_done.view(len(batch.tokens)).tolist()
        for i, slot in enumerate(batch.places):
            self._ages[slot] += batch.depths[i]
            if ends[i] or self._ages[slot] >= self._most_loops:
                self._ending.add(slot)

    def advance(self, is_finite: bool) -> dict[str, float]:
        """After an update, start new sequences in the slots that are free. An update that is skipped frees them all."""
        ended = set().union(*self._world.gather(self._ending)) if is_finite else range(len(self._counts))
        for slot in ended:
            self._counts[slot] += 1
            self._ages.pop(slot, None)
            self._tensors.pop(slot, None)
        self._ending = set()
        return {"sequences_ended": len(ended)}

    def state(self) -> dict[str, Tensor]:
        """Of all ranks' slots, so that the run can resume on other ranks."""
        mine = {f"slot {slot} age": torch.tensor(age) for slot, age in self._ages.items()}
        for slot, tensors in self._tensors.items():
            mine |= {f"slot {slot} {place}": tensor.to("cpu", copy=True) for place, tensor in tensors.items()}
        state = {name: tensor for part in self._world.gather(mine) for name, tensor in part.items()}
        return state | {"slot counts": torch.tensor(self._counts)}

    def load(self, state: dict[str, Tensor]) -> None:
        self._counts = state["slot counts"].tolist()
        for name in [name for name in state if name.startswith("slot ") and name != "slot counts"]:
            _, slot, place = name.split()
            if int(slot) % self._world.size != self._world.rank:
                continue
            if place == "age":
                self._ages[int(slot)] = int(state[name])
            else:
                self._tensors[int(slot)][int(place)] = state[name].clone()


def _with_carried(start: State, carried: list[dict[int, Tensor]]) -> State:
    """The first state, in which the sequences that are not new have what they carry."""
    leaves, structure = tree_flatten(start)
    for place in {place for tensors in carried for place in tensors}:
        rows = [i for i, tensors in enumerate(carried) if place in tensors]
        with torch.autocast("cpu", enabled=False):  # in bfloat16, it would refuse to copy a part that is in float16
            old = torch.stack([carried[i][place].to(leaves[place].device) for i in rows])
            leaves[place] = leaves[place].to(old.dtype).index_copy(0, to_device(rows, old.device), old)
    return tree_unflatten(leaves, structure)
