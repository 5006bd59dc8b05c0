"""What a tokenizer is, and that of bytes. loading/tokenizers.py finds this one and the others.

A tokenizer is made from a few small files, and is saved by writing them out again. `encode` takes the spelling of a
special token as ordinary text.
"""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from support.aliases import Config
from support.errors import UserError

END_OF_TEXT = "<|endoftext|>"
OURS = "looplab_tokenizer.json"
PRETRAINED_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
GPT2_FILES = ["vocab.json", "merges.txt"]
GENERATION = "generation_config.json"
THEIR_CODE = [f"{kind}_{family}.py" for family in ("ouro", "nanbeige") for kind in ("configuration", "modeling")]
HANDED_ON = ["tokenizer.model", *THEIR_CODE]  # we use none, but an export needs them, and so a checkpoint has them
TOKENIZER_FILES = [OURS, *PRETRAINED_FILES, *GPT2_FILES, GENERATION, *HANDED_ON]  # all that `save` can write


class Tokenizer:
    name: str
    pieces: list[bytes]  # each id's text; empty for special tokens
    eos: int | None  # joins documents, and ends a sample
    bos: int | None = None  # begins every document, where the tokenizer was trained so
    chars_per_token = 4  # roughly; sizes the validation split before anything is encoded
    is_pretrained = False  # then the start of a text may be encoded unlike its middle, as by SentencePiece
    is_for_puzzles = False  # then a text is one problem
    reads_words = False  # then its answer is one of a closed set
    fallback_ids: frozenset[int] = frozenset()  # SentencePiece's single bytes, which are decoded run by run

    _trained_on_chats: bool | None = None

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files

    def encode(self, text: str) -> np.ndarray:
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")

    def trained_on(self, chats: bool | None) -> Self:
        """Record the form that its model was last trained in, where that is known."""
        self._trained_on_chats = chats
        return self

    @property
    def expects_chat(self) -> bool:
        """Whether a prompt goes through the chat template by default."""
        return bool(self._trained_on_chats)

    def check_id(self, i: int, n_embeddings: int | None) -> None:
        """Some tokenizers have gained a token that their model has not. That does no harm until it is used."""
        if n_embeddings and i >= n_embeddings:
            raise UserError(f"the token {self.decode([i])} has the id {i}, but the model has {n_embeddings} embeddings")

    def count_bytes(self, ids: np.ndarray) -> int:
        """Of the text that these ids stand for. Special tokens have none."""
        return int(self.n_bytes[ids].sum())

    def has_start_token(self, config: Config) -> bool:
        """Whether this model's sequences begin with BOS."""
        return self.bos is not None

    def other_spellings(self) -> dict[str, str]:
        """What `as_read` replaces, for an export to do the same."""
        return {}

    def as_read(self, text: str, config: Config) -> str:
        """A prompt as a user types it, as the model reads it."""
        return text

    def prompt(self, text: str) -> list[int]:
        """The ids of a text that begins a document: after BOS if there is one, and never none."""
        bos = [] if self.bos is None else [self.bos]
        return bos + self.encode(text).tolist() or self.start()

    def start(self) -> list[int]:
        """The context of a sample with no prompt: what stands before a document in training."""
        return [next(i for i in (self.bos, self.eos, 0) if i is not None)]

    @property
    def answers_in_place(self) -> bool:
        """Whether the model says its answers under a problem's inputs, in one pass, and never continues a text."""
        return False

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def stop_ids(self) -> set[int]:
        return set() if self.eos is None else {self.eos}

    @cached_property
    def n_bytes(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever their format."""
        return hashlib.sha256(b"\xff\x00".join(self.pieces)).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


class ByteTokenizer(Tokenizer):
    """UTF-8 never holds the byte 255, so that id is end-of-text."""

    name, eos, chars_per_token = "bytes", 255, 1
    pieces = [bytes([byte]) for byte in range(255)] + [b""]

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)


def read_files(folder: Path, names: list[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def described(kind: str, **more: object) -> dict[str, bytes]:
    """The file from which one of our own tokenizers is made."""
    return {OURS: json.dumps({"kind": kind} | more).encode()}
