import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from mmbpe.cli import options
from mmbpe.cli.chat import chat_options, require_chat
from mmbpe.cli.console import log
from mmbpe.errors import UsageError, printable, require_at_least, warn
from mmbpe.runtime.sizes import counted

if TYPE_CHECKING:
    from mmbpe.cache.read.token_cache import TokenCache
    from mmbpe.tokenizer.tokenizer import Tokenizer

_TOKENS_SHOWN = 2000
_LONGEST_VALUE = 200


@click.command()
@click.argument("text", required=False)
@options.shared(
    "--tokenizer",
    "-t",
    "source",
    metavar="TOKENIZER",
    help="A path or a Hub name. [default with --cache: the cache's own]",
)
@options.tokenizer_pattern
@click.option("--allow-special", is_flag=True, help="Give special tokens in the text their ids.")
@click.option("--cache", metavar="CACHE", help="Show a document of this cache or view.")
@click.option("--doc", type=int, metavar="N", help="Which document of --cache, from 0.")
@click.option(
    "--max-tokens",
    type=int,
    metavar="N",
    help=f"How much of that document to show. [default: {_TOKENS_SHOWN}]",
)
@chat_options
@options.storage
def command(
    text: str | None,
    source: str | None,
    pattern: str | None,
    cache: str | None,
    doc: int | None,
    max_tokens: int | None,
    allow_special: bool,
    chat: bool,
    storage_options: Any,
    **chat_settings: Any,
) -> None:
    """Print TEXT, or standard input, as coloured tokens with their ids.

    A space shows as a dot, a tab and a line end as arrows, and part of a character as <E4>.

    With --chat, TEXT is a conversation in JSON, or a file whose first conversation is shown. The
    tokens that are learned are coloured, and have a star.

    With --cache and --doc, it prints a stored document: its source, columns, text and tokens.
    """
    from mmbpe.runtime.interrupts import interruptible
    from mmbpe.tokenizer.tokenizer import Tokenizer, model_of

    require_chat(chat, chat_settings)
    if cache is not None or doc is not None or max_tokens is not None:
        if cache is None or doc is None:
            raise UsageError("To show a stored document, give both --cache and --doc.")
        if text is not None or chat or allow_special:
            raise UsageError(
                "--cache shows ids as stored. Leave out TEXT, --chat, --allow-special."
            )
        origin = click.get_current_context().get_parameter_source("source")
        given = source if origin is ParameterSource.COMMANDLINE else None
        return _show_document(cache, doc, max_tokens, given, pattern, storage_options)
    if source is None:
        raise UsageError("Give a tokenizer with -t, or a stored document with --cache and --doc.")
    tokenizer = Tokenizer.load(source, pattern=pattern, storage_options=storage_options)
    if text is None and sys.stdin.isatty():
        log.info("Type the text, and end it with Ctrl-D (Ctrl-Z on Windows).")
    data = interruptible(sys.stdin.buffer).read() if text is None else os.fsencode(text)
    text = data.decode(errors="replace")
    if text.encode() != data:
        warn("The text is not valid UTF-8. What could not be read became U+FFFD.")

    learned = None
    if chat:
        from mmbpe.chat.preview import ChatPreview

        preview = ChatPreview(model_of(tokenizer), allow_special, **chat_settings)
        ids, learned = preview.first_conversation(text)
        summary = f"{counted(len(ids), 'token')}, of which the {sum(learned):,} with * are learned."
    else:
        ids = tokenizer.encode(text, allow_special=allow_special)
        summary = f"{counted(len(ids), 'token')} for {counted(len(data), 'byte')}."
    _print_tokens(tokenizer, ids, learned)
    log.info("%s", summary)


def _show_document(
    path: str,
    number: int,
    most: int | None,
    source: str | None,
    pattern: str | None,
    storage_options: Any,
) -> None:
    from mmbpe.cache.own_tokenizer import tokenizer_of
    from mmbpe.cache.read.token_cache import TokenCache, manifest_of, runs_of

    require_at_least(1, "--max-tokens", most)
    cache = TokenCache.open(path, storage_options=storage_options)
    if not -len(cache) <= number < len(cache):
        raise UsageError(
            f"There is no document {number} among the {len(cache):,} of {cache.path}. "
            "--doc counts from 0."
        )
    tokenizer, runs, number = (
        tokenizer_of(cache, source, pattern, storage_options=storage_options),
        runs_of(cache),
        number % len(cache),
    )
    start, end = runs.document_span(number)
    stop = min(end, start + (most or _TOKENS_SHOWN))
    ids = runs.ids(start, stop).tolist()
    learned = runs.mask(start, stop).tolist() if manifest_of(cache).has_mask else None
    click.echo(f"document: {number} of {len(cache):,}\ntokens: {end - start:,}")
    for name, value in _facts_of(cache, number):
        click.echo(printable(f"{name}: {value}").replace("\n", "\\n"))
    click.echo(f"\n{printable(tokenizer.decode(ids).expandtabs(4))}\n")
    _print_tokens(tokenizer, ids, learned)
    if learned is not None:
        log.info(
            "Of these %s, the %s with * are learned.", f"{len(ids):,} tokens", f"{sum(learned):,}"
        )
    if stop < end:
        click.echo(f"... and {end - stop:,} more. --max-tokens shows them.")


def _facts_of(cache: "TokenCache", number: int) -> Iterator[tuple[str, str]]:
    from mmbpe.cache.columns import column_names, read_column
    from mmbpe.cache.read.token_cache import manifest_of, origins

    bases, which, numbers = origins(cache, number, number + 1)
    if manifest_of(cache).view:
        yield "stored as", f"document {numbers[0]} of {bases[which[0]].path}"
    if manifest_of(bases[which[0]]).sources:
        name, record = cache.source(number)
        yield "source", name if record is None else f"{name}, record {record}"
    for name in column_names(cache):
        value = json.dumps(
            read_column(cache, name, number, number + 1)[0].as_py(), ensure_ascii=False
        )
        yield name, value[:_LONGEST_VALUE] + "..." * (len(value) > _LONGEST_VALUE)


def _print_tokens(
    tokenizer: "Tokenizer", ids: Sequence[int], learned: Sequence[bool] | None
) -> None:
    import shutil

    from mmbpe.evaluation.display import token_lines
    from mmbpe.tokenizer.tokenizer import decoder_of

    tokens = list(map(decoder_of(tokenizer).token, ids))
    wants_colour = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    colour = not os.environ.get("NO_COLOR") and (
        wants_colour or bool(os.environ.get("FORCE_COLOR"))
    )
    width = shutil.get_terminal_size().columns
    for line in token_lines(tokens, ids, width=width, colour=colour, learned=learned):
        click.echo(line, color=colour)
