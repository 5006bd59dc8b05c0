"""One checkpoint: a folder that appears whole or not at all, and is the same under DDP, FSDP and compile.

state.json      format, the model's config, progress, and a checksum of every other file
model.pt        every tensor, but for those that are still as a base model has them
optimizer.pt
tokenizer/
code/           the files of a model of one's own
"""

import math
import re
import uuid
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from support import code, folders
from support.data.tokenizer import Tokenizer
from support.errors import require
from support.files import atomic_write, digest, flush, write_json
from support.parallel import gathered

FORMAT = 3  # support/upgrade.py has the earlier ones


@dataclass
class Progress:
    steps: int  # the budget
    shallow_steps: int = 0  # that come before the looping starts, as first planned
    step: int = 0
    tokens: int = 0
    flops: float = 0.0
    train_seconds: float = 0.0
    skipped: int = 0  # updates that were not finite, and so were not applied
    skipped_in_a_row: int = 0
    lr: float = 0.0  # of the latest step
    best_step: int | None = None
    best_loss: float | None = None  # the figure of best_by at that step; of exact_match, 1 minus that
    base_val_loss: list[float] | None = None  # of `init_from`: on the windows of the evaluations, and on all
    owes_evaluation: bool = False  # this step's is due, and has not finished
    max_flops: float | None = None  # that bought these steps
    earlier_budgets: tuple[int, ...] = ()  # pairs of a step at which the run was extended, and the budget until then
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    kept_steps: list[int] = field(default_factory=list)  # all that keep_steps has ever named
    parent: list[Any] | None = None  # of a branch: its parent's run_id, and the step at which it left it
    departure: str = ""  # of a branch: why it is not the run that its settings would give from the start
    predates: list[str] = field(default_factory=list)  # options that its config file did not have when it began

    def is_due(self, interval: float) -> bool:
        return self.step % self.every(interval) == 0 or self.step == self.steps

    def every(self, interval: float) -> int:
        """In steps, from steps or from a fraction of the run."""
        return math.ceil(interval if interval >= 1 else interval * self.steps)


def checksum_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def on_first_rank(files: dict[str, dict[str, Tensor]], rank: int) -> dict[str, dict[str, Tensor]]:
    """Each file's tensors, whole and on the host. Every rank must ask. What is not finite is never saved."""
    on_host: dict[str, dict[str, Tensor]] = {file: {} for file in files}
    for file, tensors in files.items():
        for name, tensor in tensors.items():
            whole = gathered(tensor.detach())
            is_a_weight = not name.startswith(("slot ", "group "))  # a carried state may use -inf as a mask
            require(
                not is_a_weight or whole.isfinite().all(), f"{name} is not finite; nothing was saved. Try a lower lr"
            )
            if rank == 0:
                on_host[file][name] = whole.cpu()
    return on_host


def save(
    folder: Path, state: dict[str, Any], tensors: dict[str, dict[str, Tensor]], tokenizer: Tokenizer, module: str
) -> None:
    with atomic_write(folder) as scratch:
        tokenizer.save(scratch / "tokenizer")
        code.keep(module, scratch)
        code.keep(tokenizer.name, scratch)  # a task's module has its tokenizer's name
        for name, values in tensors.items():
            with (scratch / f"{name}.pt").open("wb") as file:
                try:
                    torch.save(values, file)
                except RuntimeError as error:  # torch hides the system's error behind one of its own
                    raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        files = {p.relative_to(scratch).as_posix(): checksum_of(p) for p in sorted(scratch.rglob("*")) if p.is_file()}
        _write_state(scratch, {"format": FORMAT} | state | {"files": files})


def _write_state(folder: Path, state: dict[str, Any]) -> None:
    write_json(folder / "state.json", state | {"checksum": digest(state)})


def amend(folder: Path, progress: Progress) -> None:
    """Record an evaluation that came after the save."""
    flush(folder.parent.parent / "metrics.jsonl")
    # Written beside the checkpoint, since in it a file that a kill left behind would count as a user's
    with TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.", suffix=".partial") as scratch:
        _write_state(Path(scratch), upgraded(sound_state(folder), folder) | {"progress": asdict(progress)})
        Path(scratch, "state.json").replace(folder / "state.json")
    flush(folder)


def sound_state(folder: Path) -> dict[str, Any]:
    """Without a look at the other files. Empty if it is damaged, or is not ours."""
    state = folders.record(folder / "state.json")
    return state if state.pop("checksum", None) == digest(state) else {}


def upgraded(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A checkpoint's state in today's format."""
    version = state.get("format", 1)
    require(version in range(1, FORMAT + 1), f"{folder} has format {version}; this version reads those up to {FORMAT}")
    if version == FORMAT:
        return state
    from support.upgrade import upgrade

    return upgrade(state, folder) | {"format": FORMAT}


def peek(run: Path) -> dict[str, Any]:
    """The state of this checkpoint, or of this run's newest, if any. Damage is reported once the run is opened."""
    for folder in [run, *reversed(by_step(run).values())]:
        if state := sound_state(folder):
            return upgraded(state, folder)
    return {}


def files_of(folder: Path) -> list[Path]:
    """The files that a checkpoint's state lists, and then that itself; none, if there is no sound state."""
    state = sound_state(folder)
    there = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return [folder / name for name in [*state["files"], "state.json"] if name in there] if state else []


def others_in(folder: Path, ours: list[Path]) -> list[Path]:
    if folder.is_symlink():  # a user made that, and what it leads to may be another run's
        return [folder]
    return sorted({path for path in folder.rglob("*") if not path.is_dir()} - set(ours))


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:06d}"


def by_step(run: Path) -> dict[int, Path]:
    """A run's checkpoints, the oldest first."""
    names = (re.fullmatch(r"step_(\d+)", path.name) for path in (run / "checkpoints").glob("step_*"))
    steps = sorted(int(name[1]) for name in names if name and name[0] == folder_of(run, int(name[1])).name)
    return {step: folder_of(run, step) for step in steps}
