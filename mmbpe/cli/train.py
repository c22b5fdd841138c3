"""`mmbpe train` and `mmbpe prune`, which make a tokenizer from stores."""

import glob
import os
import shlex
import sys
import time
from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.console import log
from mmbpe.corpus.sources.remote.addresses import shown
from mmbpe.runtime.sizes import counted


def _sizes(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return list(dict.fromkeys(int(size) for size in text.split(",")))
    except ValueError:
        raise click.BadParameter("write one size, such as 32000, or several: 8000,32000.") from None


def _number(flag: str, help: str, **settings: Any) -> options.Decorator:
    return click.option(flag, type=int, metavar="N", help=help, **settings)


@click.command("train")
@click.argument("stores", metavar="STORE[:WEIGHT]...", nargs=-1, required=True)
@click.option(
    "--output", "-o", metavar="DIR", required=True, help="The tokenizer's folder, or its address."
)
@click.option(
    "--vocab-size",
    metavar="N[,N...]",
    callback=_sizes,
    help="Tokens in all. Several sizes go to DIR/N.",
)
@click.option(
    "--algorithm",
    type=click.Choice(["bpe", "unigram"]),
    help="Learn merges, or pieces with probabilities. [default: the template's, or bpe]",
)
@click.option(
    "--unit",
    type=click.Choice(["byte", "unicode"]),
    help="Merge bytes, or characters with byte fallback. [default: the store's, or byte]",
)
@_number("--alphabet-size", "With --unit unicode, keep the N most frequent characters.")
@click.option("--special", metavar="TOKEN", multiple=True, help="Reserve one more special token.")
@click.option(
    "--added-token",
    metavar="TOKEN",
    multiple=True,
    help="Reserve a token that is always kept whole.",
)
@click.option("--eos-token", metavar="TOKEN", help="The end token. [default: <|endoftext|>]")
@click.option("--bos-token", metavar="TOKEN", help="The start token.")
@click.option("--pad-token", metavar="TOKEN", help="The padding token.")
@click.option(
    "--chat-template",
    metavar="FILE|chatml",
    help="The chat template to save. chatml also reserves its tokens.",
)
@click.option("--auto-bos", is_flag=True, help="Have transformers put the start token first.")
@click.option("--auto-eos", is_flag=True, help="Have transformers put the end token last.")
@_number("--max-length", "The model's context, to which transformers truncates.")
@_number("--min-frequency", "Stop when no pair occurs N times.", default=0)
@_number("--max-token-bytes", "Learn no token longer than N bytes.")
@_number("--max-token-words", "Learn no token of more than N space-separated words.")
@click.option("--forbid", metavar="TEXT", multiple=True, help="Learn no token that holds TEXT.")
@_number("--min-word-count", "Drop the words that occur fewer than N times. Changes the result.")
@_number("--max-words", "Keep only the N most frequent words. Changes the result.")
@click.option("--extend", metavar="TOKENIZER", help="Keep its ids and merges, and learn more.")
@_number("--keep-merges", "With --extend, keep only the first N merges.")
@_number("--add-tokens", "With --extend, N more tokens than it has, in place of --vocab-size.")
@click.option(
    "--change-splitting",
    is_flag=True,
    help="With --extend, split as the store does, though old text then gets other ids.",
)
@click.option(
    "--script",
    metavar="NAME",
    multiple=True,
    help="With --extend, learn only tokens with a piece of this script, such as Cyrillic.",
)
@click.option(
    "--balance",
    type=float,
    metavar="ALPHA",
    help="Give the stores shares in proportion to bytes ** ALPHA, from 0 to 1.",
)
@click.option(
    "--parity",
    is_flag=True,
    help="Each merge serves the store that is compressed worst. WEIGHT is its target rate.",
)
@click.option(
    "--parity-dev",
    metavar="FILE|none",
    multiple=True,
    help="A parallel text for each store, in order. --parity evens out their tokens instead. "
    "A store with none, such as code, gets its share of the merges.",
)
@_number("--global-merges", "With --parity, learn N merges of plain BPE first.", default=0)
@options.tokenizer_pattern
@_number("--hot-pairs", "The most pairs that a round follows. Never changes the result.")
@click.option("--report", metavar="FILE", help="Write time and memory by phase and round, as JSON.")
@options.shared(
    "--work-dir", metavar="DIR", help="For scratch files and the checkpoint. [default: beside DIR]"
)
@options.overwrite
@options.storage
@options.running
def train_command(
    stores: tuple[str, ...], output: str, vocab_size: list[int] | None, **keywords: Any
) -> None:
    """Learn a tokenizer from one or more stores.

    WEIGHT multiplies a store's counts. Run the same command again to resume it.
    """
    from mmbpe.training.train import train

    started = time.monotonic()
    if sys.platform == "win32":  # whose shells leave wildcards to the program
        stores = tuple(path for given in stores for path in sorted(glob.glob(given)) or [given])
    trained = train(list(stores), output, vocab_size=vocab_size, **keywords)
    tokenizers = trained if isinstance(trained, list) else [trained]
    sizes = vocab_size or []
    output = shown(output)
    folders = [os.path.join(output, str(size)) for size in sizes] if len(sizes) > 1 else [output]
    for folder, tokenizer in zip(folders, tokenizers, strict=True):
        log.info("%s holds %s.", folder, counted(tokenizer.vocab_size, "token"))
    log.info(
        "Took %.1f s. Next: mmbpe encode INPUT... -t %s",
        time.monotonic() - started,
        shlex.quote(folders[-1]),
    )


@click.command("prune")
@click.argument("tokenizer", metavar="TOKENIZER")
@click.argument("stores", metavar="STORE[:WEIGHT]...", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    metavar="DIR",
    required=True,
    help="The new tokenizer's folder, or its address.",
)
@click.option("--vocab-size", type=int, metavar="N", required=True, help="Tokens in all.")
@options.tokenizer_pattern
@options.overwrite
@options.storage
@options.shared("--work-dir", metavar="DIR", help="For the checkpoint. [default: beside DIR]")
@options.running
def prune_command(tokenizer: str, stores: tuple[str, ...], output: str, **keywords: Any) -> None:
    """Shrink a tokenizer to the tokens that some stores use most.

    Every byte stays, as do the special tokens and whatever a kept token is built from. Make the
    stores with `mmbpe ingest --template TOKENIZER`.
    """
    from mmbpe.training.prune import prune

    prune(tokenizer, list(stores), output, **keywords)
