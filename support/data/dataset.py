"""Opening data of any kind. This is where training reaches support/chat/ and support/puzzles/."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from model import ModelConfig
from support.data.preparation import MAX_VAL_TOKENS, open_corpus
from support.data.sequences import Sequences, Windows
from support.data.settings import DataSettings
from support.data.sources import is_remote
from support.data.tokenizer import Tokenizer, load_tokenizer
from support.errors import note, require

if TYPE_CHECKING:
    from train import Settings


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: Sequences
    val: Sequences
    fingerprint: str  # changes when the sequences do, wherever they came from
    test: Sequences = field(default_factory=Sequences)
    packing: bool = False  # several examples may be packed into one sequence
    targets_are_inputs: bool = True  # as in a text, so a model that looks ahead would read them
    report: str = ""  # what was left out or changed on the way
    counts: dict[str, int] = field(default_factory=dict)
    are_chats: bool = False  # most examples went through the chat template
    posed: dict[str, list[Any]] = field(default_factory=dict)  # of chat data: the rows of the held-out splits
    held_out: Collection[str] = ("val", "test")  # the splits that the data did not bring itself

    def inert(self) -> dict[str, str]:
        own = {"val", "test"} - set(self.held_out)
        return {f"{split}_fraction": "data that brings its own splits" for split in own}


def open_data(s: DataSettings, config: ModelConfig, tokenizer: Tokenizer | None = None) -> Data:
    """`tokenizer` is the model's, if it has been trained before."""
    if s.kind == "chat":
        from support.chat.examples import open_chats

        return open_chats(s, config, tokenizer)
    if s.kind in ("boards", "task"):
        from support.puzzles.opening import open_puzzles

        return open_puzzles(s, config, tokenizer)
    tokenizer, shards = open_corpus(s, tokenizer, config.vocab_size if tokenizer else None)
    train, val = Windows(shards.train, config.seq_len, ragged=False), Windows(shards.val, config.seq_len, ragged=True)
    return Data(tokenizer, train, val, shards.fingerprint)


def refuse_peeking(config: ModelConfig) -> None:
    """For data whose targets are also inputs."""
    require(config.causal, "causal=False would let each position read its own target, which is the next input")
    require(not config.grid, f"grid={config.grid} is for boards, as of train_on=cells or task:sudoku, and not for text")


class _UnreadGPT2(Tokenizer):
    name, eos, pieces = "gpt2", None, [b""] * 50_257


def estimate_data(s: Settings, config: ModelConfig, tokenizer: Tokenizer | None) -> Data | None:
    """For a dry run: only the size of a text that would have to be fetched, if the budget needs no more."""
    is_a_remote_text = s.kind == "text" and s.tokenizer != "char" and is_remote(s.data)
    if not (is_a_remote_text and (s.max_tokens or s.max_steps or s.max_flops)):
        return None
    if tokenizer is None:
        tokenizer = _UnreadGPT2({}) if s.tokenizer in (None, "gpt2") else load_tokenizer(str(s.tokenizer))
    n_tokens = s.max_tokens or (s.max_steps or 1) * s.batch_size * config.seq_len + 1
    train = Windows(range(n_tokens), config.seq_len, ragged=False)
    val = Windows(range(int(min(MAX_VAL_TOKENS, s.val_fraction * n_tokens) + 2)), config.seq_len, ragged=True)
    size = f"max_tokens={s.max_tokens:,}" if s.max_tokens else "no max_tokens, so its epochs and its disk are not known"
    note(f"{s.data} was not fetched; it is taken to have {size}")
    return Data(tokenizer, train, val, fingerprint="")
