"""How a user's mistake becomes one message on stderr and exit status 2."""

import importlib
import io
import os
import sys
import time
from collections.abc import Callable
from typing import Any


class UserError(Exception):
    """Something that the user can mend. The message names the cause and, where there is one, the way out."""


def note(message: str) -> None:
    """Say something on stderr, once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def optional(module: str, purpose: str, package: str | None = None) -> Any:
    """Import a package that is not among the core ones."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UserError(f"{purpose} needs {package} ({error}): pip install {package}") from None


def run_script(main: Callable[[list[str]], object]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # samples are not ASCII, though a locale may be
    try:
        main(sys.argv[1:])
    except BrokenPipeError:  # as in `sample.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if the first rank has the same error, torchrun ends this one before it repeats it
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
