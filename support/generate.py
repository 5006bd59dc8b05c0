"""Generation for every model, with a KV cache: a token at a time, or several that the model has drafted itself."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from support.aliases import Model
from support.archs import is_ours
from support.cache import KVCache
from support.cache_batching import cache_agrees, ignores_padding, join, rewind_each, select
from support.data.tokenizer import Tokenizer
from support.errors import note, require

_TINY = 1e-30  # a smaller positive number may be 0 in float32
_Token = tuple[int, int, int]  # the sequence, the id, and the loops that it took


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0: greedy
    top_k: int = 0
    top_p: float = 1.0
    n_loops: int | None = None
    until: Sequence[str] = ()  # texts that end a completion as a stop token does, and are no part of it
    spells_special: bool = True  # whether other special tokens appear in the text
    continues_prompt: bool = True  # false: decode the new ids alone, as lm-eval does, which may drop a first space
    drafting: Drafting | None = None
    vocab_size: int | None = None  # ids from here on, which a model may have and its tokenizer lack, are never chosen
    context: int | None = None  # none: the model's

    def __post_init__(self) -> None:
        require(
            0 <= self.temperature < math.inf and self.top_k >= 0, "temperature and top_k must not be negative or nan"
        )
        require(0 < self.top_p <= 1, f"top_p={self.top_p} must be above 0 and at most 1")

    def choose(self, logits: Tensor) -> Tensor:
        """One id for each row of logits (B, V)."""
        probabilities, ids = self._candidates(logits)
        return ids[:, 0] if self.temperature == 0 else ids.gather(1, torch.multinomial(probabilities, 1))[:, 0]

    def distribution(self, logits: Tensor) -> Tensor:
        """(..., V) what `choose` draws from."""
        probabilities, ids = self._candidates(logits)
        return torch.zeros_like(logits).scatter_(-1, ids, probabilities)

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of the ids that may be chosen, and those ids."""
        logits = logits[..., : self.vocab_size]
        if self.temperature == 0:
            best, ids = logits.max(-1, keepdim=True)
            return torch.ones_like(best), ids
        best, ids = logits.topk(min(self.top_k or logits.size(-1), logits.size(-1)))
        scaled = (best - best[..., :1]) / max(self.temperature, _TINY)
        before = scaled.softmax(-1).cumsum(-1) - scaled.softmax(-1)  # the mass of the likelier ids
        outside = (before >= max(self.top_p, _TINY)) & (self.top_p < 1)
        return scaled.masked_fill(outside, -math.inf).softmax(-1), ids


@dataclass
class Drafting:
    """Speculative decoding, in which the draft model is the model itself at fewer loops. It counts as it goes."""

    loops: int
    tokens: int = 4  # drafted for each pass at the full depth
    drafted: int = 0
    accepted: int = 0

    def check(self, model: Model, n_loops: int | None) -> None:
        depth = n_loops or model.config.default_depth()
        require(model.has_shared_loop(), "draft_loops needs a model that runs the shared loop")
        require(0 < self.loops < depth, f"draft_loops={self.loops} must be at least 1, and below n_loops={depth}")
        require(self.tokens > 0, f"draft_tokens={self.tokens} must be at least 1")
        cause = "tokens that are checked together would not see each other's overwritten keys, so the text would change"
        require(not 0 < model.config.kv_slots < depth, f"draft_loops can't be used with kv_slots: {cause}")
        model.check_depth(self.loops)

    def describe(self) -> str:
        return (
            f"{self.accepted / self.drafted:.0%} of {self.drafted:,} drafts accepted" if self.drafted else "no drafts"
        )


def context_of(model: Model) -> int:
    return max(model.config.seq_len, model.config.max_positions)


@torch.inference_mode()
def generate(
    model: Model, prompts: Sequence[Sequence[int]], how: Decoding, finished: Container[int] = ()
) -> Iterator[_Token]:
    """Continue prompts, which may differ in length. Yields each token: its sequence, its id and its loops.

    A sequence leaves the batch once the caller adds it to `finished`. A prompt longer than the context loses its
    beginning. When a context is full, its older half is dropped and the rest is read again.
    """
    contexts, drafting = _Contexts(prompts, how.context or context_of(model)), how.drafting
    left = [how.max_new_tokens] * len(prompts)
    contexts.uses_cache = is_ours(model) or cache_agrees(model, how.n_loops)
    if drafting:
        drafting.check(model, how.n_loops)
        contexts.may_differ = len(prompts) == 1 or ignores_padding(model, how.n_loops)

    while contexts.running and how.max_new_tokens > 0:
        contexts.drop_overflow()
        n_drafts = (
            min(drafting.tokens, contexts.room(), max(left[row] for row in contexts.running) - 1) if drafting else 0
        )
        new = _drafted_tokens(model, contexts, how, n_drafts) if n_drafts > 0 else _next_tokens(model, contexts, how)
        for row, token, loops in new:
            if row in contexts.running:
                yield row, token, loops
                contexts.running[row].append(token)
                left[row] -= 1
                if row in finished or not left[row]:
                    del contexts.running[row]


def _next_tokens(model: Model, contexts: _Contexts, how: Decoding) -> list[_Token]:
    """Plain decoding: one token for each sequence."""
    passes, device = contexts.passes(), model.head.device
    outputs = [
        model.logits(torch.tensor(new, device=device), how.n_loops, cache if contexts.uses_cache else None, last=1)
        for _, new, cache in passes
    ]
    if contexts.uses_cache:
        contexts.join(passes, device)
    logits, depth = (torch.cat(parts)[:, 0] for parts in zip(*outputs, strict=True))  # (B, V) and (B,)
    rows = [row for each in passes for row in each.rows]
    return list(zip(rows, how.choose(logits).tolist(), depth.long().tolist(), strict=True))


def _drafted_tokens(model: Model, contexts: _Contexts, how: Decoding, n: int) -> list[_Token]:
    """Draft n tokens with few loops, and check them in one pass with all. Each sequence gains 1 to n + 1 tokens."""
    drafting = how.drafting
    assert drafting
    [(rows, latest, cache)] = contexts.passes()
    tokens = torch.tensor(latest, device=model.head.device)  # (B, 1), and then the drafts

    # The draft has no cache of its own to fill: it reads the keys and values that the full model left in its loops
    scratch, q = cache.copied(), []
    for _ in range(n):
        logits, _ = model.logits(tokens[:, -1:], drafting.loops, scratch)
        q.append(how.distribution(logits[:, 0]))
        tokens = torch.cat([tokens, torch.multinomial(q[-1], 1)], dim=1)

    logits, depth = model.logits(tokens, how.n_loops, cache)  # (B, n + 1, V) and (B, n + 1)
    kept, following = _accept(tokens[:, 1:], torch.stack(q, dim=1), how.distribution(logits))
    ids = tokens.roll(-1, dims=1).scatter(1, kept, following)  # (B, n + 1) of which the first kept + 1 count
    counts = (kept if contexts.may_differ else kept.min().expand_as(kept))[:, 0].tolist()
    rewind_each(cache, [n - count for count in counts], tokens.device)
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
        self.uses_cache = True  # false: each context is read anew for every token
        self.may_differ = True  # in the drafts that they keep; not if the model would attend to the padding this leaves
        self._cache, self._limit = KVCache(), limit

    def drop_overflow(self) -> None:
        """Those that are too long lose their older half. They leave the cache, as do those that have finished."""
        full = {row for row, ids in self.running.items() if len(ids) > self._limit}
        self.running |= {row: self.running[row][-math.ceil(self._limit / 2) :] for row in full}
        staying = [i for i, row in enumerate(self.cached) if row in self.running and row not in full]
        if len(staying) < len(self.cached):
            self._cache, self.cached = select(self._cache, staying), [self.cached[i] for i in staying]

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
        self._cache = join([each.cache for each in passes], [len(each.rows) for each in passes], device)
        self.cached = [row for each in passes for row in each.rows]


# ---------------------------------------------------------------------------------------------------------------------
# From ids to text


def stream_text(
    model: Model, tokenizer: Tokenizer, prompts: Sequence[list[int]], how: Decoding
) -> Iterator[tuple[int, str, int | None]]:
    """Yields the sequence, the text and the loops of each token, up to a stop token or a text of `until`.

    A sequence that is cut off ends with what was still held back, and with no loops.
    """
    if tokenizer.answers_in_place:
        puzzle_tokenizer: Any = tokenizer
        for row, prompt in enumerate(prompts):
            text, depths, _ = puzzle_tokenizer.fill_in(model, prompt, how)
            yield from [(row, "", None)] if text is None else zip([row] * len(text), text, depths, strict=True)
        return
    tokenizer.check_id(max(map(max, prompts)), model.config.vocab_size)
    how = replace(how, vocab_size=tokenizer.vocab_size, context=context_for(model, tokenizer, prompts, how))
    streams = [Stream(tokenizer, prompt if how.continues_prompt else [], how.until) for prompt in prompts]
    stop_ids, finished = tokenizer.stop_ids, set[int]()
    for row, token, loops in generate(model, prompts, how, finished):
        is_spelled = how.spells_special or tokenizer.pieces[token]
        text = streams[row].add(None) if token in stop_ids else streams[row].add(token) if is_spelled else ""
        if token in stop_ids or streams[row].has_ended:
            finished.add(row)
        yield row, text, loops
    yield from ((row, stream.add(None), None) for row, stream in enumerate(streams) if row not in finished)


def context_for(model: Model, tokenizer: Tokenizer, prompts: Sequence[list[int]], how: Decoding) -> int:
    """A puzzle is never cut, however much longer it is than those of training."""
    return max(context_of(model), max(map(len, prompts)) + how.max_new_tokens if tokenizer.is_for_puzzles else 0)


class Completion(NamedTuple):
    text: str
    depths: list[int]  # the loops of each token
    cut_off: bool  # by max_new_tokens; or a puzzle, which then has no text, by n_loops


def complete_all(
    model: Model, tokenizer: Tokenizer, prompts: Sequence[list[int]], how: Decoding, micro_batch: int
) -> list[Completion]:
    """What follows each prompt, in the prompts' order. Those of similar length are decoded together."""
    context = context_for(model, tokenizer, prompts, how)
    if too_long := sum(len(prompt) > context for prompt in prompts):
        note(f"{too_long:,} prompts are longer than the context; the model reads their last {context:,} tokens")
    are_padded = micro_batch > 1 and len(set(map(len, prompts))) > 1 and not tokenizer.answers_in_place
    if are_padded and not ignores_padding(model, how.n_loops):
        note("decoding one prompt at a time, since this model's attention does not pass pos.mask on")
        micro_batch = 1

    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))  # if memory runs out, it does so at once
    texts, depths = [""] * len(prompts), [list[Any]() for _ in prompts]
    with tqdm(desc="generating", total=len(prompts), unit="row", delay=2) as bar:
        for start in range(0, len(order), micro_batch):
            batch = order[start : start + micro_batch]
            for row, text, loops in stream_text(model, tokenizer, [prompts[i] for i in batch], how):
                texts[batch[row]] += text
                depths[batch[row]].append(loops)
            bar.update(len(batch))
    return [Completion(text, [*filter(None, loops)], None in loops) for text, loops in zip(texts, depths, strict=True)]


def unescaped(text: str) -> str:
    """The `until` of a command line, on which a newline is typed as \\n."""
    return re.sub(r"\\([nrt\\])", lambda escape: {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}[escape[1]], text)


class Stream:
    """Text from ids as they come. What a later id could still change, such as half a character, is held back."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], until: Sequence[str]) -> None:
        self._tokenizer, self._until = tokenizer, [text for text in until if text]
        self._before, self._held = list(prompt), list[int]()
        self._unsaid = ""  # may turn out to be the start of a text of `until`
        self.has_ended = False  # at such a text

    def add(self, token: int | None) -> str:
        """The text that this token completes. None ends the stream, and gives up what was held back."""
        self._held += [] if token is None else [token]
        # Some tokenizers spell a token by what precedes it: SentencePiece drops the space at the start of a text
        decode = self._tokenizer.decode
        new = decode(self._before + self._held)[len(decode(self._before)) :]
        text = self._unsaid + new
        if ends := [text.index(stop) for stop in self._until if stop in text]:
            self.has_ended = True
            return text[: min(ends)]
        if token is None:
            return text
        # One invalid byte turns a whole run of fallback bytes into U+FFFD, so such a run is decoded only once it ends
        if not new or new.endswith("\ufffd") or token in self._tokenizer.fallback_ids:
            return ""
        overlap = max((n for stop in self._until for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
        self._before, self._held, self._unsaid = self._held, [], text[len(text) - overlap :]
        return text[: len(text) - overlap]
