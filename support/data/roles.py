"""Who speaks in a turn, under the names that datasets give them."""

from typing import Any

ROLE_FIELDS = ("role", "from", "speaker")
SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
ROLE_OF = {spelling: role for role, spellings in SPELLINGS.items() for spelling in spellings}


def role_of(turn: Any) -> str | None:
    """None for anything that is no turn."""
    fields = {str(key).strip().lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    return ROLE_OF.get(next((str(fields[key]).strip().lower() for key in ROLE_FIELDS if fields.get(key)), ""))
