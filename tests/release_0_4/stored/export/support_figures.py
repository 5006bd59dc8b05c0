"""The names that a model may give to its own figures, which share a row of the log with the trainer's."""

from typing import Any

from .support_errors import require

LOGGED = {"step", "tokens", "flops", "lr", "loss", "perplexity", "grad_norm", "mean_depth", "val_loss", "train_seconds"}
SUMMED = LOGGED | {"depth", "accuracy", "rows", "done", "objective", "tally"}  # beside the objective's figures


def checked_figures(figures: dict[str, Any] | None, taken: set[str] = LOGGED) -> dict[str, Any]:
    require(isinstance(figures, dict | None), "a model's figures must be a dict, from their names to their values")
    clashes = ", ".join(sorted(taken.intersection(figures or {})))
    require(not clashes, f"a model's figures need other names than the trainer's: {clashes}")
    return figures or {}
