"""The page of `mmbpe eval --html`: one file, with no script and nothing to fetch.

Text is always escaped, since only `tag` makes markup.
"""

import math
import re
import warnings
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.errors import DataWarning, printable
from mmbpe.evaluation.display import visible
from mmbpe.evaluation.scores import Candidate, Evaluation, Score, ScoreTable, ScoreTables
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.sizes import counted, format_size
from mmbpe.tokenizer.tokenizer import Tokenizer, decoder_of

_TITLE = "Tokenizer comparison"

_COLOURS = 8

_WIDTH, _HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 540, 14, 272  # the edges of the plot
_TICKS = 6


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`tag("b", "a<b", class_="x")` gives `<b class="x">a&lt;b</b>`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")


def _text(value: object) -> str:
    return escape(printable(str(value)))


_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
PAGE_BEGINNING = re.escape(
    f'<!DOCTYPE html>\n<html lang="en"><head>{_HEAD}<title>{_TITLE}'.encode()
)
_MOST_CURVES = 6  # charts, besides that of all inputs
_MOST_ROWS_UNFOLDED = 24
_SHADE_STEPS = (2, 10, 25, 50)  # percentage points from the baseline
_LONGEST_CHARTED = 20  # bytes
_LONGEST_SHOWN = 12
_UNUSED_SHOWN = 80
_CHARACTERS_SHOWN = 48  # of one token


class Mark(NamedTuple):
    x: float
    y: float
    tooltip: str


def page(evaluation: Evaluation) -> bytes:
    tables = ScoreTables(evaluation)
    given = [score.candidate for score in evaluation.totals]
    candidates = [Candidate(tables.tokenizer_name(name), tokenizer) for name, tokenizer in given]
    counts = [score.use.counts for score in evaluation.totals]
    details = tables.details()
    text = evaluation.totals[0].text
    groups = evaluation.groups()
    charted = groups if len(evaluation.by_input) <= _MOST_CURVES else [evaluation.totals]
    legend = tag("p", *map(_name, range(len(candidates)), candidates), class_="legend")
    body = [
        tag("h1", _TITLE),
        _note(
            f"{counted(text.documents, 'document')}, {format_size(text.bytes)}, "
            f"{counted(text.words, 'word')}. A word is what stands between whitespace."
        ),
        *map(_note, tables.folders()),
        *_comparison(tables.grid(), groups),
        tag("h2", tables.summary().title),
        _note(
            "Rényi efficiency is 1 if all tokens are used equally often. A Gini coefficient is 0 "
            "if all inputs cost the same; that of tokens is for inputs that translate one another."
        ),
        _table(tables.summary()),
        tag(
            "details",
            tag("summary", tag("h2", details.title)),
            _table(details),
            **{"open": ""} if len(details.rows) <= _MOST_ROWS_UNFOLDED else {},
        ),
        tag("h2", "Compression against vocabulary size"),
        _note("Each tokenizer with only its first merges. Point at a dot for its figures."),
        legend,
        _grid(_compression(scores, tables.input_name(scores[0].input)) for scores in charted),
        tag("h2", "Token lengths"),
        legend,
        _grid(_lengths(candidates, counts)),
        tag("h2", "The longest tokens"),
        _side_by_side(candidates, map(_longest, candidates, counts)),
        tag("h2", "Unused tokens"),
        _note("Tokens that this text never needs, from the lowest id."),
        _side_by_side(candidates, map(_unused, candidates, counts)),
        tag("h2", "Unreachable tokens"),
        _note("Tokens that no text gives, so that a model never learns them."),
        _side_by_side(candidates, map(_some_tokens, candidates, evaluation.unreachable)),
        tag("h2", "Samples"),
        _note("· is a space, → a tab, ↵ a line feed, and <E4> one byte of a character."),
    ]
    for name, sample in evaluation.samples:
        panels = (_sample(candidate.tokenizer, sample) for candidate in candidates)
        body += [tag("h3", tables.input_name(name)), _side_by_side(candidates, panels)]
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", _TITLE), tag("style", style))
    html = tag("html", head, tag("body", *body), lang="en")
    return f"<!DOCTYPE html>\n{html}\n".encode(errors="backslashreplace")


def _comparison(grid: ScoreTable | None, groups: list[list[Score]]) -> list[Markup]:
    def shade(score: Score) -> str:
        change = (score.figures["percent_of_baseline"] or 100) - 100
        return f" {'more' if change > 0 else 'fewer'}-{bisect(_SHADE_STEPS, abs(change))}"

    if grid is None:
        return []
    shades = [[*map(shade, scores)] for scores in groups]
    return [tag("h2", grid.title), _note("Lower is better."), _table(grid, shades)]


def _table(table: ScoreTable, shades: Sequence[Sequence[str]] = ()) -> Markup:
    """`shades` has more classes for each row's numbers."""

    def row(cell: str, texts: Sequence[str], classes: Sequence[str] = ()) -> Markup:
        words = (tag(cell, text, class_="label") for text in texts[: table.text_columns])
        shaded = zip_longest(texts[table.text_columns :], classes, fillvalue="")
        return tag(
            "tr", *words, *(tag(cell, text, class_=f"number{more}") for text, more in shaded)
        )

    rows = (row("td", *pair) for pair in zip_longest(table.rows, shades, fillvalue=()))
    return tag("div", tag("table", row("th", table.headings), *rows), class_="scroll")


def _compression(scores: list[Score], caption: str) -> Markup:
    def mark(score: Score, size: int, tokens: int) -> Mark:
        ratio = score.text.bytes / tokens
        return Mark(size, ratio, f"{score.candidate.name} at {size:,}: {ratio:.3f} bytes per token")

    series = [[mark(score, *point) for point in score.curve if point.tokens] for score in scores]
    chart = line_chart(series, "vocabulary size", "bytes per token", log_x=True)
    return _figure(caption, chart)


def _lengths(candidates: list[Candidate], counts: list[Int64s]) -> list[Markup]:
    def shares(candidate: Candidate, weights: Int64s | None) -> list[Mark]:
        lengths = np.minimum(candidate.tokenizer.token_byte_lengths, _LONGEST_CHARTED)
        by_length = np.bincount(lengths, weights, _LONGEST_CHARTED + 1)[1:]
        return [
            Mark(length, share, f"{candidate.name}, {counted(length, 'byte')}: {share:.1f}%")
            for length, share in enumerate((100 * by_length / max(by_length.sum(), 1)).tolist(), 1)
        ]

    label = f"bytes ({_LONGEST_CHARTED} stands for {_LONGEST_CHARTED} or more)"
    in_vocabulary = [shares(candidate, None) for candidate in candidates]
    in_text = list(map(shares, candidates, counts))
    return [
        _figure("In the vocabulary", line_chart(in_vocabulary, label, "% of tokens")),
        _figure("In the encoded text", line_chart(in_text, label, "% of tokens")),
    ]


def _longest(candidate: Candidate, counts: Int64s) -> Markup:
    lengths = candidate.tokenizer.token_byte_lengths
    rows = (
        tag(
            "tr",
            tag("td", f"{lengths[id_]:,}", class_="number"),
            tag("td", f"{counts[id_]:,}", class_="number"),
            tag("td", _token(candidate.tokenizer, id_), class_="tokens"),
        )
        for id_ in np.argsort(-lengths, kind="stable")[:_LONGEST_SHOWN].tolist()
    )
    headings = (tag("th", text, class_="number") for text in ("bytes", "uses"))
    return tag("table", tag("tr", *headings, tag("th", "token")), *rows)


def _unused(candidate: Candidate, counts: Int64s) -> Markup:
    unused = np.flatnonzero((counts == 0) & (candidate.tokenizer.token_byte_lengths > 1))
    return _some_tokens(candidate, unused.tolist(), " of more than one byte")


def _some_tokens(candidate: Candidate, ids: list[int], kind: str = "") -> Markup:
    shown = (_token(candidate.tokenizer, id_) for id_ in ids[:_UNUSED_SHOWN])
    more = f" The first {_UNUSED_SHOWN}:" if len(ids) > _UNUSED_SHOWN else ""
    summary = _note(f"{counted(len(ids), 'token')}{kind}.{more}")
    return tag("div", summary, tag("div", *shown, class_="tokens apart"))


def _sample(tokenizer: Tokenizer, text: str) -> Markup:
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # given for all the text
        ids = tokenizer.encode(text)
    lines: list[list[Markup]] = [[]]
    for id_ in ids:
        lines[-1].append(_token(tokenizer, id_))
        if decoder_of(tokenizer).token(id_).endswith(b"\n"):
            lines.append([])
    tokens = tag("div", *(tag("div", *line) for line in lines), class_="tokens")
    return tag("div", _note(counted(len(ids), "token")), tokens)


def _token(tokenizer: Tokenizer, id_: int) -> Markup:
    text = visible(decoder_of(tokenizer).token(id_))
    shown = text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
    return tag("span", shown, title=f"id {id_}")


def _side_by_side(candidates: Sequence[Candidate], panels: Iterable[Markup]) -> Markup:
    return _grid(
        tag("section", tag("h4", _name(index, candidates[index])), panel)
        for index, panel in enumerate(panels)
    )


def _name(index: int, candidate: Candidate) -> Markup:
    return tag("span", candidate.name, class_=f"name series-{index % _COLOURS}")


def _figure(caption: str, chart: Markup) -> Markup:
    return tag("figure", tag("figcaption", caption), chart)


def _grid(cells: Iterable[Markup]) -> Markup:
    return tag("div", *cells, class_="grid")


def _note(text: str) -> Markup:
    return tag("p", text, class_="note")


def line_chart(
    series: Sequence[Sequence[Mark]], x_label: str, y_label: str, *, log_x: bool = False
) -> Markup:
    """Inline SVG. The colours come from the page's classes `series-0` and so on."""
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
        parts.append(tag("g", path, *dots, class_=f"series-{index % _COLOURS}"))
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
