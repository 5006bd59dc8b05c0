"""Opening a model from any path or model id: a run, a checkpoint, an adapter, a Hugging Face folder or a Hub id."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from model import LanguageModel
from support import archs, replacing
from support.archs import WRAPPED
from support.data.tokenizer import Tokenizer, read_tokenizer
from support.errors import UserError, _as_user_error, note
from support.files import digest, file_digest, read_json, with_more_files
from support.hardware import World
from support.lora import LoRA, merge
from support.parallel import Weights, place
from support.published import adapter, hf, hub, wrapped
from support.published.hf_config import from_hf
from support.runs import checkpoint
from support.runs.legacy import _upgraded, same_content
from support.skeleton import skeleton

_ANOTHER_BASE = "--base names another copy, for eval.py, sample.py and export.py"


@dataclass
class Stored:
    """A model whose weights have not been read, nor even downloaded. A fine-tune's come with its adapter merged."""

    arch: str
    config: Any
    read_tokenizer: Callable[[], Tokenizer]
    weights: Callable[[], Weights]
    origin: dict[str, Any]  # `name`, `revision` and `hub`: how a fine-tune finds this very model again
    run: Path | None = None
    data: str | None = None  # the fingerprint of that run's data
    seed: int = 0  # under which the model was first built
    source: dict[str, str] = field(default_factory=dict)  # hashes of the files that defined it in training
    answers_rows: bool = False  # we trained it on rows with answers, through the chat template that it has now
    base_weights: Callable[[], Weights] | None = None  # if it holds only what was trained on top of those

    def check_depths(self, depths: Iterable[int]) -> None:
        model = self.skeleton()
        with _as_user_error(ValueError, after=how_to_loop(self.arch)):
            for n_loops in depths:
                model.check_depth(n_loops)

    def data_names(self) -> list[str | None]:
        """The `data` and `val_data` of its run."""
        config = read_json(self.run / "config.json") if self.run and (self.run / "config.json").exists() else {}
        return [config.get("data"), config.get("val_data")]

    def run_as(self, arch: str, **keys: Any) -> "Stored":
        """The same weights under other options, or under another arch that has the same tensors."""
        if arch == self.arch:
            return dataclasses.replace(self, config=self.config.with_keys(**keys))
        config = archs.stored_config(arch, dataclasses.asdict(self.config) | keys)
        return dataclasses.replace(self, arch=arch, config=config)

    def skeleton(self) -> LanguageModel:
        return skeleton(self.arch, self.config, self.seed)

    def load(self, world: World) -> LanguageModel:
        """Ready for inference."""
        model, weights = self.skeleton().requires_grad_(False).eval(), self.weights()
        checkpoint.note_changed_source(self.source, checkpoint.source_digests(model), "this model was trained")
        if unused := weights.keys() - model.state_dict().keys():
            note(f"not used by the model as it is now: {', '.join(sorted(unused)[:4])}{', ...' * (len(unused) > 4)}")
        place(model, weights, world)
        return model


def how_to_loop(arch: str) -> str:
    return "; loop_layers=a:b would repeat some of its layers" if arch in archs.REPEATED else ""


def lazy(tensors: dict[str, torch.Tensor]) -> Weights:
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def _local(folder: Path, revision: str) -> dict[str, Any]:
    return {"name": str(folder.resolve()), "revision": revision, "hub": False}


def _open_base(origin: dict[str, Any], beside: Path, instead: str | None) -> Stored:
    """The model that a fine-tune started from. A local one may have been moved together with the fine-tune."""
    if instead:
        note(f"base: {instead} stands in for {origin['name']}")
        return open_model(instead)
    if origin["hub"]:
        with _as_user_error(UserError, f"the base of {beside} can't be opened: ", f". {_ANOTHER_BASE}"):
            return open_model(origin["name"], origin["revision"])
    path = Path(origin["name"])
    tails = [Path(*path.parts[-n:]) for n in (1, 2, 3)]
    for folder in [path, *(parent / tail for parent in beside.resolve().parents[:3] for tail in tails)]:
        with suppress(UserError):
            other = folder.is_dir() and not beside.resolve().is_relative_to(folder)
            if other and same_content(origin["revision"], (base := open_model(str(folder))).origin["revision"]):
                return base
    raise UserError(
        f"{beside} holds only what was trained on top of {path}, which is gone or has changed. {_ANOTHER_BASE}"
    )


def _checkpoint(folder: Path, state: dict[str, Any], other_base: str | None) -> Stored:
    state = _upgraded(state)
    config = archs.checked_config(state["arch"], state["model"], folder)

    @cache
    def base_weights() -> Weights:
        return _open_base(state["base"], folder, other_base).weights()

    def weights() -> Weights:
        tensors, base = checkpoint.read_tensors(folder, "model"), base_weights() if state["base"] else {}
        return merge(stored.skeleton(), base, tensors, LoRA(**state["lora"])) if state["lora"] else base | lazy(tensors)

    origin = _local(folder, digest(state["files"]["model.pt"]))
    run = folder.parents[1] if folder.resolve().parent.name == "checkpoints" else None
    tokenizer = partial(read_tokenizer, folder / "tokenizer", as_trained=True)
    stored = Stored(state["arch"], config, tokenizer, weights, origin, run, state["experiment"]["data"])
    stored.base_weights = base_weights if state["base"] else None
    stored.seed, stored.source = state["seed"], state["source"]
    stored.answers_rows = state["experiment"]["train_on"] in ("assistant", "all")
    return stored


def _adapter(folder: Path, name: str, revision: str | None, other_base: str | None) -> Stored:
    base, ours = _open_base(adapter.base_of(folder), folder, other_base), adapter.our_record(folder)

    base_weights = cache(base.weights)

    def weights() -> Weights:
        hub.fetch(name, ["adapter_model.*"], revision)
        return merge(base.skeleton(), base_weights(), *adapter.read_adapter(folder, base.skeleton(), base.arch))

    def tokenizer() -> Tokenizer:
        if not (folder / "tokenizer.json").exists():
            return base.read_tokenizer()
        return read_tokenizer(folder, as_trained=True) if ours else read_tokenizer(folder, base=base.read_tokenizer)

    return dataclasses.replace(
        base.run_as(ours.get("arch", base.arch), **ours.get("model_keys", {})),
        read_tokenizer=tokenizer,
        weights=weights,
        base_weights=base_weights,
        origin=_origin(folder, name, "adapter_*"),
        run=None,
        data=None,
        answers_rows=bool(ours),
    )


def _origin(folder: Path, name: str, files: str) -> dict[str, Any]:
    if not Path(name).expanduser().is_dir():
        return {"name": name, "revision": folder.name, "hub": True}  # the cache names a snapshot by its commit
    paths = sorted(folder.glob(files))
    first = digest([file_digest(path) for path in paths[:2] if path.is_file()])
    more_weights = [path for path in paths[2:] if path.suffix in (".safetensors", ".bin") and path.is_file()]
    return _local(folder, with_more_files(first, more_weights))


def open_model(name: str, revision: str | None = None, base: str | None = None) -> Stored:
    """`base` is where an adapter's base model is, if not where the adapter says."""
    stored = _open(name, revision, base)
    if base and not stored.base_weights:
        raise UserError(f"base has no effect on {name}, which holds all its weights itself")
    return stored


def _open(name: str, revision: str | None, base: str | None) -> Stored:
    folder = replacing.current(hub.fetch(name, hub.SMALL_FILES, revision), "run")
    on_hub = not Path(name).expanduser().is_dir()
    revision = folder.name if on_hub else None
    if (folder / "state.json").exists():
        return _checkpoint(folder.resolve(), checkpoint.read_state(folder, skip="optimizer.pt"), base)
    if (folder / adapter.CONFIG).exists():
        return _adapter(folder, name, revision, base)
    if not (folder / "config.json").exists():
        raise UserError(f"{name} is no run, checkpoint, adapter or Hugging Face model: it has no config.json")
    raw = read_json(folder / "config.json")
    if "out_dir" in raw and "model_type" not in raw:
        run = replacing.current(hub.fetch(name, ["checkpoints/*"], revision), "run")
        stored = _checkpoint(*checkpoint.final(run), base)
        return dataclasses.replace(stored, origin=_origin(folder, name, "")) if on_hub else stored
    is_ours = wrapped.is_wrapped(raw)
    arch, config = wrapped.from_config(raw, name) if is_ours else from_hf(raw, name)
    if not is_ours and config.tie_embeddings and hf._has_a_head_of_its_own(folder, arch):
        note(f"{name} has a head of its own, which is used, though its config.json says that it is tied")
        arch, config = from_hf(raw | {"tie_word_embeddings": False}, name)

    def weights() -> Weights:
        saved = skeleton(arch, wrapped._as_saved(raw, name), stored.seed) if is_ours else stored.skeleton()
        return hf.read_weights(hf.weight_files(name, revision), WRAPPED if is_ours else arch, saved, name)

    stored = Stored(arch, config, partial(read_tokenizer, folder, name), weights, _origin(folder, name, "*model*"))
    stored.seed = raw.get("seed", 0) if is_ours else 0
    return stored
