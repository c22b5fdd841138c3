"""`mmbpe peek`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from mmbpe.cli import options
from mmbpe.cli.chat import chat_options, require_chat
from mmbpe.errors import Error, UsageError, printable, warn
from mmbpe.runtime.sizes import counted, format_size

if TYPE_CHECKING:
    from mmbpe.corpus.peek import Preview
    from mmbpe.tokenizer.tokenizer import Tokenizer

_CHARACTERS_IN_LINE = 86
_FOLDERS_SHOWN = 10
_TYPED = click.core.ParameterSource.COMMANDLINE  # and not taken from the environment
_STRETCHES_SHOWN, _CHARACTERS_IN_STRETCH = 12, 240


@click.command("peek")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.reading
@options.storage
@chat_options
@options.shared("--tokenizer", "-t", "source", metavar="TOKENIZER", help="For --chat.")
@click.option("--allow-special", is_flag=True, help="With --chat, as for `encode`.")
def command(
    inputs: Sequence[str],
    as_json: bool,
    storage_options: Any,
    chat: bool,
    source: str | None,
    allow_special: bool,
    **reading: Any,
) -> None:
    """Show how the inputs would be read, before a long job.

    It lists them all, and reads the start of one file of each kind. With --chat, it shows the
    shapes of those records, the first with what is learned of it, and why any would be left out.
    """
    from mmbpe.corpus.corpus import Corpus, refuse_idle_options
    from mmbpe.corpus.options import ReadOptions
    from mmbpe.corpus.peek import preview

    settings = {name: reading.pop(name) for name in ("chat_template", "train_on", "chat_options")}
    require_chat(chat, settings)
    asked, tokenizer, survey = ReadOptions(**reading), None, None
    if chat:
        from mmbpe.chat.preview import ChatPreview
        from mmbpe.chat.reading import for_chats, messages_column
        from mmbpe.tokenizer.tokenizer import Tokenizer, model_of

        if source is None:
            raise UsageError("--chat needs the model's tokenizer. Pass --tokenizer.")
        column, tokenizer = (
            messages_column(asked),
            Tokenizer.load(source, storage_options=storage_options),
        )
        survey = ChatPreview(model_of(tokenizer), allow_special, column, **settings).survey
        asked = for_chats(asked)
    elif allow_special or click.get_current_context().get_parameter_source("source") is _TYPED:
        raise UsageError("--tokenizer and --allow-special need --chat. Add it.")
    corpus = Corpus(inputs, None, asked, storage_options=storage_options)
    refuse_idle_options([corpus])
    seen = preview(corpus, survey)
    if as_json:
        click.echo(json.dumps(asdict(seen), indent=2))
    else:
        click.echo(printable("\n".join(_lines(seen, tokenizer))))
    for message in seen.warnings:
        warn(message)
    if errors := [group.error for group in seen.groups if group.error]:
        raise Error("\n".join(errors))
    if not seen.files:
        raise Error(f"There is no data file in {', '.join(inputs)}. Name a file to read it anyway.")


def _chat_lines(chats: dict[str, Any], tokenizer: "Tokenizer") -> Iterator[str]:
    for label, counts in (("shapes", chats["shapes"]), ("left out", chats["left_out"])):
        if counts:
            yield f"  {label:<9} {', '.join(f'{name}: {n:,}' for name, n in counts.items())}"
    if first := chats["first"]:
        tokens = counted(len(first["ids"]), "token")
        yield f"  {first['place']:<9} {tokens}, {sum(first['mask']):,} learned"
        pairs = groupby(zip(first["mask"], first["ids"], strict=True), lambda pair: pair[0])
        for number, (is_learned, stretch) in enumerate(pairs):
            if number == _STRETCHES_SHOWN:
                yield "    ..."
                break
            text, half = tokenizer.decode([id_ for _, id_ in stretch]), _CHARACTERS_IN_STRETCH // 2
            text = f"{text[:half]} ... {text[-half:]}" if len(text) > 2 * half else text
            shown = json.dumps(text, ensure_ascii=False)
            yield f"    {'learned' if is_learned else 'context'} {shown}"


def _lines(seen: "Preview", tokenizer: "Tokenizer | None") -> Iterator[str]:
    from mmbpe.corpus.account import Account

    yield f"{counted(seen.files, 'file')}, {format_size(seen.bytes)}"
    for folder in seen.folders[:_FOLDERS_SHOWN]:
        splits = f", with the splits {', '.join(folder['splits'])}" * bool(folder["splits"])
        yield f"{folder['name']}: {folder['kind']}{splits}"
    for group in seen.groups:
        others = f" and {group.files - 1:,} more" * (group.files > 1)
        is_unread = group.error and not group.chats
        yield f"\n{group.example}{others} ({format_size(group.bytes)})"
        yield f"  format    {'cannot be read' if is_unread else group.format}"
        if group.column:
            yield f"  column    {group.column}"
            yield f"  left out  {group.left_out:.0%} of the text"
        if group.chats and tokenizer:
            yield from _chat_lines(group.chats, tokenizer)
        for number, text in enumerate(group.documents, 1):
            shown = json.dumps(text[:_CHARACTERS_IN_LINE], ensure_ascii=False)
            yield f"  {number:<9} {shown}{'...' * (len(text) > _CHARACTERS_IN_LINE)}"
    if unseen := seen.files - sum(group.files for group in seen.groups):
        yield f"\nNot looked at: {counted(unseen, 'file')} of other kinds"
    if seen.passed_over:
        passed = Account(passed_over=seen.passed_over, passed_over_names=seen.passed_over_names)
        passed.file_reasons.update(seen.passed_over_reasons)
        yield f"\n{passed.files_passed_over()}"
