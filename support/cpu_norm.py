"""RMSNorm on a CPU, where torch has no fused one. It equals the plain form, and is tested against that."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor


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
