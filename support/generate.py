"""Generation for every model, with a KV cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from model import LanguageModel
from support.cache import KVCache, _join, _select
from support.errors import note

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
    tokens: Tensor | Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    n_loops: int | None = None,
    vocab_size: int | None = None,
    context: int | None = None,
    is_finished: Callable[[list[int]], bool] | None = None,
) -> Iterator[tuple[list[int], list[int]]]:
    """Continue the prompts in `tokens`, which may differ in length. Yields each step's ids, and the loops they took.

    A sequence leaves the batch once `is_finished(its new ids)`; from then on it repeats the last, with 0 loops.
    A prompt longer than the context loses its beginning. When a context is full, its older half is dropped and
    the rest is read again. Ids from `vocab_size` on, which a model may have and its tokenizer lack, are never chosen.
    """
    context, device = context or context_of(model), model.head.device
    prompts = tokens.tolist() if isinstance(tokens, Tensor) else tokens
    running = {row: list(prompt[-context:]) for row, prompt in enumerate(prompts)}  # each sequence's context
    written: list[list[int]] = [[] for _ in prompts]
    cache, cached = KVCache(), list[int]()  # and the sequences that it holds, in its order

    for _ in range(max_new_tokens):
        full = {row for row, ids in running.items() if len(ids) > context}
        running |= {row: running[row][-math.ceil(context / 2) :] for row in full}
        staying = [i for i, row in enumerate(cached) if row in running and row not in full]
        if len(staying) < len(cached):
            cache, cached = _select(cache, staying), [cached[i] for i in staying]

        # Cached sequences read their latest token. The others are prefilled in groups of one length, with no padding
        passes = [_Pass(cached, [running[row][-1:] for row in cached], cache)] if cached else []
        passes += _prefills({row: running[row] for row in sorted(running.keys() - set(cached))})
        outputs = [model.logits(torch.tensor(new, device=device), n_loops, past, last=1) for _, new, past in passes]
        cache, cached = _joined(passes, device), [row for each in passes for row in each.rows]
        logits, depth = (torch.cat(parts)[:, 0] for parts in zip(*outputs, strict=True))  # (B, V) and (B,)

        chosen = choose(logits[:, :vocab_size], temperature, top_k, top_p).tolist()
        loops = dict(zip(cached, depth.long().tolist(), strict=True))
        for row, token in zip(cached, chosen, strict=True):
            written[row].append(token)
            running[row].append(token)
            if is_finished and is_finished(written[row]):
                del running[row]
        yield [ids[-1] for ids in written], [loops.get(row, 0) for row in range(len(written))]
        if not running:
            return


class _Pass(NamedTuple):
    rows: list[int]
    tokens: list[list[int]]  # (B, T)
    cache: KVCache


def _prefills(contexts: dict[int, list[int]]) -> list[_Pass]:
    by_length = defaultdict(list)
    for row, ids in contexts.items():
        by_length[len(ids)].append(row)
    return [_Pass(rows, [contexts[row] for row in rows], KVCache()) for rows in by_length.values()]


def _joined(passes: list[_Pass], device: torch.device, fill: float = 0.0) -> KVCache:
    return _join([each.cache for each in passes], [len(each.rows) for each in passes], device, fill)


@torch.inference_mode()
def _ignores_padding(model: LanguageModel, n_loops: int | None) -> bool:
    """False for a model whose own attention does not pass `pos.mask` to `attend`."""
    device, logits = model.head.device, []
    for fill in (0.0, 1.0):
        passes = _prefills({0: [0], 1: [0, 0]})
        for _, tokens, cache in passes:
            model.logits(torch.tensor(tokens, device=device), n_loops, cache)
        logits.append(model.logits(torch.tensor([[0], [0]], device=device), n_loops, _joined(passes, device, fill))[0])
    return torch.equal(*logits)


@dataclass
class Decoding:
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    n_loops: int | None = None
    until: Sequence[str] = ()  # texts that end a completion as a stop token does, and are no part of it
    spells_special: bool = True  # whether other special tokens appear in the text


class Completion(NamedTuple):
    text: str
    depths: list[int]  # the loops of each token
    cut_off: bool  # by max_new_tokens


def complete_all(
    model: LanguageModel, tokenizer: "Tokenizer", prompts: Sequence[list[int]], how: Decoding, micro_batch: int
) -> list[Completion]:
    """What follows each prompt, in the prompts' order. Those of similar length are decoded together."""
    stop_ids, until = tokenizer.stop_ids, [text for text in how.until if text]

    def is_finished(ids: list[int]) -> bool:
        return ids[-1] in stop_ids or any(text in tokenizer.decode(ids) for text in until)

    def completion(steps: Iterable[tuple[int, int]]) -> Completion:
        ids, depths = map(list, zip(*((token, loops) for token, loops in steps if loops), strict=True))
        text = tokenizer.decode(i for i in ids if i not in stop_ids and (how.spells_special or tokenizer.pieces[i]))
        end = min((text.index(stop) for stop in until if stop in text), default=len(text))
        return Completion(text[:end], depths, cut_off=not is_finished(ids))

    context = context_for(model, tokenizer, max(map(len, prompts)) + how.max_new_tokens)
    if too_long := sum(len(prompt) > context for prompt in prompts):
        note(f"{too_long:,} prompts are longer than the context; the model reads their last {context:,} tokens")
    if micro_batch > 1 and len(set(map(len, prompts))) > 1 and not _ignores_padding(model, how.n_loops):
        note("decoding one prompt at a time, since this model's attention does not pass pos.mask on")
        micro_batch = 1
    settings = how.max_new_tokens, how.temperature, how.top_k, how.top_p, how.n_loops, tokenizer.vocab_size, context
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))  # if memory runs out, it does so at once
    done: dict[int, Completion] = {}
    with tqdm(desc="generating", total=len(prompts), unit="row") as bar:
        for start in range(0, len(order), micro_batch):
            batch, steps = order[start : start + micro_batch], []
            for ids, loops in generate(model, [prompts[i] for i in batch], *settings, is_finished):
                steps.append(zip(ids, loops, strict=True))
                bar.update(start + loops.count(0) - bar.n)
            done |= zip(batch, map(completion, zip(*steps, strict=True)), strict=True)
            bar.update(len(done) - bar.n)
    return [done[i] for i in range(len(prompts))]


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
    """From `generate`'s steps to (sequence, text, loops) for each token, until all have come to a stop token.

    What a sequence still holds back when the steps run out comes last, with no loops.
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
