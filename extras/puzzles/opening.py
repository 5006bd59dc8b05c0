"""A task or a file of boards as a run's data, and how boards are varied in training."""

from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np

from extras.puzzles.boards import Board, check_sudokus, open_boards
from extras.puzzles.labels import open_labels
from extras.puzzles.problems import Problems, read_difficulty
from model import ModelConfig
from support.board import box_shape
from support.data.sequences import ENDLESS, NO_TARGET, Data, Example, Sequences, hash_ints
from support.data.settings import TASK, DataSettings
from support.data.tokenizer import Tokenizer
from support.data.word_tokenizer import numbered, word_tokenizer
from support.errors import UserError, blaming, note, require
from support.symmetries import square_symmetries, sudoku_symmetry

_VAL_PROBLEMS = 512


def open_puzzles(s: DataSettings, config: ModelConfig, tokenizer: Any) -> Data:
    if s.kind == "labels":
        fits = not tokenizer or (tokenizer.reads_words and s.names in (None, tokenizer.names))
        require(fits, "train_on=label needs a model that was trained with it, and with the same names")
        require(s.tokenizer in (None, "words"), f"train_on=label takes tokenizer=words, and not {s.tokenizer}")
        if not s.data.startswith(TASK):
            return open_labels(s, config.seq_len, tokenizer)
    joins = s.augment == "transitive" or s.neutral_answer
    require(not joins, "augment=transitive and neutral_answer are for a file of stories, with train_on=label")
    grid = config.grid
    if s.augment:
        with blaming(f"augment={s.augment} can't be used: "):
            require(grid, "give the board's size, as in grid=9x9")
            (box_shape if s.augment == "sudoku" else square_symmetries)(grid)
    data = open_boards(s, config, tokenizer) if s.kind == "boards" else _open_task(s, config, tokenizer)
    if not (s.augment or s.reveal):
        return data

    are_boards = data.tokenizer.answers_in_place and (grid or s.train_on == "cells")
    require(are_boards, f"augment and reveal are for boards, as of train_on=cells, and not for data={s.data}")
    sample = [data.train[i] for i in range(min(len(data.train), 64))]
    answers = {i for each in sample for i in each.targets.tolist()}
    asked = {i for each in sample for i in each.inputs[each.targets != NO_TARGET].tolist()}
    if s.reveal and asked <= answers:
        note("warning: reveal writes answers over inputs, but these have no blanks, so it changes what is asked")
    return replace(data, train=_Varied(data.train, s, grid))  # validation and test boards stay as they are


def _open_task(s: DataSettings, config: ModelConfig, tokenizer: Tokenizer | None) -> Data:
    require(not s.val_data, f"val_data has no effect with data={s.data}, which generates its own")
    difficulties = read_difficulty(s.difficulty)
    if s.kind == "labels" and not tokenizer:
        sample = Problems(s.data, difficulties, seed=0)
        require(not sample.task.alphabet, f"data={s.data} has an alphabet, so it is no task for train_on=label")
        problems = [numbered(*sample.pose(i)[1][:2], s.names) for i in range(_VAL_PROBLEMS)]
        tokenizer = word_tokenizer(sample.data, s.names, problems)
    train = Problems(s.data, difficulties, s.seed, ENDLESS, config.grid, tokenizer)
    val = Problems(s.data, difficulties, None, _VAL_PROBLEMS, config.grid, tokenizer)
    data = Data(train.tokenizer, train, val, val.fingerprint(), targets_are_inputs=train.task.feeds_back)

    hardest = Problems(s.data, difficulties[-1:], None, ENDLESS, config.grid, tokenizer)
    longest = max(hardest.size(i)[0] for i in range(16))
    if longest > config.seq_len:
        raise UserError(
            f"seq_len={config.seq_len} is too short: a problem of difficulty {difficulties[-1]} has {longest} tokens"
        )
    if s.augment == "sudoku" and train.tokenizer.answers_in_place:
        check_sudokus([Board(f"data={s.data}", *train.pose(i)[1][:2]) for i in range(16)], config.grid)
    return data


@dataclass
class _Varied(Sequences):
    """Boards under `augment` and `reveal`. Index i + epoch * len is board i, varied by a function of (seed, index)."""

    unvaried: Sequences
    s: DataSettings
    grid: str

    def __len__(self) -> int:
        return len(self.unvaried)

    def size(self, i: int) -> tuple[int, int]:
        return self.unvaried.size(i % len(self))

    def index_at(self, position: int, seed: int) -> int:
        return super().index_at(position, seed) + position // len(self) * len(self)

    def __getitem__(self, i: int) -> Example:
        board, rng = self.unvaried[i % len(self)], Random(hash_ints(self.s.seed, i))
        inputs, targets = board.inputs.copy(), board.targets
        if self.s.augment == "square":
            cells = rng.choice(square_symmetries(self.grid))
            inputs, targets = inputs[cells], targets[cells]
        elif self.s.augment == "sudoku":
            cells, digits = sudoku_symmetry(self.grid, rng), np.unique(targets).tolist()
            renamed = np.arange(max(inputs.max(), targets.max()) + 1)
            renamed[digits] = rng.sample(digits, len(digits))
            inputs, targets = renamed[inputs[cells]], renamed[targets[cells]]

        # Squaring makes most boards nearly as hard as they were, and leaves some easy ones to learn the rules from
        asked = np.flatnonzero(targets != NO_TARGET).tolist()
        shown = rng.sample(asked, int(self.s.reveal * rng.random() ** 2 * len(asked)))
        inputs[shown] = targets[shown]
        return board._replace(inputs=inputs, targets=targets)
