"""From a source to the records of its splits."""

import gc
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from support import hub
from support.data import splits
from support.data.finding import folder_of, is_on_the_hub, saved_parts
from support.data.records import Record, read_records
from support.data.rows import Row, numbered
from support.data.settings import DataSettings
from support.data.sources import Source
from support.data.text_files import TextFile, check_encoding, format_of
from support.errors import blaming, note, require

Reader = Callable[[], Iterator[Record]]


def readers_of(
    s: DataSettings, sources: list[Source], columns: Collection[str], revisions: dict[str, Any] | None = None
) -> dict[str, Reader]:
    """The splits that the data brings, with `val_data` in place of its validation split.

    `columns` are those that the caller can use, and `revisions` those of Hub datasets, by name.
    """
    readers, *others = (splits_of(s, source, columns, (revisions or {}).get(source.name)) for source in sources)
    require("train" in readers, f"data={s.data} has no training split; {splits.how_to_name(s.data)}")
    for own in others:
        taken = next(split for split in ("val", "train", "test") if split in own)
        if "val" in readers or len(own) > 1:
            note(f"since val_data is given, its {taken} split is the only validation data")
        readers = readers | {"val": own[taken]}
    return readers


def splits_of(
    s: DataSettings, source: Source, columns: Collection[str], revision: str | None = None
) -> dict[str, Reader]:
    """Of one source: "train", and "val" and "test" where it brings its own."""
    check_encoding(s.encoding)
    if not source.files:
        return _dataset_splits(source.name, revision)
    first, *others = (path for paths in source.files.values() for path in paths)
    if (s.text_column or s.prompt_column) and {*map(format_of, [first, *others])} == {"text"}:
        note(f"{'text_column' if s.text_column else 'prompt_column'}: no effect with {source.name}, a plain text")
    if format_of(first) == "text" and not (others or s.predates_0_4):
        like_rows = re.match(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:', next(TextFile(first, s.encoding).chunks(), ""))
        require(not like_rows, f"{first} is named as a text, but begins like JSON: rename it to .jsonl")

    def read(paths: list[Path]) -> Iterator[Record]:
        for path in paths:
            yield from read_records(path, columns, s.encoding)

    return {split: partial(read, paths) for split, paths in source.files.items()}


def revision_of(data: str) -> str | None:
    """The commit that a Hub dataset is at now. Other data has none."""
    if not is_on_the_hub(data):
        return None
    from huggingface_hub import dataset_info

    with hub.explaining(data):
        return hub.retried(dataset_info, data.partition(":")[0]).sha


def _dataset_rows(name: str, parts: dict[str, Any]) -> Iterator[Row]:
    for split, dataset in parts.items():
        rows = iter(dataset)
        try:
            with blaming(f"{name} could not be read to its end: ", Exception):
                yield from numbered(f"{name} ({split})", rows)
        finally:  # an Arrow scanner that is still open when Python exits can hang it
            rows.close()
            gc.collect()


def _dataset_splits(data: str, revision: str | None) -> dict[str, Reader]:
    import datasets

    folder, (_, subset, wanted, *_) = folder_of(data), [*data.split(":", 2), "", ""]
    with hub.explaining(data), blaming(f"data={data}: ", ValueError, f"\nName a subset as --data={folder}:SUBSET"):
        streams = {part.name: datasets.load_from_disk(str(part)) for part in saved_parts(folder)} or hub.retried(
            datasets.load_dataset, folder.as_posix(), subset or None, streaming=True, revision=revision
        )
    parts = saved_parts(folder)
    if parts and folder not in parts and (others := {*folder.iterdir()} - {*parts, folder / "dataset_dict.json"}):
        note(f"not used, as no part of the dataset: {', '.join(sorted(path.name for path in others))}")
    chosen = splits.of_dataset(list(streams), wanted, data)
    used = ", ".join(f"{'+'.join(names)} as {ours}" for ours, names in chosen.items())
    note(f"{folder} has the splits {', '.join(streams)}; read {used}")
    return {ours: partial(_dataset_rows, data, {n: streams[n] for n in names}) for ours, names in chosen.items()}
