"""From a row of fine-tuning data, in any of the usual shapes, to a conversation or a plain text."""

import json
from typing import Any, NamedTuple

from support.errors import UserError
from support.records import Row, as_text, plain

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("input", "context")
_RESPONSES = ("output", "response", "completion", "answer")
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
        return [plain(name) for name in self if name] or [*_TURNS, *_PROMPTS, *_RESPONSES, "text"]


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
    turn = {plain(key): value for key, value in turn.items() if value is not None}
    spelling, content = (
        plain(turn.get("role", turn.get("from"))),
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


def read_row(row: Row, columns: Columns) -> Conversation | str:
    """Each row is read by its own columns, so one file may hold several shapes."""
    where, fields = row
    filled = {name: value for name, value in fields.items() if value not in (None, "", [])}

    def first(*names: str) -> str | None:
        return next((name for name in names if name in filled), None)

    def turns(name: str | None, role: str) -> list[Message]:
        value = filled.get(name or "")
        if isinstance(value, list) and isinstance(value[0], dict):
            return [_message(turn, where) for turn in value]
        return [{"role": role, "content": as_text(value, where, str(name))}]

    for name in filter(None, columns):
        if plain(name) not in fields:
            raise UserError(f"{where}: no column '{name}' among {list(fields)}")
    if fields and not any(name in fields for name in columns.names()):
        raise UserError(
            f"{where}: none of the columns {list(fields)} is one that we know; name them with --prompt_column and "
            "--response_column, or with --text_column"
        )
    prompt = plain(columns.prompt) if columns.prompt else first(*_PROMPTS)
    response = plain(columns.response) if columns.response else first(*_RESPONSES)
    if (listed := first(*_TURNS)) and not any(columns):
        messages = [_message(turn, where) for turn in _listed(_parsed(filled[listed], where, f"'{listed}'"))]
    elif columns.text or not (any(columns) or (prompt and response) or ("text" not in filled and (prompt or response))):
        return as_text(filled.get(plain(columns.text or "text")), where, "text")
    else:
        if not any(columns) and not (set(fields) & set(_PROMPTS) and set(fields) & set(_RESPONSES)):
            raise UserError(
                f"{where}: {list(fields)} lack a prompt or a response; name them with --prompt_column and "
                "--response_column"
            )
        messages = turns(prompt, "user")
        if not columns.prompt and (context := first(*(name for name in _CONTEXTS if name != prompt))):
            messages[-1]["content"] += "\n\n" + as_text(filled[context], where, context)
        earlier = [] if any(columns) else _listed(_parsed(filled.get("history", []), where, "'history'"))
        pairs = [
            _message({"role": r, "content": t}, where)
            for p in earlier
            for r, t in zip(("user", "assistant"), p, strict=False)
        ]
        messages = pairs + messages + turns(response, "assistant")
    if (system := first("system", "system_prompt")) and not any(m["role"] == "system" for m in messages):
        messages = turns(system, "system") + messages
    tools = _listed(_parsed(filled.get("tools", []), where, "'tools'"))
    return Conversation(
        messages, [t if "function" in t else {"type": "function", "function": t} for t in tools] or None
    )
