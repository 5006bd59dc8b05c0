"""Opening a model from any path or model id: a run, a checkpoint, an adapter, a Hugging Face folder or a Hub id."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from model import LanguageModel
from support import archs, folders, hub, paths
from support.data.tokenizer import Tokenizer, read_tokenizer
from support.errors import UserError, blaming, note, require
from support.files import digest, read_json
from support.hardware import World
from support.lora import LoRA, merge
from support.parallel import Weights, lazy, place
from support.runs import checkpoint, code
from support.skeleton import skeleton
from support.upgrade import same_content

_ANOTHER_BASE = "--base names another copy, for eval.py, sample.py and export.py"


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
    earlier_rules: bool = False  # by which that data was read
    base_weights: Callable[[], Weights] | None = None  # if it holds only what was trained on top of those

    def run_options(self) -> dict[str, Any]:
        """The config.json of its run, if it has one."""
        return paths.restored(folders.record(self.run / "config.json"), self.run) if self.run else {}

    def shareable_origin(self) -> dict[str, Any]:
        return self.origin | {"name": paths.shareable(self.origin["name"])}

    def data_names(self) -> list[str | None]:
        return [self.run_options().get(option) for option in ("data", "val_data")]

    def run_as(self, arch: str, **options: Any) -> "Stored":
        """The same weights under other options, or under another arch that has the same tensors."""
        if arch == self.arch:
            return replace(self, config=self.config.with_keys(**options))
        return replace(self, arch=arch, config=archs.config_from(archs.classes(arch)[0], asdict(self.config) | options))

    def skeleton(self) -> LanguageModel:
        return skeleton(self.arch, self.config, self.seed)

    def load(self, world: World) -> LanguageModel:
        """Ready for inference."""
        model, weights = self.skeleton().requires_grad_(False).eval(), self.weights()
        code.note_if_edited(self.source, model, "this model was trained")
        if unused := weights.keys() - model.state_dict().keys():
            note(f"not used by the model as it is now: {', '.join(sorted(unused)[:4])}{', ...' * (len(unused) > 4)}")
        place(model, weights, world)
        return model


def open_model(name: str, revision: str | None = None, base: str | None = None) -> Stored:
    """`base` is where an adapter's base model is, if not where the adapter says."""
    folder = folders.current(hub.fetch(name, hub.SMALL_FILES, revision), "run")
    revision = None if Path(name).expanduser().is_dir() else folder.name  # the Hub's cache names it by its commit
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if (folder / "state.json").exists():
        stored = _open_checkpoint(folder.resolve(), checkpoint.read_state(folder, skip="optimizer.pt"), base)
    elif "out_dir" in config and "model_type" not in config:
        run = folders.current(hub.fetch(name, ["checkpoints/*"], revision), "run")
        stored = _open_checkpoint(*checkpoint.final(run), base)
        stored = replace(stored, origin={"name": name, "revision": revision, "hub": True}) if revision else stored
    elif config or (folder / "adapter_config.json").exists():
        from support.hf.opening import open_pretrained

        stored = open_pretrained(folder, name, revision, base)
    else:
        raise UserError(f"{name} is no run, checkpoint, adapter or Hugging Face model: it has no config.json")
    require(stored.base_weights or not base, f"base has no effect on {name}, which holds all its weights itself")
    return stored


def _open_checkpoint(folder: Path, state: dict[str, Any], other_base: str | None) -> Stored:
    @cache
    def base_weights() -> Weights:
        return open_base(state["base"], folder, other_base).weights() if state["base"] else {}

    def weights() -> Weights:
        tensors = checkpoint.read_tensors(folder, "model")
        if state["lora"]:
            return merge(stored.skeleton(), base_weights(), tensors, LoRA(**state["lora"]))
        return base_weights() | lazy(tensors)

    stored = Stored(
        state["arch"],
        archs.stored_config(state["arch"], state["model"], folder),
        lambda: read_tokenizer(folder / "tokenizer", as_trained=True).trained_on(state["trained_on_chats"]),
        weights,
        origin={"name": str(folder.resolve()), "revision": digest(state["files"]["model.pt"]), "hub": False},
        seed=state["seed"],
        run=folder.parents[1] if folder.resolve().parent.name == "checkpoints" else None,
        data=state["experiment"]["data"],
        source=state["source"],
        earlier_rules=state["earlier_rules"],
        base_weights=base_weights if state["base"] else None,
    )
    return stored


def open_base(origin: dict[str, Any], beside: Path, instead: str | None) -> Stored:
    """The model that a fine-tune started from. A local one may have been moved together with the fine-tune."""
    if instead:
        note(f"base: {instead} stands in for {origin['name']}")
        return open_model(instead)
    if origin["hub"]:
        with blaming(f"the base of {beside} can't be opened: ", after=f". {_ANOTHER_BASE}"):
            return open_model(origin["name"], origin["revision"])
    path = origin["name"]
    for folder in paths.candidates("base", path, beside):
        with suppress(UserError):
            other = folder.is_dir() and not beside.resolve().is_relative_to(folder.resolve())
            if other and same_content(origin["revision"], (base := open_model(str(folder))).origin["revision"]):
                return base
    raise UserError(
        f"{beside} holds only what was trained on top of {path}, which is gone or has changed. {_ANOTHER_BASE}"
    )
