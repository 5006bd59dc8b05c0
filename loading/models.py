"""Opening a model from any path or model id: a run, a checkpoint, an adapter, a Hugging Face folder or a Hub id."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from loading.model_files import load_recorded, record_of
from loading.stored import Stored, stored_config
from loading.tokenizers import read_tokenizer
from support import folders, hub, restore
from support.errors import UserError, blaming, note, require
from support.files import digest, read_json
from support.moved_paths import candidates
from support.placing import Weights, lazy
from support.restore import same_content

_ANOTHER_BASE = "--base names another copy, for eval.py, sample.py and export.py"


def open_model(name: str, revision: str | None = None, base: str | None = None) -> Stored:
    """`base` is where an adapter's base model is, if not where the adapter says."""
    folder = folders.current(hub.fetch(name, hub.SMALL_FILES, revision), "run")
    revision = None if Path(name).expanduser().is_dir() else folder.name  # the Hub's cache names it by its commit
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    load_recorded(record_of(folder), folder)
    if (folder / "state.json").exists():
        stored = _open_checkpoint(folder.resolve(), restore.read_state(folder, skip="optimizer.pt"), base)
    elif "out_dir" in config and "model_type" not in config:
        run = folders.current(hub.fetch(name, ["checkpoints/*"], revision), "run")
        stored = _open_checkpoint(*restore.final(run), base)
        stored = replace(stored, origin={"name": name, "revision": revision, "hub": True}) if revision else stored
    elif (folder / "adapter_config.json").exists():
        from extras.hf.opening import base_of, open_adapter

        stored = open_adapter(folder, name, revision, open_base(base_of(folder), folder, base))
    elif config:
        from extras.hf.opening import open_pretrained

        stored = open_pretrained(folder, name, revision)
    else:
        raise UserError(f"{name} is no run, checkpoint, adapter or Hugging Face model: it has no config.json")
    require(stored.base_weights or not base, f"base has no effect on {name}, which holds all its weights itself")
    return stored


def _open_checkpoint(folder: Path, state: dict[str, Any], other_base: str | None) -> Stored:
    load_recorded(state, folder)

    @cache
    def base_weights() -> Weights:
        return open_base(state["base"], folder, other_base).weights() if state["base"] else {}

    def weights() -> Weights:
        tensors = restore.read_tensors(folder, "model")
        if state["lora"]:
            from extras.lora import LoRA, merge

            return merge(stored.skeleton(), base_weights(), tensors, LoRA(**state["lora"]))
        return base_weights() | lazy(tensors)

    stored = Stored(
        state["arch"],
        stored_config(state["arch"], state["model"], folder),
        lambda: read_tokenizer(folder / "tokenizer", as_trained=True).trained_on(state["trained_on_chats"]),
        weights,
        origin={"name": str(folder.resolve()), "revision": digest(state["files"]["model.pt"]), "hub": False},
        seed=state["seed"],
        run=folder.parents[1] if folder.resolve().parent.name == "checkpoints" else None,
        data=state["experiment"]["data"],
        source=state["source"],
        rules=state["rules"],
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
    for folder in candidates("base", path, beside):
        with suppress(UserError):
            other = folder.is_dir() and not beside.resolve().is_relative_to(folder.resolve())
            if other and same_content(origin["revision"], (base := open_model(str(folder))).origin["revision"]):
                return base
    raise UserError(
        f"{beside} holds only what was trained on top of {path}, which is gone or has changed. {_ANOTHER_BASE}"
    )
