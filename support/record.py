"""What all of a run's checkpoints say of it: its experiment, its code and its versions."""

import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from support import code, paths
from support.aliases import Model
from support.archs import FILES
from support.budget import BUDGETS
from support.data.sequences import Data

_ROOT = Path(__file__).parents[1]

# What a resumed run may change. The data, the tokenizer and the model are compared by what they are, and not by name
_MAY_CHANGE = {
    *BUDGETS,
    "earlier_budgets",
    *("device", "dtype", "compile", "parallel", "micro_batch", "gradient_checkpointing"),
    *("max_memory_gb", "dry_run", "ranks", "out_dir", "overwrite", "keep_last", "keep_steps", "hub_model_id"),
    *("log_interval", "eval_interval", "save_interval", "wandb_project", "trackio_project", "trackio_space"),
    *("val_data", "data_dir", "shard_tokens", "encoding", "allow_overlap", "packing"),
    *("chat_template", "chat_template_kwargs", "lora_targets"),
}


def plain_record(options: dict[str, Any], model: Model, data: Data, rules: int) -> dict[str, Any]:
    """Of a run with no base. Its `experiment` is all that decides what it learns."""
    experiment = {key: value for key, value in options.items() if key not in _MAY_CHANGE} | asdict(model.config)
    experiment |= {"data": data.fingerprint, "tokenizer": data.tokenizer.fingerprint}
    del experiment["published"]
    return versions() | {
        "arch": options["arch"],
        "model": asdict(model.config),
        "experiment": paths.shareable_options(experiment),
        "seed": options["seed"],
        "source": code.of_run(model) | code.hashes(FILES.get(data.tokenizer.name, {})),
        "rules": rules,
        "trained_on_chats": data.are_chats,
        **dict.fromkeys(["origin", "base", "lora"]),
    }


def _git(*arguments: str) -> str | None:
    if not (_ROOT / ".git").exists():  # an installed copy may lie inside some other project's repository
        return None
    try:
        return subprocess.check_output(["git", *arguments], cwd=_ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def versions() -> dict[str, Any]:
    """Outside a git checkout, the commit and whether the tree differs from it are None."""
    changes = _git("--no-optional-locks", "status", "--porcelain")
    return {
        "git_commit": _git("rev-parse", "HEAD"),
        "git_dirty": None if changes is None else bool(changes),
        "torch_version": str(torch.__version__),
    }
