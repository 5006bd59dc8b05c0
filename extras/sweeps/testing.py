"""A sweep's test_data, which is read as its runs' own data is, and must not be what they train on."""

import bisect
from typing import Any

import numpy as np

from extras.sweeps.planning import Run
from loading.held_out import HeldOutSettings, open_named
from support.data.overlap import shared_tokens
from support.data.sequences import ENDLESS, NO_TARGET, Example, Windows
from support.data.settings import DataSettings
from support.errors import blaming, note, require
from support.options import filled

_OF_READING = ("text_column", "prompt_column", "response_column", "encoding", "data_dir")


def options_for(test_data: str, run: Run) -> dict[str, Any]:
    """Of eval.py."""
    return {"data": test_data} | {key: run.config[key] for key in _OF_READING if run.config[key]}


def check(test_data: str, run: Run) -> None:
    s, train, tokenizer = filled(DataSettings, run.config | {"val_data": test_data}), run.data.train, run.data.tokenizer
    with blaming(f"test_data={test_data}: "):
        test = open_named(HeldOutSettings(**options_for(test_data, run)), run.model.config, tokenizer, [s.data])[0]
        if isinstance(train, Windows) and isinstance(test, Windows):
            shared, total = shared_tokens(s, train.tokens, test.tokens, tokenizer, most=2**28), len(test.tokens)
            s.refuse_overlap(shared, total, tokenizer.chars_per_token)
        elif len(train) < ENDLESS and not s.allow_overlap:
            texts = sorted(each.inputs.astype(int).tobytes() for each in getattr(train, "unvaried", train))
            prompts = list(map(_prompt, test))
            seen = sum(texts[bisect.bisect_left(texts, each) % len(texts)].startswith(each) for each in prompts)
            overlap = f"{seen:,} of its {len(test):,} rows ask what a training row asks"
            require(seen < len(test) / 3, f"{overlap}. Take them out, or pass --allow_overlap=True")
            if seen:
                note(f"warning: test_data: {overlap}")


def _prompt(example: Example) -> bytes:
    """What is read before the last answer. A board, or a text, is read whole."""
    unscored = np.flatnonzero(example.targets[1:] == NO_TARGET)
    return example.inputs[: unscored[-1] + 3 if len(unscored) else None].astype(int).tobytes()
