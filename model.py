"""The GQA transformer, and the language model with its loop and its loss, on which the other models build.

    x = Embed(tokens)
    x = x + Attention(RMSNorm(x))        in every block; rotary positions, grouped queries, optional QK norm
    x = x + SwiGLU(RMSNorm(x))
    logits = Head(RMSNorm(x))

That is also Llama, Mistral, Qwen2 and Qwen3. The weights have Hugging Face's names, so those models load into this
class. Whatever comes from support/kernels.py is a fast form of the formula in the comment beside its call.

In order: the config, the block, the loop (`run_loops`), the way from ids to the loss (`LanguageModel.forward`), and the
transformer. Shapes: B sequences, T positions, S cached and new positions, N targets, L loops, C channels, H heads of
D channels, V token ids.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support import kernels
from support.attention import attend
from support.batch import Batch
from support.cache import KV, KVCache, LayerCache, slot
from support.errors import joined, require
from support.options import Options, derived
from support.positions import Positions, Relation, check_positions, positions_of, reach
from support.shrinking import Shrinking, after_no_grad, h_of

# ---------------------------------------------------------------------------------------------------------------------
# The config. Each field is a command-line option, and its comment is its line in --help

DepthSampling = Literal["poisson", "geometric", "fixed", "difficulty"]
_DEPTH_OPTIONS = ("depth_sampling", "depth_per", "depth_slack", "min_loops", "backprop_loops")


@dataclass
class ModelConfig(Options):
    dim: int = 768  # width of the residual stream
    n_heads: int = 12  # query heads
    n_kv_heads: int = 0  # key and value heads, each shared by a group of queries; 0: n_heads
    head_dim: int = 0  # channels per head; 0: dim / n_heads
    intermediate_dim: int = 0  # width of the SwiGLU; 0: 8/3 of dim, rounded up to a multiple of 64
    seq_len: int = 1024  # tokens of context
    dropout: float = 0.0  # on the outputs of attention and of the MLP
    tie_embeddings: bool = True  # the head is the embedding matrix
    qk_norm: bool = True  # RMSNorm on each head's queries and keys
    rope_theta: float = 10000.0  # base of the rotary frequencies; 0: no rotation
    sliding_window: int = 0  # attend to the last n positions, the token's own included; 0: to all
    causal: bool = True  # false: every position sees every other, which only boards and tasks allow
    grid: str = ""  # such as 9x9: the positions are a board's cells, and RoPE turns by row and by column
    attend_to: tuple[Relation, ...] = ()  # the heads see, in turn: row, column, box, peers, neighbours or all
    loop_loss: Literal["last", "every"] = "last"  # every: the objective is the mean loss over the loops with gradient
    depth_per: Literal["sequence", "update"] = "sequence"  # update: all sequences of an update share one drawn depth
    kv_slots: int = 0  # in decoding, loop t writes its keys and values over those of loop t - n; 0: all are kept
    test_loops: int = 0  # the depth of validation, scoring and sampling when none is given; 0: n_loops
    vocab_size: int = derived(256)
    n_loops: int = derived(1)
    norm_eps: float = derived(1e-6)
    qkv_bias: bool = derived(False)
    rope_scaling: dict[str, Any] | None = derived(None)
    max_positions: int = derived(0)  # a pretrained model's longest context
    published: dict[str, Any] | None = derived(None)  # and its config.json, kept for export

    # The loop reads these. A looped model turns them into options by declaring them as fields, as UltronConfig does.
    depth_sampling = "fixed"
    depth_slack = 0
    min_loops = 1
    backprop_loops = 0

    # Trained weights can be run with another value of any option that leaves their shapes alone (docs/your-model.md).
    adjustable: ClassVar[tuple[str, ...]] = ("seq_len", "dropout", "loop_loss")  # a config file overrides init_from
    training_keys: ClassVar[tuple[str, ...]] = ("dropout", "loop_loss", *_DEPTH_OPTIONS)  # that matter only in training
    optional_tensors: ClassVar[tuple[str, ...]] = ()  # that may go unused, as "halting." does at act_threshold=0

    def __post_init__(self) -> None:
        self.at_least(1, "dim", "n_heads", "seq_len", "n_loops", "min_loops")
        self.at_least(0, "n_kv_heads", "head_dim", "intermediate_dim", "sliding_window", "kv_slots", "test_loops")
        require(0 <= self.dropout < 1, f"dropout={self.dropout} must be at least 0 and below 1")
        require(self.head_dim or self.dim % self.n_heads == 0, f"n_heads={self.n_heads} must divide dim={self.dim}")
        self.head_dim = self.head_dim or self.dim // self.n_heads
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.intermediate_dim = self.intermediate_dim or 64 * math.ceil(self.dim / 24)
        require(self.n_heads % self.n_kv_heads == 0, f"n_kv_heads={self.n_kv_heads} must divide n_heads={self.n_heads}")
        require(self.head_dim % 2 == 0, f"head_dim (dim / n_heads) is {self.head_dim}, but rotation needs it even")
        check_positions(self)

    def inert(self) -> dict[str, str]:
        """The options that have no effect here, each with the setting that switches it off."""
        unused = ["depth_slack"] if self.depth_sampling != "difficulty" else []
        unused += ["depth_per"] if self.depth_sampling in ("difficulty", "fixed") else []
        return dict.fromkeys(unused, f"depth_sampling={self.depth_sampling}")

    def with_keys(self, **options: Any) -> Self:
        """The config for running already trained weights with some options changed."""
        return replace(self, **options)

    def can_decode(self) -> bool:
        """False if the model reads its whole input at once."""
        return self.causal and not self.grid

    def default_depth(self) -> int:
        """Outside training."""
        return self.test_loops or self.n_loops

    def trained_loops(self, depth: int) -> int:
        """How many of a sequence's loops carry gradient."""
        return min(depth, self.backprop_loops or depth)


# ---------------------------------------------------------------------------------------------------------------------
# The block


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
    if pos.rotation is None:
        return x
    cos, sin = pos.rotation
    a, b = x.chunk(2, dim=-1)
    # (a cos - b sin, b cos + a sin); the minus sign is already in the first half of sin
    return torch.addcmul(x * cos, torch.cat([b, a], dim=-1), sin).to(x.dtype)


class Attention(nn.Module):
    """Grouped-query attention. A subclass may override `project` or `mix`, as Ultron's does."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.head_dim = config.head_dim
        self.window = config.sliding_window
        self.reach = reach(config)  # the keys that a query sees, for the count of FLOPs; 0: all
        self.add_projections(config)

    def add_projections(self, config: ModelConfig) -> None:
        C, D = config.dim, config.head_dim
        self.q_proj = linear(C, config.n_heads * D, config.qkv_bias)
        self.k_proj = linear(C, config.n_kv_heads * D, config.qkv_bias)
        self.v_proj = linear(C, config.n_kv_heads * D, config.qkv_bias)
        self.o_proj = linear(config.n_heads * D, C, zero=True)
        self.q_norm = RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        q, kv = self.project(x, pos)
        out, kept = self.mix(q, kv, pos, cache, earlier)  # (B, H, T, D)
        return self.o_proj(out.transpose(1, 2).flatten(2)), kept

    def project(self, x: Tensor, pos: Positions) -> tuple[Tensor, KV]:
        heads = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, D)
        q = self.q_norm(self.q_proj(x).view(heads)).transpose(1, 2)  # (B, H, T, D)
        k = self.k_norm(self.k_proj(x).view(heads)).transpose(1, 2)
        v = self.v_proj(x).view(heads).transpose(1, 2)
        return rotate(q, pos), (rotate(k, pos), v)

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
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
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class BlockOutput(NamedTuple):
    stream: Tensor  # (B, T, C) the residual stream
    kv: KV  # what the attention's `mix` returned for the model to keep
    experts: Tensor | None  # (B, T, k) each token's experts, if the MLP has some


class Block(nn.Module):
    def __init__(self, config: ModelConfig, attention: Attention | None = None, mlp: nn.Module | None = None) -> None:
        super().__init__()
        self.input_layernorm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = attention or Attention(config)
        self.post_attention_layernorm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.mlp = mlp or MLP(config.dim, config.intermediate_dim)
        self.dropout = config.dropout
        self.checkpointed = False

    def forward(self, x: Tensor, pos: Positions, cache: LayerCache | None = None, earlier: Any = None) -> BlockOutput:
        if self.checkpointed and torch.is_grad_enabled():
            return BlockOutput(*checkpoint(self.sublayers, x, pos, cache, earlier, use_reentrant=False))
        return self.sublayers(x, pos, cache, earlier)

    def sublayers(self, x: Tensor, pos: Positions, cache: LayerCache | None, earlier: Any) -> BlockOutput:
        out, kept = self.self_attn(self.input_layernorm(x), pos, cache, earlier)
        x = x + torch.dropout(out, self.dropout, self.training)
        out = self.mlp(self.post_attention_layernorm(x))
        out, experts = out if isinstance(out, tuple) else (out, None)  # a mixture of experts also returns its routing
        x = x + torch.dropout(out, self.dropout, self.training)
        return BlockOutput(x, kept, experts)


def run_blocks(blocks: Iterable[nn.Module], x: Tensor, pos: Positions, cache: KVCache | None, loop: int = 0) -> Tensor:
    for block in blocks:
        x, _, _ = block(x, pos, slot(cache, block, loop))  # the cache has a slot for each block and loop
    return x


def token_flops(module: nn.Module, context: int, backward: bool) -> float:
    """FLOPs of the matmuls in `module` for one token. Attention counts every key that a head may see."""
    total = 0.0
    for part in module.modules():
        if isinstance(part, Attention):
            keys = min(context, part.reach or context)
            total += part.pair_flops() * keys * (3 if backward else 1)
        weights = part.in_features * part.out_features if isinstance(part, nn.Linear) else getattr(part, "n_active", 0)
        trains = any(p.requires_grad for p in part.parameters(recurse=False))
        total += 2 * weights * (2 + trains if backward else 1)  # a frozen matrix needs no gradient of its own
    return total


# ---------------------------------------------------------------------------------------------------------------------
# The loop

State = Any  # h (B, T, C), or a tuple that starts with h. Every tensor in it has the sequences as its first dimension


@dataclass
class Loop:
    """What a model's step is told."""

    t: int  # the loop's number, from 0; it names the loop's slot in the cache
    done: Tensor  # (B,) loops that each sequence has run so far. That is t, unless the sequences began at other times
    running: list[int]  # the sequences of the batch that take this loop; B is their number
    depths: list[int]  # of all sequences of the batch
    is_exit: bool = False  # run it as if it were the last
    read: set[str] = field(default_factory=set)  # if the step reads `last` or `depth`, a shallower run would differ

    @property
    def last(self) -> Tensor:
        """(B,) whether the sequence ends with this loop."""
        self.read.add("last")
        return (self.done + 1 == self._depth()) | self.is_exit

    @property
    def depth(self) -> Tensor:
        """(B,) loops that each sequence runs in all."""
        self.read.add("depth")
        return self._depth()

    def _depth(self) -> Tensor:
        return kernels.to_device([self.depths[i] for i in self.running], self.done.device)


class Hidden(NamedTuple):
    states: Tensor  # (B, T, C), before the final norm
    depth: Tensor | None = None  # (B, T) the loops that each token took; by default its sequence's
    penalty: Tensor | None = None  # (B, T) added to the objective, but not to the reported loss
    tally: Tensor | None = None  # statistics, such as each expert's tokens; summed over an update for `after_update`
    figures: dict[str, Tensor] | None = None  # (B,) each, such as a search's guesses: logged, scored and printed
    loop_state: State = None  # that all this was made from; the shared loop fills it in
    is_done: Tensor | None = None  # (B,) what Recurrence.is_done says of that state; the shared loop fills it in


class Recurrence(NamedTuple):
    start: State
    step: Callable[[State, Loop], State]  # one loop. It gets only the sequences that are still running
    finish: Callable[[State], Hidden]
    is_done: Callable[[State], Tensor] | None = None  # (B,) bools after a loop: those sequences take no more


def run_loops(
    recurrence: Recurrence, depths: list[int], backprop_loops: int = 0, exits: Collection[int] = ()
) -> list[Hidden]:
    """Apply the step to sequence i depths[i] times. Returns the output after each of `exits` loops, and then the last.

    With backprop_loops=2, sequences of depths 5 and 3 first run 3 and 1 loops without gradient. Then both run their
    last two loops side by side.
    """
    start, step, _, is_done = recurrence
    B, with_gradient = len(depths), torch.is_grad_enabled()
    cut = [max(depth - backprop_loops, 0) if backprop_loops and with_gradient else 0 for depth in depths]
    state, taken, outputs = Shrinking.of(start), [0] * B, []

    for first, stop, has_gradient in ([0] * B, cut, False), (cut, depths, with_gradient):
        if has_gradient and any(cut):  # the same values, with what autograd needs to start again
            state = Shrinking.of(after_no_grad(state.whole(), h_of(start)))
        running, t = list(range(B)), 0
        while running := [i for i in running if first[i] + t < stop[i]]:  # the others wait, and cost nothing
            done = kernels.to_device([taken[i] for i in running], h_of(start).device)
            loop, before = Loop(max(first) + t, done, running, depths), state.only(running)
            with torch.set_grad_enabled(has_gradient):
                state = before.with_part(step(before.part, loop))
            t += 1
            for i in running:
                taken[i] += 1

            if loop.t + 1 in exits:
                whole = ended = state.whole()
                if "last" in loop.read:  # this step acts differently in its last loop, so it is run again as that
                    ended = before.with_part(step(before.part, replace(loop, is_exit=True))).whole()
                outputs.append(_finished(recurrence, ended, taken)._replace(loop_state=whole))
            if is_done:
                leaving = is_done(state.part).view(len(running)).tolist()
                running = [i for i, leaves in zip(running, leaving, strict=True) if not leaves]

    last = _finished(recurrence, state.whole(), taken)
    return outputs + [last] * (len(exits) + 1 - len(outputs))  # it also serves the exits after all were done


def _finished(recurrence: Recurrence, state: State, taken: list[int]) -> Hidden:
    out = recurrence.finish(state)
    if out.depth is None:
        depth = kernels.to_device(taken, out.states.device)
        out = out._replace(depth=depth[:, None].expand(out.states.shape[:2]))
    return out._replace(loop_state=state, is_done=recurrence.is_done(state) if recurrence.is_done else None)


# ---------------------------------------------------------------------------------------------------------------------
# The language model


class Loops(NamedTuple):
    """What the objective is made from: the last loop, or with loop_loss=every, each of the L that have gradient."""

    outputs: list[Hidden]  # each has the loop's whole state, as `loop_state`
    normed: Tensor  # (L, N, C) what the head reads at the targets
    losses: Tensor  # (L, N) their cross-entropies
    ran: Tensor  # (L, N) false once a target's sequence has had all its loops


class Objective(NamedTuple):
    """Sums, and not means: the trainer divides once, by the targets of all micro-batches and ranks."""

    loss: Tensor  # () what is backpropagated
    figures: dict[str, Tensor] | None = None  # for the log
    state: State = None  # for a sequence that goes on in the next update, if not the last loop's
    is_done: Tensor | None = None  # (B,) bools: the sequences that don't go on


class Output(NamedTuple):
    objective: Objective
    sums: dict[str, Tensor]  # over the targets: the last loop's `loss`, `mean_depth`, and the model's own figures
    last: Hidden
    is_right: Tensor | None  # (N,) without gradient: whether each target has the largest logit


class LanguageModel(nn.Module):
    """Embeddings, loop, head and loss. A subclass adds its blocks, and defines `recurrence` or replaces `hidden`."""

    lora_targets = r"self_attn\.\w+"  # the layers that sft_lora.py adapts by default
    hf_transposes = False  # whether Hugging Face stores the blocks' matrices transposed
    never_leaves_early = False  # it has no is_done. Counts only in the class that defines `recurrence`

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.norm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else linear(config.dim, config.vocab_size)
        self.softmax = kernels.Softmax()  # the inner part of the loss
        # Blocks start as the identity, so a tied head gives the input token a logit of dim * std: keep that small.
        nn.init.normal_(self.embed_tokens.weight, std=min(0.02, 4 / config.dim))
        require(self.has_shared_loop() or not config.kv_slots, "kv_slots needs a model that runs the shared loop")

    def forward(self, batch: Batch | Tensor, n_loops: int | None = None) -> Any:
        """From a Batch to its Output. Or from tokens (B, T) to logits (B, T, V), at `n_loops`."""
        if not isinstance(batch, Batch):
            return self.logits(self.as_ids(batch), self.as_depth(n_loops))[0]
        deepest = max(batch.depths)
        n_scored = self.config.trained_loops(deepest) if self.has_loss_at_every_loop() else 1  # the last loops
        exits = range(deepest - n_scored + 1, deepest)
        with kernels.autocast_for(self.head):  # only for a model whose weights are 16-bit
            x, pos = self.embed(batch.tokens, None, batch.cu_seqlens, batch.padding)
            if self.overrides("hidden"):
                return self.summed_loss([self.hidden(x, pos, batch.depths, None)], batch)
            return self.summed_loss(self.loop_outputs(x, pos, batch.depths, None, exits, batch.edit), batch)

    def embed(
        self, tokens: Tensor, cache: KVCache | None = None, cu_seqlens: Tensor | None = None, padding: Any = None
    ) -> tuple[Tensor, Positions]:
        """The embeddings (B, T, C), and the positions' rotary angles and attention mask."""
        return self.embed_tokens(tokens), positions_of(tokens, self.config, cache, cu_seqlens, padding)

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        """A model returns its first state, the function for one loop, and the function that ends a run."""
        raise NotImplementedError(f"{type(self).__name__} must define recurrence or hidden")

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        """From embeddings (B, T, C) to final states. Sequence i runs `depths[i]` loops."""
        return self.loop_outputs(x, pos, depths, cache)[-1]

    def loop_outputs(
        self,
        x: Tensor,
        pos: Positions,
        depths: list[int],
        cache: KVCache | None,
        exits: Collection[int] = (),
        edit: Callable[[Recurrence], Recurrence] | None = None,
    ) -> list[Hidden]:
        """The model's recurrence, through `run_loops`."""
        recurrence = self.recurrence(x, pos, cache)
        ends_them_together = recurrence.is_done and pos.mask.cu_seqlens is not None
        require(not ends_them_together, "is_done would end all packed examples at once: pass --packing=False")
        if cache:  # no sequence leaves early, since later tokens need the keys and values of every loop
            recurrence = recurrence._replace(is_done=None)
        backprop_loops = self.config.backprop_loops if self.training else 0  # a cut can move the loop that is_done ends
        return run_loops(edit(recurrence) if edit else recurrence, depths, backprop_loops, exits)

    def summed_loss(self, outputs: list[Hidden], batch: Batch) -> Output:
        last = outputs[-1]
        normed = torch.stack([self.norm(batch.at_targets(out.states)) for out in outputs])  # (L, N, C)
        # F.cross_entropy(normed @ head.T, targets, reduction="none"), without ever holding all the logits
        is_a_plain_sum = not (self.has_loss_at_every_loop() or self.overrides("objective"))
        losses, is_right = kernels.cross_entropy(normed, self.head, batch.targets, self.softmax, is_a_plain_sum)

        trained = kernels.to_device([self.config.trained_loops(depth) for depth in batch.depths], losses.device)
        ran = torch.arange(len(losses), device=losses.device)[:, None] < batch.for_each_target(trained)  # (L, N)
        for i, earlier in enumerate(outputs[:-1]):
            if earlier.is_done is not None:
                ran[i + 1] &= ~batch.for_each_target(earlier.is_done)
        loops = Loops(outputs, normed, losses, ran)
        objective = self.objective(batch, loops) if torch.is_grad_enabled() else Objective(losses.sum())

        depth = torch.ones_like(batch.targets) if last.depth is None else batch.at_targets(last.depth)
        own = {name: batch.for_each_target(values) for name, values in (last.figures or {}).items()}
        figures = joined({"loss": losses[-1], "mean_depth": depth}, own | (objective.figures or {}))
        sums = {name: torch.as_tensor(values, device=losses.device).detach().sum() for name, values in figures.items()}
        return Output(objective, sums, last, is_right)

    def objective(self, batch: Batch, loops: Loops) -> Objective:
        """What training minimises: by default the cross-entropy, plus the model's penalty if it has one."""
        losses, figures, penalty = loops.losses, None, loops.outputs[-1].penalty
        if self.has_loss_at_every_loop():
            losses, figures = self.weigh_loops(losses * loops.ran, loops.normed, loops.ran)
        return Objective(losses.sum() + (0 if penalty is None else batch.at_targets(penalty).sum()), figures)

    def weigh_loops(self, losses: Tensor, states: Tensor, ran: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """loop_loss=every: each target's objective (N,) from its losses (L, N), and figures (N,) for the log."""
        return losses.sum(0) / ran.sum(0), {}

    # Logits, for generation and for looking inside

    @property
    def head(self) -> Tensor:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight  # (V, C)

    def apply_head(self, normed: Tensor) -> Tensor:
        with kernels.autocast_for(self.head):
            return kernels.upcast(kernels.matmul(normed, self.head))  # normed @ head.T, in float32

    def logits(
        self, tokens: Tensor, n_loops: int | None = None, cache: KVCache | None = None, last: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Logits (B, T, V) and the loops taken (B, T), at the `last` positions (0: all)."""
        with kernels.autocast_for(self.head):
            out = self.hidden(*self.embed(tokens, cache), [n_loops or self.config.default_depth()] * len(tokens), cache)
            logits = self.apply_head(self.norm(out.states[:, -last:]))
        depth = torch.ones_like(tokens) if out.depth is None else out.depth
        return logits, depth[:, -last:]

    def trace(self, tokens: Tensor, n_loops: int | None = None) -> Any:
        """The state and the output after every loop."""
        from support.tracing import trace

        return trace(self, self.as_ids(tokens), self.as_depth(n_loops))

    def as_ids(self, tokens: Any) -> Tensor:
        """(B, T) on the model's device, also from one sequence as `tokenizer.encode` gives it."""
        require(not isinstance(tokens, str), "tokens must be ids, not text: tokenizer.prompt(text) gives them")
        ids = torch.atleast_2d(tokens if isinstance(tokens, Tensor) else torch.tensor(tokens))
        are_ids = ids.ndim == 2 and ids.numel() > 0 and not ids.is_floating_point()
        require(are_ids, f"tokens must be ids of shape (B, T) or (T,), not {ids.dtype} of shape {tuple(ids.shape)}")
        return ids.to(self.head.device, torch.long)

    def as_depth(self, n_loops: int | None) -> int:
        n_loops = self.config.default_depth() if n_loops is None else n_loops
        self.check_depth(n_loops)
        return n_loops

    # What the scripts ask of a model. Each has a default

    def draw_depths(self, n: int, generator: torch.Generator) -> list[int]:
        """The depths of n training sequences: min_loops plus a draw by depth_sampling, capped at 2 n_loops."""
        mean, least = self.config.n_loops, self.config.min_loops
        more = torch.full((n,), float(mean - least))
        if self.config.depth_sampling == "poisson":
            more = torch.poisson(more, generator)
        elif self.config.depth_sampling == "geometric" and mean > least:
            more = more.geometric_(1 / (mean - least + 1), generator=generator) - 1
        return (least + more).clamp(max=2 * mean).long().tolist()

    def configure_optimizers(self, settings: Any) -> Any:
        """Optimizers, or groups of parameters for AdamW, in a list. Parameters that are in none get train.py's."""
        return []

    def after_update(self, tally: Tensor | None) -> dict[str, Any]:
        """Called after every optimizer step. Returns the tensors and numbers that the model wants in the log."""
        return {}

    def check_depth(self, n_loops: int) -> None:
        """Refuse a number of loops that the model can't be run with."""
        require(n_loops >= 1, f"n_loops={n_loops} must be at least 1")
        is_looped = self.config.n_loops > 1 or self.has_shared_loop()
        require(is_looped or n_loops == 1, f"n_loops={n_loops} has no effect: this model does not loop")

    def step_reads_depth(self) -> bool:
        """If it does not, a shallow run is the start of a deep one, and one pass can serve all depths."""
        return False

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def prelude_core_coda(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The modules before, in and after the loop. By default each block is taken to run once."""
        return self.blocks(), [], []

    def flops(self, context: int, depth: int, backward: bool) -> float:
        """FLOPs per token, without the head. For a model of one's own that does not define this, torch counts them."""
        prelude, core, coda = map(nn.ModuleList, self.prelude_core_coda())
        trained = self.config.trained_loops(depth)
        codas = trained if backward and self.config.loop_loss == "every" else 1
        loops = trained * token_flops(core, context, backward) + (depth - trained) * token_flops(core, context, False)
        return token_flops(prelude, context, backward) + loops + codas * token_flops(coda, context, backward)

    def shardable(self) -> list[nn.Module]:
        """The blocks that all ranks are known to run equally often, so that FSDP may gather them one at a time."""
        from support.sharding import run_equally_often

        return run_equally_often(self)

    def compilable(self) -> list[nn.Module]:
        return [*self.blocks(), self.softmax]

    def hf_name(self, name: str) -> str:
        """What Hugging Face calls this tensor."""
        return name if name.startswith("lm_head") else f"model.{name}"

    # What follows from a model's class and config

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(LanguageModel, method)

    def has_shared_loop(self) -> bool:
        """False for the plain transformer, and for a model that has a `hidden` of its own."""
        return not self.overrides("hidden") and type(self).recurrence is not Transformer.recurrence

    def has_loss_at_every_loop(self) -> bool:
        """Evaluation always scores the last loop alone."""
        return self.config.loop_loss == "every" and self.has_shared_loop() and torch.is_grad_enabled()

    def has_one_depth(self) -> bool:
        """Whether all sequences of an update, on all ranks, are given equally many loops."""
        if self.config.depth_per == "update":
            return self.config.depth_sampling != "difficulty"
        return self.config.depth_sampling == "fixed" and not self.overrides("draw_depths")


# ---------------------------------------------------------------------------------------------------------------------
# The transformer


@dataclass
class TransformerConfig(ModelConfig):
    n_layers: int = 12  # blocks

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "n_layers")


class Transformer(LanguageModel):
    never_leaves_early = True

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(self.make_block(i) for i in range(config.n_layers))

    def make_block(self, index: int) -> Block:
        return Block(self.config)

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        """Each block runs once, so nothing is left for its one loop to do. repeated.py moves some blocks into it."""
        return Recurrence(start=run_blocks(self.layers, x, pos, cache), step=lambda h, loop: h, finish=Hidden)
