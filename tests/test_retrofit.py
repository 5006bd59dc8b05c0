"""A pretrained model that gains new parts: the retrofit of docs/your-model.md."""

import re
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from helpers import (
    ROOT,
    TINY,
    assert_close,
    batch_of,
    fine_tune,
    gradients,
    ids,
    logits_of,
    losses,
    pretrain,
    scores,
    stop_after,
    summary,
    tiny,
    weights,
)
from published import publish

import export
from support import archs
from support.errors import UserError

SOURCE = re.search(r'```python\n("""With g the looped.*?)```', (ROOT / "docs/your-model.md").read_text("utf-8"), re.S)[
    1
]
RETROFIT = [flag for flag in TINY if not flag.startswith(("--dim", "--n_heads", "--tokenizer"))]
RETROFIT += ["--init_from=base", "--arch=retrofit", "--loop_layers=1:", "--max_steps=4"]


def add_retrofit(monkeypatch, source=SOURCE):
    Path("retrofit.py").write_text(source)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "retrofit", raising=False)
    monkeypatch.setitem(archs.ARCHS, "retrofit", archs._from_file("retrofit", "Retrofit"))


def stopped_and_resumed(corpus, monkeypatch, *flags):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_after(patch, 2)
        pretrain(corpus, RETROFIT, *flags, out="resumed")
    return pretrain(corpus, RETROFIT, *flags, out="resumed")


def test_it_starts_as_the_base_trains_resumes_and_is_scored_by_depth(corpus, monkeypatch, capsys):
    publish("llama")
    add_retrofit(monkeypatch)
    run = pretrain(corpus, RETROFIT)
    assert "not in init_from: gate, adapter.weight\n" in capsys.readouterr().out
    unlooped = pretrain(corpus, RETROFIT[:-3], "--max_steps=1", out="unlooped")
    assert losses(run)[0] == pytest.approx(losses(unlooped)[0], abs=1e-6)
    assert summary(run)["val_loss"] < summary(run)["base_val_loss"] == summary(unlooped)["base_val_loss"]
    assert weights(run)["gate"].all() and weights(run)["adapter.weight"].all()
    assert_close(weights(stopped_and_resumed(corpus, monkeypatch)), weights(run), 0)
    by_depth = [line["loss"] for line in scores(run, "--n_loops=1,2,3")]
    assert len(set(by_depth)) == 3 and by_depth[1] == pytest.approx(summary(run)["val_loss"], abs=1e-5)


@pytest.mark.slow
def test_only_its_new_parts_can_be_trained_and_it_exports(corpus, monkeypatch):
    publish("llama")
    frozen = "self.requires_grad_(False)\n        self.register_buffer('drawn', torch.randn(3))\n        self.adapter ="
    add_retrofit(monkeypatch, SOURCE.replace("self.adapter =", frozen))
    flags = ["--backprop_loops=1", "--loop_loss=every", "--depth_sampling=poisson", "--lr=0.1"]
    run = pretrain(corpus, RETROFIT, *flags)
    assert weights(run).keys() == {"gate", "adapter.weight", "drawn"}
    assert_close(weights(stopped_and_resumed(corpus, monkeypatch, *flags)), weights(run), 0)
    assert not weights(pretrain(corpus, RETROFIT, "--seed=1", out="other"))["drawn"].equal(weights(run)["drawn"])

    export.main([f"--model={run}", "--out_dir=out"])
    theirs, tokens = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True), ids(2, 9)
    assert_close(theirs(tokens).logits, logits_of(run, tokens))
    assert (logits_of(run, tokens) - logits_of("base", tokens)).abs().max() > 0.01

    assert losses(fine_tune(f"--init_from={run}", "--seq_len=64"))


def test_a_tensor_that_the_base_itself_should_have_is_still_missed(corpus, monkeypatch):
    publish("llama")
    add_retrofit(monkeypatch)
    tensors = safetensors.torch.load_file("base/model.safetensors")
    del tensors["model.norm.weight"]
    safetensors.torch.save_file(tensors, "base/model.safetensors")
    with pytest.raises(UserError, match=r"lacks the tensor model\.norm\.weight"):
        pretrain(corpus, RETROFIT)


@pytest.mark.slow
def test_a_dry_run_lists_the_pretrained_tensors_that_a_wrapper_would_lose(corpus, monkeypatch, capsys):
    publish("llama")
    add_retrofit(
        monkeypatch, SOURCE.replace("self.gate =", "self.norm = nn.Sequential(self.norm)\n        self.gate =")
    )
    pretrain(corpus, RETROFIT, "--dry_run")
    assert "not in this model: norm.weight\n" in capsys.readouterr().out


def test_repeated_layers_get_gradient_only_in_their_last_passes():
    model, batch = tiny("repeated", backprop_loops=1, tie_embeddings=False), batch_of(ids(2, 9), [3, 3])
    _, found = gradients(model, batch)

    model.zero_grad()
    x, pos = model.embed(batch.tokens)
    for i in (0, 1, 1):
        x = model.layers[i](x, pos).stream.detach()
    for i in (1, 2):
        x = model.layers[i](x, pos).stream
    logits = model.norm(x).flatten(0, 1) @ model.head.T
    torch.nn.functional.cross_entropy(logits, batch.targets, reduction="sum").backward()
    expected = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    assert_close(found, expected)  # with zeros before the loop, and not None, which DDP would wait for

    saved = tiny("repeated").flops(8, 3, True) - tiny("repeated", backprop_loops=1).flops(8, 3, True)
    assert saved == 2 * 2 * (model.flops(8, 2, False) - model.flops(8, 1, False))  # two passes' backward


DRIFTING = """

class Drifting(Retrofit):
    def __init__(self, config: RepeatedConfig):
        super().__init__(config)
        self.requires_grad_(False)
        self.adapter.requires_grad_(True)
        self.register_buffer("shift", torch.zeros(config.dim))

    def recurrence(self, x, pos, cache):
        return super().recurrence(x + self.shift, pos, cache)

    def after_update(self, tally):
        self.shift += 0.05
        self.gate.data += 0.1  # frozen, and moved without a gradient
        return {}
"""


@pytest.mark.parametrize("second", ["frozen", "lora"])
def test_whatever_training_changes_comes_back(second, corpus, monkeypatch):
    publish("llama")
    add_retrofit(monkeypatch, SOURCE + DRIFTING)
    monkeypatch.setitem(archs.ARCHS, "retrofit", archs._from_file("retrofit", "Drifting"))
    pretrain(corpus, RETROFIT, out="first")

    def train_on(out):
        if second == "lora":
            return fine_tune("--init_from=first", "--seq_len=64", "--eval_interval=1", "--lr=1e-4", out=out)
        return pretrain(corpus, RETROFIT, "--init_from=first", out=out)

    run = train_on("second")
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-5)
    assert weights(run)["shift"].tolist() == pytest.approx([0.4] * 32) and "embed_tokens.weight" not in weights(run)
    assert weights(run)["gate"].tolist() == pytest.approx([0.8] * 32)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_after(patch, 2)
        train_on("resumed")
    assert_close(weights(train_on("resumed")), weights(run), 0)

    export.main([f"--model={run}", "--out_dir=exported", "--dtype=float32"])
    for other in ["exported", *[run / "adapter"] * (second == "lora")]:
        assert_close(logits_of(other, ids(1, 6)), logits_of(run, ids(1, 6)), 1e-5)
