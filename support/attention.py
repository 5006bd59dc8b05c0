"""Attention under each mask that a model may need. `Mask.matrix` is the definition, and the rest are fast forms."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.kernels import SIXTEEN_BITS, is_decoding, under_torch_func, upcast

_FEW_QUERIES = 32
_BANDED_FROM = 128  # positions; in a shorter sequence, the full square under a mask is cheaper than the band's copies


class Mask(NamedTuple):
    """Who may attend to whom."""

    window: int = 0  # a query sees this many last positions, its own included; 0: all that are not later
    cu_seqlens: Tensor | None = None  # int32: where each packed example starts, and then T. None sees another
    lengths: Tensor | None = None  # (B, 1) real positions at the end of each sequence; before them is padding
    causal: bool = True  # false: later positions are seen too, and a window reaches both ways
    board: Any = None  # with attend_to, the cells that each head sees, in place of all the above
    kernel: Callable[..., Tensor] | None = None  # of q, k, v and this mask: for boards, and for packed examples

    def matrix(self, T: int, S: int, device: torch.device) -> Tensor:
        """(T, S), or (B, 1, T, S): whether each of the last T of S positions sees each position."""
        keys = torch.arange(S, device=device)
        distance = keys[S - T :, None] - keys
        visible = (distance.abs() < (self.window or S)) & ((distance >= 0) | (not self.causal))
        if self.cu_seqlens is not None:
            example = torch.searchsorted(self.cu_seqlens, keys, right=True)
            visible = visible & (example[S - T :, None] == example)
        if self.lengths is not None:
            visible = visible & self.unpadded(S)
        return visible

    def unpadded(self, S: int) -> Tensor:
        """(B, 1, 1, S) which of the last S positions are real."""
        assert self.lengths is not None
        return (torch.arange(S, device=self.lengths.device) >= S - self.lengths)[:, None, None]


def attend(q: Tensor, k: Tensor, v: Tensor, window: int = 0, mask: Mask = Mask()) -> Tensor:
    """softmax(q k' / sqrt(D)) v, for the last T of S positions. `mask` is `pos.mask`, and `window` narrows it."""
    mask = Mask(window, *mask[1:])  # as `_replace`, which torch 2.11 compiles wrongly
    if under_torch_func():  # the fused kernels have one derivative, in reverse mode
        with sdpa_kernel(SDPBackend.MATH):
            return _attend_upcast(q, k, v, mask)  # under autocast, the plain form's derivative would mix dtypes
    if q.is_cpu and q.dtype in SIXTEEN_BITS and torch.is_grad_enabled():  # its 16-bit backward is 5 times slower
        return _attend_upcast(q, k, v, mask)
    return _attend(q, k, v, mask)


def _attend_upcast(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return _attend(upcast(q), upcast(k), upcast(v), mask).to(q.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    if mask.kernel:
        return mask.kernel(q, k, v, mask)
    (B, H, T, _), S, window = q.shape, k.size(2), mask.window
    if T == 1:  # decoding: there is no future to hide, and the heads of a group become the rows of one matmul
        first = max(S - window, 0) if window else 0
        rows = q.reshape(B, k.size(1), H // k.size(1), -1)
        real = None if mask.lengths is None else mask.unpadded(S - first)
        return F.scaled_dot_product_attention(rows, k[:, :, first:], v[:, :, first:], real).reshape(B, H, 1, -1)

    is_whole = mask.cu_seqlens is None and mask.lengths is None
    needs_no_matrix = is_whole and T == S and not 0 < window < S
    if q.is_cuda and not (needs_no_matrix and has_flash(q)):  # of CUDA's fused kernels, only flash takes grouped heads
        k, v = (t.repeat_interleave(H // t.size(1), dim=1) for t in (k, v))
    if needs_no_matrix:
        return F.scaled_dot_product_attention(q, k, v, is_causal=mask.causal, enable_gqa=True)
    if is_whole and mask.causal and T == S > max(2 * window, _BANDED_FROM):
        from support.banded_attention import attend_banded

        return attend_banded(q, k, v, window, Mask(window).matrix(window, 2 * window, q.device))
    are_drafts = is_decoding() and is_whole and mask.causal and T <= _FEW_QUERIES
    visible = _additive_mask(window, T, S, q.dtype, q.device) if are_drafts else mask.matrix(T, S, q.device)
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


def has_flash(q: Tensor) -> bool:
    return q.is_cuda and q.dtype == torch.bfloat16 and q.size(-1) % 8 == 0 and q.size(-1) <= 256


@lru_cache(maxsize=4)
def _additive_mask(window: int, T: int, S: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once for all the blocks and loops of a pass, since for a few queries that takes as long as attending."""
    return Mask(window).matrix(T, S, device).to(dtype).log()
