"""A copy of one run in a private Hub repository. Once training has begun, a failure here never stops it."""

import re
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import checkpoint, folders, paths, replacing, restore, run_files
from support.data.tokenizer import TOKENIZER_FILES
from support.errors import UserError, note
from support.files import atomic_write, remove
from support.hub import explain, retried
from support.script import handling_stops

_IN_A_CHECKPOINT = [
    "state.json",
    "model.pt",
    "optimizer.pt",
    "code/*",
    *(f"tokenizer/{name}" for name in TOKENIZER_FILES),
]
_STALE = [folders.COMPLETE, "summary.json", *(f"checkpoints/step_*/{name}" for name in _IN_A_CHECKPOINT)]
_OF_A_NEW_REPOSITORY = {".gitattributes", "README.md"}
_OF_A_RUN = {"config.json", "metrics.jsonl", "adapter", "checkpoints", *run_files.RESULTS}


class Mirror:
    def __init__(self, repo: str, run: Path, differences: Callable[[Any], dict[str, str]], overwrite: bool) -> None:
        """`differences` compares a checkpoint's state with the run's experiment."""
        from huggingface_hub import HfApi

        self._api, self._repo, self._run, self._differences = HfApi(), repo, run, differences
        self._thread = threading.Thread(daemon=True)
        self._error: Exception | None = None
        self._is_created = False
        self._pull(overwrite)

    def __enter__(self) -> "Mirror":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """The last push: at the run's end, or after a signal, since the machine may be about to go."""
        if kind is None:
            self.push(wait=True)
        elif kind is SystemExit:
            try:
                with handling_stops(lambda _: None):  # a scheduler may repeat its signal
                    self.push(wait=True)
            except UserError as error:
                note(str(error))

    def _remote_step(self, local: Path) -> int:
        """Of the mirrored run, or 0. Refuses a repository that is public, or holds anything but the local run."""
        if not self._is_created:
            self._repo = retried(self._api.create_repo, self._repo, private=True, exist_ok=True).repo_id
            self._is_created = True
        info = retried(self._api.repo_info, self._repo)
        if info.private is False:
            raise self._refusal("is public")
        names = {file.rfilename for file in info.siblings or []}
        found = (re.fullmatch(r"checkpoints/step_(\d+)/state\.json", name) for name in names)
        newest = max(filter(None, found), key=lambda match: int(match[1]), default=None)
        expected = _OF_A_NEW_REPOSITORY | (_OF_A_RUN if newest else set())
        if others := [name for name in names if name.partition("/")[0] not in expected]:
            raise self._refusal(f"holds something that is not a run, such as {min(others)}")
        if newest is None:
            return 0
        with tempfile.TemporaryDirectory() as scratch:
            path = retried(self._api.hf_hub_download, self._repo, newest[0], revision=info.sha, local_dir=scratch)
            if not (state := checkpoint.sound_state(Path(path).parent)):
                raise self._refusal(f"holds something that is not a run, or is damaged: {newest[0]}")
        changes = self._differences(checkpoint.upgraded(state, Path(self._repo, newest[0]).parent))
        changes.pop("branch_from", None)  # which may have moved. That, and these, are checked once the run is here
        changes.pop("rules", None)
        if changes:
            raise self._refusal(f"holds another experiment: {'; '.join(changes.values())}")
        if (ours := checkpoint.peek(local)) and ours["progress"]["run_id"] != state["progress"]["run_id"]:
            raise self._refusal(f"holds another run of this experiment, at step {int(newest[1])}")
        return int(newest[1])

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"hub_model_id={self._repo} {reason}. Name another, or change or delete that one on the Hub")

    def _pull(self, overwrite: bool) -> None:
        """Check the repository before training. On a machine that has none of the run, fetch it."""
        resumes_locally = bool(checkpoint.by_step(self._run)) and not overwrite
        try:
            step = self._remote_step(self._run)
            if step and overwrite:
                raise self._refusal(f"holds this run at step {step}, which is further along than a new start")
            if step and not resumes_locally:
                note(f"fetching the run from {self._repo}, where it is at step {step}")
                self._fetch()
        except UserError:
            raise
        except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
            problem = explain(f"hub_model_id={self._repo}", error)
            if not resumes_locally:
                raise UserError(f"{problem}. It may hold this run, so training does not start over") from None
            note(f"{problem}. Training goes on from the local checkpoint")

    def _fetch(self) -> None:
        draft = folders.draft(self._run, "run")
        users = [name for name in run_files.RESULTS if (self._run / name).exists()]  # with no run here, none is ours
        try:
            remove(draft)
            retried(self._api.snapshot_download, self._repo, local_dir=draft, ignore_patterns=users)
            restore.latest(draft)  # raises unless one is sound
            replacing.commit(self._run, "run", run_files.written)
        finally:
            remove(draft)

    def push(self, wait: bool = False) -> None:
        """Upload in the background, unless the last upload is still under way. With `wait`, a failure is an error."""
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()  # they would draw over the training log
        if self._thread.is_alive():
            if not wait:
                return
            self._thread.join()
        scratch = self._run / ".push.partial"  # hard links, so that the run can prune while the upload goes on
        try:
            remove(scratch)
            shared = [path for path in run_files.written(self._run) if path.name != paths.PRIVATE]
            replacing.link_files(shared, self._run, scratch)
            with atomic_write(scratch / "metrics.jsonl") as log:  # the one file that grows in place
                shutil.copy(self._run / "metrics.jsonl", log)
            self._thread = threading.Thread(target=self._upload, args=(scratch, wait), daemon=True)
            self._thread.start()
        except OSError as error:
            self._fail(error, wait)
        if wait:
            if self._thread.is_alive():
                self._thread.join()
            if self._error:
                raise UserError(
                    f"the run is safe in {self._run}, but the push to {self._repo} failed: {self._error}\n"
                    "Run the same command again, without overwrite, to retry"
                )

    def _upload(self, scratch: Path, quiet: bool) -> None:
        try:
            step = max(checkpoint.by_step(scratch))
            if (remote := self._remote_step(scratch)) > step:
                raise UserError(f"it holds step {remote}, which is further along than step {step}")
            commit = {"folder_path": scratch, "commit_message": f"Step {step}", "delete_patterns": _STALE}
            retried(self._api.upload_folder, repo_id=self._repo, **commit)
            self._error = None
            if remote < step:
                self._forget_history(step)
        except Exception as error:
            self._fail(error, quiet)
        finally:
            remove(scratch)

    def _forget_history(self, step: int) -> None:
        """Pruned checkpoints would stay in it, and count against the quota."""
        try:
            retried(self._api.super_squash_history, self._repo, commit_message=f"Step {step}")
        except Exception as error:
            note(f"step {step} is pushed, but older checkpoints stay in the history of {self._repo}: {error}")

    def _fail(self, error: Exception, quiet: bool) -> None:
        self._error = error
        if not quiet:
            note(f"the push to {self._repo} failed, and training goes on: {error}")
