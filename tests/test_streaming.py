"""Text that comes token by token reads as the tokenizer decodes all the ids together."""

import functools
import math
from itertools import chain

import pytest
import tokenizers
import torch
from helpers import saying, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from published import byte_level_tokenizer
from tokenizers import decoders

import looplab
from extras.hf.tokenizer import PretrainedTokenizer
from loading.tokenizers import load_tokenizer
from support.data.char_tokenizer import char_tokenizer
from support.generate import Decoding, Stream, complete_all

WORDS = ["▁", "▁a", "b", "▁b", "c", "▁猫", "▁▁"]
TEXTS = ["猫猫猫", "😀", " b c", "é", "a", " ", "\n"]


def from_backend(backend):
    return PretrainedTokenizer({"tokenizer.json": backend.to_str().encode()})


def sentencepiece(decoder):
    vocab = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS, "a", "猫猫"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(vocab)}, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = decoder
    backend.add_special_tokens(vocab[:3])
    return from_backend(backend)


@functools.cache
def tokenizer_of(kind):
    llama2 = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return {
        "llama2": lambda: sentencepiece(decoders.Sequence(llama2)),
        "gemma": lambda: sentencepiece(decoders.Sequence(llama2[:3])),
        "metaspace": lambda: sentencepiece(decoders.Metaspace()),
        "byte_level": lambda: from_backend(byte_level_tokenizer().backend_tokenizer),
        "bytes": lambda: load_tokenizer("bytes"),
        "char": lambda: char_tokenizer("".join(sorted(set("".join(TEXTS))))),
    }[kind]()


@pytest.mark.parametrize("kind", ["llama2", "gemma", "metaspace", "byte_level", "bytes", "char"])
@given(st.data())
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
def test_streamed_text_equals_decoding_at_once(kind, data):
    tokenizer = tokenizer_of(kind)
    text = st.sampled_from(TEXTS).map(lambda text: tokenizer.encode(text).tolist())
    last = tokenizer.vocab_size - 1
    any_id = (st.integers(0, last) | st.integers(max(last - 9, 0), last)).map(lambda i: [i])
    prompt, ids = ([*chain(*data.draw(st.lists(part, max_size=8)))] for part in (text, text | any_id))
    stream = Stream(tokenizer, prompt, [])
    streamed = "".join(stream.add(token) for token in [*ids, None])
    assert streamed == tokenizer.decode(prompt + ids)[len(tokenizer.decode(prompt)) :]


def test_an_emoji_after_a_prompt_of_fallback_bytes():
    tokenizer = tokenizer_of("llama2")
    stream = Stream(tokenizer, tokenizer.encode("猫猫猫").tolist(), [])
    assert "".join(map(stream.add, [*tokenizer.encode("😀 b c").tolist(), None])) == "😀 b c"


def test_a_completion_keeps_its_first_space(monkeypatch):
    tokenizer = tokenizer_of("llama2")
    monkeypatch.setattr("support.generate.generate", saying(tokenizer.encode(" b c").tolist()))
    [completion] = complete_all(tiny("transformer", vocab_size=300), tokenizer, [tokenizer.prompt("a")], Decoding(4), 1)
    assert completion.text == " b c"


@pytest.mark.parametrize(("temperature", "top_p"), [(1e-50, 1), (5e-324, 0.9), (1, 1e-50)])
def test_a_tiny_temperature_or_top_p_is_greedy(temperature, top_p):
    logits = torch.tensor([[0.0, 2.0, 1.9, -math.inf]]).expand(50, 4)
    assert Decoding(1, temperature, 0, top_p).choose(logits).tolist() == [1] * 50


@pytest.mark.parametrize("temperature", [math.nan, math.inf])
def test_a_temperature_that_is_no_number_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature"):
        looplab.generate(tiny("transformer"), tokenizer_of("char"), "a", temperature=temperature)
