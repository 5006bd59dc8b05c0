"""What release 0.1.0 promised: its names, a program written against it, and what it stored.

The files in release_0_1/ and format_1/ were made by that release. Never make them again.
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
import train
from support import archs
from support.errors import UserError

RELEASE = ROOT / "tests/release_0_1"
NAMES = json.loads((RELEASE / "names.json").read_text("utf-8"))
FIGURES = json.loads((RELEASE / "figures.json").read_text("utf-8"))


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
    for name, released in NAMES[module].items():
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
