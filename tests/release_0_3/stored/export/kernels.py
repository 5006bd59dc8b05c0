"""Fast forms of plain operations. Each gives what its docstring's formula gives, and is tested against that.

Nothing here decides what a model learns. A hand-written backward pass serves first derivatives only: for higher ones,
and under torch.func, the plain form is used.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from .board_attention import _attend_on_board, _Permutation
from .cpu_kernels import _faster_matmul, _rms_norm_on_cpu
from .positions import _Mask

_State = TypeVar("_State")
_16_BITS = (torch.bfloat16, torch.float16)
_LOGITS_A_CHUNK = {"cuda": 2**28, "cpu": 2**24}
_WIDE_LOGITS = 16  # times the model's width
_SHORT_EXAMPLE = 64  # positions; up to here, starting an example's attention takes longer than doing it
_FEW_QUERIES = 32
_BANDED_FROM = 128  # positions; in a shorter sequence, the full square under a mask is cheaper than the band's copies


# Precision and derivatives


def upcast(x: Tensor) -> Tensor:
    """To float32, unless it is float64."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def autocast_for(weight: Tensor) -> AbstractContextManager[Any]:
    """A model with 16-bit matrices keeps parts of its work in float32, so it needs autocast. The caller's own wins."""
    if weight.dtype in _16_BITS and not torch.is_autocast_enabled(weight.device.type):
        return torch.autocast(weight.device.type, weight.dtype)
    return nullcontext()


def _matmul_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _under_torch_func() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _plain_gradients(formula: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """Autograd's own gradients of formula(*inputs), for a backward pass that is itself recorded (create_graph=True)."""
    inputs = [t.view_as(t) for t in inputs]  # or autograd would also follow an earlier use of a weight, which led to x
    wanted = [t for t in inputs if t.requires_grad]
    grads = iter(torch.autograd.grad(formula(*inputs), wanted, upstream, create_graph=True))
    return [next(grads) if t.requires_grad else None for t in inputs]


# Linear layers


class _Prepared:
    """Inside the one call of support/whole_loop.py: the weights that were cast and joined before the first loop."""

    weights: ClassVar[dict[tuple[int, ...], Tensor]] = {}  # filled in place: torch 2.11 can't compile an assignment

    @staticmethod
    def key(group: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple(id(weight) for weight in group)


def _joined(*group: Tensor) -> Tensor:
    """These weights, one below the other: as they were prepared for the whole loop, or else as they are."""
    # Look at the ids only if something was prepared, or the compiler would make a graph for each block's own weights
    if torch.compiler.is_compiling() and _Prepared.weights and _Prepared.key(group) in _Prepared.weights:
        return _Prepared.weights[_Prepared.key(group)]
    return group[0] if len(group) == 1 else torch.cat(group, dim=-2)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if torch.compiler.is_compiling():
        return F.linear(x, _joined(weight), bias)
    matmul = _faster_matmul(x, weight) if x.is_cpu else None
    if matmul is None or _matmul_dtype(x) != torch.float32 or _under_torch_func():
        return F.linear(x, weight, bias)
    return matmul(x, weight) if bias is None else matmul(x, weight) + bias


def apply_each(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """[layer(x) for layer in layers]. In compiled training they are joined into one matmul."""
    if not (torch.compiler.is_compiling() and all(map(_is_fusable, layers))):
        return [layer(x) for layer in layers]
    weights: list[Any] = [layer.weight for layer in layers]
    parts = F.linear(x, _joined(*weights)).split([len(weight) for weight in weights], dim=-1)
    return [part.contiguous() for part in parts]  # a view that left the block would make the next loop compile anew


def _is_fusable(layer: nn.Module) -> bool:
    """Joining costs a trained weight nothing, since autocast copies it anyway. A layer with hooks must be called."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return type(layer) is Linear and layer.bias is None and layer.weight.requires_grad and not hooks


# RMSNorm


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps), computed in float32 or wider."""
    wide = upcast(x)
    if not x.is_cpu or torch.compiler.is_compiling() or _under_torch_func():
        return F.rms_norm(wide, weight.shape, upcast(_joined(weight)), eps).to(x.dtype)
    return _rms_norm_on_cpu(x, wide, weight, eps)


# Attention


def attend(q: Tensor, k: Tensor, v: Tensor, window: int = 0, bounds: _Mask | Tensor | None = None) -> Tensor:
    """softmax(q k' / sqrt(D)) v, for the last T of S positions. `bounds` takes `pos.mask`, and `window` narrows it."""
    mask = _Mask(window, *_Mask.of(bounds)[1:])  # as `_replace`, which torch 2.11 compiles wrongly
    if _under_torch_func():  # the fused kernels have one derivative, in reverse mode
        with sdpa_kernel(SDPBackend.MATH):
            return _attend(q, k, v, mask)
    if q.is_cpu and q.dtype in _16_BITS and torch.is_grad_enabled():  # its 16-bit backward is 5 times slower
        with torch.autocast("cpu", enabled=False):
            return _attend(q.float(), k.float(), v.float(), mask).to(q.dtype)
    return _attend(q, k, v, mask)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: _Mask) -> Tensor:
    B, H, T, D = q.shape
    S, window = k.size(2), mask.window
    if mask.board:
        return _attend_on_board(q, k, v, mask.board)
    if not mask.causal:
        is_unmasked = not window and mask.cu_seqlens is None
        k, v = (t.repeat_interleave(H // t.size(1), dim=1) if t.is_cuda else t for t in (k, v))
        visible = None if is_unmasked else mask.matrix(T, S, q.device)
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    flash = q.is_cuda and q.dtype == torch.bfloat16 and D % 8 == 0 and D <= 256
    if mask.cu_seqlens is not None:
        return (_attend_varlen if flash else _attend_each)(q, k, v, window, mask.cu_seqlens)
    if T == 1:  # decoding: there is no future to hide, and the heads of a group become the rows of one matmul
        first = max(S - window, 0) if window else 0
        rows = q.reshape(B, k.size(1), H // k.size(1), -1)
        real = None if mask.lengths is None else mask.unpadded(S - first)
        return F.scaled_dot_product_attention(rows, k[:, :, first:], v[:, :, first:], real).reshape(B, H, 1, -1)
    is_square = T == S and mask.lengths is None
    is_triangle = is_square and not 0 < window < S
    if q.is_cuda and not (flash and is_triangle):  # of CUDA's fused kernels, only flash takes grouped heads
        k, v = (t.repeat_interleave(H // t.size(1), dim=1) for t in (k, v))
    if is_triangle:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    if is_square and max(2 * window, _BANDED_FROM) < S:
        return _attend_banded(q, k, v, window)
    is_decoding = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    are_drafts = is_decoding and T <= _FEW_QUERIES and mask.lengths is None
    visible = _additive_mask(window, T, S, q.dtype, q.device) if are_drafts else mask.matrix(T, S, q.device)
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


@lru_cache(maxsize=4)
def _additive_mask(window: int, T: int, S: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once for all the blocks and loops of a pass, since for a few queries that takes as long as attending."""
    return _Mask(window).matrix(T, S, device).to(dtype).log()


def _attend_banded(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Cut the sequence into pieces of one window. Each sees itself and the one before, so the cost is T * 2 window."""
    B, T = q.size(0), q.size(2)
    first = _attend(q[:, :, :window], k[:, :, :window], v[:, :, :window], _Mask())
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)).transpose(1, 2) for t in (q, k, v))
    k, v = (torch.cat([t[:, :-1], t[:, 1:]], dim=3).flatten(0, 1) for t in (k, v))  # (B * pieces, H, 2 window, D)
    mask = _Mask(window).matrix(window, 2 * window, q.device)
    rest = F.scaled_dot_product_attention(q[:, 1:].flatten(0, 1), k, v, mask, enable_gqa=True)
    return torch.cat([first, rest.unflatten(0, (B, -1)).transpose(1, 2).flatten(2, 3)], dim=2)[:, :, :T]


def _attend_varlen(q: Tensor, k: Tensor, v: Tensor, window: int, cu_seqlens: Tensor) -> Tensor:
    H, T = q.shape[1:3]
    q, k, v = (t[0].transpose(0, 1).repeat_interleave(H // t.size(1), dim=1) for t in (q, k, v))  # (T, H, D)
    out: Any = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, T, T, window_size=(window - 1, 0))
    return out.transpose(0, 1)[None]


@torch.compiler.disable  # the lengths differ in every batch
def _attend_each(q: Tensor, k: Tensor, v: Tensor, window: int, cu_seqlens: Tensor) -> Tensor:
    lengths = cu_seqlens.diff().tolist()
    if len(lengths) > 4 and max(lengths) <= _SHORT_EXAMPLE:
        return _attend_side_by_side(q, k, v, window, cu_seqlens, max(lengths))
    examples = zip(*(t.split(lengths, dim=2) for t in (q, k, v)), strict=True)
    return torch.cat([_attend(q, k, v, _Mask(window)) for q, k, v in examples], dim=2)


def _attend_side_by_side(q: Tensor, k: Tensor, v: Tensor, window: int, cu_seqlens: Tensor, longest: int) -> Tensor:
    """Many short examples, as the sequences of one batch. Each is padded with what follows it, which it never sees."""
    index = cu_seqlens[:-1, None] + torch.arange(longest, device=q.device)  # (examples, longest)
    real = (index < cu_seqlens[1:, None]).flatten().nonzero()[:, 0]
    index = index.clamp(max=q.size(2) - 1).flatten()
    q, k, v = (t[0].transpose(0, 1).index_select(0, index).unflatten(0, (-1, longest)) for t in (q, k, v))
    out = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), _Mask(window))  # (examples, H, longest, D)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, real).transpose(0, 1)[None]


# The loss


class Softmax(nn.Module):
    """One chunk's summed loss, and its gradient with respect to the logits. A module, so that it compiles."""

    def forward(self, logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():  # written so that it fuses into one kernel, with no float32 copy
            ids = torch.arange(logits.size(1), device=logits.device)
            log_p = logits.float().masked_fill(ids >= vocab_size, -math.inf).log_softmax(-1)
            hit = ids == targets[:, None]
            return -torch.where(hit, log_p, 0).sum(-1).sum(), (log_p.exp() - hit.float()).to(logits.dtype)
        logits[:, vocab_size:] = -math.inf
        log_p = upcast(logits)
        picked = torch.log_softmax(log_p, -1, out=log_p).gather(1, targets[:, None])
        return -picked.sum(), logits.copy_(log_p.exp_().scatter_(1, targets[:, None], picked.expm1()))


def cross_entropy(x: Tensor, head: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
    """The summed cross-entropy of the logits x @ head.T, of which only a chunk exists at a time."""
    if _under_torch_func():
        return _plain_cross_entropy(x, head, targets)
    return _ChunkedLoss.apply(x, head, targets, softmax)


def cross_entropy_and_hits(x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same sum without a gradient, and whether each target has the largest logit."""
    rows = rows_a_chunk(len(head), head.device.type)
    loss, hits = upcast(x.new_zeros(())), []
    for chunk, wanted in zip(x.split(rows), targets.split(rows), strict=True):
        logits = upcast(product(chunk, head))
        loss += F.cross_entropy(logits, wanted, reduction="sum")
        hits.append(logits.max(-1).indices == wanted)
    return loss, torch.cat(hits)


def _cross_entropies(x: Tensor, head: Tensor, targets: Tensor, wanted: Tensor | None) -> Tensor:
    """(L, N) the loss of each of N targets, by each of its L states x (L, N, C); 0 where it is not `wanted`."""
    targets = targets.expand(x.shape[:2])
    if wanted is None:
        return _each_cross_entropy(x.flatten(0, 1), head, targets.flatten()).view(x.shape[:2])
    losses = _each_cross_entropy(x[wanted], head, targets[wanted])
    return losses.new_zeros(wanted.shape).masked_scatter(wanted, losses)


def _each_cross_entropy(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Logits that are far wider than x are not kept, but computed again for the gradient, a chunk at a time."""

    def losses(chunk: Tensor, ids: Tensor) -> Tensor:
        return F.cross_entropy(upcast(product(chunk, head)), ids, reduction="none")

    if len(head) <= _WIDE_LOGITS * x.size(1) or _under_torch_func():
        return losses(x, targets)
    rows = rows_a_chunk(len(head), head.device.type)
    chunks = zip(x.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])


def _plain_cross_entropy(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(upcast(F.linear(x.to(head.dtype), head)), targets, reduction="sum")


def rows_a_chunk(vocab_size: int, device_type: str) -> int:
    return max(_LOGITS_A_CHUNK.get(device_type, 2**25) // vocab_size, 1)


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits are still there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
        V, rows, dtype = len(head), rows_a_chunk(len(head), head.device.type), _matmul_dtype(head)
        padded = F.pad(head.to(dtype), (0, 0, 0, -V % 64)) if x.is_cuda else head.to(dtype)  # for tensor cores
        loss, dx = upcast(x.new_zeros(())), torch.empty_like(x)
        dw = torch.zeros_like(padded, dtype=head.dtype) if ctx.needs_input_grad[1] else None
        for start in range(0, len(x), rows):
            chunk = x[start : start + rows].to(dtype)
            part, d_logits = softmax(product(chunk, padded), targets[start : start + rows], V)
            loss += part
            dx[start : start + rows] = product(d_logits, padded.T)
            if dw is not None and dw.dtype == dtype:
                dw.addmm_(d_logits.T, chunk)
            elif dw is not None:
                dw += d_logits.T @ chunk
        ctx.save_for_backward(x, head, targets, dx, None if dw is None else dw[:V])
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        x, head, targets, dx, dw = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_plain_gradients(partial(_plain_cross_entropy, targets=targets), [x, head], scale), None, None
        return dx * scale, None if dw is None else dw * scale, None, None


# Experts


def routed_swiglu(x: Tensor, chosen: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """out[n, j] = down[e] (silu(gate[e] x[n]) * up[e] x[n]) with e = chosen[n, j]. From (N, C) to (N, k, C)."""
    k, ids, dtype = chosen.size(1), chosen.flatten(), _matmul_dtype(x)
    order = ids.argsort(stable=True)
    unsort = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    counts = (ids == torch.arange(len(gate), device=x.device)[:, None]).sum(1)  # bincount would wait for a GPU
    aligned = all(n % 8 == 0 for n in up.shape[1:])  # grouped_mm needs bfloat16 and 16-byte strides
    by_expert = _matmul_by_expert(counts, dtype == torch.bfloat16 and aligned and _has_grouped_mm(x.device))
    if torch.compiler.is_compiling() and gate.requires_grad:  # fewer matmuls, and copies that fuse with the rest
        rows = _Permutation.apply(x.to(dtype).repeat_interleave(k, dim=0), order, unsort)
        gated, raised = by_expert(rows, _joined(gate, up).to(dtype).mT).chunk(2, dim=-1)
        rows = by_expert(F.silu(gated) * raised, _joined(down).to(dtype).mT)
        return _Permutation.apply(rows, unsort, order).unflatten(0, (-1, k))
    rows = x.to(dtype).index_select(0, order // k)  # (N * k, C), sorted by expert
    gated, raised = by_expert(rows, gate.to(dtype).mT), by_expert(rows, up.to(dtype).mT)
    rows = by_expert(F.silu(gated) * raised, down.to(dtype).mT)
    return rows.index_select(0, unsort).unflatten(0, (-1, k))


@torch.compiler.assume_constant_result
def _has_grouped_mm(device: torch.device) -> bool:
    """On other GPUs than sm90 and sm100 it waits for the device in every matmul, forward and backward."""
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10))


def _matmul_by_expert(counts: Tensor, grouped: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of rows (N, I) and matrices (E, I, O), which multiplies the next counts[e] rows by matrices[e]."""
    if _under_torch_func():
        return partial(_plain_sliced_mm, counts=counts)
    if grouped:
        ends = counts.expand(len(counts), -1).tril().sum(1, dtype=torch.int32)  # a cumsum that the compiler can fuse
        return lambda rows, matrices: F.grouped_mm(rows, _ZeroGradientIfIdle.apply(matrices, counts), offs=ends)
    counts = counts.cpu()  # the one wait for the device in a block; the backward pass has none
    return lambda rows, matrices: _SlicedMatmul.apply(rows, matrices, counts)


class _ZeroGradientIfIdle(torch.autograd.Function):
    """The identity. On sm100, grouped_mm leaves garbage in the gradient of an expert that got no rows."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return matrices.view_as(matrices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (counts,) = ctx.saved_tensors
        return torch.where(counts[:, None, None] > 0, grad, 0), None


def _plain_sliced_mm(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([part @ matrix for part, matrix in zip(rows.split(counts.tolist()), matrices, strict=True)])


def _sliced_mm(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    sizes, out = counts.tolist(), rows.new_empty(rows.size(0), matrices.size(2))
    parts, outs = rows.split_with_sizes(sizes), out.split_with_sizes(sizes)  # `split` first goes through Python
    for part, matrix, into in zip(parts, matrices.unbind(), outs, strict=True):
        torch.mm(part, matrix, out=into)
    return out


def _sliced_outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    sizes, out = counts.tolist(), left.new_empty(counts.size(0), left.size(1), right.size(1))
    for a, b, into in zip(left.T.split_with_sizes(sizes, 1), right.split_with_sizes(sizes), out.unbind(), strict=True):
        torch.mm(a, b, out=into)
    return out


def _operator(function: Callable[..., Tensor], shape: Callable[..., tuple[int, ...]]) -> Any:
    """The compiler calls an operator without looking inside, so slices of changing sizes don't break its graph."""
    name = function.__name__.lstrip("_")
    if not hasattr(torch.ops.looplab, name):  # an exported model brings its own copy of this file
        torch.library.define(f"looplab::{name}", "(Tensor a, Tensor b, Tensor counts) -> Tensor")
        torch.library.impl(f"looplab::{name}", "default", function)
        torch.library.register_fake(f"looplab::{name}", lambda a, b, counts: a.new_empty(shape(a, b, counts)))
    return getattr(torch.ops.looplab, name).default


_SLICED_MM = _operator(_sliced_mm, lambda rows, matrices, counts: (rows.size(0), matrices.size(2)))
_SLICED_OUTER = _operator(_sliced_outer, lambda left, right, counts: (counts.size(0), left.size(1), right.size(1)))


class _SlicedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrices, counts)
        return _SLICED_MM(rows, matrices, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, matrices, counts = ctx.saved_tensors
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return *_plain_gradients(partial(_plain_sliced_mm, counts=counts), [rows, matrices], grad), None
        d_matrices = _SLICED_OUTER(grad, rows, counts).mT if ctx.needs_input_grad[1] else None
        return _SLICED_MM(grad, matrices.mT, counts), d_matrices, None


# Indexing


def to_device(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """torch.tensor(numbers, device=device), without waiting for a GPU. Equal integers need no copy at all."""
    if len(numbers) and all(isinstance(n, int) and n == numbers[0] for n in numbers):
        return torch.full((len(numbers),), numbers[0], device=device)
    return torch.tensor(numbers).to(device, non_blocking=device.type == "cuda")


def reorder_rows(state: _State, order: list[int], device: torch.device) -> _State:
    """state[order], for a tensor or for each tensor in nested tuples."""
    if order == sorted(order):
        return state
    index = to_device(order, device)
    return tree_map_only(Tensor, lambda t: t.index_select(0, index), state)
