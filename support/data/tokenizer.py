"""Tokenizers: bytes, characters, and GPT-2's through tiktoken. support/hf/ and support/puzzles/ add theirs.

A tokenizer is made from a few small files, and is saved by writing them out again. `encode` takes the spelling of a
special token as ordinary text.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tiktoken

from model import ModelConfig
from support import hub
from support.errors import UserError, blaming

END_OF_TEXT = "<|endoftext|>"
OURS = "looplab_tokenizer.json"
PRETRAINED_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
GPT2_FILES = ["vocab.json", "merges.txt"]
GENERATION = "generation_config.json"
HANDED_ON = ["tokenizer.model", *hub.THEIR_CODE]  # we use none, but an export needs them, and so a checkpoint has them
TOKENIZER_FILES = [OURS, *PRETRAINED_FILES, *GPT2_FILES, GENERATION, *HANDED_ON]  # all that `save` can write
_GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_SPELLING = {b: chr(b) for b in _PRINTABLE}
_SPELLING |= {b: chr(256 + i) for i, b in enumerate(b for b in range(256) if b not in _PRINTABLE)}
_UNSPELL = {ord(char): byte for byte, char in _SPELLING.items()}


def unspell(token: str) -> bytes:
    return token.translate(_UNSPELL).encode("latin-1", errors="replace")


class Tokenizer:
    name: str
    pieces: list[bytes]  # each id's text; empty for special tokens
    eos: int | None  # joins documents, and ends a sample
    bos: int | None = None  # begins every document, where the tokenizer was trained so
    chars_per_token = 4  # roughly; sizes the validation split before anything is encoded
    is_pretrained = False  # then the start of a text may be encoded unlike its middle, as by SentencePiece
    is_for_puzzles = False  # then a text is one problem
    fallback_ids: frozenset[int] = frozenset()  # SentencePiece's single bytes, which are decoded run by run

    _trained_on_chats: bool | None = None

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files

    def encode(self, text: str) -> np.ndarray:
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")

    def vocabulary(self) -> tuple[dict[str, int], list[Any] | None]:
        """In Hugging Face's terms: each token's id, and if they are spelled byte by byte, the merges."""
        raise NotImplementedError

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

    def has_start_token(self, config: ModelConfig) -> bool:
        """Whether this model's sequences begin with BOS."""
        return self.bos is not None

    def other_spellings(self) -> dict[str, str]:
        """What `as_read` replaces, for an export to do the same."""
        return {}

    def as_read(self, text: str, config: ModelConfig) -> str:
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

    def vocabulary(self) -> tuple[dict[str, int], list[Any] | None]:
        return {_SPELLING[byte]: byte for byte in range(255)} | {END_OF_TEXT: 255}, []


class CharTokenizer(Tokenizer):
    name, chars_per_token = "char", 1

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self.chars: str = json.loads(files[OURS])["chars"]
        self.pieces, self.eos = [char.encode() for char in self.chars] + [b""], len(self.chars)
        self._ids = np.full(max(map(ord, self.chars), default=0) + 2, -1, np.int32)
        self._ids[[ord(char) for char in self.chars]] = range(len(self.chars))

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(np.frombuffer(text.encode("utf-32-le"), np.uint32), mode="clip")
        if (ids < 0).any():
            unknown = text[int(ids.argmin())]
            raise UserError(f"the character {unknown!r} is not in this {self.name} tokenizer's vocabulary")
        return ids

    def start(self) -> list[int]:
        return [max(self.chars.find("\n"), 0)]  # such a corpus is mostly one text, which never showed end-of-text

    def vocabulary(self) -> tuple[dict[str, int], list[Any] | None]:
        return {token: i for i, token in enumerate([*self.chars, END_OF_TEXT])}, None


class GPT2Tokenizer(Tokenizer):
    name = "gpt2"

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        vocab = json.loads(files["vocab.json"])  # a token's id is also the rank of its merge
        self.eos = vocab.pop(END_OF_TEXT)
        ranks = {unspell(token): i for token, i in vocab.items()}
        self.pieces = [*sorted(ranks, key=ranks.__getitem__), b""]
        self._encoding = tiktoken.Encoding("gpt2", pat_str=_GPT2_WORDS, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> np.ndarray:
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def vocabulary(self) -> tuple[dict[str, int], list[Any] | None]:
        return gpt2_vocabulary(self.files)


def gpt2_vocabulary(files: dict[str, bytes]) -> tuple[dict[str, int], list[Any]]:
    lines = files["merges.txt"].decode().splitlines()
    merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    return json.loads(files["vocab.json"]), merges


def read_files(folder: Path, names: list[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def make_tokenizer(kind: str, files: dict[str, bytes] | None = None, **more: str) -> Any:
    """One of ours. Its `files` may have the description that is otherwise made from `kind` and `more`."""
    files = {OURS: json.dumps({"kind": kind} | more).encode()} | (files or {})
    if kind == "task":
        from support.puzzles.tokenizer import PuzzleTokenizer

        return PuzzleTokenizer(files)
    return {"bytes": ByteTokenizer, "char": CharTokenizer, "gpt2": GPT2Tokenizer}[kind](files)


def char_tokenizer(chars: str) -> Tokenizer:
    return make_tokenizer("char", chars=chars)


def read_tokenizer(
    folder: Path, name: str | None = None, base: Callable[[], Tokenizer] | None = None, as_trained: bool = False
) -> Tokenizer:
    """The tokenizer that was saved, by us or by transformers, in a folder.

    An adapter's `base` has what the folder lacks. What we saved is read `as_trained`, with no other file's say.
    """
    with blaming(f"the tokenizer in {folder} is damaged: ", (json.JSONDecodeError, UnicodeError, KeyError)):
        if files := read_files(folder, [OURS]):
            return make_tokenizer(json.loads(files[OURS])["kind"], files | read_files(folder, GPT2_FILES))
        from support.hf.tokenizer import read_pretrained

        return read_pretrained(folder, name, base, as_trained)


def saved_files(folder: Path, recorded: list[str] | None) -> list[str]:
    """The names that a tokenizer was saved under in a folder. Release 0.1 did not record them."""
    if recorded is not None:
        return [name for name in TOKENIZER_FILES if name in recorded]
    try:
        return [name for name in read_tokenizer(folder, as_trained=True).files if name not in HANDED_ON]
    except UserError:
        return []


def load_tokenizer(name: str) -> Tokenizer:
    """`gpt2`, `bytes`, or a pretrained model's id or folder. (`char` is made from a corpus.)"""
    if name == "bytes":
        return make_tokenizer("bytes")
    if name == "gpt2":  # tiktoken's own host is out of many clusters' reach; the Hub has the same files
        return make_tokenizer(
            "gpt2", read_files(hub.fetch("openai-community/gpt2", GPT2_FILES, cache_first=True), GPT2_FILES)
        )
    with blaming("tokenizer takes gpt2, bytes, char or a pretrained model: "):
        return read_tokenizer(hub.fetch(name, hub.SMALL_FILES), name)
