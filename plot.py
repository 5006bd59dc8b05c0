"""Draw one or more runs into one picture.

    python plot.py runs/ultron_small runs/transformer --out=comparison.png

Validation loss against tokens, FLOPs and seconds; and where a run has them, loss against test-time depth (after
`eval.py --model=RUN --n_loops=1,2,4,8`), spectral radius, depth, expert load and gates. Runs whose names differ only in
a final -seedN share a colour and a label.
"""

import math
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import configurator
from support.errors import UserError, note, optional, run_script
from support.files import read_json
from support.runs.run_folder import read_metrics

_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's
_DASHES = ["-", "--", ":", "-."]


@dataclass
class Settings:
    out: str = "plot.png"  # the picture; .pdf and .svg work too
    title: str = ""  # above the panels
    max_loss: float | None = None  # the top of the loss axes, to look closely at the end of training


class _Panel(NamedTuple):
    x: str
    y: str
    x_label: str
    y_label: str


_PANELS = [
    _Panel("tokens", "val_loss", "training tokens", "validation loss"),
    _Panel("flops", "val_loss", "training FLOPs", "validation loss"),
    _Panel("train_seconds", "val_loss", "seconds of training", "validation loss"),
    _Panel("n_loops", "loss", "loops at test time", "validation loss"),
    _Panel("tokens", "spectral_radius", "training tokens", "spectral radius, max(A)"),
    _Panel("tokens", "mean_depth", "training tokens", "loops a token, mean of 5 logs"),
    _Panel("tokens", "expert_imbalance", "training tokens", "busiest expert's load / mean load"),
    _Panel("tokens", "mean_gate", "training tokens", "mean gate (1: the base model)"),
]


def _points(run: Path, panel: _Panel) -> list[tuple[float, float]]:
    rows = read_metrics(run) + (read_json(run / "depths.json")["sweep"] if (run / "depths.json").exists() else [])
    if panel.x != "n_loops":
        rows = [row for row in rows if "step" in row]
    points = [(row[panel.x], row[panel.y]) for row in rows if panel.x in row and row.get(panel.y) is not None]
    if panel.y != "mean_depth":
        return points
    depths = [y for _, y in points]  # each is of one step's draws, and so is noisy
    smooth = [(x, statistics.fmean(depths[max(i - 2, 0) : i + 3])) for i, (x, _) in enumerate(points)]
    return smooth if set(depths) != {1} else []


def _draw(axes: Any, panel: _Panel, curves: dict[Path, list[Any]], styles: dict[Path, Any], s: Settings) -> None:
    ticker, is_loss = optional("matplotlib.ticker", "plot.py"), panel.y.endswith("loss")
    for run, points in curves.items():
        if points:
            axes.plot(*zip(*points, strict=True), marker="o" if is_loss else "", markersize=2.5, lw=1.2, **styles[run])
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if panel.x == "n_loops":
        depths = sorted({x for points in curves.values() for x, _ in points})
        axes.set_xscale("log")
        axes.set_xticks(depths, map(str, depths))
        axes.minorticks_off()
    ys = [y for points in curves.values() for _, y in points]
    if is_loss and s.max_loss and min(ys) < s.max_loss < max(ys):
        axes.set_ylim(min(ys) - 0.05 * (s.max_loss - min(ys)), s.max_loss)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def main(argv: list[str]) -> None:
    values = {i + 1 for i, word in enumerate(argv) if word.startswith("--") and "=" not in word}
    runs = {i: Path(word) for i, word in enumerate(argv) if not word.startswith("-") and i not in values}
    s = configurator.parse([word for i, word in enumerate(argv) if i not in runs], Settings, __doc__)
    if not runs:
        raise UserError("name one or more run folders, as in: plot.py runs/quickstart")
    for run in runs.values():
        if not read_metrics(run):
            raise UserError(f"{run} is not a run folder, or has logged nothing yet")
    distinct = len({run.resolve().name for run in runs.values()}) == len(runs)
    labels = {run: re.sub(r"-seed\d+$", "", run.resolve().name if distinct else str(run)) for run in runs.values()}
    order = list(dict.fromkeys(labels.values()))
    styles = {}
    for run, label in labels.items():
        dash, colour = divmod(order.index(label), len(_COLOURS))
        styles[run] = {"label": label, "color": _COLOURS[colour], "linestyle": _DASHES[dash % len(_DASHES)]}

    panels = {panel: {run: _points(run, panel) for run in labels} for panel in _PANELS}
    panels = {panel: curves for panel, curves in panels.items() if any(curves.values())}
    if not panels:
        raise UserError("these runs have not been evaluated yet, so there is nothing to draw")
    columns = len(panels) if len(panels) <= 4 else math.ceil(len(panels) / 2)
    rows = math.ceil(len(panels) / columns)
    figure = optional("matplotlib.figure", "plot.py").Figure((3.6 * columns, 2.9 * rows + 0.5), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.1)
    for i, (panel, curves) in enumerate(panels.items()):
        _draw(figure.add_subplot(rows, columns, i + 1), panel, curves, styles, s)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=min(len(lines), columns + 1), frameon=False)
    figure.suptitle(s.title)
    Path(s.out).parent.mkdir(parents=True, exist_ok=True)
    try:
        figure.savefig(s.out, dpi=150)
    except ValueError as error:
        raise UserError(f"out={s.out}: {error}") from None
    note(f"wrote {s.out}")


if __name__ == "__main__":
    run_script(main)
