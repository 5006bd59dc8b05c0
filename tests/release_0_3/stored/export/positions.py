"""Where the tokens of a batch stand, and which of them may attend to which."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .board import _shape
from .board_attention import _board_plan, _BoardPlan
from .cache import KVCache
from .model_config import require


class _Mask(NamedTuple):
    """Who may attend to whom. `matrix` is the definition, and kernels.attend has a fast path for each usual case."""

    window: int = 0  # a query sees this many last positions, its own included; 0: all that are not later
    cu_seqlens: Tensor | None = None  # int32: where each packed example starts, and then T. None sees another
    lengths: Tensor | None = None  # (B, 1) real positions at the end of each sequence; before them is padding
    causal: bool = True  # false: later positions are seen too, and a window reaches both ways
    board: _BoardPlan | None = None  # with attend_to, the cells that each head sees, in place of all the above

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

    # Releases 0.1 and 0.2 had one tensor, `bounds`, for either of the two. Users' models still read it and pass it on.

    @property
    def bounds(self) -> Any:
        if self.board or not self.causal:  # no tensor says that
            return self
        return self.lengths if self.cu_seqlens is None else self.cu_seqlens

    @staticmethod
    def of(bounds: "_Mask | Tensor | None") -> "_Mask":
        if not isinstance(bounds, Tensor):
            return _Mask() if bounds is None else bounds
        return _Mask(cu_seqlens=bounds) if bounds.ndim == 1 else _Mask(lengths=bounds)


class Positions:
    def __init__(self, cos: Tensor, sin: Tensor, bounds: _Mask | Tensor | None) -> None:
        self.cos = cos  # (T, D) of the rotary angles
        self.sin = sin  # (T, D), negated in the first half
        self.mask = _Mask.of(bounds)  # for `attend`
        self.padding: Tensor | None = None  # (B, T) the Batch's
        self.rotates = True  # false if all the angles are 0

    def real(self, x: Tensor) -> Tensor:
        """(B, T) which of the positions of x are not padding."""
        return x.new_ones(x.shape[:2], dtype=torch.bool) if self.padding is None else ~self.padding

    # In releases 0.1 and 0.2 this was a named tuple of (cos, sin, bounds), and it can still be used as one.

    @property
    def bounds(self) -> Tensor | None:
        return self.mask.bounds

    def __iter__(self) -> Iterator[Any]:
        return iter((self.cos, self.sin, self.bounds))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def _replace(self, **changes: Any) -> "Positions":
        fields: dict[str, Any] = {"cos": self.cos, "sin": self.sin, "bounds": self.mask}
        return type(self)(**fields | changes)


def _position_ids(tokens: Tensor, cache: KVCache | None, cu_seqlens: Tensor | None) -> Tensor:
    """(T,), or (B, T) if the cache's sequences differ in length."""
    index = torch.arange(tokens.size(1), device=tokens.device)
    if cu_seqlens is not None:
        index = index - cu_seqlens[torch.searchsorted(cu_seqlens, index, right=True) - 1]
    return index if cache is None else index + cache.length


def _mask_for(config: Any, tokens: Tensor, cache: KVCache | None, mask: _Mask, padding: Tensor | None) -> _Mask:
    """`mask`, with all that the config and the cache add to it."""
    if cache is not None and isinstance(cache.length, Tensor):
        mask = mask._replace(lengths=cache.length)
    if config.causal and not config.grid:
        return mask
    require(cache is None, "a model with causal=False or a grid reads its whole input at once, and can't generate")
    require(padding is None, "with causal=False or a grid, the sequences of a batch must be equally long")
    if config.grid:
        cells = math.prod(_shape(config.grid))
        is_one_board = tokens.size(1) == cells and mask.cu_seqlens is None
        require(is_one_board, f"grid={config.grid} has {cells} cells, but got {tokens.size(1)} tokens")
    return mask._replace(causal=config.causal, board=_board_plan(config, tokens.device))


def _angles(index: Tensor, frequencies: Tensor, grid: str) -> Tensor:
    """(..., T, D / 2). On a board, the pairs of channels turn alternately by a cell's row and by its column."""
    if not grid:
        return index[..., None] * frequencies
    columns, pair = _shape(grid)[1], torch.arange(len(frequencies), device=index.device)
    return torch.where(pair % 2 == 0, index[:, None] // columns, index[:, None] % columns) * frequencies[pair // 2 * 2]


def _scaled_frequencies(frequencies: Tensor, config: Any) -> Tensor:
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


def _yarn_gain(yarn: dict[str, Any], strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(yarn["factor"], 1))


def _cos_and_sin(angles: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """YaRN also makes the rotated channels a little longer, which sharpens the attention."""
    if not ((yarn := config.rope_scaling) and _is_yarn(yarn)):
        return angles.cos(), angles.sin()
    rotated, everywhere = yarn.get("mscale"), yarn.get("mscale_all_dim")
    gain = _yarn_gain(yarn, rotated) / _yarn_gain(yarn, everywhere) if rotated and everywhere else _yarn_gain(yarn, 1)
    gain = yarn.get("attention_factor") or gain
    return gain * angles.cos(), gain * angles.sin()
