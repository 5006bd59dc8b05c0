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

    def is_missing(text: str) -> bool:
        words = _WORD.findall(text)
        if words and not any(word in lacking for word in words):
            return False
        spellings = {
            text,
            *(json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (True, False)),
            repr(text)[1:-1],
        }
        if (shown := sum(map(rendering.count, spellings))) < times[text]:
            times[text] -= 1  # of equal texts, only so many are missing
            return True
        return not shown

    return [what for what, texts in contents if any(map(is_missing, texts))]


def _contents(conversation: Conversation) -> Iterator[tuple[str, list[str]]]:
    for message in conversation.messages:
        fields = {name: value for name, value in message.items() if name not in _NO_CONTENT}
        if message["role"] == "assistant" and "</think>" in message["content"]:
            thinking, _, fields["content"] = message["content"].rpartition("</think>")
            yield THINKING, _texts(thinking.replace("<think>", ""))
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
