"""Ctrl-C, and the signals that torchrun and schedulers send: the step finishes, and the run saves and exits."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from support.errors import UserError, note, say
from support.hardware import World
from support.runs.checkpoint import Progress
from support.runs.run_folder import RunFolder
from support.script import handling


class Stopped(Exception):
    """Raised on all ranks at the same point, once nothing is left to save."""


class Signals:
    def __init__(self, world: World) -> None:
        self._world, self._number = world, 0

    def were_sent(self) -> bool:
        """To any rank. The hosts vote, and no device is waited for."""
        return self._world.any(self._number > 0)

    def stop_if_sent(self) -> None:
        if self.were_sent():
            raise Stopped

    @contextmanager
    def caught(self, folder: RunFolder, progress: Progress) -> Iterator[None]:
        numbers = [getattr(signal, name) for name in ("SIGHUP", "SIGQUIT") if hasattr(signal, name)]
        numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        with handling([signal.SIGTERM, signal.SIGINT, *numbers], self._note):
            try:
                yield
            except Stopped:
                command = "the same command without overwrite" if folder.s.overwrite else "the same command"
                say(f"stopped and saved at step {progress.step}; {command} resumes")
                try:
                    folder.publish()  # the machine may be about to go
                except UserError as error:
                    note(str(error))
                self._world.wait()
                sys.exit(128 + (self._number or signal.SIGTERM))

    def _note(self, number: int, _: Any) -> None:
        if self._number == number == signal.SIGINT and self._world.size == 1:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._number = number
