"""LoRA (arXiv 2106.09685): y = W x + (alpha / r) B A x with W frozen. Adding it to a model, and merging it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from extras.nf4 import NF4Linear, round_trip
from model import LanguageModel
from support.errors import UserError
from support.placing import Weights, lazy


@dataclass
class LoRA:
    r: int
    alpha: float
    dropout: float
    modules: list[str]  # the adapted layers, by our names
    use_4bit: bool = False  # every linear layer of the blocks is NF4, adapted or not


class LoRALinear(nn.Module):
    def __init__(self, base: nn.Linear, lora: LoRA) -> None:
        super().__init__()
        self.base_layer, self.scale = base, lora.alpha / lora.r
        self.drop = nn.Dropout(lora.dropout)
        self.lora_A = nn.Linear(base.in_features, lora.r, bias=False)
        self.lora_B = nn.Linear(lora.r, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        out = self.base_layer(x)
        low = self.lora_A(self.drop(x)).flatten(0, -2)
        return torch.addmm(out.flatten(0, -2), low, self.lora_B.weight.T, alpha=self.scale).view_as(out)


def block_linears(model: LanguageModel) -> dict[str, nn.Linear]:
    inside = {module for block in model.blocks() for module in block.modules()}
    return {name: layer for name, layer in model.named_modules() if layer in inside and isinstance(layer, nn.Linear)}


def find_targets(model: LanguageModel, targets: tuple[str, ...]) -> list[str]:
    """The layers that these names mean to PEFT: whole parts at the end of a layer's Hugging Face name."""
    names = {name: model.hf_name(name) for name in block_linears(model)}
    found: set[str] = set()
    for target in targets or ["auto"]:
        ending = {"auto": rf".*\.({model.lora_targets})", "all-linear": ".*"}.get(
            target, rf"(.*\.)?{re.escape(target)}"
        )
        if not (matches := {name for name, theirs in names.items() if re.fullmatch(ending, theirs)}):
            options = ", ".join(sorted({theirs.rpartition(".")[2] for theirs in names.values()}))
            raise UserError(f"lora_targets: no linear layer of the blocks is named {target}; there are {options}")
        found |= matches
    return [name for name in names if name in found]


def add_lora(model: LanguageModel, lora: LoRA) -> None:
    """Freeze a model whose weights are not loaded yet, and give it adapters."""
    for name, old in block_linears(model).items() if lora.use_4bit else []:
        model.set_submodule(name, NF4Linear(old.in_features, old.out_features, old.bias is not None, device="meta"))
    model.requires_grad_(False)
    for name, layer in block_linears(model).items():
        if name in lora.modules:
            model.set_submodule(name, LoRALinear(layer, lora))


def merge(model: LanguageModel, base: Weights, adapter: dict[str, Tensor], lora: LoRA) -> Weights:
    """The base's weights with the adapter folded in: after 4-bit training, into the dequantised ones.

    The `adapter` also has any tensors of the base that training has changed, such as a running mean.
    """

    def dequantized(read: Callable[[], Tensor]) -> Tensor:
        return round_trip(read())

    def adapted(read: Callable[[], Tensor], name: str) -> Tensor:
        weight, a, b = read(), adapter[f"{name}.lora_A.weight"], adapter[f"{name}.lora_B.weight"]
        if (a.shape, b.shape) != ((lora.r, weight.size(1)), (weight.size(0), lora.r)):
            raise UserError(f"the adapter's matrices for {name} don't fit its base model at r={lora.r}")
        return torch.addmm(weight.float(), b.float(), a.float(), alpha=lora.alpha / lora.r)

    weights = base | lazy({name: tensor for name, tensor in adapter.items() if ".lora_" not in name})
    for name in block_linears(model) if lora.use_4bit else []:
        weights[f"{name}.weight"] = partial(dequantized, weights[f"{name}.weight"])
    for name in lora.modules:
        weights[f"{name}.weight"] = partial(adapted, weights[f"{name}.weight"], name)
    return weights
