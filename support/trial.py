"""Trying a model of one's own on a few tokens, with random weights: does it see ahead, and what FLOPs does it take?"""

import copy
import functools
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from support.aliases import Model
from support.batch import Batch
from support.cpu_matmul import ONEDNN_MM
from support.errors import UserError, note

_SHORT = 8  # tokens


def copied(model: Model, tensor_for: Callable[[str, Tensor], Tensor]) -> Model:
    """On a CPU, with other parameters and buffers. 4-bit layers act as frozen ones."""
    tensors = {id(t): t.cpu() for part in model.modules() for t in vars(part).values() if isinstance(t, Tensor)}
    tensors |= {id(t): tensor_for(name, t) for name, t in [*model.named_parameters(), *model.named_buffers()]}
    other = copy.deepcopy(model, tensors)
    for part in other.modules():
        if hasattr(part, "is_4bit"):
            part.__class__ = nn.Linear
    return other


def with_random_weights(model: Model) -> Model:
    """New weights are often zero, which would hide a leak. Those of one shape are one tensor, so any model fits."""
    generator, new_model = torch.Generator().manual_seed(0), functools.cache(lambda: type(model)(model.config))

    @functools.cache
    def weight(shape: torch.Size, requires_grad: bool) -> Tensor:
        noise = torch.randn(shape, generator=generator)
        return nn.Parameter(noise / shape[-1] ** 0.5 if len(shape) > 1 else 1 + noise / 4, requires_grad)

    def tensor_for(name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return weight(tensor.shape, tensor.requires_grad)
        return new_model().get_buffer(name) if tensor.is_meta else tensor.to("cpu", copy=True)

    with torch.random.fork_rng(devices=[]):
        return copied(model, tensor_for)


class _Decisions(TorchFunctionMode, list[Tensor]):
    """The numbers that are compared to give one bool, which is then a decision for the whole sequence."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **kwargs or {})
        if isinstance(out, Tensor) and out.dtype == torch.bool and out.numel() == 1:
            self.extend(each.flatten()[0] for each in args if isinstance(each, Tensor) and each.is_floating_point())
        return out


@torch.no_grad()
def refuse_seeing_ahead(model: Model) -> None:
    """If later tokens change, all that is said of the earlier ones must stay as it was."""
    trial, config = with_random_weights(model), model.config
    tokens = torch.arange(min(2 * _SHORT, config.seq_len))[None] % config.vocab_size  # (1, T)

    def said(tokens: Tensor, is_training: bool) -> Tensor:
        """(T, ...) the logits. With random weights is_done may never hold, so what it goes by is added to each."""
        with torch.random.fork_rng(devices=[]), _Decisions() as decisions:
            logits = trial.train(is_training).logits(tokens, config.n_loops)[0][0]
            can_end = decisions and trial.has_shared_loop() and trial.recurrence(*trial.embed(tokens), None).is_done
        return logits + sum(decisions if can_end else [])

    firsts = 1, tokens.size(1) // 2, tokens.size(1) - 1
    changed = [torch.cat([tokens[:, :first], (tokens[:, first:] + 1) % config.vocab_size], 1) for first in firsts]
    try:
        by_mode = [[said(each, is_training) for each in (tokens, *changed)] for is_training in (True, False)]
    except Exception as error:  # it may need a GPU. Any other fault shows again in the run, with its traceback
        return note(f"the model was not checked for seeing ahead, since on a CPU it raises {error!r:.200}")
    for outputs, (i, first) in itertools.product(by_mode, enumerate(firsts, start=1)):
        stays = outputs[0][:first].isclose(outputs[i][:first], atol=1e-4, equal_nan=True).all(1)
        if not stays.all():
            raise UserError(
                f"this model sees ahead: its output or depth at position {int(stays.byte().argmin())} depends on the "
                f"tokens from position {first} on, which are targets. If that is meant, pass --allow_peeking=True"
            )


@functools.lru_cache(1)  # the trainer asks again once the model is compiled or sharded, and can't be copied
def counted_flops(model: Model) -> Callable[[int, int, bool], float]:
    """As a model's `flops`, by torch's count. Longer sequences and deeper runs are extrapolated from three and two."""
    trial, config = with_random_weights(model), model.config
    unknown_to_torch = {ONEDNN_MM.overloadpacket: lambda x, weight, *_, **__: 2 * x.numel() * weight[0]}

    @functools.cache
    def of_a_sequence(length: int, depth: int, backward: bool) -> float:
        if depth > (deepest := max(config.backprop_loops or 0, 1) + 2):
            before, last = (of_a_sequence(length, n, backward) for n in (deepest - 1, deepest))
            return last + (depth - deepest) * (last - before)
        tokens = torch.zeros(1, length, dtype=torch.long)
        nothing = tokens[0, :0]  # is scored, so the head is left out
        batch = Batch(tokens, nothing, [depth], nothing, edit=lambda recurrence: recurrence._replace(is_done=None))
        counter = FlopCounterMode(display=False, custom_mapping=unknown_to_torch)  # nor does it know fused attention
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(backward), sdpa_kernel(SDPBackend.MATH), counter:
            if (loss := trial.train(backward)(batch).objective.loss).requires_grad:
                loss.backward()
        return counter.get_total_flops()

    @functools.cache
    def takes_any_length() -> bool:
        with suppress(Exception):  # as a model of boards, or one that works in chunks, does not
            return all(of_a_sequence(n * _SHORT, config.min_loops, False) >= 0 for n in (1, 2, 3))
        return False

    def flops(context: int, depth: int, backward: bool) -> float:
        if context <= 3 * _SHORT or not takes_any_length():
            return of_a_sequence(context, depth, backward) / context
        # A sequence of T tokens takes a + b T + c T keys
        one, two, three = (of_a_sequence(n * _SHORT, depth, backward) for n in (1, 2, 3))
        a, c = 3 * one - 3 * two + three, (one - 2 * two + three) / (2 * _SHORT**2)
        b = (one - a) / _SHORT - c * _SHORT
        return a / context + b + c * min(context, config.sliding_window or context)

    return flops
