"""Where a run's figures go: the terminal, metrics.jsonl, and wandb or trackio if they were asked for."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from support.errors import note, optional, show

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


def _trackers(settings: Any) -> list[str]:
    wanted = {"wandb": settings.wandb_project, "trackio": settings.trackio_project or settings.trackio_space}
    return [name for name, project in wanted.items() if project]


def check_trackers(settings: Any) -> None:
    for name in _trackers(settings):
        optional(name, f"logging to {name}")


def _without_nan(value: Any) -> Any:
    """JSON has no spelling for a number that is not finite."""
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunLog:
    """A tracker continues the same `run_id` after a resume. One that fails is reported and left; training goes on."""

    def __init__(self, run: Path, settings: Any, config: dict[str, Any], run_id: str, steps: int) -> None:
        self.folder, self._steps = run, steps
        self._runs: dict[str, Any] = {}
        project, space = settings.trackio_project or "looplab", settings.trackio_space
        options: dict[str, dict[str, Any]] = {
            "wandb": {"project": settings.wandb_project, "id": run_id, "name": run.name, "dir": str(run)},
            "trackio": {"project": project, "name": f"{run.name}-{run_id}", "space_id": space, "private": True},
        }
        for name in _trackers(settings):
            with self._guard(name):
                self._runs[name] = optional(name, name).init(**options[name], config=config, resume="allow")

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._runs.pop(name, None)
            note(f"{name} failed, and training goes on without it: {error}")

    def write(self, row: dict[str, Any], seconds_left: float | None = None) -> None:
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({key: _without_nan(value) for key, value in row.items()}) + "\n")
        parts = [f"step {row['step']:>{len(str(self._steps))}}/{self._steps}"]
        parts += [form.format(row[key]) for key, form in _SHOWN.items() if key in row]
        parts += [f"{key} {value:.4g}" for key, value in own_metrics(row).items()]
        if seconds_left is not None:
            parts += [f"{row['flops_per_second'] / 1e12:.3g} TFLOP/s", f"{timedelta(seconds=round(seconds_left))} left"]
        show(" | ".join(parts))
        scalars = {key: value for key, value in row.items() if key != "step" and not isinstance(value, list)}
        for name in list(self._runs):
            with self._guard(name):
                self._runs[name].log(scalars, step=row["step"])

    def sync(self) -> None:
        """Before a checkpoint: the lines that lead up to it must be on the disk too."""
        with (self.folder / "metrics.jsonl").open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        for name in list(self._runs):
            with self._guard(name):
                self._runs[name].finish()
