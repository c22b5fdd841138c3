"""`mmbpe import`"""

from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.cache import cache_dir
from mmbpe.cli.console import log, print_path


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.shared(
    "--tokenizer",
    "-t",
    required=True,
    metavar="TOKENIZER",
    help="The tokenizer that made the files: a folder, a file or a Hugging Face model name.",
)
@options.tokenizer_pattern
@cache_dir
@click.option(
    "--format",
    type=click.Choice(["megatron", "datatrove", "nanogpt", "llmc", "parquet"]),
    help="The format of the files. [default: as the files tell]",
)
@options.shared(
    "--split",
    metavar="NAME|all",
    multiple=True,
    help="Which files to take, where they are named for splits. Repeatable. [default: train]",
)
@click.option(
    "--eos-token", metavar="TOKEN", help="The files' end token. [default: the tokenizer's]"
)
@click.option(
    "--dtype",
    type=click.Choice(["uint16", "uint32", "uint64"]),
    help="The width of the ids, for a file that does not say.",
)
@click.option("--column", metavar="NAME", help="Parquet's column of ids. [default: input_ids]")
@click.option(
    "--mask-column",
    metavar="NAME",
    help="Parquet's loss mask. [default: assistant_masks, completion_mask, loss_mask and labels]",
)
@click.option("--drop-mask", is_flag=True, help="Leave the loss mask out.")
@click.option(
    "--check/--no-check", default=True, help="Stop at signs of another tokenizer. [default: on]"
)
@options.storage
@options.running
def command(files: tuple[str, ...], **settings: Any) -> None:
    """Bring another tool's token files in as a cache, and print the cache's path.

    FILE is a file, a folder, a glob, or the prefix of Megatron's .bin and .idx. A cache that exists
    is found again, and an interrupted run goes on where it stopped.
    """
    from mmbpe.cache.imports.import_tokens import import_tokens

    print_path(import_tokens(files, **settings).path)
    log.info("Next: give this path to mmbpe.Loader in Python, or to `mmbpe select`.")
