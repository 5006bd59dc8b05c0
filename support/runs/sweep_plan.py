"""From a sweep's settings to those of each run. All that train.py would refuse is refused here, before any run."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import io
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import train
from configurator import Arguments, NoEffect, is_none
from model import LanguageModel
from support import archs
from support.data.dataset import Data
from support.data.sequences import NO_TARGET
from support.errors import UserError, blaming, note, require
from support.experiment import BUDGETS, Experiment, open_experiment, read_settings
from support.files import digest
from support.hardware import World
from support.model_options import model_schemas
from support.plan import Plan, make_plan
from support.runs import checkpoint, code
from support.runs.flop_check import warn_if_flops_are_off
from support.runs.resuming import Start, find_start
from support.runs.run_files import COMPLETE
from support.runs.sweep_folder import Trial, first_edit, source_of
from support.runs.sweep_grid import option_names, read_arms, read_grid, read_match

if TYPE_CHECKING:
    from sweep import Settings


@dataclass
class Planned:
    trial: Trial
    config: dict[str, Any]  # all of train.py's settings
    cost: dict[str, float]  # params, steps and flops
    finished: bool
    source: dict[str, str] = field(default_factory=dict)  # hashes of its code, as it is now
    flags: list[str] = field(default_factory=list)  # that say where its model's file is


class Planner:
    def __init__(self, s: Settings, shared: Arguments, folder: Path) -> None:
        """`shared` are the arguments for train.py."""
        self.s, self.shared, self.folder = s, shared, folder
        self.arms, self.over = read_arms(s.arms), read_grid(s)
        self.controls = read_match(s.match, list(self.arms))
        budgets = [key for key, given in shared.given.items() if key in BUDGETS and not is_none(given.value)]
        self._budget = budgets[-1] if budgets else ""  # the shared one
        self._unused: dict[str, dict[Path, NoEffect]] = {}  # by option, and by run
        self._said: set[str] = set()
        self._models: dict[str, tuple[LanguageModel, int]] = {}  # each distinct one, and the length of a sequence
        self._sources: dict[Path, dict[str, str]] = {}  # the code that each run was, or will be, trained with
        self._sizing_keys: dict[str, list[str]] = {}  # that a control lacks, but that change the size of its variant

    def grid(self) -> list[Planned]:
        points = [dict(zip(self.over, values, strict=True)) for values in itertools.product(*self.over.values())]
        plans = [self.plan(arm, point) for arm in self.arms for point in points]
        by_folder = {plan.trial.folder: plan for plan in plans}  # a variant that ignores an option is run once for it
        for key, errors in self._unused.items():
            if errors.keys() >= by_folder.keys():
                raise next(iter(errors.values()))
            note(f"{key} has no effect on {len(errors)} runs of {min(errors).parts[0]}, which leave it out")
        for key in self.shared.given:
            if self.shared.is_flag(key) and all(key in arm.given for arm in self.arms.values()):
                raise UserError(
                    f"--{key} has no effect: every variant's file sets it. Put it in --over to override them"
                )
        self._say_what_is_overridden()
        swept = {key for keys in self.over for key in option_names(keys)}
        ignoring = {folder for key in swept for folder in self._unused.get(key, ())}  # may well be alike
        _refuse_repeats([plan for folder, plan in by_folder.items() if folder not in ignoring])
        with self._saying_once():
            for model, length in self._models.values():
                warn_if_flops_are_off(model, length)
        return list(by_folder.values())

    def plan(self, arm: str, point: dict[str, str]) -> Planned:
        trial = Trial(arm, dict(point))
        with blaming(f"{trial.folder}: "):
            plan = self._open(trial, self._size(trial) if arm in self.controls else {})
            with contextlib.redirect_stderr(io.StringIO()):  # its notes are for the run's own log
                start = _start_of(plan)
        plan = start.applied_to(plan)
        experiment, model = plan.experiment, plan.experiment.model
        finished = start.progress.step == plan.steps and (plan.s.folder / COMPLETE).exists()
        trial.validation = _validation_digest(experiment.data)
        now = {} if self.s.same_code else code.of_run(experiment)
        if not self.s.same_code:
            self._refuse_edited_code(trial, now, runs_again=not finished or bool(self.s.test_data))
            if not start.checkpoint:
                self._refuse_other_rules(trial, experiment)
        self._models[f"{experiment.arch} {model.config}"] = model, experiment.data.train.size(0)[0]
        flops = plan.flops(start.progress.step if plan.s.branch_from else 0)
        cost = {"params": experiment.params["params"], "steps": plan.steps, "flops": flops}
        return Planned(
            trial,
            experiment.options(),
            cost,
            finished,
            now,
            [f"--arch={plan.s.arch}"] if archs.is_a_file(plan.s.arch) else [],
        )

    def _refuse_edited_code(self, trial: Trial, now: dict[str, str], runs_again: bool) -> None:
        """Runs from before and after an edit are of different models, and must not be averaged or compared."""
        if was := source_of(self.folder / trial.folder):
            self._sources[trial.folder] = was
        if runs_again:
            self._sources[Path()] = self._sources.get(Path(), {}) | now
        if found := first_edit(self._sources):
            files, older, newer = found
            between = f"since {older} was trained" if newer == Path() else f"between the runs {older} and {newer}"
            raise UserError(
                f"{files} changed {between}, so the sweep would mix runs of different code. Undo the edit, "
                f"remove the older runs from {self.folder}, choose another out_dir, or if the edit changes no "
                "result, pass --same_code=True"
            )

    def _refuse_other_rules(self, trial: Trial, experiment: Experiment) -> None:
        """For a new run. The code of an earlier release's runs can't be compared, but two of its defaults differed."""
        states = (checkpoint.peek(run) for run in sorted((self.folder / trial.arm).glob("*/")))
        if not (earlier := next((state for state in states if state.get("earlier_rules")), None)):
            return
        is_alike = (
            experiment.s.kind != "chat" and earlier["model"].get("causal", True) == experiment.model.config.causal
        )
        require(
            is_alike,
            f"{self.folder} has runs of an earlier release, which read chats and boards in another way. Choose "
            "another out_dir, or pass --same_code=True to mix them",
        )
        self._say("this sweep has runs of an earlier release, so edits of the code since then can't be noticed")

    def _variant(self, arm: str) -> Arguments:
        """Its file. A budget on the command line is for all variants, in whichever unit their files have theirs."""
        is_a_flag = self._budget and self.shared.is_flag(self._budget)
        return self.arms[arm].without(set(BUDGETS) - {self._budget} if is_a_flag else ())

    def _say_what_is_overridden(self) -> None:
        swept = {key for keys in self.over for key in option_names(keys)}
        budget = self._budget
        for key in filter(self.shared.is_flag, self.shared.given):
            if key in swept or (key == budget and swept & set(BUDGETS)):
                note(f"--{key} has no effect, since over replaces it")
        for name, arm in self.arms.items():
            kept = self._variant(name).given
            for key in arm.given.keys() - swept:
                if key not in kept:
                    note(f"--{budget} replaces {key}={arm.given[key].value} in the file of {name}")
                elif self.shared.is_flag(key) or (key in BUDGETS and budget):
                    shared = budget if key in BUDGETS else key
                    note(f"{name} has its own {key}={arm.given[key].value}, in place of the shared {shared}")

    @contextlib.contextmanager
    def _saying_once(self) -> Iterator[None]:
        with contextlib.redirect_stderr(io.StringIO()) as notes:
            yield
        for line in notes.getvalue().splitlines():
            self._say(line)

    def _open(self, trial: Trial, more: dict[str, int]) -> Plan:
        """Try again without each option that the run has no use for, which also leaves `trial.swept`."""
        left_out: list[NoEffect] = []
        while True:
            swept = {key: value for keys, value in trial.swept.items() for key in keys.split("+")}
            flags = swept | more | {"out_dir": self.folder / trial.folder, "dry_run": self.s.dry_run}
            on_top = Arguments([f"--{key}={value}" for key, value in flags.items()])
            arguments = self.shared.then(self._variant(trial.arm)).then(on_top)
            try:
                with self._saying_once():
                    opened = _open_run(arguments.without([error.key for error in left_out]))
            except NoEffect as error:
                if error.key in more or (error.key not in swept and error.key in self.arms[trial.arm].given):
                    raise
                left_out.append(error)
                if error.key not in self._sizing_keys.get(trial.arm, ()):
                    trial.swept.pop(error.key, None)
            else:
                for each in left_out:
                    self._unused.setdefault(each.key, {})[trial.folder] = each
                return opened

    def _params(self, arm: str, point: dict[str, str], **more: int) -> int:
        return self._open(Trial(arm, dict(point)), more).experiment.params["params"]

    def _size(self, control: Trial) -> dict[str, int]:
        """The value of match_key at which the control's parameters are nearest to those of its variant."""
        arm, key, point = self.controls[control.arm], self.s.match_key, dict(control.swept)
        if control.arm not in self._sizing_keys:
            sizes = {k: {self._params(arm, point | {k: value}) for value in self.over[k]} for k in self.over}
            self._sizing_keys[control.arm] = [k for k in sizes if len(sizes[k]) > 1]
        wanted, config = self._params(arm, point), self._open(control, {}).experiment.model.config
        if not isinstance(getattr(config, key, None), int) or key in self.over:
            raise UserError(f"match_key={key} must be a size of this model, and one that is not swept")
        unit = 2 * config.n_heads if key == "dim" else 1  # heads need an even number of channels

        def params(n: int) -> int:
            try:
                return self._params(control.arm, control.swept, **{key: n * unit})
            except NoEffect:
                raise
            except UserError:  # too small to be built, as with fewer layers than loop_layers names
                return 0

        own = max(getattr(config, key) // unit, 1)
        if params(2 * own) <= params(own):
            raise UserError(f"match_key={key} adds no parameters to this model")
        high = next(n for doublings in itertools.count() if params(n := own * 2**doublings) >= wanted)
        above = bisect.bisect_left(range(high), wanted, lo=1, key=params)
        n = min(max(above - 1, 1), above, key=lambda n: abs(params(n) - wanted) if params(n) else math.inf)
        self._say(f"{control.arm}: {key}={n * unit} gives {params(n):,} parameters, against {wanted:,} in {arm}")
        if abs(params(n) / wanted - 1) > 0.05:
            self._say(f"warning: {key} can't bring {control.arm} within 5% of {arm}; try another match_key")
        return {key: n * unit}

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            note(line)


def _open_run(arguments: Arguments) -> Plan:
    """As train.py would plan it, but with no weights."""
    arguments.check(__doc__, [train.Settings, *model_schemas(arguments)])
    s = read_settings(arguments, train.Settings, "train")
    require(not s.hub_model_id, "hub_model_id names one run's mirror, so a sweep can't have it")
    require(not s.overwrite, "a sweep has no overwrite, since it could not be resumed then; choose another out_dir")
    World.detect("cpu" if s.dry_run else s.device, s.dtype)  # to refuse a device that is not there
    return make_plan(open_experiment(s, arguments, with_weights=False), train.learning_rate)


def _start_of(plan: Plan) -> Start:
    start = find_start(plan, overwrite=False)
    if start.earlier_budgets != plan.s.earlier_budgets:
        raise UserError(
            f"it has a budget of {start.earlier_budgets[-1]} steps. Extended, it would have cooled twice, unlike a new "
            "run; choose another out_dir, or sweep the budget"
        )
    return start


def _validation_digest(data: Data) -> str:
    """Equal for two runs if their validation losses are over the same targets. The length of a window may differ."""
    if not data.fingerprint:  # a dry run has not fetched it
        return ""
    state = hashlib.sha256()
    for _, targets, *_ in data.val:
        state.update(targets[targets != NO_TARGET].tobytes())
    return digest([data.tokenizer.fingerprint, state.hexdigest()])


def _refuse_repeats(plans: list[Planned]) -> None:
    """Two spellings of one value, such as true and 1, would be one run counted twice."""
    seen: dict[str, Trial] = {}
    for plan in plans:
        settings = json.dumps([plan.trial.arm, plan.config | {"out_dir": ""}], default=str, sort_keys=True)
        if (first := seen.setdefault(settings, plan.trial)) is not plan.trial:
            raise UserError(f"over repeats a value: {first.folder} and {plan.trial.folder} are the same run")
