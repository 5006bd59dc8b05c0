"""Whether generated answers equal their references: over all rows, and over those of each value of a column."""

import math
import re
from collections.abc import Sequence

from support.chat.numerals import last_number, number_cut_by
from support.chat.questions import Question
from support.data.rows import grouped
from support.errors import UserError, blaming
from support.generate import Completion


def _compiled(extract: str) -> re.Pattern[str]:
    with blaming(f"extract={extract} is not a regular expression: ", (re.error, OverflowError, RecursionError)):
        return re.compile(extract)


def _without_thinking(text: str) -> str:
    """Thinking that is never closed runs to the end."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


class Grader:
    """Made before any model is run, so that it refuses at once what could not be graded."""

    def __init__(
        self, questions: Sequence[Question], extract: str | None, by: str | None, compare: str = "text"
    ) -> None:
        self._pattern = _compiled(extract) if extract else None
        self._as_numbers = compare == "number"
        self._accepted = [self._accepted_answers(question) for question in questions]
        self.references = [accepted[0] for accepted in self._accepted]
        self.groups = grouped([question.row for question in questions], by) if by else []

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

    def _accepted_answers(self, question: Question) -> list[str]:
        """The right answers, in the form in which they are compared."""
        where, references = question.row.where, question.accepted or (question.reference,)
        if question.has_choices and len(references) > 1:  # we spelled these, so the pattern is not for them
            if self._as_numbers:
                raise UserError(f"{where}: compare=number can't grade a row with choices, whose answer is a letter")
            return list(references)
        accepted = []
        for extracted, cut in map(self._match, references):
            if cut:
                raise UserError(
                    f"{where}: the pattern of extract cuts the reference's number {cut} in two, and keeps "
                    f"{extracted!r}. Use --compare=number, or a pattern whose first group takes the whole number"
                )
            if extracted and not (self._as_numbers and last_number(extracted) is None):
                accepted.append(extracted)
        if not accepted:
            raise UserError(f"{where}: {self._fault(references[0])} in the reference {references[0][-80:]!r}")
        return accepted

    def _fault(self, reference: str) -> str:
        if self.extract(reference):
            return "compare=number finds no number"
        return "the pattern of extract finds nothing" if self._pattern else "there is only thinking"

    def is_right(self, row: int, answer: Completion) -> bool:
        extracted, cut = self._match(answer.text)
        if cut or not extracted:
            return False
        return self._is_the_number(row, extracted) if self._as_numbers else extracted in self._accepted[row]

    def _is_the_number(self, row: int, extracted: str) -> bool:
        number = last_number(extracted)
        return number is not None and number in map(last_number, self._accepted[row])

    def _is_unmatched(self, answer: Completion) -> bool:
        extracted = self.extract(answer.text)
        return extracted is None or (self._as_numbers and last_number(extracted) is None)

    def scores(self, rows: Sequence[int], answers: Sequence[Completion]) -> dict[str, float]:
        right = sum(self.is_right(row, answers[row]) for row in rows) / len(rows)
        scores = {
            "exact_match": right,
            "exact_match_stderr": math.sqrt(right * (1 - right) / len(rows)),
            "rows": len(rows),
            "cut_off": sum(answers[row].cut_off for row in rows),
        }
        if self._pattern or self._as_numbers:
            scores["unmatched"] = sum(self._is_unmatched(answers[row]) for row in rows)
        return scores

    def remarks(self, answers: Sequence[Completion]) -> list[str]:
        """On the answers that are wrong for a reason that the user may not expect."""
        thinking = cut_in_two = same_number = 0
        for row, answer in enumerate(answers):
            if self.is_right(row, answer):
                continue
            extracted, cut = self._match(answer.text)
            thinking += "<think>" in answer.text.rpartition("</think>")[2]
            cut_in_two += bool(cut)
            same_number += self._is_the_number(row, cut or extracted or "")
        remarks = {
            "never closed their <think>": thinking,
            "have a number that the pattern of extract cuts in two": cut_in_two,
            "equal their reference as numbers; --compare=number compares the whole last number by value": same_number,
        }
        return [f"{count:,} of the wrong answers {remark}" for remark, count in remarks.items() if count]
