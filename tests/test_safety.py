"""A user's file is never lost, and a bad result is never passed off as a good one."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from helpers import (
    FINE_TUNE,
    TRANSFORMER,
    ULTRON,
    assert_close,
    chat_rows,
    command,
    execute,
    fine_tune,
    first_is_quick,
    ids,
    logits_of,
    losses,
    pretrain,
    prose,
    saved_steps,
    scores,
    summary,
    weights,
    write_jsonl,
)
from published import publish
from safetensors.torch import load_file, save_file

import export
import plot
import prepare_data
import sample
import sft_lora
import train
from loading.data import read_shards
from support import checkpoint, restore
from support.data import shards
from support.errors import UserError

TOKENS = ids(1, 9)
ON_SHARDS = [flag for flag in TRANSFORMER if not flag.startswith(("--tokenizer", "--val_fraction"))]
THEIR_NAMES = ["notes.txt", "config.json", "summary.json", "metrics.jsonl", "depths.json", "TRAINING_COMPLETE", ".lock"]
THEIR_NAMES += ["adapter/README.md", "adapter/adapter_config.json", "checkpoints/notes.txt", "meta.json", "train.bin"]
THEIR_NAMES += [f"checkpoints/step_00{name}" for name in ("1000/weights.pt", "0002/state.json", "0004/notes.txt")]
THEIR_NAMES += ["checkpoints/step_000004.damaged/a", "tokenizer/corpus.txt", "tokenizer/vocab.json", "progress.json"]
THEIR_NAMES += ["train_000007.bin", "adapter/vocab.json", "adapter/special_tokens_map.json"]
THEIR_CONTENTS = [b'{"out_dir": "out", "step": 1}\n', b'{"step": 1, "loss": 2}\n', b"\xff\x00mine", b"[1]"]

pytestmark = pytest.mark.slow


class Killed(BaseException):
    pass


@contextlib.contextmanager
def failing_at(monkeypatch, point, killed):
    """The disk fails at the point-th change to it: once, or if the process is `killed`, from then on."""
    changes = []

    def guarded(call):
        def change(*arguments, **options):
            changes.append(call)
            if len(changes) == point or (killed and len(changes) > point):
                raise Killed if killed else OSError(28, "No space left on device")
            return call(*arguments, **options)

        return change

    with monkeypatch.context() as patch, contextlib.suppress(Killed, UserError, OSError):
        for name in ("rename", "replace", "unlink", "rmdir", "link", "fsync"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield changes


@pytest.fixture(scope="module")
def olds(corpus, tmp_path_factory):
    """What the folder `out` may hold beforehand, and the base and data that go with it."""
    folder = tmp_path_factory.mktemp("olds")
    with contextlib.chdir(folder):
        shutil.copy(corpus, "old.txt")
        Path("new.txt").write_text(prose(300, seed=1), "utf-8")
        pretrain("old.txt", TRANSFORMER, "--seq_len=64", out="base")
        pretrain("old.txt", ULTRON, "--max_steps=4", "--save_interval=2", out="run")
        fine_tune(f"--init_from={folder / 'base'}", out="tuned")
        prepare_data.main(["--data=old.txt", "--tokenizer=bytes", "--out_dir=shards"])
    return folder


def commands(olds):
    pretraining = [*ULTRON, f"--data={olds / 'old.txt'}", f"--data_dir={olds / 'data'}", "--save_interval=2"]
    tuning = [*FINE_TUNE, f"--data={olds / 'rows.jsonl'}", f"--init_from={olds / 'base'}"]
    return {
        "run": [(train, [*pretraining, "--keep_last=1"]), (train, [*pretraining, "--max_steps=4", "--seed=1"])],
        "tuned": [(sft_lora, [*tuning, "--max_steps=5"]), (sft_lora, [*tuning, "--lora_r=2"])],
        "shards": [(prepare_data, [f"--data={olds / 'new.txt'}", "--tokenizer=char"])],
    }


def opens(kind):
    if kind == "shards":
        return len(read_shards(shards.find_shards("out"))[0].train) > 0
    return logits_of("out", TOKENS).isfinite().all()


@pytest.mark.parametrize("seed", first_is_quick(range(int(os.environ.get("LOOPLAB_TRIALS", "40")))))
def test_whatever_fails_and_wherever_a_users_files_stay_and_a_result_opens(olds, monkeypatch, seed):
    """LOOPLAB_TRIALS=1000 gives the long form."""
    draw, by_kind = random.Random(seed), commands(olds)
    old = draw.choice([*by_kind, *by_kind, None])
    new = old if old and draw.random() < 0.7 else draw.choice(list(by_kind))
    script, flags = draw.choice(by_kind[new])
    flags = [*flags, "--out_dir=out", f"--overwrite={draw.random() < 0.7}"]
    if old:
        shutil.copytree(olds / old, "out")
    theirs = {Path("out", name): draw.choice(THEIR_CONTENTS) for name in draw.sample(THEIR_NAMES, draw.randint(1, 3))}
    theirs = {path: content for path, content in theirs.items() if not path.exists()}
    for path, content in theirs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    Path("out").mkdir(exist_ok=True)
    shutil.copytree("out", "rehearsal")
    with failing_at(monkeypatch, 0, killed=False) as changes:
        script.main([*flags, "--out_dir=rehearsal"])

    for point in (draw.randint(1, len(changes) or 1), 0):  # a failure, and then the same command with none
        with failing_at(monkeypatch, point, killed=point and draw.random() < 0.5):
            script.main(flags)
        assert {path: path.read_bytes() for path in theirs} == theirs
        assert not old or opens(old)
    if Path("rehearsal/TRAINING_COMPLETE").exists() and new != "shards":
        assert_close(weights("out"), weights("rehearsal"), 0)
    if old in ("run", "tuned"):
        with contextlib.suppress(UserError):
            scores("out", "--trace", "--eval_tokens=16")
            scores("out", "--n_loops=1,1", "--eval_tokens=16")
        assert {path: path.read_bytes() for path in theirs} == theirs


def test_a_config_with_an_out_dir_is_not_a_runs_nor_is_a_copy_of_a_runs(corpus):
    Path("mine").mkdir()
    for content in ('{"out_dir": "mine"}', (pretrain(corpus, TRANSFORMER) / "config.json").read_text()):
        Path("mine/config.json").write_text(content)
        with pytest.raises(UserError, match="mine/config.json is not a run's"):
            pretrain(corpus, TRANSFORMER, "--overwrite", out="mine")
        assert Path("mine/config.json").read_text() == content


def test_overwrite_keeps_the_old_until_the_new_stands(corpus, monkeypatch):
    before = {path: path.read_bytes() for path in pretrain(corpus, TRANSFORMER).rglob("*") if path.is_file()}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="out of memory"):
        patch.setattr(train, "update", lambda *_: torch.empty(2**50))
        pretrain(corpus, TRANSFORMER, "--overwrite", "--dim=16")
    assert {path: path.read_bytes() for path in before} == before
    assert len(losses(pretrain(corpus, TRANSFORMER, "--overwrite", "--max_steps=2"))) == 2
    assert {path.name for path in Path("run").iterdir()} <= {path.parts[1] for path in before} | {".lock"}

    prepare_data.main([f"--data={corpus}", "--tokenizer=bytes", "--out_dir=shards"])
    fingerprint, rows = read_shards(Path("shards"))[0].fingerprint, write_jsonl("rows.jsonl", [{"text": "a"}] * 9)
    with pytest.raises(UserError, match="no column"):
        prepare_data.main(
            [f"--data={rows}", "--text_column=txet", "--tokenizer=bytes", "--out_dir=shards", "--overwrite"]
        )
    assert read_shards(Path("shards"))[0].fingerprint == fingerprint


def test_overwrite_never_orphans_a_fine_tune(corpus):
    pretrain(corpus, TRANSFORMER, "--seq_len=64", out="base")
    expected = logits_of(fine_tune(), TOKENS)
    with pytest.raises(UserError, match="a fine-tune needs.*PINNED"):
        pretrain(corpus, TRANSFORMER, "--overwrite", out="base")
    assert torch.equal(logits_of("tuned", TOKENS), expected)


def test_a_fine_tune_on_an_adapter_is_not_orphaned_either():
    publish("llama")
    fine_tune()
    expected = logits_of(fine_tune("--init_from=tuned/adapter", out="second"), TOKENS)
    for flag in ("--overwrite", "--max_steps=9"):
        with pytest.raises(UserError, match="a fine-tune needs"):
            fine_tune(flag)
    assert torch.equal(logits_of("second", TOKENS), expected)


def test_overwrite_does_not_follow_a_link_into_another_run(corpus):
    original = checkpoint.folder_of(pretrain(corpus, TRANSFORMER), 6).resolve()
    Path("fork/checkpoints").mkdir(parents=True)
    Path("fork/checkpoints/step_000006").symlink_to(original)
    with pytest.raises(UserError, match="overwrite would remove"):
        pretrain(corpus, TRANSFORMER, "--overwrite", out="fork")
    assert weights("run")


def test_results_with_no_checkpoint_are_replaced_only_if_asked(corpus):
    publish("llama")
    shutil.rmtree(fine_tune() / "checkpoints")
    with pytest.raises(UserError, match="holds results, but no checkpoint"):
        pretrain(corpus, TRANSFORMER, out="tuned")
    assert logits_of("tuned/adapter", TOKENS).isfinite().all()


def test_a_folder_that_appears_in_the_way_is_not_replaced(corpus, monkeypatch):
    def meddling(*arguments, update=train.update):
        Path("run/checkpoints/step_000006").mkdir(parents=True, exist_ok=True)
        Path("run/checkpoints/step_000006/weights.pt").write_text("mine")
        return update(*arguments)

    monkeypatch.setattr(train, "update", meddling)
    with pytest.raises(UserError, match="could not save step 6"):
        pretrain(corpus, TRANSFORMER)
    assert Path("run/checkpoints/step_000006/weights.pt").read_text() == "mine"


def test_an_extended_run_keeps_its_finished_model_and_both_configs_repeat(corpus):
    settings = [*TRANSFORMER, "--keep_last=1", "--save_interval=2"]
    first, result = dict(weights(pretrain(corpus, settings))), summary("run")
    pretrain(corpus, settings, "--max_steps=9")
    pretrain(corpus, settings, "--max_steps=12")
    kept = checkpoint.folder_of(Path("run"), 6)
    assert saved_steps(Path("run")) == [6, 9, 12] and summary(kept) == result
    for config, expected in ((kept, first), (Path("run"), weights("run"))):
        train.main([str(config / "config.json"), "--out_dir=again", "--overwrite"])
        assert_close(weights("again"), expected, 0)
    train.main(["run/config.json", "--max_steps=6", "--out_dir=again", "--overwrite"])
    assert_close(weights("again"), first, 0)
    assert saved_steps(pretrain(corpus, settings, "--overwrite", "--max_steps=2")) == [2]


def test_extending_a_fine_tune_keeps_the_users_files_in_its_adapter():
    publish("llama")
    (fine_tune() / "adapter/README.md").write_text("mine")
    for flags in (["--max_steps=6"], ["--overwrite", "--lora_r=2"]):
        assert torch.equal(logits_of(fine_tune(*flags) / "adapter", TOKENS), logits_of("tuned", TOKENS))
        assert Path("tuned/adapter/README.md").read_text() == "mine"


def test_only_a_sweep_of_the_run_as_it_was_trained_is_kept(corpus):
    run = pretrain(corpus, ULTRON, "--save_interval=3")
    kept = scores(run, "--n_loops=1,2")
    for place, flag in [(checkpoint.folder_of(run, 3), "--json"), (run, "--seq_len=8"), (run, "--act_threshold=0")]:
        assert scores(place, "--n_loops=1,3", flag) and json.loads((run / "depths.json").read_text())["sweep"] == kept


def test_a_failed_plot_leaves_the_old_picture(corpus, monkeypatch):
    def half(figure, path, **_):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    Path("plot.png").write_bytes(b"old")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", half)
    with pytest.raises(OSError, match="No space"):
        plot.main([str(pretrain(corpus, TRANSFORMER))])
    assert Path("plot.png").read_bytes() == b"old"


def test_skipped_updates_are_counted(corpus, capsys, monkeypatch):
    def poison(s, module, *others, update=train.update):
        spoil = torch.nan if others[-1].step in (1, 4) else 1
        with module.norm.register_forward_hook(lambda _, __, out: out * spoil):
            return update(s, module, *others)

    good = summary(pretrain(corpus, TRANSFORMER, out="good"))
    assert good["skipped_updates"] == 0 and "warning" not in capsys.readouterr().err
    monkeypatch.setattr(train, "update", poison)
    pretrain(corpus, TRANSFORMER, "--max_steps=3", "--log_interval=9")
    assert summary(pretrain(corpus, TRANSFORMER, "--log_interval=9"))["skipped_updates"] == 2
    assert "2 of 6 updates were not finite" in capsys.readouterr().err


@pytest.mark.parametrize("lost", ["", "layers.1.", "layers.0.self_attn.k_proj", "layers.0.self_attn.k_proj.lora_B"])
def test_an_adapter_that_lacks_tensors_is_refused(lost):
    publish("llama")
    path = fine_tune() / "adapter/adapter_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if lost not in key}, path)
    with pytest.raises(UserError, match="adapter in tuned/adapter (is incomplete|has tensors)"):
        logits_of("tuned/adapter", TOKENS)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(torch.full((32,), torch.nan), "not finite"), (torch.full((32,), 1e5), "too large"), (torch.ones(3), "shape")],
)
def test_an_export_that_would_be_wrong_is_refused(tensor, message):
    publish("llama")
    tensors = load_file("base/model.safetensors") | {"model.norm.weight": tensor}
    save_file({key: value.clone() for key, value in tensors.items()}, "base/model.safetensors")
    with pytest.raises(UserError, match=f"norm.weight .*{message}"):
        export.main(["--model=base", "--out_dir=out", "--dtype=float16"])
    assert os.listdir() == ["base"]


def test_a_full_disk_under_safetensors_is_one_message(monkeypatch):
    def full(*_, **__):
        raise safetensors.SafetensorError("I/O error: No space left on device")

    publish("llama")
    monkeypatch.setattr(safetensors.torch, "save_file", full)
    for write in (fine_tune, lambda: export.main(["--model=base", "--out_dir=out"])):
        with pytest.raises(UserError, match="No space left"):
            write()


def flip_last_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[-2] ^= 1
    Path(path).write_bytes(content)


def test_a_change_in_any_shard_of_a_base_is_noticed():
    publish("llama", max_shard_size="20KB")
    fine_tune()
    flip_last_byte(sorted(Path("base").glob("*.safetensors"))[2])
    with pytest.raises(UserError, match="init_from has changed"):
        fine_tune("--max_steps=5")
    with pytest.raises(UserError, match="gone or has changed"):
        logits_of("tuned", TOKENS)


def test_a_change_in_any_shard_of_tokens_is_noticed_and_the_way_out_works(corpus):
    flags = [f"--data={corpus}", "--tokenizer=bytes", "--val_fraction=0.02"]
    pretrain(corpus, TRANSFORMER)
    [shard] = Path("data").glob("*/train_000000.bin")
    for damage in (flip_last_byte, lambda path: os.truncate(path, 10)):
        damage(shard)
        with pytest.raises(UserError, match="train_000000.bin (has changed|is truncated).*--overwrite=True"):
            pretrain(corpus, TRANSFORMER)
        prepare_data.main([*flags, "--overwrite"])
        pretrain(corpus, TRANSFORMER)

    Path("theirs").mkdir()
    for name in ("train_1", "train_2", "train_3", "val"):
        np.arange(200, dtype=np.uint16).tofile(f"theirs/{name}.bin")
    pretrain("theirs", ON_SHARDS, "--tokenizer=bytes", out="other")
    flip_last_byte("theirs/train_2.bin")
    with pytest.raises(UserError, match="the data has changed"):
        pretrain("theirs", ON_SHARDS, "--tokenizer=bytes", out="other")


def test_keys_that_do_nothing_get_a_note(corpus, capsys):
    pretrain(corpus, TRANSFORMER, "--text_column=body", "--parallel=fsdp")
    sample.main(["--model=run", "--temperature=0", "--top_k=3", "--max_new_tokens=1"])
    prepare_data.main([f"--data={corpus}", "--init_from=run", "--tokenizer=char"])
    said = [line.partition(": no effect")[0] for line in capsys.readouterr().err.splitlines() if ": no effect" in line]
    assert said == ["parallel", "text_column", "top_k", "tokenizer=char"]


@pytest.mark.parametrize("line", [b"\xff\xfe", b"[1]", b'{"loss": 1}', b'{"step": "a"}', b"{"])
def test_a_damaged_log_is_named_with_its_line(corpus, line):
    with (pretrain(corpus, TRANSFORMER, "--max_steps=1") / "metrics.jsonl").open("ab") as file:
        file.write(line + b"\n")
    for use in (lambda: plot.main(["run"]), lambda: pretrain(corpus, TRANSFORMER)):
        with pytest.raises(UserError, match="metrics.jsonl is damaged in line 3"):
            use()
    assert Path("run/TRAINING_COMPLETE").exists()


def test_a_model_too_large_for_the_machine_is_one_message(corpus):
    said = execute("train.py", *TRANSFORMER, f"--data={corpus}", "--dim=1000000", status=2).stderr
    assert said.splitlines()[-1].startswith("error: out of memory") and "Traceback" not in said


@pytest.mark.usefixtures("with_signals_as_in_a_terminal")
def test_ctrl_c_during_the_imports_prints_no_traceback():
    Path("torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    for script in ("train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot"):
        assert execute(f"{script}.py", status=-signal.SIGINT, env={"PYTHONPATH": "."}).stderr == ""


def test_control_characters_are_spelled_out(corpus, capsys):
    publish("llama")
    capsys.readouterr()
    rows = write_jsonl("rows\x1b[2J.jsonl", [{"prompt": "a\x1b[2J", "response": "b\r\x9b\u202e"}, {}])
    sft_lora.main(
        [
            *FINE_TUNE,
            f"--data={rows}",
            "--dry_run",
            "--test_fraction=0",
            f"--val_data={write_jsonl('val.jsonl', chat_rows(1))}",
        ]
    )
    pretrain(corpus, TRANSFORMER, out="run\x07")
    sample.main(["--model=run\x07", "--prompt=\x1b]0;", "--temperature=9", "--num_samples=2"])
    said = "".join(capsys.readouterr())
    assert not set(said) & set("\x1b\r\x9b\u202e\x07\x00\x08")
    assert all(text in said for text in (r"a\x1b[2J", r"rows\x1b[2J.jsonl", r"run\x07", r"\x1b]0;"))


def test_under_torchrun_a_signal_saves_without_waiting_for_an_evaluation(corpus):
    """Every step is followed by an evaluation that takes nearly all the time, so that is where the signal lands."""
    flags = [*TRANSFORMER, f"--data={corpus}", "--max_steps=4", "--eval_interval=1", "--val_fraction=0.6"]
    flags += ["--micro_batch=1"]
    with open("log", "w") as log:
        launcher = subprocess.Popen(command("train.py", *flags, "--out_dir=run", ranks=2), stdout=log, stderr=log)
    while len(losses("run")) < 2 and launcher.poll() is None:
        time.sleep(0.002)
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(60) == 1 and "stopped and saved" in Path("log").read_text()
    progress = restore.latest(Path("run"))[1]["progress"]
    assert progress["owes_evaluation"] and len(losses("run", "val_loss")) == progress["step"] - 1
    for out in ("run", "calm"):
        train.main([*flags, "--micro_batch=64", f"--out_dir={out}"])
    assert losses("run", "val_loss") == pytest.approx(losses("calm", "val_loss"), abs=1e-4)


@pytest.mark.parametrize("step", [3, 6])
@pytest.mark.usefixtures("with_signals_as_in_a_terminal")
def test_an_evaluation_that_a_signal_cut_short_is_made_up_for(corpus, monkeypatch, capsys, step):
    def signalled(*arguments, update=train.update):
        if arguments[-1].step + 1 == step:
            signal.raise_signal(signal.SIGHUP)
        return update(*arguments)

    settings = [*TRANSFORMER, "--eval_interval=3"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGHUP)):
        patch.setattr(train, "update", signalled)
        pretrain(corpus, settings, "--overwrite")
    assert "without overwrite" in capsys.readouterr().out
    assert len(losses("run", "val_loss")) == step // 3 - 1
    runs = pretrain(corpus, settings), pretrain(corpus, settings, out="calm")
    assert losses(runs[0], "val_loss") == losses(runs[1], "val_loss")
    assert restore.latest(runs[0])[1]["progress"]["best_loss"] == summary(runs[1])["val_loss"]


@pytest.mark.usefixtures("with_signals_as_in_a_terminal")
def test_under_nohup_a_hangup_does_not_stop_the_run(corpus, monkeypatch):
    def signalled(*arguments, update=train.update):
        signal.raise_signal(signal.SIGHUP)
        return update(*arguments)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(train, "update", signalled)
    assert (pretrain(corpus, TRANSFORMER) / "TRAINING_COMPLETE").exists()
