"""A model of one's own, by its file. Nothing that came with a stored run is imported, unless the user names it."""

import importlib.util
import inspect
import os
import re
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

from configurator import Arguments
from model import LanguageModel, ModelConfig
from support import checkpoint, folders
from support.archs import ARCHS, is_a_file
from support.errors import UserError, require
from support.files import read_json

_ROOT = Path(__file__).parents[1]
_IN_A_STORED_MODEL = ["metrics.jsonl", "state.json", "adapter_config.json", "modeling_looplab.py"]
_IN_A_STORED_MODEL += ["../state.json", "../metrics.jsonl"]


def load_for(arguments: Arguments) -> None:
    """The file that `arch` names, and that of a stored model."""
    needed = []
    if is_a_file(named := arguments.get("arch")):
        if (file := arguments.given["arch"].file) and file.suffix == ".json":
            needed.append(named)  # it may have come with a run, so it can name no other folder
        else:
            found = [path for path in (Path(named).expanduser(), _ROOT / named) if path.is_file()]
            require(found, f"arch={named}: there is no such file")
            _load(found[0])
    for place in filter(None, map(arguments.get, ("model", "init_from"))):
        folder = Path(str(place)).expanduser()
        records = [checkpoint.peek(folder), folders.record(folder / "looplab.json")]
        records += [read_json(folder / "config.json")] if (folder / "modeling_looplab.py").exists() else []
        needed += [record.get("arch") for record in records]
    for arch in needed:
        if is_a_file(arch) and arch not in ARCHS:
            load_recorded(arch)


def load_recorded(arch: str) -> None:
    """A stored run's name for a file is looked up in the working folder and in recipes/, and never beside the run."""
    is_a_stored_model = any(map(os.path.exists, _IN_A_STORED_MODEL))
    folders = [_ROOT / "recipes"] if is_a_stored_model else [Path.cwd(), _ROOT / "recipes"]
    found = [folder / arch for folder in folders if Path(arch).name == arch and (folder / arch).is_file()]
    way_out = f"pass --arch=PATH/{Path(arch).name}"
    require(found, f"this model is defined in {arch}, which is not in the working folder; {way_out}")
    _load(found[0])


def _load(path: Path) -> None:
    """From now on its arch is the file's name, which is all that a checkpoint records."""
    path, name = path.resolve(), re.sub(r"\W|^(?=\d)", "_", path.stem)
    is_loaded = getattr(sys.modules.get(name), "__file__", None) == str(path)
    if not is_loaded and (name in sys.modules or (_ROOT / path.name).exists()):  # as a user's own model.py would
        name = f"{name}_of_the_user"
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its helpers; last, so that it hides nothing
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    models = _defined_in(module, LanguageModel)
    found = ", ".join(sorted(model.__name__ for model in models)) or "none"
    require(len(models) == 1, f"arch={path.name} should define one subclass of LanguageModel, but it has {found}")
    for config in _defined_in(module, ModelConfig):
        _refuse_ignored_fields(config)
    ARCHS[path.name] = name, models[0].__name__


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
