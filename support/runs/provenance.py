"""Which code made a checkpoint, and whether the model's source has changed since."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from support import kernels
from support.errors import note
from support.files import digest

_ROOT = Path(__file__).parents[2]


def source_digests(model: nn.Module) -> dict[str, str]:
    """A hash of each file that defines a part of the model, by the file's name."""
    modules = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    ours = {name for name in modules if name.partition(".")[0] != "torch"} | {kernels.__name__}
    files = [
        Path(getattr(sys.modules.get(name), "__file__", "")) for name in sorted(ours - set(sys.stdlib_module_names))
    ]
    return {path.name: digest(path.read_text("utf-8")) for path in files if path.is_file()}


def note_changed_source(recorded: dict[str, str], now: dict[str, str], since: str) -> None:
    if changed := [name for name in recorded if now.get(name, recorded[name]) != recorded[name]]:
        note(f"{' and '.join(changed)} changed after {since}")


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
