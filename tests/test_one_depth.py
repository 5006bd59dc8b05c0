"""depth_per=update, and the work that is saved once all shapes are static."""

import collections
import contextlib
import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import (
    ROOT,
    TASK,
    TINY,
    ULTRON,
    assert_close,
    batch_of,
    ids,
    losses,
    pretrain,
    stop_after,
    tiny,
    weights,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train
from loading.tokenizers import load_tokenizer
from model import Block
from support import checkpoint, restore
from support.data.sequences import Windows
from support.errors import UserError
from support.evaluate import score
from support.expert_kernels import routed_swiglu
from support.hardware import World

FLAGSHIP = [
    str(ROOT / "config/ultron_moe.py"),
    *TINY,
    "--n_heads=4",
    "--n_kv_heads=2",
    "--expert_dim=16",
    "--min_chars=0",
]
FLAGSHIP += ["--prelude_layers=1", "--recurrent_layers=1", "--coda_layers=1", "--n_loops=3", "--micro_batch=3"]
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}  # on a GPU, that is


class Calls(TorchDispatchMode):
    """Each operation's name, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        shapes = [tuple(leaf.shape) for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
        self.made.append((operation.__name__.partition(".")[0], shapes))
        return operation(*args, **kwargs or {})

    def names(self):
        return collections.Counter(name for name, _ in self.made)


def test_an_update_has_one_depth_which_changes_from_step_to_step(corpus):
    depths = losses(pretrain(corpus, ULTRON, "--depth_per=update", "--act_threshold=0"), "mean_depth")
    assert depths == [round(depth) for depth in depths] and len(set(depths)) > 2


def test_resuming_with_another_layout_changes_nothing(corpus, monkeypatch):
    whole = pretrain(corpus, FLAGSHIP, out="whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_after(patch, 3)
        pretrain(corpus, FLAGSHIP)
    assert_close(weights(pretrain(corpus, FLAGSHIP)), weights(whole), 0)
    assert losses(pretrain(corpus, FLAGSHIP, "--micro_batch=5", out="at_once")) == pytest.approx(
        losses(whole), abs=1e-5
    )


def test_it_is_refused_where_no_depth_is_drawn_for_it(corpus):
    with pytest.raises(UserError, match="--depth_per has no effect with depth_sampling=fixed"):
        pretrain(corpus, ULTRON, "--depth_per=update", "--depth_sampling=fixed")
    with pytest.raises(UserError, match="--depth_per has no effect with depth_sampling=difficulty"):
        train.main([*TASK, "--depth_per=update"])


@pytest.mark.slow
def test_a_run_that_began_before_the_option_existed_goes_on_as_it_was(corpus):
    for name in ("old", "expected"):
        pretrain(corpus, FLAGSHIP, "--depth_per=sequence", out=name)
    for folder in Path("old/checkpoints").iterdir():
        state = restore.read_state(folder)
        del state["experiment"]["depth_per"], state["model"]["depth_per"], state["progress"]["predates"]
        checkpoint._write_state(folder, state | {"format": 1})
    with pytest.raises(UserError, match="depth_per was sequence and is now update"):
        pretrain(corpus, FLAGSHIP, "--depth_per=update", "--max_steps=8", out="old")
    for budget in ("--max_steps=8", "--max_steps=10"):  # the second time from a checkpoint that has the option
        pretrain(corpus, FLAGSHIP, budget, "--depth_per=sequence", out="expected")
        assert losses(pretrain(corpus, FLAGSHIP, budget, out="old")) == losses("expected")
    assert json.loads(Path("old/config.json").read_text())["depth_per"] == "sequence"
    with pytest.raises(UserError, match="depth_per was sequence and is now update"):
        pretrain(corpus, FLAGSHIP, "--max_steps=12", out="expected")  # this one chose it


@pytest.mark.parametrize("name", ["halting", "truncated"])
def test_equal_depths_reorder_nothing_and_copy_no_list(name):
    model, counts = tiny(name), []
    for depths in ([4, 4, 4], [3, 4, 2]):
        batch = batch_of(ids(3, 9), depths)
        with Calls() as calls:
            model(batch)
        of_states = [name for name, shapes in calls.made if shapes[:1] == [(3, 8, 32)]]
        lists = [shapes for name, shapes in calls.made if name == "lift_fresh" and shapes != [()]]
        counts.append([len(lists), of_states.count("index_select")])
    assert counts[0] == [0, 0] and all(counts[1])


def test_fsdp_may_shard_the_core():
    for name in ("experts", "damped"):
        model = tiny(name, depth_per="update")
        assert model.shardable() == model.blocks() and len(tiny(name).shardable()) < len(model.blocks())

    class DrawsItsOwn(type(model)):
        def draw_depths(self, n, generator):
            return list(range(1, n + 1))

    assert len(DrawsItsOwn(model.config.with_keys(depth_per="sequence", depth_sampling="fixed")).shardable()) == 1


@pytest.mark.parametrize("name", ["transformer", "experts", "repeated", "looped"])
@pytest.mark.parametrize("method", ["recurrence", "hidden"])
def test_fsdp_gathers_all_of_a_subclass_that_has_a_loop_of_its_own(name, method):
    model = tiny(name, depth_per="update")
    with_another_block = type("Other", (type(model),), {"make_block": lambda self, index: Block(self.config)})
    assert len(with_another_block(model.config).shardable()) == len(model.blocks())

    with_its_own_loop = type("Own", (type(model),), {method: lambda *_: None})(model.config)
    assert with_its_own_loop.shardable() == []


def test_evaluation_does_not_wait_for_the_device():
    model, rows = tiny("halting", vocab_size=257), Windows(ids(1, 99)[0].numpy(), 8, ragged=False)
    with Calls() as calls:
        score(model, rows, load_tokenizer("bytes"), World.detect("cpu"), 4)
    assert calls.names()["sigmoid"] == 3 * 4 and not calls.names().keys() & WAITS  # it halted in 4 loops of 3 batches


@torch.no_grad()
def test_loops_beyond_n_loops_are_skipped_once_all_tokens_have_stopped():
    model, calls = tiny("halting", act_threshold=0.01).eval(), []
    model.core[0].register_forward_hook(lambda *_: calls.append(1))
    assert_close(model(ids(2, 5), n_loops=50), model(ids(2, 5)), 0)
    assert len(calls) == 2 * model.config.n_loops


def test_an_idle_expert_gets_a_zero_gradient_whatever_grouped_mm_leaves(monkeypatch):
    def as_on_sm100(rows, matrices, offs, grouped_mm=F.grouped_mm):
        matrices = matrices.view_as(matrices)
        is_idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        matrices.register_hook(lambda grad: grad.masked_fill(is_idle[:, None, None], torch.nan))
        used.append(int(is_idle.sum()))
        return grouped_mm(rows, matrices, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", as_on_sm100)
    used, matrices = [], [torch.randn(3, 8, 8, requires_grad=True) for _ in range(3)]
    routed_swiglu(torch.randn(4, 8).bfloat16(), torch.tensor([[0, 2]] * 4), *matrices).square().sum().backward()
    assert used == [1, 1, 1]
    assert all(m.grad[1].eq(0).all() and m.grad[[0, 2]].abs().sum() > 0 for m in matrices)


@pytest.mark.slow
def test_the_flagship_as_the_first_and_the_last_of_eight_ranks(corpus, monkeypatch, fresh_compiler):
    """In bfloat16 and compiled, on a process group whose collectives do nothing."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    graphs, updates, collectives = [], [], []

    def counted(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    def reduced(state, bucket):
        collectives.append(("gradients", bucket.buffer().numel()))
        return noop_hook(state, bucket)

    def watched(s, module, draws, *others, update=train.update):
        if others[-1].step == 0:
            module.register_comm_hook(None, reduced)
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            metrics = update(s, module, draws, *others)
        events = profile.kineto_results.events()
        collectives.extend((event.name(), event.shapes()) for event in events if event.name().startswith("c10d::"))
        updates.append({"graphs": len(graphs), "calls": outermost_calls(profile), "depth": draws[0].depth})
        return metrics

    backend = aot_autograd(fw_compiler=counted)  # one for all, or each block would be compiled again
    monkeypatch.setattr(torch, "compile", lambda function, compile=torch.compile: compile(function, backend=backend))
    monkeypatch.setattr(train, "update", watched)
    monkeypatch.setattr(World, "connected", lambda _: contextlib.nullcontext())
    sent = {0: [], 7: []}  # what the first rank has said stands for all, also when the last asks

    def gather(world, value):
        sent[world.rank].append(copy.deepcopy(value))
        return [value if world.rank == 0 else sent[0][len(sent[7]) - 1]]

    monkeypatch.setattr(World, "gather", gather)
    monkeypatch.setenv("WORLD_SIZE", "8")
    flags = ["--batch_size=64", "--micro_batch=auto", "--dtype=bfloat16", "--compile=True", "--max_steps=9"]
    by_rank = []
    for rank in (0, 7):
        monkeypatch.setenv("RANK", str(rank))
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
        try:
            pretrain(corpus, FLAGSHIP, *flags, out=f"rank_{rank}")
        finally:
            dist.destroy_process_group()
        by_rank.append(collectives[:])
        assert len({update["depth"] for update in updates}) > 2
        warm = next(i for i, update in enumerate(updates) if update["depth"] > 1)  # until then, only first loops ran
        assert warm < 3 and updates[warm]["graphs"] == updates[-1]["graphs"] > 0
        for update in updates[warm + 1 :]:
            assert sum(update["calls"].get(name, 0) for name in ("item", "is_nonzero", *WAITS)) == 1  # is it finite?
            assert update["calls"]["_grouped_mm"] == 9 * update["depth"]  # 3 forward and 6 backward
        updates.clear()
        collectives.clear()
    assert by_rank[0] == by_rank[1] and {name for name, _ in by_rank[0]} >= {"gradients", "c10d::allreduce_"}


def outermost_calls(profile):
    """What the CPU's kernels call inside themselves says nothing about a GPU's."""

    def names(events):
        for event in events:
            yield from [event.name.removeprefix("aten::")] if event.name.startswith("aten::") else names(event.children)

    return collections.Counter(names(profile.kineto_results.experimental_event_tree()))
