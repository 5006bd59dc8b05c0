"""Token shards on disk, read through np.memmap."""

import bisect
import hashlib
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support import folders
from support.data.tokenizer import Tokenizer
from support.errors import UserError, blaming, require
from support.files import digest

FORMAT = 1
DTYPES = {"uint16": "<u2", "uint32": "<u4"}
_CHECKED_AHEAD = 1 << 25  # tokens of each split; the rest are checked as they are read


class Shard(NamedTuple):
    path: Path
    dtype: str
    offset: int  # bytes of header
    length: int  # tokens


class Tokens:
    """The shards of one split, as one long sequence."""

    def __init__(self, files: list[Shard]) -> None:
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
    fingerprint: str  # of the tokens, wherever they lie
    shared_tokens: int | None = None  # of the validation split, with the training split; None: not known


def describe(path: Path, dtype: str, expected: int | None = None, offset: int = 0) -> Shard:
    require(path.is_file(), f"the shard {path} is missing")
    size = path.stat().st_size
    length, odd = divmod(size - offset, np.dtype(dtype).itemsize)
    if odd or expected not in (None, length):
        should = "a whole number of tokens" if expected is None else f"{expected:,} tokens"
        raise UserError(f"the shard {path} is truncated or damaged: its {size:,} bytes should hold {should}")
    return Shard(path, dtype, offset, length)


def bins_of(folder: Path, split: str) -> list[Path]:
    return sorted(path for path in folder.glob("*.bin") if split in path.stem.lower().replace("-", "_").split("_"))


def find_shards(data: str) -> Path | None:
    """The folder of shards that `data` names, if it does."""
    folder = folders.current(Path(data).expanduser(), "shards")
    if folder.suffix == ".bin" and folder.is_file():
        raise UserError(f"data: name the folder that holds the shards, {folder.parent}")
    if (folder / "progress.json").exists() and (folder / "tokenizer").is_dir() and not (folder / "meta.json").exists():
        raise UserError(f"the shards in {folder} are unfinished; run the same prepare_data.py command again")
    if ((folder / "meta.json").exists() and (folder / "tokenizer").is_dir()) or bins_of(folder, "train"):
        return folder
    if folder.is_dir() and (inside := next(folder.glob("*/train_000000.bin"), None)):
        raise UserError(f"data: {folder} is where shards are kept; name your own files, or shards, as {inside.parent}")
    return None


def open_shards(folder: Path, meta: dict[str, Any]) -> Shards:
    """Our own, which meta.json lists."""
    version = meta.get("format", FORMAT)
    require(version == FORMAT, f"the shards in {folder} have format {version}; this version reads format {FORMAT}")
    way_out = (
        ". To make the shards again, give prepare_data.py their settings and --overwrite=True; or if train.py made "
        f"them, delete {folder}"
    )
    with blaming(f"{folder / 'meta.json'} is damaged: ", (KeyError, TypeError)), blaming("", after=way_out):
        listed = [meta["shards"][split] for split in ("train", "val")]
        train, val = (Tokens([_unchanged(folder, entry, meta["dtype"]) for entry in split]) for split in listed)
        fingerprint = digest([[entry["sha256"] for entry in split] for split in listed])
    return Shards(train, val, fingerprint, meta.get("shared_tokens"))


def _unchanged(folder: Path, entry: dict[str, Any], dtype: str) -> Shard:
    shard = describe(folder / entry["file"], DTYPES[dtype], entry["tokens"])
    if shard.path.stat().st_ctime_ns >= (folder / "meta.json").stat().st_mtime_ns:  # hashing takes a second a GB
        with shard.path.open("rb") as file:
            is_the_same = entry["sha256"] in ("", hashlib.file_digest(file, "sha256").hexdigest())
        require(is_the_same, f"the shard {shard.path} has changed since it was written")
    return shard
