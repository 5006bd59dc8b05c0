"""What --help prints, and the hints for an option that is unknown, or has a value of the wrong type."""

import difflib
import inspect
import json
import re
import typing
from typing import Any

from support.options import keys

_ACCUMULATION = "batch_size (a whole update) and micro_batch (what a device holds at once)"
_OTHER_TOOLS = {  # our option: what nanoGPT, OpenMind, Ultron and Humigence call it
    "max_steps": "max_iters",
    "warmup_steps": "warmup_iters",
    "lr": "learning_rate",
    "seq_len": "block_size max_seq_len max_seq_length",
    "n_layers": "n_layer",
    "n_heads": "n_head",
    "dim": "n_embd",
    "data": "dataset train_path dataset_path",
    "data (as owner/name:subset)": "dataset_config",
    _ACCUMULATION: "gradient_accumulation_steps grad_accum per_device_train_batch_size",
    "out_dir": "output_dir",
    "save_interval": "save_every save_steps",
    "log_interval": "log_every logging_steps",
    "eval_interval": "eval_steps",
    "keep_last": "keep_last_n",
    "wandb_project": "use_wandb",
    "a file under config/": "experiment",
    "n_loops": "max_loop_iters",
    "n_experts": "use_moe",
    "init_from": "base_model",
    "use_4bit and dtype": "training_recipe",
    "epochs": "num_train_epochs",
}


def hint_for(key: str, known: list[str]) -> str:
    """What an unknown option may have meant: a name in another tool, or a typo."""
    meant = [ours for ours, theirs in _OTHER_TOOLS.items() if key in theirs.split()]
    meant += difflib.get_close_matches(key, known, n=1, cutoff=0.78)
    meant += [name for name in known if sorted(name) == sorted(key) or set(key.split("_")) < set(name.split("_"))]
    return f"did you mean {meant[0]}?" if meant else "--help lists the options"


def describe_type(kind: Any) -> str:
    options = typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        return f"a comma-separated list, each {describe_type(options[0])}"
    if typing.get_origin(kind) is dict:
        return 'a JSON object, such as {"name": false}'
    if options:
        return " or ".join(option if isinstance(option, str) else describe_type(option) for option in options)
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(kind, "none")


def options_of(schema: Any) -> str:
    """Each option with its default and the remark that stands beside it in the source."""
    sources = [inspect.getsource(cls) for cls in schema.__mro__[::-1] if cls is not object]
    remarks = dict(re.findall(r"^    (\w+): .*?  # (.*)$", "\n".join(sources), re.MULTILINE))
    lines = [f"{schema.__name__}:"]
    for key in keys(schema):
        default = getattr(schema, key)
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else json.dumps(default).strip('"')
        lines.append(f"  {f'--{key}={shown}':<34} {remarks.get(key, '')}")
    return "\n".join(lines) + "\n"
