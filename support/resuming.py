"""Whether a checkpoint is of the experiment that is now asked for, and how its run goes on."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from support import checkpoint, restore
from support.aliases import Model
from support.checkpoint import Progress
from support.errors import UserError, require
from support.optim import Updaters, owners_of
from support.options import filled
from support.parallel import placed_like
from support.paths import shareable_options
from support.restore import same_content

_BY_CONTENT = {"data": "the data", "init_from": "the model of init_from"}


def differences(record: dict[str, Any], defaults: dict[str, Any], schema: Any, state: dict[str, Any]) -> dict[str, str]:
    """By option, how a checkpoint's `state` differs from the `record` that the run would now write.

    A checkpoint from before an option existed was made with its default: the trainer's, or that of the model's config.
    """
    if state["arch"] == record["arch"]:  # built, since a default may stand for a value that other options decide
        defaults = defaults | asdict(filled(schema, state["model"]))
    was, now = json.loads(
        json.dumps([shareable_options(defaults | state["experiment"]), record["experiment"]], default=str)
    )
    if not now["data"]:  # a dry run has not fetched it
        del now["data"], now["tokenizer"]
    if state["rules"] < record["rules"]:
        return {"rules": "this run is of an earlier release. Now that it is here, run the same command again"}
    found = {}
    for key, value in now.items():
        if key in _BY_CONTENT and not same_content(was.get(key), value):
            found[key] = f"{_BY_CONTENT[key]} has changed"
        elif key not in _BY_CONTENT and was.get(key) != value:
            found[key] = f"{key} was {was.get(key)} and is now {value}"
    return found


def resume(
    run: Path,
    model: Model,
    compare: Callable[[Any], dict[str, str]],
    planned: Progress,
    steps_with: Callable[[int], int],
    branch_from: str | None,
) -> tuple[Path, Progress]:
    """The run's newest sound checkpoint, and its progress under a budget that may have grown, as `planned`."""
    folder, state = restore.latest(run)
    was, by_option = Progress(**state["progress"]), compare(state)
    if branch_from:  # its parent is known by what it is, and not by its name
        by_option["branch_from"] = "" if _may_be_its_parent(branch_from, state) else f"{branch_from} is not its parent"
    changes = list(filter(None, by_option.values()))
    has_its_flops = planned.max_flops and planned.max_flops == was.max_flops  # which release 0.4 counted otherwise
    steps = was.steps if has_its_flops else steps_with(was.shallow_steps)
    if steps < was.steps and not changes:
        changes = [f"the budget (max_steps, epochs or max_flops) was {was.steps} steps and is now {steps}"]
    if changes:
        caveat = state.get("if_the_data_differs", "") if "the data has changed" in changes else ""
        raise UserError(
            f"{run} holds another experiment: {'; '.join(changes)}. Choose another --out_dir (with --init_from={run} "
            f"to start from its weights), or pass --overwrite=True\n{caveat}".strip()
        )
    restore.note_if_edited(state["source"], model, "this run's last checkpoint")
    extension = (was.step, was.steps) if was.steps < steps else ()
    was.earlier_budgets, was.kept_steps = (
        (*was.earlier_budgets, *extension),
        sorted({*was.kept_steps, *planned.kept_steps}),
    )
    return folder, replace(was, steps=steps, max_flops=planned.max_flops)


def _may_be_its_parent(name: str, branch: dict[str, Any]) -> bool:
    """Either may have been moved. A parent that is gone can't be checked, and the branch no longer needs it."""
    named, recorded = Path(name).expanduser().resolve(), branch["experiment"].get("branch_from")
    if not (recorded and (parent := checkpoint.peek(named))):
        return bool(recorded)
    if not branch["progress"].get("parent"):  # it knows its parent only by the path
        return str(named).endswith(recorded.lstrip("./"))
    run_id, step = branch["progress"]["parent"]
    names_a_step = (named / "state.json").exists()  # a run's newest checkpoint may be a later one by now
    return parent["progress"]["run_id"] == run_id and (parent["progress"]["step"] == step or not names_a_step)


def load_state(folder: Path, model: nn.Module, updaters: Updaters) -> None:
    """The model has its weights from the checkpoint already. With ema, those are the average."""
    optimizers, scaler, average, slots = updaters
    tensors = restore.read_tensors(folder, "optimizer")
    if tensors["scale"] != 1 and scaler.is_enabled():  # the run may have begun in another dtype
        streak = int(tensors["streak"].clamp(min=0)) % scaler.get_growth_interval()
        scaler.load_state_dict(scaler.state_dict() | {"scale": tensors["scale"].item(), "_growth_tracker": streak})
    owners = owners_of(model, optimizers)
    for name in [name for name in tensors if ":" in name]:
        (owner, key, *is_a_number), value = name.split(":"), tensors[name].clone()  # out of the mapped file
        require(owner in owners, f"the checkpoint has other optimizers than the model makes now, such as {owner}")
        values, like = owners[owner]
        if key == "peak_lr":
            continue  # a branch may have another. It is stored so that the check above sees every group
        if is_a_number:
            values[key] = value.item()
        else:
            values[key] = placed_like(value, like) if value.ndim else value.to(like.device)
    for name, weight in average.other.items() if average else ():
        weight.copy_(placed_like(tensors[f"trained {name}"], weight))
    if slots:
        slots.load(tensors)
