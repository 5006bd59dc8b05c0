"""loop_loss=every: the objective is the mean of the losses after each loop that carries gradient."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TRANSFORMER, ULTRON, assert_close, batch_of, flops_of, gradients, ids, losses, pretrain, tiny

import train
from extras.flop_check import claimed_and_counted
from model import Batch
from support import kernels
from support.errors import UserError


def by_separate_runs(model, tokens, depths):
    """Each sequence alone, run once for each of its loops that is trained."""
    total = 0
    for row, depth in zip(tokens, depths, strict=True):
        trained = min(depth, model.config.backprop_loops or depth)
        backprop_loops = model.config.backprop_loops
        for n in range(1, trained + 1):
            model.config.backprop_loops = n
            logits = model(row[:-1], depth - trained + n)[0]
            total = total + F.cross_entropy(logits, row[1:], reduction="sum") / trained
        model.config.backprop_loops = backprop_loops
    return total


@pytest.mark.parametrize(
    ("name", "depths"),
    [
        ("ultron", [3, 3, 3]),
        ("ultron", [2, 4, 1]),
        ("truncated", [1, 5, 3]),
        ("experts", [2, 3, 1]),
        ("injected", [3, 1, 2]),
        ("looped", [2, 2, 2]),
    ],
)
def test_it_equals_a_run_at_each_depth(name, depths):
    model, tokens = tiny(name, loop_loss="every"), ids(3, 9)
    objective, found = gradients(model, batch_of(tokens, depths))
    model.zero_grad()
    expected = by_separate_runs(model, tokens, depths)
    expected.backward()
    assert objective == pytest.approx(expected.item(), rel=1e-5)
    assert_close(found, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}, 1e-3)
    assert_close(model(batch_of(tokens, depths)).sums["loss"], tiny(name)(batch_of(tokens, depths)).sums["loss"])


def test_it_takes_one_pass_and_only_the_scored_positions():
    model, tokens, calls = tiny("halting", loop_loss="every"), ids(2, 6), []
    model.core[0].register_forward_hook(lambda _, inputs, out: calls.append(len(inputs[0])))
    sums = model(Batch(tokens, torch.tensor([1, 2, 3]), [2, 4], torch.tensor([0, 7, 11])))
    assert calls == [2, 2, 1, 1] and sums.objective.loss.isfinite()


def test_wide_logits_are_not_kept_and_give_the_same_gradients(monkeypatch):
    def run():
        model, widths = tiny("ultron", loop_loss="every"), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (widths.append(t.shape[-1:]), t)[1], lambda t: t):
            objective = model(batch_of(ids(2, 9), [3, 2])).objective.loss
        objective.backward()
        return model.embed_tokens.weight.grad, (len(model.head),) in widths

    plain, kept_logits = run()
    monkeypatch.setattr(kernels, "_WIDE_LOGITS", 1)
    monkeypatch.setattr(kernels, "_LOGITS_A_CHUNK", {"cpu": 1000})
    chunked, keeps_logits = run()
    assert kept_logits and not keeps_logits
    assert_close(chunked, plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ultron", "truncated", "repeated"])
def test_its_heads_and_codas_are_in_the_flops(name):
    every, last = (tiny(name, loop_loss=kind, vocab_size=2000) for kind in ("every", "last"))
    claimed = flops_of(every, 16, 4)
    heads = 6 * every.head.numel() * every.config.trained_loops(4)
    assert claimed == pytest.approx(16 * (claimed_and_counted(every, 16, 4)[1] + heads), rel=0.02)
    assert claimed > 1.3 * flops_of(last, 16, 4)


@pytest.mark.slow
def test_a_run_logs_the_last_loops_loss_and_learns_otherwise(corpus):
    last, every = (pretrain(corpus, ULTRON, f"--loop_loss={kind}", out=kind) for kind in ("last", "every"))
    assert losses(every)[0] == pytest.approx(losses(last)[0]) and losses(every)[-1] != losses(last)[-1]
    with pytest.raises(UserError, match="no shared loop"):
        pretrain(corpus, TRANSFORMER, "--loop_loss=every")


@pytest.mark.slow
def test_it_compiles_on_a_board_with_gradient_checkpointing():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model = tiny("truncated", loop_loss="every", causal=False, grid="9x9", attend_to=("row", "box"), coda_layers=0)
    batch = Batch(ids(3, 81), ids(3, 81, seed=2).flatten(), depths=[3, 2, 3])
    expected = gradients(model, batch)
    for block in model.blocks():
        block.checkpointed = True
    with torch.compiler.set_stance(force_backend="aot_eager"):
        train.compile_model(model, use_fsdp=True)
        assert_close(gradients(model, batch), expected, 1e-2)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and not torch._dynamo.utils.counters["graph_break"]
