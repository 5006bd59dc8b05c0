"""Checking a model's own `flops` against torch's count, since every budget in FLOPs rests on it."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from extras.memory import without_data
from model import Attention, Batch, LanguageModel
from support.budget import cost_counter
from support.cpu_matmul import ONEDNN_MM
from support.data.sequences import Draw, Windows
from support.errors import note
from support.expert_kernels import SLICED_MM, SLICED_OUTER
from support.hardware import World

_TOLERANCE = 0.15
_DEEPEST = 16  # loops; counting more would only take longer


def warn_if_flops_are_off(model: LanguageModel, length: int) -> None:
    """On one training sequence of this length."""
    depth = min(model.config.n_loops, _DEEPEST)
    try:
        claimed, counted = claimed_and_counted(model, length, depth)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        note(f"the model's flops were not checked, since it does not run on tensors without data ({cause})")
        return
    if abs(claimed / counted - 1) > _TOLERANCE:
        note(
            f"warning: by {type(model).__name__}.flops, training on one sequence at depth {depth} takes {claimed:.3g} "
            f"FLOPs, but torch's FlopCounterMode counts {counted:.3g}. Budgets and comparisons in FLOPs are off by as "
            "much; correct that method"
        )


def claimed_and_counted(model: LanguageModel, length: int, depth: int) -> tuple[float, float]:
    """Of a forward and backward pass, on tensors that have shapes but no data.

    The fast forms of windows, of boards and of the loss do some work twice. So here every key is seen, and the head
    runs on one target, and gets our own count for the others.
    """
    unknown_to_torch = {
        ONEDNN_MM.overloadpacket: lambda x, weight, *_, **__: 2 * x.numel() * weight[0],
        SLICED_MM.overloadpacket: lambda rows, matrices, *_, **__: 2 * rows.numel() * matrices[2],
        SLICED_OUTER.overloadpacket: lambda left, right, *_, **__: 2 * left.numel() * right[1],
    }
    # torch does not count its own fused attention on a CPU
    with torch.random.fork_rng(devices=[]), FakeTensorMode(allow_non_fake_inputs=True), sdpa_kernel(SDPBackend.MATH):
        model = without_data(model, World(torch.device("cpu"), torch.float32)).train()
        model.config.attend_to = ()
        for module in model.modules():
            if isinstance(module, Attention):
                module.window = module.reach = 0
        tokens, first = torch.zeros(1, length, dtype=torch.long), torch.zeros(1, dtype=torch.long)
        with FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter:
            model(Batch(tokens, first, [depth], scored=first)).objective.loss.backward()
    whole = cost_counter(model)([Draw(Windows(range(length + 1), length, ragged=False), 0, depth)]).flops
    below_head = length * model.flops(length, depth, True)
    return whole, counter.get_total_flops() + (whole - below_head) * (1 - 1 / length)
