"""ema: a moving average of the trained weights. It has no bias towards their initial values."""

import torch
from torch import nn

from support.parallel import local


class Average:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.params = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.other = {name: p.detach().clone() for name, p in self.params.items()}  # the set that the model lacks

    @torch.no_grad()
    def update(self, n_updates: int) -> None:
        weight = (1 - self.decay) / (1 - self.decay**n_updates)
        torch._foreach_lerp_([*map(local, self.other.values())], [*map(local, self.params.values())], weight)

    @torch.no_grad()
    def swap(self) -> None:
        """Give the model the average, or take it back."""
        for name, p in self.params.items():
            held = local(p).clone()
            local(p).copy_(local(self.other[name]))
            local(self.other[name]).copy_(held)
