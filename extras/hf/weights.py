"""Hugging Face's weight files, to and from our tensors, one tensor at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from model import LanguageModel
from support import hub
from support.errors import UserError, optional, require
from support.files import read_json, write_json
from support.placing import Weights, lazy
from support.restore import read_pickled

_COMPUTED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")  # buffers in older files
_FILE_BYTES = 4 << 30


class Naming(NamedTuple):
    """How a model's tensors are stored. A name of stacked experts has {} where the expert's number goes."""

    model: LanguageModel
    is_wrapped: bool = False  # in an export that brings our code, a model keeps its own names

    def theirs(self, name: str) -> str:
        return f"model.{name}" if self.is_wrapped else self.model.hf_name(name)

    def turned(self, name: str, tensor: Tensor) -> Tensor:
        is_turned = self.model.hf_transposes and not self.is_wrapped and name.startswith("layers.")
        return tensor.T if is_turned and tensor.ndim == 2 else tensor


def read_file(path: Path) -> Weights:
    if not path.is_file():
        raise UserError(f"{path} is missing")
    if path.suffix != ".safetensors":
        return lazy(read_pickled(path))
    safetensors = optional("safetensors", "reading a pretrained model")

    def read(key: str) -> Tensor:
        with safetensors.safe_open(path, "pt") as file:  # opened for each, or the map would hold a second copy
            return file.get_tensor(key)

    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: partial(read, key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    safetensors = optional("safetensors", "writing weights")
    try:
        optional("safetensors.torch", "writing weights").save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # which is how it reports a full disk
        raise UserError(f"could not write the weights in {path.parent}: {error}") from None


def weight_files(name: str, revision: str | None) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        folder = hub.fetch(name, [single, f"{single}.index.json"], revision)
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            parts = sorted({Path(part).name for part in read_json(index).get("weight_map", {}).values()})
            folder = hub.fetch(name, parts, revision)
            return [folder / part for part in parts]
    raise UserError(f"{name} has neither model.safetensors nor pytorch_model.bin, or offline, neither is cached")


def _read_all(files: list[Path], naming: Naming) -> Weights:
    """Under the names that transformers writes today."""
    found = {key: read for path in files for key, read in read_file(path).items() if not _COMPUTED.fullmatch(key)}
    prefix = naming.theirs("")
    found = {key if key.startswith((prefix, "lm_head")) else prefix + key: read for key, read in found.items()}
    if head := found.pop("lm_head.decoder.weight", None):  # DialoGPT's spelling
        found["lm_head.weight"] = head
    return found


def has_a_head_of_its_own(folder: Path, model: LanguageModel) -> bool:
    """By the files that are there already. transformers uses such a head, even if config.json says that it is tied."""
    with suppress(UserError):  # whatever is wrong with the files is reported when they are read
        found = _read_all(weight_files(str(folder), None), Naming(model))
        head, embeddings = found.get("lm_head.weight"), found.get(model.hf_name("embed_tokens.weight"))
        return bool(head and embeddings and not torch.equal(head(), embeddings()))
    return False


def read_weights(files: list[Path], naming: Naming, name: str) -> Weights:
    """The tensors of the model under our names. Any that are missing or left over are refused."""
    found, model = _read_all(files, naming), naming.model
    if model.lm_head is None and "lm_head.weight" in found:  # a tied matrix may be stored under either name
        found.setdefault(naming.theirs("embed_tokens.weight"), found["lm_head.weight"])
    real = {ours for ours, tensor in model.state_dict().items() if tensor.is_floating_point()}

    def take(key: str) -> Callable[[], Tensor]:
        if key not in found:
            raise UserError(f"{name} lacks the tensor {key}")
        return found.pop(key)

    def single(ours: str, read: Callable[[], Tensor]) -> Tensor:
        tensor = read()
        if ours in real and (tensor.element_size() < 2 or not tensor.is_floating_point()):
            raise UserError(f"{name}: {ours} is stored as {tensor.dtype}, which is not implemented")
        return naming.turned(ours, tensor)

    def stacked(ours: str, reads: list[Callable[[], Tensor]]) -> Tensor:
        return torch.stack([single(ours, read) for read in reads])

    weights: Weights = {}
    for ours, tensor in model.state_dict().items():
        if "{}" in (theirs := naming.theirs(ours)):
            weights[ours] = partial(stacked, ours, [take(theirs.format(i)) for i in range(len(tensor))])
        else:
            weights[ours] = partial(single, ours, take(theirs))
    if (head := found.pop("lm_head.weight", None)) and not torch.equal(head(), weights["embed_tokens.weight"]()):
        raise UserError(
            f"{name} has a head of its own, though its config.json says that it is tied. That shows only now that its "
            "weights are downloaded; run the same command again"
        )
    if (model.config.published or {}).get("num_nextn_predict_layers"):  # V3's extra layer only drafts tokens
        extra = f"model.layers.{model.config.n_layers}."
        found = {key: read for key, read in found.items() if not key.startswith(extra)}
    if found:
        raise UserError(f"{name} has tensors that are not implemented: {', '.join(sorted(found)[:4])}")
    return weights


def write_weights(folder: Path, naming: Naming, weights: Weights, dtype: torch.dtype) -> None:
    """As safetensors, in files of a few GB, so that the model is never whole in memory."""
    from huggingface_hub import split_state_dict_into_shards_factory

    def stored(ours: str) -> Iterator[tuple[str, Tensor]]:
        theirs, tensor = naming.theirs(ours), naming.turned(ours, weights[ours]())
        require(tensor.isfinite().all(), f"the tensor {ours} is not finite: the model has diverged, or is damaged")
        if tensor.is_floating_point() and not ours.endswith("selection_bias"):
            tensor = tensor.to(dtype)
        require(tensor.isfinite().all(), f"the tensor {ours} has values too large for {dtype}; choose another --dtype")
        for i, part in enumerate(tensor if "{}" in theirs else [tensor]):
            yield theirs.format(i), part.clone(memory_format=torch.contiguous_format)

    plan = split_state_dict_into_shards_factory(
        naming.model.state_dict(),
        get_storage_size=lambda tensor: tensor.numel() * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    index: dict[str, str] = {}
    for file, names in plan.filename_to_tensors.items():
        tensors = dict(pair for name in names for pair in stored(name))
        write_file(folder / file, tensors)
        index |= dict.fromkeys(tensors, file)
    if plan.is_sharded:
        write_json(folder / "model.safetensors.index.json", {"metadata": plan.metadata, "weight_map": index})
