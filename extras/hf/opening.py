"""Opening a Hugging Face model, a PEFT adapter or an export of ours, for `open_model` in loading/models.py."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from extras.hf import adapter, wrapped
from extras.hf.configs import from_hf
from extras.hf.weights import Naming, has_a_head_of_its_own, read_weights, weight_files
from extras.lora import merge
from loading.model_files import record_of
from loading.skeleton import skeleton
from loading.stored import Stored
from loading.tokenizers import read_tokenizer
from support import folders, hub
from support.data.tokenizer import OURS, Tokenizer
from support.errors import note, require
from support.files import digest, file_digest, read_json
from support.placing import Weights
from support.restore import with_more_files


def open_pretrained(folder: Path, name: str, revision: str | None) -> Stored:
    """`revision` is the commit, if it came from the Hub."""
    raw = read_json(folder / "config.json")
    is_ours = wrapped.is_wrapped(raw)
    arch, config = wrapped.from_config(raw, name) if is_ours else from_hf(raw, name)
    seed = raw.get("seed", 0) if is_ours else 0
    if not is_ours and config.tie_embeddings and has_a_head_of_its_own(folder, skeleton(arch, config)):
        note(f"{name} has a head of its own, which is used, though its config.json says that it is tied")
        arch, config = from_hf(raw | {"tie_word_embeddings": False}, name)

    def weights() -> Weights:
        saved = skeleton(arch, wrapped.as_saved(raw, name) if is_ours else config, seed)
        return read_weights(weight_files(name, revision), Naming(saved, is_ours), name)

    def tokenizer() -> Tokenizer:
        """export.py records what a model of ours was trained on."""
        if "_puzzles" in raw:
            from extras.puzzles.tokenizer import PuzzleTokenizer

            return PuzzleTokenizer({OURS: json.dumps(raw["_puzzles"]).encode()})
        return read_tokenizer(folder, name).trained_on(raw.get("_trained_on_chats"))

    return Stored(arch, config, tokenizer, weights, _origin(folder, name, revision, "*model*"), seed)


def base_of(folder: Path) -> dict[str, Any]:
    """The origin of an adapter's base model."""
    if ours := folders.record(folder / adapter.OURS):
        return ours["base"]
    config = read_json(folder / adapter.CONFIG)
    require(config.get("base_model_name_or_path"), f"{folder / adapter.CONFIG} does not name its base model")
    return {"name": config["base_model_name_or_path"], "revision": config.get("revision"), "hub": True}


def open_adapter(folder: Path, name: str, revision: str | None, base: Stored) -> Stored:
    ours = folders.record(folder / adapter.OURS)
    stored, base_weights = base.run_as(ours.get("arch", base.arch), **ours.get("model_keys", {})), cache(base.weights)

    def weights() -> Weights:
        hub.fetch(name, ["adapter_model.*"], revision)
        return merge(base.skeleton(), base_weights(), *adapter.read_adapter(folder, base.skeleton()))

    def tokenizer() -> Tokenizer:
        if not (folder / "tokenizer.json").exists():
            return base.read_tokenizer()
        if ours:
            known = record_of(folder)  # release 0.3's adapters don't say, but their run may
            return read_tokenizer(folder, as_trained=True).trained_on(known.get("trained_on_chats", True))
        return read_tokenizer(folder, base=base.read_tokenizer)

    origin = _origin(folder, name, revision, "adapter_*")
    return Stored(
        stored.arch,
        stored.config,
        tokenizer,
        weights,
        origin,
        base.seed,
        source=base.source,
        base_weights=base_weights,
    )


def _origin(folder: Path, name: str, revision: str | None, files: str) -> dict[str, Any]:
    if revision:
        return {"name": name, "revision": revision, "hub": True}
    paths = sorted(folder.glob(files))
    first = digest([file_digest(path) for path in paths[:2] if path.is_file()])
    more_weights = [path for path in paths[2:] if path.suffix in (".safetensors", ".bin") and path.is_file()]
    return {"name": str(folder.resolve()), "revision": with_more_files(first, more_weights), "hub": False}
