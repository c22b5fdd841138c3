"""`mmbpe eval`."""

import json
from collections.abc import Sequence
from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.console import log
from mmbpe.errors import printable
from mmbpe.runtime.files import atomic_write, require_replaceable, require_writable_file, user_path


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--tokenizer",
    "-t",
    "sources",
    multiple=True,
    required=True,
    envvar="MMBPE_TOKENIZER",
    type=options.WHOLE_TEXT,
    metavar="TOKENIZER",
    help="A path or a Hub name. Repeat to compare several.",
)
@click.option(
    "--baseline",
    metavar="TOKENIZER",
    help="The tokenizer that the others are compared with. [default: the first]",
)
@options.tokenizer_pattern
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--html", metavar="FILE", help="Also write a page with charts and samples.")
@options.reading
@options.storage
@options.memory
@options.workers
@options.quiet
def command(
    inputs: Sequence[str],
    sources: Sequence[str],
    baseline: str | None,
    pattern: str | None,
    as_json: bool,
    html: str | None,
    memory: str | None,
    workers: int | None,
    progress: bool,
    **reading: Any,
) -> None:
    """Compare how well tokenizers compress each INPUT: a file, a folder, a glob or `-`."""
    from mmbpe.corpus.corpus import Corpus
    from mmbpe.corpus.options import ReadOptions
    from mmbpe.evaluation.evaluate import candidates_of, evaluate
    from mmbpe.evaluation.page import PAGE_BEGINNING, page
    from mmbpe.evaluation.scores import ScoreTables
    from mmbpe.runtime.budget import RunOptions

    storage_options = reading.pop("storage_options")
    read_options = ReadOptions(**reading)
    run = RunOptions(memory=memory, workers=workers, progress=progress)
    if html is not None:
        require_writable_file(user_path(html))
        require_replaceable(user_path(html), "--html", PAGE_BEGINNING)
    names = [*sources] if baseline is None or baseline in sources else [baseline, *sources]
    candidates = candidates_of(names, pattern, run, storage_options)
    each = (Corpus(name, None, read_options, storage_options=storage_options) for name in inputs)
    corpora = [(corpus.inputs[0], corpus) for corpus in each]
    evaluation = evaluate(corpora, candidates, run, names.index(baseline or names[0]))
    if as_json:
        click.echo(json.dumps(evaluation.to_json(), indent=2))
    else:
        tables = ScoreTables(evaluation)
        for table in filter(None, (tables.grid(), tables.summary(), tables.details())):
            click.echo("\n".join([printable(table.title), *table.lines(), ""]))
        for line in tables.folders():
            click.echo(printable(line))
    if html is not None:
        with atomic_write(user_path(html)) as file:
            file.write(page(evaluation))
        log.info("Wrote %s. Open it in a browser.", html)
