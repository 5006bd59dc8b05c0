"""Whether generated answers equal their references: over all rows, and over those of each value of a column."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from extras.chat.numerals import is_a_number, last_number, marked_answer, number_cut_by
from extras.chat.questions import Question
from support.data.rows import grouped
from support.errors import UserError, blaming, optional, require
from support.generate import Completion

_LOOKS_LIKE_MATH = re.compile(r"\\[A-Za-z{]|[\^\u221a\u03c0]|^[(\[]\s*-?\d.*,.*[)\]]$|^\$.*\$$")
_A_FORMULA = re.compile(r"(?=.*[a-z])(?=.*\d)(?=.*\w ?[-+*/=] ?[\w(])(?:[-+*/=() \d.]|[a-z](?![a-z]))+")  # 2x + 1
_LEADING_ZERO = re.compile(r"0\d+")
_WORDS_AFTER = re.compile(r"(?<=\d) (?!pi$)(?:[A-Za-z]{2}[A-Za-z /]*|[mgshL](?:/\w+)?)$")  # 18 km/h
_A_WORD = re.compile("[A-Za-z]{2,}")  # as an expression it is a product, which its anagrams equal
_PROSE = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{3,} [A-Za-z]{2,} ")


def _compiled(extract: str) -> re.Pattern[str]:
    with blaming(f"extract={extract} is not a regular expression: ", (re.error, OverflowError, RecursionError)):
        return re.compile(extract)


def _without_thinking(text: str) -> str:
    """Thinking that is never closed runs to the end."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


class _Reference(NamedTuple):
    text: str
    how: str  # it is compared: as text, number or math


def _way_for(references: list[_Reference]) -> str:
    """One for the whole file. Under math, as in MATH, a reference that is a word has to be that word."""
    ways = Counter(reference.how for reference in references)
    are_codes = not ways["math"] and any(_LEADING_ZERO.fullmatch(reference.text) for reference in references)
    if are_codes or ways["text"] > len(references) / 2:
        return "text"
    return "number" if ways["number"] == len(references) else "math"


class Grader:
    """Made before any model is run, so that it refuses at once what could not be graded."""

    def __init__(
        self, questions: Sequence[Question], extract: str | None, by: str | None, compare: str = "auto"
    ) -> None:
        self._pattern, self._compare = _compiled(extract) if extract else None, compare
        self._references = [self._accepted(question) for question in questions]
        self._ways = {reference.how for accepted in self._references for reference in accepted}
        self.way = _way_for([accepted[0] for accepted in self._references]) if compare == "auto" else compare
        if self.way == "text":
            self._references = [[each._replace(how="text") for each in accepted] for accepted in self._references]
            self._ways = {"text"}
        self.groups = grouped([question.row for question in questions], by) if by else []
        if "math" in self._ways:
            optional("math_verify", "comparing expressions (--compare=text would not)", "math-verify")

    def extract(self, text: str) -> str | None:
        """What is compared: the text without its thinking; or in that, the pattern's last match or its group."""
        return self._match(text)[0]

    def _match(self, text: str) -> tuple[str | None, str | None]:
        """What `extract` returns, and the number, if any, of which that is only a part."""
        text = _without_thinking(text)
        if not self._pattern:
            return text.strip(), None
        matches = [match for match in self._pattern.finditer(text) if match[0]]
        if not matches:
            return None, None
        last = matches[-1]
        group = next((i for i, found in enumerate(last.groups(), start=1) if found is not None), 0)
        return last[group].strip(), number_cut_by(text, *last.span(group))

    def _accepted(self, question: Question) -> list[_Reference]:
        """The right answers, in the form in which they are compared."""
        texts = question.accepted or (question.reference,)
        with blaming(f"{question.row.where}: "):
            if question.has_choices and len(texts) > 1:  # we spelled these, so the pattern is not for them
                is_by_value = self._compare in ("number", "math")
                require(
                    not is_by_value, f"compare={self._compare} can't grade a row with choices, whose answer is a letter"
                )
                return [_Reference(text, "text") for text in texts]
            references, faults = [], []
            for text in texts:
                try:
                    references.append(self._reference(text))
                except UserError as fault:
                    faults.append(fault)
            if not references:
                raise faults[0]
        return references

    def _reference(self, whole: str) -> _Reference:
        text, cut = self._match(whole)
        if cut:
            raise UserError(
                f"the pattern of extract cuts the reference's number {cut} in two, and keeps {text!r}. Leave it out, "
                "or give a pattern whose first group takes the whole number"
            )
        in_it, is_prose = f"in the reference {whole[-80:]!r}", bool(_PROSE.search(whole))
        if text is None and not is_prose:  # a bare answer lacks the frame that the pattern looks for in the model's
            text = _without_thinking(whole).strip()
        if not text:
            raise UserError(
                f"{'the pattern of extract finds nothing' if self._pattern else 'there is only thinking'} {in_it}"
            )
        if self._compare == "text":
            return _Reference(text, "text")

        marked = marked_answer(text)
        text, is_prose = marked or text, not marked and bool(_PROSE.search(text))
        is_plain = is_a_number(text) or is_prose or _A_WORD.fullmatch(text)
        is_math = not is_plain and bool(marked or _LOOKS_LIKE_MATH.search(text) or _A_FORMULA.fullmatch(text))
        if self._compare == "number":
            require(not is_math and last_number(text) is not None, f"compare=number finds no plain number {in_it}")
            return _Reference(text, "number")
        if self._compare == "math":
            require(not is_prose and (is_a_number(text) or _parsed(text)), f"compare=math finds no expression {in_it}")
            is_math = True
        if self._compare == "auto" and _LEADING_ZERO.fullmatch(text):
            return _Reference(text, "text")
        return _Reference(text, "number" if is_a_number(text) else "math" if is_math else "text")

    def is_right(self, row: int, answer: Completion) -> bool:
        text, cut = self._match(answer.text)
        if not text or cut or (answer.cut_off and not (self._pattern or marked_answer(text))):
            return False  # what it had come to when it was cut off is not its answer
        return any(self._equals(text, reference) for reference in self._references[row])

    def _equals(self, text: str, reference: _Reference) -> bool:
        marked = None if self._compare == "text" else marked_answer(text)
        if reference.text in (text, marked) or reference.how == "text":
            return reference.text in (text, marked)
        if reference.how == "number":
            said = marked and _WORDS_AFTER.sub("", marked.rpartition("=")[2]).strip()
            if (not said or is_a_number(said)) and last_number(said or text) == last_number(reference.text):
                return True
            if self._compare != "math":
                return (marked or text).replace(" ", "") == reference.text  # 1,3 may also be a list
        verify = optional("math_verify", "comparing expressions", "math-verify").verify
        return verify(_parsed(reference.text), _parsed(marked or text, may_be_prose=not marked))

    def _is_unmatched(self, row: int, answer: Completion) -> bool:
        text = self.extract(answer.text)
        wants_a_number = self._references[row][0].how == "number"
        return text is None or (wants_a_number and last_number(marked_answer(text) or text) is None)

    def scores(self, rows: Sequence[int], answers: Sequence[Completion]) -> dict[str, float]:
        right = sum(self.is_right(row, answers[row]) for row in rows) / len(rows)
        scores = {
            "exact_match": right,
            "exact_match_stderr": math.sqrt(right * (1 - right) / len(rows)),
            "rows": len(rows),
            "cut_off": sum(answers[row].cut_off for row in rows),
        }
        if self._pattern or "number" in self._ways:
            scores["unmatched"] = sum(self._is_unmatched(row, answers[row]) for row in rows)
        return scores

    def remarks(self, answers: Sequence[Completion]) -> list[str]:
        """On the answers that are wrong for a reason that the user may not expect."""
        wrong = [answer.text for row, answer in enumerate(answers) if not self.is_right(row, answer)]
        counts = {
            "never closed their <think>": sum("<think>" in text.rpartition("</think>")[2] for text in wrong),
            "have a number that the pattern of extract cuts in two": sum(bool(self._match(text)[1]) for text in wrong),
        }
        return [f"{count:,} of the wrong answers {remark}" for remark, count in counts.items() if count]


@functools.lru_cache(4096)
def _parsed(text: str, may_be_prose: bool = False) -> list[Any]:
    """As LaTeX only, since math-verify's other reader evaluates its input."""
    math_verify = optional("math_verify", "comparing expressions", "math-verify")
    marks_its_math = may_be_prose and re.search(r"\$.+\$|\\[(\[]", text)
    if may_be_prose and not marks_its_math:
        between_words = re.split(r"(?:^|\s)[A-Za-z]{2,}[:,]?(?=\s|$)", text.strip().removesuffix("."))
        text = next(filter(str.strip, reversed(between_words)), text)  # So (4, 5) is the point.
    text = re.sub(r"\u221a\s*(\d+|\([^()]*\)|\w)", r"\\sqrt{\1}", text).replace("\u03c0", r"\pi ")
    latex = text if marks_its_math else rf"\boxed{{{text.strip('$')}}}"
    return math_verify.parse(latex, [math_verify.LatexExtractionConfig()], fallback_mode="no_fallback")
