"""Muon, the guard against updates that are not finite, and the average of the weights. None waits for the device."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from support.errors import UserError, require
from support.hardware import World
from support.parallel import gathered, local, placed_like

_SCALE_GROWS_AFTER = 2000  # float16 updates without an overflow
_MAX_SKIPPED = 25  # consecutive updates that may be skipped as not finite; float16 needs a few to find its scale


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each matrix's singular values towards 1, by five Newton-Schulz steps (Jordan et al. 2024)."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)).to(dtype).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).float()


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized. Unlike torch's own, it takes stacked experts and sharded matrices."""

    found_inf: Any = 0  # 1: the step changes nothing, as in torch's fused optimizers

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
        old = torch.stack([gathered(m) for m in momenta])
        applies = torch.as_tensor(self.found_inf, device=old.device) == 0
        grads = torch.where(applies, torch.stack([gathered(p.grad) for p in params]), old)
        new = old.lerp_(grads, 1 - group["momentum"])
        nesterov = grads.lerp_(new, group["momentum"])

        rows, columns = new.shape[-2:]  # stacked experts are a batch of matrices like any other
        update = orthogonalize(nesterov.view(-1, rows, columns), self.dtype).reshape(new.shape)
        update *= -group["lr"] * max(1, rows / columns) ** 0.5 * applies
        weights = [local(p) for p in params]
        torch._foreach_copy_([local(m) for m in momenta], [local(placed_like(m, params[0])) for m in new])
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"] * applies)
        torch._foreach_add_(weights, [local(placed_like(u, params[0])) for u in update])


def own_optimizers(
    returned: Any, model: nn.Module
) -> tuple[list[torch.optim.Optimizer], list[dict[str, Any]], set[Tensor]]:
    """From what `configure_optimizers` returns: its optimizers, its groups for AdamW, and the parameters of both."""
    own = returned if isinstance(returned, list | tuple) else [returned]
    optimizers = [each for each in own if isinstance(each, torch.optim.Optimizer)]
    groups = [each for each in own if isinstance(each, dict) and "params" in each]
    require(len(groups + optimizers) == len(own), "configure_optimizers must return optimizers, or dicts with params")
    for group in groups:
        group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    taken = [p for group in groups + [g for each in optimizers for g in each.param_groups] for p in group["params"]]
    require(len(taken) == len(set(taken)), "configure_optimizers has put a parameter in two optimizers or groups")
    require(
        set(taken) <= set(model.parameters()), "configure_optimizers has a tensor that is no parameter of the model"
    )
    rates = [group.get("lr") for each in optimizers for group in each.param_groups]
    require(None not in rates, "configure_optimizers must give each optimizer an lr, for the schedule to scale")
    return optimizers, groups, set(taken)


class Scaler:
    """As torch's GradScaler, but in every dtype an update whose loss or gradient is not finite changes nothing."""

    def __init__(self, world: World) -> None:
        self.is_scaling = world.dtype == torch.float16
        self.scale = torch.tensor(2.0**16 if self.is_scaling else 1.0, device=world.device)  # of the loss
        self.streak = torch.zeros_like(self.scale)  # consecutive applied updates; negative: skipped ones
        self._skipped = torch.zeros_like(self.scale)

    @torch.no_grad()
    def clip(self, model: nn.Module, loss: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
        """Unscale and clip the gradients, once an update. Returns their norm, and whether the update is finite."""
        params = [p for p in model.parameters() if p.requires_grad]
        for p in params:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # an idle weight decays like any other
        grads: list[Any] = [p.grad for p in params]
        norm = gathered(nn.utils.get_total_norm(grads)) / self.scale
        clip = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else 1
        torch._foreach_mul_([local(grad) for grad in grads], clip / self.scale)

        is_finite = (norm + loss).isfinite()
        self.streak = torch.where(is_finite, self.streak.clamp(min=0) + 1, self.streak.clamp(max=0) - 1)
        self._skipped += ~is_finite
        if self.is_scaling:
            self.scale *= torch.where(is_finite, 1 + (self.streak % _SCALE_GROWS_AFTER == 0), 0.5)
        return norm, is_finite

    def step(self, optimizer: Any, is_finite: Tensor) -> None:
        """`if is_finite: optimizer.step()`, but that would wait for the GPU, so fused kernels are left to decide."""
        decides = isinstance(optimizer, Muon) or (optimizer.defaults.get("fused") and not is_finite.is_mps)
        if decides:
            optimizer.found_inf = (~is_finite).float()
        if decides or is_finite:
            optimizer.step()

    def newly_skipped(self, steps: int) -> int:
        """Updates since the last call. Ends a run of so many steps if too many in a row were. Waits for the device."""
        if (in_a_row := -int(self.streak)) >= min(_MAX_SKIPPED, steps):
            raise UserError(
                f"the loss or its gradient was not finite in the last {in_a_row} updates, none of which reached the "
                "weights; try a lower lr, or another dtype"
            )
        count = int(self._skipped)
        self._skipped.zero_()
        return count


class Average:
    """ema: a moving average of the trained weights. It has no bias towards their initial values."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.params = {name: p for name, p in model.named_parameters() if p.requires_grad and decay}
        self.other = {name: p.detach().clone() for name, p in self.params.items()}  # the set that the model lacks

    @torch.no_grad()
    def update(self, n_updates: int) -> None:
        if self.decay:
            weight = (1 - self.decay) / (1 - self.decay**n_updates)
            torch._foreach_lerp_([*map(local, self.other.values())], [*map(local, self.params.values())], weight)

    @torch.no_grad()
    def swap(self) -> None:
        """Give the model the average, or take it back."""
        for name, p in self.params.items():
            held = local(p).clone()
            local(p).copy_(local(self.other[name]))
            local(self.other[name]).copy_(held)
