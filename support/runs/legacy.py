"""The rules that only the run folders of earlier releases need."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from support import archs

READING = 2  # the version of the readers of users' data. Release 0.1 was version 1, and did not record it
_FILES_OF_0_2 = ("model.py", "ultron.py", "repeated.py", "looped_qwen.py", "kernels.py", "deepseek.py", "gpt2.py")
_NEW_IN_OUR_CONFIGS = ("depth_per",)  # options that config/ sets, and that release 0.2 did not have
_CORRECTED = (
    "If your files are the same, they are now read differently. Release 0.1, which began this run, misread marks "
    "such as train: false, history in a prompt, chosen answers, thinking, tools, the splits of folders and datasets, "
    "compressed files, uint32 shards and some tokenizers' files (docs/data.md)"
)


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state, with the entries that release 0.1 did not write."""
    experiment = {"train_on": "text", "lora_draws_depths": False} | state["experiment"]
    progress = {"shallow_steps": 0, "departure": ""} | state["progress"]
    missing = {"reading": 1, "seed": experiment["seed"], "earlier_budgets": []}
    return missing | state | {"experiment": experiment, "progress": progress}


def _with_defaults(state: dict[str, Any], settings: Any, arch: str) -> dict[str, Any]:
    """A checkpoint from before an option existed was made with that option's default."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    if state["arch"] == arch:  # built, since a default may stand for a value that other options decide
        defaults |= dataclasses.asdict(archs.stored_config(arch, state["model"]))
    progress = {"predates": [key for key in _NEW_IN_OUR_CONFIGS if key not in state["experiment"]]} | state["progress"]
    return _upgraded(state | {"experiment": defaults | state["experiment"], "progress": progress})


def _kept_defaults(state: dict[str, Any], flags: Collection[str]) -> dict[str, Any]:
    """A run that began before its config file set an option goes on as it was. A flag gets no such leniency."""
    return {key: state["experiment"].get(key) for key in state["progress"]["predates"] if key not in flags}


def same_content(recorded: str | None, now: str | None) -> bool:
    """Release 0.1 left some files out of its fingerprints (see `with_more_files`), so compare as far as it went."""
    return recorded in (now, now and now.partition("+")[0])


def _is_named_alike(recorded: str, parent: Path) -> bool:
    """A branch of release 0.2 knows its parent only by a relative path, so compare the run's and the step's names."""
    names = [part for part in Path(recorded).parts if part != ".."]
    names = names[-3:] if "checkpoints" in names[-2:] else names[-1:]
    return list(parent.parts[-len(names) :]) == names


def _edited_files(source: dict[str, str], other: dict[str, str]) -> list[str]:
    """Of two checkpoints' hashes of the model's files. Ours differ from release to release, but compute the same."""
    are_of_one_release = ("positions.py" in source) == ("positions.py" in other)
    edited = [name for name in source if other.get(name, source[name]) != source[name]]
    return [name for name in edited if are_of_one_release or name not in _FILES_OF_0_2]


def _why_the_data_may_differ(state: dict[str, Any], changes: list[str], report: str) -> str:
    """`report` is that of the data as it has just been read."""
    is_the_data = any(change.startswith(("the data", "tokenizer")) for change in changes)
    if not is_the_data or _upgraded(state)["reading"] == READING:
        return ""
    return "\n".join(["", _CORRECTED, *re.findall(r"(?m)^ *(?:read as|not trained|dropped).*", report)])
