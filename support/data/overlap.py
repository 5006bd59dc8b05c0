"""How much of the validation text is also in the training text.

Every stretch of n validation tokens is hashed. The training tokens are hashed in blocks of n, without overlap, so a
copied passage is covered by matching blocks, and the cost is one pass that is far faster than tokenizing.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from support.data.sequences import hash_ints
from support.data.settings import DataSettings
from support.data.tokenizer import Tokenizer
from support.errors import note, require

_STRETCH = 128  # characters; shorter phrases recur in any text
_A_FEW_LINES = 1000  # characters
_MOST_VAL = 1 << 22  # tokens
_CHUNK = 1 << 20  # tokens, a multiple of n


def shared_tokens(train: Any, val: Any, tokenizer: Tokenizer, most: float = math.inf) -> int:
    """What the validation text repeats, as a refrain, counts once. Only about `most` training tokens are read."""
    n = _STRETCH // tokenizer.chars_per_token
    if len(val) < n:
        return 0
    weights = np.array([hash_ints(i) | 1 for i in range(n)], np.uint64)
    hashes = sliding_window_view(val[:_MOST_VAL].astype(np.uint64), n) @ weights
    distinct, first = np.unique(hashes, return_index=True)

    is_shared = np.zeros(len(hashes) + n, bool)
    for start in range(0, len(train), _CHUNK * max(int(len(train) / most), 1)):
        ids = train[start : start + _CHUNK]
        blocks = np.sort(ids[: len(ids) // n * n].reshape(-1, n).astype(np.uint64) @ weights)
        found = np.searchsorted(distinct, blocks).clip(max=len(distinct) - 1)
        is_shared[first[np.unique(found[distinct[found] == blocks]), None] + np.arange(n)] = True
    return int(is_shared[first].sum())


def refuse_overlap(s: DataSettings, shared: int, n_val: int, tokenizer: Tokenizer) -> None:
    if s.allow_overlap or s.earlier_rules or shared * tokenizer.chars_per_token < _A_FEW_LINES:
        return
    n_val = min(n_val, _MOST_VAL)
    overlap = (
        f"{shared / n_val:.0%} of the validation text ({shared:,} of {n_val:,} tokens) is also in the training text"
    )
    way_out = "Take it out of the data, give other val_data, or pass --allow_overlap=True"
    require(shared < n_val / 3, f"{overlap}, so the validation loss would be too low. {way_out}")
    if shared > n_val / 20:
        note(overlap)
