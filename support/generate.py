"""Generation for every model, with a KV cache: a token at a time, or several that the model has drafted itself."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from model import LanguageModel, require
from support.cache import KVCache, _ignores_padding, _join, _select
from support.errors import note

if TYPE_CHECKING:
    from support.data.tokenizer import Tokenizer

_TINY = 1e-30  # a smaller positive number may be 0 in float32
_Token = tuple[int, int, int]  # the sequence, the id, and the loops that it took


def context_of(model: LanguageModel) -> int:
    return max(model.config.seq_len, model.config.max_positions)


def context_for(model: LanguageModel, tokenizer: Tokenizer, length: int) -> int:
    """A task's problem is never cut, however much longer it is than those of training."""
    return max(context_of(model), length) if tokenizer.name.startswith("task:") else context_of(model)


def choose(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """One id for each row of logits (B, V). A temperature of 0 is greedy."""
    probabilities, ids = _candidates(logits, temperature, top_k, top_p)
    return ids[:, 0] if temperature == 0 else ids.gather(1, torch.multinomial(probabilities, 1))[:, 0]


def _candidates(logits: Tensor, temperature: float, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """The probabilities of the ids that may be chosen, and those ids."""
    require(0 <= temperature < math.inf, f"temperature={temperature} must be 0 or a positive number")
    if temperature == 0:
        best, ids = logits.max(-1, keepdim=True)
        return torch.ones_like(best), ids
    best, ids = logits.topk(min(top_k or logits.size(-1), logits.size(-1)))
    scaled = (best - best[..., :1]) / max(temperature, _TINY)
    before = scaled.softmax(-1).cumsum(-1) - scaled.softmax(-1)  # the mass of the likelier ids
    outside = (before >= max(top_p, _TINY)) & (top_p < 1)
    return scaled.masked_fill(outside, -math.inf).softmax(-1), ids


class _Sampler(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    vocab_size: int | None

    def choose(self, logits: Tensor) -> Tensor:
        return choose(logits[:, : self.vocab_size], self.temperature, self.top_k, self.top_p)

    def distribution(self, logits: Tensor) -> Tensor:
        """(..., V) what `choose` draws from."""
        logits = logits[..., : self.vocab_size]
        probabilities, ids = _candidates(logits, self.temperature, self.top_k, self.top_p)
        return torch.zeros_like(logits).scatter_(-1, ids, probabilities)


@dataclass
class Drafting:
    """Speculative decoding, in which the draft model is the model itself at fewer loops. It counts as it goes."""

    loops: int
    tokens: int = 4  # drafted for each pass at the full depth
    drafted: int = 0
    accepted: int = 0

    def check(self, model: LanguageModel, n_loops: int | None) -> None:
        depth = n_loops or model.config.n_loops
        require(not model._overrides("hidden"), "draft_loops needs a model that runs the shared loop")
        require(0 < self.loops < depth, f"draft_loops={self.loops} must be at least 1, and below n_loops={depth}")
        require(self.tokens > 0, f"draft_tokens={self.tokens} must be at least 1")
        cause = "tokens that are checked together would not see each other's overwritten keys, so the text would change"
        require(not 0 < model.config.kv_slots < depth, f"draft_loops can't be used with kv_slots: {cause}")
        model.check_depth(self.loops)

    def describe(self) -> str:
        return (
            f"{self.accepted / self.drafted:.0%} of {self.drafted:,} drafts accepted" if self.drafted else "no drafts"
        )


def _drafting(s: Any) -> Drafting | None:
    """From a script's settings."""
    return Drafting(s.draft_loops, s.draft_tokens) if s.draft_loops else None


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
    drafting: Drafting | None = None,
) -> Iterator[tuple[list[int], list[int]]]:
    """Continue the prompts in `tokens`, which may differ in length. Yields each step's ids, and the loops they took.

    A sequence leaves the batch once `is_finished(its new ids)`; from then on it repeats the last, with 0 loops.
    A prompt longer than the context loses its beginning. When a context is full, its older half is dropped and
    the rest is read again. Ids from `vocab_size` on, which a model may have and its tokenizer lack, are never chosen.
    """
    prompts = tokens.tolist() if isinstance(tokens, Tensor) else tokens
    contexts = _Contexts(prompts, context or context_of(model))
    sampler = _Sampler(temperature, top_k, top_p, vocab_size)
    written: list[list[int]] = [[] for _ in prompts]
    depths: list[list[int]] = [[] for _ in prompts]
    if drafting:
        drafting.check(model, n_loops)
        contexts.may_differ = len(prompts) == 1 or _ignores_padding(model, n_loops)

    for step in range(max_new_tokens):
        if any(len(written[row]) == step for row in contexts.running):  # drafts may have taken them all further
            contexts.drop_overflow()
            n_drafts = min(drafting.tokens, contexts.room(), max_new_tokens - step - 1) if drafting else 0
            if drafting and n_drafts > 0:
                new = _drafted_tokens(model, contexts, sampler, n_loops, drafting, n_drafts)
            else:
                new = _next_tokens(model, contexts, sampler, n_loops)
            for row, token, loops in new:
                if row in contexts.running:
                    written[row].append(token)
                    depths[row].append(loops)
                    contexts.running[row].append(token)
                    if (is_finished and is_finished(written[row])) or len(written[row]) == max_new_tokens:
                        del contexts.running[row]
        if all(len(ids) <= step for ids in written):
            return
        ids_now = [ids[step] if step < len(ids) else ids[-1] for ids in written]
        yield ids_now, [loops[step] if step < len(loops) else 0 for loops in depths]


def _next_tokens(model: LanguageModel, contexts: _Contexts, sampler: _Sampler, n_loops: int | None) -> list[_Token]:
    """Plain decoding: one token for each sequence."""
    passes, device = contexts.passes(), model.head.device
    outputs = [model.logits(torch.tensor(new, device=device), n_loops, cache, last=1) for _, new, cache in passes]
    contexts.join(passes, device)
    logits, depth = (torch.cat(parts)[:, 0] for parts in zip(*outputs, strict=True))  # (B, V) and (B,)
    return list(zip(contexts.cached, sampler.choose(logits).tolist(), depth.long().tolist(), strict=True))


def _drafted_tokens(
    model: LanguageModel, contexts: _Contexts, sampler: _Sampler, n_loops: int | None, drafting: Drafting, n: int
) -> list[_Token]:
    """Draft n tokens with few loops, and check them in one pass with all. Each sequence gains 1 to n + 1 tokens."""
    [(rows, latest, cache)] = contexts.passes()
    tokens = torch.tensor(latest, device=model.head.device)  # (B, 1), and then the drafts

    # The draft has no cache of its own to fill: it reads the keys and values that the full model left in its loops
    scratch, q = cache._scratch(), []
    for _ in range(n):
        logits, _ = model.logits(tokens[:, -1:], drafting.loops, scratch)
        q.append(sampler.distribution(logits[:, 0]))
        tokens = torch.cat([tokens, torch.multinomial(q[-1], 1)], dim=1)

    logits, depth = model.logits(tokens, n_loops, cache)  # (B, n + 1, V) and (B, n + 1)
    kept, following = _accept(tokens[:, 1:], torch.stack(q, dim=1), sampler.distribution(logits))
    ids = tokens.roll(-1, dims=1).scatter(1, kept, following)  # (B, n + 1) of which the first kept + 1 count
    counts = (kept if contexts.may_differ else kept.min().expand_as(kept))[:, 0].tolist()
    cache.rewind([n - count for count in counts])
    drafting.drafted += n * len(rows)
    drafting.accepted += sum(counts)
    by_row = zip(rows, ids.tolist(), depth.long().tolist(), counts, strict=True)
    return [(row, new[i], loops[i]) for row, new, loops, count in by_row for i in range(count + 1)]


def _accept(drafts: Tensor, q: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """The rule of Leviathan et al. (arXiv 2211.17192), under which every token comes out distributed as p.

    The drafts (B, n) were drawn from q (B, n, V). Each is kept with probability min(1, p / q), until one is rejected.
    That one is replaced by a draw from max(p - q, 0); if none is, the last of p (B, n + 1, V) gives one more token.
    Returns the number of drafts that are kept and the token that follows them, both (B, 1).
    """
    p_of_draft, q_of_draft = (each.gather(2, drafts[..., None])[..., 0] for each in (p, q))  # (B, n)
    is_accepted = torch.rand_like(q_of_draft) * q_of_draft < p_of_draft
    kept = is_accepted.cumprod(1).sum(1, keepdim=True)
    leftover = (p - F.pad(q, (0, 0, 0, 1))).clamp(min=0) + _TINY * p  # the last term is for p = q up to rounding
    return kept, torch.multinomial(leftover.take_along_dim(kept[..., None], dim=1)[:, 0], 1)


class _Pass(NamedTuple):
    rows: list[int]
    tokens: list[list[int]]  # (B, T)
    cache: KVCache


class _Contexts:
    """The contexts of the sequences that are still running, and the cache that has read them."""

    def __init__(self, prompts: Sequence[Sequence[int]], limit: int) -> None:
        self.running = {row: list(prompt[-limit:]) for row, prompt in enumerate(prompts)}
        self.cached: list[int] = []  # the sequences that the cache holds, in its order
        self.may_differ = True  # in the drafts that they keep; not if the model would attend to the padding this leaves
        self._cache, self._limit = KVCache(), limit

    def drop_overflow(self) -> None:
        """Those that are too long lose their older half. They leave the cache, as do those that have finished."""
        full = {row for row, ids in self.running.items() if len(ids) > self._limit}
        self.running |= {row: self.running[row][-math.ceil(self._limit / 2) :] for row in full}
        staying = [i for i, row in enumerate(self.cached) if row in self.running and row not in full]
        if len(staying) < len(self.cached):
            self._cache, self.cached = _select(self._cache, staying), [self.cached[i] for i in staying]

    def room(self) -> int:
        """For drafts, without any context overflowing. There is none until all have been read."""
        return self._limit - max(map(len, self.running.values())) if len(self.cached) == len(self.running) else 0

    def passes(self) -> list[_Pass]:
        """Cached sequences read their latest token. The others are prefilled in groups of one length, unpadded."""
        by_length = defaultdict(list)
        for row in sorted(self.running.keys() - set(self.cached)):
            by_length[len(self.running[row])].append(row)
        prefills = [_Pass(rows, [self.running[row] for row in rows], KVCache()) for rows in by_length.values()]
        latest = [self.running[row][-1:] for row in self.cached]
        return [_Pass(self.cached, latest, self._cache), *prefills] if self.cached else prefills

    def join(self, passes: list[_Pass], device: torch.device) -> None:
        self._cache = _join([each.cache for each in passes], [len(each.rows) for each in passes], device)
        self.cached = [row for each in passes for row in each.rows]


# ---------------------------------------------------------------------------------------------------------------------
# From ids to text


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
    drafting: Drafting | None = None


class Completion(NamedTuple):
    text: str
    depths: list[int]  # the loops of each token
    cut_off: bool  # by max_new_tokens


def complete_all(
    model: LanguageModel, tokenizer: Tokenizer, prompts: Sequence[list[int]], how: Decoding, micro_batch: int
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
    decode = partial(generate, drafting=how.drafting) if how.drafting else generate
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))  # if memory runs out, it does so at once
    done: dict[int, Completion] = {}
    with tqdm(desc="generating", total=len(prompts), unit="row") as bar:
        for start in range(0, len(order), micro_batch):
            batch, steps = order[start : start + micro_batch], []
            for ids, loops in decode(model, [prompts[i] for i in batch], *settings, is_finished):
                steps.append(zip(ids, loops, strict=True))
                bar.update(start + loops.count(0) - bar.n)
            done |= zip(batch, map(completion, batch, zip(*steps, strict=True)), strict=True)
            bar.update(len(done) - bar.n)
    return [done[i] for i in range(len(prompts))]


def _text_after(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> str:
    """Some tokenizers spell a token by what precedes it: SentencePiece drops the space at the start of a text."""
    return tokenizer.decode(before + ids)[len(tokenizer.decode(before)) :]


def _before_any(text: str, stops: Iterable[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _unescaped(text: str) -> str:
    """The `until` of a command line, on which a newline is typed as \\n."""
    return re.sub(r"\\([nrt\\])", lambda escape: {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}[escape[1]], text)


class Stream:
    """Text from ids as they come. What a later id could still change, such as half a character, is held back."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], until: str = "") -> None:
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
    steps: Iterable[tuple[list[int], list[int]]], tokenizer: Tokenizer, prompt: list[int], rows: int, until: str = ""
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
