"""Draw one search of a run of config/sudoku_search.py; with a file of puzzles, also score it with and without guessing.

python bench/sudoku_search.py RUN [--puzzles=FILE] [--puzzle=81_CHARACTERS] [--out=search.png]
"""

import argparse
import time
from typing import Any

import torch
from common import score, table
from matplotlib.figure import Figure

import looplab
from extras.puzzles.picture import draw_frame

HARD = "8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4.."  # by Arto Inkala, 2012
DEPTHS = [2**n for n in range(2, 14)]
MOST_LOOPS = 65_536  # for the puzzle that is drawn. A search's length is a matter of luck, and has a long tail
COURSE_LOOPS = 300  # more can't be told apart
BLUE, ORANGE = "#0072B2", "#D55E00"


@torch.no_grad()
def states_of(run: str, puzzle: str) -> list[Any]:
    """After each loop, up to the one that solves it."""
    model, tokenizer = looplab.load(run, device="cpu")  # one board is too little work for a GPU
    x, pos = model.embed(torch.tensor([tokenizer.prompt(tokenizer.as_read(puzzle, model.config))[1:]]))
    out = model.hidden(x, pos, [MOST_LOOPS], None)
    if not out.is_done:
        raise SystemExit("this model does not solve the puzzle, so there is nothing to draw")
    loops = int(out.depth.max())
    return [each.loop_state for each in model.loop_outputs(x, pos, [loops], None, exits=range(1, loops))]


def moments(states: list[Any]) -> dict[str, int]:
    """The loops to show, counted from 1."""
    tops = [int(state.top) for state in states]
    guess = next((t for t, top in enumerate(tops) if top), None)
    answer = states[-1].logits.argmax(-1).view(81, 1)
    is_wrong = [bool((state.known.view(81, 9).gather(1, answer) < 0).any()) for state in states]
    back = next((t for t in range(1, len(tops)) if tops[t] < tops[t - 1] and is_wrong[t - 1]), None)  # no false alarm
    shown = {"the puzzle": 0}
    if guess:
        shown |= {"deduced, and stuck": guess, "a guess": guess + 1}
    if back:
        shown |= {"a conflict": back, "one guess back": back + 1}
    return shown | {"solved": len(states)}


def draw_search(states: list[Any], puzzle: str, figure: Any) -> None:
    confidence, digits = torch.cat([state.logits for state in states]).softmax(-1).max(-1)  # (loops, 81)
    said = ["".join(map(str, row)) for row in (digits + 1).tolist()]
    board = {"grid": "9x9", "question": puzzle, "answer": said[-1], "said": said, "confidence": confidence.tolist()}
    shown = moments(states)
    for axes, (title, loop) in zip(figure.subplots(1, len(shown)), shown.items(), strict=True):
        draw_frame(board, loop, axes)
        axes.set_title(f"{title} (loop {loop})" if loop else title, size=10)
        is_taken = states[max(loop - 1, 0)].known.view(81, 9).amax(1) > 0
        guessed = [cell for cell in range(81) if is_taken[cell] and puzzle[cell] != said[-1][cell]]
        axes.scatter([c % 9 for c in guessed], [c // 9 for c in guessed], 170, "none", edgecolors="k", linewidths=0.8)


def draw_course(search: list[Any], axes: Any) -> None:
    states = search[:COURSE_LOOPS]
    loops = range(1, len(states) + 1)
    axes.fill_between(loops, [int(state.top) for state in states], step="mid", color="0.85")
    axes.set(xlabel=f"loop, of {len(search):,}", ylabel="open guesses (grey)", xlim=(1, len(states)), ylim=0)
    axes.yaxis.get_major_locator().set_params(integer=True)
    conflict = axes.twinx()
    conflict.plot(loops, [float(state.conflict.sigmoid()) for state in states], color=ORANGE, linewidth=1)
    conflict.set(ylabel="P(conflict) (orange)", ylim=(0, 1))


def draw_scores(run: str, puzzles: str, axes: Any) -> None:
    rows = []
    for guessing, depths in (True, DEPTHS), (False, DEPTHS[:-5]):  # deduction has long settled by then
        started = time.perf_counter()
        lines = score(run, f"--data={puzzles}", f"--n_loops={','.join(map(str, depths))}", f"--guessing={guessing}")
        seconds, last = (time.perf_counter() - started) / lines[0]["rows"], lines[-1]
        label, colour = ("with guessing", BLUE) if guessing else ("without", "0.4")
        axes.plot(depths, [line["exact_match"] for line in lines], "o-", label=label, color=colour, markersize=3)
        rows.append(
            [
                label,
                depths[-1],
                *(last[key] for key in ("exact_match", "done_but_wrong", "mean_depth", "guesses")),
                seconds,
            ]
        )
    table(["", "n_loops", "solved", "sure but wrong", "mean loops", "mean guesses", "seconds a puzzle"], rows)
    axes.set(xscale="log", xlabel="loops allowed", ylabel="share solved", ylim=(0, 1.03))
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--puzzles")
    parser.add_argument("--puzzle", default=HARD)
    parser.add_argument("--out", default="search.png")
    options = parser.parse_args()

    figure, states = Figure((13, 4.8), layout="constrained"), states_of(options.run, options.puzzle)
    top, bottom = figure.subfigures(2, 1, height_ratios=[1.15, 1])
    draw_search(states, options.puzzle, top)
    course, *scores = bottom.subplots(1, 2, width_ratios=[2, 1]) if options.puzzles else [bottom.subplots()]
    draw_course(states, course)
    for axes in scores:
        draw_scores(options.run, options.puzzles, axes)
    figure.savefig(options.out, dpi=110)
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()
