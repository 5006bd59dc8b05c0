"""A user's models, written from the prose of release 0.3's docs. Never edit them to make a test pass."""

from dataclasses import dataclass

import torch
from shared_block import SharedBlockConfig

from model import Attention, Block, Hidden, LanguageModel, Recurrence, attend, require, slot


@dataclass
class FadingConfig(SharedBlockConfig):
    backprop_loops: int = 2  # that carry gradient
    sharpness: float = 2.0  # of the attention

    def __post_init__(self):
        super().__post_init__()
        require(self.sharpness > 0, "sharpness must be positive")


class SharpAttention(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.sharpness = config.sharpness

    def mix(self, q, kv, pos, cache, earlier):
        k, v = kv if cache is None else cache.extend(kv, self.window)
        return attend(self.sharpness * q, k, v, self.window, pos.mask), (k, v)


class Fading(LanguageModel):
    """The input fades with the loops, and the last loop halves the state."""

    def __init__(self, config: FadingConfig):
        super().__init__(config)
        self.block = Block(config, SharpAttention(config))

    def recurrence(self, x, pos, cache):
        def step(state, loop):
            h, e, real = state
            h, _, _ = self.block(h + e / (1 + loop.done[:, None, None]), pos, slot(cache, self.block, loop.t))
            return torch.where(loop.last[:, None, None], h / 2 + 0.1, h), e, real

        def finish(state):
            return Hidden(state[0], penalty=0.01 * state[0].square().mean(-1), tally=state[2].sum().float())

        return Recurrence((x, x, pos.real(x)), step, finish)

    def after_update(self, tally):
        return {"real_tokens": tally}


class Paced(Fading):
    """Each loop goes 1 / depth of the way."""

    def recurrence(self, x, pos, cache):
        def step(h, loop):
            return h + self.block(h, pos, slot(cache, self.block, loop.t))[0] / loop.depth[:, None, None]

        return Recurrence(x, step, Hidden)

    def after_update(self, tally):
        return {}


class OwnLoop(Paced):
    def hidden(self, x, pos, depths, cache):
        for t in range(max(depths)):
            x, _, _ = self.block(x, pos, slot(cache, self.block, t))
        return Hidden(x)

    def draw_depths(self, n, generator):
        return [self.config.n_loops] * n
