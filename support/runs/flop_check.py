"""Checking a model's own `flops` against torch's count, since every budget in FLOPs rests on it."""

import math
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from model import Batch, LanguageModel
from support import kernels
from support.errors import note
from support.hardware import World
from support.runs.memory import _without_data
from support.runs.plan import Cost

_TOLERANCE = 0.15
_DEEPEST = 16  # loops; counting more would only take longer


def _warn_if_flops_are_off(model: LanguageModel, length: int) -> None:
    """On one training sequence of this length, all of whose positions have a target."""
    depth = min(model.config.n_loops, _DEEPEST)
    try:
        counted = _counted_flops(model, length, depth)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        note(f"the model's flops were not checked, since it does not run on tensors without data ({cause})")
        return
    claimed = Cost(model).of_row((length, length), depth)
    if abs(claimed / counted - 1) > _TOLERANCE:
        note(
            f"warning: by {type(model).__name__}.flops, training on one sequence at depth {depth} takes {claimed:.3g} "
            f"FLOPs, but torch's FlopCounterMode counts {counted:.3g}. Budgets and comparisons in FLOPs are off by as "
            "much; correct that method"
        )


def _counted_flops(model: LanguageModel, length: int, depth: int) -> int:
    """Of a forward and backward pass, on tensors that have shapes but no data."""
    unknown_to_torch = {
        torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1],
        torch.ops.looplab.sliced_mm: lambda rows, matrices, *_, **__: 2 * rows.numel() * matrices[2],
        torch.ops.looplab.sliced_outer: lambda left, right, *_, **__: 2 * left.numel() * right[1],
    }
    with (
        torch.random.fork_rng(devices=[]),
        FakeTensorMode(allow_non_fake_inputs=True),
        sdpa_kernel(SDPBackend.MATH),  # torch does not count its own fused attention on a CPU
        mock.patch.object(kernels, "_attend", partial(_attend_within_window, keys_seen=model.config._keys_seen())),
        mock.patch.object(kernels, "_faster_matmul", lambda *_: None),
        mock.patch.object(kernels, "_WIDE_LOGITS", math.inf),  # `flops` leaves out what is computed twice
    ):
        model = _without_data(model, World(torch.device("cpu"), torch.float32)).train()
        tokens = torch.zeros(1, length, dtype=torch.long)
        with FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter:
            model(Batch(tokens, tokens.flatten(), depths=[depth]))["objective"].backward()
    return counter.get_total_flops()


def _attend_within_window(q: Tensor, k: Tensor, v: Tensor, mask: Any, keys_seen: float) -> Tensor:
    """Costs what `token_flops` counts for attention: every key of the context, or so many as a head may see."""
    keys = slice(mask.window or round(keys_seen) or None)
    return F.scaled_dot_product_attention(q, k[:, :, keys], v[:, :, keys], enable_gqa=True)
