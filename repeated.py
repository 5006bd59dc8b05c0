"""A transformer whose layers loop_layers=a:b are run n_loops = K times, each pass with its own keys and values.

With g those layers, and h = e their first input, a pass is, by between_loops:

    identity    h = g(h)                         a deeper model with copied layers
    damped      h = h + (g(h) - h) / K           K short steps for one long one, to loop untrained (arXiv 2605.23872)
    norm        h = Norm(g(h))                   with the model's final norm, as in Ouro and Nanbeige
    inject      h = RMSNorm(g(h)) + alpha e      e is normalised too, and neither has a gain (arXiv 2609.19107)

None of them adds a tensor, so any transformer's weights can be run this way, and the control has the same parameters.
At n_loops=1, identity and damped are that transformer exactly.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    Block,
    BlockOutput,
    DepthSampling,
    Hidden,
    Loop,
    Recurrence,
    RMSNorm,
    Transformer,
    TransformerConfig,
    derived,
    run_blocks,
)
from support.cache import KVCache, LayerCache
from support.errors import require
from support.positions import Positions


@dataclass
class RepeatedConfig(TransformerConfig):
    n_loops: int = 2  # passes through the looped layers; with drawn depths, their mean before they are capped
    loop_layers: str = ":"  # the looped layers, as a Python slice: 4:8 is 4, 5, 6 and 7
    between_loops: Literal["identity", "damped", "norm", "inject"] = "identity"  # what ends a pass
    inject_alpha: float = 1.0  # inject: the weight of the first input
    depth_sampling: DepthSampling = "fixed"  # fixed, poisson or geometric, capped at 2 n_loops; or difficulty
    depth_slack: int = 2  # with depth_sampling=difficulty, a problem gets its difficulty plus 0 to n loops
    min_loops: int = 1  # the smallest depth that is drawn; also the depth of the steps before loops_from
    backprop_loops: int = 0  # only a sequence's last n passes get gradient; 0: all
    is_ouro: bool = derived(False)

    adjustable = ("seq_len", *TransformerConfig.training_keys)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "inject_alpha", "depth_slack", "backprop_loops")
        self.looped()  # to refuse a bad range now

    def looped(self) -> range:
        """The numbers of the looped layers. Unlike Python, this refuses an end that lies outside the model."""
        text, n = self.loop_layers, self.n_layers
        require(re.fullmatch(r"(-?\d+)?:(-?\d+)?", text), f"loop_layers={text} must be a slice, such as 4:8")
        ends = [int(end) if end else None for end in text.split(":")]
        require(all(abs(end or 0) <= n for end in ends), f"loop_layers={text} is out of bounds: there are {n} layers")
        looped = range(n)[slice(*ends)]
        require(looped, f"loop_layers={text} is empty: a:b is the layers from a up to, and without, b")
        return looped

    def inert(self) -> dict[str, str]:
        unused = [] if self.between_loops == "inject" else ["inject_alpha"]
        return super().inert() | dict.fromkeys(unused, f"between_loops={self.between_loops}")


class _State(NamedTuple):
    h: Tensor  # (B, T, C)
    before_norm: Tensor  # (B, T, C) the layers' output in the latest pass; see `finish`
    e: Tensor  # (B, T, C) never changes; it is here so that it shrinks with the batch


class Repeated(Transformer):
    never_leaves_early = True

    def __init__(self, config: RepeatedConfig) -> None:
        super().__init__(config)
        self.early_exit_gate = _UnusedGate(config.dim) if config.is_ouro else None

    def make_block(self, index: int) -> Block:
        return _SandwichBlock(self.config) if self.config.is_ouro else super().make_block(index)

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        prelude, core, coda = self.prelude_core_coda()
        e = run_blocks(prelude, x, pos, cache)  # (B, T, C)

        def step(state: _State, loop: Loop) -> _State:
            g = run_blocks(core, state.h, pos, cache, loop.t)
            return _State(self._between_loops(state.h, g, state.e, loop), g, state.e)

        def finish(state: _State) -> Hidden:
            if self.config.between_loops == "norm" and not coda:
                return Hidden(state.before_norm)  # the head applies that very norm, which must not be applied twice
            return Hidden(run_blocks(coda, state.h, pos, cache))

        return Recurrence(_State(e, e, e), step, finish)

    def _between_loops(self, h: Tensor, g: Tensor, e: Tensor, loop: Loop) -> Tensor:
        config = self.config
        if config.between_loops == "damped":
            K = loop.depth[:, None, None].to(g.dtype)  # (B, 1, 1) each sequence's own
            return torch.lerp(h, g, 1 / K)  # h + (g - h) / K, and exactly g at K = 1
        if config.between_loops == "norm":
            return self.norm(g)
        if config.between_loops == "inject":
            g, e = (F.rms_norm(t, (config.dim,), eps=config.norm_eps) for t in (g, e))
            return g + config.inject_alpha * e
        return g

    def step_reads_depth(self) -> bool:
        return self.config.between_loops == "damped"

    def prelude_core_coda(self) -> tuple[list[Any], list[Any], list[Any]]:
        layers, looped = list(self.layers), self.config.looped()
        return layers[: looped.start], layers[looped.start : looped.stop], layers[looped.stop :]


# ---------------------------------------------------------------------------------------------------------------------
# What Ouro adds


class _UnusedGate(nn.Module):
    """Its gate for leaving early. We take every pass, and keep the gate only to export it."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(1, dim))
        self.register_buffer("bias", torch.zeros(1))


class _SandwichBlock(Block):
    """What attention and the MLP add to the residual stream is normed too."""

    def __init__(self, config: RepeatedConfig) -> None:
        super().__init__(config)
        self.input_layernorm_2 = RMSNorm(config.dim, config.norm_eps)
        self.post_attention_layernorm_2 = RMSNorm(config.dim, config.norm_eps)

    def sublayers(self, x: Tensor, pos: Positions, cache: LayerCache | None, earlier: Any) -> BlockOutput:
        out, kv = self.self_attn(self.input_layernorm(x), pos, cache, earlier)
        x = x + torch.dropout(self.input_layernorm_2(out), self.dropout, self.training)
        out = self.mlp(self.post_attention_layernorm(x))
        x = x + torch.dropout(self.post_attention_layernorm_2(out), self.dropout, self.training)
        return BlockOutput(x, kv, None)
