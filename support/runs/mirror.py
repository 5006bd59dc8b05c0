"""A copy of a run's folder in a private Hub repository. A failure here never stops training or deletes a file."""

import os
import re
import shutil
import threading
from pathlib import Path

from support.errors import UserError, note
from support.files import remove
from support.runs import checkpoint
from support.runs.run_folder import COMPLETE

_FILES = ["config.json", "metrics.jsonl", "summary.json", "adapter", "checkpoints", COMPLETE]


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


class Mirror:
    def __init__(self, repo: str, run: Path) -> None:
        from huggingface_hub import HfApi

        self._api, self._repo, self._run = HfApi(), repo, run
        self._thread = threading.Thread(daemon=True)
        self._error: Exception | None = None

    def _remote_step(self) -> int:
        self._repo = self._api.create_repo(self._repo, private=True, exist_ok=True).repo_id
        names = (
            re.fullmatch(r"checkpoints/step_(\d+)/state.json", name) for name in self._api.list_repo_files(self._repo)
        )
        return max((int(name[1]) for name in names if name), default=0)

    def pull(self) -> None:
        """On a machine that has none of the run, fetch it."""
        scratch = self._run / ".pull.partial"
        try:
            if checkpoint.steps_in(self._run) or not (step := self._remote_step()):
                return
            note(f"fetching the run from {self._repo}, where it is at step {step}")
            self._api.snapshot_download(self._repo, local_dir=scratch)
            for name in _FILES:
                if (scratch / name).exists():
                    remove(self._run / name)
                    (scratch / name).rename(self._run / name)
            remove(scratch)
        except Exception as error:
            note(f"could not read {self._repo}, and training goes on without what it holds: {error}")

    def push(self, wait: bool = False) -> None:
        """Upload in the background, unless the last upload is still under way. With `wait`, a failure is an error."""
        if self._thread.is_alive():
            if not wait:
                return
            self._thread.join()
        scratch = self._run / ".push.partial"  # hard links, so that the run can prune while the upload goes on
        try:
            remove(scratch)
            scratch.mkdir()
            for path in (self._run / name for name in _FILES):
                if path.is_dir():
                    shutil.copytree(
                        path, scratch / path.name, copy_function=_link, ignore=shutil.ignore_patterns("*.damaged")
                    )
                elif path.exists():
                    shutil.copy(path, scratch)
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
                    "Run the same command again to retry"
                )

    def _upload(self, scratch: Path, quiet: bool) -> None:
        try:
            step = checkpoint.steps_in(scratch)[-1]
            if (remote := self._remote_step()) > step:
                raise UserError(f"it holds step {remote}, which is further along than step {step}")
            stale = ["checkpoints/*", "summary.json", COMPLETE]
            self._api.upload_folder(
                repo_id=self._repo, folder_path=scratch, commit_message=f"Step {step}", delete_patterns=stale
            )
            self._error = None
        except Exception as error:
            self._fail(error, quiet)
        finally:
            remove(scratch)

    def _fail(self, error: Exception, quiet: bool) -> None:
        self._error = error
        if not quiet:
            note(f"the push to {self._repo} failed, and training goes on: {error}")
