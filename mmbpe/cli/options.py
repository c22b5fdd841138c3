"""Options that several commands share. Each has an `MMBPE_*` environment variable."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import click

from mmbpe.cli.console import log
from mmbpe.corpus.read_options import DEFAULT_SEPARATOR, FORMATS, QUOTINGS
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
    from mmbpe.corpus.remote.addresses import parse_storage_options

    refuse_repeated_keys(option, pairs)
    return parse_storage_options(pairs)


storage = shared(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    type=WHOLE_TEXT,
    callback=_storage_options,
    help="A setting for remote inputs, such as anon=true or endpoint_url=URL. Repeatable.",
)

# These arrive as the keywords of `ReadOptions`.
reading = together(
    shared(
        "--format",
        type=click.Choice(FORMATS),
        help="The format of the inputs. [default: by extension, or else by content]",
    ),
    shared(
        "--column",
        metavar="PATH",
        multiple=True,
        type=WHOLE_TEXT,
        help="The field that holds the text, such as messages[].content. Repeat to join several.",
    ),
    shared("--records", metavar="PATH", help="A list whose items are the records, such as data."),
    shared("--delimiter", metavar="CHAR", help="What separates the cells of a CSV or TSV."),
    shared("--no-header", is_flag=True, help="The first row is data. Columns count from 1."),
    shared(
        "--quoting",
        type=click.Choice(QUOTINGS),
        help="Whether quotes enclose cells (csv) or are text (none).",
    ),
    shared(
        "--separator",
        metavar="TEXT",
        default=DEFAULT_SEPARATOR,
        show_default=True,
        help="What separates the documents of a text file.",
    ),
    shared("--lines", is_flag=True, help="Make each line of a text file a document."),
    shared(
        "--encoding", metavar="NAME", help="The encoding of files without a BOM. [default: utf-8]"
    ),
    shared(
        "--on-error",
        type=click.Choice(["skip", "fail"]),
        default="skip",
        show_default=True,
        help="What to do with a malformed, null or missing record.",
    ),
    shared("--max-bytes", metavar="SIZE", help="Take only this much text, from the start."),
    shared("--max-docs", type=int, metavar="N", help="Take only the first N documents."),
    shared("--max-doc-chars", type=int, metavar="N", help="Cut each document to N characters."),
    shared("--sample", type=float, metavar="FRACTION", help="Take this share of the documents."),
    shared("--seed", type=int, default=0, metavar="N", help="Chooses the sample. [default: 0]"),
    shared("--shard", metavar="I/N", help="Take only share I of N of the work, counting from 0."),
)

overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace files in the way that mmbpe has no record of."
)
tokenizer_pattern = shared(
    "--pattern",
    metavar="NAME|REGEX",
    help="The splitting rules of a tokenizer file that holds none. "
    "[default: gpt2; required for .tiktoken]",
)
