"""Rows to be answered: each as a prompt, with the reference answer that it may bring."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from extras.chat.conversations import Conversation, Message, read_row
from extras.chat.references import Posed, pose
from extras.chat.rendering import Chat
from extras.chat.templates import Rejected
from model import ModelConfig
from support.data.records import Record, csv_rows
from support.data.rows import RESPONSES, Columns, Row, normalized_name, without_our_columns
from support.data.tokenizer import Tokenizer
from support.errors import UserError, note, require


class Question(NamedTuple):
    row: Row
    prompt: Conversation  # up to the assistant's last turn
    reference: str  # what that turn says
    accepted: tuple[str, ...] = ()  # every right answer, if there are several
    has_choices: bool = False
    variables: dict[str, Any] = {}  # noqa: RUF012 (its chat_template_kwargs)

    def is_one_turn(self) -> bool:
        return len(self.prompt.messages) == 1 and not (self.prompt.tools or self.variables)


def read_questions(
    records: Iterable[Record], columns: Columns, name: str, grade_with: Chat | None = None
) -> list[Question]:
    """A row is one question, and so is each line of a text file. References are read only if they will be graded."""
    rows = list(rows_of(records, columns))
    require(rows, f"{name} has no rows")
    posed = pose([without_our_columns(row, columns) for row in rows], columns, with_answers=bool(grade_with))
    return [
        question_of(each._replace(as_given=row), columns, grade_with) for row, each in zip(rows, posed, strict=True)
    ]


def question_of(posed: Posed, columns: Columns, grade_with: Chat | None) -> Question:
    row = posed.as_given
    prompt, answer = _split(posed.row if grade_with else _without_answer(posed.row, columns), columns)
    with _blaming(row):
        if grade_with and not answer["content"] and row.fields.keys() - posed.row.fields.keys() >= {"response"}:
            raise UserError("this row has no reference answer: its `response` is what a model said")
        reference = _reference(prompt, answer, grade_with.for_row(posed.variables)) if grade_with else ""
    return Question(row, prompt, reference, posed.accepted, posed.has_choices, posed.variables)


def encode_prompts(questions: Iterable[Question], encoder: Chat | Tokenizer, config: ModelConfig) -> list[list[int]]:
    """Through a chat template, or each as the start of a text."""
    prompts = []
    for question in questions:
        with _blaming(question.row):
            if isinstance(encoder, Chat):
                prompts.append(encoder.for_row(question.variables).prompt(*question.prompt))
            elif question.is_one_turn():
                prompts.append(encoder.prompt(encoder.as_read(question.prompt.messages[0]["content"], config)))
            else:
                raise UserError("a row with several turns, a system prompt or tools needs chat=True")
    if isinstance(encoder, Chat):
        for line in [*encoder.notes, *(f"among the prompts: {n:,} {remark}" for remark, n in encoder.remarks.items())]:
            note(line)
    return prompts


@contextmanager
def _blaming(row: Row) -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        raise UserError(f"{row.where}: the chat template can't render this row ({error})") from None
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from None


def rows_of(records: Iterable[Record], columns: Columns) -> Iterator[Row]:
    for record in records:
        if isinstance(record, Row):
            yield record
            continue
        first = next(record.lines(), "")
        known = {*map(normalized_name, re.split("[\t,;]", first))} & {*columns.names()}
        if len(known) > 1 or (known and "\t" in first):  # a table that was saved as text
            yield from csv_rows(record, columns.names())
            continue
        lines = list(enumerate(record.lines(), start=1))
        if blank := sum(not line.strip() for _, line in lines):
            note(f"{record.path}: left out {blank:,} empty lines")
        yield from (Row(f"{record.path}, line {n}", {"prompt": line.rstrip("\n")}) for n, line in lines if line.strip())


def _without_answer(row: Row, columns: Columns) -> Row:
    answers = set(RESPONSES) - {normalized_name(columns.prompt)}
    return Row(row.where, {name: value for name, value in row.fields.items() if name not in answers})


def _split(row: Row, columns: Columns) -> tuple[Conversation, Message]:
    """The last turn of the assistant, and all that precedes it."""
    content = read_row(row, columns, may_lack_answer=True)
    messages, tools = content if isinstance(content, Conversation) else ([{"role": "user", "content": content}], None)
    answer = messages.pop() if messages and messages[-1]["role"] == "assistant" else {"content": ""}
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise UserError(f"{row.where}: the prompt is empty")
    try:
        json.dumps([messages, tools], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise UserError(f"{row.where}: the prompt has half of a surrogate pair") from None
    return Conversation(messages, tools), answer


def _reference(prompt: Conversation, answer: Message, chat: Chat) -> str:
    """A tool call is spelled as the template has the model spell it."""
    text = chat.spelling(prompt, answer) if "tool_calls" in answer else answer["content"]
    if not text.strip():
        raise UserError("this row has no reference answer to compare with")
    return text.strip()
