"""Prompts of unequal length in one batch."""

import pytest
import torch
from helpers import MODELS, VOCAB, assert_close, decode, first_is_quick, ids, tiny
from published import publish

from loading.models import open_model
from support.attention import attend
from support.cache import KVCache
from support.cache_batching import join
from support.data.char_tokenizer import char_tokenizer
from support.generate import Decoding, complete_all
from support.hardware import World

PROMPTS = [ids(1, length, seed)[0].tolist() for seed, length in enumerate([5, 1, 9, 5, 14, 2])]


def model_of(name, **changes):
    if name in MODELS:
        return tiny(name, **changes).eval()
    publish(name)
    return open_model("base").load(World.detect("cpu"))


@pytest.mark.parametrize(
    "name", first_is_quick(["experts", *sorted({*MODELS} - {"experts"}), "gpt2", "mistral", "deepseek_v3"])
)
def test_a_batch_gives_the_answers_of_one_at_a_time(name):
    model, context = model_of(name), 11  # which some prompts overflow at once, some later and some never

    def is_finished(new):
        return len(new) > 2 and sum(new) % 7 == 0

    options = {"temperature": 0, "context": context, "is_finished": is_finished}
    alone = [decode(model, [prompt], 8, **options)[0] for prompt in PROMPTS]
    assert decode(model, PROMPTS, 8, **options) == alone
    assert len({len(row) for row in alone}) > 1


def prefilled(model, prompts):
    caches = [KVCache() for _ in prompts]
    for prompt, cache in zip(prompts, caches, strict=True):
        model.logits(torch.tensor([prompt]), cache=cache)
    return join(caches, [1] * len(prompts), torch.device("cpu"))


@pytest.mark.parametrize("name", [*MODELS, "gpt2"])
@pytest.mark.parametrize("prompts", [PROMPTS[:3], PROMPTS[:1]], ids=["unequal", "one"])
@torch.no_grad()
def test_several_tokens_are_read_against_a_cache_and_can_be_taken_back(name, prompts):
    model, new = model_of(name), ids(len(prompts), 5, seed=9)
    expected = torch.cat([model([*prompt, *more])[:, -5:] for prompt, more in zip(prompts, new.tolist(), strict=True)])
    cache = prefilled(model, prompts)
    guess = torch.cat([new[:, :2], ids(len(prompts), 2, seed=8)], dim=1)
    assert_close(model.logits(guess, cache=cache)[0][:, :2], expected[:, :2])
    cache.rewind(2)
    assert_close(model.logits(new[:, 2:], cache=cache)[0], expected[:, 2:])


@torch.no_grad()
def test_a_cache_refuses_to_go_back_past_what_it_holds():
    model, cache = tiny("windowed").eval(), KVCache()
    for token in ids(1, 30).split(1, dim=1):
        model.logits(token, cache=cache)
    for n, message in ((31, "it holds 30"), (20, "sliding window has moved on")):
        with pytest.raises(ValueError, match=message):
            cache.rewind(n)
    assert cache.length == 30


def test_finished_rows_leave_the_batch_and_no_padding_is_read():
    model, shapes = tiny("transformer").eval(), []
    model.layers[0].register_forward_hook(lambda _, inputs, out: shapes.append(tuple(inputs[0].shape[:2])))
    ends = iter([False, True, False, False, True, True])
    rows = decode(model, [[1, 2, 3], [4], [5, 6, 7]], 9, is_finished=lambda _: next(ends))
    assert shapes == [(2, 3), (1, 1), (2, 1), (1, 1)]
    assert list(map(len, rows)) == [3, 2, 1]


@torch.no_grad()
def test_completions_keep_their_order_and_say_how_they_ended():
    model, tokenizer = tiny("windowed").eval(), char_tokenizer("".join(chr(48 + i) for i in range(VOCAB)))
    whole = [tokenizer.decode(t for t, _ in decode(model, [p], 8, temperature=0)[0]) for p in PROMPTS]
    stop = whole[2][3:5]
    found = complete_all(model, tokenizer, PROMPTS, Decoding(8, until=[stop]), micro_batch=4)
    assert [each.text for each in found] == [text.partition(stop)[0] for text in whole]
    assert [each.cut_off for each in found] == [stop not in text for text in whole]


def test_an_attention_that_ignores_the_bounds_gets_one_prompt_at_a_time(monkeypatch, capsys):
    model, tokenizer = tiny("transformer").eval(), char_tokenizer("".join(chr(48 + i) for i in range(VOCAB)))
    expected = complete_all(model, tokenizer, PROMPTS, Decoding(8), micro_batch=6)
    assert "one prompt at a time" not in capsys.readouterr().err
    monkeypatch.setattr("model.attend", lambda q, k, v, window, bounds: attend(q, k, v, window))
    assert complete_all(model, tokenizer, PROMPTS, Decoding(8), micro_batch=6) == expected
    assert "one prompt at a time" in capsys.readouterr().err
