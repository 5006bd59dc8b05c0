"""Ultron: a prelude, a core that is run T times, and a coda. After Parcae (arXiv 2604.12946).

    e   = RMSNorm(Prelude(Embed(x)))
    dt  = softplus(delta)      A = exp(-dt * exp(a))      per channel, so 0 < A < 1 and the loop is stable
    u   = dt * (B e)           h_0 = 0
    z_t = Core(A * h_{t-1} + u)                           the same blocks on every loop
    h_t = z_t + Up(s_t * Down(RMSNorm(z_t)))              per-loop LoRA
    logits = Head(RMSNorm(Coda(h_T)))

- Every sequence draws its own T. Rows are ordered by depth, and the batch shrinks as they finish.
- With halting (Graves 2016) each token stops by itself, and the coda gets a weighted sum of its h_t. Later loops see
  a stopped token's last keys and values, so decoding can really stop early and still equal the full pass.
- The core's MLPs can be routed experts, balanced by a selection bias (DeepSeek-V3), and attention can be latent
  (DeepSeek-V2).
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    KV,
    MLP,
    Attention,
    Block,
    Hidden,
    KVCache,
    LanguageModel,
    LayerCache,
    ModelConfig,
    Positions,
    RMSNorm,
    attend,
    linear,
    require,
    rotate,
    run_blocks,
    slot,
    token_flops,
)


@dataclass
class UltronConfig(ModelConfig):
    prelude_layers: int = 2  # blocks before the loop
    recurrent_layers: int = 4  # blocks in the core
    coda_layers: int = 2  # blocks after the loop
    n_loops: int = 8  # mean depth in training, and the depth in evaluation
    depth_sampling: Literal["poisson", "geometric", "fixed"] = "poisson"  # clipped at 2 n_loops
    backprop_loops: int = 0  # only a sequence's last so many loops carry gradient; 0: all
    lora_rank: int = 8  # rank of the per-loop LoRA; 0: none
    act_threshold: float = 0.99  # a token stops when its halting probabilities sum to this; 0: no halting
    ponder_cost: float = 0.0  # price of a loop in the objective, per token
    attn_type: Literal["gqa", "mla"] = "gqa"  # grouped-query or latent attention
    kv_latent_dim: int = 0  # mla: channels of the cached latent; 0: dim / 4
    q_latent_dim: int = 0  # mla: rank of the query projection; 0: full rank
    n_experts: int = 0  # routed experts in each core block; 0: a dense MLP
    n_shared_experts: int = 1  # experts that every token uses
    n_experts_per_tok: int = 2  # routed experts that a token uses
    expert_dim: int = 0  # width of an expert; 0: a token's experts together are as wide as the dense MLP
    balance_rate: float = 1e-3  # how far an expert's selection bias moves in an update

    adjustable = (*ModelConfig.adjustable, "depth_sampling", "backprop_loops", "ponder_cost", "balance_rate")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "recurrent_layers", "n_experts_per_tok")
        self.at_least(0, "prelude_layers", "coda_layers", "backprop_loops", "lora_rank", "ponder_cost", "balance_rate")
        self.at_least(0, "kv_latent_dim", "q_latent_dim", "n_experts", "n_shared_experts", "expert_dim")
        require(0 <= self.act_threshold <= 1, f"act_threshold={self.act_threshold} must be between 0 and 1")
        require(
            not (self.act_threshold and self.backprop_loops),
            "halting needs gradient through every loop: with backprop_loops, set act_threshold=0",
        )
        require(
            not 0 < self.n_experts < self.n_experts_per_tok,
            f"n_experts_per_tok={self.n_experts_per_tok} is more than n_experts={self.n_experts}",
        )
        active = self.n_experts_per_tok + self.n_shared_experts
        self.expert_dim = self.expert_dim or 8 * math.ceil(self.intermediate_dim / active / 8)
        self.kv_latent_dim = self.kv_latent_dim or math.ceil(self.dim / 4)

    def inert(self) -> dict[str, str]:
        off: dict[str, str] = {}
        if not self.n_experts:
            off |= dict.fromkeys(["n_shared_experts", "n_experts_per_tok", "expert_dim", "balance_rate"], "n_experts=0")
        if not self.act_threshold:
            off["ponder_cost"] = "act_threshold=0"
        unused = ["kv_latent_dim", "q_latent_dim"] if self.attn_type == "gqa" else ["n_kv_heads", "qk_norm"]
        return off | dict.fromkeys(unused, f"attn_type={self.attn_type}")


class CoreAttention(Attention):
    """On later loops a stopped token keeps the keys and values of its last one."""

    def keys_and_values(self, kv: KV) -> KV:
        return kv

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        if earlier is not None:
            running, last = earlier  # (B, T), KV
            kv = tuple(torch.where(running[:, None, :, None], new, old) for new, old in zip(kv, last, strict=True))
        k, v = self.keys_and_values(kv if cache is None else cache.extend(kv))
        return attend(q, k, v, bounds=pos.bounds), kv


class LatentAttention(CoreAttention):
    """Multi-head latent attention (arXiv 2405.04434). The cache holds one latent and one rotary key a position."""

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
        q, q_rope = q.unflatten(-1, (self.n_heads, -1)).transpose(1, 2).split([self.plain_dim, self.rope_dim], dim=-1)
        latent, k_rope = self.kv_a_proj_with_mqa(x)[:, None].tensor_split([-self.rope_dim], dim=-1)  # (B, 1, T, ...)
        return torch.cat([q, self.rotate(q_rope, pos)], dim=-1), (self.kv_a_layernorm(latent), self.rotate(k_rope, pos))

    def keys_and_values(self, kv: KV) -> KV:
        latent, k_rope = kv
        expanded = self.kv_b_proj(latent[:, 0]).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        k, v = expanded.split([self.plain_dim, self.value_dim], dim=-1)
        k = torch.cat([k, k_rope.expand(-1, self.n_heads, -1, -1)], dim=-1)
        return k, F.pad(v, (0, max(k.size(-1) - self.value_dim, 0)))  # the fused kernels want values as wide as keys

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        out, kv = super().mix(q, kv, pos, cache, earlier)
        return out[..., : self.value_dim], kv

    def pair_flops(self) -> int:
        return 2 * self.n_heads * (self.plain_dim + self.rope_dim + self.value_dim)


def _count(ids: Tensor, weights: Tensor, n: int) -> Tensor:
    return weights.new_zeros(n).scatter_add_(0, ids, weights)  # bincount would wait for the device


class Experts(nn.Module):
    """Top-k routed SwiGLU experts over stacked weights, plus shared ones. No token is dropped."""

    selection_bias: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        E, C, W, self.k = config.n_experts, config.dim, config.expert_dim, config.n_experts_per_tok
        self.router = nn.Parameter(torch.empty(E, C).normal_(std=0.02))
        self.gate_weight = nn.Parameter(torch.empty(E, W, C).uniform_(-(C**-0.5), C**-0.5))
        self.up_weight = nn.Parameter(torch.empty(E, W, C).uniform_(-(C**-0.5), C**-0.5))
        self.down_weight = nn.Parameter(torch.zeros(E, C, W))
        self.shared_experts = MLP(C, W * config.n_shared_experts) if config.n_shared_experts else None
        self.register_buffer("selection_bias", torch.zeros(E))
        self.n_active, self.n_idle = E * C + 3 * self.k * W * C, 3 * (E - self.k) * W * C  # weights, for one token

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both (N, k). The bias picks experts but never weighs them."""
        scores = logits.sigmoid()
        chosen = (scores + self.selection_bias).topk(self.k).indices
        weights = scores.gather(1, chosen)
        return chosen, weights / (weights.sum(-1, keepdim=True) + 1e-20)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens, device = x.flatten(0, 1), x.device.type  # (N, C)
        with torch.autocast(device, enabled=False):
            chosen, weights = self.route(F.linear(tokens.float(), self.router.float()))
        ids = chosen.flatten()
        order = ids.argsort(stable=True)
        counts = _count(ids, torch.ones_like(ids), len(self.router))
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        rows = tokens.to(dtype).index_select(0, order // self.k)  # (N * k, C), sorted by expert
        grouped = dtype == torch.bfloat16 and device != "mps" and not any(n % 8 for n in self.up_weight.shape[1:])
        rows = (self._grouped if grouped else self._sliced)(rows, counts)
        place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        out = (rows.index_select(0, place).unflatten(0, (-1, self.k)) * weights[..., None]).sum(1).view_as(x)
        out = out if self.shared_experts is None else out + self.shared_experts(x)
        return out.to(x.dtype), chosen.view(*x.shape[:2], self.k)

    def _grouped(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up, down = (w.to(rows.dtype).mT for w in (self.gate_weight, self.up_weight, self.down_weight))
        inner = F.silu(F.grouped_mm(rows, gate, offs=ends)) * F.grouped_mm(rows, up, offs=ends)
        return F.grouped_mm(inner, down, offs=ends)

    @torch.compiler.disable  # grouped_mm needs bfloat16 and 16-byte strides; without it the slices' sizes vary
    def _sliced(self, rows: Tensor, counts: Tensor) -> Tensor:
        experts = zip(rows.split(counts.tolist()), self.gate_weight, self.up_weight, self.down_weight, strict=True)
        return torch.cat([(F.silu(x @ gate.T) * (x @ up.T)) @ down.T for x, gate, up, down in experts])


class _Injection(nn.Module):
    """The linear part of the loop, A * h + u."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.zeros(dim))
        self.delta = nn.Parameter(torch.full((dim,), math.log(math.sqrt(5) - 1)))  # A = 1 / sqrt(5)
        self.B = linear(dim, dim)
        nn.init.eye_(self.B.weight)

    def decay(self) -> Tensor:
        log_dt = F.softplus(self.delta.float()).clamp(min=1e-30).log()
        return torch.exp(-torch.exp((log_dt + self.a.float()).clamp(-12, 4)))

    def forward(self, e: Tensor) -> Tensor:
        return F.softplus(self.delta.float()) * self.B(e)


class _LoopLoRA(nn.Module):
    def __init__(self, config: UltronConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.down = linear(config.dim, config.lora_rank)
        self.up = linear(config.lora_rank, config.dim, zero=True)
        self.scales = nn.Parameter(torch.ones(2 * config.n_loops, config.lora_rank))

    def forward(self, z: Tensor, done: Tensor) -> Tensor:
        s = self.scales.index_select(0, done.clamp(max=len(self.scales) - 1))  # (B, rank), by each row's own count
        return z + self.up(s[:, None] * self.down(F.rms_norm(z, z.shape[-1:], eps=self.eps)))


class _Ponder(NamedTuple):
    out: Tensor  # (B, T, C) the weighted sum of the states so far
    remainder: Tensor  # (B, T) weight not given out before the token's latest loop
    loops: Tensor  # (B, T)
    running: Tensor  # (B, T) bool


class _Halting(nn.Module):
    def __init__(self, config: UltronConfig) -> None:
        super().__init__()
        self.threshold, self.eps = config.act_threshold, config.norm_eps
        self.w = nn.Parameter(torch.zeros(config.dim))
        # From b = 0 every token would stop at loop 2, and the later loops would never learn.
        self.b = nn.Parameter(torch.full((1,), -math.log(2 * config.n_loops - 1)))

    def forward(self, h: Tensor, so_far: _Ponder, final: Tensor) -> _Ponder:
        out, remainder, loops, running = so_far
        p = torch.sigmoid((F.rms_norm(h, h.shape[-1:], eps=self.eps) * self.w).sum(-1) + self.b)
        goes_on = running & ~final[:, None] & (1 - remainder + p < self.threshold)
        weight = torch.where(goes_on, p, remainder * running)  # the last loop takes what is left, so they sum to 1
        return _Ponder(out + weight[..., None] * h, remainder - p * goes_on, loops + running, goes_on)


def _first(n: int, state: Any) -> Any:
    """The first n rows of a tensor, or of every tensor in nested tuples. Copies, since a view would compile anew."""
    return state[:n].clone() if isinstance(state, Tensor) else tuple(_first(n, part) for part in state)


class Ultron(LanguageModel):
    def __init__(self, config: UltronConfig) -> None:
        super().__init__(config)
        self.prelude = nn.ModuleList(self._block(routed=False) for _ in range(config.prelude_layers))
        self.prelude_norm = RMSNorm(config.dim, config.norm_eps)
        self.injection = _Injection(config.dim)
        self.core = nn.ModuleList(self._block(routed=config.n_experts > 0) for _ in range(config.recurrent_layers))
        self.loop_lora = _LoopLoRA(config) if config.lora_rank else None
        self.halting = _Halting(config) if config.act_threshold else None
        self.coda = nn.ModuleList(self._block(routed=False) for _ in range(config.coda_layers))

    def _block(self, routed: bool) -> Block:
        config, D = self.config, self.config.head_dim
        attention = LatentAttention(config, D, D, D) if config.attn_type == "mla" else CoreAttention(config)
        return Block(config, attention, Experts(config) if routed else None)

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        u = self.injection(self.prelude_norm(run_blocks(self.prelude, x, pos, cache)))  # float32 from here on
        depth, order = torch.tensor(depths).sort(descending=True, stable=True)  # the deepest rows first
        depths = depth.tolist()
        depth, order, undo = torch.stack([depth, order, order.argsort()]).to(x.device, non_blocking=x.is_cuda)
        u = u.index_select(0, order)
        h, tally = torch.zeros_like(u), u.new_zeros(len(self.core), self.config.n_experts)
        k = self.config.backprop_loops if self.config.backprop_loops and torch.is_grad_enabled() else depths[0]
        done = (depth - k).clamp(min=0)  # loops without gradient
        if depths[0] > k:
            with torch.no_grad():
                h = self._loop(h, u, [max(d - k, 0) for d in depths], 0 * done, done, pos, cache, tally)[0]
            torch.clear_autocast_cache()  # the weights cast above have no gradient, and must not be reused
        h, *ponder = self._loop(h, u, [min(d, k) for d in depths], done, depth, pos, cache, tally)
        h = run_blocks(self.coda, h.index_select(0, undo), pos, cache)
        counted = tally if self.config.n_experts else None
        if not ponder:
            return Hidden(h, depth[undo, None].expand(h.shape[:2]), None, counted)
        remainder, loops = (t.index_select(0, undo) for t in ponder)
        return Hidden(h, loops, self.config.ponder_cost * (loops + remainder), counted)

    def _loop(
        self,
        h: Tensor,
        u: Tensor,
        loops: list[int],
        start: Tensor,
        stop: Tensor,
        pos: Positions,
        cache: KVCache | None,
        tally: Tensor,
    ) -> list[Tensor]:
        """Run row i `loops[i]` times, from its loop `start[i]` to `stop[i]`; deepest rows first.

        Returns the final states, and with halting each token's remainder and loops. Adds to the experts' `tally`.
        """
        A, ones = self.injection.decay(), torch.ones_like(h[..., 0])
        ponder = _Ponder(h, ones, 0 * ones, ones.bool())
        kvs: Any = ()  # each core block's keys and values on the latest loop
        finished = []
        for t in range(loops[0]):
            n = sum(count > t for count in loops)
            if n < len(h):
                finished.append([part[n:] for part in (ponder[:3] if self.halting else [h])])
                h, u, start, stop, kvs = _first(n, (h, u, start, stop, kvs))
                ponder = _Ponder(*_first(n, ponder))
            h, earlier, kvs = torch.addcmul(u, A, h), kvs, ()
            for i, block in enumerate(self.core):
                h, kv, experts = block(h, pos, slot(cache, block, t), (ponder.running, earlier[i]) if earlier else None)
                kvs += (kv,) if self.halting else ()
                if experts is not None and self.training:
                    counts = ponder.running[..., None].expand_as(experts).flatten().float()
                    tally[i] += _count(experts.flatten(), counts, self.config.n_experts)
            if self.loop_lora:
                h = self.loop_lora(h, start + t)
            if self.halting:
                # A stopped token's h runs on, but nothing reads it: its weight is 0, and its keys and values are kept.
                ponder = self.halting(h, ponder, stop == t + 1)
                if not self.training and not ponder.running.any():  # in training this would wait for the device
                    self._skip(range(t + 1, loops[0]), kvs, cache)
                    break
        finished.append(list(ponder[:3]) if self.halting else [h])
        return [torch.cat(parts[::-1]) for parts in zip(*finished, strict=True)]

    def _skip(self, loops: range, kvs: tuple[KV, ...], cache: KVCache | None) -> None:
        """Leave in the cache what later tokens would have seen of these, had the loops been run."""
        if cache is not None:
            for t in loops:
                for block, kv in zip(self.core, kvs, strict=True):
                    cache.layers[block, t].extend(kv)

    def draw_depths(self, n: int, generator: torch.Generator) -> list[int]:
        mean = self.config.n_loops
        depths = torch.full((n,), float(mean))
        if self.config.depth_sampling == "poisson":
            depths = 1 + torch.poisson(depths - 1, generator)
        elif self.config.depth_sampling == "geometric" and mean > 1:
            depths.geometric_(1 / mean, generator=generator)
        return depths.clamp(1, 2 * mean).long().tolist()

    def after_update(self, tally: Tensor | None) -> dict[str, Tensor]:
        logged = {"spectral_radius": self.injection.decay().max()}
        if tally is not None:  # (core blocks, experts): the tokens of the whole update, on all ranks
            for experts, counts in zip((m for m in self.core.modules() if isinstance(m, Experts)), tally, strict=True):
                if experts.router.requires_grad:  # a fine-tune stores only its adapter, so its routing stays put
                    experts.selection_bias += self.config.balance_rate * torch.sign(counts.mean() - counts)
            share = tally / tally.sum(1, keepdim=True)
            logged |= {"expert_imbalance": share.max() * self.config.n_experts, "expert_load": share}
        return logged

    def flops(self, context: int, depth: int, backward: bool) -> float:
        once = nn.ModuleList([self.prelude, self.injection, self.coda])
        loop = nn.ModuleList([self.core, self.loop_lora or nn.Identity()])
        trained = min(depth, self.config.backprop_loops or depth)
        untrained = (depth - trained) * token_flops(loop, context, False)
        return token_flops(once, context, backward) + trained * token_flops(loop, context, backward) + untrained

    def check_depth(self, n_loops: int) -> None:
        require(n_loops >= 1, f"n_loops={n_loops} must be at least 1")

    def shardable(self) -> list[Block]:
        return [block for block in self.blocks() if block not in self.core]  # ranks run the core unequally often

    def compilable(self) -> list[nn.Module]:
        return super().compilable() + [part for part in (self.loop_lora, self.halting) if part]
