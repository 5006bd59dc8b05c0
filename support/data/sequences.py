"""What every kind of data comes down to: numbered sequences of token ids, each with its targets."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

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


class Subset(Sequences):
    def __init__(self, whole: Sequences, indices: Sequence[int]) -> None:
        self.whole, self.indices, self.bytes_scale = whole, indices, whole.bytes_scale

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, i: int) -> Example:
        return self.whole[self.indices[i]]


def evenly_spaced(sequences: Sequences, max_tokens: int | None) -> Sequences:
    """A fixed sample, with about `max_tokens` inputs in all."""
    n = len(sequences)
    typical = max(sum(sequences.size(i * n // 16)[0] for i in range(16)) // 16, 1)
    count = min(n, math.ceil(max_tokens / typical)) if max_tokens else n
    return sequences if count == n else Subset(sequences, [i * n // count for i in range(count)])


@dataclass(frozen=True)
class Draw:
    """One sequence of a batch, and its depth. It is read only by the rank that gets it."""

    sequences: Sequences
    number: int
    depth: int

    @cached_property
    def size(self) -> tuple[int, int]:
        return self.sequences.size(self.number)

    @property
    def example(self) -> Example:
        return self.sequences[self.number]


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: Sequences
    val: Sequences
    fingerprint: str  # changes when the sequences do, wherever they came from
    test: Sequences = field(default_factory=Sequences)
    targets_are_inputs: bool = True  # as in a text, so a model that looks ahead would read them
    report: str = ""  # what was left out or changed on the way
    counts: dict[str, int] = field(default_factory=dict)
    are_chats: bool = False  # most examples went through the chat template
    posed: dict[str, list[Any]] = field(default_factory=dict)  # of chat data: the rows of the held-out splits
    held_out: Collection[str] = ("val", "test")  # the splits that the data did not bring itself

    def inert(self) -> dict[str, str]:
        own = {"val", "test"} - set(self.held_out)
        return {f"{split}_fraction": "data that brings its own splits" for split in own}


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
