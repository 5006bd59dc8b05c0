"""The losses, weighted by a learned distribution over the loop at which to exit, with a bonus for its entropy."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from model import Objective
from shared_block import SharedBlock, SharedBlockConfig


@dataclass
class ExitGateConfig(SharedBlockConfig):
    loop_loss: Literal["every"] = "every"
    entropy_bonus: float = 0.1  # keeps the exits from collapsing onto one loop


class ExitGate(SharedBlock):
    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Linear(config.dim, 1)

    def objective(self, batch, loops):
        loop = loops.ran.cumsum(0)  # (L, N) 1, 2, ... up to each target's last loop
        exits = self.gate(loops.normed)[..., 0].float().sigmoid()  # (L, N) the probability of exiting, once there
        exits = torch.where(loop == loops.ran.sum(0), 1.0, exits)
        gets_there = torch.cat([torch.ones_like(exits[:1]), (1 - exits[:-1]).cumprod(0)])
        p = gets_there * exits
        entropy = -(p * p.clamp(min=1e-9).log()).sum(0)  # (N,)
        loss = (p * loops.losses).sum() - self.config.entropy_bonus * entropy.sum()
        return Objective(loss, {"exit_entropy": entropy, "exit_loop": (p * loop).sum(0)})
