import errno
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    FINE_TUNE,
    ROOT,
    TASK,
    TRANSFORMER,
    ULTRON_MOE,
    assert_close,
    chat_rows,
    first_is_quick,
    losses,
    pretrain,
    saved_steps,
    scores,
    summary,
    weights,
    write_jsonl,
)

import model
import sft_lora
import train
from support import checkpoint, restore
from support.errors import UserError
from support.files import locked

NOISY = [*ULTRON_MOE, "--dropout=0.1", "--save_interval=2", "--eval_interval=3"]


class Crash(Exception):
    pass


@pytest.fixture(scope="module")
def calm(corpus, tmp_path_factory):
    """The run that nothing disturbs."""
    folder = tmp_path_factory.mktemp("calm")
    return pretrain(corpus, NOISY, f"--data_dir={folder}", out=folder / "run")


def before_step(monkeypatch, step, action):
    def update(*arguments, update=train.update):
        if arguments[-1].step + 1 == step:
            action()
        return update(*arguments)

    monkeypatch.setattr(train, "update", update)


def crash():
    raise Crash


def interrupted(monkeypatch, corpus, settings, step):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        before_step(patch, step, crash)
        pretrain(corpus, settings)


def assert_same_run(run, other):
    assert_close(weights(run), weights(other), 0)
    for key in ("step", "loss", "val_loss", "tokens", "flops"):
        assert losses(run, key) == losses(other, key)


@pytest.mark.parametrize("dtype", first_is_quick(["float32", "float16"]))
def test_the_same_command_resumes_exactly(corpus, monkeypatch, dtype):
    settings = [*NOISY, f"--dtype={dtype}"]
    interrupted(monkeypatch, corpus, settings, step=6)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 6, "lo')
    assert_same_run(pretrain(corpus, settings), pretrain(corpus, settings, out="calm"))


def wait_for_step(process, run, step):
    while process.is_alive() and max(losses(run, "step"), default=0) < step:
        time.sleep(0.01)


@pytest.mark.parametrize(("script", "task"), [("train.py", None), ("train.py", "task:s3"), ("sft_lora.py", None)])
@pytest.mark.slow
def test_sigkill_at_random_moments_loses_nothing(corpus, script, task):
    """LOOPLAB_KILLS=20 gives the long form. Every step saves, so most kills land in a save."""
    kills, draw = int(os.environ.get("LOOPLAB_KILLS", "2")), random.Random(0)
    flags = (
        [*TASK, f"--data={task}", "--difficulty=2..3", "--n_loops=3", "--micro_batch=256"]
        if task
        else [*NOISY, f"--data={corpus}"]
    )
    if script == "sft_lora.py":
        pretrain(corpus, ULTRON_MOE, "--seq_len=64", out="base")
        flags = [*FINE_TUNE, f"--data={write_jsonl('rows.jsonl', chat_rows(30))}", "--eval_interval=3"]
    flags += [f"--max_steps={8 * kills + 8}", "--save_interval=1"]
    main, mid_save = {"train.py": train, "sft_lora.py": sft_lora}[script].main, 0
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch._dynamo"])  # so that torch is imported once, and not for every kill
    for kill in range(kills):
        process = processes.Process(target=main, args=([*flags, "--out_dir=run"],))
        process.start()
        wait_for_step(process, "run", max(losses("run", "step"), default=0) + 2)
        while kill % 2 and process.is_alive() and not list(Path("run/checkpoints").glob(".*.partial")):
            time.sleep(0.001)
        time.sleep(0 if kill % 2 else draw.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        mid_save += bool(list(Path("run/checkpoints").glob(".*.partial")))
    print(f"{mid_save} of {kills} kills left a save half done")
    for out in ("run", "calm"):
        main([*flags, f"--out_dir={out}"])
    assert_same_run("run", "calm")


@pytest.mark.parametrize("number", first_is_quick([signal.SIGTERM, signal.SIGINT]))
@pytest.mark.slow
def test_a_signal_finishes_the_step_and_saves(corpus, calm, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        before_step(patch, 5, lambda: signal.raise_signal(number))
        pretrain(corpus, NOISY)
    assert saved_steps(Path("run"))[-1] == 5 and not Path("run/TRAINING_COMPLETE").exists()
    assert_same_run(pretrain(corpus, NOISY), calm)


def test_a_finished_run_says_so_and_a_larger_budget_extends_it(corpus, capsys, monkeypatch):
    before = losses(pretrain(corpus, TRANSFORMER))
    shutil.copy(corpus, "moved.txt")
    Path("run").rename("elsewhere")
    pretrain("moved.txt", TRANSFORMER, "--micro_batch=1", out="elsewhere")
    assert "has finished" in capsys.readouterr().err
    shutil.copy(model.__file__, "model.py")
    with open("model.py", "a") as file:
        file.write("EDITED = True\n")
    monkeypatch.setattr(model, "__file__", "model.py")
    pretrain("moved.txt", TRANSFORMER, "--max_steps=9", out="elsewhere")
    said = capsys.readouterr()
    assert "resuming from step 6" in said.out and "model.py changed" in said.err
    assert losses("elsewhere")[:6] == before and summary("elsewhere")["steps"] == len(losses("elsewhere")) == 9


def test_another_experiment_is_refused_by_name(corpus):
    Path("other.txt").write_text(corpus.read_text("utf-8").replace("loop", "pool", 1), "utf-8")
    before = losses(pretrain(corpus, TRANSFORMER))
    for flag in ["--lr=1e-3", "--dim=16", "--seed=1", "--batch_size=4", "--max_steps=5", "--data=other.txt"]:
        with pytest.raises(UserError, match=f"{flag[2:].partition('=')[0]}.*out_dir.*init_from.*overwrite"):
            pretrain(corpus, TRANSFORMER, flag)
    assert losses("run") == before and Path("run/TRAINING_COMPLETE").exists()


def test_overwrite_removes_only_what_a_run_wrote(corpus):
    pretrain(corpus, TRANSFORMER)
    mine = [Path("run/notes.txt"), Path("run/checkpoints/notes.txt")]
    for path in mine:
        path.touch()
    pretrain(corpus, TRANSFORMER, "--overwrite", "--max_steps=2", "--dim=16")
    assert all(path.exists() for path in mine) and saved_steps(Path("run")) == [2] and len(losses("run")) == 2
    for name in ("config.json", "metrics.jsonl"):
        Path(name).mkdir()
        Path(name, name).write_text('{"model_type": "llama"}')
        with pytest.raises(UserError, match="not a run's"):
            pretrain(corpus, TRANSFORMER, "--overwrite", out=name)


@pytest.mark.slow
def test_two_runs_cannot_share_a_folder(corpus):
    with locked(Path("run")), pytest.raises(UserError, match="another run is using"):
        pretrain(corpus, TRANSFORMER)


@pytest.mark.parametrize("file", ["model.pt", "optimizer.pt", "state.json"])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(corpus, calm, monkeypatch, capsys, file):
    interrupted(monkeypatch, corpus, NOISY, step=6)
    content = bytearray((path := Path("run/checkpoints/step_000004") / file).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert_same_run(pretrain(corpus, NOISY), calm)
    assert "step_000004 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(("state", "message"), [('{"format": 99}', "format 99"), ("", "no earlier one")])
def test_a_run_never_starts_over_unasked(corpus, state, message):
    (pretrain(corpus, TRANSFORMER) / "checkpoints/step_000006/state.json").write_text(state)
    with pytest.raises(UserError, match=message):
        pretrain(corpus, TRANSFORMER)


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_besides_the_last_ones(corpus):
    run = pretrain(
        corpus,
        TRANSFORMER,
        "--lr=3",
        "--warmup_steps=19",
        "--max_steps=20",
        "--eval_interval=1",
        "--save_interval=4",
        "--keep_last=2",
    )
    best = 1 + losses(run, "val_loss").index(min(losses(run, "val_loss")))
    assert best < 16 and saved_steps(run) == [best, 16, 20]


@pytest.mark.parametrize(("step", "failing"), first_is_quick([(6, "score"), (3, "score"), (3, "amend"), (6, "amend")]))
def test_a_failure_in_validation_loses_no_training(corpus, monkeypatch, step, failing):
    """If it is `amend` that fails, the log has the validation's line already, and the checkpoint does not know."""
    settings = [*TRANSFORMER, "--eval_interval=3", "--save_interval=3", "--keep_last=1"]
    with monkeypatch.context() as patch, pytest.raises(Crash):
        owner = {"score": train, "amend": checkpoint}[failing]
        before_step(patch, step, lambda: patch.setattr(owner, failing, lambda *_, **__: crash()))
        pretrain(corpus, settings)
    assert saved_steps(Path("run"))[-1] == step
    run, calm = pretrain(corpus, settings), pretrain(corpus, settings, out="calm")
    assert_same_run(run, calm)
    assert saved_steps(run) == saved_steps(calm) == [6]
    assert restore.best(run)[1]["progress"]["best_step"] == 6


@pytest.mark.parametrize("where", ["loss", "gradient"])
@pytest.mark.slow
def test_a_step_that_is_not_finite_changes_nothing(corpus, monkeypatch, where):
    def poison(s, module, *others, update=train.update):
        if others[-1].step == 3 and where == "loss":
            module.norm.register_forward_hook(lambda _, __, out: out * torch.nan)
        elif others[-1].step == 3:
            module.core[0].self_attn.q_proj.weight.register_hook(lambda grad: grad * torch.inf)
        return update(s, module, *others)

    monkeypatch.setattr(train, "update", poison)
    monkeypatch.setattr(train, "MAX_SKIPPED", 4)
    with pytest.raises(UserError, match="not finite in the last 4 updates"):
        pretrain(corpus, ULTRON_MOE, "--max_steps=50", "--save_interval=3", "--keep_last=99")
    for name in ("model", "optimizer"):
        before, after = (restore.read_tensors(checkpoint.folder_of(Path("run"), step), name) for step in (3, 6))
        assert_close(after, before, 0)
    assert losses("run", "grad_norm")[-1] is None


@pytest.mark.slow
def test_a_full_disk_is_reported_and_the_last_checkpoint_survives(corpus, calm, monkeypatch):
    def full(_):
        if list(Path("run/checkpoints").glob(".step_000004.partial")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(os, "fsync", full)
        pretrain(corpus, NOISY, "--keep_last=1")
    assert os.listdir("run/checkpoints") == ["step_000003"]
    assert_same_run(pretrain(corpus, NOISY), calm)


def test_out_of_memory_names_the_keys(corpus, monkeypatch):
    before_step(monkeypatch, 1, lambda: torch.empty(2**50))
    with pytest.raises(UserError, match="micro_batch.*gradient_checkpointing"):
        pretrain(corpus, TRANSFORMER)


def test_format_1_still_opens_and_resumes():
    """Never make these files again: they stand for what users have stored."""
    shutil.copytree(ROOT / "tests/format_1", ".", dirs_exist_ok=True)
    recorded = summary("run")["val_loss"]
    assert scores("run")[0]["loss"] == pytest.approx(recorded, abs=1e-4)
    train.main(["run/config.json", "--max_steps=24"])
    assert summary("run")["steps"] == 24 and summary("run")["val_loss"] < recorded
