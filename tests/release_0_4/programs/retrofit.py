"""With g the looped layers and e their input:  h_1 = g(e)  and then  h = h + gate * (g(Adapter(h, e)) - h)."""

import torch
from torch import Tensor, nn

from model import Hidden, KVCache, Loop, Positions, Recurrence, linear, run_blocks
from repeated import Repeated, RepeatedConfig


class Retrofit(Repeated):
    def __init__(self, config: RepeatedConfig) -> None:
        super().__init__(config)
        self.adapter = linear(2 * config.dim, config.dim)
        self.adapter.weight.data = torch.eye(config.dim).repeat(1, 2) / 2  # the mean of h and e
        self.gate = nn.Parameter(torch.zeros(config.dim))

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        looped = self.config.looped()
        e = run_blocks(self.layers[: looped.start], x, pos, cache)  # (B, T, C)

        def step(state: tuple[Tensor, Tensor], loop: Loop) -> tuple[Tensor, Tensor]:
            h, e = state
            is_first = (loop.done == 0)[:, None, None]  # (B, 1, 1)
            adapted = torch.where(is_first, e, self.adapter(torch.cat([h, e], dim=-1)))
            g = run_blocks(self.layers[looped.start : looped.stop], adapted, pos, cache, loop.t)
            return torch.where(is_first, g, h + self.gate * (g - h)), e

        def finish(state: tuple[Tensor, Tensor]) -> Hidden:
            return Hidden(run_blocks(self.layers[looped.stop :], state[0], pos, cache))

        return Recurrence((e, e), step, finish)
