"""Where the tokens of a batch stand: their rotary angles, and which of them may attend to which."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from support.aliases import Config
from support.attention import Mask
from support.cache import KVCache
from support.errors import require

Relation = Literal["row", "column", "box", "peers", "neighbours", "all"]  # between the cells of a board


@dataclass
class Positions:
    index: Tensor  # (T,), or (B, T) if the cache's sequences differ in length
    rotation: tuple[Tensor, Tensor] | None  # (T, D) each: cos, and sin negated in its first half; None: rope_theta=0
    mask: Mask  # for `attend`
    padding: Tensor | None  # (B, T) the Batch's
    tokens: Tensor  # (B, T) their ids

    def real(self, x: Tensor) -> Tensor:
        """(B, T) which of the positions of x are not padding."""
        return x.new_ones(x.shape[:2], dtype=torch.bool) if self.padding is None else ~self.padding


def positions_of(
    tokens: Tensor, config: Config, cache: KVCache | None, cu_seqlens: Tensor | None, padding: Tensor | None
) -> Positions:
    """They restart in each packed example, and follow those in the cache, which is told of the new ones."""
    if not config.can_decode():
        require(cache is None, "a model with causal=False or a grid reads its whole input at once, and can't generate")
        require(padding is None, "with causal=False or a grid, the sequences of a batch must be equally long")
    index, mask = torch.arange(tokens.size(1), device=tokens.device), Mask(causal=config.causal)
    if cu_seqlens is not None:
        from support.packed_attention import attend_packed

        index = index - cu_seqlens[torch.searchsorted(cu_seqlens, index, right=True) - 1]
        mask = mask._replace(cu_seqlens=cu_seqlens, kernel=attend_packed if config.causal else None)
    if cache is not None:
        index = index + cache.length
        cache.advance(tokens, config.kv_slots)
        mask = mask._replace(lengths=cache.length if isinstance(cache.length, Tensor) else None)
    if config.grid:
        from support.board_attention import on_board

        mask = on_board(mask, config, tokens)
    return Positions(index, _rotation(index, config) if config.rope_theta else None, mask, padding, tokens)


def _rotation(index: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    D, steps, gain = config.head_dim, index[..., None], 1.0
    frequencies = 1 / config.rope_theta ** (torch.arange(0, D, 2, device=index.device).float() / D)  # (D / 2,)
    if config.rope_scaling:
        from support.rope_scaling import scaled

        frequencies, gain = scaled(frequencies, config.rope_scaling, config.rope_theta)
    if config.grid:
        from support.board_attention import by_row_and_column

        steps, frequencies = by_row_and_column(steps, frequencies, config.grid)
    angles = steps * frequencies
    angles = torch.cat([-angles, angles], dim=-1)  # (T, D)
    angles = angles[:, None] if index.ndim == 2 else angles
    return gain * angles.cos(), gain * angles.sin()


def check_positions(config: Config) -> None:
    """Refuse the options on positions that don't go together, and give a grid its usual spelling."""
    if config.rope_theta or config.rope_scaling:
        config.at_least(1, "rope_theta")
    fits = config.seq_len <= (config.max_positions or config.seq_len)
    require(fits, f"seq_len={config.seq_len} is more than the model's {config.max_positions} positions")
    require(
        config.can_decode() or not config.kv_slots, "kv_slots is for decoding, which causal=False and grid rule out"
    )
    require(config.grid or not config.attend_to, "attend_to needs a board: give its size, as in grid=9x9")
    config.attend_to = tuple(config.attend_to)
    if config.grid:
        from support.board import checked_grid

        config.grid = checked_grid(config)


def reach(config: Config) -> float:
    """The keys that a head may see, on average; 0 if there is no limit."""
    if not config.attend_to:
        return config.sliding_window
    from support.board import cells_seen

    return cells_seen(config)
