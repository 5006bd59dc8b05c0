"""Checks on published weights and real data: `make test-real DATA=FOLDER`. docs/development.md lists the files."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, TRANSFORMER, lm_eval_of, pretrain, scores

import export
import looplab
import sample
import sft_lora
from extras.chat.conversations import read_row
from extras.chat.grading import Grader
from extras.chat.questions import read_questions
from extras.chat.rendering import Chat
from loading.models import open_model
from loading.tokenizers import load_tokenizer
from support.data.records import read_records
from support.data.rows import Columns
from support.generate import Completion

pytestmark = pytest.mark.real
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("LOOPLAB_DATA") or "absent").resolve()
LLAMA_CPP = os.environ.get("LOOPLAB_LLAMA_CPP")  # the folder of its source, which has the converter
with_data = pytest.mark.skipif(not DATA.is_dir(), reason="DATA names no folder")
TEXT = "Looped models reuse their layers.  Naïve 字 😀\n\n\tdef f(x): return x'll <|endoftext|> 12345 "


def test_gpt2_tokens_equal_transformers_and_work_offline(monkeypatch):
    expected = transformers.AutoTokenizer.from_pretrained(GPT2)(TEXT, split_special_tokens=True).input_ids
    assert load_tokenizer("gpt2").encode(TEXT).tolist() == expected
    assert load_tokenizer("gpt2").fingerprint == load_tokenizer(GPT2).fingerprint
    monkeypatch.setattr("socket.socket.connect", None)
    assert load_tokenizer("gpt2").decode(expected) == TEXT


def test_a_run_with_gpt2_tokens_exports(corpus):
    pretrain(corpus, TRANSFORMER, "--tokenizer=gpt2")
    export.main(["--model=run", "--out_dir=out"])
    Path("a.txt").write_text(text := TEXT.replace("<|endoftext|>", ""), "utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained("out")(text, return_tensors="pt").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")(tokens, labels=tokens).loss.item()
    assert scores("run", "--data=a.txt", "--seq_len=99")[0]["loss"] == pytest.approx(theirs, abs=1e-5)


@with_data
@pytest.mark.parametrize("name", [GPT2, SMOLLM])
@torch.no_grad()
def test_wikitext_loss_and_greedy_text_equal_transformers(name, capsys):
    Path("a.txt").write_text(text := (DATA / "wikitext-2/test.txt").read_text("utf-8")[:9000], "utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer(text, return_tensors="pt").input_ids[0]
    windows = zip(tokens[:-1].split(1024), tokens[1:].split(1024), strict=True)
    theirs = sum(
        torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum") for x, y in windows
    ) / (len(tokens) - 1)
    ours = scores(name, "--data=a.txt")[0]["loss"]
    assert ours == pytest.approx(theirs.item(), abs=1e-3)
    sample.main(
        [f"--model={name}", "--prompt=The history of", "--chat=False", "--temperature=0", "--max_new_tokens=30"]
    )
    greedy = model.generate(**tokenizer("The history of", return_tensors="pt"), max_new_tokens=30, do_sample=False)
    assert capsys.readouterr().out == tokenizer.decode(greedy[0], skip_special_tokens=True) + "\n"
    print(f"{name}: {ours:.6f} here, {theirs:.6f} in transformers")


@pytest.mark.parametrize("folder", sorted(DATA.glob("model-configs/*")), ids=lambda folder: folder.name)
def test_published_configs_give_transformers_parameter_count(folder):
    raw = json.loads((folder / "config.json").read_text())
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**{"model_type": "gpt2"} | raw | {"auto_map": {}})
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(p.numel() for p in open_model(str(folder)).skeleton().parameters()) == theirs.num_parameters()


@with_data
def test_chat_ids_equal_transformers():
    chat, theirs = Chat(open_model(SMOLLM).read_tokenizer()), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    for row in read_records(DATA / "sft/dummy_conversation.json", Columns().names()):
        conversation = read_row(row, Columns())
        ids, trained = chat.encode(conversation)
        assert ids.tolist() == theirs.apply_chat_template(conversation.messages)["input_ids"]
        assert theirs.decode(ids[trained]) == "".join(m["content"] + "<|im_end|>" for m in conversation.messages[1::2])


@pytest.mark.parametrize("path", sorted(DATA.glob("sft/*")), ids=lambda path: path.name)
def test_no_row_is_lost_unannounced(path, capsys):
    columns = ["--prompt_column=Question", "--response_column=Best Answer"] if path.suffix == ".csv" else []
    sft_lora.main(["config/sft_smollm.py", f"--data={path}", "--dry_run", *columns])
    (printed, said), text = capsys.readouterr(), path.read_text("utf-8")
    counts = json.loads(printed.splitlines()[-1])
    rows = len(json.loads(text)) if path.suffix == ".json" else len(text.strip().split("\n")) - len(columns) // 2
    assert counts["examples"] + counts["dropped"] == counts["rows"] == rows and counts["examples"] > 0
    announced = re.findall(r"^  dropped (\d+) rows (.*)", said, re.MULTILINE)
    assert sum(int(count) for count, _ in announced) == counts["dropped"]
    others = [int(count) for count, reason in announced if "tool calls" not in reason]  # which SmolLM2 can't spell
    assert sum(others) < 0.02 * rows


@with_data
def test_lambada_scores_equal_those_of_lm_evals_own_back_end():
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    task = {"task": "lambada", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(DATA / "lambada_openai.jsonl")}}}
    Path("lambada.yaml").write_text(
        json.dumps(task | {"doc_to_text": "{{context}}", "doc_to_target": " {{continuation}}"})
    )
    limit = int(os.environ.get("LOOPLAB_TASKS", "20"))
    ours = lm_eval_of(GPT2, ["lambada.yaml"], seq_len=1024, limit=limit)
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        HFLM(GPT2, device="cpu"), tasks=["lambada.yaml"], task_manager=manager, limit=limit, bootstrap_iters=0
    )
    a, b = (torch.tensor([s["filtered_resps"][0] for s in result["samples"]["lambada"]]) for result in (ours, theirs))
    assert len(a) == limit and (a - b).abs().max() < 1e-3
    print(f"{limit} tasks: accuracy {a[:, 1].mean():.3f}, log-likelihoods within {(a - b).abs().max():.1e}")


@with_data
def test_gsm8k_is_graded_by_the_number_after_its_hashes():
    rows = read_records(DATA / "sft/gsm8k_test.jsonl", Columns().names())
    questions = read_questions(rows, Columns(), "gsm8k", Chat(load_tokenizer("bytes")))
    grader = Grader(questions, None, None, "number")
    assert len(questions) == 1319
    for row, question in enumerate(questions):
        value = int(question.reference.rpartition("####")[2].replace(",", ""))
        said = {f"So it is ${value:,}.00.": True, f"#### {value}": True, f"{value}.5": False, f"{value + 1:,}": False}
        assert {text: grader.is_right(row, Completion(text, [1], False)) for text in said} == said


@pytest.mark.skipif(not (LLAMA_CPP and shutil.which("llama-completion")), reason="llama.cpp is not installed")
@pytest.mark.parametrize(
    "looped", [[], ["--arch=repeated", "--loop_layers=1:2", "--n_loops=3"]], ids=["plain", "looped"]
)
def test_llama_cpp_gives_our_greedy_text(looped):
    """On a run that has half learned a text, so that each token depends on those before it."""
    Path("a.txt").write_text(this := (ROOT / "LICENSE").read_text("utf-8"), "utf-8")
    flags = ["--tokenizer=gpt2", "--dim=64", "--n_kv_heads=1", "--seq_len=32", "--max_steps=60", "--optimizer=muon"]
    run = pretrain(
        "a.txt", TRANSFORMER, *flags, "--val_fraction=0.15", "--lr=1e-2", "--schedule=wsd", "--batch_size=4", *looped
    )
    export.main([f"--model={run}", "--out_dir=out"])
    converter = [
        sys.executable,
        Path(LLAMA_CPP, "convert_hf_to_gguf.py"),
        "out",
        "--outfile=model.gguf",
        "--outtype=f32",
    ]
    subprocess.run(converter, check=True)
    prompt = " ".join(this.split("free of charge,")[1].split()[:4])
    options = ["-m", "model.gguf", "-p", prompt, "-n", "20", "--temp", "0", "-no-cnv", "--no-display-prompt", "-t", "1"]
    theirs = subprocess.run(["llama-completion", *options], capture_output=True, text=True, check=True).stdout
    ours = looplab.generate(*looplab.load(run), prompt, 20)
    assert theirs.strip() == ours.strip() and len(set(load_tokenizer("gpt2").encode(ours))) > 5
