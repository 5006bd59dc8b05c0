"""Keeping absolute paths, and so users' names, out of the files that are uploaded or shared.

Those files have only a path's last name, as in ".../book.txt". The whole paths are in a run's `.paths`, which is never
uploaded. If that is gone, or the path is, we look beside the run.
"""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.files import read_json, write_json

_ELIDED = ".../"
PRIVATE = ".paths"
_OPTIONS = ("data", "val_data", "data_dir", "out_dir", "init_from", "branch_from", "tokenizer", "chat_template")


def shareable(name: Any) -> Any:
    """A checkpoint or an adapter keeps the name of its run, too."""
    if not (isinstance(name, str) and Path(name).is_absolute()):
        return name
    path = Path(name)
    kept = 3 if path.parent.name == "checkpoints" else 2 if path.name == "adapter" else 1
    return _ELIDED + "/".join(path.parts[1:][-kept:])


def shareable_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: shareable(value) if key in _OPTIONS else value for key, value in options.items()}


def is_elided(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_ELIDED)


def remember(run: Path, options: dict[str, Any], base: str | None) -> None:
    whole = {key: options.get(key) for key in _OPTIONS} | {"base": base}
    write_json(run / PRIVATE, {key: value for key, value in whole.items() if shareable(value) != value})


def candidates(key: str, name: str, beside: Path) -> Iterator[Path]:
    """Where a path may be now that a file in the folder `beside` names. `key` is its option, or "base"."""
    around = [beside.resolve(), *beside.resolve().parents][:5]
    private = next((read_json(folder / PRIVATE) for folder in around[:3] if (folder / PRIVATE).is_file()), {})
    path = Path(private[key] if shareable(private.get(key)) == name else name.removeprefix(_ELIDED))
    if path.is_absolute() or not glob.has_magic(str(path)):  # a bare *.txt would match anything
        yield path
        yield from (folder.joinpath(*path.parts[-n:]) for folder in around[1:] for n in (1, 2, 3))  # if it was moved


def restored(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """From a config.json in this folder. A path that can't be found stays elided, and has to be given."""
    is_in_its_run = (folder / "metrics.jsonl").exists()  # beside a mere copy, a file of the same name is another file
    usual = {"data_dir": "data"} | ({"out_dir": str(folder)} if is_in_its_run else {})
    found = {}
    for key in [key for key in _OPTIONS if is_elided(options.get(key))]:
        may_look = key != "out_dir" and (is_in_its_run or (folder / "state.json").exists())
        places = map(str, candidates(key, options[key], folder) if may_look else [])
        there = (place for place in places if os.path.exists(place.partition(":")[0]) or glob.glob(place))
        found[key] = next(there, usual.get(key, options[key]))
    return options | found
