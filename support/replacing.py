"""Replacing what we wrote in a folder that may also hold a user's files, so that the old or the new always stands.

The new content is made in a draft inside the folder. One rename makes that the folder's current content. Its files are
then linked into place; whoever writes to the folder next finishes that, if it was interrupted.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from support.files import atomic_write, remove

Written = Callable[[Path], list[Path]]  # the files in a folder that we can show we wrote; what shows it comes last
_NEXT = ".looplab-next"


def draft(folder: Path) -> Path:
    return folder / f"{_NEXT}.partial"


def current(folder: Path) -> Path:
    """Where to read the folder's content."""
    return folder / _NEXT if (folder / _NEXT).is_dir() else folder


def commit(folder: Path, written: Written) -> None:
    draft(folder).rename(folder / _NEXT)
    settle(folder, written)


def settle(folder: Path, written: Written) -> None:
    if (new := current(folder)) == folder:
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
