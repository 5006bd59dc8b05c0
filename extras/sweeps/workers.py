"""Running scripts side by side, each on its own GPU or its own part of the cores."""

import os
import queue
import subprocess
import sys
from pathlib import Path

import torch

_ROOT = Path(__file__).parents[2]


class Workers:
    def __init__(self, jobs: int | None, gpus: int) -> None:
        self.jobs = jobs or gpus or 1
        self.signal = 0  # that has asked us to stop
        self._running: set[subprocess.Popen[bytes]] = set()
        self._free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()  # each slot is an environment
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // self.jobs, 1))}
        for i in range(self.jobs):
            self._free.put(threads | {"CUDA_VISIBLE_DEVICES": visible[i % gpus]} if gpus else threads)

    def run(self, script: str, arguments: list[str], log: Path) -> str | None:
        """Its output is added to the log. Returns why it failed, or None."""
        slot, command = self._free.get(), [sys.executable, str(_ROOT / script), *arguments]
        try:
            with log.open("ab") as file:
                process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | slot)
            self._running.add(process)
            if self.signal:
                process.terminate()
            status = process.wait()
            self._running.remove(process)
        finally:
            self._free.put(slot)
        if status < 0:
            return f"killed by the signal {-status}"
        return last_line(log).removeprefix("error: ") if status else None

    def pass_on(self, signal: int) -> None:
        """The runs then finish their step, and save."""
        self.signal = signal
        for process in list(self._running):
            process.terminate()


def last_line(log: Path) -> str:
    return log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
