"""With no option given, the result is the right one, or the script stops and says why."""

import json
import math
import shutil
import textwrap
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    BOARD,
    ROOT,
    TASK,
    TRANSFORMER,
    chat_rows,
    fine_tune,
    pretrain,
    prose,
    saying,
    scores,
    summary,
    write_jsonl,
)
from published import publish
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import export
import looplab
import prepare_data
import sample
import sft_lora
import sweep
import tasks
import train
from extras.chat.conversations import Conversation
from extras.chat.grading import Grader
from extras.chat.questions import Question
from extras.chat.references import pose
from extras.sweeps import folder as sweep_folder
from extras.sweeps.folder import Trial
from loading.data import open_data
from loading.tokenizers import load_tokenizer
from model import ModelConfig
from support import restore
from support.by_depth import Scorer
from support.data.rows import Columns, Row
from support.data.settings import DataSettings
from support.errors import UserError
from support.generate import Completion

SWITCH = (
    "{% for m in messages %}{{ '' if m.role == 'assistant' or polite | default(false) == false else 'Please ' }}"
    "{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
)


def chats(path, seq_len=200, tokenizer="bytes", **options):
    s = DataSettings(str(path), train_on="assistant", **options)
    return open_data(s, ModelConfig(seq_len=seq_len, vocab_size=999), load_tokenizer(tokenizer))


def shown(data, *splits):
    return [
        split.show(i, data.tokenizer)
        for split in splits or (data.train, data.val, data.test)
        for i in range(len(split))
    ]


@pytest.fixture
def prompts(monkeypatch):
    """What a model is asked, as text. It answers `ok`."""
    asked = []

    def stream(model, tokenizer, prompts, how):
        asked.extend(map(tokenizer.decode, prompts))
        return ((row, "ok", 1) for row in range(len(prompts)))

    for module in ("support.generate", "sample"):
        monkeypatch.setattr(f"{module}.stream_text", stream)
    return asked


# Fine-tuning and exports


def test_an_export_keeps_all_that_a_fine_tune_learned():
    publish("llama").to(torch.bfloat16).save_pretrained("base")
    run, unseen = fine_tune("--lr=1e-3"), write_jsonl("unseen.jsonl", chat_rows(40)[30:])
    for name in (run, run / "adapter"):
        export.main([f"--model={name}", f"--out_dir={name}-export"])
        ours, theirs = (scores(each, f"--data={unseen}")[0]["loss"] for each in (run, f"{name}-export"))
        assert theirs == pytest.approx(ours, abs=1e-5)
    export.main(["--model=base", "--out_dir=untrained"])
    assert json.loads(Path("untrained/config.json").read_text())["dtype"] == "bfloat16"


def test_a_prompt_gets_the_form_that_the_model_was_trained_in(prompts, corpus):
    publish("llama")
    run = fine_tune()
    export.main([f"--model={run}", "--out_dir=exported"])
    for name in (run, run / "adapter", "exported"):
        sample.main([f"--model={name}", "--prompt=say 3"])
        assert looplab.generate(*looplab.load(name), "say 3") == "ok"
    sample.main([f"--model={run}", "--prompt=say 3", "--chat=True"])
    assert len(set(prompts)) == 1 and "assistant" in prompts[0].lower()

    prompts.clear()
    export.main([f"--model={fine_tune(f'--data={corpus}', '--seq_len=64', out='on_text')}", "--out_dir=of_text"])
    for name, flags in ((run, ["--chat=False"]), ("on_text", []), ("on_text/adapter", []), ("of_text", [])):
        sample.main([f"--model={name}", "--prompt=say 3", *flags])
    looplab.generate(*looplab.load(run), "say 3", chat=False)
    assert len(prompts) == 5 and all(prompt.endswith("say 3") for prompt in prompts)


@pytest.mark.parametrize("as_a_row", [False, True])
def test_all_of_a_long_text_is_trained_on_in_windows(as_a_row, monkeypatch):
    monkeypatch.setattr("support.data.corpus._PIECE", 1000)
    text = prose(3000)
    Path("book.txt").write_text(text, "utf-8")
    data = chats(write_jsonl("book.jsonl", [{"text": text}]) if as_a_row else "book.txt", seq_len=128)
    parts = [
        np.concatenate([split[0].inputs[:1], *(each.targets for each in split)])
        for split in (data.train, data.test, data.val)
    ]
    assert b"".join(bytes(part[:-1].tolist()) for part in parts).decode() == text  # each part ends with end-of-text
    assert len(parts[0]) == pytest.approx(0.8 * len(text.encode()), rel=0.02) and "cut" not in data.report
    assert {len(each.inputs) for each in list(data.train)[:-1]} == {128}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Q?", "choices": ["x", "y"], "answer": 1}, "Q?\nA. x\nB. y\nAnswer:⟦B"),
        ({"question": "Q?", "choices": ["x", "y"], "answer": "B. y"}, "Q?\nA. x\nB. y\nAnswer:⟦B"),
        ({"question": "Q?", "options": {"A": "x", "B": "y"}, "answerKey": "A"}, "Q?\nA. x\nB. y\nAnswer:⟦A"),
        ({"question": "Q?", "A": "x", "B": "y", "answer": "B"}, "Q?\nA. x\nB. y\nAnswer:⟦B"),
        ({"question": "Q?", "A": "x", "B": "y", "C": "z", "answer": 3}, "Q?\nA. x\nB. y\nC. z\nAnswer:⟦C"),
        ({"question": "Q?", "A": "x", "B": None, "C": "z", "answer": "C"}, "Q?\nA. x\nB. \nC. z\nAnswer:⟦C"),
        ({"question": "Q?", "options": ["A) x", "B) Y"], "answer": "y"}, "Q?\nA. x\nB. Y\nAnswer:⟦B"),
        ({"question": "Q?", "options": ["x", "y"], "answer": "A,B"}, "Q?\nA. x\nB. y\nAnswer:⟦A,B"),
        ({"instruction": "Q?", "text": "Q? x", "output": "x"}, "Q?⟦x"),
        ({"question": "Q?", "a": 2, "b": 9, "answer": 9}, "Q?⟦9"),
        ({"context": "P.", "question": "Q?", "answers": {"text": ["x", "y"]}}, "Q?\n\nP.⟦x"),
        ({"passage": "P.", "question": "Q?", "answer": "no", "label": False}, "Q?\n\nP.⟦no"),
        ({"prompt": "Q?", "answer": "x", "chat_template_kwargs": {"polite": True}}, "Please Q?⟦x"),
    ],
)
def test_a_row_is_posed_alike_in_training_scoring_and_generating(row, expected, prompts, on_chats, monkeypatch):
    path = write_jsonl("rows.jsonl", [row])
    assert shown(chats(path, chat_template=str(on_chats))) == [f"{expected}<|endoftext|>⟧"]
    scored, by_depth = [], Scorer.by_depth
    monkeypatch.setattr(
        Scorer, "by_depth", lambda self, *a: scored.append(a[0].show(0, self.tokenizer)) or by_depth(self, *a)
    )
    scores(on_chats, f"--data={path}")
    scores(on_chats, f"--data={path}", "--generate")
    sample.main([f"--model={on_chats}", f"--prompts={path}"])
    assert scored == [f"{expected}<|endoftext|>⟧"] * 2 and prompts == [expected.partition("⟦")[0]] * 2


@pytest.mark.parametrize("column", ["text", "contexts", "option1"])
def test_a_column_that_the_docs_do_not_name_is_reported_and_not_guessed_at(column):
    data = chats(write_jsonl("rows.jsonl", [{"instruction": "Q?", column: "P.", "output": "x"}]), chat_template="raw")
    assert shown(data) == ["Q?⟦x<|endoftext|>⟧"] and f"`{column}`" in data.report


def test_the_whole_file_decides_how_its_choices_are_named():
    def references(*rows):
        return [each.accepted[0] for each in pose([Row(f"line {i}", row) for i, row in enumerate(rows)], Columns())]

    three = {"question": "Q?", "options": ["x", "y", "z"]}
    assert references(three | {"answer": 1}, three | {"answer": 3}) == ["A", "C"]
    assert references(three | {"answer": 1}, three | {"answer": 0}) == ["B", "A"]
    sums = [{"question": "Q?", "options": [a, b], "answer": c} for a, b, c in (("2", "3", "2"), ("5", "9", "9"))]
    assert references(*sums) == ["A", "B"]
    for other in ({"answer": 0}, {"answer": "w"}):
        with pytest.raises(UserError, match="none of its 3 choices"):
            references(three | {"answer": 3}, three | other)


def test_texts_that_are_rendered_chats_count_as_chats():
    for text, expected in ("User: say {}\n\nAssistant: it halts", True), ("loop {} halts", False):
        assert chats(write_jsonl("rows.jsonl", [{"text": text.format(i)} for i in range(40)])).are_chats == expected


@pytest.fixture(scope="module")
def on_chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    (folder / "switch.jinja").write_text(SWITCH)
    flags = ["--train_on=assistant", f"--chat_template={folder / 'switch.jinja'}", "--seq_len=64", "--max_steps=1"]
    return pretrain(write_jsonl(folder / "rows.jsonl", chat_rows(20)), TRANSFORMER, *flags, out=folder / "run")


def test_a_templates_variables_are_stored_with_it_and_can_be_overruled(on_chats, prompts):
    flags = ["--train_on=assistant", f"--chat_template={on_chats}", "--seq_len=64", "--max_steps=1"]
    run = pretrain(
        write_jsonl("rows.jsonl", chat_rows(20)), TRANSFORMER, *flags, '--chat_template_kwargs={"polite": true}'
    )
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-5)
    sample.main([f"--model={run}", "--prompt=go"])
    sample.main([f"--model={run}", "--prompt=go", '--chat_template_kwargs={"polite": false}'])
    write_jsonl("ask.jsonl", [{"prompt": "go", "chat_template_kwargs": {"polite": True}}])
    sample.main([f"--model={run}", "--prompts=ask.jsonl", '--chat_template_kwargs={"polite": false}'])
    assert prompts == ["Please go", "go", "Please go"]
    for value, message in (('{"polit": 1}', "has no variable polit"), ("[1]", "takes a JSON object")):
        with pytest.raises(UserError, match=message):
            sample.main([f"--model={run}", "--prompt=go", f"--chat_template_kwargs={value}"])


def test_a_label_marks_a_bad_example_only_in_the_shape_of_kto():
    rows = [{"prompt": "a", "completion": "x", "label": False}, {"prompt": "b", "answer": "no", "label": False}]
    assert shown(chats(write_jsonl("rows.jsonl", rows), chat_template="raw")) == ["b⟦no<|endoftext|>⟧"]


def test_no_shared_file_has_an_absolute_path_and_a_moved_run_finds_its_own(monkeypatch):
    Path("alice").mkdir()
    monkeypatch.chdir("alice")
    publish("llama")
    here = Path.cwd()
    flags = [f"--init_from={here}/base", f"--data={here}/rows.jsonl", f"--data_dir={here}/data"]
    run = fine_tune(*flags, out=here / "runs/tuned")
    branch = fine_tune(*flags, f"--branch_from={run}", "--max_steps=6", out=here / "runs/branch")
    export.main([f"--model={run}", "--out_dir=exported"])
    files = [path for folder in (run, branch, Path("exported")) for path in folder.rglob("*") if path.is_file()]
    assert {path.name for path in files if b"alice" in path.read_bytes()} == {".paths"}

    expected = pytest.approx(summary(run)["val_loss"], abs=1e-5)
    monkeypatch.chdir(here.parent)
    shutil.copytree(run, "far/a/b/c/d/tuned")
    assert scores("far/a/b/c/d/tuned")[0]["loss"] == expected
    here.rename("moved")
    Path("moved/runs/tuned/.paths").unlink()  # as in a run that was pulled from the Hub
    assert scores("moved/runs/tuned")[0]["loss"] == expected
    sft_lora.main(["moved/runs/tuned/config.json", "--max_steps=5"])
    assert summary("moved/runs/tuned")["steps"] == 5
    for flags, option in (([], "give --data"), (["--data=moved/rows.jsonl"], "--base names")):
        with pytest.raises(UserError, match=option):
            scores("far/a/b/c/d/tuned", *flags)
    with pytest.raises(UserError, match="does not say where its data .* give --data"):
        sft_lora.main(["far/a/b/c/d/tuned/config.json"])
    shutil.copy("moved/runs/tuned/config.json", "moved/runs/copy.json")  # which says nothing of where its run was
    with pytest.raises(UserError, match="does not say where its data"):
        sft_lora.main(["moved/runs/copy.json", "--out_dir=again"])


def test_a_token_without_an_embedding_is_refused_only_if_it_is_used():
    for name, roles in (("eos", {"eos_token": "</s>"}), ("pad", {"eos_token": "!", "pad_token": "<pad>"})):
        backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        save_llama(name, backend, 256, **roles)
    with pytest.raises(UserError, match="</s> has the id 256, but the model has 256 embeddings"):
        fine_tune("--init_from=eos")
    assert summary(fine_tune("--init_from=pad"))["steps"] == 4


def save_llama(name, backend, vocab_size, **roles):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocab_size, eos_token_id=tokenizer.eos_token_id, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(name)
    tokenizer.save_pretrained(name)


# Held-out data


def test_validation_text_that_is_trained_on_stops_the_run(capsys):
    book, other = prose(6000), prose(1200, seed=1)
    for name, text in {"book": book, "middle": book[9001:15_000], "other": other + book[:600]}.items():
        Path(f"{name}.txt").write_text(text, "utf-8")
    Path("bins").mkdir()
    for name, text in (("train", book), ("val", book[9001:15_000])):
        np.frombuffer(text.encode(), np.uint8).astype("<u2").tofile(f"bins/{name}.bin")
    flags = [flag for flag in TRANSFORMER if "val_fraction" not in flag]
    attempts = [
        lambda *more: pretrain("book.txt", flags, "--val_data=middle.txt", *more),
        lambda *more: pretrain("book.txt", flags, "--val_data=middle.txt", "--train_on=all", *more, out="rows"),
        lambda *more: pretrain("bins", flags, *more, out="foreign"),
        lambda *more: prepare_data.main(["--data=book.txt", "--val_data=middle.txt", "--tokenizer=bytes", *more]),
    ]
    for attempt in attempts:
        with pytest.raises(UserError, match=r"9\d% of the held-out text .* in the training .*allow_overlap"):
            attempt()
        attempt("--allow_overlap=True")
    assert scores("run")[0]["loss"] == pytest.approx(summary("run")["val_loss"], abs=1e-5)

    Path("refrain.txt").write_text("and the loop runs again\n" * 3000)
    pretrain("book.txt", flags, "--val_data=other.txt", out="licence")
    pretrain("refrain.txt", flags, out="refrain")
    assert "in the training" not in capsys.readouterr().err


@pytest.mark.parametrize("how", ["single lines", "wrapped differently"])
def test_so_does_validation_text_that_was_picked_from_it_in_another_shape(how):
    words = prose(6000).replace(".", "").split()
    book = ". ".join(" ".join(words[i : i + 12]) for i in range(0, len(words), 12))
    lines = textwrap.wrap(book, 70)
    Path("book.txt").write_text("\n".join(lines), "utf-8")
    Path("val.txt").write_text(
        "\n".join(lines[::5] if how == "single lines" else textwrap.wrap(book[:5000], 50)), "utf-8"
    )
    with pytest.raises(UserError, match=r"(9\d|100)% of the held-out text"):
        prepare_data.main(["--data=book.txt", "--val_data=val.txt", "--tokenizer=bytes"])


def test_which_rows_are_held_out_depends_on_the_rows_alone():
    publish("llama")
    rows = [{"prompt": f"say {i}" + "!" * (90 * (i % 7 == 0)), "answer": "it halts"} for i in range(60)]
    path = write_jsonl("rows.jsonl", rows)

    def held_out(**options):
        posed = chats(path, **options).posed
        return [[each.row.where for each in posed[split] if "!" not in each.row.fields["prompt"]] for split in posed]

    expected = held_out()
    assert all(expected) and expected == held_out(seed=1)
    assert expected == held_out(chat_template="raw") == held_out(tokenizer="base") == held_out(seq_len=60)


# Numbers that we print


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "18",
            [
                r"So \boxed{18} after 3 days.",
                r"\boxed{x = 18}",
                "18.0 apples",
                r"\boxed{\textbf{18}}",
                r"\boxed{18 km/h}",
                r"\boxed{18 \text{ cm}^2}",
            ],
            [r"\boxed{3}, not 18", r"\boxed{18\pi}", "(3, 18)"],
        ),
        ("8000", [r"\boxed{8{,}000}", "$8,000.", "8 000", "8'000", "8.000,00 €", "8e3"], ["8", "8,0"]),
        ("1250.5", ["1 250,5", "1.250,5", "1,250.50"], ["5", "250,5"]),
        (r"\frac{1}{2}", [r"\frac12", r"\dfrac {1}{2}", "0,5", "1/2"], ["12", r"\frac{\pi}{2}"]),
        ("2", ["It is 2."], [r"\dfrac{\pi}{2}", "25 cm^2", r"\sqrt{2}", r"2\sqrt{3}", "x^2"]),
        ("2", ["4 / 2"], ["1 / 2.", "1÷2", "(3; 2)", "(x, 2)", r"\{3, 2\}", "3**2", "2²", "2½", r"\boxed{2 pi}"]),
        ("0.5", ["1 / 2", "½", r"\boxed{0.5 m}", "It is 0.5 m/s^2.", "0.5 cm²", "**0.5**"], ["1½"]),
        (r"\boxed{\text{east}}", ["east", r"\boxed{east}"], [r"\boxed{\text{seat}}"]),
        ("Think.\n#### yes", ["Hm.\n#### yes"], ["Yes?\n#### no"]),
        ("25", ["25 cm^2", r"25^\circ"], ["2"]),
        ("-1/2", [r"\boxed{- \frac12}"], ["1/2"]),
        ("0", ["0"], ["#DIV/0!"]),
        ("Add them.\n#### -5", ["-$5", "\u22125"], ["5"]),
        (
            "(4, 5)",
            ["(4,5)", "The point is (4, 5).", "So (4, 5) is the point.", r"\boxed{\left( 4, 5 \right)}"],
            ["(3, 5)", "5", "(5, 4)"],
        ),
        (r"5\sqrt{3}", [r"\sqrt{75}", "5√3", r"So it is $5 \sqrt3$."], [r"2\sqrt{3}", "3"]),
        ("(0, 7]", [r"\boxed{(0,7]}"], ["[0, 7]"]),
        ("Paris", ["Paris", r"\boxed{\text{Paris}}"], ["Not Paris"]),
    ],
)
def test_an_answer_is_compared_as_its_reference_is_written(reference, right, wrong):
    grader = Grader([Question(Row("here", {}), Conversation([]), reference)], None, None)
    assert [text for text in right + wrong if grader.is_right(0, Completion(text, [1], False))] == right


@pytest.mark.parametrize(
    ("reference", "extract", "compare", "message"),
    [
        ("(4, 5)", None, "number", "finds no plain number"),
        (r"6\pi", None, "number", "finds no plain number"),
        ("The capital is Paris of course", None, "math", "finds no expression"),
        ("The capital is Paris of course", "#### (.*)", "auto", "the pattern of extract finds nothing"),
    ],
)
def test_a_reference_that_cannot_be_compared_as_asked_is_refused(reference, extract, compare, message):
    with pytest.raises(UserError, match=f"here: .*{message}"):
        Grader([Question(Row("here", {}), Conversation([]), reference)], extract, None, compare)


def test_a_box_holds_a_choice_and_a_bare_reference_needs_none(on_chats, monkeypatch):
    monkeypatch.setattr("support.generate.generate", saying([*rb"It is \boxed{B}.", 255]))
    path = write_jsonl(
        "rows.jsonl", [{"prompt": "Q", "choices": ["x", "y"], "answer": 1}, {"prompt": "Q", "answer": "B"}]
    )
    for flags in ([], [r"--extract=\\boxed\{(.*)\}"]):
        assert scores(on_chats, f"--data={path}", "--generate", *flags)[0]["exact_match"] == 1


def test_bits_per_byte_count_the_bytes_of_the_text():
    vocab = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256))]  # a space is spelled in three of these
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Replace("▁", " ")])
    save_llama("base", backend, len(vocab), eos_token="</s>")
    Path("a.txt").write_text(text := "a cat sat on a mat " * 9)
    [found] = scores("base", "--data=a.txt", "--seq_len=50")
    assert found["bpb"] == pytest.approx(found["loss"] * found["tokens"] / math.log(2) / (len(text) - 1))


def test_a_sweep_picks_by_its_result_and_reports_seeds_that_did_not_pick(capsys):
    def trial(lr, seed, **figures):
        return Trial("run", {"lr": lr, "seed": seed}, "finished", figures | {"params": 1, "flops": 1})

    trials = [trial("1", "0", val_loss=1.0, val_exact_match=0.2), trial("2", "0", val_loss=2.0, val_exact_match=0.9)]
    trials += [trial("2", str(seed), val_loss=3.0, val_exact_match=seed / 10) for seed in (4, 6)]
    sweep._print_winners(trials)
    printed = capsys.readouterr().out
    assert "run lr=2 | val_exact_match 0.5000 ± 0.1414 | val_loss 3.0000 ± 0.0000 | seeds 2, not counting" in printed
    for each in trials:
        each.figures["best_by"] = "loss"
    assert sweep_folder.best(trials) == trials[:1]


def test_best_by_picks_the_checkpoint_and_is_refused_without_its_figure(corpus, few_validation_problems, monkeypatch):
    with pytest.raises(UserError, match="best_by=exact_match needs"):
        pretrain(corpus, TRANSFORMER, "--best_by=exact_match")
    found = iter([(3.0, 0.1), (2.0, 0.7), (1.0, 0.4)])
    monkeypatch.setattr(train, "score", lambda *_, **__: dict(zip(["loss", "exact_match"], next(found), strict=True)))
    run = pretrain("task:s3", TASK, "--best_by=exact_match", "--max_steps=3", "--eval_interval=1", "--warmup_steps=1")
    assert restore.best(run)[0].name == "step_000002"


def test_a_sweep_notices_an_edit_of_the_trainer_but_not_of_a_comment(corpus, monkeypatch):
    Path("fork/support").mkdir(parents=True)
    optim = Path(shutil.copy(ROOT / "support/optim.py", "fork/support"))
    monkeypatch.setattr("support.optim.__file__", str(optim.resolve()))
    flags = [*TRANSFORMER, f"--data={corpus}", "--out_dir=s"]
    pretrain(corpus, TRANSFORMER, "--seed=0", out="s/run/seed=0")

    optim.write_text(optim.read_text().replace('"""Push each', '# a remark\n    """Move each'))
    sweep.main([*flags, "--over=seed=0,1", "--dry_run"])
    optim.write_text(optim.read_text().replace("range(5)", "range(1)"))
    with pytest.raises(UserError, match="support/optim.py changed since run/seed=0 was trained.*same_code"):
        sweep.main([*flags, "--over=seed=0,1", "--dry_run"])
    sweep.main([*flags, "--over=seed=0,1", "--dry_run", "--same_code=True"])


# Files as people save them


def test_a_row_that_spells_a_columns_name_is_no_header():
    Path("a.csv").write_text("message,type\nHi,\n" + "Hello there,text\nHello again,image\n" * 9)
    with pytest.raises(UserError, match=r"line 1: .*\['message', 'type'\].*--text_column"):
        prepare_data.main(["--data=a.csv", "--tokenizer=bytes"])


@pytest.mark.parametrize(
    "table",
    [
        {"prompt": {"0": "a", "1": "b"}, "response": {"0": "x", "1": "y"}},
        {"0": {"prompt": "a", "response": "x"}, "1": {"prompt": "b", "response": "y"}},
        {"columns": ["prompt", "response"], "index": [0, 1], "data": [["a", "x"], ["b", "y"]]},
    ],
)
def test_a_table_that_pandas_saved_as_json(table):
    Path("a.json").write_text(json.dumps(table))
    assert sorted(shown(chats("a.json", chat_template="raw"))) == ["a⟦x<|endoftext|>⟧", "b⟦y<|endoftext|>⟧"]


def test_a_table_that_was_saved_as_text_gives_its_prompts(on_chats, prompts):
    Path("a.txt").write_text("Prompt\tresponse\nSay hello, please\tHello\n")
    Path("b.txt").write_text("Question, or no question?\n")
    for name in ("a.txt", "b.txt"):
        sample.main([f"--model={on_chats}", f"--prompts={name}"])
    assert prompts == ["Say hello, please", "Question, or no question?"]


def test_boards_with_comments_other_headers_or_none(few_validation_problems, capsys, monkeypatch):
    monkeypatch.setattr("support.sudoku.SUDOKUS", 2)
    run = pretrain("task:sudoku", BOARD, "--max_steps=1", "--warmup_steps=0", "--difficulty=9")
    boards = [tasks.sudoku(9, Random(i))[:2] for i in range(3)]
    rows = "".join(f"{question},{answer}\n" for question, answer in boards)
    for header in ("", "puzzle,solution\n", "Quizzes,Solutions\n"):
        Path("a.csv").write_text(header + rows)
        assert scores(run, "--data=a.csv")[0]["rows"] == 3
    Path("a.txt").write_text("# Three of my own\n#\n" + "\n".join(question for question, _ in boards))
    for name in ("a.txt", "a.csv"):
        capsys.readouterr()
        sample.main([f"--model={run}", f"--prompts={name}"])
        assert [len(json.loads(line)["response"]) for line in capsys.readouterr().out.splitlines()] == [81] * 3


def test_a_cell_sees_the_whole_board_unless_the_user_says_otherwise():
    path = write_jsonl("rows.jsonl", [{"question": f"{i:04b}", "answer": f"{i:04b}"[::-1]} for i in range(16)])
    flags = [*(flag for flag in TRANSFORMER if "tokenizer" not in flag), "--train_on=cells", "--max_steps=1"]
    for more, causal in (([], False), (["--causal=True"], True)):
        assert looplab.load(pretrain(path, flags, *more, out=str(causal)))[0].config.causal is causal


def test_rows_that_are_named_as_a_text_are_not_trained_on_as_one():
    with pytest.raises(UserError, match="rows.txt is named as a text, but begins like JSON: rename it"):
        chats(write_jsonl("rows.txt", chat_rows(3)))


def test_a_list_as_the_response_is_not_cut_to_its_first_item():
    with pytest.raises(UserError, match="line 1: its response is a list"):
        chats(write_jsonl("rows.jsonl", [{"instruction": "sort", "output": ["a", "b"]}]))


@pytest.mark.parametrize("script", [prepare_data, sweep, export])
def test_help_needs_no_other_option(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        script.main(["--help"])
    assert "--out_dir" in capsys.readouterr().out
