"""All that a run reads from its folder and writes to it. Every rank makes every call, and the first does the work."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from support import folders, paths
from support.errors import UserError, note, require
from support.experiment import Experiment
from support.files import atomic_write, flush, locked, remove, write_json
from support.hardware import World
from support.parallel import gathered
from support.plan import Plan
from support.runs import checkpoint, code, resuming, run_files
from support.runs.checkpoint import Progress
from support.runs.resuming import Start
from support.runs.run_files import ADAPTER_FILES, COMPLETE, WHERE, read_metrics
from support.runs.runlog import RunLog

if TYPE_CHECKING:
    from train import Settings


class RunFolder(ExitStack):
    """The folder stays locked, and the trackers open, until its `with` ends."""

    def __init__(self, s: Settings, world: World) -> None:
        super().__init__()
        self.s, self.path, self._world = s, s.folder, world
        self._writes_to = self.path  # or a draft in it, until this run has a checkpoint to replace another's with
        self._log: RunLog | None = None  # on the first rank
        self._mirror: Any = None
        self._versions = checkpoint.versions()
        self._state: dict[str, Any] = {}  # what all its checkpoints have in common
        self._save_interval = 1  # in steps

    def find_start(self, plan: Plan) -> Start | None:
        """None if the run has finished."""
        start = self._world.share(self._claim(plan) if self._world.rank == 0 else None)
        is_hidden = start and start.checkpoint and not start.checkpoint.is_dir()
        require(not is_hidden, f"rank {self._world.rank} can't see {self.path}: out_dir must be on a shared disk")
        return start

    def _claim(self, plan: Plan) -> Start | None:
        s, experiment = self.s, plan.experiment
        self.enter_context(locked(self.path))
        # After a restart by torchrun, overwrite counts only if it has not yet happened
        overwrite = s.overwrite and (not self._world.restarted or folders.draft(self.path, "run").exists())
        run_files.claim(
            self.path, overwrite, [*ADAPTER_FILES, *experiment.data.tokenizer.files] if experiment.lora else []
        )
        if s.hub_model_id:
            from support.runs.mirror import Mirror

            self._mirror = Mirror(s.hub_model_id, self.path, partial(resuming.differences_of_a_copy, plan))
            self._mirror.pull(overwrite)

        start = resuming.find_start(plan, overwrite)
        progress, saved = start.progress, checkpoint.steps_in(self.path)
        progress.kept_steps = sorted({*progress.kept_steps, *s.keep_steps})
        if missed := [n for n in s.keep_steps if n > progress.steps or (n <= progress.step and n not in saved)]:
            note(f"keep_steps: this run has no checkpoint at step {missed[0]}, and will not come to it")
        if progress.step == progress.steps and (self.path / COMPLETE).exists():
            note(f"{self.path} has finished its {progress.steps} steps; a larger budget would extend it")
            return None
        return start

    def begin(self, plan: Plan, start: Start) -> None:
        if self._world.rank:
            return
        experiment, self._save_interval = plan.experiment, plan.every(self.s.save_interval)
        base, resumes = experiment.base, start.checkpoint and not start.is_a_new_branch
        remove(folders.draft(self.path, "run"))
        run_files.check_unpinned(self.path / "adapter")
        if not resumes and run_files.has_results(self.path):
            self._writes_to = folders.draft(self.path, "run")
            note(f"the run in {self.path} stays until this one has saved its first checkpoint")
        log = []
        if start.checkpoint:  # a branch's curves start with its parent's
            run = self.path if resumes else start.checkpoint.resolve().parents[1]
            log = [row for row in read_metrics(run) if _is_before(row, start.progress)]
        options, origin = paths.shareable_options(experiment.options()), base and base.shareable_origin()
        run_files.rewind(self._writes_to, start.progress.step if resumes else 0, options, log)
        paths.remember(self._writes_to, experiment.options(), base.origin["name"] if base else None)
        if base and experiment.needs_its_base and not base.origin["hub"]:
            run_files.pin(Path(base.origin["name"]))

        self._log = self.enter_context(closing(RunLog(self.s, options, start.progress.run_id)))
        self._state = {
            "arch": experiment.arch,
            "origin": origin,
            "base": origin if experiment.needs_its_base else None,
            "lora": experiment.lora and asdict(experiment.lora),
            "experiment": resuming.identity(experiment),
            "source": code.of_run(experiment),
            "earlier_rules": self.s.earlier_rules,
            "trained_on_chats": experiment.data.are_chats,
            "seed": base.seed if base else self.s.seed,
            "earlier_budgets": list(start.earlier_budgets),
            **self._versions,
        }

    def log(self, progress: Progress, figures: dict[str, Any]) -> None:
        if self._log:
            row = {key: getattr(progress, key) for key in WHERE} | figures
            self._log.write(self._writes_to / "metrics.jsonl", row, progress.steps)

    def save(self, plan: Plan, progress: Progress, push: bool, **files: dict[str, Tensor]) -> None:
        """`files` are the model's tensors and the optimizer's. With `push`, the mirror gets them in the background."""
        on_host: dict[str, dict[str, Tensor]] = {file: {} for file in files}
        for file, tensors in files.items():
            for name, tensor in tensors.items():
                whole = gathered(tensor.detach())
                cause = f"{name} is not finite at step {progress.step}"
                is_a_weight = not name.startswith(("slot ", "group "))  # a carried state may use -inf as a mask
                require(not is_a_weight or whole.isfinite().all(), f"{cause}; nothing was saved. Try a lower lr")
                if self._log:
                    on_host[file][name] = whole.cpu()
        if self._log:
            self._write_checkpoint(plan.experiment, progress, on_host)
            self._prune(progress)
            if self._mirror and push:
                self._mirror.push()
        self._world.wait()  # no rank goes on, or leaves, before the checkpoint is complete

    def _write_checkpoint(self, experiment: Experiment, progress: Progress, files: dict[str, Any]) -> None:
        state = self._state | {"model": asdict(experiment.model.config), "progress": asdict(progress)}
        try:
            flush(self._writes_to / "metrics.jsonl")  # the lines that lead up to it must be on the disk too
            checkpoint.save(
                checkpoint.folder_of(self._writes_to, progress.step), state, files, experiment.data.tokenizer
            )
            if self._writes_to != self.path:
                folders.commit(self.path, "run", run_files.written)
                self._writes_to = self.path
        except OSError as error:
            raise UserError(
                f"could not save step {progress.step} in {self.path}: {error.strerror}. The earlier checkpoints are "
                "intact; make room, and run the same command again, without overwrite"
            ) from None

    def amend(self, progress: Progress) -> None:
        """Record this step's evaluation in its checkpoint, which was saved before it."""
        if self._log:
            flush(self.path / "metrics.jsonl")
            checkpoint.amend(checkpoint.folder_of(self.path, progress.step), progress)
            self._prune(progress)  # there may be a new best

    def _prune(self, progress: Progress) -> None:
        run_files.prune(self.path, self.s.keep_last, self._save_interval, progress.best_step, progress.kept_steps)

    def best(self) -> tuple[int, dict[str, Tensor]]:
        """The step of the best checkpoint, and its tensors."""
        found = None
        if self._log:
            folder, state = checkpoint.best(self.path)
            found = state["progress"]["step"], checkpoint.read_tensors(folder, "model")
        return self._world.share(found)

    def finish(self, summary: dict[str, Any]) -> None:
        if self._log:
            write_json(self.path / "summary.json", summary | self._versions)
            with atomic_write(self.path / COMPLETE) as scratch:
                scratch.touch()

    def publish(self) -> None:
        if self._mirror:
            self._mirror.push(wait=True)


def _is_before(row: dict[str, Any], saved: Progress) -> bool:
    """Whether this line of the log was written before a checkpoint. Later ones will be written again."""
    if row["step"] == saved.step and "val_loss" in row:
        return not saved.owes_evaluation
    return row["step"] <= saved.step
