"""TRM, the Tiny Recursive Model (Jolicoeur-Martineau 2025, arXiv 2510.04871).

One small network f improves an answer y with the help of a latent state z. With x the embedded question, a loop is

    z = f(x + y + z)        latent_steps times
    y = f(y + z)

An update runs n_loops of them, with gradient through the last (backprop_loops=1). Then y and z are detached and carried
into the next update (carry_loops), which is the paper's deep supervision. A head q on y learns whether the whole answer
is right, and a sequence whose q is positive is done. The weights are averaged by train.py's `ema`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    Batch,
    Block,
    Hidden,
    KVCache,
    LanguageModel,
    Loop,
    Loops,
    ModelConfig,
    Objective,
    Positions,
    Recurrence,
    linear,
    require,
    run_blocks,
    token_flops,
)


@dataclass
class TRMConfig(ModelConfig):
    n_layers: int = 2  # blocks in f
    latent_steps: int = 6  # updates of z for each one of y; the paper's n
    n_loops: int = 3  # in one update; the paper's T
    backprop_loops: int = 1  # the last loops, which get gradient
    halting: bool = True  # false: q is still trained, but no sequence is done before its last loop
    halting_weight: float = 0.5  # of q's loss, against the mean loss of a sequence's targets
    test_confidence: float = 0.99  # outside training, a sequence is done once sigmoid(q) is above this

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.causal, "TRM reads its whole input at once: pass --causal=False")
        require(self.n_layers > 0 and self.latent_steps > 0, "n_layers and latent_steps must be at least 1")


class State(NamedTuple):
    y: Tensor  # (B, T, C) the answer
    z: Tensor  # (B, T, C) the latent state
    x: Tensor  # (B, T, C) the question. The loop leaves it alone, so it is embedded anew in each update


class TRM(LanguageModel):
    first_y: Tensor
    first_z: Tensor

    def __init__(self, config: TRMConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.q_head = linear(config.dim, 1, bias=True, zero=True)
        nn.init.constant_(self.q_head.bias, -5)  # so that nothing is done before q has learned
        self.register_buffer("first_y", torch.randn(config.dim))
        self.register_buffer("first_z", torch.randn(config.dim))

    def f(self, h: Tensor, pos: Positions) -> Tensor:
        """Its output is normed, so the states keep their size however often it is applied."""
        return F.rms_norm(run_blocks(self.layers, h, pos, None), h.shape[-1:])

    def q(self, state: State) -> Tensor:
        """(B,) the logit of "the whole answer is right"."""
        return self.q_head(state.y).mean((1, 2)).float()

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        def step(state: State, loop: Loop) -> State:
            y, z, x = state
            for _ in range(self.config.latent_steps):
                z = self.f(x + y + z, pos)
            return State(self.f(y + z, pos), z, x)

        def is_sure(state: State) -> Tensor:
            return self.q(state).sigmoid() > self.config.test_confidence

        x = F.rms_norm(x, x.shape[-1:])  # as large as y and z
        start = State(self.first_y.expand_as(x), self.first_z.expand_as(x), x)
        leaves_early = self.config.halting and not self.training  # in training, the objective ends a sequence
        return Recurrence(start, step, lambda state: Hidden(state.y), is_sure if leaves_early else None)

    def objective(self, batch: Batch, loops: Loops) -> Objective:
        state, labels = loops.outputs[-1].loop_state, batch.labels  # (B, T)
        is_asked = labels >= 0
        said = F.linear(self.norm(state.y), self.head).argmax(-1)  # (B, T)
        is_right = ((said == labels) | ~is_asked).all(1)  # (B,)

        # The trainer divides by the targets, so what belongs to a sequence counts once for each of its targets
        q, n_targets = self.q(state), is_asked.sum(1)  # (B,)
        q_loss = n_targets * F.binary_cross_entropy_with_logits(q, is_right.float(), reduction="none")
        loss = loops.losses[-1].sum() + self.config.halting_weight * q_loss.sum()
        figures = {"q_loss": q_loss, "solved": n_targets * is_right}
        return Objective(loss, figures, is_done=(q > 0) & self.config.halting)

    def flops(self, context: int, depth: int, backward: bool) -> float:
        trained = min(depth, self.config.backprop_loops or depth)
        passes = trained * token_flops(self.layers, context, backward)
        passes += (depth - trained) * token_flops(self.layers, context, False)
        return (self.config.latent_steps + 1) * passes
