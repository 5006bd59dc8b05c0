"""The architectures by name, and a model of one's own by its file."""

import dataclasses
import importlib
import importlib.util
import inspect
import os
import re
import sys
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

from model import LanguageModel, ModelConfig
from support.errors import UserError, require

_ROOT = Path(__file__).parents[1]
_IN_A_STORED_MODEL = (
    "metrics.jsonl",
    "state.json",
    "adapter_config.json",
    "modeling_looplab.py",
    "../state.json",
    "../metrics.jsonl",
)


def _from_file(module: str, name: str) -> tuple[Any, type[LanguageModel]]:
    """A model's config dataclass, and the model."""
    return _with_its_config(getattr(importlib.import_module(module), name))


def _with_its_config(model: type[LanguageModel]) -> tuple[Any, type[LanguageModel]]:
    """The one that its __init__ names. With no annotation, that of its file, or else its parent's."""
    for cls in model.__mro__[: model.__mro__.index(LanguageModel)]:
        named = get_type_hints(cls.__init__).get("config") if "__init__" in vars(cls) else None  # type: ignore[misc]
        if dataclasses.is_dataclass(named):
            return named, model
        if len(in_its_file := _defined_in(sys.modules[cls.__module__], ModelConfig)) == 1:
            return in_its_file[0], model
    return ModelConfig, model


def _defined_in(module: ModuleType, base: type) -> list[Any]:
    """The subclasses of `base` in this file on which no other there builds."""
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base))
    own = {cls for cls in classes if cls.__module__ == module.__name__}
    return [cls for cls in own if not any(other is not cls and issubclass(other, cls) for other in own)]


ARCHS = {
    "transformer": _from_file("model", "Transformer"),
    "ultron": _from_file("ultron", "Ultron"),
    "looped_qwen": _from_file("looped_qwen", "LoopedQwen"),
    "repeated": _from_file("repeated", "Repeated"),
}
_PRETRAINED_ONLY = {
    "gpt2": ("support.hf.gpt2", "GPT2"),
    "deepseek": ("support.hf.deepseek", "DeepSeek"),
    "repeated_gpt2": ("support.hf.gpt2", "RepeatedGPT2"),
    "repeated_deepseek": ("support.hf.deepseek", "RepeatedDeepSeek"),
}
REPEATED = {"transformer": "repeated", "gpt2": "repeated_gpt2", "deepseek": "repeated_deepseek"}  # with looped layers


def is_a_file(arch: object) -> bool:
    return isinstance(arch, str) and arch.endswith(".py")


def load_file(path: Path) -> None:
    """Import a user's model. From then on its arch is the file's name, which is all that a checkpoint records."""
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
    ARCHS[path.name] = _with_its_config(models[0])


def _refuse_ignored_fields(config: Any) -> None:
    """Python would keep the parent's default without a word."""
    own = vars(config)
    is_decorated = "__dataclass_fields__" in own or not inspect.get_annotations(config)
    require(is_decorated, f"{config.__name__} needs the decorator @dataclass")
    for name in sorted(own.keys() & {each.name for each in fields(config)} - inspect.get_annotations(config).keys()):
        raise UserError(f"{config.__name__}.{name} needs its type, as in `{name}: {type(own[name]).__name__} = ...`")


def classes(arch: str) -> tuple[Any, type[LanguageModel]]:
    """A stored run's name for a file is looked up in the working folder and in recipes/, and never beside the run."""
    if is_a_file(arch) and arch not in ARCHS:
        is_a_stored_model = any(map(os.path.exists, _IN_A_STORED_MODEL))
        folders = [_ROOT / "recipes"] if is_a_stored_model else [Path.cwd(), _ROOT / "recipes"]
        found = [folder / arch for folder in folders if Path(arch).name == arch and (folder / arch).is_file()]
        require(
            found,
            f"this model is defined in {arch}, which is not in the working folder; pass --arch=PATH/{Path(arch).name}",
        )
        load_file(found[0])
    return ARCHS[arch] if arch in ARCHS else _from_file(*_PRETRAINED_ONLY[arch])


def unlooped(arch: str) -> str:
    """The arch whose layers this one repeats, and whose tensors it has; else itself."""
    return next((plain for plain, looped in REPEATED.items() if looped == arch), arch)


def schemas() -> list[Any]:
    return [schema for schema, _ in ARCHS.values()]


def stored_config(arch: str, values: dict[str, Any], path: object = "this folder") -> Any:
    """From all its fields, as a checkpoint has them, of which it may compute some itself."""
    require(
        arch in ARCHS | _PRETRAINED_ONLY or is_a_file(arch),
        f"{path} holds a model of arch={arch}, which this checkout does not have",
    )
    schema = classes(arch)[0]
    unknown = ", ".join(sorted(values.keys() - {each.name for each in fields(schema)}))
    require(not unknown, f"{path} has the options {unknown}, which this version does not know")
    return config_from(schema, values)


def config_from(schema: Any, values: dict[str, Any]) -> Any:
    return schema(**{each.name: values[each.name] for each in fields(schema) if each.init and each.name in values})
