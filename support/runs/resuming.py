"""Whether a checkpoint belongs to this experiment: the run's own, to resume, or another run's, to branch from."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.errors import UserError, note
from support.files import digest
from support.runs import checkpoint, legacy
from support.runs.checks import BUDGETS
from support.runs.job import Job

_MAY_CHANGE = {  # on resuming. The data, the tokenizer and the model are compared by what they are, not by name
    *BUDGETS,
    "earlier_budgets",
    *("device", "dtype", "compile", "parallel", "gradient_checkpointing", "micro_batch", "packing"),
    *("max_memory_gb", "ranks"),
    *("out_dir", "overwrite", "dry_run", "log_interval", "eval_interval", "save_interval", "keep_last", "keep_steps"),
    *("wandb_project", "trackio_project", "trackio_space", "hub_model_id"),
    *("val_data", "data_dir", "shard_tokens", "encoding", "lora_targets", "chat_template"),
}
_SCHEDULE = ("lr", "muon_lr", "min_lr", "schedule", "cooldown", "warmup_steps")
MAY_DIFFER = (*_SCHEDULE, "loops_from", "eval_tokens", "branch_from")  # between a branch and its parent
_WAYS_OUT = "Choose another --out_dir (with --init_from={} to start from its weights), or pass --overwrite=True"
_State = dict[str, Any]  # of a checkpoint


@dataclasses.dataclass
class _Experiment:
    settings: Any
    job: Job
    folder: Path
    shallow_steps: int  # as a run from the start would plan them
    steps_with: Callable[[int], int]  # the budget in steps, given the number of shallow ones

    def identity(self) -> dict[str, Any]:
        """All that decides what the run learns."""
        job = self.job
        settings = {key: value for key, value in dataclasses.asdict(self.settings).items() if key not in _MAY_CHANGE}
        model = {key: value for key, value in dataclasses.asdict(job.model.config).items() if key != "published"}
        found: dict[str, Any] = {"arch": job.arch, "data": job.fingerprint, "tokenizer": job.tokenizer.fingerprint}
        if parent := self.settings.branch_from:  # however it is spelled, and wherever both have been moved
            found["branch_from"] = os.path.relpath(Path(parent).expanduser().resolve(), self.folder.resolve())
        if job.lora:
            found |= {"lora_targets": digest(job.lora.modules), "lora_draws_depths": job.lora_draws_depths}
        return settings | model | found | {"init_from": job.base and job.base.origin["revision"]}

    def steps_after(self, state: _State) -> int:
        """The budget of a run that continues from this checkpoint. Its shallow steps stay as first planned."""
        return self.steps_with(state["progress"]["shallow_steps"])

    def differences(self, state: _State) -> list[str]:
        state = legacy._with_defaults(state, self.settings, self.job.arch)
        return differences(state, self._identity_for(state), self.steps_after(state))

    def _identity_after(self, state: _State) -> dict[str, Any]:
        return self.identity() | legacy._kept_defaults(state, self.job._flags)

    def keep_defaults(self, state: _State) -> None:
        config = self.job.model.config
        for key, value in legacy._kept_defaults(state, self.job._flags).items():
            if getattr(config, key) != value:
                note(f"this run began before the option {key} existed, so it keeps {key}={value}")
                setattr(config, key, value)
                self.job.model_keys[key] = value

    def _identity_for(self, own: _State) -> dict[str, Any]:
        """To compare with its own checkpoint. A branch or its parent may have been moved since."""
        identity, was = self._identity_after(own), own["experiment"]["branch_from"]
        is_elsewhere = was and identity["branch_from"] not in (None, was)
        if is_elsewhere and _may_be_its_parent(self.settings.branch_from, own):
            identity["branch_from"] = was
        return identity

    def starting_point(self, overwrite: bool, checks_data: bool = True) -> tuple[Path, _State] | None:
        """The run's newest checkpoint, or else the one to branch from."""
        name = self.settings.branch_from
        if name and Path(name).expanduser().resolve().is_relative_to(self.folder.resolve()):
            raise UserError(f"branch_from={name} lies in out_dir; a branch needs an out_dir of its own")
        own = None if overwrite else checkpoint.latest(self.folder)
        if not (own or name):
            return None
        folder, state = own or open_parent(name)
        state = legacy._with_defaults(state, self.settings, self.job.arch)
        identity = self._identity_for(state) if own else self._identity_after(state)
        if not checks_data:  # a dry run has not fetched it
            del identity["data"], identity["tokenizer"]
        if own:
            check_same(self.folder, state, identity, self.steps_after(state), self.job.report)
            return folder, state
        fixed = {key: value for key, value in identity.items() if key not in MAY_DIFFER}
        if changes := differences(state, fixed, state["progress"]["steps"]):
            raise UserError(f"a branch changes only the budget and the schedule of {name}, but {'; '.join(changes)}")
        step, steps = state["progress"]["step"], self.steps_after(self.as_branched(state))
        if step >= steps:
            raise UserError(f"branch_from={name} is at step {step}, so a budget of {steps} steps leaves nothing to do")
        return folder, state

    def as_branched(self, parent: _State) -> _State:
        """The parent's state, without what a branch does not inherit: its best checkpoint, its trackers' id, ..."""
        not_inherited = ["best_step", "best_loss", "run_id", "owes_evaluation", "kept_steps"]
        progress = {key: value for key, value in parent["progress"].items() if key not in not_inherited}
        if not keeps_shallow_steps(self.settings, parent, self.shallow_steps):
            progress["shallow_steps"] = self.shallow_steps
        elif progress["shallow_steps"] >= self.steps_with(progress["shallow_steps"]):
            progress["shallow_steps"] = progress["step"]  # by its parent's plan it would never loop, so it starts now
        progress["parent"] = [parent["progress"]["run_id"], progress["step"]]
        return parent | {"progress": progress}


def differences(state: dict[str, Any], experiment: dict[str, Any], steps: int) -> list[str]:
    """How a checkpoint's experiment differs from this one. A larger budget is no difference."""
    was, now = json.loads(json.dumps([state["experiment"], experiment], default=str))  # tuples become lists
    changes = []
    for key in now:
        if key in ("data", "init_from") and not legacy.same_content(was.get(key), now[key]):
            changes.append(f"{'the data' if key == 'data' else 'the model of init_from'} has changed")
        elif key not in ("data", "init_from") and was.get(key) != now[key]:
            changes.append(f"{key} was {was.get(key)} and is now {now[key]}")
    if steps < (planned := state["progress"]["steps"]) and not changes:
        changes.append(f"the budget (max_steps, epochs or max_flops) was {planned} steps and is now {steps}")
    return changes


def check_same(run: Path, state: dict[str, Any], experiment: dict[str, Any], steps: int, report: str = "") -> None:
    """`report` is the one on the data, as it has just been read."""
    if changes := differences(state, experiment, steps):
        why = legacy._why_the_data_may_differ(state, changes, report)
        raise UserError(f"{run} holds another experiment: {'; '.join(changes)}. {_WAYS_OUT.format(run)}{why}")


def open_parent(name: str) -> tuple[Path, dict[str, Any]]:
    """The checkpoint and its state. Given a run's folder, that is its newest checkpoint."""
    folder = Path(name).expanduser()
    if (folder / "state.json").exists():
        return folder, checkpoint.read_state(folder)
    if newest := checkpoint.latest(folder):
        return newest
    others = ", ".join(f"step_{step:06d}" for step in checkpoint.steps_in(folder.parent.parent))
    hint = f"; that run has {others}, and keep_steps would have kept others" if others else ""
    raise UserError(f"branch_from={name} is no checkpoint, nor a run that has one{hint}")


def _may_be_its_parent(name: str, branch: _State) -> bool:
    """A parent that is gone can't be checked, and the branch no longer needs it."""
    try:
        folder, parent = open_parent(name)
    except UserError:
        return True
    if not (recorded := branch["progress"].get("parent")):
        return legacy._is_named_alike(branch["experiment"]["branch_from"], Path(name).expanduser().resolve())
    names_a_step = folder == Path(name).expanduser()  # a run's newest checkpoint may be a later one by now
    run_id, step = recorded
    return parent["progress"]["run_id"] == run_id and (parent["progress"]["step"] == step or not names_a_step)


def keeps_shallow_steps(s: Any, parent: dict[str, Any], own: int) -> bool:
    """Whether the looping starts where the parent planned it, since it is too late for the branch's own plan."""
    parent = legacy._upgraded(parent)
    was = parent["progress"]
    same_key = parent["experiment"]["loops_from"] == s.loops_from
    return same_key and was["step"] > min(was["shallow_steps"], own)


def departure(
    s: Any, parent: dict[str, Any], steps: int, shallow_steps: int, learning_rate: Callable[[Any, int, int], float]
) -> str:
    """How the parent's steps differ from those of a new run with the branch's settings. Empty if they don't."""
    parent = legacy._upgraded(parent)
    was = parent["progress"]
    if was["departure"]:
        return f"its parent is a branch too, and {was['departure']}"
    if min(was["shallow_steps"], was["step"]) != min(shallow_steps, was["step"]):
        began = was["shallow_steps"] if was["shallow_steps"] < steps else was["step"]
        return f"that run would have begun to loop after step {shallow_steps}, and not {began}"
    schedule = {key: parent["experiment"][key] for key in _SCHEDULE}
    theirs = dataclasses.replace(s, **schedule, earlier_budgets=tuple(parent["earlier_budgets"]))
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
        return f"since warmup_steps={s.warmup_steps:g} is a fraction of each budget; give it in steps"
    if s.schedule != "wsd":
        return f"since schedule={s.schedule} cools from the start; wsd does not"
    return "where one of the two had begun to cool down"
