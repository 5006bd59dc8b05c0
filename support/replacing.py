"""Replacing what we wrote in a folder that may also hold a user's files, so that the old or the new always stands.

The new content is made in a draft inside the folder. One rename makes that the folder's current content. Its files are
then linked into place; whoever writes to the folder next finishes that, if it was interrupted.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from support.files import atomic_write, remove

Kind = Literal["run", "shards"]  # one folder may hold both
Written = Callable[[Path], list[Path]]  # the files in a folder that we can show we wrote; what shows it comes last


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
