"""recipes/: whole methods that need nothing but the documented hooks."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_close, losses, pretrain, randomize, scores, summary
from test_distributed import assert_same_losses, on_ranks
from test_hooks import assert_resumes_exactly

import sample
import train
from configurator import Arguments
from loading.classes import classes, model_schemas
from model import Batch
from support.board import tiles_of
from support.errors import UserError

SMALL = ["--batch_size=5", "--max_steps=6", "--log_interval=1", "--device=cpu", "--difficulty=45"]
RECIPES = {
    "trm": [
        str(ROOT / "config/trm.py"),
        *SMALL,
        "--dim=24",
        "--intermediate_dim=16",
        "--carry_loops=8",
        "--test_loops=3",
    ],
    "search": [str(ROOT / "config/sudoku_search.py"), *SMALL, "--n_layers=1", "--carry_loops=16", "--test_loops=9"],
}
RECIPES["search"] += ["--blunders=0.3", "--min_progress=81"]
HARD = "8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4.."  # by Arto Inkala
SOLVED = "812753649943682175675491283154237896369845721287169534521974368438526917796318452"
BOARD = {"vocab_size": 11, "grid": "9x9", "causal": False, "seq_len": 81, "dim": 16, "n_heads": 1}

pytestmark = pytest.mark.usefixtures("few_validation_problems")


def built(file, **options):
    model_schemas(Arguments([f"--arch=recipes/{file}"]))
    schema, cls = classes(file)
    torch.manual_seed(0)
    return cls(schema(**BOARD | options))


def cells(*boards):
    return torch.tensor([[int(char) for char in board.replace(".", "0")] for board in boards])


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.py")), ids=lambda path: path.name)
def test_a_recipe_uses_only_documented_names(path):
    page, nodes = (ROOT / "docs/your-model.md").read_text("utf-8"), list(ast.walk(ast.parse(path.read_text("utf-8"))))
    imported = {node.module: [alias.name for alias in node.names] for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = imported.pop("model") + imported.pop("support.data.word_tokenizer", [])
    assert imported.keys() <= {"dataclasses", "typing", "torch"}
    assert [name for name in ours if not re.search(rf"\b{name}\b", page)] == []


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_resumes_exactly_and_is_the_same_in_any_micro_batches(name, monkeypatch):
    assert_resumes_exactly(monkeypatch, 3, *RECIPES[name])
    assert losses("whole", "sequences_ended")[2:4] == [0, 5]  # so it was stopped in the middle of its sequences
    assert_same_losses(pretrain("task:sudoku", RECIPES[name], "--micro_batch=2"), "whole")


@pytest.mark.slow
def test_the_recipes_are_the_same_on_two_ranks():
    runs = [(name, kind, [*flags, "--micro_batch=2"]) for name, flags in RECIPES.items() for kind in ("ddp", "fsdp")]
    on_ranks(
        2, [("train", [*flags, f"--parallel={kind}", f"--out_dir={name}-{kind}"], None) for name, kind, flags in runs]
    )
    for name, kind, flags in runs:
        train.main([*flags, f"--out_dir={name}"])
        assert_same_losses(f"{name}-{kind}", name)


def test_trm_is_the_papers_recursion_with_gradient_through_the_last():
    model, tokens = randomize(built("trm.py", latent_steps=3)), cells(HARD)
    x, pos = model.embed(tokens)
    x, y, z = F.rms_norm(x, [16]), model.first_y, model.first_z
    for outer in range(3):
        with torch.set_grad_enabled(outer == 2):
            for _ in range(3):
                z = model.f(x + y + z, pos)
            y = model.f(y + z, pos)
    loss = F.cross_entropy(F.linear(model.norm(y), model.head)[0], cells(SOLVED)[0], reduction="sum")
    expected = loss + 0.5 * 81 * F.softplus(model.q_head(y).mean())  # q's label is 0: the answer is wrong
    found = model(Batch(tokens, cells(SOLVED)[0], [3])).objective.loss
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each, list(model.parameters())) for each in (found, expected)), 1e-3)


def singles():
    """A stand-in for the network that knows the rules, so that the search around it can be tested with no training."""
    units = torch.cat([torch.tensor(tiles_of("9x9", kind)) for kind in ("row", "column", "box")])
    pairs = torch.arange(729).view(81, 9)
    groups = F.one_hot(torch.cat([pairs, pairs[units].mT.flatten(0, 1)]), 729).sum(1).float()  # (324, 729)

    def deduce(model, s):
        is_true, is_false = ((s.h.view(-1, 729, 16)[..., i] > 0) | (s.known == sign) for i, sign in enumerate([1, -1]))
        is_false = is_false | (is_true.float() @ groups.T @ groups > 4 * is_true)
        left = (~is_false).float() @ groups.T  # (B, 324)
        is_true = is_true | (~is_false & ((left == 1).float() @ groups > 0))
        h = F.pad(torch.stack([is_true, is_false], -1).float(), (0, 14)).view_as(s.h)
        is_settled = (h == s.h).flatten(1).all(1)
        conflict = torch.where((left == 0).any(1), 9.0, -9.0 * is_settled)
        return s._replace(h=h, logits=-30.0 * is_false.view(-1, 81, 9), conflict=conflict)

    return deduce


@torch.no_grad()
def test_the_search_finds_what_deduction_does_not_and_never_ends_an_impossible_puzzle(monkeypatch):
    model = built("sudoku_search.py").eval()
    monkeypatch.setattr(type(model), "deduce", singles())
    easy, impossible = HARD[:30] + SOLVED[30:], "82" + HARD[2:]
    out = model.hidden(*model.embed(cells(HARD, easy, impossible)), [3000, 3000, 300], None)
    assert out.is_done.tolist() == [True, True, False]
    assert torch.equal(out.states[:2].argmax(-1), cells(SOLVED, SOLVED))
    assert out.figures["guesses"][0] > 12 and out.figures["guesses"][1] == 0 and out.depth[1, 0] < 24
    model.config.guessing = False
    assert not model.hidden(*model.embed(cells(HARD)), [100], None).is_done


@torch.no_grad()
def test_a_boards_search_does_not_depend_on_its_batch_and_keeps_its_clues():
    model, boards = built("sudoku_search.py", min_progress=81).eval(), cells(HARD, HARD[::-1], "." * 81)
    randomize(model.layers, 0.03)
    together = model.hidden(*model.embed(boards), [40] * 3, None)
    assert together.figures["guesses"].tolist() == [9] * 3
    assert torch.equal(together.states.argmax(-1)[boards > 0], boards[boards > 0])
    for i in range(3):
        alone = model.hidden(*model.embed(boards[i, None]), [40], None).loop_state
        assert torch.equal(alone.known[0], together.loop_state.known[i])
        assert_close(alone.h[0], together.loop_state.h[i], 1e-3)


def test_the_search_keeps_its_float16_stack_under_bfloat16():
    run = pretrain("task:sudoku", RECIPES["search"], "--max_steps=2", "--dtype=bfloat16")  # it is carried
    assert losses(run) == pytest.approx(
        losses(pretrain("task:sudoku", RECIPES["search"], "--max_steps=2", out="wide")), rel=0.05
    )
    model = built("sudoku_search.py", min_progress=81).eval()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        out = model.hidden(*model.embed(cells(HARD, HARD)), [9, 5], None)  # and merged, when a board leaves
    assert out.figures["guesses"].tolist() == [2, 1] and out.loop_state.stack_h.dtype == torch.float16


def test_the_search_refuses_other_boards():
    Path("mazes.csv").write_text(
        "question,answer\n" + "".join(f"{'#' * n:.<81},{'#' * n:o<81}\n" for n in range(1, 60))
    )
    with pytest.raises(UserError, match="this model reads Sudoku"):
        pretrain("mazes.csv", RECIPES["search"][:5], "--augment=none")


def test_sample_prints_the_solution_and_its_cost_or_nothing(capsys, monkeypatch):
    run, easy = pretrain("task:sudoku", RECIPES["search"], "--max_steps=1"), HARD[:18] + SOLVED[18:]
    monkeypatch.setattr(classes("sudoku_search.py")[1], "deduce", singles())
    capsys.readouterr()
    typed = "\n------+------\n".join(f"{easy[i : i + 4]} | {easy[i + 4 : i + 9]}" for i in range(0, 81, 9))
    sample.main([f"--model={run}", f"--prompt={typed}", "--n_loops=99"])
    said = capsys.readouterr()
    assert "".join(said.out.split()) == SOLVED and re.search(r"\d+ loops, \d+ guesses", said.err)
    with pytest.raises(SystemExit, match=r"no solution found in 99 loops, \d+ guesses"):
        sample.main([f"--model={run}", f"--prompt=88{HARD[2:]}", "--n_loops=99"])

    assert len(scores(run, "--trace=True", "--n_loops=3", "--limit=2")) == 3

    Path("puzzles.txt").write_text(f"{easy}\n88{HARD[2:]}\n")
    sample.main([f"--model={run}", "--prompts=puzzles.txt", "--n_loops=99"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["response"], row["cut_off"]) for row in rows] == [(SOLVED, False), ("", True)]


@pytest.mark.slow
def test_the_network_learns_to_deduce():
    flags = ["--max_steps=200", "--difficulty=30", "--test_loops=12", "--n_layers=1", "--guessing=False"]
    flags += ["--blunders=0", "--carry_loops=8", "--muon_lr=0.03", "--ema=0"]
    assert summary(pretrain("task:sudoku", RECIPES["search"][:1], *flags))["val_exact_match"] > 0.9
