"""What eval.py measures: the scores at several depths, and what each loop does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from support.aliases import Model
from support.batch import Batch
from support.cache import KVCache
from support.data.sequences import Sequences
from support.data.tokenizer import Tokenizer
from support.evaluate import Scores, batches_of, count_bytes, evaluating, scores_of
from support.hardware import World
from support.tracing import outputs_by_depth, trace
from support.writing import exact_match

_MOST_STATES = 4096  # of a batch's sequences, over all the loops that are kept


@dataclass(frozen=True)
class Scorer:
    model: Model
    tokenizer: Tokenizer
    world: World
    micro_batch: int
    cached: bool = False  # token by token, through the cache

    def by_depth(self, sequences: Sequences, depths: Sequence[int]) -> list[Scores]:
        """As `score`, at each depth. A model on the shared loop takes one pass for all of them, unless `cached`."""
        model, distinct = self.model, sorted(set(depths))

        def run(batch: Batch) -> list[Any]:
            if self.cached:
                return [_decoded(model, batch, n_loops) for n_loops in depths]
            x, pos = model.embed(batch.tokens, None, None, batch.padding)
            outputs = outputs_by_depth(model, x, pos, distinct)
            return [model.summed_loss([outputs[distinct.index(n_loops)]], batch) for n_loops in depths]

        with evaluating(model, self.world):
            batches = self._batches(sequences, max(depths), len(depths))
            by_depth = scores_of(run, batches, self.world, count_bytes(sequences, self.tokenizer))
            for n_loops, scores in zip(depths, by_depth, strict=True):
                if "exact_match" in scores and not self.tokenizer.answers_in_place:
                    scores["exact_match"] = exact_match(
                        model, sequences, self.tokenizer, self.world, self.micro_batch, n_loops
                    )
        return by_depth

    def by_loop(self, sequences: Sequences, n_loops: int) -> list[Scores]:
        """For each loop t: the mean of |h_t - h_{t-1}| / |h_t| over the targets, and the fraction that skip it."""
        totals, count = torch.zeros(n_loops, 2, dtype=torch.float64), 0
        with evaluating(self.model, self.world):
            for batch in self._batches(sequences, n_loops, n_loops):
                traced = trace(self.model, batch.tokens, n_loops, batch.padding)
                depth = batch.at_targets(traced.depth)  # (N,)
                before = torch.zeros((), device=depth.device)  # h_0
                for t, state in enumerate(traced.states):
                    h = batch.at_targets(state).float()  # (N, C)
                    change = (h - before).norm(dim=-1) / h.norm(dim=-1).clamp(min=1e-30)
                    totals[t] += torch.stack([change.sum(), (depth <= t).sum()]).cpu()
                    before = h
                count += len(depth)
        return [{"state_change": change, "stopped": stopped} for change, stopped in (totals / count).tolist()]

    def depth_by_position(self, sequences: Sequences, n_loops: int) -> list[float]:
        """The mean loops of the tokens at each position."""
        loops, counts = torch.zeros(2, max(sequences.size(i)[0] for i in range(len(sequences))))
        with evaluating(self.model, self.world):
            for batch in self._batches(sequences, n_loops):
                depth = self.model.logits(batch.tokens, n_loops)[1].cpu()  # (B, T)
                real = torch.ones_like(depth) if batch.padding is None else ~batch.padding.cpu()
                loops[: depth.size(1)] += (depth * real).sum(0)
                counts[: depth.size(1)] += real.sum(0)
        return (loops / counts)[counts > 0].tolist()

    def _batches(self, sequences: Sequences, n_loops: int, states_kept: int = 1) -> Iterator[Batch]:
        size = min(self.micro_batch, max(_MOST_STATES // states_kept, 1))
        return batches_of(self.model, sequences, n_loops, self.world, size)


def _decoded(model: Model, batch: Batch, n_loops: int) -> Any:
    """As the model's Output, but with the sequences read side by side, a token at a time, through the cache."""
    cache, columns = KVCache(), []
    for token, target in zip(batch.tokens.T, batch.labels.T, strict=True):
        logits, depth = (each[:, 0] for each in model.logits(token[:, None], n_loops, cache))  # (B, V) and (B,)
        columns.append((F.cross_entropy(logits, target, reduction="none"), logits.max(-1).indices == target, depth))
    loss, is_right, depth = (batch.at_targets(torch.stack(values, dim=1)) for values in zip(*columns, strict=True))
    sums = {"loss": loss.sum(), "mean_depth": depth.sum()}
    return SimpleNamespace(sums=sums, is_right=is_right, last=SimpleNamespace(is_done=None))
