"""Scores on answers that can't be known must be at chance, and held-out data must be held out."""

import itertools
import json
import random
import re
import string
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, TRANSFORMER, example, losses, pretrain, prose, scores, summary, write_jsonl
from test_distributed import on_ranks
from test_sweep import in_process, table  # noqa: F401

import looplab
import sweep
import tasks
import train
from extras.chat.conversations import Conversation
from extras.chat.grading import Grader
from extras.chat.questions import Question
from loading.data import open_data
from model import ModelConfig
from support.data.rows import Row
from support.data.settings import DataSettings
from support.errors import UserError
from support.generate import Completion

CHAT = [*TINY, "--n_layers=1", "--dim=48", "--train_on=assistant", "--chat_template=raw", "--val_fraction=0.2"]
CHAT += ["--test_fraction=0.3", "--batch_size=32", "--micro_batch=32", "--lr=1e-2", "--log_interval=500"]


def splits_of(rows, **options):
    """Each split's examples, as texts."""
    s = DataSettings(str(write_jsonl("rows.jsonl", rows)), **{"train_on": "assistant", "tokenizer": "bytes"} | options)
    data = open_data(s, ModelConfig(seq_len=256))
    return [{data.tokenizer.decode(each.inputs) for each in split} for split in (data.train, data.val, data.test)]


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]}


def numbers_in(texts):
    return {re.search(r"<(\d+)>", text)[1] for text in texts}


# Splits


@pytest.mark.slow
def test_random_answers_score_at_chance_in_other_words_and_after_another_seed():
    draw = random.Random(0)
    codes = {"".join(draw.sample(string.ascii_lowercase, 3)): draw.randrange(100, 1000) for _ in range(30)}
    rows = [{"prompt": f"{key}=", "answer": form.format(codes[key])} for key in codes for form in ("{}", "{}.", "${}")]
    first = pretrain(write_jsonl("rows.jsonl", rows), CHAT, "--max_steps=250", out="first")
    second = pretrain("rows.jsonl", CHAT, "--init_from=first", "--seed=1", "--max_steps=2", "--lr=1e-6")
    for run in first, second:
        assert scores(run, "--generate", "--split=test", "--max_new_tokens=8")[0]["exact_match"] == 0
    assert scores(first, "--generate", "--data=rows.jsonl", "--max_new_tokens=8")[0]["exact_match"] > 0.4  # the seen


def test_a_rows_split_depends_on_its_first_prompt_alone():
    rows = [chat(f"<{i}>", "a") for i in range(400)]
    expected = list(map(numbers_in, splits_of(rows)))
    assert all(25 < len(split) < 55 for split in expected[1:])
    longer = [chat(f"<{i}>", "b", "and?", "c") for i in range(400)]
    instructed = [row | {"system": f"be {i % 3}"} for i, row in enumerate(rows)]
    others = [chat(f"<{i}>", "a") for i in range(400, 900)]
    found = list(map(numbers_in, splits_of(others + longer + instructed + rows[::-1], seed=7)))
    assert [{n for n in split if int(n) < 400} for split in found] == expected


def test_a_greeting_does_not_decide_and_a_chat_stored_after_each_turn_stays_together():
    turns = [["hi", "hello", "how are you", "well", f"<{i}>", "a", "more", "b", "yet more", "c"] for i in range(60)]
    found = list(map(numbers_in, splits_of([chat(*each[:n]) for each in turns for n in (6, 8, 10)])))
    assert list(map(len, found)) == [48, 6, 6] and len(set().union(*found)) == 60


def test_rows_that_all_have_one_prompt_are_split_by_their_answers():
    assert list(map(len, splits_of([chat("a poem", f"<{i}>") for i in range(20)]))) == [16, 2, 2]


def test_the_split_of_boards_does_not_depend_on_the_seed():
    rows = [{"question": f"{i:04}", "answer": "abcd"} for i in range(40)]
    assert splits_of(rows, train_on="cells", tokenizer=None) == splits_of(
        rows, train_on="cells", tokenizer=None, seed=1
    )


# Chains of thought


def secret(n, rng):
    """The answer repeats a digit of the chain, which the problem does not tell."""
    digit = rng.choice(string.digits)
    return tasks.Problem("".join(rng.choices(string.digits, k=n)) + "=", f"{digit}>{digit}", answer_length=1)


def echo(n, rng):
    """The chain can't be known, but the answer can."""
    problem = secret(n, rng)
    return problem._replace(targets=f"{problem.targets[0]}>{problem.inputs[-2]}")


@pytest.mark.parametrize(("pose", "expected"), [(secret, 0.1), pytest.param(echo, 1, marks=pytest.mark.slow)])
def test_a_chain_of_thought_is_scored_by_what_the_model_writes(pose, expected, monkeypatch):
    monkeypatch.setitem(tasks.TASKS, "chain", tasks.Task(pose, string.digits + "=>", feeds_back=True))
    flags = [flag for flag in TRANSFORMER if not flag.startswith(("--tokenizer", "--val_fraction", "--log"))]
    flags += ["--n_layers=1", "--difficulty=2", "--max_steps=150", "--batch_size=32", "--micro_batch=64", "--lr=1e-2"]
    run = pretrain("task:chain", flags)
    [scored], [on_a_grid] = scores(run, "--micro_batch=64"), scores(run, "--difficulty=2", "--micro_batch=64")
    assert scored["accuracy"] > 0.75  # so with the right chain fed in, it gives the answer
    assert summary(run)["val_exact_match"] == scored["exact_match"] == pytest.approx(expected, abs=0.05)
    assert on_a_grid["exact_match"] == pytest.approx(expected, abs=0.08)


@pytest.mark.slow
def test_ranks_that_write_for_unequally_long_do_not_hang():
    Path("chains.py").write_text(
        "import tasks\n"
        "def _count(n, rng):\n"
        "    k = rng.randrange(1, 4)\n"
        "    return tasks.Problem(f'{k}=', 'x' * k + str(k), 1)\n"
        "tasks.TASKS['count'] = tasks.Task(_count, '123=x', feeds_back=True)\n"
        "data, dim, n_heads, n_layers, max_steps, lr = 'task:count', 16, 2, 2, 40, 0.02\n"
        "batch_size, micro_batch, eval_interval, dtype, seq_len = 8, 64, 20, 'float32', 16\n"
    )
    on_ranks(2, [("train", ["chains.py", f"--parallel={kind}", f"--out_dir={kind}"], None) for kind in ("ddp", "fsdp")])
    assert losses("fsdp", "val_exact_match") == losses("ddp", "val_exact_match")
    assert losses("fsdp") == pytest.approx(losses("ddp"), abs=1e-3) and summary("ddp")["val_exact_match"] > 0


# Models that see ahead

PEEKS = """
from model import Transformer
class Peeks(Transformer):
    def hidden(self, x, pos, depths, cache):
        return super().hidden({}, pos, depths, cache)
"""


@pytest.mark.parametrize(
    "leak",
    [
        "x + x.roll(-1, 1)",
        "x + self.layers[0].mlp(x.roll(-1, 1))",  # which is 0 in a new model
        "x + self.training * x.mean(1, keepdim=True)",
    ],
)
def test_a_model_that_sees_ahead_is_refused_with_the_position(corpus, leak):
    Path("peeks.py").write_text(PEEKS.format(leak))
    with pytest.raises(UserError, match="position 0 depends on the tokens from position 1 on"):
        pretrain(corpus, TRANSFORMER, "--arch=peeks.py")
    assert not Path("run").exists()


@pytest.mark.slow
def test_on_random_text_only_a_model_that_is_allowed_to_peek_beats_chance():
    Path("random.txt").write_text("".join(random.Random(0).choices("abcdefgh", k=40_000)))
    flags = [*TRANSFORMER, "--arch=peeks.py", "--max_steps=80", "--lr=1e-2", "--log_interval=80"]
    Path("peeks.py").write_text(PEEKS.format("x + x.cumsum(1)"))
    assert summary(pretrain("random.txt", flags, out="honest"))["val_bpb"] == pytest.approx(3, abs=0.1)
    Path("peeks.py").write_text(PEEKS.format("x + x.roll(-1, 1)"))
    with pytest.raises(UserError, match="allow_peeking"):
        pretrain("random.txt", flags)
    allowed = summary(pretrain("random.txt", flags, "--allow_peeking=True"))
    assert allowed["val_bpb"] < 2.5 and allowed["allow_peeking"] and "allow_peeking" not in summary("honest")


def test_is_done_may_not_go_by_later_tokens_even_if_it_never_holds_at_first(corpus):
    Path("shared_block.py").write_text(example("One block"))
    Path("settling.py").write_text(example("A sequence is done"))
    flags = [*TINY, "--arch=settling.py", "--n_loops=2", "--tolerance=1e-9", "--max_steps=1"]
    with pytest.raises(UserError, match="sees ahead"):
        pretrain(corpus, flags)
    Path("settling.py").write_text(example("A sequence is done").replace("state[2] <", "state[0][:, 0, 0] <"))
    assert summary(pretrain(corpus, flags))["steps"] == 1


def test_allow_peeking_is_refused_where_nothing_can_peek(corpus):
    with pytest.raises(UserError, match="allow_peeking has no effect"):
        pretrain(corpus, TRANSFORMER, "--allow_peeking=True")


@pytest.mark.parametrize(("slot", "passes"), [("slot(cache, self.block, loop.t)", {1}), ("None", {5, 6, 7})])
def test_a_model_samples_what_its_full_pass_says_and_uses_its_cache_if_that_agrees(corpus, slot, passes):
    Path("net.py").write_text(example("One block").replace("slot(cache, self.block, loop.t)", slot))
    model, tokenizer = looplab.load(pretrain(corpus, TINY, "--arch=net.py", "--n_loops=2", "--lr=3e-2"))
    tokens, lengths = tokenizer.prompt("the "), []
    for _ in range(4):
        tokens.append(int(model(tokens)[0, -1].argmax()))
    model.embed_tokens.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].size(1)))
    assert "the " + looplab.generate(model, tokenizer, "the ", 4) == tokenizer.decode(tokens)
    assert set(lengths[-3:]) == passes


# FLOPs


@pytest.mark.parametrize("flags", [[], pytest.param(["--seq_len=128", "--sliding_window=40"], marks=pytest.mark.slow)])
def test_a_model_that_defines_no_flops_gets_torchs_count(corpus, flags, capsys):
    Path("says.py").write_text(example("One block"))
    Path("silent.py").write_text(example("One block").partition("    def flops")[0])
    plans = []
    for arch in "says.py", "silent.py":
        train.main(
            [*TINY, f"--data={corpus}", f"--arch={arch}", "--n_loops=8", "--max_flops=2e10", *flags, "--dry_run"]
        )
        plans.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
    assert plans[1]["steps"] == plans[0]["steps"] and plans[1]["flops"] == pytest.approx(plans[0]["flops"], rel=1e-3)


AWKWARD = """
import torch
from model import Hidden, Recurrence, Transformer, linear, run_blocks

class Codes(torch.nn.Linear):
    def quantize(self, x):
        return x

class Awkward(Transformer):
    def __init__(self, config):
        super().__init__(config)
        self.for_each_loop = torch.nn.ModuleList([Codes(config.dim, config.dim)])

    def recurrence(self, x, pos, cache):
        x = x.unflatten(1, (-1, 16)).cumsum(2).flatten(1, 2)
        return Recurrence(x, lambda h, loop: run_blocks(self.layers, self.for_each_loop[loop.t](h), pos, cache), Hidden)
"""


def test_it_is_counted_also_if_it_takes_only_some_lengths_and_depths(corpus):
    Path("awkward.py").write_text(AWKWARD)
    Path("val.txt").write_text("x" * 33)
    flags = [*(flag for flag in TRANSFORMER if "val_fraction" not in flag), "--seq_len=32", "--val_data=val.txt"]
    run, plain = pretrain(corpus, flags, "--arch=awkward.py"), pretrain(corpus, flags, out="plain")
    assert scores(run)[0]["flops_per_token"] == scores(plain)[0]["flops_per_token"] + 2 * 32 * 32


# A sweep's test_data


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_test_data_is_read_by_the_runs_columns():
    for name, seed in ("train.jsonl", 0), ("test.jsonl", 99):
        write_jsonl(name, [{"text": f"ID{i}", "article": prose(40, seed + i)} for i in range(30)])
    flags = [*TRANSFORMER, "--data=train.jsonl", "--text_column=article", "--over=seed=0", "--out_dir=s"]
    sweep.main([*flags, "--test_data=test.jsonl"])
    [expected] = scores("s/run/seed=0", "--data=test.jsonl", "--text_column=article")
    assert float(table("s")[0]["test_loss"]) == expected["loss"]


def test_test_data_may_not_be_what_is_trained_on(corpus):
    with pytest.raises(UserError, match="test_data=.* of the held-out text .* is in the training text"):
        sweep.main([*TRANSFORMER, f"--data={corpus}", "--over=seed=0", f"--test_data={corpus}"])
    for name, answer in ("train.jsonl", "so"), ("test.jsonl", "thus"):
        write_jsonl(name, [chat(f"<{i}>", answer) for i in range(20)])
    for train_on in "--train_on=assistant", "--train_on=all":
        with pytest.raises(UserError, match="10 of its 20 rows ask what a training row asks"):
            sweep.main([*CHAT, train_on, "--data=train.jsonl", "--over=seed=0", "--test_data=test.jsonl"])
    assert not Path("runs").exists()


# The grader


@pytest.mark.parametrize(
    ("references", "answer", "way", "right"),
    [
        (["0011", "1234"], "11", "text", False),
        (["1234", "0011"], "1,234", "text", False),
        (["0011", "1234"], "0011", "text", True),
        (["1234", "0.5"], "It is 1,234.", "number", True),
        (["12", "red", "blue"], "12.0", "text", False),
        (["2x+1"], "2x + 1", "math", True),
        (["2x+1"], "2x + 2", "math", False),
        (["bj#### 7"], "kb#### 7", "number", True),
        (["12"], "She has 12...", "number", False),
        (["12"], r"She has \boxed{12}, and so...", "number", True),
    ],
)
def test_a_file_is_graded_in_one_way_and_an_answer_that_is_cut_off_needs_a_mark(references, answer, way, right):
    grader = Grader([Question(Row("here", {}), Conversation([]), each) for each in references], None, None)
    said = Completion(answer.removesuffix("..."), [1], cut_off=answer.endswith("..."))
    assert (grader.way, grader.is_right(0, said)) == (way, right)


@pytest.mark.usefixtures("few_validation_problems")
def test_a_loaded_model_answers_alike_with_gradient_and_without():
    flags = [str(ROOT / "config/trm.py"), "--dim=24", "--intermediate_dim=24", "--latent_steps=1", "--test_loops=4"]
    run = pretrain("task:sudoku", flags, "--max_steps=1", "--batch_size=2", "--eval_tokens=81", "--halting=True")
    model, tokens = looplab.load(run, test_confidence=0.001)[0], torch.arange(81)[None] % 10
    with torch.no_grad():
        expected = model.logits(tokens)
    torch.testing.assert_close(model.logits(tokens), expected)
    model.requires_grad_()(tokens).sum().backward()
    assert model.embed_tokens.weight.grad.any()
