"""The compiler's settings. The calls of torch.compile are in train.py."""

import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config as dynamo
from torch._functorch import config as autograd
from torch._inductor import config as inductor
from torch.utils._pytree import tree_leaves


def is_possible() -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    is_too_old = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 7  # for Triton
    return sys.platform == "linux" and headers and bool(shutil.which("g++")) and not is_too_old


def configure() -> None:
    dynamo.recompile_limit = 64  # counted over all kinds of block, since they share one function
    dynamo.optimize_ddp = False  # the graphs are small already, so the all-reduce overlaps as it is

    # We call backward() outside autocast. By default the compiler assumes that we don't, and so would give a float32
    # matmul, such as the router's, a 16-bit backward pass.
    autograd.backward_pass_autocast = "off"

    # On a GPU, this fusion of large reductions can leave the gradient of a norm's gain unwritten, with no error
    # (pytorch/pytorch#193061, still open in torch 2.14).
    inductor.triton.mix_order_reduction = False


def with_dynamic_batch(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Tells the compiler that the batch size will vary, or the first size would get graphs of its own."""

    def call(*args: Any, **options: Any) -> Any:
        for tensor in tree_leaves((args, options)):
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*args, **options)

    return call
