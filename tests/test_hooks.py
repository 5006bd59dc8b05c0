"""The trainer's hooks, by the examples of docs/your-model.md."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    BOARD,
    TINY,
    TRANSFORMER,
    assert_close,
    batch_of,
    example,
    execute,
    fine_tune,
    gradients,
    ids,
    losses,
    pretrain,
    randomize,
    saved_steps,
    scores,
    stop_after,
    summary,
    weights,
)
from test_distributed import assert_same_losses, on_ranks

import export
import looplab
import sample
import train
from configurator import Arguments
from loading.classes import classes, model_schemas
from model import Hidden, Recurrence, run_loops
from support import checkpoint, restore
from support.errors import UserError

OWN = [*TINY, "--n_loops=3"]
CARRIED = [*BOARD, "--arch=settling.py", "--difficulty=9", "--carry_loops=7", "--test_loops=9", "--max_steps=8"]
CARRIED += ["--tolerance=0.3"]

pytestmark = pytest.mark.usefixtures("few_validation_problems")


@pytest.fixture(autouse=True)
def the_docs_files(in_a_scratch_folder, monkeypatch):
    starts = {
        "shared_block": "One block",
        "exit_gate": "The losses, weighted",
        "two": "SGD for",
        "settling": "A sequence is done",
    }
    for name, start in starts.items():
        Path(f"{name}.py").write_text(example(start))
    monkeypatch.syspath_prepend(Path.cwd())


def variant(methods, parent="shared_block.SharedBlock"):
    header = f"import torch, {parent.split('.')[0]}\nfrom model import *\n\nclass Variant({parent}):\n"
    Path("variant.py").write_text(header + "".join(f"    {line}\n" for line in methods.split("\n")))
    return "--arch=variant.py"


def built(file, **options):
    model_schemas(Arguments([f"--arch={file}"]))
    schema, cls = classes(file)
    torch.manual_seed(0)
    return randomize(cls(schema(dim=16, n_heads=2, **options)))


def interrupted(monkeypatch, step, *flags):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_after(patch, step)
        train.main([*flags])


def assert_resumes_exactly(monkeypatch, step, *flags):
    train.main([*flags, "--out_dir=whole"])
    interrupted(monkeypatch, step, *flags, "--out_dir=broken")
    assert saved_steps(Path("broken")) == [step]
    train.main([*flags, "--out_dir=broken"])
    assert losses("broken") == losses("whole")
    for part in "model", "optimizer":
        found = [restore.read_tensors(restore.latest(Path(run))[0], part) for run in ("broken", "whole")]
        assert_close(*found, 0)


# A model's file


def test_a_file_trains_resumes_samples_scores_and_exports(corpus, capsys):
    flags = [*OWN, "--arch=shared_block.py", "--ema=0.9"]
    pretrain(corpus, flags)
    run = pretrain(corpus, flags, "--max_steps=9")
    assert "resuming from step 6" in capsys.readouterr().out
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-6)
    sample.main(["--model=run", "--max_new_tokens=5"])
    assert "mean depth 3.00" in capsys.readouterr().err
    export.main(["--model=run", "--out_dir=exported"])
    assert torch.equal(looplab.load("exported")[0](ids(1, 9)), looplab.load(run)[0](ids(1, 9)))


def test_a_run_never_has_its_own_code_imported(corpus, monkeypatch):
    run = pretrain(corpus, OWN, "--arch=shared_block.py").resolve()
    Path("elsewhere").mkdir()
    shutil.move("shared_block.py", "elsewhere")
    for folder in run, restore.latest(run)[0]:
        (folder / "shared_block.py").write_text("raise SystemExit('imported')")
    for working in Path.cwd(), run, restore.latest(run)[0]:
        with monkeypatch.context() as patch, pytest.raises(UserError, match="or --arch=PATH/shared_block.py"):
            patch.chdir(working)
            scores(run)
    assert scores(run, "--arch=elsewhere/shared_block.py")[0]["loss"] == pytest.approx(summary(run)["val_loss"])


@pytest.mark.slow
def test_an_error_in_the_model_keeps_its_traceback(corpus):
    arch = variant("def recurrence(self, x, pos, cache):\n    return {}['missing']")
    said = execute("train.py", *OWN, arch, f"--data={corpus}", status=1).stderr
    assert 'variant.py", line 6, in recurrence' in said and "KeyError: 'missing'" in said


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        (
            "def recurrence(self, x, pos, cache):\n"
            "    return Recurrence((x, x.mean()), lambda s, loop: (s[0], s[1] + 1), lambda s: Hidden(s[0]))",
            ["--carry_loops=9", "--depth_sampling=fixed"],
            "needs a state per sequence",
        ),
        ("def hidden(self, x, *_): return Hidden(x)", ["--carry_loops=9"], "needs a model that runs the shared loop"),
        ("def configure_optimizers(self, s): return [{'params': self.head}] * 2", [], "a parameter in two"),
        ("def configure_optimizers(self, s): return {'params': self.parameters()}", ["--optimizer=muon"], "no effect"),
        ("def objective(self, batch, loops): return Objective(loops.losses.sum(), {'step': 1})", [], "other names"),
        ("def after_update(self, tally): return {'grad_norm': 1}", [], "other names"),
        ("def configure_optimizers(self, s): return {'params': torch.ones(1)}", [], "no parameter of the model"),
        ("pass", ["--carry_loops=3"], "no effect unless it is above n_loops=3"),
        ("pass", ["--best_by=exact_match"], "needs puzzles"),
        ("pass", ["--arch=missing.py"], "there is no such file"),
    ],
)
def test_mistakes_are_named(corpus, methods, flags, message):
    with pytest.raises(UserError, match=message):
        pretrain(corpus, OWN, variant(methods), *flags)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("@dataclass\n", "", "needs the decorator @dataclass"), ("n_loops: int", "n_loops", "as in `n_loops: int = ")],
)
def test_a_field_that_python_would_ignore_is_refused(corpus, old, new, message):
    Path("mine.py").write_text(example("One block").replace(old, new))
    with pytest.raises(UserError, match=message):
        pretrain(corpus, TINY, "--arch=mine.py")


def test_a_file_may_have_any_name_and_hooks_may_return_plain_values(corpus):
    methods = """def after_update(self, tally): pass
def objective(self, batch, loops): return Objective(loops.losses.sum(), {"twice": 2.0 * len(batch.targets)})
def configure_optimizers(self, settings): return {"params": self.head}"""
    variant(methods)
    Path("variant.py").rename("2nd-try.py")
    assert losses(pretrain(corpus, OWN, "--arch=2nd-try.py"), "twice") == [2] * 6
    export.main(["--model=run", "--out_dir=exported"])
    assert Path("exported/_2nd_try.py").exists()


def test_adapters_take_their_own_rate_and_depth_and_not_their_bases(corpus):
    pretrain(corpus, OWN, "--arch=two.py", "--seq_len=64", "--test_loops=5", out="base")
    tuned = fine_tune("--lr=1e-9")
    assert summary(tuned)["test_loss"] == pytest.approx(summary(tuned)["base_test_loss"], abs=1e-5)
    assert scores(fine_tune("--n_loops=2", out="shallower"))[0]["n_loops"] == 2


# The objective, the optimizer and the average


def test_an_objective_is_the_same_in_any_micro_batches_and_when_compiled():
    model, tokens, depths = built("exit_gate.py"), ids(3, 9), [2, 4, 1]
    together = gradients(model, batch_of(tokens, depths))
    assert together[1]["gate.weight"].any()
    assert_close(gradients(model, *(batch_of(row[None], [n]) for row, n in zip(tokens, depths, strict=True))), together)
    graphs = []
    model.block.forward = torch.compile(model.block.forward, backend=lambda graph, _: graphs.append(1) or graph)
    assert_close(gradients(model, batch_of(tokens, depths)), together)
    assert graphs


def test_a_models_optimizers_follow_the_schedule_and_resume(corpus, monkeypatch):
    rates, step = [], torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda sgd: rates.append(sgd.param_groups[0]["lr"]) or step(sgd))
    assert_resumes_exactly(monkeypatch, 3, *OWN, "--arch=two.py", f"--data={corpus}")
    assert rates[:6] == pytest.approx([0.1 * lr / 3e-3 for lr in losses("whole", "lr")]) and rates[5] < rates[0]
    saved = restore.read_tensors(restore.latest(Path("whole"))[0], "optimizer")
    assert {"block.mlp.up_proj.weight:momentum_buffer", "embed_tokens.weight:exp_avg", "norm.weight:exp_avg"} <= {
        *saved
    }
    assert "block.mlp.up_proj.weight:exp_avg" not in saved


def test_an_edited_optimizer_is_used_or_refused_on_resuming(corpus, monkeypatch):
    flags = [*OWN, f"--data={corpus}", "--arch=two.py", "--max_steps=4", "--out_dir=run"]
    interrupted(monkeypatch, 2, *flags)
    source, momenta, step = Path("two.py").read_text(), [], torch.optim.SGD.step
    Path("two.py").write_text(source.replace("optim.SGD", "optim.RMSprop"))
    with pytest.raises(UserError, match="other optimizers"):
        train.main(flags)
    Path("two.py").write_text(source.replace("momentum=0.9", "momentum=0.25"))
    monkeypatch.setattr(
        torch.optim.SGD, "step", lambda sgd: momenta.append(sgd.param_groups[0]["momentum"]) or step(sgd)
    )
    train.main(flags)
    assert momenta == [0.25, 0.25]


def test_the_average_is_what_is_stored_and_does_not_change_training(corpus, monkeypatch):
    plain = pretrain(corpus, TRANSFORMER, "--save_interval=1", "--keep_last=9", out="plain")
    assert_resumes_exactly(monkeypatch, 4, *TRANSFORMER, f"--data={corpus}", "--ema=0.5", "--eval_interval=6")
    assert losses("whole") == losses(plain)
    steps = [restore.read_tensors(checkpoint.folder_of(plain, n), "model") for n in range(1, 7)]
    expected = {name: sum(2**n * each[name] for n, each in enumerate(steps)) / 63 for name in steps[0]}
    assert_close(weights("whole"), expected, 1e-6)
    assert scores("whole")[0]["loss"] == pytest.approx(summary("whole")["val_loss"], abs=1e-6)
    assert summary("whole")["val_loss"] != pytest.approx(summary(plain)["val_loss"], abs=1e-3)


# is_done and carried state


def test_a_sequence_that_is_done_leaves_the_loop_and_is_not_copied_again(monkeypatch):
    sizes, copies, select = [], [], torch.Tensor.index_select
    monkeypatch.setattr(torch.Tensor, "index_select", lambda *arguments: copies.append(1) or select(*arguments))

    def step(h, loop):
        sizes.append(len(h))
        return h + 1

    recurrence = Recurrence(torch.tensor([8.0, 0.0, 4.0]), step, lambda h: Hidden(h[:, None]), lambda h: h >= 10)
    [out] = run_loops(recurrence, [8, 8, 8])
    assert out.loop_state.tolist() == [10, 8, 10] and sizes == [3, 3, 2, 2, 2, 2, 1, 1] and len(copies) == 2


def test_halting_is_the_same_beside_padding_and_is_refused_with_packing():
    model, tokens = built("settling.py", tolerance=0.3), ids(2, 12)
    padding = torch.arange(12) >= torch.tensor([[12], [5]])
    alone = model.hidden(*model.embed(tokens[1:, :5]), [9], None)
    padded = model.hidden(*model.embed(tokens, padding=padding), [9, 9], None)
    assert_close(padded.figures["change"][1:], alone.figures["change"], 1e-5)
    with pytest.raises(UserError, match="packing=False"):
        model.hidden(*model.embed(tokens[:1], cu_seqlens=torch.tensor([0, 5, 12], dtype=torch.int32)), [9], None)


@pytest.mark.slow
def test_an_export_halts_as_its_run_does_and_carries_a_late_import(corpus):
    import transformers

    Path("late.py").write_text("def same(x):\n    return x\n")
    late = "def recurrence(self, *a):\n    from late import same\n    return same(super().recurrence(*a))"
    run = pretrain(
        corpus, OWN, variant(late, "settling.Settling"), "--tolerance=0.6", "--test_loops=9", "--allow_peeking"
    )
    del sys.modules["late"]
    export.main([f"--model={run}", "--out_dir=out"])
    assert Path("out/late.py").exists()
    theirs, tokens = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True), ids(1, 8)
    assert_close(theirs(tokens).logits, looplab.load(run, "cpu")[0](tokens), 1e-5)
    assert not torch.allclose(theirs(tokens).logits, theirs(tokens, use_cache=True).logits)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    assert theirs.generate(tokens, max_new_tokens=2, stop_strings=["x"], tokenizer=tokenizer).size(1) > 8


@pytest.mark.parametrize("line", ["from train import Settings", "from package import same"])
def test_an_export_refuses_an_import_that_it_cannot_carry(corpus, line):
    Path("package").mkdir()
    Path("package/__init__.py").write_text("same = 1\n")
    with pytest.raises(UserError, match=f"can't carry `{line}`"):
        export.main([f"--model={pretrain(corpus, OWN, variant(line))}", "--out_dir=out"])


def test_loops_after_a_sequence_is_done_are_neither_run_nor_weighed():
    model = built("settling.py", tolerance=0.5, loop_loss="every")
    tokens = ids(1, 9)
    taken = int(model.logits(tokens[:, :-1], 10**9)[1].max())
    assert 1 < taken < 12
    assert_close(gradients(model, batch_of(tokens, [12])), gradients(model, batch_of(tokens, [taken])))


def test_scores_show_the_loops_that_were_taken_and_the_models_figures(capsys):
    run = pretrain("task:sudoku", CARRIED, "--max_steps=2")
    (early,), (never,) = scores(run), scores(run, "--tolerance=0")
    assert early["n_loops"] == 9 and 1 < early["mean_depth"] < 9 and early["change"] < 0.3
    assert (early["done"], early["done_but_wrong"], early["exact_match"]) == (1, 1, 0)
    assert (never["mean_depth"], never["done"], never["done_but_wrong"]) == (9, 0, 0)
    assert looplab.load(run, tolerance=0)[0].trace([0] * 81).depth.max() == 9

    capsys.readouterr()
    with pytest.raises(SystemExit, match="no solution found in 9 loops"):
        sample.main([f"--model={run}", "--tolerance=0", "--prompt=" + "." * 81])
    assert not capsys.readouterr().out


def test_a_sequence_keeps_its_slot_and_its_state_until_it_ends(monkeypatch):
    """The state counts the loops. The objective adds 100 to that, and ends a board early if its first cell is blank."""
    methods = """seen = []
def recurrence(self, x, pos, cache):
    def step(state, loop):
        return state[0] + self.block(x, pos)[0], state[1] + 1
    return Recurrence((x, torch.zeros(len(x))), step, lambda state: Hidden(state[0]))
def objective(self, batch, loops):
    h, count = loops.outputs[-1].loop_state
    self.seen.extend(zip(map(tuple, batch.tokens.tolist()), count.tolist()))
    return Objective(loops.losses.sum(), None, (h, count + 100), (batch.tokens[:, 0] == 0) & (count > 100))"""
    flags = [variant(methods), "--difficulty=40", "--carry_loops=6", "--depth_sampling=fixed", "--max_steps=9"]
    pretrain("task:sudoku", BOARD, *flags, "--micro_batch=2")
    counts = {}
    for board, count in classes("variant.py")[1].seen:
        counts.setdefault(board, []).append(count)
    ended = list(counts.items())[:-5]
    assert {board[0] == 0 for board, _ in ended} == {True, False}
    assert all(seen == ([2, 104] if board[0] == 0 else [2, 104, 206]) for board, seen in ended)
    assert len(ended) <= sum(losses("run", "sequences_ended")) <= len(counts)


def test_carried_sequences_resume_exactly_and_in_any_micro_batches(monkeypatch):
    assert_resumes_exactly(monkeypatch, 3, *CARRIED, "--ema=0.9")
    assert 0 < sum(losses("whole", "sequences_ended")) < 8 * 5
    assert_same_losses(pretrain("task:sudoku", CARRIED, "--ema=0.9", "--micro_batch=2"), "whole")


DONE_IN_VALIDATION = """
from shared_block import SharedBlock

class DoneInValidation(SharedBlock):
    def recurrence(self, x, pos, cache):
        is_done = None if self.training else lambda state: state[1][:, 0, 0] > 0
        return super().recurrence(x, pos, cache)._replace(is_done=is_done)
"""


@pytest.mark.slow
def test_the_hooks_hold_on_several_ranks(corpus):
    Path("early.py").write_text(DONE_IN_VALIDATION)  # as TRM is, so that ranks run its block unequally often
    experiments = {
        "early": [*OWN, "--arch=early.py", f"--data={corpus}", "--depth_sampling=fixed", "--micro_batch=1"],
        "objective": [*OWN, "--arch=exit_gate.py", f"--data={corpus}", "--micro_batch=2"],
        "optimizer": [*OWN, "--arch=two.py", f"--data={corpus}", "--ema=0.5"],
        "carried": [*CARRIED, "--micro_batch=2", "--ema=0.9"],
    }
    runs = []
    for name, flags in experiments.items():
        train.main([*flags, f"--out_dir={name}"])
        runs += [
            ("train", [*flags, f"--parallel={kind}", f"--out_dir={name}-{kind}"], None) for kind in ("ddp", "fsdp")
        ]
        runs += [("train", [*flags, "--parallel=fsdp", f"--out_dir={name}-moved"], 3)]
    on_ranks(2, runs)
    for name, flags in experiments.items():
        train.main([*flags, f"--out_dir={name}-moved"])
        for kind in "ddp", "fsdp", "moved":
            assert_same_losses(f"{name}-{kind}", name)
