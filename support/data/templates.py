"""Where a chat template comes from, and the sandbox that it runs in."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from support.data.records import TextFile
from support.data.tokenizer import read_tokenizer, template_in
from support.errors import UserError
from support.files import read_json
from support.published import hub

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


class Rejected(Exception):
    """The template can't render this conversation."""


def find_template(name: str, has_bos: bool) -> str:
    """The source of `plain` or `raw`, of a file, or of a model's template."""
    if name in BUILT_IN:
        return "{{ bos_token }}" * has_bos + BUILT_IN[name]
    path = Path(name).expanduser()
    try:
        if not path.is_file():
            source = _template_of_model(name)
        elif path.suffix.lower() == ".json":  # such as tokenizer_config.json
            source = template_in(read_json(path))
        else:
            source = "".join(TextFile(path, None).chunks())
    except UserError as error:
        raise UserError(f"chat_template takes a file, a model, plain or raw: {error}") from None
    if not isinstance(source, str) or not source.strip():
        raise UserError(f"chat_template={name} has no template")
    return source


def _template_of_model(name: str) -> str | None:
    if name.endswith((".jinja", ".j2", ".json", ".txt")):
        raise UserError(f"there is no file {name}")
    folder = hub.fetch(name, hub.SMALL_FILES)
    of_ours = sorted([*folder.glob("tokenizer"), *folder.glob("checkpoints/step_*/tokenizer")])
    return read_tokenizer(of_ours[-1] if of_ours else folder, name).published().chat_template


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark spans for transformers with {% generation %}; it renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(source: str) -> jinja2.Template:
    def reject(message: str) -> NoReturn:
        raise Rejected(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    sandbox.globals["raise_exception"] = reject
    if not re.search(r"strftime_now\s+is\s+(not\s+|un)?defined", source):  # else it has a date of its own
        sandbox.globals["strftime_now"] = _TODAY.strftime
    return sandbox.from_string(source)
