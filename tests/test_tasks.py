"""Generated tasks: their answers, and their way through the scripts."""

import itertools
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import matplotlib.figure
import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT, TASK, TRANSFORMER, assert_close, first_is_quick, logits_of, pretrain, scores, summary
from published import reload

import export
import looplab
import plot
import prepare_data
import sample
import tasks
import train
from extras.puzzles.problems import Problems
from support.data.sequences import NO_TARGET
from support.errors import UserError
from support.evaluate import score
from support.hardware import World

pytestmark = pytest.mark.usefixtures("few_validation_problems")
CPU = World(torch.device("cpu"), torch.float32)


def posed(name, difficulty, n=50):
    return [tasks.TASKS[name].pose(difficulty, Random(seed)) for seed in range(n)]


@pytest.mark.parametrize("n", [3, 4, 5])
def test_running_products_are_those_of_permutation_matrices(n):
    alphabet = tasks.TASKS[f"s{n}"].alphabet
    matrices = [np.eye(n)[list(p)] for p in sorted(itertools.permutations(range(n)))]
    assert len(set(alphabet)) == len(matrices)
    for inputs, targets, answer_length in posed(f"s{n}", 30):
        product = np.eye(n)
        for element, target in zip(inputs, targets, strict=True):
            product = product @ matrices[alphabet.index(element)]
            assert np.array_equal(product, matrices[alphabet.index(target)])
        assert len(inputs) == 30 and answer_length == 1


@pytest.mark.parametrize("hops", [1, 7, 16, 40])
def test_pointers_are_followed_through_one_long_cycle(hops):
    for inputs, targets, _ in posed("pointers", hops):
        node, path = inputs[inputs.index("=") + 1], ""
        for _ in range(max(hops, 16)):
            node = inputs[inputs.index(node.upper()) + 1]
            path += node
        assert len(set(path[:16])) == 16 and targets == path[:hops].rjust(len(inputs)) and inputs.count(".") == hops


@pytest.mark.parametrize("digits", [1, 5, 40])
def test_additions_are_pythons(digits):
    for inputs, targets, answer_length in posed("addition", digits):
        a, b = (int(inputs[:-1][i::3][::-1]) for i in (0, 1))
        assert targets.replace(" ", "")[::-1] == str(a + b).zfill(digits + 1) and answer_length == 0


@pytest.mark.parametrize(
    "name", sorted(tasks.TASKS.keys() - {"sudoku", "prosqa"})
)  # clues are targets; see test_labels.py
@pytest.mark.slow
def test_no_input_gives_a_target_away(name):
    """No one position of what the model reads tells the last digit, product or hop much better than chance."""
    rows = list(Problems(f"task:{name}", range(6, 7), count=6000))
    at = -2 if name == "addition" else -1  # its last target is a carry, which the last digits do mostly decide
    answers = [row.targets[at] for row in rows]
    for position in range(len(rows[0].inputs)):
        seen = defaultdict(Counter)
        for row, answer in zip(rows[:3000], answers, strict=False):
            seen[row.inputs[position]][answer] += 1
        guesses = [seen[row.inputs[position]].most_common(1)[0][0] for row in rows[3000:]]
        assert np.mean(np.equal(guesses, answers[3000:])) < 1 / len(set(answers)) + 0.03


def test_a_problem_is_a_function_of_seed_and_index_and_scored_ones_are_others():
    def texts(seed):
        problems = Problems("task:s5", range(8, 13), seed)
        return [problems.pose(i) for i in range(300)]

    assert texts(0) == texts(0) and {difficulty for difficulty, _ in texts(0)} == {8, 9, 10, 11, 12}
    assert len({*texts(0), *texts(1), *texts(None)}) == 900


@pytest.mark.slow
def test_a_row_runs_its_difficulty_plus_the_slack(monkeypatch):
    seen = set()

    def spy(s, module, draws, *others, update=train.update):
        seen.update((draw.example.difficulty, draw.depth) for draw in draws)
        return update(s, module, draws, *others)

    monkeypatch.setattr(train, "update", spy)
    run = pretrain("task:s3", TASK, "--difficulty=3..4", "--depth_slack=1", "--batch_size=32", "--max_flops=3e8")
    assert seen == {(3, 3), (3, 4), (4, 4), (4, 5)} and summary(run)["flops"] == pytest.approx(3e8, rel=0.05)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    flags = ["--difficulty=1..2", "--n_loops=4", "--max_steps=250", "--batch_size=32", "--dim=48", "--n_heads=4"]
    return pretrain(
        "task:s3",
        TASK,
        *flags,
        "--intermediate_dim=96",
        "--log_interval=100",
        out=tmp_path_factory.mktemp("learned") / "run",
    )


@pytest.mark.slow
def test_a_task_is_learned_and_a_problem_can_be_posed(learned, capsys, monkeypatch):
    monkeypatch.setattr("extras.puzzles.opening._VAL_PROBLEMS", 512)  # as when it was trained
    assert summary(learned)["val_exact_match"] == scores(learned)[0]["exact_match"] > 0.9
    capsys.readouterr()
    sample.main([f"--model={learned}", "--prompt=31"])
    assert capsys.readouterr().out == "31\n35\n" and looplab.generate(*looplab.load(learned), "31") == "35"
    sample.main([f"--model={learned}", f"--prompt={'1' * 40}"])  # past seq_len
    assert [len(line) for line in capsys.readouterr().out.split()] == [40, 40]
    with pytest.raises(UserError, match="'7' is not in"):
        sample.main([f"--model={learned}", "--prompt=17"])


@pytest.mark.slow
def test_the_grid_is_scored_kept_and_drawn(learned, monkeypatch):
    grid = scores(learned, "--difficulty=2,30", "--n_loops=1,4,40", "--limit=50", "--micro_batch=16")
    assert [(line["difficulty"], line["n_loops"]) for line in grid] == list(itertools.product([2, 30], [1, 4, 40]))
    assert grid[1]["exact_match"] > 0.9 > 0.4 > grid[4]["exact_match"]
    assert (grid[5]["rows"], grid[5]["seq_len"]) == (50, 31)
    assert scores(learned, "--difficulty=30", "--n_loops=4", "--limit=50")[0] == pytest.approx(grid[4])
    assert json.loads((learned / "grid.json").read_text())["grid"] == grid

    figures, save = [], matplotlib.figure.Figure.savefig
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    plot.main([str(learned), "--panels=exact_match"])
    [axes] = figures[0].axes
    assert axes.images[0].get_array().T.flatten().tolist() == [line["exact_match"] for line in grid]
    assert axes.patches[0].get_bbox().bounds == (-0.5, -0.5, 1, 2)  # difficulty 2, at 1 and 4 loops


@pytest.mark.slow
def test_a_halting_models_loops_are_kept_by_position():
    run = pretrain("task:s3", TASK, "--act_threshold=0.3")
    grid = scores(run, "--difficulty=3,9", "--n_loops=20", "--limit=8")
    loops = [row["loops_taken"] for row in json.loads((run / "grid.json").read_text())["by_position"]]
    assert len(loops) == 10 and np.mean(loops[1:]) == pytest.approx(grid[1]["mean_depth"])
    plot.main([str(run), "--panels=loops_taken", "--out=loops.svg"])
    assert "position in the problem" in Path("loops.svg").read_text()


@pytest.mark.parametrize("name", first_is_quick(["s3", "addition"]))
def test_exact_match_counts_whole_answers(name):
    flags = ["--difficulty=1..2", "--n_loops=2", "--max_steps=20", "--batch_size=16", "--lr=2e-2"]
    model, tokenizer = looplab.load(pretrain(f"task:{name}", TASK, *flags))
    problems, right = Problems(f"task:{name}", range(1, 3), count=80), 0
    for i in range(80):
        inputs, targets, answer_length = problems.pose(i)[1]
        right += looplab.generate(model, tokenizer, inputs)[-answer_length:] == targets[-answer_length:]
    for sharing in ("padded", "packed"):
        found = score(model, problems, tokenizer, CPU, 7, sharing)
        assert 0 < right < 80 and found["exact_match"] == pytest.approx(right / 80)


@pytest.mark.slow
def test_the_dry_run_shows_a_problem_and_writes_nothing(capsys):
    pretrain("task:addition", TASK, "--difficulty=2", "--dry_run")
    *said, plan = capsys.readouterr().out.splitlines()
    assert re.search(r"\ninputs  \d\d,\d\d,=\ntargets   \d  \d\d\n", "\n".join(said))
    assert not list(Path().iterdir())
    result = summary(pretrain("task:addition", TASK, "--difficulty=2"))
    assert all(json.loads(plan)[key] == pytest.approx(result[key]) for key in ("params", "steps", "flops"))


@pytest.mark.slow
def test_the_docs_task_trains_by_a_short_name_and_a_changed_one_does_not_resume(monkeypatch):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/puzzles.md").read_text("utf-8"), re.DOTALL)
    exec(source, names := {})
    name, task = "parity", names["TASK"]
    monkeypatch.setitem(tasks.TASKS, name, task)
    assert scores(pretrain(f"task:{name}", TASK), "--difficulty=20")[0]["rows"] == 256
    monkeypatch.setitem(tasks.TASKS, name, task._replace(pose=lambda n, rng: tasks.Problem("0" * n, "1" * n)))
    with pytest.raises(UserError, match="the data has changed"):
        pretrain(f"task:{name}", TASK, "--max_steps=9")


@pytest.mark.slow
def test_a_task_can_feed_its_targets_back(monkeypatch, capsys):
    def echo(n, rng):
        return tasks.Problem((char := rng.choice("ab")) + "=", char * 3)

    monkeypatch.setitem(tasks.TASKS, "echo", tasks.Task(echo, "ab=", feeds_back=True))
    row = Problems("task:echo", range(1, 2))[0]
    assert row.targets.tolist() == [NO_TARGET] * 2 + row.inputs[3:].tolist() + [3]
    run = pretrain("task:echo", [*TRANSFORMER[1:-2], "--n_layers=2"], "--max_steps=60", "--lr=2e-2")
    capsys.readouterr()
    sample.main([f"--model={run}", "--prompt=b="])
    assert capsys.readouterr().out == "b=bbb\n" and summary(run)["val_exact_match"] == 1


@pytest.mark.parametrize(
    ("pose", "message"),
    [
        (lambda n, rng: tasks.Problem("ax", "aa"), "has 'x'"),
        (lambda n, rng: tasks.Problem("aa", "a"), "has 2 inputs"),
        (lambda n, rng: tasks.Problem("a", " "), "has no target"),
        (lambda n, rng: ("a", "a"), "a Problem of two strings"),
        (lambda n, rng: tasks.Problem(Random().choice("ab"), "a"), "randomness from rng"),
    ],
)
def test_a_faulty_task_is_named(monkeypatch, pose, message):
    monkeypatch.setitem(tasks.TASKS, "mine", tasks.Task(pose, "ab"))
    with pytest.raises(UserError, match=f"task:mine.*{message}"):
        pretrain("task:mine", TASK)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=task:s9"], "no task 's9'.*s3, s4, s5, pointers, addition"),
        (["--difficulty=12..2"], "difficulty=12..2 is no range"),
        (["--difficulty=0..2"], "no range"),
        (["--difficulty="], "a range such as 2..12"),
        (["--difficulty=2.."], "a range such as 2..12"),
        (["--difficulty=2..99"], "seq_len=16 is too short.*100 tokens"),
        (["--data=text.txt", "--tokenizer=bytes"], "depth_sampling=difficulty needs"),
        (["--data=text.txt", "--difficulty=3"], "difficulty has no effect"),
        (["--epochs=2"], "no epochs"),
        (["--tokenizer=bytes"], "tokenizer has no effect"),
        (["--depth_sampling=fixed", "--depth_slack=1"], "depth_slack has no effect"),
        (["--sliding_window=-1"], "sliding_window=-1"),
    ],
)
def test_bad_settings_get_one_message(corpus, flags, message):
    Path("text.txt").write_bytes(corpus.read_bytes())
    with pytest.raises(UserError, match=message):
        pretrain("task:s3", TASK, *flags)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_task_goes_only_where_it_fits(learned, corpus):
    for run, flags, message in [
        (learned, ["--data=task:s4", "--difficulty=3"], "vocabulary of its own"),
        (learned, ["--difficulty=0"], "1 or more"),
        (pretrain(corpus, TRANSFORMER), ["--difficulty=3"], "not trained on one"),
    ]:
        with pytest.raises(UserError, match=message):
            scores(run, *flags)
    with pytest.raises(UserError, match="generated"):
        prepare_data.main(["--data=task:s3", "--tokenizer=bytes"])


@pytest.mark.parametrize("qk_norm", [True, False])
@pytest.mark.slow
def test_a_windowed_control_is_exported_with_its_window(qk_norm):
    flags = ["--arch=transformer", "--n_layers=2", "--sliding_window=2", f"--qk_norm={qk_norm}", "--max_steps=20"]
    run = pretrain("task:s3", TASK, *flags, "--rope_theta=100")
    export.main([f"--model={run}", "--out_dir=out"])
    tokens = transformers.AutoTokenizer.from_pretrained("out")("3104251", return_tensors="pt").input_ids
    assert tokens.tolist() == [[6, 3, 1, 0, 4, 2, 5, 1]]
    with torch.no_grad():
        assert_close(reload("out")(tokens).logits, logits_of(run, tokens))
    export.main([f"--model={pretrain('task:s3', TASK, *flags, out='unrotated')}", "--out_dir=other"])
    assert torch.equal(
        logits_of("other", tokens), logits_of("unrotated", tokens)
    )  # with our code: Llama always rotates
