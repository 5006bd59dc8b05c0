"""Tiny models, tiny data, and ways to run the scripts."""

import contextlib
import copy
import io
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import eval as evaluation
import sft_lora
import train
from loading.classes import classes
from loading.data import read_shards
from loading.models import open_model
from model import Batch
from support import archs, checkpoint, restore
from support.budget import cost_counter
from support.data.sequences import Draw, Windows
from support.generate import Decoding, generate
from support.hardware import World
from support.options import filled, keys
from support.run_files import read_metrics

ROOT = Path(__file__).parents[1]
VOCAB = 61
SHAPE = {"dim": 32, "n_heads": 4, "n_kv_heads": 2, "intermediate_dim": 48, "seq_len": 32, "vocab_size": VOCAB}
LAYERS = {"prelude_layers": 1, "recurrent_layers": 2, "coda_layers": 1, "n_loops": 4}
MODELS = {
    "transformer": ("transformer", {"n_layers": 2}),
    "windowed": ("transformer", {"n_layers": 2, "sliding_window": 4, "tie_embeddings": False}),
    "ultron": ("ultron", LAYERS | {"act_threshold": 0}),
    "truncated": ("ultron", LAYERS | {"act_threshold": 0, "backprop_loops": 2}),
    "halting": ("ultron", LAYERS | {"ponder_cost": 0.1}),
    "experts": ("ultron", LAYERS | {"n_experts": 4}),
    "latent": ("ultron", LAYERS | {"attn_type": "mla", "q_latent_dim": 12}),
    "local": ("ultron", LAYERS | {"sliding_window": 2, "rope_theta": 0}),
    "local_latent": ("ultron", LAYERS | {"sliding_window": 3, "attn_type": "mla", "act_threshold": 0}),
    "looped": ("looped_qwen", {"n_layers": 2, "loop_window": 3}),
    "looped_hidden": ("looped_qwen", {"n_layers": 2, "loop_window": 3, "loop_input": "hidden", "backprop_loops": 1}),
    "repeated": ("repeated", {"n_layers": 3, "loop_layers": "1:2"}),
    "damped": (
        "repeated",
        {"n_layers": 3, "loop_layers": "1:", "between_loops": "damped", "depth_sampling": "poisson"},
    ),
    "normed": ("repeated", {"n_layers": 2, "between_loops": "norm", "is_ouro": True}),
    "injected": ("repeated", {"n_layers": 3, "loop_layers": ":-1", "between_loops": "inject", "inject_alpha": 0.5}),
}

TINY = ["--tokenizer=bytes", "--dim=32", "--n_heads=2", "--seq_len=16", "--batch_size=5", "--log_interval=1"]
TINY += ["--max_steps=6", "--lr=3e-3", "--device=cpu", "--dtype=float32", "--val_fraction=0.02"]
TRANSFORMER = [*TINY, "--n_layers=2"]
ULTRON = [*TINY, "--arch=ultron", "--prelude_layers=1", "--recurrent_layers=1", "--coda_layers=1", "--n_loops=3"]
ULTRON_MOE = [*ULTRON, "--n_experts=4", "--optimizer=muon", "--ponder_cost=0.01"]
TASK = [str(ROOT / "config/think.py"), "--dim=16", "--n_heads=2", "--intermediate_dim=32", "--batch_size=5"]
TASK += ["--max_steps=6", "--log_interval=1", "--device=cpu"]
BOARD = [str(ROOT / "config/sudoku.py"), "--dim=24", "--intermediate_dim=16", "--n_loops=2", "--batch_size=5"]
BOARD += ["--max_steps=3", "--log_interval=1", "--device=cpu"]
FINE_TUNE = ["--init_from=base", "--batch_size=5", "--max_steps=4", "--lr=1e-2", "--lora_r=4", "--log_interval=1"]
FINE_TUNE += ["--device=cpu", "--dtype=float32"]


def first_is_quick(cases):
    """For `parametrize`, where the later cases repeat the first one's check and are left to `make test-all`."""
    first, *others = cases
    return [
        first,
        *(pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in others),
    ]


def example(start):
    """The file in docs/your-model.md whose docstring starts so."""
    page = (ROOT / "docs/your-model.md").read_text("utf-8")
    return re.search(f'```python\n("""{start}.*?)```', page, re.DOTALL)[1]


def randomize(model, std=0.2):
    """Much starts at zero or one, which would hide mistakes."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                is_gain = tensor.ndim == 1 and name.endswith("weight")
                tensor.normal_(1.0 if is_gain else 0.0, std)
    return model


def tiny(name, **changes):
    arch, settings = MODELS[name]
    schema, cls = classes(arch)
    torch.manual_seed(0)
    return randomize(cls(schema(**SHAPE | settings | changes)))


def flagship(**changes):
    """config/ultron_moe.py, with a gradient for every parameter, and a routing that rounding can't change."""
    schema, cls = classes("ultron")
    options = {
        key: value for key, value in runpy.run_path(ROOT / "config/ultron_moe.py").items() if key in keys(schema)
    }
    torch.manual_seed(0)
    model = cls(schema(**options | {"vocab_size": 50_257, "ponder_cost": 0.01} | changes))
    for name, tensor in model.state_dict().items():
        if name.endswith("selection_bias"):
            tensor.copy_(torch.randperm(len(tensor)))  # the scores, which are below 1, can't change this order
        elif name.endswith("weight") and not tensor.any():
            tensor.normal_(std=0.02)
    return model


def ids(rows, length, seed=1, vocab=VOCAB):
    return torch.randint(vocab, (rows, length), generator=torch.Generator().manual_seed(seed))


def batch_of(tokens, depths=None):
    return Batch(tokens[:, :-1], tokens[:, 1:].flatten(), depths or [2] * len(tokens))


def gradients(model, *batches, dtype=torch.float32):
    """The summed objective, and its gradient by name. As in train.py, only the forward pass runs under autocast."""
    model.zero_grad()
    total, world = 0.0, World(model.head.device, dtype)
    for batch in batches:
        with contextlib.nullcontext() if dtype == torch.float32 else world.autocast(cache=False):
            objective = model(batch).objective.loss
        objective.backward()
        total += objective.item()
    return total, {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def errors_of_compiling(model, batch, dtype, use_fsdp=False):
    """For each parameter, how far its compiled gradient is from the eager one, relative to that."""
    compiled = copy.deepcopy(model)
    train.compile_model(compiled, use_fsdp)
    _, actual = gradients(compiled, batch, dtype=dtype)  # first, so that no freed memory holds the right values
    _, expected = gradients(model, batch, dtype=dtype)
    return {
        name: float((actual[name] - expected[name]).norm() / expected[name].norm())
        for name, _ in model.named_parameters()
    }


def above(limit, errors):
    """Those that are too large, or NaN."""
    return {name: error for name, error in errors.items() if not error <= limit}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def prose(words, seed=0):
    draw = random.Random(seed)
    vocabulary = ["the", "loop", "runs", "again", "until", "it", "halts", "café", "state", "core", "and", "deep"]
    return "".join(draw.choice(vocabulary) + draw.choice("     \n") for _ in range(words))


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def pretrain(data, settings, *flags, out="run"):
    train.main([*settings, f"--data={data}", f"--out_dir={out}", *flags])
    return Path(out)


def losses(run, key="loss"):
    return [row[key] for row in read_metrics(Path(run)) if key in row]


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def weights(run):
    return restore.read_tensors(restore.latest(Path(run))[0], "model")


def shards_in(folder):
    shards, tokenizer = read_shards(folder)
    return SimpleNamespace(**shards._asdict(), tokenizer=tokenizer)


def saved_steps(run):
    return list(checkpoint.by_step(Path(run)))


def flops_of(model, length, depth):
    """Of training on one window."""
    return cost_counter(model)([Draw(Windows(range(length + 1), length, ragged=False), 0, depth)]).flops


def draws_of(sequences, depths):
    return [Draw(sequences, i, depth) for i, depth in enumerate(depths)]


def registered(monkeypatch, arch, cls):
    monkeypatch.setattr(sys.modules[cls.__module__], cls.__name__, cls, raising=False)  # it may be a test's own
    monkeypatch.setitem(archs.ARCHS, arch, archs._from_file(cls.__module__, cls.__name__))


def command(script, *arguments, ranks=0, launcher=()):
    torchrun = ["-m", "torch.distributed.run", *(launcher or ["--standalone"]), f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks else []), str(ROOT / script), *map(str, arguments)]


def execute(script, *arguments, ranks=0, status=0, env=None):
    done = subprocess.run(
        command(script, *arguments, ranks=ranks),
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | (env or {}),
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def chat_rows(n):
    return [
        {"messages": [{"role": "user", "content": f"say {i}"}, {"role": "assistant", "content": "it halts"}]}
        for i in range(n)
    ]


def fine_tune(*flags, out="tuned", config=()):
    sft_lora.main(
        [*config, *FINE_TUNE, f"--data={write_jsonl('rows.jsonl', chat_rows(30))}", f"--out_dir={out}", *flags]
    )
    return Path(out)


@torch.no_grad()
def logits_of(place, tokens):
    return open_model(str(place)).load(World.detect("cpu")).logits(tokens)[0]


def scores(place, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        evaluation.main([f"--model={place}", "--json=True", "--device=cpu", *flags])
    return [json.loads(line) for line in out.getvalue().splitlines()]


def stop_after(monkeypatch, step):
    """The run gets SIGTERM during this step."""

    def signalled(*arguments, update=train.update):
        if arguments[-1].step + 1 == step:
            signal.raise_signal(signal.SIGTERM)
        return update(*arguments)

    monkeypatch.setattr(train, "update", signalled)


def decode(model, prompts, n, is_finished=None, **how):
    """Each sequence's (id, loops), for as long as it ran."""
    rows, finished = [[] for _ in prompts], set()
    for row, token, loops in generate(model, prompts, Decoding(n, **how), finished):
        rows[row].append((token, loops))
        if is_finished and is_finished([token for token, _ in rows[row]]):
            finished.add(row)
    return rows


def saying(ids):
    """In place of `generate`: a model that says these ids to every prompt."""

    def scripted(model, prompts, how, finished):
        for token in ids[: how.max_new_tokens]:
            yield from ((row, token, 1) for row in range(len(prompts)) if row not in finished)

    return scripted


def lm_eval_of(place, files, **options):
    from extras.harness import Asked, run_tasks  # lm-eval is slow to import

    stored, world = open_model(place), World.detect("cpu")
    s = evaluation.Settings(place, tasks=tuple(files), **options)
    return run_tasks(stored.load(world), stored.read_tokenizer(), world, filled(Asked, s), 1)
