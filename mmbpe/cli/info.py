"""`mmbpe info`."""

import json

import click

from mmbpe.cli import options
from mmbpe.cli.kinds import kind_of
from mmbpe.errors import printable
from mmbpe.runtime.files import user_path

_MOST_ITEMS_SHOWN = 5


@click.command("info")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing left out.")
@options.tokenizer_pattern
def command(path: str, as_json: bool, pattern: str | None) -> None:
    """Describe a store, a tokenizer or a token cache."""
    from mmbpe.cache.cache_info import describe_cache
    from mmbpe.store.store_info import describe_store
    from mmbpe.tokenizer.tokenizer import Tokenizer
    from mmbpe.tokenizer.tokenizer_info import describe_tokenizer

    match kind := kind_of(path):
        case "store":
            facts = describe_store(user_path(path))
        case "cache":
            facts = describe_cache(user_path(path))
        case "tokenizer":
            facts = describe_tokenizer(Tokenizer.load(path, pattern=pattern))
    facts = {"kind": kind, **facts}
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        if text := _plain(value):
            click.echo(printable(f"{name.replace('_', ' '):{width}}  {text}".replace("\n", "\\n")))


def _plain(value: object) -> str:
    """A value on one line, or nothing if it says nothing."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case {"path": path}:
            return str(path)
        case dict():
            parts = {name: _plain(part) for name, part in value.items() if part}
            return ", ".join(f"{name.replace('_', ' ')} {text}" for name, text in parts.items())
        case list() | tuple():
            more = len(value) - _MOST_ITEMS_SHOWN
            shown = ", ".join(map(_plain, value[:_MOST_ITEMS_SHOWN]))
            return f"{shown} and {more:,} more" if more > 0 else shown
    return str(value)
