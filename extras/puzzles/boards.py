"""train_on=cells: boards from a file, a character a cell."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from extras.puzzles.tokenizer import BLANK, CELLS, DIGITS, ONE_CHARACTER, PuzzleTokenizer, as_cells
from model import ModelConfig
from support.board import tiles_of
from support.data import splits
from support.data.ledger import Ledger, Unread
from support.data.readers import readers_of
from support.data.records import Record
from support.data.rows import (
    PUZZLES,
    SOLUTIONS,
    Columns,
    Row,
    as_text,
    normalized_name,
    parsed,
    without_our_columns,
)
from support.data.sequences import NO_TARGET, Data, Example, Sequences
from support.data.settings import DataSettings
from support.data.sources import sources_of
from support.data.tokenizer import described
from support.errors import UserError, blaming, note, require
from support.symmetries import square_symmetries, sudoku_classes

_CHUNK = 4096  # boards


class Board(NamedTuple):
    where: str
    question: str
    answer: str
    key: bytes = b""  # decides whether it is held out


@dataclass
class Boards(Sequences):
    boards: Sequence[Board]
    tokenizer: PuzzleTokenizer
    config: ModelConfig

    def __len__(self) -> int:
        return len(self.boards)

    def __getitem__(self, i: int) -> Example:
        board = self.boards[i]
        inputs, targets = self.tokenizer.encode(board.question), self.tokenizer.encode(board.answer)
        if self.tokenizer.has_start_token(self.config):
            inputs, targets = np.r_[self.tokenizer.start(), inputs], np.r_[NO_TARGET, targets]
        return Example(inputs, targets, answer_length=len(board.answer))

    def size(self, i: int) -> tuple[int, int]:
        cells = len(self.boards[i].answer)
        return cells + self.tokenizer.has_start_token(self.config), cells


def open_boards(s: DataSettings, config: ModelConfig, tokenizer: Any) -> Data:
    """A board that is held out is not trained on, however often the file has it."""
    columns, ledger = Columns.of(s)._replace(text=None), Ledger()
    readers = readers_of(s, sources_of(s), columns.names(of_boards=True))
    found = {name: list(_read_boards(read(), columns, config.grid, ledger)) for name, read in readers.items()}
    tokenizer = tokenizer or PuzzleTokenizer(
        described("task", task=CELLS, chars=_alphabet_of([*itertools.chain(*found.values())]))
    )
    require(
        isinstance(tokenizer, PuzzleTokenizer),
        f"train_on=cells needs a model of boards, but this one has the tokenizer {tokenizer.name}",
    )
    found = {name: [_fitted(board, tokenizer) for board in boards] for name, boards in found.items()}
    if s.augment == "sudoku":
        check_sudokus(found["train"], config.grid)
    fractions = splits.fractions_to_hold_out(s, readers)
    by_split = splits.of_rows(_with_keys(found, s, config.grid), fractions, ledger, s.predates_0_5)
    for board in by_split["train"]:
        if (cells := len(board.answer)) > config.seq_len:
            raise UserError(f"{board.where}: this board has {cells} cells, more than seq_len={config.seq_len}")

    state = hashlib.sha256()
    for name, boards in by_split.items():
        for board in boards:
            state.update(f"{name}\n{board.question}\n{board.answer}\n".encode())
    sizes = ", ".join(f"{len(boards):,} {name}" for name, boards in by_split.items())
    report = "\n  ".join([f"boards: {sizes}", *ledger.lines()])
    train, val, test = (Boards(boards, tokenizer, config) for boards in by_split.values())
    return Data(
        tokenizer, train, val, state.hexdigest()[:16], test, targets_are_inputs=False, report=report, held_out=fractions
    )


def _read_boards(records: Iterable[Record], columns: Columns, grid: str, ledger: Ledger) -> Iterator[Board]:
    for record in tqdm(records, "reading", unit="row", delay=2, mininterval=1):
        if not isinstance(record, Row):
            raise UserError(f"{record.path} is a text; boards come in a table, with the columns question and answer")
        with without_our_columns(record, columns).reading(ledger) as fields:
            question = _take(fields, columns.prompt, PUZZLES, record.where, grid)
            answer = _take(fields, columns.response, SOLUTIONS, record.where, grid)
        if len(question) != len(answer):
            raise UserError(f"{record.where}: the question has {len(question)} cells, but the answer {len(answer)}")
        yield Board(record.where, question, answer)


def _take(fields: Unread, named: str | None, usual: Sequence[str], where: str, grid: str) -> str:
    names = [normalized_name(named)] if named else usual
    if not (name := fields.first(*names)):
        wanted = named or ("question" if usual is PUZZLES else "answer")
        raise UserError(f"{where}: no column '{wanted}', or it is empty; see --prompt_column and --response_column")
    with blaming(f"{where}: '{name}' "):
        return as_cells(_flattened(fields.pop(name), where, name), grid)


def _flattened(value: Any, where: str, column: str) -> str:
    """A board may also be a list of its cells or of its rows, which a table spells out as text."""
    if isinstance(value, str) and value.startswith("[") and "," in value:
        with suppress(UserError):
            value = parsed(value, where, column)
    if isinstance(value, list):
        parts = [_flattened(item, where, column) for item in value]
        are_rows = all(isinstance(item, list | str) and len(part) > 1 for item, part in zip(value, parts, strict=True))
        for item, part in zip(value, parts, strict=True):
            require(are_rows or len(part) == 1, f"has the cell {json.dumps(item)[:20]}, but {ONE_CHARACTER}")
        return "".join(parts)
    is_a_digit = isinstance(value, bool | float) and value in range(10)
    return str(int(value)) if is_a_digit else as_text(value, where, column)


def as_prompts(rows: Iterable[Row], columns: Columns, tokenizer: Any) -> list[tuple[Row, Row]]:
    """For sample.py: each row, and the same with its board as a text. Comments go, but a maze's # is a wall."""
    pairs, comments = [], 0
    for row in rows:
        fields = Unread(row.fields)
        name = normalized_name(columns.prompt) if columns.prompt else fields.first(*PUZZLES)
        if name and name in fields:
            with blaming(f"{row.where}: '{name}' "):
                board = _flattened(fields.pop(name), row.where, name)
            if board.lstrip().startswith("#") and "#" not in tokenizer.chars:
                comments += 1
                continue
            fields[name if columns.prompt else "prompt"] = board
        pairs.append((row, row.with_fields(fields)))
    if comments:
        note(f"left out {comments:,} lines that begin with #")
    return pairs


def _alphabet_of(boards: Sequence[Board]) -> str:
    """If most boards are Sudokus, it is theirs, so that a stray character in another is refused."""
    sudokus = [each for each in boards if {*each.answer} <= {*DIGITS} and {*each.question} <= {*BLANK, "0", *DIGITS}]
    with_blanks = sum(BLANK in each.question or "0" in each.question for each in sudokus)
    is_sudoku = len(sudokus) == len(boards) or with_blanks > len(boards) / 2
    chars = set().union(*(each.question + each.answer for each in (sudokus if is_sudoku else boards)))
    return "".join(sorted({BLANK if char == "0" else char for char in chars} if is_sudoku else chars))


def _fitted(board: Board, tokenizer: PuzzleTokenizer) -> Board:
    board = board._replace(question=tokenizer.with_blanks(board.question))
    if unknown := set(board.question + board.answer) - set(tokenizer.chars):
        raise UserError(
            f"{board.where}: this board has {min(unknown)!r}, but the model's cells are {tokenizer.chars!r}"
        )
    return board


def _in_chunks(boards: Sequence[Board]) -> Iterator[tuple[Sequence[Board], np.ndarray, np.ndarray]]:
    """Boards of one size, with their questions and their answers as (N, cells) code points."""
    for start in range(0, len(boards), _CHUNK):
        chunk = boards[start : start + _CHUNK]
        texts = "".join(board.question for board in chunk), "".join(board.answer for board in chunk)
        questions, answers = (
            np.frombuffer(text.encode("utf-32-le"), np.uint32).reshape(len(chunk), -1) for text in texts
        )
        yield chunk, questions, answers


def check_sudokus(boards: Sequence[Board], grid: str) -> None:
    units = np.concatenate([tiles_of(grid, unit) for unit in ("row", "column", "box")])
    for chunk, questions, answers in _in_chunks(boards):
        digits = np.sort(answers[:, units])  # (N, units, digits)
        is_solved = (digits == digits[:, :1]).all((1, 2)) & np.diff(digits[:, 0]).all(1)
        is_a_clue = (questions[..., None] == digits[:, :1]).any(-1)
        contradicts = (is_a_clue & (questions != answers)).any(1)
        for i in np.flatnonzero(~is_solved | contradicts)[:1]:
            fault = "a clue differs from the answer" if is_solved[i] else "the answer is not a solved Sudoku"
            raise UserError(f"{chunk[i].where}: {fault}, so augment=sudoku can't apply to it")


def _with_keys(found: dict[str, list[Board]], s: DataSettings, grid: str) -> dict[str, list[Board]]:
    """Two boards that training could turn into each other get one key. A board with no such twin keeps its own hash,
    so that `augment` does not change which boards are held out."""
    classed = {name: [*zip(boards, _classes(boards, s.augment, grid), strict=True)] for name, boards in found.items()}
    least: dict[Any, bytes] = {}
    for board, kind in itertools.chain(*classed.values()):
        key = splits.key_of(board.question.encode(), s)
        least[kind] = min(key, least.get(kind, key))
    return {name: [board._replace(key=least[kind]) for board, kind in pairs] for name, pairs in classed.items()}


def _classes(boards: Sequence[Board], augment: str | None, grid: str) -> Iterator[Any]:
    if not augment:
        yield from (board.question for board in boards)
        return
    for _, questions, answers in _in_chunks(boards):
        if augment == "square":
            yield from (min(map(bytes, question[square_symmetries(grid)])) for question in questions)
        else:
            yield from sudoku_classes(questions * (questions == answers), grid).tolist()


def boards_to_score(records: Iterable[Record], columns: Columns, config: ModelConfig, tokenizer: Any) -> Boards:
    boards = _read_boards(records, columns, config.grid, Ledger())
    return Boards([_fitted(board, tokenizer) for board in boards], tokenizer, config)
