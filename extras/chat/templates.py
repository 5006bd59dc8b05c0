"""Where a chat template comes from, and the sandbox that it runs in."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from extras.chat.conversations import Conversation
from extras.hf.tokenizer import in_hf_format, template_in
from loading.tokenizers import read_tokenizer
from support import hub
from support.data.text_files import TextFile
from support.errors import UserError, blaming, require
from support.files import read_json

_TODAY = datetime(2024, 7, 26)  # the real date would change a run's data on resuming. This is Llama 3's own default
BUILT_IN = {
    "plain": (  # "User: ...\n\nAssistant: ...<eos>\n\nUser: ..."
        "{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}"
        "{% for m in messages %}{{ ('' if loop.first else '\\n\\n') + m.role | capitalize + ': ' + m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
        "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
    ),
    "raw": "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}",
}
THINKING = "turns whose thinking the template drops"
_TOOLS = "conversations whose tool definitions the template leaves out"
_NO_CONTENT = ("role", "weight", "is_history")
_WORD = re.compile(r"[^\W_]+")


class Rejected(Exception):
    """The template can't render this conversation."""


def find_template(name: str, has_bos: bool) -> str:
    """The source of `plain` or `raw`, of a file, or of a model's template."""
    if name in BUILT_IN:
        return "{{ bos_token }}" * has_bos + BUILT_IN[name]
    path = Path(name).expanduser()
    with blaming("chat_template takes a file, a model, plain or raw: "):
        if not path.is_file():
            source = _template_of_model(name)
        elif path.suffix.lower() == ".json":  # such as tokenizer_config.json
            source = template_in(read_json(path))
        else:
            source = "".join(TextFile(path, None).chunks())
    if not isinstance(source, str) or not source.strip():
        raise UserError(f"chat_template={name} has no template")
    return source


def _template_of_model(name: str) -> str | None:
    if name.endswith((".jinja", ".j2", ".json", ".txt")):
        raise UserError(f"there is no file {name}")
    folder = hub.fetch(name, hub.SMALL_FILES)
    of_ours = sorted([*folder.glob("tokenizer"), *folder.glob("checkpoints/step_*/tokenizer")])
    return in_hf_format(read_tokenizer(of_ours[-1] if of_ours else folder, name)).chat_template


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark spans for transformers with {% generation %}; it renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def compile_template(source: str) -> jinja2.Template:
    def reject(message: str) -> NoReturn:
        raise Rejected(message)

    extensions = [jinja2.ext.loopcontrols, _GenerationTag]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    sandbox.globals["raise_exception"] = reject
    if not re.search(r"strftime_now\s+is\s+(not\s+|un)?defined", source):  # else it has a date of its own
        sandbox.globals["strftime_now"] = _TODAY.strftime
    return sandbox.from_string(source)


def omissions(conversation: Conversation, rendering: str) -> list[str]:
    """A description for each turn and field of which something is missing, found by looking for all of it."""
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


def with_defaults(source: str, variables: dict[str, Any]) -> str:
    for name in variables:
        is_used = name.isidentifier() and re.search(rf"\b{name}\b", source)
        require(is_used, f"chat_template_kwargs: the chat template has no variable {name}")
    defaults = (f"{{% set {name} = {name} | default({value!r}) +%}}" for name, value in variables.items())
    return "".join(defaults) + source
