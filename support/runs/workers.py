"""Running scripts side by side, each on a GPU or a share of the cores of its own."""

import os
import queue
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_ROOT = Path(__file__).parents[2]


class Workers:
    def __init__(self, jobs: int | None, gpus: int) -> None:
        self.jobs = jobs or gpus or 1
        self.signal = 0  # that asked us to stop
        self._running: set[subprocess.Popen[bytes]] = set()
        self._free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()  # each place is an environment
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // self.jobs, 1))}
        for i in range(self.jobs):
            self._free.put(threads | {"CUDA_VISIBLE_DEVICES": visible[i % gpus]} if gpus else threads)

    def run(self, script: str, arguments: list[str], log: Path) -> str | None:
        """Its output is added to the log. Returns why it failed, or None."""
        place = self._free.get()
        try:
            with log.open("ab") as file:
                command = [sys.executable, str(_ROOT / script), *arguments]
                process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | place)
            self._running.add(process)
            if self.signal:
                process.terminate()
            status = process.wait()
            self._running.remove(process)
        finally:
            self._free.put(place)
        if status < 0:
            return f"killed by {signal.Signals(-status).name}"
        return last_line(log).removeprefix("error: ") if status else None

    @contextmanager
    def passing_on_signals(self) -> Iterator[None]:
        """The runs then finish their step and save."""

        def handle(number: int, _: Any) -> None:
            self.signal = number
            for process in list(self._running):
                process.terminate()

        before = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def last_line(log: Path) -> str:
    return log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
