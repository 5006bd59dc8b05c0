"""How much memory a rank's update takes, and so how many sequences fit at once.

The model's own forward and backward pass is run on tensors that have shapes but no data. So the estimate follows any
change to a model, needs no device, and is the same on every rank. Trying real batches could hang FSDP.
"""

import copy
import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model import Batch, LanguageModel
from support import kernels, parallel
from support.batches import ENDLESS, Windows
from support.errors import UserError, note
from support.hardware import World
from support.nf4 import NF4Linear
from support.runs.job import Job

_USABLE = 0.85  # of a device's memory; the rest is for the allocator's gaps, and for CUDA's and NCCL's own needs
_PROCESS = 0.45e9  # bytes of Python and torch, which count on a CPU
_HEAP = 1.25  # and there the process holds so much for a byte of tensors, since freed blocks are kept
_NF4_BYTES = 4.127 / 8


@dataclass
class Fit:
    """The values of two options, neither of which is `auto`."""

    micro_batch: int
    gradient_checkpointing: bool

    def describe(self, s: Any, memory: "Memory") -> str:
        auto = {key: " (auto)" * (getattr(s, key) == "auto") for key in vars(self)}
        chosen = ", ".join(f"{key}={value}{auto[key]}" for key, value in vars(self).items())
        passes = math.ceil(memory.rank_rows / self.micro_batch)
        rows = f"{memory.rows} sequence{'s' * (memory.rows > 1)}"
        return f"batch   per rank, up to {rows} in {passes} micro-batch{'es' * (passes > 1)}: {chosen}"


def fit(s: Any, memory: "Memory") -> Fit:
    """As few micro-batches as fit in memory, with gradient checkpointing only if the smallest does not fit."""
    if "auto" not in (s.micro_batch, s.gradient_checkpointing):
        return Fit(s.micro_batch, s.gradient_checkpointing)
    most = memory.rank_rows
    least = 1 if s.micro_batch == "auto" else min(s.micro_batch, most)
    recompute = s.gradient_checkpointing
    if recompute == "auto":
        recompute = memory.peak(least, False) > memory.limit
    if memory.peak(least, recompute) > memory.limit:
        needed = memory.peak(least, recompute) / 1e9
        note(f"warning: micro_batch={least} needs about {needed:.3g} GB, and only {memory.limit / 1e9:.3g} may be used")
        return Fit(least, recompute)
    if s.micro_batch != "auto":
        return Fit(s.micro_batch, recompute)
    passes = 1
    while (peak := memory.peak(math.ceil(most / passes), recompute)) > memory.limit:
        a_row = (peak - memory.peak(1, recompute)) / (math.ceil(most / passes) - 1)
        rows = 1 + (memory.limit - memory.peak(1, recompute)) // a_row
        passes = math.ceil(most / rows)
    return Fit(math.ceil(most / passes), recompute)


class Memory:
    """A rank's memory in bytes, uncompiled, with every sequence as long as the longest. `depth` is the greatest."""

    def __init__(self, s: Any, job: Job, world: World, depth: int) -> None:
        self._s, self._job, self._world, self.depth = s, job, world, depth
        self.rows = math.ceil(s.batch_size / world.size)
        self._traced = functools.cache(functools.partial(_trace, job.model, world))

    @functools.cached_property
    def limit(self) -> float:
        return self._s.max_memory_gb * 1e9 if self._s.max_memory_gb else _USABLE * self._world.memory()

    @functools.cached_property
    def _longest(self) -> int:
        """Windows are all alike, and a task's longest problems are common."""
        rows = self._job.train
        count = 1 if isinstance(rows, Windows) else 256 if len(rows) == ENDLESS else len(rows)
        return max(rows.size(i)[0] for i in range(count))

    @property
    def rank_rows(self) -> int:
        """The micro_batch at which a rank's sequences always make one micro-batch."""
        packed = math.ceil(self.rows * self._longest / self._job.model.config.seq_len)
        return packed if self._job.packing else self.rows

    def peak(self, micro_batch: int, recompute: bool, mean_depth: float | None = None) -> float:
        """With every sequence at the greatest depth, unless their mean is given."""
        config, on_cpu = self._job.model.config, self._world.device.type == "cpu"
        rows, length = min(micro_batch, self.rows), self._longest
        if self._job.packing:
            rows, length = 1, min(micro_batch * config.seq_len, self.rows * length)
        loops = min(mean_depth or self.depth, config.backprop_loops or self.depth)  # that carry gradient
        shallow, a_loop = self._traced(rows, length, min(self.depth, 2), recompute, micro_batch < self.rank_rows)
        tensors = self._standing() + shallow + (loops - min(self.depth, 2)) * a_loop
        return _PROCESS + _HEAP * tensors if on_cpu else tensors + self._larger_logits(rows * length)

    def _standing(self) -> float:
        """Weights, the optimizer's state, and what the ranks need to share gradients."""
        model, world = self._job.model, self._world
        packed = {module.weight for module in model.modules() if isinstance(module, NF4Linear)}
        weights = sum(
            p.numel() * (_NF4_BYTES if p in packed else parallel.dtype_for(name, p, world).itemsize)
            for name, p in model.named_parameters()
        )
        trained = 4 * self._job.params["params_trainable"]
        moments = trained * (1 if self._s.optimizer == "muon" else 2)
        if world.size == 1:
            return weights + moments
        if self._s.parallel == "ddp":
            return weights + moments + trained  # DDP's buckets
        # FSDP gathers two blocks at a time, and all that is in none. It shards the gradients that the trace counts.
        blocks = [sum(p.numel() for p in block.parameters()) for block in model.shardable()]
        gathered = 1 - (sum(blocks) - sum(sorted(blocks)[-2:])) / self._job.params["params"]
        return (weights + trained + moments) / world.size + gathered * (weights + trained) - trained

    def _larger_logits(self, targets: int) -> float:
        """The trace is of a CPU, whose loss takes smaller chunks."""
        V = len(self._job.model.head)
        here, traced = (min(targets, kernels.rows_a_chunk(V, kind)) for kind in (self._world.device.type, "cpu"))
        return (here - traced) * V * (4 + self._world.dtype.itemsize)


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
        model = _without_data(model, cpu)
        model.config.backprop_loops = 0
        for block in model.blocks():
            block.checkpointed = recompute
        tokens = torch.zeros(rows, length, dtype=torch.long)

        def forward(loops: int) -> tuple[Tensor, int]:
            """The objective, and the bytes that are held for its backward pass."""
            with cpu.autocast():
                objective = model(Batch(tokens, tokens.flatten(), depths=[loops] * rows))["objective"]
            return objective, meter.held

        with _Meter([*model.parameters(), *model.buffers()]) as meter:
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


def _without_data(model: LanguageModel, world: World) -> LanguageModel:
    """A copy, made under FakeTensorMode, in the dtypes that the model will have. 4-bit layers act as frozen ones."""
    fakes: dict[int, Any] = {}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        fake = torch.empty(tensor.shape, dtype=parallel.dtype_for(name, tensor, world))
        fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    fakes |= {id(t): t for module in model.modules() for t in vars(module).values() if isinstance(t, Tensor)}
    copied = copy.deepcopy(model, fakes)
    for module in copied.modules():
        if isinstance(module, NF4Linear):
            module.__class__ = nn.Linear  # type: ignore[assignment]
    return copied
