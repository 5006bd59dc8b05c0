"""Scoring sequences: sums over every target on all ranks, divided once."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.aliases import Model
from support.batch import Batch
from support.data.micro_batches import Sharing, micro_batches
from support.data.sequences import NO_TARGET, Draw, Sequences
from support.data.tokenizer import Tokenizer
from support.errors import joined
from support.hardware import World

Scores = dict[str, float]


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def score(
    model: Model,
    sequences: Sequences,
    tokenizer: Tokenizer,
    world: World,
    micro_batch: int,
    sharing: Sharing = "padded",
    n_loops: int | None = None,
) -> Scores:
    """`loss`, `perplexity`, `bpb` (bits per byte), `accuracy`, `tokens` and `mean_depth`.

    For puzzles also their number, `rows`, and `exact_match`: the fraction whose whole answer is right.
    For a model with `is_done`, also the fractions `done` and `done_but_wrong`. Then its own figures' means.
    """
    n_loops = n_loops or model.config.default_depth()
    batches = batches_of(model, sequences, n_loops, world, micro_batch, sharing)
    with evaluating(model, world):
        [scores] = scores_of(lambda batch: [model(batch)], batches, world, count_bytes(sequences, tokenizer))
        if "exact_match" in scores and not tokenizer.answers_in_place:
            from support.writing import exact_match

            scores["exact_match"] = exact_match(model, sequences, tokenizer, world, micro_batch, n_loops)
    return scores


def batches_of(
    model: Model, sequences: Sequences, depth: int, world: World, micro_batch: int, sharing: Sharing = "padded"
) -> Iterator[Batch]:
    draws = [Draw(sequences, i, depth) for i in range(len(sequences))]
    for batch, _ in micro_batches(draws, micro_batch, model.config, world, sharing):
        world.exit_if_signalled()  # a run has saved before it validates, and may have little time left to push
        yield batch


@contextmanager
def evaluating(model: Model, world: World) -> Iterator[None]:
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


def count_bytes(sequences: Sequences, tokenizer: Tokenizer) -> float:
    """Of the text that the targets stand for."""
    targets = np.concatenate([example.targets for example in sequences])
    return tokenizer.count_bytes(targets[targets != NO_TARGET]) * sequences.bytes_scale


def scores_of(
    run: Callable[[Batch], list[Any]], batches: Iterator[Batch], world: World, n_bytes: float
) -> list[Scores]:
    """`run` gives a batch's Outputs, as of several depths. Each gets its own scores."""
    by_batch = []  # (outputs, counts) each, left on the device until the end so that nothing waits for it
    for batch in batches:
        counts = [_counts(out, batch) for out in run(batch)]
        by_batch.append(torch.stack([torch.stack([*each.values()]) for each in counts]))
    totals = world.sum({"all": torch.stack(by_batch).cpu().double().sum(0)})["all"]
    return [_scores(dict(zip(counts[0], row, strict=True)), n_bytes) for row in totals.tolist()]


def _counts(out: Any, batch: Batch) -> dict[str, Tensor]:
    """One batch's part of what `_scores` is made from."""

    def problems(where: Tensor) -> Any:
        return 0 if batch.answers is None else batch.answers[where].unique().count_nonzero()

    is_right = out.is_right  # (N,)
    counts = {"accuracy": is_right.sum(), "tokens": len(is_right)}
    counts |= {"rows": problems(torch.ones_like(is_right)), "failed": problems(~is_right)}
    if out.last.is_done is not None:
        is_done = batch.for_each_target(out.last.is_done)
        counts |= {"done": is_done.sum(), "done_but_wrong": problems(is_done & ~is_right)}
    zero = torch.zeros_like(out.sums["loss"])
    return {name: zero + count for name, count in joined(counts, out.sums).items()}


def _scores(counts: dict[str, float], n_bytes: float) -> Scores:
    tokens, rows, failed = (counts.pop(name) for name in ("tokens", "rows", "failed"))
    done_but_wrong = counts.pop("done_but_wrong", None)
    means = {name: total / tokens for name, total in counts.items()}
    scores = {
        "loss": means["loss"],
        "perplexity": perplexity(means["loss"]),
        "bpb": counts["loss"] / math.log(2) / max(n_bytes, 1),
        "accuracy": means["accuracy"],
        "tokens": int(tokens),
        "mean_depth": means["mean_depth"],
    }
    if rows:
        scores |= {"exact_match": 1 - failed / rows, "rows": int(rows)}
        means |= {} if done_but_wrong is None else {"done_but_wrong": done_but_wrong / rows}
    return scores | {name: mean for name, mean in means.items() if name not in scores}
