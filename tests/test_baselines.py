"""The figures that comparisons rest on: the base's loss, the FLOPs, the depths, and a seeded evaluation."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import (
    MODELS,
    TASK,
    TINY,
    TRANSFORMER,
    ULTRON,
    fine_tune,
    first_is_quick,
    losses,
    pretrain,
    registered,
    scores,
    summary,
    tiny,
)
from published import publish

import export
import sweep
import train
from extras.flop_check import claimed_and_counted
from loading.models import open_model
from model import Hidden, Recurrence, Transformer, TransformerConfig, run_blocks
from support.errors import UserError


@dataclass
class NoisyConfig(TransformerConfig):
    n_loops: int = 4


class Noisy(Transformer):
    """It starts from a random state, and does not say that its blocks run n_loops times."""

    def __init__(self, config: NoisyConfig):
        super().__init__(config)

    def recurrence(self, x, pos, cache):
        def step(h, loop):
            return run_blocks(self.layers, h, pos, cache, loop.t)

        return Recurrence(x + torch.randn_like(x), step, Hidden)


@pytest.fixture
def noisy(monkeypatch):
    registered(monkeypatch, "noisy", Noisy)
    return [*TINY, "--arch=noisy", "--n_layers=2", "--max_steps=1"]


def test_the_base_is_scored_without_a_subclass_recurrence(noisy, corpus):
    base = pretrain(corpus, TRANSFORMER, out="base")
    run = pretrain(corpus, noisy, "--init_from=base")
    assert summary(run)["base_val_loss"] == pytest.approx(summary(base)["val_loss"], abs=1e-6)


@pytest.mark.slow
def test_a_looped_4_bit_run_has_the_base_losses_of_an_unlooped_one():
    publish("llama")
    plain, looped = fine_tune("--use_4bit", out="plain"), fine_tune("--use_4bit", "--loop_layers=:")
    for key in ("base_val_loss", "base_test_loss"):
        assert summary(looped)[key] == pytest.approx(summary(plain)[key], abs=1e-6)


def test_the_same_command_scores_a_random_model_the_same(noisy, corpus):
    run = pretrain(corpus, noisy)
    first, again, other = (scores(run, *flags)[0]["loss"] for flags in ([], [], ["--seed=1"]))
    assert first == again != other


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_our_models_count_their_flops_as_torch_does(name):
    model = tiny(name)
    claimed, counted = claimed_and_counted(model, 32, model.config.n_loops)
    assert claimed == pytest.approx(counted, rel=0.15)


def test_a_window_counts_only_the_keys_that_it_sees():
    whole, windowed = (tiny("transformer", sliding_window=n).flops(32, 1, backward=False) for n in (0, 4))
    assert whole - windowed == 2 * 4 * 32 * (32 - 4)  # in two layers, two matmuls of width 32 over 28 keys


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "deepseek_v3"])
def test_so_do_the_pretrained_ones(family):
    publish(family)
    model = open_model("base").skeleton()
    claimed, counted = claimed_and_counted(model, 32, 1)
    assert claimed == pytest.approx(counted, rel=0.15)


@pytest.mark.parametrize(("script", "flags"), [(train, []), (sweep, ["--over=seed=0,1"])])
@pytest.mark.slow
def test_a_plan_warns_of_flops_that_are_far_off(noisy, corpus, script, flags, capsys, monkeypatch):
    monkeypatch.setattr(Noisy, "flops", lambda *arguments: Transformer.flops(*arguments))
    for depth, warnings in ((4, 1), (1, 0)):
        script.main([*noisy, f"--data={corpus}", f"--n_loops={depth}", "--n_layers=1", "--dry_run", *flags])
        assert capsys.readouterr().err.count("warning: by Noisy.flops") == warnings


@pytest.mark.slow
def test_the_plan_has_the_true_mean_of_geometric_depths(corpus, capsys):
    flags = [*ULTRON, "--depth_sampling=geometric", "--n_loops=8", "--act_threshold=0", "--batch_size=64"]
    mean = 8 * (1 - (7 / 8) ** 16)  # the sum of P(depth > k) for k < 16
    train.main([*flags, f"--data={corpus}", "--dry_run"])
    said = capsys.readouterr().out
    plan, run = json.loads(said.splitlines()[-1]), pretrain(corpus, flags)
    assert plan["mean_depth"] == pytest.approx(sum(losses(run, "mean_depth")) / 6) == pytest.approx(mean, abs=0.5)
    assert plan["flops"] == pytest.approx(summary(run)["flops"])


@pytest.mark.parametrize(
    ("flags", "loops"),
    first_is_quick(
        [
            (["--min_loops=5"], [5, 14]),
            (["--depth_sampling=poisson", "--n_loops=4", "--min_loops=3"], [3, 8]),
            (["--depth_sampling=fixed", "--n_loops=4", "--min_loops=2", "--loops_from=0.5"], [2, 4]),
        ]
    ),
)
def test_the_trained_range_starts_at_min_loops(flags, loops, few_validation_problems):
    run = pretrain("task:s3", TASK, "--max_steps=2", *flags)
    scores(run, "--difficulty=2", "--n_loops=1,2", "--limit=2")
    assert json.loads((run / "grid.json").read_text())["trained"]["n_loops"] == loops


def test_sizes_that_would_hang_are_refused(corpus):
    run = pretrain(corpus, TRANSFORMER, "--max_steps=1")
    for call, limit in (
        (lambda: sweep.main([*TRANSFORMER, "--over=seed=0", "--jobs=100000000"]), "1,024"),
        (lambda: pretrain("task:s3", TASK, "--difficulty=1..1000000000", out="task"), "10,000"),
        (lambda: scores(run, "--data=task:s3", "--difficulty=1000000000"), "10,000"),
        (lambda: pretrain(corpus, TRANSFORMER, "--dry_run", "--ranks=100000"), "4,096"),
        (lambda: export.main([f"--model={run}", "--loop_layers=:", "--n_loops=100000", "--out_dir=big"]), "1,024"),
    ):
        with pytest.raises(UserError, match=limit):
            call()
    assert not Path("big").exists()
