"""What a run would cost, and the values that `auto` takes from that."""

import json
import os
import re

import pytest
from helpers import ROOT, TRANSFORMER, ULTRON_MOE, assert_close, fine_tune, losses, pretrain, summary, weights
from published import publish

import train

AUTO = ["--micro_batch=auto", "--gradient_checkpointing=auto"]
LARGE = ["--tokenizer=bytes", "--arch=ultron", "--dim=256", "--n_heads=4", "--batch_size=12", "--max_steps=9"]
LARGE += ["--seq_len=512", "--device=cpu", "--dtype=float32", "--val_fraction=0.1"]


def dry(capsys, *flags):
    train.main([*flags, "--dry_run"])
    out, err = capsys.readouterr()
    return json.loads(out.splitlines()[-1]), err


@pytest.mark.slow
def test_the_flagship_is_planned_with_no_network_and_nothing_written(capsys):
    plan, said = dry(capsys, str(ROOT / "config/ultron_moe.py"), "--ranks=8", "--device=cuda")
    assert (plan["params"], plan["steps"], plan["tokens"]) == (102_549_121, 10_000, 10_000 * 64 * 1024)
    assert (plan["rank_rows"], plan["micro_batch"], plan["gradient_checkpointing"]) == (8, 8, False)
    assert plan["disk_gb"] == pytest.approx(1.4 + 5 * 12 * 0.1025, rel=0.01) and plan["idle_share"] < 0.03
    assert "was not fetched" in said and "warning" not in said and not os.listdir()


@pytest.mark.slow
def test_the_plan_is_that_of_the_real_run(corpus, capsys):
    flags = [*TRANSFORMER, "--save_interval=2", "--dim=128"]
    plan, _ = dry(capsys, *flags, f"--data={corpus}")
    run = pretrain(corpus, flags)
    assert all(plan[key] == pytest.approx(summary(run)[key]) for key in ("params", "steps", "tokens", "flops"))
    assert plan["disk_gb"] * 1e9 == pytest.approx(sum(path.stat().st_size for path in run.rglob("*.pt")), rel=0.03)


@pytest.mark.slow
def test_auto_takes_fewer_rows_and_only_then_recomputes(corpus, capsys):
    def chosen(gb, *flags):
        plan, said = dry(capsys, *LARGE, *AUTO, f"--data={corpus}", f"--max_memory_gb={gb}", *flags)
        assert (plan["memory_gb"] <= gb) == ("warning" not in said)
        return plan["micro_batch"], plan["gradient_checkpointing"]

    assert chosen(100) == (12, False)
    assert chosen(4) == (3, False)
    assert chosen(1.2) == (3, True)
    assert chosen(4, "--micro_batch=12") == (12, True)
    assert chosen(0.1) == (1, True)


@pytest.mark.slow
def test_a_dry_run_says_what_a_layout_wastes_and_when_it_does_not_fit(corpus, capsys):
    assert dry(capsys, *TRANSFORMER, f"--data={corpus}", "--ranks=4")[0]["idle_share"] == pytest.approx(1 - 5 / 8)
    assert "micro_batch=auto" in dry(capsys, *TRANSFORMER, f"--data={corpus}", "--max_memory_gb=0.1")[1]


@pytest.mark.slow
def test_auto_changes_nothing_that_is_learned(corpus, capsys):
    plain = pretrain(corpus, ULTRON_MOE, out="plain")
    tight = pretrain(corpus, ULTRON_MOE, *AUTO, "--max_memory_gb=0.1", out="tight")
    assert "micro_batch=1, gradient_checkpointing=True" in capsys.readouterr().out
    assert_close(losses(tight), losses(plain))


@pytest.mark.slow
def test_a_run_with_auto_resumes_exactly(corpus):
    flags = [*ULTRON_MOE, *AUTO, "--save_interval=3", "--dropout=0.1"]
    run = pretrain(corpus, flags)
    expected = {name: tensor.clone() for name, tensor in weights(run).items()}
    (run / "TRAINING_COMPLETE").unlink()
    (run / "checkpoints/step_000006").rename("last")
    assert_close(weights(pretrain(corpus, flags)), expected, 0)


@pytest.mark.parametrize("flag", ["--use_4bit=False", "--use_4bit=True", "--packing=False"])
@pytest.mark.slow
def test_a_fine_tune_takes_auto(flag, capsys):
    publish("llama")
    given, auto = fine_tune(flag, "--lora_dropout=0", out="given"), fine_tune(flag, "--lora_dropout=0", *AUTO)
    assert re.search(r"micro_batch=\d, ", capsys.readouterr().out.partition("finished")[2])
    assert_close(losses(auto), losses(given))
