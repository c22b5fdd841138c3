"""Options that several commands share. Each has an `MMBPE_*` environment variable."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import Field, fields
from typing import Any, TypeAlias

import click

from mmbpe.cli.console import log
from mmbpe.corpus.options import ReadOptions
from mmbpe.errors import UsageError

Command: TypeAlias = Callable[..., Any]
Decorator: TypeAlias = Callable[[Command], Command]


def shared(flag: str, *names: str, **settings: Any) -> Decorator:
    variable = "MMBPE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, **settings)


class _WholeText(click.types.StringParamType):
    """For a repeatable option whose environment variable is one value, spaces and all."""

    envvar_list_splitter = "\0"


WHOLE_TEXT = _WholeText()


def together(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda so_far, add: add(so_far), options[::-1], command)


def _progress_unless_quiet(_context: click.Context, _option: click.Parameter, quiet: bool) -> bool:
    if quiet:
        log.setLevel(logging.WARNING)
    return not quiet


quiet = shared(
    "--quiet",
    "-q",
    "progress",
    is_flag=True,
    callback=_progress_unless_quiet,
    help="Print no progress and no summary. Warnings and errors still show.",
)

memory = shared(
    "--memory",
    metavar="SIZE",
    help="The most memory for all processes together, such as 512M. "
    "[default: 3/4 of what is available]",
)

workers = shared("--workers", type=int, metavar="N", help="Worker processes. [default: the cores]")

# These arrive as keywords that ingest, train and encode all take.
running = together(
    memory,
    workers,
    shared("--ray", metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one here."),
    quiet,
    shared("--cpu-profile", metavar="FILE", help="Write a pstats profile of all processes."),
    shared("--memory-profile", metavar="FILE", help="Write a trace of each process's memory."),
)


def refuse_repeated_keys(option: click.Parameter, pairs: Iterable[str]) -> None:
    """For an option that takes KEY=VALUE. A value is never shown, since it may be a secret."""
    for key, times in Counter(pair.partition("=")[0] for pair in pairs if "=" in pair).items():
        if times > 1:
            raise UsageError(f"{option.opts[0]} sets {key} {times} times. Keep one.")


def _storage_options(_context: click.Context, option: click.Parameter, pairs: list[str]) -> Any:
    from mmbpe.corpus.sources.remote.addresses import parse_storage_options

    refuse_repeated_keys(option, pairs)
    return parse_storage_options(pairs)


storage = shared(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    type=WHOLE_TEXT,
    callback=_storage_options,
    help="A setting for addresses, such as anon=true or endpoint_url=URL. Repeatable.",
)


def reading_option(about: Field[Any], option: Callable[..., Decorator] = shared) -> Decorator:
    settings = {**about.metadata, "default": about.default, "is_flag": about.default is False}
    if choices := settings.pop("choices", None):
        settings["type"] = click.Choice(choices)
    elif settings.get("multiple"):
        settings["type"] = WHOLE_TEXT
    return option("--" + about.name.replace("_", "-"), **settings)


# These arrive as the keywords of `ReadOptions`.
reading = together(*(reading_option(each) for each in fields(ReadOptions) if each.metadata))

overwrite = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace files in the way that mmbpe has no record of; in a bucket, any that differ.",
)

tokenizer_pattern = shared(
    "--pattern",
    metavar="NAME|REGEX",
    help="The splitting rules of a tokenizer file that holds none. "
    "[default: gpt2; required for .tiktoken]",
)
