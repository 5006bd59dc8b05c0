"""Conversations to token ids through a chat template, with the assistant's spans found in the whole rendering."""

import json
import os
import re
from collections import Counter
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from support.batches import Example
from support.data.conversations import Conversation, Message
from support.data.tokenizer import Tokenizer
from support.errors import UserError

# For a model with no template: "User: ...\n\nAssistant: ...<eos>\n\nUser: ..."
_PLAIN = (
    "{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for m in messages %}{{ ('' if loop.first else '\\n\\n') + m.role | capitalize + ': ' + m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
# Two of Unicode's noncharacters, which are reserved for a program's own use.
_BREAK = "\ufdd0"  # inside the spelling of a special token, makes it ordinary text
_MARK = "\ufdd1"  # shows where a turn's content ends


class Rejected(Exception):
    """The template can't render this conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark spans for transformers with {% generation %}; it renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(source: str) -> jinja2.Template:
    def reject(message: str) -> NoReturn:
        raise Rejected(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    sandbox.globals["raise_exception"] = reject  # and no strftime_now: today's date would change the data on resuming
    return sandbox.from_string(source)


def _any_of(spellings: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _escape(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {_escape(key, tokens): _escape(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item, tokens) for item in value]
    if not isinstance(value, str):
        return value
    return tokens.sub(lambda token: token[0][0] + _BREAK + token[0][1:], value.replace(_MARK, ""))


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._original = tokenizer
        self.tokenizer = source = tokenizer.published()
        self.remarks: Counter[str] = Counter()  # what the template changed or left out
        if source.eos is None:
            raise UserError("the tokenizer has no end-of-text token to end a turn with")
        self._eos = source.backend.id_to_token(source.eos)
        self._bos = "" if source.bos is None else source.backend.id_to_token(source.bos)
        self._names = {role: source.special(role) for role in ("bos_token", "pad_token", "unk_token")}

        # Special tokens are split off before the text is normalized, and our normalizer then takes _BREAK out again.
        spec = json.loads(source.backend.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] = False
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [spec["normalizer"]])]}
        self._backend = type(source.backend).from_str(json.dumps(spec))
        special = {token["content"] for token in spec["added_tokens"] if token["special"]} | {self._eos}
        self._special = _any_of(special)

        template = source.chat_template or ("{{ bos_token }}" if self._bos else "") + _PLAIN
        user, assistant = ({"role": role, "content": _MARK} for role in ("user", "assistant"))
        try:
            self._template = _compile(template)
            probe = self.render(Conversation([user, assistant]))
            end = self._special.search(probe.rpartition(_MARK)[2])
            if not end:
                raise Rejected("it ends the assistant's turn with no special token")
            self.end_of_turn = end[0]
            if source.backend.token_to_id(self.end_of_turn) not in source.stop_ids:
                # A base model never learned the template's end token, and LoRA leaves its head frozen.
                template, self.end_of_turn = template.replace(self.end_of_turn, self._eos), self._eos
                self._template = _compile(template)
            prompt, bare = (self.render(Conversation([user]), prompt=add) for add in (True, False))
        except (Rejected, jinja2.TemplateError) as error:
            raise UserError(f"the model's chat template can't be used: {error}") from None
        self._header = prompt.removeprefix(bare)
        framing = {
            t["content"] for t in spec["added_tokens"] if t["content"].strip() and t["content"] in probe + prompt
        }
        self._framing = _any_of(special | framing)  # DeepSeek's role tokens, for one, are not marked special
        self.tokenizer = source.with_template(template)

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        """With `prompt`, up to where the assistant's next turn begins."""
        messages, tools = conversation
        options = {"tools": tools, "add_generation_prompt": prompt, "eos_token": self._eos, **self._names}
        try:
            try:
                return self._template.render(messages=messages, **options)
            except TypeError:  # some templates want a call's arguments as JSON text
                return self._template.render(messages=[_spelled_out(message) for message in messages], **options)
        except (jinja2.TemplateError, TypeError, ValueError, OverflowError) as error:
            raise Rejected(str(error)) from None

    def _escaped(self, conversation: Conversation) -> Conversation:
        messages = [
            _escape(m, self._special if m["role"] == "assistant" else self._framing) for m in conversation.messages
        ]
        return Conversation(messages, _escape(conversation.tools, self._framing))

    def _tokenize(self, text: str) -> Any:
        if self._original.name == "char":  # the library would pass over an unknown character in silence
            self._original.encode(self._special.sub("", text).replace(_BREAK, ""))
        return self._backend.encode(text, add_special_tokens=False)

    def prompt(self, messages: list[Message]) -> list[int]:
        return self._tokenize(self.render(self._escaped(Conversation(messages)), prompt=True)).ids

    def _spans(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The rendering, and the characters of each assistant turn in it.

        Templates rewrite earlier turns, so a prefix's rendering need not be a prefix of the whole. Instead the turn
        before the assistant's is marked in both, and what the prompt shares with the whole after that mark is framing.
        """
        messages, tools = conversation
        text, spans, end = self.render(conversation), [], 0
        for i, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            at, header = end, self._header
            if i and messages[i - 1]["role"] != "assistant":
                content = messages[i - 1]["content"]
                content = content.rstrip() + _MARK + content[len(content.rstrip()) :]
                marked = [*messages[: i - 1], messages[i - 1] | {"content": content}]
                whole = self.render(Conversation(marked + messages[i:], tools))
                if whole.count(_MARK) != 1 or whole.replace(_MARK, "") != text:
                    raise Rejected(f"it leaves out or rewrites a turn of the {messages[i - 1]['role']}")
                at = whole.index(_MARK)
                header = self.render(Conversation(marked, tools), prompt=True).rpartition(_MARK)[2]
            elif (at := text.find(header.partition("<think>")[0], end)) < 0:
                raise Rejected("it joins two turns of the assistant")
            start = at + len(os.path.commonprefix([header, text[at:]]))
            if (end := text.find(self.end_of_turn, start) + len(self.end_of_turn)) < start + len(self.end_of_turn):
                raise Rejected(f"it does not end a turn with {self.end_of_turn}")
            self._remark(message, text[start:end])
            spans += [] if message.get("weight") == 0 else [(start, end)]
        if tools and not any(str(tool["function"].get("name")) in text for tool in tools):
            self.remarks["conversations whose tool definitions the template leaves out"] += 1
        return text, spans

    def _remark(self, message: Message, rendered: str) -> None:
        if any(call["function"]["name"] not in rendered for call in message.get("tool_calls", [])):
            raise Rejected("it has no form for tool calls")
        inline = message["content"].rpartition("</think>")[0].replace("<think>", "")
        if (message.get("reasoning_content") or inline).strip() not in rendered:
            self.remarks["turns whose thinking the template drops"] += 1

    def encode(self, example: Conversation | str) -> Example:
        """Ids, and which of them the assistant wrote. A plain text is all trained, between one BOS and one EOS."""
        if isinstance(example, str):
            ending = "" if example.rstrip().endswith((self._eos, self.end_of_turn)) else self._eos
            ids = self._tokenize(self._bos + example.removeprefix(self._bos) + ending).ids
            return np.array(ids, np.int32), np.ones(len(ids), bool)
        text, spans = self._spans(self._escaped(example))
        encoding = self._tokenize(text)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        return np.array(encoding.ids, np.int32), trained


def _spelled_out(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
