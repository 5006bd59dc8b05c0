"""Finding a run's checkpoints, and reading one whose files are as they were written."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support.checkpoint import FORMAT, by_step, checksum_of, folder_of, upgraded
from support.code import of_model
from support.errors import UserError, blaming, note, require
from support.files import digest, file_digest, read_json


class _Damaged(UserError):
    pass


def read_state(folder: Path, skip: str | None = None) -> dict[str, Any]:
    """The state of a checkpoint whose files, but for `skip`, are as they were written."""
    try:
        state = read_json(folder / "state.json")
    except (UserError, FileNotFoundError) as error:
        raise _Damaged(f"the checkpoint {folder} is damaged: {error}") from None
    is_known = state.get("format", 1) in range(1, FORMAT + 1)  # a later format may have another kind of checksum
    if is_known and state.pop("checksum", None) != digest(state):
        raise _Damaged(f"the checkpoint {folder} is damaged: state.json has changed")
    state = upgraded(state, folder)
    for name, checksum in state["files"].items():
        if name != skip and not ((folder / name).is_file() and checksum_of(folder / name) == checksum):
            raise _Damaged(f"the checkpoint {folder} is damaged: {name} is missing or has changed")
    return state


def read_tensors(folder: Path, name: str) -> dict[str, Tensor]:
    return read_pickled(folder / f"{name}.pt")


def latest(run: Path, skip: str | None = None) -> tuple[Path, dict[str, Any]]:
    """The newest sound checkpoint and its state."""
    saved = list(by_step(run).values())
    require(saved, f"{run} is no checkpoint, nor a run that has one yet")
    for folder in reversed(saved[1:]):
        try:
            return folder, read_state(folder, skip)
        except _Damaged as error:
            note(f"{error}; using the one before it")
    with blaming("", _Damaged, ", and there is no earlier one"):
        return saved[0], read_state(saved[0], skip)


def best(run: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint with the best validation figure, or the newest if none was evaluated."""
    newest = latest(run, skip="optimizer.pt")
    folder = folder_of(run, newest[1]["progress"]["best_step"] or newest[1]["progress"]["step"])
    try:
        return folder, read_state(folder, skip="optimizer.pt")
    except _Damaged as error:
        note(f"{error}; using {newest[0].name}, which is not the best")
        return newest


def final(run: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that loading the run's folder gives: its newest, or a fine-tune's best."""
    newest = latest(run, skip="optimizer.pt")
    return best(run) if newest[1]["lora"] else newest


def edited_files(before: dict[str, str], after: dict[str, str]) -> str:
    return " and ".join(name for name in before if after.get(name, before[name]) != before[name])


def note_if_edited(recorded: dict[str, str], model: nn.Module, since: str) -> None:
    if edited := edited_files(recorded, of_model(model)):
        note(f"{edited} changed after {since}")


def read_pickled(path: Path) -> dict[str, Tensor]:
    """Tensors that torch.save wrote, through the CPU, mapped where the file allows it. Runs no code."""
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is damaged, or holds more than tensors ({type(error).__name__})") from None


def with_more_files(fingerprint: str, files: list[Path]) -> str:
    """A fingerprint that also covers files which release 0.1 left out of it."""
    return f"{fingerprint}+{digest([file_digest(path) for path in files])}" if files else fingerprint


def same_content(recorded: str | None, now: str | None) -> bool:
    """Of two such fingerprints, as far as the recorded one goes."""
    return recorded in (now, now and now.partition("+")[0])
