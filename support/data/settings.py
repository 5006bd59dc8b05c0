"""The options that say what to train on, and which kind of data that is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from support.data.shards import find_shards
from support.errors import note, require
from support.options import Options, derived, inert_if

TASK = "task:"
MOST_COMPARED = 1 << 22  # validation tokens that are looked for in the training text
_A_FEW_LINES = 1000  # characters

_OF_CHATS = ("packing", "chat_template", "chat_template_kwargs")
PROBLEMS = ("boards", "task", "labels")  # the kinds of data whose sequences are solved or not
ROW_OPTIONS = ("test_fraction", "prompt_column", "response_column", *_OF_CHATS)
_OF_TEXT = ("max_tokens", "min_chars", "shard_tokens")
_OF_FILES = ("val_fraction", "text_column", "encoding", "guess_splits", *_OF_TEXT)


@dataclass(frozen=True)
class DataSettings(Options):
    data: str = ""  # a file, folder, glob, URL, Hub dataset (owner/name[:subset]), stdlib, or a folder of shards
    train_on: Literal["text", "assistant", "all", "cells", "label"] = "text"  # cells: boards; label: stories
    val_data: str | None = None  # validation data; none: the data's own split, or val_fraction of it
    val_fraction: float = 0.1  # the fraction that is held out when there is no validation data
    allow_overlap: bool = False  # train although much of the validation text is in the training text
    encoding: str | None = None  # of files that are neither UTF-8 nor UTF-16, such as cp1252
    data_dir: str = "data"  # where shards and downloads are kept
    guess_splits: bool = True  # by the names of files and folders, such as valid.txt
    tokenizer: str | None = None  # gpt2, bytes, char, words or a pretrained model; none: the data's, a base's or gpt2
    seed: int = 42  # of the weights, the order of the data, the depths and dropout

    # Text
    text_column: str | None = None  # the column that holds the text; none: text, content, document or body
    max_tokens: int | None = None  # stop reading the corpus after this many training tokens
    min_chars: int = 0  # leave out shorter documents
    shard_tokens: int = 100_000_000  # a shard ends soon after this many tokens

    # Rows with answers: chats and boards
    test_fraction: float = 0.1  # the fraction that is held out for a test at the end, unless the data has its splits
    prompt_column: str | None = None  # with response_column, for rows whose columns have other names
    response_column: str | None = None  # the column of the answers
    packing: bool = True  # pack chat examples end to end; false: pad them
    chat_template: str | None = None  # a file, a model, plain or raw; none: the model's own
    chat_template_kwargs: dict[str, Any] | None = None  # a JSON object of variables for the template

    # Puzzles
    difficulty: int | str = "2..12"  # of the problems of data=task:NAME: a number, or a range to draw from
    names: str | None = None  # with tokenizer=words, a regular expression for the words that are names
    augment: Literal["sudoku", "square", "transitive"] | None = None  # boards' symmetries; transitive: join stories
    neutral_answer: str | None = None  # with augment=transitive, the answer that is no step, such as overlap
    reveal: float = 0.0  # in training, up to this fraction of a board's cells show their answers, and mostly far fewer

    # Not an option. A stored run keeps the rules that it began with, such as those of its splits: see upgrade.py
    rules: int = derived(3)

    def __post_init__(self) -> None:
        require(self.data, "data is not set: give --data=PATH, or a config file")
        self.require_positive("max_tokens", "shard_tokens")
        self.at_least(0, "seed")
        require(0 < self.val_fraction < 1, f"val_fraction={self.val_fraction} must be between 0 and 1")
        require(0 <= self.reveal <= 1, f"reveal={self.reveal} must be between 0 and 1")
        if self.train_on != "text":
            is_some_left = 0 <= self.test_fraction < 1 - self.val_fraction
            require(is_some_left, "test_fraction and val_fraction leave nothing to train on")
            are_paired = bool(self.prompt_column) == bool(self.response_column)
            require(are_paired, "give prompt_column and response_column together")
            require(not (self.text_column and self.prompt_column), "give text_column or prompt_column, not both")

    @property
    def predates_0_4(self) -> bool:
        return self.rules < 2

    @property
    def predates_0_5(self) -> bool:
        return self.rules < 3

    @cached_property
    def kind(self) -> Literal["text", "shards", "chat", "boards", "task", "labels"]:
        if self.train_on == "label":
            return "labels"
        if self.train_on in ("assistant", "all"):
            return "chat"
        if self.data.startswith(TASK):
            return "task"
        if self.train_on == "cells":
            return "boards"
        return "shards" if find_shards(self.data) else "text"

    def refuse_overlap(self, shared: int, n_val: int, chars_per_token: int) -> None:
        """Of n_val validation tokens, so many are in the training text too."""
        if self.allow_overlap or self.predates_0_4 or shared * chars_per_token < _A_FEW_LINES:
            return
        n_val = min(n_val, MOST_COMPARED)
        overlap = f"{shared / n_val:.0%} of the held-out text ({shared:,} of {n_val:,} tokens) is in the training text"
        way_out = "Take it out of the data, hold out other data, or pass --allow_overlap=True"
        require(shared < n_val / 3, f"{overlap}, so its loss would be too low. {way_out}")
        if shared > n_val / 20:
            note(overlap)

    def inert(self) -> dict[str, str]:
        kind, is_a_task = self.kind, self.data.startswith(TASK)
        has_cells = kind in ("boards", "task")
        return (
            inert_if(self.val_data, "val_data", "val_fraction")
            | inert_if(not is_a_task, "data that is not a task", "difficulty")
            | inert_if(kind == "shards", "data that is in shards already", *_OF_FILES, "val_data")
            | inert_if(kind == "chat", f"train_on={self.train_on}", *_OF_TEXT)
            | inert_if(kind in PROBLEMS, "puzzles", *_OF_TEXT, *_OF_CHATS, "allow_overlap", "text_column")
            | inert_if(is_a_task, "a task, which is generated", *_OF_FILES, *ROW_OPTIONS)
            | inert_if(has_cells, "boards or generated problems, whose tokens are characters", "tokenizer")
            | inert_if(kind != "labels", "data that is not for train_on=label", "names", "neutral_answer")
            | inert_if(
                kind in ("text", "shards"), "train_on=text; rows with answers take train_on=assistant", *ROW_OPTIONS
            )
            | inert_if(kind not in PROBLEMS, f"train_on={self.train_on}; boards take train_on=cells", "augment")
            | inert_if(not has_cells, f"train_on={self.train_on}; boards take train_on=cells", "reveal")
        )
