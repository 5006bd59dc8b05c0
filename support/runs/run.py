"""A run as the loop sees it: resumed if there is something to resume, then logged, saved and finished.

Every rank makes every call, and the first one does the writing.
"""

import dataclasses
import math
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from support import replacing
from support.batches import ENDLESS, Layout
from support.errors import UserError, _handling, note, show
from support.evaluate import perplexity
from support.files import remove
from support.hardware import World
from support.optim import Optimizer
from support.parallel import Weights, gathered
from support.published import adapter
from support.runs import checkpoint, legacy, resuming, run_folder
from support.runs.checks import BUDGETS
from support.runs.job import Job
from support.runs.loading import lazy
from support.runs.memory import Fit
from support.runs.mirror import Mirror
from support.runs.plan import Budget
from support.runs.runlog import RunLog


class _Signalled(Exception):
    pass


@dataclass
class Progress:
    steps: int  # the budget
    step: int = 0
    tokens: int = 0
    flops: float = 0.0
    train_seconds: float = 0.0
    lr: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    base_val_loss: list[float] | None = None  # of `init_from`: on the windows of the evaluations, and on all
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    skipped: int = 0  # updates that were not finite, and so were not applied
    first_loss: float | None = None  # of the first step's batch, before any update
    owes_evaluation: bool = False  # a signal cut this step's short
    shallow_steps: int = 0  # that come before the looping starts, as first planned
    kept_steps: list[int] = field(default_factory=list)  # all that keep_steps has ever named
    departure: str = ""  # of a branch: why it is not the run that its settings would give from the start
    parent: list[Any] | None = None  # of a branch: its parent's run_id, and the step at which it left it
    predates: list[str] = field(default_factory=list)  # options that its config file did not have when it began

    def note_loss(self, val_loss: float) -> bool:
        """Whether this step is the best so far, as which it is then remembered."""
        is_best = val_loss < (math.inf if self.best_loss is None else self.best_loss)
        if is_best:
            self.best_step, self.best_loss = self.step, val_loss
        return is_best


def _as_numbers(value: Any) -> Any:
    """A number or nested lists of them, from those or from tensors and arrays."""
    if isinstance(value, list | tuple):
        return [_as_numbers(item) for item in value]
    return gathered(value).tolist() if hasattr(value, "tolist") else value


class Run:
    def __init__(self, settings: Any, job: Job, world: World, steps: int, budget: Budget | None = None) -> None:
        self.settings, self.job, self.world = settings, job, world
        self.folder = Path(settings.out_dir).expanduser()
        self.progress = Progress(steps, shallow_steps=budget.shallow_steps if budget else 0)
        self.resumed: Path | None = None  # the checkpoint: its own, or on its first start a branch's parent
        self.finished = False
        self.signal = 0
        self.fit = Fit(settings.micro_batch, settings.gradient_checkpointing)  # until set_up has settled any auto
        self._budget = budget
        steps_with = budget.steps_with if budget else lambda _: steps
        self._experiment = resuming._Experiment(settings, job, self.folder, self.progress.shallow_steps, steps_with)
        self._parent: dict[str, Any] | None = None  # the state of `resumed`, if that is another run's
        self._from_the_start = self.progress  # the plan, had there been no checkpoint
        self._log: RunLog | None = None
        self._writes_to = self.folder  # or a draft in it, until this run has a checkpoint to replace another's with
        self._mirror = None
        if settings.hub_model_id and world.rank == 0:
            self._mirror = Mirror(settings.hub_model_id, self.folder, self._experiment.differences)
        self._since, self._logged = 0.0, Progress(steps)
        self._origin = job.base.origin if job.base else None
        self._whole = job.params["params_trainable"] == job.params["params"]  # else the rest is the base's
        self._source, self._versions = checkpoint.source_digests(job.model), checkpoint.versions()

    def config(self) -> dict[str, Any]:
        """Every setting, as in config.json."""
        given = dataclasses.asdict(self.settings)
        unused = {"overwrite", *(key for key in BUDGETS if given[key] is None)}
        return {key: value for key, value in given.items() if key not in unused} | self.job.model_keys

    def own_progress(self) -> Progress | None:
        """That of its newest checkpoint. Refuses what `open` would, with no change to the folder."""
        found = self._experiment.starting_point(self.settings.overwrite)
        return Progress(**found[1]["progress"]) if found and found[0].is_relative_to(self.folder) else None

    @contextmanager
    def open(self) -> Iterator["Run"]:
        with ExitStack() as stack:
            found = None
            if self.world.rank == 0:
                stack.enter_context(run_folder.locked(self.folder))
                found = self._find_checkpoint()
            found, complete = self.world.share((found, (self.folder / run_folder.COMPLETE).exists()))
            if found and found[0].is_relative_to(self.folder):
                self._resume(complete, *found)
            elif found:
                self._branch(*found)
            self._keep_steps()
            if self.world.rank == 0 and not self.finished:
                self._log = self._begin()
                stack.callback(self._log.close)
            yield self

    def _find_checkpoint(self) -> tuple[Path, dict[str, Any]] | None:
        """The one to resume from. After a restart by torchrun, `overwrite` counts only if it has not yet happened."""
        is_still_due = not self.world.restarted or replacing.draft(self.folder, "run").exists()
        overwrite = self.settings.overwrite and is_still_due
        run_folder.claim(self.folder, overwrite, [*adapter.FILES, *self.job.tokenizer.files] if self.job.lora else [])
        if self._mirror:
            self._mirror.pull(overwrite)
        return self._experiment.starting_point(overwrite)

    def _imagine_branch(self) -> None:
        """Plan as `open` would, from its parent or from its own checkpoint, with no change to any folder."""
        found = self._experiment.starting_point(self.settings.overwrite, checks_data=bool(self.job.fingerprint))
        assert found
        if found[0].is_relative_to(self.folder):
            self._go_on_from(*found)
        else:
            self._branch(*found)

    def _branch(self, folder: Path, parent: dict[str, Any]) -> None:
        self._parent = parent
        self.settings.earlier_budgets = ()
        self._go_on_from(folder, self._experiment.as_branched(parent))

    def say_if_branch_departs(self, learning_rate: Callable[[Any, int, int], float]) -> None:
        if self._parent:
            steps, shallow_steps = self._from_the_start.steps, self._from_the_start.shallow_steps
            why = resuming.departure(self.settings, self._parent, steps, shallow_steps, learning_rate)
            self.progress.departure = why
            if why:
                note(f"this branch will not end where a run with its budget would have: {why}")

    def _keep_steps(self) -> None:
        progress, saved = self.progress, checkpoint.steps_in(self.folder)
        progress.kept_steps = sorted({*progress.kept_steps, *self.settings.keep_steps})
        missed = [n for n in self.settings.keep_steps if n > progress.steps or (n <= progress.step and n not in saved)]
        if missed:
            note(f"keep_steps: this run has no checkpoint at step {missed[0]}, and will not come to it")

    def _resume(self, complete: bool, folder: Path, state: dict[str, Any]) -> None:
        self._go_on_from(folder, state)
        steps, was = self.progress.steps, state["progress"]
        extension = (was["step"], was["steps"]) if was["steps"] < steps else ()
        self.settings.earlier_budgets = (*state["earlier_budgets"], *extension)
        self.finished = complete and self.progress.step == steps
        if self.finished:
            note(f"{self.folder} has finished its {steps} steps; a larger budget would extend it")

    def _go_on_from(self, folder: Path, state: dict[str, Any]) -> None:
        self.resumed = folder
        self._experiment.keep_defaults(state)
        self.progress = Progress(**state["progress"] | {"steps": self._experiment.steps_after(state)})
        self._logged = dataclasses.replace(self.progress)
        if self._budget:
            self._budget.shallow_steps = self.progress.shallow_steps
        if not folder.is_dir():
            raise UserError(f"rank {self.world.rank} can't see {folder}: out_dir must be on a shared disk")
        checkpoint.note_changed_source(state["source"], self._source, "this run's last checkpoint")

    def _begin(self) -> RunLog:
        remove(replacing.draft(self.folder, "run"))
        run_folder.check_unpinned(self.folder / "adapter")
        if (self._parent or not self.resumed) and run_folder.has_results(self.folder):
            self._writes_to = replacing.draft(self.folder, "run")
            note(f"the run in {self.folder} stays until this one has saved its first checkpoint")
        run_folder.begin(self._writes_to, self.config(), 0 if self._parent else self.progress.step)
        if self._parent and self.resumed:
            run_folder.inherit_log(self._writes_to, self.resumed.resolve().parents[1], self.progress.step)
        if self._origin and not self._origin["hub"] and not self._whole:
            run_folder.pin(Path(self._origin["name"]))
        log = RunLog(self.folder, self.settings, self.config(), self.progress.run_id, self.progress.steps)
        log.folder = self._writes_to
        return log

    def weights(self) -> Weights:
        """What the model starts from: the base, then whatever this run has trained."""
        job = self.job
        if not self.resumed:
            return job._starting_weights(self.settings.seed) if job.base else {}
        frozen = job.base.weights() if job.base and not self._whole else {}
        return frozen | lazy(checkpoint.read_tensors(self.resumed, "model"))

    def best(self) -> tuple[int, dict[str, Tensor]]:
        """The step of the best checkpoint, and its tensors."""
        found = None
        if self.world.rank == 0:
            folder, state = checkpoint.best(self.folder)
            found = state["progress"]["step"], checkpoint.read_tensors(folder, "model")
        return self.world.share(found)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Those that torchrun forwards only set `signal`, so that the step finishes. A second Ctrl-C does not wait."""

        def handle(number: int, _: Any) -> None:
            if self.signal == number == signal.SIGINT and self.world.size == 1:
                raise KeyboardInterrupt
            self.signal = number

        numbers = [getattr(signal, name) for name in ("SIGHUP", "SIGQUIT") if hasattr(signal, name)]
        numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        with _handling([signal.SIGTERM, signal.SIGINT, *numbers], handle):
            try:
                yield
            except _Signalled:  # in an evaluation after the last save
                self.stop()

    def must_stop(self) -> bool:
        """Whether any rank has had a signal. The hosts vote, and no device is waited for."""
        return self.world.any(self.signal > 0)

    def stop(self) -> NoReturn:
        """After the save. The machine may be about to go, so the mirror gets the checkpoint first."""
        command = "the same command without overwrite" if self.settings.overwrite else "the same command"
        self.say(f"stopped and saved at step {self.progress.step}; {command} resumes")
        try:
            self.publish()
        except UserError as error:
            note(str(error))
        self.world.wait()
        sys.exit(128 + (self.signal or signal.SIGTERM))

    def _steps(self, interval: float) -> int:
        return math.ceil(interval if interval >= 1 else interval * self.progress.steps)

    def is_due(self, interval: float) -> bool:
        return self.progress.step % self._steps(interval) == 0 or self.progress.step == self.progress.steps

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def stop_clock(self) -> None:
        self.world.synchronize()
        self.progress.train_seconds += time.perf_counter() - self._since

    def say(self, message: str) -> None:
        if self.world.rank == 0:
            show(message)

    def say_plan(self, tokens: float, flops: float, compiled: bool, sharded: bool) -> None:
        """`tokens` and `flops` are those of an average step."""
        job, world, steps = self.job, self.world, self.progress.steps
        total, without_embeddings, active, trainable = job.params.values()
        rows, epochs = f"{len(job.train):,}", f"{steps * self.settings.batch_size / len(job.train):.3g} epochs, "
        if len(job.train) == ENDLESS:
            rows, epochs = "endless", ""
        how = [str(world.dtype).removeprefix("torch."), *["compiled"] * compiled, *["fsdp"] * sharded]
        self.say(
            f"model   {job.arch}: {total:,} parameters ({without_embeddings:,} without embeddings, {active:,} active, "
            f"{trainable:,} train)\n"
            f"data    {rows} training sequences, {len(job.val):,} to validate, tokenizer {job.tokenizer.name}\n"
            f"budget  {steps:,} steps of {tokens:,.0f} tokens: {epochs}{steps * flops:.3g} FLOPs\n"
            f"device  {world.size} x {world.name}, {', '.join(how)}; writing to {self.folder}"
        )
        for line in job._describe_base():
            self.say(line)

    def _write(self, values: dict[str, Any], seconds_left: float | None = None) -> None:
        if self._log:
            where = {key: getattr(self.progress, key) for key in ("step", "tokens", "flops", "train_seconds")}
            self._log.write(where | values, seconds_left)

    def log_step(self, values: dict[str, Any]) -> None:
        """The step's figures, with the speed since the last such line."""
        now, before, self._logged = self.progress, self._logged, dataclasses.replace(self.progress)
        seconds = now.train_seconds - before.train_seconds
        row: dict[str, Any] = {key: _as_numbers(value) for key, value in values.items()}
        if now.step == 1 and math.isfinite(row["loss"]):
            now.first_loss = row["loss"]
        row |= {"perplexity": perplexity(row["loss"]), "lr": now.lr, "peak_memory_gb": self.world.peak_memory()}
        row["tokens_per_second"] = (now.tokens - before.tokens) / seconds
        row["flops_per_second"] = (now.flops - before.flops) / seconds
        if self.world.peak_flops:
            row["mfu"] = row["flops_per_second"] / self.world.peak_flops
        self._write(row, seconds / (now.step - before.step) * (now.steps - now.step))

    def _validation(self, scores: dict[str, float], whole: bool) -> dict[str, float]:
        row = {f"val_{key}": scores[key] for key in ("loss", "bpb", "exact_match") if key in scores}
        if base := self.progress.base_val_loss:
            row["base_val_loss"] = base[-1 if whole else 0]
        return row

    def log_validation(self, scores: dict[str, float]) -> None:
        self._write(self._validation(scores, whole=False))

    def interruptible(self, layout: Layout) -> Layout:
        """For evaluations, which a signal cuts short: there may be little time to save and to push."""

        def check() -> None:
            if self.must_stop():
                raise _Signalled

        return dataclasses.replace(layout, before_each=check)

    def validate(self, score: Callable[..., dict[str, float]]) -> dict[str, float] | None:
        """Evaluate and log. If a signal cuts that short, the resumed run makes up for it."""
        self.progress.owes_evaluation = True
        try:
            scores = score(self.job.val, max_tokens=self.settings.eval_tokens)
        except _Signalled:
            return None
        self.progress.owes_evaluation = False
        self.log_validation(scores)
        self.progress.note_loss(scores["loss"])
        return scores

    def amend(self) -> None:
        """Put an evaluation that was made up for into the checkpoint that lacked it."""
        if self._log and self.resumed:
            checkpoint.amend(self.resumed, dataclasses.asdict(self.progress))

    def save(self, optimizer: Optimizer) -> None:
        job, progress = self.job, self.progress
        weights = job.model.state_dict()
        if not self._whole:  # the rest is the base's
            weights = {name: weights[name] for name in job._new_tensors} | optimizer.params
        tensors: dict[str, dict[str, Any]] = {"model": {}, "optimizer": {}}
        for file, values in (("model", weights), ("optimizer", optimizer.state_dict())):
            for name, value in values.items():
                if not (value := gathered(value.detach())).isfinite().all():
                    raise UserError(f"{name} is not finite at step {progress.step}; nothing was saved. Try a lower lr")
                if self._log:
                    tensors[file][name] = value.cpu()
        if self._log:
            state = {
                "arch": job.arch,
                "model": dataclasses.asdict(job.model.config),
                "origin": self._origin,
                "base": None if self._whole else self._origin,
                "lora": dataclasses.asdict(job.lora) if job.lora else None,
                "progress": dataclasses.asdict(progress),
                "experiment": self._experiment.identity(),
                "source": self._source,
                "reading": legacy.READING,
                "seed": job.base.seed if job.base else self.settings.seed,
                "earlier_budgets": list(self.settings.earlier_budgets),
                **self._versions,
            }
            try:
                self._log.sync()
                checkpoint.save(checkpoint.folder_of(self._writes_to, progress.step), state, tensors, job.tokenizer)
                if self._writes_to != self.folder:
                    replacing.commit(self.folder, "run", run_folder.written)
                    self._writes_to = self._log.folder = self.folder
            except OSError as error:
                raise UserError(
                    f"could not save step {progress.step} in {self.folder}: {error.strerror}. The earlier checkpoints "
                    "are intact; make room, and run the same command again, without overwrite"
                ) from None
            interval = self._steps(self.settings.save_interval)
            run_folder.prune(self.folder, self.settings.keep_last, interval, progress.best_step, progress.kept_steps)
            if self._mirror and progress.step < progress.steps and not self.signal:
                self._mirror.push()
        self.world.wait()  # no rank goes on, or leaves, before the checkpoint is complete

    def finish(self, scores: dict[str, float], extra: dict[str, Any]) -> None:
        progress, summary = self.progress, self._validation(scores, whole=True) | extra
        start, end = summary.get("base_val_loss", progress.first_loss), scores["loss"]
        worse = start is not None and end > start
        if self._log:
            totals = {key: getattr(progress, key) for key in ("steps", "tokens", "flops", "train_seconds")}
            health: dict[str, Any] = {"skipped_updates": progress.skipped, "worse_than_start": worse}
            health |= {"departure": progress.departure} if progress.departure else {}
            run_folder.finish(self.folder, summary | totals | health | self.job.params | self._versions)
        shown = ", ".join(f"{key} {value:.4f}" for key, value in summary.items() if isinstance(value, float))
        if "test_accuracy" in summary and "test_exact_match" not in summary:
            shown += " (accuracy is by token; eval.py --generate=True scores whole answers)"
        self.say(f"finished {self.folder} in {progress.train_seconds:.1f} s of training: {shown}")
        if progress.skipped:
            note(f"warning: {progress.skipped} of {progress.steps} updates were not finite, and were skipped")
        if worse:
            note(f"warning: the run ended worse than it began, at {end:.4g} from {start:.4g}. Try a lower lr")

    def publish(self) -> None:
        if self._mirror:
            self._mirror.push(wait=True)
