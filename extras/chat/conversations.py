"""From a row of fine-tuning data, in any of the usual shapes, to a conversation or a plain text."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from support.data.ledger import Ledger, Unread, is_filled
from support.data.rows import (
    ANSWERS,
    PROMPTS,
    ROLE_FIELDS,
    ROLE_OF,
    TURNS,
    Columns,
    Row,
    as_text,
    normalized_name,
    parsed,
    role_of,
    without_fillers,
)
from support.data.settings import DataSettings
from support.errors import UserError, require

Message = dict[str, Any]

_CONTENT = ("content", "value", "text", "parts")
_THINKING = ("reasoning_content", "thinking", "reasoning", "thought")
# Stored runs' splits depend on these spellings, since a row is held out by a hash of its messages
_TRAIN_IF: tuple[str, ...] = ("weight", "train", "training", "trainable", "train_on_turn")
_TRAIN_IF += ("loss", "loss_weight", "loss_mask", "compute_loss")
_TRAIN_UNLESS = ("mask", "masked", "ignore", "skip")
_TRUTH = dict.fromkeys(["true", "1", "1.0", "yes"], True) | dict.fromkeys(["false", "0", "0.0", "no"], False)


class Conversation(NamedTuple):
    messages: list[Message]  # an assistant's turn with weight 0 is no target; with `is_history`, unless all is trained
    tools: list[Any] | None = None


class Unusable(Exception):
    """Why a row makes no example."""


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def read_row(row: Row, columns: Columns, may_lack_answer: bool = False) -> Conversation | str:
    """Each row is read by its own columns, so one file may hold several shapes. An answer that it lacks is empty."""
    return _Reader(Unread(row.fields), row.where, Ledger()).content(columns, may_lack_answer)


def read_for_training(row: Row, s: DataSettings, ledger: Ledger) -> Conversation | str:
    """The same, with all that is not used put into the ledger. A row that is marked as bad raises."""
    is_kto = s.predates_0_4 or row.fields.keys() & {"completion", *TURNS}  # elsewhere `label` is what is asked about
    with row.reading(ledger) as fields:
        content = _Reader(fields, row.where, ledger, s.predates_0_5).content(Columns.of(s), may_lack_answer=False)
        labels = [name for name in ["kto_tag", "label"] if str(fields.get(name)).lower() in ("true", "false")]
        verdicts = [str(fields.pop(name)).lower() for name in labels if is_kto or name == "kto_tag"]
        if _is_marked_untrained(fields) or (isinstance(content, Conversation) and "false" in verdicts):
            raise Unusable("that are marked as bad, or as not to be trained")
    return content


def _is_marked_untrained(fields: Unread) -> bool:
    """Takes the marks that say yes or no. One that says 0.5 is left, and so is reported."""
    marks = [name for name in (*_TRAIN_IF, *_TRAIN_UNLESS) if str(fields.get(name)).lower() in _TRUTH]
    return any([_TRUTH[str(fields.pop(name)).lower()] == (name in _TRAIN_UNLESS) for name in marks])


def _spelled_turns(value: Any) -> Any:
    """The turns that a table's cell spells out; else the cell as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(UserError):
            turns = listed(parsed(value, "", ""))
            if turns and all(role_of(turn) and len(turn) > 1 for turn in turns):
                return turns
    return value


def _properties(tool: Any) -> dict[str, Any]:
    for key in ("function", "parameters", "properties"):
        tool = tool[key] if isinstance(tool.get(key), dict) else {}
    return tool


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """Some formats give each tool call a message of its own. The model writes them in one turn, after its text."""
    turns = messages[:1]
    for turn in messages[1:]:
        if turns[-1]["role"] == turn["role"] and "tool_calls" in turn and not turn["content"]:
            turns[-1] = turn | turns[-1] | {"tool_calls": turns[-1].get("tool_calls", []) + turn["tool_calls"]}
        else:
            turns.append(turn)
    return turns


class _Reader(NamedTuple):
    fields: Unread
    where: str
    ledger: Ledger
    predates_0_5: bool = False

    def content(self, columns: Columns, may_lack_answer: bool) -> Conversation | str:
        fields, where = self.fields, self.where
        prompt, answer, text = (name and normalized_name(name) for name in columns)
        for name in filter(None, [prompt, answer, text]):
            require(name in fields, f"{where}: no column '{name}' among {list(fields)}")
        prompts, answer = [prompt] if prompt else [*PROMPTS, "context"], answer or fields.first(*ANSWERS)
        is_a_pair = prompt or (fields.keys() & PROMPTS and (fields.keys() & ANSWERS or may_lack_answer))

        if text:
            return as_text(fields.pop(text), where, text)
        if not prompt and fields.first(*TURNS):
            messages = list(map(self.message, listed(self.take_json(*TURNS))))
            if answer == "chosen" and len(whole := listed(_spelled_turns(fields[answer]))) > 1:
                messages = self.answered(messages, whole)  # preference pairs may repeat the conversation
                del fields[answer]
            elif answer and messages and messages[-1]["role"] != "assistant":
                messages = self.answered(messages, fields.pop(answer))
            if not self.predates_0_5:
                self.add_context(messages)
        elif is_a_pair or answer == "chosen":
            messages = self.exchange(prompts, answer)
        else:
            require(not role_of(fields), f"{where}: this row is one message. Join each conversation's into one row")
            require(
                fields.keys() & {"text", *TURNS} or not any(map(is_filled, fields.values())),
                f"{where}: no prompt and response among the columns {list(fields)}; name them with --prompt_column "
                "and --response_column, or name a --text_column",
            )
            return as_text(fields.take("text"), where, "text")

        if fields.first("system", "system_prompt") and not any(turn["role"] == "system" for turn in messages):
            messages.insert(0, self.message({"role": "system", "content": fields.take("system", "system_prompt")}))
        tools = listed(self.take_json("tools", "tool_defs", "functions"))
        require(all(isinstance(tool, dict) for tool in tools), f"{where}: a tool should be an object")
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        if any(None in _properties(tool).values() for tool in tools):  # no schema says that: it has been through Arrow
            messages, tools = without_fillers(messages), without_fillers(tools)
        return Conversation(messages if self.predates_0_5 else _with_calls_joined(messages), tools or None)

    def add_context(self, messages: list[Message]) -> None:
        """Beside turns, a passage joins the first prompt. Other columns of a prompt may only repeat the turns."""
        prompts = [turn for turn in messages if turn["role"] == "user"]
        for name in filter(self.fields.first, [*PROMPTS, "context"]):
            text = self.fields[name]
            is_repeated = role_of(listed(text)[0]) or any(str(text).strip() in turn["content"] for turn in messages)
            if prompts and not is_repeated:
                require(name == "context", f"{self.where}: '{name}' is not in the turns; put it there, or remove it")
                prompts[0]["content"] += "\n\n" + as_text(self.fields.pop(name), self.where, name)

    def take_json(self, *names: str) -> Any:
        return parsed(self.fields.take(*names), self.where, f"'{names[0]}'")

    def exchange(self, prompts: list[str], column: str | None) -> list[Message]:
        """Alpaca's earlier rounds, which are trained; the prompt's columns, one below the other; and the answer."""
        rounds, answer = listed(self.take_json("history")), self.fields.pop(column or "", None)
        are_pairs = all(isinstance(pair, list) and len(pair) == 2 for pair in rounds)
        require(are_pairs, f"{self.where}: 'history' should be a list of [prompt, response] pairs")
        earlier = [
            turn for asked, said in rounds for turn in [*self.cell(asked, "user"), *self.cell(said, "assistant")]
        ]
        parts = [self.fields.pop(name) for name in prompts if self.fields.first(name)] or [""]
        context = self.cell(first := _spelled_turns(parts[0]), "user")
        for part in parts[1:]:
            if part != parts[0]:
                context[-1]["content"] += "\n\n" + as_text(part, self.where, "the prompt")
        if column == "chosen":
            return self.answered(earlier + context, _spelled_turns(answer))
        # After a plain prompt, an answer that spells out turns is just what was asked for
        return earlier + self.answered(context, answer if first is parts[0] else _spelled_turns(answer))

    def answered(self, context: list[Message], cell: Any) -> list[Message]:
        """Only the answer is trained, and what precedes it is history."""
        answer = self.cell(cell, "assistant")
        if answer[0]["role"] in ("system", "user"):  # a whole conversation, as in preference pairs
            context, answer = answer[:-1], answer[-1:]
        if " " in str(self.fields.get(self.fields.first(*_THINKING) or "")):  # and no setting, such as reasoning: on
            answer[-1]["reasoning_content"] = self.fields.take(*_THINKING)
        for turn in context:
            if turn["role"] == "assistant" and "weight" not in turn:
                turn |= {"weight": 0, "is_history": True}
        return context + answer

    def cell(self, value: Any, role: str) -> list[Message]:
        """A column holds turns, or the content of one turn."""
        are_turns = any(map(role_of, listed(value)))
        return list(map(self.message, listed(value) if are_turns else [{"role": role, "content": value}]))

    def message(self, turn: Any) -> Message:
        require(role_of(turn), f"{self.where}: a turn needs a role, such as user or assistant: {str(turn)[:60]}")
        with self.ledger.reading({normalized_name(key): turn[key] for key in turn}, "turns", self.where) as fields:
            role, own = normalized_name(fields.take(*ROLE_FIELDS)), self._replace(fields=fields)
            calls = listed(own.take_json(*_CONTENT if role.endswith("_call") else ["tool_calls", "function_call"]))
            message: Message = {"role": ROLE_OF[role], "content": ""}
            for part in listed(fields.take(*_CONTENT)):
                kind, said = self.part(part, is_a_result=message["role"] == "tool")
                if kind == "tool_call":
                    calls = calls + listed(parsed(said, self.where, "a tool call"))
                else:
                    key = "reasoning_content" if kind in _THINKING else "content"
                    message[key] = message.get(key, "") + said
            message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if fields.get(key)}
            if message["role"] == "assistant" and fields.first(*_THINKING):
                message.setdefault("reasoning_content", as_text(fields.take(*_THINKING), self.where, "thinking"))
            if _is_marked_untrained(fields):
                message["weight"] = 0
                self.ledger.add("not trained, as they are marked:", "turns", self.where)
        return message | ({"tool_calls": list(map(self.tool_call, calls))} if calls else {})

    def part(self, part: Any, is_a_result: bool) -> tuple[str, str]:
        """Its kind, and its text."""
        if not isinstance(part, dict):
            return "text", as_text(part, self.where, "content")
        if is_a_result and "type" not in part:
            return "text", json.dumps(part, ensure_ascii=False)
        with self.ledger.reading(part, "parts of turns", self.where) as fields:
            kind = (
                "thought" if fields.get("thought") is True and fields.pop("thought") else fields.take("type") or "text"
            )
            is_text = str(kind).endswith("text") or kind in ("tool_call", *_THINKING)
            way_out = "; tools are read from `tool_calls` and the role tool, not from blocks" * ("tool" in str(kind))
            require(is_text, f"{self.where}: content of type {kind!r} is not text{way_out}")
            return kind, as_text(fields.take(*_CONTENT, *_THINKING), self.where, "content")

    def tool_call(self, call: Any) -> dict[str, Any]:
        fields = call if isinstance(call, dict) else {}
        if isinstance(fields.get("function"), dict):
            fields = fields | fields["function"] | {"function": None}
        require(fields.get("name"), f"{self.where}: a tool call has no name: {str(call)[:60]}")
        with self.ledger.reading(fields, "tool calls", self.where) as unread:
            if unread.get("type") == "function":
                del unread["type"]
            arguments = self._replace(fields=unread).take_json("arguments", "parameters", "args", "input") or {}
            kept = {"id": unread.pop("id")} if unread.get("id") else {}
            return kept | {"type": "function", "function": {"name": unread.pop("name"), "arguments": arguments}}
