"""Reading a sweep's options `arms`, `over` and `match`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from configurator import Arguments
from support.errors import UserError
from support.experiment import BUDGETS
from support.runs.sweep_folder import as_number, in_a_name

if TYPE_CHECKING:
    from sweep import Settings


def option_names(keys: str) -> list[str]:
    return keys.replace("-", "_").split("+")


def read_arms(files: str | tuple[str, ...]) -> dict[str, Arguments]:
    names = [name.strip() for name in files.split(",") if name.strip()] if isinstance(files, str) else files
    arms = {Path(name).stem: Arguments([name]) for name in names}
    if len(arms) < len(names):
        raise UserError("variants are named after their files, so the files need different names")
    return arms or {"run": Arguments([])}


def read_grid(s: Settings) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for word in s.over.split():
        keys, _, text = word.partition("=")
        values = text.split(",")
        if not (keys and all(values)):
            raise UserError(f'over takes options and their values, as in "lr=1e-3,3e-3 seed=0,1", but got {word!r}')
        names = [name for each in [*grid, keys] for name in option_names(each)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"over repeats {repeated[0]}")
        if len(set(map(in_a_name, values))) < len(values):
            raise UserError(f"over repeats {keys} with the same value")
        if keys in vars(s):
            raise UserError(f"{keys} is the sweep's own option, and can't be swept")
        grid[keys] = values
    if len(budgets := [key for keys in grid for key in option_names(keys) if key in BUDGETS]) > 1:
        raise UserError(f"over has both {' and '.join(budgets)}, but a run has one budget")
    if len(set(s.more_seeds)) < len(s.more_seeds):
        raise UserError("more_seeds repeats a seed, which would count one run several times")
    if s.more_seeds and ("seed" not in grid or set(map(as_number, grid["seed"])) & set(s.more_seeds)):
        raise UserError('more_seeds come after other seeds, which the grid must name, as in over="lr=... seed=0"')
    return grid


def read_match(text: str, arms: list[str]) -> dict[str, str]:
    pairs = [pair.partition(":")[::2] for pair in text.split(",") if pair]
    controls = {Path(control).stem: Path(arm).stem for control, arm in pairs}
    if not {*controls, *controls.values()} <= set(arms) or controls.keys() & controls.values():
        raise UserError(f"match takes control:variant, two of {', '.join(arms)}, but got {text!r}")
    return controls
