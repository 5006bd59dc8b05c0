"""Fast forms of plain operations. Each gives what its docstring's formula gives, and is tested against that.

Nothing here decides what a model learns. A hand-written backward pass serves first derivatives only: for higher ones,
and under torch.func, the plain form is used.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .support_cpu_kernels import as_operator, faster_matmul, rms_norm_on_cpu

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_LOGITS_A_CHUNK = {"cuda": 2**28, "cpu": 2**25}
_WIDE_LOGITS = 16  # times the model's width


# Precision and derivatives


def upcast(x: Tensor) -> Tensor:
    """To float32, unless it is float64."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def autocast_for(weight: Tensor) -> AbstractContextManager[Any]:
    """A model with 16-bit matrices keeps parts of its work in float32, so it needs autocast. The caller's own wins."""
    if weight.dtype in SIXTEEN_BITS and not torch.is_autocast_enabled(weight.device.type):
        return torch.autocast(weight.device.type, weight.dtype)
    return nullcontext()


def matmul_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def under_torch_func() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _plain_gradients(formula: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """Autograd's own gradients of formula(*inputs), for a backward pass that a hand-written one does not cover."""
    is_recorded = torch.is_grad_enabled()  # create_graph=True
    with torch.enable_grad():
        inputs = [t.view_as(t) for t in inputs]  # or autograd would also follow an earlier use of a weight
        wanted = [t for t in inputs if t.requires_grad]
        grads = iter(torch.autograd.grad(formula(*inputs), wanted, upstream, create_graph=is_recorded))
    return [next(grads) if t.requires_grad else None for t in inputs]


# Linear layers


# Inside the one call of support/whole_loop.py: the weights that were cast and joined before the first loop, by the ids
# of those that they were made from. It is filled in place, since torch 2.11 can't compile an assignment.
PREPARED: dict[tuple[int, ...], Tensor] = {}


def ids_of(weights: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(id(weight) for weight in weights)


def _joined(*group: Tensor) -> Tensor:
    """These weights, one below the other: as they were prepared for the whole loop, or else as they are."""
    # Look at the ids only if something was prepared, or the compiler would make a graph for each block's own weights
    if torch.compiler.is_compiling() and PREPARED and ids_of(group) in PREPARED:
        return PREPARED[ids_of(group)]
    return group[0] if len(group) == 1 else torch.cat(group, dim=-2)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return matmul(x, self.weight, self.bias)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if torch.compiler.is_compiling():
        weight = _joined(weight)
    faster = faster_matmul(x, weight) if x.is_cpu else None
    if faster is None or matmul_dtype(x) != torch.float32 or under_torch_func():
        return F.linear(x, weight, bias)
    return faster(x, weight) if bias is None else faster(x, weight) + bias


def apply_each(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """[layer(x) for layer in layers]. In compiled training they are joined into one matmul."""
    if not (torch.compiler.is_compiling() and all(map(_is_fusable, layers))):
        return [layer(x) for layer in layers]
    weights: list[Any] = [layer.weight for layer in layers]
    parts = matmul(x, _joined(*weights)).split([len(weight) for weight in weights], dim=-1)
    return [part.contiguous() for part in parts]  # a view that left the block would make the next loop compile anew


def _is_fusable(layer: nn.Module) -> bool:
    """Joining costs a trained weight nothing, since autocast copies it anyway. A layer with hooks must be called."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return type(layer) is Linear and layer.bias is None and layer.weight.requires_grad and not hooks


# RMSNorm


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps), computed in float32 or wider."""
    wide = upcast(x)
    if not x.is_cpu or torch.compiler.is_compiling() or under_torch_func():
        return F.rms_norm(wide, weight.shape, upcast(_joined(weight)), eps).to(x.dtype)
    return rms_norm_on_cpu(x, wide, weight, eps)


# The loss


class Softmax(nn.Module):
    """One chunk's losses, and their gradient with respect to the logits. A module, so that it compiles."""

    def forward(self, logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():  # written so that it fuses into one kernel, with no float32 copy
            ids = torch.arange(logits.size(1), device=logits.device)
            log_p = logits.float().masked_fill(ids >= vocab_size, -math.inf).log_softmax(-1)
            hit = ids == targets[:, None]
            return -torch.where(hit, log_p, 0).sum(-1), (log_p.exp() - hit.float()).to(logits.dtype)
        logits[:, vocab_size:] = -math.inf
        wide = upcast(logits)
        log_p = torch.log_softmax(wide, -1, out=wide)
        picked = log_p.gather(1, targets[:, None])
        return -picked[:, 0], logits.copy_(log_p.exp_().scatter_(1, targets[:, None], picked.expm1()))


def cross_entropy(
    x: Tensor, head: Tensor, targets: Tensor, softmax: Softmax, will_be_summed: bool
) -> tuple[Tensor, Tensor | None]:
    """The losses (L, N) of the logits x @ head.T, of which only a chunk exists at a time. x is (L, N, C).

    Without gradient, also whether each target has the largest of the last logits (N,). `will_be_summed` only picks
    the kernel that is faster if all the losses get the same weight.
    """
    states, ids = x.flatten(0, 1), targets.expand(x.shape[:2]).flatten()
    if not torch.is_grad_enabled():
        losses, hits = zip(
            *(_losses_and_hits(chunk, head, wanted) for chunk, wanted in _chunks(states, ids, head)), strict=True
        )
        return torch.cat(losses).view(x.shape[:2]), torch.cat(hits).view(x.shape[:2])[-1]
    if will_be_summed and not under_torch_func():
        return _FusedLosses.apply(states, head, ids, softmax).view(x.shape[:2]), None
    return _recomputed_losses(states, head, ids).view(x.shape[:2]), None


def rows_a_chunk(vocab_size: int, device_type: str) -> int:
    return max(_LOGITS_A_CHUNK.get(device_type, 2**25) // vocab_size, 1)


def _chunks(x: Tensor, targets: Tensor, head: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = rows_a_chunk(len(head), head.device.type)
    return zip(x.split(rows), targets.split(rows), strict=True)


def _losses_and_hits(x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = upcast(matmul(x, head))
    return F.cross_entropy(logits, targets, reduction="none"), logits.max(-1).indices == targets


def _plain_losses(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(upcast(matmul(x.to(head.dtype), head)), targets, reduction="none")


def _recomputed_losses(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Logits that are far wider than x are not kept, but computed again for the gradient."""
    if len(head) <= _WIDE_LOGITS * x.size(1) or under_torch_func():
        return _plain_losses(x, head, targets)
    chunks = _chunks(x, targets, head)
    return torch.cat([checkpoint(_plain_losses, chunk, head, ids, use_reentrant=False) for chunk, ids in chunks])


def _with_head_gradient(dw: Tensor | None, d_logits: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """dw + d_logits.T @ x, summed in `dtype`. It keeps the layout that its matmul gives, as transposing is slow."""
    if x.is_cpu and faster_matmul(x.T, d_logits.T):
        part = matmul(x.T, d_logits.T).T  # this way round, x gets copied, and not the logits
    elif dw is not None and dw.dtype == x.dtype:
        return dw.addmm_(d_logits.T, x)
    else:
        part = d_logits.T @ x
    return part.to(dtype) if dw is None else dw.add_(part)


class _FusedLosses(torch.autograd.Function):
    """The gradients of the losses' sum are taken in the forward pass, while each chunk's logits are still there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
        V, dtype = len(head), matmul_dtype(head)
        padded = F.pad(head.to(dtype), (0, 0, 0, -V % 64)) if x.is_cuda else head.to(dtype)  # for tensor cores
        losses, dx, dw = [], [], None
        for chunk, ids in _chunks(x.to(dtype), targets, head):
            part, d_logits = softmax(matmul(chunk, padded), ids, V)
            losses.append(part)
            dx.append(matmul(d_logits, padded.T))
            if ctx.needs_input_grad[1]:
                dw = _with_head_gradient(dw, d_logits, chunk, head.dtype)
            del d_logits  # before the next chunk's are made
        ctx.save_for_backward(x, head, targets, torch.cat(dx).to(x.dtype), None if dw is None else dw[:V])
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        x, head, targets, dx, dw = ctx.saved_tensors
        is_of_a_sum = upstream.stride() == (0,) and len(upstream) > 0  # one number, expanded
        if torch.is_grad_enabled() or not is_of_a_sum:
            return *_plain_gradients(partial(_recomputed_losses, targets=targets), [x, head], upstream), None, None
        return dx * upstream[0], None if dw is None else dw * upstream[0], None, None


# Experts


def routed_swiglu(x: Tensor, chosen: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """out[n, j] = down[e] (silu(gate[e] x[n]) * up[e] x[n]) with e = chosen[n, j]. From (N, C) to (N, k, C)."""
    k, ids, dtype = chosen.size(1), chosen.flatten(), matmul_dtype(x)
    order = ids.argsort(stable=True)
    unsort = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    counts = (ids == torch.arange(len(gate), device=x.device)[:, None]).sum(1)  # bincount would wait for a GPU
    aligned = all(n % 8 == 0 for n in up.shape[1:])  # grouped_mm needs bfloat16 and 16-byte strides
    by_expert = _matmul_by_expert(counts, dtype == torch.bfloat16 and aligned and _has_grouped_mm(x.device))
    if torch.compiler.is_compiling() and gate.requires_grad:  # fewer matmuls, and copies that fuse with the rest
        rows = Permutation.apply(x.to(dtype).repeat_interleave(k, dim=0), order, unsort)
        gated, raised = by_expert(rows, _joined(gate, up).to(dtype).mT).chunk(2, dim=-1)
        rows = by_expert(F.silu(gated) * raised, _joined(down).to(dtype).mT)
        return Permutation.apply(rows, unsort, order).unflatten(0, (-1, k))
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
    if under_torch_func():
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


# As operators, so that slices of changing sizes don't break the compiler's graph
_SLICED_MM = as_operator(_sliced_mm, lambda rows, matrices, counts: (rows.size(0), matrices.size(2)))
_SLICED_OUTER = as_operator(_sliced_outer, lambda left, right, counts: (counts.size(0), left.size(1), right.size(1)))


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


class Permutation(torch.autograd.Function):
    """x[order]. Its gradient is one more gather, where index_select's fills with zeros and adds row by row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.index_select(0, *ctx.saved_tensors), None, None
