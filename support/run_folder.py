"""Writing to a run's folder: its options, and its checkpoints, of which it keeps the last few and the best."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from support import checkpoint, code, folders, paths
from support.archs import FILES
from support.checkpoint import Progress, by_step
from support.data.tokenizer import Tokenizer
from support.errors import UserError
from support.files import flush, remove, write_json


def is_empty(run: Path) -> bool:
    return all(path.name == ".lock" for path in run.iterdir())


def begin(run: Path, options: dict[str, Any], base: str | None) -> None:
    """The log comes first, since a config.json is ours only beside one."""
    (writes_to(run) / "metrics.jsonl").touch()
    write_json(writes_to(run) / "config.json", paths.shareable_options(options))
    files = {f"{path.name} {run.stat().st_ino}": str(path) for path in map(code.file_of, FILES)}  # see named_for
    paths.remember(writes_to(run), options | files | {"base": base})


def writes_to(run: Path) -> Path:
    """The folder, or a draft in it until this run has a checkpoint to replace another's with."""
    return folders.draft(run, "run") if folders.draft(run, "run").is_dir() else run


def save(
    run: Path,
    record: dict[str, Any],
    progress: Progress,
    files: dict[str, dict[str, Tensor]],
    tokenizer: Tokenizer,
    module: str,
) -> None:
    try:
        flush(writes_to(run) / "metrics.jsonl")  # the lines that lead up to it must be on the disk too
        folder = checkpoint.folder_of(writes_to(run), progress.step)
        checkpoint.save(folder, record | {"progress": asdict(progress)}, files, tokenizer, module)
        if writes_to(run) != run:
            from support import replacing, run_files

            replacing.commit(run, "run", run_files.written)
    except OSError as error:
        raise UserError(
            f"could not save step {progress.step} in {run}: {error.strerror}. The earlier checkpoints are intact; "
            "make room, and run the same command again, without overwrite"
        ) from None


def prune(run: Path, progress: Progress, keep_last: int, save_interval: float) -> None:
    """Keep the named, the best and the last `keep_last`. A save between the regular ones counts only while newest.

    A checkpoint that has gained a file stays too, be that PINNED, a finished run's results, or a user's.
    """
    *older, newest = saved = by_step(run)
    regular = [step for step in older if step % progress.every(save_interval) == 0]
    last = [*(regular or older[-1:]), newest][-keep_last:]
    for step in set(older) - {*progress.kept_steps, progress.best_step, *last}:
        if not checkpoint.others_in(saved[step], checkpoint.files_of(saved[step])):
            remove(saved[step])
