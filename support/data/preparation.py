"""Making the token shards of a text. That can be interrupted, and replaces only what it wrote."""

import hashlib
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from support import folders, replacing
from support.data import corpus, shards
from support.data.char_tokenizer import char_tokenizer
from support.data.ledger import Ledger
from support.data.overlap import shared_tokens
from support.data.readers import Reader, readers_of, revision_of
from support.data.rows import Columns
from support.data.settings import DataSettings
from support.data.sources import BEAR_ON_TOKENS, Source
from support.data.tokenizer import TOKENIZER_FILES, Tokenizer
from support.errors import UserError, note, show
from support.files import atomic_write, lock_for, remove, write_json
from support.paths import shareable, shareable_options

MAX_VAL_TOKENS = 4_000_000


def write_shard(path: Path, arrays: Iterable[np.ndarray], dtype: str) -> dict[str, Any]:
    """Returns the shard's entry in meta.json."""
    state, length = hashlib.sha256(), 0
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        for array in arrays:
            data = array.astype(shards.DTYPES[dtype]).tobytes()
            file.write(data)
            state.update(data)
            length += len(array)
    return {"file": path.name, "tokens": length, "sha256": state.hexdigest()}


def _split(s: DataSettings, readers: dict[str, Reader], chars_per_token: int) -> dict[str, corpus.Documents]:
    """The training and validation documents. No text is in both, nor in training and in the corpus' test split."""
    columns, most = Columns.of(s).text_names(), MAX_VAL_TOKENS * chars_per_token
    splits = {name: partial(corpus.documents, read, columns, s.min_chars) for name, read in readers.items()}
    keys = {document.key for name in splits if name != "train" for document in splits[name](Ledger())}
    train: corpus.Documents = partial(corpus.without, splits["train"], keys)
    if "test" in splits:
        note(f"not used: the test split of {s.data}, which eval.py scores")
    if "val" in splits:
        return {"val": splits["val"], "train": train}
    train, val = corpus.hold_out(train, s.val_fraction, most, (s.max_tokens or math.inf) * chars_per_token)
    return {"val": val, "train": train}


def _write_split(folder: Path, split: str, arrays: Iterator[np.ndarray], meta: dict[str, Any], limit: float) -> None:
    """Add shards until the ids or the limit run out. After each, progress.json says where to carry on."""
    listed = meta["shards"][split]
    total = sum(shard["tokens"] for shard in listed)
    bar = tqdm(desc=f"encoding {split}", initial=total, unit="tok", unit_scale=True, mininterval=1, delay=2)

    def fill(first: np.ndarray) -> Iterator[np.ndarray]:
        nonlocal total
        end = min(total + meta["shard_tokens"], limit)
        for array in itertools.chain([first], arrays):
            yield (array := array[: int(min(len(array), limit - total))])
            total, meta["arrays"][split] = total + len(array), meta["arrays"][split] + 1
            bar.update(len(array))
            if total >= end:
                return

    with bar:
        while total < limit and (first := next(arrays, None)) is not None:
            listed.append(write_shard(folder / f"{split}_{len(listed):06d}.bin", fill(first), meta["dtype"]))
            write_json(folder / "progress.json", meta)
    meta[f"{split}_tokens"] = total


def _record(folder: Path) -> dict[str, Any]:
    """Of shards that we made here, or are making."""
    return folders.record(folder / "meta.json") or folders.record(folder / "progress.json")


def _written(folder: Path) -> list[Path]:
    if not (record := _record(folder)):
        return []
    in_flight = not (folder / "meta.json").exists()  # then a shard may stand that is not listed yet
    counts = {split: len(listed) + in_flight for split, listed in record["shards"].items()}
    names = [f"{split}_{i:06d}.bin" for split, count in counts.items() for i in range(count)]
    names += [
        f"tokenizer/{name}" for name in replacing.tokenizer_files(folder / "tokenizer", record.get("tokenizer_files"))
    ]
    names += [name for name in ("progress.json", "meta.json") if folders.record(folder / name)]
    return [folder / name for name in names if (folder / name).is_file()]


def _claim(folder: Path, key: str, overwrite: bool) -> Path:
    """Where to find or to make the shards: the folder, or a draft in it if others must stand until these do."""
    record = _record(folders.current(folder, "shards"))
    if record and record["key"] == key and not overwrite and folder / "meta.json" in _written(folder):
        needed = []  # the shards are there, and nothing will be written
    else:
        needed = [path for path in sorted(folder.iterdir()) if re.fullmatch(r"(train|val)(_\d{6})?\.bin", path.name)]
        needed += [folder / "meta.json", folder / "progress.json"]
        needed += [folder / "tokenizer" / name for name in TOKENIZER_FILES]
    replacing.claim(folder, "shards", _written, needed, "was not written by prepare_data.py")
    if not record or (record["key"] == key and not overwrite):
        return folder
    if not overwrite:
        raise UserError(f"{folder} holds other shards; choose another out_dir, or pass --overwrite=True")
    if _record(folders.draft(folder, "shards")).get("key") != key:
        remove(folders.draft(folder, "shards"))
    return folders.draft(folder, "shards")


def make(
    s: DataSettings, sources: list[Source], tokenizer: Tokenizer | None, folder: Path, key: str, overwrite: bool
) -> None:
    """With no tokenizer, one is made of the text's characters."""
    with lock_for(folder):  # other ranks and other runs wait here, and then find the work done
        place = _claim(folder, key, overwrite)
        if not (place / "meta.json").exists():
            _make_shards(s, sources, tokenizer, place, key)
        if place != folder:
            replacing.commit(folder, "shards", _written)


def _make_shards(s: DataSettings, sources: list[Source], tokenizer: Tokenizer | None, folder: Path, key: str) -> None:
    """From the last whole shard on, and from the revisions of Hub datasets that the first ones were made from."""
    meta = _record(folder)
    revisions = meta.get("revisions") or {name: revision_of(name) for name in (s.data, s.val_data) if name}
    readers = readers_of(s, sources, Columns.of(s).text_names(), revisions)
    splits = _split(s, readers, tokenizer.chars_per_token if tokenizer else 1)
    if tokenizer is None:
        chars: set[str] = set()
        for text in (text for read in splits.values() for doc in read(Ledger()) for text in doc.chunks()):
            chars.update(text)
        tokenizer = char_tokenizer("".join(sorted(chars)))
    meta = meta or {
        "format": shards.FORMAT,
        "dtype": "uint16" if tokenizer.vocab_size <= 2**16 else "uint32",
        "vocab_size": tokenizer.vocab_size,
        "tokenizer": shareable(tokenizer.name),
        "source": shareable_options({key: getattr(s, key) for key in ("data", "val_data", *BEAR_ON_TOKENS)}),
        "key": key,
        "shard_tokens": s.shard_tokens,
        "shards": {"train": [], "val": []},
        "arrays": {"train": 0, "val": 0},
    }
    meta |= {"revisions": revisions, "tokenizer_files": list(tokenizer.files)}
    write_json(folder / "progress.json", meta)
    tokenizer.save(folder / "tokenizer")
    ledger, cut = Ledger(), []
    for split, limit in (("train", s.max_tokens or math.inf), ("val", MAX_VAL_TOKENS)):
        arrays = corpus.encode_documents(splits[split](ledger), tokenizer, skip=meta["arrays"][split])
        _write_split(folder, split, arrays, meta, limit)
        arrays.close()
        if not meta[f"{split}_tokens"]:
            raise UserError(f"data={s.data} leaves no text for the {split} split ({'; '.join(ledger.lines())})")
        if meta[f"{split}_tokens"] >= limit:
            cut.append(f"not used: whatever follows the first {limit:,} tokens of the {split} split")
    del meta["arrays"]
    dtype = shards.DTYPES[meta["dtype"]]
    train, val = (
        shards.Tokens([shards.describe(folder / e["file"], dtype) for e in meta["shards"][split]])
        for split in ("train", "val")
    )
    meta["shared_tokens"] = shared_tokens(s, train, val, tokenizer)
    counts = ledger.counts("not used:") | ledger.counts("not trained on:")
    skipped = {unit.removeprefix("documents "): count for unit, count in counts.items()}
    write_json(folder / "meta.json", meta | {"skipped": skipped, "not_used": ledger.lines() + cut})
    remove(folder / "progress.json")
    sizes = f"{meta['train_tokens']:,} training and {meta['val_tokens']:,} validation tokens"
    show("\n  ".join([sizes, *ledger.lines(), *cut]), sys.stderr)
