"""`mmbpe info`."""

import json

import click

from mmbpe.cli import options
from mmbpe.cli.kinds import kind_of, refuse_pattern
from mmbpe.errors import UsageError, printable
from mmbpe.runtime.files import user_path

_MOST_ITEMS_SHOWN = 5


@click.command("info")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing left out.")
@click.option(
    "--top", type=click.IntRange(min=0), metavar="N", help="List a store's N most frequent words."
)
@options.tokenizer_pattern
def command(path: str, as_json: bool, top: int | None, pattern: str | None) -> None:
    """Describe a store, a tokenizer or a token cache."""
    from mmbpe.cache.cache_info import describe_cache
    from mmbpe.store.store import Store
    from mmbpe.store.store_info import describe_store
    from mmbpe.tokenizer.tokenizer import as_tokenizer
    from mmbpe.tokenizer.tokenizer_info import describe_tokenizer

    kind = kind_of(path)
    refuse_pattern(path, kind)
    if top is not None and kind != "store":
        raise UsageError(f"--top lists the words of a store, and {path} is a {kind}. Leave it out.")
    match kind:
        case "store":
            facts = describe_store(user_path(path))
        case "cache":
            facts = describe_cache(user_path(path))
        case "tokenizer":
            facts = describe_tokenizer(as_tokenizer(path, pattern, for_ids=False))
    facts = {"kind": kind, **facts}
    words = Store.open(path).most_common(top) if top else []
    if as_json:
        if top is not None:
            facts["top"] = [{"word": word, "count": count} for word, count in words]
        click.echo(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        if text := _plain(value):
            click.echo(printable(f"{name.replace('_', ' '):{width}}  {text}".replace("\n", "\\n")))
    if words:
        click.echo()
        width = len(f"{words[0][1]:,}")
        for word, count in words:  # in quotes, which show the spaces
            click.echo(printable(f"{count:{width},}  {json.dumps(word, ensure_ascii=False)}"))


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
