"""The update: loss scaling, clipping, fused AdamW and Muon. A step never waits for the device."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from support.hardware import World
from support.parallel import gathered, local, placed_like

_MOMENTUM = 0.9
_SCALE_GROWS_AFTER = 2000  # float16 updates without an overflow


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each matrix's singular values towards 1, by five Newton-Schulz steps (Jordan et al. 2024)."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)).to(dtype).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).float()


class Optimizer:
    """Matrices (any `...weight` of two or more dimensions) get weight decay, and Muon unless they are embeddings.

    Norms, biases, gates and all other parameters get AdamW without decay. An update whose loss or gradient is not
    finite changes nothing.
    """

    def __init__(self, model: nn.Module, settings: Any, world: World) -> None:
        self.settings, self.world = settings, world
        self.params = {name: p for name, p in model.named_parameters() if p.requires_grad}
        tables = {m.weight for name, m in model.named_modules() if isinstance(m, nn.Embedding) or name == "lm_head"}
        decayed: list[Tensor] = []
        undecayed: list[Tensor] = []
        self.muon: dict[Any, list[Tensor]] = defaultdict(list)  # by shape, to be orthogonalized together
        for name, p in self.params.items():
            if p.ndim < 2 or not name.endswith("weight"):
                undecayed.append(p)
            elif settings.optimizer == "muon" and p not in tables:
                self.muon[p.shape].append(p)
            else:
                decayed.append(p)
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
        options = {"betas": (settings.beta1, settings.beta2), "eps": settings.eps, "fused": True}
        self.adamw: Any = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, **options)
        self.state = self.adamw.state  # Muon's momentum stands beside AdamW's moments
        self.scaled = world.dtype == torch.float16
        self.scale = torch.tensor(2.0**16 if self.scaled else 1.0, device=world.device)
        self.streak = torch.zeros((), device=world.device)  # consecutive applied updates; negative: skipped ones
        self._skipped = torch.zeros((), device=world.device)

    @torch.no_grad()
    def step(self, loss: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """Apply and clear the gradients. Returns their norm, and whether they were applied."""
        for p in self.params.values():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
        grads: list[Any] = [p.grad for p in self.params.values()]
        norm = gathered(nn.utils.get_total_norm(grads)) / self.scale
        good = (norm + loss).isfinite()
        clip = (self.settings.grad_clip / (norm + 1e-6)).clamp(max=1) if self.settings.grad_clip else 1
        torch._foreach_mul_([local(grad) for grad in grads], clip / self.scale)
        for group in self.adamw.param_groups:
            group["lr"] = lr
        if self.world.device.type != "mps":
            self.adamw.found_inf = (~good).float()  # the fused kernel then skips the update by itself
        if self.world.device.type != "mps" or good:
            self.adamw.step()
        for params in self.muon.values():
            size = max(2**27 // params[0].numel(), 1)  # bounds the memory of a batch
            for start in range(0, len(params), size):
                self._muon(params[start : start + size], good, lr * self.settings.muon_lr / self.settings.lr)
        for p in self.params.values():
            p.grad = None
        self.streak = torch.where(good, self.streak.clamp(min=0) + 1, self.streak.clamp(max=0) - 1)
        self._skipped += ~good
        if self.scaled:
            self.scale *= torch.where(good, 1 + (self.streak % _SCALE_GROWS_AFTER == 0), 0.5)
        return norm, good

    def skipped_in_a_row(self) -> int:
        """The latest updates that were not applied. Waits for the device."""
        return max(-int(self.streak), 0)

    def newly_skipped(self) -> int:
        """All those since the last call. Waits for the device."""
        count = int(self._skipped)
        self._skipped.zero_()
        return count

    def _muon(self, params: list[Any], good: Tensor, lr: float) -> None:
        for p in params:
            if "momentum" not in self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
        momenta = [self.state[p]["momentum"] for p in params]
        old = torch.stack([gathered(m) for m in momenta])
        grads = torch.where(good, torch.stack([gathered(p.grad) for p in params]), old)
        new = old.lerp_(grads, 1 - _MOMENTUM)
        rows, columns = new.shape[-2:]  # stacked experts are a batch of matrices like any other
        dtype = torch.bfloat16 if self.world.dtype == torch.bfloat16 else torch.float32
        nesterov = grads.lerp_(new, _MOMENTUM)
        update = orthogonalize(nesterov.view(-1, rows, columns), dtype).reshape(new.shape)
        update *= -lr * max(1, rows / columns) ** 0.5 * good
        weights = [local(p) for p in params]
        torch._foreach_copy_([local(m) for m in momenta], [local(placed_like(m, params[0])) for m in new])
        torch._foreach_mul_(weights, 1 - lr * self.settings.weight_decay * good)
        torch._foreach_add_(weights, [local(placed_like(u, params[0])) for u in update])

    def state_dict(self) -> dict[str, Tensor]:
        """By parameter name, so that it does not depend on how the run was laid out."""
        state = {f"{name}:{key}": value for name, p in self.params.items() for key, value in self.state[p].items()}
        return state | {"scale": self.scale, "streak": self.streak}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.streak = state["streak"].to(self.world.device, copy=True)
        if self.scaled and state["scale"] != 1:
            self.scale = state["scale"].to(self.world.device, copy=True)
        for full_name, value in state.items():
            name, _, key = full_name.partition(":")
            if key:
                p = self.params[name]
                value = value.clone()  # out of the mapped file
                self.state[p][key] = placed_like(value, p) if value.ndim else value.to(self.world.device)
