import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.console import log
from mmbpe.errors import printable


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--tokenizer",
    "-t",
    "sources",
    multiple=True,
    required=True,
    envvar="MMBPE_TOKENIZER",
    type=click.Path(),
    metavar="TOKENIZER",
    help="A path or a Hub name. Repeat to compare several.",
)
@options.tokenizer_pattern
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write a page with charts and samples.",
)
@options.reading
@options.quiet
def command(
    inputs: Sequence[str],
    sources: Sequence[str],
    pattern: str | None,
    as_json: bool,
    html: Path | None,
    progress: bool,
    **reading: Any,
) -> None:
    """Compare how well tokenizers compress each INPUT: a file, a folder, a glob or `-`."""
    from mmbpe.corpus.read_options import ReadOptions
    from mmbpe.evaluation.measure import evaluate
    from mmbpe.evaluation.page import page
    from mmbpe.evaluation.scores import Candidate
    from mmbpe.runtime.files import atomic_write, require_writable_file
    from mmbpe.tokenizer.tokenizer import Tokenizer

    read_options = ReadOptions(**reading)
    if html:
        require_writable_file(html)
    candidates = [Candidate(name, Tokenizer.load(name, pattern=pattern)) for name in sources]
    evaluation = evaluate(inputs, candidates, read_options, progress=progress)
    if as_json:
        click.echo(json.dumps(evaluation.to_json(), indent=2))
    else:
        _print_table([score.cells() for scores in evaluation.groups() for score in scores])
    if html:
        with atomic_write(html) as file:
            file.write(page(evaluation))
        log.info("Wrote %s. Open it in a browser.", html)


def _print_table(rows: list[list[str]]) -> None:
    from mmbpe.evaluation.display import columns_taken
    from mmbpe.evaluation.scores import HEADINGS, TEXT_COLUMNS

    table = [[printable(cell).replace("\n", r"\n") for cell in row] for row in (HEADINGS, *rows)]
    widths = [max(map(columns_taken, column)) for column in zip(*table, strict=True)]
    for row in table:
        gaps = [
            " " * (width - columns_taken(cell)) for cell, width in zip(row, widths, strict=True)
        ]
        cells = [
            cell + gap if index < TEXT_COLUMNS else gap + cell
            for index, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ]
        click.echo("  ".join(cells))
