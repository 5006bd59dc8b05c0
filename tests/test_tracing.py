"""A model from Python: calling it, tracing it, stepping it, and its derivatives."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    MODELS,
    ROOT,
    SHAPE,
    assert_close,
    batch_of,
    first_is_quick,
    ids,
    randomize,
    scores,
    summary,
    tiny,
)
from published import publish
from torch.nn.attention import SDPBackend, sdpa_kernel

import looplab
import plot
import sample
from model import Batch, Hidden, Recurrence, RMSNorm, Transformer, TransformerConfig, run_loops
from support.errors import printable
from support.hardware import World
from support.placing import place
from support.tracing import outputs_by_depth

every_model = pytest.mark.parametrize("name", MODELS)
ULTRONS = [name for name, (arch, _) in MODELS.items() if arch == "ultron"]
MOST_LOOPS = {"repeated": 4, "transformer": 1, "looped_qwen": 2, "ultron": 10}


@pytest.fixture
def trained(trained_ultron):
    return shutil.copytree(trained_ultron, Path("trained"))  # eval.py writes into the folder


@every_model
@torch.no_grad()
def test_a_traces_logits_are_those_of_a_run_at_each_depth(name):
    model, tokens, n = tiny(name).eval(), ids(3, 9), MOST_LOOPS[MODELS[name][0]]
    trace = model.trace(tokens, n_loops=n)
    assert trace.states.shape == (n, 3, 9, 32)
    assert torch.equal(trace.depth, model.logits(tokens, n)[1].long())
    assert torch.equal(trace.logits, torch.stack([model(tokens, n_loops=k) for k in range(1, n + 1)]))


def sums_by_depth(model, batch, depths):
    outputs = outputs_by_depth(model, *model.embed(batch.tokens), sorted(depths))
    return [model.summed_loss([outputs[sorted(depths).index(n)]], batch).sums for n in depths]


@every_model
@torch.no_grad()
def test_one_pass_gives_the_sums_of_every_depth(name):
    model, tokens, depths = tiny(name).eval(), ids(3, 9), [MOST_LOOPS[MODELS[name][0]], 1]
    assert_close(
        sums_by_depth(model, batch_of(tokens), depths), [model(batch_of(tokens, [n] * 3)).sums for n in depths], 0
    )


@pytest.mark.parametrize("name", ["ultron", "halting", "repeated"])
@torch.no_grad()
def test_all_depths_cost_one_pass(name):
    model, calls = tiny(name), []  # in training mode, so that halting skips no loop
    model.blocks()[1].register_forward_hook(lambda *_: calls.append(1))
    assert len(model.trace(ids(1, 5), 8).logits) == len(calls) == 8
    assert len(sums_by_depth(model, batch_of(ids(1, 5)), range(1, 9))) == len(calls) - 8 == 8


@pytest.mark.parametrize(
    "read",
    [lambda loop: loop.last, lambda loop: loop.depth],
    ids=["last", "depth"],
)
@torch.no_grad()
def test_a_step_that_reads_where_the_run_ends_is_still_traced_exactly(read):
    class Reader(Transformer):
        def recurrence(self, x, pos, cache):
            return Recurrence(x, lambda h, loop: self.layers[0](h + read(loop)[:, None, None], pos).stream, Hidden)

    model, tokens = randomize(Reader(TransformerConfig(**SHAPE, n_layers=1, n_loops=2))), ids(2, 6)
    assert torch.equal(model.trace(tokens, 3).logits, torch.stack([model(tokens, n_loops=n) for n in (1, 2, 3)]))
    expected = [model(batch_of(tokens, [n, n])).sums for n in (3, 1)]
    assert_close(sums_by_depth(model, batch_of(tokens), [3, 1]), expected, 0)


@pytest.mark.parametrize(("name", "part"), [("halting", "core.0.mlp"), ("ultron", "coda.0.mlp"), ("damped", "norm")])
@torch.no_grad()
def test_a_traces_logits_are_of_the_same_run_as_its_states(name, part):
    model, tokens = tiny(name).eval(), ids(1, 5)
    with model.get_submodule(part).register_forward_hook(lambda _, __, out: 2 * out):
        trace, hooked = model.trace(tokens, 3), model(tokens, n_loops=3)
    assert torch.equal(trace.logits[-1], hooked) and not torch.equal(hooked, model(tokens, n_loops=3))


@torch.no_grad()
def test_a_stopped_token_keeps_its_last_state():
    trace = tiny("halting").eval().trace(ids(3, 9), 10)
    moved = (trace.states[1:] != trace.states[:-1]).any(-1)  # (9, B, T)
    assert trace.depth.unique().numel() > 2
    assert torch.equal(moved, torch.arange(1, 10)[:, None, None] < trace.depth)


@pytest.mark.parametrize("name", ULTRONS)
@torch.no_grad()
def test_ultrons_step_goes_from_each_state_to_the_next(name):
    model, tokens = tiny(name).eval(), ids(2, 9)
    trace = model.trace(tokens, 6)
    for done, h in enumerate([torch.zeros(2, 9, 32), *trace.states[:-1]]):
        assert_close(model.step(h, tokens, done), trace.states[done], 1e-6)
    if not model.halting:
        assert_close(model.readout(trace.states[2]), trace.logits[2], 1e-6)


@pytest.mark.parametrize("name", ULTRONS)
@pytest.mark.slow
def test_the_jacobian_of_a_loop_is_its_slope(name):
    model, tokens = tiny(name).double().eval(), ids(1, 3)
    h, direction = model.trace(tokens, 1).states[0].detach(), torch.randn(1, 3, 32, dtype=torch.float64)

    def step(h):
        return model.step(h, tokens, 1)

    slope = (step(h + 1e-6 * direction) - step(h - 1e-6 * direction)) / 2e-6
    assert_close(torch.func.jacrev(step)(h).flatten(3) @ direction.flatten(), slope, 1e-6)
    assert_close(torch.func.jvp(step, (h,), (direction,))[1], slope, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_jacobian_of_a_model_in_16_bits(dtype):
    wide, narrow = (tiny("ultron", recurrent_layers=1).eval().requires_grad_(False) for _ in range(2))
    place(narrow, {}, World(torch.device("cpu"), dtype))
    tokens = ids(1, 2)
    h = wide.trace(tokens, 1).states[0]
    expected, actual = (torch.func.jacrev(model.step)(h, tokens, 1) for model in (wide, narrow))
    assert 0 < (actual - expected).norm() < 0.05 * expected.norm()


def test_the_norm_has_the_higher_derivatives_of_torchs():
    norm, x = randomize(RMSNorm(6, 1e-3)), torch.randn(2, 6)
    plain = lambda x: F.rms_norm(x, (6,), norm.weight, 1e-3)  # noqa: E731
    assert_close(torch.func.jacrev(norm)(x), torch.func.jacrev(plain)(x), 1e-5)
    assert_close(*(torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (norm, plain)), 1e-5)
    assert_close(*(torch.autograd.functional.hessian(lambda x, f=f: f(f(x)).sin().sum(), x) for f in (norm, plain)))


@pytest.mark.parametrize("name", ["transformer", "windowed", "ultron", "experts", "looped"])
@pytest.mark.slow
def test_a_hessian_vector_product_is_the_gradients_slope(name):
    model, batch = tiny(name).double(), batch_of(ids(2, 7))
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    direction = {name: torch.randn_like(p) for name, p in params.items()}

    def objective(params):
        logits = torch.func.functional_call(model, params, (batch.tokens, min(model.config.n_loops, 2)))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets, reduction="sum")

    def gradient(shift, **options):
        moved = [p + shift * direction[name] for name, p in params.items()]
        return torch.autograd.grad(objective(dict(zip(params, moved, strict=True))), moved, **options)

    slope = [(a - b) / 2e-7 for a, b in zip(gradient(1e-7), gradient(-1e-7), strict=True)]
    with sdpa_kernel(SDPBackend.MATH):
        product = torch.autograd.grad(gradient(0, create_graph=True), list(params.values()), list(direction.values()))
    assert_close(list(product), slope, 1e-3)
    assert_close(list(torch.func.jvp(torch.func.grad(objective), (params,), (direction,))[1].values()), slope, 1e-3)
    with pytest.raises(RuntimeError, match="not implemented"):  # torch's fused attention has no second derivative
        torch.autograd.grad(gradient(0, create_graph=True), list(params.values()), list(direction.values()))


@every_model
@pytest.mark.parametrize("dtype", first_is_quick([torch.bfloat16, torch.float16, torch.float64]))
@pytest.mark.slow
def test_a_model_runs_in_any_dtype_with_no_autocast(name, dtype):
    model, tokens = randomize(tiny(name), std=0.05).eval(), ids(2, 9)
    expected = model(tokens)
    model.to(dtype)
    for logits in (model(tokens), model.trace(tokens).logits[-1]):
        assert (logits - expected).abs().mean() < 0.05 * expected.abs().mean()
    model(batch_of(tokens)).objective.loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("dtype", first_is_quick(["float32", torch.bfloat16, "float16", torch.float64]))
@torch.no_grad()
def test_a_published_model_loads_ready_to_call(family, dtype):
    tokens = ids(2, 9)
    expected = publish(family)(tokens).logits
    model, tokenizer = looplab.load(Path("base"), dtype=dtype)
    assert str(dtype).removeprefix("torch.") in str(model.head.dtype)
    assert (model.trace(tokens).logits[0] - expected).abs().mean() < (1e-4 if "16" not in str(dtype) else 0.05)
    assert model(tokenizer.encode("the loop")).shape[::2] == (1, 304)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(torch.zeros(2, 3)), "must be ids"),
        (lambda model: model([]), "must be ids"),
        (lambda model: model("text"), "tokenizer.prompt"),
        (lambda _: tiny("ultron").step(torch.zeros(1, 3, 32), [1], 0), "a state of these tokens"),
        (lambda model: model([1], n_loops=0), "at least 1"),
        (lambda model: model.trace([1], n_loops=2), "does not loop"),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny("transformer"))


def test_a_trace_keeps_the_tokens_that_it_was_given():
    model, tokens = tiny("ultron"), ids(1, 4)
    expected, trace = model(tokens), model.trace(tokens)
    tokens += 1
    assert torch.equal(trace.logits[-1], expected)


def test_a_step_that_reads_finished_rows_is_refused():
    x = torch.ones(2, 1, 1)
    with pytest.raises(ValueError, match="in its state"):
        run_loops(Recurrence(x, lambda h, loop: h + x, Hidden), [1, 2])


def test_the_shared_loop_takes_each_row_to_its_depth():
    def step(state, loop):
        h, lasts = state
        return 2 * h + loop.done[:, None, None], lasts + loop.last

    x = torch.ones(4, 1, 1, requires_grad=True)
    [out] = run_loops(Recurrence((x, torch.zeros(4)), step, lambda state: Hidden(state[0])), [2, 4, 1, 3], 2)
    h, lasts = out.loop_state
    assert h.flatten().tolist() == [5, 27, 2, 12] and lasts.tolist() == [1] * 4
    assert torch.autograd.grad(h.sum(), x)[0].flatten().tolist() == [4, 0, 2, 0]


@pytest.mark.parametrize(("name", "keys"), [("experts", {}), ("experts", {"act_threshold": 0}), ("looped", {})])
def test_a_tally_leaves_out_padding(name, keys):
    model = tiny(name, **keys)
    tokens, lengths = ids(2, 9), torch.tensor([[8], [3]])
    padding = torch.arange(8) >= lengths
    padded = Batch(
        tokens[:, :-1],
        tokens[:, 1:][~padding],
        [2, 2],
        (~padding).flatten().nonzero()[:, 0],
        padding=padding,
    )
    alone = [model(batch_of(tokens[:1])), model(batch_of(tokens[1:, :4]))]
    together = model(padded)
    assert_close(together.last.tally, alone[0].last.tally + alone[1].last.tally)
    assert_close(together.sums, {key: total + alone[1].sums[key] for key, total in alone[0].sums.items()})


@pytest.mark.slow
def test_generate_says_what_sample_py_says(trained, capsys):
    model, tokenizer = looplab.load(trained, n_loops=5)
    sample.main([f"--model={trained}", "--prompt=the", "--max_new_tokens=20", "--temperature=0", "--n_loops=5"])
    assert capsys.readouterr().out == printable(f"the{looplab.generate(model, tokenizer, 'the', 20)}\n")


def test_eval_traces_each_loop_and_plot_draws_it(trained):
    lines = scores(trained, "--trace", "--n_loops=6")
    assert [line["loss"] for line in lines] == [line["loss"] for line in scores(trained, "--n_loops=1,2,3,4,5,6")]
    assert lines[2]["loss"] == pytest.approx(summary(trained)["val_loss"], abs=1e-5)
    assert sum(1 - line["stopped"] for line in lines) == pytest.approx(scores(trained, "--n_loops=6")[0]["mean_depth"])
    assert lines[0]["state_change"] == pytest.approx(1) and lines[-1]["state_change"] < lines[1]["state_change"]
    assert json.loads((trained / "trace.json").read_text())["trace"] == lines
    plot.main([str(trained), "--panels=state_change,stopped", "--out=trace.svg"])
    assert "fraction of tokens stopped" in Path("trace.svg").read_text()


def test_the_docs_python_page_runs(trained):
    page, names = (ROOT / "docs/using.md").read_text("utf-8").partition("## Export")[0], {}
    for source in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(source.replace("runs/quickstart", str(trained)), names)
    assert names["jacobian"].shape[0] == names["h"].numel() and 0 < names["radius"] < 10
