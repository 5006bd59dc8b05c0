"""The GQA transformer, and the language model with its loop and its loss, on which the other models build.

    x = Embed(tokens)
    x = x + Attention(RMSNorm(x))        in every block; rotary positions, grouped queries, optional QK norm
    x = x + SwiGLU(RMSNorm(x))
    logits = Head(RMSNorm(x))

That is also Llama, Mistral, Qwen2 and Qwen3. The weights have Hugging Face's names, so those models load into this
class. Whatever is imported from support/kernels.py is a fast form of the formula in the comment beside its call.

Shapes: B sequences, T positions, S cached and new positions, N targets, C channels, H heads of D channels, V token ids.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Some of these names are only re-exported, so that a model of your own can import everything from this file.
from . import kernels
from .cache import KV, KVCache, LayerCache, slot
from .kernels import apply_each, attend, upcast
from .loop import (  # noqa: F401
    Loop,
    Recurrence,
    State,
    _draw_depths,
    _per_token,
    _ShrinkingBatch,
    _trained_loops,
    _with_depths,
    run_loops,
)
from .model_config import DepthSampling, ModelConfig, derived, require  # noqa: F401
from .positions import Positions, _angles, _cos_and_sin, _mask_for, _position_ids, _scaled_frequencies
from .tracing import Trace, _EarlyExits, _Traceable  # noqa: F401

Earlier = TypeVar("Earlier")  # what a layer kept in an earlier loop, such as Ultron's stopped tokens' keys and values


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)  # weight * x / sqrt(mean(x²) + eps)


def linear(n_in: int, n_out: int, bias: bool = False, zero: bool = False) -> nn.Linear:
    """Projections into the residual stream start at zero, so that every block starts as the identity."""
    layer = kernels.Linear(n_in, n_out, bias=bias)
    if zero:
        nn.init.zeros_(layer.weight)
    return layer


def rotate(x: Tensor, pos: Positions) -> Tensor:
    """RoPE: turn each pair of channels (i, i + D / 2) by its position's angle."""
    if not pos.rotates:
        return x
    a, b = x.chunk(2, dim=-1)
    # (a cos - b sin, b cos + a sin); the minus sign is already in the first half of pos.sin
    return torch.addcmul(x * pos.cos, torch.cat([b, a], dim=-1), pos.sin).to(x.dtype)


class Attention(nn.Module, Generic[Earlier]):
    """Grouped-query attention. A subclass may override `project` or `mix`. Ultron has its own `mix`, in ultron.py."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.head_dim = config.head_dim
        self.window = config.sliding_window
        self._keys_seen = config._keys_seen()  # on a board, for the count of FLOPs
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
        out, kept = self.mix(q, kv, pos, cache, earlier)  # (B, H, T, D)
        return self.o_proj(out.transpose(1, 2).flatten(2)), kept

    def project(self, x: Tensor, pos: Positions) -> tuple[Tensor, KV]:
        heads = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, D)
        q, k, v = apply_each(x, self.q_proj, self.k_proj, self.v_proj)  # q_proj(x), k_proj(x), v_proj(x)
        q = self.q_norm(q.view(heads)).transpose(1, 2)  # (B, H, T, D)
        k = self.k_norm(k.view(heads)).transpose(1, 2)
        v = v.view(heads).transpose(1, 2)
        return rotate(q, pos), (rotate(k, pos), v)

    def mix(
        self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Earlier | None
    ) -> tuple[Tensor, KV]:
        """Returns each head's output, and the keys and values, which a model may pass to a later loop as `earlier`."""
        if cache is not None:
            kv = cache.extend(kv, self.window)  # from T positions to S
        k, v = kv
        return attend(q, k, v, self.window, pos.mask), kv  # softmax(q k' / sqrt(D)) v, over the keys that q may see

    def pair_flops(self) -> int:
        """Forward FLOPs for one query and one key, over all heads."""
        return 4 * self.n_heads * self.head_dim


class MLP(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(dim, width)
        self.up_proj = linear(dim, width)
        self.down_proj = linear(width, dim, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = apply_each(x, self.gate_proj, self.up_proj)
        return self.down_proj(F.silu(gate) * up)


class BlockOutput(NamedTuple):
    stream: Tensor  # (B, T, C) the residual stream
    kv: KV  # what the attention's `mix` returned for the model to keep
    experts: Tensor | None  # (B, T, k) each token's experts, if the MLP has some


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
        out, kept = self.self_attn(self.input_layernorm(x), pos, cache, earlier)
        x = x + torch.dropout(out, self.dropout, self.training)
        out = self.mlp(self.post_attention_layernorm(x))
        out, experts = out if isinstance(out, tuple) else (out, None)  # a mixture of experts also returns its routing
        x = x + torch.dropout(out, self.dropout, self.training)
        return BlockOutput(x, kept, experts)


def run_blocks(blocks: nn.ModuleList, x: Tensor, pos: Positions, cache: KVCache | None, loop: int = 0) -> Tensor:
    for block in blocks:
        x, _, _ = block(x, pos, slot(cache, block, loop))  # the cache has a slot for each block and loop
    return x


# ---------------------------------------------------------------------------------------------------------------------
# The language model


@dataclass
class Batch:
    tokens: Tensor  # (B, T)
    targets: Tensor  # (N,) what each scored position should predict
    scored: Tensor | None = None  # (N,) those positions, as indices into B * T; None: all of them
    depths: list[int] | None = None  # the number of loops for each sequence; None: n_loops
    bounds: Tensor | None = None  # cu_seqlens, if examples are packed into one sequence: where each starts, then T
    padding: Tensor | None = None  # (B, T) true after the end of a shorter sequence; None: there is no padding
    answers: Tensor | None = None  # (N,) for exact match: the problem that a target answers, from 1; 0: none

    def at_targets(self, values: Tensor) -> Tensor:
        """From (B, T, ...) to (N, ...)."""
        values = values.flatten(0, 1)
        return values if self.scored is None else values.index_select(0, self.scored)


class Hidden(NamedTuple):
    states: Tensor  # (B, T, C), before the final norm
    depth: Tensor | None = None  # (B, T) the loops that each token took, if tokens can stop early
    penalty: Tensor | None = None  # (B, T) added to the objective, but not to the reported loss
    tally: Tensor | None = None  # statistics, such as each expert's tokens; summed over an update for `after_update`


class LanguageModel(_Traceable):
    """Embeddings, loop, head and loss. A subclass adds its blocks, and defines `recurrence` or replaces `hidden`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        require(not (config.kv_slots and self._overrides("hidden")), "kv_slots needs a model that runs the shared loop")
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.norm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else linear(config.dim, config.vocab_size)
        self.softmax = kernels.Softmax()  # the inner part of the loss, as a module so that it can be compiled
        # Blocks start as the identity, so a tied head gives the input token a logit of dim * std: keep that small.
        nn.init.normal_(self.embed_tokens.weight, std=min(0.02, 4 / config.dim))

    def forward(self, batch: Batch | Tensor, n_loops: int | None = None) -> Any:
        """Given a Batch, returns the loss as `_summed_loss` does. Given tokens (B, T), returns logits (B, T, V)."""
        if not isinstance(batch, Batch):
            return self.logits(self._checked_tokens(batch), self._checked_depth(n_loops))[0]
        require(n_loops is None, "n_loops can't be given with a Batch, which has its own depths")
        depths = batch.depths or [self.config.n_loops] * len(batch.tokens)
        with kernels.autocast_for(self.head):  # only for a model whose weights are 16-bit
            x, pos = self._embed_batch(batch.tokens, None, batch.bounds, batch.padding)
            if self._has_loss_at_every_loop() and torch.is_grad_enabled():
                return self._summed_loss_of_every_loop(self.recurrence(x, pos, None), depths, batch)
            return self._summed_loss(self.hidden(x, pos, depths, None), batch)

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        """From embeddings (B, T, C) to final states. Sequence i runs `depths[i]` loops."""
        [output] = self._shared_loop(self.recurrence(x, pos, cache), depths, self.config.backprop_loops)
        return output

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        """A looped model returns its first state, the function for one loop, and the function that ends a run."""
        raise NotImplementedError(f"{type(self).__name__} must define recurrence or hidden")

    def _shared_loop(
        self, recurrence: Recurrence, depths: list[int], backprop_loops: int, exits: _EarlyExits | None = None
    ) -> Iterator[Hidden]:
        """The loop of every looped model. Yields the output at each of the early `exits`, and then the final output."""
        state, step, finish = recurrence
        active = _ShrinkingBatch(state, depths, backprop_loops)  # a sequence leaves it after its last loop
        for loop in active.loops():  # loop.t = 0, 1, ..., max(depths) - 1
            state = active.without_finished(state, loop)
            with torch.set_grad_enabled(active.has_gradient):  # with backprop_loops, only in the last loops
                state = exits.watched(step, state, loop) if exits else step(state, loop)
            if exits and loop.t + 1 in exits.after:
                early = active.all_sequences(exits.as_if_last(state))
                yield _with_depths(finish(early), [loop.t + 1] * len(depths))
        yield _with_depths(finish(active.all_sequences(state)), depths)

    def _summed_loss(self, out: Hidden, batch: Batch) -> dict[str, Tensor]:
        """Sums over the targets, not means: the caller divides once, by the targets of all micro-batches and ranks."""
        x = self.norm(batch.at_targets(out.states))  # (N, C)
        if not torch.is_grad_enabled():  # evaluation always uses the plain cross-entropy
            loss, is_right = kernels.cross_entropy_and_hits(x, self.head, batch.targets)
            return _scored_sums(loss, is_right, batch) | {"depth": _summed_depth(out, batch)}

        # F.cross_entropy(x @ head.T, targets, reduction="sum"), without ever holding all the logits
        loss = kernels.cross_entropy(x, self.head, batch.targets, self.softmax)
        return _training_sums(out, batch, loss=loss, objective=loss)

    def _summed_loss_of_every_loop(self, recurrence: Recurrence, depths: list[int], batch: Batch) -> dict[str, Tensor]:
        """loop_loss=every: one pass, with an exit after each of the L loops that carry gradient."""
        n_losses = [_trained_loops(self.config, depth) for depth in depths]  # of each sequence
        exits = _EarlyExits(range(max(depths) - max(n_losses) + 1, max(depths)))
        outputs = list(self._shared_loop(recurrence, depths, self.config.backprop_loops, exits))
        states = torch.stack([self.norm(batch.at_targets(out.states)) for out in outputs])  # (L, N, C)
        last_exit = batch.at_targets(_per_token(n_losses, batch.tokens)) - 1  # (N,) from 0 to L - 1
        ran = torch.arange(len(outputs), device=states.device)[:, None] <= last_exit  # (L, N)
        losses = kernels._cross_entropies(states, self.head, batch.targets, ran if len(set(n_losses)) > 1 else None)

        objective, figures = self.weigh_loops(losses, states, ran)
        last_loss = losses.gather(0, last_exit[None])
        sums = _training_sums(outputs[-1], batch, loss=last_loss.sum(), objective=objective.sum())
        return {name: values.detach().sum(-1) for name, values in figures.items()} | sums

    def weigh_loops(self, losses: Tensor, states: Tensor, ran: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each target's objective (N,) from its losses (L, N); and figures (N,) whose means are to be logged."""
        return losses.sum(0) / ran.sum(0), {}

    def _has_loss_at_every_loop(self) -> bool:
        return self.config.loop_loss == "every" and not self._overrides("hidden")

    def logits(
        self, tokens: Tensor, n_loops: int | None = None, cache: KVCache | None = None, last: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Logits (B, T, V) and the loops taken (B, T), at the `last` positions (0: all). Generation calls this."""
        depths = [n_loops or self.config.n_loops] * len(tokens)
        with kernels.autocast_for(self.head):
            out = self.hidden(*self._embed_batch(tokens, cache), depths, cache)
            logits = self._apply_head(self.norm(out.states[:, -last:]))
        depth = torch.ones_like(tokens) if out.depth is None else out.depth
        return logits, depth[:, -last:]

    # Embeddings and head

    def _embed_batch(
        self, tokens: Tensor, cache: KVCache | None = None, bounds: Tensor | None = None, padding: Tensor | None = None
    ) -> tuple[Tensor, Positions]:
        index = _position_ids(tokens, cache, bounds)  # they follow the cache's, and restart in each packed example
        if cache is not None:
            cache._advance(tokens, self.config.kv_slots)
        x, pos = self.embed(tokens, index, bounds)
        pos.mask = _mask_for(self.config, tokens, cache, pos.mask, padding)
        if padding is not None:
            pos.padding = padding
        return x, pos

    def embed(self, tokens: Tensor, index: Tensor, bounds: Tensor | None) -> tuple[Tensor, Positions]:
        angles = _angles(index, self.frequencies(tokens.device), self.config.grid)  # position x frequency
        angles = torch.cat([-angles, angles], dim=-1)  # (T, D)
        if index.ndim == 2:  # the sequences in the cache differ in length
            angles = angles[:, None]  # (B, 1, T, D)
        pos = Positions(*_cos_and_sin(angles, self.config), bounds)
        pos.rotates = bool(self.config.rope_theta) or self._overrides("frequencies")
        return self.embed_tokens(tokens), pos

    def frequencies(self, device: torch.device) -> Tensor:
        """(D / 2,) radians per position, for each pair of a head's channels."""
        D, theta = self.config.head_dim, self.config.rope_theta
        if not theta:
            return torch.zeros(D // 2, device=device)
        frequencies = 1 / theta ** (torch.arange(0, D, 2, device=device).float() / D)
        return _scaled_frequencies(frequencies, self.config)  # as some pretrained models stretch them

    @property
    def head(self) -> Tensor:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight  # (V, C)

    def _apply_head(self, normed: Tensor) -> Tensor:
        with kernels.autocast_for(self.head):
            return upcast(kernels.product(normed, self.head))  # normed @ head.T, in float32

    # What the training loop asks of a model. Each has a default

    def draw_depths(self, n: int, generator: torch.Generator) -> list[int]:
        """The depths of n training sequences: min_loops plus a draw by depth_sampling, capped at 2 n_loops."""
        return _draw_depths(self.config, n, generator)

    def after_update(self, tally: Tensor | None) -> dict[str, Any]:
        """Called after every optimizer step. Returns the tensors and numbers that the model wants in the log."""
        return {}

    def flops(self, context: int, depth: int, backward: bool) -> float:
        """FLOPs per token, without the head."""
        return sum(token_flops(block, context, backward) for block in self.blocks())

    def check_depth(self, n_loops: int) -> None:
        """Raise ValueError if the model can't be run with this many loops."""
        require(n_loops >= 1, f"n_loops={n_loops} must be at least 1")
        is_looped = self.config.n_loops > 1 or not self._overrides("hidden")
        require(is_looped or n_loops == 1, f"n_loops={n_loops} has no effect: this model does not loop")

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def shardable(self) -> list[Block]:
        """The blocks that every rank runs equally often, so that FSDP may gather them one at a time."""
        return self.blocks() if self._has_one_depth() else []

    def _has_one_depth(self) -> bool:
        """Whether all sequences of an update, on all ranks, run equally many loops."""
        if self.config.depth_per == "update":
            return self.config.depth_sampling != "difficulty"
        return self.config.depth_sampling == "fixed" and not self._overrides("draw_depths")

    def _looped_parts(self) -> list[nn.Module]:
        """The modules that one loop runs. If a model names them, a whole loop can be compiled as one call."""
        return []

    def compilable(self) -> list[nn.Module]:
        return [*self.blocks(), self.softmax]


def _training_sums(out: Hidden, batch: Batch, loss: Tensor, objective: Tensor) -> dict[str, Tensor]:
    """`loss` is logged. `objective`, plus the model's penalty, is backpropagated."""
    if out.penalty is not None:
        objective = objective + batch.at_targets(out.penalty).sum()
    sums = {"depth": _summed_depth(out, batch), "loss": loss.detach(), "objective": objective}
    return sums if out.tally is None else sums | {"tally": out.tally}


def _summed_depth(out: Hidden, batch: Batch) -> Tensor:
    return (torch.ones_like(batch.targets) if out.depth is None else batch.at_targets(out.depth)).sum()


def _scored_sums(loss: Tensor, is_right: Tensor, batch: Batch) -> dict[str, Tensor]:
    """`is_right` (N,) says whether each target has the largest logit."""
    sums = {"loss": loss, "correct": is_right.sum(dtype=torch.float32)}
    if batch.answers is not None:
        sums["wrong_answers"] = batch.answers[~is_right].unique().count_nonzero()
    return sums


def token_flops(module: nn.Module, context: int, backward: bool) -> float:
    """FLOPs of the matmuls in `module` for one token. Attention counts every key that a head may see."""
    total = 0.0
    for part in module.modules():
        if isinstance(part, Attention):
            keys = min(context, part.window or part._keys_seen or context)
            total += part.pair_flops() * keys * (3 if backward else 1)
        weights = part.in_features * part.out_features if isinstance(part, nn.Linear) else getattr(part, "n_active", 0)
        trains = any(p.requires_grad for p in part.parameters(recurse=False))
        total += 2 * weights * (2 + trains if backward else 1)  # a frozen matrix needs no gradient of its own
    return total


# ---------------------------------------------------------------------------------------------------------------------
# The transformer


@dataclass
class TransformerConfig(ModelConfig):
    n_layers: int = 12  # blocks

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "n_layers")


class Transformer(LanguageModel):
    """Each block is run once.

    If a subclass defines `recurrence`, as in repeated.py, `_Traceable` replaces this `hidden` with LanguageModel's.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(self.make_block(i) for i in range(config.n_layers))

    def make_block(self, index: int) -> Block:
        return Block(self.config)

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        return Hidden(run_blocks(self.layers, x, pos, cache))
