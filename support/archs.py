"""The architectures by name, and what Hugging Face calls their tensors. A new model is one more line in ARCHS."""

import importlib
from dataclasses import fields
from typing import Any, get_type_hints

from model import LanguageModel
from support.errors import UserError


def _from_file(module: str, name: str) -> tuple[Any, type[LanguageModel]]:
    """A model's config dataclass, which its __init__ names, and the model."""
    model = getattr(importlib.import_module(module), name)
    return get_type_hints(model.__init__)["config"], model


ARCHS = {
    "transformer": _from_file("model", "Transformer"),
    "ultron": _from_file("ultron", "Ultron"),
    "looped_qwen": _from_file("looped_qwen", "LoopedQwen"),
    "repeated": _from_file("repeated", "Repeated"),
}
PUBLISHED_ONLY = {
    "gpt2": _from_file("support.published.gpt2", "GPT2"),
    "deepseek": _from_file("support.published.deepseek", "DeepSeek"),
    "repeated_gpt2": _from_file("support.published.gpt2", "RepeatedGPT2"),
    "repeated_deepseek": _from_file("support.published.deepseek", "RepeatedDeepSeek"),
}
REPEATED = {"transformer": "repeated", "gpt2": "repeated_gpt2", "deepseek": "repeated_deepseek"}  # with looped layers


def classes(arch: str) -> tuple[Any, type[LanguageModel]]:
    return (ARCHS | PUBLISHED_ONLY)[arch]


def unlooped(arch: str) -> str:
    """The arch whose layers this one repeats, and whose tensors it has; else itself."""
    return next((plain for plain, looped in REPEATED.items() if looped == arch), arch)


def schemas() -> list[Any]:
    return [schema for schema, _ in ARCHS.values()]


def stored_config(arch: str, values: dict[str, Any]) -> Any:
    """From all its fields, as a checkpoint has them, of which it may compute some itself."""
    schema = classes(arch)[0]
    return schema(**{field.name: values[field.name] for field in fields(schema) if field.init and field.name in values})


def checked_config(arch: str, values: dict[str, Any], place: object) -> Any:
    """The same, from a folder that another checkout may have written."""
    if arch not in ARCHS | PUBLISHED_ONLY:
        raise UserError(f"{place} holds a model of arch={arch}, which this checkout does not have")
    if unknown := set(values) - {field.name for field in fields(classes(arch)[0])}:
        raise UserError(f"{place} has the options {', '.join(sorted(unknown))}, which this version does not know")
    return stored_config(arch, values)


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
    arch = unlooped(arch)
    name = ".".join(_RENAMED.get(arch, {}).get(part, part) for part in name.split("."))
    return name if name.startswith("lm_head") else f"{'transformer' if arch == 'gpt2' else 'model'}.{name}"
