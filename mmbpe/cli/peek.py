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
    from mmbpe.corpus.preview import Preview

_CHARACTERS_IN_LINE = 86


@click.command("peek")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.reading
@options.storage
def command(inputs: Sequence[str], as_json: bool, storage_options: Any, **reading: Any) -> None:
    """Show how the inputs would be read, before a long job.

    It lists them all, and reads the start of one file of each kind.
    """
    from mmbpe.corpus.corpus import Corpus
    from mmbpe.corpus.preview import preview
    from mmbpe.corpus.read_options import ReadOptions

    read_options = ReadOptions(**reading)
    seen = preview(
        Corpus(inputs, None, read_options, storage_options=storage_options), read_options
    )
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
    yield f"{counted(seen.files, 'file')}, {format_size(seen.bytes)}"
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
        more = ", ..." * (seen.passed_over > len(seen.passed_over_names))
        names = ", ".join(seen.passed_over_names)
        yield f"\nPassed over {counted(seen.passed_over, 'file')}: {names}{more}"
