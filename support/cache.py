"""The KV cache: a slot for each block and loop, which can be extended, cut back, and so rewritten from any position."""

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KV = tuple[Tensor, ...]  # what attention keeps of the past: tensors of (B, heads, S, channels)


class LayerCache:
    """One attention layer's past, in buffers that double when full. With a window, older positions are dropped."""

    def __init__(self) -> None:
        self.buffers: KV = ()
        self.end = 0  # the index in the buffers at which the next position is written
        self._dropped = 0  # positions that came before the buffers' first
        self._window = 0

    def extend(self, new: KV, window: int = 0) -> KV:
        n, self._window = new[0].size(2), window
        if not self.buffers or self.end + n > self.buffers[0].size(2):
            kept = min(self.end, window - 1) if window else self.end
            grown = tuple(t.new_empty(*t.shape[:2], 2 * kept + n, t.size(3)) for t in new)
            for larger, old in zip(grown, self.buffers, strict=False):
                larger[:, :, :kept] = old[:, :, self.end - kept : self.end]
            self._dropped += self.end - kept
            self.buffers, self.end = grown, kept
        for buffer, t in zip(self.buffers, new, strict=True):
            buffer[:, :, self.end : self.end + n] = t
        self.end += n
        return tuple(buffer[:, :, : self.end] for buffer in self.buffers)

    def _end_for(self, position: int) -> int:
        """The value of `end` at which the next write goes to this position."""
        end = min(position - self._dropped, self.end)
        if self._dropped and end < self._window - 1:
            raise ValueError(f"the cache can't go back to position {position}: its sliding window has moved on")
        return end


class KVCache:
    def __init__(self) -> None:
        self.length: Any = 0  # positions so far; (B, 1) if the sequences differ, and shorter ones are left-padded
        self.layers: dict[tuple[nn.Module, int], LayerCache] = defaultdict(LayerCache)

    def rewind(self, n: int) -> None:
        """Forget the last n positions of every sequence, so that the next tokens are written in their place."""
        lengths = torch.as_tensor(self.length)
        if not 0 <= n <= lengths.min():
            raise ValueError(f"the cache can't go back by {n} positions: it holds {int(lengths.min())}")
        ends = [layer._end_for(int(lengths.max()) - n) for layer in self.layers.values()]
        for layer, end in zip(self.layers.values(), ends, strict=True):
            layer.end = end
        self.length = self.length - n


def slot(cache: KVCache | None, block: nn.Module, loop: int = 0) -> LayerCache | None:
    """A block's part of the cache. A block that runs several times has one for each loop."""
    return None if cache is None else cache.layers[block, loop]


def _select(cache: KVCache, sequences: list[int]) -> KVCache:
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
        layer._dropped = longest - layer.end
    return cache


def _join(caches: list[KVCache], sizes: list[int], device: torch.device, fill: float = 0.0) -> KVCache:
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
            [F.pad(buffer[:, :, : layer.end], (0, 0, held - layer.end, 0), value=fill) for buffer in layer.buffers]
            for layer in layers
        ]
        joined.layers[key].extend(tuple(torch.cat(parts) for parts in zip(*pasts, strict=True)), layers[0]._window)
        joined.layers[key]._dropped = longest - held
    return joined
