"""Training all weights on rows with answers, chat templates, and scoring what a model answers."""

import io
import json
import math
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from helpers import (
    TASK,
    TINY,
    TRANSFORMER,
    ULTRON,
    chat_rows,
    fine_tune,
    lm_eval_of,
    losses,
    pretrain,
    scores,
    summary,
    write_jsonl,
)
from published import publish

import export
import sample
import sft_lora
from extras.chat.conversations import Conversation
from extras.chat.grading import Grader
from extras.chat.questions import Question, encode_prompts, read_questions
from extras.chat.rendering import Chat
from loading.stored import Stored
from loading.tokenizers import load_tokenizer, read_tokenizer
from model import ModelConfig
from support.data.rows import Columns, Row
from support.errors import UserError
from support.generate import Completion

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ROWS = [{"Prompt": f"{n}=", "Answer": str(n)[-1] * (1 + n % 2), "Odd": n % 2} for n in range(200)]
ON_ROWS = ["--train_on=assistant", "--chat_template=raw", "--val_fraction=0.1"]
USER, ASSISTANT = {"role": "user", "content": "a "}, {"role": "assistant", "content": "b"}


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    flags = [*ON_ROWS, "--tokenizer=char", "--max_steps=70", "--batch_size=16", "--lr=1e-2", "--depth_sampling=fixed"]
    flags += ["--n_loops=2", "--coda_layers=0", "--act_threshold=0"]
    return pretrain(write_jsonl(folder / "rows.jsonl", ROWS), ULTRON, *flags, out=folder / "run")


@pytest.fixture
def no_model_runs(monkeypatch):
    monkeypatch.setattr(Stored, "load", lambda *_: pytest.fail("the model was loaded"))


# Training


@pytest.mark.slow
def test_packing_changes_nothing_and_a_looped_model_draws_its_depths():
    rows = write_jsonl("rows.jsonl", ROWS)
    packed, padded = (
        pretrain(rows, ULTRON, *ON_ROWS, "--act_threshold=0", "--batch_size=24", f"--packing={on}", out=f"run{on}")
        for on in (True, False)
    )
    assert losses(packed) == pytest.approx(losses(padded), abs=1e-4)
    assert len(set(losses(packed, "mean_depth"))) > 2
    assert summary(packed)["test_loss"] == pytest.approx(scores(packed, "--split=test")[0]["loss"], abs=1e-5)


@pytest.mark.slow
def test_both_trainers_see_the_same_rows_and_labels():
    publish("llama")
    tuned = fine_tune("--lora_dropout=0")
    flags = ["--init_from=base", "--train_on=assistant", "--batch_size=5", "--max_steps=4", "--dtype=float32"]
    whole = pretrain("rows.jsonl", flags, "--device=cpu")
    assert losses(whole)[0] == pytest.approx(losses(tuned)[0], abs=1e-5)
    assert summary(whole)["tokens"] == summary(tuned)["tokens"]
    assert summary(whole)["params_trainable"] == summary(whole)["params"]


@pytest.mark.slow
def test_lora_draws_depths_only_if_asked(corpus):
    pretrain(corpus, ULTRON, "--act_threshold=0", "--seq_len=48", out="base")
    assert set(losses(fine_tune(), "mean_depth")) == {3}
    assert len(set(losses(fine_tune("--depth_sampling=poisson", out="drawn"), "mean_depth"))) > 1
    with pytest.raises(UserError, match="lora_draws_depths was False"):
        fine_tune("--depth_sampling=poisson")


@pytest.mark.slow
def test_a_run_on_rows_resumes_and_needs_no_template_file_to_be_used():
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ '#' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    flags = [*ON_ROWS, "--chat_template=t.jinja"]
    run = pretrain(write_jsonl("rows.jsonl", ROWS), TRANSFORMER, *flags)
    assert summary(pretrain("rows.jsonl", TRANSFORMER, *flags, "--max_steps=8"))["steps"] == 8
    with pytest.raises(UserError, match="the data has changed"):
        pretrain("rows.jsonl", TRANSFORMER, *ON_ROWS, "--max_steps=8")
    Path("t.jinja").unlink()
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-5)
    export.main([f"--model={run}", "--out_dir=exported"])
    assert transformers.AutoTokenizer.from_pretrained("exported").apply_chat_template([USER], tokenize=False) == "a #"
    for model in (run, "exported", "exported/tokenizer_config.json"):
        assert Chat(load_tokenizer("bytes"), str(model)).prompt([USER]) == list(b"a #")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chat_template=raw"], "chat_template has no effect with train_on=text"),
        ([], "--train_on=assistant"),
        ([*ON_ROWS, "--max_tokens=9"], "max_tokens has no effect"),
        ([*ON_ROWS, "--chat_template=gone.jinja"], "no file gone.jinja"),
        ([*ON_ROWS, "--chat_template=rows.jsonl"], "chat_template=rows.jsonl can't be used"),
        ([*ON_ROWS, "--seq_len=1"], "no examples for the train split"),
    ],
)
def test_bad_settings_of_training(flags, message):
    with pytest.raises(UserError, match=message):
        pretrain(write_jsonl("rows.jsonl", ROWS), TINY, *flags)


def test_a_task_has_no_rows_with_answers():
    with pytest.raises(UserError, match="no rows with answers"):
        pretrain("task:s3", ["--train_on=assistant", "--tokenizer=bytes"])


# Templates


def test_raw_has_nothing_between_and_trains_the_answers_alone():
    chat = Chat(load_tokenizer("bytes"), "raw")
    ids, trained = chat.encode(Conversation([USER | {"content": "c"}, ASSISTANT, USER, ASSISTANT]))
    assert ids.tolist() == [*b"cb", 255, *b"a b", 255] and ids[trained].tolist() == [*b"b", 255] * 2


def test_another_template_keeps_tool_calls_and_says_what_the_tokenizer_lacks(capsys):
    publish("llama")
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    write_jsonl("rows.jsonl", [*chat_rows(9), {"messages": [USER, call]}])
    flags = ["--init_from=base", "--data=rows.jsonl", "--dry_run"]
    sft_lora.main(flags)
    said = "".join(capsys.readouterr())
    assert '"dropped": 1' in said and "no form for tool calls" in said and "--chat_template" in said
    sft_lora.main([*flags, f"--chat_template={TEMPLATES / 'qwen2_5.jinja'}"])
    said = "".join(capsys.readouterr())
    assert '"dropped": 0' in said and "spelled out as text: <tools> </tools> <tool_call>" in said


@pytest.mark.parametrize(("name", "end"), [("llama3", "<|eot_id|>"), ("phi3", "<|end|>"), ("gemma", "<end_of_turn>")])
def test_an_end_of_turn_that_the_tokenizer_lacks_becomes_its_eos(name, end):
    chat = Chat(load_tokenizer("bytes"), str(TEMPLATES / f"{name}.jinja"))
    ids, trained = chat.encode(Conversation([USER, ASSISTANT] * 2))
    assert ids[trained].tolist() == [*b"b", 255] * 2 and f"{end} is no stop token" in chat.notes[0]


def test_tool_calls_in_a_reference_and_in_a_prompt_are_not_lost():
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    chat = Chat(load_tokenizer("bytes"), str(TEMPLATES / "qwen2_5.jinja"))
    (question,) = read_questions([Row("here", {"messages": [USER, call]})], Columns(), "rows", chat)
    assert question.reference == '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    later = read_questions([Row("here", {"messages": [USER, call, USER]})], Columns(), "rows")
    with pytest.raises(UserError, match="here: .*no form for tool calls"):
        encode_prompts(later, Chat(load_tokenizer("bytes"), "raw"), ModelConfig())


def test_a_template_can_keep_the_thinking_that_the_models_own_drops():
    publish("llama")
    thought = ASSISTANT | {"content": "<think>\nhm\n</think>\n\nb"}
    for name, kept in (("qwen3", 1), ("qwen3_training", 2)):
        chat = Chat(read_tokenizer(Path("base")), str(TEMPLATES / f"{name}.jinja"))
        ids, trained = chat.encode(Conversation([USER, thought] * 2))
        assert chat.tokenizer.decode(ids[trained].tolist()).count("hm") == kept
        assert bool(chat.remarks) == (kept == 1)


# Scoring and sampling


def test_exact_match_is_what_samples_file_gives(trained, capsys):
    rows = write_jsonl(
        "new.jsonl", [row | {"Prompt": f"7{row['Prompt']}"} for row in ROWS[:39]] + [ROWS[0] | {"Answer": "5"}]
    )
    flags = [f"--data={rows}", "--generate", "--by=odd", "--out=graded.jsonl", "--max_new_tokens=5"]
    _, _, _, whole, even, odd = scores(trained, *flags, "--n_loops=1,2")
    sample.main([f"--model={trained}", f"--prompts={rows}", "--out=said.jsonl", "--temperature=0", "--micro_batch=7"])
    said = read_jsonl("said.jsonl")
    assert [{key: row[key] for key in ROWS[0]} for row in said] == read_jsonl(rows)
    right = [row["response"] == row["Answer"] for row in said]
    assert 0.5 < whole["exact_match"] == sum(right) / 40 < 1
    assert whole["exact_match_stderr"] == pytest.approx(math.sqrt(sum(right) * (40 - sum(right)) / 40**3))
    assert (even["odd"], even["rows"], odd["exact_match"]) == (0, 21, sum(right[1:39:2]) / 19)
    assert [row["correct"] for row in read_jsonl("graded.jsonl") if row["n_loops"] == 2] == right
    assert whole["loss"] == scores(trained, f"--data={rows}")[0]["loss"]

    assert scores(trained, *flags, "--max_new_tokens=1")[0]["cut_off"] == 40
    assert "40 of 40 answers were cut off by max_new_tokens=1" in capsys.readouterr().err


def test_a_runs_own_held_out_rows(trained):
    prompts = []
    for split in ("val", "test"):
        (line,) = scores(trained, "--generate", f"--split={split}", "--out=own.jsonl", "--max_new_tokens=4")
        rows = [{key: row[key] for key in ROWS[0]} for row in read_jsonl("own.jsonl")]
        again = scores(trained, f"--data={write_jsonl('again.jsonl', rows)}")[0]
        assert line["rows"] == len(rows) > 9 and again["loss"] == pytest.approx(
            summary(trained)[f"{split}_loss"], abs=1e-5
        )
        prompts += [row["Prompt"] for row in rows]
    assert len(set(prompts)) == len(prompts)
    with pytest.raises(UserError, match="the run's data"):
        scores(trained, "--generate", f"--out={trained.parent / 'rows.jsonl'}")


@pytest.mark.parametrize(
    ("pattern", "reference", "answer", "right"),
    [
        (None, "4 2", " 4 2\n", True),
        (None, "42", "42.", False),
        (None, "42", "<think>\n\n</think>\n\n42", True),
        (r"\d+", "6 x 7 #### 42", "7 x 6 is 42.", True),
        (r"\d*", "42", "42 or 41.", False),
        (r"#### (\d+)|is (\d+)", "#### 42", "it is 42, by 7", True),
        (r"\d+", "42", "no idea", False),
    ],
)
def test_the_last_match_is_taken_from_both(pattern, reference, answer, right):
    grader = Grader([Question(Row("here", {}), Conversation([]), reference)], pattern, None, "text")
    assert grader.is_right(0, Completion(answer, [1], False)) == right


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--extract=(a"], "not a regular expression"),
        (["--by=size"], "line 1: no column 'size'"),
        (["--prompt_column=q", "--response_column=answer"], "line 1: no column 'q'"),
        (["--data=unanswered.jsonl"], "line 3: this row has no reference answer"),
        (["--data=strange.jsonl"], "line 1: the character 'é'"),
        (["--out=rows.jsonl"], "is the input itself"),
        (["--out=link.jsonl"], "is the input itself"),
        (["--out=strange.jsonl"], "was not written by looplab"),
        (["--out=rows.jsonl/out.jsonl"], "can't be written"),
        (["--generate=False", "--by=odd"], "by has no effect without generate"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_model_runs(trained, no_model_runs, flags, message):
    Path("link.jsonl").symlink_to(write_jsonl("rows.jsonl", ROWS[:3]))
    write_jsonl("unanswered.jsonl", [*ROWS[:2], {"prompt": "1="}])
    write_jsonl("strange.jsonl", [{"prompt": "é=", "answer": "1"}])
    with pytest.raises(UserError, match=message):
        scores(trained, "--data=rows.jsonl", "--generate", *flags)
    assert read_jsonl("rows.jsonl") == ROWS[:3]


def test_prompts_from_lines_tables_files_and_pipes(trained, capsys, monkeypatch):
    def said(*flags):
        sample.main([f"--model={trained}", "--temperature=0", *flags])
        return capsys.readouterr().out.splitlines()

    Path("lines.txt").write_bytes("13=\r\n\r\n8=\r\n".encode("utf-16"))
    Path("table.csv").write_text("My Sum;Response;note\n13=;?;a\u2028b\n8=;?;é\n", "utf-8-sig")
    lines = list(map(json.loads, said("--prompts=lines.txt")))
    assert [line["prompt"] for line in lines] == ["13=", "8="]
    table = list(map(json.loads, said("--prompts=table.csv", "--prompt_column=my sum")))
    assert table[0] == {
        "My Sum": "13=",
        "given_Response": "?",
        "note": "a\u2028b",
        "response": lines[0]["response"],
        "cut_off": False,
    }
    write_jsonl("open.jsonl", [{"question": "13=", "answer": ["33", "3"]}])
    assert json.loads(said("--prompts=open.jsonl")[0])["answer"] == ["33", "3"]
    Path("one.txt").write_text("13=\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"13=\n")))
    assert said("--prompt_file=one.txt") == said("--prompt_file=-") == [lines[0]["response"]]
    with pytest.raises(UserError, match="is the input itself"):
        said("--prompts=lines.txt", "--out=lines.txt")


def test_a_tasks_problems_from_a_file(capsys):
    run = pretrain("task:s3", TASK)
    Path("problems.txt").write_text("310\n42501\n")
    sample.main([f"--model={run}", "--prompts=problems.txt", "--out=said.jsonl"])
    sample.main([f"--model={run}", "--prompt=42501"])
    assert read_jsonl("said.jsonl")[1]["response"] == capsys.readouterr().out.splitlines()[-1]


@pytest.mark.slow
def test_lm_eval_through_the_chat_template_scores_as_through_its_own_back_end(monkeypatch):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    write_jsonl("rows.jsonl", [{"start": "the loop " * i + "runs", "end": "deep"} for i in range(5)])
    task = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    task |= {"doc_to_text": "{{start}}", "doc_to_target": "{{end}}"}
    generating = {"output_type": "generate_until", "generation_kwargs": {"until": ["e"], "max_new_tokens": 6}}
    tasks = {"likely": {"output_type": "loglikelihood"}, "said": generating, "begun": generating | {"gen_prefix": "it"}}
    for name, own in tasks.items():
        Path(f"{name}.yaml").write_text(json.dumps(task | own | {"task": name}))
    publish("llama3")
    files = [f"{name}.yaml" for name in tasks]
    ours = lm_eval_of("base", files, micro_batch=3, seq_len=128, chat=True)
    manager = TaskManager(include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        HFLM("base", device="cpu"), tasks=files, task_manager=manager, apply_chat_template=True
    )
    for name in tasks:
        for a, b in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            assert a["arguments"][0][0] == b["arguments"][0][0] and "<|im_start|>" in a["arguments"][0][0]
            a, b = a["filtered_resps"][0], b["filtered_resps"][0]
            assert a == (pytest.approx(b, rel=1e-5) if name == "likely" else b)
