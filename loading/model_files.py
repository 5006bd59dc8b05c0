"""A model or a task of one's own, by its file. Nothing in a stored run is imported, unless the user names it."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

from configurator import Arguments
from model import LanguageModel, ModelConfig
from support import checkpoint, code, folders
from support.archs import ARCHS, NAMED, is_a_file
from support.data.settings import TASK
from support.errors import UserError, require
from support.files import read_json
from support.moved_paths import named_for
from support.upgrade import upgrade_export
from support.users_files import import_file, imported_by

_ROOT = Path(__file__).parents[1]
_IN_A_STORED_MODEL = ["metrics.jsonl", "state.json", "adapter_config.json", "modeling_looplab.py"]
_IN_A_STORED_MODEL += ["../state.json", "../metrics.jsonl"]


# The hash of each version of our recipes. A run of one goes on opening with today's
RELEASED_RECIPES = {"db8f00c82ab5aa22", "fad0b39a20281278", "3692e541d60805d4", "b65cd85dc053cd74"}


def load_for(arguments: Arguments) -> None:
    """The files that `arch` and `data` name, and that of a stored model."""
    for key, prefix, load in ("arch", "", _load_model), ("data", TASK, _load_task):
        if not (is_a_file(value := arguments.get(key)) and value.startswith(prefix)):
            continue
        named, file = value.removeprefix(prefix), arguments.given[key].file
        if file and file.suffix == ".json":  # it may have come with a stranger's run
            run = file.parent if checkpoint.peek(file.parent) else Path(str(arguments.get("out_dir"))).expanduser()
            _load_unchanged(load, Path(named).name, checkpoint.peek(run).get("source", {}), run, f"--{key}={prefix}")
        else:
            found = [path for path in (Path(named).expanduser(), _ROOT / named) if path.is_file()]
            require(found, f"{key}={value}: there is no such file")
            load(found[0])
            NAMED.add(found[0].name)
    for place in filter(None, map(arguments.get, ("model", "init_from"))):
        folder = Path(str(place)).expanduser()
        load_recorded(checkpoint.peek(folder) or record_of(folder), folder)


def record_of(folder: Path) -> dict[str, Any]:
    """Of an export or an adapter: its `arch`, and as `source` the hashes of the files."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if config.get("model_type") == "looplab":
        return upgrade_export(config, folder)
    ours = folders.record(folder / "looplab.json")
    return ours and checkpoint.peek(folder.parent) | ours


def load_recorded(record: dict[str, Any], folder: Path) -> None:
    """The file of the model in this folder."""
    _load_unchanged(_load_model, record.get("arch", ""), record.get("source", {}), folder, "--arch=")


def load_task(data: str, source: dict[str, str], run: Path | None) -> None:
    """The file of the task that a stored model was trained on. With no hash of it, the user has to name it."""
    if data.startswith(TASK):
        name = Path(data.removeprefix(TASK)).name
        _load_unchanged(_load_task, name, {name: ""} | source, run or Path(), f"--data={TASK}")


def _load_unchanged(load: Callable[[Path], None], name: str, source: dict[str, str], folder: Path, flag: str) -> None:
    """A file that is not named must be where it was, in the working folder or in recipes/, and be unchanged."""
    if not is_a_file(name) or name in NAMED:
        return
    places = [_ROOT / "recipes"] if any(map(os.path.exists, _IN_A_STORED_MODEL)) else [Path.cwd(), _ROOT / "recipes"]
    paths = [*named_for(folder, name), *(place / name for place in places if Path(name).name == name)]
    found = [path for path in paths if path.is_file()]
    for path in found:
        now = code.hashes(imported_by(path)).items()
        if all(source.get(file, new) == new or {source[file], new} <= RELEASED_RECIPES for file, new in now):
            return load(path)
    yours = found[0] if found else f"PATH/{Path(name).name}"
    copies = sorted(path for path in folder.glob("**/code/*.py") if path.name == name)
    as_trained = f"{flag}{copies[-1]} for the code that it was trained with, or " if copies else ""
    cause = "has changed, or a file that it imports" if found else "is not in the working folder"
    raise UserError(f"{folder} was made by {name}, which {cause}; pass {as_trained}{flag}{yours} for your own")


def _load_task(path: Path) -> None:
    from tasks import TASKS, Task

    task: Any = getattr(import_file(path, TASK + path.name), "TASK", None)
    require(isinstance(task, Task), f"{path} should have a line TASK = Task(function, ...)")
    TASKS[path.name] = task


def _load_model(path: Path) -> None:
    """From now on its arch is the file's name."""
    module = import_file(path)
    models = _defined_in(module, LanguageModel)
    found = ", ".join(sorted(model.__name__ for model in models)) or "none"
    require(len(models) == 1, f"arch={path.name} should define one subclass of LanguageModel, but it has {found}")
    for config in _defined_in(module, ModelConfig):
        _refuse_ignored_fields(config)
    ARCHS[path.name] = module.__name__, models[0].__name__


def config_of(model: Any) -> Any:
    """The dataclass that its __init__ names. With no annotation, that of its file, or else its parent's."""
    for cls in model.__mro__[: model.__mro__.index(LanguageModel)]:
        if "__init__" in vars(cls) and is_dataclass(named := get_type_hints(cls.__init__).get("config")):
            return named
        if len(in_its_file := _defined_in(sys.modules[cls.__module__], ModelConfig)) == 1:
            return in_its_file[0]
    return ModelConfig


def _defined_in(module: ModuleType, base: type) -> list[Any]:
    """The subclasses of `base` in this file on which no other there builds."""
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base))
    own = {cls for cls in classes if cls.__module__ == module.__name__}
    return [cls for cls in own if not any(other is not cls and issubclass(other, cls) for other in own)]


def _refuse_ignored_fields(config: Any) -> None:
    """Python would keep the parent's default without a word."""
    own = vars(config)
    is_decorated = "__dataclass_fields__" in own or not inspect.get_annotations(config)
    require(is_decorated, f"{config.__name__} needs the decorator @dataclass")
    for name in sorted(own.keys() & {each.name for each in fields(config)} - inspect.get_annotations(config).keys()):
        raise UserError(f"{config.__name__}.{name} needs its type, as in `{name}: {type(own[name]).__name__} = ...`")
