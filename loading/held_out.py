"""What eval.py scores a stored model on: a text, rows with answers, a task's problems, or what its own run held out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from loading.data import open_corpus, open_data
from loading.model_files import load_task
from loading.stored import Stored
from model import ModelConfig
from support import paths
from support.data import corpus
from support.data.ledger import Ledger
from support.data.readers import splits_of
from support.data.records import Record
from support.data.rows import ANSWERS, PROMPTS, TURNS, Columns, Row
from support.data.sequences import Sequences, Subset, Windows
from support.data.settings import PROBLEMS, TASK, DataSettings
from support.data.sources import sources_of
from support.data.tokenizer import Tokenizer
from support.errors import note, require
from support.options import Options, keys
from support.restore import same_content

_PROBLEMS = 256  # at each difficulty


@dataclass(frozen=True)
class HeldOutSettings(Options):
    model: str = ""  # a run, a checkpoint, an adapter, a Hub id or a Hugging Face folder
    data: str | None = None  # text, rows with answers, or task:NAME; none: the run's own validation split
    text_column: str | None = None  # the column that holds the text
    encoding: str | None = None  # of files that are neither UTF-8 nor UTF-16
    data_dir: str | None = None  # where shards and downloads are kept; none: as for the run, or data
    limit: int | None = None  # rows, boards, examples of each lm-eval task, or problems per difficulty (none: 256)
    generate: bool = False  # answer each row greedily, and compare with its reference
    prompt_column: str | None = None  # with response_column, for rows whose columns have other names
    response_column: str | None = None  # the reference answer
    split: Literal["val", "test"] | None = None  # none: the run's val, or the test split of data that has one
    guess_splits: bool = True  # by the names of a folder's files, such as test.txt; false: score them all
    chat_template_kwargs: dict[str, Any] | None = None  # a JSON object of variables for the template


class HeldOut(NamedTuple):
    sequences: Sequences  # to take the loss on
    rows: Sequence[Row] = ()  # of a file of boards, one for each sequence
    questions: Sequence[Any] = ()  # to answer, with generate=True
    are_puzzles: bool = False


def open_held_out(s: HeldOutSettings, trained: Stored, config: ModelConfig, tokenizer: Tokenizer) -> HeldOut:
    """`config` has the seq_len to score at."""
    if not s.data:
        return _own_split(s, trained, config, tokenizer)
    return open_named(s, config, tokenizer, trained.data_names())


def open_named(s: HeldOutSettings, config: ModelConfig, tokenizer: Tokenizer, trained_on: list[str | None]) -> HeldOut:
    """Of `data`, for a model that was trained on the data of these names."""
    assert s.data
    named = DataSettings(
        s.data,
        encoding=s.encoding,
        data_dir=s.data_dir or "data",
        guess_splits=s.guess_splits,
        allow_overlap=True,
        text_column=s.text_column,
        prompt_column=s.prompt_column,
        response_column=s.response_column,
    )
    require(named.kind != "task", f"data={s.data} needs a difficulty, as in --difficulty=4,12")
    if named.kind == "shards":
        require(not (s.generate or s.prompt_column), f"data={s.data} is in shards, so it has no rows with answers")
        # A run's own shards are in its tokenizer's ids, whatever their header says
        are_its_own = any(name and Path(name).resolve() == Path(s.data).resolve() for name in trained_on)
        _, shards = open_corpus(
            replace(named, tokenizer=tokenizer.name if are_its_own else None), tokenizer, config.vocab_size
        )
        return _windows(s, shards.val, config)

    columns = Columns.of(named)
    are_boards = tokenizer.answers_in_place and not (s.generate or s.text_column)
    wanted = (
        columns.names(are_boards)
        if are_boards or s.generate or any(columns)
        else [*columns.names(), *columns.text_names()]
    )
    readers = splits_of(named, sources_of(named)[0], wanted)
    split: str = s.split or next(name for name in ["test", "val", "train"] if name in readers)
    require(split in readers, f"data={s.data} has no {split} split")
    if len(readers) > 1:
        note(f"scoring the {split} split of {s.data}")
    read = readers[split]

    if are_boards:
        from extras.puzzles.boards import boards_to_score
        from extras.puzzles.labels import labels_to_score

        records: Any = list(itertools.islice(read(), s.limit))
        require(records, f"data={s.data} has no rows")
        if tokenizer.reads_words:
            return HeldOut(*labels_to_score(records, named, tokenizer), are_puzzles=True)
        return HeldOut(boards_to_score(records, columns, config, tokenizer), records, are_puzzles=True)
    if s.generate or s.prompt_column or not _is_text(read(), columns, tokenizer):
        from extras.chat.answering import rows_to_score
        from extras.chat.questions import read_questions
        from extras.chat.rendering import Chat

        records, chat = list(itertools.islice(read(), s.limit)), Chat(tokenizer, variables=s.chat_template_kwargs)
        questions = read_questions(records, columns, f"data={s.data}", chat)[: s.limit] if s.generate else []
        chats = rows_to_score(records, named, chat, config)
        require(chats or s.generate, f"data={s.data} leaves no answers to score")
        return HeldOut(chats, questions=questions)
    ledger = Ledger()
    documents = list(corpus.documents(read, columns.text_names(), 0, ledger))
    for line in ledger.lines():
        note(line)
    tokens = np.concatenate([np.zeros(0, int), *corpus.encode_documents(documents, tokenizer)])
    tokenizer.check_id(tokens.max(initial=0), config.vocab_size)
    n_bytes = sum(len(chunk.encode()) for document in documents for chunk in document.chunks())
    return _windows(s, tokens, config, n_bytes / max(tokenizer.count_bytes(tokens), 1))


def problems_of(
    s: HeldOutSettings, trained: Stored, difficulty: int, config: ModelConfig, tokenizer: Tokenizer
) -> HeldOut:
    """From the stream that no run trains on."""
    from extras.puzzles.problems import Problems, read_difficulty

    data = s.data or tokenizer.name
    whose = f"data={s.data} is not one" if s.data else f"{s.model} was not trained on one"
    require(data.startswith(TASK), f"difficulty is that of a task's problems, and {whose}")
    load_task(data, trained.source, trained.run)
    problems = Problems(data, read_difficulty(difficulty), None, s.limit or _PROBLEMS, config.grid, tokenizer)
    return HeldOut(problems, are_puzzles=True)


def _is_text(records: Iterator[Record], columns: Columns, tokenizer: Tokenizer) -> bool:
    """Rows that have both a text and an answer are scored in the form that the model was trained in."""
    head = itertools.islice(records, 100)
    names = {name for record in head for name in (record.fields if isinstance(record, Row) else ["text"])}
    has_answers = not columns.text and names & {*TURNS, *ANSWERS, *PROMPTS, "problem"}
    if has_answers and names & {*columns.text_names()}:
        is_text = not (tokenizer.expects_chat and names & {*TURNS, *ANSWERS})
        note(f"these rows are scored as their {'text' if is_text else 'answers'}; naming their columns would choose")
        return is_text
    return not has_answers


def _windows(s: HeldOutSettings, tokens: Any, config: ModelConfig, bytes_scale: float = 1.0) -> HeldOut:
    require(len(tokens) > 1, f"data={s.data} has fewer than two tokens")
    return HeldOut(Windows(tokens, config.seq_len, ragged=True, bytes_scale=bytes_scale))


def _own_split(s: HeldOutSettings, trained: Stored, config: ModelConfig, tokenizer: Tokenizer) -> HeldOut:
    """Made again from the run's settings, and checked against what the run had."""
    options: dict[str, Any] = trained.run_options()
    require(options, f"{s.model} is not in a run's folder, so it has no validation split; give --data")
    for key in "data", "val_data":
        require(not paths.is_elided(options.get(key)), f"its {key} ({options.get(key)}) is not found here; give --data")
    # Chats go through the template that was stored with the tokenizer
    values: dict[str, Any] = {
        key: options[key] for key in keys(DataSettings) if key in options and not key.startswith("chat_template")
    }
    values |= {"allow_overlap": True, "rules": trained.rules}
    if s.data_dir:
        values["data_dir"] = s.data_dir
    own = DataSettings(**values)
    load_task(own.data, trained.source, trained.run)
    has_answers = own.kind == "chat" or not s.generate
    require(has_answers, f"generate needs rows with answers, and {s.model} was not trained on such; give --data")
    is_cut_anew = own.kind in ("text", "shards") or config.seq_len == trained.config.seq_len
    require(is_cut_anew, "seq_len has no effect on a run's own examples or problems")

    if own.kind == "text" and own.tokenizer == "char" and not options.get("init_from"):
        data = open_data(own, config)  # it made its own tokenizer, and its shards are filed under that name
    else:
        data = open_data(own if own.kind in PROBLEMS else replace(own, tokenizer=tokenizer.name), config, tokenizer)
    is_the_same = same_content(trained.data, data.fingerprint)
    require(is_the_same, f"{own.data} is no longer the data that {trained.run} was trained on; give --data")
    split = data.test if s.split == "test" else data.val
    require(split, f"{s.model} held out no test split")
    sequences = Subset(split, range(len(split))[: s.limit]) if s.limit else split
    if not s.generate:
        return HeldOut(sequences, are_puzzles=own.kind in PROBLEMS)

    from extras.chat.questions import question_of
    from extras.chat.rendering import Chat

    posed, chat = data.posed[s.split or "val"][: s.limit], Chat(tokenizer, variables=s.chat_template_kwargs)
    require(all(posed), f"generate needs rows with answers, and {s.model} was trained on text; give --data")
    return HeldOut(sequences, questions=[question_of(each, Columns.of(own), chat) for each in posed])
