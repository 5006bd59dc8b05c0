"""The matmuls of routed experts, on tokens that are sorted by their expert."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from support.cpu_matmul import as_operator
from support.kernels import matmul_dtype, under_torch_func


def routed_swiglu(x: Tensor, chosen: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """out[n, j] = down[e] (silu(gate[e] x[n]) * up[e] x[n]) with e = chosen[n, j]. From (N, C) to (N, k, C)."""
    k, ids, dtype = chosen.size(1), chosen.flatten(), matmul_dtype(x)
    order = ids.argsort(stable=True)
    unsort = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    counts = (ids == torch.arange(len(gate), device=x.device)[:, None]).sum(1)  # bincount would wait for a GPU
    aligned = all(n % 8 == 0 for n in up.shape[1:])  # grouped_mm needs bfloat16 and 16-byte strides
    by_expert = _matmul_by_expert(counts, dtype == torch.bfloat16 and aligned and _has_grouped_mm(x.device))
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
    if grouped and not under_torch_func():
        ends = counts.expand(len(counts), -1).tril().sum(1, dtype=torch.int32)  # a cumsum that the compiler can fuse
        return lambda rows, matrices: F.grouped_mm(rows, _ZeroGradientIfIdle.apply(matrices, counts), offs=ends)
    counts = counts.cpu()  # the one wait for the device in a block; the backward pass has none
    has_no_counts = torch.compiler.is_compiling() or isinstance(counts, FakeTensor)  # the memory estimate's are fake
    sliced_mm = _SlicedMatmul.apply if has_no_counts else _sliced_mm
    return lambda rows, matrices: sliced_mm(rows, matrices, counts)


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


def _sliced_mm(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([part @ matrix for part, matrix in zip(rows.split(counts.tolist()), matrices, strict=True)])


def _sliced_outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    sizes = counts.tolist()
    return torch.stack([a.T @ b for a, b in zip(left.split(sizes), right.split(sizes), strict=True)])


# As operators, so that slices of changing sizes don't break the compiler's graph
SLICED_MM = as_operator(_sliced_mm, lambda rows, matrices, counts: (rows.size(0), matrices.size(2)))
SLICED_OUTER = as_operator(_sliced_outer, lambda left, right, counts: (counts.size(0), left.size(1), right.size(1)))


class _SlicedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrices, counts)
        return SLICED_MM(rows, matrices, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, matrices, counts = ctx.saved_tensors
        d_matrices = SLICED_OUTER(grad, rows, counts).mT if ctx.needs_input_grad[1] else None
        return SLICED_MM(grad, matrices.mT, counts), d_matrices, None
