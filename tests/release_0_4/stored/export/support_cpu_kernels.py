"""Tricks that matter only on a CPU. Like those of kernels.py, each equals a plain form and is tested against it."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CPU = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
_MKL_SKIPS_AVX512 = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f") and torch.backends.mkldnn.is_available()
_MKL_THREADS_A_ROW = "Intel" in _CPU.get("cpu_name", "")
_SMALL_MATRIX = 2**12  # weights
_LARGE_MATMUL = 2**22  # multiplications
_FEW_ROWS = 32
_THREADED_FROM = 2**16  # weights; one thread reads fewer in the time that a second one takes to start


def faster_matmul(x: Tensor, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    """torch leaves float32 matmuls to MKL, which is slow in two cases. In those, a function that gives x @ weight.T."""
    if weight.numel() < _SMALL_MATRIX or not x.dtype == weight.dtype == torch.float32:
        return None
    if torch.compiler.is_compiling():  # a test of the number of rows would compile each block twice
        return _matmul_by_onednn if _MKL_SKIPS_AVX512 else None
    rows = x.numel() // x.size(-1)
    if rows == 1 and _MKL_THREADS_A_ROW:
        return None
    if _MKL_SKIPS_AVX512 and rows >= 8 and rows * weight.numel() >= _LARGE_MATMUL:
        return _matmul_by_onednn
    is_thin = rows <= _FEW_ROWS and weight.numel() >= _THREADED_FROM and weight.is_contiguous()
    return _matmul_on_all_threads if is_thin and torch.get_num_threads() > 1 and not torch.is_grad_enabled() else None


def as_operator(function: Callable[..., Tensor], shape: Callable[..., tuple[int, ...]]) -> Any:
    """The compiler calls an operator without looking inside. `shape` gives that of its result."""
    name = function.__name__.lstrip("_")
    if not hasattr(torch.ops.looplab, name):  # an exported model brings its own copy of this file
        torch.library.define(f"looplab::{name}", torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(f"looplab::{name}", "default", function)
        torch.library.register_fake(f"looplab::{name}", lambda a, *rest: a.new_empty(shape(a, *rest)))
    return getattr(torch.ops.looplab, name).default


def _onednn_mm(a: Tensor, b: Tensor) -> Tensor:
    dense = b if b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, dense, None, "none", [], "")


_ONEDNN_MM = as_operator(_onednn_mm, lambda a, b: (a.size(0), b.size(0)))


def _matmul_by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    return _OneDNNMatmul.apply(x.reshape(-1, x.size(-1)), weight).view(*x.shape[:-1], len(weight))


class _OneDNNMatmul(torch.autograd.Function):
    """a @ b.T, twice as fast where MKL does not use AVX-512. The backward pass is two more of the same."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _ONEDNN_MM(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (a, b), times, d_a, d_b = ctx.saved_tensors, _OneDNNMatmul.apply, None, None
        if ctx.needs_input_grad[0]:
            d_a = times(grad, b.T)
        if ctx.needs_input_grad[1]:  # the first factor gets copied, so let that be the smaller
            d_b = times(grad.T, a.T) if grad.size(1) <= a.size(1) else times(a.T, grad.T).T
        return d_a, d_b


def _matmul_on_all_threads(x: Tensor, weight: Tensor) -> Tensor:
    """With few rows, as in decoding, the time goes to reading the weight, which MKL may leave to one thread."""
    (n_out, n_in), threads = weight.shape, torch.get_num_threads()
    rows, rest = x.reshape(1, -1, n_in), n_out % threads
    parts = (weight[:-rest] if rest else weight).reshape(threads, -1, n_in)
    out = torch.bmm(rows.expand(threads, -1, -1), parts.mT).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return torch.cat([out, F.linear(x, weight[-rest:])], dim=-1) if rest else out


def rms_norm_on_cpu(x: Tensor, wide: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`wide` is x in float32 or float64."""
    if torch.is_grad_enabled():
        return _RMSNormOnCPU.apply(wide.contiguous(), weight.to(wide.dtype), eps).to(x.dtype)
    # When decoding, the time goes to launching operations, and each Python number in them is one more.
    norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    out = (x * torch.addcmul(_constant(eps), norm, norm, value=1 / x.size(-1)).rsqrt_()).mul_(weight)
    return out if out.dtype == x.dtype else out.to(x.dtype)


@cache
def _constant(value: float) -> Tensor:
    return torch.from_numpy(np.array(value))  # a real tensor, whatever mode torch is in


class _RMSNormOnCPU(torch.autograd.Function):
    """torch has no fused RMSNorm on the CPU. LayerNorm's fused backward, at a mean of 0, is off by only one term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        ctx.eps = eps
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True, so this must itself have a derivative
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + ctx.eps)
            normed, upstream = x * scale, grad * weight
            dx = scale * (upstream - normed * (upstream * normed).mean(-1, keepdim=True))
            return dx, (grad * normed).sum_to_size(weight.shape), None
        grad = grad.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        layer_norm_backward = torch.ops.aten.native_layer_norm_backward
        dx, dw, _ = layer_norm_backward(grad, x, weight.shape, 0 * scale, scale, weight, None, wanted)
        return dx.add_(scale * (grad @ weight)[..., None] / len(weight)), dw, None


def is_lone_token(model: nn.Module, running: Tensor) -> bool:
    """Whether one token is being decoded. Once it has stopped, a pass with a cache skips its other loops."""
    return not model.training and running.numel() == 1 and torch.is_inference_mode_enabled()


def halt_lone_token(halting: Any, h: Tensor, earlier_h: Tensor, running: Tensor, ponder: Any) -> Any:
    """ultron.py's halting on Python floats, since torch takes far longer to launch an operation than to do it."""
    if not running.item():
        return earlier_h, running, ponder
    vector, R = h.view(-1), ponder.R.item()
    rms = math.sqrt(vector.dot(vector).item() / vector.numel() + halting.eps)
    p = (1 + math.tanh((vector.dot(halting.w.to(h.dtype)).item() / rms + halting.b.item()) / 2)) / 2  # the sigmoid
    if 1 - R + p >= halting.threshold:
        return h, ~running, ponder._replace(loops=ponder.loops + 1)
    return h, running, ponder._replace(y=ponder.y.add(h, alpha=p), R=ponder.R - p, loops=ponder.loops + 1)
