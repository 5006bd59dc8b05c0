"""Scoring rows: sums over every target on all ranks, divided once."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from model import LanguageModel
from support.batches import Layout, Rows

if TYPE_CHECKING:
    from support.data.tokenizer import Tokenizer


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def evenly_spaced(rows: Rows, max_tokens: int | None) -> Sequence[int]:
    """Fixed rows, evenly spaced, with about `max_tokens` inputs in all."""
    n = len(rows)
    typical = max(sum(rows.size(i * n // 16)[0] for i in range(16)) // 16, 1)
    count = min(n, math.ceil(max_tokens / typical)) if max_tokens else n
    return range(n) if count == n else [i * n // count for i in range(count)]


@torch.no_grad()
def evaluate(
    model: LanguageModel,
    tokenizer: "Tokenizer",
    rows: Rows,
    layout: Layout,
    max_tokens: int | None = None,
    n_loops: int | None = None,
) -> dict[str, float]:
    """`loss`, `perplexity`, `bpb` (bits per byte), `accuracy`, `tokens` and `mean_depth`."""
    world, indices, was_training = layout.world, evenly_spaced(rows, max_tokens), model.training
    n_bytes = torch.from_numpy(tokenizer.n_bytes).to(world.device)
    parts = []
    model.eval()
    # A few passes would not win back the compilation of a second set of graphs.
    with torch.compiler.set_stance("force_eager"), world.autocast():
        for batch, _, _ in layout.deal(rows, indices, [n_loops or model.config.n_loops] * len(indices)):
            out = model(batch)
            counts = [out["loss"], out["correct"], out["depth"], n_bytes[batch.targets].sum(), len(batch.targets)]
            parts.append([float(count) for count in counts])
    model.train(was_training)
    sharded: Any = model
    if hasattr(sharded, "reshard"):  # FSDP leaves the root gathered for a backward pass that is not coming
        sharded.reshard()
    sums = world.sum({"all": torch.tensor(parts, dtype=torch.float64).sum(0)})["all"]
    loss, correct, depth, total_bytes, tokens = sums.tolist()
    return {
        "loss": loss / tokens,
        "perplexity": perplexity(loss / tokens),
        "bpb": loss / math.log(2) / max(total_bytes, 1),
        "accuracy": correct / tokens,
        "tokens": int(tokens),
        "mean_depth": depth / tokens,
    }


spread = evenly_spaced  # its name in release 0.1
