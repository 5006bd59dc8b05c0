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

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import configurator
from model import LanguageModel, require
from support import archs
from support.batches import Layout, Row, Rows, _Subset, as_row
from support.data import problems
from support.data.boards import _CELLS
from support.data.chat import Chat, Rejected
from support.data.grading import _group, compile_pattern
from support.data.problems import Problems
from support.data.questions import Question
from support.data.responses import check_out
from support.data.tokenizer import Tokenizer
from support.errors import UserError, explain_out_of_memory, note, optional, run_script
from support.evaluate import depth_by_position, evaluate_depths, trace_statistics
from support.files import read_json
from support.generate import context_of
from support.hardware import Precision, World
from support.runs.board_picture import _traced_board
from support.runs.checks import _check_drafting, _check_no_peeking
from support.runs.examiner import _cache_size, _Examiner, _print, _seed
from support.runs.held_out import open_held_out
from support.runs.loading import Stored, open_model
from support.runs.model_keys import for_inference
from support.runs.run_folder import keep_result

_PROBLEMS = 256  # at each difficulty
_ANSWERED_AT_ONCE = 32
_WITHOUT_EFFECT = {  # with each of these options, the listed ones have no effect
    "tasks": ("data", "eval_tokens", "trace", "difficulty", "generate", "split", "by", "cached"),
    "generate": ("eval_tokens", "trace", "difficulty", "text_column"),
    "difficulty": ("split", "prompt_column", "by"),
    "trace": ("by", "cached"),
    "prompt_column": ("text_column",),
}


@dataclass
class Settings:
    model: str = ""  # a run, a checkpoint, an adapter, a Hub id or a Hugging Face folder
    data: str | None = None  # text, rows with answers, or task:NAME; none: the run's own validation split
    text_column: str | None = None  # the column that holds the text
    encoding: str | None = None  # of files that are neither UTF-8 nor UTF-16
    data_dir: str | None = None  # where shards and downloads are kept; none: as for the run, or data
    n_loops: tuple[int, ...] = ()  # the depths to score at; empty: as trained
    seq_len: int | None = None  # of the windows; none: as trained, or 1,024 for a pretrained model
    eval_tokens: int | None = None  # score only about this many tokens, in evenly spaced windows
    tasks: tuple[str, ...] = ()  # lm-eval's tasks, by name or as the paths of their YAML files
    limit: int | None = None  # rows, boards, examples of each lm-eval task, or problems per difficulty (none: 256)
    json: bool = False  # print one JSON object per line
    micro_batch: int = 4  # windows or rows at a time; 32 answers, boards or cached windows, unless it is given
    device: str = "auto"  # cuda, mps or cpu
    dtype: Precision = "auto"  # float32, bfloat16 or float16
    trace: bool = False  # a line for each loop: the loss, the change of the state, and the fraction of tokens stopped
    difficulty: tuple[int, ...] = ()  # of a task's problems, which may be longer than any in training
    generate: bool = False  # answer each row greedily, and compare with its reference
    max_new_tokens: int = 256  # of an answer; if it is given, also of those of lm-eval's tasks
    extract: str | None = None  # compare only this regular expression's last match, or its group
    by: str | None = None  # also score the rows of each value of this column
    out: str | None = None  # write every answer to this file of JSON lines
    prompt_column: str | None = None  # with response_column, for rows whose columns have other names
    response_column: str | None = None  # the reference answer
    split: Literal["val", "test"] | None = None  # none: the run's val, or the test split of data that has one
    chat: bool = False  # put lm-eval's tasks through the chat template
    base: str | None = None  # where an adapter's base model is, if not where the adapter says
    guess_splits: bool = True  # by the names of a folder's files, such as test.txt; false: score them all
    compare: Literal["text", "number"] = "text"  # number: the last number of each side, by value, so 1,200 = $1200.00
    until: str = ""  # an answer ends before this text; \n is a newline
    seed: int = 42  # of anything random in the model, such as its first state
    draft_loops: int = 0  # draft at this depth and check at n_loops: the same text, up to rounding, but sooner
    draft_tokens: int = 4  # drafted for each check
    cached: bool = False  # score token by token through the cache, as decoding would; kv_slots implies it

    def __post_init__(self) -> None:
        require(bool(self.model), "model is not set: give --model=RUN")
        for key in ("seq_len", "eval_tokens", "limit", "micro_batch", "max_new_tokens"):
            require((value := getattr(self, key)) is None or value > 0, f"{key}={value} must be positive")
        for mode, keys in _WITHOUT_EFFECT.items():
            for key in keys if getattr(self, mode) else ():
                require(not getattr(self, key), f"{key} has no effect with {mode}")
        for key in ("extract", "out", "until", "draft_loops"):
            require(self.generate or not getattr(self, key), f"{key} has no effect without generate=True")
        require(self.generate or self.compare == "text", "compare has no effect without generate=True")
        require(self.seed >= 0, f"seed={self.seed} must not be negative")
        for key in ("text_column", "encoding", "prompt_column"):
            require(bool(self.data) or not getattr(self, key), f"{key} has no effect without data")
        require(self.generate or bool(self.data) or not self.by, "by has no effect without generate=True or data")
        require(bool(self.tasks) or not self.chat, "chat has no effect without tasks: rows always use the template")
        require(bool(self.prompt_column) == bool(self.response_column), "give prompt_column and response_column both")
        require(all(n > 0 for n in self.difficulty), "difficulty must be 1 or more")
        for difficulty in self.difficulty:
            problems.read_difficulty(difficulty)
        self.difficulty = tuple(dict.fromkeys(self.difficulty))
        for key in ("n_loops", "difficulty") if self.trace else ():
            require(len(getattr(self, key)) <= 1, f"trace follows one run through its loops: give one {key}")


def main(argv: list[str]) -> None:
    arguments = configurator.Arguments(argv)
    arguments.check(__doc__, [Settings], unlisted=archs.schemas())
    s = arguments.build(Settings)
    arguments.refuse_inert({} if s.generate or s.tasks else {"max_new_tokens": "generate=False"})
    arguments.refuse_inert({} if s.data else {"guess_splits": "no data"})
    if s.extract:
        compile_pattern(s.extract)
    world, trained = World.detect(s.device, s.dtype), open_model(s.model, base=s.base)
    if s.out:
        check_out(s.out, [s.data, *trained.data_names()])
    if world.size > 1:
        raise UserError("eval.py runs in one process; start it with python, not torchrun")
    longer = (s.seq_len or 0) > trained.config.seq_len  # then the model must hear of it, and not only the windows
    stored = for_inference(trained, arguments, vars(s).keys() - ({"seq_len"} if longer else set()))
    stored.check_depths(s.n_loops)
    depths = s.n_loops or (stored.config.n_loops,)
    _check_drafting(s, arguments, stored, depths)
    _check_cached(s, arguments, stored.config)
    if s.tasks or s.generate:
        _check_no_peeking(stored.config, None)
    if s.tasks:
        _tasks(s, stored, world, depths, s.max_new_tokens if "max_new_tokens" in arguments.given else None)
        return

    tokenizer, seq_len = stored.read_tokenizer(), s.seq_len or stored.config.seq_len
    at_once = s.micro_batch if "micro_batch" in arguments.given else _ANSWERED_AT_ONCE
    if s.generate:
        examiner = _Examiner(s, open_held_out(s, trained, tokenizer, seq_len), tokenizer)
        with explain_out_of_memory("lower micro_batch"):
            examiner.run(stored.load(world), Layout(world, s.micro_batch, seq_len), depths, at_once)
        return
    splits, groups = _rows_to_score(s, trained, stored.config, tokenizer, seq_len)
    layout = Layout(world, at_once if stored.config.grid or s.cached else s.micro_batch, seq_len)
    scorer = _Scorer(s, stored.load(world), tokenizer, layout)
    with explain_out_of_memory("lower micro_batch"):
        if s.trace:
            name, result = "trace.json", scorer.trace(splits[0], depths[0])
        elif s.difficulty:
            name, result = "grid.json", scorer.grid(splits, depths)
        else:
            name, result = "depths.json", {"sweep": scorer.sweep(splits[0], depths)}
            scorer.by_group(splits[0], groups, depths)

    is_the_run = stored.run and Path(s.model).expanduser().resolve() == stored.run.resolve()
    as_trained = stored.config == trained.config and seq_len == trained.config.seq_len
    own_data = s.data in (None, tokenizer.name) if s.difficulty else not s.data and s.split != "test"
    worth_drawing = s.trace or len(depths) * len(splits) > 1
    if stored.run and is_the_run and as_trained and own_data and worth_drawing:
        result |= {"trained": _trained_range(stored.run, stored.config)} if name == "grid.json" else {}
        keep_result(stored.run, name, result)


def _check_cached(s: Settings, arguments: configurator.Arguments, config: Any) -> None:
    """Any figure that bypassed the cache would be the same under all values of kv_slots."""
    if config.kv_slots and (s.tasks or s.trace or (arguments.is_flag("cached") and not s.cached)):
        raise UserError(
            "kv_slots has no effect with tasks, trace or cached=False, which do not score through the cache"
        )
    if s.cached and (config.grid or not config.causal):
        raise UserError("cached=True can't be used with causal=False or a grid: such a model has no cache")
    s.cached = s.cached or config.kv_slots > 0


def _rows_to_score(
    s: Settings, trained: Stored, config: Any, tokenizer: Tokenizer, seq_len: int
) -> tuple[list[Rows], list[tuple[Any, list[int]]]]:
    """The data, or a task's problems of each difficulty; and with `by`, each value with the numbers of its boards."""
    if s.difficulty:
        splits, questions = _problems(s, tokenizer, config.grid), list[Question]()
    else:
        rows, questions = open_held_out(s, trained, tokenizer, seq_len)
        splits = [rows]
    _check_no_peeking(config, splits[0])
    if s.limit and not isinstance(splits[0][0], Row):
        raise UserError("limit has no effect without tasks, difficulty, generate or boards")
    if s.by and not questions:
        raise UserError("by has no effect without generate=True, except on a file of boards")
    return splits, _group([question.row for question in questions], s.by) if s.by else []


@dataclass
class _Scorer:
    s: Settings
    model: LanguageModel
    tokenizer: Tokenizer
    layout: Layout

    def sweep(self, rows: Rows, depths: Sequence[int], **labels: int) -> list[dict[str, Any]]:
        context = rows.size(0)[0] if labels or self._reads_boards() else self.layout.seq_len
        lines = []
        for n_loops, scores in zip(depths, self._scores(rows, depths), strict=True):
            flops = self._flops(context, scores["mean_depth"])
            lines.append(labels | {"n_loops": n_loops} | scores | {"flops_per_token": flops, "seq_len": context})
            lines[-1] |= _cache_size(self.s, self.model, n_loops)
            _print(self.s, lines[-1])
        return lines

    def by_group(self, rows: Rows, groups: list[tuple[Any, list[int]]], depths: Sequence[int]) -> None:
        for value, numbers in groups:
            for n_loops, scores in zip(depths, self._scores(_Subset(rows, numbers), depths), strict=True):
                column = f"by_{self.s.by}" if self.s.by in {"n_loops", *scores} else str(self.s.by)
                _print(self.s, {"n_loops": n_loops, column: value} | scores)

    def trace(self, rows: Rows, n_loops: int) -> dict[str, Any]:
        _seed(self.s.seed)
        statistics = trace_statistics(self.model, rows, self.layout, self.s.eval_tokens, n_loops)
        scores, lines = self._scores(rows, range(1, n_loops + 1)), []
        for t in range(n_loops):
            shown = {key: scores[t][key] for key in ("loss", "exact_match") if key in scores[t]}
            lines.append({"n_loops": t + 1} | shown | statistics[t])
            _print(self.s, lines[-1])
        if not self.model.config.grid:
            return {"trace": lines}
        return {"trace": lines, "board": _traced_board(self.model, self.tokenizer, as_row(rows[0]), n_loops)}

    def grid(self, splits: list[Rows], depths: Sequence[int]) -> dict[str, Any]:
        by_difficulty = dict(zip(self.s.difficulty, splits, strict=True))
        table = {n: self.sweep(rows, depths, difficulty=n) for n, rows in by_difficulty.items()}
        if not self.s.json:
            _print_table(table, depths)
        lines = [line for row in table.values() for line in row]
        if all(line["mean_depth"] == line["n_loops"] for line in lines):
            return {"grid": lines}
        _seed(self.s.seed)
        loops = depth_by_position(self.model, by_difficulty[max(by_difficulty)], self.layout, max(depths))
        return {"grid": lines, "by_position": [{"position": i, "loops_taken": n} for i, n in enumerate(loops)]}

    def _reads_boards(self) -> bool:
        return bool(self.model.config.grid) or self.tokenizer.name == _CELLS

    def _scores(self, rows: Rows, depths: Sequence[int]) -> list[dict[str, float]]:
        _seed(self.s.seed)
        return evaluate_depths(self.model, self.tokenizer, rows, self.layout, self.s.eval_tokens, depths, self.s.cached)

    def _flops(self, context: int, mean_depth: float) -> float:
        """Of a token's forward pass, at the depth that was really used."""
        loops, part = divmod(mean_depth, 1)
        low, high = (self.model.flops(context, int(loops) + i, False) for i in (0, 1))
        return low + part * (high - low) + 2 * self.model.head.numel()


def _print_table(table: dict[int, list[dict[str, Any]]], depths: Sequence[int]) -> None:
    print("\nexact_match\n" + "     loops:" + "".join(f"{n_loops:>6}" for n_loops in depths) + "\ndifficulty")
    for difficulty, lines in table.items():
        print(f"{difficulty:>10} " + "".join(f"{line['exact_match']:>6.2f}" for line in lines))


def _problems(s: Settings, tokenizer: Tokenizer, grid: str) -> list[Rows]:
    """Those of each difficulty, from the stream that no run trains on."""
    data = s.data or tokenizer.name
    if not data.startswith(problems.PREFIX):
        whose = f"data={s.data} is not one" if s.data else f"{s.model} was not trained on one"
        raise UserError(f"difficulty is that of a task's problems, and {whose}")
    if s.seq_len:
        raise UserError("seq_len has no effect with difficulty: a problem is as long as it is")
    problems.tokenizer_of(data, tokenizer)
    return [Problems(data, range(n, n + 1), count=s.limit or _PROBLEMS, grid=grid) for n in s.difficulty]


def _trained_range(run: Path, config: Any) -> dict[str, list[int]]:
    """The least and the greatest difficulty, and number of loops, that the run was trained at."""
    settings = read_json(run / "config.json")
    difficulties = problems.read_difficulty(settings["difficulty"])
    easiest, hardest = difficulties[0], difficulties[-1]
    if config.depth_sampling == "difficulty":
        least, most = max(easiest, config.min_loops), max(hardest + config.depth_slack, config.min_loops)
    elif config.depth_sampling == "fixed" or config.min_loops == config.n_loops:
        least = most = config.n_loops
    else:
        least, most = config.min_loops, 2 * config.n_loops
    least = config.min_loops if settings.get("loops_from") else least
    return {"difficulty": [easiest, hardest], "n_loops": [least, most]}


def _tasks(s: Settings, stored: Stored, world: World, depths: Sequence[int], max_new_tokens: int | None) -> None:
    optional("lm_eval", "--tasks", "lm-eval")
    from support.harness import run_tasks

    tokenizer = stored.read_tokenizer()
    chat = Chat(tokenizer) if s.chat else None
    if not chat and getattr(tokenizer, "chat_template", None):
        note("this model has a chat template; --chat=True would put the tasks through it")
    model = stored.load(world)
    layout = Layout(world, s.micro_batch, s.seq_len or context_of(model))
    for n_loops in depths:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                results = run_tasks(model, tokenizer, layout, n_loops, s.tasks, s.limit, chat, max_new_tokens, s.seed)
        except Rejected as error:
            raise UserError(f"the chat template refuses a task's conversation: {error}") from None
        for task, metrics in results["results"].items():
            numbers = {key.removesuffix(",none"): value for key, value in metrics.items() if isinstance(value, float)}
            _print(s, {"n_loops": n_loops, "task": task} | numbers)


if __name__ == "__main__":
    run_script(main)
