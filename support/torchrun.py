"""Joining the ranks that torchrun started, also after it has restarted them."""

import os
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_PATIENCE = timedelta(hours=6)  # for a rank that prepares data, or moves a checkpoint; torchrun notices one that died
_HUNG = timedelta(minutes=30)  # for any other collective; enough for a rank that is still compiling


@contextmanager
def connected(world: Any) -> Iterator[None]:
    """Gives the World a group in which the hosts can talk while the GPUs work, and tells it of a restart."""
    rank, size = world.rank, world.size
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has no other name for it
    store, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    backend = "cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo"
    fresh = dist.PrefixStore(_name_attempt(store, rank, size), store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=_HUNG)
    counted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"  # only on the node that failed
    world.hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
    world.restarted = any(world.gather(store.add(f"starts/{rank}", 1) > 1 or counted))
    try:
        yield
    except SystemExit:  # after a signal. Once a rank has left, torchrun would kill one that is pushing to the Hub
        world.gather(None)
        raise
    world.gather(None)
    dist.destroy_process_group()


def _name_attempt(store: Any, rank: int, size: int) -> str:
    """A new name that all ranks agree on. torchrun's store outlives a restart, with the dead ranks' addresses."""
    mine = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", mine)
        name = store.get(f"answer/{mine}").decode()
        store.set(f"{name}/{rank}", "")
        store.wait([f"{name}/{other}" for other in range(1, size)])  # however long the others' data takes
        return name
    for other in range(1, size):
        while not store.check([f"{mine}/{other}"]):  # until then, the question may be a dead rank's
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", mine)
            time.sleep(0.01)
    return mine
