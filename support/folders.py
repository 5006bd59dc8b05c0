"""Which files in a folder are ours. A run, a sweep or shards may lie among a user's files.

Each folder that we write has a record in JSON, from which its other files follow. A record is known by its content, and
not by its name.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from support.errors import UserError
from support.files import read_json

Kind = Literal["run", "sweep", "shards"]  # one folder may hold several kinds
COMPLETE, PINNED = "TRAINING_COMPLETE", "PINNED"  # the marks of a finished run, and of a fine-tune's base
WHERE = ("step", "tokens", "flops", "train_seconds")  # in every line of a run's log
TABLES = {"depths.json": "sweep", "trace.json": "trace", "grid.json": "grid"}  # eval.py's, and where their rows are
_KNOWN_BY = {  # each of our JSON files, and entries that a user's file of that name would not have
    "config.json": "out_dir data_dir muon_lr eval_tokens save_interval keep_last trackio_space",
    "summary.json": "val_bpb train_seconds params_non_embedding",
    "state.json": "experiment files checksum",
    "looplab.json": "base use_4bit",
    "sweep.json": "trials keys",
    **dict.fromkeys(["meta.json", "progress.json"], "format key shards shard_tokens"),
    **dict.fromkeys(TABLES, "n_loops loss"),  # in their rows
}


def record(path: Path) -> dict[str, Any]:
    """The content of a JSON file if we wrote it; else nothing."""
    with suppress(UserError, OSError, LookupError, TypeError):
        content = read_json(path)
        entries = content[TABLES[path.name]][0] if path.name in TABLES else content
        if set(_KNOWN_BY[path.name].split()) <= set(entries):
            return content
    return {}


def draft(folder: Path, kind: Kind) -> Path:
    """Where new content is made that is to replace the folder's (see replacing.py)."""
    return folder / f".next-{kind}.partial"


def current(folder: Path, kind: Kind) -> Path:
    """Where to read the folder's content."""
    committed = draft(folder, kind).with_suffix("")
    return committed if committed.is_dir() else folder
