"""init_from: the model that a run starts from and is compared with, and which tensors the run has to store."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from configurator import Arguments
from loading.changes import for_training
from loading.models import open_model
from loading.skeleton import initial_values
from loading.stored import Stored
from model import LanguageModel
from support import folders
from support.data.sequences import Sequences, evenly_spaced
from support.errors import require, say
from support.files import digest
from support.hardware import World
from support.options import keys
from support.parallel import gathered, local
from support.placing import Weights, lazy, place, stored_name

_OF_THE_LOOP = ("loop_layers", "between_loops", "inject_alpha")


def open_base(
    name: str, run: Path, origin: Any, arguments: Arguments, arch: str | None, own: Collection[str], seed: int
) -> tuple["Base", dict[str, Any]]:
    """The base, and the model's options for config.json. `own` are the options of the script."""
    stored = _open_as_at_first(name, run, origin)
    arch, config, options = for_training(stored, arguments, arch, own)
    return Base(stored, arch, config, seed), options


def _open_as_at_first(name: str, run: Path, origin: dict[str, Any] | None) -> Stored:
    """A resumed run keeps the `origin` that it began with, though the Hub or the base run may have moved on."""
    is_inside = Path(name).expanduser().resolve().is_relative_to(run.resolve())
    way_out = "to resume, repeat the run's command, else choose another out_dir"
    require(not is_inside, f"init_from={name} lies in out_dir; {way_out}")
    if origin and origin["hub"] and origin["name"] == name:
        return open_model(name, origin["revision"])
    if origin and (kept := Path(name, "checkpoints", Path(origin["name"]).name).expanduser()).is_dir():
        return open_model(str(kept))
    return open_model(name)


@dataclass
class Base:
    stored: Stored
    arch: str  # of the model that is trained, which may add to the base's
    config: Any
    seed: int  # of the run
    lora: Any = None  # the adapters that sft_lora.py has added
    _borrowed: dict[str, Any] = field(default_factory=dict)  # a fingerprint of each frozen tensor that came from it

    def is_needed_by(self, model: LanguageModel) -> bool:
        """Then checkpoints leave out what is frozen."""
        return not all(p.requires_grad for p in model.parameters())

    def added_to(self, record: dict[str, Any], model: LanguageModel, draws_depths: bool) -> dict[str, Any]:
        """What a checkpoint says of its base."""
        origin = self.stored.shareable_origin()
        record["experiment"]["init_from"] = origin["revision"]
        if self.lora:
            record["lora"] = asdict(self.lora)
            record["experiment"] |= {"lora_targets": digest(self.lora.modules), "lora_draws_depths": draws_depths}
        return record | {
            "origin": origin,
            "base": origin if self.is_needed_by(model) else None,
            "seed": self.stored.seed,
        }

    def pin_for(self, model: LanguageModel) -> None:
        """Keep a checkpoint or an adapter from being pruned or replaced, if this run will refer to it."""
        folder = Path(self.stored.origin["name"])
        is_ours = (folder / "state.json").exists() or folders.record(folder / "looplab.json")
        if is_ours and self.is_needed_by(model) and not self.stored.origin["hub"]:
            with suppress(OSError):  # a folder that can't be written to is not being pruned either
                (folder / folders.PINNED).touch()

    def describe(self, model: LanguageModel) -> None:
        """Name the tensors that the model and its base don't share."""
        new, unused = self._not_shared(model)
        for names, remark in (new, "new     not in init_from"), (unused, "unused  in init_from, but not in this model"):
            if names:
                starred = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)  # a star for any layer
                say(f"{remark}: {', '.join(starred)}")

    def _not_shared(self, model: LanguageModel) -> tuple[list[str], list[str]]:
        if self.lora:
            return [], []
        own, known = model.state_dict(), self.stored.skeleton().state_dict()
        return [name for name in own if name not in known], [name for name in known if name not in own]

    def weights_for(self, model: LanguageModel, trained: Weights) -> Weights:
        """The base's, under those that a resumed run has `trained`, or a new one's initial values for its own parts."""
        of_base = self.stored.weights() if self.is_needed_by(model) or not trained else {}
        tensors = model.state_dict()
        if not trained and (new := [name for name in self._not_shared(model)[0] if tensors[name].is_meta]):
            trained = lazy(initial_values(self.arch, self.config, self.seed, new))
        self._borrowed = dict.fromkeys(of_base.keys() - trained.keys() if self.is_needed_by(model) else ())
        return of_base | trained

    def note_borrowed(self, model: LanguageModel) -> None:
        """Once the model has its weights."""
        frozen = {name: tensor for name, tensor in _tensors(model).items() if not tensor.requires_grad}
        self._borrowed = {name: _fingerprint(tensor) for name, tensor in frozen.items() if name in self._borrowed}

    def trained_tensors(self, model: LanguageModel) -> dict[str, Tensor]:
        """All but those that are still as the base has them. Training can change a frozen one, such as a buffer."""
        tensors, borrowed = _tensors(model).items(), self._borrowed
        return {
            name: tensor for name, tensor in tensors if name not in borrowed or borrowed[name] != _fingerprint(tensor)
        }

    def val_losses(self, model: LanguageModel, val: Sequences, tokens: int, score: Any, world: World) -> list[float]:
        """On the sample that the run validates on, and on the whole split, if that is more."""
        splits = [val] if (sample := evenly_spaced(val, tokens)) is val else [sample, val]
        losses = [self.scores(model, split, score, world)["loss"] for split in splits]
        say(f"the base model has val_loss {losses[-1]:.4f}")
        return losses

    def scores(self, model: LanguageModel, sequences: Sequences, score: Any, world: World) -> dict[str, float]:
        """`model` must not have been trained, or have been set back."""
        return score(self._as_it_was(model, world), sequences, n_loops=self.stored.config.default_depth())

    def _as_it_was(self, own: LanguageModel, world: World) -> LanguageModel:
        """The model with the base's class and loop, and this run's other options. It shares the frozen weights."""
        base = self.stored
        has_its_loop = all(getattr(own.config, key, None) == getattr(base.config, key, None) for key in _OF_THE_LOOP)
        if self.arch == base.arch and has_its_loop:
            return own
        inherited = set(keys(type(base.config))) - {"n_loops", "test_loops", *_OF_THE_LOOP, *base.config.training_keys}
        base = base.run_as(base.arch, **{key: getattr(own.config, key) for key in inherited})
        model = base.skeleton().requires_grad_(False).eval()
        for name, layer in own.named_modules():
            if hasattr(layer, "is_4bit"):
                model.set_submodule(name.removesuffix(".base_layer"), layer)
        unsharded = {
            stored_name(name): p for name, p in own.named_parameters() if not p.requires_grad and local(p) is p
        }
        model.load_state_dict(unsharded, strict=False, assign=True)
        place(model, {name: read for name, read in base.weights().items() if name not in unsharded}, world)
        return model


def _tensors(model: LanguageModel) -> dict[str, Tensor]:
    return {stored_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def _fingerprint(tensor: Tensor) -> tuple[float, float]:
    """Taken on the device, since the base may be large."""
    values = tensor.detach().float()
    return float(gathered(values.sum())), float(gathered(values.norm()))
