"""Attention within each of the examples that are packed into one sequence. It equals attention under their mask."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from support.attention import Mask, attend, has_flash

_SHORT_EXAMPLE = 64  # positions; up to here, starting an example's attention takes longer than doing it


def attend_packed(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    assert mask.cu_seqlens is not None
    return (_attend_varlen if has_flash(q) else _attend_each)(q, k, v, mask.window, mask.cu_seqlens)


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
    return torch.cat([attend(q, k, v, window) for q, k, v in examples], dim=2)


def _attend_side_by_side(q: Tensor, k: Tensor, v: Tensor, window: int, cu_seqlens: Tensor, longest: int) -> Tensor:
    """Many short examples, as the sequences of one batch. Each is padded with what follows it, which it never sees."""
    index = cu_seqlens[:-1, None] + torch.arange(longest, device=q.device)  # (examples, longest)
    real = (index < cu_seqlens[1:, None]).flatten().nonzero()[:, 0]
    index = index.clamp(max=q.size(2) - 1).flatten()
    q, k, v = (t[0].transpose(0, 1).index_select(0, index).unflatten(0, (-1, longest)) for t in (q, k, v))
    out = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), window)  # (examples, H, longest, D)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, real).transpose(0, 1)[None]
