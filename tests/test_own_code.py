"""A stored model runs the code that made it, and options do what they say for a model of one's own."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, TRANSFORMER, example, losses, pretrain, scores, summary
from test_sweep import in_process, table  # noqa: F401

import export
import looplab
import sweep
import train
from configurator import Arguments
from loading.model_files import RELEASED_RECIPES
from support import archs, code
from support.errors import UserError
from support.files import write_json

OWN = [*TINY, "--n_loops=2", "--lr=2e-2", "--arch=net.py"]
WITH_A_HELPER = example("One block").replace("h = h + e", "h = h + GAIN * e") + "from gains import GAIN\n"


@pytest.fixture(autouse=True)
def net(in_a_scratch_folder):
    Path("net.py").write_text(WITH_A_HELPER)
    Path("gains.py").write_text("GAIN = 1")


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.usefixtures("few_validation_problems")
def test_an_edited_copy_of_a_recipe_is_never_taken_for_the_recipe():
    Path("mine").mkdir()
    edit(shutil.copy(ROOT / "recipes/trm.py", "mine"), "x + y + z, pos", "3 * x - y + z, pos")
    flags = [str(ROOT / "config/trm.py"), "--dim=24", "--intermediate_dim=24", "--latent_steps=1", "--test_loops=4"]
    run = pretrain("task:sudoku", flags, "--arch=mine/trm.py", "--max_steps=4", "--batch_size=2", "--dtype=float32")
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-6)
    export.main(["--model=run", "--out_dir=out"])
    train.main(["run/config.json", "--max_steps=5"])
    assert all("3 * x" in Path(path).read_text() for path in ["out/trm.py", "run/checkpoints/step_000005/code/trm.py"])

    shutil.copytree("run", "copy")  # as a stranger's would be, whose .paths is not to be trusted
    with pytest.raises(
        UserError, match="--arch=copy/checkpoints/step_000005/code/trm.py .* or --arch=.*recipes/trm.py"
    ):
        scores("copy")


@pytest.mark.parametrize(("file", "old", "new"), [("gains.py", "1", "2"), ("net.py", "h + GAIN", "h - GAIN")])
def test_after_an_edit_the_user_has_to_choose(corpus, file, old, new):
    run, kept = pretrain(corpus, OWN), "--arch=run/checkpoints/step_000006/code/net.py"
    export.main(["--model=run", "--out_dir=out"])
    Path(file).write_text(Path(file).read_text() + "\n# A comment is no edit\n")
    [expected] = scores("out", f"--data={corpus}")
    edit(file, old, new)
    for use in (
        lambda: scores(run),
        lambda: scores("out", f"--data={corpus}"),
        lambda: looplab.load(run),
        lambda: export.main(["--model=run", "--out_dir=again"]),
        lambda: train.main(["run/config.json", "--max_steps=9"]),
    ):
        with pytest.raises(UserError, match="pass --arch=.*/code/net.py .* or --arch=.*net.py"):
            use()
    assert (
        scores(run, f"--data={corpus}", kept)
        == scores("out", f"--data={corpus}", "--arch=out/code/net.py")
        == [expected]
    )
    assert scores(run, f"--data={corpus}", "--arch=net.py") != [expected]
    assert not list(run.rglob("__pycache__"))


def test_its_own_options_can_be_given_in_a_new_process(corpus):
    pretrain(corpus, OWN)
    archs.ARCHS.pop("net.py")
    assert not looplab.load("run", reinject=False)[0].config.reinject


def test_an_export_of_0_4_is_checked_against_the_file_in_it(corpus):
    export.main([f"--model={pretrain(corpus, OWN)}", "--out_dir=out"])
    config = json.loads(Path("out/config.json").read_text())
    write_json(Path("out/config.json"), {key: config[key] for key in config if key != "source"})
    looplab.load("out")
    edit("net.py", "h + GAIN", "h - GAIN")
    with pytest.raises(UserError, match="has changed"):
        looplab.load("out")


def test_todays_recipes_are_listed_so_that_their_runs_open_in_later_releases():
    hashes = code.hashes({path.name: path.read_bytes() for path in ROOT.glob("recipes/*.py")})
    assert {name: digest for name, digest in hashes.items() if digest not in RELEASED_RECIPES} == {}


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_sweep_sees_an_edited_constant_in_a_helper(corpus):
    sweep.main([*OWN, f"--data={corpus}", "--over=seed=0"])
    edit("gains.py", "1", "2")
    with pytest.raises(UserError, match="gains.py changed"):
        sweep.main([*OWN, f"--data={corpus}", "--over=seed=0,1"])


def test_a_new_parameter_is_refused_on_resuming_and_the_finished_run_stays_as_it_was(corpus):
    before = {path: path.read_bytes() for path in pretrain(corpus, OWN).rglob("*") if path.is_file()}
    edit("net.py", "self.block = Block(config)", "self.block, self.spare = Block(config), Block(config).mlp")
    with pytest.raises(UserError, match="has gained spare.gate_proj.weight"):
        pretrain(corpus, OWN, "--max_steps=9")
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_an_imported_name_is_an_option_like_any_other():
    Path("a.py").write_text("import os\nfrom math import pi\nfrom config.think import lr, dim\nlr = 2 * lr\ndata = 'x'")
    arguments, theirs = Arguments(["a.py"]), Arguments(["config/think.py"])
    arguments.check("", [train.Settings, train.classes("ultron")[0]])
    assert {key: arguments.get(key) for key in arguments.given} == {
        "lr": 2 * theirs.get("lr"),
        "dim": theirs.get("dim"),
        "data": "x",
    }


def with_optimizers(returned):
    Path("net.py").write_text(
        WITH_A_HELPER + f"import torch\nSharedBlock.configure_optimizers = lambda self, s: {returned}"
    )


def test_options_that_a_models_own_optimizer_does_not_read_are_refused(corpus):
    flags = [flag for flag in OWN if not flag.startswith("--lr")]
    with_optimizers("[torch.optim.Adam(self.parameters(), lr=0.01)]")
    with pytest.raises(UserError, match="--lr has no effect"):
        pretrain(corpus, flags, "--lr=1")
    with pytest.raises(UserError, match="--lr has no effect"):
        sweep.main([*flags, f"--data={corpus}", "--over=lr=1,2"])
    with_optimizers("[torch.optim.Adam(self.parameters(), lr=s.lr)]")
    with pytest.raises(UserError, match="--weight_decay has no effect"):
        pretrain(corpus, OWN, "--weight_decay=0.5")
    assert summary(pretrain(corpus, OWN))["steps"] == 6


def test_a_models_group_does_not_decay_its_norms(corpus):
    plain = pretrain(corpus, OWN, "--weight_decay=5", out="plain")
    with_optimizers("[{'params': self.parameters()}]")
    assert losses(pretrain(corpus, OWN, "--weight_decay=5")) == pytest.approx(losses(plain), abs=1e-6)


def test_carried_sequences_have_no_epochs_and_are_validated_and_exported_at_their_depth(corpus):
    flags = [*OWN, "--depth_sampling=fixed", "--carry_loops=8"]
    with pytest.raises(UserError, match="give max_steps or max_flops"):
        pretrain(corpus, flags, "--epochs=1")
    run = pretrain(corpus, flags)
    export.main(["--model=run", "--out_dir=out"])
    assert scores(run, "--n_loops=8")[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-6)
    assert scores("out", f"--data={corpus}")[0]["n_loops"] == 8
    again = pretrain(corpus, [*TINY, "--init_from=out"], out="again")
    assert set(losses(again, "mean_depth")) == {2}


@pytest.mark.slow
def test_the_estimates_count_the_average_and_the_carried_state(corpus, capsys):
    flags = [*OWN, "--dim=64", "--seq_len=64", "--batch_size=32", "--val_fraction=0.1", "--save_interval=3"]
    plans = []
    for more in [], ["--ema=0.9"], ["--ema=0.9", "--carry_loops=99"]:
        pretrain(corpus, flags, *more, "--dry_run")
        plans.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
    stored = sum(path.stat().st_size for path in pretrain(corpus, flags, *more).rglob("*.pt"))
    assert plans[0]["memory_gb"] < plans[1]["memory_gb"] < plans[2]["memory_gb"]
    assert plans[1]["disk_gb"] < stored / 1e9 < plans[2]["disk_gb"]


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_swept_path_is_in_no_name_and_no_table(corpus):
    other = Path(shutil.copy(corpus, ".")).resolve()
    sweep.main([*TRANSFORMER, f"--over=data={corpus},{other} seed=0", "--more_seeds=1", "--out_dir=s"])
    said = [*map(str, Path("s").rglob("*")), Path("s/results.csv").read_text(), Path("s/sweep.json").read_text()]
    assert not any(name in text for text in said for name in (corpus.parent.name, other.parent.name))
    assert [row["status"] for row in table("s")] == ["finished"] * 3


def test_a_full_disk_names_the_file(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(OSError, match="No space left on device: 'summary.json'"):
        write_json(Path("summary.json"), {})


@pytest.mark.slow
@pytest.mark.usefixtures("few_validation_problems")
def test_a_search_that_is_not_done_says_so_in_python_and_in_its_export():
    import transformers

    run = pretrain("task:sudoku", [str(ROOT / "config/sudoku_search.py")], "--max_steps=1", "--test_loops=4")
    with pytest.raises(UserError, match="no solution found"):
        looplab.generate(*looplab.load(run), "." * 81)
    export.main(["--model=run", "--out_dir=out"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    assert theirs(torch.zeros(2, 81, dtype=torch.long)).is_done.tolist() == [False, False]
