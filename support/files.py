"""Atomic writes, reading JSON and tensors, and telling whether a file has changed."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from support.errors import UserError, blaming

WHOLLY_HASHED = 64 << 20  # bytes; larger files are sampled


def flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file or folder. A folder first loses its name, so that half of it never passes for all of it."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.endswith(".partial"):
        shutil.rmtree(path)
    else:
        remove(_partial(path))
        shutil.rmtree(path.rename(_partial(path)))


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error in writing, such as a full disk, has no path of its own."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch name to write a file or a folder to. It becomes `path` once it is all on the disk."""
    scratch = _partial(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(scratch)
    try:
        with naming(path):
            yield scratch
            for part in [*scratch.rglob("*"), scratch]:
                flush(part)
        scratch.replace(path)  # which fails on a folder that has anything in it
        flush(path.parent)
    finally:
        remove(scratch)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    with blaming(f"{path} is not valid JSON: ", (ValueError, RecursionError)):
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold one JSON object")
    return value


def lock_for(folder: Path) -> FileLock:
    folder.mkdir(parents=True, exist_ok=True)
    if (path := folder / ".lock").exists() and (path.is_dir() or path.stat().st_size):  # locking would empty it
        raise UserError(f"{path} is not a lock of ours; move it away, or choose another folder")
    return FileLock(path)


def natural_order(path: Path) -> list[Any]:
    """A fixed order on every system, with part2 before part10."""
    return [[int(s) if i % 2 else s for i, s in enumerate(re.split(r"([0-9]+)", str(path)))], str(path)]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """A hash of a file's size and content: all of it up to 64 MiB, else 64 evenly spaced mebibytes."""
    size = path.stat().st_size
    starts = range(0, size, 1 << 20) if size <= WHOLLY_HASHED else [i * (size - (1 << 20)) // 63 for i in range(64)]
    state = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in starts:
            file.seek(start)
            state.update(file.read(1 << 20))
    return state.hexdigest()[:16]


def locked(folder: Path) -> Any:
    """For a `with`. The system holds the lock, so it dies with its process."""
    try:
        return lock_for(folder).acquire(timeout=2)
    except Timeout:
        raise UserError(f"another run is using {folder}; choose another --out_dir") from None
