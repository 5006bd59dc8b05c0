"""train_on=label: problems in words, from a file. Each is read whole, and answered in one pass."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from support.data import splits
from support.data.ledger import Ledger, Unread
from support.data.readers import readers_of
from support.data.rows import PROMPTS, RESPONSES, Columns, Row, as_text, normalized_name, parsed, without_our_columns
from support.data.sequences import Data, Example, Sequences, hash_ints
from support.data.settings import DataSettings
from support.data.sources import sources_of
from support.data.word_tokenizer import Numbered, WordTokenizer, numbered, word_tokenizer
from support.errors import blaming, note, require
from support.files import digest


class Labelled(NamedTuple):
    problem: Numbered
    where: str
    key: bytes  # decides whether it is held out. Rows that differ only in their names have the same


@dataclass
class Labels(Sequences):
    problems: list[Numbered]
    tokenizer: WordTokenizer

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, i: int) -> Example:
        return self.tokenizer.example(self.problems[i])


def open_labels(s: DataSettings, seq_len: int, tokenizer: Any) -> Data:
    """`tokenizer` is the model's, if it has been trained before."""
    ledger, names = Ledger(), tokenizer.names if tokenizer else s.names
    readers = readers_of(s, sources_of(s), Columns.of(s).names())
    found = {name: list(_read(read(), s, names, ledger)) for name, read in readers.items()}
    fractions = splits.fractions_to_hold_out(s, readers)
    by_split = splits.of_rows(found, fractions, ledger, s.predates_0_5)
    tokenizer = tokenizer or word_tokenizer("words", names, [row.problem for row in by_split["train"]])
    for problem, where, _ in by_split["train"]:
        require(problem.answer in tokenizer.answers, f"{where}: the answer is not in the model's set, which can't grow")
        require(problem.text.count(" ") < seq_len, f"{where}: the problem has more words than seq_len={seq_len}")
    train, val, test = (_checked(rows, tokenizer, ledger) for rows in by_split.values())

    sizes = f"problems: {len(train):,} train, {len(val):,} val, {len(test):,} test; {len(tokenizer.answers):,} answers"
    report = "\n  ".join([sizes, *ledger.lines()])
    fingerprint = digest([[row.problem for row in rows] for rows in by_split.values()])
    varied = _Chained(train, s) if s.augment or s.neutral_answer else train
    return Data(tokenizer, varied, val, fingerprint, test, targets_are_inputs=False, report=report, held_out=fractions)


def labels_to_score(rows: list[Row], s: DataSettings, tokenizer: Any) -> tuple[Labels, list[Row]]:
    """Also the rows, with a column for their difficulty."""
    ledger = Ledger()
    examples = _checked(_read(rows, s, tokenizer.names, ledger), tokenizer, ledger)
    for line in ledger.lines():
        note(line)
    pairs = zip(rows, examples, strict=True)
    return examples, [row.with_fields({"difficulty": example.difficulty} | row.fields) for row, example in pairs]


def as_stories(rows: Iterable[Row], s: DataSettings) -> list[tuple[Row, Row]]:
    """For sample.py: each row, and one that has only its story and question, as a text."""
    column = normalized_name(s.prompt_column or "prompt")
    return [(row, row.with_fields({column: _take_prompt(Unread(row.fields), s, row.where)})) for row in rows]


def _read(rows: Iterable[Any], s: DataSettings, names: str | None, ledger: Ledger) -> Iterator[Labelled]:
    answers = [normalized_name(s.response_column)] if s.response_column else [*RESPONSES, "label"]
    for row in rows:
        require(isinstance(row, Row), f"data={s.data} is a text; problems come in a table, with question and answer")
        with without_our_columns(row, Columns.of(s)).reading(ledger) as fields:
            prompt = _take_prompt(fields, s, row.where)
            answer = as_text(fields.take(*answers), row.where, "answer")
        require(answer.strip(), f"{row.where}: no answer among {list(row.fields)}; see --response_column")
        with blaming(f"{row.where}: "):
            problem = numbered(prompt, answer, names)
        yield Labelled(problem, row.where, splits.key_of(problem.text.encode(), s))


def _take_prompt(fields: Unread, s: DataSettings, where: str) -> str:
    """The story, which may be a list of sentences, and then the question."""
    question = fields.take(*[normalized_name(s.prompt_column)] if s.prompt_column else PROMPTS)
    require(question, f"{where}: no question among {list(fields)}; see --prompt_column")
    story = fields.take("story", "context", "passage")
    if re.match(r"""\[['"]""", str(story)):  # a table spells out its lists
        story = parsed(story, where, "the story")
    parts = [as_text(part, where, "story").strip() for part in (story if isinstance(story, list) else [story])]
    sentences = [part if part[-1] in ".?!" else f"{part}." for part in parts if part]
    return " ".join([*sentences, as_text(question, where, "question")])


def _checked(rows: Iterable[Labelled], tokenizer: WordTokenizer, ledger: Ledger) -> Labels:
    labels = Labels([], tokenizer)
    for problem, where, _ in rows:
        labels.problems.append(problem)
        for word in tokenizer.unknown_in(problem):
            ledger.add("never seen in training:", "words", f"{where}: {word!r}")
        if problem.answer not in tokenizer.answers:
            ledger.add("counted as wrong:", "rows whose answer was not trained on", where)
    return labels


class _Chained(Labels):
    """augment=transitive: a story that relates A to B is joined to one that relates B to C in the same way.

    The answer for A and C is then the same, and the path to it is longer. The other story may also have the neutral
    answer, or else no long path would end near its start, and a model would rely on that. Indices below len give the
    stories as they are.
    """

    def __init__(self, stories: Labels, s: DataSettings) -> None:
        super().__init__(stories.problems, stories.tokenizer)
        require(s.augment == "transitive", "train_on=label takes only augment=transitive, which neutral_answer needs")
        answers = self.tokenizer.answers
        require(s.neutral_answer in [None, *answers], f"neutral_answer is none of the answers in training, {answers}")
        self.s, self.alike = s, defaultdict[Any, list[Numbered]](list)  # by question and answer
        for story in self.problems:
            question = _sentences(story, "A")[-1]
            require(question.count("A") == 2, "augment=transitive needs two names in every question")
            self.alike[question, story.answer].append(story)

    def index_at(self, position: int, seed: int) -> int:
        return super().index_at(position, seed) + (1 + position // len(self)) * len(self)

    def __getitem__(self, i: int) -> Example:
        own, rng = self.problems[i % len(self)], Random(hash_ints(self.s.seed, i))
        question = _sentences(own, "A")[-1]
        others = self.alike[question, rng.choice([None, own.answer, self.s.neutral_answer])]
        if i < len(self) or not others:
            return self.tokenizer.example(own)
        first, second = rng.sample([own, rng.choice(others)], 2)
        story = [sentence.replace("A1_", "B0_") for sentence in _sentences(first, "A")[:-1]]
        story += _sentences(second, "B")[:-1]
        rng.shuffle(story)
        text = " ".join([*story, question.replace("A1_", "B1_")])
        return self.tokenizer.example(numbered(text, own.answer, names="[AB].*"))


def _sentences(problem: Numbered, letter: str) -> list[str]:
    """With names such as A0_ and A1_, which are then the only words with capitals."""
    text = re.sub(r"<(\d+)>", rf"{letter}\1_", problem.text)
    return re.split("(?<=[.?!]) ", text)
