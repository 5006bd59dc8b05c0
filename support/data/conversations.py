"""From a row of fine-tuning data, in any of the usual shapes, to a conversation or a plain text."""

import itertools
import json
from typing import Any, NamedTuple

from support.data.records import Row, as_text, normalized_name
from support.errors import UserError

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input")
RESPONSES = ("output", "response", "completion", "answer")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Columns(NamedTuple):
    """The columns that the user named, if any."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None

    def names(self) -> list[str]:
        return [normalized_name(name) for name in self if name] or [*_TURNS, *_PROMPTS, *RESPONSES, "text"]


def _parsed(value: Any, where: str, what: str) -> Any:
    """Tables hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UserError(f"{where}: {what} should be JSON, but is {value[:60]!r}") from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise UserError(f"{where}: a tool call has no name: {str(call)[:60]}")
    arguments = _parsed(function.get("arguments") or {}, where, "a tool call's arguments")
    kept = {"id": call["id"]} if call.get("id") else {}
    return kept | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"{where}: a turn should be an object with a role and content, not {str(turn)[:60]!r}")
    turn = {normalized_name(key): value for key, value in turn.items() if value is not None}
    spelling, content = (
        normalized_name(turn.get("role", turn.get("from"))),
        turn.get("content", turn.get("value", turn.get("text"))),
    )
    if spelling not in _ROLE_OF:
        raise UserError(f"{where}: unknown role {spelling!r}; there are {', '.join(_ROLES)}")
    message: Message = {"role": _ROLE_OF[spelling], "content": ""}
    calls = _listed(_parsed(turn.get("tool_calls") or turn.get("function_call") or [], where, "tool_calls")).copy()
    for part in _listed(content):
        kind, value = "tool_call" if spelling.endswith("_call") else "text", part
        if isinstance(part, dict) and kind == "text":
            kind, value = (
                part.get("type", "text"),
                next((part[k] for k in ("text", "value") if part.get(k) is not None), ""),
            )
            value = json.dumps(part, ensure_ascii=False) if message["role"] == "tool" and "type" not in part else value
        if kind == "tool_call":
            calls += _listed(_parsed(value, where, "a tool call"))
        elif kind in ("text", "input_text", "output_text"):
            message["content"] += as_text(value, where, "content")
        elif kind == "reasoning":
            message["reasoning_content"] = as_text(value, where, "content")
        else:
            raise UserError(f"{where}: content of type {kind!r} is not text")
    message |= {key: turn[key] for key in ("name", "tool_call_id", "reasoning_content") if turn.get(key)}
    if turn.get("weight", turn.get("loss_weight", 1)) == 0 and message["role"] == "assistant":
        message["weight"] = 0
    return message | ({"tool_calls": [_tool_call(call, where) for call in calls]} if calls else {})


def _tool(tool: Any, where: str) -> dict[str, Any]:
    if not isinstance(tool, dict) or not isinstance(tool.get("function", tool), dict):
        raise UserError(f"{where}: a tool should be an object, not {str(tool)[:60]!r}")
    return tool if "function" in tool else {"type": "function", "function": tool}


def _turns(fields: dict[str, Any], name: str | None, role: str, where: str) -> list[Message]:
    """A column that holds either one turn's text, or a list of turns."""
    value = fields.get(name) if name else None
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_message(turn, where) for turn in value]
    return [{"role": role, "content": as_text(value, where, str(name))}]


def _history(value: Any, where: str) -> list[Message]:
    """Alpaca's earlier rounds."""
    rounds = _listed(_parsed(value, where, "'history'"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise UserError(f"{where}: 'history' should be a list of [prompt, response] pairs")
    roles = itertools.cycle(["user", "assistant"])
    return [_message({"role": next(roles), "content": text}, where) for pair in rounds for text in pair]


def read_row(row: Row, columns: Columns, may_lack_answer: bool = False) -> Conversation | str:
    """Each row is read by its own columns, so one file may hold several shapes. An answer that it lacks is empty."""
    where, fields = row
    filled = {name: value for name, value in fields.items() if value not in (None, "", [])}

    def first(*names: str) -> str | None:
        return next((name for name in names if name in filled), None)

    if missing := [name for name in columns if name and normalized_name(name) not in fields]:
        raise UserError(f"{where}: no column '{missing[0]}' among {list(fields)}")
    if columns.text:
        return as_text(fields[normalized_name(columns.text)], where, columns.text)
    prompt, response = first(*_PROMPTS), first(*RESPONSES)
    if columns.prompt:
        messages = _turns(fields, normalized_name(columns.prompt), "user", where)
        messages += _turns(fields, normalized_name(columns.response or response or ""), "assistant", where)
    elif listed := first(*_TURNS):
        messages = [_message(turn, where) for turn in _listed(_parsed(filled[listed], where, f"'{listed}'"))]
    elif not filled or ("text" in filled and not (prompt and (response or may_lack_answer))):
        return as_text(filled.get("text"), where, "text")
    elif fields.keys() & _PROMPTS and (fields.keys() & RESPONSES or may_lack_answer):
        messages = _history(filled.get("history", []), where) + _turns(filled, prompt, "user", where)
        for name in (*_PROMPTS, "context"):  # every part of the prompt, and a copy of the first one not twice
            if name in filled and filled[name] != filled.get(prompt or ""):
                messages[-1]["content"] += "\n\n" + as_text(filled[name], where, name)
        messages += _turns(filled, response, "assistant", where)
    elif fields.keys() & {*_TURNS, "text"}:
        return ""
    elif may_lack_answer:
        raise UserError(f"{where}: no prompt among the columns {list(fields)}; name one with --prompt_column")
    else:
        raise UserError(
            f"{where}: no prompt and response among the columns {list(fields)}; name them with --prompt_column and "
            "--response_column, or name a --text_column"
        )
    if (system := first("system", "system_prompt")) and not any(m["role"] == "system" for m in messages):
        messages = _turns(filled, system, "system", where) + messages
    tools = [_tool(tool, where) for tool in _listed(_parsed(filled.get("tools", []), where, "'tools'"))]
    return Conversation(messages, tools or None)
