"""A published model run twice, with learned gates between the passes. After IQuest LoopCoder's loop attention.

Pass 1 is the published model, and keeps each layer's keys and values K1, V1. Pass 2 runs the same layers; in each head

    g   = sigmoid(w . q + b)
    out = g * Attention(q, K1, V1) + (1 - g) * Attention(q, K2, V2 over the last loop_window positions)

With loop_input=embeddings, pass 2 starts again from the embeddings, so at g = 1 it is exactly the published model. That
adds a local view but no depth: layer l reads only layer l of pass 1. With loop_input=hidden it continues from the
output of pass 1, which is real depth and needs real training.

The base can be any model that model.py's Transformer holds: Qwen, Llama, Mistral, or a run of ours.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from model import (
    KV,
    Attention,
    Block,
    Hidden,
    KVCache,
    LayerCache,
    Positions,
    RMSNorm,
    Transformer,
    TransformerConfig,
    attend,
    require,
    slot,
)


@dataclass
class LoopedQwenConfig(TransformerConfig):
    n_loops: int = 2  # passes; 1 is the published model, unlooped
    loop_window: int = 64  # positions that a later pass sees of itself
    loop_input: Literal["embeddings", "hidden"] = "embeddings"  # where a later pass starts from
    gate_bias: float = 5.0  # the gates start at sigmoid of this
    trainable: tuple[Literal["gates", "norms"], ...] = ("gates", "norms")  # everything else is frozen
    backprop_loops: int = 0  # only the last so many passes carry gradient; 0: all

    adjustable = (*TransformerConfig.adjustable, "loop_window", "trainable", "backprop_loops")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "loop_window")
        self.at_least(0, "backprop_loops")
        self.trainable = tuple(sorted(set(self.trainable)))
        require(bool(self.trainable), "trainable is empty: name gates, norms or both")
        require(self.n_loops > 1 or self.trainable != ("gates",), "trainable=gates trains nothing with n_loops=1")
        self.check_passes(self.n_loops)

    def check_passes(self, n_loops: int) -> None:
        repeats = n_loops > 2 and self.loop_input == "embeddings"
        require(not repeats, f"n_loops={n_loops} needs loop_input=hidden: from the embeddings, pass 3 repeats pass 2")

    def inert(self) -> dict[str, str]:
        keys = ["loop_window", "loop_input", "gate_bias", "backprop_loops"]
        return dict.fromkeys(keys, "n_loops=1") if self.n_loops == 1 else {}


class LoopAttention(Attention):
    def __init__(self, config: LoopedQwenConfig) -> None:
        super().__init__(config)
        self.loop_window = config.loop_window
        # No published model has these, so they are real even when the rest is built on the meta device to be loaded.
        self.gate_w = nn.Parameter(torch.zeros(config.n_heads, 1, config.head_dim, device="cpu"))
        self.gate_b = nn.Parameter(torch.full((config.n_heads, 1, 1), float(config.gate_bias), device="cpu"))

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        """Pass 1 returns its keys and values. Later passes get those as `earlier`, and return their gates."""
        if earlier is None:
            return super().mix(q, kv, pos, cache, None)
        kv = kv if cache is None else cache.extend(kv, self.loop_window)
        first = attend(q, earlier[0], earlier[1], self.window, pos.bounds)
        local = attend(q, kv[0], kv[1], self.loop_window, pos.bounds)
        g = torch.sigmoid((q.float() * self.gate_w).sum(-1, keepdim=True) + self.gate_b)  # (B, H, T, 1)
        return (g * first + (1 - g) * local).to(q.dtype), (g.detach(),)


class LoopedQwen(Transformer):
    def __init__(self, config: LoopedQwenConfig) -> None:
        super().__init__(config)
        self.requires_grad_(False)
        for module in self.modules():
            if isinstance(module, RMSNorm) and "norms" in config.trainable:
                module.requires_grad_()
            if isinstance(module, LoopAttention) and "gates" in config.trainable:
                module.gate_w.requires_grad = module.gate_b.requires_grad = True

    def check_depth(self, n_loops: int) -> None:
        super().check_depth(n_loops)
        self.config.check_passes(n_loops)

    def make_block(self, index: int) -> Block:
        return Block(self.config, LoopAttention(self.config) if self.config.n_loops > 1 else None)

    def _carries_gradient(self, t: int, n_loops: int) -> bool:
        recent = t >= n_loops - (self.config.backprop_loops or n_loops)
        only_gates = all("self_attn.gate_" in name for name, p in self.named_parameters() if p.requires_grad)
        return recent and not (t == 0 and only_gates)  # pass 1 has no gates

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        n_loops, embeddings = depths[0], x
        first_pass: dict[nn.Module, KV] = {}
        gates = []
        for t in range(n_loops):
            x = x if self.config.loop_input == "hidden" else embeddings
            carries_gradient = torch.is_grad_enabled() and self._carries_gradient(t, n_loops)
            with torch.set_grad_enabled(carries_gradient):
                for block in self.layers:
                    x, kept, _ = block(x, pos, slot(cache, block, t), first_pass.get(block))
                    if t == 0:
                        first_pass[block] = kept
                    elif t == n_loops - 1:
                        gates.append(torch.stack([kept[0].sum(), kept[0].new_full((), kept[0].numel())]))
            if torch.is_grad_enabled() and not carries_gradient:
                torch.clear_autocast_cache()  # the weights cast above have no gradient, and must not be reused
        depth = torch.full_like(x[..., 0], n_loops, dtype=torch.long)
        return Hidden(x, depth, None, torch.stack(gates) if gates else None)

    def after_update(self, tally: Tensor | None) -> dict[str, Tensor]:
        if tally is None:
            return {}
        gates = tally[:, 0] / tally[:, 1]  # each layer's sum of gates, over their number
        return {"mean_gate": gates.mean(), "layer_gates": gates}

    def flops(self, context: int, depth: int, backward: bool) -> float:
        pairs = sum(block.self_attn.pair_flops() for block in self.blocks())
        total = 0.0
        for t in range(depth):
            trains = backward and self._carries_gradient(t, depth)
            local = pairs * min(context, self.config.loop_window) * (3 if trains else 1) if t else 0
            total += super().flops(context, 1, trains) + local
        return total
