"""A run's evaluations: of its base at the start, of a sample on the way, and of the whole splits at the end."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from support.data.sequences import Sequences, evenly_spaced
from support.errors import note, require, say
from support.evaluate import Scorer, Scores
from support.experiment import Experiment
from support.runs.checkpoint import Progress
from support.runs.run_folder import RunFolder
from support.runs.stopping import Stopped
from support.runs.weights import as_base


@dataclass
class Validator:
    experiment: Experiment
    progress: Progress
    folder: RunFolder
    scorer: Scorer  # its batches raise Stopped after a signal, since there may be little time to save and to push
    borrowed: dict[str, Any]  # fingerprints of the tensors that came from the base
    _latest: Scores | None = None

    def before_training(self, is_new: bool) -> None:
        """Score the base model. A resumed run instead repeats an evaluation that was cut short."""
        progress, val = self.progress, self.experiment.data.val
        if is_new and self.experiment.base:
            limits = [self.experiment.s.eval_tokens, None] if self._takes_a_sample() else [None]
            progress.base_val_loss = [self.score_base(val, limit)["loss"] for limit in limits]
            say(f"the base model has val_loss {progress.base_val_loss[-1]:.4f}")
        if progress.owes_evaluation:
            self.validate()
            self.folder.amend(progress)

    def score_base(self, sequences: Sequences, max_tokens: int | None = None) -> Scores:
        assert self.experiment.base
        scorer = replace(self.scorer, model=as_base(self.experiment, self.scorer.layout.world), max_tokens=max_tokens)
        return scorer.score(sequences, self.experiment.base.config.default_depth())

    def validate(self) -> None:
        """Score and log. If a signal cuts that short, the resumed run makes up for it."""
        progress = self.progress
        progress.owes_evaluation, self._latest = True, None
        with suppress(Stopped):
            scores = replace(self.scorer, max_tokens=self.experiment.s.eval_tokens).score(self.experiment.data.val)
            progress.owes_evaluation, self._latest = False, scores
            self.folder.log(progress, self._figures(scores, whole=False))
            best_by = self.experiment.s.best_by or "loss"
            loss = 1 - scores[best_by] if best_by == "exact_match" else scores[best_by]
            if loss < (math.inf if progress.best_loss is None else progress.best_loss):
                progress.best_step, progress.best_loss = progress.step, loss

    def test(self, as_base: bool = False) -> Scores:
        """On the test split, if the data has one."""
        test = self.experiment.data.test
        scores = (self.score_base if as_base else self.scorer.score)(test) if test else {}
        prefix = "base_test" if as_base else "test"
        return {
            f"{prefix}_{key}": scores[key] for key in ("loss", "perplexity", "accuracy", "exact_match") if key in scores
        }

    def finish(self, tested: dict[str, Any]) -> None:
        """Score the whole validation split, unless these weights just have been, and write the summary."""
        progress, scores = self.progress, self._latest
        if not scores or self._takes_a_sample() or tested.get("best_step", progress.step) != progress.step:
            scores = self.scorer.score(self.experiment.data.val)
        require(math.isfinite(scores["loss"]), "the run diverged: its validation loss is not finite. Try a lower lr")

        results = self._figures(scores, whole=True) | tested
        start, end = results.get("base_val_loss", progress.first_loss), scores["loss"]
        is_worse = start is not None and end > start
        summary = results | {key: getattr(progress, key) for key in ("steps", "tokens", "flops", "train_seconds")}
        summary |= {"skipped_updates": progress.skipped, "worse_than_start": is_worse}
        remarks = {"departure": progress.departure, "best_by": self.experiment.s.best_by}
        summary |= {key: value for key, value in remarks.items() if value}
        self.folder.finish(summary | self.experiment.params)

        shown = ", ".join(f"{key} {value:.4f}" for key, value in results.items() if isinstance(value, float))
        if "test_accuracy" in results and "test_exact_match" not in results:
            shown += " (accuracy is by token; eval.py --generate=True scores whole answers)"
        say(f"finished {self.folder.path} in {progress.train_seconds:.1f} s of training: {shown}")
        if progress.skipped:
            note(f"warning: {progress.skipped} of {progress.steps} updates were not finite, and were skipped")
        if is_worse:
            note(f"warning: the run ended worse than it began, at {end:.4g} from {start:.4g}. Try a lower lr")

    def _takes_a_sample(self) -> bool:
        val = self.experiment.data.val
        return len(evenly_spaced(val, self.experiment.s.eval_tokens)) < len(val)

    def _figures(self, scores: Scores, whole: bool) -> dict[str, Any]:
        figures = {f"val_{key}": scores[key] for key in ("loss", "bpb", "exact_match") if key in scores}
        if base := self.progress.base_val_loss:
            figures["base_val_loss"] = base[-1 if whole else 0]
        return figures
