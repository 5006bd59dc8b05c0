"""parallel=fsdp: each rank holds a part of the weights and of the optimizer's state."""

import warnings
from functools import partial

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from model import LanguageModel
from support.hardware import World
from support.placing import Weights, place


def place_sharded(model: LanguageModel, weights: Weights, world: World) -> None:
    """Each block is sharded as soon as it is loaded, so no device ever holds the whole model."""
    warnings.filterwarnings("ignore", "FSDP2-wrapped .* returned a view")  # values, which are never written to
    mesh = dist.init_device_mesh(world.device.type, (world.size,))
    place(model, weights, world, model.shardable(), partial(fully_shard, mesh=mesh))
