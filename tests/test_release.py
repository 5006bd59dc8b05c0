"""What each release stored, and programs that follow the docs of the last one.

The files in format_1/ and release_*/ were made by those releases. Never make them again.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, ids, logits_of, losses, pretrain, scores, write_jsonl

import looplab
import sft_lora
import sweep
import train
from extras.sweeps import folder as sweep_folder
from support import archs, checkpoint, restore
from support.data.settings import DataSettings
from support.errors import UserError

RELEASE = ROOT / "tests/release_0_1"
FIGURES = json.loads((RELEASE / "figures.json").read_text("utf-8"))
SECOND = ROOT / "tests/release_0_2"
THIRD = ROOT / "tests/release_0_3"
THIRD_FIGURES = json.loads((THIRD / "figures.json").read_text("utf-8"))
SECOND_FIGURES = json.loads((SECOND / "figures.json").read_text("utf-8"))


def open_score_and_resume(name):
    found = {"logits": logits_of(name, ids(1, 6))[0, :, 101].tolist(), "loss": scores(name)[0]["loss"]}
    (sft_lora if "lora" in name else train).main([f"{name}/config.json", "--max_steps=8"])
    return found | {"resumed": losses(name), "validation": losses(name, "val_loss")}


@pytest.mark.parametrize("name", ["muon", "experts", "latent", "looped_qwen", "lora", "qlora"])
def test_its_runs_open_score_and_resume_as_they_did(name, capsys):
    shutil.copytree(RELEASE / "stored", ".", dirs_exist_ok=True)
    for key, value in open_score_and_resume(name).items():
        assert value == pytest.approx(FIGURES[name][key], abs=1e-4), key
    assert "resuming from step 4" in capsys.readouterr().out


def test_a_run_whose_rows_are_now_read_differently_is_told_why(capsys):
    shutil.copytree(RELEASE / "stored", ".", dirs_exist_ok=True)
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    write_jsonl("rows.jsonl", [rows[0] | {"label": False}, *rows[1:]])  # which release 0.1 read as the same data
    with pytest.raises(UserError, match="now read differently"):
        sft_lora.main(["lora/config.json", "--max_steps=8"])
    assert "dropped 1 rows that are marked as bad" in capsys.readouterr().err
    assert logits_of("lora", ids(1, 6))[0, :, 101].tolist() == pytest.approx(FIGURES["lora"]["logits"], abs=1e-4)


def test_its_adapter_opens_alone():
    shutil.copytree(RELEASE / "stored", ".", dirs_exist_ok=True)
    assert logits_of("lora/adapter", ids(1, 6))[0, :, 101].tolist() == pytest.approx(
        FIGURES["lora"]["logits"], abs=1e-4
    )


def logits_of_0_2(name):
    return logits_of(name, ids(1, 6, vocab=6))[0, :, 3].tolist()


@pytest.mark.parametrize("name", ["repeated", "task", "rows", "branch"])
def test_the_runs_of_0_2_open_score_and_resume_as_they_did(name, capsys):
    shutil.copytree(SECOND / "stored", ".", dirs_exist_ok=True)
    found = {"logits": logits_of_0_2(name), "loss": scores(name)[0]["loss"]}
    train.main([f"{name}/config.json", "--max_steps=8"])
    found |= {"resumed": losses(name), "validation": losses(name, "val_loss")}
    for key, expected in SECOND_FIGURES[name].items():
        assert found[key] == pytest.approx(expected, abs=1e-4), key
    assert "resuming from step" in capsys.readouterr().out


def test_an_export_of_0_2_opens():
    assert logits_of_0_2(SECOND / "stored/export") == pytest.approx(SECOND_FIGURES["export"]["logits"], abs=1e-4)


@pytest.mark.parametrize("release", ["0_2", "0_3", "0_4"])
def test_a_stored_sweep_is_read_and_its_runs_are_not_repeated(release, monkeypatch):
    shutil.copytree(ROOT / f"tests/release_{release}/stored", ".", dirs_exist_ok=True)
    before = sweep_folder.read(Path("sweep"))
    monkeypatch.setattr("extras.sweeps.workers.Workers.run", None)
    sweep.main(["sweep_settings.json", "--test_data=none"])
    for old, new in zip(before, sweep_folder.read(Path("sweep")), strict=True):
        assert (new.folder, new.status) == (old.folder, "finished") and old.figures.items() <= new.figures.items()


@pytest.fixture
def with_its_programs(monkeypatch):
    shutil.copytree(THIRD / "stored", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(THIRD / "programs")
    programs = {"shared_block": "SharedBlock", "exit_gate": "ExitGate", "retrofit": "Retrofit"}
    for name, cls in programs.items():
        monkeypatch.delitem(sys.modules, name, raising=False)  # other tests take these from today's docs
        monkeypatch.setitem(archs.ARCHS, name, archs._from_file(name, cls))
    for name, cls in {"fading": "Fading", "paced": "Paced", "own_loop": "OwnLoop"}.items():
        monkeypatch.setitem(archs.ARCHS, name, archs._from_file("own_parts", cls))
    yield
    for name in programs:
        sys.modules.pop(name, None)


def logits_of_0_3(name):
    return logits_of(name, ids(1, 16, vocab=5))[0, -6:, 3].tolist()


@pytest.mark.parametrize("name", ["export", "lora/adapter"])
def test_the_export_and_the_adapter_of_0_3_open(name, with_its_programs):
    assert logits_of_0_3(name) == pytest.approx(THIRD_FIGURES[name]["logits"], abs=1e-4)


@pytest.mark.parametrize("name", ["lora", "retrofit", "branch", "experts", "boards"])
def test_the_runs_of_0_3_open_score_and_resume_as_they_did(name, with_its_programs, capsys):
    found = {"logits": logits_of_0_3(name), "loss": scores(name)[0]["loss"]}
    (sft_lora if name == "lora" else train).main([f"{name}/config.json", "--max_steps=8"])
    found |= {"resumed": losses(name), "validation": losses(name, "val_loss")}
    for key, expected in THIRD_FIGURES[name].items():
        assert found[key] == pytest.approx(expected, abs=1e-4), key
    out, err = capsys.readouterr()
    assert "resuming from step" in out and "changed after" not in err
    assert checkpoint.sound_state(restore.latest(Path(name))[0])["format"] == checkpoint.FORMAT


@pytest.mark.parametrize("name", ["shared_block", "exit_gate", "fading", "paced", "own_loop"])
def test_programs_that_follow_the_docs_of_0_3_give_its_results(name, with_its_programs):
    flags = "--batch_size=4 --max_steps=4 --lr=2e-2 --log_interval=1 --device=cpu --dtype=float32 --warmup_steps=1"
    flags += " --dim=8 --n_heads=2 --intermediate_dim=8 --tokenizer=char --seq_len=16 --n_loops=3"
    run = pretrain("prose.txt", flags.split(), f"--arch={name}", *["--loop_loss=every"] * (name != "own_loop"))
    model, tokenizer = looplab.load(run)
    trace = model.trace(tokenizer.prompt("the loop"), n_loops=4)
    found = {
        "losses": losses(run),
        "by_depth": [line["loss"] for line in scores(run, "--n_loops=1,2,5")],
        "states": trace.states.square().mean((1, 2, 3)).tolist(),
        "logits": trace.logits[:, 0, -1, 3].tolist(),
        "greedy": tokenizer.encode(looplab.generate(model, tokenizer, "the", 6)).tolist(),
    }
    for key, expected in THIRD_FIGURES[f"program/{name}"].items():
        assert found[key] == pytest.approx(expected, abs=1e-4), key


def test_a_sweep_of_0_3_takes_new_runs_only_under_the_same_rules(capsys):
    shutil.copytree(THIRD / "stored", ".", dirs_exist_ok=True)
    more = ["sweep_settings.json", "--dry_run", "--over=seed=7", "--more_seeds=", "--test_data=none"]
    sweep.main(more)
    with pytest.raises(UserError, match="read chats and boards in another way.*same_code"):
        sweep.main([*more, "--data=rows.jsonl", "--train_on=assistant", "--seq_len=64"])


FOURTH = ROOT / "tests/release_0_4"
FOURTH_FIGURES = json.loads((FOURTH / "figures.json").read_text("utf-8"))


@pytest.fixture
def in_the_folder_of_0_4(monkeypatch):
    """Its runs find their models' files in the working folder."""
    for part in "stored", "programs":
        shutil.copytree(FOURTH / part, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.parametrize("name", ["export", "lora/adapter"])
def test_the_export_and_the_adapter_of_0_4_open(name, in_the_folder_of_0_4):
    assert logits_of_0_3(name) == pytest.approx(FOURTH_FIGURES[name]["logits"], abs=1e-4)


@pytest.mark.parametrize(
    "name", ["averaged", "carried", "own", "own_carried", "retrofit", "lora", "extended", "branch"]
)
def test_the_runs_of_0_4_open_score_and_resume_as_they_did(name, in_the_folder_of_0_4, capsys):
    found = {"logits": logits_of_0_3(name), "loss": scores(name)[0]["loss"]}
    (sft_lora if name == "lora" else train).main([f"{name}/config.json", "--max_steps=8"])
    found |= {"resumed": losses(name), "validation": losses(name, "val_loss")}
    for key, expected in FOURTH_FIGURES[name].items():
        assert found[key] == pytest.approx(expected, abs=1e-4), key
    assert "resuming from step" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["exit_gate", "settling"])
def test_programs_that_follow_the_docs_of_0_4_give_its_results(name, in_the_folder_of_0_4, monkeypatch):
    monkeypatch.setattr(DataSettings, "predates_0_5", name == "settling")  # a new run holds out other boards
    flags = "--batch_size=4 --max_steps=4 --lr=2e-2 --log_interval=1 --device=cpu --dtype=float32 --warmup_steps=1"
    flags += " --dim=8 --n_heads=2 --intermediate_dim=8 --seq_len=16 --n_loops=3"
    data, *of_the_data = {
        "exit_gate": ["prose.txt", "--tokenizer=char"],
        "settling": ["boards.csv", "--train_on=cells", "--grid=4x4"],
    }[name]
    run = pretrain(data, flags.split(), *of_the_data, f"--arch={name}.py")
    found = {"losses": losses(run), "by_depth": [line["loss"] for line in scores(run, "--n_loops=1,2,5")]}
    for key, expected in FOURTH_FIGURES[f"program/{name}"].items():
        assert found[key] == pytest.approx(expected, abs=1e-4), key


def test_a_run_of_0_4_keeps_the_steps_that_its_flops_bought(in_the_folder_of_0_4):
    for _ in range(2):
        train.main(["by_flops/config.json"])
        assert losses("by_flops") == pytest.approx(FOURTH_FIGURES["by_flops"]["resumed"], abs=1e-4)


def test_a_run_of_0_4_gets_a_larger_budget_also_if_the_first_try_fails(in_the_folder_of_0_4, monkeypatch):
    flags = [
        "by_flops/config.json",
        f"--max_flops={3 * json.loads(Path('by_flops/config.json').read_text())['max_flops']}",
    ]
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(train, "update", None)
        train.main(flags)
    train.main(flags)
    assert len(losses("by_flops")) > 2 * len(FOURTH_FIGURES["by_flops"]["resumed"])


@pytest.mark.parametrize("place", ["lora", "lora/adapter"])
def test_a_fine_tune_of_0_3_on_plain_text_is_no_chat_model(place, with_its_programs):
    assert looplab.load(place)[1].expects_chat
    write_jsonl("rows.jsonl", [{"text": "the loop"}])
    assert not looplab.load(place)[1].expects_chat
