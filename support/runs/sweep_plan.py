"""From a sweep's settings to those of each run. All that train.py would refuse is refused here, before any run."""

import bisect
import contextlib
import io
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configurator import Arguments, NoEffect
from support.errors import UserError, _as_user_error, note
from support.runs import run_folder
from support.runs.checks import BUDGETS
from support.runs.run import Run
from support.runs.sweep_folder import Trial, as_number


@dataclass
class Plan:
    trial: Trial
    config: dict[str, Any]  # all of train.py's settings
    cost: dict[str, float]  # params, steps and flops
    finished: bool


class Planner:
    def __init__(
        self, s: Any, shared: Arguments, folder: Path, open_run: Callable[[Arguments], tuple[Run, float]]
    ) -> None:
        """`s` is sweep.py's settings, and `shared` the arguments for train.py. `open_run` also gives a run's FLOPs."""
        self.s, self.shared, self.folder, self._open_run = s, shared, folder, open_run
        self.arms, self.over = _read_arms(s.arms), _read_grid(s)
        self.controls = _read_match(s.match, list(self.arms))
        self._unused: dict[str, dict[Path, NoEffect]] = {}  # by option, and by run
        self._said: set[str] = set()
        self._sizing_keys: dict[str, list[str]] = {}  # that a control lacks, but that change the size of its variant

    def grid(self) -> list[Plan]:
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
        return list(by_folder.values())

    def plan(self, arm: str, point: dict[str, str]) -> Plan:
        trial = Trial(arm, dict(point))
        with _as_user_error(UserError, f"{trial.folder}: "):
            sized = self._size(trial) if arm in self.controls else {}
            run, flops = self._open(trial, sized)
            finished = _has_finished(run)
        cost = {"params": run.job.params["params"], "steps": run.progress.steps, "flops": flops}
        return Plan(trial, run.config(), cost, finished)

    def _open(self, trial: Trial, more: dict[str, int]) -> tuple[Run, float]:
        """Try again without each option that the run has no use for, which also leaves `trial.swept`."""
        left_out: list[NoEffect] = []
        while True:
            swept = {key: value for keys, value in trial.swept.items() for key in keys.split("+")}
            flags = swept | more | {"out_dir": self.folder / trial.folder, "dry_run": self.s.dry_run}
            on_top = Arguments([f"--{key}={value}" for key, value in flags.items()])
            arguments = self.shared.then(self.arms[trial.arm]).then(on_top)
            try:
                with contextlib.redirect_stderr(io.StringIO()) as notes:  # so that each is said only once
                    opened = self._open_run(arguments.without([error.key for error in left_out]))
            except NoEffect as error:
                if error.key in more or (error.key not in swept and error.key in self.arms[trial.arm].given):
                    raise
                left_out.append(error)
                if error.key not in self._sizing_keys.get(trial.arm, ()):
                    trial.swept.pop(error.key, None)
            else:
                for line in notes.getvalue().splitlines():
                    self._say(line)
                for each in left_out:
                    self._unused.setdefault(each.key, {})[trial.folder] = each
                return opened

    def _params(self, arm: str, point: dict[str, str], **more: int) -> int:
        return self._open(Trial(arm, dict(point)), more)[0].job.params["params"]

    def _size(self, control: Trial) -> dict[str, int]:
        """The value of match_key at which the control's parameters are nearest to those of its variant."""
        arm, key, point = self.controls[control.arm], self.s.match_key, dict(control.swept)
        if control.arm not in self._sizing_keys:
            sizes = {k: {self._params(arm, point | {k: value}) for value in self.over[k]} for k in self.over}
            self._sizing_keys[control.arm] = [k for k in sizes if len(sizes[k]) > 1]
        wanted, config = self._params(arm, point), self._open(control, {})[0].job.model.config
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


def _has_finished(run: Run) -> bool:
    s = run.settings
    if s.hub_model_id:
        raise UserError("hub_model_id names one run's mirror, so a sweep can't have it")
    if s.overwrite:
        raise UserError("a sweep has no overwrite, since it could not be resumed then; choose another out_dir")
    if not run.job.fingerprint or not (progress := run.own_progress()):  # a dry run has not fetched remote data
        return False
    if progress.steps != run.progress.steps:
        raise UserError(
            f"it has a budget of {progress.steps} steps. Extended, it would have cooled twice, unlike a new run; "
            "choose another out_dir, or sweep the budget"
        )
    return progress.step == progress.steps and (run.folder / run_folder.COMPLETE).exists()


def _read_arms(files: str | tuple[str, ...]) -> dict[str, Arguments]:
    names = [name.strip() for name in files.split(",") if name.strip()] if isinstance(files, str) else files
    arms = {Path(name).stem: Arguments([name]) for name in names}
    if len(arms) < len(names):
        raise UserError("variants are named after their files, so the files need different names")
    return arms or {"run": Arguments([])}


def _read_grid(s: Any) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for word in s.over.split():
        keys, _, text = word.partition("=")
        values = text.split(",")
        if not (keys and all(values)):
            raise UserError(f'over takes options and their values, as in "lr=1e-3,3e-3 seed=0,1", but got {word!r}')
        if keys in grid or len({as_number(value) or value for value in values}) < len(values):
            raise UserError(f"over repeats {keys}, or one of its values")
        if keys in vars(s):
            raise UserError(f"{keys} is the sweep's own option, and can't be swept")
        grid[keys] = values
    if len(budgets := [key for key in grid if key in BUDGETS]) > 1:
        raise UserError(f"over has both {' and '.join(budgets)}, but a run has one budget")
    if s.more_seeds and ("seed" not in grid or set(map(as_number, grid["seed"])) & set(s.more_seeds)):
        raise UserError('more_seeds come after other seeds, which the grid must name, as in over="lr=... seed=0"')
    return grid


def _read_match(text: str, arms: list[str]) -> dict[str, str]:
    pairs = [pair.partition(":")[::2] for pair in text.split(",") if pair]
    controls = {Path(control).stem: Path(arm).stem for control, arm in pairs}
    if not {*controls, *controls.values()} <= set(arms) or controls.keys() & controls.values():
        raise UserError(f"match takes control:variant, two of {', '.join(arms)}, but got {text!r}")
    return controls
