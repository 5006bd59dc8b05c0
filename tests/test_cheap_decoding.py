"""Drafting with few loops, and sharing the cache between loops."""

import collections
import itertools
import json
from pathlib import Path

import pytest
import torch
from helpers import MODELS, TASK, ULTRON, assert_close, decode, first_is_quick, ids, pretrain, scores, tiny, write_jsonl
from test_generate import PROMPTS

import looplab
import sample
import train
from model import KVCache
from support import attention
from support import generate as decoding
from support.attention import attend
from support.errors import UserError
from support.generate import Decoding, Drafting

LOOPED = [name for name in MODELS if MODELS[name][0] != "transformer"]


def settling(name, **changes):
    """A random model whose later loops change little, so that some drafts are accepted and some are not."""
    model = tiny(name, **changes).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        weight *= 0.3 if key.endswith(("o_proj.weight", "down_proj.weight", "down_weight")) else 1
    model.embed_tokens.weight *= 0.3
    return model


@pytest.mark.parametrize("name", first_is_quick(["experts", *sorted({*LOOPED} - {"experts"})]))
@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["unequal", "one"])
def test_greedy_drafting_gives_the_same_tokens_and_depths(name, prompts):
    model, drafting = settling(name), Drafting(loops=1, tokens=3)
    options = {"temperature": 0, "context": 17, "is_finished": lambda new: len(new) > 9 and sum(new) % 7 == 0}
    expected = decode(model, prompts, 20, **options)
    assert decode(model, prompts, 20, **options, drafting=drafting) == expected
    assert drafting.drafted > 0 and (
        prompts == PROMPTS[:1] or name == "looped" or 0 < drafting.accepted < drafting.drafted
    )


def test_accepted_drafts_save_passes_at_the_full_depth():
    model, passes = tiny("ultron").eval().requires_grad_(False), []
    model.injection.a.fill_(4)  # A = 0, so every loop gives the same state
    model.loop_lora.scales.fill_(1)
    model.coda[0].register_forward_hook(lambda _, inputs, out: passes.append(inputs[0].size(1)))
    drafting = Drafting(loops=2, tokens=4)
    attention._additive_mask.cache_clear()
    assert len(decode(model, [[1, 2, 3]], 9, drafting=drafting)[0]) == 9
    assert passes == [3, 1, 1, 1, 1, 5, 1, 1, 3] and drafting.accepted == drafting.drafted == 6
    assert attention._additive_mask.cache_info()[:2] == (18, 2)  # each check made one mask for its ten blocks


def test_an_attention_that_ignores_the_mask_still_gets_the_same_tokens(monkeypatch):
    model, prompts = settling("ultron"), ids(6, 4).tolist()
    monkeypatch.setattr("ultron.attend", lambda q, k, v, window, mask: attend(q, k, v, window))
    drafted = decode(model, prompts, 12, temperature=0, drafting=Drafting(1))
    assert drafted == decode(model, prompts, 12, temperature=0)


def chi_squared(drawing, n=3000):
    """Of drafted samples of four tokens from three, against the full model's probabilities; per degree of freedom."""
    model, texts = tiny("ultron", vocab_size=3, recurrent_layers=1).eval(), list(itertools.product(range(3), repeat=4))
    model.norm.weight.data *= 0.6
    logits = model([[0, *text] for text in texts])[:, :-1].detach()  # (texts, 4, 3)
    p = Decoding(4, *drawing).distribution(logits).gather(2, torch.tensor(texts)[..., None]).prod(1)[:, 0]
    torch.manual_seed(0)
    how = dict(zip(["temperature", "top_k", "top_p"], drawing, strict=True))
    rows = decode(model, [[0]] * n, 4, **how, drafting=Drafting(loops=1, tokens=2))
    seen = collections.Counter(tuple(token for token, _ in row) for row in rows)
    counts, is_common = torch.tensor([seen[text] for text in texts]), n * p >= 5
    if counts[p == 0].any():
        return torch.inf
    return (((counts - n * p) ** 2 / (n * p))[is_common].sum() / (is_common.sum() - 1)).item()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), first_is_quick([(1.0, 0, 1.0), (1.5, 2, 1.0), (2.0, 0, 0.8)])
)
def test_drafted_samples_have_the_full_models_distribution(temperature, top_k, top_p):
    assert chi_squared((temperature, top_k, top_p)) < 2


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["accepts all", "redraws from p"])
def test_that_check_fails_if_the_rule_of_rejection_is_broken(fault, monkeypatch):
    def broken(drafts, q, p, accept=decoding._accept):
        kept = torch.full_like(drafts[:, :1], drafts.size(1)) if fault == "accepts all" else accept(drafts, q, p)[0]
        return kept, torch.multinomial(p.take_along_dim(kept[..., None], dim=1)[:, 0], 1)

    monkeypatch.setattr(decoding, "_accept", broken)
    assert chi_squared((1.0, 0, 1.0)) > 3


def test_the_scripts_draft_and_give_the_same_text(trained_ultron, capsys):
    def sampled(*flags):
        sample.main([f"--model={trained_ultron}", "--temperature=0", "--max_new_tokens=24", *flags])
        return capsys.readouterr()

    Path("prompts.txt").write_text("the loop\nit\ncafé state and\n", "utf-8")
    for flags in (["--prompt=the", "--until=again"], ["--prompts=prompts.txt"]):
        plain, drafted = sampled(*flags), sampled(*flags, "--draft_loops=1", "--draft_tokens=3")
        assert drafted.out == plain.out and "drafts accepted" in drafted.err and "drafts" not in plain.err
    model, tokenizer = looplab.load(trained_ultron, "cpu")
    assert looplab.generate(model, tokenizer, "it", 24, draft_loops=2) == looplab.generate(model, tokenizer, "it", 24)


@pytest.mark.slow
def test_eval_drafts_its_answers(trained_ultron, capsys):
    rows = write_jsonl("rows.jsonl", [{"prompt": "it " * n, "answer": "halts"} for n in (1, 2)])
    flags = [f"--data={rows}", "--generate", "--max_new_tokens=12", "--seq_len=64"]
    plain = scores(trained_ultron, *flags, "--out=plain.jsonl")
    assert scores(trained_ultron, *flags, "--out=drafted.jsonl", "--draft_loops=1") == plain
    assert Path("drafted.jsonl").read_text() == Path("plain.jsonl").read_text()
    assert "drafts accepted" in capsys.readouterr().err
    assert "cache_bytes" in scores(trained_ultron, *flags, "--kv_slots=1")[0]


@pytest.mark.parametrize("name", first_is_quick(["ultron", "halting", "local", "latent", "damped"]))
@torch.no_grad()
def test_a_shared_slot_shows_later_tokens_the_last_loop_that_wrote_to_it(name):
    model, shared, tokens = tiny(name).eval(), tiny(name, kv_slots=2).eval(), ids(2, 7)
    whole, small = KVCache(), KVCache()
    for token in tokens.split(1, dim=1):
        assert_close(shared.logits(token, 5, small)[0], model.logits(token, 5, whole)[0])
        for (block, t), layer in whole.layers.items():  # by hand: loops 0 and 2 get 4's keys, and loop 1 gets 3's
            last = whole.layers.get((block, 4 - t % 2), layer)
            for buffer, written in zip(layer.buffers, last.buffers, strict=True):
                buffer[:, :, layer.end - 1] = written[:, :, last.end - 1]
    assert {t for _, t in small.layers} == {0, 1} and {t for _, t in whole.layers} == set(range(5))
    assert not torch.allclose(
        shared.logits(tokens[:, :1], 5, small)[0], model(torch.cat([tokens, tokens[:, :1]], 1), 5)[:, -1:]
    )


def test_prompts_of_unequal_length_share_their_slots_as_each_does_alone():
    model, options = tiny("local", kv_slots=1).eval(), {"temperature": 0, "context": 11}
    alone = [decode(model, [prompt], 6, **options)[0] for prompt in PROMPTS[:3]]
    assert decode(model, PROMPTS[:3], 6, **options) == alone


def test_eval_prices_a_shared_cache(trained_ultron):
    flags = ["--act_threshold=0", "--n_loops=3"]
    [plain] = scores(trained_ultron, *flags)
    cached, enough, one = (
        scores(trained_ultron, *flags, flag)[0] for flag in ("--cached", "--kv_slots=3", "--kv_slots=1")
    )
    a_slot = 2 * 32 * 4  # keys and values, of 32 channels in float32
    assert [line.pop("cache_bytes") for line in (cached, enough, one)] == [5 * a_slot, 5 * a_slot, 3 * a_slot]
    assert cached == enough == pytest.approx(plain, abs=1e-5) and abs(one["loss"] - plain["loss"]) > 1e-5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--draft_loops=3"], "draft_loops=3 must be at least 1, and below n_loops=3"),
        (["--draft_loops=-1"], "must be at least 1"),
        (["--draft_loops=1", "--draft_tokens=0"], "draft_tokens=0 must be at least 1"),
        (["--draft_tokens=2"], "has no effect with draft_loops=0"),
        (["--draft_loops=1", "--kv_slots=2"], "draft_loops can't be used with kv_slots"),
        (["--kv_slots=-1"], "kv_slots=-1 must be at least 0"),
    ],
)
def test_bad_options_are_refused_with_the_reason(flags, message, trained_ultron):
    with pytest.raises(UserError, match=message):
        sample.main([f"--model={trained_ultron}", *flags])


def test_each_is_refused_where_it_cannot_apply(trained_ultron, corpus):
    with pytest.raises(ValueError, match="draft_loops needs a model that runs the shared loop"):
        decode(tiny("transformer"), [[1]], 4, drafting=Drafting(1))
    for name, reason in (("transformer", "shared loop"), ("looped", "which every later pass reads")):
        with pytest.raises(ValueError, match=reason):
            tiny(name, kv_slots=1)
    with pytest.raises(UserError, match="kv_slots has no effect on training"):
        pretrain(corpus, ULTRON, "--kv_slots=1")
    for flag in ("--trace", "--cached=False", "--tasks=any"):
        with pytest.raises(UserError, match="kv_slots has no effect"):
            scores(trained_ultron, "--kv_slots=1", flag)
    with pytest.raises(UserError, match="draft_loops has no effect with generate=False"):
        scores(trained_ultron, "--draft_loops=1")


@pytest.mark.slow
def test_a_task_is_scored_through_the_cache_but_has_nothing_to_draft(few_validation_problems):
    train.main([*TASK, "--out_dir=run"])
    flags = ["--difficulty=2,3", "--n_loops=3", "--limit=32"]
    for cached, plain in zip(scores("run", *flags, "--cached"), scores("run", *flags), strict=True):
        assert cached.pop("cache_bytes") and cached == pytest.approx(plain, abs=1e-4)
    assert json.loads(Path("run/config.json").read_text())["kv_slots"] == 0
    train.main(["run/config.json"])  # which names the option, and must still be taken
    with pytest.raises(UserError, match="--draft_loops has no effect with a task"):
        sample.main(["--model=run", "--draft_loops=1"])
