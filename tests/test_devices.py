"""Choosing a device, and what GPUs and MPS can't do, on stand-ins."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ULTRON, batch_of, gradients, ids, tiny
from test_recipes import RECIPES
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion
from torch.utils._pytree import tree_leaves

import train
from configurator import Arguments
from extras import memory
from support import kernels
from support.checkpoint import Progress
from support.errors import UserError
from support.hardware import World
from support.options import filled

# CUDA's autocast casts the arguments of these to the widest, and raises if one has the other 16-bit dtype
PROMOTING = {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "index_put", "scatter_add", "tensordot"}


def test_a_gpu_that_torch_cannot_use_is_reported(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert World.detect().device.type == "cpu"  # as conftest.py has hidden it
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="there is a GPU.*--device=cpu.*TORCH_INDEX"):
        World.detect()


def test_a_gpu_that_torch_has_no_kernels_for_is_reported(monkeypatch):
    def on_a_v100(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    for name, value in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch, "ones", on_a_v100)
    with pytest.raises(UserError, match="TORCH_INDEX"):
        World.detect()


@pytest.mark.usefixtures("few_validation_problems")
def test_the_search_gives_no_float16_to_what_cudas_autocast_promotes():
    dtypes = set()

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function.__name__ in PROMOTING:
                dtypes.update(leaf.dtype for leaf in tree_leaves(args) if torch.is_tensor(leaf))
            return function(*args, **kwargs or {})

    with Watching():
        train.main([*RECIPES["search"], "--max_steps=1", "--out_dir=run"])
    assert torch.float32 in dtypes and torch.float16 not in dtypes


def test_mps_is_used_only_when_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert World.detect().device.type == "cpu"
    assert World.detect("mps").device.type == "mps"


@pytest.fixture
def on_mps(monkeypatch):
    """With a torch that has the fault in long matmuls."""
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))


@pytest.mark.parametrize("loop_loss", ["last", "every"])  # which have different kernels
def test_mps_trains_with_a_large_vocabulary_only_on_a_torch_that_gets_it_right(loop_loss, on_mps, monkeypatch):
    model, batch = tiny("ultron", vocab_size=2**15 + 1, loop_loss=loop_loss), batch_of(ids(1, 4))
    with pytest.raises(UserError, match="2.14"):
        gradients(model, batch)
    with torch.no_grad():
        assert model(batch).sums["loss"] > 0  # without a backward pass, nothing sums over the vocabulary
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.14.0"))
    assert gradients(model, batch)[0] > 0


@pytest.mark.parametrize(
    ("tokens", "trains", "is_refused"), [(2**15, True, False), (2**15 + 1, True, True), (2**15 + 1, False, False)]
)
def test_on_mps_a_weights_gradient_may_not_sum_over_too_many_tokens(tokens, trains, is_refused, on_mps):
    with pytest.raises(UserError, match="micro_batch") if is_refused else nullcontext():
        assert kernels.matmul(torch.ones(tokens, 2), torch.ones(3, 2, requires_grad=trains)).eq(2).all()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.slow
def test_the_memory_of_mps_includes_attentions_scores(recompute, corpus, monkeypatch):
    arguments = Arguments([*ULTRON, f"--data={corpus}", "--seq_len=1024", "--n_loops=4", "--depth_sampling=fixed"])
    s, model, data, _ = train.set_up(arguments.build(train.Settings), arguments, with_weights=False)
    limits, batch_at = filled(memory.Limits, replace(s, max_memory_gb=1)), train.batches(s, model, data, Progress(1))
    worlds = [World(torch.device(kind), torch.float32) for kind in ("cuda", "mps")]
    cuda, mps = (memory.Memory(limits, model, batch_at, 1, world).peak(1, recompute) for world in worlds)
    scores = 2 * 1024 * 1024 * 4  # bytes, for both heads of one block
    kept = 1 if recompute else 1 + 4 + 1  # the blocks whose scores exist at one time
    assert kept * scores < mps - cuda < (kept + 4) * scores
