"""What a run says: its plan, the lines of metrics.jsonl and of the terminal, and its summary."""

import json
import math
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from support.aliases import Model
from support.budget import Cost, count_parameters
from support.checkpoint import Progress
from support.data.sequences import ENDLESS, Data
from support.errors import joined, note, say, show
from support.evaluate import Scores, perplexity
from support.files import atomic_write, naming, write_json
from support.folders import COMPLETE, WHERE
from support.hardware import World
from support.parallel import gathered
from support.record import versions
from support.run_folder import writes_to

_SHOWN = {  # what the terminal gets of a row, and how
    "loss": "loss {:.4f}",
    "perplexity": "ppl {:.4g}",
    "lr": "lr {:.2e}",
    "grad_norm": "grad {:.2f}",
    "spectral_radius": "radius {:.3f}",
    "mean_depth": "depth {:.2f}",
    "expert_imbalance": "imbalance {:.2f}",
    "mean_gate": "gate {:.4f}",
    "tokens_per_second": "{:,.0f} tok/s",
    "mfu": "mfu {:.1%}",
    "peak_memory_gb": "{:.2f} GB",
    "val_loss": "val_loss {:.4f}",
    "val_bpb": "val_bpb {:.4f}",
    "val_exact_match": "val_exact_match {:.3f}",
    "base_val_loss": "base model {:.4f}",
}
_NOT_SHOWN = ("step", "tokens", "flops", "train_seconds", "flops_per_second", "expert_load", "layer_gates")
_MOST_ELEMENTS = 8


def own_metrics(row: dict[str, Any]) -> dict[str, float]:
    """The numbers in a row of the log that only its model knows the meaning of. A short list gives each of its own."""
    found = {}
    for key in [key for key in row if key not in (*_SHOWN, *_NOT_SHOWN)]:
        try:
            numbers = np.array(row[key], dtype=float).ravel()  # None becomes NaN
        except (ValueError, TypeError):
            continue
        if len(numbers) == 1:
            found[key] = numbers.item()
        elif len(numbers) <= _MOST_ELEMENTS:
            found |= {f"{key}[{i}]": number for i, number in enumerate(numbers.tolist())}
        else:
            found[f"{key}[mean]"] = numbers.mean().item()
    return found


def describe(
    run: Path, arch: str, model: Model, data: Data, world: World, progress: Progress, left: Cost, carries: bool
) -> None:
    """The plan, before the steps that are `left`."""
    total, without_embeddings, active, trainable = count_parameters(model).values()
    parts = f"{without_embeddings:,} without embeddings, {active:,} active, {trainable:,} train"
    say(f"model   {arch}: {total:,} parameters ({parts})")
    count = "endless" if len(data.train) == ENDLESS else f"{len(data.train):,}"
    epochs = "" if carries or count == "endless" else f"{left.sequences / len(data.train):.3g} epochs, "
    say(f"data    {count} training sequences, {len(data.val):,} to validate, tokenizer {data.tokenizer.name}")
    steps = f"{progress.steps:,} steps" + f", resuming from step {progress.step:,}" * (progress.step > 0)
    say(f"budget  {steps}: {epochs}about {left.tokens:.3g} tokens and {left.flops:.2g} FLOPs")
    say(f"device  {world.size} x {world.name}, {str(world.dtype).removeprefix('torch.')}; writing to {run}")


def of_a_step(figures: dict[str, Any], now: Progress, logged: Progress, world: World) -> dict[str, Any]:
    """The latest step's figures as numbers, with the speed since the last such line."""
    row = {name: _as_numbers(value) for name, value in figures.items()}
    seconds = now.train_seconds - logged.train_seconds
    flops_per_second = (now.flops - logged.flops) / seconds
    speed = {"tokens_per_second": (now.tokens - logged.tokens) / seconds, "flops_per_second": flops_per_second}
    ours = {"perplexity": perplexity(row["loss"]), "lr": now.lr} | speed | world.utilization(flops_per_second)
    return joined(ours, row)


def _as_numbers(value: Any) -> Any:
    """A number or nested lists of them, from those or from tensors and arrays."""
    if isinstance(value, list | tuple):
        return [_as_numbers(item) for item in value]
    return gathered(value).tolist() if hasattr(value, "tolist") else value


def write(run: Path, progress: Progress, figures: dict[str, Any], trackers: Any) -> None:
    row = joined({key: getattr(progress, key) for key in WHERE}, figures)
    with naming(path := writes_to(run) / "metrics.jsonl"), path.open("a") as file:
        file.write(json.dumps({key: _without_nan(value) for key, value in row.items()}) + "\n")
    parts = [f"step {progress.step:>{len(str(progress.steps))}}/{progress.steps}"]
    parts += [form.format(row[key]) for key, form in _SHOWN.items() if key in row]
    parts += [f"{key} {value:.4g}" for key, value in own_metrics(row).items()]
    if "tokens_per_second" in row:
        seconds_left = (progress.steps / progress.step - 1) * progress.tokens / row["tokens_per_second"]
        parts += [f"{row['flops_per_second'] / 1e12:.3g} TFLOP/s", f"{timedelta(seconds=round(seconds_left))} left"]
    show(" | ".join(parts))
    if trackers:
        trackers.log(row)


def _without_nan(value: Any) -> Any:
    """JSON has no spelling for a number that is not finite."""
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def val_figures(scores: Scores, progress: Progress, is_whole: bool) -> dict[str, float]:
    """Of the whole validation split, or of its sample."""
    figures = {f"val_{key}": scores[key] for key in ("loss", "bpb", "exact_match") if key in scores}
    return figures | ({"base_val_loss": base[-1 if is_whole else 0]} if (base := progress.base_val_loss) else {})


def test_figures(scores: Scores, prefix: str = "test") -> dict[str, float]:
    return {
        f"{prefix}_{key}": scores[key] for key in ("loss", "perplexity", "accuracy", "exact_match") if key in scores
    }


def summarize(run: Path, progress: Progress, results: Scores, options: dict[str, Any], params: dict[str, int]) -> None:
    """Write summary.json, and then the mark that the run is complete. Of the `options`, it has those that are set."""
    summary: dict[str, Any] = {key: getattr(progress, key) for key in ("steps", "tokens", "flops", "train_seconds")}
    summary = results | summary | {"skipped_updates": progress.skipped}
    summary |= {key: value for key, value in (options | {"departure": progress.departure}).items() if value}
    write_json(run / "summary.json", summary | params | versions())
    with atomic_write(run / COMPLETE) as scratch:
        scratch.touch()

    shown = ", ".join(f"{key} {value:.4f}" for key, value in results.items() if isinstance(value, float))
    if "test_accuracy" in results and "test_exact_match" not in results:
        shown += " (accuracy is by token; eval.py --generate=True scores whole answers)"
    say(f"finished {run} in {progress.train_seconds:.1f} s of training: {shown}")
    if options["allow_peeking"]:
        note("warning: with allow_peeking=True, these figures may be of a model that has read its targets")
    if progress.skipped:
        note(f"warning: {progress.skipped} of {progress.steps} updates were not finite, and were skipped")
