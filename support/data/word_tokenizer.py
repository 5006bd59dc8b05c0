"""tokenizer=words, for problems whose answer is one of a closed set.

The ids are: N_NAMES names; the ends of a sentence; one for unknown words; the words; the answers; any other answer.
Names are numbered anew in each problem, those of the question first, so it makes no difference how they are spelled.
The question is the last sentence.
"""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import torch

from support.aliases import Model
from support.data.sequences import NO_TARGET, Example
from support.data.tokenizer import OURS, Tokenizer, described
from support.errors import blaming, note, require

N_NAMES = 256
SENTENCE_ENDS = range(N_NAMES, N_NAMES + 3)
_UNKNOWN = SENTENCE_ENDS.stop
_FIRST_WORDS = [*(f"<{i}>" for i in range(N_NAMES)), *".?!", "<unknown>"]
_WORD = re.compile(r"\w+|[^\w\s]")


class Numbered(NamedTuple):
    """A problem with <0>, <1>, ... for its names."""

    text: str  # in lower case, with a space between any two words or signs
    answer: str
    numbers: dict[str, str]  # of the names, as the user spelled them


def numbered(text: str, answer: str, names: str | None) -> Numbered:
    words = _WORD.findall(text)
    question = max((i for i, word in enumerate(words[:-1]) if word in ".?!"), default=0)
    with blaming("names is not a regular expression: ", re.error):
        found = filter(re.compile(names or "").fullmatch, dict.fromkeys(words[question:] + words))
    numbers = {name: f"<{i}>" for i, name in enumerate(found)}
    require(words and len(numbers) <= N_NAMES, f"a problem needs some words, and may have up to {N_NAMES} names")
    answer = _WORD.sub(lambda word: numbers.get(word[0], word[0]), answer.strip())
    return Numbered(" ".join(numbers.get(word, word.lower()) for word in words), answer, numbers)


class Prompt(list[int]):
    numbers: dict[str, str]  # as in Numbered, so that the answer can have the names of the user


class WordTokenizer(Tokenizer):
    is_for_puzzles = reads_words = answers_in_place = True

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        stored = json.loads(files[OURS])
        self.name, self.names, self.answers = stored["task"], stored["names"], stored["answers"]
        self._ids = {word: i for i, word in enumerate(_FIRST_WORDS + stored["words"])}
        self.pieces = [f"{text} ".encode() for text in [*self._ids, *self.answers, "<other>"]]
        self.eos = len(self.pieces) - 1

    def for_task(self, name: str) -> "WordTokenizer":
        return WordTokenizer(described(**json.loads(self.files[OURS]) | {"task": name}))

    def unknown_in(self, problem: Numbered) -> list[str]:
        return [word for word in problem.text.split() if word not in self._ids]

    def example(self, problem: Numbered, difficulty: int = 0) -> Example:
        """The answer is the target of the last word. By default the difficulty is the number of sentences."""
        ids = [self._ids.get(word, _UNKNOWN) for word in problem.text.split()]
        targets = np.full(len(ids), NO_TARGET)
        targets[-1] = len(self._ids) + [*self.answers, problem.answer].index(problem.answer)
        n_sentences = 1 + sum(i in SENTENCE_ENDS for i in ids[:-1])
        return Example(np.array(ids), targets, difficulty or n_sentences, answer_length=1)

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.prompt(text))

    def prompt(self, text: str) -> Prompt:
        problem = numbered(text, "", self.names)
        if unknown := self.unknown_in(problem):
            note(f"the model has never seen these words: {', '.join(dict.fromkeys(unknown))}")
        ids = Prompt(self.example(problem).inputs.tolist())
        ids.numbers = problem.numbers
        return ids

    @torch.inference_mode()
    def fill_in(self, model: Model, prompt: list[int], how: Any) -> tuple[str, list[int], dict[str, float]]:
        """The answer with the prompt's own names, and for each of its characters the loops that it took."""
        logits, depth = model.logits(model.as_ids(prompt), how.n_loops, last=1)
        answer = self.decode(how.choose(logits[0]).tolist()).strip()
        for name, number in getattr(prompt, "numbers", {}).items():
            answer = answer.replace(number, name)
        return answer, [int(depth)] * len(answer), {}


def word_tokenizer(name: str, names: str | None, problems: list[Numbered]) -> WordTokenizer:
    """Of the words and the answers of these problems."""
    words = sorted({word for problem in problems for word in problem.text.split()} - set(_FIRST_WORDS))
    answers = sorted({problem.answer for problem in problems})
    return WordTokenizer(described("words", task=name, names=names, words=words, answers=answers))
