"""Problems in words: train_on=label, a task in a file of its own, and the reader."""

import itertools
import json
import re
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, assert_close, losses, pretrain, randomize, scores, summary, write_jsonl
from test_distributed import assert_same_losses, on_ranks
from test_hooks import assert_resumes_exactly
from test_sweep import in_process, table  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import export
import looplab
import sample
import sweep
import tasks
import train
from loading.data import open_data
from model import ModelConfig
from support.data.micro_batches import micro_batches
from support.data.sequences import Draw
from support.data.settings import DataSettings
from support.data.word_tokenizer import numbered, word_tokenizer
from support.errors import UserError
from support.hardware import World

SMALL = ["--dim=16", "--n_heads=2", "--intermediate_dim=16", "--batch_size=6", "--max_steps=4", "--warmup_steps=1"]
SMALL += ["--log_interval=1", "--eval_interval=9", "--test_loops=7"]
READER = [str(ROOT / "config/stepgame.py"), *SMALL, "--val_fraction=0.2", "--neutral_answer=level"]
STEPS, ANSWERS = {"before": 1, "after": -1}, {1: "ahead", 0: "level", -1: "behind"}
UNLIKE = {"story": "A is beside B.", "question": "What of A and B?", "label": "near"}
PROSQA = [str(ROOT / "config/prosqa.py"), *SMALL]


@pytest.fixture(autouse=True)
def few_problems(monkeypatch):
    monkeypatch.setattr("extras.puzzles.opening._VAL_PROBLEMS", 24)


def stories(n, seed=0):
    """Each is a walk along a line, in shuffled sentences."""
    rng, rows = Random(seed), []
    for _ in range(n):
        names = rng.sample("ABCDEFGH", rng.randint(2, 4))
        words = rng.choices(list(STEPS), k=len(names) - 1)
        story = [f"{b} is {word} {a}." for word, (a, b) in zip(words, itertools.pairwise(names), strict=True)]
        places = dict(zip(names, itertools.accumulate(map(STEPS.get, words), initial=0), strict=True))
        a, b = rng.sample(names, 2)
        label = ANSWERS[np.sign(places[a] - places[b])]
        rows.append({"story": rng.sample(story, len(story)), "question": f"What of {a} and {b}?", "label": label})
    return rows


def data_of(path, **options):
    return open_data(DataSettings(str(path), "label", names="[A-Z]", **options), ModelConfig())


def test_a_story_reads_the_same_as_a_list_a_text_a_cell_or_part_of_the_question():
    rows = stories(30)
    Path("published.json").write_text(json.dumps(dict(enumerate(rows))))
    Path("table.csv").write_text(
        "story,question,label\n" + "".join(f'"{row["story"]}",{row["question"]},{row["label"]}\n' for row in rows)
    )
    write_jsonl("text.jsonl", [row | {"story": " ".join(row["story"])} for row in rows])
    write_jsonl("bare.jsonl", [row | {"story": [each.rstrip(".") for each in row["story"]]} for row in rows])
    write_jsonl(
        "one.jsonl", [{"question": " ".join([*row["story"], row["question"]]), "answer": row["label"]} for row in rows]
    )
    files = ["published.json", "table.csv", "text.jsonl", "bare.jsonl", "one.jsonl"]
    assert len({data_of(path).fingerprint for path in files}) == 1
    example = data_of("one.jsonl", val_data=str(write_jsonl("val.jsonl", [UNLIKE])), test_fraction=0).train[0]
    assert example.difficulty == len(rows[0]["story"]) + 1 and (example.targets >= 0).tolist()[-2:] == [False, True]


def test_names_are_numbered_from_the_question_also_in_the_answer():
    names = r"(?!(?:Every|Is|is|a|or)$)\w+"
    tokenizer = word_tokenizer("words", names, [numbered(*tasks.prosqa(3, Random(i))[:2], names) for i in range(20)])
    assert tokenizer.answers == ["<0> is a <1>.", "<0> is a <2>."]
    ids = tokenizer.prompt("Every cat is a pet. Zoë is a cat. Is Zoë a stone or pet?")
    assert tokenizer.decode(ids) == "every <3> is a <2> . <0> is a <3> . is <0> a <1> or <2> ? "


def test_rows_that_differ_only_in_their_names_are_held_out_together():
    data = data_of(write_jsonl("rows.jsonl", stories(300)))
    train, val, test = ({each.inputs.tobytes() for each in split} for split in (data.train, data.val, data.test))
    assert len(train) < len(data.train) and val and test
    assert not train & (val | test)


@pytest.mark.parametrize("neutral", [None, "level"])
def test_joined_stories_have_the_right_answers_by_longer_paths(neutral):
    path = write_jsonl("rows.jsonl", stories(90))
    data, seen = data_of(path, augment="transitive", neutral_answer=neutral), set()
    assert [each.inputs.tolist() for each in data.train] == [each.inputs.tolist() for each in data_of(path).train]
    for position in range(600):
        example = data.train[data.train.index_at(position, 0)]
        steps = re.findall(r"(<\d+>) is (\w+) (<\d+>)", data.tokenizer.decode(example.inputs))
        place = {"<1>": 0}
        for a, word, b in steps * len(steps):
            if b in place:
                place[a] = place[b] + STEPS[word]
            elif a in place:
                place[b] = place[a] - STEPS[word]
        assert data.tokenizer.decode(example.targets[-1:]).strip() == ANSWERS[np.sign(place["<0>"])]
        assert example.difficulty == len(steps) + 1 == len(place)
        seen.add((len(steps), abs(place["<0>"])))
    assert (6, 2) in seen and ((6, 1) in seen) == bool(neutral)  # only then may a long story end a step from its start


def test_a_run_is_scored_by_depth_by_column_and_by_loop_and_answers_typed_stories(capsys):
    run = pretrain(write_jsonl("rows.jsonl", stories(60)), READER, "--max_steps=12", "--lr=0.1")
    assert scores(run)[0]["exact_match"] == summary(run)["val_exact_match"]
    rows = [*stories(20, seed=1), UNLIKE]
    capsys.readouterr()
    whole, deeper, *groups = scores(run, f"--data={write_jsonl('test.jsonl', rows)}", "--n_loops=2,5", "--by=label")
    said = capsys.readouterr().err
    assert (
        "1 words, first at test.jsonl, line 21: 'beside'" in said
        and "counted as wrong: 1 rows whose answer was not trained on" in said
    )
    assert whole["rows"] == 21 and whole["loss"] != deeper["loss"] and groups[-1]["label"] == "near"
    assert groups[-1]["exact_match"] == 0
    assert [line["difficulty"] for line in scores(run, "--data=test.jsonl", "--by=difficulty")[1:]] == [2, 3, 4]
    trace = scores(run, "--data=test.jsonl", "--trace", "--n_loops=5")
    assert trace[1]["loss"] == pytest.approx(whole["loss"]) and 0 < trace[-1]["state_change"] < 1

    capsys.readouterr()
    sample.main([f"--model={run}", "--prompt=Ann is far before Bertram. What of Ann and Bertram?"])
    printed, said = capsys.readouterr()
    assert printed.split("\n")[1] in ANSWERS.values() and "never seen these words: far" in said
    sample.main([f"--model={run}", "--prompts=test.jsonl"])
    answered = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert sum(row["response"] == row["label"] for row in answered) / 21 == pytest.approx(
        scores(run, "--data=test.jsonl")[0]["exact_match"]
    )
    with pytest.raises(UserError, match="tokenizer=words has no export"):
        export.main([f"--model={run}", "--out_dir=out"])


@pytest.mark.parametrize(
    "options", [{}, {"links": False}, {"untied": True, "depth_sampling": "fixed", "test_loops": 0}]
)
def test_an_answer_depends_neither_on_the_batch_nor_on_the_spelling_of_names(options):
    flags = [f"--{key}={value}" for key, value in options.items()]
    model, tokenizer = looplab.load(pretrain(write_jsonl("rows.jsonl", stories(30)), READER, "--max_steps=2", *flags))
    randomize(model, 0.5)
    problems = data_of("rows.jsonl", val_fraction=0.2, test_fraction=0).train
    [(batch, _)] = micro_batches(
        [Draw(problems, i, 2 + i % 3) for i in range(12)], 12, model.config, World.detect("cpu")
    )
    with torch.no_grad():
        together = batch.at_targets(model(batch).last.states)
    for state, place, depth in zip(together, batch.places, batch.depths, strict=True):
        renamed = re.sub(r"<(\d)>", lambda name: f"Mc{'ZYXW'[int(name[1])]}", tokenizer.decode(problems[place].inputs))
        assert_close(model.apply_head(model.norm(state)), model(tokenizer.prompt(renamed), depth)[0, -1], 1e-3)
    assert batch.padding.any() and together.std(0).mean() > 0.01


@pytest.mark.slow
def test_the_reader_learns_short_chains_and_follows_longer_ones_with_more_loops():
    flags = ["--dim=32", "--n_heads=2", "--intermediate_dim=64", "--difficulty=1..3", "--max_steps=350"]
    run = pretrain("task:prosqa", [str(ROOT / "config/prosqa.py")], *flags)
    few, many = scores(run, "--difficulty=12", "--n_loops=3,16", "--limit=100")
    assert few["exact_match"] < 0.65 and many["exact_match"] > 0.9
    story = "Every cat is a pet. Rex is a dog. Zoë is a cat. Every dog is a hunter. Is Zoë a hunter or pet?"
    assert looplab.generate(*looplab.load(run), story) == "Zoë is a pet."


def test_a_run_on_joined_stories_resumes_exactly(monkeypatch):
    assert_resumes_exactly(monkeypatch, 2, *READER, f"--data={write_jsonl('rows.jsonl', stories(40))}")


@pytest.mark.slow
def test_two_ranks_give_one_ranks_loss():
    flags = [*READER, f"--data={write_jsonl('rows.jsonl', stories(40))}", "--micro_batch=2", "--batch_size=5"]
    train.main([*flags, "--out_dir=one"])
    on_ranks(2, [("train", [*flags, f"--parallel={kind}", f"--out_dir={kind}"], None) for kind in ("ddp", "fsdp")])
    for kind in "ddp", "fsdp":
        assert_same_losses(kind, "one")


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_sweep_compares_the_controls_by_exact_match(capsys):
    data, test = write_jsonl("rows.jsonl", stories(40)), write_jsonl("test.jsonl", stories(10, seed=1))
    flags = [
        f"--data={data}",
        f"--test_data={test}",
        "--max_flops=3e8",
        "--neutral_answer=level",
        "--over=seed=0",
        "--more_seeds=",
        "--out_dir=s",
    ]
    sweep.main([READER[0], str(ROOT / "config/reading/controls.py"), "--warmup_steps=1", "--batch_size=2", *flags])
    assert [row["arm"] for row in table("s") if row["test_exact_match"]] == [
        "looped",
        "untied",
        "no_links",
        "transformer",
    ]
    assert "looped | val_exact_match" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokenizer=bytes"], "takes tokenizer=words"),
        (["--augment=transitive"], "for a file of stories"),
        (["--neutral_answer=level"], "for a file of stories"),
        (["--names=Nobody"], "not in the model's set"),
        (["--names=("], "not a regular expression"),
        (["--data=task:s3"], "has an alphabet"),
        (["--difficulty=200"], "too large"),
    ],
)
def test_what_does_not_go_with_labels_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        train.main([*PROSQA, *flags])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": "square"}, "only augment=transitive"),
        ({"neutral_answer": "level"}, "only augment=transitive"),
        ({"augment": "transitive", "neutral_answer": "same"}, "none of the answers"),
        ({"augment": "transitive"}, "two names"),
    ],
)
def test_stories_that_cannot_be_joined_are_refused(options, message):
    rows = [row | {"question": "Where is A?"} for row in stories(9)] if message == "two names" else stories(30)
    with pytest.raises(UserError, match=message):
        data_of(
            write_jsonl("rows.jsonl", rows),
            val_data=str(write_jsonl("val.jsonl", [UNLIKE])),
            test_fraction=0,
            **options,
        )


def test_a_model_is_not_trained_on_answers_that_it_lacks_or_rows_that_are_too_long():
    run = pretrain(write_jsonl("rows.jsonl", stories(30)), READER)
    other = write_jsonl("other.jsonl", [row | {"label": "yes"} for row in stories(30)])
    flags = [f"--init_from={run}", "--max_steps=1", "--out_dir=tuned"]
    for data in other, "task:prosqa":
        with pytest.raises(UserError, match="not in the model's set"):
            train.main([*flags, "--train_on=label", f"--data={data}"])
    with pytest.raises(UserError, match="seq_len=8"):
        train.main([*READER, "--data=rows.jsonl", "--seq_len=8", "--out_dir=short"])


def test_words_and_the_reader_need_train_on_label(corpus):
    for flags in ["--data=task:prosqa"], [f"--data={corpus}", "--tokenizer=words"]:
        with pytest.raises(UserError, match="train_on=label"):
            train.main([*flags, "--max_steps=1"])


def test_the_reader_refuses_a_question_with_no_name():
    run = pretrain(write_jsonl("rows.jsonl", stories(30)), READER)
    with pytest.raises(UserError, match="a name in every question"):
        sample.main([f"--model={run}", "--prompt=A is before B. What of it?"])


def test_the_readers_flops_are_those_that_torch_counts():
    model, tokenizer = looplab.load(pretrain(write_jsonl("rows.jsonl", stories(30)), READER, "--name_share=0.4"))
    ids = tokenizer.prompt("A is before B. B is after C. C before is D. D after is E. What A and B?")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.hidden(*model.embed(model.as_ids(ids)), [5], None)
    assert len(ids) * model.flops(len(ids), 5, False) == pytest.approx(counter.get_total_flops(), rel=0.01)


# task:prosqa


def steps_to(kind, person, edges):
    reached = {person}
    for steps in itertools.count():
        if kind in reached:
            return steps
        reached |= {name for edge in edges if reached.intersection(edge) for name in edge}


def test_a_generated_problem_needs_its_hops_and_has_no_shortcut():
    tries = Counter()
    for i in range(2000):
        hops = 1 + i % 8
        text, answer, _ = tasks.prosqa(hops, Random(i))
        edges, [(person, *options)] = (
            re.findall(r"(\w+) is a (\w+)\.", text),
            re.findall(r"Is (\w+) a (\w+) or (\w+)", text),
        )
        reached = [{person}]
        for _ in range(len(edges) if i < 200 else 0):
            reached.append(reached[-1] | {b for a, b in edges if a in reached[-1]})
        right = answer[:-1].split()[-1]
        assert i >= 200 or (right in reached[hops] - reached[hops - 1] and set(options) & reached[-1] == {right})
        guesses = {
            "the first option": options[0],
            "more edges in": max(options, key=[b for _, b in edges].count),
            "more edges out": max(options, key=[a for a, _ in edges].count),
            "nearer, whatever the direction": min(options, key=lambda kind: hops > 1 and steps_to(kind, person, edges)),
            "named first": min(options, key=text.index),
            "named last": max(options, key=text.rpartition(" Is ")[0].rindex),
            "nearer to the person in the text": min(
                options, key=lambda kind: abs(text.index(kind) - text.index(person))
            ),
        }
        tries.update(name for name, guess in guesses.items() if guess == right)
    assert len(tries) == 7 and all(abs(count / 2000 - 0.5) < 0.04 for count in tries.values()), tries


# A task in a file


def the_docs_task():
    page = (ROOT / "docs/puzzles.md").read_text("utf-8")
    return re.search("```python\n(from tasks import.*?)```", page, re.DOTALL)[1]


IN_WORDS = """
from tasks import Problem, Task
def pose(n, rng):
    words = rng.choices(["tick", "tock"], k=n)
    return Problem(" ".join(words) + ". First?", words[0])
TASK = Task(pose)
"""


@pytest.mark.parametrize("kind", ["characters", "words"])
def test_a_task_in_a_file_is_kept_and_found_again_as_a_models_file_is(kind, capsys):
    Path("mine").mkdir()
    file = Path("mine/own.py").resolve()
    file.write_text(IN_WORDS if kind == "words" else the_docs_task())
    flags = [flag for flag in TINY if not flag.startswith(("--tokenizer", "--val_fraction"))]
    flags += ["--n_layers=1", "--difficulty=2..3", "--eval_tokens=50", *["--train_on=label"] * (kind == "words")]
    run = pretrain(f"task:{file}", flags)
    assert str(file.parent) not in "".join(path.read_text() for path in run.rglob("*.json"))
    del tasks.TASKS["own.py"]  # as in a new process
    assert scores(run)[0]["exact_match"] == summary(run)["val_exact_match"]
    assert scores(run, "--difficulty=9", "--limit=8")[0]["rows"] == 8
    train.main(["run/config.json", "--max_steps=7"])
    assert len(losses(run)) == 7

    file.write_text(file.read_text() + "raise SystemExit('imported')\n")
    del tasks.TASKS["own.py"]
    sample.main(["--model=run", "--prompt=" + ("tick. First?" if kind == "words" else "0110")])  # which needs no file
    kept = "task:run/checkpoints/step_000007/code/own.py"
    for use in lambda: scores(run), lambda: scores(run, "--difficulty=4"), lambda: train.main(["run/config.json"]):
        with pytest.raises(UserError, match=f"--data={kept} .* or --data=task:.*mine/own.py"):
            use()
    shutil.rmtree("mine")
    assert scores(run, f"--data={kept}", "--difficulty=4", "--limit=8")[0]["rows"] == 8


def test_a_task_in_words_reports_what_is_new_and_is_kept_by_a_run_that_goes_on_from_another(capsys):
    Path("first.py").write_text(IN_WORDS)
    Path("second.py").write_text(IN_WORDS.replace('"tock"]', '"tock" if n < 9 else "boom"]'))
    flags = ["--train_on=label", "--difficulty=2..3", "--max_steps=2", "--batch_size=2"]
    train.main([*flags, "--data=task:first.py", "--dim=16", "--n_heads=2", "--n_layers=1", "--out_dir=first"])
    train.main([*flags, "--data=task:second.py", "--init_from=first", "--out_dir=second"])
    assert Path("second/checkpoints/step_000002/code/second.py").is_file()
    capsys.readouterr()
    scores("second", "--difficulty=9", "--limit=16")
    said = capsys.readouterr().err
    assert said.count("the word 'boom'") == said.count("counted as wrong: the answer 'boom'") == 1


def test_an_export_does_not_make_a_file_of_the_working_folder_run():
    Path("own.py").write_text(the_docs_task())
    pretrain("task:own.py", ["--dim=16", "--n_heads=2", "--n_layers=1", "--max_steps=1", "--batch_size=2"])
    export.main(["--model=run", "--out_dir=exported"])
    assert scores("exported", "--data=task:own.py", "--difficulty=4", "--limit=8")[0]["rows"] == 8
    Path("own.py").write_text("raise SystemExit('imported')")
    with pytest.raises(UserError, match="--data=task:"):
        scores("exported", "--difficulty=4")
