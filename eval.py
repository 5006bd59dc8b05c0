"""Score a run or a published model, at one depth or at several.

    python eval.py --model=runs/quickstart --n_loops=1,2,4,8,16       # on the run's own validation split
    python eval.py --model=openai-community/gpt2 --data=book.txt      # on all of a text, each token once
    python eval.py --model=runs/ultron_small --tasks=lambada_openai   # through lm-eval

A sweep over a run's own split is also kept in the run, as depths.json, for plot.py.
"""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import configurator
from model import require
from prepare_data import CorpusSettings, load_corpus
from sft_lora import Settings as FineTuneSettings
from sft_lora import load_examples
from support.batches import Layout, Rows, Windows
from support.data import corpus, shards
from support.data.encoding import encode_documents
from support.data.sources import open_source
from support.data.tokenizer import Tokenizer
from support.errors import UserError, note, optional, run_script
from support.evaluate import evaluate
from support.files import read_json, write_json
from support.generate import context_of
from support.hardware import Precision, World, explain_out_of_memory
from support.runs.loading import Stored, open_model


@dataclass
class Settings:
    model: str = ""  # a run, a checkpoint, an adapter, a Hub id or a Hugging Face folder
    data: str | None = None  # text in any form that train.py reads; none: the run's own validation split
    text_column: str | None = None  # the column that holds the text
    encoding: str | None = None  # of files that are neither UTF-8 nor UTF-16
    data_dir: str | None = None  # where shards and downloads are kept; none: as for the run, or data
    n_loops: tuple[int, ...] = ()  # the depths to score at; empty: as trained
    seq_len: int | None = None  # of the windows; none: as trained, or 1,024 for a published model
    eval_tokens: int | None = None  # score only about so many tokens, in evenly spaced windows
    tasks: tuple[str, ...] = ()  # lm-eval's tasks, by name or as the paths of their YAML files
    limit: int | None = None  # examples of each task
    json: bool = False  # print one JSON object a line
    micro_batch: int = 4  # windows at a time
    device: str = "auto"  # cuda, mps or cpu
    dtype: Precision = "auto"  # float32, bfloat16 or float16

    def __post_init__(self) -> None:
        require(bool(self.model), "model is not set: give --model=RUN")
        for key in ("seq_len", "eval_tokens", "limit", "micro_batch"):
            require((value := getattr(self, key)) is None or value > 0, f"{key}={value} must be positive")
        for key in ("data", "eval_tokens") if self.tasks else ("limit",):
            require(getattr(self, key) is None, f"{key} has no effect {'with' if self.tasks else 'without'} tasks")
        require(bool(self.data) or not (self.text_column or self.encoding), "text_column and encoding need data")


def _text(s: Settings, data: str, tokenizer: Tokenizer) -> Any:
    """The tokens of a text; of a corpus that brings its own splits, those of the held-out one."""
    if shards.find_shards(data):
        return load_corpus(CorpusSettings(data), configurator.Arguments([]), tokenizer)[1].val
    columns, skipped = corpus.text_columns(s.text_column), Counter[str]()
    readers = open_source(data, columns, s.encoding, s.data_dir or "data").splits()
    split = next(name for name in ("test", "val", "train") if name in readers)
    if len(readers) > 1:
        note(f"scoring the {split} split of {data}")
    arrays = list(encode_documents(corpus.documents(readers[split], columns, 0, skipped), tokenizer))
    for reason, count in skipped.items():
        note(f"left out {count:,} documents {reason}")
    return np.concatenate(arrays or [np.zeros(0, int)])


def _own_split(s: Settings, stored: Stored, tokenizer: Tokenizer, seq_len: int) -> Rows:
    """Made again from the run's settings, and checked against what the run had."""
    if stored.run is None or stored.data is None:
        raise UserError(f"{s.model} is not in a run's folder, so it has no validation split; give --data")
    given = read_json(stored.run / "config.json") | ({"data_dir": s.data_dir} if s.data_dir else {})
    schema: Any = FineTuneSettings if "lora_r" in given else CorpusSettings
    settings = configurator.construct(schema, {key: given[key] for key in configurator.keys(schema) if key in given})
    rows: Rows
    if isinstance(settings, FineTuneSettings):
        if seq_len != stored.config.seq_len:
            raise UserError("seq_len has no effect on a fine-tune's own examples")
        examples = load_examples(settings, configurator.Arguments([]), tokenizer, seq_len)
        rows, fingerprint = examples.splits["val"], examples.fingerprint()
    else:
        made_its_own = settings.tokenizer == "char" and not given.get("init_from")
        _, found = load_corpus(settings, configurator.Arguments([]), None if made_its_own else tokenizer)
        rows, fingerprint = Windows(found.val, seq_len, ragged=True), found.fingerprint
    if fingerprint != stored.data:
        raise UserError(f"{settings.data} is no longer the data that {stored.run} was trained on; give --data")
    return rows


def _print(s: Settings, row: dict[str, Any]) -> None:
    plain = " | ".join(f"{key} {f'{value:.5g}' if isinstance(value, float) else value}" for key, value in row.items())
    print(json.dumps(row) if s.json else plain, flush=True)


def _tasks(s: Settings, stored: Stored, world: World, depths: Sequence[int]) -> None:
    optional("lm_eval", "--tasks", "lm-eval")
    from support.harness import run_tasks

    tokenizer, model = stored.read_tokenizer(), stored.load(world)
    layout = Layout(world, s.micro_batch, s.seq_len or context_of(model))
    for n_loops in depths:
        with contextlib.redirect_stdout(sys.stderr):
            results = run_tasks(model, tokenizer, layout, n_loops, s.tasks, s.limit)
        for task, metrics in results["results"].items():
            numbers = {key.removesuffix(",none"): value for key, value in metrics.items() if isinstance(value, float)}
            _print(s, {"n_loops": n_loops, "task": task} | numbers)


def _sweep(s: Settings, stored: Stored, world: World, depths: Sequence[int]) -> None:
    tokenizer, seq_len = stored.read_tokenizer(), s.seq_len or stored.config.seq_len
    if s.data:
        rows: Rows = Windows(_text(s, s.data, tokenizer), seq_len, ragged=True)
    else:
        rows = _own_split(s, stored, tokenizer, seq_len)
    if not len(rows):
        raise UserError(f"data={s.data} has fewer than two tokens")
    model, sweep = stored.load(world), []
    for n_loops in depths:
        with explain_out_of_memory("lower micro_batch"):
            scores = evaluate(model, tokenizer, rows, Layout(world, s.micro_batch, seq_len), s.eval_tokens, n_loops)
        whole, part = divmod(scores["mean_depth"], 1)  # FLOPs at the depth that was really used
        low, high = (model.flops(seq_len, int(whole) + i, False) for i in (0, 1))
        flops = low + part * (high - low) + 2 * model.head.numel()
        sweep.append({"n_loops": n_loops} | scores | {"flops_per_token": flops})
        _print(s, sweep[-1])
    if stored.run and not s.data and len(sweep) > 1:
        with contextlib.suppress(OSError):  # a run that can't be written to can still be scored
            write_json(stored.run / "depths.json", {"sweep": sweep})


def main(argv: list[str]) -> None:
    s = configurator.parse(argv, Settings, __doc__)
    world, stored = World.detect(s.device, s.dtype), open_model(s.model)
    if world.size > 1:
        raise UserError("eval.py runs in one process; start it with python, not torchrun")
    stored.check_depths(s.n_loops)
    if s.seq_len and 0 < stored.config.max_positions < s.seq_len:
        raise UserError(f"seq_len={s.seq_len} is more than the model's {stored.config.max_positions} positions")
    (_tasks if s.tasks else _sweep)(s, stored, world, s.n_loops or [stored.config.n_loops])


if __name__ == "__main__":
    run_script(main)
