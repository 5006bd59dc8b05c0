import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import MODELS, ROOT, ULTRON_MOE, assert_close, ids, logits_of, pretrain, tiny

import export
import looplab
from support import archs
from support.data.tokenizer import load_tokenizer
from support.generate import generate
from support.runs.loading import Stored, lazy

TOKENS = ids(2, 9)
WRAPPED = [name for name in MODELS if name not in ("transformer", "windowed", "repeated")]
OWN_MODEL = """
import math, repeated
import support.kernels as K
import torch
from support.kernels import LayerCache  # where release 0.2 had it

class Mine(repeated.Repeated):
    def __init__(self, config: repeated.RepeatedConfig):
        super().__init__(config)
        self.register_buffer("table", torch.linspace(0.5, math.pi, config.dim), persistent=False)

    def _between_loops(self, h, g, e, loop):
        return K.upcast(g) * self.table
"""


def export_tiny(name, monkeypatch, *flags):
    model = tiny(name, vocab_size=256).eval()
    weights = lazy(model.state_dict())
    stored = Stored(MODELS[name][0], model.config, lambda: load_tokenizer("bytes"), lambda: weights, {})
    monkeypatch.setattr(export, "open_model", lambda *_, **__: stored)
    export.main([f"--model={name}", f"--out_dir={name}", *flags])
    return model


def greedy(model, rows, n_loops):
    steps = generate(model, rows, 6, temperature=0, n_loops=n_loops)
    return [list(row) for row in zip(*(chosen for chosen, _ in steps), strict=True)]


@pytest.mark.slow
def test_every_looped_model_runs_in_transformers_at_two_depths(monkeypatch):
    """LOOPLAB_OTHER_PYTHON names the interpreter of another environment."""
    Path("mine.py").write_text(OWN_MODEL)
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(archs.ARCHS, "mine", archs._from_file("mine", "Mine"))
    monkeypatch.setitem(MODELS, "mine", ("mine", {"n_layers": 1}))
    models = {name: export_tiny(name, monkeypatch) for name in [*WRAPPED, "mine"]}
    depths = {name: (2, 1) if MODELS[name][0] == "looped_qwen" else (3, 6) for name in models}
    python = os.environ.get("LOOPLAB_OTHER_PYTHON", sys.executable)
    wanted = [f"{name}:{a},{b}" for name, (a, b) in depths.items()]
    command = [python, "-I", ROOT / "tests/without_looplab.py", json.dumps(TOKENS.tolist()), *wanted]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_MODULES_CACHE": "modules"})
    assert done.returncode == 0, done.stderr
    assert "MISSING" not in done.stderr and "UNEXPECTED" not in done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    for name, model in models.items():
        for n_loops in depths[name]:
            theirs, logits = found[f"{name}:{n_loops}"], model(TOKENS, n_loops=n_loops)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten())
            assert theirs["loss"] == pytest.approx(loss.item(), abs=1e-5), name
            assert theirs["greedy"] == greedy(model, TOKENS, n_loops), name
            assert theirs["padded"] == greedy(model, [TOKENS[0].tolist(), TOKENS[1, 3:].tolist()], n_loops), name
    cached, uncached, padded_cached, padded_uncached = next(iter(found.values()))["beams"]
    assert cached == uncached and padded_cached == padded_uncached


@pytest.mark.parametrize("name", WRAPPED)
@torch.no_grad()
@pytest.mark.slow
def test_we_open_an_export_again_without_running_its_code(name, monkeypatch):
    model = export_tiny(name, monkeypatch)
    for path in Path(name).glob("*.py"):
        path.write_text("raise SystemExit('this must not be run')")
    assert torch.equal(logits_of(name, TOKENS), model(TOKENS))


def test_the_exported_code_is_our_own_files(monkeypatch):
    export_tiny("experts", monkeypatch)
    support = ["kernels", "cpu_kernels", "cache", "loop", "tracing", "positions", "model_config", "latent_attention"]
    support += ["board", "board_attention"]
    ours = {"model.py": "model.py", "ultron.py": "ultron.py"} | {f"{name}.py": f"support/{name}.py" for name in support}
    assert {path.name for path in Path("experts").glob("*.py")} == {*ours, "modeling_looplab.py"}
    for name, source in ours.items():
        copied, own = (
            re.sub(r"(?m)^from \S+", "", path.read_text("utf-8")) for path in (Path("experts", name), ROOT / source)
        )
        assert copied == own
    assert "| `n_experts` | `4` |" in Path("experts/README.md").read_text()


def test_an_export_takes_the_keys_of_a_stored_model(corpus, capsys):
    run = pretrain(corpus, ULTRON_MOE)
    export.main([f"--model={run}", "--out_dir=out", "--n_loops=7", "--act_threshold=0"])
    assert "left out: halting.b" in capsys.readouterr().err
    changed, _ = looplab.load(run, device="cpu", n_loops=7, act_threshold=0)
    assert_close(logits_of("out", TOKENS), changed(TOKENS), 1e-6)
    config = json.loads(Path("out/config.json").read_text())
    Path("out/config.json").write_text(json.dumps(config | {"n_loops": 2}))
    assert_close(logits_of("out", TOKENS), changed(TOKENS, n_loops=2), 1e-6)
