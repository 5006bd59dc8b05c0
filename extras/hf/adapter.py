"""Adapters in PEFT's format."""

import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from extras.hf.weights import read_file, write_file
from extras.lora import LoRA, block_linears
from loading.stored import Stored
from model import LanguageModel
from support import code, folders, paths
from support.data.sequences import Data
from support.errors import UserError
from support.files import atomic_write, read_json, write_json

CONFIG = "adapter_config.json"
OURS = "looplab.json"  # what PEFT's config has no place for
_WEIGHTS = "adapter_model.safetensors"
_READ = {"r", "lora_alpha", "use_rslora", "base_model_name_or_path", "revision"}
_NO_BEARING = {  # on the merged weights, given that the tensors themselves say which layers are adapted
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "lora_dropout"),
    *("auto_mapping", "inference_mode", "megatron_core", "peft_version", "task_type"),
    *("qalora_group_size", "eva_config"),
}
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def _key(model: LanguageModel, name: str) -> str:
    return f"base_model.model.{model.hf_name(name)}"


def write_adapter(
    folder: Path, tensors: dict[str, Tensor], lora: LoRA, tuned: Stored, base: Stored, base_name: str, data: Data
) -> None:
    """`tuned` is the `base` under the options that it was trained with, and `base_name` what the user called that."""
    model, origin, base_options, tokenizer = (
        base.skeleton(),
        base.shareable_origin(),
        asdict(base.config),
        data.tokenizer,
    )
    changed = {key: value for key, value in asdict(tuned.config).items() if value != base_options.get(key)}
    adapted = {model.hf_name(name) for name in lora.modules}
    endings = {name.rpartition(".")[2] for name in adapted}
    layers = [model.hf_name(name) for name in block_linears(model)]
    implied = {name for name in layers if name.rpartition(".")[2] in endings}
    has_experts = any("{}" in model.hf_name(name) for name in model.state_dict())
    exact = implied == adapted and not has_experts  # with those, PEFT would take gate_proj to mean the experts' too
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": paths.shareable(base_name.removeprefix(f"{Path.cwd()}/")),
        "revision": origin["revision"] if origin["hub"] else None,
        "r": lora.r,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted(endings if exact else adapted),
        "fan_in_fan_out": model.hf_transposes,
        "bias": "none",
        "inference_mode": True,
    }
    # File by file, since the folder may also hold a user's. What shows the others to be ours comes first.
    ours = {"base": origin, "arch": tuned.arch, "use_4bit": lora.use_4bit, "model_keys": changed}
    ours |= {"trained_on_chats": data.are_chats, "source": code.of_model(tuned.skeleton())}
    write_json(folder / OURS, ours | {"tokenizer_files": list(tokenizer.files)})
    write_json(folder / CONFIG, config)
    for name, content in tokenizer.files.items():
        with atomic_write(folder / name) as scratch:
            scratch.write_bytes(content)
    with atomic_write(folder / _WEIGHTS) as scratch:
        write_file(scratch, {_key(model, name): tensor.clone() for name, tensor in tensors.items()})


def _targets(config: dict[str, Any], layer: str) -> bool:
    """Whether PEFT would adapt a linear layer of the blocks under this config."""

    def among(names: str | list[str] | None) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, layer))
        return any(layer == name or layer.endswith(f".{name}") for name in names or [])

    blocks = config.get("layers_to_transform")
    blocks = [blocks] if isinstance(blocks, int) else blocks
    in_blocks = not blocks or any(f".{index}." in layer for index in blocks)
    return among(config.get("target_modules")) and in_blocks and not among(config.get("exclude_modules"))


def read_adapter(folder: Path, model: LanguageModel) -> tuple[dict[str, Tensor], LoRA]:
    config = read_json(folder / CONFIG)
    for key, value in config.items():
        if value and key not in _READ | _NO_BEARING and value not in _ALLOWED.get(key, []):
            raise UserError(f"{folder / CONFIG}: {key}={value!r} is not implemented")
    files = [folder / _WEIGHTS, folder / "adapter_model.bin"]
    found = read_file(next((path for path in files if path.exists()), files[0]))
    layers = block_linears(model)
    modules = [name for name in layers if all(_key(model, f"{name}.lora_{m}.weight") in found for m in "AB")]
    names = [f"{name}.lora_{m}.weight" for name in modules for m in "AB"]
    ours = folders.record(folder / OURS)
    if ours:  # then it may also hold tensors of the base that training has changed
        names += [name for name in model.state_dict() if _key(model, name) in found]
    tensors = {name: found.pop(_key(model, name))() for name in names}
    if found:
        raise UserError(f"the adapter in {folder} has tensors that are not implemented: {', '.join(sorted(found)[:4])}")
    missing = [name for name in layers if name not in modules and _targets(config, model.hf_name(name))]
    if missing or not modules:
        which = f" for {model.hf_name(missing[0])}, which its config names" if missing else ""
        raise UserError(f"the adapter in {folder} is incomplete: it has no tensors{which}")
    r, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    return tensors, LoRA(
        r, alpha * math.sqrt(r) if config.get("use_rslora") else alpha, 0.0, modules, ours.get("use_4bit", False)
    )
