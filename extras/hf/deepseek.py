"""DeepSeek-V2 and V3, from ultron.py's latent attention and experts. Here is only what those lack: routing within
groups, interleaved rotary pairs, and a gain on the attention logits under YaRN."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from latent_attention import LatentAttention
from model import KV, Block, Positions, Transformer, TransformerConfig, derived, rotate
from repeated import Repeated, RepeatedConfig
from support.rope_scaling import yarn_gain
from ultron import Experts


@dataclass
class DeepSeekConfig(TransformerConfig):
    q_latent_dim: int = derived(0)
    kv_latent_dim: int = derived(512)
    plain_dim: int = derived(128)  # channels of a query or key that are not rotated; head_dim are
    value_dim: int = derived(128)
    interleaved: bool = derived(True)
    dense_layers: int = derived(0)
    n_experts: int = derived(0)
    n_shared_experts: int = derived(0)
    n_experts_per_tok: int = derived(0)
    expert_dim: int = derived(0)
    sigmoid_routing: bool = derived(False)  # with a selection bias, as in V3; else softmax, as in V2
    n_groups: int = derived(1)
    groups_per_tok: int = derived(1)
    normalize_routing: bool = derived(False)
    routed_scale: float = derived(1.0)

    def inert(self) -> dict[str, str]:
        return dict.fromkeys(["qk_norm", "n_kv_heads"], "DeepSeek's latent attention")


class _Attention(LatentAttention):
    def __init__(self, config: DeepSeekConfig) -> None:
        super().__init__(config, config.plain_dim, config.head_dim, config.value_dim)
        self.interleaved = config.interleaved
        yarn = config.rope_scaling
        self.logit_gain = yarn_gain(yarn, yarn.get("mscale_all_dim") or 0) ** 2 if yarn else 1.0

    def rotate(self, x: Tensor, pos: Positions) -> Tensor:
        x = torch.cat([x[..., ::2], x[..., 1::2]], dim=-1) if self.interleaved else x
        return rotate(x, pos)

    def project(self, x: Tensor, pos: Positions) -> tuple[Tensor, KV]:
        q, kv = super().project(x, pos)
        return self.logit_gain * q, kv


class _Experts(Experts):
    def __init__(self, config: DeepSeekConfig) -> None:
        super().__init__(config)
        self.config = config
        if not config.sigmoid_routing:
            del self.selection_bias

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        c = self.config
        scores = logits.sigmoid() if c.sigmoid_routing else logits.softmax(-1)
        groups = (scores + self.selection_bias if c.sigmoid_routing else scores).unflatten(1, (c.n_groups, -1))
        merit = groups.topk(2 if c.sigmoid_routing else 1).values.sum(-1)  # (N, groups)
        shut = torch.ones_like(merit, dtype=torch.bool).scatter(1, merit.topk(c.groups_per_tok).indices, False)
        chosen = groups.masked_fill(shut[..., None], -math.inf).flatten(1).topk(self.k).indices
        weights = scores.gather(1, chosen)
        if c.normalize_routing:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, c.routed_scale * weights


class DeepSeek(Transformer):
    lora_targets = "q_proj|q_[ab]_proj|kv_a_proj_with_mqa|kv_b_proj|(gate|up|down)_proj"

    def __init__(self, config: DeepSeekConfig) -> None:
        super().__init__(config)

    def make_block(self, index: int) -> Block:
        routed = self.config.n_experts and index >= self.config.dense_layers
        return Block(self.config, _Attention(self.config), _Experts(self.config) if routed else None)

    def hf_name(self, name: str) -> str:
        name = name.replace(".router", ".gate.weight").replace(".selection_bias", ".gate.e_score_correction_bias")
        return super().hf_name(re.sub(r"(gate|up|down)_weight$", r"experts.{}.\1_proj.weight", name))


@dataclass
class RepeatedDeepSeekConfig(RepeatedConfig, DeepSeekConfig):
    pass


class RepeatedDeepSeek(Repeated, DeepSeek):
    def __init__(self, config: RepeatedDeepSeekConfig) -> None:
        super().__init__(config)
