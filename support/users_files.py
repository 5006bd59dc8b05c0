"""A user's Python file with the helpers that it imports: finding those, and importing them as they are now."""

import ast
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from support.archs import FILES, OUR_MODELS

_ROOT = Path(__file__).parents[1]
_NOT_THE_USERS = {*OUR_MODELS, "support", "loading", "recipes", "tasks", "train", "looplab", *sys.stdlib_module_names}
_imported: dict[
    str, tuple[Path, bytes]
] = {}  # by a file's name: the folder that it was last taken from, and its content


def imported_by(path: Path) -> dict[str, bytes]:
    """The file, and what it imports from its own folder or the checkout's, by their paths from there. Runs nothing."""
    files, pending = dict[str, bytes](), [(path.parent, path)]
    for folder, file in pending:
        if (name := file.relative_to(folder).as_posix()) in files:
            continue
        files[name] = file.read_bytes()
        for module in _imports(ast.parse(files[name], file)):
            top = module.partition("/")[0]
            for place in [] if top in _NOT_THE_USERS else [path.parent, _ROOT]:
                pattern = f"{top}/**/*.py" if (place / top / "__init__.py").exists() else f"{module}.py"
                pending += [(place, found) for found in place.glob(pattern)]
    return files


def _imports(tree: ast.AST) -> list[str]:
    """As paths. In `from a import b`, either may be the file."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names if alias.name != "*")]
    return [name.replace(".", "/") for name in names]


def import_file(path: Path, name: str = "") -> ModuleType:
    """Again only if it, or a helper, has changed or comes from elsewhere. FILES then has what was imported."""
    path, name = path.resolve(), name or re.sub(r"\W|^(?=\d)", "_", path.stem)
    files = imported_by(path)
    is_taken = name in sys.modules and name not in FILES and path.name not in _imported
    if is_taken or name in _NOT_THE_USERS:  # as a user's own model.py would
        name = f"{name}_of_the_user"
    now = {file: (path.parent, source) for file, source in files.items()}
    if not now.items() <= _imported.items():
        for file in files.keys() - {path.name}:
            sys.modules.pop(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
        sys.modules.pop(name, None)
    if name not in sys.modules:
        _execute(path, name)
    _imported.update(now)
    FILES[name] = files
    return sys.modules[name]


def _execute(path: Path, name: str) -> None:
    for ours in OUR_MODELS[:-1]:  # so that no file beside the user's is taken for one of these
        importlib.import_module(ours)
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # its helpers come before any namesakes
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # its folder may be in a checkpoint
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.dont_write_bytecode = writes_none
        sys.path.remove(str(path.parent))
        sys.path.append(str(path.parent))  # for imports inside its functions; last, so that it hides nothing
