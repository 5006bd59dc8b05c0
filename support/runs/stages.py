"""The bookkeeping that train.py calls before, during and after its loop."""

import math
from collections.abc import Callable

from support.errors import UserError
from support.evaluate import evenly_spaced
from support.optim import Optimizer
from support.runs import memory
from support.runs.plan import Steps
from support.runs.run import Run

_MAX_SKIPPED = 25  # consecutive updates that may be skipped as not finite; float16 needs a few to find its scale
_Scores = dict[str, float]


def _print_plan(run: Run, steps: Steps, compiled: bool, sharded: bool, schedule: Callable[..., float]) -> None:
    s, progress = run.settings, run.progress
    run.say_plan(steps.mean_tokens, steps.mean_flops, compiled, sharded)
    if depths := steps._describe_depths():
        run.say(depths)
    if run.resumed:
        next_lr = schedule(s, min(progress.step, steps.count - 1), steps.count)
        run.say(f"resuming from step {progress.step}; lr goes from {progress.lr:.3g} to {next_lr:.3g}")
        run.say_if_branch_departs(schedule)


def _fit_into_memory(run: Run, steps: Steps) -> memory.Fit:
    estimate = memory.Memory(run.settings, run.job, run.world, steps.greatest_depth)
    fit = memory.fit(run.settings, estimate)
    run.say(fit.describe(run.settings, estimate))
    return fit


def _validates_on_a_sample(run: Run) -> bool:
    return len(evenly_spaced(run.job.val, run.settings.eval_tokens)) < len(run.job.val)


def _score_base_model(run: Run, score: Callable[..., _Scores]) -> _Scores | None:
    """A resumed run instead repeats an evaluation that a signal cut short, and returns its scores."""
    job, progress = run.job, run.progress
    if job.base and not run.resumed:
        limits = [run.settings.eval_tokens, None] if _validates_on_a_sample(run) else [None]
        progress.base_val_loss = [job.score_as_base(score, job.val, max_tokens=n)["loss"] for n in limits]
        run.say(f"the base model has val_loss {progress.base_val_loss[-1]:.4f}")
    if not progress.owes_evaluation:
        return None
    scores = run.validate(score)
    run.amend()
    return scores


def _check_skipped_updates(run: Run, optimizer: Optimizer) -> None:
    run.progress.skipped += optimizer.newly_skipped()
    if optimizer.skipped_in_a_row() >= min(_MAX_SKIPPED, run.progress.steps):
        raise UserError(
            f"the loss or its gradient was not finite in the last {optimizer.skipped_in_a_row()} updates, none "
            "of which reached the weights; try a lower lr, or another dtype"
        )


def _finish(run: Run, score: Callable[..., _Scores], scores: _Scores | None) -> None:
    """`scores` are the last evaluation's. They are reused if they are of the whole split and of these very weights."""
    job, progress = run.job, run.progress
    extra = job.finish(run, score) if job.finish else {}  # a fine-tune goes back to its best adapter here
    went_back = job.finish and progress.best_step != progress.step
    if scores is None or _validates_on_a_sample(run) or went_back:
        scores = score(job.val)
    if not math.isfinite(scores["loss"]):
        raise UserError("the run diverged: its validation loss is not finite. Try a lower lr")
    run.finish(scores, extra)
