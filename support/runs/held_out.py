"""What a stored model is scored on: a text, rows with answers, or the split that its own run held out."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from configurator import Arguments
from support.batches import Examples, Rows, Windows, _Subset
from support.data import corpus, problems, shards
from support.data.boards import _Boards, _fitted, _read_boards
from support.data.chat import Chat
from support.data.conversations import Columns, Conversation
from support.data.dataset import reopen_data
from support.data.examples import FineTuningData
from support.data.ledger import Ledger
from support.data.preparation import CorpusSettings, load_corpus
from support.data.questions import Question, read_questions
from support.data.records import Record
from support.data.references import _pose
from support.data.rows import Row
from support.data.sources import Reader, open_source
from support.data.tokenizer import Tokenizer
from support.errors import UserError, note
from support.files import read_json
from support.runs.legacy import same_content
from support.runs.loading import Stored


class HeldOut(NamedTuple):
    rows: Rows  # to take the loss on
    questions: list[Question]  # to answer, with generate=True; for a file of boards, just its rows


def open_held_out(s: Any, stored: Stored, tokenizer: Tokenizer, seq_len: int) -> HeldOut:
    """From eval.py's settings."""
    if not s.data:
        return _own_split(s, stored, tokenizer, seq_len)
    if s.data.startswith(problems.PREFIX):
        problems.tokenizer_of(s.data, tokenizer)
        raise UserError(f"data={s.data} needs a difficulty, as in --difficulty=4,12")
    if shards.find_shards(s.data):
        if s.generate or s.prompt_column:
            raise UserError(f"data={s.data} is in shards, so it has no rows with answers")
        return _windows(s.data, _val_shard(s.data, stored, tokenizer), seq_len)

    columns = Columns(s.prompt_column, s.response_column, s.text_column)
    text_columns = corpus.text_columns(s.text_column)
    wanted = columns.names() if s.generate or any(columns) else [*columns.names(), *text_columns]
    named = [key for key in ("text_column", "prompt_column", "response_column") if getattr(s, key)]
    readers = open_source(s.data, wanted, s.encoding, s.data_dir or "data", None, named, s.guess_splits).splits()
    split = s.split or next(name for name in ("test", "val", "train") if name in readers)
    if split not in readers:
        raise UserError(f"data={s.data} has no {split} split")
    if len(readers) > 1:
        note(f"scoring the {split} split of {s.data}")
    if _reads_boards(s, tokenizer):
        return _boards(s, readers[split], columns, stored.config, tokenizer)
    if s.generate or s.prompt_column or not _is_text(readers[split](), text_columns, columns):
        return _answered(s, readers[split], columns, tokenizer, seq_len)

    skipped = corpus.Skipped()
    arrays = list(corpus.encode_documents(corpus.documents(readers[split], text_columns, 0, skipped), tokenizer))
    for line in skipped.lines():
        note(line)
    return _windows(s.data, np.concatenate(arrays or [np.zeros(0, int)]), seq_len)


def _reads_boards(s: Any, tokenizer: Tokenizer) -> bool:
    """Whether the model says its whole answer in one pass, so that a file's rows are boards to it."""
    return not (s.generate or s.text_column) and problems.answers_in_place(tokenizer)


def _boards(s: Any, read: Reader, columns: Columns, config: Any, tokenizer: Any) -> HeldOut:
    records = list(itertools.islice(read(), s.limit))
    boards = [_fitted(board, tokenizer) for board in _read_boards(records, columns, config.grid, Ledger())]
    if not boards:
        raise UserError(f"data={s.data} has no rows")
    rows = _Boards(boards, tokenizer, problems._has_start_token(config, tokenizer))
    return HeldOut(rows, [Question(record, Conversation([]), "") for record in records if isinstance(record, Row)])


def _val_shard(data: str, stored: Stored, tokenizer: Tokenizer) -> Any:
    """A run's own shards are in its tokenizer's ids, whatever their header says."""
    is_its_own = any(name and Path(name).resolve() == Path(data).resolve() for name in stored.data_names())
    s = CorpusSettings(data, tokenizer=tokenizer.name if is_its_own else None)
    return load_corpus(s, Arguments([]), tokenizer)[1].val


def _is_text(records: Iterator[Record], text_columns: tuple[str, ...], columns: Columns) -> bool:
    """Rows that have a text are scored as that, whatever else they have."""
    head = itertools.islice(records, 100)
    names = {name for record in head for name in (record.fields if isinstance(record, Row) else ["text"])}
    has_answers = not columns.text and bool(names & {*columns.names()} - {"text"})
    if has_answers and names & {*text_columns}:
        note("these rows are scored as their text; --prompt_column and --response_column would score their answers")
    return not has_answers or bool(names & {*text_columns})


def _windows(name: str, tokens: Any, seq_len: int) -> HeldOut:
    if not len(windows := Windows(tokens, seq_len, ragged=True)):
        raise UserError(f"data={name} has fewer than two tokens")
    return HeldOut(windows, [])


def _answered(s: Any, read: Reader, columns: Columns, tokenizer: Tokenizer, seq_len: int) -> HeldOut:
    """Rendered and labelled as in training."""
    records = list(itertools.islice(read(), s.limit))
    questions = read_questions(records, columns, f"data={s.data}", Chat(tokenizer))[: s.limit] if s.generate else []
    rows = [record for record in records if isinstance(record, Row)]
    posed = _pose(rows, columns, graded=True, shows_choices=s.generate)
    if count := sum(bool(each.accepted) and not each.has_choices for each in posed):
        note(f"{count:,} rows list their accepted answers; any of them is right, and the loss is that of the first")
    scored: list[Record] = [each.row for each in posed]
    scored += [record for record in records if not isinstance(record, Row)]
    data = FineTuningData({"train": lambda: iter(scored)}, Chat(tokenizer), columns, {}, 0, seq_len, train_all=False)
    for line in data.losses():
        note(f"for the loss: {line}")
    if not (data.splits["train"] or s.generate):
        raise UserError(f"data={s.data} leaves no answers to score")
    return HeldOut(data.splits["train"], questions)


def _own_split(s: Any, stored: Stored, tokenizer: Tokenizer, seq_len: int) -> HeldOut:
    """Made again from the run's settings, and checked against what the run had."""
    if stored.run is None or stored.data is None:
        raise UserError(f"{s.model} is not in a run's folder, so it has no validation split; give --data")
    config = read_json(stored.run / "config.json") | ({"data_dir": s.data_dir} if s.data_dir else {})
    if s.generate and config.get("train_on", "text") in ("text", "cells"):
        raise UserError(f"generate needs rows with answers, and {s.model} was not trained on such; give --data")
    data = reopen_data(config, seq_len, tokenizer, stored.config.grid)
    if seq_len != stored.config.seq_len and not isinstance(data.val, Windows):
        raise UserError("seq_len has no effect on a run's own examples or problems")
    if not same_content(stored.data, data.fingerprint):
        raise UserError(f"{config['data']} is no longer the data that {stored.run} was trained on; give --data")
    rows: Any = data.test if s.split == "test" else data.val
    if not rows:
        raise UserError(f"{s.model} held out no test split")
    if s.limit and not s.generate:
        rows = _Subset(rows, range(min(s.limit, len(rows))))
    if not (s.generate and data.records):
        return HeldOut(rows, [])
    columns = Columns(config.get("prompt_column"), config.get("response_column"), config.get("text_column"))
    records = itertools.islice(data.records(s.split or "val"), s.limit)
    questions = read_questions(records, columns, config["data"], Chat(tokenizer), as_trained=True)
    return HeldOut(Examples(itertools.islice(rows, s.limit)), questions)
