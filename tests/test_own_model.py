"""A model of one's own, and keys that change how a stored model is run."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from helpers import (
    MODELS,
    TINY,
    TRANSFORMER,
    ULTRON,
    assert_close,
    batch_of,
    example,
    fine_tune,
    gradients,
    ids,
    logits_of,
    losses,
    pretrain,
    randomize,
    registered,
    scores,
    summary,
    tiny,
)
from published import publish, reload

import export
import looplab
import plot
import sample
import train
from loading.classes import classes
from loading.skeleton import skeleton
from model import Hidden, Recurrence, Transformer, TransformerConfig, run_blocks
from support import archs, code, restore
from support.errors import UserError, printable
from support.files import digest

CONTINUE = ["--init_from=base", *(flag for flag in TINY if not flag.startswith(("--dim", "--n_heads", "--tokenizer")))]


@pytest.fixture
def shared_block(monkeypatch):
    """The model of docs/your-model.md, with a line in ARCHS."""
    Path("shared_block.py").write_text(example("One block"))
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "shared_block", raising=False)
    monkeypatch.setitem(archs.ARCHS, "shared_block", archs._from_file("shared_block", "SharedBlock"))
    return [*TINY, "--arch=shared_block", "--n_loops=3", "--seq_len=64"]


def test_the_docs_exit_gate_weighs_the_losses_and_its_figures_are_logged(shared_block, corpus, monkeypatch):
    Path("exit_gate.py").write_text(example("The losses, weighted"))
    monkeypatch.setitem(archs.ARCHS, "exit_gate", archs._from_file("exit_gate", "ExitGate"))
    run = pretrain(corpus, shared_block, "--arch=exit_gate", "--max_steps=2")
    assert all(
        1 < loop < depth for loop, depth in zip(losses(run, "exit_loop"), losses(run, "mean_depth"), strict=True)
    )

    Path("my_ops.py").write_text("def half(x):\n    return x / 2\n")
    Path("exit_gate.py").write_text(example("The losses, weighted") + "from my_ops import half\n")
    assert {"exit_gate.py", "my_ops.py"} <= code.of_model(looplab.load(run)[0]).keys()

    model, tokens = looplab.load(run, entropy_bonus=0)[0], ids(2, 9)
    model.gate.weight.zero_(), model.gate.bias.zero_()  # half of the tokens that get to a loop exit there
    sums = model(batch_of(tokens, [3, 1]))
    with torch.no_grad():
        loss = {(row, n): model(batch_of(tokens[row, None], [n])).sums["loss"] for row in (0, 1) for n in (1, 2, 3)}
    assert_close(sums.objective.loss, loss[0, 1] / 2 + loss[0, 2] / 4 + loss[0, 3] / 4 + loss[1, 1])
    assert sums.sums["exit_loop"] == pytest.approx(8 * (1.75 + 1))


def test_the_docs_model_trains_resumes_samples_evaluates_and_plots(shared_block, corpus, capsys):
    before = summary(pretrain(corpus, shared_block))["val_loss"]
    after = summary(pretrain(corpus, shared_block, "--max_steps=12"))["val_loss"]
    assert after < before and scores("run", "--n_loops=3,1")[0]["loss"] == pytest.approx(after, abs=1e-5)
    said = capsys.readouterr().out
    assert "resuming from step 6" in said and f"mlp_norm {losses('run', 'mlp_norm')[-1]:.4g}" in said
    assert len(set(losses("run", "mean_depth"))) > 3
    sample.main(["--model=run", "--prompt=the", "--max_new_tokens=20"])
    assert "mean depth 3.00" in capsys.readouterr().err
    plot.main(["run", "--out=run.svg"])
    assert "mlp_norm" in Path("run.svg").read_text()


def test_the_docs_model_runs_each_row_at_its_depth_and_is_traced(shared_block):
    schema, cls = classes("shared_block")
    model, tokens, depths = randomize(cls(schema(dim=16, n_heads=2))), ids(3, 9), [2, 5, 1]
    alone = [batch_of(row[None], [depth]) for row, depth in zip(tokens, depths, strict=True)]
    assert_close(gradients(model, batch_of(tokens, depths)), gradients(model, *alone), 1e-3)
    assert_close(model.trace(tokens, 4).logits[1], model(tokens, n_loops=2), 0)
    assert model.shardable() == []  # ranks would run the block unequally often


@pytest.mark.slow
def test_its_keys_can_be_changed_wherever_it_is_opened(shared_block, corpus, capsys):
    base, tokens = pretrain(corpus, shared_block, "--lr=3e-2", out="base"), ids(1, 9)
    model, tokenizer = looplab.load(base, reinject=False)
    loss = scores(base, "--reinject=False")[0]["loss"]
    assert abs(loss - scores(base)[0]["loss"]) > 1e-3 and not torch.equal(model(tokens), logits_of(base, tokens))

    capsys.readouterr()
    sample.main([f"--model={base}", "--reinject=False", "--prompt=a", "--temperature=0", "--max_new_tokens=9"])
    assert capsys.readouterr().out == printable(f"a{looplab.generate(model, tokenizer, 'a', 9)}\n")
    assert summary(pretrain(corpus, CONTINUE, "--seq_len=64", "--reinject=False"))["base_val_loss"] == pytest.approx(
        loss
    )
    tuned = fine_tune("--reinject=False")
    assert not looplab.load(tuned / "adapter")[0].config.reinject
    assert json.loads((tuned / "config.json").read_text())["reinject"] is False


@pytest.mark.slow
def test_ultrons_loops_and_halting_can_be_changed(corpus):
    base, tokens = pretrain(corpus, ULTRON, "--lr=3e-2", out="base"), ids(1, 9)
    trained = looplab.load(base)[0]
    for n_loops in (1, 12):
        changed = looplab.load(base, n_loops=n_loops)[0]
        assert torch.equal(changed(tokens), trained(tokens, n_loops))
        assert torch.equal(changed(tokens, 5), trained(tokens, 5))
    depths = [scores(base, f"--act_threshold={value}", "--n_loops=20")[0]["mean_depth"] for value in (0.1, 0.99, 0)]
    assert depths[0] < depths[1] < depths[2] == 20
    run = pretrain(corpus, CONTINUE, "--n_loops=7", "--act_threshold=0", "--depth_sampling=fixed")
    assert set(losses(run, "mean_depth")) == {7} and scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"])
    with pytest.raises(UserError, match="act_threshold=0.5 contradicts the model.*halting.w, which was not trained"):
        scores(run, "--act_threshold=0.5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rope_theta=50", "--dim=16"], "dim=16.* contradicts the model, which has .*dim=32"),
        (["--coda_layers=0"], "coda.0.* would be left unused"),
        (["--n_layers=2"], "no effect on arch=ultron"),
        (["--ponder_cost=1"], "not being trained"),
        (["--kv_latent_dim=8"], "no effect with attn_type=gqa"),
        (["--act_threshold=2"], "between 0 and 1"),
    ],
)
@pytest.mark.slow
def test_a_key_that_a_stored_model_cannot_take_is_refused(trained_ultron, flags, message):
    with pytest.raises(UserError, match=message):
        scores(trained_ultron, *flags)


@pytest.mark.slow
def test_a_config_files_keys_still_give_way_to_a_later_init_from(corpus):
    pretrain(corpus, ULTRON, out="base")
    Path("other.py").write_text("n_loops = 5\nponder_cost = 0.5")
    config = looplab.load(pretrain(corpus, ["other.py", *CONTINUE]))[0].config
    assert (config.n_loops, config.ponder_cost) == (3, 0.5)


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2", "qwen3"])
@pytest.mark.slow
def test_changed_keys_reach_an_export(corpus, family):
    publish(family)
    run, tokens = pretrain(corpus, CONTINUE, "--rope_theta=30", "--sliding_window=3"), ids(2, 12)
    export.main([f"--model={run}", "--out_dir=out"])
    with torch.no_grad():
        assert_close(reload("out")(tokens).logits, logits_of(run, tokens))
    assert_close(logits_of("out", tokens), logits_of(run, tokens))


@dataclass
class OddConfig(TransformerConfig):
    gain: float = 1.0  # of the stream
    backprop_loops: int | None = None  # with a meaning of its own
    twice: int = field(init=False, default=2, metadata={"key": False})


class Odd(Transformer):
    """Holds every kind of tensor that is no plain parameter."""

    def __init__(self, config: OddConfig):
        super().__init__(config)
        self.proj = config.gain * torch.eye(config.dim)
        self.drawn = [torch.randn(config.seq_len, config.dim)]
        self.turn = torch.nn.init.orthogonal_(torch.Tensor(config.dim, config.dim))
        self.register_buffer("offset", torch.linspace(-1, 1, config.dim), persistent=False)
        self.register_buffer("order", torch.randperm(config.dim))
        self.register_buffer("updates", torch.tensor(2**40))
        self.layers[1].mlp.up_proj.weight = self.layers[0].mlp.up_proj.weight

    def hidden(self, x, pos, depths, cache):
        x = x @ self.proj @ self.turn + 0.01 * (self.drawn[0][-1] + self.offset)
        return super().hidden(x[..., self.order], pos, depths, cache)

    def after_update(self, tally):
        self.updates += 1
        return {"gain$": self.config.gain, "updates": self.updates - 2**40, "one": torch.ones(1), "pair": [1.0, 2.0]}


@pytest.fixture
def odd(monkeypatch):
    registered(monkeypatch, "odd", Odd)
    return [*TRANSFORMER, "--arch=odd", "--seed=7", "--seq_len=64"]


@pytest.mark.slow
def test_tensors_of_every_kind_reload(odd, corpus):
    base = pretrain(corpus, odd, out="base")
    model, loss = looplab.load(base)[0], summary(base)["val_loss"]
    assert scores(base)[0]["loss"] == pytest.approx(loss, abs=1e-6) != scores(base, "--gain=2")[0]["loss"]
    assert model.updates == 2**40 + 6 and model.layers[1].mlp.up_proj.weight is model.layers[0].mlp.up_proj.weight
    for run in (pretrain(corpus, CONTINUE, "--seq_len=64"), fine_tune()):
        assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-5)
    assert summary("run")["base_val_loss"] == pytest.approx(loss, abs=1e-6)
    with pytest.raises(UserError, match="seq_len=99 contradicts.*drawn differently"):
        scores(base, "--seq_len=99")


def test_a_tensor_that_is_real_on_the_meta_device_is_drawn_under_the_runs_seed(corpus, monkeypatch):
    class Turned(Transformer):
        def __init__(self, config):
            super().__init__(config)
            self.turn = torch.nn.init.orthogonal_(torch.Tensor(config.dim, config.dim))

        def hidden(self, x, pos, depths, cache):
            return super().hidden(x @ self.turn, pos, depths, cache)

    registered(monkeypatch, "turned", Turned)
    run, tokens = pretrain(corpus, TRANSFORMER, "--arch=turned"), ids(1, 5)
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-6)
    assert_close(looplab.load(run, dtype="float64")[0](tokens).float(), logits_of(run, tokens))


@pytest.mark.parametrize("name", MODELS)
def test_our_own_models_are_never_built_in_full_to_be_loaded(name, monkeypatch):
    monkeypatch.setattr("loading.skeleton._in_full", None)
    assert skeleton(MODELS[name][0], tiny(name).config).head.is_meta


def test_a_transformers_subclass_can_use_the_shared_loop():
    class Twice(Transformer):
        def recurrence(self, x, pos, cache):
            return Recurrence(x, lambda h, loop: run_blocks(self.layers, h, pos, cache, loop.t), Hidden)

    model = randomize(Twice(TransformerConfig(dim=16, n_heads=2, n_layers=1, n_loops=2)))
    assert not torch.equal(model(ids(1, 5)), model(ids(1, 5), n_loops=1))


def test_a_tensor_that_the_source_gained_or_lost_is_named(odd, corpus, monkeypatch, capsys):
    run, build = pretrain(corpus, odd), Odd.__init__

    def changed(self, config, gains):
        build(self, config)
        del self.updates
        self.extra = torch.nn.Linear(2, 2) if gains else None

    monkeypatch.setattr(Odd, "__init__", lambda self, config: changed(self, config, gains=False))
    looplab.load(run)
    assert "not used by the model as it is now: updates" in capsys.readouterr().err
    monkeypatch.setattr(Odd, "__init__", lambda self, config: changed(self, config, gains=True))
    with pytest.raises(UserError, match="extra.weight is missing"):
        looplab.load(run)


@pytest.mark.slow
def test_metrics_of_any_kind_reach_the_terminal_and_the_plot(odd, corpus, capsys):
    pretrain(corpus, odd)
    assert "gain$ 1 | updates 6 | one 1 | pair[0] 1 | pair[1] 2 |" in capsys.readouterr().out and losses("run", "pair")[
        0
    ] == [1, 2]
    plot.main(["run", "--out=run.svg", "--panels=gain$,updates,one", "--title=$a_$"])
    assert all(text in Path("run.svg").read_text() for text in ("gain$", "updates", "$a_$"))


def forget(run, *keys):
    """As if the run were from before these keys existed."""
    folder, state = restore.latest(run)
    for part in ("experiment", "model"):
        state[part] = {key: value for key, value in state[part].items() if key not in keys}
    (folder / "state.json").write_text(json.dumps(state | {"checksum": digest(state)}))


@pytest.mark.parametrize("flag", ["--gain=2", "--grad_clip=0.5", "--intermediate_dim=8"])
@pytest.mark.slow
def test_a_key_that_a_run_lacks_counts_as_its_default(odd, corpus, flag):
    forget(pretrain(corpus, odd), "gain", "grad_clip", "intermediate_dim")
    with pytest.raises(UserError, match=f"{flag[2:].partition('=')[0]} was .* and is now"):
        pretrain(corpus, odd, "--max_steps=8", flag)
    assert summary(pretrain(corpus, odd, "--max_steps=8"))["steps"] == 8


def test_a_changed_source_is_said_wherever_the_model_is_opened(shared_block, corpus, capsys):
    run = pretrain(corpus, shared_block)
    scores(run)
    assert "changed" not in capsys.readouterr().err
    with open("shared_block.py", "a") as file:
        file.write("EDITED = True\n")
    scores(run)
    sample.main([f"--model={run}", "--max_new_tokens=1"])
    assert capsys.readouterr().err.count("shared_block.py changed after this model was trained") == 2


@pytest.mark.slow
def test_a_run_records_its_commit_and_torchs_version(corpus, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", "-C", "repo", *identity, *arguments], text=True).strip()

    Path("repo").mkdir()
    monkeypatch.setattr("support.record._ROOT", Path("repo").resolve())
    assert summary(pretrain(corpus, TRANSFORMER, out="none"))["git_commit"] is None
    git("init")
    git("commit", "--allow-empty", "-m", "first")
    assert summary(pretrain(corpus, TRANSFORMER, out="clean"))["git_dirty"] is False
    Path("repo/model.py").touch()
    expected = {"git_commit": git("rev-parse", "HEAD"), "git_dirty": True, "torch_version": torch.__version__}
    for record in (summary(pretrain(corpus, TRANSFORMER)), restore.latest(Path("run"))[1]):
        assert expected.items() <= record.items()


def test_a_best_loss_of_zero_is_remembered(corpus, monkeypatch):
    found = iter([float("nan"), 0.5, 0.0, 0.2, 0.0, 0.1])
    monkeypatch.setattr(train, "score", lambda *_, **__: {"loss": next(found), "bpb": 0.0})
    progress = restore.latest(pretrain(corpus, TRANSFORMER, "--eval_interval=1"))[1]["progress"]
    assert (progress["best_step"], progress["best_loss"]) == (3, 0.0)
