"""What every kind of data comes down to: numbered sequences of token ids, each with its targets."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from support.data.tokenizer import Tokenizer

NO_TARGET = -1
ENDLESS = 2**40  # the length of sequences that are generated without end


class Example(NamedTuple):
    inputs: np.ndarray  # (T,)
    targets: np.ndarray  # (T,) what each position should predict, or NO_TARGET
    difficulty: int = 0  # of a task's problem
    answer_length: int = 0  # the last n targets are a problem's answer, which is right only if they all are


class Sequences:
    """Empty as it stands. Each kind of data defines its length and its examples."""

    bytes_scale = 1.0  # the text's bytes over those that its ids decode to, where the tokenizer is known to lose some

    def __len__(self) -> int:
        return 0

    def __getitem__(self, i: int) -> Example:
        raise IndexError(i)

    def __iter__(self) -> Iterator[Example]:
        return (self[i] for i in range(len(self)))

    def size(self, i: int) -> tuple[int, int]:
        """The number of inputs and of targets."""
        example = self[i]
        return len(example.inputs), int(np.count_nonzero(example.targets != NO_TARGET))

    def index_at(self, position: int, seed: int) -> int:
        """Which sequence training takes at this position. Each epoch visits every sequence once."""
        return shuffled(position, len(self), seed)

    def show(self, i: int, tokenizer: Tokenizer) -> str:
        """For a dry run: the targets under the inputs."""
        example = self[i]
        first = int(example.inputs[0] == tokenizer.bos)  # a start token is not shown
        targets = "".join(" " if i == NO_TARGET else tokenizer.decode([i]) for i in example.targets[first:])
        title = f"difficulty {example.difficulty}" if example.difficulty else "a board"
        return f"{title}\ninputs  {tokenizer.decode(example.inputs)}\ntargets {targets}"


@dataclass
class Windows(Sequences):
    """Consecutive windows of a text, in which every token but the first is a target once."""

    tokens: Any  # an array, or the memory-mapped `Tokens` of support/data/shards.py
    seq_len: int
    ragged: bool  # keep a short last window
    bytes_scale: float = 1.0

    def __len__(self) -> int:
        return max(len(self.tokens) - 1 + self.ragged * (self.seq_len - 1), 0) // self.seq_len

    def __getitem__(self, i: int) -> Example:
        ids = self.tokens[i * self.seq_len : (i + 1) * self.seq_len + 1].astype(np.int64)
        return Example(ids[:-1], ids[1:])

    def size(self, i: int) -> tuple[int, int]:
        n = min(self.seq_len, len(self.tokens) - 1 - i * self.seq_len)
        return n, n

    def show(self, i: int, tokenizer: Tokenizer) -> str:
        return f"⟦{tokenizer.decode(self[i].inputs.tolist())}⟧"


@dataclass
class Subset(Sequences):
    whole: Sequences
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, i: int) -> Example:
        return self.whole[self.indices[i]]


def evenly_spaced(sequences: Sequences, max_tokens: int | None) -> Sequence[int]:
    """The indices of a fixed sample, with about `max_tokens` inputs in all."""
    n = len(sequences)
    typical = max(sum(sequences.size(i * n // 16)[0] for i in range(16)) // 16, 1)
    count = min(n, math.ceil(max_tokens / typical)) if max_tokens else n
    return range(n) if count == n else [i * n // count for i in range(count)]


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
