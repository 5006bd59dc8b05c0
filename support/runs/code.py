"""Hashes of the code that a run uses, without its comments, to tell whether it has been edited since."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from support.errors import note
from support.files import digest

if TYPE_CHECKING:
    from support.experiment import Experiment

_ROOT = Path(__file__).parents[2]
_OF_EVERY_MODEL = "support/*kernels support/attention support/positions support/board* support/shrinking"
_OF_EVERY_RUN = (
    "train support/optim support/plan support/experiment support/parallel support/compiling support/evaluate "
    "support/carrying support/hardware support/model_options support/starting support/data/* "
    "support/runs/weights support/runs/validation support/runs/learner support/runs/slots"
)
_BY_KIND = {"chat": "support/chat/*", "boards": "support/puzzles/*", "task": "support/puzzles/* tasks"}


def of_model(model: nn.Module) -> dict[str, str]:
    """Of each file that defines a part of the model or a function that it imports, by the file's name."""
    modules = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    ours = {name for name in modules if name.partition(".")[0] not in ("torch", *sys.stdlib_module_names)}
    ours |= {helper for name in ours for helper in _helpers_of(name)}
    files = [Path(getattr(sys.modules.get(name), "__file__", "")) for name in sorted(ours)]
    return _of_ours(_OF_EVERY_MODEL) | {_name_of(path): _digest(path.read_bytes()) for path in files if path.is_file()}


def of_run(experiment: Experiment) -> dict[str, str]:
    """Also those of the trainer, and of its kind of data."""
    return of_model(experiment.model) | _of_ours(f"{_OF_EVERY_RUN} {_BY_KIND.get(experiment.s.kind, '')}")


def _of_ours(patterns: str) -> dict[str, str]:
    files = (path for pattern in patterns.split() for path in sorted(_ROOT.glob(f"{pattern}.py")))
    return {_name_of(path): _digest(path.read_bytes()) for path in files}


def _name_of(path: Path) -> str:
    return path.relative_to(_ROOT).as_posix() if path.is_relative_to(_ROOT) else path.name


@cache
def _digest(source: bytes) -> str:
    """Parsing drops the comments and the layout. A line that is only a constant is a docstring."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line for line in body if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    return digest(ast.unparse(tree))


def _helpers_of(name: str) -> Iterator[str]:
    """The modules that this one imports from its own folder."""
    module = sys.modules.get(name)
    folder = Path(getattr(module, "__file__", "")).parent
    for value in vars(module).values() if module and not name.startswith("support.") else ():
        helper = inspect.getmodule(value) if inspect.ismodule(value) or inspect.isfunction(value) else None
        if helper and (file := getattr(helper, "__file__", None)) and Path(file).parent == folder:
            yield helper.__name__


def edited_files(before: dict[str, str], after: dict[str, str]) -> str:
    return " and ".join(name for name in before if after.get(name, before[name]) != before[name])


def note_if_edited(recorded: dict[str, str], model: nn.Module, since: str) -> None:
    if edited := edited_files(recorded, of_model(model)):
        note(f"{edited} changed after {since}")
