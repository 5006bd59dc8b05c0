"""A sweep's folder: a run for each variant and setting, their list in sweep.json, and the table in results.csv."""

import csv
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from support import checkpoint, folders, replacing, restore
from support.errors import blaming, require
from support.files import atomic_write, digest, read_json, write_json
from support.upgrade import upgrade_sweep

_FORMAT = 2
_LIST, TABLE = "sweep.json", "results.csv"
_LONGEST_NAME = 120  # of a folder


@dataclass
class Trial:
    arm: str
    swept: dict[str, str]  # this run's value of each swept option that its variant has a use for
    status: str = "waiting"  # finished, or failed: and why
    figures: dict[str, Any] = field(default_factory=dict)  # its summary
    validation: str = ""  # a hash of its tokenizer and validation data

    @property
    def folder(self) -> Path:
        """Within the sweep's. It is the same in whatever order and spelling the grid is given."""
        keys = sorted(self.swept, key=lambda key: (key == "seed", key))
        name = ",".join(f"{key}={in_a_name(self.swept[key])}" for key in keys) or "run"
        return Path(self.arm, name if len(name) <= _LONGEST_NAME else f"{name[:100]}-{digest(name)}")

    @property
    def setting(self) -> dict[str, str]:
        """What the runs of all seeds share."""
        return {key: value for key, value in self.swept.items() if key != "seed"}

    def describe(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.setting.items())


def as_number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def in_a_name(value: str) -> str:
    return quote(value, safe="") if (number := as_number(value)) is None else f"{number:.15g}"


def by_arm(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    """A variant whose settings differ in their tokenizer or validation data counts as several, since no best one of
    those can be picked. Each is named after the values that set it apart."""
    arms = defaultdict(list)
    for trial in trials:
        arms[trial.arm].append(trial)
    named = {}
    for name, arm in arms.items():
        groups: dict[frozenset[str], list[Trial]] = defaultdict(list)
        seeds = shared_seeds(arm)
        for setting in by_setting(arm):
            groups[frozenset(trial.validation for trial in setting if trial.swept.get("seed") in seeds)] += setting
        for number, group in enumerate(groups.values(), start=1):
            own = [f"{key}={value}" for key, value in _constant(group).items() if key not in _constant(arm)]
            label = name if len(groups) == 1 else f"{name} ({' '.join(own) or number})"
            named[f"{label} {number}" if label in named else label] = group
    return named


def _constant(trials: list[Trial]) -> dict[str, str]:
    return {key: value for key, value in trials[0].setting.items() if all(t.swept.get(key) == value for t in trials)}


def by_setting(trials: Iterable[Trial]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.arm, *trial.setting.items()].append(trial)
    return list(groups.values())


def shared_seeds(arm: list[Trial]) -> set[str | None]:
    return set.intersection(*({trial.swept.get("seed") for trial in group} for group in by_setting(arm)))


def result_of(trials: Iterable[Trial]) -> str:
    """The figure that these runs are judged by: that of best_by, or for puzzles exact_match, or else the loss."""
    figures = next((trial.figures for trial in trials if trial.figures), {})
    return "val_" + figures.get("best_by", "exact_match" if "val_exact_match" in figures else "loss")


def best(arm: list[Trial]) -> list[Trial]:
    """The runs of the setting with the best result, on the seeds that all settings were run with."""
    shared, result = shared_seeds(arm), result_of(arm)

    def shortfall(group: list[Trial]) -> tuple[float, float]:
        """Lower is better. The loss breaks a tie."""
        compared = [trial.figures for trial in group if trial.swept.get("seed") in shared]
        if not all(result in figures for figures in compared):
            return math.inf, math.inf
        mean, loss = (statistics.fmean(figures[key] for figures in compared) for key in (result, "val_loss"))
        return -mean if result == "val_exact_match" else mean, loss

    winner = min(by_setting(arm), key=shortfall)
    return [trial for trial in winner if trial.status == "finished"] if shortfall(winner)[0] < math.inf else []


def reported(arm: list[Trial]) -> list[Trial]:
    """The best setting's runs, without the seeds that picked it if there are others: those were partly lucky."""
    winner, picking = best(arm), shared_seeds(arm)
    return [trial for trial in winner if trial.swept.get("seed") not in picking] or winner


def source_of(run: Path) -> dict[str, str]:
    """The hashes of its code when the run last saved; empty if it has not."""
    return checkpoint.peek(run).get("source", {})


def first_edit(sources: dict[Path, dict[str, str]]) -> tuple[str, Path, Path] | None:
    """Some files, and two runs between which they were edited. The empty path, for today, comes last."""
    distinct = {digest(source): run for run, source in sources.items() if run != Path()}
    for a, b in itertools.combinations([*distinct.values(), *({Path()} & sources.keys())], 2):
        if files := restore.edited_files(sources[a], sources[b]):
            return files, a, b
    return None


@dataclass
class TestLosses:
    """The losses on test_data. They are kept apart from the runs' summaries, so that a rerun does not lose them."""

    data: str = ""
    losses: dict[str, float] = field(default_factory=dict)  # by the run's folder
    exact_matches: dict[str, float] = field(default_factory=dict)  # the same, of puzzles

    def added_to(self, summary: dict[str, Any], trial: Trial) -> dict[str, Any]:
        """A run that held out a test split has test figures of its own, which must not share a column with these."""
        if not self.losses:
            return summary
        figures = {f"own_{key}" if key.startswith("test_") else key: value for key, value in summary.items()}
        run, tables = trial.folder.as_posix(), {"test_loss": self.losses, "test_exact_match": self.exact_matches}
        if run not in self.losses:
            return figures
        return figures | {key: table[run] for key, table in tables.items() if run in table} | {"test_data": self.data}


def read_test(folder: Path) -> TestLosses:
    return TestLosses(**_read_list(folder)["test"]) if is_sweep(folder) else TestLosses()


def _read_list(folder: Path) -> dict[str, Any]:
    state = read_json(folder / _LIST)
    version = state.get("format", 1)
    require(version in (1, _FORMAT), f"{folder} has format {version}; this version reads those up to {_FORMAT}")
    with blaming(f"{folder / _LIST} is damaged: ", (TypeError, KeyError)):
        state["trials"] = [Trial(**trial) for trial in state["trials"]]
        return upgrade_sweep(state) if version == 1 else state


def is_sweep(folder: Path) -> bool:
    return bool(folders.record(folder / _LIST))


def claim(folder: Path) -> None:
    """A table is ours only beside our list, which is written first."""
    paths = [folder / name for name in (_LIST, TABLE, "config.json")]
    replacing.claim(folder, "sweep", lambda _: paths if is_sweep(folder) else [], paths, "is not a sweep's")


def read(folder: Path) -> list[Trial]:
    return _read_list(folder)["trials"]


def write(folder: Path, keys: list[str], trials: list[Trial], test: TestLosses) -> None:
    write_json(folder / _LIST, {"format": _FORMAT, "keys": keys, "trials": list(map(vars, trials)), "test": vars(test)})
    figures = list(dict.fromkeys(name for trial in trials for name in trial.figures if name not in keys))
    with atomic_write(folder / TABLE) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["arm", *keys, "status", *figures, "folder"])
        for trial in trials:
            swept, found = map(trial.swept.get, keys), map(trial.figures.get, figures)
            table.writerow(map(_as_text, [trial.arm, *swept, trial.status, *found, trial.folder.as_posix()]))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take these for formulas. It shows a cell that starts with ' as it is."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and as_number(cell) is None
    return f"'{cell}" if is_formula else cell
