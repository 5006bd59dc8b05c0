"""From memory-mapped shards to batches: reading windows, shuffling, and splitting over ranks and micro-batches."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from model import Batch
from support.errors import UserError
from support.hardware import World

Example = tuple[np.ndarray, np.ndarray]  # ids, and for each whether it is trained
NO_TARGET = -1
_PACKED_TOGETHER = 4096  # sequences at most
_CHECKED_AHEAD = 1 << 25  # tokens of each split; the rest are checked as they are read
ENDLESS = 2**40  # the length of sequences that are generated without end


class Windows:
    """Consecutive windows, in which every token but the first is a target once. `ragged` keeps a short last one."""

    def __init__(self, tokens: Any, seq_len: int, ragged: bool) -> None:
        self.tokens, self.seq_len = tokens, seq_len
        self._count = max(len(tokens) - 1 + ragged * (seq_len - 1), 0) // seq_len

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> Example:
        ids = self.tokens[i * self.seq_len : (i + 1) * self.seq_len + 1]
        return ids, np.ones(len(ids), bool)

    def size(self, i: int) -> tuple[int, int]:
        n = min(self.seq_len, len(self.tokens) - 1 - i * self.seq_len)
        return n, n


class _File(NamedTuple):
    path: Path
    dtype: str
    offset: int  # bytes of header
    length: int  # tokens


class Tokens:
    """The shards of one split, as one long sequence."""

    def __init__(self, files: list[_File]) -> None:
        self._files = [file for file in files if file.length]
        self._starts = [0, *itertools.accumulate(file.length for file in self._files)]
        self._limit = 2**32

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        (start, stop, _), parts = span.indices(len(self)), []
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            file, skip = self._files[index], start - self._starts[index]
            count = min(stop - start, file.length - skip)
            offset = file.offset + skip * np.dtype(file.dtype).itemsize
            # Mapped anew for each read: a map that stays open keeps every page that it has touched.
            parts.append(np.array(np.memmap(file.path, file.dtype, "r", offset, (count,))))
            if (top := parts[-1].max()) >= self._limit:
                raise UserError(
                    f"data: {file.path} holds the id {top}, beyond the tokenizer's vocabulary of {self._limit:,}; "
                    "name the tokenizer that made these shards"
                )
            start += count
        return np.concatenate(parts)

    def check(self, vocab_size: int) -> None:
        self._limit = vocab_size
        for start in range(0, min(len(self), _CHECKED_AHEAD), 1 << 20):
            self[start : start + (1 << 20)]


class Row(NamedTuple):
    """The general form of a sequence, whose targets need not be its next inputs."""

    inputs: np.ndarray  # (T,)
    targets: np.ndarray  # (T,) what each position should predict, or NO_TARGET
    difficulty: int = 0  # of a task's problem
    answer_length: int = 0  # the last n targets are a problem's answer, which is right only if they all are


def as_row(row: Row | Example) -> Row:
    if isinstance(row, Row):
        return row
    ids, trained = row
    return Row(ids[:-1], np.where(trained[1:], ids[1:].astype(np.int64), NO_TARGET))


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, i: int, /) -> Row | Example: ...

    def size(self, i: int) -> tuple[int, int]:
        """A sequence's number of inputs and of targets, without reading it."""


class Examples(list[Example]):
    def size(self, i: int) -> tuple[int, int]:
        ids, trained = self[i]
        return len(ids) - 1, int(trained[1:].sum())


class _Subset:
    def __init__(self, rows: Rows, indices: Sequence[int]) -> None:
        self.rows, self._indices = rows, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, i: int) -> Row | Example:
        return self.rows[self._indices[i]]

    def size(self, i: int) -> tuple[int, int]:
        return self.rows.size(self._indices[i])


def hash_ints(*numbers: int) -> int:
    """A 63-bit hash of some integers (SplitMix64's), the same in every version of every library."""
    x = 0
    for number in numbers:
        x = (x + number + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        x ^= x >> 31
    return x >> 1


def shuffled(position: int, n: int, seed: int) -> int:
    """The sequence at a position in an endless run of epochs, each its own permutation of range(n).

    The permutation is a Feistel network, walked until it lands below n: it needs no memory and no saved state.
    """
    epoch, i = divmod(position, n)
    half, key = 1 << math.ceil(n.bit_length() / 2), hash_ints(seed, epoch)
    while True:
        left, right = divmod(i, half)
        for turn in range(4):
            left, right = right, left ^ hash_ints(key + turn * half + right) % half
        if (i := left * half + right) < n:
            return i


class _Job(NamedTuple):
    depth: int
    length: int
    row: int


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


def _in_answer(row: Row) -> np.ndarray:
    """For each of a sequence's targets, whether it is part of the answer."""
    return np.arange(np.count_nonzero(row.targets != NO_TARGET))[::-1] < row.answer_length


class _MicroBatch(NamedTuple):
    batch: Batch
    weight: int  # 0 for the filler of a rank that has no sequences left
    last: bool


@dataclass
class Layout:
    world: World
    micro_batch: int
    seq_len: int
    packing: bool = False  # concatenate a micro-batch's examples into one sequence; they must have one depth
    before_each: Callable[[], None] | None = None  # called before each micro-batch, on every rank
    pads: bool = True  # false: only sequences of one length share a micro-batch, as a model that looks ahead needs

    def _for_model(self, config: Any) -> "Layout":
        return replace(self, pads=config.causal and not config.grid)

    def deal(self, rows: Rows, indices: Sequence[int], depths: Sequence[int]) -> Iterator[_MicroBatch]:
        """This rank's micro-batches. Every rank gets the same number of them, and about the same work."""
        shares = self.shares(rows, indices, depths)
        mine, count = shares[self.world.rank], max(map(len, shares))
        for n in range(count):
            if self.before_each:
                self.before_each()
            if n < len(mine):
                batch = self._collate([as_row(rows[job.row]) for job in mine[n]], [job.depth for job in mine[n]])
            else:
                length = 2 if self.pads else rows.size(indices[0])[0]
                filler = Row(np.zeros(length, int), np.full(length, NO_TARGET))
                batch = self._collate([filler], [min(depths)])
            yield _MicroBatch(batch, n < len(mine), n == count - 1)

    def shares(self, rows: Rows, indices: Sequence[int], depths: Sequence[int]) -> list[list[list[_Job]]]:
        """The sequences of each micro-batch of each rank."""
        jobs = [_Job(depth, rows.size(i)[0], i) for i, depth in zip(indices, depths, strict=True)]
        return [self._group(sorted(share, reverse=True)) for share in _balance(jobs, self.world.size)]

    def _group(self, jobs: list[_Job]) -> list[list[_Job]]:
        if not self.packing:  # neighbours in depth and length, so that little shrinks and little is padded
            lengths = [0] if self.pads else sorted({job.length for job in jobs})
            lots = [[job for job in jobs if self.pads or job.length == length] for length in lengths]
            return [lot[i : i + self.micro_batch] for lot in lots for i in range(0, len(lot), self.micro_batch)]
        by_depth = itertools.groupby(jobs, key=lambda job: job.depth)
        return [group for _, equals in by_depth for group in _pack(list(equals), self.micro_batch * self.seq_len)]

    def _collate(self, rows: list[Row], depths: list[int]) -> Batch:
        lengths = [len(row.inputs) for row in rows]
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]  # (B, T)
        tokens, targets = np.zeros(real.shape, np.int64), np.full(real.shape, NO_TARGET, np.int64)
        tokens[real] = np.concatenate([row.inputs for row in rows])
        targets[real] = np.concatenate([row.targets for row in rows])
        bounds = padding = answers = None
        if self.packing:
            tokens, targets, depths = tokens[real][None], targets[real], depths[:1]
            bounds = self._send(np.cumsum([0, *lengths], dtype=np.int32))
        elif not real.all():
            padding = self._send(~real)
        if any(row.answer_length for row in rows):
            answers = self._send(np.concatenate([n * _in_answer(row) for n, row in enumerate(rows, start=1)]))
        scored = np.flatnonzero(targets != NO_TARGET)
        index = None if len(scored) == targets.size else self._send(scored)
        return Batch(self._send(tokens), self._send(targets.flatten()[scored]), index, depths, bounds, padding, answers)

    def _send(self, array: np.ndarray) -> torch.Tensor:
        """From pinned memory the copy is queued, so the host makes the next batch while the GPU works on this one."""
        tensor, device = torch.from_numpy(array), self.world.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
