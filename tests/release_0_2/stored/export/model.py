"""The GQA transformer, the calls that every model answers, and the loop that the looped ones share.

    x = Embed(tokens)
    x = x + Attention(RMSNorm(x))        in every block; rotary positions, grouped queries, optional QK norm
    x = x + SwiGLU(RMSNorm(x))
    logits = Head(RMSNorm(x))

That is also Llama, Mistral, Qwen2 and Qwen3, and the weights have Hugging Face's names, so those models load into this
very class. The fast forms of the norm, of attention and of the loss are in support/kernels.py.

In this file: the config, whose fields are the "keys" of the command line; the model; its parts; the shared loop; and
the values that pass between them (Batch, Positions, Hidden).

Shapes: B rows, T positions, S cached and new positions, N scored ones, C channels, H heads of D channels, V token ids.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import kernels
from .kernels import KV, LayerCache, apply_each, attend, upcast

DepthSampling = Literal["poisson", "geometric", "fixed", "difficulty"]
State = TypeVar("State")  # of a loop: h (B, T, C), or a tuple that starts with h. Every tensor in it has the rows first
Earlier = TypeVar("Earlier")  # what a looped model tells an attention layer about that layer's earlier loops

_KEYS_OF_DEPTH = ("depth_sampling", "depth_slack", "min_loops", "backprop_loops")


def derived(default: Any) -> Any:
    """A config field that users can't set: the tokenizer or a published model's config.json does."""
    return field(default=default, metadata={"key": False})


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


@dataclass
class ModelConfig:
    dim: int = 768  # width of the residual stream
    n_heads: int = 12  # query heads
    n_kv_heads: int = 0  # key and value heads, each shared by a group of queries; 0: n_heads
    head_dim: int = 0  # channels a head; 0: dim / n_heads
    intermediate_dim: int = 0  # width of the SwiGLU; 0: 8/3 of dim, rounded up to a multiple of 64
    seq_len: int = 1024  # tokens of context
    dropout: float = 0.0  # on what attention and the MLP add to the stream
    tie_embeddings: bool = True  # the head is the embedding matrix
    qk_norm: bool = True  # RMSNorm on each head's queries and keys
    rope_theta: float = 10000.0  # base of the rotary frequencies; 0: no rotation
    vocab_size: int = derived(256)
    n_loops: int = derived(1)
    norm_eps: float = derived(1e-6)
    rope_scaling: dict[str, Any] | None = derived(None)
    sliding_window: int = 0  # a position attends to so many last ones, itself included; 0: to all
    qkv_bias: bool = derived(False)
    max_positions: int = derived(0)  # a published model's longest context
    published: dict[str, Any] | None = derived(None)  # and its config.json, kept for export

    # The shared loop reads these. A looped model makes keys of them by declaring them, as UltronConfig does.
    depth_sampling = "fixed"
    depth_slack = 0
    min_loops = 1
    backprop_loops = 0

    # Trained weights can be run with another value of any key that leaves their shapes alone (docs/your-model.md).
    adjustable: ClassVar[tuple[str, ...]] = ("seq_len", "dropout")  # a config file's value beats that of init_from
    training_keys: ClassVar[tuple[str, ...]] = ("dropout", *_KEYS_OF_DEPTH)
    optional_tensors: ClassVar[tuple[str, ...]] = ()  # that may go unused, as "halting." does at act_threshold=0

    def __post_init__(self) -> None:
        self.at_least(1, "dim", "n_heads", "seq_len", "n_loops", "min_loops")
        self.at_least(0, "n_kv_heads", "head_dim", "intermediate_dim", "sliding_window")
        if self.rope_theta or self.rope_scaling:
            self.at_least(1, "rope_theta")
        require(0 <= self.dropout < 1, f"dropout={self.dropout} must be at least 0 and below 1")
        divides = self.head_dim > 0 or self.dim % self.n_heads == 0
        require(divides, f"n_heads={self.n_heads} must divide dim={self.dim}")
        self.head_dim = self.head_dim or self.dim // self.n_heads
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.intermediate_dim = self.intermediate_dim or 64 * math.ceil(self.dim / 24)
        require(self.n_heads % self.n_kv_heads == 0, f"n_kv_heads={self.n_kv_heads} must divide n_heads={self.n_heads}")
        require(self.head_dim % 2 == 0, f"head_dim (dim / n_heads) is {self.head_dim}, but rotation needs it even")
        fits = self.seq_len <= (self.max_positions or self.seq_len)
        require(fits, f"seq_len={self.seq_len} is more than the model's {self.max_positions} positions")

    def at_least(self, low: int, *keys: str) -> None:
        for key in keys:
            require(getattr(self, key) >= low, f"{key}={getattr(self, key)} must be at least {low}")

    def inert(self) -> dict[str, str]:
        """The keys that have no effect here, each with the setting that switches it off."""
        return {} if self.depth_sampling == "difficulty" else {"depth_slack": f"depth_sampling={self.depth_sampling}"}

    def with_keys(self, **keys: Any) -> Self:
        """The config under which weights that were trained under this one are run with other keys."""
        return replace(self, **keys)


@dataclass
class TransformerConfig(ModelConfig):
    n_layers: int = 12  # blocks

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "n_layers")


class LanguageModel(nn.Module):
    """Embeddings, head and loss. A model adds its blocks, and `recurrence` if it loops or `hidden` if it does not."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.norm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else linear(config.dim, config.vocab_size)
        self.softmax = kernels.Softmax()
        # Blocks start as the identity, so a tied head gives the input token a logit of dim * std: keep that small.
        nn.init.normal_(self.embed_tokens.weight, std=min(0.02, 4 / config.dim))

    # What a model defines

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        """From embeddings (B, T, C) to a loop's first state, its step, and what follows its last one."""
        raise NotImplementedError(f"{type(self).__name__} must define recurrence or hidden")

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        """From embeddings (B, T, C) to final states, with row i running `depths[i]` loops."""
        start, step, finish = self.recurrence(x, pos, cache)
        state = run_loops(step, start, depths, self.config.backprop_loops)
        return _with_depths(finish(state), depths)

    def draw_depths(self, n: int, generator: torch.Generator) -> list[int]:
        """The loops of n training sequences: from min_loops up, with the mean n_loops, and cut off at twice that."""
        mean, least = self.config.n_loops, self.config.min_loops
        more = torch.full((n,), float(mean - least))
        if self.config.depth_sampling == "poisson":
            more = torch.poisson(more, generator)
        elif self.config.depth_sampling == "geometric" and mean > least:
            more = more.geometric_(1 / (mean - least + 1), generator=generator) - 1
        return (least + more).clamp(max=2 * mean).long().tolist()

    def after_update(self, tally: Tensor | None) -> dict[str, Any]:
        """Called after every optimizer update. Returns the tensors and numbers that the model wants in the log."""
        return {}

    def flops(self, context: int, depth: int, backward: bool) -> float:
        """FLOPs a token below the head."""
        return sum(token_flops(block, context, backward) for block in self.blocks())

    def check_depth(self, n_loops: int) -> None:
        """Raise ValueError if the model can't be run with this many loops."""
        require(n_loops >= 1, f"n_loops={n_loops} must be at least 1")
        loops = self.config.n_loops > 1 or self._on_shared_loop()
        require(loops or n_loops == 1, f"n_loops={n_loops} has no effect: this model does not loop")

    def step_reads_depth(self) -> bool:
        """If it does not, a shallow run is the start of a deep one, and one pass can serve all depths."""
        return False

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def shardable(self) -> list[Block]:
        """The blocks that every rank runs equally often, so that FSDP may gather them one at a time."""
        return self.blocks() if self.config.depth_sampling == "fixed" else []

    def compilable(self) -> list[nn.Module]:
        return [*self.blocks(), self.softmax]

    # From tokens to logits, or to a loss

    def forward(self, batch: Batch | Tensor, n_loops: int | None = None) -> Any:
        """Tokens (B, T) give logits (B, T, V). A Batch gives the sums that training and evaluation use."""
        if not isinstance(batch, Batch):
            return self.logits(self._as_rows(batch), self._checked_depth(n_loops))[0]
        require(n_loops is None, "a Batch brings its own depths")
        with kernels.autocast_for(self.head):
            return self._sums(self._run(batch.tokens, batch.depths, None, batch.bounds, batch.padding), batch)

    def logits(
        self, tokens: Tensor, n_loops: int | None = None, cache: KVCache | None = None, last: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Logits (B, T, V) and loops taken (B, T), at the `last` positions (0: all)."""
        with kernels.autocast_for(self.head):
            out = self._run(tokens, [n_loops] * len(tokens) if n_loops else None, cache)
        depth = torch.ones_like(tokens) if out.depth is None else out.depth
        return self._unembed(out.states[:, -last:]), depth[:, -last:]

    def _run(
        self,
        tokens: Tensor,
        depths: list[int] | None,
        cache: KVCache | None = None,
        bounds: Tensor | None = None,
        padding: Tensor | None = None,
    ) -> Hidden:
        x, pos = self._embed_rows(tokens, cache, bounds, padding)
        return self.hidden(x, pos, depths or [self.config.n_loops] * len(tokens), cache)

    def _sums(self, out: Hidden, batch: Batch) -> dict[str, Tensor]:
        """Sums over the targets: `loss` and `depth`, and then what evaluation (no gradient) or training needs."""
        x = self.norm(batch.at_targets(out.states))  # (N, C)
        depth = torch.ones_like(batch.targets) if out.depth is None else batch.at_targets(out.depth)
        sums = {"depth": depth.sum()}
        if not torch.is_grad_enabled():
            sums["loss"], hits = kernels.cross_entropy_and_hits(x, self.head, batch.targets)
            sums["correct"] = hits.sum(dtype=torch.float32)
            if batch.answers is not None:
                sums["wrong_answers"] = batch.answers[~hits].unique().count_nonzero()
            return sums
        loss = kernels.cross_entropy(x, self.head, batch.targets, self.softmax)
        sums["loss"] = loss.detach()
        sums["objective"] = loss if out.penalty is None else loss + batch.at_targets(out.penalty).sum()
        if out.tally is not None:
            sums["tally"] = out.tally
        return sums

    def _embed_rows(
        self, tokens: Tensor, cache: KVCache | None = None, bounds: Tensor | None = None, padding: Tensor | None = None
    ) -> tuple[Tensor, Positions]:
        index = torch.arange(tokens.size(1), device=tokens.device)  # (T,)
        if bounds is not None:  # positions restart with every example
            index = index - bounds[torch.searchsorted(bounds, index, right=True) - 1]
        if cache is not None:
            index = index + cache.length
            cache.length = cache.length + tokens.size(1)
            if index.ndim == 2:  # (B, 1): the rows' pasts differ in length, and attention must skip their padding
                bounds = cache.length
        x, pos = self.embed(tokens, index, bounds)
        if padding is not None:
            pos.padding = padding
        return x, pos

    def embed(self, tokens: Tensor, index: Tensor, bounds: Tensor | None) -> tuple[Tensor, Positions]:
        angles = index[..., None] * self.frequencies(tokens.device)
        angles = torch.cat([-angles, angles], dim=-1)  # (T, D)
        if index.ndim == 2:
            angles = angles[:, None]  # (B, 1, 1, D): each row is at a position of its own, for all its heads
        return self.embed_tokens(tokens), Positions(angles.cos(), angles.sin(), bounds)

    def frequencies(self, device: torch.device) -> Tensor:
        """(D / 2,) radians a position, for each pair of a head's channels."""
        D, theta, scaling = self.config.head_dim, self.config.rope_theta, self.config.rope_scaling
        if not theta:
            return torch.zeros(D // 2, device=device)
        frequency = 1 / theta ** (torch.arange(0, D, 2, device=device).float() / D)
        if scaling:  # Llama 3 slows the waves that were longer than its first context, and blends those near it
            turns = scaling["original_max_position_embeddings"] * frequency / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            frequency = torch.lerp(frequency / scaling["factor"], frequency, ((turns - low) / (high - low)).clamp(0, 1))
        return frequency

    @property
    def head(self) -> Tensor:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight  # (V, C)

    def _unembed(self, states: Tensor) -> Tensor:
        with kernels.autocast_for(self.head):
            return upcast(kernels.product(self.norm(states), self.head))

    # Looking inside the loop. Training uses none of this

    def trace(self, tokens: Tensor, n_loops: int | None = None) -> Trace:
        """Run the model, and keep its state after every loop."""
        tokens, n_loops = self._as_rows(tokens).clone(), self._checked_depth(n_loops)
        depths = [n_loops] * len(tokens)
        with kernels.autocast_for(self.head):
            if self._on_shared_loop():
                start, step, finish = self.recurrence(*self._embed_rows(tokens), None)
                states: list[Tensor] = []
                out = _with_depths(finish(run_loops(_recording(step, states), start, depths)), depths)
            else:  # a loop of the model's own can only be seen from outside: one run for each depth
                outs = [self._run(tokens, [k] * len(tokens)) for k in range(1, n_loops + 1)]
                states, out = [each.states for each in outs], _with_depths(outs[-1], depths)
        assert out.depth is not None
        for t in range(1, n_loops):
            states[t] = torch.where(out.depth[..., None] > t, states[t], states[t - 1])
        return Trace(torch.stack(states), out.depth.long(), lambda: self._logits_by_loop(tokens, n_loops))

    def sums_by_depth(self, batch: Batch, depths: Sequence[int]) -> list[dict[str, Tensor]]:
        """What `forward` gives with all rows at each of these depths."""
        if len(depths) == 1 or self.step_reads_depth() or not self._on_shared_loop("forward"):
            return [self(replace(batch, depths=[depth] * len(batch.tokens))) for depth in depths]
        with kernels.autocast_for(self.head):
            x, pos = self._embed_rows(batch.tokens, None, batch.bounds, batch.padding)
            return _exits(self.recurrence(x, pos, None), depths, lambda out: self._sums(out, batch))

    def _logits_by_loop(self, tokens: Tensor, n_loops: int) -> Tensor:
        depths = range(1, n_loops + 1)
        if self.step_reads_depth() or not self._on_shared_loop("logits"):
            return torch.stack([self.logits(tokens, depth)[0] for depth in depths])
        with kernels.autocast_for(self.head):
            recurrence = self.recurrence(*self._embed_rows(tokens), None)
            return torch.stack(_exits(recurrence, depths, lambda out: self._unembed(out.states)))

    def _on_shared_loop(self, *also: str) -> bool:
        """Whether `recurrence` says all that the model does: it has no `hidden` of its own, nor any of `also`."""
        return all(getattr(type(self), name) is getattr(LanguageModel, name) for name in ("hidden", *also))

    def _checked_depth(self, n_loops: int | None) -> int:
        n_loops = self.config.n_loops if n_loops is None else n_loops
        self.check_depth(n_loops)
        return n_loops

    def _as_rows(self, tokens: Any) -> Tensor:
        """(B, T) on the model's device, also from one row as `tokenizer.encode` gives it."""
        require(not isinstance(tokens, str), "tokens must be ids, not text: tokenizer.prompt(text) gives them")
        rows = torch.atleast_2d(tokens if isinstance(tokens, Tensor) else torch.tensor(tokens))
        are_ids = rows.ndim == 2 and rows.numel() > 0 and not rows.is_floating_point()
        require(are_ids, f"tokens must be ids of shape (B, T) or (T,), not {rows.dtype} of shape {tuple(rows.shape)}")
        return rows.to(self.head.device, torch.long)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and hasattr(type(self), name):  # a part may have a method's name, as `trace`
            vars(self)[name] = value


class Transformer(LanguageModel):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(self.make_block(i) for i in range(config.n_layers))

    def make_block(self, index: int) -> Block:
        return Block(self.config)

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        return Hidden(run_blocks(self.layers, x, pos, cache))

    def __init_subclass__(cls) -> None:
        if "recurrence" in vars(cls) and cls.hidden is Transformer.hidden:  # it loops, in place of this one pass
            cls.hidden = LanguageModel.hidden  # type: ignore[method-assign]


# ---------------------------------------------------------------------------------------------------------------------
# The parts


class Block(nn.Module):
    """The unit of compilation, of gradient checkpointing and of sharding."""

    def __init__(self, config: ModelConfig, attention: Attention | None = None, mlp: nn.Module | None = None) -> None:
        super().__init__()
        self.input_layernorm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = attention or Attention(config)
        self.post_attention_layernorm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.mlp = mlp or MLP(config.dim, config.intermediate_dim)
        self.dropout = config.dropout
        self.checkpointed = False

    def forward(
        self, x: Tensor, pos: Positions, cache: LayerCache | None = None, earlier: Earlier | None = None
    ) -> BlockOutput:
        if self.checkpointed and torch.is_grad_enabled():
            return BlockOutput(*checkpoint(self._forward, x, pos, cache, earlier, use_reentrant=False))
        return self._forward(x, pos, cache, earlier)

    def _forward(self, x: Tensor, pos: Positions, cache: LayerCache | None, earlier: Earlier | None) -> BlockOutput:
        out, kv = self.self_attn(self.input_layernorm(x), pos, cache, earlier)
        x = x + torch.dropout(out, self.dropout, self.training)
        out = self.mlp(self.post_attention_layernorm(x))
        out, experts = out if isinstance(out, tuple) else (out, None)  # routed experts also say whom they chose
        x = x + torch.dropout(out, self.dropout, self.training)
        return BlockOutput(x, kv, experts)


def run_blocks(blocks: nn.ModuleList, x: Tensor, pos: Positions, cache: KVCache | None, loop: int = 0) -> Tensor:
    for block in blocks:
        x, _, _ = block(x, pos, slot(cache, block, loop))
    return x


class Attention(nn.Module, Generic[Earlier]):
    """Three stages, each of which a model may override: project to heads, mix the positions, project back."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.head_dim = config.head_dim
        self.window = config.sliding_window
        self.add_projections(config)

    def add_projections(self, config: ModelConfig) -> None:
        C, D = config.dim, config.head_dim
        self.q_proj = linear(C, config.n_heads * D, config.qkv_bias)
        self.k_proj = linear(C, config.n_kv_heads * D, config.qkv_bias)
        self.v_proj = linear(C, config.n_kv_heads * D, config.qkv_bias)
        self.o_proj = linear(config.n_heads * D, C, zero=True)
        self.q_norm = RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(
        self, x: Tensor, pos: Positions, cache: LayerCache | None, earlier: Earlier | None
    ) -> tuple[Tensor, KV]:
        q, kv = self.project(x, pos)
        out, kv = self.mix(q, kv, pos, cache, earlier)  # (B, H, T, D)
        return self.o_proj(out.transpose(1, 2).flatten(2)), kv

    def project(self, x: Tensor, pos: Positions) -> tuple[Tensor, KV]:
        heads = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, D)
        q, k, v = apply_each(x, self.q_proj, self.k_proj, self.v_proj)
        q = self.q_norm(q.view(heads)).transpose(1, 2)  # (B, H, T, D)
        k = self.k_norm(k.view(heads)).transpose(1, 2)
        v = v.view(heads).transpose(1, 2)
        return rotate(q, pos), (rotate(k, pos), v)

    def mix(
        self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Earlier | None
    ) -> tuple[Tensor, KV]:
        """Returns each head's output, and what a later loop may get as `earlier`: here all S keys and values."""
        if cache is not None:
            kv = cache.extend(kv, self.window)  # from T positions to S
        k, v = kv
        return attend(q, k, v, self.window, pos.bounds), kv

    def pair_flops(self) -> int:
        """Forward FLOPs for one query and one key, over all heads."""
        return 4 * self.n_heads * self.head_dim


def rotate(x: Tensor, pos: Positions) -> Tensor:
    """Turn each pair of channels (i, i + D / 2) by its position's angle."""
    a, b = x.chunk(2, dim=-1)
    return torch.addcmul(x * pos.cos, torch.cat([b, a], dim=-1), pos.sin).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(dim, width)
        self.up_proj = linear(dim, width)
        self.down_proj = linear(width, dim, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = apply_each(x, self.gate_proj, self.up_proj)
        return self.down_proj(F.silu(gate) * up)


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


def linear(n_in: int, n_out: int, bias: bool = False, zero: bool = False) -> nn.Linear:
    """Projections into the residual stream start at zero, so that every block starts as the identity."""
    layer = kernels.Linear(n_in, n_out, bias=bias)
    if zero:
        nn.init.zeros_(layer.weight)
    return layer


def token_flops(module: nn.Module, context: int, backward: bool) -> float:
    """FLOPs of the products in `module` for one token. Attention counts every key of the context, or of its window."""
    total = 0.0
    for part in module.modules():
        if isinstance(part, Attention):
            keys = min(context, part.window or context)
            total += part.pair_flops() * keys * (3 if backward else 1)
        weights = part.in_features * part.out_features if isinstance(part, nn.Linear) else getattr(part, "n_active", 0)
        trains = any(p.requires_grad for p in part.parameters(recurse=False))
        total += 2 * weights * (2 + trains if backward else 1)  # a frozen matrix needs no gradient of its own
    return total


# ---------------------------------------------------------------------------------------------------------------------
# The shared loop


class Loop(NamedTuple):
    """What a step is told."""

    t: int  # the loop's number, from 0; it names the loop's slot in the cache
    done: Tensor  # (B,) loops that each row has run so far. That is t, except under backprop_loops (see run_loops)
    last: Tensor  # (B,) whether the row ends with this loop
    depth: Tensor | None = None  # (B,) loops that each row runs in all; for a model that says `step_reads_depth`


class Recurrence(NamedTuple, Generic[State]):
    start: State
    step: Callable[[State, Loop], State]  # gets only the rows that are still running
    finish: Callable[[State], Hidden]


def run_loops(step: Callable[[State, Loop], State], state: State, depths: list[int], backprop_loops: int = 0) -> State:
    """for t in range(depths[i]): state[i] = step(state[i]), for all rows i at once.

    With backprop_loops=2, rows of depths 5 and 3 first run 3 and 1 loops without gradient, and then their last two side
    by side. That is when their counts of loops differ.
    """
    device = _h(state).device
    order = sorted(range(len(depths)), key=lambda row: -depths[row])  # deepest first, so rows leave from the end
    depths = [depths[row] for row in order]
    state = kernels.reorder_rows(state, order, device)

    done = [0] * len(depths)
    if 0 < backprop_loops < depths[0] and torch.is_grad_enabled():
        untrained = [max(depth - backprop_loops, 0) for depth in depths]
        # Only the step is without gradient, so what it hands on unchanged, such as the input, keeps its own.
        state = _advance(torch.no_grad()(step), state, depths, start=done, stop=untrained)
        torch.clear_autocast_cache()  # the weights cast above have no gradient, and must not be reused
        done = untrained
    state = _advance(step, state, depths, start=done, stop=depths)

    undo = sorted(range(len(order)), key=order.__getitem__)
    return kernels.reorder_rows(state, undo, device)


def _advance(
    step: Callable[[State, Loop], State], state: State, depths: list[int], start: list[int], stop: list[int]
) -> State:
    """Take row i from loop `start[i]` to loop `stop[i]`. The batch shrinks as rows get there."""
    row_start, row_depth = kernels.to_device([start, depths], _h(state).device)  # (B,) each

    def step_first_rows(state: State, t: int, n: int) -> State:
        done = row_start[:n] + t
        state = step(state, Loop(start[0] + t, done, last=done + 1 == row_depth[:n], depth=row_depth[:n]))
        require(len(_h(state)) == n, "a step mixed in rows that had finished: put what it reads of them in its state")
        return state

    return kernels.repeat_rows(step_first_rows, state, [b - a for a, b in zip(start, stop, strict=True)])


def _h(state: Any) -> Tensor:
    return state if isinstance(state, Tensor) else state[0]


def _with_depths(out: Hidden, depths: list[int]) -> Hidden:
    """Unless the model says otherwise, every token took its row's loops."""
    if out.depth is not None:
        return out
    return out._replace(depth=kernels.to_device(depths, out.states.device)[:, None].expand(out.states.shape[:2]))


def _recording(step: Callable[[State, Loop], State], states: list[Tensor]) -> Callable[[State, Loop], State]:
    def recorded(state: State, loop: Loop) -> State:
        state = step(state, loop)
        states.append(_h(state))
        return state

    return recorded


def _exits(recurrence: Recurrence, depths: Sequence[int], read: Callable[[Hidden], Any]) -> list[Any]:
    """`read` of a run at each depth, all from one pass: such a run differs from a deeper one only in its last loop."""
    start, step, finish = recurrence
    rows, found = len(_h(start)), {}

    def branching(state: State, loop: Loop) -> State:
        loop = loop._replace(depth=None)  # this pass has no one depth, so a step that reads it must fail
        if loop.t + 1 in depths:
            ended = step(state, loop._replace(last=torch.ones_like(loop.last)))
            found[loop.t + 1] = read(_with_depths(finish(ended), [loop.t + 1] * rows))
        return state if loop.t + 1 == max(depths) else step(state, loop)

    run_loops(branching, start, [max(depths)] * rows)
    return [found[depth] for depth in depths]


# ---------------------------------------------------------------------------------------------------------------------
# The values that pass between them


@dataclass
class Batch:
    tokens: Tensor  # (B, T)
    targets: Tensor  # (N,) what each scored position should predict
    scored: Tensor | None = None  # (N,) those positions, as indices into B * T; None: all of them
    depths: list[int] | None = None  # loops for each row; None: n_loops
    bounds: Tensor | None = None  # int32, when one row packs several examples: where each starts, and then T
    padding: Tensor | None = None  # (B, T) true after the end of a shorter row; None: there is none
    answers: Tensor | None = None  # (N,) the problem, counted from 1, whose answer a target is part of; 0: of none

    def at_targets(self, values: Tensor) -> Tensor:
        """From (B, T, ...) to (N, ...)."""
        values = values.flatten(0, 1)
        return values if self.scored is None else values.index_select(0, self.scored)


class _Angles(NamedTuple):
    cos: Tensor  # (T, D)
    sin: Tensor  # (T, D), negated in the first half
    bounds: Tensor | None  # what keeps examples apart, for `attend`: the Batch's, or the cache's lengths


class Positions(_Angles):
    padding: Tensor | None = None  # the Batch's. No field, so that `cos, sin, bounds = pos` keeps working

    def real(self, x: Tensor) -> Tensor:
        """(B, T) which of the positions of x are not padding."""
        return x.new_ones(x.shape[:2], dtype=torch.bool) if self.padding is None else ~self.padding


class BlockOutput(NamedTuple):
    stream: Tensor  # (B, T, C)
    kv: KV  # what the attention's `mix` kept
    experts: Tensor | None  # (B, T, k) each token's experts, if the MLP routes


class Hidden(NamedTuple):
    states: Tensor  # (B, T, C), before the final norm
    depth: Tensor | None = None  # (B, T) loops that each token took; None: its row's in the shared loop, else one
    penalty: Tensor | None = None  # (B, T) added to the objective, but not to the reported loss
    tally: Tensor | None = None  # counts, as of each expert's tokens: summed over the update for `after_update`


@dataclass
class Trace:
    states: Tensor  # (loops, B, T, C) h after each loop; a stopped token keeps its last one
    depth: Tensor  # (B, T) loops that each token took
    _compute_logits: Callable[[], Tensor] = field(repr=False)

    @cached_property
    def logits(self) -> Tensor:
        """(loops, B, T, V) what the model says when it is given 1, 2, ... loops. Computed when first asked for."""
        return self._compute_logits()


class KVCache:
    def __init__(self) -> None:
        self.length: Any = 0  # positions so far; (B, 1) if rows differ, and the shorter ones are padded on the left
        self.layers: dict[tuple[nn.Module, int], LayerCache] = defaultdict(LayerCache)


def slot(cache: KVCache | None, block: nn.Module, loop: int = 0) -> LayerCache | None:
    """A block's place in the cache. A block that runs several times has one for each loop."""
    return None if cache is None else cache.layers[block, loop]
