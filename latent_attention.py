"""Latent attention (DeepSeek-V2, arXiv 2405.04434), which is Ultron's with attn_type=mla.

c    = RMSNorm(W_a x)        k_rope = RoPE(W_r x)      all that the cache holds of a token, for all heads
k, v = W_b c                                           for each head
out  = Attention([q, RoPE(q_rope)], [k, k_rope], v)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import KV, Attention, LayerCache, Positions, RMSNorm, attend, linear, rotate


class LatentAttention(Attention):
    def __init__(self, config: Any, plain_dim: int, rope_dim: int, value_dim: int) -> None:
        self.plain_dim, self.rope_dim, self.value_dim = plain_dim, rope_dim, value_dim
        super().__init__(config)

    def add_projections(self, config: Any) -> None:
        C, H, q_rank, kv_rank = config.dim, config.n_heads, config.q_latent_dim, config.kv_latent_dim
        self.low_rank_queries = q_rank > 0
        if q_rank:
            self.q_a_proj = linear(C, q_rank)
            self.q_a_layernorm = RMSNorm(q_rank, 1e-6)
            self.q_b_proj = linear(q_rank, H * (self.plain_dim + self.rope_dim))
        else:
            self.q_proj = linear(C, H * (self.plain_dim + self.rope_dim))
        self.kv_a_proj_with_mqa = linear(C, kv_rank + self.rope_dim)
        self.kv_a_layernorm = RMSNorm(kv_rank, 1e-6)
        self.kv_b_proj = linear(kv_rank, H * (self.plain_dim + self.value_dim))
        self.o_proj = linear(H * self.value_dim, C, zero=True)

    def rotate(self, x: Tensor, pos: Positions) -> Tensor:
        return rotate(x, pos)

    def project(self, x: Tensor, pos: Positions) -> tuple[Tensor, KV]:
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.low_rank_queries else self.q_proj(x)
        q = q.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)  # (B, H, T, plain_dim + rope_dim)
        q_plain, q_rope = q.split([self.plain_dim, self.rope_dim], dim=-1)  # only the second part is rotated
        q = torch.cat([q_plain, self.rotate(q_rope, pos)], dim=-1)
        latent, k_rope = self.kv_a_proj_with_mqa(x)[:, None].tensor_split([-self.rope_dim], dim=-1)  # (B, 1, T, ...)
        return q, (self.kv_a_layernorm(latent), self.rotate(k_rope, pos))

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        if earlier is not None:  # as in ultron.py's CoreAttention, a stopped token keeps what it had
            running, old_kv = earlier
            kv = tuple(torch.where(running[:, None, :, None], new, old) for new, old in zip(kv, old_kv, strict=True))
        latent, k_rope = kv if cache is None else cache.extend(kv, self.window)  # (B, 1, S, ...)
        expanded = self.kv_b_proj(latent[:, 0]).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)  # (B, H, S, ...)
        k, v = expanded.split([self.plain_dim, self.value_dim], dim=-1)
        k = torch.cat([k, k_rope.expand(-1, self.n_heads, -1, -1)], dim=-1)
        v = F.pad(v, (0, max(k.size(-1) - self.value_dim, 0)))  # the fused kernels want values as wide as keys
        return attend(q, k, v, self.window, pos.mask)[..., : self.value_dim], kv

    def pair_flops(self) -> int:
        return 2 * self.n_heads * (self.plain_dim + self.rope_dim + self.value_dim)
