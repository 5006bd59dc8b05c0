"""From a step's batch to this rank's micro-batches. How it is split changes speed and memory, and never a result."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from support.aliases import Config
from support.batch import Batch
from support.data.sequences import NO_TARGET, Draw, Example
from support.hardware import World

# How sequences share a micro-batch. Packed ones lie end to end in one sequence. Pinned ones are never padded, and a
# place in the batch always goes to the same rank, which holds its state.
Sharing = Literal["padded", "packed", "pinned"]


class _Job(NamedTuple):
    depth: int
    length: int
    number: int  # of the sequence
    place: int  # in the batch


def micro_batches(
    draws: Sequence[Draw], size: int, config: Config, world: World, sharing: Sharing = "padded"
) -> Iterator[tuple[Batch, bool]]:
    """This rank's micro-batches, and whether each is the last.

    All ranks get equally many, so that their collectives match. One that runs out gets fillers, with no target.
    """
    shares = split(draws, size, config, world.size, sharing)
    count = max(map(len, shares))
    length = 2 if config.can_decode() else draws[0].size[0]
    filler = Example(np.zeros(length, int), np.full(length, NO_TARGET))
    mine = shares[world.rank]
    for n, places in enumerate(mine + [[]] * (count - len(mine))):
        examples = [draws[place].example for place in places] or [filler]
        depths = [draws[place].depth for place in places] or [min(draw.depth for draw in draws)]
        yield _collate(examples, depths, places, sharing == "packed", world.device), n == count - 1


def split(draws: Sequence[Draw], size: int, config: Config, ranks: int, sharing: Sharing) -> list[list[list[int]]]:
    """For each rank, and each of its micro-batches, the places of its sequences in the batch."""
    jobs = [_Job(draw.depth, draw.size[0], draw.number, place) for place, draw in enumerate(draws)]
    shares = [jobs[rank::ranks] for rank in range(ranks)] if sharing == "pinned" else _balance(jobs, ranks)

    def grouped(share: list[_Job]) -> list[list[_Job]]:
        """Neighbours in depth and length go together, so that little shrinks and little is padded."""
        if sharing == "packed":  # those must have one depth
            from support.data.packing import pack

            by_depth = itertools.groupby(share, key=lambda job: job.depth)
            return [group for _, equals in by_depth for group in pack(list(equals), size * config.seq_len)]
        lots = [share]
        if sharing == "pinned" or not config.can_decode():  # a model that looks ahead would see the padding
            lots = [[job for job in share if job.length == n] for n in sorted({job.length for job in share})]
        return [lot[i : i + size] for lot in lots for i in range(0, len(lot), size)]

    return [[[job.place for job in group] for group in grouped(sorted(share, reverse=True))] for share in shares]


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


def _collate(examples: list[Example], depths: list[int], places: list[int], packs: bool, device: torch.device) -> Batch:
    lengths = [len(example.inputs) for example in examples]
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]  # (B, T)
    tokens, targets = np.zeros(real.shape, np.int64), np.full(real.shape, NO_TARGET, np.int64)
    tokens[real] = np.concatenate([example.inputs for example in examples])
    targets[real] = np.concatenate([example.targets for example in examples])

    arrays: dict[str, np.ndarray] = {}
    if packs:
        tokens, targets, depths = tokens[real][None], targets[real], depths[:1]
        arrays["cu_seqlens"] = np.cumsum([0, *lengths], dtype=np.int32)
    elif not real.all():
        arrays["padding"] = ~real
    if any(example.answer_length for example in examples):
        arrays["answers"] = np.concatenate([n * _in_answer(each) for n, each in enumerate(examples, start=1)])
    is_scored = targets != NO_TARGET
    if not is_scored.all():
        arrays["scored"] = np.flatnonzero(is_scored)
    arrays |= {"tokens": tokens, "targets": targets[is_scored]}
    return Batch(depths=depths, places=places, **{name: _send(array, device) for name, array in arrays.items()})


def _send(array: np.ndarray, device: torch.device) -> Any:
    """From pinned memory the copy is queued, so the host makes the next batch while the GPU works on this one."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _in_answer(example: Example) -> np.ndarray:
    """For each of its targets, whether it is part of the answer."""
    return np.arange(np.count_nonzero(example.targets != NO_TARGET))[::-1] < example.answer_length
