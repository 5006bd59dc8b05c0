"""Logging to wandb and trackio. One that fails is reported and left, and training goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support.errors import note, optional
from support.paths import shareable_options


def wanted(options: dict[str, Any]) -> dict[str, Any]:
    """The packages that a run's options ask for, by name."""
    projects = {"wandb": options["wandb_project"], "trackio": options["trackio_project"] or options["trackio_space"]}
    return {name: optional(name, f"logging to {name}") for name, project in projects.items() if project}


class Trackers:
    """Each continues the same `run_id` after a resume."""

    def __init__(self, run: Path, options: dict[str, Any], run_id: str) -> None:
        project, space = options["trackio_project"] or "looplab", options["trackio_space"]
        arguments: dict[str, dict[str, Any]] = {
            "wandb": {"project": options["wandb_project"], "id": run_id, "name": run.name, "dir": str(run)},
            "trackio": {"project": project, "name": f"{run.name}-{run_id}", "space_id": space, "private": True},
        }
        self._runs: dict[str, Any] = {}
        for name, package in wanted(options).items():
            with self._guard(name):
                self._runs[name] = package.init(**arguments[name], config=shareable_options(options), resume="allow")

    def log(self, row: dict[str, Any]) -> None:
        scalars = {key: value for key, value in row.items() if key != "step" and not isinstance(value, list)}
        for name in list(self._runs):
            with self._guard(name):
                self._runs[name].log(scalars, step=row["step"])

    def close(self) -> None:
        for name in list(self._runs):
            with self._guard(name):
                self._runs[name].finish()

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._runs.pop(name, None)
            note(f"{name} failed, and training goes on without it: {error}")
