"""Caches of sequences that differ in length, for decoding them side by side. All end at the same position."""

import torch
import torch.nn.functional as F
from torch import Tensor

from support.aliases import Model
from support.cache import KVCache
from support.kernels import matmul_dtype

_SPARE = 32  # positions, so that the next few tokens need no new buffers


def rewind_each(cache: KVCache, counts: list[int], device: torch.device) -> None:
    """Forget the last counts[b] positions of sequence b."""
    if len(set(counts)) <= 1:
        return cache.rewind(max(counts, default=0))
    back = torch.tensor(counts, device=device)[:, None]  # (B, 1)
    cache.length = cache.length - back
    longest = int(cache.length.max())
    for layer in cache.layers.values():
        end = layer.end
        layer.end = end - max(counts) if layer.dropped else longest
        layer.dropped = longest - layer.end
        layer.end_for(longest)  # to raise if the window now reaches positions that are gone
        index = torch.arange(-layer.end, _SPARE, device=device) + end - back  # (B, S + spare)
        index = (index % end)[:, None, :, None]  # what is forgotten wraps around, and becomes padding
        layer.buffers = tuple(buffer.take_along_dim(index, dim=2) for buffer in layer.buffers)


def select(cache: KVCache, sequences: list[int]) -> KVCache:
    """Keep only these sequences, and drop the padding that none of them needs."""
    if not sequences:
        return KVCache()
    if isinstance(cache.length, Tensor):
        cache.length = cache.length[sequences]
    longest = int(torch.as_tensor(cache.length).max())
    for layer in cache.layers.values():
        padding = max(layer.end - longest, 0)
        layer.buffers = tuple(buffer[sequences, :, padding:] for buffer in layer.buffers)
        layer.end -= padding
        layer.dropped = longest - layer.end
    return cache


def join(caches: list[KVCache], sizes: list[int], device: torch.device) -> KVCache:
    """One cache with the sequences of all. They end at the same position, so shorter ones are padded on the left."""
    if len(caches) == 1:
        return caches[0]
    joined = KVCache()
    lengths = [torch.as_tensor(cache.length, device=device) for cache in caches]
    joined.length = torch.cat([length.expand(size, 1) for length, size in zip(lengths, sizes, strict=True)])  # (B, 1)
    longest = int(joined.length.max())
    for key in list(caches[0].layers):
        layers = [cache.layers.pop(key) for cache in caches]
        held = max(layer.end for layer in layers)
        pasts = [
            [F.pad(buffer[:, :, : layer.end], (0, 0, held - layer.end, 0)) for buffer in layer.buffers]
            for layer in layers
        ]
        joined.layers[key].extend(tuple(torch.cat(parts) for parts in zip(*pasts, strict=True)), layers[0].window)
        joined.layers[key].dropped = longest - held
    return joined


@torch.no_grad()
def ignores_padding(model: Model, n_loops: int | None) -> bool:
    """False for a model whose own attention does not pass `pos.mask` to `attend`."""
    device, logits = model.head.device, []
    for forgotten in (0, 1):
        cache = KVCache()
        with torch.random.fork_rng([device] * (device.type == "cuda")):  # a model may draw its first state
            model.logits(torch.tensor([[forgotten], [0]], device=device), n_loops, cache)
            rewind_each(cache, [1, 0], device)
            logits.append(model.logits(torch.tensor([[0], [0]], device=device), n_loops, cache)[0][0])
    torch.clear_autocast_cache()  # the weights that were cast here have no gradient
    return torch.equal(*logits)


@torch.no_grad()
def cache_agrees(model: Model, n_loops: int | None) -> bool:
    """Whether reading tokens one by one through the cache gives the logits of the full pass, on which it is scored."""
    device, cache = model.head.device, KVCache()
    tokens = torch.arange(1, 7, device=device)[None] % len(model.head)
    with torch.random.fork_rng([device] * (device.type == "cuda")):
        full, again = (model.logits(tokens, n_loops)[0] for _ in range(2))  # they differ if it draws its first state
        cached = torch.cat([model.logits(part, n_loops, cache)[0] for part in tokens.split([4, 1, 1], 1)], 1)
    torch.clear_autocast_cache()
    rounding = (0.05 if matmul_dtype(model.head).itemsize < 4 else 3e-3) * full.norm()
    is_meant = model.config.kv_slots > 0
    return is_meant or bool((cached - full).norm() <= rounding + 2 * (again - full).norm())


@torch.no_grad()
def bytes_per_token(model: Model, n_loops: int) -> int:
    cache = KVCache()
    model.logits(torch.zeros(1, 1, dtype=torch.long, device=model.head.device), n_loops, cache)
    return sum(buffer[0, :, 0].nbytes for layer in cache.layers.values() for buffer in layer.buffers)
