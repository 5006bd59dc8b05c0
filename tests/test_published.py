import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    TRANSFORMER,
    ULTRON,
    assert_close,
    first_is_quick,
    ids,
    logits_of,
    losses,
    pretrain,
    prose,
    scores,
    summary,
    weights,
)
from published import FAMILIES, publish, reload
from safetensors.torch import load_file, save_file

import export
import prepare_data
from loading.models import open_model
from model import KVCache
from support.errors import UserError
from support.hardware import World

TOKENS = ids(2, 40, vocab=300)
CONTINUE = [
    "--init_from=base",
    "--seq_len=32",
    "--batch_size=2",
    "--max_steps=3",
    "--log_interval=1",
    "--dtype=float32",
]


def edit_config(**changes):
    config = json.loads(Path("base/config.json").read_text()) | changes
    Path("base/config.json").write_text(json.dumps({key: value for key, value in config.items() if value != "absent"}))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_equal_transformers(family):
    expected, cache = publish(family)(TOKENS).logits, KVCache()
    model = open_model("base").load(World.detect("cpu"))
    cached = torch.cat([model.logits(part, cache=cache)[0] for part in TOKENS.split([7, 3] + [1] * 30, dim=1)], dim=1)
    assert (model.logits(TOKENS)[0] - expected).abs().max() < 1e-4 and (cached - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", first_is_quick(["qwen2", "qwen3", "llama"]))
@torch.no_grad()
def test_the_yarn_block_of_a_model_card(family):
    plain = publish(family)(TOKENS).logits
    yarn = {"factor": 4.0, "original_max_position_embeddings": 128, "type": "yarn"}
    edit_config(rope_parameters="absent", rope_theta=10000.0, rope_scaling=yarn)
    expected = reload("base")(TOKENS).logits
    assert (logits_of("base", TOKENS) - expected).abs().max() < 1e-4 < 1e-2 < (plain - expected).abs().max()
    assert open_model("base").config.max_positions == 512
    export.main(["--model=base", "--out_dir=exported"])
    assert_close(reload("exported")(TOKENS).logits, expected)


@torch.no_grad()
def test_a_head_of_its_own_is_used_though_the_config_says_tied():
    untied = publish("qwen2")(TOKENS).logits
    edit_config(tie_word_embeddings=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained("base")(TOKENS).logits
    assert_close(logits_of("base", TOKENS), expected)
    export.main(["--model=base", "--out_dir=exported"])
    assert_close(reload("exported")(TOKENS).logits, untied)


@pytest.mark.parametrize("family", ["llama3", "gpt2", "deepseek_v3"])
@torch.no_grad()
def test_sharded_files_are_read_and_written(family, monkeypatch):
    expected = publish(family, max_shard_size="20KB")(TOKENS).logits
    monkeypatch.setattr("extras.hf.weights._FILE_BYTES", 30_000)
    export.main(["--model=base", "--out_dir=out"])
    assert Path("base/model.safetensors.index.json").exists() and Path("out/model.safetensors.index.json").exists()
    assert_close(reload("out")(TOKENS).logits, expected)


@torch.no_grad()
def test_old_spellings_and_pickled_weights():
    expected = publish("llama3")(TOKENS).logits
    rope = dict(FAMILIES["llama3"][1]["rope_parameters"])
    edit_config(rope_parameters="absent", model_type="absent", rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    torch.save(load_file("base/model.safetensors"), "base/pytorch_model.bin")
    Path("base/model.safetensors").unlink()
    assert_close(logits_of("base", TOKENS), expected)


@torch.no_grad()
def test_dialogpts_files():
    model = publish("gpt2")
    tensors = model.transformer.state_dict() | {
        "h.0.attn.bias": torch.ones(3),
        "lm_head.decoder.weight": model.lm_head.weight,
    }
    torch.save(tensors, "base/pytorch_model.bin", _use_new_zipfile_serialization=False)
    Path("base/model.safetensors").unlink()
    Path("base/config.json").write_text(json.dumps(FAMILIES["gpt2"][1] | {"vocab_size": 304, "n_ctx": 128}))
    assert_close(logits_of("base", TOKENS), model(TOKENS).logits)


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_a_pickle_never_runs_code():
    publish("llama")
    Path("base/model.safetensors").unlink()
    torch.save({"weight": Payload()}, "base/pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        logits_of("base", TOKENS)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"model_type": "gemma2"},
        {"use_sliding_window": True},
        {"final_logit_softcapping": 30.0},
        {"quantization_config": {"quant_method": "fp8"}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": "absent"},
        {"hidden_size": "absent"},
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(change):
    publish("qwen3")
    edit_config(**change)
    with pytest.raises(UserError, match=next(iter(change))):
        open_model("base")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("model.layers.0.extra", torch.ones(2)),
        ("model.norm.weight", None),
        ("model.norm.weight", torch.ones(3)),
        ("lm_head.weight", torch.ones(304, 31)),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(name, tensor):
    publish("llama")
    tensors = load_file("base/model.safetensors") | {name: tensor}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, "base/model.safetensors")
    with pytest.raises(UserError, match=name.removeprefix("model.")):
        logits_of("base", TOKENS)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "deepseek_v3"])
@pytest.mark.slow
def test_pretraining_continues_from_published_weights(corpus, family):
    publish(family)
    run = pretrain(corpus, CONTINUE, "--lr=3e-3")
    assert summary(run)["val_loss"] < summary(run)["base_val_loss"]
    shutil.rmtree("base")  # such a run stands alone
    export.main(["--model=run", "--out_dir=out"])
    with torch.no_grad():
        assert_close(reload("out")(TOKENS).logits, logits_of(run, TOKENS))


def test_pretraining_continues_from_a_run(corpus):
    first = pretrain(corpus, ULTRON, out="base")
    second = pretrain(corpus, CONTINUE, "--seq_len=16", "--val_fraction=0.02")
    assert summary(second)["base_val_loss"] == pytest.approx(summary(first)["val_loss"])


@pytest.mark.parametrize("flag", ["--dim=64", "--arch=ultron", "--tokenizer=bytes", "--seq_len=500", "--n_loops=2"])
def test_a_flag_that_contradicts_init_from_is_refused(corpus, flag):
    publish("llama")
    with pytest.raises(UserError, match=flag[2:]):
        pretrain(corpus, CONTINUE, flag)


def test_shards_of_another_tokenizer_are_refused(corpus):
    publish("llama")
    prepare_data.main([f"--data={corpus}", "--tokenizer=bytes", "--out_dir=shards"])
    with pytest.raises(UserError, match="another tokenizer"):
        pretrain("shards", CONTINUE)


@pytest.mark.parametrize(
    ("flags", "kinds"),
    first_is_quick(
        [
            ([], {"gate", "norm"}),
            (["--trainable=gates"], {"gate"}),
            (["--n_loops=1"], {"norm"}),
            (["--backprop_loops=1", "--dtype=bfloat16"], {"gate", "norm"}),
        ]
    ),
)
def test_the_looped_model_trains_and_stores_only_gates_and_norms(corpus, flags, kinds):
    publish("qwen3")
    run = pretrain(corpus, ["config/looped_qwen.py", *CONTINUE], "--lr=1e-2", "--eval_interval=2", *flags)
    base, trained, stored = open_model("base").weights(), open_model("run").weights(), weights(run)
    changed = {name for name in trained if name not in base or not torch.equal(trained[name](), base[name]())}
    assert changed == set(stored) and all(tensor.dtype == torch.float32 for tensor in stored.values())
    assert {"gate" if "self_attn.gate_" in name else "norm" if "norm" in name else name for name in stored} == kinds
    assert len(losses(run, "base_val_loss")) == 2 and bool(losses(run, "mean_gate")) == ("gate" in kinds)
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=0.02)


def test_only_a_published_model_can_be_looped(corpus):
    with pytest.raises(UserError, match="needs init_from"):
        pretrain(corpus, TRANSFORMER, "--arch=looped_qwen")


@pytest.mark.parametrize(
    "flags", [[], ["--tokenizer=char", "--qk_norm=False", "--tie_embeddings=False", "--n_kv_heads=1"]]
)
def test_an_exported_run_has_the_same_loss_in_transformers(corpus, flags):
    run, text = pretrain(corpus, TRANSFORMER, "--rope_theta=500", *flags), prose(40, seed=5)
    Path("text.txt").write_text(text, encoding="utf-8")
    export.main(["--model=run", "--out_dir=out"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    tokens = tokenizer(text, return_tensors="pt").input_ids
    ours = scores(run, "--data=text.txt", "--seq_len=999")[0]
    assert tokenizer.decode(tokens[0]) == text and ours["tokens"] == tokens.numel() - 1
    assert ours["loss"] == pytest.approx(reload("out")(tokens, labels=tokens).loss.item(), abs=1e-5)
    assert scores("out", "--data=text.txt")[0] == pytest.approx(scores(run, "--data=text.txt")[0])
    with pytest.raises(UserError, match="not empty"):
        export.main(["--model=run", "--out_dir=out"])


@pytest.mark.parametrize(
    ("family", "flag", "message"), [("gpt2", "--seed=1", "is a gpt2 model"), ("llama", "--n_loops=3", "repeats")]
)
def test_a_loop_that_would_not_be_one_is_refused(corpus, family, flag, message):
    publish(family)
    with pytest.raises(UserError, match=message):
        pretrain(corpus, ["config/looped_qwen.py", *CONTINUE], flag)
