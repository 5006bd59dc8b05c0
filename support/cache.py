"""The KV cache: a slot for each block and loop, which can be extended, cut back, and so rewritten from any position."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

KV = tuple[Tensor, ...]  # what attention keeps of the past: tensors of (B, heads, S, channels)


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

    def rewind(self, n: int) -> None:
        """Forget the last n positions of every sequence. The next tokens take their place."""
        lengths = torch.as_tensor(self.length)
        if not 0 <= n <= lengths.min():
            raise ValueError(f"the cache can't go back by {n} positions: it holds {int(lengths.min())}")
        position = int(lengths.max()) - n
        ends = [layer.end_for(position) for layer in self.layers.values()]  # first, since one may refuse
        for layer, end in zip(self.layers.values(), ends, strict=True):
            layer.end = end
        self.length = self.length - n

    def advance(self, tokens: Tensor, kv_slots: int) -> None:
        """At the start of a pass."""
        if kv_slots:
            self.layers.n, self.layers.position = kv_slots, int(torch.as_tensor(self.length).max())
        self.length = self.length + tokens.size(1)

    def __deepcopy__(self, _: Any) -> "KVCache":
        """Its slots must stay those of the same blocks, so the blocks are not copied."""
        return self.copied(copy.deepcopy)

    def copied(self, copy_layer: Any = copy.copy) -> "KVCache":
        """By default it shares this one's past, and writes only beyond its ends."""
        other = KVCache()
        other.length = self.length
        other.layers.update({key: copy_layer(layer) for key, layer in self.layers.items()})
        return other


def slot(cache: KVCache | None, block: nn.Module, loop: int = 0) -> LayerCache | None:
    """A block's part of the cache. A block that runs several times has one for each loop."""
    return None if cache is None else cache.layers[block, loop]
