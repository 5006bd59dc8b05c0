"""From a command line to a model's config: for a new model, or for trained weights that are to run in another way."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from configurator import Arguments, keys
from support import archs, folders
from support.errors import UserError, blaming, require
from support.files import read_json
from support.generate import Drafting
from support.loading import Stored
from support.runs import checkpoint
from support.skeleton import draws_alike, skeleton


def model_schemas(arguments: Arguments) -> list[Any]:
    """The configs whose options a script accepts: also that of the file in `arch`, or of a stored model's file."""
    given = arguments.given.get("arch")
    if given and archs.is_a_file(given.value):
        if given.file and given.file.suffix == ".json":  # it may have come with a run, so it can name no other folder
            archs.classes(given.value)
        else:
            path = Path(given.value).expanduser()
            found = [each for each in (path, Path(__file__).parents[1] / path) if each.is_file()]
            require(found, f"arch={given.value}: there is no such file")
            archs.load_file(found[0])
    for key in {"model", "init_from"} & arguments.given.keys():
        folder = Path(str(arguments.given[key].value)).expanduser()
        records = [checkpoint.peek(folder), folders.record(folder / "looplab.json")]
        records += [read_json(folder / "config.json")] if (folder / "modeling_looplab.py").exists() else []
        for arch in filter(archs.is_a_file, (record.get("arch") for record in records)):
            archs.classes(str(arch))
    return archs.schemas()


def choose_model(arguments: Arguments, arch: str | None, base: Stored | None) -> tuple[str, Any, dict[str, Any]]:
    """The arch, its config, and the model's options for config.json."""
    arch = _choose_arch(arguments, arch, base)
    schema = archs.classes(arch)[0]
    _drop_options_of_other_archs(arguments, arch)
    inherited = _inherit(arguments, schema, base) if base else {}
    given = arguments.values(schema)
    with blaming("", ValueError):  # as a user's own config may raise
        config = schema(**given | inherited)
    config = _change(arch, config, {key: given[key] for key in given if key in inherited}, "init_from")
    arguments.refuse_inert(config.inert())
    defaults = {key: getattr(schema, key, getattr(config, key)) for key in keys(schema) if key not in inherited}
    return arch, config, defaults | given


def with_options(stored: Stored, arguments: Arguments) -> Stored:
    """A stored model under the model's options that were given for it."""
    if "arch" in arguments.given:  # it says where the model's file is, which `model_schemas` has read
        name = Path(str(arguments.given["arch"].value)).name
        require(name == stored.arch, f"arch={name} contradicts the model, which is defined in {stored.arch}")
    if (arch := _choose_arch(arguments, None, stored)) != stored.arch:
        stored = stored.run_as(arch, n_loops=archs.classes(arch)[0].n_loops)
    _drop_options_of_other_archs(arguments, stored.arch)
    given = arguments.values(type(stored.config))
    given = {"test_loops": 0} | given if "n_loops" in given else given  # a depth that is asked for is the depth
    config = _change(stored.arch, stored.config, given, "the model")
    arguments.refuse_inert(config.inert())
    return dataclasses.replace(stored, config=config)


def for_inference(stored: Stored, arguments: Arguments, depths: Iterable[int] = ()) -> Stored:
    """The same for a script that trains nothing, and will run it at these depths. `arguments` are the model's."""
    stored = with_options(stored, arguments)
    arguments.refuse_inert(dict.fromkeys(stored.config.training_keys, "a model that is not being trained"))
    with blaming("", ValueError, after=_how_to_loop(stored.arch)):
        for n_loops in depths:
            stored.skeleton().check_depth(n_loops)
    return stored


def _how_to_loop(arch: str) -> str:
    return "; loop_layers=a:b would repeat some of its layers" if arch in archs.REPEATED else ""


def _choose_arch(arguments: Arguments, arch: str | None, base: Stored | None) -> str:
    if arch is None:
        arch = base.arch if base else "transformer"
        asks_for_a_loop = "loop_layers" in arguments.given or "between_loops" in arguments.given
        return archs.REPEATED.get(arch, arch) if asks_for_a_loop else arch
    arch = Path(arch).name if archs.is_a_file(arch) else arch
    require(
        arch in archs.ARCHS, f"arch takes {' or '.join(archs.ARCHS)} or a file such as my_model.py, but got {arch!r}"
    )
    if arch == "repeated" and base:
        arch = archs.REPEATED.get(archs.unlooped(base.arch), arch)
    if base and not issubclass(archs.classes(arch)[1], archs.classes(base.arch)[1]):
        raise UserError(f"arch={arch} contradicts init_from, which is a {base.arch} model; --arch=none keeps it so")
    return arch


def _drop_options_of_other_archs(arguments: Arguments, arch: str) -> None:
    others = {key for schema in archs.schemas() for key in keys(schema)} - set(keys(archs.classes(arch)[0]))
    for key in [key for key in arguments.given if key in others]:
        hint = _how_to_loop(arch) if key == "n_loops" and "arch" not in arguments.given else ""
        arguments.give_way(key, "arch", f"has no effect on arch={arch}{hint}")


def _inherit(arguments: Arguments, schema: Any, base: Stored) -> dict[str, Any]:
    """The base's values. A config file that came before init_from was written for another model, so it gives way."""
    new = set(keys(schema)) - set(keys(type(base.config)))  # such as n_loops, when a dense model is looped
    new |= {field.name for field in dataclasses.fields(schema) if not field.init}
    inherited = {key: value for key, value in dataclasses.asdict(base.config).items() if key not in new}
    for key, value in arguments.values(schema).items():
        differs = key in inherited and key not in schema.adjustable and inherited[key] != value
        if differs and arguments.yields_to(key, "init_from"):
            arguments.give_way(key, "init_from", f"contradicts init_from, whose {key} is {inherited[key]}")
    return inherited


def _change(arch: str, trained: Any, values: dict[str, Any], owner: str) -> Any:
    """The config with other values, if the weights that were trained under it still fit."""
    values = {key: value for key, value in values.items() if value != getattr(trained, key)}
    with blaming("", ValueError):
        misfit = values and _misfit(arch, trained, values)
    if misfit:
        key = next((key for key in values if _fails_alone(arch, trained, key, values[key])), next(iter(values)))
        raise UserError(f"{key}={values[key]} contradicts {owner}, whose {key} is {getattr(trained, key)}: {misfit}")
    return trained.with_keys(**values)


def _fails_alone(arch: str, trained: Any, key: str, value: Any) -> bool:
    try:
        return bool(_misfit(arch, trained, {key: value}))
    except ValueError:  # it needs another of the options
        return False


def _misfit(arch: str, trained: Any, values: dict[str, Any]) -> str | None:
    """Why the trained tensors would not do, if they would not."""
    changed = trained.with_keys(**values)
    have, need = skeleton(arch, trained).state_dict(), skeleton(arch, changed).state_dict()
    for name, tensor in need.items():
        if name not in have:
            return f"it would need a tensor {name}, which was not trained"
        if tensor.shape != have[name].shape:
            return f"{name} would need the shape {tuple(tensor.shape)}, and has {tuple(have[name].shape)}"
    for name in have:
        if name not in need and not any(part in name for part in trained.optional_tensors):
            return f"the tensor {name} would be left unused"
    if not draws_alike(arch, trained, changed):
        return "its random tensors that are no parameters or buffers would be drawn differently"
    return None


def checked_drafting(loops: int, tokens: int, stored: Stored, depths: Iterable[int | None]) -> Drafting | None:
    """From a script's draft_loops and draft_tokens, before any weights are loaded."""
    if not loops:
        return None
    for n_loops in depths:
        Drafting(loops, tokens).check(stored.skeleton(), n_loops)
    return Drafting(loops, tokens)
