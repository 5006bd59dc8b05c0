"""How much memory a rank's update takes, and so how many sequences fit at once.

The model's own forward and backward pass is run on tensors that have shapes but no data. So the estimate follows any
change to a model, needs no device, and is the same on every rank. Trying real batches could hang FSDP.
"""

import copy
import functools
import math
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model import Batch, LanguageModel
from support import kernels, parallel
from support.data.sequences import ENDLESS, Windows
from support.errors import UserError, note, say
from support.hardware import World
from support.nf4 import NF4Linear

if TYPE_CHECKING:
    from support.plan import Plan

_USABLE = 0.85  # of a device's memory; the rest is for the allocator's gaps, and for CUDA's and NCCL's own needs
_PROCESS = 0.45e9  # bytes of Python and torch, which count on a CPU
_HEAP = 1.25  # and there the process holds so much for a byte of tensors, since freed blocks are kept
_NF4_BYTES = 4.127 / 8


class Fit(NamedTuple):
    """The values of two options, neither of which is `auto`."""

    micro_batch: int
    gradient_checkpointing: bool


def fit(memory: "Memory") -> Fit:
    """Chosen, and printed as the last line of the plan."""
    s = memory.s
    found = _choose(s.micro_batch, s.gradient_checkpointing, memory)
    values = (f"{key}={value}" + " (auto)" * (getattr(s, key) == "auto") for key, value in found._asdict().items())
    passes = math.ceil(memory.rank_rows / found.micro_batch)
    sequences = f"{memory.rows} sequence{'s' * (memory.rows > 1)}"
    say(f"batch   per rank, up to {sequences} in {passes} micro-batch{'es' * (passes > 1)}: {', '.join(values)}")
    return found


def _choose(micro_batch: Any, recompute: Any, memory: "Memory") -> Fit:
    """As few micro-batches as fit in memory, with gradient checkpointing only if the smallest does not fit."""
    if "auto" not in (micro_batch, recompute):
        return Fit(micro_batch, recompute)
    most = memory.rank_rows
    least = 1 if micro_batch == "auto" else min(micro_batch, most)
    if recompute == "auto":
        recompute = memory.peak(least, False) > memory.limit
    if (needed := memory.peak(least, recompute)) > memory.limit:
        limit = f"only {memory.limit / 1e9:.3g} may be used"
        note(f"warning: micro_batch={least} needs about {needed / 1e9:.3g} GB, and {limit}")
        return Fit(least, recompute)
    if micro_batch != "auto":
        return Fit(micro_batch, recompute)
    size = most
    while (peak := memory.peak(size, recompute)) > memory.limit:
        a_sequence = (peak - needed) / (size - 1)
        passes = math.ceil(most / (1 + (memory.limit - needed) // a_sequence))
        size = math.ceil(most / passes)
    return Fit(size, recompute)


class Memory:
    """A rank's memory in bytes, uncompiled, with every sequence as long as the longest."""

    def __init__(self, plan: "Plan", world: World) -> None:
        self.s, self._experiment, self._world, self.depth = plan.s, plan.experiment, world, plan.average.greatest_depth
        self._model, self._data = plan.experiment.model, plan.experiment.data
        self.rows = math.ceil(plan.s.batch_size / world.size)
        self._traced = functools.cache(functools.partial(_trace, self._model, world))

    @functools.cached_property
    def limit(self) -> float:
        return self.s.max_memory_gb * 1e9 if self.s.max_memory_gb else _USABLE * self._world.memory()

    @functools.cached_property
    def _longest(self) -> int:
        """Windows are all alike, and a task's longest problems are common."""
        rows = self._data.train
        count = 1 if isinstance(rows, Windows) else 256 if len(rows) == ENDLESS else len(rows)
        return max(rows.size(i)[0] for i in range(count))

    @property
    def rank_rows(self) -> int:
        """The micro_batch at which a rank's sequences always make one micro-batch."""
        packed = math.ceil(self.rows * self._longest / self._model.config.seq_len)
        return packed if self._data.packing else self.rows

    def peak(self, micro_batch: int, recompute: bool, mean_depth: float | None = None) -> float:
        """With every sequence at the greatest depth, unless their mean is given."""
        config, on_cpu = self._model.config, self._world.device.type == "cpu"
        rows, length = min(micro_batch, self.rows), self._longest
        if self._data.packing:
            rows, length = 1, min(micro_batch * config.seq_len, self.rows * length)
        loops = min(mean_depth or self.depth, config.backprop_loops or self.depth)  # that carry gradient
        shallow, a_loop = self._traced(rows, length, min(self.depth, 2), recompute, micro_batch < self.rank_rows)
        tensors = self._standing() + shallow + (loops - min(self.depth, 2)) * a_loop
        return _PROCESS + _HEAP * tensors if on_cpu else tensors + self._larger_logits(rows * length)

    def _standing(self) -> float:
        """Weights, the optimizer's state, and what the ranks need to share gradients."""
        model, world = self._model, self._world
        packed = {module.weight for module in model.modules() if isinstance(module, NF4Linear)}
        weights = sum(
            p.numel() * (_NF4_BYTES if p in packed else parallel.dtype_for(name, p, world).itemsize)
            for name, p in model.named_parameters()
        )
        trained = 4 * self._experiment.params["params_trainable"]
        moments = trained * (1 if self.s.optimizer == "muon" else 2)
        if world.size == 1:
            return weights + moments
        if self.s.parallel == "ddp":
            return weights + moments + trained  # DDP's buckets
        # FSDP gathers two blocks at a time, and all that is in none. It shards the gradients that the trace counts.
        blocks = [sum(p.numel() for p in block.parameters()) for block in model.shardable()]
        gathered = 1 - (sum(blocks) - sum(sorted(blocks)[-2:])) / self._experiment.params["params"]
        return (weights + trained + moments) / world.size + gathered * (weights + trained) - trained

    def _larger_logits(self, targets: int) -> float:
        """The trace is of a CPU, whose loss takes smaller chunks."""
        V = len(self._model.head)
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
        model = without_data(model, cpu)
        model.config.backprop_loops = 0
        for block in model.blocks():
            block.checkpointed = recompute
        tokens = torch.zeros(rows, length, dtype=torch.long)

        def forward(loops: int) -> tuple[Tensor, int]:
            """The objective, and the bytes that are held for its backward pass."""
            with cpu.autocast(cache=False):  # as in train.py
                objective = model(Batch(tokens, tokens.flatten(), depths=[loops] * rows))["objective"]
            return objective, meter.held

        with _Meter([*model.parameters(), *model.buffers()]) as meter, _attention_as_on(world.device):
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


def _attention_as_on(device: torch.device) -> AbstractContextManager[Any]:
    """MPS has no fused backward pass for attention, so it keeps all T x T scores, as the plain form does."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "mps" else nullcontext()


class CannotEstimate(UserError):
    pass


def without_data(model: LanguageModel, world: World) -> LanguageModel:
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
