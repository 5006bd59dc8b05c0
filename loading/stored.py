"""A trained model that has been found, and not yet loaded."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from loading.classes import classes
from loading.skeleton import skeleton
from model import LanguageModel
from support import archs, folders, paths, restore
from support.data.tokenizer import Tokenizer
from support.errors import note, require
from support.hardware import World
from support.moved_paths import restored
from support.options import filled
from support.placing import Weights, place


@dataclass(frozen=True)
class Stored:
    """A model whose weights have not been read, nor even downloaded. A fine-tune's come with its adapter merged."""

    arch: str
    config: Any
    read_tokenizer: Callable[[], Tokenizer]
    weights: Callable[[], Weights]
    origin: dict[str, Any]  # `name`, `revision` and `hub`: how a fine-tune finds this very model again
    seed: int = 0  # under which the model was first built
    run: Path | None = None
    data: str | None = None  # the fingerprint of that run's data
    source: dict[str, str] = field(default_factory=dict)  # hashes of the files that defined it in training
    rules: int = 0  # by which that data was read
    base_weights: Callable[[], Weights] | None = None  # if it holds only what was trained on top of those

    def run_options(self) -> dict[str, Any]:
        """The config.json of its run, if it has one."""
        return restored(folders.record(self.run / "config.json"), self.run) if self.run else {}

    def shareable_origin(self) -> dict[str, Any]:
        return self.origin | {"name": paths.shareable(self.origin["name"])}

    def data_names(self) -> list[str | None]:
        return [self.run_options().get(option) for option in ("data", "val_data")]

    def run_as(self, arch: str, **options: Any) -> "Stored":
        """The same weights under other options, or under another arch that has the same tensors."""
        if arch == self.arch:
            return replace(self, config=self.config.with_keys(**options))
        return replace(self, arch=arch, config=filled(classes(arch)[0], asdict(self.config) | options))

    def skeleton(self) -> LanguageModel:
        return skeleton(self.arch, self.config, self.seed)

    def load(self, world: World) -> LanguageModel:
        """Ready for inference."""
        model, weights = self.skeleton().requires_grad_(False).eval(), self.weights()
        restore.note_if_edited(self.source, model, "this model was trained")
        if unused := weights.keys() - model.state_dict().keys():
            note(f"not used by the model as it is now: {', '.join(sorted(unused)[:4])}{', ...' * (len(unused) > 4)}")
        place(model, weights, world)
        return model


def stored_config(arch: str, values: dict[str, Any], path: object) -> Any:
    """From all its fields, as a checkpoint has them, of which it may compute some itself."""
    is_known = arch in archs.ARCHS | archs.PRETRAINED_ONLY or archs.is_a_file(arch)
    require(is_known, f"{path} holds a model of arch={arch}, which this checkout does not have")
    schema = classes(arch)[0]
    unknown = ", ".join(sorted(values.keys() - {each.name for each in fields(schema)}))
    require(not unknown, f"{path} has the options {unknown}, which this version does not know")
    return filled(schema, values)
