"""`mmbpe ingest`."""

import shlex
import time
from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.console import log
from mmbpe.runtime.files import user_path
from mmbpe.runtime.sizes import counted, format_size

_MOST_STORES_SHOWN = 10


@click.command("ingest")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--output", "-o", metavar="STORE", required=True, help="The store to make or add to.")
@options.shared(
    "--pattern",
    metavar="NAME|REGEX",
    multiple=True,
    type=options.WHOLE_TEXT,
    help="How text is split into words: gpt2, cl100k, o200k, llama3, qwen2, deepseek-coder, "
    "deepseek-v3, superbpe-1, superbpe-2, sentencepiece, or a regex. Repeat for stages. "
    "[default: cl100k]",
)
@click.option(
    "--template",
    metavar="TOKENIZER",
    help="Take the normalizer, splitting rules and special tokens from a tokenizer.",
)
@click.option(
    "--special",
    metavar="TOKEN",
    multiple=True,
    help="A token to cut out of the text. Repeatable. [default: <|endoftext|>]",
)
@click.option(
    "--added-token",
    metavar="TOKEN",
    multiple=True,
    help="The same, but encoding always keeps it whole. Repeatable.",
)
@click.option("--overwrite", is_flag=True, help="Replace the store instead of adding to it.")
@click.option("--group-by", metavar="COLUMN", help="Write a store for each value, in STORE/VALUE.")
@options.reading
@options.storage
@options.running
def command(pattern: tuple[str, ...], special: tuple[str, ...], **keywords: Any) -> None:
    """Count the words of a corpus into a store.

    INPUT is a file, a folder, a glob, or - for standard input. Run the same command again to
    resume it, or with other inputs to add them.
    """
    from mmbpe.store.ingest import ingest

    started = time.monotonic()
    chosen = pattern[0] if len(pattern) == 1 else pattern or None
    result = ingest(pattern=chosen, special=special or None, **keywords)
    stores = [*result.values()] if isinstance(result, dict) else [result]
    stores.sort(key=lambda store: -store.bytes)
    for store in stores[:_MOST_STORES_SHOWN]:
        log.info(
            "%s holds %s (%s): %s, %s distinct.",
            store.path,
            counted(store.documents, "document"),
            format_size(store.bytes),
            counted(store.words, "word"),
            f"{store.distinct_words:,}",
        )
    if smaller := len(stores[_MOST_STORES_SHOWN:]):
        log.info(
            "There %s.", "is 1 smaller store" if smaller == 1 else f"are {smaller:,} smaller stores"
        )
    path = shlex.quote(str(user_path(keywords["output"]))) + "/*" * isinstance(result, dict)
    others = " ... (the stores of all shards)" if keywords["shard"] else ""
    log.info(
        "Took %.1f s. Next: mmbpe train %s%s -o tokenizer --vocab-size 32000",
        time.monotonic() - started,
        path,
        others,
    )
