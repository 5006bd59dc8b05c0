"""From a command line to a model's class and its config."""

import dataclasses
import importlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, get_type_hints

from configurator import Arguments
from model import LanguageModel
from support.archs import ARCHS, NAMED, PRETRAINED_ONLY, REPEATED, is_a_file
from support.errors import blaming, require
from support.options import keys


def classes(arch: str) -> tuple[Any, type[LanguageModel]]:
    """A model's config dataclass, and the model."""
    module, name = (ARCHS | PRETRAINED_ONLY)[arch]
    model = getattr(importlib.import_module(module), name)
    if "__init__" in vars(model) and dataclasses.is_dataclass(named := get_type_hints(model.__init__).get("config")):
        return named, model
    from loading.model_files import config_of

    return config_of(model), model


def model_schemas(arguments: Arguments) -> Iterator[Any]:
    """The configs whose options a script accepts, the likeliest first. This imports the file of a user's model."""
    named = arguments.get("arch")
    NAMED.clear()
    if is_a_file(named) or is_a_file(arguments.get("data")) or arguments.get("model") or arguments.get("init_from"):
        from loading.model_files import load_for

        load_for(arguments)
    return (classes(arch)[0] for arch in sorted(ARCHS, key=lambda arch: arch != Path(str(named)).name))


def choose_arch(arguments: Arguments, arch: str | None, otherwise: str = "transformer") -> str:
    """The one that is named. If none is, an option that repeats layers makes a model repeat them."""
    if arch is None:
        asks_for_a_loop = "loop_layers" in arguments.given or "between_loops" in arguments.given
        return REPEATED.get(otherwise, otherwise) if asks_for_a_loop else otherwise
    arch = Path(arch).name if is_a_file(arch) else arch
    require(arch in ARCHS, f"arch takes {' or '.join(ARCHS)} or a file such as my_model.py, but got {arch!r}")
    return arch


def options_for(arguments: Arguments, arch: str, own: Collection[str]) -> dict[str, Any]:
    """The model's options that were given. Those that are neither its, nor the script's `own`, are another model's."""
    schema = classes(arch)[0]
    for key in [key for key in arguments.given if key not in (*keys(schema), *own)]:
        hint = how_to_loop(arch) if key == "n_loops" and "arch" not in arguments.given else ""
        arguments.give_way(key, "arch", f"has no effect on arch={arch}{hint}")
    return arguments.values(schema)


def how_to_loop(arch: str) -> str:
    return "; loop_layers=a:b would repeat some of its layers" if arch in REPEATED else ""


def new_config(arch: str, given: dict[str, Any], inherited: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and for config.json the options that are not inherited, as they were given or by default."""
    schema = classes(arch)[0]
    with blaming("", ValueError):  # as a user's own config may raise
        config = schema(**given | inherited)
    defaults = {key: getattr(schema, key, getattr(config, key)) for key in keys(schema) if key not in inherited}
    return config, defaults | given
