"""What plot.py draws: the tables of run folders and sweep folders, as curves with a band over the seeds."""

import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from extras.sweeps import folder as sweep_folder
from extras.sweeps.folder import Trial, as_number
from support import folders
from support.errors import UserError, note
from support.files import read_json
from support.log import own_metrics
from support.run_files import is_ours, read_metrics

Tables = dict[str, Any]  # of one run, by name: its "log", and what eval.py has left


class Curve(NamedTuple):
    xs: list[Any]
    seeds: list[list[float]]  # the values at each x


@dataclass
class Series:
    """What has one colour and one label."""

    label: str
    runs: list[Tables] = field(default_factory=list)  # one a seed
    trials: list[Trial] = field(default_factory=list)  # all of a sweep's variant, or the finished ones of `runs`

    def logged(self, table: str, x: str, y: str) -> Curve | None:
        """Seeds that were not logged alike are read at the points of the shortest."""
        lines = [np.array(points).T for tables in self.runs if (points := _points(tables.get(table, []), x, y))]
        goes_back = any(np.any(np.diff(xs) <= 0) for xs, _ in lines)  # as lr does
        if goes_back or len({len(xs) for xs, _ in lines}) <= 1:
            return _by_position(lines)
        shortest = min(lines, key=lambda line: line[0, -1])[0]
        return Curve(shortest.tolist(), np.array([np.interp(shortest, *line) for line in lines]).T.tolist())

    def final(self, x: str, y: str) -> Curve | None:
        """A figure of the summaries. For each value of x, the other swept options are at their best."""
        trials = self.trials
        if trials and x not in ("arm", "seed"):  # a value is not compared on seeds that the others lack
            trials = [trial for trial in trials if trial.swept.get("seed") in sweep_folder.shared_seeds(self.trials)]
        groups: dict[Any, list[Trial]] = {}
        for trial in trials:
            groups.setdefault(self.label if x == "arm" else _value(trial, x), []).append(trial)
        best = {value: sweep_folder.reported(group) for value, group in groups.items() if value is not None}
        found = {value: ys for value, trials in best.items() if (ys := _figures(trials, y))}
        xs = list(found) if any(isinstance(value, str) for value in found) else sorted(found)
        return Curve(xs, [found[value] for value in xs]) if xs else None


def _value(trial: Trial, key: str) -> Any:
    """Of a swept option, as a number if it is one; or of a figure."""
    for keys, text in trial.swept.items():
        if key in (keys, *keys.split("+")):
            return text if (number := as_number(text)) is None else number
    return trial.figures.get(key)


def _figures(trials: list[Trial], key: str) -> list[float]:
    return [value for trial in trials if isinstance(value := trial.figures.get(key), int | float)]


def _by_position(lines: list[np.ndarray]) -> Curve | None:
    if not lines:
        return None
    xs, ys = np.array([line[:, : min(each.shape[1] for each in lines)] for line in lines]).transpose(1, 2, 0)
    return Curve(xs.mean(1).tolist(), ys.tolist())


def _points(rows: list[dict[str, Any]], x: str, y: str) -> list[tuple[float, float]]:
    points = [(row[x], row[y]) for row in rows if all(isinstance(row.get(key), int | float) for key in (x, y))]
    ys = [value for _, value in points]
    if y == "mean_depth":  # each is of one step's draws, and so is noisy
        return [(at, statistics.fmean(ys[max(i - 2, 0) : i + 3])) for i, (at, _) in enumerate(points)]
    return points


def read_series(folders: list[Path]) -> list[Series]:
    """Runs whose names differ only in a final -seedN are one series, if they are different seeds of the same code."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    distinct = len({folder.resolve().name for folder in folders}) == len(folders)
    names = {folder: folder.resolve().name if distinct else str(folder) for folder in folders}
    sweeps = [folder for folder in folders if sweep_folder.is_sweep(folder)]
    labels = _labels_of_runs({folder: name for folder, name in names.items() if folder not in sweeps})
    series: dict[str, Series] = {}
    for folder in folders:
        if folder in sweeps:
            variants = _of_sweep(folder)
            if len(sweeps) > 1 or {each.label for each in variants} & set(labels.values()):
                variants = [replace(each, label=f"{names[folder]}: {each.label}") for each in variants]
            series |= {each.label: each for each in variants}
        elif tables := _tables(folder):
            each = series.setdefault(labels[folder], Series(labels[folder]))
            each.runs.append(tables)
            if is_ours(folder / "summary.json"):
                each.trials.append(Trial(each.label, {}, "finished", read_json(folder / "summary.json")))
        else:
            raise UserError(f"{folder} is no folder of a run or a sweep, or has logged nothing yet")
    return list(series.values())


def _labels_of_runs(names: dict[Path, str]) -> dict[Path, str]:
    groups = defaultdict(list)
    for run, name in names.items():
        groups[re.sub(r"-seed\d+$", "", name)].append(run)
    labels: dict[Path, str] = {}
    for label, runs in groups.items():
        if why := _why_not_seeds(runs):
            note(f"the runs of {label} are drawn apart, and not as seeds of one curve: {why}")
        labels |= {run: names[run] if why else label for run in runs}
    return labels


def _why_not_seeds(runs: list[Path]) -> str:
    if edit := sweep_folder.first_edit({run: sweep_folder.source_of(run) for run in runs}):
        return "{} changed between {} and {}".format(*edit)
    seeds = [read_json(run / "config.json")["seed"] for run in runs if is_ours(run / "config.json")]
    return "two of them have the same seed" if len(set(seeds)) < len(seeds) else ""


def _of_sweep(folder: Path) -> list[Series]:
    """Each variant at its best setting; or if there is only one variant, each of its settings."""

    def runs(trials: list[Trial]) -> list[Tables]:
        return [tables for trial in trials if (tables := _tables(folder / trial.folder))]

    trials = sweep_folder.read(folder)
    finished = [folder / trial.folder for trial in trials if trial.status == "finished"]
    if edit := sweep_folder.first_edit({run: sweep_folder.source_of(run) for run in finished}):
        note("warning: {} changed between {} and {}, so these curves mix runs of different models".format(*edit))
    arms = sweep_folder.by_arm(trials)
    settings = sweep_folder.by_setting(next(iter(arms.values()), []))
    if len(arms) != 1 or len(settings) == 1:
        return [Series(name, runs(sweep_folder.reported(arm)), arm) for name, arm in arms.items()]
    curves = [Series(group[0].describe(), runs(group)) for group in settings]
    return [*curves, Series("at the end", [], *arms.values())]


def _tables(run: Path) -> Tables:
    run = folders.current(run, "run")
    steps: dict[int, dict[str, Any]] = {}
    own: dict[str, None] = {}
    for row in read_metrics(run):  # a step's figures and its evaluation are two lines
        steps[row["step"]] = steps.get(row["step"], {}) | row | own_metrics(row)
        own |= dict.fromkeys(own_metrics(row))
    tables: Tables = {"log": list(steps.values()), "own_keys": list(own), "name": run.resolve().name}
    for name in ("depths.json", "trace.json", "grid.json"):
        tables |= read_json(run / name) if is_ours(run / name) else {}
    return tables if steps else {}
