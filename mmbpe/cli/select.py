"""`mmbpe select`, which makes a view of token caches."""

from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.console import log, print_path


# --where, --split and --seed take no variable: those of these names are for reading a corpus.
@click.command("select")
@click.argument("caches", metavar="CACHE...", nargs=-1, required=True)
@click.option(
    "--where",
    metavar="EXPRESSION",
    help="Keep the documents for which this holds, as in 'score >= 3 and tokens > 50'. "
    "It takes the columns of `encode --keep`, and tokens.",
)
@click.option("--dedup", is_flag=True, help="Keep the first of the documents with equal ids.")
@click.option(
    "--split",
    type=click.Choice(["train", "val"]),
    help="Keep one side of a split by a hash of the ids, which no duplicates straddle.",
)
@click.option(
    "--val-fraction",
    type=float,
    metavar="F",
    help="The share of documents that --split holds out. [default: 0.01]",
)
@click.option("--seed", type=int, metavar="N", help="Another gives another split. [default: 0]")
@options.shared(
    "--cache-dir", metavar="DIR", help="Where the view is kept. [default: beside the first CACHE]"
)
@options.running
def command(caches: tuple[str, ...], **settings: Any) -> None:
    """Filter, deduplicate or split token caches into a view, and print its path.

    A view holds the numbers of its documents, and no copy of their ids. It works wherever a cache
    does, here too. The steps apply in the order below. A view that exists is found again, and an
    interrupted run goes on where it stopped.
    """
    from mmbpe.cache.select.select import select

    print_path(select(caches, **settings).path)
    log.info("Next: give this path to mmbpe.Loader in Python, or to `mmbpe export`.")
