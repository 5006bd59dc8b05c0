import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BOARD,
    MODELS,
    ROOT,
    ULTRON_MOE,
    assert_close,
    decode,
    ids,
    logits_of,
    losses,
    pretrain,
    scores,
    tiny,
    write_jsonl,
)

import export
import looplab
import sft_lora
import tasks
from loading.models import Stored, open_model
from loading.tokenizers import load_tokenizer
from support import archs
from support.placing import lazy

TOKENS = ids(2, 9)
WRAPPED = [name for name in MODELS if name not in ("transformer", "windowed", "repeated")]
ROWS = [{"prompt": "the loop " * (n % 3) + str(n), "completion": " halts" * (n % 2 + 1)} for n in range(8)]
OWN_MODEL = """
import math, repeated
import support.kernels as K
import torch
from model import attend

class Mine(repeated.Repeated):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("table", torch.linspace(0.5, math.pi, config.dim), persistent=False)

    def _between_loops(self, h, g, e, loop):
        return K.upcast(g) * self.table

class Odd(repeated.Repeated):
    def __init__(self, config: repeated.RepeatedConfig):
        super().__init__(config)
        attention = self.layers[0].self_attn
        attention.mix = lambda q, kv, pos, cache, _: (attend(q, *(cache.extend(kv) if cache else kv)), kv)

    def logits(self, *args, **kwargs):
        logits, depth = super().logits(*args, **kwargs)
        return -logits, depth
"""


def export_tiny(name, monkeypatch, *flags):
    model = tiny(name, vocab_size=256).eval()
    weights = lazy(model.state_dict())
    stored = Stored(MODELS[name][0], model.config, lambda: load_tokenizer("bytes"), lambda: weights, {})
    monkeypatch.setattr(export, "open_model", lambda *_, **__: stored)
    export.main([f"--model={name}", f"--out_dir={name}", *flags])
    return model


def greedy(model, rows, n_loops):
    return [
        [token for token, _ in row] for row in decode(model, [list(map(int, row)) for row in rows], 6, n_loops=n_loops)
    ]


def as_we_run_it(model, n_loops):
    logits = model(TOKENS, n_loops=n_loops)
    return {
        "n_loops": n_loops,
        "loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).item(),
        "greedy": greedy(model, TOKENS, n_loops),
        "padded": greedy(model, [TOKENS[0].tolist(), TOKENS[1, 3:].tolist()], n_loops),
    }


def first_loss_of_our_fine_tuning(folder):
    """On eight rows, which TRL reads as one batch."""
    data = [
        f"--data={write_jsonl('rows.jsonl', ROWS)}",
        f"--val_data={write_jsonl('val.jsonl', [{'prompt': 'a', 'completion': 'b'}])}",
    ]
    flags = ["--chat_template=raw", "--test_fraction=0", "--batch_size=8", "--max_steps=1", "--lora_dropout=0"]
    sft_lora.main(
        [f"--init_from={folder}", *data, *flags, "--dtype=float32", "--device=cpu", f"--out_dir=tuned_{folder}"]
    )
    return losses(f"tuned_{folder}")[0]


def export_boards(monkeypatch):
    run = pretrain("task:sudoku", BOARD, "--difficulty=30", "--max_steps=20")
    monkeypatch.setattr(export, "open_model", open_model)
    export.main([f"--model={run}", "--out_dir=boards"])
    rows = [tasks.sudoku(30, Random(seed))[:2] for seed in range(4)]
    rows = [(question.replace(".", "0"), answer) for question, answer in rows]
    Path("boards.csv").write_text("question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in rows))
    return {"rows": rows, "loss": scores(run, "--data=boards.csv")[0]["loss"]}


@pytest.mark.parametrize(("name", "warned"), [("transformer", False), ("windowed", True)])
def test_it_says_when_llama_cpp_would_compute_something_else(name, warned, monkeypatch, capsys):
    export_tiny(name, monkeypatch)
    assert ("not for llama.cpp, which ignores sliding_window=4" in capsys.readouterr().err) == warned


@pytest.mark.slow
def test_exports_behave_in_transformers_and_trl_without_looplab(monkeypatch, few_validation_problems):
    """The checks are in without_looplab.py. LOOPLAB_OTHER_PYTHON names the interpreter of another environment."""
    Path("mine.py").write_text(OWN_MODEL)
    monkeypatch.syspath_prepend(".")
    for name, cls in (("mine", "Mine"), ("odd", "Odd")):
        monkeypatch.setitem(archs.ARCHS, name, archs._from_file("mine", cls))
        monkeypatch.setitem(MODELS, name, (name, {"n_layers": 1}))
    monkeypatch.setitem(MODELS, "injected", ("repeated", MODELS["injected"][1] | {"tie_embeddings": False}))
    expected = {"tokens": TOKENS.tolist(), "rows": ROWS, "models": {}}
    for name in [*WRAPPED, "mine"]:
        model, depths = export_tiny(name, monkeypatch), (2, 1) if MODELS[name][0] == "looped_qwen" else (3, 6)
        expected["models"][name] = [as_we_run_it(model, n_loops) for n_loops in depths]
    export_tiny("odd", monkeypatch)
    export_tiny("repeated", monkeypatch)
    Path("repeated").rename("stock")
    with monkeypatch.context() as patch:
        patch.setattr(export, "_unrolled", lambda stored: None)
        export_tiny("repeated", monkeypatch)
    expected["boards"] = export_boards(monkeypatch)
    expected["first_loss"] = {name: first_loss_of_our_fine_tuning(name) for name in ("experts", "damped", "looped")}
    Path("expected.json").write_text(json.dumps(expected))

    python = os.environ.get("LOOPLAB_OTHER_PYTHON", sys.executable)
    command = [python, "-I", "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "--disable-warnings"]
    command += [shutil.copy(ROOT / "tests/without_looplab.py", ".")]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_MODULES_CACHE": "modules"})
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("experts", "halting", "looped", "injected"):
        assert_close(logits_of(f"saved_{name}", TOKENS), torch.load(f"saved_{name}.pt"))
    assert scores("saved_boards", "--data=boards.csv")[0]["loss"] == pytest.approx(expected["boards"]["loss"], abs=1e-5)
    assert_close(
        logits_of("saved_experts", TOKENS)[..., :256], looplab.load("experts", act_threshold=0.5)[0](TOKENS)[..., :256]
    )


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
    ours = {"_".join(path.relative_to(ROOT).parts): path for path in [*ROOT.glob("*.py"), *ROOT.glob("[se]*/**/*.py")]}
    exported = {path.name for path in Path("experts").glob("*.py")} - {"modeling_looplab.py"}
    assert {"model.py", "ultron.py", "support_kernels.py"} < exported and not exported & {"train.py", "repeated.py"}
    for name in exported:
        copied, own = (
            re.sub(r"(?m)^ *from \S+( import [\w, ;.]+$)?", "", path.read_text("utf-8"))
            for path in (Path("experts", name), ours[name])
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
