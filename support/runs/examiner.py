"""eval.py --generate: answering rows, grading the answers, and printing the results. `s` is eval.py's settings."""

import json
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from model import LanguageModel
from support.batches import Layout
from support.cache import _bytes_a_token
from support.data.chat import Chat
from support.data.grading import Grader
from support.data.questions import _has_choices, encode_prompts
from support.data.responses import Response, note_cut_off, write_responses
from support.data.tokenizer import Tokenizer
from support.errors import note, show
from support.evaluate import evaluate_depths
from support.generate import Completion, Decoding, _drafting, _unescaped, complete_all
from support.runs.held_out import HeldOut


class _Examiner:
    """Generates an answer to each row, and grades it. Bad rows are refused before the model is loaded."""

    def __init__(self, s: Any, data: HeldOut, tokenizer: Tokenizer) -> None:
        self.s, self.data, self.chat = s, data, Chat(tokenizer)
        self.grader = Grader(data.questions, s.extract, s.by, s.compare)
        self.prompts = encode_prompts(data.questions, self.chat)
        self.until = _unescaped(s.until)
        if self.until and s.compare == "text" and (count := sum(self.until in text for text in self.grader.references)):
            note(f"warning: {count:,} references hold the text of until, so no answer can equal them")

    def run(self, model: LanguageModel, layout: Layout, depths: Sequence[int], at_once: int) -> None:
        s, tokenizer, rows = self.s, self.chat.tokenizer, self.data.rows
        _seed(s.seed)
        forced = evaluate_depths(model, tokenizer, rows, layout, None, depths, s.cached) if rows else [{}] * len(depths)
        answers = {}
        for n_loops, scores in zip(depths, forced, strict=True):
            _seed(s.seed)
            with layout.world.autocast():
                how = Decoding(s.max_new_tokens, n_loops=n_loops, until=[self.until], drafting=_drafting(s))
                answers[n_loops] = complete_all(model, tokenizer, self.prompts, how, at_once)
            on_references = {key: scores[key] for key in ("loss", "accuracy") if scores}
            more = on_references | {"seq_len": layout.seq_len} | _cache_size(s, model, n_loops)
            self._report(n_loops, answers[n_loops], more)
            if how.drafting:
                note(how.drafting.describe())
        if s.out:
            write_responses(s.out, (line for n_loops in answers for line in self._lines(n_loops, answers[n_loops])))

    def _as_graded(self, answers: list[Completion]) -> list[Completion]:
        """Some chat templates end the prompt with <think>, so that the answer begins inside the thinking."""
        opened = (self.chat.tokenizer.decode(prompt[-16:]).rstrip().endswith("<think>") for prompt in self.prompts)
        starts = ("<think>" if is_open else "" for is_open in opened)
        return [answer._replace(text=start + answer.text) for start, answer in zip(starts, answers, strict=True)]

    def _report(self, n_loops: int, answers: list[Completion], more: dict[str, float]) -> None:
        s, grader, answers = self.s, self.grader, self._as_graded(answers)
        line = {"n_loops": n_loops} | grader.scores(range(len(answers)), answers)
        line |= {"mean_depth": statistics.fmean(depth for answer in answers for depth in answer.depths)} | more
        _print(s, line)
        column = f"by_{s.by}" if s.by in line else str(s.by)
        for value, rows in grader.groups:
            _print(s, {"n_loops": n_loops, column: value} | grader.scores(rows, answers))
        note_cut_off(answers, s.max_new_tokens)
        for remark in grader._remarks(answers):
            note(remark)

    def _lines(self, n_loops: int, answers: list[Completion]) -> Iterator[Response]:
        for i, (question, graded) in enumerate(zip(self.data.questions, self._as_graded(answers), strict=True)):
            verdict = {"n_loops": n_loops, "reference": question.reference, "correct": self.grader.is_right(i, graded)}
            if _has_choices(question):
                verdict["shown_prompt"] = question.prompt.messages[-1]["content"]
            yield Response(question.row, answers[i].text.strip(), answers[i].cut_off, verdict)


def _cache_size(s: Any, model: LanguageModel, n_loops: int) -> dict[str, int]:
    return {"cache_bytes": _bytes_a_token(model, n_loops)} if s.cached else {}


def _seed(seed: int) -> None:
    """Before each measurement, so that none depends on those before it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _print(s: Any, row: dict[str, Any]) -> None:
    show(json.dumps(row) if s.json else " | ".join(f"{_cell(key)} {_cell(value)}" for key, value in row.items()))


def _cell(value: Any) -> str:
    """A user's text is quoted if it could pass for more lines or columns."""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() and "|" not in text else repr(text).replace("|", r"\x7c")
