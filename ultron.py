"""Ultron: a prelude, a core that is run L times, and a coda. After Parcae (arXiv 2604.12946).

    e   = RMSNorm(Prelude(Embed(x)))
    dt  = softplus(delta)      A = exp(-dt * exp(a))      per channel, so 0 < A < 1
    u   = dt * (B e)           h_0 = 0
    z_t = Core(A * h_{t-1} + u)                           the same blocks on every loop, for t = 1 ... L
    h_t = z_t + Up(s_t * Down(z_t / rms(z_t)))            per-loop LoRA: Up and Down are shared, and s_t is the loop's
    logits = Head(RMSNorm(Coda(y)))                       y = h_L, or with halting a weighted sum of the h_t

- In training L is drawn, for each sequence or for each update (depth_per). The `for` over t is model.py's `run_loops`.
- Halting (Graves 2016) lets each token stop by itself, unless act_threshold=0. Later loops see a stopped token's last
  keys and values, so decoding can skip those loops and still equal the full pass. Training runs all L loops.
- The core's MLPs can be mixtures of experts, balanced by a selection bias (DeepSeek-V3).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    MLP,
    Attention,
    Block,
    DepthSampling,
    Hidden,
    LanguageModel,
    Loop,
    ModelConfig,
    Recurrence,
    RMSNorm,
    derived,
    linear,
    run_blocks,
    run_loops,
)
from support import kernels
from support.attention import attend
from support.cache import KV, KVCache, LayerCache, slot
from support.errors import require
from support.kernels import upcast
from support.positions import Positions


@dataclass
class UltronConfig(ModelConfig):
    prelude_layers: int = 2  # blocks before the loop
    recurrent_layers: int = 4  # blocks in the core
    coda_layers: int = 2  # blocks after the loop
    n_loops: int = 8  # the depth in evaluation; in training, the mean of the draws before they are capped
    depth_sampling: DepthSampling = "poisson"  # or fixed, difficulty, geometric; a cap of 2 n_loops lowers the mean
    backprop_loops: int = 0  # only a sequence's last n loops get gradient; 0: all
    lora_rank: int = 8  # rank of the per-loop LoRA; 0: none
    act_threshold: float = 0.99  # a token stops when its halting probabilities sum to this; 0: no halting
    ponder_cost: float = 0.0  # added to the objective for each loop that a token takes
    attn_type: Literal["gqa", "mla"] = "gqa"  # grouped-query or latent attention
    kv_latent_dim: int = 0  # mla: channels of the cached latent; 0: dim / 4
    q_latent_dim: int = 0  # mla: rank of the query projection; 0: full rank
    n_experts: int = 0  # routed experts in each core block; 0: a dense MLP
    n_shared_experts: int = 1  # experts that every token uses
    n_experts_per_tok: int = 2  # routed experts that a token uses; with 1, the router can't learn
    expert_dim: int = 0  # width of an expert; 0: a token's experts together are as wide as the dense MLP
    balance_rate: float = 1e-3  # how far an expert's selection bias moves in an update
    depth_slack: int = 2  # with depth_sampling=difficulty, a problem gets its difficulty plus 0 to n loops
    min_loops: int = 1  # the smallest depth that is drawn; also the depth of the steps before loops_from
    lora_loops: int = derived(0)  # loops that have an s_t of their own; 0: 2 n_loops

    training_keys = (*ModelConfig.training_keys, "ponder_cost", "balance_rate")
    adjustable = ("seq_len", *training_keys)
    optional_tensors = ("halting.",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "recurrent_layers", "n_experts_per_tok")
        self.at_least(0, "prelude_layers", "coda_layers", "lora_rank", "ponder_cost", "balance_rate", "depth_slack")
        self.at_least(
            0, "kv_latent_dim", "q_latent_dim", "n_experts", "n_shared_experts", "expert_dim", "backprop_loops"
        )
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
        off = super().inert()
        if not self.n_experts:
            off |= dict.fromkeys(["n_shared_experts", "n_experts_per_tok", "expert_dim", "balance_rate"], "n_experts=0")
        if not self.act_threshold:
            off["ponder_cost"] = "act_threshold=0"
        unused = ["kv_latent_dim", "q_latent_dim"] if self.attn_type == "gqa" else ["n_kv_heads", "qk_norm"]
        return off | dict.fromkeys(unused, f"attn_type={self.attn_type}")

    def with_keys(self, **options: Any) -> Self:
        if options.get("n_loops", self.n_loops) != self.n_loops:
            options["lora_loops"] = self.lora_loops or 2 * self.n_loops  # the number of trained s_t can't change
        return super().with_keys(**options)


class _Ponder(NamedTuple):
    """Halting's account of each token. If the run ends now, the coda reads y + R h."""

    y: Tensor  # (B, T, C) the sum of p_t h_t over the loops from which the token went on
    R: Tensor  # (B, T) the remainder: 1 minus the sum of those p_t
    p: Tensor  # (B, T) the latest loop's, if that is among them; else 0
    loops: Tensor  # (B, T) taken so far


class _State(NamedTuple):
    """What one loop hands to the next."""

    h: Tensor  # (B, T, C); a stopped token keeps its last
    u: Tensor  # (B, T, C) never changes; it is here so that it shrinks with the batch
    running: Tensor  # (B, T) tokens that have not stopped, and are not padding
    ponder: _Ponder | None  # with halting
    kvs: tuple[KV, ...]  # with halting: each core block's keys and values in the latest loop
    tally: Tensor | None  # with experts: (B, core blocks, experts) how many running tokens each expert has had


class Ultron(LanguageModel):
    never_leaves_early = True  # halting stops tokens, but under FSDP their sequence still takes every loop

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
        attention: Attention
        if config.attn_type == "mla":
            from latent_attention import LatentAttention

            attention = LatentAttention(config, plain_dim=D, rope_dim=D, value_dim=D)
        else:
            attention = CoreAttention(config)
        return Block(config, attention, Experts(config) if routed else None)

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        e = self.prelude_norm(run_blocks(self.prelude, x, pos, cache))  # (B, T, C)
        u = self.injection(e)  # (B, T, C) float32 from here on
        A = self.injection.decay()  # (C,)

        def step(state: _State, loop: Loop) -> _State:
            if self._can_skip(state, cache, loop.t):
                return self._skip(state, cache, loop.t)
            return self.one_loop(state, A, loop.done, pos, [slot(cache, block, loop.t) for block in self.core])

        def finish(state: _State) -> Hidden:
            tally = None if state.tally is None else state.tally.sum(0)
            if state.ponder is None:
                return Hidden(run_blocks(self.coda, state.h, pos, cache), tally=tally)
            y, R, p, loops = state.ponder
            y = torch.addcmul(y, R[..., None], state.h)
            # N + R. A token that would have gone on gets its last p back, as the run ends here; for others p is 0
            penalty = self.config.ponder_cost * (loops + R + p) if torch.is_grad_enabled() else None  # (B, T)
            return Hidden(run_blocks(self.coda, y, pos, cache), loops, penalty, tally)

        return Recurrence(self._first_state(u, pos), step, finish)

    def one_loop(self, state: _State, A: Tensor, done: Tensor, pos: Positions, caches: list[Any]) -> _State:
        core_input = torch.addcmul(state.u, A, state.h)  # A * h + u: the input enters again on every loop
        z, kvs, tally = self._run_core(core_input, state, pos, caches)
        h = self.loop_lora(z, done) if self.loop_lora else z
        if not self.halting:
            return _State(h, state.u, state.running, None, (), tally)
        h, running, ponder = self.halting(h, state.h, state.running, state.ponder)
        return _State(h, state.u, running, ponder, kvs, tally)

    def _first_state(self, u: Tensor, pos: Positions) -> _State:
        h, zeros = torch.zeros_like(u), u.new_zeros(u.shape[:2])
        ponder = _Ponder(y=h, R=zeros + 1, p=zeros, loops=zeros) if self.halting else None
        tally = u.new_zeros(len(u), len(self.core), self.config.n_experts) if self.config.n_experts else None
        return _State(h, u, pos.real(u), ponder, (), tally)

    def _run_core(
        self, h: Tensor, state: _State, pos: Positions, caches: list[Any]
    ) -> tuple[Tensor, tuple[KV, ...], Tensor | None]:
        """Core(h), each block's keys and values, and the experts' counts with this loop's tokens added."""
        kvs, choices = [], []
        # Only a stopped token needs the previous loop's keys and values. No token has stopped before the first loop.
        # When decoding a single token, we get here only while it runs, since `_can_skip` skips the loops after that.
        some_may_have_stopped = len(state.kvs) > 0 and not (caches[0] and _is_lone_token(self, state.running))
        for i, block in enumerate(self.core):
            earlier = (state.running, state.kvs[i]) if some_may_have_stopped else None
            h, kv, experts = block(h, pos, caches[i], earlier)
            kvs.append(kv)
            choices.append(experts)
        tally = state.tally
        if tally is not None and self.training:
            chosen = torch.stack(choices, dim=1)  # (B, core blocks, T, k)
            counts = state.running[:, None, :, None].expand_as(chosen).to(tally.dtype)
            tally = tally.scatter_add(2, chosen.flatten(2), counts.flatten(2))
        return h, tuple(kvs), tally

    def _can_skip(self, state: _State, cache: KVCache | None, t: int) -> bool:
        """Whether every token has stopped. The answer has to wait for the GPU, so we ask only where it is often yes."""
        if self.training or not self.halting:
            return False
        is_extra_loop = t >= self.config.n_loops and not dist.is_initialized()  # under FSDP, no rank may skip alone
        return (cache is not None or is_extra_loop) and not state.running.any()

    def _skip(self, state: _State, cache: KVCache | None, t: int) -> _State:
        """Skip loop t. Later tokens may get that far, so its cache gets the stopped tokens' last keys and values."""
        if cache is not None:
            for block, kv in zip(self.core, state.kvs, strict=True):
                cache.layers[block, t].extend(kv, self.config.sliding_window)
        return state

    def after_update(self, tally: Tensor | None) -> dict[str, Tensor]:
        logged = {"spectral_radius": self.injection.decay().max()}  # of A alone, not of the whole loop
        if tally is not None:  # (core blocks, experts): the tokens of the whole update, on all ranks
            layers = [module for module in self.core.modules() if isinstance(module, Experts)]
            for experts, counts in zip(layers, tally, strict=True):
                if experts.router.requires_grad:  # a LoRA run saves only its adapter, so it must not move the bias
                    experts.selection_bias += self.config.balance_rate * torch.sign(counts.mean() - counts)
            load = tally / tally.sum(1, keepdim=True)
            logged |= {"expert_imbalance": load.max() * self.config.n_experts, "expert_load": load}
        return logged

    def prelude_core_coda(self) -> tuple[list[Any], list[Any], list[Any]]:
        return [*self.prelude, self.injection], [*self.core, self.loop_lora or nn.Identity()], [*self.coda]

    def compilable(self) -> list[nn.Module]:
        return super().compilable() + [part for part in (self.loop_lora, self.halting) if part]

    # For activation patching and Jacobians. Training uses neither

    def step(self, h: Tensor, tokens: Tensor, done: int) -> Tensor:
        """One differentiable loop: from h (B, T, C), taken as the state after `done` loops, to the next state."""
        require(done >= 0, f"done={done} must not be negative")
        tokens = self.as_ids(tokens)
        shape = (*tokens.shape, self.config.dim)
        require(h.shape == shape, f"h has the shape {tuple(h.shape)}, but a state of these tokens has {shape}")
        with kernels.autocast_for(self.head):
            start, step, *_ = self.recurrence(*self.embed(tokens), None)

            def patched(state: _State, loop: Loop) -> _State:
                if loop.t == done:
                    return step(state._replace(h=h), loop)
                return step(state, loop) if self.halting else state  # which tokens stop, and what keys they leave

            [out] = run_loops(Recurrence(start, patched, lambda state: Hidden(state.h)), [done + 1] * len(h))
        return out.states

    def readout(self, h: Tensor) -> Tensor:
        """Head(RMSNorm(Coda(h))): the logits (B, T, V) of a state. With halting, a real run reads y, not h."""
        _, pos = self.embed(h.new_zeros(h.shape[:2], dtype=torch.long))
        with kernels.autocast_for(self.head):
            return self.apply_head(self.norm(run_blocks(self.coda, h, pos, None)))


# ---------------------------------------------------------------------------------------------------------------------
# The parts


def _is_lone_token(model: nn.Module, running: Tensor) -> bool:
    """Whether one token is being decoded. Once it has stopped, a pass with a cache skips its other loops."""
    return not model.training and kernels.is_decoding() and running.numel() == 1


class _Injection(nn.Module):
    """The linear part of the loop: calling it gives u, and `decay` gives A."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.zeros(dim))
        self.delta = nn.Parameter(torch.full((dim,), math.log(math.sqrt(5) - 1)))  # dt = ln sqrt(5), so A = 0.447
        self.B = linear(dim, dim)
        nn.init.eye_(self.B.weight)

    def forward(self, e: Tensor) -> Tensor:
        return F.softplus(upcast(self.delta)) * self.B(e)

    def decay(self) -> Tensor:
        """exp(-dt * exp(a)), computed through logs and clamped, so that rounding never makes it 0 or 1."""
        log_dt = F.softplus(upcast(self.delta)).clamp(min=1e-30).log()
        return torch.exp(-torch.exp((log_dt + upcast(self.a)).clamp(-12, 4)))


class _LoopLoRA(nn.Module):
    def __init__(self, config: UltronConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.down = linear(config.dim, config.lora_rank)
        self.up = linear(config.lora_rank, config.dim, zero=True)
        self.scales = nn.Parameter(torch.ones(config.lora_loops or 2 * config.n_loops, config.lora_rank))

    def forward(self, z: Tensor, done: Tensor) -> Tensor:
        s = self.scales.index_select(0, done.clamp(max=len(self.scales) - 1))  # (B, rank) deeper loops reuse the last s
        return z + self.up(s[:, None] * self.down(F.rms_norm(z, z.shape[-1:], eps=self.eps)))


class _Halting(nn.Module):
    """For each token:

    p_t = sigmoid(w . h_t / rms(h_t) + b)
    N   = the first t with p_1 + ... + p_t >= act_threshold, or else L
    R   = 1 - (p_1 + ... + p_{N-1})                       the remainder
    y   = p_1 h_1 + ... + p_{N-1} h_{N-1} + R h_N         and the objective gains ponder_cost * (N + R)
    """

    def __init__(self, config: UltronConfig) -> None:
        super().__init__()
        self.threshold = config.act_threshold
        self.eps = config.norm_eps
        self.w = nn.Parameter(torch.zeros(config.dim))
        # p starts at 1 / (2 n_loops). At p = 1/2 every token would stop at loop 2, and later loops would never learn.
        self.b = nn.Parameter(torch.full((1,), -math.log(2 * config.n_loops - 1)))

    def forward(self, h: Tensor, earlier_h: Tensor, running: Tensor, ponder: _Ponder) -> tuple[Tensor, Tensor, _Ponder]:
        """After a loop: h, which a stopped token leaves as it was; the tokens that go on; and the new account."""
        if _is_lone_token(self, running):  # decoding one token: the same equations on Python floats, for speed
            from support.lone_token import halt_lone_token

            return halt_lone_token(self, h, earlier_h, running, ponder)
        h = torch.where(running[..., None], h, earlier_h)
        p = torch.sigmoid((F.rms_norm(h, h.shape[-1:], eps=self.eps) * self.w).sum(-1) + self.b)  # (B, T)
        goes_on = running & (1 - ponder.R + p < self.threshold)
        p = p * goes_on  # a token that stops spends its remainder instead, in `finish`
        return h, goes_on, _Ponder(torch.addcmul(ponder.y, p[..., None], h), ponder.R - p, p, ponder.loops + running)


class CoreAttention(Attention):
    """The attention of all of Ultron's blocks. In the core, a stopped token keeps its last loop's keys and values."""

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        if earlier is not None:
            running, old_kv = earlier  # (B, T) the tokens that went on from the previous loop, and its keys and values
            kv = tuple(torch.where(running[:, None, :, None], new, old) for new, old in zip(kv, old_kv, strict=True))
        k, v = kv if cache is None else cache.extend(kv, self.window)
        return attend(q, k, v, self.window, pos.mask), kv  # only the T new positions, for the next loop's `earlier`


class Experts(nn.Module):
    """Top-k routed SwiGLU experts over stacked weights, plus shared ones. No token is dropped."""

    selection_bias: Tensor

    def __init__(self, config: Any) -> None:
        from support.expert_kernels import routed_swiglu

        super().__init__()
        self.routed_swiglu = routed_swiglu
        E, C, W = config.n_experts, config.dim, config.expert_dim
        self.k = config.n_experts_per_tok
        self.router = nn.Parameter(torch.empty(E, C).normal_(std=0.02))
        self.gate_weight = nn.Parameter(torch.empty(E, W, C).uniform_(-(C**-0.5), C**-0.5))
        self.up_weight = nn.Parameter(torch.empty(E, W, C).uniform_(-(C**-0.5), C**-0.5))
        self.down_weight = nn.Parameter(torch.zeros(E, C, W))
        self.shared_experts = MLP(C, W * config.n_shared_experts) if config.n_shared_experts else None
        self.register_buffer("selection_bias", torch.zeros(E))  # moved by Ultron.after_update, not by gradient
        self.n_active = E * C + 3 * self.k * W * C  # weights that one token uses, for the count of FLOPs
        self.n_idle = 3 * (E - self.k) * W * C

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = x.flatten(0, 1)  # (B * T, C)
        with torch.autocast(x.device.type, enabled=False):  # in 16 bits, different scores would tie
            chosen, weights = self.route(kernels.matmul(upcast(tokens), upcast(self.router)))
        # (B * T, k, C) down[e] (silu(gate[e] x) * up[e] x) for each chosen expert e
        outs = self.routed_swiglu(tokens, chosen, self.gate_weight, self.up_weight, self.down_weight)
        out = (outs * weights[..., None]).sum(1).view_as(x)
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return out.to(x.dtype), chosen.view(*x.shape[:2], self.k)

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both (B * T, k). The bias affects the choice, not the weights."""
        scores = logits.sigmoid()
        chosen = (scores + self.selection_bias).topk(self.k).indices
        weights = scores.gather(1, chosen)
        return chosen, weights / (weights.sum(-1, keepdim=True) + 1e-20)  # at k = 1 this is 1: the router can't learn
