"""Hugging Face's config.json, to and from our configs. A setting that we don't implement is refused by name."""

import dataclasses
import re
from typing import Any

from loading.classes import classes
from support import archs
from support.errors import UserError, blaming

_FAMILIES = {  # model_type: its class in transformers
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "ouro": "OuroForCausalLM",  # these two are not in transformers, and bring their own code
    "nanbeige": "NanbeigeForCausalLM",
}
LOOPED_FAMILIES = ("ouro", "nanbeige")
_SHAPE = {  # ours: theirs
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "intermediate_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}
_ROPE = {  # the kinds of scaling: what they must say, and what they may
    "default": ("", ""),
    "llama3": ("factor low_freq_factor high_freq_factor original_max_position_embeddings", ""),
    "yarn": ("factor original_max_position_embeddings", "beta_fast beta_slow mscale mscale_all_dim attention_factor"),
}
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_NANBEIGE_OPTIONS = (  # of switches that are refused when on, and a second name for head_dim that its code never reads
    *("ngram_fused_mode", "num_residual_streams", "mhc_sinkhorn_iterations", "mhc_init_gating_factor"),
    *("depth_attention_static_anchor_once", "kv_channels"),
)
_NO_BEARING = re.compile(  # on the logits: provenance, generation defaults, other heads, training and memory options
    r"_.*|.*_token_id|.*version|unsloth.*|transformers\..*|(torch_)?dtype|architectures|auto_map|.*_class|is_llama_config"
    r"|initializer_range|use_cache|pretraining_tp|ep_size|gradient_checkpointing|.*_pdrop|attention_dropout|summary_.*"
    r"|task_specific_params|id2label|label2id|num_labels|return_dict|output_.*|chunk_size_feed_forward|n_ctx|use_bfloat16"
    r"|do_sample|temperature|top_[kp]|typical_p|m(ax|in)_length|num_beam.*|num_return_sequences|.*_penalty|early_stopping"
    r"|reorder_and_upcast_attn|max_window_layers|.*aux.*|num_nextn_predict_layers|num_mtp_layers|qk_head_dim"
    r"|predict_special_tokens"
)


class _Reader:
    """Hands out settings, and remembers which of them nobody asked for."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.left = dict(raw)

    def __call__(self, key: str, *default: Any) -> Any:
        if key not in self.left and not default:
            raise ValueError(f"{key} is missing")
        return self.left.pop(key, *default)

    def only(self, key: str, *allowed: Any) -> Any:
        if (value := self(key, allowed[0])) not in allowed:
            raise ValueError(f"{key}={value!r} is not implemented")
        return value


def _rope(read: _Reader, kinds: tuple[str, ...], positions: int) -> dict[str, Any]:
    given = (read("rope_scaling", 0) or {}) | (read("rope_parameters", 0) or {})
    rope = {key: value for key, value in given.items() if value is not None}
    theta = rope.pop("rope_theta", read("rope_theta", 10000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", *kinds):
        raise ValueError(f"rope_scaling of type {kind!r} is not implemented")
    if rope.pop("partial_rotary_factor", read("partial_rotary_factor", 1)) != 1:
        raise ValueError("partial_rotary_factor is not implemented")
    if kind == "yarn":
        rope.setdefault("original_max_position_embeddings", positions)
        rope = {key: value for key, value in rope.items() if (key, value) != ("truncate", True)}  # the default
    needed, allowed = (set(keys.split()) for keys in _ROPE[kind])
    if odd := (set(rope) ^ needed) - allowed:
        raise ValueError(f"rope_scaling: {', '.join(sorted(odd))} is missing or not implemented")
    if kind == "yarn":  # Qwen's model cards add the block, and leave max_position_embeddings as it was
        positions = max(positions, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return {"rope_theta": float(theta), "rope_scaling": rope or None, "max_positions": positions}


def _llama_like(read: _Reader, family: str) -> dict[str, Any]:
    read.only("hidden_act", "silu", "swish")
    values = {ours: read(theirs) for ours, theirs in _SHAPE.items()}
    full, sliding = ([kind] * values["n_layers"] for kind in ("full_attention", "sliding_attention"))
    window = read("sliding_window", 4096)
    # Qwen's window is implemented for all layers or none. For some, use_sliding_window is refused as unread.
    all_slide = family.startswith("qwen") and read.left.get("layer_types") == sliding and read("use_sliding_window", 0)
    read.only("layer_types", *([sliding] if all_slide else [None, full]))
    scalings = ("yarn",) if family.startswith("deepseek") else ("llama3", "yarn")
    return values | {
        "n_kv_heads": read("num_key_value_heads", 0) or 0,
        "head_dim": read("head_dim", 128 if family == "qwen3" else 0) or 0,
        "norm_eps": read("rms_norm_eps", 1e-6),
        "tie_embeddings": read("tie_word_embeddings", False),
        "sliding_window": (window or 0) if family == "mistral" or all_slide else 0,
        "qkv_bias": family == "qwen2",
        "qk_norm": family == "qwen3",
        **_rope(read, scalings, read("max_position_embeddings", 2048)),
    }


def _gpt2(read: _Reader) -> dict[str, Any]:
    read.only("activation_function", "gelu_new", "gelu_pytorch_tanh")
    read.only("scale_attn_weights", True)
    dim = read("n_embd")
    return {
        "vocab_size": read("vocab_size"),
        "dim": dim,
        "intermediate_dim": read("n_inner", None) or 4 * dim,
        "n_layers": read("n_layer"),
        "n_heads": read("n_head"),
        "norm_eps": read("layer_norm_epsilon", 1e-5),
        "tie_embeddings": read("tie_word_embeddings", True),
        "max_positions": read("n_positions", 1024),
        "qk_norm": False,
    }


def _deepseek(read: _Reader, v3: bool) -> dict[str, Any]:
    read.only("moe_layer_freq", 1)
    read.only("scoring_func", "sigmoid" if v3 else "softmax")
    grouped = read.only("topk_method", *(["noaux_tc"] if v3 else ["greedy", "group_limited_greedy"])) != "greedy"
    groups, groups_per_tok = read("n_group", 8), read("topk_group", 4)
    return {
        "q_latent_dim": read("q_lora_rank") or 0,
        "kv_latent_dim": read("kv_lora_rank"),
        "head_dim": read("qk_rope_head_dim"),
        "plain_dim": read("qk_nope_head_dim"),
        "value_dim": read("v_head_dim"),
        "interleaved": read("rope_interleave", True),
        "dense_layers": read("first_k_dense_replace"),
        "n_experts": read("n_routed_experts") or 0,
        "n_shared_experts": read("n_shared_experts") or 0,
        "n_experts_per_tok": read("num_experts_per_tok"),
        "expert_dim": read("moe_intermediate_size"),
        "sigmoid_routing": v3,
        "n_groups": groups if grouped else 1,
        "groups_per_tok": groups_per_tok if grouped else 1,
        "normalize_routing": read("norm_topk_prob", True) if v3 else read.only("norm_topk_prob", False),
        "routed_scale": read("routed_scaling_factor"),
    }


def _ouro(read: _Reader) -> dict[str, Any]:
    read.only("early_exit_threshold", None, 1)  # below 1 its gate may end the passes early
    read.only("early_exit_step", None)
    return {"n_loops": read("total_ut_steps", 4), "between_loops": "norm", "is_ouro": True}


def _nanbeige(read: _Reader) -> dict[str, Any]:
    for key in _NANBEIGE_OPTIONS:
        read(key, None)
    n_loops, weights = read("num_loops", 1), read("loop_loss_weights", None)
    between_loops = "identity" if read("skip_loop_final_norm", False) else "norm"
    return {"n_loops": len(weights) + 1 if weights else n_loops, "between_loops": between_loops}


def from_hf(raw: dict[str, Any], name: str) -> tuple[str, Any]:
    """Our `arch` and config for a pretrained model."""
    read = _Reader(raw)
    by_class = [family for family, cls in _FAMILIES.items() if cls in (raw.get("architectures") or [])]
    family = read("model_type", None) or next(iter(by_class), "gpt2" if "n_embd" in raw else None)
    with blaming(f"{name}, config.json: ", (ValueError, TypeError, AttributeError)):
        if family not in _FAMILIES:
            raise ValueError(f"model_type={family!r} is not implemented; there are {', '.join(_FAMILIES)}")
        if scheme := raw.get("quantization_config"):
            method = scheme.get("quant_method")
            raise ValueError(f"quantization_config ({method}) is not implemented; use 16-bit weights")
        arch, values = ("gpt2", _gpt2(read)) if family == "gpt2" else ("transformer", _llama_like(read, family))
        if family.startswith("deepseek"):
            arch, values = "deepseek", values | _deepseek(read, v3=family.endswith("3"))
        if family in LOOPED_FAMILIES:
            arch, values = "repeated", values | (_ouro if family == "ouro" else _nanbeige)(read)
        unread = [f"{key}={value!r}" for key, value in read.left.items() if value and not _NO_BEARING.fullmatch(key)]
        if unread:
            raise ValueError(f"{', '.join(unread)} is not implemented")
        published = raw | {"model_type": family, "architectures": [_FAMILIES[family]]}
        published.pop("_name_or_path", None)  # a path on the machine that saved it
        return arch, classes(arch)[0](**values, seq_len=min(values["max_positions"], 1024), published=published)


def to_hf(arch: str, config: Any) -> dict[str, Any]:
    """The config.json under which transformers, or Ouro's or Nanbeige's own code, computes what this model does."""
    arch = "transformer" if arch == "looped_qwen" and config.n_loops == 1 else arch
    refusal = f"this {arch} model has no Hugging Face form that loads without custom code"
    if arch not in (*archs.REPEATED, "repeated") or not config.rope_theta:
        raise UserError(refusal if config.rope_theta else f"{refusal}, since it has rope_theta=0")
    raw = dict(config.published or _from_scratch(config))
    if raw["model_type"] not in LOOPED_FAMILIES:
        raw.pop("auto_map", None)
    raw.pop("torch_dtype", None)

    # What was changed since it was published
    _, described = from_hf(raw, "the base")
    if config.n_layers != described.n_layers:
        raw["n_layer" if arch == "gpt2" else "num_hidden_layers"] = config.n_layers
        raw |= {"layer_types": raw["layer_types"][:1] * config.n_layers} if raw.get("layer_types") else {}
    if config.rope_theta != described.rope_theta:
        raw |= {key: raw[key] | {"rope_theta": config.rope_theta} for key in _ROPE_KEYS if raw.get(key)}
        raw["rope_theta"] = config.rope_theta
    if config.sliding_window != described.sliding_window:
        raw |= _window(raw["model_type"], config)
    if arch == "repeated":
        raw |= _loops(raw, config, described)

    # Read back, it must be this very model
    described_arch, described = from_hf(raw, "the export")
    if described_arch != arch or (arch == "repeated" and config.looped() != described.looped()):
        raise UserError(refusal)
    no_bearing = ("seq_len", "max_positions", "published", "loop_layers", "inject_alpha", *config.training_keys)
    for key, value in dataclasses.asdict(described).items():
        if key not in no_bearing and getattr(config, key) != value:
            raise UserError(f"{key}={getattr(config, key)} has no form in a config of {raw['model_type']}")
    return raw


def _loops(raw: dict[str, Any], config: Any, described: Any) -> dict[str, Any]:
    if raw["model_type"] != "nanbeige":
        return {"total_ut_steps": config.n_loops} if raw["model_type"] == "ouro" else {}
    depth = {} if config.n_loops == described.n_loops else {"num_loops": config.n_loops, "loop_loss_weights": []}
    return depth | {"skip_loop_final_norm": config.between_loops == "identity"}


def _window(family: str, config: Any) -> dict[str, Any]:
    window = config.sliding_window or None
    if family in ("llama", "mistral"):  # Mistral is Llama with a window
        return {"model_type": "mistral", "architectures": [_FAMILIES["mistral"]], "sliding_window": window}
    if not family.startswith("qwen"):
        return {}
    layers = ["sliding_attention" if window else "full_attention"] * config.n_layers
    return {"use_sliding_window": bool(window), "sliding_window": window, "max_window_layers": 0, "layer_types": layers}


def _from_scratch(config: Any) -> dict[str, Any]:
    family = "qwen3" if config.qk_norm else "llama"
    return {theirs: getattr(config, ours) for ours, theirs in _SHAPE.items()} | {
        "model_type": family,
        "architectures": [_FAMILIES[family]],
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": config.tie_embeddings,
        "max_position_embeddings": config.max_positions or config.seq_len,
    }
