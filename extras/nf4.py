"""4-bit NormalFloat weights with double quantisation (QLoRA, arXiv 2305.14314), in plain torch.

A block of 64 weights is 64 four-bit codes and a scale. The scales, less their mean, are 8-bit codes in blocks of 256.
That is 4 + 8 / 64 + 32 / (64 * 256) = 4.127 bits per weight.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support.kernels import matmul_dtype


def _nf4_levels() -> Tensor:
    """Evenly spaced quantiles of a normal distribution: seven below zero, zero, and eight above, within [-1, 1]."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, n, dtype=torch.float64)) for n in (8, 9))
    return (torch.cat([-below.flip(0), above[1:]]) / above[-1]).float()


def _scale_levels() -> Tensor:
    """The 8-bit dynamic type (arXiv 2110.02861): seven decades, each with twice the levels of the one below."""
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    positive = torch.cat([10.0 ** (decade - 6) * ((e[:-1] + e[1:]) / 2) for decade, e in enumerate(edges)])
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])


def _encode(values: Tensor, levels: Tensor, block: int) -> tuple[Tensor, Tensor]:
    blocks = F.pad(values.flatten().float(), (0, -values.numel() % block)).view(-1, block)
    scales = blocks.abs().amax(1)
    scaled = blocks * scales.clamp(min=1e-30).reciprocal()[:, None]
    return torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8), scales


class _FrozenProduct(torch.autograd.Function):
    """x @ weight.T, which dequantises again in the backward pass instead of keeping the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "NF4Linear") -> Tensor:
        ctx.layer = layer
        return F.linear(x, layer.dequantize().to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad @ ctx.layer.dequantize().to(grad.dtype), None


class NF4Linear(nn.Linear):
    """A frozen linear layer. It has a `weight` only until `quantize` is called."""

    is_4bit = True

    def quantize(self, weight: Tensor) -> None:
        levels, self.scale_levels = _nf4_levels().to(weight.device), _scale_levels().to(weight.device)
        codes, scales = _encode(weight, levels, 64)
        self.codes = codes[:, ::2] << 4 | codes[:, 1::2]  # (blocks, 32)
        self.pairs = torch.cartesian_prod(levels, levels)  # (256, 2): the two weights of each byte
        self.mean_scale = scales.mean()
        self.scale_codes, self.scale_scales = _encode(scales - self.mean_scale, self.scale_levels, 256)
        del self.weight

    def dequantize(self) -> Tensor:
        scales = self.scale_levels[self.scale_codes.int()] * self.scale_scales[:, None] + self.mean_scale
        blocks = F.embedding(self.codes.int(), self.pairs).flatten(1).mul_(scales.flatten()[: len(self.codes), None])
        return blocks.flatten()[: self.out_features * self.in_features].view(self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler would keep the dequantised weight after all, unless told
            return checkpoint(lambda x: F.linear(x, self.dequantize().to(x.dtype), self.bias), x, use_reentrant=False)
        out = _FrozenProduct.apply(x.to(matmul_dtype(x)), self)
        return out if self.bias is None else out + self.bias.to(out.dtype)


def round_trip(weight: Tensor) -> Tensor:
    """A matrix as 4-bit training saw it."""
    layer = NF4Linear(weight.size(1), weight.size(0), bias=False, device="meta")
    layer.quantize(weight)
    return layer.dequantize()
