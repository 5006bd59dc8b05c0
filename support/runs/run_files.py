"""The files in a run's folder: which of them are ours, and which checkpoints it keeps."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from support import folders, paths
from support.data.tokenizer import saved_files
from support.errors import UserError, note
from support.files import atomic_write, remove, write_json
from support.runs import checkpoint

COMPLETE = "TRAINING_COMPLETE"
_PINNED = "PINNED"
RESULTS = [COMPLETE, "summary.json", *folders.TABLES]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_config.json", "looplab.json"]  # besides the tokenizer's
_OF_A_FINISHED_MODEL = ["config.json", *RESULTS[1:]]
_LOG_LINE = re.compile(rb'{"step": \d+, "tokens": \d+, "flops": [^,]+, "train_seconds": ')
WHERE = ("step", "tokens", "flops", "train_seconds")  # in every line of the log


def is_ours(path: Path) -> bool:
    """For one of the files at the top of a run's folder."""
    if path.suffix == ".json" or not path.is_file():
        return bool(folders.record(path))
    with path.open("rb") as file:
        head = file.readline(200)
    return not head or (path.name == "metrics.jsonl" and bool(_LOG_LINE.match(head)))


def _ours_among(folder: Path, names: list[str]) -> list[Path]:
    return [folder / name for name in names if is_ours(folder / name)]


def _checkpoints(run: Path) -> list[Path]:
    return [checkpoint.folder_of(run, step) for step in checkpoint.steps_in(run)]


def _adapter_files(folder: Path) -> list[Path]:
    if folder.is_symlink() or not (record := folders.record(folder / "looplab.json")):
        return []
    names = [*saved_files(folder, record.get("tokenizer_files")), *ADAPTER_FILES]
    return [folder / name for name in names if (folder / name).exists()]


def written(run: Path) -> list[Path]:
    """Every file that a run wrote here. Those that show others to be ours come after them."""
    log = _ours_among(run, ["metrics.jsonl"])
    saved = []
    for folder in _checkpoints(run):
        if not folder.is_symlink() and (files := checkpoint.files_of(folder)):
            saved += _ours_among(folder, _OF_A_FINISHED_MODEL) + files
    config = _ours_among(run, ["config.json"]) if log or saved else []  # alone, it is a user's copy of some run's
    config += [run / paths.PRIVATE] if config and (run / paths.PRIVATE).is_file() else []
    return _ours_among(run, RESULTS) + _adapter_files(run / "adapter") + config + saved + log


def _others_in(folder: Path, ours: list[Path]) -> list[Path]:
    if folder.is_symlink():  # a user made that, and what it leads to may be another run's
        return [folder]
    return sorted({path for path in folder.rglob("*") if not path.is_dir()} - set(ours))


def claim(run: Path, overwrite: bool, in_adapter: Iterable[str] = ()) -> None:
    """Refuse a folder in which a user's file is in a run's way, or with `overwrite` would have to go.

    `in_adapter` are the names that a fine-tune will write in its adapter's folder.
    """

    def needed() -> Iterator[Path]:
        for folder in _checkpoints(run):
            if folder.is_dir() and not _others_in(folder, []):  # a kill left it empty
                remove(folder)
        yield from (run / name for name in ("config.json", "metrics.jsonl", "summary.json", COMPLETE))
        yield from (run / "adapter" / name for name in in_adapter)
        yield from filter(Path.is_file, [run / "checkpoints", run / "adapter"])
        yield from itertools.filterfalse(checkpoint.is_ours, _checkpoints(run))

    ours = folders.claim(run, "run", written, needed(), "is not a run's, or is damaged")
    if has_results(run) and not overwrite and not _checkpoints(run):
        raise UserError(f"{run} holds results, but no checkpoint to resume; choose another out_dir, or overwrite it")
    for folder in _checkpoints(run) if overwrite else []:
        check_unpinned(folder)
        if not checkpoint.files_of(folder):
            _set_aside(folder)
        elif others := _others_in(folder, ours):
            raise UserError(f"overwrite would remove {folder}, but {others[0]} is not a run's; move it away")


def has_results(run: Path) -> bool:
    return any(path.name not in ("config.json", "metrics.jsonl", paths.PRIVATE) for path in written(run))


def check_unpinned(folder: Path) -> None:
    if (folder / _PINNED).exists():
        raise UserError(
            f"this run would replace {folder}, which a fine-tune needs. Choose another out_dir, or if none does any "
            f"more, delete {folder / _PINNED}"
        )


def _set_aside(folder: Path) -> None:
    """A damaged checkpoint is never deleted."""
    names = (folder.with_suffix(f".damaged{n or ''}") for n in itertools.count())
    folder.rename(next(name for name in names if not name.exists()))


def rewind(run: Path, step: int, options: dict[str, Any], log: list[dict[str, Any]]) -> None:
    """Make the folder say what it said at `step`, with these lines in its log."""
    if step and (run / COMPLETE).exists():
        _keep_finished(run)
    for path in [*_ours_among(run, RESULTS), *(run / "checkpoints").glob(".step_*.partial")]:
        remove(path)
    for later in checkpoint.steps_in(run):
        if later > step:  # so it was found damaged
            _set_aside(checkpoint.folder_of(run, later))
    with atomic_write(run / "metrics.jsonl") as scratch:
        scratch.write_text("".join(json.dumps(row) + "\n" for row in log))
    write_json(run / "config.json", options)


def _keep_finished(run: Path) -> None:
    """Before a finished run goes on, its model gets the settings and the results. That also keeps it from pruning."""
    folder, _ = checkpoint.final(run)
    files = [path for path in _ours_among(run, _OF_A_FINISHED_MODEL) if not (folder / path.name).exists()]
    folders.link_files(files, run, folder)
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


def prune(run: Path, keep_last: int, save_interval: int, best_step: int | None, named: Iterable[int] = ()) -> None:
    """Keep the named, the best and the last `keep_last`. A save between the regular ones counts only while newest.

    A checkpoint that has gained a file stays too, be that PINNED, a finished run's results, or a user's.
    """
    *older, newest = checkpoint.steps_in(run)
    regular = [step for step in older if step % save_interval == 0]
    for step in set(older) - {*named, best_step, *[*(regular or older[-1:]), newest][-keep_last:]}:
        folder = checkpoint.folder_of(run, step)
        if not _others_in(folder, checkpoint.files_of(folder)):
            remove(folder)


def pin(base: Path) -> None:
    """Keep a checkpoint or an adapter from being pruned or replaced, because a fine-tune refers to it."""
    if (base / "state.json").exists() or folders.record(base / "looplab.json"):
        with suppress(OSError):  # a folder that can't be written to is not being pruned either
            (base / _PINNED).touch()


def keep_result(run: Path, name: str, result: dict[str, Any]) -> None:
    """For eval.py's tables. A run that can't be written to can still be scored."""
    if (run / name).exists() and not is_ours(run / name):
        note(f"not kept for plot.py, since {run / name} is not a run's")
        return
    try:
        write_json(run / name, result)
    except OSError as error:
        note(f"not kept for plot.py: {error}")
