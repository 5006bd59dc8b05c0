"""What a chat template leaves out of a conversation, found by looking for all of it in the rendering."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from support.data.conversations import Conversation

THINKING = "turns whose thinking the template drops"
_TOOLS = "conversations whose tool definitions the template leaves out"
_NO_CONTENT = ("role", "weight", "is_history")
_WORD = re.compile(r"[^\W_]+")


def omissions(conversation: Conversation, rendering: str) -> list[str]:
    """A description for each turn and field of which something is missing."""
    contents = list(_contents(conversation))
    # Templates trim and rearrange, so words are counted. Where escaping has glued some together, whole texts are.
    lacking = Counter(_WORD.findall(" ".join(text for _, texts in contents for text in texts)))
    lacking -= Counter(_WORD.findall(rendering))
    times = Counter(text for _, texts in contents for text in texts)
    missing: Counter[str] = Counter()  # of each text, how many copies
    for text in times:
        words = _WORD.findall(text)
        if not words or any(word in lacking for word in words):
            missing[text] = max(times[text] - sum(map(rendering.count, _spellings(text))), 0)

    found = []
    for what, texts in contents:
        if any(missing[text] > 0 for text in texts):
            found.append(what)
            missing.subtract(texts)
    return found


def is_content(omission: str) -> bool:
    """Ids that link a call to its result are not: most templates go by the order."""
    return not re.search(r"id`|of the tool whose `name`", omission)


def _spellings(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1]}


def _contents(conversation: Conversation) -> Iterator[tuple[str, list[str]]]:
    for message in conversation.messages:
        fields = {name: value for name, value in message.items() if name not in _NO_CONTENT}
        if message["role"] == "assistant" and "</think>" in message["content"]:
            thinking, _, fields["content"] = message["content"].rpartition("</think>")
            yield THINKING, _texts(thinking.replace("<think>", ""))
        if calls := fields.get("tool_calls"):
            fields["tool_calls"] = [call["function"] for call in calls]
            yield from (("tool calls whose `id` the template leaves out", _texts(call.get("id"))) for call in calls)
        for name, value in fields.items():
            what = f"turns of the {message['role']} whose `{name}` the template leaves out, whole or in part"
            yield THINKING if name == "reasoning_content" else what, _texts(value)
    yield _TOOLS, _texts(conversation.tools)


def _texts(value: Any, key: str = "") -> list[str]:
    """The strings and numbers in it, and the names of a call's arguments."""
    if isinstance(value, dict):
        names = list(value) if key in ("arguments", "properties") else []
        return names + [text for name, item in value.items() for text in _texts(item, name)]
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    is_content = value is not None and not isinstance(value, bool) and (key, value) != ("type", "function")
    return [text] if is_content and (text := str(value).strip()) else []
