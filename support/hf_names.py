"""What Hugging Face calls our layers and tensors, for its files and for LoRA's targets."""

from support import archs

WRAPPED = "looplab"  # in place of an arch: the files of an export that brings our code, where a model has its own names
_RENAMED = {  # parts of our names, and theirs
    "gpt2": {
        "embed_tokens": "wte",
        "layers": "h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn": "attn",
        "o_proj": "c_proj",
        "norm": "ln_f",
    },
    "deepseek": {
        "router": "gate.weight",
        "selection_bias": "gate.e_score_correction_bias",
        **{f"{name}_weight": f"experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")},
    },
}
_MLP = ("gate_proj", "up_proj", "down_proj")
LORA_TARGETS = {  # where they are not simply the attention's projections
    "gpt2": ("c_attn", "c_proj"),
    "deepseek": ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", *_MLP),
}


def their_name(arch: str, name: str) -> str:
    """A name of stacked experts has {} where the expert's number goes."""
    if arch == WRAPPED:
        return f"model.{name}"
    arch = archs.unlooped(arch)
    name = ".".join(_RENAMED.get(arch, {}).get(part, part) for part in name.split("."))
    return name if name.startswith("lm_head") else f"{'transformer' if arch == 'gpt2' else 'model'}.{name}"
