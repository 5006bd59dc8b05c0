"""From a list of sequences to this rank's micro-batches on its device."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from model import Batch, ModelConfig
from support.data.sequences import NO_TARGET, Example, Sequences
from support.hardware import World

_PACKED_TOGETHER = 4096  # sequences at most


class _Job(NamedTuple):
    depth: int
    length: int
    number: int  # of the sequence
    slot: int  # its place in the batch


Shares = list[list[list[_Job]]]  # the sequences of each micro-batch of each rank


def _balance(jobs: list[_Job], ranks: int) -> list[list[_Job]]:
    """Assign the costliest sequences first, each to the rank that has the least work so far and is not yet full."""
    shares: list[list[_Job]] = [[] for _ in range(ranks)]
    with_room = [(0, rank) for rank in range(ranks)]  # a heap of (work, rank)
    for job in sorted(jobs, key=lambda job: (job.depth * job.length, job), reverse=True):
        work, rank = heapq.heappop(with_room)
        shares[rank].append(job)
        if len(shares[rank]) < len(jobs) / ranks:
            heapq.heappush(with_room, (work + job.depth * job.length, rank))
    return shares


def _pack(jobs: list[_Job], capacity: int) -> list[list[_Job]]:
    """Longest first, each into the first group that has room."""
    lots = math.ceil(len(jobs) / _PACKED_TOGETHER)
    if lots > 1:  # each has a similar mix of lengths, and time stays linear
        return [group for lot in range(lots) for group in _pack(jobs[lot::lots], capacity)]
    groups: list[list[_Job]] = []
    room = np.full(len(jobs), capacity)
    for job in jobs:
        fits = room[: len(groups)] >= job.length
        first = int(fits.argmax()) if fits.any() else len(groups)
        if first == len(groups):
            groups.append([])
        groups[first].append(job)
        room[first] -= job.length
    return groups


@dataclass(frozen=True)
class Layout:
    """How sequences are spread over ranks and micro-batches. That changes speed and memory, and never a result."""

    world: World
    micro_batch: int
    config: ModelConfig
    packing: bool = False  # concatenate a micro-batch's examples into one sequence; they must have one depth
    carries: bool = False  # sequences bring a state of their own length, so they are never padded

    def batches(
        self, sequences: Sequences, indices: Sequence[int], depths: Sequence[int]
    ) -> Iterator[tuple[Batch, bool]]:
        """This rank's micro-batches, and whether each is the last."""
        return self.collated(sequences, self.shares(sequences, indices, depths))

    def collated(self, sequences: Sequences, shares: Shares) -> Iterator[tuple[Batch, bool]]:
        """All ranks get equally many, so their collectives match. One that runs out gets fillers, with no target."""
        mine, count = shares[self.world.rank], max(map(len, shares))
        least = min(job for share in shares for group in share for job in group)
        length = 2 if self.config.can_decode() else least.length
        filler = Example(np.zeros(length, int), np.full(length, NO_TARGET))
        for n in range(count):
            if n < len(mine):
                batch = self._collate([sequences[job.number] for job in mine[n]], [job.depth for job in mine[n]])
            else:
                batch = self._collate([filler], [least.depth])
            yield batch, n == count - 1

    def shares(self, sequences: Sequences, indices: Sequence[int], depths: Sequence[int]) -> Shares:
        """With about the same work for each rank; or if sequences carry a state, with each slot always on one rank."""
        jobs = [_Job(depths[slot], sequences.size(i)[0], i, slot) for slot, i in enumerate(indices)]
        ranks = self.world.size
        by_rank = [jobs[rank::ranks] for rank in range(ranks)] if self.carries else _balance(jobs, ranks)
        return [self._group(sorted(share, reverse=True)) for share in by_rank]

    def _group(self, jobs: list[_Job]) -> list[list[_Job]]:
        """Neighbours in depth and length go together, so that little shrinks and little is padded."""
        if self.packing:
            capacity = self.micro_batch * self.config.seq_len
            by_depth = itertools.groupby(jobs, key=lambda job: job.depth)
            return [group for _, equals in by_depth for group in _pack(list(equals), capacity)]
        lots = [jobs]
        if self.carries or not self.config.can_decode():  # a model that looks ahead would see the padding
            lots = [[job for job in jobs if job.length == n] for n in sorted({job.length for job in jobs})]
        return [lot[i : i + self.micro_batch] for lot in lots for i in range(0, len(lot), self.micro_batch)]

    def _collate(self, examples: list[Example], depths: list[int]) -> Batch:
        lengths = [len(example.inputs) for example in examples]
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]  # (B, T)
        tokens, targets = np.zeros(real.shape, np.int64), np.full(real.shape, NO_TARGET, np.int64)
        tokens[real] = np.concatenate([example.inputs for example in examples])
        targets[real] = np.concatenate([example.targets for example in examples])

        optional: dict[str, np.ndarray] = {}
        if self.packing:
            tokens, targets, depths = tokens[real][None], targets[real], depths[:1]
            optional["cu_seqlens"] = np.cumsum([0, *lengths], dtype=np.int32)
        elif not real.all():
            optional["padding"] = ~real
        if any(example.answer_length for example in examples):
            optional["answers"] = np.concatenate([n * _in_answer(each) for n, each in enumerate(examples, start=1)])
        is_scored = targets != NO_TARGET
        if not is_scored.all():
            optional["scored"] = np.flatnonzero(is_scored)
        on_device: dict[str, Any] = {name: self._send(array) for name, array in optional.items()}
        return Batch(self._send(tokens), self._send(targets[is_scored]), depths, **on_device)

    def _send(self, array: np.ndarray) -> torch.Tensor:
        """From pinned memory the copy is queued, so the host makes the next batch while the GPU works on this one."""
        tensor, device = torch.from_numpy(array), self.world.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _in_answer(example: Example) -> np.ndarray:
    """For each of its targets, whether it is part of the answer."""
    return np.arange(np.count_nonzero(example.targets != NO_TARGET))[::-1] < example.answer_length
