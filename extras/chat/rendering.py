"""Conversations to token ids through a chat template, with the assistant's spans found in the whole rendering."""

import copy
import itertools
import json
import re
from collections import Counter
from os.path import commonprefix
from typing import Any

import jinja2
import numpy as np

from extras.chat.conversations import Conversation, Message
from extras.chat.templates import Rejected, compile_template, find_template, omissions, with_defaults
from extras.hf.tokenizer import in_hf_format
from support.data.corpus import pieces
from support.data.tokenizer import Tokenizer
from support.errors import blaming, require

_MARK = "\ufdd1"  # a noncharacter, which shows where a turn's content ends
_MARKUP = re.compile(r"</?\w+>|<[|\uff5c][^<>\s]+[|\uff5c]>|\[/?[A-Z_]{3,}\]")  # what is a token in some vocabulary
_SPARE_TOKENS = 256


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, chat_template: str | None = None, variables: dict[str, Any] | None = None
    ) -> None:
        """Without `chat_template`, the tokenizer's own is used, or else the plain one.

        `variables` are written into the template as its defaults, so that a fine-tune and its export keep them.
        """
        self.tokenizer = source = in_hf_format(tokenizer)
        self.notes: list[str] = []  # how the template was fitted to the tokenizer
        self.remarks: Counter[str] = Counter()  # what the template changed or left out
        require(source.eos is not None, "the tokenizer has no end-of-text token to end a turn with")
        self._eos, self._bos = ("" if i is None else source.decode([i]) for i in (source.eos, source.bos))
        self._variables = {role: source.special(role) for role in ("bos_token", "pad_token", "unk_token")}
        self._variables["eos_token"] = self._eos
        special = [token.content for token in source.backend.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [self._eos, *special])))
        self._backend = copy.deepcopy(source.backend)  # in a rendering, special tokens count as such
        self._backend.encode_special_tokens = False

        template = None if chat_template else source.chat_template
        template = template or find_template(chat_template or self._default_template(), has_bos=bool(self._bos))
        self._templates = {"default": with_defaults(template, variables or {})}
        self._templates |= {} if chat_template else source.named_templates
        whose = f"chat_template={chat_template}" if chat_template else "the model's chat template"
        with blaming(f"{whose} can't be used: ", Rejected):
            self._fit_end_of_turn(is_foreign=bool(chat_template))
            asked = Conversation([{"role": "user", "content": "?"}])
            self._header = self.render(asked, prompt=True).removeprefix(self.render(asked))
        unknown = [
            text for text in _MARKUP.findall(self._templates["default"]) if source.backend.token_to_id(text) is None
        ]
        if unknown and chat_template:
            listed = " ".join(dict.fromkeys(unknown))
            self.notes.append(f"chat_template: these are not in the tokenizer, and are spelled out as text: {listed}")
        self.tokenizer = source.with_template(self._templates["default"], self._templates)
        self.tokenizer.name = tokenizer.name

    def _default_template(self) -> str:
        if not self.tokenizer.alphabet or set("User: \n\nAssistant:") <= self.tokenizer.alphabet:
            return "plain"
        self.notes.append("this char tokenizer can't spell the plain chat template, so the answer follows the prompt")
        return "raw"

    def _fit_end_of_turn(self, is_foreign: bool) -> None:
        """Find the token after what the assistant says. If the model would not stop at it, its EOS takes its place."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self.render(Conversation(turns)).partition(_MARK)[2]
        end = self._special.search(after)
        marker = _MARKUP.search(after) if is_foreign else None  # another model's token is only text to this tokenizer
        if marker and (not end or (marker[0].startswith("<|") and marker.start() < end.start())):
            end = marker
        if not end:
            raise Rejected("it ends the assistant's turn with no special token, such as {{ eos_token }}")
        self.end_of_turn = end[0]
        if self._backend.token_to_id(end[0]) not in self.tokenizer.stop_ids:
            # A base model never learned the template's end token, and LoRA leaves its head frozen.
            self.notes.append(f"the template's {end[0]} is no stop token of this model, so {self._eos} takes its place")
            self.end_of_turn = self._eos
            self._templates = {name: text.replace(end[0], self._eos) for name, text in self._templates.items()}

    def for_row(self, variables: dict[str, Any]) -> "Chat":
        """With a row's own chat_template_kwargs."""
        chat = copy.copy(self)
        chat._variables = variables | self._variables
        return chat

    def is_a_chat(self, value: Conversation | str) -> bool:
        """A text is one if it has been through this template already."""
        return isinstance(value, Conversation) or bool(self._header.strip() and self._header.strip() in value)

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        """With `prompt`, up to where the assistant's next turn begins."""
        messages, tools = conversation
        for_all = ("thinking", "reasoning")  # templates differ in where they look for it
        messages = [
            m | dict.fromkeys(for_all, m["reasoning_content"]) if "reasoning_content" in m else m for m in messages
        ]
        options = self._variables | {"tools": tools, "add_generation_prompt": prompt}
        try:
            template = compile_template((tools and self._templates.get("tool_use")) or self._templates["default"])
            try:
                return template.render(options, messages=messages)
            except TypeError:  # some templates want a call's arguments as JSON text
                return template.render(options, messages=list(map(_spelled_out, messages)))
        except (jinja2.TemplateError, TypeError, ValueError, OverflowError) as error:
            raise Rejected(str(error)) from None

    def _checked(self, conversation: Conversation, prompt: bool = False) -> str:
        """The rendering, with a remark on all that it lacks. No turn may spell a special token, which could end it."""
        if forged := self._special.search(json.dumps(conversation, ensure_ascii=False, default=str)):
            raise Rejected(f"a turn spells the special token {forged[0]}")
        text = self.render(conversation, prompt)
        self.remarks.update(omissions(conversation, text))
        return text

    def tokenize(self, text: str) -> Any:
        self.tokenizer.check(self._special.sub("", text))
        return self._backend.encode(text, add_special_tokens=False)

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        return self.tokenize(self.prompt_text(messages, tools)).ids

    def prompt_text(self, messages: list[Message], tools: list[Any] | None = None, goes_on: bool = False) -> str:
        """For `tokenize`: up to where the assistant's next turn begins, or to where the last turn `goes_on`."""
        if goes_on:
            return self.render(Conversation([*messages[:-1], _marked(messages[-1])], tools)).rpartition(_MARK)[0]
        text = self._checked(Conversation(messages, tools), prompt=True)
        _require_calls(messages, text)
        return text

    def spelling(self, prompt: Conversation, answer: Message) -> str:
        """What the model is trained to write for this answer, without the end of the turn."""
        answered = Conversation([*prompt.messages, answer | {"weight": 1}], prompt.tools)
        text, spans, _ = self._spans(answered)
        return text[slice(*spans[-1])].removesuffix(self.end_of_turn)

    def _spans(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]], list[tuple[int, int]]]:
        """The rendering, the characters of the assistant's trained turns in it, and those of turns marked as not.

        Templates rewrite earlier turns, so a prefix's rendering need not be a prefix of the whole. Instead the turn
        before the assistant's is marked in both, and what the prompt shares with the whole after that mark is framing.
        """
        messages, tools = conversation
        text, spans, marked, end = self._checked(conversation), [], [], 0
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        answered = {i - 1 for i in answers if i and messages[i - 1]["role"] != "assistant"}
        marks = self._find_ends(conversation, text, answered)
        seen: dict[str, tuple[str, int]] = {}  # by a turn's ending: the prompt's header, and how much the text had
        for i in answers:
            if i - 1 in marks:
                at, turn = marks[i - 1], _marked(messages[i - 1])
                ending = turn["role"] + turn["content"].rpartition(_MARK)[2]
                header, shared = seen.get(ending, ("", -1))
                if _shared(header, text, at) != shared:  # to render the prompt for every turn would take quadratic time
                    before = Conversation([*messages[: i - 1], turn], tools)
                    header = self.render(before, prompt=True).rpartition(_MARK)[2]
                    seen[ending] = header, _shared(header, text, at)
            elif (at := text.find((header := self._header).partition("<think>")[0], end)) < 0:
                raise Rejected("it joins two turns of the assistant")
            start = at + _shared(header, text, at)
            if (end := text.find(self.end_of_turn, start) + len(self.end_of_turn)) < start + len(self.end_of_turn):
                raise Rejected(f"it does not end a turn with {self.end_of_turn}")
            _require_calls([messages[i]], text[start:end])
            if messages[i].get("weight") != 0:
                spans.append((start, end))
            elif not messages[i].get("is_history"):
                marked.append((start, end))
        return text, spans, marked

    def _find_ends(self, conversation: Conversation, text: str, turns: set[int]) -> dict[int, int]:
        """Where in the rendering the content of each of these turns ends."""
        messages, tools = conversation
        marked = [_marked(message) if i in turns else message for i, message in enumerate(messages)]
        parts = self.render(Conversation(marked, tools)).split(_MARK)
        if len(parts) != len(turns) + 1 or "".join(parts) != text:
            roles = " or the ".join(sorted({messages[i]["role"] for i in turns}))
            raise Rejected(f"it leaves out or rewrites a turn of the {roles}")
        return dict(zip(sorted(turns), itertools.accumulate(map(len, parts)), strict=False))

    def encode(
        self, example: Conversation | str, enough: int | None = None, train_all: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ids, and which of them the assistant wrote. A plain text is all trained, between one BOS and one EOS.

        Of a conversation with more than `enough` tokens, only a beginning that has more is encoded. With `train_all`,
        all is trained but the turns that are marked as not to be.
        """
        if isinstance(example, str):
            ending = "" if example.rstrip().endswith((self._eos, self.end_of_turn)) else self._eos
            first, *others = pieces([self._bos + example.removeprefix(self._bos) + ending])
            ids, lead = self.tokenize(first).ids, first[-1:]  # so that the middle of a text is not taken for a start
            for piece in others:
                ids += self.tokenize(lead + piece).ids[len(self.tokenize(lead)) :]
            return np.array(ids, np.int32), np.ones(len(ids), bool)
        text, spans, marked = self._spans(example)
        encoding = self._tokenize_start(text, enough)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        span_starts, span_ends = np.array([*(marked if train_all else spans), (len(text), len(text) + 1)]).T
        following = np.searchsorted(span_ends, starts, side="right")  # the first span that ends after a token starts
        in_a_span = span_starts[following] < ends
        if mixed := 0 if train_all else int((in_a_span & (starts < span_starts[following])).sum()):
            self.remarks["answers whose first token also holds the end of the prompt"] += mixed
        return np.array(encoding.ids, np.int32), in_a_span ^ train_all

    def _tokenize_start(self, text: str, enough: int | None) -> Any:
        """The tokenizer needs some hundred bytes a character. A cut can only change the last few tokens before it."""
        length = 8 * (enough + _SPARE_TOKENS) if enough else len(text)
        while True:
            encoding = self.tokenize(text[:length])
            if length >= len(text) or len(encoding) >= (enough or 0) + _SPARE_TOKENS:
                return encoding
            length *= 2


def _require_calls(messages: list[Message], rendered: str) -> None:
    if any(call["function"]["name"] not in rendered for turn in messages for call in turn.get("tool_calls", [])):
        raise Rejected("it has no form for tool calls")


def _shared(header: str, text: str, at: int) -> int:
    return len(commonprefix([header, text[at : at + len(header)]]))


def _marked(message: Message) -> Message:
    content = message["content"].rstrip()
    return message | {"content": content + _MARK + message["content"][len(content) :]}


def _spelled_out(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message
