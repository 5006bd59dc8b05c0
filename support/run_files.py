"""A run's folder that has something in it already: which of those files are ours, and going back to a checkpoint."""

import itertools
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from support import checkpoint, folders, paths, replacing
from support.checkpoint import Progress, by_step
from support.data.tokenizer import TOKENIZER_FILES, Tokenizer
from support.errors import UserError, note, require
from support.files import atomic_write, remove
from support.folders import COMPLETE, PINNED, WHERE
from support.restore import final

RESULTS = [COMPLETE, "summary.json", *folders.TABLES]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_config.json", "looplab.json"]  # besides the tokenizer's
_OF_A_FINISHED_MODEL = ["config.json", *RESULTS[1:]]
_LOG_LINE = re.compile(rb'{"step": \d+, "tokens": \d+, "flops": [^,]+, "train_seconds": ')


def is_ours(path: Path) -> bool:
    """For one of the files at the top of a run's folder."""
    if path.suffix == ".json" or not path.is_file():
        return bool(folders.record(path))
    with path.open("rb") as file:
        head = file.readline(200)
    return not head or (path.name == "metrics.jsonl" and bool(_LOG_LINE.match(head)))


def _ours_among(folder: Path, names: list[str]) -> list[Path]:
    return [folder / name for name in names if is_ours(folder / name)]


def _is_a_checkpoint(folder: Path) -> bool:
    """Whether this is a checkpoint, if perhaps a damaged one."""
    saved = all(zipfile.is_zipfile(folder / name) for name in ("model.pt", "optimizer.pt"))
    saved = saved and (folder / "state.json").exists()
    return bool(checkpoint.files_of(folder)) or (
        saved and any((folder / "tokenizer" / name).exists() for name in TOKENIZER_FILES)
    )


def _adapter_files(folder: Path) -> list[Path]:
    if folder.is_symlink() or not (record := folders.record(folder / "looplab.json")):
        return []
    names = [*replacing.tokenizer_files(folder, record.get("tokenizer_files")), *ADAPTER_FILES]
    return [folder / name for name in names if (folder / name).exists()]


def written(run: Path) -> list[Path]:
    """Every file that a run wrote here. Those that show others to be ours come after them."""
    log = _ours_among(run, ["metrics.jsonl"])
    saved = []
    for folder in by_step(run).values():
        if not folder.is_symlink() and (files := checkpoint.files_of(folder)):
            saved += _ours_among(folder, _OF_A_FINISHED_MODEL) + files
    config = _ours_among(run, ["config.json"]) if log or saved else []  # alone, it is a user's copy of some run's
    config += [run / paths.PRIVATE] if config and (run / paths.PRIVATE).is_file() else []
    return _ours_among(run, RESULTS) + _adapter_files(run / "adapter") + config + saved + log


def claim(run: Path, overwrite: bool, of_an_adapter: Tokenizer | None) -> None:
    """Refuse a folder in which a user's file is in a run's way, or with `overwrite` would have to go.

    A fine-tune also writes an adapter, with this tokenizer.
    """
    in_adapter = [*ADAPTER_FILES, *of_an_adapter.files] if of_an_adapter else []

    def needed() -> Iterator[Path]:
        for folder in by_step(run).values():
            if folder.is_dir() and not checkpoint.others_in(folder, []):  # a kill left it empty
                remove(folder)
        yield from (run / name for name in ("config.json", "metrics.jsonl", "summary.json", COMPLETE))
        yield from (run / "adapter" / name for name in in_adapter)
        yield from filter(Path.is_file, [run / "checkpoints", run / "adapter"])
        yield from itertools.filterfalse(_is_a_checkpoint, by_step(run).values())

    ours = replacing.claim(run, "run", written, needed(), "is not a run's, or is damaged")
    is_stuck = not overwrite and not by_step(run) and _has_results(run)
    require(not is_stuck, f"{run} holds results, but no checkpoint to resume; choose another out_dir, or overwrite it")
    for folder in by_step(run).values() if overwrite else []:
        _check_unpinned(folder)
        if not checkpoint.files_of(folder):
            _set_aside(folder)
        elif others := checkpoint.others_in(folder, ours):
            raise UserError(f"overwrite would remove {folder}, but {others[0]} is not a run's; move it away")


def _has_results(run: Path) -> bool:
    return any(path.name not in ("config.json", "metrics.jsonl", paths.PRIVATE) for path in written(run))


def _check_unpinned(folder: Path) -> None:
    if (folder / PINNED).exists():
        raise UserError(
            f"this run would replace {folder}, which a fine-tune needs. Choose another out_dir, or if none does any "
            f"more, delete {folder / PINNED}"
        )


def _set_aside(folder: Path) -> None:
    """A damaged checkpoint is never deleted."""
    names = (folder.with_suffix(f".damaged{n or ''}") for n in itertools.count())
    folder.rename(next(name for name in names if not name.exists()))


def rewind(run: Path, resumed: Path | None, progress: Progress) -> None:
    """Make the folder say what it said when the checkpoint `resumed` was saved, which may be a branch's parent's."""
    remove(folders.draft(run, "run"))
    _check_unpinned(run / "adapter")
    log = read_metrics(resumed.parent.parent) if resumed else []
    is_its_own = resumed in by_step(run).values()
    if not is_its_own and _has_results(run):
        note(f"the run in {run} stays until this one has saved its first checkpoint")
        run = folders.draft(run, "run")
    if resumed and is_its_own and checkpoint.sound_state(resumed).get("format") != checkpoint.FORMAT:
        checkpoint.amend(resumed, Progress(**checkpoint.peek(resumed)["progress"]))  # that needs the old config.json
    if (run / COMPLETE).exists():
        _keep_finished(run)
    for path in [*_ours_among(run, RESULTS), *(run / "checkpoints").glob(".step_*.partial")]:
        remove(path)
    for step, folder in by_step(run).items():
        if step > progress.step:  # so it was found damaged
            _set_aside(folder)

    # Later lines will be written again, and so will that of a validation which the checkpoint does not know of
    kept = [row for row in log if row["step"] + ("val_loss" in row and progress.owes_evaluation) <= progress.step]
    with atomic_write(run / "metrics.jsonl") as scratch:
        scratch.write_text("".join(json.dumps(row) + "\n" for row in kept))


def _keep_finished(run: Path) -> None:
    """Before a finished run goes on, its model gets the settings and the results. That also keeps it from pruning."""
    folder, _ = final(run)
    files = [path for path in _ours_among(run, _OF_A_FINISHED_MODEL) if not (folder / path.name).exists()]
    replacing.link_files(files, run, folder)
    note(f"the finished model stays in {folder}, with its config.json and its results")


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl; a kill may have torn the last one."""
    path, rows = run / "metrics.jsonl", []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], start=1):
        row = None
        with suppress(ValueError, RecursionError):
            row = json.loads(line)
        if isinstance(row, dict) and all(isinstance(row.get(key), int | float) for key in WHERE):
            rows.append(row)
        elif line.strip():
            raise UserError(f"{path} is damaged in line {number}; delete that line, or move the file away")
    return rows
