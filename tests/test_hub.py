"""The real clients, against a stand-in Hub on loopback and in their offline modes."""

import io
import json
import shutil
import signal
import sqlite3
import sys
from pathlib import Path

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import TRANSFORMER, execute, fine_tune, ids, logits_of, losses, pretrain, prose, shards_in, weights
from published import publish
from servers import Hub, serving

import prepare_data
import train
from loading.models import open_model
from support.data.rows import numbered
from support.errors import UserError

TOKENS = ids(1, 9)
MIRRORED = [*TRANSFORMER, "--hub_model_id=me/run", "--save_interval=2", "--keep_last=1"]

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(monkeypatch, tmp_path):
    stand_in = Hub()
    with serving(stand_in) as address:
        settings = {
            "ENDPOINT": address,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,  # the default, whatever the environment says
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        monkeypatch.setattr("support.hub._PAUSES", (0, 0, 0, 0))
        stand_in.address = address
        yield stand_in


def upload(hub, repo, folder):
    hub.repos[repo] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_gated_missing_and_unreachable_are_told_apart_and_a_cached_model_works_offline(hub, monkeypatch):
    publish("llama", max_shard_size="30KB")
    upload(hub, "me/model", "base")
    upload(hub, "me/gated", "base")
    hub.gated.add("me/gated")
    assert torch.equal(logits_of("me/model", TOKENS), logits_of("base", TOKENS))
    for name, message in {"me/gated": "is gated", "me/missing": "not found on the Hub"}.items():
        with pytest.raises(UserError, match=message):
            open_model(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(logits_of("me/model", TOKENS), logits_of("base", TOKENS))
    with pytest.raises(UserError, match="can't be reached"):
        open_model("me/uncached")


def test_a_fine_tune_stays_with_its_bases_revision(hub):
    publish("llama")
    upload(hub, "me/model", "base")
    expected = logits_of(fine_tune("--init_from=me/model"), TOKENS)
    publish("qwen2")
    upload(hub, "me/model", "base")
    assert torch.equal(logits_of("tuned", TOKENS), expected)
    assert len(losses(fine_tune("--init_from=me/model", "--max_steps=5"))) == 5


def test_a_fresh_machine_resumes_from_the_hub(hub, corpus):
    pretrain(corpus, MIRRORED)
    files = hub.repos["me/run"]
    assert (
        hub.private == {"me/run"}
        and "TRAINING_COMPLETE" in files
        and not any(b"hf_secret" in c for c in files.values())
    )
    assert {name.split("/")[1] for name in files if name.startswith("checkpoints")} == {"step_000006"}
    assert torch.equal(logits_of("me/run", TOKENS), logits_of("run", TOKENS))
    pretrain(corpus, MIRRORED, "--max_steps=8", out="fresh")
    pretrain(corpus, TRANSFORMER, "--max_steps=8")
    assert losses("fresh") == losses("run") and "checkpoints/step_000008/model.pt" in files
    with pytest.raises(UserError, match="further along"):
        pretrain(corpus, MIRRORED, "--overwrite", out="third")
    assert "checkpoints/step_000008/model.pt" in files


def test_pushes_draw_no_bar_over_the_log_and_create_the_repository_once(hub, corpus, monkeypatch, capsys):
    huggingface_hub.utils.enable_progress_bars()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    pretrain(corpus, MIRRORED)
    assert "TRAINING_COMPLETE" in hub.repos["me/run"] and hub.creations == 1
    assert "upload" not in capsys.readouterr().err.lower()


def test_a_failed_push_loses_nothing_and_is_tried_again(hub, corpus, capsys):
    hub.refuses_commits = True
    with pytest.raises(UserError, match="push to me/run failed"):
        pretrain(corpus, MIRRORED)
    assert "training goes on" in capsys.readouterr().err and weights("run") and Path("run/TRAINING_COMPLETE").exists()
    hub.refuses_commits = False
    pretrain(corpus, MIRRORED)
    assert "summary.json" in hub.repos["me/run"]


@pytest.mark.parametrize(
    ("files", "private", "message"),
    [
        ({}, False, "is public"),
        ({"config.json": b"{}", "checkpoints/best.pt": b"theirs"}, True, "not a run"),
        ({"checkpoints/step_000001/state.json": b"{}"}, True, "not a run"),
    ],
)
def test_a_repository_that_is_not_ours_is_refused_before_training(hub, corpus, files, private, message):
    hub.repos["me/run"], hub.private = dict(files), {"me/run"} if private else set()
    with pytest.raises(UserError, match=message):
        pretrain(corpus, MIRRORED)
    assert hub.repos["me/run"] == files and not losses("run")


def test_the_mirror_holds_one_experiment_and_no_history(hub, corpus):
    pretrain(corpus, MIRRORED)
    hub.repos["me/run"]["checkpoints/notes.txt"] = b"mine"
    pretrain(corpus, MIRRORED, "--max_steps=7")
    mirrored = dict(hub.repos["me/run"])
    assert hub.commits["me/run"] == 1 and "checkpoints/notes.txt" in mirrored
    pretrain(corpus, TRANSFORMER, "--seed=1", out="local")
    for out, flags in [("fresh", []), ("local", []), ("local", ["--overwrite"])]:
        with pytest.raises(UserError, match="holds another experiment.*: seed was 42"):
            pretrain(corpus, MIRRORED, "--seed=1", *flags, out=out)
    pretrain(corpus, TRANSFORMER, "--max_steps=9", out="twin")
    with pytest.raises(UserError, match="another run of this experiment"):
        pretrain(corpus, MIRRORED, "--max_steps=9", out="twin")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="such as model.safetensors"):
        patch.setitem(hub.repos["me/run"], "model.safetensors", b"theirs")
        pretrain(corpus, MIRRORED, "--max_steps=8")
    assert hub.repos["me/run"] == mirrored and weights("local") and not Path("fresh/checkpoints").exists()


def test_a_pull_keeps_local_files_and_takes_only_a_sound_run(hub, corpus):
    pretrain(corpus, MIRRORED)
    Path("fresh/checkpoints").mkdir(parents=True)
    Path("fresh/checkpoints/notes.txt").write_text("mine")
    name = "checkpoints/step_000006/model.pt"
    sound, hub.repos["me/run"][name] = hub.repos["me/run"][name], b"damaged"
    with pytest.raises(UserError, match="damaged"):
        pretrain(corpus, MIRRORED, out="fresh")
    hub.repos["me/run"][name] = sound
    assert losses(pretrain(corpus, MIRRORED, out="fresh")) == losses("run")
    assert Path("fresh/checkpoints/notes.txt").read_text() == "mine"


def test_a_busy_hub_is_asked_again_and_never_counts_as_empty(hub, corpus, capsys):
    pretrain(corpus, MIRRORED)
    hub.busy = [503] * 5
    with pytest.raises(UserError, match="status 503.*does not start over"):
        pretrain(corpus, MIRRORED, "--max_steps=8", out="fresh")
    hub.busy = [503, 429]
    pretrain(corpus, MIRRORED, "--max_steps=8", out="fresh")
    assert "resuming from step 6" in capsys.readouterr().out
    hub.busy = [503] * 5
    pretrain(corpus, MIRRORED, "--max_steps=9", out="fresh")
    assert "goes on from the local checkpoint" in capsys.readouterr().err
    publish("llama")
    upload(hub, "me/model", "base")
    hub.busy = [429, 503]
    assert open_model("me/model").arch == "transformer"


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=290'}, {"Retry-After": "290"}])
def test_a_limited_download_or_push_waits_for_the_window_says_so_and_finishes(hub, corpus, headers, monkeypatch, capfd):
    hub.limit_headers = headers
    monkeypatch.setattr("time.sleep", lambda seconds: seconds > 290 and hub.limited.pop(0))
    publish("llama")
    upload(hub, "me/model", "base")
    hub.limited = ["/revision/", "/resolve/"]  # we wait for the one, and the client for the other
    monkeypatch.setattr("support.hub.SMALL_FILES", ["config.json"])  # one file, so one wait
    assert open_model("me/model").arch == "transformer"
    assert not hub.limited and "waiting 291 s" in capfd.readouterr().err

    hub.limited = ["/repos/create", "/commit/"]
    pretrain(corpus, MIRRORED)
    assert "waiting 291 s" in capfd.readouterr().err
    assert "TRAINING_COMPLETE" in hub.repos["me/run"] and not hub.limited


def test_a_run_that_a_signal_stops_is_pushed(hub, corpus, monkeypatch):
    def signalled(*arguments, update=train.update):
        if arguments[-1].step == 2:
            signal.raise_signal(signal.SIGTERM)
        return update(*arguments)

    monkeypatch.setattr(train, "update", signalled)
    with pytest.raises(SystemExit, match="143"):
        pretrain(corpus, MIRRORED)
    assert "checkpoints/step_000003/optimizer.pt" in hub.repos["me/run"]


def test_a_signal_in_the_last_evaluation_pushes_too(hub, corpus, monkeypatch):
    def signalled(*arguments, finish=train.finish):
        signal.raise_signal(signal.SIGTERM)
        return finish(*arguments)

    monkeypatch.setattr(train, "finish", signalled)
    with pytest.raises(SystemExit, match="143"):
        pretrain(corpus, MIRRORED, "--eval_tokens=16")
    assert "checkpoints/step_000006/optimizer.pt" in hub.repos["me/run"]


def test_a_cache_that_cannot_be_written_is_named(hub, monkeypatch):
    publish("llama")
    upload(hub, "me/model", "base")
    Path("file").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "file/cache")
    with pytest.raises(UserError, match="could not be stored.*HF_HOME"):
        open_model("me/model")


def test_a_model_that_transformers_cached_opens_offline(hub, monkeypatch):
    publish("llama")
    upload(hub, "me/model", "base")
    needed = list(hub.repos["me/model"])
    hub.repos["me/model"]["trainer_state.json"] = b"{}"
    huggingface_hub.snapshot_download("me/model", allow_patterns=needed)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(logits_of("me/model", TOKENS), logits_of("base", TOKENS))


def test_an_interrupted_preparation_stays_with_its_datasets_revision(hub, monkeypatch):
    versions = []

    def load_dataset(name, subset, streaming, revision):
        texts = json.loads(hub.revisions[revision]["rows.json"])
        versions.append(texts[0][0])
        return {"train": [{"text": text} for text in texts], "validation": [{"text": "held out"}]}

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.setattr("support.data.readers._dataset_rows", lambda name, rows: numbered(name, rows))
    hub.repos["me/corpus"] = {"rows.json": b'["a one", "a two"]'}
    flags = ["--data=me/corpus", "--tokenizer=bytes", "--out_dir=shards"]
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("support.data.preparation.write_shard", None)
        prepare_data.main(flags)
    hub.repos["me/corpus"] = {"rows.json": b'["b one", "b two"]'}
    prepare_data.main(flags)
    prepare_data.main([*flags, "--overwrite"])
    assert versions == ["a", "a", "b"]


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file := io.BytesIO(), row_group_size=50)
    return file.getvalue()


def test_a_hub_dataset_is_streamed_up_to_max_tokens(hub):
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files:\n  - split: train\n    path: {name}/train*\n"
        f"  - split: validation\n    path: {name}/valid*\n"
        for name in ("small", "other")
    )
    hub.repos["me/corpus"] = {
        "README.md": (card + "---\n").encode(),
        "small/train-0.parquet": parquet([prose(200, seed) for seed in range(3000)]),
        "small/train-1.parquet": b"never reached",
        "small/valid-0.parquet": parquet(["held out"]),
    }
    env = {
        "HF_ENDPOINT": hub.address,
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": "home",
        "PYTHONPATH": ".",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    Path("sitecustomize.py").write_text(
        "import datasets\ndatasets.config.USE_PARQUET_EXPORT = False"
    )  # that is another host
    flags = ["--data=me/corpus:small", "--tokenizer=bytes", "--max_tokens=5000", "--out_dir=shards"]
    execute("prepare_data.py", *flags, env=env)
    found = shards_in(Path("shards"))
    assert len(found.train) == 5000 and found.tokenizer.decode(found.val[:]) == "held out"
    assert found.tokenizer.decode(found.train[:]).startswith(prose(200, 0) + prose(200, 1))


def test_trackers_continue_the_same_run(corpus):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TRACKIO_DIR": str(Path("trackio").resolve())}
    flags = [*TRANSFORMER, f"--data={corpus}", "--out_dir=run", "--wandb_project=p", "--trackio_project=p"]
    for steps in (3, 5):
        assert "failed" not in execute("train.py", *flags, f"--max_steps={steps}", env=env).stderr
    assert len({path.name for path in Path("run/wandb").glob("offline-run-*/*.wandb")}) == 1
    rows = sqlite3.connect("trackio/p.db").execute("select run_name, step, metrics from metrics").fetchall()
    assert len({name for name, _, _ in rows}) == 1
    assert {step: json.loads(row)["loss"] for _, step, row in rows if "loss" in json.loads(row)} == dict(
        enumerate(losses("run"), 1)
    )


def test_a_missing_tracker_is_named_first_and_a_failing_one_is_left(corpus, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        pretrain(corpus, TRANSFORMER, "--wandb_project=p")
    assert not Path("data").exists()
    monkeypatch.setitem(sys.modules, "wandb", shutil)  # a module with no init()
    assert len(losses(pretrain(corpus, TRANSFORMER, "--wandb_project=p"))) == 6
    assert "wandb failed" in capsys.readouterr().err
