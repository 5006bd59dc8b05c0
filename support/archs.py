"""The architectures by name. A new model is one more line in ARCHS."""

import importlib
from dataclasses import fields
from typing import Any, get_type_hints

from model import LanguageModel
from support.errors import require


def _from_file(module: str, name: str) -> tuple[Any, type[LanguageModel]]:
    """A model's config dataclass, which its __init__ names, and the model."""
    model = getattr(importlib.import_module(module), name)
    return get_type_hints(model.__init__)["config"], model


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


def classes(arch: str) -> tuple[Any, type[LanguageModel]]:
    if arch in ARCHS:
        return ARCHS[arch]
    return _from_file(*_PRETRAINED_ONLY[arch])


def unlooped(arch: str) -> str:
    """The arch whose layers this one repeats, and whose tensors it has; else itself."""
    return next((plain for plain, looped in REPEATED.items() if looped == arch), arch)


def schemas() -> list[Any]:
    return [schema for schema, _ in ARCHS.values()]


def stored_config(arch: str, values: dict[str, Any], path: object = "this folder") -> Any:
    """From all its fields, as a checkpoint has them, of which it may compute some itself."""
    require(arch in ARCHS | _PRETRAINED_ONLY, f"{path} holds a model of arch={arch}, which this checkout does not have")
    schema = classes(arch)[0]
    unknown = ", ".join(sorted(values.keys() - {each.name for each in fields(schema)}))
    require(not unknown, f"{path} has the options {unknown}, which this version does not know")
    return config_from(schema, values)


def config_from(schema: Any, values: dict[str, Any]) -> Any:
    return schema(**{each.name: values[each.name] for each in fields(schema) if each.init and each.name in values})
