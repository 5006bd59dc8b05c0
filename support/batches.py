"""Which rows an update gets, and how they are dealt to ranks and micro-batches. Targets are shifted here, once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from model import Batch
from support.hardware import World

Example = tuple[np.ndarray, np.ndarray]  # ids, and for each whether it is trained


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, i: int) -> Example: ...

    def size(self, i: int) -> tuple[int, int]:
        """A row's number of inputs and of targets, without reading it."""


class Windows:
    """Back-to-back windows, in which every token but the first is a target once. `ragged` keeps a short last one."""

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


class Examples(list[Example]):
    def size(self, i: int) -> tuple[int, int]:
        ids, trained = self[i]
        return len(ids) - 1, int(trained[1:].sum())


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
    """The row at a position in an endless run of epochs, each its own permutation of range(n).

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


class _MicroBatch(NamedTuple):
    batch: Batch
    weight: int  # 0 for the filler of a rank that has no rows left
    last: bool


@dataclass
class Layout:
    world: World
    micro_batch: int
    seq_len: int
    packing: bool = False  # put a micro-batch's examples end to end in one row; they then run at n_loops

    def deal(self, rows: Rows, indices: Sequence[int], depths: Sequence[int]) -> Iterator[_MicroBatch]:
        """This rank's part of the rows. Every rank gets the same number of micro-batches, and about the same work."""
        jobs = sorted(((depth, rows.size(i)[0], i) for i, depth in zip(indices, depths, strict=True)), reverse=True)
        shares = [self._group(jobs[rank :: self.world.size]) for rank in range(self.world.size)]
        mine, count = shares[self.world.rank], max(map(len, shares))
        for n in range(count):
            group = mine[n] if n < len(mine) else []
            examples = [rows[i] for _, _, i in group] or [(np.zeros(3, int), np.zeros(3, bool))]
            batch = self._collate(examples, [depth for depth, _, _ in group] or [min(depths)])
            yield _MicroBatch(batch, len(group) > 0, n == count - 1)

    def _group(self, jobs: list[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
        if not self.packing:  # neighbours in depth and length, so that little shrinks and little is padded
            return [jobs[start : start + self.micro_batch] for start in range(0, len(jobs), self.micro_batch)]
        groups: list[list[tuple[int, int, int]]] = []
        for job in jobs:  # longest first, each into the first row that has room
            room = (g for g in groups if sum(length for _, length, _ in [*g, job]) <= self.micro_batch * self.seq_len)
            if (group := next(room, None)) is None:
                groups.append(group := [])
            group.append(job)
        return groups

    def _collate(self, examples: list[Example], depths: list[int]) -> Batch:
        lengths = [len(ids) - 1 for ids, _ in examples]
        tokens = np.zeros((len(examples), max(lengths)), np.int64)
        targets = np.full_like(tokens, -1)
        for row, (ids, trained) in enumerate(examples):
            tokens[row, : lengths[row]] = ids[:-1]
            targets[row, : lengths[row]] = np.where(trained[1:], ids[1:].astype(np.int64), -1)
        bounds = None
        if self.packing:
            real = np.arange(max(lengths)) < np.array(lengths)[:, None]
            tokens, targets, depths = tokens[real][None], targets[real], depths[:1]
            bounds = self._send(np.cumsum([0, *lengths], dtype=np.int32))
        scored = np.flatnonzero(targets >= 0)
        index = None if len(scored) == targets.size else self._send(scored)
        return Batch(self._send(tokens), self._send(targets.flatten()[scored]), index, depths, bounds)

    def _send(self, array: np.ndarray) -> torch.Tensor:
        """From pinned memory the copy is queued, so the host makes the next batch while the GPU works on this one."""
        tensor, device = torch.from_numpy(array), self.world.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


mix = hash_ints  # its name in release 0.1
