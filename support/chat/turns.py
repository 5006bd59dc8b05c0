"""From one turn of a conversation, in any of the usual spellings, to the message that a chat template takes."""

import json
import re
from contextlib import suppress
from typing import Any

from support.data.ledger import Ledger, Unread
from support.data.rows import ROLE_FIELDS, ROLE_OF, SPELLINGS, as_text, normalized_name, parsed, role_of
from support.errors import UserError

Message = dict[str, Any]

THINKING = ("reasoning_content", "thinking", "reasoning", "thought")
TOOLS = ("tools", "tool_defs", "tool_definitions", "functions", "available_tools")
_CONTENT = ("content", "value", "text", "parts")
_TRAIN_IF: tuple[str, ...] = ("weight", "train", "training", "trainable", "train_on_turn")
_TRAIN_IF += ("loss", "loss_weight", "loss_mask", "compute_loss")
_TRAIN_UNLESS = ("mask", "masked", "ignore", "skip")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def truth(value: Any) -> bool | None:
    """Of true and false, 1 and 0, yes and no, also as text. Anything else is neither."""
    words = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
    return words.get(str(value).strip().lower()) if isinstance(value, bool | int | float | str) else None


def is_marked_untrained(fields: Unread) -> bool:
    """Takes the marks that say yes or no. One that says 0.5 is left, and so is reported."""
    marks = [name for name in (*_TRAIN_IF, *_TRAIN_UNLESS) if truth(fields.get(name)) is not None]
    return any([truth(fields.pop(name)) == (name in _TRAIN_UNLESS) for name in marks])


def as_turns(value: Any, in_text: bool = True) -> list[Any] | None:
    """The turns or the parts in a cell that could as well hold plain text; None if it does."""
    if not isinstance(value, str):
        return turns if (turns := listed(value)) and isinstance(turns[0], dict) else None
    if in_text and re.match(r"\s*\[?\s*\{", value):
        with suppress(UserError):
            turns = listed(parsed(value, "", ""))
            spoken = {*_CONTENT, "tool_calls"}
            speak = (isinstance(turn, dict) and spoken & {*map(normalized_name, turn)} for turn in turns)
            return turns if all(speak) and any(map(role_of, turns)) else None
    return None


class TurnReader:
    """For the turns of one row."""

    def __init__(self, where: str, ledger: Ledger) -> None:
        self.where, self.ledger = where, ledger
        self.tools: list[Any] = []  # that the turns define

    def message(self, turn: Any) -> Message:
        if isinstance(turn, str) and len(turns := as_turns(turn) or []) == 1:
            turn = turns[0]
        if not isinstance(turn, dict):
            raise UserError(f"{self.where}: a turn should be an object with a role and content, not {str(turn)[:60]!r}")
        with self.ledger.reading(self._with_plain_names(turn), "turns", self.where) as fields:
            spelling = normalized_name(fields.take(*ROLE_FIELDS))
            if spelling not in ROLE_OF:
                raise UserError(f"{self.where}: unknown role {spelling!r}; there are {', '.join(SPELLINGS)}")
            message: Message = {"role": ROLE_OF[spelling], "content": ""}
            calls = listed(parsed(fields.take("tool_calls", "function_call"), self.where, "tool_calls")).copy()
            for part in listed(fields.take(*_CONTENT)):
                self._add_part(message, calls, part, is_call=spelling.endswith("_call"))
            message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if fields.get(key)}
            self.tools += self.tool_definitions(fields)
            if message["role"] == "assistant":
                self.add_thinking(message, fields)
            if is_marked_untrained(fields):
                message["weight"] = 0
                if message["role"] == "assistant":
                    self.ledger.add("not trained, as they are marked:", "turns", self.where)
        return message | ({"tool_calls": [self._tool_call(call) for call in calls]} if calls else {})

    def _with_plain_names(self, turn: dict[str, Any]) -> dict[str, Any]:
        fields = {normalized_name(key): value for key, value in turn.items()}
        if len(fields) < len(turn):
            raise UserError(f"{self.where}: two of a turn's fields {list(turn)} differ only in case or spacing")
        return fields

    def add_thinking(self, message: Message, fields: Unread) -> None:
        name = fields.first(*THINKING)
        has_its_own = "reasoning_content" in message or ("</think>" in message["content"] and name != THINKING[0])
        if name and isinstance(fields[name], str) and not has_its_own:
            message["reasoning_content"] = fields.pop(name)
            if name != "reasoning_content":
                self.ledger.add(f"read as thinking: the field `{name}` in", "turns", self.where)

    def _add_part(self, message: Message, calls: list[Any], part: Any, is_call: bool) -> None:
        if is_call:
            calls += listed(parsed(part, self.where, "a tool call"))
        elif not isinstance(part, dict):
            message["content"] += as_text(part, self.where, "content")
        elif message["role"] == "tool" and "type" not in part:
            message["content"] += json.dumps(part, ensure_ascii=False)
        else:
            with self.ledger.reading(part, "parts of turns", self.where) as fields:
                kind = "thought" if fields.get("thought") is True and fields.pop("thought") else fields.take("type")
                if kind == "tool_call":
                    calls += listed(parsed(fields.take("text", "value") or "", self.where, "a tool call"))
                elif kind in (None, "text", "input_text", "output_text"):
                    message["content"] += as_text(fields.take("text", "value", "content"), self.where, "content")
                elif kind in THINKING:
                    thinking = as_text(fields.take("text", "value", "content", *THINKING), self.where, "content")
                    message["reasoning_content"] = message.get("reasoning_content", "") + thinking
                else:
                    raise UserError(f"{self.where}: content of type {kind!r} is not text")

    def _tool_call(self, call: Any) -> dict[str, Any]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise UserError(f"{self.where}: a tool call has no name: {str(call)[:60]}")
        outer = {} if function is call else {key: value for key, value in call.items() if key != "function"}
        with (
            self.ledger.reading(outer, "tool calls", self.where) as around,
            self.ledger.reading(function, "tool calls", self.where) as fields,
        ):
            head = fields if function is call else around
            kept = {"id": head.pop("id")} if head.get("id") else {}
            if head.get("type") == "function":
                del head["type"]
            arguments = fields.take("arguments", "parameters", "args", "input") or {}
            name = as_text(fields.pop("name"), self.where, "name")
            arguments = parsed(arguments, self.where, "a tool call's arguments")
        return kept | {"type": "function", "function": {"name": name, "arguments": arguments}}

    def tool_definitions(self, fields: Unread) -> list[dict[str, Any]]:
        """Under a rarer name than `tools`, what is no list of tools is something else, and is left."""
        if (name := fields.first(*TOOLS)) is None:
            return []
        try:
            tools = [self._tool(tool) for tool in listed(parsed(fields[name], self.where, f"'{name}'"))]
        except UserError:
            if name == "tools":
                raise
            return []
        if name != "tools":
            self.ledger.add(f"read as tool definitions: the field `{name}` in", "rows", self.where)
        del fields[name]
        return tools

    def _tool(self, tool: Any) -> dict[str, Any]:
        tool = parsed(tool, self.where, "a tool") if isinstance(tool, str) and tool.lstrip().startswith("{") else tool
        if not isinstance(tool, dict) or not isinstance(tool.get("function", tool), dict):
            raise UserError(f"{self.where}: a tool should be an object, not {str(tool)[:60]!r}")
        return tool if "function" in tool else {"type": "function", "function": tool}
