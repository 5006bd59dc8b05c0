"""One compiled call for a whole loop, for runs whose shapes never change. It computes what the model's own step does.

Compiled block by block, every loop casts and joins the core's weights again, and autograd adds up each weight's
gradients one loop at a time. Here the weights are cast and joined before the first loop, into one flat tensor for
each dtype. The loops read views of it, so their gradients add up in one kernel, in the dtype of the matmuls (as they do
under autocast without compilation).
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from model import Block, LanguageModel, RMSNorm
from support import kernels
from support.loop import Loop, Recurrence
from ultron import Experts, _State

_MOST_BLOCKS = 8  # compile time grows with the core, and what one call saves on each block does not
_Group = tuple[Tensor, ...]  # weights that a kernel asks for together

# In torch 2.11, the result of `_replace` leaves a compiled graph as an empty tuple, unless the constructor builds it
_State._make = classmethod(lambda cls, values: cls(*values))  # type: ignore[assignment, method-assign]


def _is_worth_compiling(model: LanguageModel) -> bool:
    return 0 < sum(isinstance(part, Block) for part in model._looped_parts()) <= _MOST_BLOCKS


def _one_loop(step: Callable[..., Any], state: Any, loop: Loop, flats: list[Tensor], places: list[list[_Group]]) -> Any:
    """The function to compile. `places` has the groups that each flat tensor holds, in their order."""
    prepared = kernels._Prepared.weights
    for flat, groups in zip(flats, places, strict=True):
        parts = flat.split([sum(weight.numel() for weight in group) for group in groups])
        for group, part in zip(groups, parts, strict=True):
            shape = group[0].shape  # matrices are joined along their rows
            prepared[kernels._Prepared.key(group)] = part.view(*shape[:-2], -1, shape[-1]) if len(shape) > 1 else part
    state = step(state, loop)
    prepared.clear()
    return state


def _use_for_training(model: LanguageModel, compiled: Callable[..., Any]) -> None:
    """From now on the model trains through `compiled`, which is `_one_loop` after torch.compile."""
    own_recurrence = model.recurrence
    modules = list(nn.ModuleList(model._looped_parts()).modules())
    matrices = _trained(group for module in modules for group in _matrices_of(module))
    uncast = _trained((weight,) for module in modules for weight in _float32_weights_of(module))

    def recurrence(*inputs: Any) -> Recurrence:
        start, step, finish = own_recurrence(*inputs)
        if model.training and torch.is_grad_enabled() and not model._has_loss_at_every_loop():
            dtypes = [(matrices, kernels._matmul_dtype(model.head)), (uncast, None)]
            flats = [_flattened(groups, dtype) for groups, dtype in dtypes if groups]
            places = [groups for groups, _ in dtypes if groups]
            return Recurrence(start, lambda state, loop: compiled(step, state, loop, flats, places), finish)
        return Recurrence(start, step, finish)

    model.recurrence = recurrence  # type: ignore[method-assign, assignment]


def _matrices_of(module: nn.Module) -> Iterator[_Group]:
    """Grouped as the module's forward asks for them. A weight that is not listed is just cast on every loop."""
    if isinstance(module, Experts):
        yield from [(module.gate_weight, module.up_weight), (module.down_weight,)]
    layers = {name: layer.weight for name, layer in module.named_children() if type(layer) is kernels.Linear}
    for names in (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]):
        if all(name in layers for name in names):
            yield tuple(layers.pop(name) for name in names)
    yield from ((weight,) for weight in layers.values())


def _float32_weights_of(module: nn.Module) -> list[Tensor]:
    return [module.weight] if isinstance(module, RMSNorm) else [module.router] if isinstance(module, Experts) else []


def _trained(groups: Iterable[_Group]) -> list[_Group]:
    """Odd sizes come last, since they would misalign whatever follows them."""
    trained = [group for group in groups if all(weight.requires_grad for weight in group)]
    return sorted(trained, key=lambda group: any(weight.numel() % 8 for weight in group))


def _flattened(groups: list[_Group], dtype: torch.dtype | None) -> Tensor:
    pieces: list[Tensor] = []
    for group in groups:
        interleaves = group[0].ndim > 2 and len(group) > 1  # stacked experts are joined expert by expert
        pieces += [torch.cat(group, dim=-2)] if interleaves else group
    return torch.cat([piece.flatten() for piece in pieces]).to(dtype)
