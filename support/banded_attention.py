"""Causal attention under a sliding window, at a cost of T * 2 window, and not T * T."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend_banded(q: Tensor, k: Tensor, v: Tensor, window: int, mask: Tensor) -> Tensor:
    """The sequence is cut into pieces of one window. `mask` says what each sees of the one before it, and of itself."""
    B, T = q.size(0), q.size(2)
    q0, k0, v0 = (t[:, :, :window] for t in (q, k, v))
    first = F.scaled_dot_product_attention(q0, k0, v0, is_causal=True, enable_gqa=True)
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)).transpose(1, 2) for t in (q, k, v))
    k, v = (torch.cat([t[:, :-1], t[:, 1:]], dim=3).flatten(0, 1) for t in (k, v))  # (B * pieces, H, 2 window, D)
    rest = F.scaled_dot_product_attention(q[:, 1:].flatten(0, 1), k, v, mask, enable_gqa=True)
    return torch.cat([first, rest.unflatten(0, (B, -1)).transpose(1, 2).flatten(2, 3)], dim=2)[:, :, :T]
