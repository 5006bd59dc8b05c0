"""Hashes of the code that a run uses, without its comments, to tell whether it has been edited since."""

import ast
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from torch import nn

from support.archs import FILES, OUR_MODELS, is_ours, module_of
from support.files import digest

_ROOT = Path(__file__).resolve().parents[1]
_OF_THE_TRAINER = ("support", "loading", "extras", "tasks", "recipes")


def of_model(model: nn.Module) -> dict[str, str]:
    """Of each file that defines a part of the model, and of the user's files that those import, by the file's name."""
    modules = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    own = FILES.get(module_of(model), {})
    if not (own or is_ours(model)):  # it has a line in ARCHS
        from support.users_files import imported_by

        own = imported_by(file_of(module_of(model)))
    return _of_files(name for name in modules if name.partition(".")[0] in OUR_MODELS) | hashes(own)


def of_run(model: nn.Module) -> dict[str, str]:
    """Also of the trainer, and of every other file of ours that has been imported."""
    loaded = [name for name in list(sys.modules) if name.partition(".")[0] in _OF_THE_TRAINER]
    return _of_files(loaded) | hashes({"train.py": (_ROOT / "train.py").read_bytes()}) | of_model(model)


def keep(module: str, folder: Path) -> None:
    """Copy the files of a user's model or task into a checkpoint or an export. They are imported only if named."""
    for name, source in FILES.get(module, {}).items():
        (folder / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "code" / name).write_bytes(source)


def file_of(module: str) -> Path:
    return Path(getattr(sys.modules.get(module), "__file__", None) or "").resolve()


def _of_files(modules: Iterable[str]) -> dict[str, str]:
    files = {module.replace(".", "/") + ".py": file_of(module) for module in sorted(modules)}
    return hashes({name: path.read_bytes() for name, path in files.items() if path.is_file()})


def hashes(sources: dict[str, bytes]) -> dict[str, str]:
    return {name: _digest(source) for name, source in sources.items()}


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
