"""branch_from: a run that goes on from another run's checkpoint, with another budget or schedule."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from support import restore
from support.checkpoint import Progress
from support.errors import note, require
from support.run_files import read_metrics

_SCHEDULE = ("lr", "muon_lr", "min_lr", "schedule", "cooldown", "warmup_steps", "loops_from")
_MAY_DIFFER = (*_SCHEDULE, "eval_tokens", "branch_from")


def _open_parent(name: str, run: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint and its state. Given a run's folder, that is its newest checkpoint."""
    folder = Path(name).expanduser().resolve()
    require(
        not folder.is_relative_to(run.resolve()), f"branch_from={name} lies in out_dir; a branch needs one of its own"
    )
    return (folder, restore.read_state(folder)) if (folder / "state.json").exists() else restore.latest(folder)


def branch(
    name: str,
    run: Path,
    compare: Callable[[Any], dict[str, str]],
    planned: Progress,
    steps_with: Callable[[int], int],
    rate_at: Callable[[int], float],
) -> tuple[Path, Progress]:
    """The parent's checkpoint, and a new branch's progress. `planned` is that of a run with its settings from step 0.

    `steps_with` gives the budget in steps if so many of them are shallow, and `rate_at` that run's learning rates.
    """
    folder, state = _open_parent(name, run)
    was, changes = Progress(**state["progress"]), compare(state)
    others = "; ".join(change for key, change in changes.items() if key not in _MAY_DIFFER)
    require(not others, f"a branch changes only the budget and the schedule of {folder}, but {others}")

    # The looping starts where the parent planned it only if it is too late for the branch's own plan
    shallow_steps = planned.shallow_steps
    if "loops_from" not in changes and was.step > min(was.shallow_steps, shallow_steps):
        would_never_loop = was.shallow_steps >= steps_with(was.shallow_steps)
        shallow_steps = was.step if would_never_loop else was.shallow_steps
    steps = steps_with(shallow_steps)
    require(was.step < steps, f"branch_from is at step {was.step}, so a budget of {steps} steps leaves nothing to do")

    rates = {row["step"]: row["lr"] for row in read_metrics(folder.parent.parent) if "lr" in row} | {was.step: was.lr}
    departure = was.departure
    if min(was.shallow_steps, was.step) != min(planned.shallow_steps, was.step):
        departure = "its parent began to loop at another step"
    elif "muon_lr" in changes or any(rate != rate_at(step - 1) for step, rate in rates.items() if step <= was.step):
        departure = "its parent had other learning rates. They agree under schedule=wsd, with warmup_steps in steps"
    if departure:
        note(f"this branch will not end where a run with its budget would have: {departure}")

    inherited = ("step", "tokens", "flops", "train_seconds", "skipped", "lr", "base_val_loss", "predates")
    own: dict[str, Any] = {"steps": steps, "shallow_steps": shallow_steps, "parent": [was.run_id, was.step]}
    return folder, replace(planned, **{key: getattr(was, key) for key in inherited}, **own, departure=departure)
