"""A task or a file of boards as a run's data, and how boards are varied in training."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np

from extras.puzzles.boards import Board, check_sudokus, open_boards
from extras.puzzles.problems import Problems, read_difficulty, tokenizer_of
from model import ModelConfig
from support.board import box_shape
from support.data.sequences import NO_TARGET, Data, Example, Sequences, hash_ints
from support.data.settings import DataSettings
from support.data.tokenizer import Tokenizer
from support.errors import UserError, blaming, note, require
from support.symmetries import square_symmetries, sudoku_symmetry

_VAL_PROBLEMS = 512


def open_puzzles(s: DataSettings, config: ModelConfig, tokenizer: Tokenizer | None) -> Data:
    grid = config.grid
    if s.augment:
        with blaming(f"augment={s.augment} can't be used: "):
            require(grid, "give the board's size, as in grid=9x9")
            (box_shape if s.augment == "sudoku" else square_symmetries)(grid)
    data = _open_task(s, config, tokenizer) if s.kind == "task" else open_boards(s, config, tokenizer)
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
    tokenizer, difficulties = tokenizer_of(s.data, tokenizer), read_difficulty(s.difficulty)
    train = Problems(s.data, difficulties, s.seed, grid=config.grid)
    val = Problems(s.data, difficulties, count=_VAL_PROBLEMS, grid=config.grid)
    data = Data(tokenizer, train, val, val.fingerprint(), targets_are_inputs=train.task.feeds_back)

    hardest = Problems(s.data, difficulties[-1:], grid=config.grid)
    longest = max(hardest.size(i)[0] for i in range(16))
    if longest > config.seq_len:
        raise UserError(
            f"seq_len={config.seq_len} is too short: a problem of difficulty {difficulties[-1]} has {longest} tokens"
        )
    if s.augment == "sudoku" and tokenizer.answers_in_place:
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
