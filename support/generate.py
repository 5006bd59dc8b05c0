"""The one generate, for every model, with a KV cache."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from model import KVCache, LanguageModel

if TYPE_CHECKING:
    from support.data.tokenizer import Tokenizer


def context_of(model: LanguageModel) -> int:
    return max(model.config.seq_len, model.config.max_positions)


def context_for(model: LanguageModel, tokenizer: "Tokenizer", length: int) -> int:
    """A task's problem is never cut, however much longer it is than those of training."""
    return max(context_of(model), length) if tokenizer.name.startswith("task:") else context_of(model)


def choose(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """One id for each row of logits (B, V). A temperature of 0 is greedy."""
    if temperature == 0:
        return logits.max(-1).indices
    best, ids = logits.topk(min(top_k or logits.size(1), logits.size(1)))
    scaled = (best - best[:, :1]) / temperature
    before = scaled.softmax(-1).cumsum(-1) - scaled.softmax(-1)  # the mass of the likelier ids
    picked = torch.multinomial(scaled.masked_fill((before >= top_p) & (top_p < 1), -math.inf).softmax(-1), 1)
    return ids.gather(1, picked)[:, 0]


@torch.inference_mode()
def generate(
    model: LanguageModel,
    tokens: Tensor,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    n_loops: int | None = None,
    vocab_size: int | None = None,
    context: int | None = None,
) -> Iterator[tuple[list[int], list[int]]]:
    """Continue the rows of `tokens` (B, T). Yields each step's ids, and the loops that it took to choose them.

    A prompt longer than the context loses its beginning. When the context is full, its older half is dropped and the
    rest is read again. Ids from `vocab_size` on, which some models have and their tokenizers lack, are never chosen.
    """
    context, cache = context or context_of(model), KVCache()
    tokens = new = tokens[:, -context:]
    for _ in range(max_new_tokens):
        if tokens.size(1) > context:
            tokens = new = tokens[:, -math.ceil(context / 2) :]
            cache = KVCache()
        logits, depth = model.logits(new, n_loops, cache, last=1)
        new = choose(logits[:, 0, :vocab_size], temperature, top_k, top_p)[:, None]
        tokens = torch.cat([tokens, new], dim=1)
        yield new[:, 0].tolist(), depth[:, 0].long().tolist()


class Stream:
    """Text from ids as they come, never with half a character."""

    def __init__(self, tokenizer: "Tokenizer", prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._before, self._held = prompt[-8:], list[int]()  # some decoders spell a token by what precedes it

    def add(self, token: int | None) -> str:
        """The text that this token completes. None ends the stream, and gives up what was held back."""
        self._held += [] if token is None else [token]
        text = self._tokenizer.decode(self._before + self._held)[len(self._tokenizer.decode(self._before)) :]
        if token is not None and (not text or text.endswith("\ufffd")):
            return ""
        self._before, self._held = self._held, []
        return text


def as_text(
    steps: Iterable[tuple[list[int], list[int]]], tokenizer: "Tokenizer", prompt: list[int], rows: int
) -> Iterator[tuple[int, str, int | None]]:
    """From `generate`'s steps to (row, text, loops) for each token, until every row has come to a stop token.

    What a row still holds back when the steps run out comes last, with no loops.
    """
    running = {row: Stream(tokenizer, prompt) for row in range(rows)}
    for ids, loops in steps:
        for row, stream in list(running.items()):
            stops = ids[row] in tokenizer.stop_ids
            yield row, stream.add(None if stops else ids[row]), loops[row]
            if stops:
                del running[row]
        if not running:
            return
    for row, stream in running.items():
        yield row, stream.add(None), None
