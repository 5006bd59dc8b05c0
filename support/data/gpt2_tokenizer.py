"""GPT-2's tokenizer, through tiktoken, and the way in which its files spell bytes."""

import json
from typing import Any

import numpy as np
import tiktoken

from support.data.tokenizer import END_OF_TEXT, Tokenizer

_GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
SPELLING = {b: chr(b) for b in _PRINTABLE}
SPELLING |= {b: chr(256 + i) for i, b in enumerate(b for b in range(256) if b not in _PRINTABLE)}
_UNSPELL = {ord(char): byte for byte, char in SPELLING.items()}


def unspell(token: str) -> bytes:
    return token.translate(_UNSPELL).encode("latin-1", errors="replace")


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


def gpt2_vocabulary(files: dict[str, bytes]) -> tuple[dict[str, int], list[Any]]:
    lines = files["merges.txt"].decode().splitlines()
    merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    return json.loads(files["vocab.json"]), merges
