"""Conversations to token ids through a chat template, with the assistant's spans found in the whole rendering."""

import itertools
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
from support.data.tokenizer import CharTokenizer, Tokenizer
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
_SPARE_TOKENS = 256
_USER, _ASSISTANT = ({"role": role, "content": _MARK} for role in ("user", "assistant"))  # to probe a template with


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


def _with_breaks(backend: Any) -> Any:
    """A copy that splits off special tokens before it normalizes the text, and then takes _BREAK out again."""
    spec = json.loads(backend.to_str())
    for token in spec["added_tokens"]:
        token["normalized"] = False
    mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
    spec["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [spec["normalizer"]])]}
    return type(backend).from_str(json.dumps(spec))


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
        added = json.loads(source.backend.to_str())["added_tokens"]
        special = {token["content"] for token in added if token["special"]} | {self._eos}
        self._special = _any_of(special)
        self._backend = _with_breaks(source.backend)

        template = source.chat_template or ("{{ bos_token }}" if self._bos else "") + _PLAIN
        try:
            self._template = _compile(template)
            one_round = self.render(Conversation([_USER, _ASSISTANT]))
            self.end_of_turn = self._end_of(one_round)
            if source.backend.token_to_id(self.end_of_turn) not in source.stop_ids:
                # A base model never learned the template's end token, and LoRA leaves its head frozen.
                template = template.replace(self.end_of_turn, self._eos)
                self._template, self.end_of_turn = _compile(template), self._eos
            self._header, self._framing = self._find_framing(one_round, added, special)
        except (Rejected, jinja2.TemplateError) as error:
            raise UserError(f"the model's chat template can't be used: {error}") from None
        self.tokenizer = source.with_template(template)

    def _end_of(self, one_round: str) -> str:
        """The special token that follows what the assistant says."""
        end = self._special.search(one_round.rpartition(_MARK)[2])
        if not end:
            raise Rejected("it ends the assistant's turn with no special token")
        return end[0]

    def _find_framing(self, one_round: str, added: list[Any], special: set[str]) -> tuple[str, re.Pattern[str]]:
        """The text that opens the assistant's turn, and the tokens that only the template may spell."""
        prompt = self.render(Conversation([_USER]), prompt=True)
        header = prompt.removeprefix(self.render(Conversation([_USER])))
        spellings = {token["content"] for token in added if token["content"].strip()}
        used = {spelling for spelling in spellings if spelling in one_round + prompt}
        return header, _any_of(special | used)  # DeepSeek's role tokens, for one, are not marked special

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
        if isinstance(self._original, CharTokenizer):  # the library would pass over an unknown character in silence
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
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        answered = {i - 1 for i in answers if i and messages[i - 1]["role"] != "assistant"}
        marks = self._find_ends(conversation, text, answered)
        seen: dict[str, tuple[str, int]] = {}  # after each role: the prompt's header, and how much of it the text had
        for i in answers:
            if i - 1 in marks:
                at, role = marks[i - 1], messages[i - 1]["role"]
                header, shared = seen.get(role, ("", -1))
                if _shared(header, text, at) != shared:  # to render the prompt for every turn would take quadratic time
                    before = Conversation([*messages[: i - 1], _marked(messages[i - 1])], tools)
                    header = self.render(before, prompt=True).rpartition(_MARK)[2]
                    seen[role] = header, _shared(header, text, at)
            elif (at := text.find((header := self._header).partition("<think>")[0], end)) < 0:
                raise Rejected("it joins two turns of the assistant")
            start = at + _shared(header, text, at)
            if (end := text.find(self.end_of_turn, start) + len(self.end_of_turn)) < start + len(self.end_of_turn):
                raise Rejected(f"it does not end a turn with {self.end_of_turn}")
            self._remark(messages[i], text[start:end])
            spans += [] if messages[i].get("weight") == 0 else [(start, end)]
        if tools and not any(str(tool["function"].get("name")) in text for tool in tools):
            self.remarks["conversations whose tool definitions the template leaves out"] += 1
        return text, spans

    def _find_ends(self, conversation: Conversation, text: str, turns: set[int]) -> dict[int, int]:
        """Where in the rendering the content of each of these turns ends."""
        messages, tools = conversation
        marked = [_marked(message) if i in turns else message for i, message in enumerate(messages)]
        parts = self.render(Conversation(marked, tools)).split(_MARK)
        if len(parts) != len(turns) + 1 or "".join(parts) != text:
            roles = " or the ".join(sorted({messages[i]["role"] for i in turns}))
            raise Rejected(f"it leaves out or rewrites a turn of the {roles}")
        return dict(zip(sorted(turns), itertools.accumulate(map(len, parts)), strict=False))

    def _remark(self, message: Message, rendered: str) -> None:
        if any(call["function"]["name"] not in rendered for call in message.get("tool_calls", [])):
            raise Rejected("it has no form for tool calls")
        inline = message["content"].rpartition("</think>")[0].replace("<think>", "")
        if (message.get("reasoning_content") or inline).strip() not in rendered:
            self.remarks["turns whose thinking the template drops"] += 1

    def encode(self, example: Conversation | str, enough: int | None = None) -> Example:
        """Ids, and which of them the assistant wrote. A plain text is all trained, between one BOS and one EOS.

        Of a text with more than `enough` tokens, only a beginning that has more is encoded.
        """
        if isinstance(example, str):
            ending = "" if example.rstrip().endswith((self._eos, self.end_of_turn)) else self._eos
            ids = self._tokenize_start(self._bos + example.removeprefix(self._bos) + ending, enough).ids
            return np.array(ids, np.int32), np.ones(len(ids), bool)
        text, spans = self._spans(self._escaped(example))
        encoding = self._tokenize_start(text, enough)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        span_starts, span_ends = np.array([*spans, (len(text), len(text) + 1)]).T
        following = np.searchsorted(span_ends, starts, side="right")  # the first span that ends after a token starts
        return np.array(encoding.ids, np.int32), span_starts[following] < ends

    def _tokenize_start(self, text: str, enough: int | None) -> Any:
        """The tokenizer needs some hundred bytes a character. A cut can only change the last few tokens before it."""
        length = 8 * (enough + _SPARE_TOKENS) if enough else len(text)
        while True:
            encoding = self._tokenize(text[:length])
            if length >= len(text) or len(encoding) >= (enough or 0) + _SPARE_TOKENS:
                return encoding
            length *= 2


def _shared(header: str, text: str, at: int) -> int:
    return len(os.path.commonprefix([header, text[at : at + len(header)]]))


def _marked(message: Message) -> Message:
    content = message["content"].rstrip()
    return message | {"content": content + _MARK + message["content"][len(content) :]}


def _spelled_out(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
