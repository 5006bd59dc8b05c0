"""The two cases in which MKL, to which torch leaves float32 matmuls on a CPU, is slow."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MKL_THREADS_A_ROW = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get(
    "cpu_name", ""
)
_SMALL_MATRIX = 2**12  # weights
_LARGE_MATMUL = 2**22  # multiplications
_THREADED_FROM = 2**16  # weights; one thread reads fewer in the time that a second one takes to start


def faster_matmul(
    x: Tensor, weight: Tensor, is_thin: bool, skips_avx512: bool
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """In those cases, a function that gives x @ weight.T. A thin x has few rows, and needs no gradient."""
    if weight.numel() < _SMALL_MATRIX or not x.dtype == weight.dtype == torch.float32:
        return None
    if torch.compiler.is_compiling():  # a test of the number of rows would compile each block twice
        return _matmul_by_onednn if skips_avx512 else None
    rows = x.numel() // x.size(-1)
    if rows == 1 and _MKL_THREADS_A_ROW:
        return None
    if skips_avx512 and rows >= 8 and rows * weight.numel() >= _LARGE_MATMUL:
        return _matmul_by_onednn
    is_worth_sharing = is_thin and weight.numel() >= _THREADED_FROM and weight.is_contiguous()
    return _matmul_on_all_threads if is_worth_sharing and torch.get_num_threads() > 1 else None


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


ONEDNN_MM = as_operator(_onednn_mm, lambda a, b: (a.size(0), b.size(0)))


def _matmul_by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    return _OneDNNMatmul.apply(x.reshape(-1, x.size(-1)), weight).view(*x.shape[:-1], len(weight))


class _OneDNNMatmul(torch.autograd.Function):
    """a @ b.T, twice as fast where MKL does not use AVX-512. The backward pass is two more of the same."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return ONEDNN_MM(a, b)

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
    out = torch.bmm(rows.expand(threads, -1, -1), parts.mT).transpose(0, 1).reshape(*x.shape[:-1], n_out - rest)
    return torch.cat([out, F.linear(x, weight[-rest:])], dim=-1) if rest else out
