"""Scoring sequences: sums over every target on all ranks, divided once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Batch, KVCache, LanguageModel, _scored_sums
from support.batches import Layout, Rows
from support.hardware import World
from support.kernels import upcast

if TYPE_CHECKING:
    from support.data.tokenizer import Tokenizer


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def evenly_spaced(rows: Rows, max_tokens: int | None) -> Sequence[int]:
    """Fixed sequences, evenly spaced, with about `max_tokens` inputs in all."""
    n = len(rows)
    typical = max(sum(rows.size(i * n // 16)[0] for i in range(16)) // 16, 1)
    count = min(n, math.ceil(max_tokens / typical)) if max_tokens else n
    return range(n) if count == n else [i * n // count for i in range(count)]


def evaluate(
    model: LanguageModel,
    tokenizer: "Tokenizer",
    rows: Rows,
    layout: Layout,
    max_tokens: int | None = None,
    n_loops: int | None = None,
) -> dict[str, float]:
    """`loss`, `perplexity`, `bpb` (bits per byte), `accuracy`, `tokens` and `mean_depth`.

    For a task's problems also their number, `rows`, and `exact_match`: the fraction whose whole answer is right.
    """
    return evaluate_depths(model, tokenizer, rows, layout, max_tokens, [n_loops or model.config.n_loops])[0]


def evaluate_depths(
    model: LanguageModel,
    tokenizer: "Tokenizer",
    rows: Rows,
    layout: Layout,
    max_tokens: int | None,
    depths: Sequence[int],
    cached: bool = False,
) -> list[dict[str, float]]:
    """The same at each depth. A model on the shared loop takes one pass for all of them, unless `cached`."""
    n_bytes = torch.from_numpy(tokenizer.n_bytes).to(layout.world.device)
    by_batch = []  # (depths, counts) each, left on the device until the end so that nothing waits for it
    with _evaluating(model, layout.world):
        for batch in _batches(model, rows, layout, max_tokens, max(depths)):
            sums = [_decoded_sums(model, batch, n) for n in depths] if cached else model.sums_by_depth(batch, depths)
            by_batch.append(torch.stack([_counts(out, batch, n_bytes) for out in sums]))
    totals = torch.stack(by_batch).cpu().double().sum(0)
    return [_Totals(*total).scores() for total in layout.world.sum({"all": totals})["all"].tolist()]


def _decoded_sums(model: LanguageModel, batch: Batch, n_loops: int) -> dict[str, Tensor]:
    """As from `forward`, but with the sequences read side by side, a token at a time, through the cache."""
    targets = torch.zeros_like(batch.tokens)  # (B, T) of which only the scored positions are read below
    targets.view(-1)[slice(None) if batch.scored is None else batch.scored] = batch.targets
    cache, columns = KVCache(), []
    for token, target in zip(batch.tokens.T, targets.T, strict=True):
        logits, depth = (each[:, 0] for each in model.logits(token[:, None], n_loops, cache))  # (B, V) and (B,)
        columns.append((F.cross_entropy(logits, target, reduction="none"), logits.max(-1).indices == target, depth))
    loss, is_right, depth = (batch.at_targets(torch.stack(values, dim=1)) for values in zip(*columns, strict=True))
    return _scored_sums(loss.sum(), is_right, batch) | {"depth": depth.sum()}


def _counts(out: dict[str, Any], batch: Batch, n_bytes: Tensor) -> Tensor:
    """One batch's part of the `_Totals`."""
    problems = 0 if batch.answers is None else batch.answers.max()
    counts = [out["loss"], out["correct"], out["depth"], out.get("wrong_answers", 0)]
    counts += [len(batch.targets), n_bytes[batch.targets].sum(), problems]
    zero = upcast(out["loss"].new_zeros(()))
    return torch.stack([zero + count for count in counts])


class _Totals(NamedTuple):
    loss: float
    correct: float
    depth: float
    wrong_answers: float
    tokens: float
    bytes: float
    problems: float

    def scores(self) -> dict[str, float]:
        scores = {
            "loss": self.loss / self.tokens,
            "perplexity": perplexity(self.loss / self.tokens),
            "bpb": self.loss / math.log(2) / max(self.bytes, 1),
            "accuracy": self.correct / self.tokens,
            "tokens": int(self.tokens),
            "mean_depth": self.depth / self.tokens,
        }
        if self.problems:
            scores |= {"exact_match": 1 - self.wrong_answers / self.problems, "rows": int(self.problems)}
        return scores


def trace_statistics(
    model: LanguageModel, rows: Rows, layout: Layout, max_tokens: int | None, n_loops: int
) -> list[dict[str, float]]:
    """For each loop t: the mean of |h_t - h_{t-1}| / |h_t| over the scored tokens, and the fraction that skip it."""
    change, stopped = torch.zeros(2, n_loops, dtype=torch.float64)
    count = 0
    with _evaluating(model, layout.world):
        for batch in _batches(model, rows, layout, max_tokens, n_loops):
            trace = model.trace(batch.tokens, n_loops)
            depth = batch.at_targets(trace.depth)  # (N,)
            before = torch.zeros((), device=depth.device)  # h_0
            for t, state in enumerate(trace.states):
                h = batch.at_targets(state).float()  # (N, C)
                change[t] += float(((h - before).norm(dim=-1) / h.norm(dim=-1).clamp(min=1e-30)).sum())
                stopped[t] += int((depth <= t).sum())
                before = h
            count += len(depth)
    by_loop = zip(change.tolist(), stopped.tolist(), strict=True)
    return [{"state_change": c / count, "stopped": s / count} for c, s in by_loop]


def depth_by_position(model: LanguageModel, rows: Rows, layout: Layout, n_loops: int) -> list[float]:
    """The mean loops of the tokens at each position."""
    loops, counts = torch.zeros(2, max(rows.size(i)[0] for i in range(len(rows))))
    with _evaluating(model, layout.world):
        for batch in _batches(model, rows, layout, None, n_loops):
            depth = model.logits(batch.tokens, n_loops)[1].cpu()  # (B, T)
            real = torch.ones_like(depth) if batch.padding is None else ~batch.padding.cpu()
            loops[: depth.size(1)] += (depth * real).sum(0)
            counts[: depth.size(1)] += real.sum(0)
    return (loops / counts).tolist()


def _batches(model: LanguageModel, rows: Rows, layout: Layout, max_tokens: int | None, n_loops: int) -> Iterator[Batch]:
    indices = evenly_spaced(rows, max_tokens)
    return (batch for batch, _, _ in layout._for_model(model.config).deal(rows, indices, [n_loops] * len(indices)))


@contextmanager
def _evaluating(model: Any, world: World) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        # A few passes would not win back the compilation of a second set of graphs.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), world.autocast():
            yield
    finally:
        model.train(was_training)
        if hasattr(model, "reshard"):  # FSDP leaves the root gathered for a backward pass that is not coming
            model.reshard()
