"""What a row asks and what it accepts as right: one reference answer, several, or one of its `choices`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from extras.chat.conversations import listed
from support.data.ledger import Unread, is_filled
from support.data.rows import (
    ANSWERS,
    PROMPTS,
    RESPONSES,
    TURNS,
    Columns,
    Row,
    as_text,
    normalized_name,
    parsed,
    role_of,
)
from support.errors import UserError, require

_OTHER_NAMES = {  # a usual column: those that make it needless, and what datasets call it
    "question": (PROMPTS, ["problem"]),
    "answer": (ANSWERS, ["answers", "answerkey", "answer_key", "correct_answer", "solution"]),
    "context": (["context"], ["passage", "article", "paragraph", "story", "document"]),
    "choices": (["choices"], ["options"]),
}


class Posed(NamedTuple):
    """A row whose prompt has its passage and its choices, and whose answer is one text."""

    row: Row
    as_given: Row
    accepted: tuple[str, ...] = ()  # every right answer, if there are several
    has_choices: bool = False
    variables: dict[str, Any] = {}  # noqa: RUF012 (its chat_template_kwargs)


def pose(rows: Sequence[Row], columns: Columns, with_answers: bool = True) -> list[Posed]:
    """Training, scoring and generating all go through here, and so agree. The whole file decides what a digit means."""
    if columns.text:
        return [Posed(row, row) for row in rows]

    def counted_from(first: int | None) -> list[Posed]:
        with suppress(UserError):
            return [_posed(row, columns, with_answers, first) for row in rows]
        return []

    by_index = counted_from(0)
    by_text = counted_from(None) if not by_index or any(each.has_choices for each in by_index) else []
    if any(_is_named_by_its_text(each) for each in by_text):
        return by_text
    for one, other in zip(by_index, by_text, strict=False):
        is_clear = one == other or isinstance(one.as_given.fields.get("answer"), int)
        require(is_clear, f"{one.row.where}: the reference could be a choice's index or text; give its letter")
    return by_index or by_text or counted_from(1) or [_posed(row, columns, with_answers, 0) for row in rows]


def _is_named_by_its_text(posed: Posed) -> bool:
    text = posed.accepted[-1] if posed.has_choices and posed.accepted else "0"
    return not text.isdigit() and text in map(posed.as_given.fields.get, RESPONSES)


def _posed(row: Row, columns: Columns, with_answers: bool, first: int | None) -> Posed:
    fields, named = Unread(row.fields), [normalized_name(name) for name in columns if name]
    for usual, (needless_with, others) in _OTHER_NAMES.items():
        if not fields.first(*needless_with) and (name := fields.first(*(n for n in others if n not in named))):
            fields[usual] = fields.pop(name)
    if columns.prompt and fields.first("context") and "context" not in named:
        fields[named[0]] = f"{fields.get(named[0])}\n\n{fields.pop('context')}"
    answer = fields.first(*named[1:] or RESPONSES) if with_answers else None

    accepted: tuple[str, ...] = ()
    if choices := _take_choices(fields, row.where):
        shown = "".join(f"\n{letter}. {text}" for letter, text in zip(LETTERS, choices.values(), strict=False))
        _extend_prompt(fields, named[:1], f"{shown}\nAnswer:", row.where)
        accepted = _right_choice(fields[answer], choices, first, row.where) if answer else ()
    elif answer:
        accepted = _accepted_answers(fields[answer], row)
    if answer and accepted:
        fields[answer] = accepted[0]
    variables = parsed(fields.take("chat_template_kwargs") or {}, row.where, "chat_template_kwargs")
    require(isinstance(variables, dict), f"{row.where}: chat_template_kwargs should be an object")
    return Posed(row.with_fields(fields), row, accepted, bool(choices), variables)


def _extend_prompt(fields: Unread, named: list[str], more: str, where: str) -> None:
    """The question's column, or else a conversation's last turn of the user."""
    owner, names = fields, named or ["context", *reversed(PROMPTS)]
    if not named and (column := fields.first(*TURNS)):
        fields[column] = turns = [
            Unread(turn) if isinstance(turn, dict) else turn for turn in listed(parsed(fields[column], where, column))
        ]
        owner, names = (
            next((turn for turn in reversed(turns) if role_of(turn) == "user"), Unread()),
            ["content", "value"],
        )
    name = owner.first(*names) or ""
    require(isinstance(owner.get(name), str), f"{where}: its choices need a prompt that is one text")
    owner[name] = owner[name].rstrip() + more


def _accepted_answers(cell: Any, row: Row) -> tuple[str, ...]:
    """From a list, or from an object with `aliases` or a list as `text`. Empty for any other answer."""
    value, as_written = cell, []
    if row.has_only_text and cell.lstrip().startswith(("[", "{")):
        with suppress(UserError):
            value, as_written = parsed(cell, row.where, ""), [cell.strip()]  # the task may be to write this very list
    if isinstance(value, dict) and value.keys() & {"aliases", "text"}:
        value, as_written = [value.get("value"), *listed(value.get("text")), *listed(value.get("aliases"))], []
    if not isinstance(value, list) or any(isinstance(item, list | dict) for item in value):
        return ()
    texts = [as_text(item, row.where, "answer").strip() for item in value]
    texts = texts + as_written if all(isinstance(item, str) for item in value) else as_written + texts
    return tuple(dict.fromkeys(filter(None, texts)))


def _take_choices(fields: Unread, where: str) -> dict[str, str]:
    """Their texts by their labels: from a list, from ARC's two lists, from an object, or from a column each."""
    for prefix in ("option_", "choice_", ""):
        names = list(takewhile(fields.__contains__, (prefix + letter for letter in LETTERS.lower())))
        if len(names) > 2 or (len(names) == 2 and (prefix or str(fields.get("answer")).lower() in names)):
            cells = {name[-1].upper(): fields.pop(name) for name in names}  # plain a and b may also be operands
            while cells and not is_filled(cells[max(cells)]):  # this row has fewer choices than others
                cells.popitem()
            fields["choices"] = cells
    if (value := parsed(fields.take("choices"), where, "'choices'")) is None:
        return {}
    if isinstance(value, dict) and "text" in value:
        value = dict(zip(value.get("label") or LETTERS, value["text"], strict=False))
    is_usable = isinstance(value, list | dict) and 2 <= len(value) <= len(LETTERS)
    require(is_usable, f"{where}: 'choices' should be a list of 2 to 26 texts, but is {str(value)[:60]!r}")
    pairs = value.items() if isinstance(value, dict) else zip(LETTERS, value, strict=False)
    texts = {str(label): as_text(text, where, "choices").strip() for label, text in pairs}
    bare = {label: re.sub(rf"(?i)^\(?{re.escape(label)}[.):] ?(?=.)", "", text) for label, text in texts.items()}
    return bare if all(bare[label] != texts[label] for label in texts) else texts


def _right_choice(cell: Any, choices: dict[str, str], first: int | None, where: str) -> tuple[str, ...]:
    """The ways to give the choice that the reference names, by its label, its letter, its text or its index."""
    reference, texts = as_text(cell, where, "answer").strip(), list(choices.values())
    spellings = [_spellings(letter, text, len(texts)) for letter, text in zip(LETTERS, texts, strict=False)]
    if reference in choices:
        return spellings[list(choices).index(reference)]
    if first is not None and re.fullmatch(r"\d+(\.0)?", reference):
        found = [i for i in range(len(texts)) if i + first == float(reference)]
    elif reference in texts:
        found = [texts.index(reference)]
    else:
        found = [i for i, ways in enumerate(spellings) if reference.lower() in map(str.lower, ways)]
    is_worked = re.search(r"[\s,]", reference)  # such an answer, or one like A,C, is graded as it is
    require(found or is_worked, f"{where}: the reference {reference!r} is none of its {len(texts)} choices")
    return spellings[found[0]] if found else ()


def _spellings(letter: str, text: str, count: int) -> tuple[str, ...]:
    """Its letter, its text, or both. A text that is another's letter does not count."""
    letters = [letter, f"{letter}.", f"{letter})", f"({letter})"]
    return (*letters, *(f"{each} {text}" for each in letters[1:]), *[text] * (text not in list(LETTERS[:count])))
