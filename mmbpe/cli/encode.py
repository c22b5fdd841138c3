"""`mmbpe encode`"""

from typing import Any

import click
from click.core import ParameterSource

from mmbpe.cli import options
from mmbpe.cli.cache import cache_dir
from mmbpe.cli.chat import chat_options
from mmbpe.cli.console import log, print_path
from mmbpe.errors import UsageError


@click.command("encode")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@options.shared(
    "--tokenizer",
    "-t",
    required=True,
    metavar="TOKENIZER",
    help="A tokenizer's folder or file, or a Hugging Face model name.",
)
@options.tokenizer_pattern
@cache_dir
@click.option(
    "--add-eos/--no-add-eos",
    default=True,
    help="End each document with the end token. [default: on]",
)
@click.option(
    "--add-bos/--no-add-bos",
    default=None,
    help="Begin each document with the start token. [default: if the post-processor does]",
)
@click.option(
    "--eos-token",
    metavar="TOKEN",
    help="The end token. [default: the tokenizer's, else its <|endoftext|> or </s>]",
)
@click.option(
    "--allow-special/--no-allow-special",
    default=None,
    help="Turn special tokens in the text into their ids, or keep them as text. "
    "[default: as text, but stop if most documents hold one]",
)
@click.option("--compress", is_flag=True, help="Store the ids as zstd blocks.")
@chat_options
@options.reading
@options.storage
@options.running
def command(inputs: tuple[str, ...], **settings: Any) -> None:
    """Encode a corpus into a token cache, and print the cache's path.

    INPUT is a file, a folder, a glob, or - for standard input. A cache that exists is found
    again, only new files are encoded, and an interrupted run goes on where it stopped.
    """
    from mmbpe.cache.build.encode import encode

    is_given = (
        click.get_current_context().get_parameter_source("add_eos") != ParameterSource.DEFAULT
    )
    if settings["chat"] and settings["add_eos"] and is_given:
        raise UsageError("With --chat, the template writes the end tokens. Leave out --add-eos.")
    print_path(encode(inputs, **settings).path)
    log.info("Next: give this path to mmbpe.Loader in Python, or to `mmbpe export`.")
