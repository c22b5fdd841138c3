"""Time against peak memory, a panel for each headline case."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter
from matplotlib.transforms import Bbox

from bench.environments import OURS
from bench.results import Outcome, Row
from mmbpe.runtime.sizes import MIB

_COLUMNS = 3
_OUR_COLOR, _PEER_COLOR = "#c2410c", "#475569"
_MARGIN = 2.2  # as a factor, on logarithmic axes
_LABEL_PLACES = [
    (0, 6, "center", "bottom"),
    (0, -7, "center", "top"),
    (7, 0, "left", "center"),
    (-7, 0, "right", "center"),
    (-5, -5, "right", "top"),
    (5, 5, "left", "bottom"),
    (0, 18, "center", "bottom"),
    (0, -18, "center", "top"),
]


def draw(outcomes: list[Outcome], path: Path) -> None:
    """The format follows the suffix of `path`."""
    columns, lines = min(len(outcomes), _COLUMNS), -(-len(outcomes) // _COLUMNS)
    figure = Figure(figsize=(3.5 * columns, 3.1 * lines), layout="constrained")
    panels = []
    for place, outcome in enumerate(outcomes, 1):
        rows = [r for r in outcome.rows if (r.is_peer or r.name == OURS) and not r.error]
        axes = figure.add_subplot(lines, columns, place)
        _plot(axes, outcome.title, rows)
        panels.append((axes, rows))
    figure.suptitle("Lower left is better", fontsize=10, color=_PEER_COLOR)
    figure.draw_without_rendering()
    for axes, rows in panels:
        _label(axes, rows)
    # Equal results give an equal file.
    with matplotlib.rc_context({"svg.hashsalt": "mmbpe"}):
        figure.savefig(path, metadata={"Date": None})


def _point(row: Row) -> tuple[float, float]:
    return row.peak_bytes / MIB, row.seconds


def _color(row: Row) -> str:
    return _PEER_COLOR if row.is_peer else _OUR_COLOR


def _plot(axes: Axes, title: str, rows: list[Row]) -> None:
    sizes, times = zip(*map(_point, rows), strict=True)
    axes.scatter(sizes, times, c=[_color(row) for row in rows], zorder=3)
    axes.set_title(title.replace("`", ""), fontsize=9)
    axes.set(xlabel="Peak memory, MiB", ylabel="Seconds", xscale="log", yscale="log")
    axes.set_xlim(min(sizes) / _MARGIN, max(sizes) * _MARGIN)
    axes.set_ylim(min(times) / _MARGIN, max(times) * _MARGIN)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.grid(color="#e2e8f0")
    axes.spines[["top", "right"]].set_visible(False)


def _label(axes: Axes, rows: list[Row]) -> None:
    """Each name goes to the first side of its point where it covers nothing."""
    centers = axes.transData.transform([_point(row) for row in rows])
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in centers]
    for row in rows:
        weight = "normal" if row.is_peer else "bold"
        label = axes.annotate(
            row.name, _point(row), (0, 0), textcoords="offset points", color=_color(row)
        )
        label.set(fontsize=9, fontweight=weight, in_layout=False)
        for x, y, horizontal, vertical in _LABEL_PLACES:
            label.set(position=(x, y), horizontalalignment=horizontal, verticalalignment=vertical)
            if not label.get_window_extent().count_overlaps(taken):
                break
        taken.append(label.get_window_extent())
