"""Other programs' shards: nanoGPT's train.bin and val.bin, and llm.c's with their header."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from support.data.char_tokenizer import char_tokenizer
from support.data.shards import DTYPES, Shard, Shards, Tokens, bins_of, describe
from support.data.tokenizer import Tokenizer
from support.errors import UserError, note, require
from support.files import digest, file_digest
from support.restore import with_more_files

_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first number of the header
_LLMC_TOKENIZERS = {"<u2": ("GPT-2", 262), "<u4": ("Llama 3", 279)}  # what that number promises, and its id of " the"


def open_foreign(folder: Path, meta: dict[str, Any]) -> tuple[Shards, Tokenizer | None]:
    """The shards, and their tokenizer if they bring it."""
    paths = [bins_of(folder, split) for split in ("train", "val")]
    require(all(paths), f"data: {folder} needs a shard of each split, as train.bin and val.bin, or *_val_*.bin")
    dtype = DTYPES.get(meta.get("dtype", "uint16"), "")
    require(dtype, f"{folder / 'meta.json'} is damaged: its dtype must be uint16 or uint32")
    if "dtype" not in meta and not _with_header(paths[0][0], dtype).offset and _is_uint32(paths[0][0]):
        note(f"the shards in {folder} look like uint32, and are read so unless a meta.json gives a dtype")
        dtype = DTYPES["uint32"]
    if unused := sorted(path.name for path in set(folder.glob("*.bin")) - {*paths[0], *paths[1]}):
        note(f"not used: {len(unused):,} shards in {folder}, named neither train nor val: {', '.join(unused[:20])}")
    files = [[_with_header(path, dtype) for path in split] for split in paths]
    tokenizer = _nanogpt_tokenizer(folder / "meta.pkl") if (folder / "meta.pkl").exists() else None
    ends = [[[f.length for f in split], file_digest(split[0].path), file_digest(split[-1].path)] for split in files]
    between = [file.path for split in files for file in split[1:-1]]
    return Shards(Tokens(files[0]), Tokens(files[1]), with_more_files(digest(ends), between)), tokenizer


def _with_header(path: Path, dtype: str) -> Shard:
    """As llm.c's header says, if the shard has one."""
    if path.stat().st_size >= 1024 and (header := np.fromfile(path, "<i4", 3))[0] in _LLMC_DTYPES:
        return describe(path, _LLMC_DTYPES[header[0]], int(header[2]), offset=1024)
    return describe(path, dtype)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading that would run code")


def _nanogpt_tokenizer(path: Path) -> Tokenizer:
    try:
        with path.open("rb") as file:
            itos = _DataOnly(file).load()["itos"]
        if any(len(itos[i]) != 1 for i in range(len(itos))):
            raise ValueError("its tokens are not single characters")
        return char_tokenizer("".join(itos[i] for i in range(len(itos))))
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is not a character vocabulary of nanoGPT's: {error}") from None


def _is_uint32(path: Path) -> bool:
    """For a shard that does not say. Read as 16 bits, every second id would be an upper half, and so tiny."""
    halves = np.fromfile(path, "<u2", 1 << 16)
    lower, upper = halves[0::2], halves[1::2]
    return path.stat().st_size % 4 == 0 and len(halves) >= 32 and upper.max() < min(lower.max() / 2, 16)


def check_tokenizer(folder: Path, tokenizer: Tokenizer, is_named: bool) -> None:
    """For shards that bring none. A user who names one is taken at their word."""
    first = _with_header(bins_of(folder, "train")[0], "<u2")
    promised, the = _LLMC_TOKENIZERS[first.dtype] if first.offset else (None, 0)
    if promised and tokenizer.pieces[the : the + 1] != [b" the"]:
        clash = f"the header of {first.path} says that its ids are {promised}'s, but the tokenizer is {tokenizer.name}"
        if not is_named:
            raise UserError(f"{clash}. Give the text itself as data, or name the shards' tokenizer with --tokenizer")
        note(f"{clash}, as you named it")
    elif not promised and not is_named:
        note(f"the shards in {folder} don't say which tokenizer made them; they are read as {tokenizer.name}'s")
