"""Scoring sequences: sums over every target on all ranks, divided once."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import Batch, LanguageModel
from support import tracing
from support.cache import KVCache
from support.data.batches import Layout
from support.data.sequences import NO_TARGET, Sequences, evenly_spaced
from support.data.tokenizer import Tokenizer
from support.kernels import upcast

Scores = dict[str, float]


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


@dataclass(frozen=True)
class Scorer:
    model: LanguageModel
    tokenizer: Tokenizer
    layout: Layout
    max_tokens: int | None = None  # score only an evenly spaced sample of about this size
    cached: bool = False  # token by token, through the cache
    before_each_batch: Callable[[], None] | None = None

    def score(self, sequences: Sequences, n_loops: int | None = None) -> Scores:
        """`loss`, `perplexity`, `bpb` (bits per byte), `accuracy`, `tokens` and `mean_depth`.

        For puzzles also their number, `rows`, and `exact_match`: the fraction whose whole answer is right.
        For a model with `is_done`, also the fractions `done` and `done_but_wrong`. Then its own figures' means.
        """
        return self.by_depth(sequences, [n_loops or self.model.config.default_depth()])[0]

    def by_depth(self, sequences: Sequences, depths: Sequence[int]) -> list[Scores]:
        """The same at each depth. A model on the shared loop takes one pass for all of them, unless `cached`."""
        by_batch = []  # (depths, counts) each, left on the device until the end so that nothing waits for it
        with self._evaluating():
            for batch in self._batches(sequences, max(depths)):
                counts = [_counts(sums, batch) for sums in self._sums(batch, depths)]
                by_batch.append(torch.stack([torch.stack([*each.values()]) for each in counts]))
        totals = self.layout.world.sum({"all": torch.stack(by_batch).cpu().double().sum(0)})["all"]
        targets = np.concatenate([sequences[i].targets for i in evenly_spaced(sequences, self.max_tokens)])
        n_bytes = self.tokenizer.count_bytes(targets[targets != NO_TARGET]) * sequences.bytes_scale
        return [_scores(dict(zip(counts[0], row, strict=True)), n_bytes) for row in totals.tolist()]

    def by_loop(self, sequences: Sequences, n_loops: int) -> list[Scores]:
        """For each loop t: the mean of |h_t - h_{t-1}| / |h_t| over the targets, and the fraction that skip it."""
        totals, count = torch.zeros(n_loops, 2, dtype=torch.float64), 0
        with self._evaluating():
            for batch in self._batches(sequences, n_loops):
                trace = self.model.trace(batch.tokens, n_loops)
                depth = batch.at_targets(trace.depth)  # (N,)
                before = torch.zeros((), device=depth.device)  # h_0
                for t, state in enumerate(trace.states):
                    h = batch.at_targets(state).float()  # (N, C)
                    change = (h - before).norm(dim=-1) / h.norm(dim=-1).clamp(min=1e-30)
                    totals[t] += torch.stack([change.sum(), (depth <= t).sum()]).cpu()
                    before = h
                count += len(depth)
        return [{"state_change": change, "stopped": stopped} for change, stopped in (totals / count).tolist()]

    def depth_by_position(self, sequences: Sequences, n_loops: int) -> list[float]:
        """The mean loops of the tokens at each position."""
        loops, counts = torch.zeros(2, max(sequences.size(i)[0] for i in range(len(sequences))))
        with self._evaluating():
            for batch in self._batches(sequences, n_loops):
                depth = self.model.logits(batch.tokens, n_loops)[1].cpu()  # (B, T)
                real = torch.ones_like(depth) if batch.padding is None else ~batch.padding.cpu()
                loops[: depth.size(1)] += (depth * real).sum(0)
                counts[: depth.size(1)] += real.sum(0)
        return (loops / counts)[counts > 0].tolist()

    def _sums(self, batch: Batch, depths: Sequence[int]) -> list[dict[str, Tensor]]:
        """What the model's `forward` returns, at each depth."""
        model, distinct = self.model, sorted(set(depths))
        if self.cached:
            return [_decoded_sums(model, batch, n_loops) for n_loops in depths]
        if len(depths) == 1 or model.overrides("forward"):
            return [model(replace(batch, depths=[n_loops] * len(batch.depths))) for n_loops in depths]
        x, pos = model.embed(batch.tokens, None, batch.cu_seqlens, batch.padding)
        outputs = tracing.outputs_by_depth(model, x, pos, distinct)
        return [model.summed_loss([outputs[distinct.index(n_loops)]], batch)[0] for n_loops in depths]

    def _batches(self, sequences: Sequences, n_loops: int) -> Iterator[Batch]:
        indices = evenly_spaced(sequences, self.max_tokens)
        for batch, _ in self.layout.batches(sequences, indices, [n_loops] * len(indices)):
            if self.before_each_batch:
                self.before_each_batch()
            yield batch

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        model: Any = self.model
        was_training = model.training
        model.eval()
        try:
            # A few passes would not win back the compilation of a second set of graphs.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), self.layout.world.autocast():
                yield
        finally:
            model.train(was_training)
            if hasattr(model, "reshard"):  # FSDP leaves the root gathered for a backward pass that is not coming
                model.reshard()


def _decoded_sums(model: LanguageModel, batch: Batch, n_loops: int) -> dict[str, Tensor]:
    """As from `forward`, but with the sequences read side by side, a token at a time, through the cache."""
    targets = torch.zeros_like(batch.tokens)  # (B, T) of which only the scored positions are read below
    targets.view(-1)[slice(None) if batch.scored is None else batch.scored] = batch.targets
    cache, columns = KVCache(), []
    for token, target in zip(batch.tokens.T, targets.T, strict=True):
        logits, depth = (each[:, 0] for each in model.logits(token[:, None], n_loops, cache))  # (B, V) and (B,)
        columns.append((F.cross_entropy(logits, target, reduction="none"), logits.max(-1).indices == target, depth))
    loss, is_right, depth = (batch.at_targets(torch.stack(values, dim=1)) for values in zip(*columns, strict=True))
    return {"loss": loss.sum(), "is_right": is_right, "depth": depth.sum()}


def _counts(sums: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """One batch's part of what `_scores` is made from. The sums include any figures of the model's own."""
    is_right, is_done = sums.pop("is_right"), sums.pop("is_done", None)  # (N,)

    def problems(where: Tensor) -> Any:
        return 0 if batch.answers is None else batch.answers[where].unique().count_nonzero()

    counts: dict[str, Any] = {name: total for name, total in sums.items() if name not in ("objective", "tally")}
    counts |= {"accuracy": is_right.sum(), "tokens": len(is_right)}
    counts |= {"rows": problems(torch.ones_like(is_right)), "failed": problems(~is_right)}
    if is_done is not None:
        counts |= {"done": is_done.sum(), "done_but_wrong": problems(is_done & ~is_right)}
    zero = upcast(sums["loss"].new_zeros(()))
    return {name: zero + count for name, count in counts.items()}


def _scores(counts: dict[str, float], n_bytes: float) -> Scores:
    tokens, rows, failed = (counts.pop(name) for name in ("tokens", "rows", "failed"))
    done_but_wrong = counts.pop("done_but_wrong", None)
    means = {name: total / tokens for name, total in counts.items()}
    loss = means.pop("loss")
    scores = {
        "loss": loss,
        "perplexity": perplexity(loss),
        "bpb": counts["loss"] / math.log(2) / max(n_bytes, 1),
        "accuracy": means.pop("accuracy"),
        "tokens": int(tokens),
        "mean_depth": means.pop("depth"),
    }
    if rows:
        scores |= {"exact_match": 1 - failed / rows, "rows": int(rows)}
        means |= {} if done_but_wrong is None else {"done_but_wrong": done_but_wrong / rows}
    return scores | {name: mean for name, mean in means.items() if name not in scores}
