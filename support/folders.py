"""Which files in a folder are ours, and replacing them. A run, a sweep or shards may lie among a user's files.

Each folder that we write has a record in JSON, from which its other files follow. A record is known by its content, not
by its name, and we replace only what a record accounts for. New content is made in a draft inside the folder, and one
rename makes it current, so the old or the new is always complete. Its files are then linked into place; if that is
interrupted, the next writer finishes it.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from support.errors import UserError
from support.files import atomic_write, read_json, remove

Kind = Literal["run", "sweep", "shards"]  # one folder may hold several kinds
Written = Callable[[Path], list[Path]]  # the files in a folder that we can show we wrote; what shows it comes last
TABLES = {"depths.json": "sweep", "trace.json": "trace", "grid.json": "grid"}  # eval.py's, and where their rows are
_KNOWN_BY = {  # each of our JSON files, and entries that a user's file of that name would not have
    "config.json": "out_dir data_dir muon_lr eval_tokens save_interval keep_last trackio_space",
    "summary.json": "val_bpb train_seconds params_non_embedding",
    "state.json": "experiment files checksum",
    "looplab.json": "base use_4bit",
    "sweep.json": "trials keys",
    **dict.fromkeys(["meta.json", "progress.json"], "format key shards shard_tokens"),
    **dict.fromkeys(TABLES, "n_loops loss"),  # in their rows
}


def record(path: Path) -> dict[str, Any]:
    """The content of a JSON file if we wrote it; else nothing."""
    with suppress(UserError, OSError, LookupError, TypeError):
        content = read_json(path)
        entries = content[TABLES[path.name]][0] if path.name in TABLES else content
        if set(_KNOWN_BY[path.name].split()) <= set(entries):
            return content
    return {}


def claim(folder: Path, kind: Kind, written: Written, needed: Iterable[Path], complaint: str) -> list[Path]:
    """Our files in the folder. Raises an error if any of the `needed` paths is taken by something else."""
    settle(folder, kind, written)
    ours = written(folder)
    if in_the_way := [path for path in needed if path.exists() and path not in ours]:
        raise UserError(f"{in_the_way[0]} {complaint}; move it away, or choose another out_dir")
    return ours


def draft(folder: Path, kind: Kind) -> Path:
    return folder / f".next-{kind}.partial"


def current(folder: Path, kind: Kind) -> Path:
    """Where to read the folder's content."""
    committed = draft(folder, kind).with_suffix("")
    return committed if committed.is_dir() else folder


def commit(folder: Path, kind: Kind, written: Written) -> None:
    draft(folder, kind).rename(draft(folder, kind).with_suffix(""))
    settle(folder, kind, written)


def settle(folder: Path, kind: Kind, written: Written) -> None:
    if (new := current(folder, kind)) == folder:
        return
    for path in written(folder):
        path.unlink()
        with suppress(OSError):  # folders go only if nothing else is in them
            os.removedirs(path.parent)
    link_files(written(new), new, folder)
    remove(new)


def link_files(files: Iterable[Path], source: Path, target: Path) -> None:
    """Give each file its place under `target`, as a copy where the disk has no hard links."""
    for path in files:
        with atomic_write(target / path.relative_to(source)) as scratch:
            try:
                os.link(path, scratch)
            except OSError:
                shutil.copy(path, scratch)
