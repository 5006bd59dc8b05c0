"""The GQA transformer, and the parts that the other models build on: attention, block, KV cache, loss.

- Pre-norm RMSNorm, rotary positions, grouped-query attention, optional QK norm, SwiGLU. That is also Llama, Mistral,
  Qwen2 and Qwen3, and the weights have Hugging Face's names, so those models load into this very class.
- The loss never holds the logits of a whole batch, and computes none for positions without a target.
- `LanguageModel` lists the few calls that the loop, the sampler and the evaluator make of any model.

Shapes: B rows, T positions, S cached and new positions, C channels, H heads of D channels, V token ids.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

KV = tuple[Tensor, ...]  # what attention keeps of the past: tensors of (B, heads, S, channels)
_LOGITS_A_CHUNK = {"cuda": 2**28, "cpu": 2**24}


def derived(default: Any) -> Any:
    """A config field that is no key: the tokenizer or a published model's config.json sets it."""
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
    rope_theta: float = 10000.0  # base of the rotary frequencies
    vocab_size: int = derived(256)
    n_loops: int = derived(1)
    norm_eps: float = derived(1e-6)
    rope_scaling: dict[str, Any] | None = derived(None)
    sliding_window: int = derived(0)
    qkv_bias: bool = derived(False)
    max_positions: int = derived(0)  # a published model's longest context
    published: dict[str, Any] | None = derived(None)  # and its config.json, kept for export

    adjustable: ClassVar[tuple[str, ...]] = ("seq_len", "dropout")  # the keys that trained weights leave open

    def __post_init__(self) -> None:
        self.at_least(1, "dim", "n_heads", "seq_len", "n_loops", "rope_theta")
        self.at_least(0, "n_kv_heads", "head_dim", "intermediate_dim")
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
        return {}


@dataclass
class TransformerConfig(ModelConfig):
    n_layers: int = 12  # blocks

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "n_layers")


@dataclass
class Batch:
    tokens: Tensor  # (B, T)
    targets: Tensor  # (N,) the next token at each scored position
    scored: Tensor | None = None  # (N,) those positions, as indices into B * T; None: all of them
    depths: list[int] | None = None  # loops for each row; None: n_loops
    bounds: Tensor | None = None  # int32, when one row packs several examples: where each starts, and then T


class Positions(NamedTuple):
    cos: Tensor  # (T, D)
    sin: Tensor  # (T, D), negated in the first half
    bounds: Tensor | None


class Hidden(NamedTuple):
    states: Tensor  # (B, T, C), before the final norm
    depth: Tensor | None = None  # (B, T) loops that each token took; None: one
    penalty: Tensor | None = None  # (B, T) added to the objective, but not to the reported loss
    tally: Tensor | None = None  # anything countable: summed over the update and handed to `after_update`


class LayerCache:
    """One attention layer's past, in buffers that double when full. With a window, older positions are let go."""

    def __init__(self) -> None:
        self.buffers: KV = ()
        self.end = 0

    def extend(self, new: KV, window: int = 0) -> KV:
        n = new[0].size(2)
        if not self.buffers or self.end + n > self.buffers[0].size(2):
            kept = min(self.end, window - 1) if window else self.end
            grown = tuple(t.new_empty(*t.shape[:2], 2 * kept + n, t.size(3)) for t in new)
            for larger, old in zip(grown, self.buffers, strict=False):
                larger[:, :, :kept] = old[:, :, self.end - kept : self.end]
            self.buffers, self.end = grown, kept
        for buffer, t in zip(self.buffers, new, strict=True):
            buffer[:, :, self.end : self.end + n] = t
        self.end += n
        return tuple(buffer[:, :, : self.end] for buffer in self.buffers)


class KVCache:
    def __init__(self) -> None:
        self.length = 0
        self.layers: dict[tuple[nn.Module, int], LayerCache] = defaultdict(LayerCache)


def slot(cache: KVCache | None, block: nn.Module, loop: int = 0) -> LayerCache | None:
    """A block's place in the cache. A block that runs several times has one for each loop."""
    return None if cache is None else cache.layers[block, loop]


def rotate(x: Tensor, pos: Positions) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.addcmul(x * pos.cos, torch.cat([b, a], dim=-1), pos.sin).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, window: int = 0, bounds: Tensor | None = None) -> Tensor:
    """Causal attention of the last T of S positions: each sees the last `window` (0: all) of its own example."""
    (B, H, T, D), S = q.shape, k.size(2)
    flash = q.is_cuda and q.dtype == torch.bfloat16 and D % 8 == 0 and D <= 256
    if q.is_cpu and q.dtype != torch.float32 and torch.is_grad_enabled():  # its 16-bit backward is 5 times slower
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float(), window, bounds).to(q.dtype)
    if bounds is not None:
        return (_attend_varlen if flash else _attend_each)(q, k, v, window, bounds)
    if T == 1:  # decoding: no mask, and a group's heads become the rows of one product
        first = max(S - window, 0) if window else 0
        rows = q.reshape(B, k.size(1), H // k.size(1), -1)
        return F.scaled_dot_product_attention(rows, k[:, :, first:], v[:, :, first:]).reshape(B, H, 1, -1)
    plain = T == S and not 0 < window < S
    if q.is_cuda and not (flash and plain):  # of CUDA's fused kernels, only flash takes grouped heads
        k, v = (t.repeat_interleave(H // t.size(1), dim=1) for t in (k, v))
    if plain:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    if T == S and 2 * window < S:
        return _attend_banded(q, k, v, window)
    return F.scaled_dot_product_attention(q, k, v, _visible(T, S, window or S, q.device), enable_gqa=True)


def _visible(T: int, S: int, window: int, device: torch.device) -> Tensor:
    return torch.ones(T, S, dtype=torch.bool, device=device).tril(S - T).triu(S - T - window + 1)


def _attend_banded(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Cut the row into pieces of one window. Each sees itself and the one before, so the cost is T * 2 window."""
    B, T = q.size(0), q.size(2)
    first = attend(q[:, :, :window], k[:, :, :window], v[:, :, :window])
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)).transpose(1, 2) for t in (q, k, v))
    k, v = (torch.cat([t[:, :-1], t[:, 1:]], dim=3).flatten(0, 1) for t in (k, v))  # (B * pieces, H, 2 window, D)
    mask = _visible(window, 2 * window, window, q.device)
    rest = F.scaled_dot_product_attention(q[:, 1:].flatten(0, 1), k, v, mask, enable_gqa=True)
    return torch.cat([first, rest.unflatten(0, (B, -1)).transpose(1, 2).flatten(2, 3)], dim=2)[:, :, :T]


def _attend_varlen(q: Tensor, k: Tensor, v: Tensor, window: int, bounds: Tensor) -> Tensor:
    H, T = q.shape[1:3]
    q, k, v = (t[0].transpose(0, 1).repeat_interleave(H // t.size(1), dim=1) for t in (q, k, v))  # (T, H, D)
    out: Any = varlen_attn(q, k, v, bounds, bounds, T, T, window_size=(window - 1, 0))
    return out.transpose(0, 1)[None]


@torch.compiler.disable  # the lengths differ in every batch
def _attend_each(q: Tensor, k: Tensor, v: Tensor, window: int, bounds: Tensor) -> Tensor:
    lengths = bounds.diff().tolist()
    examples = zip(*(t.split(lengths, dim=2) for t in (q, k, v)), strict=True)
    return torch.cat([attend(q, k, v, window) for q, k, v in examples], dim=2)


def linear(n_in: int, n_out: int, bias: bool = False, zero: bool = False) -> nn.Linear:
    """Projections into the residual stream start at zero, so that every block starts as the identity."""
    layer = nn.Linear(n_in, n_out, bias=bias)
    if zero:
        nn.init.zeros_(layer.weight)
    return layer


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(eps).rsqrt_()


class _RMSNormOnCPU(torch.autograd.Function):
    """torch has no fused RMSNorm on the CPU. LayerNorm's fused backward, at a mean of 0, is off by only one term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, scale), grad = ctx.saved_tensors, grad.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        dx, dw, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, 0 * scale, scale, weight, None, wanted
        )
        return dx.add_(scale * (grad @ weight)[..., None] / len(weight)), dw, None


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():
            return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)
        if torch.is_grad_enabled():
            return _RMSNormOnCPU.apply(x.float().contiguous(), self.weight, self.eps).to(x.dtype)
        # Fewer passes over x than torch's own, and none of the Function's overhead when decoding.
        return (x * _inverse_rms(x.float(), self.eps)).mul_(self.weight).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.n_heads, self.head_dim, self.window = config.n_heads, config.head_dim, config.sliding_window
        self.add_projections(config)

    def add_projections(self, config: Any) -> None:
        C, D = config.dim, config.head_dim
        self.q_proj = linear(C, config.n_heads * D, config.qkv_bias)
        self.k_proj = linear(C, config.n_kv_heads * D, config.qkv_bias)
        self.v_proj = linear(C, config.n_kv_heads * D, config.qkv_bias)
        self.o_proj = linear(config.n_heads * D, C, zero=True)
        self.q_norm = RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()

    def project(self, x: Tensor, pos: Positions) -> tuple[Tensor, KV]:
        heads = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, D)
        q = self.q_norm(self.q_proj(x).view(heads)).transpose(1, 2)  # (B, H, T, D)
        k = self.k_norm(self.k_proj(x).view(heads)).transpose(1, 2)
        v = self.v_proj(x).view(heads).transpose(1, 2)
        return rotate(q, pos), (rotate(k, pos), v)

    def mix(self, q: Tensor, kv: KV, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        """Attend. `earlier` is what the same layer saw on an earlier loop: each looped model has its use for it."""
        kv = kv if cache is None else cache.extend(kv, self.window)
        return attend(q, kv[0], kv[1], self.window, pos.bounds), kv

    def forward(self, x: Tensor, pos: Positions, cache: LayerCache | None, earlier: Any) -> tuple[Tensor, KV]:
        out, kv = self.mix(*self.project(x, pos), pos, cache, earlier)
        return self.o_proj(out.transpose(1, 2).flatten(2)), kv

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

    def forward(self, x: Tensor, pos: Positions, cache: LayerCache | None = None, earlier: Any = None) -> Any:
        """Returns the stream, the layer's keys and values, and each token's experts if the MLP routes."""
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(self._forward, x, pos, cache, earlier, use_reentrant=False)
        return self._forward(x, pos, cache, earlier)

    def _forward(self, x: Tensor, pos: Positions, cache: LayerCache | None, earlier: Any) -> Any:
        out, kv = self.self_attn(self.input_layernorm(x), pos, cache, earlier)
        x = x + torch.dropout(out, self.dropout, self.training)
        out = self.mlp(self.post_attention_layernorm(x))
        out, experts = out if isinstance(out, tuple) else (out, None)
        return x + torch.dropout(out, self.dropout, self.training), kv, experts


def run_blocks(blocks: nn.ModuleList, x: Tensor, pos: Positions, cache: KVCache | None, loop: int = 0) -> Tensor:
    for block in blocks:
        x, _, _ = block(x, pos, slot(cache, block, loop))
    return x


class _Softmax(nn.Module):
    """One chunk's summed loss, and its gradient by the logits. A module, so that it compiles like a block."""

    def forward(self, logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():  # written so that it fuses into one kernel, with no float32 copy
            ids = torch.arange(logits.size(1), device=logits.device)
            log_p = logits.float().masked_fill(ids >= vocab_size, -math.inf).log_softmax(-1)
            hit = ids == targets[:, None]
            return -torch.where(hit, log_p, 0).sum(-1).sum(), (log_p.exp() - hit.float()).to(logits.dtype)
        logits[:, vocab_size:] = -math.inf
        log_p = logits.float()
        picked = torch.log_softmax(log_p, -1, out=log_p).gather(1, targets[:, None])
        return -picked.sum(), logits.copy_(log_p.exp_().scatter_(1, targets[:, None], picked.expm1()))


class _ChunkedLoss(torch.autograd.Function):
    """Summed cross-entropy of x @ weight.T. Each chunk's gradients are taken while its logits are still there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, softmax: _Softmax, rows: int) -> Tensor:
        device, V = x.device.type, len(weight)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        padded = F.pad(weight.to(dtype), (0, 0, 0, -V % 64)) if x.is_cuda else weight.to(dtype)  # for tensor cores
        loss, dx = x.new_zeros((), dtype=torch.float32), torch.empty_like(x)
        dw = torch.zeros_like(padded, dtype=weight.dtype) if ctx.needs_input_grad[1] else None
        for start in range(0, len(x), rows):
            chunk = x[start : start + rows].to(dtype)
            part, d_logits = softmax(chunk @ padded.T, targets[start : start + rows], V)
            loss += part
            dx[start : start + rows] = d_logits @ padded
            if dw is not None:
                dw.addmm_(d_logits.T, chunk) if dw.dtype == dtype else dw.add_(d_logits.T @ chunk)
        ctx.save_for_backward(dx, None if dw is None else dw[:V])
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        dx, dw = ctx.saved_tensors
        return dx * scale, None if dw is None else dw * scale, None, None, None


def token_flops(module: nn.Module, context: int, backward: bool) -> float:
    """FLOPs of the products in `module` for one token, with attention as the full square."""
    total = 0.0
    for part in module.modules():
        if isinstance(part, Attention):
            total += part.pair_flops() * context * (3 if backward else 1)
        size = part.in_features * part.out_features if isinstance(part, nn.Linear) else getattr(part, "n_active", 0)
        trains = any(p.requires_grad for p in part.parameters(recurse=False))
        total += 2 * size * (2 + trains if backward else 1)
    return total


class LanguageModel(nn.Module):
    """Embeddings, head and loss. A model adds its blocks and `hidden`, and overrides the rest where it differs."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.norm: nn.Module = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else linear(config.dim, config.vocab_size)
        self.softmax = _Softmax()
        # Blocks start as the identity, so a tied head gives the input token a logit of dim * std: keep that small.
        nn.init.normal_(self.embed_tokens.weight, std=min(0.02, 4 / config.dim))

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        """From embeddings (B, T, C) to final states, with row i running `depths[i]` loops."""
        raise NotImplementedError

    def flops(self, context: int, depth: int, backward: bool) -> float:
        """FLOPs a token below the head."""
        return sum(token_flops(block, context, backward) for block in self.blocks())

    def draw_depths(self, n: int, generator: torch.Generator) -> list[int]:
        """The loops of n training sequences."""
        return [self.config.n_loops] * n

    def after_update(self, tally: Tensor | None) -> dict[str, Tensor]:
        """Called after every optimizer update. Returns what the model wants in the log."""
        return {}

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def shardable(self) -> list[Block]:
        """The blocks that every rank runs equally often, so that FSDP may gather them one at a time."""
        return self.blocks()

    def compilable(self) -> list[nn.Module]:
        return [*self.blocks(), self.softmax]

    def check_depth(self, n_loops: int) -> None:
        """Raise ValueError if the model can't be run with this many loops."""
        require(n_loops >= 1, f"n_loops={n_loops} must be at least 1")
        require(n_loops == 1 or self.config.n_loops > 1, f"n_loops={n_loops} has no effect: this model does not loop")

    @property
    def head(self) -> Tensor:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight  # (V, C)

    def frequencies(self, device: torch.device) -> Tensor:
        D, scaling = self.config.head_dim, self.config.rope_scaling
        frequency = 1 / self.config.rope_theta ** (torch.arange(0, D, 2, device=device).float() / D)
        if scaling:  # Llama 3 slows the waves that were longer than its first context, and blends those near it
            turns = scaling["original_max_position_embeddings"] * frequency / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            frequency = torch.lerp(frequency / scaling["factor"], frequency, ((turns - low) / (high - low)).clamp(0, 1))
        return frequency

    def embed(self, tokens: Tensor, index: Tensor, bounds: Tensor | None) -> tuple[Tensor, Positions]:
        angles = index[:, None] * self.frequencies(tokens.device)
        angles = torch.cat([-angles, angles], dim=-1)  # (T, D)
        return self.embed_tokens(tokens), Positions(angles.cos(), angles.sin(), bounds)

    def _run(self, tokens: Tensor, depths: list[int] | None, cache: KVCache | None, bounds: Tensor | None) -> Hidden:
        B, T = tokens.shape
        index = torch.arange(T, device=tokens.device)
        if bounds is not None:  # positions restart with every example
            index = index - bounds[torch.searchsorted(bounds, index, right=True) - 1]
        if cache is not None:
            index, cache.length = index + cache.length, cache.length + T
        return self.hidden(*self.embed(tokens, index, bounds), depths or [self.config.n_loops] * B, cache)

    def logits(
        self, tokens: Tensor, n_loops: int | None = None, cache: KVCache | None = None, last: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Logits (B, T, V) and loops taken (B, T), at the `last` positions (0: all)."""
        out = self._run(tokens, [n_loops] * len(tokens) if n_loops else None, cache, None)
        depth = torch.ones_like(tokens) if out.depth is None else out.depth
        return F.linear(self.norm(out.states[:, -last:]), self.head).float(), depth[:, -last:]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Sums over the targets: `loss` and `depth`; `objective` and `tally` with gradient, `correct` without."""
        out = self._run(batch.tokens, batch.depths, None, batch.bounds)

        def scored(t: Tensor) -> Tensor:
            return t.flatten(0, 1) if batch.scored is None else t.flatten(0, 1).index_select(0, batch.scored)

        x = self.norm(scored(out.states))  # (N, C)
        rows = max(_LOGITS_A_CHUNK.get(x.device.type, 2**25) // len(self.head), 1)
        sums = {"depth": (torch.ones_like(batch.targets) if out.depth is None else scored(out.depth)).sum()}
        if not torch.is_grad_enabled():
            loss, correct = x.new_zeros(2, dtype=torch.float32)
            for chunk, targets in zip(x.split(rows), batch.targets.split(rows), strict=True):
                logits = F.linear(chunk, self.head).float()
                loss += F.cross_entropy(logits, targets, reduction="sum")
                correct += (logits.max(-1).indices == targets).sum()
            return sums | {"loss": loss, "correct": correct}
        loss = _ChunkedLoss.apply(x, self.head, batch.targets, self.softmax, rows)
        sums |= {"loss": loss.detach(), "objective": loss if out.penalty is None else loss + scored(out.penalty).sum()}
        return sums if out.tally is None else sums | {"tally": out.tally}


class Transformer(LanguageModel):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(self.make_block(i) for i in range(config.n_layers))

    def make_block(self, index: int) -> Block:
        return Block(self.config)

    def hidden(self, x: Tensor, pos: Positions, depths: list[int], cache: KVCache | None) -> Hidden:
        return Hidden(run_blocks(self.layers, x, pos, cache))
