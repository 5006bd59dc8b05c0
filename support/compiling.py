"""The compiler's settings, and what is worth compiling. The calls of torch.compile are in train.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from model import LanguageModel
from ultron import Ultron

_MOST_BLOCKS = 8  # in one call. Compile time grows with the core, and what the call saves on each block does not


def configure() -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    dynamo.recompile_limit = 64  # counted over all kinds of block, since they share one function
    dynamo.optimize_ddp = False  # the graphs are small already, so the all-reduce overlaps as it is

    # We call backward() outside autocast. By default the compiler assumes that we don't, and so would give a float32
    # matmul, such as the router's, a 16-bit backward pass.
    autograd.backward_pass_autocast = "off"

    # On a GPU, this fusion of large reductions can leave the gradient of a norm's gain unwritten, with no error
    # (pytorch/pytorch#193061, still open in torch 2.14).
    inductor.triton.mix_order_reduction = False


def suits_one_call(model: LanguageModel) -> bool:
    """Whether to compile the loop's step as a whole: it must be small, and have the same shapes in every loop."""
    is_small = isinstance(model, Ultron) and len(model.core) <= _MOST_BLOCKS
    return is_small and model.has_one_depth() and model.config.loop_loss == "last"


def with_dynamic_batch(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Tells the compiler that the batch size will vary, or the first size would get graphs of its own."""

    def call(*args: Any) -> Any:
        for tensor in tree_leaves(args):
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*args)

    return call
