"""Answering rows: eval.py's, whose answers are graded, and sample.py's."""

import statistics
from collections.abc import Sequence
from typing import Any

from extras.chat.examples import Chats, Encoder
from extras.chat.grading import Grader
from extras.chat.questions import Question, encode_prompts, read_questions, rows_of
from extras.chat.rendering import Chat
from extras.chat.responses import Response
from model import LanguageModel, ModelConfig
from support.data.readers import splits_of
from support.data.records import Record
from support.data.rows import Columns, Row, without_our_columns
from support.data.settings import DataSettings
from support.data.sources import sources_of
from support.data.tokenizer import Tokenizer
from support.errors import UserError, note
from support.evaluate import Scores
from support.generate import Completion, Decoding, complete_all


def rows_to_score(records: list[Record], named: DataSettings, chat: Chat, config: ModelConfig) -> Chats:
    """Rendered and labelled as in training."""
    encoder = Encoder(named, chat, config.seq_len, config.vocab_size)
    own = (without_our_columns(row, Columns.of(named)) if isinstance(row, Row) else row for row in records)
    chats = Chats(encoder.encode(encoder.read(own)))
    for line in encoder.ledger.lines():
        note(f"for the loss: {line}")
    return chats


class Exam:
    """eval.py --generate. Made before the model is loaded, so that bad rows are refused at once."""

    def __init__(self, questions: Sequence[Question], chat: Chat, grader: Grader, config: ModelConfig) -> None:
        self.questions, self.chat, self.grader = questions, chat, grader
        note(f"the answers are compared as {grader.way}; --compare chooses another way")
        self.prompts = encode_prompts(questions, chat, config)
        self.responses: list[Response] = []  # at all depths so far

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
        note_cut_off(answers, how)
        for remark in grader.remarks(graded):
            note(remark)
        mean_depth = statistics.fmean(depth for answer in answers for depth in answer.depths)
        by_value = [(value, grader.scores(rows, graded)) for value, rows in grader.groups]
        return grader.scores(range(len(graded)), graded) | {"mean_depth": mean_depth}, by_value


def read_prompts(named: DataSettings, system: str, tokenizer: Tokenizer) -> list[Question]:
    """For sample.py --prompts."""
    columns = Columns.of(named)
    readers = splits_of(named, sources_of(named)[0], columns.names(tokenizer.answers_in_place))
    records = [record for read in readers.values() for record in read()]
    if tokenizer.answers_in_place:
        from extras.puzzles.boards import as_prompts
        from extras.puzzles.labels import as_stories

        rows = rows_of(records, columns)
        given = as_stories(rows, named) if tokenizer.reads_words else as_prompts(rows, columns, tokenizer)
        flat = read_questions([prompt for _, prompt in given], columns, named.data)
        questions = [question._replace(row=row) for question, (row, _) in zip(flat, given, strict=True)]
    else:
        questions = read_questions(records, columns, named.data)
    for question in questions if system else []:
        if question.prompt.messages[0]["role"] == "system":
            raise UserError(f"{question.row.where}: this row has a system prompt of its own, so system can't be used")
        question.prompt.messages.insert(0, {"role": "system", "content": system})
    return questions


def note_cut_off(answers: Sequence[Completion], how: Decoding, in_place: bool = False) -> None:
    if count := sum(answer.cut_off for answer in answers):
        limit = "n_loops, and are empty" if in_place else f"max_new_tokens={how.max_new_tokens}"
        note(f"{count:,} of {len(answers):,} answers were cut off by {limit}")
