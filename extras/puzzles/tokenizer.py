"""A puzzle's tokenizer: a character a token. It also knows how its model is asked, and how that answers."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from model import LanguageModel, ModelConfig
from support import board
from support.data.char_tokenizer import CharTokenizer
from support.data.settings import TASK
from support.data.tokenizer import OURS, Tokenizer
from support.errors import UserError, blaming
from support.generate import Decoding
from support.kernels import autocast_for

if TYPE_CHECKING:
    from tasks import Task

CELLS = "cells"  # its name if the model was trained on a file of boards; else that is the task's, as in task:sudoku
BLANK, DIGITS = ".", "123456789"
ONE_CHARACTER = "a cell must be one character, such as . or 0 for a blank"


class Filled(NamedTuple):
    """What a model says under a puzzle's inputs."""

    text: str | None  # with a space where nothing is asked; None: the model has `is_done`, and its loops ran out first
    depths: list[int]  # the loops of each character
    figures: dict[str, float]  # the model's own


class PuzzleTokenizer(CharTokenizer):
    """Its one special token starts a task's problem, and ends an answer that is written out."""

    is_for_puzzles = True

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self._stored = json.loads(files[OURS])
        self.name, self.bos = self._stored["task"], self.eos

    def _of_the_task(self, field: str) -> Any:
        """Release 0.4 did not store these, and boards have no task."""
        return (
            self._stored[field]
            if field in self._stored
            else self.name != CELLS and getattr(find_task(self.name), field)
        )

    def start(self) -> list[int]:
        return Tokenizer.start(self)

    @property
    def answers_in_place(self) -> bool:
        return not self._of_the_task("feeds_back")

    def has_start_token(self, config: ModelConfig) -> bool:
        return not config.grid and self.name != CELLS

    def as_read(self, text: str, config: ModelConfig) -> str:
        if not self.answers_in_place:
            return text
        with blaming("the prompt "):
            return self.with_blanks(as_cells(text, config.grid))

    def with_blanks(self, cells: str) -> str:
        """Sudoku's blank is written as . or as 0, and is always . to the model."""
        is_sudoku = BLANK in self.chars and set(self.chars) <= set(BLANK + DIGITS)
        return cells.replace("0", BLANK) if is_sudoku else cells

    def other_spellings(self) -> dict[str, str]:
        ignored = dict.fromkeys("\r\n\t " if self.answers_in_place else "", "")
        return {char: same for char, same in (ignored | {"0": self.with_blanks("0")}).items() if char not in self.chars}

    @torch.inference_mode()
    def fill_in(self, model: LanguageModel, prompt: list[int], how: Decoding) -> Filled:
        inputs, n_loops = self.decode(prompt), how.n_loops or model.config.default_depth()
        tokens = torch.tensor([prompt if self.has_start_token(model.config) else prompt[1:]], device=model.head.device)
        with autocast_for(model.head):
            out = model.hidden(*model.embed(tokens), [n_loops], None)
            logits = model.apply_head(model.norm(out.states[0, -len(inputs) :]))  # (T, V)
        said = self.decode(how.choose(logits[:, : self.eos]).tolist())
        unasked = self._of_the_task("unasked") or ""
        text = "".join(" " if char in unasked else answer for char, answer in zip(inputs, said, strict=True))
        depths = [1] * len(text) if out.depth is None else out.depth[0, -len(text) :].long().tolist()
        figures = {name: values.item() for name, values in (out.figures or {}).items()}
        ran_out = out.is_done is not None and not out.is_done
        return Filled(None if ran_out else text, depths, figures)


def name_of(data: str) -> str:
    """As a run records it. A task's file is known by its name, as a model's is."""
    return TASK + Path(data.removeprefix(TASK)).name


def find_task(data: str) -> "Task":
    """One in a file of its own has been imported by loading/model_files.py."""
    from tasks import TASKS, Task  # not sooner: a program that uses none may have a tasks.py of its own

    if (name := name_of(data).removeprefix(TASK)) not in TASKS:
        raise UserError(f"data={data}: there is no task {name!r} in tasks.py; there are {', '.join(TASKS)}")
    if not isinstance(TASKS[name], Task):
        raise UserError(f"data={data}: its line in TASKS should be Task(function, alphabet)")
    return TASKS[name]


def as_cells(text: str, grid: str) -> str:
    """Line breaks are never cells. Spaces and ruled lines are, unless the board has its size only without them."""
    readings = [re.sub(layout, "", text) for layout in (r"[\r\n]", r"\s", r"[\s|+]|-(?!\d)")]
    fitting = [cells for cells in readings if not grid or len(cells) == board.cells(grid)]
    if not fitting:
        besides = f" ({len(readings[1])} without its spaces)" * (readings[1] != readings[0])
        size = f"grid={grid} has {board.cells(grid)} cells"
        raise UserError(f"has {len(readings[0])} characters{besides}, but {size}, and {ONE_CHARACTER}")
    return fitting[0]
