"""What earlier releases stored, brought up to today's format as it is read. No other file knows their formats.

    format 1    releases 0.1 to 0.3, which can be told apart only by the entries that they lack
    format 2    a checkpoint holds the frozen tensors that training has changed, and no absolute path
    format 3    the progress has the budget's history

A run also keeps the `rules` of the format that it began in, which DataSettings tells apart by release.

To change a format, raise FORMAT in checkpoint.py, add a step to `upgrade`, and keep a folder of the old one in tests/.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from support import code, folders
from support.data.records import read_records
from support.data.rows import ANSWERS, TURNS, Columns, Row
from support.errors import UserError

_OURS_IN_0_4 = ("support/", "model.py", "ultron.py", "repeated.py", "looped_qwen.py", "train.py", "tasks.py")
_READ_DIFFERENTLY = (
    "If your files are the same, they are now read differently. Release 0.1, which began this run, misread marks "
    "such as train: false, history in a prompt, chosen answers, thinking, tools, the splits of folders and datasets, "
    "compressed files, uint32 shards and some tokenizers' files (docs/data.md)"
)
_GUESSED = (
    "If your files are the same, they are now read differently. The release that began this run guessed at shapes "
    "which are now refused or reported as unused, and kept chats that spell a special token (CHANGELOG.md)"
)


def upgrade(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """From the content of the state.json of the checkpoint in this folder."""
    return _checkpoint_from_2(_checkpoint_from_1(state, folder) if state.get("format", 1) == 1 else state, folder)


def _checkpoint_from_2(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    # max_flops bought steps at their expected cost, and the run keeps those. Its config.json has that budget, unless
    # the run had finished, and was then given a larger one under which it has not saved yet
    progress, max_flops = (
        state["progress"],
        folders.record(folder.resolve().parent.parent / "config.json").get("max_flops"),
    )
    is_of_an_extension = progress["step"] == progress["steps"] and progress["flops"] < 0.75 * (max_flops or 0)
    budget = {"max_flops": None if is_of_an_extension else max_flops, "earlier_budgets": state["earlier_budgets"]}

    # Our own files have changed since, in ways that are tested to change no result
    source = {}
    for name, digest in state["source"].items():
        is_ours = name.startswith(_OURS_IN_0_4) and name.endswith(".py")
        source[f"{name} of 0.4" if is_ours else name.rpartition("/")[2]] = digest
    progress = {key: value for key, value in progress.items() if key != "first_loss"}
    rules = 1 if state["earlier_rules"] else 2
    return {"if_the_data_differs": _GUESSED} | state | {"progress": progress | budget, "source": source, "rules": rules}


def _checkpoint_from_1(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    experiment, source = state["experiment"], state["source"]
    # Files were hashed with their comments, and ours differ between releases, so they are compared only within one
    release = "0.3" if "positions.py" in source else "0.2"
    predates = [] if "depth_per" in experiment else ["depth_per"]  # which our config files have set since 0.3
    return (
        {"seed": experiment["seed"], "earlier_budgets": []}
        | state
        | {
            "experiment": {"train_on": "text", "lora_draws_depths": False} | experiment,
            "progress": {"shallow_steps": 0, "departure": "", "predates": predates} | state["progress"],
            "source": {f"{name} of {release}": digest for name, digest in source.items()},
            "earlier_rules": True,
            "trained_on_chats": experiment.get("train_on") in ("assistant", "all") and not _had_plain_text(folder),
            "if_the_data_differs": _GUESSED if "reading" in state else _READ_DIFFERENTLY,
        }
    )


def _had_plain_text(folder: Path) -> bool:
    """These runs did not record whether their rows were chats, so we look at the first, if its file is still there."""
    options = folders.record(folder.resolve().parent.parent / "config.json")
    path = Path(options.get("data", ""))
    if options.get("text_column") or not path.is_file() or options.get("prompt_column"):
        return bool(options.get("text_column"))
    with suppress(UserError, StopIteration):
        first = next(read_records(path, Columns().names(), options.get("encoding")))
        return not (isinstance(first, Row) and first.fields.keys() & {*TURNS, *ANSWERS})
    return False


def upgrade_export(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Until 0.5 it had no hashes, but it has the model's file, in which only the imports were made relative."""
    if "source" in config or not (file := folder / Path(str(config.get("arch"))).name).is_file():
        return config
    source = file.read_bytes().replace(b"from .support_", b"from support.")
    source = source.replace(b"from . import support_", b"from support import ").replace(b"from . import", b"import")
    return config | {"source": code.hashes({file.name: source.replace(b"from .", b"from ")})}


def upgrade_sweep(state: dict[str, Any]) -> dict[str, Any]:
    """From format 1. Release 0.2 wrote the loss on test_data over a run's own, but not over its perplexity."""
    losses = {}
    for trial in state["trials"]:
        loss, own_perplexity = trial.figures.get("test_loss"), trial.figures.get("test_perplexity", 0)
        if loss is not None and not math.isclose(math.exp(loss), own_perplexity):
            losses[trial.folder.as_posix()] = loss
    return state | {"test": state.get("test") or {"data": "", "losses": losses}}
