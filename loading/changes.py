"""Running trained weights under other options, which may be any that leave the tensors' shapes alone."""

import dataclasses
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from configurator import Arguments
from loading.classes import choose_arch, classes, how_to_loop, new_config, options_for
from loading.skeleton import draws_alike, skeleton
from loading.stored import Stored
from support import archs
from support.errors import UserError, blaming, require
from support.generate import Drafting
from support.options import keys


def for_training(
    base: Stored, arguments: Arguments, arch: str | None, own: Collection[str]
) -> tuple[str, Any, dict[str, Any]]:
    """The arch and the config of a model that starts from these weights, and its options for config.json."""
    arch = choose_arch(arguments, arch, base.arch)
    if arch == "repeated":
        arch = archs.REPEATED.get(archs.unlooped(base.arch), arch)
    schema, model = classes(arch)
    extends_it = issubclass(model, classes(base.arch)[1])
    require(extends_it, f"arch={arch} contradicts init_from, which is a {base.arch} model; --arch=none keeps it so")
    if base.config.test_loops and arguments.is_flag("n_loops"):  # the base's went with its own n_loops
        arguments = Arguments(["--test_loops=0"]).then(arguments)

    new = set(keys(schema)) - set(keys(type(base.config)))  # such as n_loops, when a dense model is looped
    new |= {field.name for field in dataclasses.fields(schema) if not field.init}
    inherited = {key: value for key, value in dataclasses.asdict(base.config).items() if key not in new}
    given = options_for(arguments, arch, own)
    for key, value in list(given.items()):  # a config file that came before init_from was written for another model
        if (
            inherited.get(key, value) != value
            and key not in schema.adjustable
            and arguments.yields_to(key, "init_from")
        ):
            arguments.give_way(key, "init_from", f"contradicts init_from, whose {key} is {inherited[key]}")
            del given[key]
    config, options = new_config(arch, given, inherited)
    return arch, _change(arch, config, {key: given[key] for key in given if key in inherited}, "init_from"), options


def with_options(stored: Stored, arguments: Arguments) -> Stored:
    """A stored model under the model's options that were given for it."""
    if named := arguments.get("arch"):  # it says where the model's file is, which `model_schemas` has read
        name = Path(str(named)).name
        require(name == stored.arch, f"arch={name} contradicts the model, which is defined in {stored.arch}")
    if (arch := choose_arch(arguments, None, stored.arch)) != stored.arch:
        stored = stored.run_as(arch, n_loops=classes(arch)[0].n_loops)
    given = options_for(arguments, stored.arch, own=["arch"])
    given = {"test_loops": 0} | given if "n_loops" in given else given  # a depth that is asked for is the depth
    config = _change(stored.arch, stored.config, given, "the model")
    arguments.refuse_inert(config.inert())
    return dataclasses.replace(stored, config=config)


def for_inference(stored: Stored, arguments: Arguments, depths: Iterable[int] = ()) -> Stored:
    """The same for a script that trains nothing, and will run it at these depths. `arguments` are the model's."""
    stored = with_options(stored, arguments)
    arguments.refuse_inert(dict.fromkeys(stored.config.training_keys, "a model that is not being trained"))
    with blaming("", ValueError, after=how_to_loop(stored.arch)):
        for n_loops in depths:
            stored.skeleton().check_depth(n_loops)
    return stored


def _change(arch: str, trained: Any, values: dict[str, Any], owner: str) -> Any:
    """The config with other values, if the weights that were trained under it still fit."""
    values = {key: value for key, value in values.items() if value != getattr(trained, key)}
    with blaming("", ValueError):
        changed = trained.with_keys(**values)
    if misfit := values and _misfit(arch, trained, changed):
        asked, had = (", ".join(f"{key}={getattr(each, key)}" for key in values) for each in (changed, trained))
        raise UserError(f"{asked} contradicts {owner}, which has {had}: {misfit}")
    return changed


def _misfit(arch: str, trained: Any, changed: Any) -> str | None:
    """Why the trained tensors would not do, if they would not."""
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
