"""From a row of fine-tuning data, in any of the usual shapes, to a conversation or a plain text."""

import itertools
import operator
from typing import Any, NamedTuple

from support.data.ledger import Ledger, Unread
from support.data.records import Row, as_text, normalized_name, without_fillers
from support.data.turns import Message as Message
from support.data.turns import TurnReader, as_turns, is_marked_untrained, listed, parsed, role_of
from support.errors import UserError

_TURNS = ("messages", "conversations", "conversation", "contents")
_PROMPTS = ("instruction", "prompt", "question", "input")
RESPONSES = ("output", "response", "completion", "answer")
_ANSWERS = (*RESPONSES, "chosen")
_SYSTEM = ("system", "system_prompt", "system_instruction", "systeminstruction")
_LABELS = ("label", "kto_tag")


class Conversation(NamedTuple):
    messages: list[Message]  # an assistant's turn with weight 0 is no target; with `is_history`, unless all is trained
    tools: list[Any] | None = None


class Columns(NamedTuple):
    """The columns that the user named, if any."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None

    def names(self) -> list[str]:
        return [normalized_name(name) for name in self if name] or [*_TURNS, *_PROMPTS, *_ANSWERS, "text"]


class MarkedBad(UserError):
    """The row itself says that it is not to be trained on."""


def read_row(
    row: Row, columns: Columns, may_lack_answer: bool = False, ledger: Ledger | None = None
) -> Conversation | str:
    """Each row is read by its own columns, so one file may hold several shapes. An answer that it lacks is empty.

    With a ledger, which gets all that is not used, the row is read for training: one that is marked as bad raises.
    """
    if missing := [name for name in columns if name and normalized_name(name) not in row.fields]:
        raise UserError(f"{row.where}: no column '{missing[0]}' among {list(row.fields)}")
    accounts = ledger or Ledger()
    with row.reading(accounts) as fields:
        reader = _RowReader(fields, row.where, accounts)
        content = reader.content(columns, may_lack_answer)
        if ledger and (is_marked_untrained(fields) or (isinstance(content, Conversation) and _is_labelled_bad(fields))):
            raise MarkedBad("that are marked as bad, or as not to be trained")
    return content


def _is_labelled_bad(fields: Unread) -> bool:
    """By true or false only, since 0 and 1 may be the numbers of classes."""
    names = [name for name in _LABELS if str(fields.get(name)).strip().lower() in ("true", "false")]
    return "false" in [str(fields.pop(name)).strip().lower() for name in names]


class _RowReader(TurnReader):
    def __init__(self, fields: Unread, where: str, ledger: Ledger) -> None:
        super().__init__(where, ledger)
        self.fields = fields

    def content(self, columns: Columns, may_lack_answer: bool) -> Conversation | str:
        fields = self.fields
        prompt, answer = fields.first(*_PROMPTS), fields.first(*_ANSWERS)
        if columns.text:
            return as_text(fields.pop(normalized_name(columns.text)), self.where, columns.text)
        if columns.prompt:
            context = self._cell(normalized_name(columns.prompt), "user")
            messages = self._answered(context, normalized_name(columns.response) if columns.response else answer)
        elif name := self._column_of_turns():
            messages = [self.message(turn) for turn in listed(parsed(fields.pop(name), self.where, f"'{name}'"))]
            if answer and not (messages and messages[-1]["role"] == "assistant"):
                messages = self._answered(messages, answer)
        elif answer and self._is_a_whole_conversation(answer):
            messages = self._answered([], answer)
        elif not fields.first(*fields) or (fields.first("text") and not (prompt and (answer or may_lack_answer))):
            self._refuse_a_lone_message()
            return as_text(fields.take("text"), self.where, "text")
        elif fields.keys() & _PROMPTS and (fields.keys() & _ANSWERS or may_lack_answer):
            messages = self._history() + self._answered(self._prompt(prompt), answer)
        elif fields.keys() & {*_TURNS, "text"} - {"contents"}:
            return ""
        else:
            self._refuse_a_lone_message()
            raise UserError(f"{self.where}: {_no_such_columns(list(fields), may_lack_answer)}")

        if messages and messages[-1]["role"] == "assistant":
            self.add_thinking(messages[-1], fields)
        if (system := fields.first(*_SYSTEM)) and not any(message["role"] == "system" for message in messages):
            messages = self._cell(system, "system") + messages
        tools = self.tool_definitions(fields) + self.tools
        if any(None in _parameters(tool).values() for tool in tools):  # no schema says that: it has been through Arrow
            messages, tools = without_fillers(messages), without_fillers(tools)
        arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", [])]
        if nulls := sum(isinstance(each, dict) and None in each.values() for each in arguments):
            self.ledger.add("kept as they are: null arguments in", "tool calls", self.where, nulls)
        return Conversation(messages, tools or None)

    def _column_of_turns(self) -> str | None:
        name = self.fields.first(*_TURNS)
        is_a_text = name == "contents" and not as_turns(self.fields[name], self.where, name)
        return None if is_a_text else name

    def _cell(self, name: str | None, role: str) -> list[Message]:
        """A column that holds one turn's text, or a turn, or a list of turns."""
        value = self.fields.pop(name, None) if name else None
        if turns := as_turns(value, self.where, str(name)):
            has_role = {"role", "from"} & set(map(normalized_name, turns[0]))
            return [self.message(turn) for turn in turns] if has_role else [self._roleless(value, role)]
        return [{"role": role, "content": as_text(value, self.where, str(name))}]

    def _roleless(self, value: Any, role: str) -> Message:
        """A list of parts, or a turn whose role goes without saying."""
        is_a_turn = isinstance(value, dict) and value.keys() & {"content", "parts"}
        if isinstance(value, dict) and not is_a_turn:
            raise UserError(f"{self.where}: the {role}'s column should be text or turns, but is {str(value)[:60]}")
        return self.message((value if is_a_turn else {"content": value}) | {"role": role})

    def _prompt(self, name: str | None) -> list[Message]:
        """With every further part of the prompt after it, but a copy of the first one not twice."""
        first, messages = self.fields.get(name or ""), self._cell(name, "user")
        while other := self.fields.first(*_PROMPTS, "context"):
            if (value := self.fields.pop(other)) != first:
                messages[-1]["content"] += "\n\n" + as_text(value, self.where, other)
        return messages

    def _history(self) -> list[Message]:
        """Alpaca's earlier rounds, which are trained."""
        rounds = listed(parsed(self.fields.take("history"), self.where, "'history'"))
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
            raise UserError(f"{self.where}: 'history' should be a list of [prompt, response] pairs")
        roles = itertools.cycle(["user", "assistant"])
        return [self.message({"role": next(roles), "content": text}) for pair in rounds for text in pair]

    def _is_a_whole_conversation(self, name: str) -> bool:
        turns = as_turns(self.fields[name], self.where, name) or [None]
        return role_of(turns[0]) in ("system", "user") and not as_turns(self.fields.get("prompt"), self.where, "prompt")

    def _answered(self, context: list[Message], column: str | None) -> list[Message]:
        """Only the answer is trained: what the assistant said within a prompt is history."""
        rejected = as_turns(self.fields.get("rejected"), self.where, "rejected") if column == "chosen" else None
        own = as_turns(self.fields.get(column or ""), self.where, str(column)) or []
        shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, own[:-1], rejected or [])))
        answer = self._cell(column, "assistant")
        if answer[: len(context)] == context and len(answer) > len(context):  # it repeats its prompt
            shared = max(shared, len(context))
        else:
            answer, shared = context + answer, len(context) + shared
        for message in answer[:shared]:
            if message["role"] == "assistant" and "weight" not in message:
                message |= {"weight": 0, "is_history": True}
                self.ledger.add("read as history, and not as answers:", "turns within prompts", self.where)
        return answer

    def _refuse_a_lone_message(self) -> None:
        if role_of(self.fields):
            raise UserError(
                f"{self.where}: this row is one message. Join each conversation's messages into one row, as "
                '{"messages": [...]}; or --text_column would train each as a text of its own'
            )


def _parameters(tool: Any) -> dict[str, Any]:
    for key in ("function", "parameters", "properties"):
        tool = tool[key] if isinstance(tool.get(key), dict) else {}
    return tool


def _no_such_columns(names: list[str], may_lack_answer: bool) -> str:
    if may_lack_answer:
        return f"no prompt among the columns {names}; name one with --prompt_column"
    return (
        f"no prompt and response among the columns {names}; name them with --prompt_column and --response_column, "
        "or name a --text_column"
    )
