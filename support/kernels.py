"""Fast forms of plain operations. Each gives what its docstring's formula gives, and is tested against that.

Nothing here decides what a model learns. Under torch.func the plain forms are used, which have every derivative.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from support.cpu_norm import rms_norm_on_cpu

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_LOGITS_A_CHUNK = {"cuda": 2**28, "cpu": 2**25}
_WIDE_LOGITS = 16  # times the model's width
_FEW_ROWS = 32
_CPU = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
_MKL_SKIPS_AVX512 = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f") and torch.backends.mkldnn.is_available()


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


def is_decoding() -> bool:
    return not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()


def under_torch_func() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


# Linear layers


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return matmul(x, self.weight, self.bias)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if x.is_mps:
        from support.mps import refuse_what_mps_gets_wrong

        refuse_what_mps_gets_wrong(x, weight)
    if faster := _faster_matmul(x, weight):
        return faster(x, weight) if bias is None else faster(x, weight) + bias
    return F.linear(x, weight, bias)


def _faster_matmul(x: Tensor, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    """There may be one on some CPUs, and on all of them for a few rows, as in decoding."""
    is_thin = not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and x.numel() <= _FEW_ROWS * x.size(-1)
    if not (x.is_cpu and (_MKL_SKIPS_AVX512 or is_thin)) or matmul_dtype(x) != torch.float32 or under_torch_func():
        return None
    from support.cpu_matmul import faster_matmul

    return faster_matmul(x, weight, is_thin, bool(_MKL_SKIPS_AVX512))


# RMSNorm


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps), computed in float32 or wider."""
    wide = upcast(x)
    if not x.is_cpu or torch.compiler.is_compiling() or under_torch_func():
        return F.rms_norm(wide, weight.shape, upcast(weight), eps).to(x.dtype)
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
    x: Tensor, head: Tensor, targets: Tensor, softmax: Softmax, is_summed: bool
) -> tuple[Tensor, Tensor | None]:
    """The losses (L, N) of the logits x @ head.T, of which only a chunk exists at a time. x is (L, N, C).

    Without gradient, also whether each target has the largest of the last logits (N,). `is_summed` promises that all
    the losses will get the same weight.
    """
    states, ids, shape = x.flatten(0, 1), targets.expand(x.shape[:2]).flatten(), x.shape[:2]
    if not torch.is_grad_enabled():
        losses, hits = zip(*(_losses_and_hits(*chunk, head) for chunk in _chunks(states, ids, head)), strict=True)
        return torch.cat(losses).view(shape), torch.cat(hits).view(shape)[-1]
    if is_summed:
        return _SummedLosses.apply(states, head, ids, softmax).view(shape), None
    if len(head) <= _WIDE_LOGITS * x.size(-1):
        return _losses(states, ids, head).view(shape), None
    # Logits that are far wider than x are not kept, but computed again for the gradient
    parts = [checkpoint(_losses, *chunk, head, use_reentrant=False) for chunk in _chunks(states, ids, head)]
    return torch.cat(parts).view(shape), None


def rows_a_chunk(vocab_size: int, device_type: str) -> int:
    return max(_LOGITS_A_CHUNK.get(device_type, 2**25) // vocab_size, 1)


def _chunks(x: Tensor, targets: Tensor, head: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = rows_a_chunk(len(head), head.device.type)
    return zip(x.split(rows), targets.split(rows), strict=True)


def _losses_and_hits(x: Tensor, targets: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    logits = upcast(matmul(x, head))
    return F.cross_entropy(logits, targets, reduction="none"), logits.max(-1).indices == targets


def _losses(x: Tensor, targets: Tensor, head: Tensor) -> Tensor:
    return F.cross_entropy(upcast(matmul(x.to(head.dtype), head)), targets, reduction="none")


def _with_head_gradient(dw: Tensor | None, d_logits: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """dw + d_logits.T @ x, summed in `dtype`. It keeps the layout that its matmul gives, as transposing is slow."""
    if _faster_matmul(x.T, d_logits.T):
        part = matmul(x.T, d_logits.T).T  # this way round, x gets copied, and not the logits
    elif dw is not None and dw.dtype == x.dtype:
        return dw.addmm_(d_logits.T, x)
    else:
        part = d_logits.T @ x
    return part.to(dtype) if dw is None else dw.add_(part)


class _SummedLosses(torch.autograd.Function):
    """The gradients of the losses' sum are taken in the forward pass, while each chunk's logits are still there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
        V, dtype = len(head), matmul_dtype(head)
        padded = head.to(dtype)
        if x.is_cuda and V % 64:  # for tensor cores. F.pad would copy the head even to add no rows
            padded = F.pad(padded, (0, 0, 0, -V % 64))
        losses, dx, dw = [], [], None
        for chunk, ids in _chunks(x.to(dtype), targets, head):
            part, d_logits = softmax(matmul(chunk, padded), ids, V)
            losses.append(part)
            dx.append(matmul(d_logits, padded.T))
            if ctx.needs_input_grad[1]:
                dw = _with_head_gradient(dw, d_logits, chunk, head.dtype)
            del d_logits  # before the next chunk's are made
        ctx.save_for_backward(torch.cat(dx).to(x.dtype), None if dw is None else dw[:V])
        return torch.cat(losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        dx, dw = ctx.saved_tensors
        weight = upstream[:1].sum()  # of every loss; 0 if there is none
        return dx * weight, None if dw is None else dw * weight, None, None


# Indexing


def to_device(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """torch.tensor(numbers, device=device), without waiting for a GPU. Equal integers need no copy at all."""
    if len(numbers) and all(isinstance(n, int) and n == numbers[0] for n in numbers):
        return torch.full((len(numbers),), numbers[0], device=device)
    return torch.tensor(numbers).to(device, non_blocking=device.type == "cuda")
