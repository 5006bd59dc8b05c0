"""One board filling in, loop by loop: what eval.py --trace saves of it, and how plot.py draws that."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from model import LanguageModel
from support.board import box_shape, shape
from support.data.sequences import Example
from support.data.tokenizer import Tokenizer
from support.errors import printable

_FRAMES = 5  # besides the puzzle
_SURE = 0.9  # a cell is filled in once the model gives one answer this probability
_RIGHT, _WRONG = "#0072B2", "#D55E00"


@torch.no_grad()
def traced_board(model: LanguageModel, tokenizer: Tokenizer, example: Example, n_loops: int) -> dict[str, Any]:
    probabilities = model.trace(torch.tensor(example.inputs), n_loops).logits[:, 0, :, : tokenizer.eos].softmax(-1)
    confidence, ids = probabilities.cpu().max(-1)  # (loops, cells)
    return {
        "grid": model.config.grid,
        "question": tokenizer.decode(example.inputs),
        "answer": "".join(" " if i < 0 else tokenizer.decode([i]) for i in example.targets),
        "said": [tokenizer.decode(loop) for loop in ids.tolist()],
        "confidence": confidence.double().round(decimals=3).tolist(),
    }


def draw_board(board: dict[str, Any], axes: Any) -> None:
    """The puzzle, and then some loops up to the first at which all its cells are filled in."""
    is_full = [min(confidence) >= _SURE for confidence in board["confidence"]]
    last = is_full.index(True) + 1 if any(is_full) else len(is_full)
    loops = [0, *sorted({int(np.ceil(last * (i + 1) / _FRAMES)) for i in range(_FRAMES)})]
    axes.set_axis_off()
    for i, loop in enumerate(loops):
        frame = axes.inset_axes([(i + 0.04) / len(loops), 0, 0.92 / len(loops), 1])
        frame.set_title(f"after loop {loop}" if loop else "the puzzle", size=10)
        draw_frame(board, loop, frame)


def draw_frame(board: dict[str, Any], loop: int, axes: Any) -> None:
    rows, columns = shape(board["grid"])
    shade = np.zeros(rows * columns)
    for cell, (given, wanted) in enumerate(zip(board["question"], board["answer"], strict=True)):
        style = {"ha": "center", "va": "center_baseline", "size": 85 / max(rows, columns)}
        if given == wanted:
            axes.text(cell % columns, cell // columns, printable(given), weight="bold", **style)
        elif loop:
            said, shade[cell] = board["said"][loop - 1][cell], board["confidence"][loop - 1][cell]
            if shade[cell] >= _SURE:
                colour = _RIGHT if said == wanted else _WRONG
                axes.text(cell % columns, cell // columns, printable(said), color=colour, **style)
    axes.imshow(shade.reshape(rows, columns) ** 2, cmap="Blues", vmin=0, vmax=5)
    axes.set(xticks=[], yticks=[])

    height, width = rows, columns
    with suppress(ValueError):
        height, width = box_shape(board["grid"])
    for line, count, box in ((axes.axhline, rows, height), (axes.axvline, columns, width)):
        for i in range(1, count):
            line(
                i - 0.5, color="0.8" if i % box else "k", linewidth=0.4 if i % box else 0.8, zorder=1 if i % box else 2
            )
