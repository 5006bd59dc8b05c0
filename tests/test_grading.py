"""Which answers count as right. The model is replaced by a table of what it says."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import TRANSFORMER, pretrain, saying, scores, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import sample
from extras.chat.conversations import Conversation
from extras.chat.grading import Grader
from extras.chat.questions import Question
from support.data.rows import Row
from support.errors import UserError
from support.generate import Completion

COLOURS = ["red", "blue", "green"]


def is_right(answer, reference, extract=None, compare="text"):
    grader = Grader([Question(Row("here", {}), Conversation([]), reference)], extract, None, compare)
    return grader.is_right(0, Completion(answer, [1], False))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grading")
    rows = write_jsonl(folder / "rows.jsonl", [{"prompt": f"{n}=", "answer": str(n)} for n in range(20)])
    flags = ["--train_on=assistant", "--chat_template=raw", "--seq_len=96", "--max_steps=1", "--n_layers=1"]
    return pretrain(rows, TRANSFORMER, *flags, out=folder / "run")


@pytest.fixture
def says(monkeypatch):
    """Call it with the text that the model is to say to every prompt. It returns the prompts, once they are asked."""

    def script(text):
        prompts = []

        def generate(model, tokens, *rest):
            prompts.extend(bytes(prompt).decode() for prompt in tokens)
            return saying([*text.encode(), 255])(model, tokens, *rest)

        monkeypatch.setattr("support.generate.generate", generate)
        monkeypatch.setattr("support.generate.ignores_padding", lambda *_: True)
        return prompts

    return script


def grade(run, rows, *flags):
    data = rows if isinstance(rows, str) else write_jsonl("test.jsonl", rows)
    return scores(run, f"--data={data}", "--generate", *flags)[0]


def write_csv(rows):
    with Path("test.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return "test.csv"


# Numbers


@st.composite
def written_numbers(draw):
    """A value, and one of the ways in which people write it."""
    whole = draw(st.sampled_from([0, 1, 7, 12, 200, 1200, 1500, 77, 1_200_000]) | st.integers(0, 10**9))
    decimals = draw(st.sampled_from(["", "", "0", "00", "5", "50", "05", "125"]))
    digits = f"{whole:,}".replace(",", draw(st.sampled_from([",", "", "{,}"])))
    if whole == 0 and decimals and draw(st.booleans()):
        digits = ""
    minus, currency = draw(st.sampled_from(["", "", "-", "\u2212"])), draw(st.sampled_from(["", "$", "€"]))
    sign = draw(st.sampled_from([minus + currency, currency + minus]))
    value = (whole + Fraction(int(decimals or 0), 10 ** len(decimals))) * (-1 if minus else 1)
    return value, sign + digits + f".{decimals}" * bool(decimals)


FRAMES = st.sampled_from(
    ["{}", "#### {}", "It is {}.", "3 + 4 = 7, so {} eggs, I think", "**{}**", "\\boxed{{{}}}", "{}%"]
)


@given(written_numbers(), written_numbers(), FRAMES, FRAMES)
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
def test_numbers_are_compared_by_their_value(answer, reference, around_answer, around_reference):
    for value, text in (answer, reference):
        right = is_right(around_answer.format(text), around_reference.format(reference[1]), compare="number")
        assert right == (value == reference[0])


@given(written_numbers(), written_numbers(), st.sampled_from([r"\d+", r"-?\d+(\.\d+)?", r"#### (-?\d+)", r"[\d,]+"]))
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@pytest.mark.slow
def test_no_pattern_makes_another_number_right(answer, reference, pattern):
    for compare in ("text", "number"):
        try:
            right = is_right(f"#### {answer[1]}", f"#### {reference[1]}", pattern, compare)
        except UserError:
            continue
        assert not right or answer[0] == reference[0]


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ("1/2", "0.5", True),
        ("3/2", "1/2", False),
        (r"\frac{1}{3}", "3", False),
        (r"-\dfrac{2}{6}", "-1/3", True),
        ("1.5e3", "1,500", True),
        ("1,20,000", "120000", True),
        ("10-4", "4", True),
        ("x = -4", "4", False),
        ("1, 2, 345", "345", True),
        ("答案是-5", "-5", True),
        (r"\text{so }-5", "5", False),
        ("3 1/2", "2 1/2", False),
        (r"2\frac{1}{2}", "2,5", True),
        ("7,5", "5", False),
        ("1,2,3", "3", True),
        ("1\u00a0200", "1200", True),
        (r"7\times10^{3}", "7,000", True),
        ("4:30", "3:30", False),
        ("1/0", "0", False),
        ("0.30000000000000001", "0.3", False),
        ("no idea", "0", False),
        ("9" * 5000, "9", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_fractions_exponents_and_hyphens(answer, reference, right):
    assert is_right(answer, reference, compare="number") == right


@pytest.mark.parametrize(
    ("pattern", "reference", "answer"),
    [(r"#### (-?\d+)", "#### 1,200", "#### 1"), (r"-?\d+(\.\d+)?", "77.5", "0.5"), (r"\d+", "-5", "5")],
)
def test_a_pattern_that_cuts_a_number_is_refused_in_a_reference_and_wrong_in_an_answer(pattern, reference, answer):
    with pytest.raises(UserError, match="cuts the reference's number .* in two"):
        is_right(answer, reference, pattern)
    if pattern != r"-?\d+(\.\d+)?":
        assert is_right(answer, answer, pattern) and not is_right(reference, answer, pattern)


def test_numbers_are_compared_by_value_unless_text_is_asked_for(run, says):
    says("#### 1200")
    rows = [{"question": "a=", "answer": f"#### {n}"} for n in ("1,200", "1200.00", "1200", "1,500")]
    assert grade(run, rows)["exact_match"] == grade(run, rows, "--compare=number")["exact_match"] == 0.75
    assert grade(run, rows, "--compare=text")["exact_match"] == 0.25
    with pytest.raises(UserError, match="line 1: compare=number finds no plain number"):
        grade(run, [{"question": "a=", "answer": "many"}], "--compare=number")


# Thinking, and where an answer ends


@pytest.mark.parametrize(
    ("answer", "right"),
    [("<think>maybe 4", False), ("<think>5</think>4", True), ("<think>a</think><think>4", False), ("4<think>5", True)],
)
def test_thinking_that_is_never_closed_is_no_answer(answer, right):
    assert is_right(answer, "4", r"\d+") == is_right(answer, "4", compare="number") == right


@pytest.mark.parametrize(("said", "right"), [("maybe 4", 0), ("maybe 5</think>4", 1)])
def test_a_prompt_may_open_the_thinking(run, says, said, right, capsys):
    says(said)
    assert grade(run, [{"question": "a=<think>\n", "answer": "4"}], "--compare=number")["exact_match"] == right
    assert ("never closed their <think>" in capsys.readouterr().err) == (not right)


@pytest.mark.parametrize("until", [r"\n\n", "\n\n", r"\n\nQ:"])
def test_until_ends_an_answer(run, says, until):
    says("6\n\nQ: x=\n9")
    rows = [{"question": "a=", "answer": "6"}]
    assert grade(run, rows, "--compare=number")["exact_match"] == 0
    line = grade(run, rows, f"--until={until}", "--max_new_tokens=6")
    assert (line["exact_match"], line["cut_off"]) == (1, 0)
    sample.main([f"--model={run}", "--prompts=test.jsonl", f"--until={until}", "--out=said.jsonl"])
    assert json.loads(Path("said.jsonl").read_text())["response"] == "6"


def test_until_ends_a_streamed_sample(run, monkeypatch, capsys):
    monkeypatch.setattr("support.generate.generate", saying(b"a\nb\n\nQ: c"))
    sample.main([f"--model={run}", "--prompt=>", "--chat=False", r"--until=\n\nQ"])
    assert capsys.readouterr().out == ">a\nb\n"


# Several right answers, and choices

ACCEPTED = [
    ["Paris", "Lutetia"],
    {"value": "Lutetia", "aliases": ["Paris"]},
    {"value": "Paris", "aliases": ["Lutetia"], "type": "City"},
    {"text": ["Paris", "Lutetia"], "answer_start": [0, 9]},
]


@pytest.mark.parametrize("spell", [None, json.dumps, repr])
def test_any_accepted_answer_is_right(run, says, spell):
    says("Lutetia")
    answers = [*ACCEPTED, ["Rome", "Roma"]]
    rows = [{"question": "f=", "answer": spell(answer) if spell else answer} for answer in answers]
    line = grade(run, write_csv(rows) if spell else rows)
    assert line["exact_match"] == 0.8
    firsts = [{"question": "f=", "answer": city} for city in ("Paris", "Lutetia", "Paris", "Paris", "Rome")]
    assert line["loss"] == pytest.approx(grade(run, firsts)["loss"])


def test_a_list_as_numpy_prints_it_and_a_text_that_only_looks_like_one(run, says):
    says("2")
    assert grade(run, write_csv([{"question": "a=", "answer": np.array(["it's", "2"])}]))["exact_match"] == 1
    assert grade(run, [{"question": "a=", "answer": "[1, 2]"}])["exact_match"] == 0
    squad = json.dumps({"text": ["5"], "answer_start": [2]})
    assert grade(run, write_csv([{"question": "a=", "answer": squad}]), "--compare=number")["exact_match"] == 0
    says("[]")
    assert grade(run, write_csv([{"question": "a=", "answer": "[]"}]))["exact_match"] == 1
    says("[1, 2]")
    assert grade(run, [{"question": "a=", "answer": "[1, 2]"}])["exact_match"] == 1
    assert grade(run, write_csv([{"question": "a=", "answer": "[1, 2]"}]))["exact_match"] == 1


@pytest.mark.parametrize(("said", "right"), [("B", 1), (" (B)", 1), ("B. blue", 1), ("blue", 1), ("A", 0), ("1", 0)])
def test_choices_are_lettered_and_the_reference_is_an_index_a_letter_or_a_text(run, says, said, right):
    prompts = says(said)
    rows = [{"question": "sky?", "choices": COLOURS, "answer": answer} for answer in (1, "1", "B", "b", "blue")]
    rows += [{"question": "sky?", "choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answer": "2"}]
    rows += [{"question": "sky?", "choices": json.dumps(COLOURS), "answer": "B"}]
    assert grade(run, rows, "--out=graded.jsonl")["exact_match"] == right
    sample.main([f"--model={run}", "--prompts=test.jsonl"])
    assert prompts == ["sky?\nA. red\nB. blue\nC. green\nAnswer:"] * 14
    assert json.loads(Path("graded.jsonl").read_text().splitlines()[0])["shown_prompt"] == prompts[0]


def test_choices_beside_a_worked_answer_or_a_conversation(run, says):
    prompts = says("so #### B")
    turns = [{"role": "user", "content": "sky?"}, {"role": "assistant", "content": "As we see. #### B"}]
    rows = [
        {"question": "sky?", "choices": COLOURS, "answer": turns[1]["content"]},
        {"messages": turns, "choices": COLOURS},
    ]
    assert grade(run, rows, "--extract=#### (.)")["exact_match"] == 1
    assert prompts == ["sky?\nA. red\nB. blue\nC. green\nAnswer:"] * 2


def test_a_reference_that_could_be_an_index_or_a_text_is_read_as_the_files_others_are(run, says):
    says("C")
    unclear = {"question": "q", "choices": ["1", "2", "3"], "answer": "2"}
    assert grade(run, [unclear | {"answer": 2}])["exact_match"] == 1
    assert grade(run, [unclear, {"question": "q", "choices": COLOURS, "answer": "2"}])["exact_match"] == 1
    assert grade(run, [unclear, {"question": "q", "choices": COLOURS, "answer": "red"}])["exact_match"] == 0
    assert grade(run, [unclear | {"answer": 2}, unclear | {"answer": 3}])["exact_match"] == 0.5  # the texts B and C
    with pytest.raises(UserError, match="line 1: the reference could be a choice's index or text"):
        grade(run, [unclear])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"answer": 4}, "none of its 3 choices"), ({"choices": "red|blue"}, "choices")],
)
def test_bad_choices_are_refused(run, change, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        grade(run, [{"question": "q", "choices": COLOURS, "answer": 0} | change])


# Our own output as input, and what is printed


@pytest.mark.parametrize("column", ["answer", "response"])
def test_a_model_is_never_graded_against_its_own_response(run, says, column):
    says("5")
    rows = write_jsonl("rows.jsonl", [{"prompt": "a=", column: "4"}, {"prompt": "b=", column: "5"}])
    expected = grade(run, "rows.jsonl", "--out=graded.jsonl")
    sample.main([f"--model={run}", f"--prompts={rows}", "--out=said.jsonl"])
    sample.main([f"--model={run}", "--prompts=said.jsonl", "--out=twice.jsonl"])
    assert grade(run, "said.jsonl") == grade(run, "graded.jsonl") == grade(run, "twice.jsonl") == expected
    assert grade(run, "said.jsonl", "--prompt_column=prompt", f"--response_column={column}") == expected
    assert expected["exact_match"] == 0.5 and scores(run, "--data=said.jsonl")[0]["loss"] == expected["loss"]


def test_a_response_alone_is_no_reference(run):
    with pytest.raises(UserError, match="its `response` is what a model said"):
        grade(run, [{"prompt": "a=", "response": "5", "cut_off": False}])


def test_out_does_not_replace_an_empty_file(run):
    with pytest.raises(UserError, match="was not written by looplab"):
        grade(run, [{"prompt": "a=", "answer": "5"}], f"--out={run / 'TRAINING_COMPLETE'}")
    assert (run / "TRAINING_COMPLETE").read_bytes() == b""


@pytest.mark.parametrize("value", ["x\nn_loops 1 | exact_match 1", "x | exact_match 1", "x\u2028y"])
def test_a_value_of_by_cannot_pass_for_results(run, says, value, capsys):
    import eval as evaluation

    says("5")
    write_jsonl("test.jsonl", [{"prompt": "a=", "answer": "4", "kind": value}])
    evaluation.main([f"--model={run}", "--data=test.jsonl", "--generate", "--by=kind"])
    _, line = capsys.readouterr().out.splitlines()
    assert [cell.split()[0] for cell in line.split("|")][:3] == ["n_loops", "kind", "exact_match"]


def test_a_char_model_of_texts_without_newlines_continues_the_prompt(capsys):
    texts = write_jsonl("texts.jsonl", [{"text": f"{n}+1={n + 1}"} for n in range(200)])
    run = pretrain(texts, TRANSFORMER, "--tokenizer=char", "--max_steps=1")
    assert grade(run, [{"prompt": "1+1=", "answer": "2"}], "--max_new_tokens=2")["rows"] == 1
    assert "the answer follows the prompt" in capsys.readouterr().err
    with pytest.raises(UserError, match="is not in this char tokenizer"):
        grade(run, [{"instruction": "1+", "input": "1=", "answer": "2"}])
