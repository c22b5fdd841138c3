"""Line charts as inline SVG. The colours come from the page's classes `series-0` and so on."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mmbpe.evaluation.markup import Markup, tag

COLOURS = 8

_WIDTH, _HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 540, 14, 272  # the edges of the plot
_TICKS = 6


class Mark(NamedTuple):
    x: float
    y: float
    tooltip: str


def line_chart(
    series: Sequence[Sequence[Mark]], x_label: str, y_label: str, *, log_x: bool = False
) -> Markup:
    marks = [mark for line in series for mark in line] or [Mark(1, 1, "")]
    low, high = min(mark.x for mark in marks), max(mark.x for mark in marks)
    warp: Callable[[float], float] = math.log if log_x else float
    y_ticks = _even_ticks(max(mark.y for mark in marks) or 1)
    x_ticks = _log_ticks(high) if log_x else _even_ticks(max(high, _TICKS))

    def x_at(x: float) -> float:
        share = (warp(x) - warp(low)) / (warp(high) - warp(low)) if high > low else 0.5
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y_at(y: float) -> float:
        return round(_BOTTOM - y / y_ticks[-1] * (_BOTTOM - _TOP), 1)

    parts = []
    for y in y_ticks:
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y_at(y), y2=y_at(y)))
        parts.append(tag("text", f"{y:g}", x=_LEFT - 8, y=y_at(y) + 4, text_anchor="end"))
    for x in (x for x in x_ticks if low <= x <= high):
        parts.append(tag("line", x1=x_at(x), x2=x_at(x), y1=_TOP, y2=_BOTTOM))
        parts.append(
            _centred(f"{x / 1000:g}k" if x >= 1000 else f"{x:g}", x=x_at(x), y=_BOTTOM + 18)
        )
    parts.append(_centred(x_label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6))
    parts.append(_centred(y_label, x=-(_TOP + _BOTTOM) / 2, y=14, transform="rotate(-90)"))
    for index, line in enumerate(series):
        path = tag("polyline", points=" ".join(f"{x_at(x)},{y_at(y)}" for x, y, _ in line))
        dots = (tag("circle", tag("title", tip), cx=x_at(x), cy=y_at(y), r=3) for x, y, tip in line)
        parts.append(tag("g", path, *dots, class_=f"series-{index % COLOURS}"))
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag("svg", *parts, viewBox=box, role="img", aria_label=f"{y_label} by {x_label}")


def _centred(text: str, **place: object) -> Markup:
    return tag("text", text, text_anchor="middle", **place)


def _even_ticks(high: float) -> list[float]:
    """Round numbers from 0 up to `high` or just past it."""
    scale = 10 ** math.floor(math.log10(high / _TICKS))
    step = next(scale * factor for factor in (1, 2, 5, 10) if scale * factor * _TICKS >= high)
    return [round(step * count, 9) for count in range(math.ceil(high / step) + 1)]


def _log_ticks(high: float) -> list[float]:
    return [factor * 10**power for power in range(len(str(int(high)))) for factor in (1, 2, 5)]
