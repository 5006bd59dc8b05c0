"""Score a run or a pretrained model, at one depth or at several.

    python eval.py --model=runs/quickstart --n_loops=1,2,4,8,16       # on the run's own validation split
    python eval.py --model=runs/quickstart --trace=True --n_loops=12  # what each loop does
    python eval.py --model=runs/think --difficulty=12,72 --n_loops=12,108   # a task's grid
    python eval.py --model=openai-community/gpt2 --data=book.txt      # on all of a text, each token once
    python eval.py --model=runs/sft_smollm --data=rows.jsonl --generate=True   # are its answers right?
    python eval.py --model=runs/sudoku --data=puzzles.csv --n_loops=16,128      # are its boards right?
    python eval.py --model=runs/ultron_small --tasks=lambada_openai   # through lm-eval

The model's own options (train.py --help) can be given too, if they leave the shapes of its weights alone.
Results by depth, loop or difficulty are saved in the run's folder for plot.py, if the model and data are the run's own.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

import copy
import json
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from configurator import Arguments
from loading.changes import checked_drafting, for_inference
from loading.classes import model_schemas
from loading.data import refuse_peeking
from loading.held_out import HeldOut, HeldOutSettings, open_held_out, problems_of
from loading.models import open_model
from loading.stored import Stored
from model import LanguageModel, ModelConfig
from support.budget import flops_of
from support.by_depth import Scorer
from support.cache_batching import bytes_per_token
from support.data.rows import grouped
from support.data.sequences import Sequences, Subset, Windows, evenly_spaced
from support.data.settings import TASK
from support.data.tokenizer import Tokenizer
from support.errors import note, optional, require, show
from support.evaluate import Scores
from support.files import write_json
from support.generate import Decoding, unescaped
from support.hardware import Precision, World
from support.options import filled, inert_if, keys
from support.run_files import is_ours
from support.script import explain_out_of_memory, run_script


@dataclass(frozen=True)
class Settings(HeldOutSettings):
    """The model and the data are in HeldOutSettings."""

    n_loops: tuple[int, ...] = ()  # the depths to score at; empty: as trained
    seq_len: int | None = None  # of the windows; none: as trained, or 1,024 for a pretrained model
    eval_tokens: int | None = None  # score only about this many tokens, in evenly spaced windows
    tasks: tuple[str, ...] = ()  # lm-eval's tasks, by name or as the paths of their YAML files
    json: bool = False  # print one JSON object per line
    micro_batch: int | None = None  # at a time; none: 4 windows or rows, and 32 answers, boards or cached windows
    device: str = "auto"  # cuda, cpu or mps; auto: cuda if there is one, else cpu
    dtype: Precision = "auto"  # float32, bfloat16 or float16
    trace: bool = False  # a line for each loop: the loss, the change of the state, and the fraction of tokens stopped
    difficulty: tuple[int, ...] = ()  # of a task's problems, which may be longer than any in training
    max_new_tokens: int | None = None  # of an answer; none: 256, or what an lm-eval task says
    extract: str | None = None  # compare only this regular expression's last match, or its group
    by: str | None = None  # also score the rows of each value of this column
    out: str | None = None  # write every answer to this file of JSON lines
    chat: bool = False  # put lm-eval's tasks through the chat template
    arch: str | None = None  # the file of a model of your own, if it is not in the working folder
    base: str | None = None  # where an adapter's base model is, if not where the adapter says
    compare: Literal["auto", "text", "number", "math"] = "auto"  # auto: as most references are written
    until: str = ""  # an answer ends before this text; \n is a newline
    seed: int = 42  # of anything random in the model, such as its first state
    draft_loops: int = 0  # draft at this depth and check at n_loops: the same text, up to rounding, but sooner
    draft_tokens: int = 4  # drafted for each check
    cached: bool | None = None  # score token by token through the cache, as decoding would; none: with kv_slots

    def __post_init__(self) -> None:
        require(self.model, "model is not set: give --model=RUN")
        self.require_positive("seq_len", "eval_tokens", "limit", "micro_batch", "max_new_tokens")
        self.at_least(0, "seed")
        require(bool(self.prompt_column) == bool(self.response_column), "give prompt_column and response_column both")
        require(all(n > 0 for n in self.difficulty), "difficulty must be 1 or more")
        for key in ("n_loops", "difficulty") if self.trace else ():
            require(len(set(getattr(self, key))) <= 1, f"trace follows one run through its loops: give one {key}")

    def inert(self) -> dict[str, str]:
        inert = (
            inert_if(
                self.tasks, "tasks", "data", "eval_tokens", "trace", "difficulty", "generate", "split", "by", "cached"
            )
            | inert_if(self.generate, "generate", "eval_tokens", "trace", "difficulty", "text_column")
            | inert_if(self.difficulty, "difficulty", "split", "prompt_column", "by", "seq_len")
            | inert_if(self.trace, "trace", "by", "cached")
            | inert_if(self.prompt_column, "prompt_column", "text_column")
            | inert_if(not self.generate, "generate=False", "extract", "out", "until", "draft_loops", "compare")
            | inert_if(not (self.generate or self.tasks), "generate=False", "max_new_tokens")
            | inert_if(not self.draft_loops, "draft_loops=0", "draft_tokens")
            | inert_if(not self.data, "no data", "text_column", "encoding", "prompt_column", "guess_splits")
            | inert_if(self.difficulty or (self.tasks and not self.chat), "no chat template", "chat_template_kwargs")
            | inert_if(not (self.data or self.generate or self.tasks), "the run's own examples", "chat_template_kwargs")
            | inert_if(not self.tasks, "no tasks: rows always use the template", "chat")
        )
        return {key: cause for key, cause in inert.items() if getattr(self, key) != getattr(Settings, key)}


def main(argv: list[str]) -> None:
    arguments = Arguments(argv)
    arguments.check(__doc__, [Settings], unlisted=model_schemas(arguments))
    s = arguments.build(Settings)
    world, trained = World.detect(s.device, s.dtype), open_model(s.model, base=s.base)
    require(world.size == 1, "eval.py runs in one process; start it with python, not torchrun")
    is_longer = (s.seq_len or 0) > trained.config.seq_len  # then the model must hear of it, and not only the windows
    own_options = [key for key in keys(Settings) if key != "arch" and not (is_longer and key == "seq_len")]
    stored = for_inference(trained, arguments.without(own_options), s.n_loops)
    config, tokenizer = replace(stored.config, seq_len=s.seq_len or stored.config.seq_len), stored.read_tokenizer()
    s = replace(s, n_loops=s.n_loops or (config.default_depth(),), cached=_scores_through_the_cache(s, config))
    if s.tasks or s.generate or not tokenizer.answers_in_place:
        refuse_peeking(config)
    if s.tasks:
        _run_tasks(s, stored, tokenizer, world)
        return

    by_difficulty = {n: problems_of(s, trained, n, config, tokenizer) for n in s.difficulty}
    data = by_difficulty[s.difficulty[0]] if s.difficulty else open_held_out(s, trained, config, tokenizer)
    if s.generate:
        _grade_answers(s, stored, tokenizer, world, data)
        return
    if not data.are_puzzles:
        refuse_peeking(config)
        is_a_text = isinstance(data.sequences, Windows)
        require(not (is_a_text and s.chat_template_kwargs), "chat_template_kwargs has no effect on a text")
        require(not s.limit, "limit has no effect without tasks, difficulty, generate or boards")
    require(data.rows or not s.by, "by has no effect without generate=True, except on a file of boards or labels")
    groups = grouped(data.rows, s.by) if s.by else []

    micro_batch = s.micro_batch or (32 if config.grid or s.cached or tokenizer.reads_words else 4)
    scorer = Scorer(stored.load(world), tokenizer, world, micro_batch, bool(s.cached))
    with explain_out_of_memory("lower micro_batch"):
        if s.trace:
            name, result = "trace.json", _trace(s, scorer, data.sequences)
        elif s.difficulty:
            name, result = "grid.json", _grid(s, scorer, by_difficulty)
        else:
            name, result = "depths.json", {"sweep": _sweep(s, scorer, data)}
        for value, numbers in groups:
            for n_loops, scores in zip(s.n_loops, _scores(s, scorer, Subset(data.sequences, numbers)), strict=True):
                _print_group(s, n_loops, value, scores)

    is_the_run = stored.run and Path(s.model).expanduser().resolve() == stored.run.resolve()
    is_its_data = s.data in (None, tokenizer.name) if s.difficulty else not s.data and s.split != "test"
    is_worth_drawing = s.trace or len(s.n_loops) > 1 or len(by_difficulty) > 1
    if stored.run and is_the_run and is_its_data and config == trained.config and is_worth_drawing:
        if name == "grid.json":
            from extras.puzzles.problems import trained_range

            result["trained"] = trained_range(stored.run_options(), config)
        _keep_for_plots(stored.run / name, result)


def _scores_through_the_cache(s: Settings, config: ModelConfig) -> bool:
    """Any figure that bypassed the cache would be the same under all values of kv_slots."""
    bypasses = s.tasks or s.trace or s.cached is False
    require(not (config.kv_slots and bypasses), "kv_slots has no effect with tasks, trace or cached=False")
    require(config.can_decode() or not s.cached, "cached=True can't be used with causal=False or a grid")
    return s.cached or config.kv_slots > 0


def _keep_for_plots(path: Path, result: dict[str, Any]) -> None:
    """A run that can't be written to can still be scored."""
    if path.exists() and not is_ours(path):
        return note(f"not kept for plot.py, since {path} is not a run's")
    try:
        write_json(path, result)
    except OSError as error:
        note(f"not kept for plot.py: {error}")


# What can be measured


def _sweep(s: Settings, scorer: Scorer, data: HeldOut, **labels: int) -> list[dict[str, Any]]:
    model, lines = scorer.model, []
    is_a_problem = labels or model.config.grid or (data.are_puzzles and not scorer.tokenizer.name.startswith(TASK))
    context = data.sequences.size(0)[0] if is_a_problem else s.seq_len or model.config.seq_len
    for n_loops, scores in zip(s.n_loops, _scores(s, scorer, data.sequences), strict=True):
        depth = scores["mean_depth"]  # the FLOPs are those of the depth that was really used
        low, high = (flops_of(model)(context, n, False) for n in (math.floor(depth), math.ceil(depth)))
        cost = {"flops_per_token": low + depth % 1 * (high - low) + 2 * model.head.numel(), "seq_len": context}
        lines.append(labels | {"n_loops": n_loops} | scores | cost | _cache_size(s, model, n_loops))
        _print(s, lines[-1])
    return lines


def _trace(s: Settings, scorer: Scorer, sequences: Sequences) -> dict[str, Any]:
    n_loops, lines = s.n_loops[0], []
    _seed(s.seed)
    by_loop = scorer.by_loop(evenly_spaced(sequences, s.eval_tokens), n_loops)
    for t, scores in enumerate(
        _scores(replace(s, trace=False, n_loops=tuple(range(1, n_loops + 1))), scorer, sequences)
    ):
        shown = {key: scores[key] for key in ("loss", "exact_match") if key in scores}
        lines.append({"n_loops": t + 1} | shown | by_loop[t])
        _print(s, lines[-1])
    if not scorer.model.config.grid:
        return {"trace": lines}
    from extras.puzzles.picture import traced_board

    return {"trace": lines, "board": traced_board(scorer.model, scorer.tokenizer, sequences[0], n_loops)}


def _grid(s: Settings, scorer: Scorer, by_difficulty: dict[int, HeldOut]) -> dict[str, Any]:
    table = {n: _sweep(s, scorer, data, difficulty=n) for n, data in by_difficulty.items()}
    if not s.json:
        print("\nexact_match\n     loops:" + "".join(f"{n_loops:>6}" for n_loops in s.n_loops) + "\ndifficulty")
        for difficulty, row in table.items():
            print(f"{difficulty:>10} " + "".join(f"{line['exact_match']:>6.2f}" for line in row))
    lines = [line for row in table.values() for line in row]
    if all(line["mean_depth"] == line["n_loops"] for line in lines):
        return {"grid": lines}
    _seed(s.seed)
    loops = scorer.depth_by_position(
        evenly_spaced(by_difficulty[max(by_difficulty)].sequences, s.eval_tokens), max(s.n_loops)
    )
    return {"grid": lines, "by_position": [{"position": i, "loops_taken": n} for i, n in enumerate(loops)]}


def _grade_answers(s: Settings, stored: Stored, tokenizer: Tokenizer, world: World, data: HeldOut) -> None:
    from extras.chat.answering import Exam
    from extras.chat.grading import Grader
    from extras.chat.rendering import Chat
    from extras.chat.responses import check_out, write_responses

    if s.out:
        check_out(s.out, [s.data, *stored.data_names()])
    drafting = checked_drafting(s.draft_loops, s.draft_tokens, stored, s.n_loops)
    chat = Chat(tokenizer, variables=s.chat_template_kwargs)
    exam = Exam(data.questions, chat, Grader(data.questions, s.extract, s.by, s.compare), stored.config)
    model = stored.load(world)
    scorer = Scorer(model, chat.tokenizer, world, s.micro_batch or 4, bool(s.cached))
    with explain_out_of_memory("lower micro_batch"):
        on_references = _scores(s, scorer, data.sequences) if data.sequences else [{}] * len(s.n_loops)
        for n_loops, forced in zip(s.n_loops, on_references, strict=True):
            how = Decoding(
                s.max_new_tokens or 256, n_loops=n_loops, until=[unescaped(s.until)], drafting=copy.copy(drafting)
            )
            _seed(s.seed)
            with world.autocast():
                scores, by_value = exam.take(model, how, s.micro_batch or 32)
            scores |= {key: forced[key] for key in ("loss", "accuracy") if forced}
            scores["seq_len"] = s.seq_len or model.config.seq_len
            _print(s, {"n_loops": n_loops} | scores | _cache_size(s, model, n_loops))
            for value, of_value in by_value:
                _print_group(s, n_loops, value, of_value)
            if how.drafting:
                note(how.drafting.describe())
    if s.out:
        write_responses(s.out, exam.responses)


def _run_tasks(s: Settings, stored: Stored, tokenizer: Tokenizer, world: World) -> None:
    optional("lm_eval", "--tasks", "lm-eval")
    from extras.harness import Asked, run_tasks

    if not s.chat and getattr(tokenizer, "chat_template", None):
        note("this model has a chat template; --chat=True would put the tasks through it")
    model = stored.load(world)
    for n_loops in s.n_loops:
        for task, metrics in run_tasks(model, tokenizer, world, filled(Asked, s), n_loops)["results"].items():
            numbers = {key.removesuffix(",none"): value for key, value in metrics.items() if isinstance(value, float)}
            _print(s, {"n_loops": n_loops, "task": task} | numbers)


def _scores(s: Settings, scorer: Scorer, sequences: Sequences) -> list[Scores]:
    _seed(s.seed)
    return scorer.by_depth(evenly_spaced(sequences, s.eval_tokens), s.n_loops)


def _seed(seed: int) -> None:
    """Before each measurement, so that none depends on those before it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _cache_size(s: Settings, model: LanguageModel, n_loops: int) -> dict[str, int]:
    return {"cache_bytes": bytes_per_token(model, n_loops)} if s.cached else {}


# Printing


def _print(s: Settings, line: dict[str, Any]) -> None:
    show(json.dumps(line) if s.json else " | ".join(f"{_cell(key)} {_cell(value)}" for key, value in line.items()))


def _print_group(s: Settings, n_loops: int, value: Any, scores: Scores) -> None:
    is_taken = s.by in ("n_loops", "mean_depth", "loss", "accuracy", "seq_len", *scores)
    _print(s, {"n_loops": n_loops, f"by_{s.by}" if is_taken else str(s.by): value} | scores)


def _cell(value: Any) -> str:
    """A user's text is quoted if it could pass for more lines or columns."""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() and "|" not in text else repr(text).replace("|", r"\x7c")


if __name__ == "__main__":
    run_script(main)
