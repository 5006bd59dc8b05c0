"""From the settings that name a text to its token shards, which are made once and then found again."""

import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import configurator
from model import require
from support import replacing
from support.data import corpus, shards
from support.data.sources import Reader, Source, open_source, revision_of
from support.data.splits import how_to_name
from support.data.tokenizer import TOKENIZER_FILES, Tokenizer, char_tokenizer, load_tokenizer, saved_files
from support.errors import UserError, note, printable
from support.files import digest, has_keys, lock_for, read_json, remove, write_json

MAX_VAL_TOKENS = 4_000_000
_BEAR_ON_TOKENS = ("val_fraction", "text_column", "encoding", "max_tokens", "min_chars")
_RECORD_KEYS = {"format", "key", "shards", "shard_tokens"}


@dataclass
class SourceSettings:
    data: str = ""  # a file, folder, glob, URL, Hub dataset (owner/name[:subset]), stdlib, or a folder of shards
    val_data: str | None = None  # validation data; none: the data's own split, or val_fraction of it
    val_fraction: float = 0.1  # the fraction that is held out when there is no validation data
    text_column: str | None = None  # the column that holds the text; none: text, content, document or body
    encoding: str | None = None  # of files that are neither UTF-8 nor UTF-16, such as cp1252
    data_dir: str = "data"  # where shards and downloads are kept
    guess_splits: bool = field(default=True, kw_only=True)  # by the names of files and folders, such as valid.txt

    def __post_init__(self) -> None:
        require(bool(self.data), "data is not set: give --data=PATH, or a config file")
        require(0 < self.val_fraction < 1, f"val_fraction={self.val_fraction} must be between 0 and 1")

    def open(self, columns: Any, revisions: dict[str, str | None] | None = None) -> list[Source]:
        """`data`, and `val_data` if it is given. `revisions` are those of Hub datasets, by name."""
        named = [key for key in ("text_column", "prompt_column", "response_column") if getattr(self, key, None)]
        open_one = partial(open_source, column_keys=named, guess_splits=self.guess_splits)
        names = [name for name in (self.data, self.val_data) if name]
        return [open_one(name, columns, self.encoding, self.data_dir, (revisions or {}).get(name)) for name in names]

    def readers(self, sources: list[Source]) -> dict[str, Reader]:
        """The splits that the data brings, with `val_data` in place of its validation split."""
        readers, *others = (source.splits() for source in sources)
        if "train" not in readers:
            raise UserError(f"data={self.data} has no training split; {how_to_name(self.data)}")
        for own in others:
            taken = next(split for split in ("val", "train", "test") if split in own)
            unused = [f"the {split} split of {self.val_data}" for split in own if split != taken]
            if unused := unused + [f"the val split of {self.data}"] * ("val" in readers):
                note(f"not used, since val_data is given: {', '.join(unused)}")
            readers = readers | {"val": own[taken]}
        return readers


@dataclass
class CorpusSettings(SourceSettings):
    tokenizer: str | None = None  # gpt2, bytes, char, or a pretrained model; none: that of the shards or model, or gpt2
    max_tokens: int | None = None  # stop reading the corpus after this many training tokens
    min_chars: int = 0  # leave out shorter documents
    shard_tokens: int = 100_000_000  # a shard ends soon after this many tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_tokens is None or self.max_tokens > 0, f"max_tokens={self.max_tokens} must be positive")
        require(self.shard_tokens > 0, f"shard_tokens={self.shard_tokens} must be positive")


def _split(s: CorpusSettings, sources: list[Source], chars_per_token: int) -> dict[str, corpus.Documents]:
    """The training and validation documents. No text is in both, nor in training and in the corpus' test split."""
    readers = s.readers(sources)
    columns, most = corpus.text_columns(s.text_column), MAX_VAL_TOKENS * chars_per_token
    splits = {name: partial(corpus.documents, read, columns, s.min_chars) for name, read in readers.items()}
    keys = {document.key for name in splits if name != "train" for document in splits[name](Counter())}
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
            listed.append(shards.write_shard(folder / f"{split}_{len(listed):06d}.bin", fill(first), meta["dtype"]))
            write_json(folder / "progress.json", meta)
    meta[f"{split}_tokens"] = total


def _record(folder: Path) -> dict[str, Any] | None:
    """The meta.json, or the progress.json, of shards that we made here."""
    paths = (folder / "meta.json", folder / "progress.json")
    return next((read_json(path) for path in paths if has_keys(path, _RECORD_KEYS)), None)


def _written(folder: Path) -> list[Path]:
    if not (record := _record(folder)):
        return []
    in_flight = not (folder / "meta.json").exists()  # then a shard may stand that is not listed yet
    counts = {split: len(listed) + in_flight for split, listed in record["shards"].items()}
    names = [f"{split}_{i:06d}.bin" for split, count in counts.items() for i in range(count)]
    names += [f"tokenizer/{name}" for name in saved_files(folder / "tokenizer", record.get("tokenizer_files"))]
    names += [name for name in ("progress.json", "meta.json") if has_keys(folder / name, _RECORD_KEYS)]
    return [folder / name for name in names if (folder / name).is_file()]


def _claim(folder: Path, key: str, overwrite: bool) -> Path:
    """Where to find or to make the shards: the folder, or a draft in it if others must stand until these do."""
    record = _record(replacing.current(folder, "shards"))
    if record and record["key"] == key and not overwrite and folder / "meta.json" in _written(folder):
        needed = []  # the shards are there, and nothing will be written
    else:
        needed = [path for path in sorted(folder.iterdir()) if re.fullmatch(r"(train|val)(_\d{6})?\.bin", path.name)]
        needed += [folder / "meta.json", folder / "progress.json"]
        needed += [folder / "tokenizer" / name for name in TOKENIZER_FILES]
    replacing._claim(folder, "shards", _written, needed, "was not written by prepare_data.py")
    if not record or (record["key"] == key and not overwrite):
        return folder
    if not overwrite:
        raise UserError(f"{folder} holds other shards; choose another out_dir, or pass --overwrite=True")
    if (_record(replacing.draft(folder, "shards")) or {}).get("key") != key:
        remove(replacing.draft(folder, "shards"))
    return replacing.draft(folder, "shards")


def prepare(
    s: CorpusSettings, tokenizer: Tokenizer | None = None, out_dir: str | None = None, overwrite: bool = False
) -> Path:
    """The folder with the shards for these settings, which are made unless they are there already."""
    if tokenizer is None and s.tokenizer != "char":
        tokenizer = load_tokenizer(s.tokenizer or "gpt2")
    sources = s.open(corpus.text_columns(s.text_column))
    settings = {key: getattr(s, key) for key in _BEAR_ON_TOKENS}
    used = [tokenizer.fingerprint, tokenizer.bos, tokenizer.eos] if tokenizer else "char"
    key = digest([shards.FORMAT, [source.identity for source in sources], settings, s.shard_tokens, used])
    name = re.sub(r"\W+", "_", Path(s.data).stem)[:40].strip("_") or "corpus"
    folder = Path(out_dir or Path(s.data_dir) / f"{name}-{key}").expanduser()
    with lock_for(folder):  # other ranks and other runs wait here, and then find the work done
        place = _claim(folder, key, overwrite)
        if not (place / "meta.json").exists():
            _make_shards(s, sources, tokenizer, place, key)
        else:
            _say_again(place)
        if place != folder:
            replacing.commit(folder, "shards", _written)
    return folder


def _say_again(folder: Path) -> None:
    if (not_used := read_json(folder / "meta.json").get("not_used")) is None:
        note(f"{folder} was made by release 0.1, which did not record what it left out; delete it to get a report")
    elif not_used:
        note("\n  ".join([f"as when {folder} was made:", *not_used]))


def _make_shards(s: CorpusSettings, sources: list[Source], tokenizer: Tokenizer | None, folder: Path, key: str) -> None:
    """From the last whole shard on, and from the revisions of Hub datasets that the first ones were made from."""
    meta = _record(folder)
    revisions = (meta or {}).get("revisions") or {name: revision_of(name) for name in (s.data, s.val_data) if name}
    if any(revisions.values()):
        sources = s.open(corpus.text_columns(s.text_column), revisions)
    splits = _split(s, sources, tokenizer.chars_per_token if tokenizer else 1)
    if tokenizer is None:
        chars: set[str] = set()
        for text in (text for read in splits.values() for doc in read(Counter()) for text in doc.chunks()):
            chars.update(text)
        tokenizer = char_tokenizer("".join(sorted(chars)))
    meta = meta or {
        "format": shards.FORMAT,
        "dtype": "uint16" if tokenizer.vocab_size <= 2**16 else "uint32",
        "vocab_size": tokenizer.vocab_size,
        "tokenizer": tokenizer.name,
        "source": {key: getattr(s, key) for key in ("data", "val_data", *_BEAR_ON_TOKENS)},
        "key": key,
        "shard_tokens": s.shard_tokens,
        "shards": {"train": [], "val": []},
        "arrays": {"train": 0, "val": 0},
    }
    meta |= {"revisions": revisions, "tokenizer_files": list(tokenizer.files)}
    write_json(folder / "progress.json", meta)
    tokenizer.save(folder / "tokenizer")
    skipped, cut = corpus.Skipped(), []
    for split, limit in (("train", s.max_tokens or math.inf), ("val", MAX_VAL_TOKENS)):
        arrays = corpus.encode_documents(splits[split](skipped), tokenizer, skip=meta["arrays"][split])
        _write_split(folder, split, arrays, meta, limit)
        arrays.close()
        if not meta[f"{split}_tokens"]:
            raise UserError(f"data={s.data} leaves no text for the {split} split (skipped: {dict(skipped)})")
        if meta[f"{split}_tokens"] >= limit:
            cut.append(f"not used: whatever follows the first {limit:,} tokens of the {split} split")
    del meta["arrays"]
    write_json(folder / "meta.json", meta | {"skipped": skipped, "not_used": skipped.lines() + cut})
    remove(folder / "progress.json")
    counts = f"{meta['train_tokens']:,} training and {meta['val_tokens']:,} validation tokens"
    tqdm.write(printable("\n  ".join([counts, *skipped.lines(), *cut])), sys.stderr)


def load_corpus(
    s: CorpusSettings, arguments: configurator.Arguments, required: Tokenizer | None = None
) -> tuple[Tokenizer, shards.Shards]:
    """The shards that `data` names or makes, and their tokenizer. A pretrained model's tokenizer is `required`."""
    if folder := shards.find_shards(s.data):
        made = ["val_data", "val_fraction", "text_column", "encoding", "max_tokens", "min_chars", "shard_tokens"]
        arguments.refuse_inert(dict.fromkeys([*made, "guess_splits"], "data that is in shards already"))
    found = shards.open_shards(folder or prepare(s, required))
    tokenizer = required or found.tokenizer or load_tokenizer(s.tokenizer or "gpt2")
    if (theirs := found.tokenizer) and theirs.fingerprint != tokenizer.fingerprint:
        raise UserError(f"data={s.data} was made with another tokenizer ({theirs.name}) than that of init_from")
    if required or (folder and found.tokenizer):
        refuse_another_tokenizer(s, arguments, tokenizer, "init_from" if required else "data")
    if folder and not found.tokenizer:
        shards.check_tokenizer(folder, tokenizer, is_named=bool(s.tokenizer))
    for split in (found.train, found.val):
        split.check(tokenizer.vocab_size)
    return tokenizer, found


def refuse_another_tokenizer(s: CorpusSettings, arguments: configurator.Arguments, own: Tokenizer, owner: str) -> None:
    if s.tokenizer in (None, own.name):
        return
    if s.tokenizer == "char" or load_tokenizer(str(s.tokenizer)).pieces != own.pieces:
        arguments.give_way("tokenizer", owner, f"contradicts {owner}, which brings its own ({own.name})")
        s.tokenizer = None
