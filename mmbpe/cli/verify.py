"""`mmbpe verify`."""

import click

from mmbpe.cli.console import say
from mmbpe.cli.kinds import kind_of
from mmbpe.errors import Error, printable
from mmbpe.runtime.files import user_path


@click.command("verify")
@click.argument("path")
@click.pass_context
def command(context: click.Context, path: str) -> None:
    """Check every file of a store, a token cache or a tokenizer against its checksum."""
    from mmbpe.cache.cache_info import verify_cache
    from mmbpe.store.store_info import verify_store
    from mmbpe.tokenizer.tokenizer_info import verify_tokenizer

    if not user_path(path).is_dir():
        raise Error(f"{path} is not a folder. Name that of a store, a token cache or a tokenizer.")
    kind = kind_of(path)
    verify = {"store": verify_store, "cache": verify_cache, "tokenizer": verify_tokenizer}[kind]
    faults = verify(user_path(path))
    for fault in faults:
        say(f"Error: {fault}")
    if faults:
        context.exit(1)
    click.echo(printable(f"{path}: the {kind} is intact."))
