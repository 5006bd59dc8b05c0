"""A run's folder: its lock, whether it may be resumed, and which checkpoints it keeps."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from support.errors import UserError
from support.files import atomic_write, read_json, remove, write_json
from support.runs import checkpoint

COMPLETE = "TRAINING_COMPLETE"
_PINNED = "PINNED"
_RESULTS = [COMPLETE, "summary.json", "depths.json", "trace.json", "grid.json"]
_WAYS_OUT = "Choose another --out_dir (with --init_from={} to start from its weights), or pass --overwrite=True"


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """The system holds the lock, so it dies with its process."""
    run.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run / ".lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        raise UserError(f"another run is using {run}; choose another --out_dir") from None
    try:
        yield
    finally:
        lock.release()


def claim(run: Path, overwrite: bool) -> None:
    """Refuse a folder that is something else's. With `overwrite`, remove what a run wrote there, and nothing else."""
    if (run / "config.json").exists() and "out_dir" not in read_json(run / "config.json"):
        raise UserError(f"out_dir={run} has a config.json that is not a run's; choose another folder")
    if not (run / "config.json").exists() and not checkpoint.steps_in(run):
        for name in [*_RESULTS, "metrics.jsonl", "adapter"]:
            if (run / name).exists():
                raise UserError(f"out_dir={run} has a {name} that is not a run's; choose another folder")
    if overwrite:
        for name in _RESULTS:
            remove(run / name)
        for step in checkpoint.steps_in(run):
            remove(checkpoint.folder_of(run, step))
        for name in ("adapter", "metrics.jsonl", "config.json"):
            remove(run / name)


def check_same(run: Path, state: dict[str, Any], experiment: dict[str, Any], steps: int) -> None:
    """Only a larger budget may differ."""
    was, now = json.loads(json.dumps([state["experiment"], experiment], default=str))  # tuples become lists
    changed = [key for key in now if was.get(key) != now[key]]
    changes = [
        "the data has changed" if key == "data" else f"{key} was {was.get(key)} and is now {now[key]}"
        for key in changed
    ]
    if steps < state["progress"]["steps"] and not changes:
        changes.append(
            f"the budget (max_steps, epochs or max_flops) was {state['progress']['steps']} steps and is now {steps}"
        )
    if changes:
        raise UserError(f"{run} holds another experiment: {'; '.join(changes)}. {_WAYS_OUT.format(run)}")


def begin(run: Path, config: dict[str, Any], step: int) -> None:
    """Make the folder say what it said at `step`."""
    for name in _RESULTS:
        remove(run / name)
    write_json(run / "config.json", config)
    for path in (run / "checkpoints").glob(".*.partial"):
        remove(path)
    for later in checkpoint.steps_in(run):
        if later > step:  # so it was found damaged; it is set aside, not deleted
            folder = checkpoint.folder_of(run, later)
            remove(folder.with_suffix(".damaged"))
            folder.rename(folder.with_suffix(".damaged"))
    kept = [row for row in read_metrics(run) if row["step"] <= step] if step else []
    with atomic_write(run / "metrics.jsonl") as scratch:
        scratch.write_text("".join(json.dumps(row) + "\n" for row in kept))


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl; a kill may have torn the last one."""
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.endswith("\n") and line.strip()]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def prune(run: Path, keep_last: int, save_interval: int, best_step: int | None) -> None:
    """Keep the best and the last `keep_last`. A save between the regular ones counts only while newest."""
    *older, newest = checkpoint.steps_in(run)
    regular = [step for step in older if step % save_interval == 0]
    for step in set(older) - {best_step, *[*(regular or older[-1:]), newest][-keep_last:]}:
        if not (checkpoint.folder_of(run, step) / _PINNED).exists():
            remove(checkpoint.folder_of(run, step))


def pin(base: Path) -> None:
    """Keep a checkpoint from being pruned, because a fine-tune refers to it."""
    if (base / "state.json").exists():
        with suppress(OSError):  # a folder that can't be written to is not being pruned either
            (base / _PINNED).touch()


def finish(run: Path, summary: dict[str, Any]) -> None:
    write_json(run / "summary.json", summary)
    with atomic_write(run / COMPLETE) as scratch:
        scratch.touch()
