"""One compiled call for a whole loop of Ultron, for runs whose shapes never change. It computes what the step does.

Compiled block by block, every loop casts and joins the core's weights again, and autograd adds up each weight's
gradients one loop at a time. Here the weights are cast and joined before the first loop, into one flat tensor for
each dtype. The loops read views of it, so their gradients add up in one kernel. That sum is in float32: in bfloat16 it
would be off by 1% at 16 loops, and by 3% at 32.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from model import LanguageModel, Loop, RMSNorm, State, Step
from support import kernels
from ultron import Experts, Ultron

_MOST_BLOCKS = 8  # compile time grows with the core, and what one call saves on each block does not
_Group = tuple[Tensor, ...]  # weights that a kernel asks for together
_Flat = tuple[Tensor, Tensor | None]  # joined weights, and if their kernels read another dtype, a copy in that


def pays_for(model: LanguageModel) -> bool:
    is_small = isinstance(model, Ultron) and len(model.core) <= _MOST_BLOCKS
    return is_small and model.has_one_depth() and model.config.loop_loss == "last"


class _AlreadyCast(torch.autograd.Function):
    """wide.to(narrow.dtype), for which `narrow` has been computed once for all loops."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, narrow: Tensor) -> Tensor:
        ctx.dtype = wide.dtype
        return narrow.view_as(narrow)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to(ctx.dtype), None


def one_loop(step: Step, state: State, loop: Loop, flats: list[_Flat], layouts: list[list[_Group]]) -> State:
    """The function to compile. `layouts` has the groups that each flat tensor holds, in their order."""
    for (wide, narrow), groups in zip(flats, layouts, strict=True):
        flat = wide if narrow is None else _AlreadyCast.apply(wide, narrow)
        parts = flat.split([sum(weight.numel() for weight in group) for group in groups])
        for group, part in zip(groups, parts, strict=True):
            shape = group[0].shape  # matrices are joined along their rows
            kernels.PREPARED[kernels.ids_of(group)] = part.view(*shape[:-2], -1, shape[-1]) if len(shape) > 1 else part
    state = step(state, loop)
    kernels.PREPARED.clear()
    return state


def step_compiler(model: LanguageModel, compiled: Callable[..., State]) -> Callable[[Step], Step]:
    """The model's `compile_step`. `compiled` is `one_loop` after torch.compile."""
    modules = list(nn.ModuleList(model.prelude_core_coda()[1]).modules())
    matrices = _trained(group for module in modules for group in _matrices_of(module))
    uncast = _trained((weight,) for module in modules for weight in _float32_weights_of(module))

    def compile_step(step: Step) -> Step:
        dtypes = [(matrices, kernels.matmul_dtype(model.head)), (uncast, None)]
        flats = [_flattened(groups, dtype) for groups, dtype in dtypes if groups]
        layouts = [groups for groups, _ in dtypes if groups]
        return lambda state, loop: compiled(step, state, loop, flats, layouts)

    return compile_step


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


def _flattened(groups: list[_Group], dtype: torch.dtype | None) -> _Flat:
    pieces: list[Tensor] = []
    for group in groups:
        interleaves = group[0].ndim > 2 and len(group) > 1  # stacked experts are joined expert by expert
        pieces += [torch.cat(group, dim=-2)] if interleaves else group
    wide = torch.cat([piece.flatten() for piece in pieces])
    return wide, None if dtype in (None, wide.dtype) else wide.detach().to(dtype)
