"""Hashes of the code that a run uses, without its comments, to tell whether it has been edited since."""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from torch import nn

from support.files import digest

_ROOT = Path(__file__).parents[1]


def of_model(model: nn.Module) -> dict[str, str]:
    """Of each file that defines a part of the model or a function that it imports, by the file's name."""
    modules = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    ours = {name for name in modules if name.partition(".")[0] not in ("torch", *sys.stdlib_module_names)}
    return _hashes([_file_of(name) for name in ours] + [helper for name in ours for helper in _helpers_of(name)])


def of_run(model: nn.Module) -> dict[str, str]:
    """Also of the trainer, and of every other file of ours that has been imported."""
    loaded = (name for name in list(sys.modules) if name.partition(".")[0] in ("support", "loading", "extras", "tasks"))
    return of_model(model) | _hashes([_ROOT / "train.py", *map(_file_of, loaded)])


def _file_of(module: str) -> Path:
    return Path(getattr(sys.modules.get(module), "__file__", None) or "")


def _hashes(files: list[Path]) -> dict[str, str]:
    names = {path: path.relative_to(_ROOT).as_posix() if path.is_relative_to(_ROOT) else path.name for path in files}
    return {names[path]: _digest(path.read_bytes()) for path in sorted(files) if path.is_file()}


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


def _helpers_of(name: str) -> Iterator[Path]:
    """The files that this module imports from its own folder, or from one in that."""
    for value in vars(sys.modules[name]).values() if name in sys.modules else ():
        helper = inspect.getmodule(value) if inspect.ismodule(value) or inspect.isfunction(value) else None
        if helper and _file_of(name).parent in _file_of(helper.__name__).parents[:2]:
            yield _file_of(helper.__name__)
