"""Attention under each mask that a model may need. `Mask.matrix` is the definition, and the rest are fast forms."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from .support_board_attention import BoardPlan, attend_on_board
from .support_kernels import SIXTEEN_BITS, under_torch_func

_SHORT_EXAMPLE = 64  # positions; up to here, starting an example's attention takes longer than doing it
_FEW_QUERIES = 32
_BANDED_FROM = 128  # positions; in a shorter sequence, the full square under a mask is cheaper than the band's copies


class Mask(NamedTuple):
    """Who may attend to whom."""

    window: int = 0  # a query sees this many last positions, its own included; 0: all that are not later
    cu_seqlens: Tensor | None = None  # int32: where each packed example starts, and then T. None sees another
    lengths: Tensor | None = None  # (B, 1) real positions at the end of each sequence; before them is padding
    causal: bool = True  # false: later positions are seen too, and a window reaches both ways
    board: BoardPlan | None = None  # with attend_to, the cells that each head sees, in place of all the above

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
            return _attend(q, k, v, mask)
    if q.is_cpu and q.dtype in SIXTEEN_BITS and torch.is_grad_enabled():  # its 16-bit backward is 5 times slower
        with torch.autocast("cpu", enabled=False):
            return _attend(q.float(), k.float(), v.float(), mask).to(q.dtype)
    return _attend(q, k, v, mask)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    B, H, T, D = q.shape
    S, window = k.size(2), mask.window
    if mask.board:
        return attend_on_board(q, k, v, mask.board)
    if not mask.causal:
        is_unmasked = not window and mask.cu_seqlens is None
        k, v = (t.repeat_interleave(H // t.size(1), dim=1) if t.is_cuda else t for t in (k, v))
        visible = None if is_unmasked else mask.matrix(T, S, q.device)
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    flash = q.is_cuda and q.dtype == torch.bfloat16 and D % 8 == 0 and D <= 256
    if mask.cu_seqlens is not None:
        return (_attend_varlen if flash else _attend_each)(q, k, v, window, mask.cu_seqlens)
    if T == 1:  # decoding: there is no future to hide, and the heads of a group become the rows of one matmul
        first = max(S - window, 0) if window else 0
        rows = q.reshape(B, k.size(1), H // k.size(1), -1)
        real = None if mask.lengths is None else mask.unpadded(S - first)
        return F.scaled_dot_product_attention(rows, k[:, :, first:], v[:, :, first:], real).reshape(B, H, 1, -1)
    is_square = T == S and mask.lengths is None
    is_triangle = is_square and not 0 < window < S
    if q.is_cuda and not (flash and is_triangle):  # of CUDA's fused kernels, only flash takes grouped heads
        k, v = (t.repeat_interleave(H // t.size(1), dim=1) for t in (k, v))
    if is_triangle:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    if is_square and max(2 * window, _BANDED_FROM) < S:
        return _attend_banded(q, k, v, window)
    is_decoding = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    are_drafts = is_decoding and T <= _FEW_QUERIES and mask.lengths is None
    visible = _additive_mask(window, T, S, q.dtype, q.device) if are_drafts else mask.matrix(T, S, q.device)
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


@lru_cache(maxsize=4)
def _additive_mask(window: int, T: int, S: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once for all the blocks and loops of a pass, since for a few queries that takes as long as attending."""
    return Mask(window).matrix(T, S, device).to(dtype).log()


def _attend_banded(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Cut the sequence into pieces of one window. Each sees itself and the one before, so the cost is T * 2 window."""
    B, T = q.size(0), q.size(2)
    first = _attend(q[:, :, :window], k[:, :, :window], v[:, :, :window], Mask())
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)).transpose(1, 2) for t in (q, k, v))
    k, v = (torch.cat([t[:, :-1], t[:, 1:]], dim=3).flatten(0, 1) for t in (k, v))  # (B * pieces, H, 2 window, D)
    mask = Mask(window).matrix(window, 2 * window, q.device)
    rest = F.scaled_dot_product_attention(q[:, 1:].flatten(0, 1), k, v, mask, enable_gqa=True)
    return torch.cat([first, rest.unflatten(0, (B, -1)).transpose(1, 2).flatten(2, 3)], dim=2)[:, :, :T]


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
    return torch.cat([_attend(q, k, v, Mask(window)) for q, k, v in examples], dim=2)


def _attend_side_by_side(q: Tensor, k: Tensor, v: Tensor, window: int, cu_seqlens: Tensor, longest: int) -> Tensor:
    """Many short examples, as the sequences of one batch. Each is padded with what follows it, which it never sees."""
    index = cu_seqlens[:-1, None] + torch.arange(longest, device=q.device)  # (examples, longest)
    real = (index < cu_seqlens[1:, None]).flatten().nonzero()[:, 0]
    index = index.clamp(max=q.size(2) - 1).flatten()
    q, k, v = (t[0].transpose(0, 1).index_select(0, index).unflatten(0, (-1, longest)) for t in (q, k, v))
    out = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), Mask(window))  # (examples, H, longest, D)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, real).transpose(0, 1)[None]
