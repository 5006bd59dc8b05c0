"""How a user's mistake becomes one message on stderr and exit status 2."""

import errno
import importlib
import io
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO


class UserError(Exception):
    """Something that the user can fix. The message names the cause and, where there is one, the way out."""


_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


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


def note(message: str) -> None:
    """Say something on stderr, once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        show(message, sys.stderr)


def optional(module: str, purpose: str, package: str | None = None) -> Any:
    """Import a package that is not among the core ones."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UserError(f"{purpose} needs {package} ({error}): pip install {package}") from None


@contextmanager
def _as_user_error(kinds: Any, before: str = "", after: str = "") -> Iterator[None]:
    """Exceptions of these kinds are the user's to fix. Their message comes between `before` and `after`."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{before}{error}{after}") from None


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(w in str(error) for w in ("out of memory", "can't allocate memory")):
            raise UserError(f"out of memory: {advice}. ({str(error)[:200]})") from None
        raise


@contextmanager
def _handling(signals: list[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def run_script(main: Callable[[list[str]], object]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # samples are not ASCII, though a locale may be
    try:
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as starting.py left it
            signal.signal(signal.SIGINT, signal.default_int_handler)
        with explain_out_of_memory("the model or the data is too large for this machine"):
            main(sys.argv[1:])
    except BrokenPipeError:  # as in `sample.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if the first rank has the same error, torchrun ends this one before it repeats it
        show(f"error: {error}", sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
