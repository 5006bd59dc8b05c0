"""train_on=cells: boards from a file, a character a cell, and how boards are varied in training."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from random import Random
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from support.batches import NO_TARGET, Row, Rows, as_row, hash_ints
from support.board import _shape, _square_symmetries, _sudoku_classes, _sudoku_symmetry
from support.board_attention import _tiles
from support.data import rows as tables
from support.data.conversations import _PROMPTS, _TURNS, RESPONSES, Columns
from support.data.examples import _split_of_each
from support.data.ledger import Ledger, Unread
from support.data.records import Record
from support.data.references import _without_our_columns
from support.data.sources import Reader
from support.data.tokenizer import TaskTokenizer, Tokenizer, task_tokenizer
from support.data.turns import parsed
from support.errors import UserError, _as_user_error

_CELLS = "cells"  # the name of the tokenizer of a model that was trained on a file of boards
_BLANK, _DIGITS = ".", "123456789"
_CHUNK = 4096  # boards


class _Board(NamedTuple):
    where: str
    question: str
    answer: str


class _Boards:
    """As rows of tokens. A model without a `grid` that was trained on a task also reads its start token."""

    def __init__(self, boards: Sequence[_Board], tokenizer: TaskTokenizer, start_token: bool = False) -> None:
        self.boards, self._tokenizer, self._start_token = boards, tokenizer, start_token

    def __len__(self) -> int:
        return len(self.boards)

    def __getitem__(self, i: int) -> Row:
        _, question, answer = self.boards[i]
        inputs, targets = self._tokenizer.encode(question), self._tokenizer.encode(answer)
        if self._start_token:
            inputs, targets = np.r_[self._tokenizer.start(), inputs], np.r_[NO_TARGET, targets]
        return Row(inputs, targets, answer_length=len(answer))

    def size(self, i: int) -> tuple[int, int]:
        cells = len(self.boards[i].answer)
        return cells + self._start_token, cells


class _Varied:
    """Boards under `augment` and `reveal`. Row i + epoch * len is board i, varied by a function of (seed, i, epoch)."""

    varies_by_epoch = True

    def __init__(self, rows: Rows, s: Any, grid: str) -> None:
        self.rows, self._augment, self._reveal, self._seed, self._grid = rows, s.augment, s.reveal, s.seed, grid

    def __len__(self) -> int:
        return len(self.rows)

    def size(self, i: int) -> tuple[int, int]:
        return self.rows.size(i % len(self))

    def __getitem__(self, i: int) -> Row:
        row, rng = as_row(self.rows[i % len(self)]), Random(hash_ints(self._seed, i))
        inputs, targets = row.inputs.copy(), row.targets
        if self._augment == "square":
            cells = rng.choice(_square_symmetries(self._grid))
            inputs, targets = inputs[cells], targets[cells]
        elif self._augment == "sudoku":
            cells, digits = _sudoku_symmetry(self._grid, rng), np.unique(targets).tolist()
            renamed = np.arange(max(inputs.max(), targets.max()) + 1)
            renamed[digits] = rng.sample(digits, len(digits))
            inputs, targets = renamed[inputs[cells]], renamed[targets[cells]]

        # Squaring makes most boards nearly as hard as they were, and leaves some easy ones to learn the rules from
        asked = np.flatnonzero(targets != NO_TARGET).tolist()
        shown = rng.sample(asked, int(self._reveal * rng.random() ** 2 * len(asked)))
        inputs[shown] = targets[shown]
        return row._replace(inputs=inputs, targets=targets)


# Reading


def _read_boards(records: Iterable[Record], columns: Columns, grid: str, ledger: Ledger) -> Iterator[_Board]:
    for record in tqdm(records, "reading", unit="row", delay=2, mininterval=1):
        if not isinstance(record, tables.Row):
            raise UserError(f"{record.path} is a text; boards come in a table, with the columns question and answer")
        with _without_our_columns(record, columns).reading(ledger) as fields:
            question = _take(fields, columns.prompt, _PROMPTS, record.where, grid)
            answer = _take(fields, columns.response, RESPONSES, record.where, grid)
        if len(question) != len(answer):
            raise UserError(f"{record.where}: the question has {len(question)} cells, but the answer {len(answer)}")
        yield _Board(record.where, question, answer)


def _take(fields: Unread, named: str | None, usual: Sequence[str], where: str, grid: str) -> str:
    names = [tables.normalized_name(named)] if named else usual
    if not (name := fields.first(*names)):
        wanted = named or ("question" if usual is _PROMPTS else "answer")
        raise UserError(f"{where}: no column '{wanted}', or it is empty; see --prompt_column and --response_column")
    with _as_user_error(ValueError, f"{where}: '{name}' "):
        return _cells(_flattened(fields.pop(name), where, name), grid)


def _flattened(value: Any, where: str, column: str) -> str:
    """A board may also be a list of its cells or of its rows, which a table spells out as text."""
    if isinstance(value, str) and value.startswith("[") and "," in value:
        with suppress(UserError):
            value = parsed(value, where, column)
    if isinstance(value, list):
        return "".join(_flattened(item, where, column) for item in value)
    is_a_digit = isinstance(value, bool | float) and value in range(10)
    return str(int(value)) if is_a_digit else tables.as_text(value, where, column)


def _with_flat_boards(record: Record) -> Record:
    """For sample.py, whose prompts are texts."""
    if not isinstance(record, tables.Row):
        return record
    flat = {}
    for name, value in record.fields.items():
        with suppress(UserError):
            flat[name] = _flattened(value, record.where, name) if name not in _TURNS else value
    return tables._with_fields(record, record.fields | flat)


def _cells(text: str, grid: str) -> str:
    """Line breaks are never cells. Spaces are, as in a maze, unless the board has its size only without them."""
    cells = text.replace("\r", "").replace("\n", "")
    if not grid or len(cells) == (size := math.prod(_shape(grid))):
        return cells
    if len(without_spaces := "".join(text.split())) != size:
        besides = f" ({len(without_spaces)} without its spaces)" * (without_spaces != cells)
        raise ValueError(f"has {len(cells)} cells{besides}, but grid={grid} has {size}")
    return without_spaces


def _in_alphabet(cells: str, alphabet: Iterable[str]) -> str:
    """Sudoku's blank is written as . or as 0, and is always . to the model."""
    return cells.replace("0", _BLANK) if _BLANK in alphabet and {*alphabet} <= {*_BLANK, *_DIGITS} else cells


def _alphabet_of(boards: Sequence[_Board]) -> str:
    answers = set().union(*(board.answer for board in boards))
    chars = answers.union(*(board.question for board in boards))
    is_sudoku = answers <= {*_DIGITS} and chars <= {*_BLANK, "0", *_DIGITS}
    return "".join(sorted({_BLANK if char == "0" else char for char in chars} if is_sudoku else chars))


def _fitted(board: _Board, tokenizer: TaskTokenizer) -> _Board:
    board = board._replace(question=_in_alphabet(board.question, tokenizer.ids))
    if unknown := set(board.question + board.answer) - tokenizer.ids.keys():
        raise UserError(f"{board.where}: the model knows no {min(unknown)!r}, only {''.join(tokenizer.ids)!r}")
    return board


def _in_chunks(boards: Sequence[_Board]) -> Iterator[tuple[Sequence[_Board], np.ndarray, np.ndarray]]:
    """Boards of one size, with their questions and their answers as (N, cells) code points."""
    for start in range(0, len(boards), _CHUNK):
        chunk = boards[start : start + _CHUNK]
        texts = ("".join(board[part] for board in chunk) for part in (1, 2))
        questions, answers = (
            np.frombuffer(text.encode("utf-32-le"), np.uint32).reshape(len(chunk), -1) for text in texts
        )
        yield chunk, questions, answers


def _check_sudokus(boards: Sequence[_Board], grid: str) -> None:
    units = np.concatenate([_tiles(grid, unit) for unit in ("row", "column", "box")])
    for chunk, questions, answers in _in_chunks(boards):
        digits = np.sort(answers[:, units])  # (N, units, digits)
        is_solved = (digits == digits[:, :1]).all((1, 2)) & np.diff(digits[:, 0]).all(1)
        is_a_clue = (questions[..., None] == digits[:, :1]).any(-1)
        contradicts = (is_a_clue & (questions != answers)).any(1)
        for i in np.flatnonzero(~is_solved | contradicts)[:1]:
            fault = "a clue differs from the answer" if is_solved[i] else "the answer is not a solved Sudoku"
            raise UserError(f"{chunk[i].where}: {fault}, so augment=sudoku can't apply to it")


class _BoardData:
    """A file's boards, split. A board that is held out is not trained on, however often the file has it."""

    def __init__(
        self, readers: dict[str, Reader], s: Any, fractions: dict[str, float], grid: str, tokenizer: Tokenizer | None
    ) -> None:
        columns, self._ledger = Columns(s.prompt_column, s.response_column), Ledger()
        found = {name: list(_read_boards(read(), columns, grid, self._ledger)) for name, read in readers.items()}
        self.tokenizer = _tokenizer_for(list(itertools.chain(*found.values())), tokenizer)
        found = {name: [_fitted(board, self.tokenizer) for board in boards] for name, boards in found.items()}
        if s.augment == "sudoku":
            _check_sudokus(found["train"], grid)

        keys = _keys(found, s, grid)
        split_of = _split_of_each(keys, fractions)
        splits: dict[str, list[_Board]] = {"train": [], "val": [], "test": []}
        for name, boards in found.items():
            for board, key in zip(boards, keys[name], strict=True):
                owner, is_given = split_of.get(key, ("train", False))
                if is_given and owner != name:
                    self._ledger.add(f"dropped, as they are also in the {owner} split:", "boards", board.where)
                else:
                    splits[owner].append(board)
        start_token = not grid and self.tokenizer.name != _CELLS
        self.splits = {name: _Boards(boards, self.tokenizer, start_token) for name, boards in splits.items()}

    def fingerprint(self) -> str:
        state = hashlib.sha256()
        for name, rows in self.splits.items():
            for _, question, answer in rows.boards:
                state.update(f"{name}\n{question}\n{answer}\n".encode())
        return state.hexdigest()[:16]

    def report(self) -> str:
        sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in self.splits.items())
        return "\n  ".join([f"boards: {sizes}", *self._ledger.lines()])


def _tokenizer_for(boards: Sequence[_Board], given: Tokenizer | None) -> TaskTokenizer:
    if given is None:
        return task_tokenizer(_CELLS, _alphabet_of(boards))
    if not isinstance(given, TaskTokenizer):
        raise UserError(f"train_on=cells needs a model of boards, but this one has the tokenizer {given.name}")
    return given


def _keys(splits: dict[str, list[_Board]], s: Any, grid: str) -> dict[str, list[bytes]]:
    """Equal for two boards that training could turn into each other. A board with no such twin keeps its own hash, so
    that `augment` does not change which boards are held out."""
    classes = {name: list(_classes(boards, s.augment, grid)) for name, boards in splits.items()}
    least: dict[Any, bytes] = {}
    for name, boards in splits.items():
        for board, kind in zip(boards, classes[name], strict=True):
            key = hashlib.sha256(f"{s.seed}:{board.question}".encode()).digest()[:12]
            least[kind] = min(key, least.get(kind, key))
    return {name: [least[kind] for kind in kinds] for name, kinds in classes.items()}


def _classes(boards: Sequence[_Board], augment: str | None, grid: str) -> Iterator[Any]:
    if not augment:
        yield from (board.question for board in boards)
        return
    for _, questions, answers in _in_chunks(boards):
        if augment == "square":
            yield from (min(map(bytes, question[_square_symmetries(grid)])) for question in questions)
        else:
            yield from _sudoku_classes(questions * (questions == answers), grid).tolist()
