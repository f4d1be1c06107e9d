"""Charts as SVG. Labels are written as text, and never read as mathematics."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from prunelab.report.tables import printable
from prunelab.study.rows import Estimate

# Okabe and Ito's, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#8C6D31")
MARKERS = "osD^vPX<>"
NEUTRAL = ("unpruned", "control")
MOST_TICKS = 60
LONGEST_LABEL = 44
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "prunelab",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}

Series = Mapping[str, Sequence[tuple[float, Estimate]]]


@dataclass
class Figure:
    """A drawn chart, whose file is called `name`."""

    name: str
    caption: str
    svg: str = ""


@dataclass(frozen=True)
class Mark:
    """A point with its name, and the ends of its interval."""

    x: float
    y: float
    ends: tuple[float, float]
    name: str = ""


class Charts:
    """A maker of charts, in all of which each of `labels` keeps one colour and one marker."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = [label for label in dict.fromkeys(labels) if label not in NEUTRAL]

    def curves(
        self,
        name: str,
        caption: str,
        panels: Mapping[str, Series],
        x: str,
        y: str,
        log: str = "",
        level: float | None = None,
    ) -> Figure:
        """Draw lines with error bars. `log` names the logarithmic axes, and `level` is a line to compare with."""
        figure = Figure(name, caption)
        with _panels(figure, list(panels), 3, y) as (grid, handles):
            for axes, series in zip(grid, panels.values(), strict=True):
                for label, points in series.items():
                    places, estimates = zip(*sorted(points, key=lambda point: point[0]), strict=True)
                    handles[label] = self._draw(axes, label, places, estimates)
                if level is not None:
                    axes.axhline(level, color="#888888", linewidth=0.8, zorder=1)
                axes.set_xlabel(x)
                axes.grid()
                _scale(axes, log, whole=x == "Epoch")
                if y == "Seconds":
                    axes.set_ylim(bottom=0)
        return figure

    def marked(self, name: str, caption: str, series: Mapping[str, Sequence[Mark]], x: str, y: str) -> Figure:
        """Draw named points on a logarithmic x axis. The first series is joined, and has its names above it."""
        figure = Figure(name, caption)
        with _panels(figure, [""], 1, y) as ((axes,), handles):
            for number, (label, marks) in enumerate(series.items()):
                places, values = [mark.x for mark in marks], [mark.y for mark in marks]
                style: dict[str, Any] = {"color": COLOURS[number], "zorder": 3 - number / 10}
                axes.vlines(places, [m.ends[0] for m in marks], [m.ends[1] for m in marks], alpha=0.3, **style)
                size, width = (8, 0) if number else (5, 1.4)
                shape: dict[str, Any] = {"marker": MARKERS[number], "markersize": size, "linewidth": width}
                handles[label] = axes.plot(places, values, fillstyle="none" if number else "full", **shape, **style)[0]
                for mark in marks:
                    offset = (6, -12) if number else (-8, 5)
                    axes.annotate(_short(mark.name), (mark.x, mark.y), offset, textcoords="offset points", **style)
            axes.set_xlabel(x)
            axes.grid()
            _scale(axes, "x", whole=False)
        return figure

    def dots(
        self, name: str, caption: str, panels: Mapping[str, Mapping[str, Mapping[str, Estimate]]], y: str
    ) -> Figure:
        """Draw dots with error bars. Each panel has, by label, an estimate for each category."""
        figure = Figure(name, caption)
        with _panels(figure, list(panels), 2, y) as (grid, handles):
            for axes, series in zip(grid, panels.values(), strict=True):
                categories = list(dict.fromkeys(category for found in series.values() for category in found))
                for number, (label, found) in enumerate(series.items()):
                    shift = 0.6 * ((number + 0.5) / len(series) - 0.5)
                    places = [categories.index(category) + shift for category in found]
                    handles[label] = self._draw(axes, label, places, list(found.values()), joined=False)
                rotation = 20 if len(categories) > 4 else 0
                axes.set_xticks(range(len(categories)), list(map(_short, categories)), rotation=rotation)
                axes.axhline(0, color="#888888", linewidth=0.8, zorder=1)
                axes.set_xlim(-0.5, len(categories) - 0.5)
                axes.grid(axis="y")
        return figure

    def heat(
        self,
        name: str,
        caption: str,
        cells: Mapping[str, Mapping[str, float]],
        columns: Sequence[str],
        scale: str,
        signed: bool = False,
    ) -> Figure:
        """Draw a heat map of shares from 0 to 100; or, if `signed`, of changes, which are written in their cells."""
        values = np.array([[row.get(column, np.nan) for column in columns] for row in cells.values()])
        upright = len(columns) <= 6 and signed
        figure = Figure(name, caption)
        with _canvas(figure, (0.8 if upright else 1.6) + 0.3 * len(cells)) as canvas:
            axes = canvas.subplots()
            if signed:
                reach = max(float(np.nanmax(np.abs(values))), 1.0)
                norm = matplotlib.colors.SymLogNorm(1.0, vmin=-reach, vmax=reach)
                axes.pcolormesh(values, cmap="RdBu", norm=norm, edgecolors="white", linewidth=1)
                for (row, column), each in np.ndenumerate(values):
                    colour = "white" if abs(float(norm(each)) - 0.5) > 0.3 else "black"
                    text = "" if np.isnan(each) else f"{each:+z.2f}"
                    axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=8.5)
            else:
                mesh = axes.pcolormesh(values, cmap="Blues", vmin=0, vmax=100, edgecolors="white", linewidth=0.5)
                canvas.colorbar(mesh, label=scale, aspect=8 + len(cells))
            every = math.ceil(len(columns) / MOST_TICKS)
            ticks = np.arange(0, len(columns), every) + 0.5
            axes.set_xticks(ticks, list(map(_short, columns[::every])), rotation=0 if upright else 90, fontsize=8.5)
            axes.set_yticks(np.arange(len(cells)) + 0.5, list(map(_short, cells)))
            axes.invert_yaxis()
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        return figure

    def pictures(self, name: str, caption: str, rows: Sequence[Mapping[str, np.ndarray]]) -> Figure:
        """Draw a grid of RGB images. Each row has the same titles."""
        figure = Figure(name, caption)
        with _canvas(figure, 0.3 + 2.3 * len(rows)) as canvas:
            grid = canvas.subplots(len(rows), len(rows[0]), squeeze=False)
            for row, places in zip(rows, grid, strict=True):
                for (title, image), axes in zip(row.items(), places, strict=True):
                    axes.imshow(image, interpolation="none")
                    axes.set_title(title * (row is rows[0]))
                    axes.set_axis_off()
        return figure

    def _draw(
        self, axes: Axes, label: str, places: Sequence[float], estimates: Sequence[Estimate], joined: bool = True
    ) -> Any:
        if label in self._labels:
            number = self._labels.index(label)
            colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)]
        else:
            colour, marker = ("#222222", "*") if label == NEUTRAL[0] else ("#a8a8a8", "h")
        means = [each.mean for each in estimates]
        margins = [each.margin or np.nan for each in estimates]
        axes.errorbar(places, means, margins, fmt="none", ecolor=colour, alpha=0.4, capsize=2, elinewidth=1)
        size = (8 if marker == "*" else 5) if len(places) < 15 else 0
        # A wide control stays visible under a method that follows it exactly.
        width = (1.4 if label in self._labels else 4.0) * (joined and len(places) > 1)
        return axes.plot(places, means, color=colour, marker=marker, markersize=size, linewidth=width)[0]


def _scale(axes: Axes, log: str, whole: bool) -> None:
    if whole:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    low, high = axes.get_xlim()
    if "x" not in log and high - low < 0.02 * abs(high):
        # Runs at one budget differ only in the last digits of their sizes.
        axes.set_xlim(low - 0.1 * abs(low), high + 0.1 * abs(high))
    for name in log:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else "all"))
        # The default would write powers of ten as mathematics.
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def _short(label: str) -> str:
    return printable(label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 1]}…")


@contextmanager
def _canvas(figure: Figure, height: float) -> Iterator[Canvas]:
    """Yield a matplotlib figure, and store what was drawn on it in `figure.svg`."""
    # The reader's browser has fonts for the scripts that matplotlib warns it has none for.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        canvas = Canvas(figsize=(9, height), layout="constrained")
        yield canvas
        stream = io.StringIO()
        canvas.savefig(stream, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    figure.svg = stream.getvalue()


@contextmanager
def _panels(
    figure: Figure, titles: list[str], most_columns: int, y: str
) -> Iterator[tuple[list[Axes], dict[str, Any]]]:
    """Yield axes for each title, with one y axis, and a dict for the caller to fill with the legend's lines."""
    columns = min(len(titles), most_columns)
    rows = math.ceil(len(titles) / columns)
    with _canvas(figure, 4.0 if len(titles) == 1 else 0.4 + 2.8 * rows) as canvas:
        grid = list(canvas.subplots(rows, columns, sharey=True, squeeze=False).ravel())
        while len(grid) > len(titles):
            grid.pop().remove()
        for axes, title in zip(grid, titles, strict=True):
            axes.set_title(_short(title))
        handles: dict[str, Any] = {}
        yield grid, handles
        canvas.supylabel(y, fontsize=STYLE["font.size"])
        canvas.legend(list(handles.values()), list(map(_short, handles)), loc="outside right upper")
