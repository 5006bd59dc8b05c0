"""A tokenizer by its name, or from the folder in which it was saved."""

import json
from collections.abc import Callable
from pathlib import Path

from support.data.tokenizer import GPT2_FILES, OURS, ByteTokenizer, Tokenizer, described, read_files
from support.errors import blaming


def load_tokenizer(name: str) -> Tokenizer:
    """`gpt2`, `bytes`, or a pretrained model's id or folder. (`char` is made from a corpus.)"""
    if name == "bytes":
        return ByteTokenizer(described("bytes"))
    from support import hub

    if name == "gpt2":  # tiktoken's own host is out of many clusters' reach; the Hub has the same files
        folder = hub.fetch("openai-community/gpt2", GPT2_FILES, cache_first=True)
        return _gpt2(folder)
    with blaming("tokenizer takes gpt2, bytes, char, a pretrained model, or words with train_on=label: "):
        return read_tokenizer(hub.fetch(name, hub.SMALL_FILES), name)


def read_tokenizer(
    folder: Path, name: str | None = None, base: Callable[[], Tokenizer] | None = None, as_trained: bool = False
) -> Tokenizer:
    """The tokenizer that was saved, by us or by transformers, in a folder.

    An adapter's `base` has what the folder lacks. What we saved is read `as_trained`, with no other file's say.
    """
    with blaming(f"the tokenizer in {folder} is damaged: ", (json.JSONDecodeError, UnicodeError, KeyError)):
        if not (files := read_files(folder, [OURS])):
            from extras.hf.tokenizer import read_pretrained

            return read_pretrained(folder, name, base, as_trained)
        if (kind := json.loads(files[OURS])["kind"]) == "task":
            from extras.puzzles.tokenizer import PuzzleTokenizer

            return PuzzleTokenizer(files)
        if kind == "words":
            from support.data.word_tokenizer import WordTokenizer

            return WordTokenizer(files)
        if kind == "char":
            from support.data.char_tokenizer import CharTokenizer

            return CharTokenizer(files)
        return _gpt2(folder) if kind == "gpt2" else {"bytes": ByteTokenizer}[kind](files)


def _gpt2(folder: Path) -> Tokenizer:
    from support.data.gpt2_tokenizer import GPT2Tokenizer

    return GPT2Tokenizer(described("gpt2") | read_files(folder, GPT2_FILES))
