"""Boards: who sees whom, reading them from files, varying them, and Sudoku."""

import csv
import json
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BOARD,
    ROOT,
    TASK,
    TRANSFORMER,
    assert_close,
    first_is_quick,
    ids,
    logits_of,
    losses,
    pretrain,
    scores,
    summary,
    tiny,
    weights,
    write_jsonl,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import export
import looplab
import plot
import sample
import tasks
import train
from configurator import Arguments
from extras.puzzles.problems import Problems
from support import sudoku
from support.attention import Mask, attend
from support.board_attention import on_board
from support.errors import UserError

pytestmark = pytest.mark.usefixtures("few_validation_problems")
SMALL = [*BOARD, "--grid=4x4"]


def sees(relation, a, b, box):
    (row, column), (other_row, other_column) = a, b
    units = {"row": row == other_row, "column": column == other_column}
    units["box"] = (row // box[0], column // box[1]) == (other_row // box[0], other_column // box[1])
    if relation == "neighbours":
        return abs(row - other_row) <= 1 and abs(column - other_column) <= 1
    return relation == "all" or (a != b and units.get(relation, any(units.values())))


def attend_on(grid, relations, q, k, v):
    config = SimpleNamespace(grid=grid, attend_to=relations, causal=False, n_heads=q.size(1))
    return attend(q, k, v, 0, on_board(Mask(causal=False), config, q[:, 0]))


@pytest.mark.parametrize(
    ("rows", "columns", "box", "relations"),
    first_is_quick(
        [
            (9, 9, (3, 3), ["row", "column", "box"]),
            (9, 9, (3, 3), ["row", "column", "box", "peers", "neighbours", "all"]),
            (12, 12, (3, 4), ["box", "column"]),
            (6, 6, (2, 3), ["box", "peers"]),
            (16, 16, (4, 4), ["peers", "neighbours", "box", "all", "row"]),
            (33, 8, (1, 1), ["column", "neighbours", "row", "all"]),
        ]
    ),
)
def test_each_head_sees_its_cells_and_no_others(rows, columns, box, relations):
    cells = [(row, column) for row in range(rows) for column in range(columns)]
    visible = {name: [[sees(name, a, b, box) for b in cells] for a in cells] for name in relations}
    mask = torch.tensor([visible[relations[h % len(relations)]] for h in range(6)])
    torch.manual_seed(0)
    inputs = [(3 * torch.randn(2, heads, len(cells), 4)).requires_grad_() for heads in (6, 2, 2)]
    found = attend_on(f"{rows}x{columns}", relations, *inputs)
    expected = F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected)), 1e-2)


@pytest.mark.parametrize(("grid", "relation"), [("9x9", "row"), ("9x9", "box"), ("30x30", "neighbours")])
def test_a_restricted_head_does_a_ninth_of_the_work_or_less(grid, relation):
    def work(relation):
        x = torch.zeros(1, 1, int(grid.partition("x")[0]) ** 2, 4)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            attend_on(grid, [relation], x, x, x)
        return counter.get_total_flops()

    assert 0 < work(relation) <= work("all") / 9


@pytest.mark.parametrize("name", ["transformer", "halting", "latent", "repeated"])
@torch.no_grad()
def test_every_model_can_look_ahead_and_be_restricted(name):
    def reached(**options):
        """The cells whose logits depend on cell 6."""
        model, tokens = tiny(name, **options).eval(), ids(1, 16)
        changed = tokens.index_fill(1, torch.tensor([6]), (int(tokens[0, 6]) + 1) % 61)
        return set((model(tokens) - model(changed))[0].abs().amax(-1).gt(1e-6).nonzero().flatten().tolist())

    assert reached() == set(range(6, 16)) and reached(causal=False) == set(range(16))
    assert reached(causal=False, grid="4x4", attend_to=("row",)) == {4, 5, 6, 7}
    assert reached(grid="4x4", attend_to=("column",)) == {6, 10, 14}


@torch.no_grad()
def test_on_a_grid_rope_knows_rows_and_columns_and_not_the_line():
    model = tiny("transformer", causal=False, grid="3x4", attend_to=("neighbours",), n_layers=1)
    board = ids(1, 12).view(3, 4)
    logits = model(board.flatten()).view(3, 4, -1)
    wider = tiny("transformer", causal=False, grid="3x5", attend_to=("neighbours",), n_layers=1)
    assert_close(wider(F.pad(board, (1, 0)).flatten()).view(3, 5, -1)[:, 2:], logits[:, 1:])
    assert not torch.allclose(model(board.flip(1).flatten()).view(3, 4, -1).flip(1), logits, atol=1e-2)


@pytest.mark.slow
def test_problems_of_unequal_length_never_see_padding():
    flags = [*TASK, "--causal=False", "--difficulty=2..6", "--n_loops=6", "--max_steps=3"]
    one, five = (pretrain("task:s3", flags, f"--micro_batch={n}", out=f"run{n}") for n in (1, 5))
    for key in ("loss", "val_loss"):
        assert losses(one, key) == pytest.approx(losses(five, key), abs=1e-5)


@pytest.mark.slow
def test_looking_ahead_is_refused_on_text(corpus, trained_ultron):
    for call in (
        lambda: pretrain(corpus, TRANSFORMER, "--causal=False"),
        lambda: scores(trained_ultron, "--causal=False"),
        lambda: sample.main([f"--model={trained_ultron}", "--causal=False"]),
    ):
        with pytest.raises(UserError, match="read its own target"):
            call()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid="], "attend_to needs a board"),
        (["--grid=nine"], "should be the rows and the columns"),
        (["--grid=5x5"], "has no boxes"),
        (["--attend_to=row,column,box,all,peers"], "more than n_heads=3"),
        (["--grid=4x4", "--difficulty=9"], "not the cells of grid=4x4"),
        (["--reveal=2"], "between 0 and 1"),
        (["--difficulty=64"], "at most 58 blanks"),
        (["--grid=9x8", "--attend_to=row", "--augment=square"], "is not a square"),
    ],
)
@pytest.mark.slow
def test_bad_options(flags, message):
    with pytest.raises(UserError, match=message):
        pretrain("task:sudoku", BOARD, *flags)


# Boards from files


def small_sudokus(n):
    rng, found = Random(0), {}
    while len(found) < n:
        digits = rng.sample("1234", 4)
        answer = "".join(digits[int(i)] for i in "0123230110323210")
        found["".join(rng.choice([".", digit]) for digit in answer)] = answer
    return [
        {"question": question, "answer": answer, "rating": i % 2} for i, (question, answer) in enumerate(found.items())
    ]


def data_of(path, *flags):
    arguments = Arguments([*SMALL, f"--data={path}", *flags])
    s, model, data, _ = train.set_up(arguments.build(train.Settings), arguments, with_weights=False)
    return lambda step: train.draw_batch(s, model, data, step, is_shallow=False), data


def questions_in(rows, tokenizer):
    return [tokenizer.decode(rows[i].inputs) for i in range(len(rows))]


def is_solved(text, box=2):
    board = np.array([*text]).reshape(box**2, box**2)
    boxes = board.reshape(box, box, box, box).swapaxes(1, 2).reshape(box**2, -1)
    return all(len(set(unit) - {"."}) == box**2 for unit in [*board, *board.T, *boxes])


def test_a_board_reads_the_same_however_it_is_saved():
    rows = small_sudokus(20)
    with Path("a.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["question", "answer", "rating"])
        table.writeheader()
        table.writerows(row | {"question": row["question"].replace(".", "0")} for row in rows)

    def respelled(spell):
        return [{key: spell(row[key]) for key in ("question", "answer")} for row in rows]

    lists = respelled(lambda text: np.array([*text.replace(".", "0")], int).reshape(4, 4).tolist())
    spaced = respelled(lambda text: "\n".join(" ".join(text[i : i + 4]) for i in range(0, 16, 4)))
    floats, as_json = (
        [{key: spell(board) for key, board in row.items()} for row in lists]
        for spell in (lambda x: np.array(x, float).tolist(), json.dumps)
    )
    files = [
        "a.csv",
        *(write_jsonl(f"{i}.jsonl", each) for i, each in enumerate([rows, lists, spaced, floats, as_json])),
    ]
    assert len({data_of(file)[1].fingerprint for file in files}) == 1


def test_held_out_boards_are_never_trained_on():
    rows = small_sudokus(30)
    _, data = data_of(write_jsonl("rows.jsonl", rows * 3))
    train_, val, test = (set(questions_in(split, data.tokenizer)) for split in (data.train, data.val, data.test))
    assert (len(train_), len(val), len(test), len(train_ | val | test)) == (24, 3, 3, 30)
    _, data = data_of("rows.jsonl", f"--val_data={write_jsonl('val.jsonl', rows[:5])}")
    assert not {row["question"] for row in rows[:5]} & set(questions_in(data.train, data.tokenizer))
    assert "dropped 15 rows also in the val split" in data.report

    turned = [
        {key: "".join(np.array([*row[key]]).reshape(4, 4).T.ravel()) for key in ("question", "answer")} for row in rows
    ]
    _, data = data_of("rows.jsonl", f"--val_data={write_jsonl('val.jsonl', turned[:5])}", "--augment=square")
    assert "dropped 15 rows also in the val split" in data.report


@pytest.mark.slow
def test_nor_are_their_copies_under_sudokus_symmetries():
    """Seeds that draw one of the generated puzzles give it under different symmetries."""
    puzzles = {seed: Random(seed).randrange(256) for seed in range(900)}
    rows = {seed: tasks.sudoku(20, Random(seed)) for seed, number in puzzles.items() if number < 10}
    number_of = {problem.inputs: puzzles[seed] for seed, problem in rows.items()}
    write_jsonl("rows.jsonl", [{"question": q, "answer": a} for q, a, _ in rows.values()])
    _, data = data_of("rows.jsonl", "--grid=9x9", "--augment=sudoku")
    splits = [
        {number_of[q] for q in questions_in(rows, data.tokenizer)}
        for rows in (data.train.unvaried, data.val, data.test)
    ]
    assert list(map(len, splits)) == [8, 1, 1] and len(set.union(*splits)) == 10

    write_jsonl(
        "rows.jsonl",
        [{"question": rows[seed][0], "answer": rows[seed][1]} for seed in {puzzles[s]: s for s in rows}.values()],
    )
    assert (
        len(
            {
                data_of("rows.jsonl", "--grid=9x9", f"--augment={how}")[1].fingerprint
                for how in ("none", "square", "sudoku")
            }
        )
        == 1
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": "1" * 15}, "'question' has 15 characters, but grid=4x4 has 16"),
        ({"answer": "1234" * 4}, "not a solved Sudoku"),
        ({"question": "1111" + "." * 12}, "a clue differs from the answer"),
        ({"answer": None}, "no column 'answer'"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(change, message):
    rows = small_sudokus(9)
    with pytest.raises(UserError, match=f"rows.jsonl, line 10: .*{message}"):
        data_of(write_jsonl("rows.jsonl", [*rows, rows[0] | change]), "--augment=sudoku")


def test_augment_and_reveal_vary_only_training_and_anew_in_each_epoch():
    rows = [{"question": "12" + "." * 14, "answer": "1234341221434321"}]
    flags = [f"--val_data={write_jsonl('val.jsonl', small_sudokus(2))}", "--test_fraction=0"]
    flags += ["--batch_size=50", "--max_steps=4", "--augment=sudoku", "--reveal=0.5"]
    batch_at, data = data_of(write_jsonl("rows.jsonl", rows), *flags)
    boards = [draw.example for step in range(4) for draw in batch_at(step)]
    pairs = [(data.tokenizer.decode(board.inputs), data.tokenizer.decode(board.targets)) for board in boards]
    assert all(
        is_solved(answer) and all(q in (".", a) for q, a in zip(*pair, strict=True))
        for pair in pairs
        for answer in pair[1:]
    )
    clues = sorted(16 - question.count(".") for question, _ in pairs)
    assert len(set(pairs)) > 190 and clues[0] == 2 and clues[100] <= 4 and 7 <= clues[-1] <= 10
    assert questions_in(data.val, data.tokenizer) == [row["question"] for row in small_sudokus(2)]


@pytest.mark.slow
def test_a_run_on_varied_boards_resumes_exactly():
    flags = [*SMALL, "--augment=sudoku", "--reveal=0.5", "--max_steps=6", "--save_interval=3"]
    run = pretrain(write_jsonl("rows.jsonl", small_sudokus(12)), flags)
    expected = {name: tensor.clone() for name, tensor in weights(run).items()}
    (run / "TRAINING_COMPLETE").unlink()
    (run / "checkpoints/step_000006").rename("last")
    assert_close(weights(pretrain("rows.jsonl", flags)), expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--grid=3x5", "--attend_to=neighbours"], ["--grid=", "--attend_to="]])
def test_another_kind_of_board_is_learned_scored_and_solved(options, capsys):
    """Spaces are cells here, and each one to the right of a wall becomes o."""
    rng = Random(0)
    questions = {"".join("#" + "".join(rng.choices("# ", k=4)) for _ in range(3)) for _ in range(300)}
    rows = [{"question": q, "answer": q.replace("# ", "#o"), "walls": q.count("#") > 9} for q in sorted(questions)]
    flags = [*BOARD, *options, "--rope_theta=100", "--dim=36", "--batch_size=16", "--max_steps=80", "--n_loops=2"]
    run = pretrain(write_jsonl("rows.jsonl", rows), flags)
    assert summary(run)["test_exact_match"] > 0.9
    wrong = [row | {"answer": row["question"]} if row["walls"] else row for row in rows if "# " in row["question"]]
    whole, few, many = scores(run, f"--data={write_jsonl('wrong.jsonl', wrong)}", "--by=walls", "--limit=250")
    assert few["exact_match"] > 0.9 and many["exact_match"] == 0 and many["accuracy"] > 0.7 and whole["rows"] == 250
    capsys.readouterr()
    sample.main([f"--model={run}", "--prompt=#  # \n##  #\n#    "])
    expected = "# o   # o\n# # o   #\n# o      \n" if options[0] != "--grid=" else "#  # ##  ##    \n#o #o##o ##o   \n"
    assert capsys.readouterr().out == expected


# Sudoku


def count_solutions(board, most=2):
    options = {}
    for i in (i for i, digit in enumerate(board) if digit == "."):
        taken = {board[j] for j in PEERS[i]}
        options[i] = [digit for digit in "123456789" if digit not in taken]
    if not options:
        return 1
    i, found = min(options, key=lambda i: len(options[i])), 0
    for digit in options[i]:
        found += count_solutions(board[:i] + digit + board[i + 1 :]) if found < most else 0
    return found


PEERS = [[j for j in range(81) if sees("peers", divmod(i, 9), divmod(j, 9), (3, 3))] for i in range(81)]


@pytest.mark.parametrize("blanks", first_is_quick([40, 55, 58]))
def test_a_generated_puzzle_has_exactly_one_solution(blanks):
    for seed in range(5):
        question, answer, _ = tasks.sudoku(blanks, Random(seed))
        assert is_solved(answer, 3) and all(q in (".", a) for q, a in zip(question, answer, strict=True))
        assert question.count(".") == blanks and count_solutions(question) == 1


def test_scored_puzzles_come_from_other_solutions(monkeypatch):
    made, puzzle = [], sudoku._puzzle
    monkeypatch.setattr(sudoku, "_puzzle", lambda *which: (made.append(puzzle(*which)), made[-1])[1])
    monkeypatch.setattr(sudoku, "SUDOKUS", 2)
    monkeypatch.setattr("tasks.SUDOKUS", 2)
    solutions = []
    for seed in (0, None):
        list(map(Problems("task:sudoku", range(30, 31), seed).pose, range(20)))
        solutions.append({tuple(solution) for solution, _ in made})
        made.clear()
    assert len(solutions[0]) == len(solutions[1]) == 2 and not solutions[0] & solutions[1]


def test_the_sudoku_recipe_trains_scores_draws_and_solves(capsys, monkeypatch):
    monkeypatch.setattr(sudoku, "SUDOKUS", 2)
    monkeypatch.setattr("tasks.SUDOKUS", 2)
    run = pretrain("task:sudoku", BOARD, "--lr=0.1", "--difficulty=30")
    question, answer, _ = tasks.sudoku(9, Random(0))
    said = looplab.generate(*looplab.load(run), question)
    rows = [{"question": question.replace(".", "0"), "answer": board} for board in (said, answer)]
    (line,) = scores(run, f"--data={write_jsonl('rows.jsonl', rows)}")
    right = sum(a == b for a, b in zip(said, answer, strict=True))
    assert (line["exact_match"], line["accuracy"]) == (0.5, pytest.approx((81 + right) / 162))

    capsys.readouterr()
    for prompt in (question, "\n".join(" ".join(rows[0]["question"][i : i + 9]) for i in range(0, 81, 9))):
        sample.main([f"--model={run}", f"--prompt={prompt}"])
        assert capsys.readouterr().out.splitlines() == [" ".join(said[i : i + 9]) for i in range(0, 81, 9)]
    with pytest.raises(UserError, match="the prompt has 80 characters"):
        sample.main([f"--model={run}", f"--prompt={question[1:]}"])

    scores(run, "--trace", "--limit=1", "--n_loops=1")
    assert len(json.loads((run / "trace.json").read_text())["board"]["said"][0]) == 81
    plot.main([str(run), "--panels=board", "--out=board.svg"])
    assert "after loop 1" in Path("board.svg").read_text()


@pytest.mark.parametrize("name", ["sudoku_17", "sudoku_extreme"])
def test_each_recipe_for_a_file_takes_a_step(name):
    rows = [dict(zip(("question", "answer"), tasks.sudoku(9, Random(seed)), strict=False)) for seed in range(4)]
    small = ["--dim=48", "--intermediate_dim=16", "--batch_size=2", "--max_steps=1", "--n_loops=2", "--warmup_steps=0"]
    small += ["--micro_batch=2", "--gradient_checkpointing=False", "--compile=False"]
    assert summary(pretrain(write_jsonl("rows.jsonl", rows), [str(ROOT / f"config/{name}.py"), *small]))["steps"] == 1


@pytest.mark.slow
def test_a_model_of_boards_is_exported_whole():
    import transformers

    flags = [flag for flag in SMALL if not flag.startswith("--n_loops")]
    run = pretrain(write_jsonl("rows.jsonl", small_sudokus(12)), flags, "--arch=transformer", "--n_layers=1")
    export.main([f"--model={run}", "--out_dir=out"])
    tokens = ids(2, 16, vocab=5)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    assert_close(theirs(tokens).logits, logits_of(run, tokens))
    assert scores("out", "--data=rows.jsonl") == scores(run, "--data=rows.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    assert len(tokenizer("1234" * 4).input_ids) == 16


DIGITS_4X4 = [1, 2, 3, 4, 3, 4, 1, 2, 2, 1, 4, 3, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ([-1, *DIGITS_4X4[1:]], "has the cell -1, but a cell must be one character"),
        ([[None, 2, 3, 4], DIGITS_4X4[4:8], DIGITS_4X4[8:12], DIGITS_4X4[12:]], "has the cell null"),
        ([10, *DIGITS_4X4[1:]], "has the cell 10"),
        (" ".join(map(str, [-1, *DIGITS_4X4[1:]])), "a cell must be one character"),
        (["x", 0, *DIGITS_4X4[2:]], "this board has 'x'"),
    ],
)
def test_a_cell_that_would_be_misread_is_refused_with_the_cause(odd, cause):
    rows = [{"puzzle": [*DIGITS_4X4[:i], 0, *DIGITS_4X4[i + 1 :]], "solution": DIGITS_4X4} for i in range(9)]
    with pytest.raises(UserError, match=f"line 10: .*{cause}"):
        pretrain(
            write_jsonl("b.jsonl", [*rows, {"puzzle": odd, "solution": DIGITS_4X4}]), BOARD, "--grid=4x4", "--dry_run"
        )


def test_formats_that_are_not_read_are_named():
    Path("hrm/train").mkdir(parents=True)
    np.save("hrm/train/all__inputs.npy", np.ones((2, 81)))
    Path("arc.json").write_text(json.dumps({part: [{"input": [[1]], "output": [[2]]}] for part in ("train", "test")}))
    for data, cause in ("hrm", "HRM's .npy"), ("arc.json", "nested under train and test"):
        with pytest.raises(UserError, match=cause):
            pretrain(data, BOARD, "--dry_run")
