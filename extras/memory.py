"""How much memory a rank's update takes, and so how many sequences fit at once.

The model's own forward and backward pass is run on tensors that have shapes but no data. So the estimate follows any
change to a model, needs no device, and is the same on every rank. Trying real batches could hang FSDP.
"""

import functools
import math
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from extras.nf4 import NF4Linear
from model import Batch, LanguageModel
from support import kernels, placing
from support.budget import count_parameters
from support.data.micro_batches import Sharing
from support.data.sequences import ENDLESS, Draw, Sequences, Windows
from support.errors import UserError, note
from support.hardware import World
from support.trial import copied, with_random_weights

_USABLE = 0.85  # of a device's memory; the rest is for the allocator's gaps, and for CUDA's and NCCL's own needs
_PROCESS = 0.45e9  # bytes of Python and torch, which count on a CPU
_HEAP = 1.25  # and there the process holds so much for a byte of tensors, since freed blocks are kept
_NF4_BYTES = 4.127 / 8


@dataclass
class Limits:
    """The options of a run that bear on its memory."""

    micro_batch: Any  # this and the next may be "auto"
    gradient_checkpointing: Any
    max_memory_gb: float | None
    parallel: str
    optimizer: str
    sharing: Sharing
    draws_depths: bool
    ema: float
    carry_loops: int

    def copies_of_weights(self) -> int:
        """That the optimizer and the average hold, besides the weights themselves."""
        return (1 if self.optimizer == "muon" else 2) + (self.ema > 0)


class Memory:
    """A rank's memory in bytes, uncompiled, for the run's largest batch, with every sequence as long as the longest."""

    def __init__(
        self, s: Limits, model: LanguageModel, batch_at: Callable[[int], list[Draw]], steps: int, world: World
    ) -> None:
        self._s, self._model, self._world = s, model, world
        batches = [batch_at(step) for step in {(steps - 1) * i // 31 for i in range(32)}]
        draws = [draw for batch in batches for draw in batch]
        self._longest = max(map(_longest_of, {id(draw.sequences): draw.sequences for draw in draws}.values()))
        self.rows = math.ceil(max(map(len, batches)) / world.size)
        # The micro_batch at which a rank's sequences always make one micro-batch
        self.rank_rows = (
            math.ceil(self.rows * self._longest / model.config.seq_len) if s.sharing == "packed" else self.rows
        )
        rare = model.draw_depths(100_000, torch.Generator().manual_seed(0)) if s.draws_depths else []  # in other steps
        self.depth = max([draw.depth for draw in draws] + rare)
        self.limit = s.max_memory_gb * 1e9 if s.max_memory_gb else _USABLE * min(world.gather(_device_memory(world)))
        self.carried = _bytes_of_a_state(model, self._longest) if s.carry_loops else 0  # of one sequence
        self._traced = functools.cache(functools.partial(_trace, model, world))

    def fit(self) -> dict[str, Any]:
        """As few micro-batches as fit in memory, with gradient checkpointing only if the smallest does not fit."""
        micro_batch, recompute, most = self._s.micro_batch, self._s.gradient_checkpointing, self.rank_rows
        least = 1 if micro_batch == "auto" else min(micro_batch, most)
        if recompute == "auto":
            recompute = self.peak(least, False) > self.limit
        if (needed := self.peak(least, recompute)) > self.limit:
            note(f"warning: micro_batch={least} needs about {needed / 1e9:.3g} GB, of {self.limit / 1e9:.3g}")
            micro_batch = least
        elif micro_batch == "auto":
            micro_batch = most
            while (peak := self.peak(micro_batch, recompute)) > self.limit:
                a_sequence = (peak - needed) / (micro_batch - 1)
                passes = math.ceil(most / (1 + (self.limit - needed) // a_sequence))
                micro_batch = math.ceil(most / passes)
        return {"micro_batch": micro_batch, "gradient_checkpointing": recompute}

    def peak(self, micro_batch: int, recompute: bool, mean_depth: float | None = None) -> float:
        """With every sequence at the greatest depth, unless their mean is given."""
        config, on_cpu = self._model.config, self._world.device.type == "cpu"
        rows, length = min(micro_batch, self.rows), self._longest
        if self._s.sharing == "packed":
            rows, length = 1, min(micro_batch * config.seq_len, self.rows * length)
        loops = min(mean_depth or self.depth, config.backprop_loops or self.depth)  # that carry gradient
        shallow, a_loop = self._traced(rows, length, min(self.depth, 2), recompute, micro_batch < self.rank_rows)
        tensors = self._standing() + self.rows * self.carried + shallow + (loops - min(self.depth, 2)) * a_loop
        return _PROCESS + _HEAP * tensors if on_cpu else tensors + self._larger_logits(rows * length)

    def _standing(self) -> float:
        """Weights, the optimizer's state, and what the ranks need to share gradients."""
        model, world = self._model, self._world
        packed = {module.weight for module in model.modules() if isinstance(module, NF4Linear)}
        weights = sum(
            p.numel() * (_NF4_BYTES if p in packed else placing.dtype_for(name, p, world).itemsize)
            for name, p in model.named_parameters()
        )
        trained = 4 * count_parameters(model)["params_trainable"]
        moments = trained * self._s.copies_of_weights()
        if world.size == 1:
            return weights + moments
        if self._s.parallel == "ddp":
            return weights + moments + trained  # DDP's buckets
        # FSDP gathers two blocks at a time, and all that is in none. It shards the gradients that the trace counts.
        blocks = [sum(p.numel() for p in block.parameters()) for block in model.shardable()]
        gathered = 1 - (sum(blocks) - sum(sorted(blocks)[-2:])) / count_parameters(model)["params"]
        return (weights + trained + moments) / world.size + gathered * (weights + trained) - trained

    def _larger_logits(self, targets: int) -> float:
        """The trace is of a CPU, whose loss takes smaller chunks."""
        V = len(self._model.head)
        here, traced = (min(targets, kernels.rows_a_chunk(V, kind)) for kind in (self._world.device.type, "cpu"))
        return (here - traced) * V * (4 + self._world.dtype.itemsize)


@torch.no_grad()
def _bytes_of_a_state(model: LanguageModel, length: int) -> int:
    trial = with_random_weights(model)
    start = trial.recurrence(*trial.embed(torch.zeros(1, length, dtype=torch.long)), None).start
    return sum(leaf.nbytes for leaf in tree_leaves(start) if isinstance(leaf, Tensor))


def _longest_of(sequences: Sequences) -> int:
    """Windows are all alike, and a task's longest problems are common."""
    count = 1 if isinstance(sequences, Windows) else 256 if len(sequences) == ENDLESS else len(sequences)
    return max(sequences.size(i)[0] for i in range(count))


def _device_memory(world: World) -> float:
    """All its bytes and not the free ones, so that a resumed run agrees. Where the system does not say, infinity."""
    if world.device.type == "cuda":  # which a dry run may only have planned for
        return torch.cuda.get_device_properties(world.device).total_memory if torch.cuda.is_available() else 80e9
    if world.device.type == "mps":
        return torch.mps.recommended_max_memory()
    if os.name != "posix":
        return math.inf
    cgroup = Path("/sys/fs/cgroup/memory.max")  # a container's limit
    limit = cgroup.read_text().strip() if cgroup.exists() else "max"
    host = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), math.inf if limit == "max" else int(limit))
    return host / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class _Meter(TorchDispatchMode):
    """The most bytes that the results of operations have held at one time."""

    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.held = self.peak = 0
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in known)

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = operation(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(out) if isinstance(leaf, Tensor)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return out

    def _change(self, n_bytes: int) -> None:
        self.held += n_bytes
        self.peak = max(self.peak, self.held)


def _trace(
    model: LanguageModel, world: World, rows: int, length: int, depth: int, recompute: bool, accumulates: bool
) -> tuple[int, int]:
    """The peak of a forward and backward pass, without the weights; and what the last of its loops adds to that."""
    cpu = World(torch.device("cpu"), world.dtype)
    with torch.random.fork_rng(devices=[]), FakeTensorMode(allow_non_fake_inputs=True):
        model = copied(model, functools.partial(_without_data, world=cpu))
        model.config.backprop_loops = 0
        for block in model.blocks():
            block.checkpointed = recompute
        tokens = torch.zeros(rows, length, dtype=torch.long)

        def forward(loops: int) -> tuple[Tensor, int]:
            """The objective, and the bytes that are held for its backward pass."""
            with cpu.autocast(cache=False):  # as in train.py
                objective = model(Batch(tokens, tokens.flatten(), depths=[loops] * rows)).objective.loss
            return objective, meter.held

        # MPS has no fused backward pass for attention, so it keeps all T x T scores, as the plain form does
        attention = sdpa_kernel(SDPBackend.MATH) if world.device.type == "mps" else nullcontext()
        with _Meter([*model.parameters(), *model.buffers()]) as meter, attention:
            for p in model.parameters():
                p.grad = torch.zeros_like(p) if accumulates and p.requires_grad else None
            try:
                shallower = forward(depth - 1)[1] if depth > 1 else 0
                objective, held = forward(depth)
                objective.backward()
            except RuntimeError as error:
                raise CannotEstimate(
                    f"the model's memory can't be estimated, since it does not run on tensors without data ({error}); "
                    "give micro_batch and gradient_checkpointing values other than auto"
                ) from None
    return meter.peak, held - shallower


class CannotEstimate(UserError):
    pass


def _without_data(name: str, tensor: Tensor, world: World) -> Tensor:
    """Under FakeTensorMode, in the dtype that it will have."""
    fake = torch.empty(tensor.shape, dtype=placing.dtype_for(name, tensor, world))
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
