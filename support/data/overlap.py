"""How much of the validation text is also in the training text.

Every stretch of n validation tokens is hashed. The training tokens are hashed in blocks of n, without overlap, so a
copied passage is covered by matching blocks, and the cost is one pass that is far faster than tokenizing.
Validation text that the user picked may be single lines of the training text, or be wrapped differently, so for it
whole lines and sentences are compared too.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from support.data.sequences import hash_ints
from support.data.settings import MOST_COMPARED, DataSettings
from support.data.tokenizer import Tokenizer

_STRETCH = 128  # characters; shorter phrases recur in any text
_PHRASE = 25  # characters without the spaces; shorter lines and sentences recur in any text
_MOST_FOR_PHRASES = 1 << 26  # training tokens; of more, a sample is read
_CHUNK = 1 << 20  # tokens, a multiple of n


def shared_tokens(s: DataSettings, train: Any, val: Any, tokenizer: Tokenizer, most: float = math.inf) -> int:
    """What the validation text repeats, as a refrain, counts once. Only about `most` training tokens are read."""
    in_phrases = _in_shared_phrases(train, val, tokenizer) if s.val_data else 0
    return max(_in_shared_stretches(train, val, tokenizer, most), in_phrases)


def _in_shared_stretches(train: Any, val: Any, tokenizer: Tokenizer, most: float) -> int:
    n = _STRETCH // tokenizer.chars_per_token
    if len(val) < n:
        return 0
    weights = np.array([hash_ints(i) | 1 for i in range(n)], np.uint64)
    hashes = sliding_window_view(val[:MOST_COMPARED].astype(np.uint64), n) @ weights
    distinct, first = np.unique(hashes, return_index=True)

    is_shared = np.zeros(len(hashes) + n, bool)
    for start in range(0, len(train), _CHUNK * max(int(len(train) / most), 1)):
        ids = train[start : start + _CHUNK]
        blocks = np.sort(ids[: len(ids) // n * n].reshape(-1, n).astype(np.uint64) @ weights)
        found = np.searchsorted(distinct, blocks).clip(max=len(distinct) - 1)
        is_shared[first[np.unique(found[distinct[found] == blocks]), None] + np.arange(n)] = True
    return int(is_shared[first].sum())


def _in_shared_phrases(train: Any, val: Any, tokenizer: Tokenizer) -> int:
    """About how many validation tokens are in lines, or else in sentences, that the training text has too."""
    pieces, val = np.array([piece or b"\n" for piece in tokenizer.pieces], object), val[:MOST_COMPARED]

    def phrases(ids: np.ndarray) -> list[set[bytes]]:
        """The lines and the sentences, without their spaces."""
        text = b"".join(pieces.take(ids, mode="clip").tolist()).translate(None, b" \t\r")
        return [set(text.split(b"\n")), set(text.replace(b"\n", b"").split(b"."))]

    held_out, found = phrases(val), [set[bytes](), set[bytes]()]
    for start in range(0, len(train), _CHUNK * max(len(train) // _MOST_FOR_PHRASES, 1)):
        for shared, ours, theirs in zip(found, held_out, phrases(train[start : start + _CHUNK]), strict=True):
            shared |= ours & theirs
    n_shared = max(sum(len(phrase) for phrase in shared if len(phrase) >= _PHRASE) for shared in found)
    n_bytes = sum(len(b"".join(piece.split())) for piece in pieces.take(val, mode="clip"))
    return len(val) * n_shared // max(n_bytes, 1)
