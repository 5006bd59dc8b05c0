"""Token shards on disk: ours, nanoGPT's train.bin and val.bin, and llm.c's with their header."""

import bisect
import hashlib
import itertools
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from support import folders
from support.data.tokenizer import Tokenizer, char_tokenizer, read_tokenizer
from support.errors import UserError, note
from support.files import atomic_write, digest, file_digest, read_json, with_more_files

FORMAT = 1
_CHECKED_AHEAD = 1 << 25  # tokens of each split; the rest are checked as they are read
_DTYPES = {"uint16": "<u2", "uint32": "<u4"}
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first number of the header
_LLMC_TOKENIZERS = {"<u2": ("GPT-2", 262), "<u4": ("Llama 3", 279)}  # what that number promises, and its id of " the"


class _File(NamedTuple):
    path: Path
    dtype: str
    offset: int  # bytes of header
    length: int  # tokens


class Tokens:
    """The shards of one split, as one long sequence."""

    def __init__(self, files: list[_File]) -> None:
        self._files = [file for file in files if file.length]
        self._starts = [0, *itertools.accumulate(file.length for file in self._files)]
        self._limit, self._check_embedded = 2**32, lambda top: None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        (start, stop, _), parts = span.indices(len(self)), []
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            file, skip = self._files[index], start - self._starts[index]
            count = min(stop - start, file.length - skip)
            offset = file.offset + skip * np.dtype(file.dtype).itemsize
            # Mapped anew for each read: a map that stays open keeps every page that it has touched.
            parts.append(np.array(np.memmap(file.path, file.dtype, "r", offset, (count,))))
            if (top := parts[-1].max()) >= self._limit:
                raise UserError(
                    f"data: {file.path} holds the id {top}, beyond the tokenizer's vocabulary of {self._limit:,}; "
                    "name the tokenizer that made these shards"
                )
            self._check_embedded(int(top))
            start += count
        return np.concatenate(parts)

    def check(self, tokenizer: Tokenizer, n_embeddings: int | None) -> None:
        self._limit, self._check_embedded = tokenizer.vocab_size, lambda top: tokenizer.check_id(top, n_embeddings)
        for start in range(0, min(len(self), _CHECKED_AHEAD), 1 << 20):
            self[start : start + (1 << 20)]


class Shards(NamedTuple):
    train: Tokens
    val: Tokens
    tokenizer: Tokenizer | None  # None: the shards don't say
    fingerprint: str  # of the tokens, wherever they lie
    shared_tokens: int | None = None  # of the validation split, with the training split; None: not known


def write_shard(path: Path, arrays: Iterable[np.ndarray], dtype: str) -> dict[str, Any]:
    """Returns the shard's entry in meta.json."""
    state, length = hashlib.sha256(), 0
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        for array in arrays:
            data = array.astype(_DTYPES[dtype]).tobytes()
            file.write(data)
            state.update(data)
            length += len(array)
    return {"file": path.name, "tokens": length, "sha256": state.hexdigest()}


def _describe(path: Path, dtype: str, expected: int | None = None) -> _File:
    if not path.is_file():
        raise UserError(f"the shard {path} is missing")
    size, offset = path.stat().st_size, 0
    if expected is None and size >= 1024 and (header := np.fromfile(path, "<i4", 3))[0] in _LLMC_DTYPES:
        dtype, offset, expected = _LLMC_DTYPES[header[0]], 1024, int(header[2])
    length, odd = divmod(size - offset, np.dtype(dtype).itemsize)
    if odd or expected not in (None, length):
        should = "a whole number of tokens" if expected is None else f"{expected:,} tokens"
        raise UserError(f"the shard {path} is truncated or damaged: its {size:,} bytes should hold {should}")
    return _File(path, dtype, offset, length)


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
    first = _describe(_foreign(folder, "train")[0], "<u2")
    promised, the = _LLMC_TOKENIZERS[first.dtype] if first.offset else (None, 0)
    if promised and tokenizer.pieces[the : the + 1] != [b" the"]:
        clash = f"the header of {first.path} says that its ids are {promised}'s, but the tokenizer is {tokenizer.name}"
        if not is_named:
            raise UserError(f"{clash}. Give the text itself as data, or name the shards' tokenizer with --tokenizer")
        note(f"{clash}, as you named it")
    elif not promised and not is_named:
        note(f"the shards in {folder} don't say which tokenizer made them; they are read as {tokenizer.name}'s")


def _foreign(folder: Path, split: str) -> list[Path]:
    return sorted(path for path in folder.glob("*.bin") if split in path.stem.lower().replace("-", "_").split("_"))


def find_shards(data: str) -> Path | None:
    """The folder of shards that `data` names, if it does."""
    folder = folders.current(Path(data).expanduser(), "shards")
    if folder.suffix == ".bin" and folder.is_file():
        raise UserError(f"data: name the folder that holds the shards, {folder.parent}")
    if (folder / "progress.json").exists() and (folder / "tokenizer").is_dir() and not (folder / "meta.json").exists():
        raise UserError(f"the shards in {folder} are unfinished; run the same prepare_data.py command again")
    if ((folder / "meta.json").exists() and (folder / "tokenizer").is_dir()) or _foreign(folder, "train"):
        return folder
    if folder.is_dir() and (inside := next(folder.glob("*/train_000000.bin"), None)):
        raise UserError(f"data: {folder} is where shards are kept; name your own files, or shards, as {inside.parent}")
    return None


def _listed(folder: Path, entry: dict[str, Any], dtype: str) -> _File:
    """One of our own shards, if it is as it was written."""
    try:
        shard = _describe(folder / entry["file"], dtype, entry["tokens"])
        if shard.path.stat().st_ctime_ns < (folder / "meta.json").stat().st_mtime_ns:
            return shard  # untouched since it was listed, and hashing takes a second a GB
        with shard.path.open("rb") as file:
            if entry["sha256"] not in ("", hashlib.file_digest(file, "sha256").hexdigest()):
                raise UserError(f"the shard {shard.path} has changed since it was written")
    except UserError as error:
        raise UserError(
            f"{error}. To make the shards again, give prepare_data.py their settings and --overwrite=True; or if "
            f"train.py made them, delete {folder}"
        ) from None
    return shard


def tokens_of(folder: Path, meta: dict[str, Any]) -> list[Tokens]:
    """The training and the validation split of shards that have just been written."""
    dtype = _DTYPES[meta["dtype"]]
    return [
        Tokens([_describe(folder / entry["file"], dtype, entry["tokens"]) for entry in split])
        for split in meta["shards"].values()
    ]


def open_shards(folder: Path) -> Shards:
    folder = folders.current(folder, "shards")
    meta = read_json(folder / "meta.json") if (folder / "meta.json").exists() else {}
    if meta.get("format", FORMAT) != FORMAT:
        raise UserError(f"the shards in {folder} have format {meta['format']}; this version reads format {FORMAT}")
    try:
        dtype = _DTYPES[meta.get("dtype", "uint16")]
        if "shards" in meta:
            listed = [meta["shards"][split] for split in ("train", "val")]
            files = [[_listed(folder, entry, dtype) for entry in split] for split in listed]
            fingerprint = digest([[s["sha256"] for s in split] for split in listed])
            own = read_tokenizer(folder / "tokenizer", as_trained=True)
            return Shards(Tokens(files[0]), Tokens(files[1]), own, fingerprint, meta.get("shared_tokens"))
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / 'meta.json'} is damaged: {error!r}") from None
    if not meta and (folder / "tokenizer").is_dir():
        raise UserError(f"the shards in {folder} have no meta.json; prepare them again")
    paths = [_foreign(folder, split) for split in ("train", "val")]
    if "dtype" not in meta and paths[0] and not _describe(paths[0][0], dtype).offset and _is_uint32(paths[0][0]):
        note(f"the shards in {folder} look like uint32, and are read so unless a meta.json gives a dtype")
        dtype = _DTYPES["uint32"]
    if unused := sorted(path.name for path in set(folder.glob("*.bin")) - {*paths[0], *paths[1]}):
        note(f"not used: {len(unused):,} shards in {folder}, named neither train nor val: {', '.join(unused[:20])}")
    files = [[_describe(path, dtype) for path in split] for split in paths]
    if not files[1]:
        raise UserError(f"data: {folder} has no validation shard (val.bin, or *_val_*.bin)")
    tokenizer = _nanogpt_tokenizer(folder / "meta.pkl") if (folder / "meta.pkl").exists() else None
    ends = [[[f.length for f in split], file_digest(split[0].path), file_digest(split[-1].path)] for split in files]
    between = [file.path for split in files for file in split[1:-1]]
    return Shards(Tokens(files[0]), Tokens(files[1]), tokenizer, with_more_files(digest(ends), between))
