"""Whether generated answers equal their references: over all rows, and over those of each value of a column."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from support.data.questions import Question
from support.data.rows import normalized_name
from support.errors import UserError
from support.generate import Completion


def compile_pattern(extract: str) -> re.Pattern[str]:
    try:
        return re.compile(extract)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"extract={extract} is not a regular expression: {error}") from None


class Grader:
    """Made before any model is run, so that it refuses at once what could not be graded."""

    def __init__(self, questions: Sequence[Question], extract: str | None, by: str | None) -> None:
        self._pattern = compile_pattern(extract) if extract else None
        self.references = [self._reference(question) for question in questions]
        self.groups = _group(questions, by) if by else []

    def extract(self, text: str) -> str | None:
        """What is compared: all that follows any thinking; or in that, the pattern's last match or its group."""
        text = text.rpartition("</think>")[2]
        if not self._pattern:
            return text.strip()
        matches = [match for match in self._pattern.finditer(text) if match[0]]
        if not matches:
            return None
        return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()

    def _reference(self, question: Question) -> str:
        where, reference = question.row.where, question.reference
        if not (extracted := self.extract(reference)):
            fault = "the pattern of extract finds nothing" if self._pattern else "there is only thinking"
            raise UserError(f"{where}: {fault} in the reference {reference[-80:]!r}")
        return extracted

    def is_right(self, row: int, answer: Completion) -> bool:
        return self.extract(answer.text) == self.references[row]

    def scores(self, rows: Sequence[int], answers: Sequence[Completion]) -> dict[str, float]:
        share = sum(self.is_right(row, answers[row]) for row in rows) / len(rows)
        scores = {
            "exact_match": share,
            "exact_match_stderr": math.sqrt(share * (1 - share) / len(rows)),
            "rows": len(rows),
            "cut_off": sum(answers[row].cut_off for row in rows),
        }
        if self._pattern:
            scores["unmatched"] = sum(self.extract(answers[row].text) is None for row in rows)
        return scores


def _group(questions: Sequence[Question], by: str) -> list[tuple[Any, list[int]]]:
    """Each value of the column, with the numbers of its rows."""
    groups = defaultdict(list)
    for number, ((where, fields), _, _) in enumerate(questions):
        if normalized_name(by) not in fields:
            raise UserError(f"{where}: no column '{by}' among {list(fields)}, which by asks for")
        groups[json.dumps(fields[normalized_name(by)], default=str)].append(number)
    return sorted(((json.loads(value), rows) for value, rows in groups.items()), key=lambda group: _order(group[0]))


def _order(value: Any) -> tuple[float, str]:
    """Numbers by their size, also where a table holds them as text; then the rest."""
    try:
        return float(value), ""
    except (TypeError, ValueError, OverflowError):
        return math.inf, str(value)
