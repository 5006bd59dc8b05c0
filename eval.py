"""Score a run or a published model, at one depth or at several.

    python eval.py --model=runs/quickstart --n_loops=1,2,4,8,16       # on the run's own validation split
    python eval.py --model=runs/quickstart --trace=True --n_loops=12  # what each loop does
    python eval.py --model=runs/think --difficulty=12,72 --n_loops=12,108   # a task's grid
    python eval.py --model=openai-community/gpt2 --data=book.txt      # on all of a text, each token once
    python eval.py --model=runs/ultron_small --tasks=lambada_openai   # through lm-eval

The model's own keys (train.py --help) can be given too, if they leave the shapes of its weights alone. A sweep, a trace
and a grid of a run as it was trained, on its own data, are also kept in its folder for plot.py.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import configurator
from model import LanguageModel, require
from support import archs
from support.batches import Layout, Rows, Windows
from support.data import corpus, problems, shards
from support.data.dataset import reopen_data
from support.data.encoding import encode_documents
from support.data.preparation import CorpusSettings, load_corpus
from support.data.problems import Problems
from support.data.sources import open_source
from support.data.tokenizer import Tokenizer
from support.errors import UserError, explain_out_of_memory, note, optional, run_script, show
from support.evaluate import depth_by_position, evaluate_depths, trace_statistics
from support.files import read_json, same_content
from support.generate import context_of
from support.hardware import Precision, World
from support.runs.loading import Stored, open_model
from support.runs.model_keys import for_inference
from support.runs.run_folder import keep_result

_PROBLEMS = 256  # at each difficulty


@dataclass
class Settings:
    model: str = ""  # a run, a checkpoint, an adapter, a Hub id or a Hugging Face folder
    data: str | None = None  # text in any form that train.py reads, or task:NAME; none: the run's own validation split
    text_column: str | None = None  # the column that holds the text
    encoding: str | None = None  # of files that are neither UTF-8 nor UTF-16
    data_dir: str | None = None  # where shards and downloads are kept; none: as for the run, or data
    n_loops: tuple[int, ...] = ()  # the depths to score at; empty: as trained
    seq_len: int | None = None  # of the windows; none: as trained, or 1,024 for a published model
    eval_tokens: int | None = None  # score only about so many tokens, in evenly spaced windows
    tasks: tuple[str, ...] = ()  # lm-eval's tasks, by name or as the paths of their YAML files
    limit: int | None = None  # examples of each of lm-eval's tasks, or problems of each difficulty (none: 256)
    json: bool = False  # print one JSON object a line
    micro_batch: int = 4  # windows at a time
    device: str = "auto"  # cuda, mps or cpu
    dtype: Precision = "auto"  # float32, bfloat16 or float16
    trace: bool = False  # a line for each loop: the loss, the change of the state, and the share of tokens stopped
    difficulty: tuple[int, ...] = ()  # of a task's problems, which may be longer than any in training

    def __post_init__(self) -> None:
        require(bool(self.model), "model is not set: give --model=RUN")
        for key in ("seq_len", "eval_tokens", "limit", "micro_batch"):
            require((value := getattr(self, key)) is None or value > 0, f"{key}={value} must be positive")
        for key in ("data", "eval_tokens", "trace", "difficulty") if self.tasks else ():
            require(not getattr(self, key), f"{key} has no effect with tasks")
        require(
            bool(self.tasks or self.difficulty) or not self.limit, "limit has no effect without tasks or difficulty"
        )
        require(bool(self.data) or not (self.text_column or self.encoding), "text_column and encoding need data")
        require(all(n > 0 for n in self.difficulty), "difficulty must be 1 or more")
        self.difficulty = tuple(dict.fromkeys(self.difficulty))
        for key in ("n_loops", "difficulty") if self.trace else ():
            require(len(getattr(self, key)) <= 1, f"trace follows one run through its loops: give one {key}")


def main(argv: list[str]) -> None:
    arguments = configurator.Arguments(argv)
    arguments.check(__doc__, [Settings], unlisted=archs.schemas())
    s = arguments.build(Settings)
    world, trained = World.detect(s.device, s.dtype), open_model(s.model)
    if world.size > 1:
        raise UserError("eval.py runs in one process; start it with python, not torchrun")
    longer = (s.seq_len or 0) > trained.config.seq_len  # then the model must hear of it, and not only the windows
    stored = for_inference(trained, arguments, vars(s).keys() - ({"seq_len"} if longer else set()))
    stored.check_depths(s.n_loops)
    depths = s.n_loops or (stored.config.n_loops,)
    if s.tasks:
        _tasks(s, stored, world, depths)
        return

    tokenizer, seq_len = stored.read_tokenizer(), s.seq_len or stored.config.seq_len
    splits = _problems(s, tokenizer) if s.difficulty else [_rows(s, trained, tokenizer, seq_len)]
    scorer = _Scorer(s, stored.load(world), tokenizer, Layout(world, s.micro_batch, seq_len))
    with explain_out_of_memory("lower micro_batch"):
        if s.trace:
            name, result = "trace.json", scorer.trace(splits[0], depths[0])
        elif s.difficulty:
            name, result = "grid.json", scorer.grid(splits, depths)
        else:
            name, result = "depths.json", {"sweep": scorer.sweep(splits[0], depths)}

    is_the_run = stored.run and Path(s.model).expanduser().resolve() == stored.run.resolve()
    as_trained = stored.config == trained.config and seq_len == trained.config.seq_len
    own_data = s.data in (None, tokenizer.name) if s.difficulty else not s.data
    worth_drawing = s.trace or len(depths) * len(splits) > 1
    if stored.run and is_the_run and as_trained and own_data and worth_drawing:
        result |= {"trained": _trained_range(stored.run, stored.config)} if name == "grid.json" else {}
        keep_result(stored.run, name, result)


@dataclass
class _Scorer:
    s: Settings
    model: LanguageModel
    tokenizer: Tokenizer
    layout: Layout

    def sweep(self, rows: Rows, depths: Sequence[int], **labels: int) -> list[dict[str, Any]]:
        context = rows.size(0)[0] if labels else self.layout.seq_len
        lines = []
        for n_loops, scores in zip(depths, self._scores(rows, depths), strict=True):
            flops = self._flops(context, scores["mean_depth"])
            lines.append(labels | {"n_loops": n_loops} | scores | {"flops_per_token": flops, "seq_len": context})
            _print(self.s, lines[-1])
        return lines

    def trace(self, rows: Rows, n_loops: int) -> dict[str, Any]:
        statistics = trace_statistics(self.model, rows, self.layout, self.s.eval_tokens, n_loops)
        scores, lines = self._scores(rows, range(1, n_loops + 1)), []
        for t in range(n_loops):
            lines.append({"n_loops": t + 1, "loss": scores[t]["loss"]} | statistics[t])
            _print(self.s, lines[-1])
        return {"trace": lines}

    def grid(self, splits: list[Rows], depths: Sequence[int]) -> dict[str, Any]:
        by_difficulty = dict(zip(self.s.difficulty, splits, strict=True))
        table = {n: self.sweep(rows, depths, difficulty=n) for n, rows in by_difficulty.items()}
        if not self.s.json:
            _print_table(table, depths)
        lines = [line for row in table.values() for line in row]
        if all(line["mean_depth"] == line["n_loops"] for line in lines):
            return {"grid": lines}
        loops = depth_by_position(self.model, by_difficulty[max(by_difficulty)], self.layout, max(depths))
        return {"grid": lines, "by_position": [{"position": i, "loops_taken": n} for i, n in enumerate(loops)]}

    def _scores(self, rows: Rows, depths: Sequence[int]) -> list[dict[str, float]]:
        return evaluate_depths(self.model, self.tokenizer, rows, self.layout, self.s.eval_tokens, depths)

    def _flops(self, context: int, mean_depth: float) -> float:
        """Of a token's forward pass, at the depth that was really used."""
        loops, part = divmod(mean_depth, 1)
        low, high = (self.model.flops(context, int(loops) + i, False) for i in (0, 1))
        return low + part * (high - low) + 2 * self.model.head.numel()


def _print(s: Settings, row: dict[str, Any]) -> None:
    text = " | ".join(f"{key} {f'{value:.5g}' if isinstance(value, float) else value}" for key, value in row.items())
    show(json.dumps(row) if s.json else text)


def _print_table(table: dict[int, list[dict[str, Any]]], depths: Sequence[int]) -> None:
    print("\nexact_match\n" + "     loops:" + "".join(f"{n_loops:>6}" for n_loops in depths) + "\ndifficulty")
    for difficulty, lines in table.items():
        print(f"{difficulty:>10} " + "".join(f"{line['exact_match']:>6.2f}" for line in lines))


def _problems(s: Settings, tokenizer: Tokenizer) -> list[Rows]:
    """Those of each difficulty, from the stream that no run trains on."""
    data = s.data or tokenizer.name
    if not data.startswith(problems.PREFIX):
        whose = f"data={s.data} is not one" if s.data else f"{s.model} was not trained on one"
        raise UserError(f"difficulty is that of a task's problems, and {whose}")
    if s.seq_len:
        raise UserError("seq_len has no effect with difficulty: a problem is as long as it is")
    problems.tokenizer_of(data, tokenizer)
    return [Problems(data, range(n, n + 1), count=s.limit or _PROBLEMS) for n in s.difficulty]


def _trained_range(run: Path, config: Any) -> dict[str, list[int]]:
    """The least and the greatest difficulty, and number of loops, that the run was trained at."""
    difficulties = problems.read_difficulty(read_json(run / "config.json")["difficulty"])
    low, high = difficulties[0], difficulties[-1]
    loops = {"difficulty": [low, high + config.depth_slack], "fixed": [config.n_loops] * 2}
    return {"difficulty": [low, high], "n_loops": loops.get(config.depth_sampling, [1, 2 * config.n_loops])}


def _rows(s: Settings, stored: Stored, tokenizer: Tokenizer, seq_len: int) -> Rows:
    if not s.data:
        return _own_split(s, stored, tokenizer, seq_len)
    if s.data.startswith(problems.PREFIX):
        problems.tokenizer_of(s.data, tokenizer)
        raise UserError(f"data={s.data} needs a difficulty, as in --difficulty=4,12")
    if not len(windows := Windows(_text(s, s.data, tokenizer), seq_len, ragged=True)):
        raise UserError(f"data={s.data} has fewer than two tokens")
    return windows


def _text(s: Settings, data: str, tokenizer: Tokenizer) -> Any:
    """The tokens of a text; of a corpus that brings its own splits, those of the held-out one."""
    if shards.find_shards(data):
        return load_corpus(CorpusSettings(data), configurator.Arguments([]), tokenizer)[1].val
    columns, skipped = corpus.text_columns(s.text_column), Counter[str]()
    named = ["text_column"] if s.text_column else []
    readers = open_source(data, columns, s.encoding, s.data_dir or "data", column_keys=named).splits()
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
    config = read_json(stored.run / "config.json") | ({"data_dir": s.data_dir} if s.data_dir else {})
    data = reopen_data(config, seq_len, tokenizer)
    if seq_len != stored.config.seq_len and not isinstance(data.val, Windows):
        raise UserError("seq_len has no effect on a run's own examples or problems")
    if not same_content(stored.data, data.fingerprint):
        raise UserError(f"{config['data']} is no longer the data that {stored.run} was trained on; give --data")
    return data.val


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


if __name__ == "__main__":
    run_script(main)
