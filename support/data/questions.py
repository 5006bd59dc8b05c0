"""Rows to be answered: each as a prompt, with the reference answer that it may bring."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from support.data.chat import Chat, Rejected
from support.data.conversations import Columns, Conversation, read_row
from support.data.records import Record, Row, lines_of
from support.data.tokenizer import Tokenizer
from support.errors import UserError, note


class Question(NamedTuple):
    row: Row
    prompt: Conversation  # up to the assistant's last turn
    reference: str  # what that turn says; empty if there is none

    def is_one_turn(self) -> bool:
        return len(self.prompt.messages) == 1 and not self.prompt.tools

    def encode(self, encoder: Chat | Tokenizer) -> list[int]:
        """Through a chat template, or as the start of a text."""
        try:
            if isinstance(encoder, Chat):
                return encoder.prompt(*self.prompt)
            if not self.is_one_turn():
                raise UserError("a row with several turns, a system prompt or tools needs chat=True")
            return encoder.prompt(self.prompt.messages[0]["content"])
        except Rejected as error:
            raise UserError(f"{self.row.where}: the chat template refuses this conversation: {error}") from None
        except UserError as error:
            raise UserError(f"{self.row.where}: {error}") from None


def read_questions(records: Iterable[Record], columns: Columns, name: str, to_grade: bool = False) -> list[Question]:
    """A row is one question, and so is each line of a text file."""
    questions = [_question(row, columns) for row in _rows(records)]
    if not questions:
        raise UserError(f"{name} has no rows")
    for question in questions:
        if to_grade and not question.reference:
            raise UserError(f"{question.row.where}: this row has no reference answer to compare with")
    return questions


def _rows(records: Iterable[Record]) -> Iterator[Row]:
    for record in records:
        if isinstance(record, Row):
            yield record
            continue
        lines = list(enumerate(filter(None, lines_of(record)), start=1))
        if blank := sum(not line.strip() for _, line in lines):
            note(f"{record.path}: left out {blank:,} empty lines")
        yield from (Row(f"{record.path}, line {n}", {"prompt": line.rstrip("\n")}) for n, line in lines if line.strip())


def _question(row: Row, columns: Columns) -> Question:
    content = read_row(row, columns, may_lack_answer=True)
    messages, tools = content if isinstance(content, Conversation) else ([{"role": "user", "content": content}], None)
    reference = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise UserError(f"{row.where}: the prompt is empty")
    try:
        json.dumps([messages, tools], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise UserError(f"{row.where}: the prompt has half of a surrogate pair") from None
    return Question(row, Conversation(messages, tools), reference.strip())
