"""The KV cache: a slot for each block and loop, which can be extended, cut back, and so rewritten from any position."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KV = tuple[Tensor, ...]  # what attention keeps of the past: tensors of (B, heads, S, channels)
_SPARE = 32  # positions, so that the next few tokens need no new buffers


class LayerCache:
    """One attention layer's past, in buffers that double when full. With a window, older positions are dropped."""

    def __init__(self) -> None:
        self.buffers: KV = ()
        self.end = 0  # the index in the buffers at which the next position is written
        self.dropped = 0  # positions that came before the buffers' first
        self.window = 0

    def extend(self, new: KV, window: int = 0) -> KV:
        n, self.window = new[0].size(2), window
        if not self.buffers or self.end + n > self.buffers[0].size(2):
            kept = min(self.end, window - 1) if window else self.end
            grown = tuple(t.new_empty(*t.shape[:2], 2 * kept + n, t.size(3)) for t in new)
            for larger, old in zip(grown, self.buffers, strict=False):
                larger[:, :, :kept] = old[:, :, self.end - kept : self.end]
            self.dropped += self.end - kept
            self.buffers, self.end = grown, kept
        for buffer, t in zip(self.buffers, new, strict=True):
            buffer[:, :, self.end : self.end + n] = t
        self.end += n
        return tuple(buffer[:, :, : self.end] for buffer in self.buffers)

    def end_for(self, position: int) -> int:
        """The value of `end` at which the next write goes to this position."""
        end = min(position - self.dropped, self.end)
        if self.dropped and end < self.window - 1:
            raise ValueError(f"the cache can't go back to position {position}: its sliding window has moved on")
        return end

    def shifted(self, counts: Tensor, most: int, longest: int) -> "LayerCache":
        """Without the last counts[b] <= most positions of sequence b, and still with all sequences ending together."""
        shifted = copy.copy(self)
        shifted.end = self.end - most if self.dropped else longest
        shifted.dropped = longest - shifted.end
        shifted.end_for(longest)  # to raise if the window now reaches positions that are gone
        index = torch.arange(-shifted.end, _SPARE, device=counts.device) + self.end - counts  # (B, S + spare)
        index = (index % self.end)[:, None, :, None]  # what is forgotten wraps around, and becomes padding
        shifted.buffers = tuple(buffer.take_along_dim(index, dim=2) for buffer in self.buffers)
        return shifted


class _Slots(dict[tuple[nn.Module, int], LayerCache]):
    """By block and loop. With kv_slots=n, loop t gets the slot of loop t - n, set back to overwrite what that wrote."""

    n = 0
    position = 0  # of the first token of the pass that is running

    def __missing__(self, key: tuple[nn.Module, int]) -> LayerCache:
        if not self.n or key[1] < self.n:
            return self.setdefault(key, LayerCache())
        shared = self[key[0], key[1] % self.n]
        shared.end = shared.end_for(self.position)
        return shared


class KVCache:
    def __init__(self) -> None:
        self.length: Any = 0  # positions so far; (B, 1) if the sequences differ, and shorter ones are left-padded
        self.layers = _Slots()
        self._device: torch.device | None = None

    def rewind(self, n: int | Sequence[int]) -> None:
        """Forget the last n positions of every sequence, or n[b] of sequence b. The next tokens take their place."""
        counts = [n] if isinstance(n, int) else list(n)
        if not any(counts):
            return
        lengths = torch.as_tensor(self.length, device=self._device)
        back = torch.tensor(counts, device=lengths.device)[:, None]  # (B, 1)
        if min(counts) < 0 or (back > lengths).any():
            raise ValueError(f"the cache can't go back by {n} positions: it holds {int(lengths.min())}")
        longest = int((lengths - back).max())
        if len(set(counts)) == 1:
            ends = [layer.end_for(longest) for layer in self.layers.values()]
            for layer, end in zip(self.layers.values(), ends, strict=True):
                layer.end = end
            self.length = self.length - counts[0]
            return
        self.layers.update({key: layer.shifted(back, max(counts), longest) for key, layer in self.layers.items()})
        self.length = self.length - back

    def advance(self, tokens: Tensor, kv_slots: int) -> None:
        """At the start of a pass."""
        if kv_slots:
            self.layers.n, self.layers.position = kv_slots, int(torch.as_tensor(self.length).max())
        self.length, self._device = self.length + tokens.size(1), tokens.device

    def scratch(self) -> "KVCache":
        """A cache with the same past, to extend and throw away. It writes only beyond this one's ends."""
        return self._copied(copy.copy)

    def __deepcopy__(self, _: Any) -> "KVCache":
        """Its slots must stay those of the same blocks, so the blocks are not copied."""
        return self._copied(copy.deepcopy)

    def _copied(self, copy_layer: Any) -> "KVCache":
        other = KVCache()
        other.length, other._device = self.length, self._device
        other.layers.update({key: copy_layer(layer) for key, layer in self.layers.items()})
        return other


def slot(cache: KVCache | None, block: nn.Module, loop: int = 0) -> LayerCache | None:
    """A block's part of the cache. A block that runs several times has one for each loop."""
    return None if cache is None else cache.layers[block, loop]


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
def ignores_padding(model: Any, n_loops: int | None) -> bool:
    """False for a model whose own attention does not pass `pos.mask` to `attend`."""
    device, logits = model.head.device, []
    for forgotten in (0, 1):
        cache = KVCache()
        with torch.random.fork_rng([device] * (device.type == "cuda")):  # a model may draw its first state
            model.logits(torch.tensor([[forgotten], [0]], device=device), n_loops, cache)
            cache.rewind([1, 0])
            logits.append(model.logits(torch.tensor([[0], [0]], device=device), n_loops, cache)[0][0])
    torch.clear_autocast_cache()  # the weights that were cast here have no gradient
    return torch.equal(*logits)


@torch.no_grad()
def bytes_per_token(model: Any, n_loops: int) -> int:
    cache = KVCache()
    model.logits(torch.zeros(1, 1, dtype=torch.long, device=model.head.device), n_loops, cache)
    return sum(buffer[0, :, 0].nbytes for layer in cache.layers.values() for buffer in layer.buffers)
