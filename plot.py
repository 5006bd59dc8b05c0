"""Draw one or more runs into one picture.

    python plot.py runs/ultron_small runs/transformer --out=comparison.png

Validation loss against tokens, FLOPs and seconds; whatever else the models logged; and what eval.py has left in the
runs: loss against test-time depth, a trace of the loops, and a task's grid as a heat map. Runs whose names differ only
in a final -seedN share a colour and a label.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

import math
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import configurator
from support import replacing
from support.errors import UserError, note, optional, printable, run_script
from support.files import atomic_write, read_json
from support.runs.run_folder import is_ours, read_metrics
from support.runs.runlog import own_metrics

_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's
_DASHES = ["-", "--", ":", "-."]
_Curves = dict[Path, list[tuple[float, float]]]


@dataclass
class Settings:
    out: str = "plot.png"  # the picture; .pdf and .svg work too
    title: str = ""  # above the panels
    max_loss: float | None = None  # the top of the loss axes, to look closely at the end of training
    panels: tuple[str, ...] = ()  # only those that show these figures, such as val_loss or exact_match; empty: all


class _Panel(NamedTuple):
    table: str  # of a run; see _tables
    x: str
    y: str
    x_label: str
    y_label: str


_PANELS = [
    _Panel("log", "tokens", "val_loss", "training tokens", "validation loss"),
    _Panel("log", "flops", "val_loss", "training FLOPs", "validation loss"),
    _Panel("log", "train_seconds", "val_loss", "seconds of training", "validation loss"),
    _Panel("log", "tokens", "val_exact_match", "training tokens", "validation problems solved"),
    _Panel("sweep", "n_loops", "loss", "loops at test time", "validation loss"),
    _Panel("trace", "n_loops", "loss", "loop", "loss, had the run ended here"),
    _Panel("trace", "n_loops", "state_change", "loop", "relative change of the state"),
    _Panel("trace", "n_loops", "stopped", "loop", "share of tokens stopped"),
    _Panel("by_position", "position", "loops_taken", "position in the problem", "loops taken, with halting"),
    _Panel("log", "tokens", "spectral_radius", "training tokens", "spectral radius, max(A)"),
    _Panel("log", "tokens", "mean_depth", "training tokens", "loops a token, mean of 5 logs"),
    _Panel("log", "tokens", "expert_imbalance", "training tokens", "busiest expert's load / mean load"),
    _Panel("log", "tokens", "mean_gate", "training tokens", "mean gate (1: the base model)"),
]


def main(argv: list[str]) -> None:
    values = {i + 1 for i, word in enumerate(argv) if word.startswith("--") and "=" not in word}
    runs = {i: Path(word) for i, word in enumerate(argv) if not word.startswith("-") and i not in values}
    s = configurator.parse([word for i, word in enumerate(argv) if i not in runs], Settings, __doc__)
    if not runs:
        raise UserError("name one or more run folders, as in: plot.py runs/quickstart")
    tables = {run: _tables(replacing.current(run, "run")) for run in runs.values()}
    drawings = _choose(_drawings(tables, s), s.panels)
    with optional("matplotlib", "plot.py").rc_context({"text.parse_math": False}):  # a $ in a name is a dollar
        _save(_figure(drawings, s.title), Path(s.out))
    note(f"wrote {s.out}")


def _tables(run: Path) -> dict[str, Any]:
    """The run's log, and the tables in the files that eval.py has left."""
    if not (log := read_metrics(run)):
        raise UserError(f"{run} is not a run folder, or has logged nothing yet")
    tables: dict[str, Any] = {"log": log, "own": [own_metrics(row) | {"tokens": row["tokens"]} for row in log]}
    for name in ("depths.json", "trace.json", "grid.json"):
        tables |= read_json(run / name) if is_ours(run / name) else {}
    return tables


def _drawings(tables: dict[Path, dict[str, Any]], s: Settings) -> list[tuple[str, Callable[[Any], None]]]:
    """Each panel that some run can fill: the figure that it shows, and how to draw it."""
    styles = _styles(list(tables))
    drawings: list[tuple[str, Callable[[Any], None]]] = []
    for run in tables:
        if "grid" in tables[run]:
            drawings.append(("exact_match", partial(_draw_grid, tables[run], run.resolve().name)))
    own = dict.fromkeys(key for run in tables for row in tables[run]["own"] for key in row if key != "tokens")
    for panel in [*_PANELS, *(_Panel("own", "tokens", key, "training tokens", key) for key in own)]:
        curves = {run: points for run in tables if (points := _points(tables[run], panel))}
        if curves:
            drawings.append((panel.y, partial(_draw_curves, panel, curves, styles, s.max_loss)))
    if not drawings:
        raise UserError("these runs have not been evaluated yet, so there is nothing to draw")
    return drawings


def _choose(drawings: list[tuple[str, Callable[[Any], None]]], wanted: tuple[str, ...]) -> list[Callable[[Any], None]]:
    shown = dict.fromkeys(name for name, _ in drawings)
    if missing := [name for name in wanted if name not in shown]:
        raise UserError(f"panels: these runs have no {missing[0]}; they have {', '.join(shown)}")
    return [draw for name, draw in drawings if name in (wanted or shown)]


def _styles(runs: list[Path]) -> dict[Path, dict[str, str]]:
    distinct = len({run.resolve().name for run in runs}) == len(runs)
    labels = {run: re.sub(r"-seed\d+$", "", run.resolve().name if distinct else str(run)) for run in runs}
    order, styles = list(dict.fromkeys(labels.values())), {}
    for run, label in labels.items():
        dash, colour = divmod(order.index(label), len(_COLOURS))
        styles[run] = {"label": printable(label), "color": _COLOURS[colour], "linestyle": _DASHES[dash % len(_DASHES)]}
    return styles


def _points(tables: dict[str, Any], panel: _Panel) -> list[tuple[float, float]]:
    rows = tables.get(panel.table, [])
    points = [(row[panel.x], row[panel.y]) for row in rows if isinstance(row.get(panel.y), int | float)]
    ys = [y for _, y in points]
    if set(ys) == {{"mean_depth": 1, "stopped": 0}.get(panel.y)}:  # it does not loop, or does not halt
        return []
    if panel.y == "mean_depth":  # each is of one step's draws, and so is noisy
        return [(x, statistics.fmean(ys[max(i - 2, 0) : i + 3])) for i, (x, _) in enumerate(points)]
    return points


def _draw_curves(panel: _Panel, curves: _Curves, styles: dict[Path, Any], max_loss: float | None, axes: Any) -> None:
    ticker, is_loss = optional("matplotlib.ticker", "plot.py"), panel.y.endswith("loss")
    marker = "o" if panel.table not in ("log", "own") or panel.y.startswith("val_") else ""
    for run, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker=marker, markersize=2.5, lw=1.2, **styles[run])
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if panel.table == "sweep":
        depths = sorted({x for points in curves.values() for x, _ in points})
        axes.set_xscale("log")
        axes.set_xticks(depths, map(str, depths))
        axes.minorticks_off()
    elif panel.table in ("trace", "by_position"):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ys = [y for points in curves.values() for _, y in points]
    if is_loss and max_loss and min(ys) < max_loss < max(ys):
        axes.set_ylim(min(ys) - 0.05 * (max_loss - min(ys)), max_loss)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_grid(tables: dict[str, Any], name: str, axes: Any) -> None:
    """The share of problems solved, by difficulty and loops, with a frame around what training covered."""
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
    axes.set_title(f"{printable(name)}: share of problems solved", size=10)

    (left, right), (bottom, top) = (
        _edges(values, *tables["trained"][key]) for key, values in (("difficulty", difficulties), ("n_loops", depths))
    )
    frame = optional("matplotlib.patches", "plot.py").Rectangle((left, bottom), right - left, top - bottom)
    frame.set(fill=False, edgecolor=_COLOURS[1], linewidth=2, clip_on=False, zorder=3, label="the trained range")
    axes.add_patch(frame)


def _edges(values: list[int], low: int, high: int) -> tuple[float, float]:
    """On an axis with a cell for each of the sorted values, where those from `low` to `high` begin and end."""
    return sum(value < low for value in values) - 0.5, sum(value <= high for value in values) - 0.5


def _figure(drawings: list[Callable[[Any], None]], title: str) -> Any:
    columns = len(drawings) if len(drawings) <= 4 else min(math.ceil(len(drawings) / 2), 5)
    rows = math.ceil(len(drawings) / columns)
    size = (5.4, 4.2) if len(drawings) == 1 else (3.6 * columns, 2.9 * rows + 0.5)
    figure = optional("matplotlib.figure", "plot.py").Figure(size, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.1)
    for i, draw in enumerate(drawings):
        draw(figure.add_subplot(rows, columns, i + 1))
    marks = {mark.get_label(): mark for axes in figure.axes for mark in [*axes.lines, *axes.patches]}
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=min(len(marks), columns + 1), frameon=False)
    figure.suptitle(title)
    return figure


def _save(figure: Any, out: Path) -> None:
    try:
        with atomic_write(out if out.suffix else out.with_suffix(".png")) as scratch:
            figure.savefig(scratch, format=out.suffix[1:].lower() or "png", dpi=150)
    except ValueError as error:
        raise UserError(f"out={out}: {error}") from None


if __name__ == "__main__":
    run_script(main)
