"""A compiled model gets the gradients of the eager one. test_cuda.py repeats the first test on a GPU, at full size."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ULTRON,
    above,
    assert_close,
    batch_of,
    errors_of_compiling,
    first_is_quick,
    flagship,
    gradients,
    ids,
    pretrain,
    tiny,
)

import train

SHRUNK = {"dim": 32, "n_heads": 4, "n_kv_heads": 2, "expert_dim": 16, "vocab_size": 61}
SHRUNK |= {"prelude_layers": 1, "recurrent_layers": 1, "coda_layers": 1}


def without_generating_code(backend="aot_eager"):
    return torch.compiler.set_stance(force_backend=backend)


@pytest.mark.slow
def test_the_flagship_compiles_without_a_break_and_every_parameter_gets_its_eager_gradient(fresh_compiler):
    errors = errors_of_compiling(flagship(**SHRUNK), batch_of(ids(3, 9), [3] * 3), torch.float32)
    assert not above(1e-4, errors)
    assert fresh_compiler["stats"]["unique_graphs"] and not fresh_compiler["graph_break"]


@pytest.mark.parametrize(
    ("name", "recompute"),
    first_is_quick([("ultron", False), ("experts", True), ("truncated", False), ("latent", False)]),
)
def test_with_one_depth_a_loop_is_one_call(name, recompute, fresh_compiler):
    eager = tiny(name, recurrent_layers=2, prelude_layers=0, coda_layers=0, depth_per="update")
    model, batch, calls = copy.deepcopy(eager), batch_of(ids(3, 9), [4] * 3), []
    for block in model.blocks():
        block.checkpointed = recompute

    def counting(graph, _):
        return lambda *inputs: (calls.append(graph), graph(*inputs))[1]

    train.compile_model(model, use_fsdp=False)
    with without_generating_code(counting):
        assert_close(gradients(model, batch), gradients(eager, batch))
    assert len(calls) == 4 + 1  # the loops, and the loss
    assert len(set(calls)) == (3 if name == "truncated" else 2) + 1  # the first loop's inputs have no gradient


@pytest.mark.slow
def test_packed_examples_break_the_loops_graph_and_still_get_the_eager_gradients(fresh_compiler):
    batch = batch_of(ids(1, 13), [3])
    batch.cu_seqlens = torch.tensor([0, 5, 12]).int()
    with without_generating_code():
        assert not above(1e-4, errors_of_compiling(flagship(**SHRUNK), batch, torch.float32))
    assert fresh_compiler["graph_break"]


@pytest.mark.slow
def test_the_routers_backward_pass_stays_in_float32(fresh_compiler):
    """Had it run in bfloat16, the gradient would have only that many digits."""
    model = flagship(**SHRUNK)
    train.compile_model(model, use_fsdp=False)
    with without_generating_code():
        router = gradients(model, batch_of(ids(3, 9), [1] * 3), dtype=torch.bfloat16)[1]["core.0.mlp.router"]
    assert not router.equal(router.bfloat16().float())


def test_the_reduction_that_leaves_gradients_unwritten_is_off(monkeypatch):
    """Only large tensors on a GPU take it, so a CPU can check no more than the setting."""
    from torch._inductor import config

    monkeypatch.setattr(config.triton, "mix_order_reduction", True)
    train.compile_model(tiny("transformer"), use_fsdp=False)
    assert not config.triton.mix_order_reduction


def test_the_cores_gradients_are_summed_over_the_loops_in_float32(corpus, monkeypatch):
    """Each loop's gradient is a bfloat16 matmul's. Their exact sum must be what the optimizer gets."""
    parts, sums, linear, clip = [], [], F.linear, torch.nn.utils.clip_grad_norm_

    def watched(x, weight, bias=None):
        out = linear(x, weight, bias)
        if weight.shape == (32, 40) and out.requires_grad:  # the core's down_proj
            out.register_hook(lambda grad: parts.append((grad.flatten(0, 1).T @ x.flatten(0, 1)).detach().double()))
        return out

    def clipped(parameters, *others):
        sums.extend(p.grad.double() for p in parameters if p.shape == (32, 40))
        return clip(parameters, *others)

    monkeypatch.setattr(F, "linear", watched)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clipped)
    flags = ["--prelude_layers=0", "--coda_layers=0", "--intermediate_dim=40", "--n_loops=32", "--depth_sampling=fixed"]
    pretrain(corpus, ULTRON, *flags, "--dtype=bfloat16", "--max_steps=1")
    assert len(parts) == 32 and (sums[0] - sum(parts)).norm() < 2e-4 * sums[0].norm()
