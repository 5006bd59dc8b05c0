"""branch_from: a new run that carries on from another's checkpoint, under a budget and a schedule of its own."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.errors import UserError
from support.runs import checkpoint

_SCHEDULE = ("lr", "muon_lr", "min_lr", "schedule", "cooldown", "warmup_steps")
MAY_DIFFER = (*_SCHEDULE, "loops_from", "eval_tokens", "branch_from")  # between a branch and its parent


def open_parent(name: str) -> tuple[Path, dict[str, Any]]:
    """The checkpoint and its state. A run's folder stands for its newest."""
    folder = Path(name).expanduser()
    if (folder / "state.json").exists():
        return folder, checkpoint.read_state(folder)
    if newest := checkpoint.latest(folder):
        return newest
    others = ", ".join(f"step_{step:06d}" for step in checkpoint.steps_in(folder.parent.parent))
    hint = f"; that run has {others}, and keep_steps would have kept others" if others else ""
    raise UserError(f"branch_from={name} is no checkpoint, nor a run that has one{hint}")


def keeps_shallow_steps(s: Any, parent: dict[str, Any], own: int) -> bool:
    """Whether the looping starts where the parent planned it, since it is too late for the branch's own plan."""
    was = parent["progress"]
    same_key = parent["experiment"]["loops_from"] == s.loops_from
    return same_key and was["step"] > min(was.get("shallow_steps", 0), own)


def departure(
    s: Any, parent: dict[str, Any], steps: int, shallow_steps: int, learning_rate: Callable[[Any, int, int], float]
) -> str:
    """How the parent's steps differ from those of a new run with the branch's settings. Empty if they don't."""
    was = parent["progress"]
    if was.get("departure"):
        return f"its parent is a branch too, and {was['departure']}"
    if min(was.get("shallow_steps", 0), was["step"]) != min(shallow_steps, was["step"]):
        return f"that run would have begun to loop after step {shallow_steps}, and not {was['shallow_steps']}"
    schedule = {key: parent["experiment"][key] for key in _SCHEDULE}
    theirs = dataclasses.replace(s, **schedule, earlier_budgets=tuple(parent.get("earlier_budgets", ())))
    if s.optimizer == "muon" and theirs.muon_lr != s.muon_lr:
        return "the steps so far had another muon_lr"
    for step in range(was["step"]):
        if learning_rate(theirs, step, was["steps"]) != learning_rate(s, step, steps):
            return f"the learning rates differ from step {step + 1} on, {_cause(s, theirs, step, steps, was['steps'])}"
    return ""


def _cause(s: Any, theirs: Any, step: int, steps: int, their_steps: int) -> str:
    if changed := [key for key in _SCHEDULE if getattr(s, key) != getattr(theirs, key) and key != "cooldown"]:
        return f"since {changed[0]} was changed"
    if step < s.warmup_steps * max(steps, their_steps) and s.warmup_steps < 1:
        return f"since warmup_steps={s.warmup_steps:g} is a share of each budget; give it in steps"
    if s.schedule != "wsd":
        return f"since schedule={s.schedule} cools from the start; wsd does not"
    return "where one of the two had begun to cool down"
