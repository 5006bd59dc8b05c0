"""sample.py, eval.py and plot.py, on finished runs."""

import json
import re
import shutil
from pathlib import Path

import matplotlib.figure
import pytest
import torch
import transformers
from helpers import TRANSFORMER, decode, execute, ids, lm_eval_of, pretrain, prose, scores, summary, tiny, write_jsonl
from published import publish

import plot
import sample
from loading.tokenizers import load_tokenizer
from support.errors import UserError
from support.generate import Decoding, Stream


@pytest.fixture
def trained(trained_ultron):
    return shutil.copytree(trained_ultron, Path("trained"))  # eval.py writes into the folder


@pytest.mark.parametrize("name", ["transformer", "halting", "looped"])
@torch.no_grad()
def test_generation_follows_the_full_pass_and_halves_a_full_context(name):
    model, tokens = tiny(name, seq_len=8).eval(), ids(2, 11)
    window = tokens[:, -8:]
    for step in zip(*decode(model, tokens.tolist(), 14), strict=True):
        chosen = [token for token, _ in step]
        window = window if window.size(1) <= 8 else window[:, -4:]
        assert chosen == model.logits(window)[0][:, -1].argmax(-1).tolist()
        window = torch.cat([window, torch.tensor(chosen)[:, None]], dim=1)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((1, 0, 1), [0.1, 0.6, 0.3]),
        ((1, 2, 1), [0, 2 / 3, 1 / 3]),
        ((1, 0, 0.7), [0, 2 / 3, 1 / 3]),
        ((1, 9, 0.1), [0, 1, 0]),
        ((0.5, 0, 1), [1 / 46, 36 / 46, 9 / 46]),
    ],
)
def test_temperature_top_k_and_top_p(settings, shares):
    torch.manual_seed(0)
    drawn = Decoding(1, *settings).choose(torch.tensor([0.1, 0.6, 0.3]).log().expand(9000, 3))
    assert (drawn.bincount(minlength=3) / 9000).tolist() == pytest.approx(shares, abs=0.02)


def test_a_stream_never_splits_a_character():
    stream = Stream(load_tokenizer("bytes"), list("字字字".encode()), [])
    assert [stream.add(byte) for byte in [*"aé😀".encode(), 0xC3, None]] == [
        "a",
        "",
        "é",
        "",
        "",
        "",
        "😀",
        "",
        "\ufffd",
    ]


def test_samples_come_in_a_batch_and_stop_at_end_of_text(trained, capsys, monkeypatch):
    tokens = [(0, 97, 1), (1, 98, 3), (0, 255, 1), (1, 99, 2), (0, 100, 1), (1, 255, 1), (0, 101, 1), (1, 101, 1)]
    monkeypatch.setattr("support.generate.generate", lambda *a: (each for each in tokens if each[0] not in a[-1]))
    sample.main([f"--model={trained}", "--prompt=>", "--num_samples=2"])
    assert capsys.readouterr().out == f">a\n{'-' * 40}\n>bc\n"
    sample.main([f"--model={trained}", "--num_samples=2", "--show_depth"])
    assert len(set(re.findall(r"\x1b\[38;5;(\d+)m[abc]", capsys.readouterr().out))) == 3


@pytest.mark.slow
def test_a_moved_run_and_a_lone_checkpoint_sample_alike(trained, capsys):
    shutil.copytree(trained, "moved")
    shutil.copytree(trained / "checkpoints/step_000030", "alone")
    texts = []
    for place, seed in [("moved", 1), ("alone", 1), ("alone", 2)]:
        sample.main([f"--model={place}", "--prompt=the", "--max_new_tokens=40", "--n_loops=9", f"--seed={seed}"])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("the")


def test_a_depth_sweep(trained, corpus):
    sweep = scores(trained, "--n_loops=1,3,12")
    assert (
        sweep[1]["loss"] == pytest.approx(summary(trained)["val_loss"], abs=1e-5)
        and sweep[0]["loss"] != sweep[1]["loss"]
    )
    assert 1 == sweep[0]["mean_depth"] < sweep[1]["mean_depth"] <= sweep[2]["mean_depth"] < 12
    assert sweep[0]["flops_per_token"] < sweep[1]["flops_per_token"] and 0 < sweep[1]["accuracy"] < 1
    Path("a.txt").write_text(text := prose(50), "utf-8")
    assert scores(trained, "--data=a.txt")[0]["tokens"] == len(text.encode()) - 1
    with pytest.raises(UserError, match="does not loop"):
        scores(pretrain(corpus, TRANSFORMER), "--n_loops=2")


def test_a_run_whose_data_changed_is_not_scored_on_it(corpus):
    run = pretrain(shutil.copy(corpus, "a.txt"), TRANSFORMER)
    Path("a.txt").write_text(prose(3000, seed=9), "utf-8")
    with pytest.raises(UserError, match="no longer the data"):
        scores(run)


def test_a_plot_has_the_panels_that_its_runs_can_fill(trained, corpus, monkeypatch):
    figures, save = [], matplotlib.figure.Figure.savefig
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    scores(trained, "--n_loops=1,2")
    dense = pretrain(corpus, TRANSFORMER, out="dense")
    plot.main([str(dense), "--out", "one.png"])
    plot.main([str(trained), str(dense), "--out=pictures/two.png"])
    assert [len(axes.lines) for axes in figures[0].axes] == [1, 1, 1]
    assert [len(axes.lines) for axes in figures[1].axes] == [2, 2, 2, 1, 1, 1, 1]
    assert Path("pictures/two.png").read_bytes().startswith(b"\x89PNG")


TASKS = {
    "loglikelihood": {"doc_to_text": "{{start}}", "doc_to_target": " {{end}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{start}}"},
    "generate_until": {
        "doc_to_text": "{{start}}",  # some are too long for the context, and must leave room for the answer
        "doc_to_target": "a",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
    },
}


@pytest.mark.slow
def test_lm_eval_scores_as_through_its_own_back_end(trained, monkeypatch):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    write_jsonl("rows.jsonl", [{"start": prose(3 + 30 * i, i).strip(), "end": "deep café"} for i in range(5)])
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    for kind, task in TASKS.items():
        Path(f"{kind}.yaml").write_text(json.dumps(data | task | {"task": kind, "output_type": kind}))
    base = publish("llama")
    base.lm_head.weight.data[len(transformers.AutoTokenizer.from_pretrained("base")) :] = 0  # ids that we never choose
    base.save_pretrained("base")
    files = [f"{kind}.yaml" for kind in TASKS]
    ours = lm_eval_of("base", files, micro_batch=2, seq_len=128)["samples"]
    theirs = lm_eval.simple_evaluate(
        HFLM("base", device="cpu"), tasks=files, task_manager=TaskManager(include_defaults=False)
    )["samples"]
    for kind in TASKS:
        for a, b in zip(ours[kind], theirs[kind], strict=True):
            a, b = a["filtered_resps"][0], b["filtered_resps"][0]
            assert a == (b if kind == "generate_until" else pytest.approx(b, rel=1e-5))
    said = lm_eval_of("base", files[2:], micro_batch=2, seq_len=128, max_new_tokens=1)
    short, long = ([row["filtered_resps"][0] for row in each["generate_until"]] for each in (said["samples"], ours))
    assert sum(map(len, short)) < sum(map(len, long)) / 2  # max_new_tokens=1, in place of the task's 6
    rows = scores(trained, "--tasks=loglikelihood.yaml", "--n_loops=1,3", "--limit=2", "--act_threshold=0")
    assert [row["n_loops"] for row in rows] == [1, 3] and rows[0]["perplexity"] != rows[1]["perplexity"]


@pytest.mark.slow
def test_a_sample_is_printed_in_an_ascii_locale(trained):
    done = execute(
        "sample.py", f"--model={trained}", "--max_new_tokens=99", "--temperature=9", env={"PYTHONIOENCODING": "ascii"}
    )
    assert not done.stdout.isascii()
