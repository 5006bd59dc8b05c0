"""Opening data of any kind: windows of text, rows with answers, or a task's problems."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from configurator import Arguments, construct, keys
from support.batches import NO_TARGET, Example, Examples, Row, Rows, Windows, as_row
from support.data import problems, shards
from support.data.boards import _Board, _BoardData, _check_sudokus, _Varied
from support.data.conversations import Columns
from support.data.examples import _readers_and_fractions, load_examples, show_example
from support.data.preparation import CorpusSettings, load_corpus, refuse_another_tokenizer
from support.data.records import Record
from support.data.tokenizer import Tokenizer, load_tokenizer
from support.errors import UserError, note

_VAL_PROBLEMS = 512
_KEYS_OF_ROWS = ("test_fraction", "prompt_column", "response_column", "packing", "chat_template")
_KEYS_OF_TEXT = ("max_tokens", "min_chars", "shard_tokens")


@dataclass
class Dataset:
    tokenizer: Tokenizer
    train: Rows
    val: Rows
    fingerprint: str  # changes when the rows do, wherever they came from
    test: Rows = field(default_factory=Examples)
    packing: bool = False  # several examples may be packed into one sequence
    report: str = ""  # what was left out or changed on the way
    counts: dict[str, int] = field(default_factory=dict)
    records: Callable[[str], Iterator[Record]] | None = None  # of rows with answers: a split's, as they were saved

    def show(self, row: Row | Example) -> str:
        """As text: with its trained spans marked, or with its targets under its inputs."""
        if not isinstance(row, Row):
            return show_example(row, self.tokenizer)
        first = int(row.inputs[0] == self.tokenizer.bos)  # a start token is not shown
        targets = "".join(" " if i == NO_TARGET else self.tokenizer.decode([i]) for i in row.targets[first:])
        title = f"difficulty {row.difficulty}" if row.difficulty else "a board"
        return f"{title}\ninputs  {self.tokenizer.decode(row.inputs)}\ntargets {targets}"


@dataclass
class _AllSettings(CorpusSettings):
    """Every option of either trainer that affects the data. A run that lacks one was made with its default."""

    train_on: str = "text"
    difficulty: int | str = "2..12"
    seed: int = 42
    test_fraction: float = 0.1
    prompt_column: str | None = None
    response_column: str | None = None
    packing: bool = False
    augment: str | None = None
    reveal: float = 0.0


def open_data(
    s: Any, arguments: Arguments, seq_len: int, tokenizer: Tokenizer | None = None, grid: str = ""
) -> Dataset:
    """The data that a trainer's settings name. `tokenizer` is that of the model, if it has been trained before."""
    train_on = getattr(s, "train_on", "text")
    if train_on in ("text", "cells") and s.data.startswith(problems.PREFIX):
        return _varied(_problems(s, arguments, tokenizer, grid), s, grid)
    if train_on == "cells":
        return _varied(_boards(s, arguments, tokenizer, grid), s, grid)
    arguments.refuse_inert(dict.fromkeys(["augment", "reveal"], f"train_on={train_on}; boards take train_on=cells"))
    if train_on != "text":
        return _examples(s, arguments, seq_len, tokenizer)
    arguments.refuse_inert(dict.fromkeys(_KEYS_OF_ROWS, "train_on=text; rows with answers take train_on=assistant"))
    arguments.refuse_inert({"difficulty": "data that is not a task"})
    tokenizer, corpus = load_corpus(s, arguments, tokenizer)
    train, val = Windows(corpus.train, seq_len, ragged=False), Windows(corpus.val, seq_len, ragged=True)
    return Dataset(tokenizer, train, val, corpus.fingerprint)


def reopen_data(config: dict[str, Any], seq_len: int, tokenizer: Tokenizer, grid: str = "") -> Dataset:
    """A run's data, from its config.json. Rows go through the chat template that was stored with the tokenizer."""
    s = construct(_AllSettings, {key: config[key] for key in keys(_AllSettings) if key in config})
    if s.train_on != "text":
        s.tokenizer = None
    elif shards.find_shards(s.data):
        s.tokenizer = tokenizer.name  # whatever their header says, it was trained on them with this one
    made_its_own = s.tokenizer == "char" and not config.get("init_from")  # and its shards are filed under that
    return open_data(s, Arguments([]), seq_len, None if made_its_own else tokenizer, grid)


def _examples(s: Any, arguments: Arguments, seq_len: int, tokenizer: Tokenizer | None) -> Dataset:
    if s.data.startswith(problems.PREFIX) or shards.find_shards(s.data):
        raise UserError(f"data={s.data} is a task or is in shards, so it has no rows with answers")
    arguments.refuse_inert(dict.fromkeys([*_KEYS_OF_TEXT, "difficulty"], f"train_on={s.train_on}"))
    named = getattr(s, "tokenizer", None)
    if tokenizer and named:
        refuse_another_tokenizer(s, arguments, tokenizer, "init_from")
    elif not tokenizer and named != "char":
        tokenizer = load_tokenizer(named or "gpt2")
    data = load_examples(s, arguments, tokenizer, seq_len)
    train, val, test = (data.splits[name] for name in ("train", "val", "test"))
    accounts = data.report(), data.counts(), data.records
    return Dataset(data.tokenizer, train, val, data.fingerprint(), test, s.packing, *accounts)


def _boards(s: Any, arguments: Arguments, tokenizer: Tokenizer | None, grid: str) -> Dataset:
    unused = [*_KEYS_OF_TEXT, "difficulty", "packing", "chat_template", "tokenizer", "text_column"]
    arguments.refuse_inert(dict.fromkeys(unused, "boards from a file"))
    readers, fractions = _readers_and_fractions(s, arguments, Columns(s.prompt_column, s.response_column))
    data = _BoardData(readers, s, fractions, grid, tokenizer)
    train, val, test = (data.splits[name] for name in ("train", "val", "test"))
    return Dataset(data.tokenizer, train, val, data.fingerprint(), test, report=data.report())


def _varied(data: Dataset, s: Any, grid: str) -> Dataset:
    """Validation and test boards stay as they are."""
    if not (getattr(s, "augment", None) or getattr(s, "reveal", 0)):
        return data
    if not (problems.answers_in_place(data.tokenizer) and (grid or s.train_on == "cells")):
        raise UserError(f"augment and reveal are for boards, as of train_on=cells, and not for data={s.data}")
    if isinstance(data.train, problems.Problems) and s.augment == "sudoku":
        _check_sudokus([_Board(f"data={s.data}", *data.train.pose(i)[1][:2]) for i in range(16)], grid)
    sample = [as_row(data.train[i]) for i in range(min(len(data.train), 64))]
    answers = {i for row in sample for i in row.targets.tolist()}
    if s.reveal and not any(i not in answers for row in sample for i in row.inputs[row.targets != NO_TARGET].tolist()):
        note("warning: reveal writes answers over inputs, but these have no blanks, so it changes what is asked")
    return replace(data, train=_Varied(data.train, s, grid))


def _problems(s: Any, arguments: Arguments, tokenizer: Tokenizer | None, grid: str) -> Dataset:
    arguments.refuse_inert(dict.fromkeys(_KEYS_OF_ROWS, "a task, which is generated"))
    tokenizer = problems.tokenizer_of(s.data, tokenizer)
    arguments.refuse_inert({key: "a task, which is generated" for key in keys(CorpusSettings) if "data" not in key})
    if s.val_data:
        raise UserError(f"val_data has no effect with data={s.data}, which generates its own")
    difficulties = problems.read_difficulty(s.difficulty)
    train = problems.Problems(s.data, difficulties, s.seed, grid=grid)
    val = problems.Problems(s.data, difficulties, count=_VAL_PROBLEMS, grid=grid)
    return Dataset(tokenizer, train, val, val.fingerprint())
