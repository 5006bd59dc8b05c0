"""A fault of torch on a Mac's GPU."""

import torch
from torch import Tensor

from support.errors import UserError

_LONGEST_SUM_ON_MPS = 2**15


def refuse_what_mps_gets_wrong(x: Tensor, weight: Tensor) -> None:
    """Before torch 2.14, a long sum in a matmul takes in memory beyond its operands (pytorch/pytorch#177116)."""
    n_out, n_in = weight.shape
    longest = n_in
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        longest = max(n_in, n_out, x.numel() // n_in)  # the backward pass sums over the outputs, and over the tokens
    if longest > _LONGEST_SUM_ON_MPS and torch.__version__ < "2.14":
        raise UserError(
            f"on MPS, torch {torch.__version__} gets a matmul wrong if its inner dimension is over "
            f"{_LONGEST_SUM_ON_MPS:,}, and the vocabulary or a micro-batch's tokens make one of {longest:,}. "
            "Install torch 2.14 or later, pass --device=cpu, or lower micro_batch if that is the cause"
        )
