"""Muon, the average of the weights, and the form that all optimizers' state has in a checkpoint."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from support.errors import require
from support.parallel import gathered, local, placed_like


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each matrix's singular values towards 1, by five Newton-Schulz steps (Jordan et al. 2024)."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)).to(dtype).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).float()


class Muon(Optimizer):
    """Nesterov momentum, orthogonalized. Unlike torch's own, it takes stacked experts and sharded matrices."""

    def __init__(self, matrices: list[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32  # of the Newton-Schulz steps

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)  # to be orthogonalized together
            for p in group["params"]:
                by_shape[p.shape].append(p)
            for params in by_shape.values():
                size = max(2**27 // params[0].numel(), 1)  # bounds the memory of a batch
                for start in range(0, len(params), size):
                    self._update(params[start : start + size], group)

    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
        for p in params:
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
        momenta = [self.state[p]["momentum"] for p in params]
        grads = torch.stack([gathered(p.grad) for p in params])
        new = torch.stack([gathered(m) for m in momenta]).lerp_(grads, 1 - group["momentum"])
        nesterov = grads.lerp_(new, group["momentum"])

        rows, columns = new.shape[-2:]  # stacked experts are a batch of matrices like any other
        update = orthogonalize(nesterov.view(-1, rows, columns), self.dtype).reshape(new.shape)
        update *= -group["lr"] * max(1, rows / columns) ** 0.5
        weights = [local(p) for p in params]
        torch._foreach_copy_([local(m) for m in momenta], [local(placed_like(m, params[0])) for m in new])
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, [local(placed_like(u, params[0])) for u in update])


def is_a_matrix(name: str, p: Tensor) -> bool:
    """Those get weight decay and Muon; norms, biases, gates and routers don't."""
    return p.ndim > 1 and name.endswith("weight")


def groups_of(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


class Updaters(NamedTuple):
    """All that training keeps besides the weights. A checkpoint has it in optimizer.pt."""

    optimizers: list[Optimizer]
    scaler: Any  # of the loss, in float16
    average: Any  # with ema
    slots: Any  # with carry_loops

    def swap_average(self) -> None:
        if self.average:
            self.average.swap()


def state_of(model: nn.Module, updaters: Updaters) -> dict[str, Tensor]:
    """By parameter name, so that it does not depend on how the run was laid out. The model must hold the average."""
    optimizers, scaler, average, slots = updaters
    streak = scaler.state_dict().get("_growth_tracker", 0)  # of updates without an overflow
    tensors = {"scale": torch.tensor(scaler.get_scale()), "streak": torch.tensor(streak)}
    for owner, (values, _) in owners_of(model, optimizers).items():
        settings = values.get("as_made", {})  # a group's come from the code, and may be edited
        for key, value in values.items():
            if isinstance(value, Tensor):
                tensors[f"{owner}:{key}"] = value
            elif isinstance(value, int | float) and key != "lr" and value != settings.get(key):
                tensors[f"{owner}:{key}:number"] = torch.from_numpy(np.array(value))
            else:
                require(
                    settings or value is None, f"an optimizer's state must be tensors and numbers, but {key} is not"
                )
    tensors |= {f"trained {name}": weight for name, weight in average.other.items()} if average else {}
    return tensors | (slots.state() if slots else {})


def owners_of(model: nn.Module, optimizers: list[Optimizer]) -> dict[str, tuple[dict[str, Any], Tensor]]:
    """The optimizers' dicts: one for each parameter, and one for each group, where some keep state too."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    groups = [(each, group) for each in optimizers for group in each.param_groups if group["params"]]
    owners = {f"group {i} of {type(each).__name__}": (g, g["params"][0]) for i, (each, g) in enumerate(groups)}
    return owners | {names[p]: (each.state[p], p) for each, group in groups for p in group["params"]}
