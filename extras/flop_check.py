"""Checking a model's own `flops` against torch's count, since every budget in FLOPs rests on it."""

from model import Attention, LanguageModel
from support.archs import is_ours
from support.data.sequences import Data
from support.errors import note
from support.trial import counted_flops, with_random_weights

_TOLERANCE = 0.15


def warn_if_flops_are_off(model: LanguageModel, data: Data) -> None:
    """It is tried on random ids, which are no sentences to a model that reads words."""
    if is_ours(model) or not model.overrides("flops") or data.tokenizer.reads_words:
        return
    claimed, counted = claimed_and_counted(model, data.train.size(0)[0], model.config.n_loops)
    if abs(claimed / counted - 1) > _TOLERANCE:
        note(
            f"warning: by {type(model).__name__}.flops a token takes {claimed:.3g} FLOPs, but torch counts "
            f"{counted:.3g}. Budgets and comparisons in FLOPs are off by as much; correct that method, or remove it"
        )


def claimed_and_counted(model: LanguageModel, length: int, depth: int) -> tuple[float, float]:
    """With every key seen, since the fast forms of windows and of boards do some work twice."""
    model = with_random_weights(model)
    model.config.attend_to, model.config.sliding_window = (), 0
    for module in model.modules():
        if isinstance(module, Attention):
            module.window = module.reach = 0
    return model.flops(length, depth, True), counted_flops(model)(length, depth, True)
