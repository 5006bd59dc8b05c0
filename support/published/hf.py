"""Hugging Face's weight files, to and from our tensors, one tensor at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from model import LanguageModel
from support import archs
from support.archs import their_name
from support.errors import UserError, optional
from support.files import read_json, read_pickled, write_json
from support.parallel import Weights
from support.published import hub

_COMPUTED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")  # buffers in older files
_FILE_BYTES = 4 << 30


def _turned(arch: str, name: str, tensor: Tensor) -> Tensor:
    """GPT-2 stores its blocks' matrices transposed."""
    is_turned = archs.unlooped(arch) == "gpt2" and name.startswith("layers.") and tensor.ndim == 2
    return tensor.T if is_turned else tensor


def read_file(path: Path) -> Weights:
    if not path.is_file():
        raise UserError(f"{path} is missing")
    if path.suffix != ".safetensors":
        tensors = read_pickled(path)
        return {key: partial(tensors.__getitem__, key) for key in tensors}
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


def _read_all(files: list[Path], arch: str) -> Weights:
    """Under the names that transformers writes today."""
    found = {key: read for path in files for key, read in read_file(path).items() if not _COMPUTED.fullmatch(key)}
    prefix = their_name(arch, "")
    found = {key if key.startswith((prefix, "lm_head")) else prefix + key: read for key, read in found.items()}
    if head := found.pop("lm_head.decoder.weight", None):  # DialoGPT's spelling
        found["lm_head.weight"] = head
    return found


def _has_a_head_of_its_own(folder: Path, arch: str) -> bool:
    """By the files that are there already. transformers uses such a head, even if config.json says that it is tied."""
    with suppress(UserError):  # whatever is wrong with the files is reported when they are read
        found = _read_all(weight_files(str(folder), None), arch)
        head, embeddings = found.get("lm_head.weight"), found.get(their_name(arch, "embed_tokens.weight"))
        return bool(head and embeddings and not torch.equal(head(), embeddings()))
    return False


def read_weights(files: list[Path], arch: str, model: LanguageModel, name: str) -> Weights:
    """The tensors of `model` under our names. Any that are missing or left over are refused."""
    found = _read_all(files, arch)
    if model.lm_head is None and "lm_head.weight" in found:  # a tied matrix may be stored under either name
        found.setdefault(their_name(arch, "embed_tokens.weight"), found["lm_head.weight"])
    real = {ours for ours, tensor in model.state_dict().items() if tensor.is_floating_point()}

    def take(key: str) -> Callable[[], Tensor]:
        if key not in found:
            raise UserError(f"{name} lacks the tensor {key}")
        return found.pop(key)

    def single(ours: str, read: Callable[[], Tensor]) -> Tensor:
        tensor = read()
        if ours in real and (tensor.element_size() < 2 or not tensor.is_floating_point()):
            raise UserError(f"{name}: {ours} is stored as {tensor.dtype}, which is not implemented")
        return _turned(arch, ours, tensor)

    def stacked(ours: str, reads: list[Callable[[], Tensor]]) -> Tensor:
        return torch.stack([single(ours, read) for read in reads])

    weights: Weights = {}
    for ours, tensor in model.state_dict().items():
        if "{}" in (theirs := their_name(arch, ours)):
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


def write_weights(folder: Path, arch: str, weights: Weights, dtype: torch.dtype) -> None:
    """As safetensors, in files of a few GB, so that the model is never whole in memory."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for ours, read in weights.items():
            theirs, tensor = their_name(arch, ours), _turned(arch, ours, read())
            if not tensor.isfinite().all():
                raise UserError(f"the tensor {ours} is not finite: the model has diverged, or is damaged")
            if tensor.is_floating_point() and not ours.endswith("selection_bias"):
                tensor = tensor.to(dtype)
            if not tensor.isfinite().all():
                raise UserError(f"the tensor {ours} has values too large for {dtype}; choose another --dtype")
            for i, part in enumerate(tensor if "{}" in theirs else [tensor]):
                yield theirs.format(i), part.clone(memory_format=torch.contiguous_format)

    files: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        write_file(folder / str(len(files)), held)
        files.append(list(held))
        held.clear()

    for key, tensor in tensors():
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > _FILE_BYTES:
            flush()
        held[key], total = tensor, total + tensor.nbytes
    flush()
    names = [f"model-{i + 1:05d}-of-{len(files):05d}.safetensors" for i in range(len(files))]
    for i, file_name in enumerate(names):
        (folder / str(i)).rename(folder / (file_name if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        index = {key: file_name for file_name, keys in zip(names, files, strict=True) for key in keys}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": index})
