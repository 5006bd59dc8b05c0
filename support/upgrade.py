"""What earlier releases stored, brought up to today's format as it is read. No other file knows their formats.

    format 1    releases 0.1 to 0.3, which can be told apart only by the entries that they lack
    format 2    a checkpoint holds the frozen tensors that training has changed, and no absolute path

To change a format, raise FORMAT, add a step to `upgrade`, and keep a folder of the old one under tests/.
"""

import math
from typing import Any

from support.errors import require

FORMAT = 2  # of checkpoints and sweeps. That of shards has never changed

_READ_DIFFERENTLY = (
    "If your files are the same, they are now read differently. Release 0.1, which began this run, misread marks "
    "such as train: false, history in a prompt, chosen answers, thinking, tools, the splits of folders and datasets, "
    "compressed files, uint32 shards and some tokenizers' files (docs/data.md)"
)


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """From the content of a checkpoint's state.json, or of a sweep's sweep.json."""
    version = state.get("format", 1)
    require(version in range(1, FORMAT + 1), f"has format {version}; this version reads formats up to {FORMAT}")
    if version == 1:
        state = _sweep_from_1(state) if "trials" in state else _checkpoint_from_1(state)
    return state | {"format": FORMAT}


def _checkpoint_from_1(state: dict[str, Any]) -> dict[str, Any]:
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
            "earlier_rules": True,  # see DataSettings
            "trained_on_chats": experiment.get("train_on") in ("assistant", "all"),
            "if_the_data_differs": "" if "reading" in state else _READ_DIFFERENTLY,
        }
    )


def _sweep_from_1(state: dict[str, Any]) -> dict[str, Any]:
    """Release 0.2 wrote the loss on test_data over a run's own, and left the run's own perplexity beside it."""
    from support.runs.sweep_folder import Trial

    losses = {}
    for trial in (Trial(**values) for values in state["trials"]):
        loss, own_perplexity = trial.figures.get("test_loss"), trial.figures.get("test_perplexity", 0)
        if loss is not None and not math.isclose(math.exp(loss), own_perplexity):
            losses[trial.folder.as_posix()] = loss
    return state | {"test": state.get("test") or {"data": "", "losses": losses}}


def same_content(recorded: str | None, now: str | None) -> bool:
    """Release 0.1 left some files out of its fingerprints (see `with_more_files`), so compare as far as it went."""
    return recorded in (now, now and now.partition("+")[0])
