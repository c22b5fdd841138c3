"""`mmbpe select`, which makes a view of token caches."""

from dataclasses import fields
from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.console import log, print_path
from mmbpe.corpus.options import DEFAULT_SEPARATOR, ReadOptions

_READING = {"format", "records", "delimiter", "no_header", "quoting", "separator", "lines"}
_READING |= {"encoding", "on_error"}


# --where, --split, --column and the like take no variable: those are for reading a corpus.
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
    "--exclude-overlap",
    metavar="INPUT",
    multiple=True,
    help="Drop the documents that share a run of tokens, or a short item, with this benchmark. "
    "Repeatable.",
)
@click.option("--ngram", type=int, metavar="N", help="The tokens of such a run. [default: 13]")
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
@click.option(
    "--overlap-split",
    metavar="NAME|all",
    multiple=True,
    help="Which split of a benchmark to read. Repeatable. [default: all but train]",
)
@click.option(
    "--column",
    metavar="PATH",
    multiple=True,
    help="A field of a benchmark's records, the question first. Repeatable. [default: all]",
)
@options.together(
    *(
        options.reading_option(each, click.option)
        for each in fields(ReadOptions)
        if each.name in _READING
    )
)
@options.storage
@click.option(
    "--tokenizer",
    "-t",
    metavar="TOKENIZER",
    help="For --exclude-overlap, where the caches' own cannot be found.",
)
@click.option("--pattern", metavar="NAME|REGEX", help="Its splitting rules, if it holds none.")
@options.shared(
    "--cache-dir", metavar="DIR", help="Where the view is kept. [default: beside the first CACHE]"
)
@options.running
def command(caches: tuple[str, ...], **settings: Any) -> None:
    """Filter, deduplicate, decontaminate or split token caches into a view, and print its path.

    A view holds the numbers of its documents, and no copy of their ids. It works wherever a cache
    does, here too. The steps apply in the order below. A view that exists is found again, and an
    interrupted run goes on where it stopped.

    --format and the other options of reading are for the benchmarks of --exclude-overlap.
    """
    from mmbpe.cache.select.select import select

    if settings["separator"] == DEFAULT_SEPARATOR:
        del settings["separator"]
    print_path(select(caches, **settings).path)
    log.info("Next: give this path to mmbpe.Loader in Python, or to `mmbpe export`.")
