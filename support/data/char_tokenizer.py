"""A token for each of the characters of a corpus."""

import json

import numpy as np

from support.data.tokenizer import OURS, Tokenizer, described
from support.errors import UserError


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


def char_tokenizer(chars: str) -> Tokenizer:
    return CharTokenizer(described("char", chars=chars))
