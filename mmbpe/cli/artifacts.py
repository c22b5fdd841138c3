"""`mmbpe info`, `verify` and `export`, which each take a store, a token cache or a tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast

import click
from click.core import ParameterSource

from mmbpe.cli import options
from mmbpe.cli.console import log, say
from mmbpe.corpus.sources.remote.addresses import is_address, is_remote, shown
from mmbpe.errors import Error, UsageError, printable
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path
from mmbpe.runtime.sizes import MIB

_MOST_ITEMS_SHOWN = 5
_MOST_VALUES_SHOWN = 30
_STORE_MEMORY = 32 * MIB  # a page of words, as objects and as text
_SAVING_MEMORY = 16 * MIB
_FORMATS = {
    "tokenizer": ("hf", "gpt2", "tiktoken", "sentencepiece"),
    "store": ("json", "tsv"),
    "cache": ("mmbpe", "parquet", "megatron", "nanogpt", "llmc", "datatrove"),
}
_TOKENIZER_FILES = ("tokenizer.json", "merges.txt", "meta.json", "*.tiktoken")


@click.command("info")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing left out.")
@click.option(
    "--by",
    metavar="COLUMN",
    help="Count a cache's documents and tokens for each value or quantile of a kept column.",
)
@click.option(
    "--top",
    type=click.IntRange(min=0),
    metavar="N",
    help="List a store's N most frequent words, or with --by, the N values with the most tokens.",
)
@options.tokenizer_pattern
@options.storage
def info_command(
    path: str,
    as_json: bool,
    by: str | None,
    top: int | None,
    pattern: str | None,
    storage_options: Any,
) -> None:
    """Describe a store, a tokenizer or a token cache. The last two may be at an address."""
    from mmbpe.cache.info import describe_cache
    from mmbpe.cache.select.summary import summary_lines
    from mmbpe.store.store import Store, describe_store
    from mmbpe.tokenizer.tokenizer import as_tokenizer
    from mmbpe.tokenizer.tokenizer_info import describe_tokenizer

    place, path = _located(path, storage_options)
    kind = kind_of(place)
    refuse_pattern(path, kind)
    if by is not None:
        if kind != "cache":
            raise UsageError(f"--by is for a token cache, and {path} is a {kind}. Leave it out.")
        _print_summary(place, by, top, as_json)
        return
    if top is not None and kind != "store":
        raise UsageError(f"--top lists the words of a store, and {path} is a {kind}. Leave it out.")
    match kind:
        case "store":
            facts = describe_store(user_path(path))
        case "cache":
            facts = describe_cache(place)
        case "tokenizer":
            facts = describe_tokenizer(
                as_tokenizer(place, pattern, for_ids=False, storage_options={})
            )
    facts = {"kind": kind, **facts}
    words = Store.open(path).most_common(top) if top else []
    if as_json:
        if top is not None:
            facts["top"] = [{"word": word, "count": count} for word, count in words]
        click.echo(json.dumps(facts, indent=2))
        return
    if columns := facts.get("columns"):  # their names are the user's, and are shown as they are
        facts["columns"] = ", ".join(f"{name} ({type_})" for name, type_ in columns.items())
    selection = facts.pop("selection", None)
    width = max(map(len, facts))
    for name, value in facts.items():
        if text := _plain(value):
            click.echo(printable(f"{name.replace('_', ' '):{width}}  {text}".replace("\n", "\\n")))
    if selection:
        click.echo(printable("\n".join(["", *summary_lines(selection)])))
    if words:
        click.echo()
        width = len(f"{words[0][1]:,}")
        for word, count in words:  # in quotes, which show the spaces
            click.echo(printable(f"{count:{width},}  {json.dumps(word, ensure_ascii=False)}"))


def _print_summary(path: StrPath, column: str, top: int | None, as_json: bool) -> None:
    from mmbpe.cache.columns.summary import summary_by
    from mmbpe.cache.read.token_cache import TokenCache

    cache = TokenCache.open(path)
    summary = summary_by(cache, column, top, None if as_json else _MOST_VALUES_SHOWN)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
        return
    rows = [(_label_of(group), group) for group in summary["groups"]]
    rows += [(f"({name})", summary[name]) for name in ("others", "nulls")]
    wide = max(len(f"{len(cache):,}"), len("documents")), max(len(f"{len(cache.tokens):,}"), 6)
    click.echo(printable(f"{'documents':>{wide[0]}}  {'tokens':>{wide[1]}}   share  {column}"))
    for label, group in rows:
        if documents := group["documents"]:
            tokens, share = group["tokens"], group["tokens"] / max(len(cache.tokens), 1)
            line = f"{documents:{wide[0]},}  {tokens:{wide[1]},}  {share:6.1%}  {label}"
            click.echo(printable(line))


def _label_of(group: dict[str, object]) -> str:
    """Text is in quotes, which tell it from a number and show its spaces."""
    values = (group[key] for key in ("value", "min", "max") if key in group)
    texts = dict.fromkeys(json.dumps(value, ensure_ascii=False) for value in values)
    return " to ".join(text if len(text) <= 100 else f"{text[:97]}..." for text in texts)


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


@click.command("verify")
@click.argument("path")
@options.storage
@click.pass_context
def verify_command(context: click.Context, path: str, storage_options: Any) -> None:
    """Check every file of a store, a token cache or a tokenizer against its checksum."""
    from mmbpe.cache.info import verify_cache
    from mmbpe.store.store import verify_store
    from mmbpe.tokenizer.tokenizer_info import verify_tokenizer

    place, path = _located(path, storage_options)
    if not is_remote(place) and not user_path(path).is_dir():
        raise Error(f"{path} is not a folder. Name that of a store, a token cache or a tokenizer.")
    kind = kind_of(place)
    verify = {"store": verify_store, "cache": verify_cache, "tokenizer": verify_tokenizer}[kind]
    faults = verify(cast(Path, place) if is_remote(place) else user_path(path))
    for fault in faults:
        say(f"Error: {fault}")
    if faults:
        context.exit(1)
    click.echo(printable(f"{path}: the {kind} is intact."))


@click.command("export")
@click.argument("source")
@click.option(
    "--format",
    required=True,
    type=click.Choice([name for names in _FORMATS.values() for name in names]),
    metavar="FORMAT",
    help=" ".join(f"For a {kind}: {', '.join(names)}." for kind, names in _FORMATS.items()),
)
@click.option(
    "--output", "-o", metavar="PATH", required=True, help="Where to write: a path, or an address."
)
@click.option(
    "--drop-mask", is_flag=True, help="Export a cache of chats to a format that has no loss mask."
)
@click.option(
    "--inexact", is_flag=True, help="Export even if some ids then differ, or TSV leaves words out."
)
@options.tokenizer_pattern
@options.storage
@options.overwrite
@options.memory
@options.quiet
def export_command(
    source: str,
    format: str,
    output: str,
    drop_mask: bool,
    inexact: bool,
    pattern: str | None,
    storage_options: Any,
    overwrite: bool,
    memory: str | None,
    progress: bool,
) -> None:
    """Write a tokenizer, a store's word counts or a token cache in another tool's format."""
    from mmbpe.cache.export.token_files import export_cache
    from mmbpe.cache.read.token_cache import TokenCache
    from mmbpe.corpus.outputs.destination import Destination, exporting
    from mmbpe.runtime.budget import RunOptions
    from mmbpe.store.contents import Contents
    from mmbpe.store.store import export_store
    from mmbpe.tokenizer.exporting import export_tokenizer
    from mmbpe.tokenizer.loading_budget import LoadingBudget
    from mmbpe.tokenizer.tokenizer import as_tokenizer

    if drop_mask and format not in _FORMATS["cache"]:
        raise UsageError("Only a token cache has a loss mask. Leave out --drop-mask.")
    if inexact and format not in (*_FORMATS["tokenizer"], "tsv"):
        raise UsageError(f"The {format} export is always exact. Leave out --inexact.")
    if output == "-":
        raise UsageError("-o takes a path. For a format of one file, -o /dev/stdout prints it.")
    run = RunOptions(memory=memory)
    target = Destination.of(output, storage_options, overwrite=overwrite, progress=progress)
    if format in ("json", "tsv", "tiktoken", "sentencepiece") and target.is_folder:
        raise UsageError(f"{target} is a folder, and this format is one file. Add the file's name.")
    place, source = _located(source, storage_options)
    written: Sequence[object] = [target]
    with explained_os_errors(str(target)):
        kind = kind_of(place)
        refuse_pattern(source, kind)
        if format not in _FORMATS[kind] and (is_remote(place) or user_path(place).exists()):
            raise UsageError(
                f"{source} is a {kind}, whose formats are {', '.join(_FORMATS[kind])}."
            )
        if format in _FORMATS["store"]:
            with exporting(target, run, _STORE_MEMORY):
                export_store(Contents.of(user_path(place)), format, target, inexact=inexact)
        elif format in _FORMATS["cache"]:
            cache = TokenCache.open(place)
            written = export_cache(cache, format, target, drop_mask=drop_mask, memory=memory)
        else:
            budget = LoadingBudget(run, target.needs(_SAVING_MEMORY).total)
            tokenizer = as_tokenizer(place, pattern, budget, for_ids=False, storage_options={})
            with exporting(target, run, _SAVING_MEMORY):
                export_tokenizer(tokenizer, format, target, inexact=inexact)
    names = ", ".join(map(str, written if len(written) <= 3 else [written[0], "...", written[-1]]))
    log.info("Exported the %s as %s to %s.", kind, format, names)


def _located(name: str, storage_options: Any) -> tuple[StrPath, str]:
    """What to read, and what to call it."""
    from mmbpe.corpus.sources.remote.paths import path_or_address

    return path_or_address(name, storage_options) if is_address(name) else name, shown(name)


def kind_of(source: StrPath) -> Literal["store", "cache", "tokenizer"]:
    """What is no folder is left to the tokenizer loader, which also takes Hub names."""
    from mmbpe.cache.info import is_cache
    from mmbpe.store.contents import is_store

    if is_remote(source):
        return "cache" if is_cache(source) else _other_remote_kind(cast(Path, source))
    path = user_path(source)
    if is_store(path):
        return "store"
    if is_cache(path):
        return "cache"
    if path.is_dir() and not any(any(path.glob(name)) for name in _TOKENIZER_FILES):
        raise Error(f"{source} is not a store, a tokenizer or a token cache. Check the path.")
    return "tokenizer"


def _other_remote_kind(folder: Path) -> Literal["tokenizer"]:
    from mmbpe.store.contents import is_store

    if is_store(folder):
        raise UsageError(f"{folder} is a store, which is read only from a disk. Copy it there.")
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES[:3]) and not folder.is_file():
        raise Error(f"{folder} is not a tokenizer or a token cache. Check the address.")
    return "tokenizer"


def refuse_pattern(source: str, kind: str) -> None:
    """Unless `source` is a tokenizer. MMBPE_PATTERN may be set for other commands."""
    origin = click.get_current_context().get_parameter_source("pattern")
    if kind != "tokenizer" and origin == ParameterSource.COMMANDLINE:
        raise UsageError(f"--pattern is for a tokenizer, and {source} is a {kind}. Leave it out.")
