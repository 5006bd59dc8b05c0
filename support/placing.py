"""Loading stored weights into a model on its device, a tensor at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from support.errors import UserError
from support.hardware import World

Weights = dict[str, Callable[[], Tensor]]  # each tensor is read when it is asked for


def lazy(tensors: dict[str, Tensor]) -> Weights:
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def dtype_for(name: str, tensor: Tensor, world: World) -> torch.dtype:
    """Frozen matrices take the dtype of the matmuls, other real numbers float32 or wider. Integers stay."""
    if not tensor.is_floating_point():
        return tensor.dtype
    if name.endswith("weight") and tensor.ndim > 1 and not tensor.requires_grad:
        return world.dtype
    return torch.promote_types(world.dtype, torch.float32)


def stored_name(name: str) -> str:
    """In files, a layer keeps its name under LoRA."""
    return name.replace(".base_layer.", ".")


def _fill(module: Any, prefix: str, weights: Weights, world: World, placed: WeakIdKeyDictionary) -> None:
    """Give a module its own tensors. One that it shares with a module that was `placed` before stays shared."""
    for name, tensor in list(vars(module).items()):
        if isinstance(tensor, Tensor):
            widened = world.dtype == torch.float64 and tensor.is_floating_point()
            setattr(module, name, tensor.to(world.device, torch.float64 if widened else None))
    for name, old in [*module._parameters.items(), *module._buffers.items()]:
        if old is None or old in placed:
            setattr(module, name, None if old is None else placed[old])
            continue
        key = stored_name(f"{prefix}.{name}".lstrip("."))
        value = weights[key]() if key in weights else old.detach()
        if value.is_meta or value.shape != old.shape:
            found = "is missing" if value.is_meta else f"has shape {tuple(value.shape)}, not {tuple(old.shape)}"
            raise UserError(f"the tensor {key} {found}")
        if name == "weight" and hasattr(module, "is_4bit"):
            module.quantize(value.to(world.device))
            continue
        dtype = dtype_for(name, old, world)
        value = value.to(world.device, dtype, copy=key in weights, memory_format=torch.contiguous_format)
        placed[old] = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
        setattr(module, name, placed[old])


def place(
    model: nn.Module, weights: Weights, world: World, blocks: Sequence[nn.Module] = (), shard: Any = None
) -> None:
    """Load the weights, one tensor at a time. `shard` gets each of `blocks` before the next is read, and then all."""
    names = {module: name for name, module in model.named_modules()}
    placed = WeakIdKeyDictionary()
    for unit in [*blocks, model]:
        for module in list(unit.modules()):
            if module in names:
                _fill(module, names.pop(module), weights, world, placed)
        if shard:
            shard(unit)
    world.keep_freed_memory()  # only now, so that what loading needed has gone back
