"""What a row asks and what it accepts as right: one reference answer, several, or one of its `choices`."""

import itertools
import re
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from support.chat.turns import TurnReader, listed
from support.data.ledger import Ledger, Unread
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
)
from support.errors import UserError, require

_LETTERS = string.ascii_uppercase
_PASSAGES = ("passage", "article", "paragraph", "story", "document", "contexts", "support")
_CHOICES = ("options", "answer_choices", "candidates", "endings")
# What may stand before the a, b or 1, 2 in the name of a choice's column
_NUMBERED = ("", "op", *(word + gap for word in ("option", "choice", "answer") for gap in ("", "_", " ")))
_OTHER_ANSWERS = ("answers", "answerkey", "answer_key", "correct_answer", "solution")


class Posed(NamedTuple):
    """A row whose prompt has its passage and its choices, and whose answer is one text."""

    row: Row
    as_given: Row
    accepted: tuple[str, ...] = ()  # every right answer, if there are several
    has_choices: bool = False
    variables: dict[str, Any] = {}  # noqa: RUF012 (its chat_template_kwargs)


class _Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # the row's own names for them, if it has some


def pose(given: Sequence[Row], columns: Columns, with_answers: bool = True) -> list[Posed]:
    """What each row asks and accepts. Training, scoring and generating all go through here, and so agree."""
    rows = [_under_usual_names(row, columns) for row in given]
    columns_of_choices = {
        names[0] for row in rows for names, cell in _maybe_choices(row, columns) if _fits(row, cell, columns)
    }
    rows = [_with_choices_gathered(row, columns, columns_of_choices) for row in rows]
    choices = list(map(_read_choices, rows))
    answers = [_answer_column(row, columns) if with_answers else None for row in rows]
    readings = _readings_of_all(list(zip(rows, answers, choices, strict=True)))
    fits_all = set.intersection(*[set(each) for each in readings if each] or [set()])

    posed = []
    for as_given, row, answer, options, each in zip(given, rows, answers, choices, readings, strict=True):
        accepted: tuple[str, ...] = ()
        if options:
            accepted = _spellings(options, _right_choice(row, answer, each, fits_all)) if answer and each else ()
            row = _with_choices_shown(row, options, columns)
        elif answer:
            accepted = _accepted_answers(row, answer)
        fields = Unread(row.fields | ({answer: accepted[0]} if answer and accepted else {}))
        variables = parsed(fields.take("chat_template_kwargs") or {}, row.where, "chat_template_kwargs")
        require(isinstance(variables, dict), f"{row.where}: chat_template_kwargs should be an object")
        posed.append(Posed(row.with_fields(fields), as_given, accepted, bool(options), variables))
    return posed


def _under_usual_names(row: Row, columns: Columns) -> Row:
    """Datasets have many names for a question, a passage and the answer."""
    fields, named = Unread(row.fields), [normalized_name(name) for name in columns if name]

    def rename(usual: str, *others: str) -> None:
        if name := fields.first(*(name for name in others if name not in named)):
            fields[usual] = fields.pop(name)

    if columns.text:
        return row
    if not fields.first(*PROMPTS):
        rename("question", "problem")
    if not fields.first(*ANSWERS):
        rename("answer", *_OTHER_ANSWERS)
    if not fields.first("context"):
        rename("context", *_PASSAGES, *["text"] * _text_is_a_passage(fields))
    if _is_a_list_of_texts(fields.get("context")):
        fields["context"] = "\n\n".join(as_text(part, row.where, "context") for part in fields["context"])
    prompt = normalized_name(columns.prompt)
    has_both = fields.first("context") and all(isinstance(fields.get(name), str) for name in (prompt, "context"))
    if has_both and "context" not in named:
        fields[prompt] += "\n\n" + fields.pop("context")
    return replace(row, fields=fields)  # its spellings still tell A from a


def _text_is_a_passage(fields: Unread) -> bool:
    """Beside a prompt, `text` may also be the whole example written out, or the answer."""
    prompt, answer, text = fields.first(*PROMPTS), fields.first(*ANSWERS), str(fields.get("text"))
    if not prompt or str(fields[prompt]).strip() in text:
        return False
    return fields[answer] != text if answer else prompt == "question"


def _maybe_choices(row: Row, columns: Columns) -> Iterator[tuple[list[str], Any]]:
    """Columns that may hold choices under another name, and those choices."""
    fields, named = Unread(row.fields), {normalized_name(name) for name in columns if name}
    answer = _answer_column(row, columns) or fields.first("label")
    yield from (([name], fields[name]) for name in _CHOICES if fields.first(name) and name not in named)
    for prefix, labels in itertools.product(_NUMBERED, (_LETTERS.lower(), "0123456789", "123456789")):
        names = [*itertools.takewhile(fields.__contains__, (prefix + label for label in labels))]
        while names and not fields.first(names[-1]):  # this row has fewer choices than others
            names.pop()
        # Plain a and b may as well be operands
        is_a_letter = answer and str(fields[answer]).lower() in names
        if len(names) > 1 and not named & set(names) and (prefix or is_a_letter or {"A", "B", "C"} <= {*row.spellings}):
            yield names, {"text": [fields[name] for name in names], "label": [*labels.upper()]}


def _fits(row: Row, cell: Any, columns: Columns) -> bool:
    """Whether this cell has choices, and the row's answer is one of them."""
    answer = _answer_column(row, columns) or Unread(row.fields).first("label")
    with suppress(UserError):
        choices = _read_choices(row.with_fields({"choices": cell}))
        _readings_of_all([(row, answer, choices)])  # raises if it is none of them
        return choices is not None and all(len(label) <= 1 for label in choices.labels)
    return False


def _with_choices_gathered(row: Row, columns: Columns, columns_of_choices: set[str]) -> Row:
    """Under `choices`. Columns that hold the choices in one row do so in all, so that no row loses them unnoticed."""
    fields = Unread(row.fields)
    if columns.text:
        return row
    if fields.first("choices") and _is_a_log_of_replies(fields["choices"]):
        fields["replies"] = fields.pop("choices")
    others = (each for each in _maybe_choices(row, columns) if each[0][0] in columns_of_choices)
    used, choices = (["choices"], fields["choices"]) if fields.first("choices") else next(others, ([], None))
    fields = Unread({name: cell for name, cell in fields.items() if name not in (*used, "choices")})
    if used:
        fields["choices"] = choices
        if fields.first("label") and not (fields.first(*ANSWERS) or "label" in map(normalized_name, columns)):
            fields["answer"] = fields.pop("label")
    return row.with_fields(fields)


def _is_a_log_of_replies(cell: Any) -> bool:
    """As OpenAI's API returns them."""
    return isinstance(cell, list) and isinstance(cell[0], dict) and "index" in cell[0]


def _answer_column(row: Row, columns: Columns) -> str | None:
    return Unread(row.fields).first(*([normalized_name(columns.response)] if columns.response else RESPONSES))


# Several accepted answers


def _accepted_answers(row: Row, column: str) -> tuple[str, ...]:
    """From a list, or from an object with `aliases` or a list as `text`. Empty for any other answer."""
    cell = row.fields[column]
    value = _as_structure(cell, row) if row.has_only_text else cell
    if isinstance(value, dict) and "aliases" in value:
        value = [value.get("value"), value.get("text"), value.get("answer"), *listed(value["aliases"])]
    elif isinstance(value, dict) and isinstance(value.get("text"), list):  # SQuAD's
        value = value["text"]
    if not _is_a_list_of_texts(value):
        return ()
    texts = [as_text(item, row.where, column).strip() for item in value]
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # the task may also be to write this very list
        is_of_words = column == "answer" and value and all(isinstance(item, str) for item in value)
        texts.insert(len(texts) if is_of_words else 0, cell.strip())
    if not any(texts):
        raise UserError(f"{row.where}: this row has no reference answer to compare with")
    return tuple(dict.fromkeys(filter(None, texts)))


def _as_structure(cell: Any, row: Row) -> Any:
    """The list or object that a text spells; else the cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(UserError):
            return parsed(cell, row.where, "")
    return cell


def _is_a_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)


# Multiple choice


def _read_choices(row: Row) -> _Choices | None:
    """A list of texts; or texts with labels, as ARC has them: in two lists, in pairs, or in one object."""
    if not (column := Unread(row.fields).first("choices")):
        return None
    value, labels = _as_structure(row.fields[column], row), list[Any]()
    if isinstance(value, dict):
        labels, value = (value.get("label") or [], value["text"]) if "text" in value else ([*value], [*value.values()])
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        labels, value = [item.get("label") for item in value], [item["text"] for item in value]
    if not (_is_a_list_of_texts(value) and 2 <= len(value) <= len(_LETTERS)):
        raise UserError(f"{row.where}: 'choices' should be a list of 2 to 26 texts, but is {str(value)[:60]!r}")
    texts, labels = ([as_text(item, row.where, column).strip() for item in listed(part)] for part in (value, labels))
    lettered = [
        re.fullmatch(rf"\(?{letter}[.):] ?(.+)", text, re.I | re.S)
        for letter, text in zip(_LETTERS, texts, strict=False)
    ]
    return _Choices([found[1] for found in lettered if found] if all(lettered) else texts, labels)


def _with_choices_shown(row: Row, choices: _Choices, columns: Columns) -> Row:
    """Below the question, which is the last of the prompt's columns, or the user's last turn."""
    shown = "".join(f"\n{letter}. {text}" for letter, text in zip(_LETTERS, choices.texts, strict=False)) + "\nAnswer:"
    fields = Unread(row.fields)
    del fields["choices"]
    names = [normalized_name(columns.prompt)] if columns.prompt else [*PROMPTS, "context"]
    if (column := fields.first(*TURNS)) and not columns.prompt:
        turns = [
            TurnReader(row.where, Ledger()).message(turn) for turn in listed(parsed(fields[column], row.where, column))
        ]
        for turn in [turn for turn in turns if turn["role"] == "user"][-1:]:
            turn["content"] = turn["content"].rstrip() + shown
        return row.with_fields(fields | {column: turns})
    question = fields.first(*reversed(names))
    if not (question and isinstance(fields[question], str)):
        raise UserError(f"{row.where}: 'choices' need a question that is one text; name it with --prompt_column")
    copies = [name for name in names if fields.get(name) == fields[question]]  # they are shown only once
    return row.with_fields(fields | dict.fromkeys(copies, fields[question].rstrip() + shown))


def _readings_of_all(rows: list[tuple[Row, str | None, _Choices | None]]) -> list[dict[str, int]]:
    """Indices count from 0, unless the file only makes sense if they count from 1."""

    def counted_from(first: int) -> list[dict[str, int]]:
        return [_readings(row, answer, choices, first) if answer and choices else {} for row, answer, choices in rows]

    try:
        return counted_from(0)
    except UserError:
        with suppress(UserError):
            return counted_from(1)
        raise


def _readings(row: Row, column: str, choices: _Choices, first: int) -> dict[str, int]:
    """The choice that the reference names, for each way in which it can be read."""
    value, count = row.fields[column], len(choices.texts)
    reference = as_text(value, row.where, column).strip()
    letter = re.sub("^(OPTION|CHOICE)[_ ]?", "", reference.strip("().").upper())
    index = reference.removesuffix(".0")  # as pandas writes a column of integers that has a gap
    readings = {}
    if reference in choices.labels[:count]:
        readings["label"] = choices.labels.index(reference)
        if not reference.isdigit():  # a digit may also be a choice's text
            return readings
    if letter in list(_LETTERS[:count]):
        readings["letter"] = _LETTERS.index(letter)
    if index in map(str, range(first, first + count)) and not "".join(choices.labels).isdigit():  # else it is a label
        readings["index"] = int(index) - first
    if reference in choices.texts:
        readings["text"] = choices.texts.index(reference)
    elif not readings and reference.lower() in (texts := [text.lower() for text in choices.texts]):
        readings["text"] = texts.index(reference.lower())
    if not readings and (both := [i for i in range(count) if reference in _spellings(choices, i)]):  # B. blue
        readings["both"] = both[0]
    if not readings and not re.search(r"[\s,]", reference):  # a worked answer, or one such as A,C, is graded as it is
        raise UserError(
            f"{row.where}: the reference {reference!r} is none of its {count} choices: give the choice's text, "
            "its letter, or its index"
        )
    return readings


def _right_choice(row: Row, column: str, readings: dict[str, int], fits_all: set[str]) -> int:
    """Where a reference such as 2 could be an index or a choice's text, the file's other rows decide, or its type."""
    readings = {kind: index for kind, index in readings.items() if kind in fits_all} or readings
    choices = row.fields["choices"]
    are_strings = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
    if "index" in readings and are_strings and not isinstance(row.fields[column], str):
        return readings["index"]
    if len(indices := set(readings.values())) > 1:
        raise UserError(f"{row.where}: the reference could be a choice's {' or '.join(readings)}, which disagree")
    return indices.pop()


def _spellings(choices: _Choices, index: int) -> tuple[str, ...]:
    """The ways to give that choice: its letter, its text, or both. A text that is another's letter does not count."""
    letter, text = _LETTERS[index], choices.texts[index]
    letters = [letter, f"{letter}.", f"{letter})", f"({letter})"]
    alone = [] if text in list(_LETTERS[: len(choices.texts)]) else [text]
    return (*letters, *(f"{each} {text}" for each in letters[1:]), *alone)
