"""From a sweep's settings to those of each run. All that train.py would refuse is refused here, before any run."""

import bisect
import contextlib
import hashlib
import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from configurator import Arguments, NoEffect
from extras.sweeps.folder import Trial, in_a_name
from model import LanguageModel
from support.budget import BUDGETS, count_parameters
from support.data.sequences import NO_TARGET, Data
from support.errors import UserError, blaming, note, require
from support.files import digest


class Run(NamedTuple):
    """As train.py would start it."""

    model: LanguageModel  # with no weights
    data: Data
    config: dict[str, Any]  # all of train.py's settings
    flags: list[str]  # that say where its model's file is
    source: dict[str, str]  # hashes of its code, as it is now
    steps: int
    flops: float  # that it takes, without those of a branch's parent
    is_finished: bool


class Planned(NamedTuple):
    trial: Trial
    run: Run


def read_arms(files: str | tuple[str, ...]) -> dict[str, Arguments]:
    names = list(filter(None, map(str.strip, files.split(",")))) if isinstance(files, str) else files
    arms = {Path(name).stem: Arguments([name]) for name in names}
    require(len(arms) == len(names), "variants are named after their files, so the files need different names")
    return arms or {"run": Arguments([])}


def read_grid(over: str) -> dict[str, list[str]]:
    grid, seen = {}, []
    for word in over.split():
        keys, _, text = word.partition("=")
        grid[keys] = values = text.split(",")
        seen += keys.replace("-", "_").split("+")
        require(keys and all(values), f'over takes options and their values, as in "lr=1,2 seed=0,1", not {word!r}')
        require(len(set(seen)) == len(seen) and len(set(map(in_a_name, values))) == len(values), f"over repeats {keys}")
    require(len(set(seen) & set(BUDGETS)) < 2, "over has several budgets, but a run has one")
    return grid


class Planner:
    def __init__(
        self,
        shared: Arguments,
        arms: dict[str, Arguments],
        match: str,
        match_key: str,
        set_up: Callable[[Arguments], LanguageModel],
        start: Callable[[Arguments], Run],
    ) -> None:
        """`shared` are the arguments for train.py, with the sweep's out_dir. Its budget, if a flag, is every arm's.

        `set_up` gives the model of some arguments, and `start` their whole run.
        """
        budgets = BUDGETS if any(map(shared.is_flag, BUDGETS)) else ()
        self.shared, self.match_key, self._set_up, self._start = shared, match_key, set_up, start
        self.arms = {name: arm.without(budgets) for name, arm in arms.items()}
        self.controls = {Path(a).stem: Path(b).stem for a, _, b in (p.partition(":") for p in match.split(",") if p)}
        are_arms = {*self.controls, *self.controls.values()} <= arms.keys()
        require(are_arms, f"match takes control:variant, two of {', '.join(arms)}, but got {match!r}")
        self.folder = Path(shared.given["out_dir"].value)
        self._paths: dict[str, str] = {}  # by how they are shown
        self._unused: dict[str, list[NoEffect]] = {}  # by option, once for each run

    def grid(self, over: dict[str, list[str]]) -> list[Planned]:
        self._over = over
        points = [dict(zip(over, values, strict=True)) for values in itertools.product(*over.values())]
        plans = [self.plan(arm, point) for arm in self.arms for point in points]
        for key, errors in self._unused.items():
            if len(errors) == len(plans):
                raise errors[0]
            note(f"{key} has no effect on {len(errors)} runs, which leave it out")
        return list({plan.trial.folder: plan for plan in plans}.values())  # an option that is left out needs one run

    def plan(self, arm: str, point: dict[str, str]) -> Planned:
        point = {key: self._paths.get(value, value) for key, value in point.items()}
        with blaming(f"{Trial(arm, point).folder}: "):
            size = self._size(arm, point) if arm in self.controls else {}
            _, unused = self._open(self._set_up, arm, point, size)
            for error in unused:
                self._unused.setdefault(error.key, []).append(error)
            left_out = [error.key for error in unused if not (size and self._resizes(arm, point, error.key))]
            trial = Trial(arm, {key: value for key, value in point.items() if key not in left_out})
            if not (self.folder / trial.folder).exists():  # else release 0.4 has named it
                trial.swept = {key: self._shown(value) for key, value in trial.swept.items()}
            run, _ = self._open(self._start, arm, point, size | {"out_dir": self.folder / trial.folder})
        trial.validation = _validation_digest(run.data)
        trial.status = "finished" if run.is_finished else trial.status
        return Planned(trial, run)

    def _shown(self, value: str) -> str:
        """In a folder's name and in the table, which are shared, a path has only its end."""
        shown = f"{Path(value).name}-{digest(value)[:6]}" if Path(value).is_absolute() else value
        self._paths[shown] = value
        return shown

    def _open(self, how: Any, arm: str, point: dict[str, str], more: dict[str, Any]) -> tuple[Any, list[NoEffect]]:
        """What `how` makes of the run's arguments, without the options that it has no use for."""
        flags = {key: value for keys, value in point.items() for key in keys.split("+")} | more
        on_top = Arguments([f"--{key}={value}" for key, value in flags.items()])
        given, unused = self.shared.then(self.arms[arm]).then(on_top), list[NoEffect]()
        while True:
            try:
                with contextlib.redirect_stderr(io.StringIO()):  # its notes are for the run's own log
                    return how(given.without([error.key for error in unused])), unused
            except NoEffect as error:
                if error.key in more:
                    raise
                unused.append(error)

    def _params(self, arm: str, point: dict[str, str], more: dict[str, Any]) -> int:
        return count_parameters(self._open(self._set_up, arm, point, more)[0])["params"]

    def _resizes(self, control: str, point: dict[str, str], key: str) -> bool:
        """A control's size may follow a swept option that it has no use for itself."""
        return (
            len({self._params(self.controls[control], point | {key: value}, {}) for value in self._over.get(key, [])})
            > 1
        )

    def _size(self, control: str, point: dict[str, str]) -> dict[str, Any]:
        """The value of match_key at which the control's parameters are nearest to those of its variant."""
        key, config = self.match_key, self._open(self._set_up, control, point, {})[0].config
        wanted = self._params(self.controls[control], point, {})
        require(isinstance(getattr(config, key, None), int), f"match_key={key} must be a size of this model")
        unit = 2 * config.n_heads if key == "dim" else 1  # heads need an even number of channels

        def params(size: int) -> int:
            with contextlib.suppress(UserError):  # too small to be built, as with fewer layers than loop_layers names
                return self._params(control, point, {key: size})
            return 0

        own = getattr(config, key)
        high = next((own * 2**n for n in range(8) if params(own * 2**n) >= wanted), own)
        sizes = range(unit, high + 1, unit)
        above = bisect.bisect_left(sizes, wanted, key=params)
        size = min(sizes[max(above - 1, 0) : above + 1], key=lambda size: abs(params(size) - wanted))
        warning = "warning: " * (abs(params(size) / wanted - 1) > 0.05)
        note(f"{warning}{control}: {key}={size} gives {params(size):,} parameters, against {wanted:,}")
        return {key: size}


def _validation_digest(data: Data) -> str:
    """Equal for two runs if their validation losses are over the same targets. The length of a window may differ."""
    if not data.fingerprint:  # a dry run has not fetched it
        return ""
    state = hashlib.sha256()
    for _, targets, *_ in data.val:
        state.update(targets[targets != NO_TARGET].tobytes())
    return digest([data.tokenizer.fingerprint, state.hexdigest()])
