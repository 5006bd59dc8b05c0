"""A run's weights: where they come from, which of them a checkpoint must hold, and the base to compare with."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from configurator import keys
from model import LanguageModel
from support.experiment import Experiment
from support.hardware import World, check_host_memory
from support.nf4 import NF4Linear
from support.parallel import gathered, lazy, local, place, stored_name
from support.runs import checkpoint
from support.skeleton import initial_values

_OF_THE_LOOP = ("loop_layers", "between_loops", "inject_alpha")


def load_weights(experiment: Experiment, resumed: Path | None, world: World, shard: bool) -> dict[str, Any]:
    """Put the model on its device, with the base's weights and then whatever this run has trained.

    Returns a fingerprint of each frozen tensor that came from the base, for `trained_tensors`.
    """
    model, base = experiment.model, experiment.base
    own = lazy(checkpoint.read_tensors(resumed, "model")) if resumed else {}
    of_base = base.weights() if base and (experiment.needs_its_base or not resumed) else {}
    tensors = model.state_dict()
    new = [name for name in _new_tensors(experiment) if tensors[name].is_meta]
    if new and not resumed:
        check_host_memory(sum(tensor.nbytes for tensor in tensors.values()), "the model's weights")
        own = lazy(initial_values(experiment.arch, model.config, experiment.s.seed, new))
    del tensors  # or it would keep a second copy of the weights alive
    place(model, of_base | own, world, shard)
    world.wait()  # for a rank that had to download them

    borrowed = of_base.keys() - own.keys() if experiment.needs_its_base else set()
    return {
        name: _fingerprint(tensor)
        for name, tensor in _tensors(model).items()
        if name in borrowed and not tensor.requires_grad
    }


def trained_tensors(model: LanguageModel, borrowed: dict[str, Any]) -> dict[str, Tensor]:
    """All but those that are still as the base has them. Training can change a frozen one too, such as a buffer."""
    tensors = _tensors(model).items()
    return {name: tensor for name, tensor in tensors if name not in borrowed or borrowed[name] != _fingerprint(tensor)}


def _tensors(model: LanguageModel) -> dict[str, Tensor]:
    return {stored_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def _fingerprint(tensor: Tensor) -> tuple[float, float]:
    """Taken on the device, since the base may be large."""
    values = tensor.detach().float()
    return float(gathered(values.sum())), float(gathered(values.norm()))


def _new_tensors(experiment: Experiment) -> list[str]:
    """Those that the base's architecture does not have, such as a retrofit's adapter between its loops."""
    if not experiment.base or experiment.lora:
        return []
    known = experiment.base.skeleton().state_dict()
    return [name for name in experiment.model.state_dict() if name not in known]


def describe_base(experiment: Experiment) -> Iterator[str]:
    """The plan's lines on the tensors that the model and its base don't share."""

    def listed(names: list[str]) -> str:
        return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))  # a star for any layer

    if new := _new_tensors(experiment):
        yield f"new     not in init_from, so they start from their initial values: {listed(new)}"
    if experiment.base and not experiment.lora:
        own = experiment.model.state_dict()
        if unused := [name for name in experiment.base.skeleton().state_dict() if name not in own]:
            yield f"unused  in init_from, but not in this model, so they are left out: {listed(unused)}"


def as_base(experiment: Experiment, world: World) -> LanguageModel:
    """The model with the base's class and loop, and this run's other options. It shares the frozen weights."""
    own, base = experiment.model, experiment.base
    assert base
    has_its_loop = all(getattr(own.config, key, None) == getattr(base.config, key, None) for key in _OF_THE_LOOP)
    if experiment.arch == base.arch and has_its_loop:
        return own
    inherited = set(keys(type(base.config))) - {"n_loops", "test_loops", *_OF_THE_LOOP, *base.config.training_keys}
    base = base.run_as(base.arch, **{key: getattr(own.config, key) for key in inherited})
    model = base.skeleton().requires_grad_(False).eval()
    for name, layer in own.named_modules():
        if isinstance(layer, NF4Linear):
            model.set_submodule(name.removesuffix(".base_layer"), layer)
    unsharded = {stored_name(name): p for name, p in own.named_parameters() if not p.requires_grad and local(p) is p}
    model.load_state_dict(unsharded, strict=False, assign=True)
    place(model, {name: read for name, read in base.weights().items() if name not in unsharded}, world)
    return model
