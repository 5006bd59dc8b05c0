import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TRANSFORMER,
    ULTRON,
    ULTRON_MOE,
    assert_close,
    draws_of,
    first_is_quick,
    losses,
    pretrain,
    summary,
    tiny,
    weights,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import train
from extras.chat.examples import Chats
from model import ModelConfig
from support.data.micro_batches import micro_batches
from support.data.sequences import Windows, shuffled
from support.errors import UserError
from support.hardware import World
from support.optim import Muon, orthogonalize
from support.run_files import read_metrics

CPU = World(torch.device("cpu"), torch.float32)


def test_a_run_learns_and_leaves_its_files(corpus, capsys):
    run = pretrain(corpus, ULTRON_MOE, "--max_steps=40", "--eval_interval=20")
    plan, rows, result = capsys.readouterr().out, read_metrics(run), summary(run)
    assert all(word in plan for word in ("parameters", "40 steps", "epochs", "1 x cpu", " left"))
    assert {"loss", "perplexity", "lr", "grad_norm", "tokens_per_second", "flops_per_second", "peak_memory_gb"} < set(
        rows[0]
    )
    assert {"spectral_radius", "mean_depth", "expert_imbalance"} < set(rows[0])
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.2) and result["val_loss"] < 3.2
    assert result["val_bpb"] == pytest.approx(result["val_loss"] / math.log(2))
    assert (result["steps"], result["tokens"], result["flops"]) == (40, 3200, rows[-1]["flops"])
    assert result["params"] > result["params_active"] and result["params"] - result["params_non_embedding"] == 256 * 32
    assert (run / "TRAINING_COMPLETE").exists() and (run / "checkpoints/step_000040/model.pt").exists()
    assert weights(run)["core.0.mlp.selection_bias"].abs().max() > 0


def test_config_json_repeats_the_run(corpus):
    run = pretrain(corpus, ULTRON_MOE, "--overwrite", "--epochs=0.02", "--dtype=auto")
    config = json.loads((run / "config.json").read_text())
    assert config["dtype"] == "auto" and config["epochs"] == 0.02 and not {"max_steps", "overwrite"} & set(config)
    train.main([str(run / "config.json"), "--out_dir=again"])
    assert losses("again") == losses(run)


@pytest.mark.parametrize(
    "flag", first_is_quick(["--micro_batch=1", "--micro_batch=3", "--gradient_checkpointing=True"])
)
@pytest.mark.slow
def test_the_layout_changes_nothing(corpus, flag):
    runs = pretrain(corpus, ULTRON_MOE), pretrain(corpus, ULTRON_MOE, flag, out="other")
    for key in ("loss", "grad_norm", "mean_depth", "expert_imbalance", "flops", "val_loss"):
        assert losses(runs[1], key) == pytest.approx(losses(runs[0], key), abs=1e-4)


def test_the_gradient_is_that_of_the_mean_over_all_targets(corpus, monkeypatch):
    seen = {}

    def spy(s, module, draws, *others, update=train.update):
        inputs, targets = (torch.tensor(np.stack([draw.example[part] for draw in draws])) for part in (0, 1))
        loss = torch.nn.functional.cross_entropy(module.logits(inputs)[0].mT, targets)
        grads = torch.autograd.grad(loss, list(module.parameters()))
        seen.update(loss=loss.item(), grad_norm=torch.nn.utils.get_total_norm(grads).item())
        return update(s, module, draws, *others)

    monkeypatch.setattr(train, "update", spy)
    row = read_metrics(pretrain(corpus, TRANSFORMER, "--max_steps=1", "--micro_batch=2"))[0]
    assert {key: row[key] for key in seen} == pytest.approx(seen, rel=1e-5)


@pytest.mark.parametrize("dtype", first_is_quick(["bfloat16", "float16"]))
@pytest.mark.parametrize("model", [ULTRON_MOE, [*ULTRON, "--act_threshold=0", "--backprop_loops=1"]])
@pytest.mark.slow
def test_16_bit_steps_follow_float32(corpus, model, dtype):
    runs = pretrain(corpus, model), pretrain(corpus, model, f"--dtype={dtype}", out="half")
    assert losses(runs[1]) == pytest.approx(losses(runs[0]), abs=0.03)
    assert losses(runs[1], "grad_norm") == pytest.approx(losses(runs[0], "grad_norm"), rel=0.1)


@pytest.mark.slow
def test_max_flops_buys_steps_by_the_expected_depth(corpus):
    result = summary(pretrain(corpus, ULTRON, "--max_flops=2e9"))
    assert result["flops"] == pytest.approx(2e9, rel=0.06) and result["steps"] > 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_stepz=3"], "max_stepz.*did you mean max_steps"),
        (["--block_size=3"], "did you mean seq_len"),
        (["--dim=wide"], "dim takes a whole number"),
        (["--n_heads=5"], "n_heads=5 must divide dim"),
        (["--n_heads=4", "--n_kv_heads=3"], "n_kv_heads=3"),
        (["--seq_len=20000"], "less than one window of seq_len"),
        (["--device=cuda:99"], "device"),
        (["--n_layers=3"], "n_layers=3 has no effect on arch=ultron"),
        (["--expert_dim=8"], "expert_dim has no effect with n_experts=0"),
        (["--muon_lr=0.1"], "muon_lr has no effect"),
        (["--backprop_loops=2"], "act_threshold=0"),
        (["--warmup_steps=6"], "warmup_steps"),
        (["--batch_size=0"], "batch_size=0"),
        (["--arch=mamba"], "arch takes"),
        (["--min_lr=1"], "min_lr"),
    ],
)
def test_bad_settings_are_refused_before_training(corpus, flags, message):
    with pytest.raises(UserError, match=message):
        pretrain(corpus, ULTRON, *flags)
    assert not Path("run").exists()


def test_ids_beyond_the_vocabulary_are_refused():
    for name in ("train.bin", "val.bin"):
        np.arange(300, dtype=np.uint16).tofile(name)
    with pytest.raises(UserError, match="id 299, beyond the tokenizer's vocabulary of 256"):
        pretrain(".", TRANSFORMER[:-2] + TRANSFORMER[-1:])


@pytest.mark.parametrize("name", ["quickstart", "shakespeare_cpu", "transformer", "ultron_small", "ultron_moe"])
def test_each_pretraining_config_takes_a_step(corpus, name):
    small = ["--tokenizer=bytes", "--dim=48", "--seq_len=16", "--batch_size=2", "--max_steps=1", "--eval_tokens=16"]
    small += ["--micro_batch=2", "--gradient_checkpointing=False"]  # auto has its own tests
    assert summary(pretrain(corpus, [str(ROOT / f"config/{name}.py"), *small, "--val_fraction=0.005"]))["steps"] == 1


def test_a_later_arch_replaces_a_config_files_model(corpus):
    run = pretrain(corpus, ["config/quickstart.py", *TRANSFORMER, "--arch=transformer"])
    assert "n_loops" not in json.loads((run / "config.json").read_text())


@pytest.mark.parametrize(("schedule", "halfway"), [("cosine", 0.55), ("linear", 0.55), ("wsd", 1.0)])
def test_schedules(schedule, halfway):
    s = train.Settings("x", lr=1.0, schedule=schedule, warmup_steps=0.2)
    rates = [train.learning_rate(s, step, 1000) for step in (0, 199, 600, 999)]
    assert rates == pytest.approx([0.005, 1.0, halfway, 0.1], abs=0.003)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 300), st.integers(0, 2**40))
def test_an_epoch_visits_every_row_once(n, seed):
    first, second = ([shuffled(epoch * n + i, n, seed) for i in range(n)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(n))
    assert n < 20 or first not in (second, sorted(first))


@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.parametrize("packing", [False, True])
def test_ranks_share_every_target_once_in_equally_many_micro_batches(ranks, packing):
    windows = Windows(np.arange(43), 8, ragged=True)
    draws, sharing = draws_of(windows, [1] * len(windows)), "packed" if packing else "padded"
    worlds = [World(CPU.device, CPU.dtype, rank, ranks) for rank in range(ranks)]
    dealt = [list(micro_batches(draws, 2, ModelConfig(seq_len=8), world, sharing)) for world in worlds]
    batches = [batch for share in dealt for batch, _ in share]
    assert len({len(share) for share in dealt}) == 1
    assert sorted(torch.cat([batch.targets for batch in batches]).tolist()) == list(range(1, 43))
    for batch in batches:
        inputs = batch.tokens.flatten() if batch.scored is None else batch.tokens.flatten()[batch.scored]
        assert torch.equal(inputs + 1, batch.targets) and batch.tokens.numel() <= 16


@pytest.mark.parametrize("packing", [False, True])
def test_the_targets_are_the_trained_tokens(packing):
    rows = Chats([(np.arange(6), np.array([0, 0, 1, 1, 0, 1], bool)), (np.arange(6, 9), np.array([1, 0, 1], bool))])
    [(batch, _)] = micro_batches(
        draws_of(rows, [1, 1]), 2, ModelConfig(seq_len=8), CPU, "packed" if packing else "padded"
    )
    assert batch.targets.tolist() == [2, 3, 5, 8] and batch.tokens.flatten()[batch.scored].tolist() == [1, 2, 4, 7]
    assert [rows.size(0), rows.size(1)] == [(5, 3), (2, 1)]


def test_muon_agrees_with_torchs():
    layer, reference = torch.nn.Linear(24, 40, bias=False), torch.nn.Linear(24, 40, bias=False)
    reference.load_state_dict(start := {"weight": layer.weight.detach().clone()})
    ours = Muon([layer.weight], lr=0.02, weight_decay=0.1, dtype=torch.float32)
    theirs = torch.optim.Muon(reference.parameters(), lr=0.02, momentum=0.9, weight_decay=0.1)
    for _ in range(4):
        reference.weight.grad = torch.randn(40, 24)
        layer.weight.grad = reference.weight.grad.clone()
        ours.step()
        theirs.step()
    assert (layer.weight - reference.weight).norm() < 0.03 * (reference.weight - start["weight"]).norm()
    assert_close(torch.linalg.svdvals(orthogonalize(torch.randn(3, 8, 30), torch.float32)), torch.ones(3, 8), 0.2)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_only_matrices_decay(optimizer):
    model = tiny("experts")
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    for each in train.make_optimizers(train.Settings("x", optimizer=optimizer, lr=0.1), model, CPU):
        each.step()
    still = {name for name, p in model.named_parameters() if torch.equal(p, before[name])}
    others = {"injection.a", "injection.delta", "halting.w", "halting.b", "loop_lora.scales"}
    assert still == others | {name for name in before if "norm" in name or "router" in name}


def test_only_rows_of_one_depth_are_packed_together():
    rows = Chats([(np.full(3, i), np.ones(3, bool)) for i in range(4)])
    dealt = [
        batch for batch, _ in micro_batches(draws_of(rows, [2, 5, 2, 5]), 1, ModelConfig(seq_len=8), CPU, "packed")
    ]
    assert [(batch.depths, batch.tokens.unique().tolist()) for batch in dealt] == [([5], [1, 3]), ([2], [0, 2])]
