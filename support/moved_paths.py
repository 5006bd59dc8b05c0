"""Finding the paths again that a run's files name only by their ends: through its `.paths`, or else beside the run."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.files import read_json
from support.paths import ELIDED, PRIVATE, is_elided, shareable


def candidates(key: str, name: str, beside: Path) -> Iterator[Path]:
    """Where a path may be now that a file in the folder `beside` names. `key` is its option, or "base"."""
    around = [beside.resolve(), *beside.resolve().parents][:5]
    private = next((read_json(folder / PRIVATE) for folder in around[:3] if (folder / PRIVATE).is_file()), {})
    path = Path(private[key] if shareable(private.get(key)) == name else name.removeprefix(ELIDED))
    if path.is_absolute() or not glob.has_magic(str(path)):  # a bare *.txt would match anything
        yield path
        yield from (folder.joinpath(*path.parts[-n:]) for folder in around[1:] for n in (1, 2, 3))  # if it was moved


def named_for(folder: Path, name: str) -> Iterator[Path]:
    """Where this run's user had a file. A copy of the run, which might be a stranger's, has another inode, and none."""
    for run in [folder.resolve(), *folder.resolve().parents][:3]:
        if (run / PRIVATE).is_file() and (path := read_json(run / PRIVATE).get(f"{name} {run.stat().st_ino}")):
            yield Path(path)


def restored(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """From a config.json in this folder. A path that can't be found stays elided, and has to be given."""
    is_in_its_run = (folder / "metrics.jsonl").exists()  # beside a mere copy, a file of the same name is another file
    usual = {"data_dir": "data"} | ({"out_dir": str(folder)} if is_in_its_run else {})
    found = {}
    for key in [key for key in options if is_elided(options[key])]:
        may_look = key != "out_dir" and (is_in_its_run or (folder / "state.json").exists())
        places = map(str, candidates(key, options[key], folder) if may_look else [])
        there = (place for place in places if os.path.exists(place.partition(":")[0]) or glob.glob(place))
        found[key] = next(there, usual.get(key, options[key]))
    return options | found
