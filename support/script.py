"""Running a script's `main`: a user's mistake becomes one message on stderr, and exit status 2."""

import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from support.errors import UserError, show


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


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
            raise UserError(f"out of memory: {advice}. ({str(error)[:200]})") from None
        raise


@contextmanager
def handling_stops(handler: Callable[[int], None]) -> Iterator[None]:
    """Meanwhile, the handler gets Ctrl-C and the signals that torchrun and schedulers send."""
    optional = [getattr(signal, name) for name in ("SIGHUP", "SIGQUIT") if hasattr(signal, name)]
    heeded = [number for number in optional if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in [signal.SIGTERM, signal.SIGINT, *heeded]}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
