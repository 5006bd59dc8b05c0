"""One checkpoint: a folder that appears whole or not at all, and is the same under DDP, FSDP and compile.

state.json      format, the model's config, progress, and a checksum of every other file
model.pt        every tensor, but for those that are still as a base model has them
optimizer.pt
tokenizer/
"""

import math
import re
import subprocess
import uuid
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from support import folders
from support.data.tokenizer import TOKENIZER_FILES, Tokenizer
from support.errors import UserError, blaming, note
from support.files import atomic_write, digest, flush, read_json, read_pickled, write_json
from support.upgrade import FORMAT, upgrade

_ROOT = Path(__file__).parents[2]


class _Damaged(UserError):
    pass


@dataclass
class Progress:
    steps: int  # the budget
    shallow_steps: int = 0  # that come before the looping starts, as first planned
    step: int = 0
    tokens: int = 0
    flops: float = 0.0
    train_seconds: float = 0.0
    lr: float = 0.0
    skipped: int = 0  # updates that were not finite, and so were not applied
    first_loss: float | None = None  # of the first step's batch, before any update
    best_step: int | None = None
    best_loss: float | None = None  # the figure of best_by at that step; of exact_match, 1 minus that
    base_val_loss: list[float] | None = None  # of `init_from`: on the windows of the evaluations, and on all
    owes_evaluation: bool = False  # this step's is due, and has not finished
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    kept_steps: list[int] = field(default_factory=list)  # all that keep_steps has ever named
    parent: list[Any] | None = None  # of a branch: its parent's run_id, and the step at which it left it
    departure: str = ""  # of a branch: why it is not the run that its settings would give from the start
    predates: list[str] = field(default_factory=list)  # options that its config file did not have when it began


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def save(folder: Path, state: dict[str, Any], tensors: dict[str, dict[str, Tensor]], tokenizer: Tokenizer) -> None:
    with atomic_write(folder) as scratch:
        tokenizer.save(scratch / "tokenizer")
        for name, values in tensors.items():
            with (scratch / f"{name}.pt").open("wb") as file:
                try:
                    torch.save(values, file)
                except RuntimeError as error:  # torch hides the system's error behind one of its own
                    raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        files = {p.relative_to(scratch).as_posix(): _checksum(p) for p in sorted(scratch.rglob("*")) if p.is_file()}
        _write_state(scratch, {"format": FORMAT} | state | {"files": files})


def _write_state(folder: Path, state: dict[str, Any]) -> None:
    write_json(folder / "state.json", state | {"checksum": digest(state)})


def amend(folder: Path, progress: Progress) -> None:
    """Record an evaluation that came after the save."""
    # Written beside the checkpoint, since in it a file that a kill left behind would count as a user's
    with TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.", suffix=".partial") as scratch:
        _write_state(Path(scratch), upgrade(sound_state(folder)) | {"progress": asdict(progress)})
        Path(scratch, "state.json").replace(folder / "state.json")
    flush(folder)


def sound_state(folder: Path) -> dict[str, Any]:
    """Without a look at the other files. Empty if it is damaged, or is not ours."""
    state = folders.record(folder / "state.json")
    return state if state.pop("checksum", None) == digest(state) else {}


def peek(run: Path) -> dict[str, Any]:
    """The state of this checkpoint, or of this run's newest, if any. Damage is reported once the run is opened."""
    states = map(sound_state, [run, *(folder_of(run, step) for step in reversed(steps_in(run)))])
    return next((upgrade(state) for state in states if state.get("format", math.inf) <= FORMAT), {})


def files_of(folder: Path) -> list[Path]:
    """The files that a checkpoint's state lists, and then that itself; none, if there is no sound state."""
    state = sound_state(folder)
    there = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return [folder / name for name in [*state["files"], "state.json"] if name in there] if state else []


def is_ours(folder: Path) -> bool:
    """Whether this is a checkpoint, if perhaps a damaged one."""
    saved = all(zipfile.is_zipfile(folder / name) for name in ("model.pt", "optimizer.pt"))
    saved = saved and (folder / "state.json").exists()
    return bool(files_of(folder)) or (saved and any((folder / "tokenizer" / name).exists() for name in TOKENIZER_FILES))


def read_state(folder: Path, skip: str | None = None) -> dict[str, Any]:
    """The state of a checkpoint whose files, but for `skip`, are as they were written."""
    try:
        state = read_json(folder / "state.json")
    except (UserError, FileNotFoundError) as error:
        raise _Damaged(f"the checkpoint {folder} is damaged: {error}") from None
    is_known = state.get("format", 1) in range(1, FORMAT + 1)  # a later format may have another kind of checksum
    if is_known and state.pop("checksum", None) != digest(state):
        raise _Damaged(f"the checkpoint {folder} is damaged: state.json has changed")
    with blaming(f"the checkpoint {folder} "):
        state = upgrade(state)
    for name, checksum in state["files"].items():
        if name != skip and not ((folder / name).is_file() and _checksum(folder / name) == checksum):
            raise _Damaged(f"the checkpoint {folder} is damaged: {name} is missing or has changed")
    return state


def read_tensors(folder: Path, name: str) -> dict[str, Tensor]:
    return read_pickled(folder / f"{name}.pt")


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:06d}"


def steps_in(run: Path) -> list[int]:
    names = (re.fullmatch(r"step_(\d+)", path.name) for path in (run / "checkpoints").glob("step_*"))
    return sorted(int(name[1]) for name in names if name and name[0] == folder_of(run, int(name[1])).name)


def latest(run: Path, skip: str | None = None) -> tuple[Path, dict[str, Any]] | None:
    """The newest sound checkpoint and its state; None if the run has no checkpoints at all."""
    steps = steps_in(run)
    for step in reversed(steps):
        try:
            return folder_of(run, step), read_state(folder_of(run, step), skip)
        except _Damaged as error:
            if step == steps[0]:
                raise UserError(f"{error}, and there is no earlier one") from None
            note(f"{error}; using the one before it")
    return None


def best(run: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint with the best validation figure, or the newest if none was evaluated. The run must have one."""
    newest = latest(run, skip="optimizer.pt")
    assert newest
    folder = folder_of(run, newest[1]["progress"]["best_step"] or newest[1]["progress"]["step"])
    try:
        return folder, read_state(folder, skip="optimizer.pt")
    except _Damaged as error:
        note(f"{error}; using {newest[0].name}, which is not the best")
        return newest


def final(run: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that loading the run's folder gives: its newest, or a fine-tune's best."""
    if not (newest := latest(run, skip="optimizer.pt")):
        raise UserError(f"the run in {run} has no checkpoint yet")
    return best(run) if newest[1]["lora"] else newest


def _git(*arguments: str) -> str | None:
    if not (_ROOT / ".git").exists():  # an installed copy may lie inside some other project's repository
        return None
    try:
        return subprocess.check_output(["git", *arguments], cwd=_ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def versions() -> dict[str, Any]:
    """Outside a git checkout, the commit and whether the tree differs from it are None."""
    changes = _git("--no-optional-locks", "status", "--porcelain")
    return {
        "git_commit": _git("rev-parse", "HEAD"),
        "git_dirty": None if changes is None else bool(changes),
        "torch_version": str(torch.__version__),
    }
