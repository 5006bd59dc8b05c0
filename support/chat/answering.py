"""Answering rows: eval.py's, whose answers are graded, and sample.py's."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from model import LanguageModel, ModelConfig
from support.chat.examples import Chats, Encoder
from support.chat.grading import Grader
from support.chat.questions import Question, encode_prompts, read_questions
from support.chat.references import pose
from support.chat.rendering import Chat
from support.chat.responses import Response, check_out, write_responses
from support.data.records import Record
from support.data.rows import Columns, Row
from support.data.settings import DataSettings
from support.data.sources import open_source
from support.data.tokenizer import Tokenizer
from support.errors import UserError, note, require
from support.evaluate import Scores
from support.generate import Completion, Decoding, complete_all, unescaped
from support.hardware import World
from support.held_out import HeldOut
from support.loading import Stored
from support.script import explain_out_of_memory

if TYPE_CHECKING:
    import eval
    import sample


def rows_to_score(
    s: eval.Settings, records: list[Record], columns: Columns, config: ModelConfig, tokenizer: Tokenizer
) -> HeldOut:
    """Rendered and labelled as in training."""
    questions = read_questions(records, columns, f"data={s.data}", Chat(tokenizer))[: s.limit] if s.generate else []
    rows = [record for record in records if isinstance(record, Row)]
    posed = pose(rows, columns, graded=True, shows_choices=s.generate)
    if count := sum(bool(each.accepted) and not each.has_choices for each in posed):
        note(f"{count:,} rows list their accepted answers; any of them is right, and the loss is that of the first")
    texts = [record for record in records if not isinstance(record, Row)]
    encoder = Encoder(Chat(tokenizer), columns, config.seq_len)
    chats = Chats(encoder.encode_all([*(each.row for each in posed), *texts]))
    for line in encoder.ledger.lines():
        note(f"for the loss: {line}")
    require(chats or s.generate, f"data={s.data} leaves no answers to score")
    return HeldOut(chats, questions=questions)


class Exam:
    """eval.py --generate. Made before the model is loaded, so that bad rows are refused at once."""

    def __init__(self, s: eval.Settings, questions: Sequence[Question], trained: Stored, tokenizer: Tokenizer) -> None:
        if s.out:
            check_out(s.out, [s.data, *trained.data_names()])
        self.questions, self.chat = questions, Chat(tokenizer)
        self.grader = Grader(questions, s.extract, s.by, s.compare)
        self.prompts = encode_prompts(questions, self.chat, trained.config)
        self.responses: list[Response] = []  # at all depths so far
        if (
            s.until
            and s.compare == "text"
            and (n := sum(unescaped(s.until) in text for text in self.grader.references))
        ):
            note(f"warning: {n:,} references hold the text of until, so no answer can equal them")

    def take(self, model: LanguageModel, how: Decoding, micro_batch: int) -> tuple[Scores, list[tuple[Any, Scores]]]:
        """The scores of all rows, and of those of each value of `by`."""
        tokenizer, grader = self.chat.tokenizer, self.grader
        answers, graded = complete_all(model, tokenizer, self.prompts, how, micro_batch), []
        for i, (question, answer) in enumerate(zip(self.questions, answers, strict=True)):
            # Some chat templates end the prompt with <think>, so that the answer begins inside the thinking
            is_thinking = tokenizer.decode(self.prompts[i][-16:]).rstrip().endswith("<think>")
            graded.append(answer._replace(text="<think>" * is_thinking + answer.text))
            verdict = {
                "n_loops": how.n_loops,
                "reference": question.reference,
                "correct": grader.is_right(i, graded[i]),
            }
            if question.has_choices:
                verdict["shown_prompt"] = question.prompt.messages[-1]["content"]
            self.responses.append(Response(question.row, answer.text.strip(), answer.cut_off, verdict))
        _note_cut_off(answers, how)
        for remark in grader.remarks(graded):
            note(remark)
        mean_depth = statistics.fmean(depth for answer in answers for depth in answer.depths)
        by_value = [(value, grader.scores(rows, graded)) for value, rows in grader.groups]
        return grader.scores(range(len(graded)), graded) | {"mean_depth": mean_depth}, by_value


def answer_prompts(s: sample.Settings, stored: Stored, tokenizer: Tokenizer, world: World, how: Decoding) -> None:
    """sample.py --prompts."""
    if s.out:
        check_out(s.out, [s.prompts, *stored.data_names()])
    questions, chat = _read_prompts(s, are_boards=tokenizer.answers_in_place), s.chat
    if chat is None and (stored.answers_rows or not all(question.is_one_turn() for question in questions)):
        note("the prompts go through the chat template")
        chat = True
    encoder = Chat(tokenizer) if chat else tokenizer
    prompts = encode_prompts(questions, encoder, stored.config)
    model = stored.load(world)
    torch.manual_seed(s.seed)
    with world.autocast(), explain_out_of_memory("lower micro_batch"):
        answers = complete_all(model, getattr(encoder, "tokenizer", tokenizer), prompts, how, s.micro_batch)
    pairs = zip(questions, answers, strict=True)
    write_responses(s.out, [Response(q.row, a.text.strip() if chat else a.text, a.cut_off, {}) for q, a in pairs])
    _note_cut_off(answers, how)


def _read_prompts(s: sample.Settings, are_boards: bool) -> list[Question]:
    named = DataSettings(str(s.prompts), encoding=s.encoding, guess_splits=False, prompt_column=s.prompt_column)
    records = [record for read in open_source(named, named.columns.names()).splits().values() for record in read()]
    if are_boards and all(isinstance(record, Row) for record in records):
        from support.puzzles.boards import with_flat_boards

        flat = read_questions(map(with_flat_boards, records), named.columns, named.data)
        as_given: Any = records  # as which they are written out
        questions = [question._replace(row=row) for question, row in zip(flat, as_given, strict=True)]
    else:
        questions = read_questions(records, named.columns, named.data)
    for question in questions if s.system else []:
        if question.prompt.messages[0]["role"] == "system":
            raise UserError(f"{question.row.where}: this row has a system prompt of its own, so system can't be used")
        question.prompt.messages.insert(0, {"role": "system", "content": s.system})
    return [question for question in questions for _ in range(s.num_samples)]


def _note_cut_off(answers: Sequence[Completion], how: Decoding) -> None:
    if count := sum(answer.cut_off for answer in answers):
        note(f"{count:,} of {len(answers):,} answers were cut off by max_new_tokens={how.max_new_tokens}")
