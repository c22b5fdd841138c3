"""Puts the tables and the chart into the documentation."""

from pathlib import Path

from bench.environments import ROOT
from bench.report import tables
from bench.results import Outcome

_PAGE = Path("docs/benchmarks.md")
_CHART = Path("docs/time-and-memory.svg")
_README = Path("README.md")


def render(outcomes: dict[str, Outcome], folder: Path) -> None:
    """Write the checkout's pages, with these results in them, under `folder`."""
    if not outcomes:
        raise SystemExit("There are no results yet. Run bench/run without --render first.")
    (folder / _PAGE).parent.mkdir(exist_ok=True)
    report = tables.full_report(outcomes)
    if charted := [outcome for outcome, _, _ in tables.headline_cases(outcomes)]:
        from bench.report.chart import draw

        draw(charted, folder / _CHART)
        report = f"![Time against peak memory]({_CHART.name})\n\n{report}"
    for page, marker, content in [
        (_PAGE, "results", report),
        (_README, "headline", tables.headline(outcomes)),
    ]:
        filled = between_markers((ROOT / page).read_text("utf-8"), marker, content)
        (folder / page).write_text(filled, "utf-8")


def between_markers(page: str, marker: str, content: str) -> str:
    """`page` with `content` between the two markers, or as it is if it lacks them."""
    before, opening, rest = page.partition(f"<!-- {marker} -->")
    _, closing, after = rest.partition(f"<!-- /{marker} -->")
    return f"{before}{opening}\n\n{content}\n\n{closing}{after}" if closing else page
