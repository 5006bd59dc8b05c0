"""How some pretrained models stretch their context: Llama 3's way, and YaRN (arXiv 2309.00071)."""

import math
from typing import Any

import torch
from torch import Tensor


def scaled(frequencies: Tensor, scaling: dict[str, Any], theta: float) -> tuple[Tensor, float]:
    """Divide the low frequencies by `factor`, keep the high ones, and blend in between. Also a gain for cos and sin."""
    context, slowed = scaling["original_max_position_embeddings"], frequencies / scaling["factor"]
    if "low_freq_factor" in scaling:  # Llama 3 blends by the number of turns
        turns = context * frequencies / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return torch.lerp(slowed, frequencies, ((turns - low) / (high - low)).clamp(0, 1)), 1

    # YaRN blends by the number of the channel pair
    pairs = len(frequencies)
    betas = scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1
    fast, slow = (pairs * math.log(context / (2 * math.pi * beta), theta) for beta in betas)
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    blend = ((torch.arange(pairs, device=frequencies.device) - first) / (last - first or 1e-3)).clamp(0, 1)

    # It also makes the rotated channels a little longer, which sharpens the attention
    rotated, everywhere = scaling.get("mscale"), scaling.get("mscale_all_dim")
    gain = yarn_gain(scaling, 1)
    if rotated and everywhere:
        gain = yarn_gain(scaling, rotated) / yarn_gain(scaling, everywhere)
    return torch.lerp(frequencies, slowed, blend), scaling.get("attention_factor") or gain


def yarn_gain(yarn: dict[str, Any], strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(yarn["factor"], 1))
