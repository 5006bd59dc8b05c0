"""A model whose weights are still to be loaded: built without memory for them, but with all else that it computes."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loading.classes import classes
from model import LanguageModel


class _Watch(TorchFunctionMode):
    """Sees every tensor that is made, for as long as something holds it."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **kwargs or {})
        for tensor in out if isinstance(out, tuple | list) else [out]:
            if isinstance(tensor, Tensor):
                self.alive[id(tensor)] = tensor
        return out


def skeleton(arch: str, config: Any, seed: int = 0) -> LanguageModel:
    """What a checkpoint holds is on the meta device. `seed` is that of the run which first built the model.

    A checkpoint has no plain tensor attributes, nor buffers that are not persistent. A model that has some is built
    in full, as it was for training, and then lets its weights go.
    """
    model, is_enough = _on_meta(arch, config)
    if model is not None and is_enough:
        return model
    real = {name for name, tensor in model.state_dict().items() if not tensor.is_meta} if model else set()
    model, _ = _in_full(arch, config, seed)
    _empty(model, but=real)
    return model


def initial_values(arch: str, config: Any, seed: int, names: Collection[str]) -> dict[str, Tensor]:
    """These tensors as a new model has them. The whole of it is built, since they may be computed from any part."""
    tensors = _in_full(arch, config, seed)[0].state_dict()
    return {name: tensors[name] for name in names}


def draws_alike(arch: str, config: Any, other: Any) -> bool:
    """Whether the tensors that are built again get the same random numbers under both configs."""
    if _on_meta(arch, config)[1]:
        return True
    return torch.equal(_in_full(arch, config, 0)[1], _in_full(arch, other, 0)[1])


def _on_meta(arch: str, config: Any) -> tuple[LanguageModel | None, bool]:
    """The model, and whether a checkpoint would hold all its tensors."""
    try:
        with torch.device("meta"), _Watch() as watch:
            model = classes(arch)[1](config)
    except (RuntimeError, NotImplementedError):  # its __init__ reads a tensor's values; any other error comes again
        return None, False
    return model, set(watch.alive) <= set(map(id, model.state_dict(keep_vars=True).values()))


def _in_full(arch: str, config: Any, seed: int) -> tuple[LanguageModel, Tensor]:
    """The model, and the state that it leaves the random numbers in."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        return classes(arch)[1](config), torch.get_rng_state()


def _empty(model: nn.Module, but: set[str]) -> None:
    """So that a tensor which a checkpoint lacks is missed, and does not stay as it was drawn."""
    tensors, emptied = model.state_dict(keep_vars=True), dict[Tensor, Tensor]()
    for name in tensors.keys() - but:
        old = tensors[name]
        new = nn.Parameter(old.to("meta"), old.requires_grad) if isinstance(old, nn.Parameter) else old.to("meta")
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, emptied.setdefault(old, new))  # tied tensors stay tied
