"""Where a run's figures go: the terminal, metrics.jsonl, and wandb or trackio if they were asked for."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from support.errors import note, optional, show
from support.evaluate import perplexity
from support.hardware import World
from support.parallel import gathered
from support.runs.checkpoint import Progress

if TYPE_CHECKING:
    from train import Settings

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


def _trackers(s: Settings) -> list[str]:
    wanted = {"wandb": s.wandb_project, "trackio": s.trackio_project or s.trackio_space}
    return [name for name, project in wanted.items() if project]


def check_trackers(s: Settings) -> None:
    for name in _trackers(s):
        optional(name, f"logging to {name}")


def _without_nan(value: Any) -> Any:
    """JSON has no spelling for a number that is not finite."""
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunLog:
    """A tracker continues the same `run_id` after a resume. One that fails is reported and left; training goes on."""

    def __init__(self, s: Settings, options: dict[str, Any], run_id: str) -> None:
        run, project = s.folder, s.trackio_project or "looplab"
        arguments: dict[str, dict[str, Any]] = {
            "wandb": {"project": s.wandb_project, "id": run_id, "name": run.name, "dir": str(run)},
            "trackio": {
                "project": project,
                "name": f"{run.name}-{run_id}",
                "space_id": s.trackio_space,
                "private": True,
            },
        }
        self._runs: dict[str, Any] = {}
        for name in _trackers(s):
            with self._guard(name):
                self._runs[name] = optional(name, name).init(**arguments[name], config=options, resume="allow")

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._runs.pop(name, None)
            note(f"{name} failed, and training goes on without it: {error}")

    def write(self, path: Path, row: dict[str, Any], steps: int) -> None:
        with path.open("a") as file:
            file.write(json.dumps({key: _without_nan(value) for key, value in row.items()}) + "\n")
        parts = [f"step {row['step']:>{len(str(steps))}}/{steps}"]
        parts += [form.format(row[key]) for key, form in _SHOWN.items() if key in row]
        parts += [f"{key} {value:.4g}" for key, value in own_metrics(row).items()]
        if "tokens_per_second" in row:
            seconds_left = (steps / row["step"] - 1) * row["tokens"] / row["tokens_per_second"]
            parts += [f"{row['flops_per_second'] / 1e12:.3g} TFLOP/s", f"{timedelta(seconds=round(seconds_left))} left"]
        show(" | ".join(parts))
        scalars = {key: value for key, value in row.items() if key != "step" and not isinstance(value, list)}
        for name in list(self._runs):
            with self._guard(name):
                self._runs[name].log(scalars, step=row["step"])

    def close(self) -> None:
        for name in list(self._runs):
            with self._guard(name):
                self._runs[name].finish()


class Clock:
    """Times the steps, without the evaluations and the saves between them."""

    def __init__(self, progress: Progress, world: World) -> None:
        self._progress, self._world = progress, world
        self._logged, self._since = replace(progress), time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._world.synchronize()
        self._progress.train_seconds += time.perf_counter() - self._since
        yield
        self._since = time.perf_counter()

    def figures(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """A line of the log: the latest step's metrics as numbers, with the speed since the last such line."""
        now, before, self._logged = self._progress, self._logged, replace(self._progress)
        seconds = now.train_seconds - before.train_seconds
        row = {key: _as_numbers(value) for key, value in metrics.items()}
        if now.step == 1 and math.isfinite(row["loss"]):
            now.first_loss = row["loss"]
        row |= {"perplexity": perplexity(row["loss"]), "lr": now.lr, "peak_memory_gb": self._world.peak_memory()}
        row["tokens_per_second"] = (now.tokens - before.tokens) / seconds
        row["flops_per_second"] = (now.flops - before.flops) / seconds
        if self._world.peak_flops:
            row["mfu"] = row["flops_per_second"] / self._world.peak_flops
        return row


def _as_numbers(value: Any) -> Any:
    """A number or nested lists of them, from those or from tensors and arrays."""
    if isinstance(value, list | tuple):
        return [_as_numbers(item) for item in value]
    return gathered(value).tolist() if hasattr(value, "tolist") else value
