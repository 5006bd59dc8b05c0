import io
import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    TRANSFORMER,
    ULTRON_MOE,
    assert_close,
    batch_of,
    chat_rows,
    fine_tune,
    gradients,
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
from published import publish, reload

import export
import sample
from extras.lora import LoRA, add_lora, find_targets
from extras.nf4 import NF4Linear
from loading.models import open_model
from support.errors import UserError
from support.hardware import World
from support.placing import place

TOKENS = ids(2, 20, vocab=300)
CPU = World(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "auto"),
        ("qwen2", "all-linear"),
        ("gpt2", "auto"),
        ("gpt2", "attn.c_proj"),
        ("deepseek_v3", "auto"),
        ("deepseek_v2_lite", "auto"),
    ],
)
@pytest.mark.slow
def test_peft_and_the_merged_export_give_our_logits(family, targets):
    import peft

    base = publish(family)
    run = fine_tune(f"--lora_targets={targets}")
    with torch.no_grad():
        before, ours = base(TOKENS).logits, logits_of(run, TOKENS)
        adapted = peft.PeftModel.from_pretrained(base, run / "adapter")
        export.main([f"--model={run}", "--out_dir=merged"])
        assert (ours - before).abs().max() > 0.01
        for theirs in (adapted(TOKENS).logits, reload("merged")(TOKENS).logits, logits_of(run / "adapter", TOKENS)):
            assert (theirs - ours).abs().max() < 1e-4
    assert sum("lora_" in name for name, _ in adapted.named_parameters()) == len(weights(run))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.slow
def test_gradients_equal_pefts(family):
    import peft

    theirs = peft.get_peft_model(
        publish(family), peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
    )
    stored, their_params = open_model("base"), dict(theirs.eval().named_parameters())
    model = stored.skeleton()
    add_lora(model, LoRA(4, 12, 0.0, find_targets(model, ("all-linear",))))
    place(model, stored.weights(), CPU)
    twin = {
        name: their_params[f"base_model.model.{model.hf_name(name)}".replace(".weight", ".default.weight")]
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    model.load_state_dict(twin, strict=False)
    (theirs(TOKENS, labels=TOKENS).loss * 38).backward()
    assert_close(gradients(model, batch_of(TOKENS))[1], {name: p.grad for name, p in twin.items()}, 1e-3)


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({}, None),
        ({"use_rslora": True, "layers_to_transform": [1]}, None),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
    ],
)
@torch.no_grad()
@pytest.mark.slow
def test_an_adapter_made_by_peft_loads_or_is_refused_by_name(options, refused):
    import peft

    publish("qwen3")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=True, **options)
    theirs = peft.get_peft_model(reload("base"), config)
    for name, p in theirs.named_parameters():
        if "lora_B" in name:
            p.normal_(std=0.1)
    theirs.save_pretrained("adapter")
    if refused:
        with pytest.raises(UserError, match=refused):
            logits_of("adapter", TOKENS)
    else:
        assert_close(logits_of("adapter", TOKENS), theirs(TOKENS).logits)


def quantized(weight):
    layer = NF4Linear(weight.size(1), weight.size(0), bias=False, device="meta")
    layer.quantize(weight)
    return layer


@pytest.mark.slow
def test_nf4_agrees_with_bitsandbytes():
    import bitsandbytes.functional as bnb

    torch.manual_seed(0)
    weight = torch.randn(192, 512) * torch.rand(192, 1)
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    layer, theirs = quantized(weight), bnb.dequantize_4bit(codes, state)
    assert torch.equal(layer.codes.flatten(), codes.flatten())
    assert_close(layer.scale_levels, state.state2.code, 1e-7)
    # Their CPU kernel finds a scale's code through a table, and so now and then takes the nearest one's neighbour.
    assert (layer.scale_codes.flatten().int() - state.absmax.int()).abs().max() <= 1
    same = layer.scale_codes.flatten() == state.absmax
    assert same.float().mean() > 0.97
    assert_close(layer.dequantize().view(-1, 64)[same], theirs.view(-1, 64)[same], 1e-5)


def test_nf4_is_small_and_keeps_no_weights_for_the_backward_pass():
    layer, x, saved = quantized(torch.randn(1536, 576)), torch.randn(3, 576, requires_grad=True), []
    assert 8 * sum(t.nbytes for t in vars(layer).values() if torch.is_tensor(t)) / (1536 * 576) < 4.2
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x).sum().backward()
    assert not saved and not list(layer.parameters())
    assert_close(x.grad, layer.dequantize().sum(0).expand(3, -1), 1e-3)
    assert quantized(torch.zeros(3, 7)).dequantize().equal(torch.zeros(3, 7))


@pytest.mark.slow
def test_a_4_bit_run_merges_into_the_dequantised_base():
    publish("qwen2")
    run, exact = fine_tune("--use_4bit=True"), fine_tune(out="exact")
    assert 1e-4 < abs(summary(run)["base_val_loss"] - summary(exact)["base_val_loss"]) < 0.3
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-4)
    export.main([f"--model={run / 'adapter'}", "--out_dir=merged"])
    assert_close(logits_of("merged", TOKENS), logits_of(run, TOKENS))


@pytest.mark.parametrize(
    "flags", [["--packing=False", "--micro_batch=3"], ["--seq_len=40"], ["--gradient_checkpointing=True"]]
)
@pytest.mark.slow
def test_packing_changes_nothing(flags):
    publish("llama")
    runs = fine_tune("--lora_dropout=0"), fine_tune("--lora_dropout=0", *flags, out="other")
    for key in ("loss", "grad_norm", "tokens"):
        assert losses(runs[1], key) == pytest.approx(losses(runs[0], key), abs=1e-4)


def test_the_best_adapter_is_kept_and_tested():
    publish("llama")
    unlike = write_jsonl("val.jsonl", [{"prompt": "say 99", "answer": "QZ#@" * 5}])  # so that training does it harm
    flags = ["--lr=0.05", "--max_steps=12", "--eval_interval=1", "--keep_last=1", "--dtype=bfloat16"]
    run = fine_tune(*flags, f"--val_data={unlike}")
    result, curve = summary(run), losses(run, "val_loss")
    assert result["best_step"] == 1 + curve.index(min(curve)) < 12 and result["val_loss"] == min(curve)
    assert scores(run)[0]["loss"] == pytest.approx(min(curve), abs=0.05)
    assert result["base_test_loss"] != result["test_loss"] and {"test_perplexity", "test_accuracy"} < set(result)
    assert {tensor.dtype for tensor in weights(run).values()} == {torch.float32}


@pytest.mark.slow
def test_an_ultron_run_learns_to_answer_and_stop(corpus, capsys, monkeypatch):
    pretrain(
        corpus,
        ULTRON_MOE,
        "--seq_len=64",
        "--tie_embeddings=False",
        "--n_loops=2",
        "--max_steps=30",
        "--lr=1e-2",
        out="base",
    )
    run = fine_tune("--lora_targets=all-linear", "--max_steps=100", "--lr=1e-2", "--lora_dropout=0")
    assert summary(run)["test_loss"] < summary(run)["base_test_loss"] - 1
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-4)
    capsys.readouterr()
    sample.main([f"--model={run}", "--chat", "--prompt=say 7", "--temperature=0"])
    assert capsys.readouterr().out == " it halts\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("say 7\n\nsay 8\n"))
    sample.main([f"--model={run}", "--chat", "--temperature=0", "--max_new_tokens=12"])
    assert capsys.readouterr().err.count("tokens/s") == 2


def test_a_base_model_ends_turns_with_its_own_eos():
    publish("qwen2")
    for name, change in {
        "tokenizer_config": {"eos_token": "<|endoftext|>"},
        "generation_config": {"eos_token_id": 0},
    }.items():
        path = Path(f"base/{name}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    export.main([f"--model={fine_tune()}", "--out_dir=merged"])
    text = transformers.AutoTokenizer.from_pretrained("merged").apply_chat_template(
        chat_rows(1)[0]["messages"], tokenize=False
    )
    assert text.endswith("it halts<|endoftext|>\n") and reload("merged").generation_config.eos_token_id == [0]


def test_a_fine_tune_finds_a_base_that_moved_with_it_and_refuses_one_that_changed():
    publish("llama")
    expected = logits_of(fine_tune(), TOKENS)
    Path("moved").mkdir()
    for name in ("base", "tuned"):
        Path(name).rename(f"moved/{name}")
    assert torch.equal(logits_of("moved/tuned", TOKENS), expected)
    publish("llama3", "moved/base")
    with pytest.raises(UserError, match="gone or has changed"):
        logits_of("moved/tuned", TOKENS)


@pytest.mark.parametrize("name", ["sft_lora", "sft_qwen", "sft_smollm"])
def test_each_fine_tuning_config_takes_a_step(name):
    publish("qwen2")
    assert summary(fine_tune("--seq_len=64", "--max_steps=1", config=[f"config/{name}.py"]))["steps"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--lora_targets=gate"], "no linear layer.*gate_proj"), (["--use_4bit=1", "--parallel=fsdp"], "use_4bit")],
)
def test_bad_settings_are_refused(flags, message):
    publish("llama")
    with pytest.raises(UserError, match=message):
        fine_tune(*flags)


@pytest.mark.slow
def test_extending_a_base_run_leaves_its_fine_tunes_whole(corpus):
    settings = [*TRANSFORMER, "--seq_len=64", "--keep_last=1"]
    pretrain(corpus, settings, out="base")
    expected = logits_of(fine_tune(), TOKENS % 256)
    pretrain(corpus, settings, "--max_steps=9", out="base")
    assert torch.equal(logits_of("tuned", TOKENS % 256), expected) and len(losses(fine_tune("--max_steps=5"))) == 5


def test_adapters_get_gradient_through_both_passes_whatever_the_base_trained():
    results = []
    for trainable in (("gates",), ("gates", "norms")):
        model = tiny("looped", trainable=trainable)
        add_lora(model, LoRA(2, 2, 0.0, find_targets(model, ("auto",))))
        results.append(gradients(model, batch_of(ids(2, 9))))
    assert_close(*results)


@pytest.mark.slow
def test_compiled_nf4_keeps_no_weights_either():
    layer, x, saved = quantized(torch.randn(512, 256)), torch.randn(3, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        out = torch.compile(layer, backend="aot_eager_decomp_partition")(x)
    assert max(saved) == layer.codes.nbytes
    assert_close(out, layer(x))
