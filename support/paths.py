"""Keeping absolute paths, and so users' names, out of the files that are uploaded or shared.

Those files have only a path's last name, as in ".../book.txt". The whole paths are in a run's `.paths`, which is never
uploaded.
"""

from pathlib import Path
from typing import Any

from support.files import write_json

ELIDED = ".../"
PRIVATE = ".paths"


def shareable(name: Any) -> Any:
    """A checkpoint or an adapter keeps the name of its run, too."""
    if str(name).startswith("task:/"):  # its file is found by its name
        return f"task:{Path(name).name}"
    if not (isinstance(name, str) and Path(name).is_absolute()):
        return name
    path = Path(name)
    kept = 3 if path.parent.name == "checkpoints" else 2 if path.name == "adapter" else 1
    return ELIDED + "/".join(path.parts[1:][-kept:])


def shareable_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: shareable(value) for key, value in options.items()}


def is_elided(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(ELIDED)


def remember(run: Path, options: dict[str, Any]) -> None:
    write_json(run / PRIVATE, {key: value for key, value in options.items() if shareable(value) != value})
