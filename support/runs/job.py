"""What a script hands to the training loop, and how a command line becomes its model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from configurator import Arguments, construct, keys
from model import LanguageModel
from support import archs
from support.batches import Rows
from support.data.tokenizer import Tokenizer
from support.errors import UserError
from support.files import read_json
from support.lora import LoRA
from support.runs import checkpoint
from support.runs.loading import Stored, open_model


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
    params: dict[str, int] = field(init=False)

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


def choose_model(arguments: Arguments, arch: str | None, base: Stored | None) -> tuple[str, Any, dict[str, Any]]:
    """The arch, its config, and the model's keys for config.json. A base model fixes all but its adjustable keys."""
    fixed: dict[str, Any] = {}
    if arch is not None and arch not in archs.ARCHS:
        raise UserError(f"arch takes {' or '.join(archs.ARCHS)}, but got {arch!r}")
    if base and arch and not issubclass(archs.classes(arch)[1], archs.classes(base.arch)[1]):
        raise UserError(f"arch={arch} contradicts init_from, which is a {base.arch} model; --arch=none keeps it so")
    arch = arch or (base.arch if base else "transformer")
    schema = archs.classes(arch)[0]
    for key in {key for other in archs.schemas() for key in keys(other)} & set(arguments.given) - set(keys(schema)):
        arguments.give_way(key, "arch", f"has no effect on arch={arch}")
    if base:
        fixed = dataclasses.asdict(base.config)
        for key in set(keys(schema)) - set(keys(type(base.config))):  # such as n_loops, when a dense model is looped
            fixed.pop(key, None)
        for key, value in arguments.values(schema).items():
            if key not in schema.adjustable and fixed.get(key, value) != value:
                arguments.give_way(key, "init_from", f"contradicts init_from, whose {key} is {fixed[key]}")
    given = arguments.values(schema)
    config = construct(schema, fixed | given)
    arguments.refuse_inert(config.inert())
    return arch, config, {key: getattr(schema, key) for key in keys(schema) if key not in fixed} | given
