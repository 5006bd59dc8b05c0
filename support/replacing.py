"""Replacing our files in a folder, which may also hold a user's. We replace only what a record accounts for.

New content is made in a draft inside the folder, and one rename makes it current, so the old or the new is always
complete. Its files are then linked into place; if that is interrupted, the next writer finishes it.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from support.data.tokenizer import GENERATION, GPT2_FILES, OURS, PRETRAINED_FILES, TOKENIZER_FILES
from support.errors import UserError
from support.files import atomic_write, remove
from support.folders import Kind, current, draft

Written = Callable[[Path], list[Path]]  # the files in a folder that we can show we wrote; what shows it comes last


def claim(folder: Path, kind: Kind, written: Written, needed: Iterable[Path], complaint: str) -> list[Path]:
    """Our files in the folder. Raises an error if any of the `needed` paths is taken by something else."""
    settle(folder, kind, written)
    ours = written(folder)
    if in_the_way := [path for path in needed if path.exists() and path not in ours]:
        raise UserError(f"{in_the_way[0]} {complaint}; move it away, or choose another out_dir")
    return ours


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


def tokenizer_files(folder: Path, recorded: list[str] | None) -> list[str]:
    """The names that a tokenizer may have been saved under in a folder. Release 0.1 did not record them."""
    if recorded is None:
        return [OURS, *GPT2_FILES] if (folder / OURS).exists() else [*PRETRAINED_FILES, GENERATION]
    return [name for name in TOKENIZER_FILES if name in recorded]
