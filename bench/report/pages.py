"""Puts the tables and the chart into the documentation."""

from pathlib import Path

from bench.environments import ROOT
from bench.report import tables
from bench.results import Outcome

_PAGE = Path("docs/benchmarks.md")
_CHART = Path("docs/time-and-memory.svg")
_PARTS = {
    _PAGE: {"results": tables.full_report, "losses": tables.losses, "machine": tables.machine},
    Path("README.md"): {"headline": tables.headline},
}


def render(outcomes: dict[str, Outcome], folder: Path) -> None:
    """Write the checkout's pages, with these results in them, under `folder`."""
    (folder / _PAGE).parent.mkdir(exist_ok=True)
    if charted := tables.headline_cases(outcomes):
        from bench.report.chart import draw

        draw(charted, folder / _CHART)
    for page, parts in _PARTS.items():
        text = (ROOT / page).read_text("utf-8")
        for marker, part in parts.items():
            text = between_markers(text, marker, part(outcomes))
        (folder / page).write_text(text, "utf-8")


def between_markers(page: str, marker: str, content: str) -> str:
    """`page` with `content` between the two markers, or as it is if it lacks them."""
    before, opening, rest = page.partition(f"<!-- {marker} -->")
    _, closing, after = rest.partition(f"<!-- /{marker} -->")
    return f"{before}{opening}\n\n{content}\n\n{closing}{after}" if closing else page
