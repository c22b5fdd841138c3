"""`mmbpe export`."""

import click

from mmbpe.cli import options
from mmbpe.cli.console import log
from mmbpe.cli.kinds import kind_of, refuse_pattern
from mmbpe.errors import UsageError
from mmbpe.runtime.files import explained_os_errors, names_a_folder, user_path

_FORMATS = {
    "tokenizer": ("hf", "gpt2", "tiktoken", "sentencepiece"),
    "store": ("json", "tsv"),
    "cache": ("mmbpe", "parquet", "megatron", "nanogpt", "llmc", "datatrove"),
}


@click.command("export")
@click.argument("source")
@click.option(
    "--format",
    required=True,
    type=click.Choice([name for names in _FORMATS.values() for name in names]),
    metavar="FORMAT",
    help=" ".join(f"For a {kind}: {', '.join(names)}." for kind, names in _FORMATS.items()),
)
@click.option("--output", "-o", metavar="PATH", required=True, help="Where to write.")
@click.option(
    "--drop-mask", is_flag=True, help="Export a cache of chats to a format that has no loss mask."
)
@click.option(
    "--inexact", is_flag=True, help="Export even if some ids then differ, or TSV leaves words out."
)
@options.tokenizer_pattern
@options.overwrite
@options.quiet
def command(
    source: str,
    format: str,
    output: str,
    drop_mask: bool,
    inexact: bool,
    pattern: str | None,
    overwrite: bool,
    progress: bool,
) -> None:
    """Write a tokenizer, a store's word counts or a token cache in another tool's format."""
    from mmbpe.cache.read.token_cache import TokenCache
    from mmbpe.cache.token_files import export_cache
    from mmbpe.store.contents import Contents
    from mmbpe.store.count_files import export_store
    from mmbpe.tokenizer.exporting import export_tokenizer
    from mmbpe.tokenizer.tokenizer import as_tokenizer

    if drop_mask and format not in _FORMATS["cache"]:
        raise UsageError("Only a token cache has a loss mask. Leave out --drop-mask.")
    if inexact and format not in (*_FORMATS["tokenizer"], "tsv"):
        raise UsageError(f"The {format} export is always exact. Leave out --inexact.")
    if output == "-":
        raise UsageError("-o takes a path. For a format of one file, -o /dev/stdout prints it.")
    if format in ("json", "tsv", "tiktoken", "sentencepiece") and names_a_folder(output):
        raise UsageError(f"{output} is a folder, and this format is one file. Add the file's name.")
    local, written = user_path(source), [user_path(output)]
    with explained_os_errors(output):
        kind = kind_of(source)
        refuse_pattern(source, kind)
        if format not in _FORMATS[kind] and local.exists():
            raise UsageError(
                f"{source} is a {kind}, whose formats are {', '.join(_FORMATS[kind])}."
            )
        if format in _FORMATS["store"]:
            export_store(Contents.of(local), format, written[0], inexact=inexact)
        elif format in _FORMATS["cache"]:
            written = export_cache(
                TokenCache.open(local), format, output, drop_mask=drop_mask, overwrite=overwrite
            )
        else:
            tokenizer = as_tokenizer(source, pattern, for_ids=False)
            export_tokenizer(tokenizer, format, output, inexact=inexact, overwrite=overwrite)
    names = ", ".join(map(str, written if len(written) <= 3 else [written[0], "...", written[-1]]))
    log.info("Exported the %s as %s to %s.", kind, format, names)
