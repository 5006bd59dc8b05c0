"""Where the tokens of a batch stand: their rotary angles, and which of them may attend to which."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import support_board as board
from .support_attention import Mask
from .support_board_attention import board_plan
from .support_cache import KVCache
from .support_errors import require

if TYPE_CHECKING:
    from .model import ModelConfig


@dataclass
class Positions:
    index: Tensor  # (T,), or (B, T) if the cache's sequences differ in length
    rotation: tuple[Tensor, Tensor] | None  # (T, D) each: cos, and sin negated in its first half; None: rope_theta=0
    mask: Mask  # for `attend`
    padding: Tensor | None  # (B, T) the Batch's

    def real(self, x: Tensor) -> Tensor:
        """(B, T) which of the positions of x are not padding."""
        return x.new_ones(x.shape[:2], dtype=torch.bool) if self.padding is None else ~self.padding


def positions_of(
    tokens: Tensor, config: ModelConfig, cache: KVCache | None, cu_seqlens: Tensor | None, padding: Tensor | None
) -> Positions:
    """They restart in each packed example, and follow those in the cache, which is told of the new ones."""
    index, lengths = torch.arange(tokens.size(1), device=tokens.device), None
    if cu_seqlens is not None:
        index = index - cu_seqlens[torch.searchsorted(cu_seqlens, index, right=True) - 1]
    if cache is not None:
        index = index + cache.length
        cache.advance(tokens, config.kv_slots)
        lengths = cache.length if isinstance(cache.length, Tensor) else None
    if not config.can_decode():
        require(cache is None, "a model with causal=False or a grid reads its whole input at once, and can't generate")
        require(padding is None, "with causal=False or a grid, the sequences of a batch must be equally long")
    if config.grid:
        is_one_board = len(index) == board.cells(config.grid) and cu_seqlens is None
        require(is_one_board, f"grid={config.grid} has {board.cells(config.grid)} cells, but got {len(index)} tokens")
    mask = Mask(0, cu_seqlens, lengths, config.causal, board_plan(config, tokens.device))
    return Positions(index, _rotation(index, config) if config.rope_theta else None, mask, padding)


def _rotation(index: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    D = config.head_dim
    frequencies = 1 / config.rope_theta ** (torch.arange(0, D, 2, device=index.device).float() / D)  # (D / 2,)
    frequencies = _scaled_frequencies(frequencies, config)
    steps = index[..., None]
    if config.grid:  # the pairs of channels turn alternately by a cell's row and by its column
        columns, pair = board.shape(config.grid)[1], torch.arange(D // 2, device=index.device)
        steps, frequencies = torch.where(pair % 2 == 0, steps // columns, steps % columns), frequencies[pair // 2 * 2]
    angles = steps * frequencies
    angles = torch.cat([-angles, angles], dim=-1)  # (T, D)
    return _cos_and_sin(angles[:, None] if index.ndim == 2 else angles, config)


# How some pretrained models stretch their context


def _scaled_frequencies(frequencies: Tensor, config: ModelConfig) -> Tensor:
    """For a longer context: divide the low frequencies by `factor`, keep the high ones, and blend in between."""
    if not (scaling := config.rope_scaling):
        return frequencies
    context = scaling["original_max_position_embeddings"]
    if not _is_yarn(scaling):  # Llama 3 blends by the number of turns
        turns = context * frequencies / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return torch.lerp(frequencies / scaling["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1))

    # YaRN (arXiv 2309.00071) blends by the number of the channel pair
    D, pair = config.head_dim, torch.arange(len(frequencies), device=frequencies.device)
    betas = scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1
    fast, slow = (D / 2 * math.log(context / (2 * math.pi * beta), config.rope_theta) for beta in betas)
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), D - 1)
    blend = ((pair - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / scaling["factor"], blend)


def _is_yarn(scaling: dict[str, Any]) -> bool:
    return "low_freq_factor" not in scaling


def yarn_gain(yarn: dict[str, Any], strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(yarn["factor"], 1))


def _cos_and_sin(angles: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """YaRN also makes the rotated channels a little longer, which sharpens the attention."""
    if not ((yarn := config.rope_scaling) and _is_yarn(yarn)):
        return angles.cos(), angles.sin()
    rotated, everywhere = yarn.get("mscale"), yarn.get("mscale_all_dim")
    gain = yarn_gain(yarn, rotated) / yarn_gain(yarn, everywhere) if rotated and everywhere else yarn_gain(yarn, 1)
    gain = yarn.get("attention_factor") or gain
    return gain * angles.cos(), gain * angles.sin()
