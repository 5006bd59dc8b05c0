"""Answering rows: eval.py's, whose answers are graded, and sample.py's."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from model import LanguageModel, ModelConfig
from support.chat.examples import Chats, Encoder
from support.chat.grading import Grader
from support.chat.questions import Question, encode_prompts, question_of, read_questions, rows_of
from support.chat.rendering import Chat
from support.chat.responses import Response, check_out, write_responses
from support.data.dataset import Data
from support.data.records import Record
from support.data.rows import Columns, Row, without_our_columns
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
    s: eval.Settings, records: list[Record], named: DataSettings, config: ModelConfig, tokenizer: Tokenizer
) -> HeldOut:
    """Posed, rendered and labelled as in training."""
    columns, chat = named.columns, Chat(tokenizer, variables=s.chat_template_kwargs)
    questions = read_questions(records, columns, f"data={s.data}", chat)[: s.limit] if s.generate else []
    encoder = Encoder(named, chat, config.seq_len, config.vocab_size)
    own = (without_our_columns(record, columns) if isinstance(record, Row) else record for record in records)
    chats = Chats(encoder.encode(encoder.read(own)))
    for line in encoder.ledger.lines():
        note(f"for the loss: {line}")
    require(chats or s.generate, f"data={s.data} leaves no answers to score")
    return HeldOut(chats, questions=questions)


def own_questions(s: eval.Settings, data: Data, columns: Columns, tokenizer: Tokenizer) -> list[Question]:
    """Those that the run held out."""
    posed, chat = data.posed[s.split or "val"][: s.limit], Chat(tokenizer, variables=s.chat_template_kwargs)
    require(all(posed), f"generate needs rows with answers, and {s.model} was trained on text; give --data")
    return [question_of(each, columns, chat) for each in posed]


class Exam:
    """eval.py --generate. Made before the model is loaded, so that bad rows are refused at once."""

    def __init__(self, s: eval.Settings, questions: Sequence[Question], trained: Stored, tokenizer: Tokenizer) -> None:
        if s.out:
            check_out(s.out, [s.data, *trained.data_names()])
        self.questions, self.chat = questions, Chat(tokenizer, variables=s.chat_template_kwargs)
        self.grader = Grader(questions, s.extract, s.by, s.compare)
        self.prompts = encode_prompts(questions, self.chat, trained.config)
        self.responses: list[Response] = []  # at all depths so far
        if s.until and (n := sum(unescaped(s.until) in text for text in self.grader.texts)):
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
    questions, chat = _read_prompts(s, tokenizer), s.chat
    if chat is None and (s.chat_template_kwargs or not all(question.is_one_turn() for question in questions)):
        note("the prompts go through the chat template")
        chat = True
    encoder = Chat(tokenizer, variables=s.chat_template_kwargs) if chat else tokenizer
    prompts = encode_prompts(questions, encoder, stored.config)
    model = stored.load(world)
    torch.manual_seed(s.seed)
    with world.autocast(), explain_out_of_memory("lower micro_batch"):
        answers = complete_all(model, getattr(encoder, "tokenizer", tokenizer), prompts, how, s.micro_batch)
    pairs = zip(questions, answers, strict=True)
    write_responses(s.out, [Response(q.row, a.text.strip() if chat else a.text, a.cut_off, {}) for q, a in pairs])
    _note_cut_off(answers, how, tokenizer.answers_in_place)


def _read_prompts(s: sample.Settings, tokenizer: Tokenizer) -> list[Question]:
    named = DataSettings(str(s.prompts), encoding=s.encoding, guess_splits=False, prompt_column=s.prompt_column)
    readers = open_source(named, named.columns.names(tokenizer.answers_in_place)).splits()
    records = [record for read in readers.values() for record in read()]
    if tokenizer.answers_in_place:
        from support.puzzles.boards import as_prompts

        given = as_prompts(rows_of(records, named.columns), named.columns, tokenizer)
        flat = read_questions([prompt for _, prompt in given], named.columns, named.data)
        questions = [question._replace(row=row) for question, (row, _) in zip(flat, given, strict=True)]
    else:
        questions = read_questions(records, named.columns, named.data)
    for question in questions if s.system else []:
        if question.prompt.messages[0]["role"] == "system":
            raise UserError(f"{question.row.where}: this row has a system prompt of its own, so system can't be used")
        question.prompt.messages.insert(0, {"role": "system", "content": s.system})
    return [question for question in questions for _ in range(s.num_samples)]


def _note_cut_off(answers: Sequence[Completion], how: Decoding, in_place: bool = False) -> None:
    if count := sum(answer.cut_off for answer in answers):
        limit = "n_loops, and are empty" if in_place else f"max_new_tokens={how.max_new_tokens}"
        note(f"{count:,} of {len(answers):,} answers were cut off by {limit}")
