"""From a row of fine-tuning data, in any of the usual shapes, to a conversation or a plain text."""

import itertools
import os
from typing import Any, NamedTuple

from support.chat.turns import THINKING, Message, TurnReader, as_turns, is_marked_untrained, listed
from support.data.ledger import Ledger, Unread, is_filled
from support.data.rows import (
    ANSWERS,
    PROMPTS,
    ROLE_FIELDS,
    TURNS,
    Columns,
    Row,
    as_text,
    normalized_name,
    parsed,
    role_of,
    without_fillers,
)
from support.errors import UserError

_SYSTEM = ("system", "system_prompt", "system_instruction", "systeminstruction")


class Conversation(NamedTuple):
    messages: list[Message]  # an assistant's turn with weight 0 is no target; with `is_history`, unless all is trained
    tools: list[Any] | None = None


class Unusable(Exception):
    """Why a row makes no example."""


def read_row(row: Row, columns: Columns, may_lack_answer: bool = False) -> Conversation | str:
    """Each row is read by its own columns, so one file may hold several shapes. An answer that it lacks is empty."""
    return _RowReader(Unread(row.fields), row.where, Ledger()).content(columns, may_lack_answer)


def read_for_training(row: Row, columns: Columns, ledger: Ledger, earlier_rules: bool = False) -> Conversation | str:
    """The same, with all that is not used put into the ledger. A row that is marked as bad raises."""
    # Elsewhere than in KTO's shape, `label` is what is asked about, such as whether the answer is yes
    is_kto = earlier_rules or row.fields.keys() & {"completion", *TURNS}
    with row.reading(ledger) as fields:
        labels = ("kto_tag", "label") if is_kto else ("kto_tag",)
        content = _RowReader(fields, row.where, ledger).content(columns, may_lack_answer=False)
        if is_marked_untrained(fields) or (isinstance(content, Conversation) and _is_labelled_bad(fields, labels)):
            raise Unusable("that are marked as bad, or as not to be trained")
    return content


def _is_labelled_bad(fields: Unread, labels: tuple[str, ...]) -> bool:
    """By true or false only, since 0 and 1 may be the numbers of classes."""
    names = [name for name in labels if str(fields.get(name)).strip().lower() in ("true", "false")]
    return "false" in [str(fields.pop(name)).strip().lower() for name in names]


class _RowReader(TurnReader):
    def __init__(self, fields: Unread, where: str, ledger: Ledger) -> None:
        super().__init__(where, ledger)
        self.fields = fields

    def content(self, columns: Columns, may_lack_answer: bool) -> Conversation | str:
        fields = self.fields
        if missing := [name for name in columns if name and normalized_name(name) not in fields]:
            raise UserError(f"{self.where}: no column '{missing[0]}' among {list(fields)}")
        prompt, answer, turns = fields.first(*PROMPTS), fields.first(*ANSWERS), self._column_of_turns()
        is_empty = not any(map(is_filled, fields.values()))
        is_a_text = fields.first("text") and not (prompt and (answer or may_lack_answer))
        has_a_pair = fields.keys() & PROMPTS and (fields.keys() & ANSWERS or may_lack_answer)

        if columns.text:
            return as_text(fields.pop(normalized_name(columns.text)), self.where, columns.text)
        if columns.prompt:
            answer = normalized_name(columns.response) if columns.response else answer
            return self._with_the_rest(self._prompt_and_answer([normalized_name(columns.prompt)], answer))
        if turns:
            messages = self._listed_turns(turns, answer)
        elif answer and self._is_a_whole_conversation(answer, prompt):
            messages = self._answered([], answer, in_text=True)
            if prompt and any(fields[prompt] == message["content"] for message in messages):
                del fields[prompt]
        elif is_empty or is_a_text:
            self._refuse_a_lone_message()
            return as_text(fields.take("text"), self.where, "text")
        elif has_a_pair:
            earlier = self._as_history(self._history()) if answer == "chosen" else self._history()
            messages = earlier + self._prompt_and_answer([*PROMPTS, "context"], answer)
        elif fields.keys() & {"messages", "conversations", "conversation", "text"}:  # which is empty in this row
            return ""
        else:
            self._refuse_a_lone_message()
            raise UserError(f"{self.where}: {_no_such_columns(list(fields), may_lack_answer)}")

        is_prose = " " in str(fields.get(fields.first(*THINKING) or ""))  # and no setting, such as reasoning: "on"
        if messages and messages[-1]["role"] == "assistant" and is_prose:
            self.add_thinking(messages[-1], fields)
        return self._with_the_rest(messages)

    def _with_the_rest(self, messages: list[Message]) -> Conversation:
        """The system prompt and the tools."""
        fields = self.fields
        if (system := fields.first(*_SYSTEM)) and not any(message["role"] == "system" for message in messages):
            messages = [message | {"role": "system"} for message in self._cell(system, "system")] + messages
        tools = self.tool_definitions(fields) + self.tools
        if any(None in _parameters(tool).values() for tool in tools):  # no schema says that: it has been through Arrow
            messages, tools = without_fillers(messages), without_fillers(tools)
        arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", [])]
        if nulls := sum(isinstance(each, dict) and None in each.values() for each in arguments):
            self.ledger.add("kept as they are: null arguments in", "tool calls", self.where, nulls)
        return Conversation(messages, tools or None)

    def _column_of_turns(self) -> str | None:
        name = self.fields.first(*TURNS)
        is_something_else = name == "contents" and not any(map(role_of, as_turns(self.fields[name]) or []))
        return None if is_something_else else name

    def _listed_turns(self, column: str, answer: str | None) -> list[Message]:
        turns = listed(parsed(self.fields.pop(column), self.where, f"'{column}'"))
        if answer == "chosen" and as_turns(self.fields[answer]) == turns:
            return self._answered([], answer, in_text=True)
        messages = [self.message(turn) for turn in turns]
        is_complete = messages and messages[-1]["role"] == "assistant"
        return self._answered(messages, answer, in_text=False) if answer and not is_complete else messages

    def _cell(self, name: str | None, role: str, in_text: bool = True) -> list[Message]:
        """A column that holds one turn's text, or a turn, or a list of turns, which may be spelled `in_text`."""
        value = self.fields.pop(name, None) if name else None
        if turns := as_turns(value, in_text):
            has_role = set(ROLE_FIELDS) & set(map(normalized_name, turns[0]))
            return [self.message(turn) for turn in turns] if has_role else [self._roleless(value, role)]
        return [{"role": role, "content": as_text(value, self.where, str(name))}]

    def _roleless(self, value: Any, role: str) -> Message:
        """A list of parts, or a turn whose role goes without saying."""
        is_a_turn = isinstance(value, dict) and value.keys() & {"content", "parts"}
        if isinstance(value, dict) and not is_a_turn:
            raise UserError(f"{self.where}: the {role}'s column should be text or turns, but is {str(value)[:60]}")
        return self.message((value if is_a_turn else {"content": value}) | {"role": role})

    def _prompt_and_answer(self, columns: list[str], answer: str | None) -> list[Message]:
        """The first of the columns, with the others' text after it; a copy of the first not twice."""
        name = self.fields.first(*columns)
        first, context = self.fields.get(name or ""), self._cell(name, "user")
        while other := self.fields.first(*columns):
            if (value := self.fields.pop(other)) != first:
                context[-1]["content"] += "\n\n" + as_text(value, self.where, other)
        # After a plain prompt, an answer that spells out turns is just what was asked for.
        return self._answered(context, answer, in_text=isinstance(first, str) and bool(as_turns(first)))

    def _history(self) -> list[Message]:
        """Alpaca's earlier rounds, which are trained."""
        rounds = listed(parsed(self.fields.take("history"), self.where, "'history'"))
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
            raise UserError(f"{self.where}: 'history' should be a list of [prompt, response] pairs")
        roles = itertools.cycle(["user", "assistant"])
        return [self.message({"role": next(roles), "content": text}) for pair in rounds for text in pair]

    def _is_a_whole_conversation(self, answer: str, prompt: str | None) -> bool:
        """As in preference pairs, whose prompt, if they have one, is the text of a turn in it."""
        turns = as_turns(self.fields[answer], in_text=answer == "chosen" or not prompt) or [None]
        return role_of(turns[0]) in ("system", "user") and not (prompt and as_turns(self.fields[prompt]))

    def _answered(self, context: list[Message], column: str | None, in_text: bool) -> list[Message]:
        """Only the answer is trained. What precedes it is history, as is what it shares with a rejected one."""
        own = as_turns(self.fields.get(column or ""), in_text) or []
        rejected = as_turns(self.fields.get("rejected")) or []
        shared = len(os.path.commonprefix([list(map(repr, own[:-1])), list(map(repr, rejected))]))
        answer = self._cell(column, "assistant", in_text)
        if len(answer) > len(context) and answer[: len(context)] == context:  # it repeats its prompt
            context, shared = [], max(shared, len(context))
        return self._as_history(context + answer[:shared]) + answer[shared:]

    def _as_history(self, messages: list[Message]) -> list[Message]:
        for message in messages:
            if message["role"] == "assistant" and "weight" not in message:
                message |= {"weight": 0, "is_history": True}
                self.ledger.add("read as history, and not as answers:", "turns within prompts", self.where)
        return messages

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
