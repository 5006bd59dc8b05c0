"""One block, run n_loops times: a Universal Transformer without halting.

h_0 = e      h_t = Block(h_{t-1} + e)      with e the embeddings
"""

from dataclasses import dataclass

from torch import Tensor

from .model import Block, DepthSampling, Hidden, KVCache, LanguageModel, Loop, ModelConfig, Positions, Recurrence
from .model import slot, token_flops


@dataclass
class SharedBlockConfig(ModelConfig):
    n_loops: int = 6  # times that the block is run; in training, on average
    depth_sampling: DepthSampling = "poisson"  # how each training sequence draws its loops
    min_loops: int = 1  # the smallest depth that is drawn
    depth_slack: int = 2  # with depth_sampling=difficulty, the most loops beyond a problem's difficulty
    reinject: bool = True  # add the embeddings again on every loop


class SharedBlock(LanguageModel):
    def __init__(self, config: SharedBlockConfig) -> None:
        super().__init__(config)  # the embeddings, the final norm and the head
        self.block = Block(config)

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        def step(state: tuple[Tensor, Tensor], loop: Loop) -> tuple[Tensor, Tensor]:
            h, e = state  # (B, T, C) each, of the sequences that are still running
            if self.config.reinject:
                h = h + e
            h, _, _ = self.block(h, pos, slot(cache, self.block, loop.t))  # each loop has its own keys and values
            return h, e

        return Recurrence(start=(x, x), step=step, finish=lambda state: Hidden(state[0]))

    def after_update(self, tally: Tensor | None) -> dict[str, Tensor | float]:
        return {"mlp_norm": self.block.mlp.down_proj.weight.norm()}

    def flops(self, context: int, depth: int, backward: bool) -> float:
        return depth * token_flops(self.block, context, backward)
