"""Writing a model's responses as JSON lines, each beside the columns of the row that it answers."""

import glob
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from support.data.rows import Row, normalized_name
from support.data.text_files import MAX_RECORD
from support.errors import UserError, note
from support.files import atomic_write

_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")  # for a terminal, splitlines or UTF-8


class Response(NamedTuple):
    row: Row
    text: str
    cut_off: bool
    more: dict[str, Any]  # columns to add


def check_out(out: str, inputs: Sequence[str | None]) -> None:
    """An existing file is replaced only if it holds responses of ours, and never if it is empty or is being read."""
    path = Path(out).expanduser()
    if not path.exists():
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UserError(f"out={out} can't be written: {folder} is not a folder that you may write to")
        return
    if not path.is_file():
        raise UserError(f"out={out} is not a file")
    for name in (os.path.expanduser(name) for name in inputs if name):
        files = [name, *glob.glob(name, recursive=True), *glob.glob(f"{glob.escape(name)}/**", recursive=True)]
        if any(os.path.isfile(file) and path.samefile(file) for file in files):
            raise UserError(f"out={out} is the input itself, or the run's data; choose another file")
    if not _holds_responses(path):
        raise UserError(f"out={out} exists, and was not written by looplab; choose another file, or remove it")


def _holds_responses(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            lines = iter(lambda: file.readline(4 * MAX_RECORD), b"")
            return {tuple(json.loads(line).keys())[-2:] for line in lines} == {("response", "cut_off")}
        except (ValueError, AttributeError, RecursionError):
            return False


def write_responses(out: str | None, responses: Iterable[Response]) -> None:
    """To a file that appears once it is whole, or to stdout."""
    renamed: dict[str, str] = {}
    lines = (_line(response, renamed) for response in responses)
    if out is None:
        sys.stdout.writelines(lines)
    else:
        with atomic_write(Path(out).expanduser().resolve()) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(lines)
        note(f"wrote {out}")
    for old, new in renamed.items():
        note(f"the rows' own column {old} was written as {new}")


def _line(response: Response, renamed: dict[str, str]) -> str:
    added = response.more | {"response": response.text, "cut_off": response.cut_off}
    own = response.row.as_saved()
    clashing = {name: _free_name(name, response.row) for name in own if normalized_name(name) in added}
    renamed |= clashing
    fields = {clashing.get(name, name): value for name, value in own.items()}
    text = json.dumps(fields | added, ensure_ascii=False, default=str)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def _free_name(name: str, row: Row) -> str:
    while normalized_name(name) in row.fields:
        name = f"given_{name}"
    return name
