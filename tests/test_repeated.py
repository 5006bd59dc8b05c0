import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SHAPE,
    TRANSFORMER,
    ULTRON,
    assert_close,
    batch_of,
    fine_tune,
    gradients,
    ids,
    logits_of,
    pretrain,
    scores,
    summary,
    tiny,
)
from published import byte_level_tokenizer, publish, reload
from safetensors.torch import load_file, save_file

import export
import looplab
import sample
from model import Transformer, TransformerConfig
from support.errors import UserError

KINDS = ["identity", "damped", "norm", "inject"]
TOKENS = ids(2, 12)
CONTINUE = ["--init_from=base", "--seq_len=16", "--batch_size=2", "--max_steps=2", "--dtype=float32"]


def transformer_with_layers(looped, order):
    plain = Transformer(TransformerConfig(**SHAPE, n_layers=len(order)))
    plain.embed_tokens, plain.norm = looped.embed_tokens, looped.norm
    for block, source in zip(plain.layers, order, strict=True):
        block.load_state_dict(looped.layers[source].state_dict())
    return plain


@pytest.mark.parametrize("kind", ["identity", "damped"])
def test_one_pass_is_exactly_the_base(kind):
    looped = tiny("repeated", between_loops=kind)
    assert torch.equal(looped(TOKENS, n_loops=1), transformer_with_layers(looped, [0, 1, 2])(TOKENS))


def test_identity_is_a_transformer_with_copied_layers():
    looped = tiny("repeated", n_layers=4, loop_layers="1:-1", n_loops=3)
    copied = transformer_with_layers(looped, [0, 1, 2, 1, 2, 1, 2, 3])
    assert torch.equal(looped(TOKENS), copied(TOKENS)) and looped.flops(9, 3, True) == copied.flops(9, 1, True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [2, 3])
def test_each_kind_follows_its_equation(kind, stop):
    keys = {"inject_alpha": 0.3} if kind == "inject" else {}
    model, K = tiny("repeated", between_loops=kind, loop_layers=f"1:{stop}", **keys), 3
    x, pos = model.embed(TOKENS)

    def through(layers, x):
        return through(layers[1:], layers[0](x, pos).stream) if len(layers) else x

    def rms(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    h = e = through(model.layers[:1], x)
    states = []
    for _ in range(K):
        g = through(model.layers[1:stop], h)
        h = {"identity": g, "damped": h + (g - h) / K, "norm": model.norm(g), "inject": rms(g) + 0.3 * rms(e)}[kind]
        states.append(h)
    out = h if kind == "norm" and stop == 3 else model.norm(through(model.layers[stop:], h))
    assert_close(model(TOKENS, n_loops=K), out @ model.head.T)
    assert_close(model.trace(TOKENS, K).states, torch.stack(states))


@pytest.mark.parametrize("name", ["damped", "normed", "injected"])
def test_rows_of_mixed_depths_equal_the_rows_one_by_one(name):
    model, tokens, depths = tiny(name), ids(3, 9), [2, 4, 1]
    alone = [batch_of(row[None], [depth]) for row, depth in zip(tokens, depths, strict=True)]
    assert_close(gradients(model, batch_of(tokens, depths)), gradients(model, *alone), 2e-3)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--loop_layers=1:1", "loop_layers=1:1 is empty"),
        ("--loop_layers=-1:1", "is empty"),
        ("--loop_layers=0:3", "out of bounds: there are 2 layers"),
        ("--loop_layers=-3:", "out of bounds"),
        ("--loop_layers=1", "must be a slice"),
        ("--loop_layers=0:2:1", "must be a slice"),
        ("--between_loops=mean", "takes identity or damped"),
        ("--n_loops=2", "loop_layers=a:b would repeat"),
        ("--act_threshold=0.5", "no effect on arch=transformer"),
        ("--inject_alpha=2", "no effect on arch=transformer"),
        ("--base=base", "holds all its weights itself"),
    ],
)
def test_a_loop_that_cannot_be_is_refused_alike_everywhere(flag, message):
    publish("llama")
    key, _, value = flag[2:].partition("=")
    for call in (
        lambda: scores("base", "--data=none.txt", flag),
        lambda: sample.main(["--model=base", flag]),
        lambda: export.main(["--model=base", "--out_dir=out", flag]),
        lambda: looplab.load("base", **{key: value}),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_ultron_has_no_use_for_loop_layers(corpus):
    with pytest.raises(UserError, match="loop_layers=0:1 has no effect on arch=ultron"):
        scores(pretrain(corpus, ULTRON), "--loop_layers=0:1")


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt2", "deepseek_v3"])
@torch.no_grad()
@pytest.mark.slow
def test_any_published_model_loops_untrained_and_leaves_unrolled(family):
    theirs = publish(family)
    looped, _ = looplab.load("base", device="cpu", loop_layers="1:2", n_loops=3)
    assert_close(looped(TOKENS, n_loops=1), theirs(TOKENS).logits)
    export.main(["--model=base", "--out_dir=out", "--loop_layers=1:2", "--n_loops=3"])
    unrolled = reload("out")
    assert type(unrolled) is type(theirs) and unrolled.config.num_hidden_layers == 4
    assert not list(Path("out").glob("*.py"))
    assert_close(unrolled(TOKENS).logits, looped(TOKENS))


@pytest.mark.parametrize("kind", ["norm", "inject"])
def test_the_base_loss_of_a_looped_run_is_the_bases(corpus, kind):
    base = pretrain(corpus, TRANSFORMER, out="base")
    run = pretrain(corpus, CONTINUE, "--val_fraction=0.02", "--loop_layers=:1", f"--between_loops={kind}")
    assert summary(run)["base_val_loss"] == pytest.approx(summary(base)["val_loss"])
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.slow
def test_an_adapter_remembers_its_loop(family):
    publish(family)
    plain = fine_tune(out="plain")
    run = fine_tune("--loop_layers=1:", "--between_loops=inject", "--n_loops=3", "--depth_sampling=poisson")
    for key in ("base_val_loss", "base_test_loss"):
        assert summary(run)[key] == pytest.approx(summary(plain)[key])
    assert scores(run)[0]["loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-5)
    assert_close(logits_of(run / "adapter", TOKENS), logits_of(run, TOKENS))


# Ouro and Nanbeige

COMMON = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
COMMON |= {"num_key_value_heads": 2, "vocab_size": 304, "rms_norm_eps": 1e-5, "rope_theta": 500.0, "eos_token_id": 2}
LOOPED = {  # config, passes, and whether each ends in the norm
    "ouro": ({"model_type": "ouro", "total_ut_steps": 3, "early_exit_threshold": 1.0}, 3, True),
    "nanbeige": ({"model_type": "nanbeige", "num_loops": 2, "loop_loss_weights": [], "kv_channels": 16}, 2, True),
    "weighted": ({"model_type": "nanbeige", "num_loops": 2, "loop_loss_weights": [0.2, 0.3]}, 3, True),
    "unnormed": ({"model_type": "nanbeige", "num_loops": 2, "skip_loop_final_norm": True}, 2, False),
}


def publish_looped(name, **changes):
    config = COMMON | LOOPED[name][0] | changes
    family = config["model_type"]
    matrices = {"self_attn.q_proj": (64, 32), "self_attn.k_proj": (32, 32), "self_attn.v_proj": (32, 32)}
    matrices |= {"self_attn.o_proj": (32, 64), "mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32)}
    norms = ["input_layernorm", "post_attention_layernorm"]
    layer = matrices | {"mlp.down_proj": (32, 48)} | dict.fromkeys(norms, (32,))
    layer |= {f"{norm}_2": (32,) for norm in norms if family == "ouro"}
    shapes = {f"model.layers.{i}.{part}.weight": shape for i in range(2) for part, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (304, 32), "lm_head.weight": (304, 32), "model.norm.weight": (32,)}
    if family == "ouro":
        shapes |= {"model.early_exit_gate.weight": (1, 32), "model.early_exit_gate.bias": (1,)}
    torch.manual_seed(0)
    tensors = {key: 0.2 * torch.randn(shape) + (len(shape) == 1) for key, shape in shapes.items()}
    byte_level_tokenizer().save_pretrained("base")
    save_file(tensors, "base/model.safetensors")
    auto_map = {"AutoModelForCausalLM": f"modeling_{family}.Model"}
    Path("base/config.json").write_text(json.dumps(config | {"auto_map": auto_map}))
    for kind in ("modeling", "configuration"):
        Path(f"base/{kind}_{family}.py").write_text("raise SystemExit('this must not be run')")
    return tensors


def plain_forward(tensors, tokens, passes, norm_between):
    def norm(x, name):
        gain = tensors.get(f"model.{name}.weight")
        return x if gain is None else gain * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def project(x, name):
        return x @ tensors[f"model.{name}.weight"].T

    angles = (torch.arange(tokens.size(1))[:, None] * 500 ** -(torch.arange(8) / 8)).repeat(1, 2)
    x = tensors["model.embed_tokens.weight"][tokens]
    for _ in range(passes):
        for at in ("layers.0", "layers.1"):
            normed = norm(x, f"{at}.input_layernorm")
            q, k, v = (
                project(normed, f"{at}.self_attn.{n}_proj").unflatten(-1, (-1, 16)).transpose(1, 2) for n in "qkv"
            )
            q, k = (t * angles.cos() + torch.cat([-t[..., 8:], t[..., :8]], -1) * angles.sin() for t in (q, k))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
            x = x + norm(project(mixed, f"{at}.self_attn.o_proj"), f"{at}.input_layernorm_2")
            normed = norm(x, f"{at}.post_attention_layernorm")
            inner = F.silu(project(normed, f"{at}.mlp.gate_proj")) * project(normed, f"{at}.mlp.up_proj")
            x = x + norm(project(inner, f"{at}.mlp.down_proj"), f"{at}.post_attention_layernorm_2")
        x = norm(x, "norm") if norm_between else x
    return (x if norm_between else norm(x, "norm")) @ tensors["lm_head.weight"].T


@pytest.mark.parametrize("name", LOOPED)
def test_a_published_looped_model_equals_a_plain_pass_and_goes_back_as_it_was(name):
    tensors, (config, passes, norm_between) = publish_looped(name), LOOPED[name]
    assert_close(logits_of("base", TOKENS), plain_forward(tensors, TOKENS, passes, norm_between))
    export.main(["--model=base", "--out_dir=same"])
    assert_close(load_file("same/model.safetensors"), tensors, 0)
    assert (
        json.loads(Path("base/config.json").read_text()).items()
        <= json.loads(Path("same/config.json").read_text()).items()
    )
    export.main(["--model=base", "--out_dir=deeper", "--n_loops=5"])
    assert_close(logits_of("deeper", TOKENS), plain_forward(tensors, TOKENS, 5, norm_between))
    assert {path.stem.partition("_")[2] for path in Path("deeper").glob("*.py")} == {config["model_type"]}


@pytest.mark.slow
def test_ouro_is_fine_tuned_and_keeps_its_code_and_its_gate(corpus):
    tensors = publish_looped("ouro")
    tuned, whole = fine_tune(), pretrain(corpus, CONTINUE)
    assert summary(tuned)["val_loss"] < summary(tuned)["base_val_loss"]
    code = Path("base/modeling_ouro.py").read_text()
    Path("base").rename("gone")
    export.main([f"--model={whole}", "--out_dir=out"])
    gate = "model.early_exit_gate.weight"
    assert Path("out/modeling_ouro.py").read_text() == code
    assert torch.equal(load_file("out/model.safetensors")[gate], tensors[gate])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("ouro", {"early_exit_threshold": 0.5}),
        ("ouro", {"early_exit_threshold": 0}),
        ("ouro", {"early_exit_step": 0}),
        ("ouro", {"use_sliding_window": True}),
        ("nanbeige", {"loop_share_kv": True}),
        ("nanbeige", {"enable_double_loop_split": True}),
        ("nanbeige", {"qk_layernorm": True}),
    ],
)
def test_a_setting_of_theirs_that_we_lack_is_refused_by_name(name, change):
    publish_looped(name, **change)
    with pytest.raises(UserError, match=f"{next(iter(change))}=.* is not implemented"):
        looplab.load("base")
