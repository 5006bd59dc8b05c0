"""Exports as someone has them who has transformers and no looplab. test_export.py runs this in a process of its own.

The working folder has the exports, and expected.json with what looplab computed for them.
"""

import copy
import functools
import itertools
import json
import os
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, DynamicCache, GenerationConfig

EXPECTED = json.loads(Path("expected.json").read_text())
TOKENS = torch.tensor(EXPECTED["tokens"])
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
CACHE = "past_key_values" if transformers.__version__.startswith("4.") else "cache"
each_kind = pytest.mark.parametrize("name", ["experts", "damped", "looped"])


def load(folder, auto=AutoModelForCausalLM, **options):
    model, report = auto.from_pretrained(folder, trust_remote_code=True, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@functools.cache
def frozen(name):
    return load(name).requires_grad_(False)


def close(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected), atol=2e-4, rtol=1e-4)


def left_padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(width) >= torch.tensor([[width - len(row)] for row in rows])).long(),
    }


def continued(model, rows, n=6, **options):
    return model.generate(**left_padded(rows), max_new_tokens=n, **GREEDY | options)[:, -n:].tolist()


def reading(model):
    """The shape of every batch of tokens that the model reads from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, out: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_losses_and_greedy_text_are_looplabs_at_two_depths(name):
    first, second = EXPECTED["models"][name]
    model, rows = load(name, n_loops=first["n_loops"]), TOKENS.tolist()
    for expected, depth in ((first, {}), (second, {"n_loops": second["n_loops"]})):
        assert model(TOKENS, labels=TOKENS, **depth).loss.item() == pytest.approx(expected["loss"], abs=1e-5)
        assert continued(model, rows, **depth) == expected["greedy"]
        assert continued(model, [rows[0], rows[1][3:]], **depth) == expected["padded"]
    assert not {"looplab", "model", "support"} & set(sys.modules)


@each_kind
def test_generate_reads_each_token_once_and_a_padded_batch_in_one_pass(name):
    model = load(name)
    rows = [torch.randint(256, (n % 13 + 1,), generator=torch.Generator().manual_seed(n)).tolist() for n in range(32)]
    assert continued(model, rows, 3) == [continued(model, [row], 3)[0] for row in rows]
    shapes = reading(model)
    continued(model, rows, 3)
    continued(model, [[5] * 20], 256)
    assert shapes == [(32, 13), (32, 1), (32, 1), (1, 20), *[(1, 1)] * 255]


@each_kind
def test_other_ways_to_generate_give_what_they_do_without_a_cache(name):
    model, rows = frozen(name), [TOKENS[0].tolist(), TOKENS[1, 3:].tolist()]
    assert continued(model, rows, num_beams=3) == continued(model, rows, num_beams=3, use_cache=False)
    repetitive, plain = [[7, 8, 9] * 3], continued(model, [[7, 8, 9] * 3], use_cache=False)
    assert continued(model, repetitive, prompt_lookup_num_tokens=3, eos_token_id=999) == plain
    embeddings = model.get_input_embeddings()(torch.tensor(repetitive))
    assert model.generate(inputs_embeds=embeddings, max_new_tokens=6, **GREEDY).tolist() == plain
    prefix = getattr(model(torch.tensor(repetitive)[:, :4]), CACHE)
    assert [continued(model, repetitive, **{CACHE: copy.deepcopy(prefix)}) for _ in range(2)] == [plain, plain]


def test_the_depth_comes_from_the_argument_or_else_from_a_generation_config():
    model, rows = load("damped"), TOKENS.tolist()
    at = {n_loops: continued(model, rows, n_loops=n_loops) for n_loops in (1, 2, 5)}
    assert at[1] != at[2] != at[5] != at[1] and continued(model, rows) == at[2]
    assert continued(model, rows, generation_config=GenerationConfig(n_loops=5)) == at[5]
    model.generation_config.n_loops = 1
    assert continued(model, rows) == at[1] and continued(model, rows, n_loops=5) == at[5]


@st.composite
def calls(draw):
    """Sequences under any mask, of which some may be packed, and read in chunks of any length."""
    B, T = draw(st.integers(1, 3)), draw(st.integers(1, 10))
    flags = st.lists(st.lists(st.booleans(), min_size=T, max_size=T), min_size=B, max_size=B).map(torch.tensor)
    real = draw(st.one_of(st.just(torch.ones(B, T, dtype=torch.bool)), flags))
    positions = draw(st.sampled_from([None, "counted", "columns", "packed", "shuffled"]))
    restarts = draw(flags) & real if positions == "packed" else torch.zeros_like(real)
    cache = draw(st.sampled_from(["off", "by default", "asked for", "empty"]))
    cuts = [] if cache == "off" else sorted(draw(st.sets(st.integers(1, T), max_size=3)) - {T})
    return real, restarts, positions, cache, [0, *cuts, T], draw(st.booleans())


def position_ids(kind, real, restarts):
    counted = (real.cumsum(1) - 1).clamp(min=0)
    if kind == "packed":
        return counted - (counted * restarts).cummax(1).values
    columns = torch.arange(real.size(1))[None]
    return {None: None, "counted": counted, "columns": columns, "shuffled": columns.flip(1) + 1}[kind]


@pytest.mark.parametrize("name", ["experts", "damped", "looped", "local"])
@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(call=calls())
def test_any_way_of_calling_gives_the_logits_of_the_plain_call_or_raises(name, call):
    (real, restarts, kind, cache, cuts, as_embeddings), model = call, frozen(name)
    tokens = torch.randint(256, real.shape, generator=torch.Generator().manual_seed(0))
    positions, parts = position_ids(kind, real, restarts), []
    options = {"off": {"use_cache": False}, "asked for": {"use_cache": True}, "empty": {CACHE: DynamicCache()}}.get(
        cache, {}
    )
    try:
        for start, stop in itertools.pairwise(cuts):
            ids = tokens[:, start:stop]
            inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if as_embeddings else {"input_ids": ids}
            inputs["position_ids"] = None if positions is None else positions[:, start:stop]
            out = model(**inputs, attention_mask=real[:, :stop].long(), **options)
            options = options if cache in ("off", "empty") else {CACHE: getattr(out, CACHE)}  # an empty one is filled
            parts.append(out.logits)
    except ValueError:
        assert kind == "shuffled" or (kind == "packed" and (cache in ("asked for", "empty") or len(cuts) > 2))
        return
    logits = torch.cat(parts, dim=1)
    for row, examples in enumerate(restarts.cumsum(1)):
        for example in examples[real[row]].unique():
            where = real[row] & (examples == example)
            close(logits[row, where], model(tokens[row, where][None], use_cache=False).logits[0])


def test_what_cannot_be_honoured_raises():
    model, cache = load("experts"), DynamicCache()
    model(TOKENS, **{CACHE: cache})
    foreign = DynamicCache()
    foreign.update(torch.zeros(2, 2, 3, 8), torch.zeros(2, 2, 3, 8), 0)
    refused = {
        "output_attentions is not": {"output_attentions": True},
        "n_loop is not": {"n_loop": 3},
        "attention_mask must be a tensor of the shape": {"attention_mask": torch.ones(2, 1, 9, 9)},
        "only 0 and 1": {"attention_mask": torch.full((2, 9), 2)},
        "token_type_ids other than 0": {"token_type_ids": torch.ones_like(TOKENS)},
        "cache_position must go on": {"cache_position": torch.arange(9) + 1},
        "at another n_loops": {CACHE: cache, "n_loops": 2},
        "can't change for the positions": {CACHE: cache, "attention_mask": (torch.arange(18) > 0).expand(2, -1)},
        "cu_seq_lens_q must mark": {"cu_seq_lens_q": torch.tensor([0, 4, 18])},
        "filled by another model": {CACHE: foreign},
    }
    for message, arguments in refused.items():
        with pytest.raises(ValueError, match=message):
            model(TOKENS, **arguments)
    with pytest.raises(IndexError):
        model(TOKENS + 256, **{CACHE: cache})
    with pytest.raises(ValueError, match="or by a call that failed"):
        model(TOKENS, **{CACHE: cache})
    with pytest.raises(ValueError, match="must be a DynamicCache"):
        model(TOKENS, **{CACHE: transformers.StaticCache(config=model.config, max_cache_len=20)})
    for message, options in {
        "no option act_treshold": {"act_treshold": 0},
        "would change the tensor": {"n_experts": 5},
    }.items():
        with pytest.raises(ValueError, match=message):
            load("experts", **options)
    model.config.act_threshold = 0.5
    with pytest.raises(ValueError, match="act_threshold can't be changed once the model is built"):
        model(TOKENS)


@each_kind
def test_the_base_model_gives_what_the_head_reads_and_a_state_for_each_loop(name):
    model, base = frozen(name), load(name, AutoModel, attn_implementation="sdpa")
    out, plain = base(TOKENS, output_hidden_states=True), model(TOKENS).logits
    close(model.get_output_embeddings()(out.last_hidden_state), plain)
    close(model.base_model(TOKENS).last_hidden_state, out.last_hidden_state)
    embeddings, *loops, last = out.hidden_states
    close(embeddings, model.get_input_embeddings()(TOKENS))
    close(torch.stack(loops), model.model.trace(TOKENS).states)
    close(last, out.last_hidden_state)
    close(model(TOKENS, logits_to_keep=torch.tensor([4, 1])).logits, plain[:, [4, 1]])
    close(copy.deepcopy(model)(TOKENS, logits_to_keep=2).logits, plain[:, -2:])


@each_kind
def test_gradient_checkpointing_recomputes_the_blocks_and_changes_no_gradient(name):
    model, results = load(name).train().requires_grad_(), []
    calls = []
    model.model.blocks()[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        model.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        results.append((len(calls), torch.cat([p.grad.flatten() for p in model.parameters()])))
        model.gradient_checkpointing_enable()
    assert results[1][0] == 3 * results[0][0]
    close(results[1][1], results[0][1])


def test_a_model_with_its_own_logits_and_attention_still_generates_in_batches():
    model, rows = load("odd"), [TOKENS[0].tolist(), TOKENS[1, 3:].tolist()]
    assert continued(model, rows) == [continued(model, [row])[0] for row in rows]
    with pytest.raises(ValueError, match="computes its own logits"):
        model.base_model(TOKENS)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("experts", {"act_threshold": 0.5}),
        ("halting", {"act_threshold": 0}),
        ("looped", {"n_loops": 1}),
        ("injected", {}),
    ],
)
def test_it_is_saved_with_its_options_and_with_more_tokens(name, options):
    """test_export.py then opens the saved folders in looplab."""
    model = load(name, **options)
    assert torch.equal(model(TOKENS).logits, load(name)(TOKENS).logits) == (not options)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=True, **options)
    assert torch.equal(model(TOKENS).logits, load(name, config=config)(TOKENS).logits)
    model.resize_token_embeddings(260, mean_resizing=False)
    model.save_pretrained(f"saved_{name}")
    AutoTokenizer.from_pretrained(name, trust_remote_code=True).save_pretrained(f"saved_{name}")
    logits = load(f"saved_{name}")(TOKENS).logits
    assert logits.size(-1) == 260 and torch.equal(logits, model(TOKENS).logits)
    torch.save(logits.detach(), f"saved_{name}.pt")


def trained(trainer, name, rows, options=None, **more):
    """The logs of two steps, in which the weights must have moved."""
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves an earlier trainer's there
    config = getattr(trl, f"{trainer}Config")(
        "out", max_steps=2, logging_steps=1, use_cpu=True, report_to=[], **options or {}
    )
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    config.model_init_kwargs = {"trust_remote_code": True}
    job = getattr(trl, f"{trainer}Trainer")(
        name, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer, **more
    )
    before = torch.cat([p.detach().flatten() for p in job.model.parameters()])
    job.train()
    after = torch.cat([p.detach().flatten() for p in job.model.parameters()])
    assert after.isfinite().all() and not torch.equal(after, before)
    return job.state.log_history


@each_kind
def test_trls_trainers_take_steps_with_their_defaults(name):
    rows, loss = EXPECTED["rows"], EXPECTED["first_loss"][name]
    assert trained("SFT", name, rows)[0]["loss"] == pytest.approx(loss, abs=0.05)  # it defaults to bfloat16
    assert trained("SFT", name, rows, {"bf16": False})[0]["loss"] == pytest.approx(loss, abs=1e-4)
    pairs = [{"prompt": "it " * n, "chosen": "halts", "rejected": "runs again"} for n in range(1, 9)]
    assert trained("DPO", name, pairs)[0]["loss"] == pytest.approx(0.693, abs=0.01)  # ln 2

    def variety(completions, **_):
        return [float(len(set(text))) for text in completions]

    prompts = [{"prompt": "it " * n} for n in (1, 2)]
    assert trained("GRPO", name, prompts, {"max_completion_length": 8}, reward_funcs=variety)[0]["reward_std"] > 0


def test_trl_packs_examples_and_the_trainer_evaluates():
    logs = trained("SFT", "experts", EXPECTED["rows"], {"bf16": False, "packing": True})
    assert logs[0]["loss"] == pytest.approx(EXPECTED["first_loss"]["experts"], abs=1e-4)
    rows = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in TOKENS.tolist()]
    settings = transformers.TrainingArguments("out", use_cpu=True, report_to=[])
    scores = transformers.Trainer(load("experts"), settings).evaluate(rows)
    assert scores["eval_loss"] == pytest.approx(frozen("experts")(TOKENS, labels=TOKENS).loss.item(), abs=1e-5)


def test_trl_trains_a_lora_adapter():
    lora = peft.LoraConfig(
        target_modules="all-linear", modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM"
    )
    logs = trained("SFT", "experts", EXPECTED["rows"], {"bf16": False}, peft_config=lora)
    assert logs[0]["loss"] == pytest.approx(EXPECTED["first_loss"]["experts"], abs=1e-4)


# A looped model beside the same weights unrolled as a stock model. Their first update differs, and nothing before it


def pair():
    looped, stock = load("repeated"), load("stock")
    assert (type(looped).__name__, type(stock).__name__) == ("LooplabForCausalLM", "Qwen3ForCausalLM")
    return looped, stock


def unshifted_mean(outputs, labels, num_items_in_batch=None):
    return outputs.logits[labels >= 0].logsumexp(-1).mean()


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"label_smoothing_factor": 1e-4}, {}),
        ({"label_smoothing_factor": 0.2, "gradient_accumulation_steps": 2}, {}),
        ({"label_smoothing_factor": 0.2}, {"lora": True}),
        ({"gradient_accumulation_steps": 2, "gradient_checkpointing": True}, {}),
        ({"neftune_noise_alpha": 5}, {}),
        ({"eval_accumulation_steps": 1, "include_num_input_tokens_seen": True, "weight_decay": 0.1}, {}),
        ({}, {"compute_loss_func": unshifted_mean}),
    ],
    ids=str,
)
def test_trainer_gives_the_stock_models_losses_and_predictions(options, more):
    tokens = [[7 * n % 256 + 1 for n in range(length)] for length in (9, 4, 7, 6)]
    rows, results = [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in tokens], []
    collator = transformers.DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained("stock", pad_token="a"))
    for model in pair():
        if more.get("lora"):
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        settings = transformers.TrainingArguments(
            "out", max_steps=1, per_device_train_batch_size=2, use_cpu=True, report_to=[], **options
        )
        trainer = transformers.Trainer(model, settings, collator, rows, compute_loss_func=more.get("compute_loss_func"))
        predicted = trainer.predict(rows)
        logits = torch.tensor(predicted.predictions[predicted.label_ids >= 0])
        results.append([predicted.metrics["test_loss"], trainer.train().training_loss, *logits.flatten().tolist()])
    close(torch.tensor(results[0]), results[1])


@pytest.mark.parametrize(
    ("trainer", "options"),
    [
        ("SFT", {}),
        ("SFT", {"loss_type": "dft"}),
        ("SFT", {"loss_type": "nll", "label_smoothing_factor": 0.1}),
        ("SFT", {"completion_only_loss": False, "pad_to_multiple_of": 8, "per_device_train_batch_size": 3}),
        ("SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 16}),
        ("DPO", {}),
        ("DPO", {"loss_type": "ipo", "precompute_ref_log_probs": True}),
    ],
    ids=str,
)
def test_trl_logs_the_stock_models_first_step(trainer, options):
    pairs = [{"prompt": "it " * n, "chosen": "halts", "rejected": "runs again"} for n in range(1, 9)]
    rows = pairs if trainer == "DPO" else EXPECTED["rows"]
    looped, stock = (trained(trainer, name, rows, options | {"bf16": False})[0] for name in ("repeated", "stock"))
    compared = stock.keys() & {"loss", "entropy", "mean_token_accuracy", "num_tokens", "logps/chosen", "logps/rejected"}
    assert {key: looped[key] for key in compared} == pytest.approx({key: stock[key] for key in compared}, abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"do_sample": True, "min_p": 0.1, "num_beams": 2},
        {"num_beams": 3, "length_penalty": 2.0, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]]},
        {"eos_token_id": list(range(0, 256, 3)), "min_new_tokens": 2},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 4},
        {"use_cache": False},
        {"cache_implementation": "dynamic"},
    ],
    ids=str,
)
def test_generate_gives_the_stock_models_tokens_and_scores(options):
    inputs, results = left_padded([TOKENS[0].tolist(), TOKENS[1, 3:].tolist()]), []
    for model in pair():
        torch.manual_seed(0)
        returned = {"return_dict_in_generate": True, "output_logits": True}
        results.append(model.generate(**inputs, max_new_tokens=6, **GREEDY | returned | options))
    assert torch.equal(results[0].sequences, results[1].sequences)
    close(*(torch.stack(each.logits)[:2] for each in results))


def test_a_board_models_labels_are_not_shifted_and_its_blanks_may_be_zeros():
    """test_export.py then scores the saved folder in looplab."""
    questions, answers = map(list, zip(*EXPECTED["boards"]["rows"], strict=True))
    for name in "boards", "saved_boards":
        model, tokenizer = load(name), AutoTokenizer.from_pretrained(name, trust_remote_code=True)
        inputs, labels = (tokenizer(texts, return_tensors="pt").input_ids for texts in (questions, answers))
        assert model(inputs, labels=labels).loss.item() == pytest.approx(EXPECTED["boards"]["loss"], abs=1e-5)
        model.save_pretrained("saved_boards")
        tokenizer.save_pretrained("saved_boards")
    assert tokenizer(" \n".join(questions[0].replace("0", "."))).input_ids == inputs[0].tolist()
    with pytest.raises(Exception, match="a character that this model does not know"):
        tokenizer("x" + questions[0][1:])
    with pytest.raises(ValueError, match="does not generate"):
        model.generate(inputs)

    rows = [{"input_ids": row, "labels": wanted} for row, wanted in zip(inputs.tolist(), labels.tolist(), strict=True)]
    for smoothing in 0, 1e-5:
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1}
        settings = transformers.TrainingArguments(
            "out", use_cpu=True, report_to=[], label_smoothing_factor=smoothing, **options
        )
        loss = transformers.Trainer(load("boards"), settings, train_dataset=rows).train().training_loss
        assert loss == pytest.approx(EXPECTED["boards"]["loss"], abs=1e-3)
    with pytest.raises(ValueError, match="not with TRL"):
        trained("SFT", "boards", rows, {"bf16": False})
