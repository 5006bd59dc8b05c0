"""Generation for every model, with a KV cache."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from model import LanguageModel, require
from support.cache import KVCache, _join, _select
from support.errors import note

if TYPE_CHECKING:
    from support.data.tokenizer import Tokenizer

_TINY = 1e-30  # a smaller positive number may be 0 in float32


def context_of(model: LanguageModel) -> int:
    return max(model.config.seq_len, model.config.max_positions)


def context_for(model: LanguageModel, tokenizer: "Tokenizer", length: int) -> int:
    """A task's problem is never cut, however much longer it is than those of training."""
    return max(context_of(model), length) if tokenizer.name.startswith("task:") else context_of(model)


def choose(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """One id for each row of logits (B, V). A temperature of 0 is greedy."""
    require(0 <= temperature < math.inf, f"temperature={temperature} must be 0 or a positive number")
    if temperature == 0:
        return logits.max(-1).indices
    best, ids = logits.topk(min(top_k or logits.size(1), logits.size(1)))
    scaled = (best - best[:, :1]) / max(temperature, _TINY)
    before = scaled.softmax(-1).cumsum(-1) - scaled.softmax(-1)  # the mass of the likelier ids
    outside = (before >= max(top_p, _TINY)) & (top_p < 1)
    picked = torch.multinomial(scaled.masked_fill(outside, -math.inf).softmax(-1), 1)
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
        with torch.random.fork_rng([device] * (device.type == "cuda")):  # a model may draw its first state
            for _, tokens, cache in passes:
                model.logits(torch.tensor(tokens, device=device), n_loops, cache)
            joined = _joined(passes, device, fill)
            logits.append(model.logits(torch.tensor([[0], [0]], device=device), n_loops, joined)[0])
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
    continues_prompt: bool = True  # false: decode the new ids alone, as lm-eval does, which may drop a first space


class Completion(NamedTuple):
    text: str
    depths: list[int]  # the loops of each token
    cut_off: bool  # by max_new_tokens


def complete_all(
    model: LanguageModel, tokenizer: "Tokenizer", prompts: Sequence[list[int]], how: Decoding, micro_batch: int
) -> list[Completion]:
    """What follows each prompt, in the prompts' order. Those of similar length are decoded together."""
    stop_ids, until = tokenizer.stop_ids, [text for text in how.until if text]

    def text_of(prompt: list[int], ids: list[int]) -> str:
        ids = [i for i in ids if i not in stop_ids and (how.spells_special or tokenizer.pieces[i])]
        return _text_after(tokenizer, prompt if how.continues_prompt else [], ids)

    def is_finished(ids: list[int]) -> bool:
        # Any id will do for the prompt here: it is only there so that the first space is kept
        return ids[-1] in stop_ids or any(text in text_of([0], ids) for text in until)

    def completion(row: int, steps: Iterable[tuple[int, int]]) -> Completion:
        ids, depths = map(list, zip(*((token, loops) for token, loops in steps if loops), strict=True))
        return Completion(_before_any(text_of(prompts[row], ids), until), depths, cut_off=not is_finished(ids))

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
            done |= zip(batch, map(completion, batch, zip(*steps, strict=True)), strict=True)
            bar.update(len(done) - bar.n)
    return [done[i] for i in range(len(prompts))]


def _text_after(tokenizer: "Tokenizer", before: list[int], ids: list[int]) -> str:
    """Some tokenizers spell a token by what precedes it: SentencePiece drops the space at the start of a text."""
    return tokenizer.decode(before + ids)[len(tokenizer.decode(before)) :]


def _before_any(text: str, stops: Iterable[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _unescaped(text: str) -> str:
    """The `until` of a command line, on which a newline is typed as \\n."""
    return re.sub(r"\\([nrt\\])", lambda escape: {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}[escape[1]], text)


class Stream:
    """Text from ids as they come. What a later id could still change, such as half a character, is held back."""

    def __init__(self, tokenizer: "Tokenizer", prompt: list[int], until: str = "") -> None:
        self._tokenizer, self._until = tokenizer, until
        self._before, self._held = list(prompt), list[int]()
        self._unsaid = ""  # may turn out to be the start of `until`
        self._has_ended = False  # at `until`

    def add(self, token: int | None) -> str:
        """The text that this token completes. None ends the stream, and gives up what was held back."""
        text = self._unsaid + self._decoded(token)
        if self._until and self._until in text:
            self._has_ended, self._unsaid = True, ""
            return _before_any(text, [self._until])
        overlaps = (n for n in range(len(self._until)) if text.endswith(self._until[:n]))
        said = len(text) - (0 if token is None else max(overlaps, default=0))
        self._unsaid = text[said:]
        return text[:said]

    def _decoded(self, token: int | None) -> str:
        self._held += [] if token is None else [token]
        text = _text_after(self._tokenizer, self._before, self._held)
        # One invalid byte turns a whole run of fallback bytes into U+FFFD, so such a run is decoded only once it ends
        may_change = not text or text.endswith("\ufffd") or token in self._tokenizer._fallback_ids
        if token is not None and may_change and not (self._until and self._until in self._unsaid + text):
            return ""
        self._before, self._held = self._held, []
        return text


def as_text(
    steps: Iterable[tuple[list[int], list[int]]], tokenizer: "Tokenizer", prompt: list[int], rows: int, until: str = ""
) -> Iterator[tuple[int, str, int | None]]:
    """From `generate`'s steps to (sequence, text, loops) for each token, up to a stop token or the text `until`.

    What a sequence still holds back when the steps run out comes last, with no loops.
    """
    running = {row: Stream(tokenizer, prompt, until) for row in range(rows)}
    for ids, loops in steps:
        for row, stream in list(running.items()):
            stops = ids[row] in tokenizer.stop_ids
            yield row, stream.add(None if stops else ids[row]), loops[row]
            if stops or stream._has_ended:
                del running[row]
        if not running:
            return
    for row, stream in running.items():
        yield row, stream.add(None), None
