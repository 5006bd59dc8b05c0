"""A user's mistake, and how messages reach the terminal. support/script.py turns the one into exit status 2."""

import errno
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class UserError(ValueError):
    """Something that the user can fix. The message names the cause and, where there is one, the way out."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise UserError(message)


def joined(ours: dict[str, Any], a_models: dict[str, Any]) -> dict[str, Any]:
    """Figures for one line of the log, none of which may hide another."""
    clashes = ", ".join(ours.keys() & a_models.keys())
    require(not clashes, f"a model's figures need other names than the trainer's: {clashes}")
    return ours | a_models


@contextmanager
def blaming(before: str, kinds: Any = UserError, after: str = "") -> Iterator[None]:
    """Exceptions of these kinds are the user's to fix. Their message comes between `before` and `after`."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{before}{error}{after}") from None


def optional(module: str, purpose: str, package: str | None = None) -> Any:
    """Import a package that is not among the core ones."""
    package = package or module.partition(".")[0]
    with blaming(f"{purpose} needs {package} (", ImportError, f"): pip install {package}"):
        return importlib.import_module(module)


def printable(text: str) -> str:
    """With the characters that would steer a terminal, or turn its text around, spelled out. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def show(text: str, file: TextIO | None = None) -> None:
    """Print a line. A terminal that has hung up is no reason not to save."""
    try:
        print(printable(text), file=file, flush=True)
    except OSError as error:
        if error.errno != errno.EIO:
            raise


def say(message: str, file: TextIO | None = None) -> None:
    """Print a line, once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        show(message, file)


def note(message: str) -> None:
    say(message, sys.stderr)
