"""Where a run starts: at step 0, at its own newest checkpoint, or as a branch at another run's."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from configurator import keys
from support import archs, paths
from support.errors import UserError, note, require
from support.experiment import BUDGETS, Experiment
from support.files import digest
from support.plan import Plan
from support.runs import checkpoint, code
from support.runs.checkpoint import Progress
from support.upgrade import same_content

if TYPE_CHECKING:
    from train import Settings

_MAY_CHANGE = {  # on resuming. The data, the tokenizer and the model are compared by what they are, not by name
    *BUDGETS,
    "earlier_budgets",
    *("device", "dtype", "compile", "parallel", "gradient_checkpointing", "micro_batch", "packing"),
    *("max_memory_gb", "ranks"),
    *("out_dir", "overwrite", "dry_run", "log_interval", "eval_interval", "save_interval", "keep_last", "keep_steps"),
    *("wandb_project", "trackio_project", "trackio_space", "hub_model_id"),
    *("val_data", "data_dir", "shard_tokens", "encoding", "lora_targets", "chat_template"),
    *("chat_template_kwargs", "allow_overlap"),
}
_SCHEDULE = ("lr", "muon_lr", "min_lr", "schedule", "cooldown", "warmup_steps")
_MAY_DIFFER = (*_SCHEDULE, "loops_from", "eval_tokens", "branch_from")  # between a branch and its parent
_NOT_INHERITED = ("best_step", "best_loss", "run_id", "owes_evaluation", "kept_steps")  # by a branch
_State = dict[str, Any]  # of a checkpoint


@dataclass(frozen=True)
class Start:
    progress: Progress
    earlier_budgets: tuple[int, ...] = ()
    checkpoint: Path | None = None  # its own, or on its first start a branch's parent
    is_a_new_branch: bool = False
    model_options: dict[str, Any] = field(default_factory=dict)  # that it began with, before its config file moved on

    def applied_to(self, plan: Plan) -> Plan:
        experiment = plan.experiment.with_model_options(self.model_options)
        experiment = replace(experiment, s=replace(experiment.s, earlier_budgets=self.earlier_budgets))
        return replace(plan, experiment=experiment, shallow_steps=self.progress.shallow_steps)


def find_start(plan: Plan, overwrite: bool) -> Start:
    """Refuses a checkpoint of another experiment. It reads, and changes no folder."""
    s = plan.s
    if s.branch_from:
        is_inside = _resolved(s.branch_from).is_relative_to(s.folder.resolve())
        require(not is_inside, f"branch_from={s.branch_from} lies in out_dir; a branch needs an out_dir of its own")
    own = None if overwrite else checkpoint.latest(s.folder)
    if not (own or s.branch_from):
        return Start(Progress(plan.steps, plan.shallow_steps), s.earlier_budgets)

    folder, state = own or _open_parent(str(s.branch_from))
    start = _resume(plan, state) if own else _branch(plan, state)
    code.note_if_edited(state["source"], plan.experiment.model, "this run's last checkpoint")
    kept = _kept_options(plan.experiment, state)
    for key, value in kept.items():
        if getattr(plan.experiment.model.config, key) != value:
            note(f"this run began before the option {key} existed, so it keeps {key}={value}")
    return replace(start, checkpoint=folder, model_options=kept)


def _resume(plan: Plan, state: _State) -> Start:
    if changes := differences(plan, state):
        has_just_come = state["earlier_rules"] and not plan.s.earlier_rules
        require(not has_just_come, "this run is of an earlier release. Now that it is here, run the same command again")
        run, caveat = plan.s.folder, state.get("if_the_data_differs") if "the data has changed" in changes else ""
        raise UserError(
            f"{run} holds another experiment: {'; '.join(changes)}. Choose another --out_dir (with --init_from={run} "
            f"to start from its weights), or pass --overwrite=True\n{caveat or ''}".strip()
        )
    was = Progress(**state["progress"])
    steps = _steps_with(plan, was.shallow_steps)
    extension = (was.step, was.steps) if was.steps < steps else ()
    return Start(replace(was, steps=steps), (*state["earlier_budgets"], *extension))


def _branch(plan: Plan, parent: _State) -> Start:
    name, was = plan.s.branch_from, Progress(**parent["progress"])
    changes = "; ".join(_changes(plan.experiment, parent, but=_MAY_DIFFER))
    require(not changes, f"a branch changes only the budget and the schedule of {name}, but {changes}")

    # The looping starts where the parent planned it only if it is too late for the branch's own plan
    shallow_steps = plan.shallow_steps
    if parent["experiment"].get("loops_from", 0) == plan.s.loops_from and was.step > min(
        was.shallow_steps, shallow_steps
    ):
        would_never_loop = was.shallow_steps >= _steps_with(plan, was.shallow_steps)
        shallow_steps = was.step if would_never_loop else was.shallow_steps
    steps = _steps_with(plan, shallow_steps)
    require(
        was.step < steps, f"branch_from={name} is at step {was.step}, so a budget of {steps} steps leaves nothing to do"
    )

    if departure := _departure(plan, parent):
        note(f"this branch will not end where a run with its budget would have: {departure}")
    inherited = {key: value for key, value in parent["progress"].items() if key not in _NOT_INHERITED}
    own: dict[str, Any] = {
        "steps": steps,
        "shallow_steps": shallow_steps,
        "parent": [was.run_id, was.step],
        "departure": departure,
    }
    return Start(Progress(**inherited | own), is_a_new_branch=True)


def _steps_with(plan: Plan, shallow_steps: int) -> int:
    return replace(plan, shallow_steps=shallow_steps).steps


# Whether a checkpoint is of this experiment


def identity(experiment: Experiment) -> dict[str, Any]:
    """All that decides what the run learns, as a checkpoint records it."""
    s, data, base = experiment.s, experiment.data, experiment.base
    found = {key: getattr(s, key) for key in keys(type(s)) if key not in _MAY_CHANGE} | asdict(experiment.model.config)
    found |= {"arch": experiment.arch, "init_from": base and base.origin["revision"]}
    found |= {"data": data.fingerprint, "tokenizer": data.tokenizer.fingerprint}
    found["branch_from"] = s.branch_from and paths.shareable(str(_resolved(s.branch_from)))
    if experiment.lora:
        found |= {"lora_targets": digest(experiment.lora.modules), "lora_draws_depths": experiment.draws_depths}
    del found["published"]
    return found


def differences(plan: Plan, state: _State) -> list[str]:
    """How a checkpoint of this run differs from what is now asked for. A larger budget is no difference."""
    was = Progress(**state["progress"])
    changes = _changes(plan.experiment, state, but=["branch_from"])
    parent, named = state["experiment"].get("branch_from"), plan.s.branch_from
    if (parent or named) and not (parent and named and _may_be_its_parent(named, state)):
        changes.append(f"branch_from was {parent} and is now {named}")
    if not changes and (steps := _steps_with(plan, was.shallow_steps)) < was.steps:
        return [f"the budget (max_steps, epochs or max_flops) was {was.steps} steps and is now {steps}"]
    return changes


def differences_of_a_copy(plan: Plan, state: _State) -> list[str]:
    """Of a run on the Hub. The data of an earlier release's can be compared only once that run is here."""
    return differences(plan, state) if state["earlier_rules"] == plan.s.earlier_rules else []


def _changes(experiment: Experiment, state: _State, but: Collection[str]) -> list[str]:
    wanted = identity(experiment) | _kept_options(experiment, state)
    if not experiment.data.fingerprint:  # a dry run has not fetched it
        del wanted["data"], wanted["tokenizer"]
    was, now = json.loads(json.dumps([_recorded(experiment, state), wanted], default=str))  # tuples become lists
    changes = []
    for key in now:
        if content := {"data": "the data", "init_from": "the model of init_from"}.get(key):
            changes += [] if same_content(was.get(key), now[key]) else [f"{content} has changed"]
        elif key not in but and was.get(key) != now[key]:
            changes.append(f"{key} was {was.get(key)} and is now {now[key]}")
    return changes


def _recorded(experiment: Experiment, state: _State) -> dict[str, Any]:
    """A checkpoint from before an option existed was made with that option's default."""
    defaults = {each.name: each.default for each in dataclasses.fields(experiment.s)}
    if state["arch"] == experiment.arch:  # built, since a default may stand for a value that other options decide
        defaults |= asdict(archs.config_from(type(experiment.model.config), state["model"]))
    return defaults | state["experiment"]


def _kept_options(experiment: Experiment, state: _State) -> dict[str, Any]:
    """A run that began before its config file set an option goes on as it was. A flag gets no such leniency."""
    return {key: _recorded(experiment, state).get(key) for key in set(state["progress"]["predates"]) - experiment.flags}


# Branches


def _resolved(name: str) -> Path:
    return Path(name).expanduser().resolve()


def _open_parent(name: str) -> tuple[Path, _State]:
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
    """Either may have been moved. A parent that is gone can't be checked, and the branch no longer needs it."""
    try:
        folder, parent = _open_parent(name)
    except UserError:
        return True
    if not branch["progress"].get("parent"):  # it knows its parent only by the path
        return str(_resolved(name)).endswith(branch["experiment"]["branch_from"].lstrip("./"))
    run_id, step = branch["progress"]["parent"]
    names_a_step = folder == Path(name).expanduser()  # a run's newest checkpoint may be a later one by now
    return parent["progress"]["run_id"] == run_id and (parent["progress"]["step"] == step or not names_a_step)


def _departure(plan: Plan, parent: _State) -> str:
    """How the parent's steps differ from those of a new run with the branch's settings. Empty if they don't."""
    s, was = replace(plan.s, earlier_budgets=()), Progress(**parent["progress"])
    if was.departure:
        return f"its parent is a branch too, and {was.departure}"
    if min(was.shallow_steps, was.step) != min(plan.shallow_steps, was.step):
        began = was.shallow_steps if was.shallow_steps < plan.steps else was.step
        return f"that run would have begun to loop after step {plan.shallow_steps}, and not {began}"
    recorded = _recorded(plan.experiment, parent)
    theirs = replace(s, **{key: recorded[key] for key in _SCHEDULE}, earlier_budgets=tuple(parent["earlier_budgets"]))
    if s.optimizer == "muon" and theirs.muon_lr != s.muon_lr:
        return "the steps so far had another muon_lr"
    for step in range(was.step):
        if plan.schedule(theirs, step, was.steps) != plan.schedule(s, step, plan.steps):
            cause = _cause(s, theirs, step, max(plan.steps, was.steps))
            return f"the learning rates differ from step {step + 1} on, {cause}"
    return ""


def _cause(s: Settings, theirs: Settings, step: int, longer_budget: int) -> str:
    if changed := [key for key in _SCHEDULE if getattr(s, key) != getattr(theirs, key) and key != "cooldown"]:
        return f"since {changed[0]} was changed"
    if step < s.warmup_steps * longer_budget and s.warmup_steps < 1:
        return f"since warmup_steps={s.warmup_steps:g} is a fraction of each budget; give it in steps"
    if s.schedule != "wsd":
        return f"since schedule={s.schedule} cools from the start; wsd does not"
    return "where one of the two had begun to cool down"
