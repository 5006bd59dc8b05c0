"""What releases 0.1 and 0.2 promised: their names, programs written against them, and what they stored.

The files in release_0_1/, format_1/ and release_0_2/ were made by those releases. Never make them again.
"""

import dataclasses
import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, ids, logits_of, losses, scores, write_jsonl

import sft_lora
import sweep
import tasks
import train
from support import archs
from support.errors import UserError
from support.runs import sweep_folder

RELEASE = ROOT / "tests/release_0_1"
NAMES = json.loads((RELEASE / "names.json").read_text("utf-8"))
FIGURES = json.loads((RELEASE / "figures.json").read_text("utf-8"))
SECOND = ROOT / "tests/release_0_2"
SECOND_NAMES = json.loads((SECOND / "names.json").read_text("utf-8"))
SECOND_FIGURES = json.loads((SECOND / "figures.json").read_text("utf-8"))


def parameters(function):
    """Each as `name`, `name=default` or `*name`. Those after a lone `*` are keywords."""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    found = []
    for p in inspect.signature(function).parameters.values():
        if p.kind == p.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        found.append(stars.get(p.kind, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}"))
    return found


@pytest.mark.parametrize("module", NAMES)
def test_every_public_name_is_there_and_takes_the_same_arguments(module):
    assert_names_are_kept(module, NAMES[module])


@pytest.mark.parametrize("module", SECOND_NAMES)
def test_every_public_name_of_0_2_is_there_and_takes_the_same_arguments(module):
    assert_names_are_kept(module, SECOND_NAMES[module])


def assert_names_are_kept(module, names):
    for name, released in names.items():
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        if released is not None:
            now = parameters(found)
            assert now[: len(released)] == released, name
            assert all("=" in added or "*" in added for added in now[len(released) :]), name
            is_tuple = inspect.isclass(found) and issubclass(found, tuple) and not dataclasses.is_dataclass(found)
            assert not is_tuple or now == released, f"{name} may have been unpacked"


def test_a_program_written_against_it_gives_the_same_results(monkeypatch):
    monkeypatch.syspath_prepend(RELEASE)
    monkeypatch.setitem(archs.ARCHS, "echo", None)  # so that it is taken out again
    found = importlib.import_module("own_model").main(RELEASE / "stored/prose.txt", Path("run"))
    assert found == pytest.approx(FIGURES["own_model"], abs=1e-4)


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


def test_a_run_whose_rows_are_now_read_differently_is_told_why():
    shutil.copytree(RELEASE / "stored", ".", dirs_exist_ok=True)
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    write_jsonl("rows.jsonl", [rows[0] | {"label": False}, *rows[1:]])  # which release 0.1 read as the same data
    with pytest.raises(UserError, match=r"now read differently.*\n  dropped 1 rows that are marked as bad"):
        sft_lora.main(["lora/config.json", "--max_steps=8"])
    assert logits_of("lora", ids(1, 6))[0, :, 101].tolist() == pytest.approx(FIGURES["lora"]["logits"], abs=1e-4)


def test_its_adapter_opens_alone():
    shutil.copytree(RELEASE / "stored", ".", dirs_exist_ok=True)
    assert logits_of("lora/adapter", ids(1, 6))[0, :, 101].tolist() == pytest.approx(
        FIGURES["lora"]["logits"], abs=1e-4
    )


def test_a_program_written_against_0_2_gives_the_same_results(monkeypatch):
    monkeypatch.syspath_prepend(SECOND)
    monkeypatch.setitem(archs.ARCHS, "fading", None)  # so that they are taken out again
    monkeypatch.setitem(tasks.TASKS, "parity", None)
    found = importlib.import_module("own_research").main(Path("run"))
    for key, expected in SECOND_FIGURES["own_research"].items():
        assert found[key] == pytest.approx(expected, abs=1e-4), key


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


def test_a_sweep_of_0_2_is_read_and_its_runs_are_not_repeated(monkeypatch):
    shutil.copytree(SECOND / "stored", ".", dirs_exist_ok=True)
    before = sweep_folder.read(Path("sweep"))
    monkeypatch.setattr("support.runs.workers.Workers.run", None)
    sweep.main(["sweep_settings.json"])
    for old, new in zip(before, sweep_folder.read(Path("sweep")), strict=True):
        assert (new.folder, new.status) == (old.folder, "finished") and old.figures.items() <= new.figures.items()
