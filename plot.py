"""Draw runs, or a sweep, into one picture.

    python plot.py runs/ultron_small runs/transformer --out=comparison.png
    python plot.py runs/my_sweep --panels=val_loss:flops,val_loss:lr --log=flops --size=5.5x2.4 --out=figure.pdf

By default: validation loss against tokens, FLOPs and seconds; whatever else the models logged; the final result against
each swept option; and what eval.py has saved in the runs. For a sweep, each variant's best setting is drawn. Seeds
become one curve, their mean, in a band from minimum to maximum. So do runs whose names differ only in a final -seedN.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

import csv
import math
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from configurator import Arguments
from extras.curves import Curve, Series, Tables, read_series
from extras.sweeps import folder as sweep_folder
from support.errors import UserError, note, optional, printable, require
from support.files import atomic_write
from support.options import Options
from support.script import run_script

_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's
_DASHES = ["-", "--", ":", "-."]
_STYLE = {
    "text.parse_math": False,  # a $ in a name is a dollar
    "pdf.fonttype": 42,  # TrueType: journals refuse Type 3
    "ps.fonttype": 42,
}
_LABELS = {"tokens": "training tokens", "flops": "training FLOPs", "train_seconds": "seconds of training"}
_LABELS |= {"val_loss": "validation loss", "loss": "training loss", "test_loss": "test loss", "arm": ""}


@dataclass
class Settings(Options):
    out: str = "plot.png"  # the picture; .pdf and .svg work too
    title: str = ""  # above the panels
    max_loss: float | None = None  # the top of the loss axes, to look closely at the end of training
    panels: tuple[str, ...] = ()  # y:x for any two logged or swept names; or just a y, such as val_loss
    labels: str | tuple[str, ...] = ""  # of the curves, in their order, with commas between them
    size: str | tuple[float, ...] = ""  # of the whole picture in inches, as in 5.5x2.4
    log: tuple[str, ...] = ()  # the names whose axes are logarithmic

    def __post_init__(self) -> None:
        if isinstance(self.labels, str):
            one_line = re.sub(r"\r\n?|\n", "\0", self.labels)  # a label may have several lines, but a CSV row can't
            cells = next(csv.reader([one_line], skipinitialspace=True), [])
            self.labels = tuple(cell.replace("\0", "\n") for cell in cells)
        if isinstance(self.size, str):
            is_a_size = re.fullmatch(r"(\d*\.?\d+[x,] ?\d*\.?\d+)?", self.size)
            require(bool(is_a_size), f"size={self.size} should be a width and a height in inches, as in 5.5x2.4")
            self.size = tuple(map(float, re.findall(r"[\d.]+", self.size)))
        fits = len(self.size) in (0, 2) and all(1 <= n <= 100 for n in self.size)
        require(fits, "size takes 1 to 100 inches each way")


class _Panel(NamedTuple):
    table: str  # of a run; or "final", for the summaries of a sweep
    x: str
    y: str
    x_label: str = ""  # empty: by the key
    y_label: str = ""


_PANELS = [
    _Panel("log", "tokens", "val_loss"),
    _Panel("log", "flops", "val_loss"),
    _Panel("log", "train_seconds", "val_loss"),
    _Panel("log", "tokens", "val_exact_match", y_label="validation problems solved"),
    _Panel("sweep", "n_loops", "loss", "loops at test time", "validation loss"),
    _Panel("sweep", "n_loops", "exact_match", "loops at test time", "validation problems solved"),
    _Panel("trace", "n_loops", "loss", "loop", "loss if the run ends here"),
    _Panel("trace", "n_loops", "state_change", "loop", "relative change of the state"),
    _Panel("trace", "n_loops", "stopped", "loop", "fraction of tokens stopped"),
    _Panel("by_position", "position", "loops_taken", "position in the problem", "loops taken, with halting"),
    _Panel("log", "tokens", "spectral_radius", y_label="spectral radius, max(A)"),
    _Panel("log", "tokens", "mean_depth", y_label="loops per token, mean of 5 logs"),
    _Panel("log", "tokens", "expert_imbalance", y_label="busiest expert's load / mean load"),
    _Panel("log", "tokens", "mean_gate", y_label="mean gate (1: the base model)"),
]
_IDLE = {"mean_depth": 1, "stopped": 0}  # all the way, in a model that does not loop, or does not halt


class _Drawing(NamedTuple):
    y: str
    x: str
    draw: Callable[[Any], None]


def main(argv: list[str]) -> None:
    values = {i + 1 for i, word in enumerate(argv) if word.startswith("--") and "=" not in word}
    folders = {i: Path(word) for i, word in enumerate(argv) if not word.startswith("-") and i not in values}
    arguments = Arguments([word for i, word in enumerate(argv) if i not in folders])
    arguments.check(__doc__, [Settings])
    s = arguments.build(Settings)
    require(folders, "name one or more folders of runs or sweeps, as in: plot.py runs/quickstart")
    series = read_series(list(folders.values()))
    if s.labels and not len(s.labels) == len(set(filter(None, s.labels))) == len(series):
        raise UserError(f"labels needs {len(series)} names that differ, for {', '.join(each.label for each in series)}")
    for each, label in zip(series, s.labels, strict=False):
        each.label = label

    defaults = _default_drawings(series, s)
    drawings = [drawing for name in s.panels for drawing in _named(name, defaults, series, s)] if s.panels else defaults
    if not drawings:
        raise UserError("these runs have not been evaluated yet, so there is nothing to draw")
    if unused := set(s.log) - {key for y, x, _ in drawings for key in (y, x, *x.split("+"))}:
        raise UserError(f"log: no panel has an axis of {min(unused)}")
    with optional("matplotlib", "plot.py").rc_context(_STYLE | {"font.size": 8 if s.size else 10}):
        _save(_figure(drawings, s), Path(s.out))
    note(f"wrote {s.out}")


# Which panels


def _default_drawings(series: list[Series], s: Settings) -> list[_Drawing]:
    """Each panel that some run can fill."""
    runs = [tables for each in series for tables in each.runs]
    drawings = [_Drawing("exact_match", "difficulty", partial(_draw_grid, run)) for run in runs if "grid" in run]
    drawings += [_Drawing("board", "loop", partial(_draw_board, run["board"])) for run in runs if "board" in run]
    own = [_Panel("log", "tokens", key) for key in dict.fromkeys(key for run in runs for key in run["own_keys"])]
    result = sweep_folder.result_of(trial for each in series for trial in each.trials)
    final = [_Panel("final", key, result) for key in _swept_keys(series) if key != "seed"]
    for panel in [*_PANELS, *own, *final]:
        curves = _curves(series, panel)
        curves = {i: c for i, c in curves.items() if {y for ys in c.seeds for y in ys} != {_IDLE.get(panel.y)}}
        if curves:
            drawings.append(_Drawing(panel.y, panel.x, partial(_draw_curves, panel, curves, series, s)))
    return drawings


def _named(name: str, defaults: list[_Drawing], series: list[Series], s: Settings) -> list[_Drawing]:
    y, _, x = name.partition(":")
    if not x and (found := [drawing for drawing in defaults if drawing.y == y]):
        return found
    is_swept = any(x in (keys, *keys.split("+")) for keys in _swept_keys(series))
    for table in ["final"] if is_swept else ["log", "sweep", "trace", "by_position", "final"]:
        panel = _Panel(table, x or ("arm" if table == "final" else "tokens"), y)
        panel = next((known for known in _PANELS if known[:3] == panel[:3]), panel)
        if curves := _curves(series, panel):
            return [_Drawing(y, panel.x, partial(_draw_curves, panel, curves, series, s))]
    rows = [row for each in series for run in each.runs for row in run["log"]]
    rows += [trial.figures for each in series for trial in each.trials]
    numbers = [key for row in rows for key, value in row.items() if isinstance(value, int | float)]
    keys = dict.fromkeys([*(drawing.y for drawing in defaults), *_swept_keys(series), *numbers])
    raise UserError(f"panels: these runs have no {name}; they have {', '.join(keys)}")


def _swept_keys(series: list[Series]) -> list[str]:
    return list(dict.fromkeys(key for each in series for trial in each.trials for key in trial.swept))


def _curves(series: list[Series], panel: _Panel) -> dict[int, Curve]:
    """By the number of their series."""
    table, x, y = panel[:3]
    curves = (each.final(x, y) if table == "final" else each.logged(table, x, y) for each in series)
    return {i: curve for i, curve in enumerate(curves) if curve}


# Drawing


def _draw_curves(panel: _Panel, curves: dict[int, Curve], series: list[Series], s: Settings, axes: Any) -> None:
    has_names = any(isinstance(x, str) for curve in curves.values() for x in curve.xs)
    for i, (xs, seeds) in curves.items():
        xs, colour = [printable(str(x)) for x in xs] if has_names else xs, _COLOURS[i % len(_COLOURS)]
        line = {"color": colour, "linestyle": _DASHES[i // len(_COLOURS) % len(_DASHES)], "linewidth": 1.2}
        marker = "o" if panel.table != "log" or panel.y.startswith("val_") or len(xs) == 1 else ""
        means, label = list(map(statistics.fmean, seeds)), printable(series[i].label)
        axes.plot(xs, means, marker=marker, markersize=4 if has_names else 2.5, label=label, **line)
        if any(len(ys) > 1 for ys in seeds):
            band = axes.vlines if has_names or len(xs) == 1 else axes.fill_between
            width = 7 if band == axes.vlines else 0
            band(xs, list(map(min, seeds)), list(map(max, seeds)), color=colour, alpha=0.25, linewidth=width)

    y_label = panel.y_label or _LABELS.get(panel.y, panel.y)
    axes.set_xlabel(printable(panel.x_label or _LABELS.get(panel.x, panel.x)))
    axes.set_ylabel(printable(f"final {y_label}" if panel.table == "final" else y_label))
    ys = [y for curve in curves.values() for values in curve.seeds for y in values]
    if panel.y in s.log:
        _make_logarithmic(axes.yaxis, axes.set_yscale, panel.y, ys)
    if panel.y.endswith("loss") and s.max_loss and min(ys) < s.max_loss < max(ys):
        axes.set_ylim(min(ys) - 0.05 * (s.max_loss - min(ys)), s.max_loss)
    if has_names:
        axes.tick_params("x", labelrotation=30)
        axes.margins(x=0.15)
    else:
        _scale_x(axes, panel, sorted({x for curve in curves.values() for x in curve.xs}), s)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _scale_x(axes: Any, panel: _Panel, xs: list[float], s: Settings) -> None:
    ticker, are_chosen = optional("matplotlib.ticker", "plot.py"), panel.table in ("sweep", "final")
    is_geometric = are_chosen and xs[0] > 0 and xs[-1] >= 4 * xs[0]  # as a grid of learning rates is
    if is_geometric or {panel.x, *panel.x.split("+")} & set(s.log):
        _make_logarithmic(axes.xaxis, axes.set_xscale, panel.x, xs)
    elif panel.table in ("trace", "by_position"):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if xs[-1] >= 1000 else "{x:g}")
    if are_chosen and len(xs) <= 10:
        axes.set_xticks(xs)


def _make_logarithmic(axis: Any, set_scale: Callable[[str], None], key: str, values: list[float]) -> None:
    """With plain numbers as ticks, since matplotlib's own are mathematical text."""
    ticker, positive = optional("matplotlib.ticker", "plot.py"), [value for value in values if value > 0]
    if len(positive) < len(values):
        note(f"log: {len(values) - len(positive)} values of {key} are not positive, and are not shown")
    if positive:
        set_scale("log")
        span = max(positive) / min(positive)
        subs = (1,) if span > 100 else (1, 2, 5)
        axis.set_major_locator(ticker.LogLocator(subs=subs) if span > 5 else ticker.MaxNLocator(5))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())


def _draw_board(board: dict[str, Any], axes: Any) -> None:
    from extras.puzzles.picture import draw_board

    draw_board(board, axes)


def _draw_grid(tables: Tables, axes: Any) -> None:
    """The fraction of problems solved, by difficulty and loops, with a frame around what training covered."""
    solved = {(row["difficulty"], row["n_loops"]): row["exact_match"] for row in tables["grid"]}
    difficulties, depths = (sorted(set(values)) for values in zip(*solved, strict=True))
    cells = [[solved[difficulty, n_loops] for difficulty in difficulties] for n_loops in depths]
    axes.imshow(cells, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    size = min(9, 56 / len(difficulties))
    for y, row in enumerate(cells):
        for x, share in enumerate(row):
            axes.text(x, y, f"{share:.2f}", ha="center", va="center", size=size, color="w" if share > 0.6 else "0.25")
    axes.set_xticks(range(len(difficulties)), map(str, difficulties))
    axes.set_yticks(range(len(depths)), map(str, depths))
    axes.set(xlabel="difficulty", ylabel="loops at test time")
    axes.set_title(f"{printable(tables['name'])}: fraction of problems solved", size=10)

    left, right = _edges(difficulties, *tables["trained"]["difficulty"])
    bottom, top = _edges(depths, *tables["trained"]["n_loops"])
    frame = optional("matplotlib.patches", "plot.py").Rectangle((left, bottom), right - left, top - bottom)
    frame.set(fill=False, edgecolor=_COLOURS[1], linewidth=2, clip_on=False, zorder=3, label="the trained range")
    axes.add_patch(frame)


def _edges(values: list[int], low: int, high: int) -> tuple[float, float]:
    """On an axis with a cell for each of the sorted values, where those from `low` to `high` begin and end."""
    return sum(value < low for value in values) - 0.5, sum(value <= high for value in values) - 0.5


def _figure(drawings: list[_Drawing], s: Settings) -> Any:
    """The panels in rows, and below them each board in a row of its own."""
    boards = [drawing for drawing in drawings if drawing.y == "board"]
    panels = [drawing for drawing in drawings if drawing.y != "board"]
    columns = max(len(panels), 1) if len(panels) <= 4 else min(math.ceil(len(panels) / 2), 5)
    rows = math.ceil(len(panels) / columns)
    width, height = (5.4, 4.2) if len(panels) == 1 else (3.6 * columns, 2.9 * rows + 0.5 * bool(rows))
    size = (max(width, 11 * bool(boards)), height + 2.2 * len(boards))
    figure = optional("matplotlib.figure", "plot.py").Figure(s.size or size, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.1)
    cells = figure.add_gridspec(rows + len(boards), columns)
    for i, panel in enumerate(panels):
        panel.draw(figure.add_subplot(cells[divmod(i, columns)]))
    for i, board in enumerate(boards):
        board.draw(figure.add_subplot(cells[rows + i, :]))
    if marks := {mark.get_label(): mark for axes in figure.axes for mark in [*axes.lines, *axes.patches]}:
        ncols = min(len(marks), columns + 2)
        figure.legend(marks.values(), marks, loc="outside lower center", ncols=ncols, frameon=False)
    figure.suptitle(printable(s.title))
    return figure


def _save(figure: Any, out: Path) -> None:
    try:
        with atomic_write(out if out.suffix else out.with_suffix(".png")) as scratch:
            figure.savefig(scratch, format=out.suffix[1:].lower() or "png", dpi=150)
    except (ValueError, RuntimeError) as error:  # an unknown format, or one whose program is missing, as TeX for .pgf
        raise UserError(f"out={out}: {error}") from None


if __name__ == "__main__":
    run_script(main)
