"""Tensors that FSDP may have sharded."""

from typing import Any

from torch import Tensor


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor that FSDP may have sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gathered(tensor: Any) -> Tensor:
    """All of such a tensor. Every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def placed_like(whole: Tensor, model_tensor: Any) -> Tensor:
    """A whole tensor on the device of another, and sharded as that is."""
    if not hasattr(model_tensor, "placements"):
        return whole.to(model_tensor.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, model_tensor.device_mesh, model_tensor.placements, src_data_rank=None)
