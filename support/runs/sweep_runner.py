"""Training and scoring the runs of a sweep, with its table kept up to date."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from support import paths
from support.errors import note, show
from support.files import lock_for, read_json, write_json
from support.runs import code, sweep_folder
from support.runs.sweep_folder import Trial, by_arm
from support.runs.sweep_plan import Planned
from support.script import handling

_ROOT = Path(__file__).parents[2]


class Workers:
    """Runs scripts side by side, each on its own GPU or its own part of the cores."""

    def __init__(self, jobs: int | None, gpus: int) -> None:
        self.jobs = jobs or gpus or 1
        self.signal = 0  # that asked us to stop
        self._running: set[subprocess.Popen[bytes]] = set()
        self._free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()  # each slot is an environment
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // self.jobs, 1))}
        for i in range(self.jobs):
            self._free.put(threads | {"CUDA_VISIBLE_DEVICES": visible[i % gpus]} if gpus else threads)

    def run(self, script: str, arguments: list[str], log: Path) -> str | None:
        """Its output is added to the log. Returns why it failed, or None."""
        slot = self._free.get()
        try:
            with log.open("ab") as file:
                command = [sys.executable, str(_ROOT / script), *arguments]
                process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | slot)
            self._running.add(process)
            if self.signal:
                process.terminate()
            status = process.wait()
            self._running.remove(process)
        finally:
            self._free.put(slot)
        if status < 0:
            return f"killed by {signal.Signals(-status).name}"
        return last_line(log).removeprefix("error: ") if status else None

    def passing_on_signals(self) -> AbstractContextManager[None]:
        """The runs then finish their step and save."""

        def handle(number: int, _: Any) -> None:
            self.signal = number
            for process in list(self._running):
                process.terminate()

        return handling([signal.SIGTERM, signal.SIGINT], handle)


def last_line(log: Path) -> str:
    return log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]


class Runner:
    def __init__(self, folder: Path, keys: list[str], workers: Workers) -> None:
        self.folder, self.keys, self.workers = folder, keys, workers
        self.trials: list[Trial] = []
        self._test = sweep_folder.read_test(folder)
        self._scored = sweep_folder.TestLosses()
        self.test_failures: list[str] = []
        self._flags: dict[Path, list[str]] = {}
        self._lock = threading.Lock()

    def run(self, plans: list[Planned]) -> None:
        self.trials += [plan.trial for plan in plans]
        self._flags |= {plan.trial.folder: plan.flags for plan in plans}
        for plan in plans:
            if plan.finished:
                self._record(plan.trial, None)
            else:
                self._test.losses.pop(plan.trial.folder.as_posix(), None)
        self._for_each(self._train, [plan for plan in plans if not plan.finished])

    def test(self, data: str, config: dict[str, Any]) -> None:
        flags = [f"--data={data}", "--json=True", *(f"--{key}={config[key]}" for key in ("device", "data_dir"))]
        best = [trial for arm in by_arm(self.trials).values() for trial in sweep_folder.best(arm)]
        self._for_each(lambda trial: self._score(trial, data, flags), best)

    def winners(self) -> list[Trial]:
        return [best[0] for arm in by_arm(self.trials).values() if (best := sweep_folder.best(arm))]

    def _write(self) -> None:
        for trial in self.trials:
            if trial.status == "finished":
                trial.figures = self._test.added_to(read_json(self.folder / trial.folder / "summary.json"), trial)
        sweep_folder.write(self.folder, self.keys, self.trials, self._test)

    def _for_each(self, work: Callable[[Any], str | None], items: list[Any]) -> None:
        self._write()
        with ThreadPoolExecutor(self.workers.jobs) as pool:
            for i, done in enumerate(as_completed([pool.submit(work, item) for item in items]), start=1):
                if line := done.result():
                    show(f"{i}/{len(items)} {line}")
                self._write()
        if self.workers.signal:
            note("stopped; the same command resumes")
            sys.exit(128 + self.workers.signal)

    def _train(self, plan: Planned) -> str | None:
        trial, run = plan.trial, self.folder / plan.trial.folder
        if self.workers.signal:
            return None
        with lock_for(run):  # a run that has outlived a killed sweep is left to finish
            pass
        with tempfile.TemporaryDirectory() as scratch:
            write_json(config := Path(scratch, "config.json"), plan.config)
            failure = self.workers.run("train.py", [str(config), *plan.flags], run / "train.log")
        if failure and self.workers.signal:
            return None
        if not failure and (edited := code.edited_files(plan.source, sweep_folder.source_of(run))):
            failure = f"{edited} changed while the sweep was running"
        self._record(trial, failure)
        result = sweep_folder.result_of([trial])
        return f"{trial.folder}: {trial.status}" + ("" if failure else f", {result} {trial.figures[result]:.4f}")

    def _record(self, trial: Trial, failure: str | None) -> None:
        trial.figures = {} if failure else read_json(self.folder / trial.folder / "summary.json")
        trial.status = f"failed: {failure}" if failure else "finished"

    def _score(self, trial: Trial, data: str, flags: list[str]) -> str | None:
        run = self.folder / trial.folder
        if self.workers.signal:
            return None
        if failure := self.workers.run(
            "eval.py", [f"--model={run}", *flags, *self._flags[trial.folder]], run / "train.log"
        ):
            self.test_failures.append(f"{trial.folder}: {failure}")
            return f"{trial.folder}: test_data could not be scored"
        scores = json.loads(last_line(run / "train.log"))
        with self._lock:
            self._test = self._scored  # earlier figures may be of other content
            self._test.data, self._test.losses[trial.folder.as_posix()] = paths.shareable(data), scores["loss"]
            if "exact_match" in scores:
                self._test.exact_matches[trial.folder.as_posix()] = scores["exact_match"]
        return f"{trial.folder}: test_loss {scores['loss']:.4f}"
