"""`mmbpe prune`."""

from typing import Any

import click

from mmbpe.cli import options


@click.command("prune")
@click.argument("tokenizer", metavar="TOKENIZER")
@click.argument("stores", metavar="STORE[:WEIGHT]...", nargs=-1, required=True)
@click.option("--output", "-o", metavar="DIR", required=True, help="The new tokenizer's folder.")
@click.option("--vocab-size", type=int, metavar="N", required=True, help="Tokens in all.")
@options.tokenizer_pattern
@options.overwrite
@options.shared("--work-dir", metavar="DIR", help="For the checkpoint. [default: beside DIR]")
@options.running
def command(tokenizer: str, stores: tuple[str, ...], output: str, **keywords: Any) -> None:
    """Shrink a tokenizer to the tokens that some stores use most.

    Every byte stays, as do the special tokens and whatever a kept token is built from. Make the
    stores with `mmbpe ingest --template TOKENIZER`.
    """
    from mmbpe.training.pruning.prune import prune

    prune(tokenizer, list(stores), output, **keywords)
