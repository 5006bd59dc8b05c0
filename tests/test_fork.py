"""The fork of train.py in docs/your-model.md."""

import importlib.util
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, ULTRON, assert_close, command, losses, prose, saved_steps, summary, weights

FLAGS = [
    *ULTRON,
    "--batch_size=8",
    "--ramp_steps=4",
    "--other_data=other.txt",
    "--max_flops=2.5e9",
    "--save_interval=2",
]


@pytest.fixture
def fork(monkeypatch):
    diff = re.search("```diff\n(.*?)```", (ROOT / "docs/your-model.md").read_text("utf-8"), re.DOTALL)[1]
    source = (ROOT / "train.py").read_text("utf-8")
    for hunk in re.split("^@@.*\n", diff, flags=re.MULTILINE)[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("forked.py").write_text(source, "utf-8")
    Path("other.txt").write_text(prose(500).upper(), "utf-8")
    spec = importlib.util.spec_from_file_location("forked", "forked.py")
    monkeypatch.setitem(sys.modules, "forked", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def test_the_budget_and_the_dry_run_follow_the_forks_batches(fork, corpus, monkeypatch, capsys):
    fork.main([*FLAGS, f"--data={corpus}", "--dry_run"])
    plan, texts = json.loads(capsys.readouterr().out.splitlines()[-1]), []

    def watched(s, module, draws, *others, update=fork.update):
        texts.append([bytes(draw.example.inputs.tolist()) for draw in draws])
        return update(s, module, draws, *others)

    monkeypatch.setattr(fork, "update", watched)
    fork.main([*FLAGS, f"--data={corpus}", "--out_dir=run"])
    assert [len(batch) for batch in texts[:6]] == [2, 4, 6, 8, 8, 8]
    assert [sum(text.isupper() for text in batch) for batch in texts[3:6]] == [2, 2, 2]
    assert summary("run")["tokens"] == 16 * sum(map(len, texts))
    assert all(plan[key] == pytest.approx(summary("run")[key]) for key in ("steps", "tokens", "flops"))
    assert abs(summary("run")["flops"] - 2.5e9) < 2.5e9 / len(texts)


@pytest.mark.slow
def test_a_killed_fork_resumes_exactly(fork, corpus, monkeypatch):
    flags = [*FLAGS, f"--data={corpus}", "--ramp_steps=30"]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    process = subprocess.Popen(command(Path("forked.py").resolve(), *flags, "--out_dir=killed"))
    while not saved_steps("killed"):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert saved_steps("killed")[-1] < 30  # so it was on the ramp
    for name in "killed", "whole":
        fork.main([*flags, f"--out_dir={name}"])
    assert losses("killed") == losses("whole")
    assert_close(weights("killed"), weights("whole"), 0)
