"""What a script hands to the training loop: a model, and data that fits it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from configurator import keys
from model import LanguageModel
from support import archs
from support.batches import Rows
from support.data.tokenizer import Tokenizer
from support.errors import UserError
from support.files import read_json
from support.hardware import World, check_host_memory
from support.lora import LoRA
from support.nf4 import NF4Linear
from support.parallel import Weights, local, place
from support.runs import checkpoint
from support.runs.loading import Stored, lazy, open_model
from support.skeleton import _initial_values, skeleton

_KEYS_OF_THE_LOOP = ("loop_layers", "between_loops", "inject_alpha")


@dataclass
class Job:
    arch: str
    model: LanguageModel  # what `base` supplies is on the meta device
    tokenizer: Tokenizer
    train: Rows
    val: Rows
    fingerprint: str  # of the data
    model_keys: dict[str, Any]  # as the user gave them, for config.json
    base: Stored | None = None
    lora: LoRA | None = None
    packing: bool = False
    finish: Callable[..., dict[str, Any]] | None = None  # gets (run, score) after the last step; adds to the summary
    lora_draws_depths: bool = False  # else an adapter is trained at the one depth that it will be used at
    report: str = ""  # on the reading of the data
    params: dict[str, int] = field(init=False)
    _flags: set[str] = field(init=False, default_factory=set)  # the model's options that the command line itself set

    def __post_init__(self) -> None:
        modules = dict(self.model.named_modules())
        total = sum(p.numel() for p in self.model.parameters())
        tables = [m for name, m in modules.items() if isinstance(m, nn.Embedding) or name == "lm_head"]
        self.params = {
            "params": total,
            "params_non_embedding": total - sum(p.numel() for table in tables for p in table.parameters()),
            "params_active": total - sum(getattr(module, "n_idle", 0) for module in modules.values()),
            "params_trainable": sum(p.numel() for p in self.model.parameters() if p.requires_grad),
        }

    @cached_property
    def _new_tensors(self) -> list[str]:
        """Those that the base's architecture does not have, such as a retrofit's adapter between its loops."""
        if not self.base or self.lora:
            return []
        known = self.base.skeleton().state_dict()
        return [name for name in self.model.state_dict() if name not in known]

    def _describe_base(self) -> Iterator[str]:
        """The plan's lines on the tensors that the model and its base don't share."""
        if not self.base or self.lora:
            return
        tensors = self.model.state_dict()
        unused = [name for name in self.base.skeleton().state_dict() if name not in tensors]
        if self._new_tensors:
            yield f"new     not in init_from, so they start from their initial values: {_listed(self._new_tensors)}"
        if unused:
            yield f"unused  in init_from, but not in this model, so they are left out: {_listed(unused)}"

    def _starting_weights(self, seed: int) -> Weights:
        """The base's, and the initial values of the new tensors."""
        assert self.base
        tensors = self.model.state_dict()
        if not (unmade := [name for name in self._new_tensors if tensors[name].is_meta]):
            return self.base.weights()
        check_host_memory(sum(tensor.nbytes for tensor in tensors.values()), "the model's weights")
        return self.base.weights() | lazy(_initial_values(self.arch, self.model.config, seed, unmade))

    def score_as_base(self, score: Any, rows: Rows, **options: Any) -> dict[str, float]:
        """The base's scores, with its own class, loop and depth. `score` is a partial of `evaluate` for our model."""
        assert self.base
        own, base = self.model.config, self.base.config
        has_its_loop = all(getattr(own, key, None) == getattr(base, key, None) for key in _KEYS_OF_THE_LOOP)
        if self.arch != self.base.arch or not has_its_loop:
            base_model = self._base_model(score.keywords["layout"].world)
            score = partial(score.func, base_model, *score.args[1:], **score.keywords)
        return score(rows, n_loops=base.n_loops, **options)

    def _base_model(self, world: World) -> LanguageModel:
        """It has the options that this run changed, except for the loop's. It shares our frozen weights."""
        assert self.base
        inherited = set(keys(type(self.base.config))) - {"n_loops", *_KEYS_OF_THE_LOOP, *self.base.config.training_keys}
        base = self.base.run_as(self.base.arch, **{key: getattr(self.model.config, key) for key in inherited})
        model = base.skeleton().requires_grad_(False).eval()
        for name, layer in self.model.named_modules():
            if isinstance(layer, NF4Linear):
                model.set_submodule(name.removesuffix(".base_layer"), layer)
        frozen = {
            name.replace(".base_layer.", "."): p
            for name, p in self.model.named_parameters()
            if not p.requires_grad and local(p) is p  # and not sharded
        }
        model.load_state_dict(frozen, strict=False, assign=True)
        place(model, {name: read for name, read in base.weights().items() if name not in frozen}, world)
        return model


def _listed(names: list[str]) -> str:
    """With a star for the number of a layer."""
    return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))


def open_init_from(name: str, out_dir: str, overwrite: bool) -> Stored:
    """A resumed run keeps the revision that it began with, though the Hub or the base run may have moved on."""
    run = Path(out_dir).expanduser()
    if Path(name).expanduser().resolve().is_relative_to(run.resolve()):
        raise UserError(
            f"init_from={name} lies in out_dir; to resume, repeat the run's command, else choose another out_dir"
        )
    for step in [] if overwrite else checkpoint.steps_in(run)[::-1]:
        try:
            origin = read_json(checkpoint.folder_of(run, step) / "state.json")["origin"]
        except (UserError, OSError, KeyError):
            continue  # the run reports the damage when it opens its checkpoints
        if origin and origin["hub"] and origin["name"] == name:
            return open_model(name, origin["revision"])
        if origin and (kept := Path(origin["name"])).is_dir() and kept.parent.parent == Path(name).resolve():
            return open_model(str(kept))
    return open_model(name)


def build_model(arch: str, config: Any, base: Stored | None, seed: int, with_weights: bool) -> LanguageModel:
    """New, or ready for the base's weights. A plan needs no weights."""
    torch.manual_seed(seed)
    empty = skeleton(arch, config, base.seed if base else seed)
    if base or not with_weights:
        return empty
    check_host_memory(sum(p.nbytes for p in empty.parameters()), "the model's weights")
    torch.manual_seed(seed)
    return archs.classes(arch)[1](config)


def score_test_split(score: Callable[[Rows], dict[str, float]], test: Rows, prefix: str = "test") -> dict[str, float]:
    scores = score(test) if test else {}
    return {
        f"{prefix}_{key}": scores[key] for key in ("loss", "perplexity", "accuracy", "exact_match") if key in scores
    }
