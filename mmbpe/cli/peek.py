"""`mmbpe peek`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from mmbpe.cli import options
from mmbpe.errors import Error, printable, warn
from mmbpe.runtime.sizes import counted, format_size

if TYPE_CHECKING:
    from mmbpe.corpus.peek import Preview

_CHARACTERS_IN_LINE = 86
_FOLDERS_SHOWN = 10


@click.command("peek")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.reading
@options.storage
def command(inputs: Sequence[str], as_json: bool, storage_options: Any, **reading: Any) -> None:
    """Show how the inputs would be read, before a long job.

    It lists them all, and reads the start of one file of each kind.
    """
    from mmbpe.corpus.corpus import Corpus, refuse_idle_options
    from mmbpe.corpus.options import ReadOptions
    from mmbpe.corpus.peek import preview

    corpus = Corpus(inputs, None, ReadOptions(**reading), storage_options=storage_options)
    refuse_idle_options([corpus])
    seen = preview(corpus)
    if as_json:
        click.echo(json.dumps(asdict(seen), indent=2))
    else:
        click.echo(printable("\n".join(_lines(seen))))
    for message in seen.warnings:
        warn(message)
    if errors := [group.error for group in seen.groups if group.error]:
        raise Error("\n".join(errors))
    if not seen.files:
        raise Error(f"There is no data file in {', '.join(inputs)}. Name a file to read it anyway.")


def _lines(seen: "Preview") -> Iterator[str]:
    from mmbpe.corpus.account import Account

    yield f"{counted(seen.files, 'file')}, {format_size(seen.bytes)}"
    for folder in seen.folders[:_FOLDERS_SHOWN]:
        splits = f", with the splits {', '.join(folder['splits'])}" * bool(folder["splits"])
        yield f"{folder['name']}: {folder['kind']}{splits}"
    for group in seen.groups:
        others = f" and {group.files - 1:,} more" * (group.files > 1)
        yield f"\n{group.example}{others} ({format_size(group.bytes)})"
        yield f"  format    {'cannot be read' if group.error else group.format}"
        if group.column:
            yield f"  column    {group.column}"
            yield f"  left out  {group.left_out:.0%} of the text"
        for number, text in enumerate(group.documents, 1):
            shown = json.dumps(text[:_CHARACTERS_IN_LINE], ensure_ascii=False)
            yield f"  {number:<9} {shown}{'...' * (len(text) > _CHARACTERS_IN_LINE)}"
    if unseen := seen.files - sum(group.files for group in seen.groups):
        yield f"\nNot looked at: {counted(unseen, 'file')} of other kinds"
    if seen.passed_over:
        passed = Account(passed_over=seen.passed_over, passed_over_names=seen.passed_over_names)
        passed.file_reasons.update(seen.passed_over_reasons)
        yield f"\n{passed.files_passed_over()}"
