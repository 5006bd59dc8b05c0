import csv
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    TRANSFORMER,
    ULTRON,
    assert_close,
    chat_rows,
    command,
    first_is_quick,
    losses,
    pretrain,
    prose,
    saved_steps,
    scores,
    summary,
    tiny,
    weights,
    write_jsonl,
)
from matplotlib.figure import Figure

import plot
import sweep
import train
from extras.curves import read_series
from extras.sweeps.workers import Workers
from support import code
from support.errors import UserError
from support.folders import COMPLETE

SHARED = [*TINY, "--max_steps=3", "--save_interval=1"]
GRID = ["--arms==plain.py,$loop$.py", "--over=lr=1e-3,1e-2 seed=0,1"]


@pytest.fixture
def arms():
    Path("=plain.py").write_text("n_layers = 2")
    Path("$loop$.py").write_text("arch = 'ultron'\nprelude_layers = coda_layers = recurrent_layers = 1\nn_loops = 2")


@pytest.fixture
def in_process(monkeypatch):
    """Starting Python takes far longer than these runs do."""

    def run(self, script, arguments, log):
        try:
            with log.open("a") as file, monkeypatch.context() as patch:
                patch.setattr("sys.stdout", file)
                patch.setattr(signal, "signal", lambda *_: None)  # which only the main thread may call
                __import__(script.removesuffix(".py")).main(arguments)
        except UserError as error:
            return str(error)

    monkeypatch.setattr(Workers, "run", run)


def table(folder):
    with Path(folder, "results.csv").open(encoding="utf-8") as file:
        return [row | {"train_seconds": None} for row in csv.DictReader(file)]


def texts_in_the_figure(monkeypatch, *arguments):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    plot.main(list(arguments))
    return figures[0], [text for text in figures[0].findobj(lambda part: hasattr(part, "get_parse_math"))]


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_same_table_and_names_stay_text(corpus, arms, in_process, monkeypatch, capsys):
    flags = [*SHARED, f"--data={corpus}", *GRID]
    sweep.main([*flags, "--out_dir=whole"])
    printed, said = capsys.readouterr()
    assert "=plain lr=1e-2 | val_loss" in printed and " ± " in printed and "best lr=1e-2 is at the edge" in said

    sweep.main([*flags, "--over=lr=1e-3 seed=0,1", "--out_dir=killed"])
    process = subprocess.Popen(command("sweep.py", *flags, "--out_dir=killed"), start_new_session=True)
    while not list(Path("killed").glob("*/lr=0.01*/checkpoints/step_*")):
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert [row["status"] for row in table("killed")].count("finished") in (4, 5)
    sweep.main([*flags, "--out_dir=killed"])
    assert table("killed") == table("whole") and len(table("whole")) == 8
    assert {row["arm"] for row in table("whole")} == {"'=plain", "$loop$"}

    panels = ["--panels=val_loss:lr,loss:grad_norm,val_loss:arm,loss:flops", "--log=flops,loss", "--size=7x2"]
    figure, texts = texts_in_the_figure(monkeypatch, "whole", *panels, "--out=figure.pdf")
    assert {"=plain", "$loop$"} <= {text.get_text() for text in texts if not text.get_parse_math()}
    assert b"/Type3" not in Path("figure.pdf").read_bytes() and figure.get_size_inches().tolist() == [7, 2]
    by_seed = [[float(r["val_loss"]) for r in table("whole")[i : i + 2]] for i in (0, 2)]
    final, *_, logged = figure.axes
    assert final.lines[0].get_ydata() == pytest.approx([sum(pair) / 2 for pair in by_seed])
    assert set(final.collections[0].get_paths()[0].vertices[:, 1]) == {*by_seed[0], *by_seed[1]}
    assert (logged.get_xscale(), logged.get_yscale()) == ("log", "log")
    _, texts = texts_in_the_figure(monkeypatch, "whole", '--labels=the control,"looped, twice"')
    assert {"the control", "looped, twice"} <= {text.get_text() for text in texts}
    for flag, message in (
        ("--labels=one", "needs 2 names"),
        ("--panels=loss:dim", "no loss:dim"),
        ("--size=5", "a width"),
    ):
        with pytest.raises(UserError, match=message):
            plot.main(["whole", flag])


@pytest.mark.slow
@pytest.mark.usefixtures("with_signals_as_in_a_terminal")
def test_sigterm_reaches_the_runs_which_save(corpus):
    flags = [*TRANSFORMER, f"--data={corpus}", "--max_steps=99999", "--over=seed=0,1", "--out_dir=s"]
    process, run = subprocess.Popen(command("sweep.py", *flags)), Path("s/run/seed=0")
    while not losses(run):
        assert process.poll() is None
        time.sleep(0.05)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert saved_steps(run) == [len(losses(run))] and not Path("s/run/seed=1").exists()


@pytest.mark.slow
def test_a_failed_run_is_marked_and_the_others_go_on(corpus, in_process):
    flags = [*TRANSFORMER, f"--data={corpus}", "--grad_clip=0", "--over=lr=1e39,1e-2 seed=0", "--out_dir=s"]
    Path("unseen.txt").write_text(prose(300, seed=1), "utf-8")
    with pytest.raises(SystemExit, match="1"):
        sweep.main([*flags, "--more_seeds=1", "--test_data=unseen.txt"])
    failed, best, again = table("s")
    assert failed["status"].startswith("failed: ") and not failed["test_loss"]
    assert [(row["lr"], row["seed"], row["status"]) for row in (best, again)] == [("1e-2", n, "finished") for n in "01"]
    assert float(best["test_loss"]) == pytest.approx(float(best["val_loss"]), abs=0.2)
    with pytest.raises(UserError, match="would have cooled twice"):
        sweep.main([*flags, "--over=seed=0 lr=0.01", "--max_steps=9"])
    assert float(best["val_loss"]) == summary(pretrain(corpus, flags[:-2], "--lr=1e-2", "--seed=0"))["val_loss"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--over=lr=1e-3,-1", "lr=-1.0 must be positive"),
        ("--over=dim=32,33", "must divide dim=33"),
        ("--over=lrr=1,2", "unknown option 'lrr'"),
        ("--over=lr", "over takes options and their values"),
        ("--over=lr=0.01,1e-2", "over repeats lr"),
        ("--over=seed=0,00", "over repeats seed"),
        ("--more_seeds=2,2", "more_seeds repeats a seed"),
        ("--over=lr+lr=1,2", "over repeats lr"),
        ("--over=muon_lr=1,2", "no effect with optimizer=adamw"),
        ("--loops_from=9", "as long as the whole run"),
        ("--overwrite=True", "a sweep has no overwrite"),
        ("--arms=missing.py", "no config file missing.py"),
        ("--match=a:b", "match takes control:variant"),
        ("--over=lr=1,2 --more_seeds=1", "more_seeds come after other seeds"),
        ("--test_data=missing.txt", "no file or folder missing.txt"),
    ],
)
@pytest.mark.slow
def test_all_settings_are_checked_before_the_first_run(corpus, arms, flag, message):
    with pytest.raises(UserError, match=message):
        sweep.main([*SHARED, f"--data={corpus}", *GRID, "--out_dir=s", *flag.split()])
    assert not Path("s").exists()


@pytest.mark.slow
def test_a_control_is_sized_and_is_run_once_for_a_key_that_it_lacks(corpus, arms, capsys):
    sweep.main([*SHARED, f"--data={corpus}", GRID[0], "--over=ponder_cost=0,1", "--match==plain:$loop$", "--dry_run"])
    control, looped, _, total = capsys.readouterr().out.splitlines()
    sizes = [int(line.split()[1].replace(",", "")) for line in (control, looped)]
    assert abs(sizes[0] - sizes[1]) <= 2 * 3 * 32 / 2 and json.loads(total)["runs"] == 3
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_control_follows_a_swept_size_of_its_arm(corpus, arms, capsys):
    grid = [GRID[0], "--over=recurrent_layers=1,4", "--match==plain:$loop$", "--match_key=n_layers"]
    sweep.main([*SHARED, f"--data={corpus}", *grid, "--dry_run"])
    sizes = [int(line.split()[1].replace(",", "")) for line in capsys.readouterr().out.splitlines()[:4]]
    assert sizes[:2] == pytest.approx(sizes[2:], rel=0.05)


@pytest.mark.slow
def test_a_control_may_come_out_the_same_for_two_settings_of_its_variant(corpus, arms, capsys):
    sweep.main([*SHARED, f"--data={corpus}", GRID[0], "--over=n_loops=2,3", "--match==plain:$loop$", "--dry_run"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["runs"] == 4


def test_a_users_table_is_not_replaced(corpus):
    Path("results.csv").write_text("mine")
    with pytest.raises(UserError, match="results.csv is not a sweep's"):
        sweep.main([*TRANSFORMER, f"--data={corpus}", "--over=seed=0", "--out_dir=."])


def test_each_job_gets_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    Path("say.py").write_text("import os; print(os.environ['CUDA_VISIBLE_DEVICES']); raise SystemExit(2)")
    workers = Workers(None, gpus=2)
    assert [workers.run(Path("say.py").resolve(), [], Path("log")) for _ in range(workers.jobs)] == ["4", "6"]


def test_an_option_cannot_be_swept_twice(corpus):
    for over in ("lr=1,2 lr+min_lr=0.1,0.2", "max_steps=1,2 max-steps=3,4"):
        with pytest.raises(UserError, match="over repeats"):
            sweep.main([*TRANSFORMER, f"--data={corpus}", f"--over={over}"])


@pytest.mark.slow
def test_a_budget_on_the_command_line_is_for_all_variants(corpus, capsys):
    Path("a.py").write_text("n_layers = 1\nmax_steps = 900")
    Path("b.py").write_text("n_layers = 2\nepochs = 50")
    sweep.main([*TINY, f"--data={corpus}", "--arms=a.py,b.py", "--max_flops=1e9", "--dry_run"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["flops"] == pytest.approx(2e9, rel=0.02)


@pytest.mark.slow
def test_runs_from_before_and_after_an_edit_are_not_averaged(corpus, in_process, monkeypatch, capsys):
    flags = [*TRANSFORMER, f"--data={corpus}", "--max_steps=1", "--out_dir=s"]
    sweep.main([*flags, "--over=seed=0"])
    before = pretrain(corpus, flags[:-1], "--seed=0", out="x-seed0")
    digests = code.of_run
    monkeypatch.setattr(code, "of_run", lambda experiment: digests(experiment) | {"model.py": "edited"})
    sweep.main([*flags, "--over=seed=0"])  # it has nothing to train
    for more in (["--over=seed=0,1"], ["--over=seed=0", "--more_seeds=1"]):
        with pytest.raises(UserError, match="model.py changed since run/seed=0 was trained"):
            sweep.main([*flags, *more])
    assert [row["seed"] for row in table("s")] == ["0"]
    after, third = (pretrain(corpus, flags[:-1], f"--seed={n}", out=f"x-seed{n}") for n in (1, 2))
    assert [each.label for each in read_series([before, after])] == ["x-seed0", "x-seed1"]
    assert [(each.label, len(each.runs)) for each in read_series([after, third, third])] == [("x", 2)]


@pytest.mark.slow
def test_a_sweep_of_an_earlier_release_can_be_widened(in_process):
    shutil.copytree(ROOT / "tests/release_0_2/stored", ".", dirs_exist_ok=True)
    sweep.main(["sweep_settings.json", "--over=lr=0.01,0.02,0.04"])
    assert [row["status"] for row in table("sweep")] == ["finished"] * 3


@pytest.mark.slow
def test_the_column_of_test_losses_is_of_one_test_set_and_is_never_lost(in_process):
    rows, others = write_jsonl("rows.jsonl", chat_rows(30)), write_jsonl("others.jsonl", chat_rows(40)[30:])
    flags = [
        *TRANSFORMER,
        f"--data={rows}",
        "--train_on=assistant",
        "--seq_len=48",
        "--over=lr=1e-4,1e-2",
        "--out_dir=s",
    ]
    sweep.main([*flags, f"--test_data={others}"])
    loser, winner = tested = table("s")
    assert not loser["test_loss"] and float(loser["own_test_loss"]) == summary(Path("s", loser["folder"]))["test_loss"]
    assert float(winner["test_loss"]) == scores(Path("s", winner["folder"]), f"--data={others}")[0]["loss"]
    sweep.main(flags)
    assert table("s") == tested
    with pytest.raises(UserError, match="test_data=broken.jsonl: .*line 1"):
        sweep.main([*flags, f"--test_data={write_jsonl('broken.jsonl', [{'id': 1}])}"])
    assert table("s") == tested


@pytest.mark.parametrize(
    ("over", "winners"), [("tokenizer=bytes,char", 2), ("val_fraction=0.02,0.1", 2), ("seq_len=8,16", 1)]
)
@pytest.mark.slow
def test_no_winner_is_picked_among_losses_that_cannot_be_compared(corpus, in_process, over, winners, capsys):
    sweep.main([*TRANSFORMER, f"--data={corpus}", "--max_steps=1", f"--over={over} seed=0", "--more_seeds=1"])
    printed, said = capsys.readouterr()
    assert printed.count(" | seeds ") == winners and ("can't be compared" in said) == (winners > 1)


@pytest.mark.slow
def test_a_run_named_like_a_variant_keeps_its_own_curve(corpus, in_process, monkeypatch):
    for name in "ab":
        Path(f"{name}.py").write_text("n_layers = 1")
    sweep.main([*TINY, f"--data={corpus}", "--arms=a.py,b.py", "--max_steps=1", "--out_dir=s"])
    run = pretrain(corpus, TRANSFORMER, "--max_steps=1", out="a")
    for folders in ([run, Path("s")], [Path("s"), run]):
        assert {each.label: len(each.runs) for each in read_series(folders)} == {"a": 1, "s: a": 1, "s: b": 1}
    _, texts = texts_in_the_figure(monkeypatch, "a", "--labels=two\nlines", "--panels=loss")
    assert "two\nlines" in {text.get_text() for text in texts}
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="out=x.pgf: .*not found"):
        plot.main(["a", "--out=x.pgf", "--panels=loss"])


# Branches, and a shallow start

WSD = [*ULTRON, "--optimizer=muon", "--schedule=wsd", "--cooldown=0.25", "--warmup_steps=2", "--keep_last=1"]
PARENT = "--branch_from=parent/checkpoints/step_000004"


@pytest.mark.parametrize(("steps", "more"), first_is_quick([(6, []), (14, ["--loops_from=0.5", "--dropout=0.1"])]))
def test_a_branch_ends_where_a_run_with_its_budget_would(corpus, steps, more, capsys):
    parent = pretrain(corpus, WSD, "--max_steps=10", "--keep_steps=4", *more, out="parent")
    branch = pretrain(corpus, WSD, f"--max_steps={steps}", PARENT, *more, out="branch")
    assert "will not end" not in capsys.readouterr().err and saved_steps(parent) == [4, 10]
    whole = pretrain(corpus, WSD, f"--max_steps={steps}", *more)
    assert_close(weights(branch), weights(whole), 0)
    assert losses(branch) == losses(whole) and summary(branch)["flops"] == summary(whole)["flops"]
    pretrain(corpus, WSD, "--max_steps=12", *more, out="parent")
    assert 4 in saved_steps(parent)  # though this command no longer names it


@pytest.mark.parametrize(
    ("both", "steps", "why"),
    [
        ("--cooldown=1", 12, "other learning rates"),
        ("--warmup_steps=0.2", 20, "other learning rates"),
        ("--loops_from=0.2", 20, "began to loop at another step"),
    ],
)
@pytest.mark.slow
def test_a_branch_that_cannot_says_so(corpus, both, steps, why, capsys):
    pretrain(corpus, WSD, "--max_steps=10", "--keep_steps=4", both, out="parent")
    pretrain(corpus, WSD, f"--max_steps={steps}", PARENT, both)
    assert why in capsys.readouterr().err


@pytest.mark.slow
def test_a_branch_loops_before_it_ends_and_its_dry_run_says_what_is_left(corpus, capsys):
    flags = [*WSD, "--loops_from=0.6", "--depth_sampling=fixed", "--act_threshold=0"]
    pretrain(corpus, flags, "--max_steps=20", "--keep_steps=4", out="parent")
    capsys.readouterr()
    pretrain(corpus, flags, "--max_steps=6", PARENT, "--dry_run")
    printed, said = capsys.readouterr()
    plan, run = json.loads(printed.splitlines()[-1]), pretrain(corpus, flags, "--max_steps=6", PARENT)
    assert losses(run, "mean_depth") == [1, 1, 1, 1, 3, 3] and "began to loop at another step" in said
    assert (plan["first_step"], plan["steps_left"], plan["tokens"]) == (4, 2, summary(run)["tokens"])
    assert plan["flops"] == pytest.approx(summary(run)["flops"])
    assert plan["flops_left"] == pytest.approx(summary(run)["flops"] - losses(run, "flops")[3])


@pytest.mark.slow
def test_a_sweep_of_branches_can_be_run_again(corpus, in_process):
    flags = [*WSD, f"--data={corpus}", "--loops_from=0.25"]
    pretrain(corpus, flags, "--max_steps=8", "--keep_steps=4", out="parent")
    flags += [PARENT, "--over=max_flops=4e8,5e8", "--out_dir=s"]
    sweep.main(flags)
    first = table("s")
    sweep.main(flags)
    assert table("s") == first and {row["status"] for row in first} == {"finished"}


@pytest.mark.slow
def test_a_branch_that_was_moved_is_extended_but_not_under_another_parent(corpus):
    pretrain(corpus, WSD, "--keep_steps=2,4", out="parent")
    pretrain(corpus, WSD, "--keep_steps=4", out="another")
    Path("deep/down").mkdir(parents=True)
    moved = pretrain(corpus, WSD, PARENT).rename("deep/down/branch")
    assert summary(pretrain(corpus, WSD, PARENT, "--max_steps=7", out=moved))["steps"] == 7
    for other in (PARENT.replace("parent", "another"), f"{PARENT[:-1]}2"):
        with pytest.raises(UserError, match="is not its parent"):
            pretrain(corpus, WSD, other, "--max_steps=8", out=moved)
    Path("parent").rename("renamed")
    for steps, parent in ((8, PARENT.replace("parent", "renamed")), (9, PARENT)):
        assert summary(pretrain(corpus, WSD, parent, f"--max_steps={steps}", out=moved))["steps"] == steps


@pytest.mark.slow
def test_so_is_a_branch_of_an_earlier_release():
    shutil.copytree(ROOT / "tests/release_0_2/stored", ".", dirs_exist_ok=True)
    Path("down").mkdir()
    moved = Path("branch").rename("down/branch")
    train.main([f"{moved}/config.json", f"--out_dir={moved}", "--max_steps=8"])
    assert summary(moved)["steps"] == 8


@pytest.mark.slow
def test_a_branch_of_another_experiment_is_refused(corpus):
    pretrain(corpus, WSD, "--keep_steps=4", out="parent")
    refusals = {
        "--seed=1": "seed was 42",
        "--max_steps=4": "nothing to do",
        f"{PARENT[:-1]}3": "step_000003 is no checkpoint",
    }
    for flag, message in refusals.items():
        with pytest.raises(UserError, match=message):
            pretrain(corpus, WSD, PARENT, flag)
    with pytest.raises(UserError, match="is not its parent"):
        pretrain(corpus, WSD, PARENT, out="parent")


@pytest.mark.slow
def test_a_shallow_start_is_paid_for_as_such_and_stays_where_it_was_planned(corpus):
    flags = [*TRANSFORMER, "--loop_layers=:", "--n_loops=4", "--min_loops=2", "--loops_from=0.6"]
    run = pretrain(corpus, flags, "--max_flops=4e8")
    depths, spent = losses(run, "mean_depth"), summary(run)["flops"]
    shallow = int(0.6 * len(depths))
    a_step = spent - losses(run, "flops")[-4]
    assert depths == [2] * shallow + [4] * (len(depths) - shallow) and abs(spent - 4e8) <= a_step / 2
    for _ in range(2):  # the second time it has finished
        pretrain(corpus, flags, "--max_flops=8e8")
    assert losses(run, "mean_depth").count(2) == shallow and abs(summary(run)["flops"] - 8e8) <= a_step / 2
    train.main(["run/config.json", "--out_dir=again"])
    assert losses("again") == losses(run) and (run / COMPLETE).exists()


@pytest.mark.parametrize("sampling", ["poisson", "geometric"])
def test_no_depth_below_min_loops_is_drawn(sampling):
    depths = tiny("ultron", depth_sampling=sampling, min_loops=3).draw_depths(9999, torch.Generator().manual_seed(0))
    assert (min(depths), max(depths)) == (3, 8) and sum(depths) / len(depths) == pytest.approx(4, abs=0.06)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*TRANSFORMER, "--loops_from=2"], "no effect with n_loops=1"),
        ([*TRANSFORMER, "--cooldown=0.2"], "no effect with schedule=cosine"),
        ([*ULTRON, "--min_loops=4"], "more than n_loops=3"),
        ([*ULTRON, "--min_loops=2", "--depth_sampling=fixed"], "no effect with a fixed depth"),
    ],
)
def test_a_key_of_the_schedule_that_would_do_nothing_is_refused(corpus, flags, message):
    with pytest.raises(UserError, match=message):
        pretrain(corpus, flags)
