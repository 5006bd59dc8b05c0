"""A pretrained model run twice, with learned gates between the passes. After IQuest LoopCoder's loop attention.

Pass 1 is the pretrained model, and keeps each layer's keys and values K1, V1. Pass 2 runs the same layers; in each head

    g   = sigmoid(w . q + b)
    out = g * Attention(q, K1, V1) + (1 - g) * Attention(q, K2, V2 over the last loop_window positions)

With loop_input=embeddings, pass 2 starts again from the embeddings, so at g = 1 it is exactly the pretrained model.
That adds a local view but no depth: layer l reads only layer l of pass 1. With loop_input=hidden it continues from the
output of pass 1, which is real depth and needs real training.

The base can be any model that model.py's Transformer holds: Qwen, Llama, Mistral, or a run of ours.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from model import Attention, Block, Hidden, Loop, Recurrence, RMSNorm, Transformer, TransformerConfig
from support.attention import attend
from support.cache import KV, KVCache, LayerCache, slot
from support.errors import require
from support.kernels import upcast
from support.positions import Positions


@dataclass
class LoopedQwenConfig(TransformerConfig):
    n_loops: int = 2  # passes; 1 is the pretrained model, unlooped
    loop_window: int = 64  # positions that a later pass sees of itself
    loop_input: Literal["embeddings", "hidden"] = "embeddings"  # where a later pass starts from
    gate_bias: float = 5.0  # the gates start at sigmoid of this
    trainable: tuple[Literal["gates", "norms"], ...] = ("gates", "norms")  # everything else is frozen
    backprop_loops: int = 0  # only the last n passes get gradient; 0: all

    adjustable = (*TransformerConfig.adjustable, "loop_window", "trainable", "backprop_loops")
    training_keys = (*TransformerConfig.training_keys, "trainable")
    optional_tensors = ("self_attn.gate_",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "loop_window")
        self.at_least(0, "backprop_loops")
        self.trainable = tuple(sorted(set(self.trainable)))
        require(self.trainable, "trainable is empty: name gates, norms or both")
        require(self.n_loops > 1 or self.trainable != ("gates",), "trainable=gates trains nothing with n_loops=1")
        require(not self.kv_slots, "kv_slots would overwrite pass 1's keys and values, which every later pass reads")
        self.check_passes(self.n_loops)

    def check_passes(self, n_loops: int) -> None:
        repeats = n_loops > 2 and self.loop_input == "embeddings"
        require(not repeats, f"n_loops={n_loops} needs loop_input=hidden: from the embeddings, pass 3 repeats pass 2")

    def inert(self) -> dict[str, str]:
        options = ["loop_window", "loop_input", "gate_bias", "backprop_loops"]
        unlooped = dict.fromkeys(options, "n_loops=1") if self.n_loops == 1 else {}
        return unlooped | {"loops_from": "arch=looped_qwen, whose gates can't train in one pass"}

    def with_keys(self, **options: Any) -> Self:
        require(options.get("gate_bias", self.gate_bias) == self.gate_bias, "gate_bias has no effect on trained gates")
        if options.get("n_loops") == 1 and self.trainable == ("gates",):  # one pass has no gates
            options.setdefault("trainable", ("norms",))
        return super().with_keys(**options)


class _State(NamedTuple):
    h: Tensor  # (B, T, C) the output of the latest pass
    embeddings: Tensor  # (B, T, C)
    first_pass: tuple[KV, ...]  # each layer's K1, V1
    gates: Tensor  # (B, layers, T) of the latest pass, as a mean over the heads


class LoopedQwen(Transformer):
    never_leaves_early = True

    def __init__(self, config: LoopedQwenConfig) -> None:
        super().__init__(config)
        self.requires_grad_(False)
        for module in self.modules():
            if isinstance(module, RMSNorm) and "norms" in config.trainable:
                module.requires_grad_()
            if isinstance(module, LoopAttention) and "gates" in config.trainable:
                module.gate_w.requires_grad = module.gate_b.requires_grad = True

    def make_block(self, index: int) -> Block:
        return Block(self.config, LoopAttention(self.config) if self.config.n_loops > 1 else None)

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        def step(state: _State, loop: Loop) -> _State:
            h = state.h if self.config.loop_input == "hidden" else state.embeddings
            kept = []
            for i, block in enumerate(self.layers):
                h, kv, _ = block(h, pos, slot(cache, block, loop.t), state.first_pass[i] if loop.t else None)
                kept.append(kv)
            if loop.t == 0:
                return state._replace(h=h, first_pass=tuple(kept))
            return state._replace(h=h, gates=torch.stack([gates for (gates,) in kept], dim=1).mean(2)[..., 0])

        def finish(state: _State) -> Hidden:
            real = pos.real(x)[:, None].expand_as(state.gates)
            tally = torch.stack([state.gates * real, real], dim=-1).sum((0, 2))  # (layers, 2) sum of gates, and count
            return Hidden(state.h, tally=tally if self.config.n_loops > 1 else None)

        no_gates = x.new_zeros(len(x), len(self.layers), x.size(1), dtype=torch.float32)
        return Recurrence(_State(x, x, (), no_gates), step, finish)

    def after_update(self, tally: Tensor | None) -> dict[str, Tensor]:
        if tally is None:
            return {}
        gates = tally[:, 0] / tally[:, 1]
        return {"mean_gate": gates.mean(), "layer_gates": gates}

    def check_depth(self, n_loops: int) -> None:
        super().check_depth(n_loops)
        require(self.config.n_loops > 1 or n_loops == 1, f"n_loops={n_loops} has no effect: this model does not loop")
        self.config.check_passes(n_loops)

    def flops(self, context: int, depth: int, backward: bool) -> float:
        pairs = sum(block.self_attn.pair_flops() for block in self.blocks())
        only_gates = all("self_attn.gate_" in name for name, p in self.named_parameters() if p.requires_grad)
        first_trained = max(depth - (self.config.backprop_loops or depth), only_gates)  # pass 1 has no gates
        total = 0.0
        for t in range(depth):
            trains = backward and t >= first_trained
            total += super().flops(context, 1, trains)
            if t > 0:
                total += pairs * min(context, self.config.loop_window) * (3 if trains else 1)
        return total


class LoopAttention(Attention):
    def __init__(self, config: LoopedQwenConfig) -> None:
        super().__init__(config)
        self.loop_window = config.loop_window
        # No pretrained model has these, so they are real even when the rest is built on the meta device to be loaded.
        self.gate_w = nn.Parameter(torch.zeros(config.n_heads, 1, config.head_dim, device="cpu"))
        self.gate_b = nn.Parameter(torch.full((config.n_heads, 1, 1), float(config.gate_bias), device="cpu"))

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: KV | None) -> tuple[Tensor, KV]:
        """Pass 1 keeps its keys and values. Later passes get those as `earlier`, and keep their gates."""
        if earlier is None:
            return super().mix(q, kv, pos, cache, None)
        k1, v1 = earlier
        k2, v2 = kv if cache is None else cache.extend(kv, self.loop_window)
        first = attend(q, k1, v1, self.window, pos.mask)
        local = attend(q, k2, v2, self.loop_window, pos.mask)
        g = torch.sigmoid((upcast(q) * self.gate_w).sum(-1, keepdim=True) + self.gate_b)  # (B, H, T, 1)
        return (g * first + (1 - g) * local).to(q.dtype), (g.detach(),)
