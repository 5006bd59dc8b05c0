"""carry_loops, in the trainer: the batch has numbered slots, and a sequence stays in its slot until it is done.

A slot's next sequence depends only on the seed, the slot, and how many it has had. So the layout changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from model import Batch
from support.carrying import Carried
from support.data.batches import Layout
from support.hardware import World
from support.plan import Plan


class Slots:
    def __init__(self, plan: Plan, world: World) -> None:
        self._s, self._sequences, self._world = plan.s, plan.experiment.data.train, world
        self._counts = [0] * plan.s.batch_size  # of the sequences that each slot has finished
        self._current: list[int] = []
        self._mine = {slot: Carried() for slot in range(world.rank, plan.s.batch_size, world.size)}

    def indices(self) -> list[int]:
        positions = (count * len(self._counts) + slot for slot, count in enumerate(self._counts))
        return [self._sequences.index_at(position, self._s.seed) for position in positions]

    def batches(self, layout: Layout, depths: list[int]) -> Iterator[tuple[Batch, bool]]:
        """As `Layout.batches`, but a slot stays on its rank, where its state is."""
        shares = replace(layout, carries=True).shares(self._sequences, self.indices(), depths)
        groups = iter(shares[self._world.rank])
        for batch, is_last in layout.collated(self._sequences, shares):
            self._current = [job.slot for job in next(groups, [])]  # none, for a filler
            yield replace(batch, carried=[self._mine[slot] for slot in self._current] or [Carried()]), is_last

    def keep(self, carried: list[Carried]) -> None:
        """What the model has returned for the latest of `batches`."""
        self._mine.update(zip(self._current, carried, strict=False))

    def advance(self, is_finite: Tensor) -> dict[str, float]:
        """After an update, start new sequences in the slots that are free. An update that is skipped frees them all."""
        ages = torch.zeros(len(self._counts))  # of those that end
        for slot, each in self._mine.items():
            if each.is_done or each.age >= self._s.carry_loops or not is_finite:
                ages[slot], self._mine[slot] = each.age, Carried()
        ages = self._world.sum({"ages": ages})["ages"]
        self._counts = [count + (age > 0) for count, age in zip(self._counts, ages.tolist(), strict=True)]
        return {"sequences_ended": int(ages.count_nonzero())}

    def state(self) -> dict[str, Tensor]:
        """Of all ranks' slots, so that the run can resume on other ranks."""
        mine = {f"slot {slot} age": torch.tensor(each.age) for slot, each in self._mine.items()}
        for slot, each in self._mine.items():
            mine |= {f"slot {slot} {place}": tensor.to("cpu", copy=True) for place, tensor in each.tensors.items()}
        tensors = {name: tensor for part in self._world.gather(mine) for name, tensor in part.items()}
        return tensors | {"slot counts": torch.tensor(self._counts)}

    def load(self, tensors: dict[str, Tensor]) -> None:
        self._counts = tensors["slot counts"].tolist()
        for slot in self._mine:
            own = {name.split()[2]: tensor for name, tensor in tensors.items() if name.startswith(f"slot {slot} ")}
            self._mine[slot] = Carried(
                int(own.pop("age")), {int(place): tensor.clone() for place, tensor in own.items()}
            )
