"""Each fast form against the plain one."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, draws_of, execute, ids, tiny

from model import Batch, KVCache, ModelConfig, linear
from support import kernels
from support.data.micro_batches import split
from support.data.sequences import Windows


@pytest.mark.parametrize(("threads", "n_out"), [(2, 512), (3, 515)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (5,)])
@torch.no_grad()
def test_a_product_shared_among_threads_is_the_plain_one(threads, n_out, shape, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(*shape, 128), torch.randn(n_out, 128), torch.randn(n_out)
    with torch.no_grad():
        assert_close(kernels.matmul(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("n_out", [70, 200])
def test_onednns_product_has_the_plain_ones_derivatives(n_out, monkeypatch):
    monkeypatch.setattr(kernels, "_MKL_SKIPS_AVX512", True)
    inputs = [torch.randn(shape).div(8).requires_grad_() for shape in ((4, 150, 128), (n_out, 128), (n_out,))]
    results = []
    for product in (kernels.matmul, F.linear):
        out = product(*inputs)
        first = torch.autograd.grad(out.square().mean(), inputs, create_graph=True)
        results.append([out, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)])
    assert "OneDNN" in type(kernels.matmul(*inputs[:2]).grad_fn.next_functions[0][0]).__name__
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("name", ["halting", "experts", "latent"])
def test_a_lone_token_halts_as_it_does_in_the_full_pass(name):
    model, tokens, cache = tiny(name).eval(), ids(1, 24), KVCache()
    with torch.inference_mode():
        logits, depth = zip(*(model.logits(token, 8, cache) for token in tokens.split(1, dim=1)), strict=True)
    with torch.no_grad():
        expected = model.train().logits(tokens, 8)
    assert len(expected[1].unique()) > 1
    assert_close((torch.cat(logits, dim=1), torch.cat(depth, dim=1)), expected)


def test_ranks_get_equally_many_rows_and_the_least_uneven_work():
    depths = [15, 11, 9, 8, 7, 7, 6, 4]
    draws = draws_of(Windows(range(99), 4, ragged=False), depths)
    shares = [places for (places,) in split(draws, 4, ModelConfig(), ranks=2, sharing="padded")]
    best = min(max(sum(half), sum(depths) - sum(half)) for half in itertools.combinations(depths, 4))
    assert sorted(i for share in shares for i in share) == list(range(8)) and len(shares[0]) == 4
    assert max(sum(depths[i] for i in share) for share in shares) == best


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_all_three_matmuls_of_the_loss_take_the_faster_kernel_and_a_hopeless_target_keeps_its_loss(monkeypatch):
    monkeypatch.setattr(kernels, "_MKL_SKIPS_AVX512", True)
    x, head, targets = torch.randn(1, 128, 64, requires_grad=True), torch.randn(600, 64) * 9, torch.arange(128)
    head.requires_grad_()
    with torch.profiler.profile() as profile:
        fused = kernels.cross_entropy(x, head, targets, kernels.Softmax(), is_summed=True)[0][0]
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    plain = F.cross_entropy(x[0] @ head.T, targets, reduction="none")
    assert plain.max() > 200
    assert_close(*([losses, torch.autograd.grad(losses.sum(), [x, head])] for losses in (fused, plain)), 1e-3)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_compiled_matmuls_take_the_faster_kernel_too(monkeypatch):
    monkeypatch.setattr(kernels, "_MKL_SKIPS_AVX512", True)
    x, layer = torch.randn(3, 5, 64, requires_grad=True), linear(64, 96)

    def with_gradients(function):
        out = function(x)
        return out, torch.autograd.grad(out.square().sum(), [x, layer.weight])

    compiled = torch.compile(layer, fullgraph=True)
    assert_close(with_gradients(compiled), with_gradients(layer), 1e-5)
    with torch.profiler.profile() as profile:
        with_gradients(compiled)
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3


@pytest.mark.slow
def test_the_benchmark_of_gpu_check_runs_shrunk_on_a_cpu():
    shrunk = ["--device=cpu", "--compile=False", "--dtype=float32", "--dim=24", "--n_layers=1", "--seq_len=2"]
    rows = execute("bench/gpu.py", "transformer", *shrunk, "--head_dim=2", "--micro_batch=64").stdout.splitlines()[
        -3:-1
    ]
    assert [row.split(" | ")[:2] for row in rows] == [["| `transformer`", "8"], ["| `transformer`", "64"]]


@torch.no_grad()
def test_a_batch_with_no_targets_has_a_loss_of_zero_on_several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    nothing = torch.zeros(0, dtype=torch.long)
    assert tiny("transformer", vocab_size=4097)(Batch(ids(1, 2), nothing, [1], nothing)).sums["loss"] == 0
