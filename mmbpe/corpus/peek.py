"""How the inputs would be read, from their listing and the start of a few files."""

import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import Audit
from mmbpe.corpus.batch import Batch
from mmbpe.corpus.columns import quoted
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.cutting import AnyCharacter
from mmbpe.corpus.formats.registry import FORMATS, kind_of
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import Piece, documents
from mmbpe.corpus.plan import Allowance
from mmbpe.corpus.recipe import recipe_for
from mmbpe.corpus.sources.source import Source
from mmbpe.corpus.spool import Spooler
from mmbpe.corpus.steps import Limit
from mmbpe.corpus.text_column import SAMPLE_RECORDS
from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB

_MOST_GROUPS = 12
_FOLDERS_OF_A_KIND = 3
_MOST_RECORDS = 100_000  # that are looked through for those that a filter keeps
_DOCUMENTS_SHOWN = 3
_CHARACTERS_SHOWN = 300
_WHOLE_RECORDS = 200

ChatSurvey: TypeAlias = Callable[[Iterable[Batch], ReadContext], Json]


@dataclass(kw_only=True)
class FileGroup:
    """Files with one extension, of which the first is read."""

    example: str
    files: int = 0
    bytes: int = 0
    format: str | None = None
    column: str | None = None
    left_out: float | None = None  # the share of the text that lies in other columns
    documents: list[str] = field(default_factory=list)  # the start of each of the first few
    chats: Json | None = None  # in place of those, with --chat
    error: str | None = None


@dataclass(kw_only=True)
class Preview:
    files: int = 0
    bytes: int = 0  # as stored; a stream has none
    folders: list[Json] = field(default_factory=list)  # each input's kind and splits
    groups: list[FileGroup] = field(default_factory=list)
    passed_over: int = 0
    passed_over_reasons: dict[str, int] = field(default_factory=dict)
    passed_over_names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def preview(corpus: Corpus, chats: ChatSurvey | None = None) -> Preview:
    whole, read, options = Preview(), Account(), corpus.options
    whole.folders = [
        {"name": layout.name, "kind": layout.kind, "splits": sorted(layout.splits)}
        for each in corpus.sources.inputs
        if (layout := each.layout)
    ]
    # A folder of records gets a group of its own, since it may well have other columns.
    by_extension: dict[tuple[str, str | None], dict[str, FileGroup]] = {}
    for source in corpus.sources:
        kind, folder = kind_of(source.name), os.path.dirname(source.name)
        groups = by_extension.get(key := (kind.extension, kind.compression), {})
        has_records = kind.type and "column" in kind.type.options and not source.is_document
        is_new = not groups or (has_records and folder not in groups)
        if is_new and len(groups) < _FOLDERS_OF_A_KIND and len(whole.groups) < _MOST_GROUPS:
            groups[folder] = _first_of_group(source, options, read, chats)
            by_extension[key] = groups
            whole.groups.append(groups[folder])
        whole.files, whole.bytes = whole.files + 1, whole.bytes + source.size
        if group := groups.get(folder) or next(reversed(groups.values()), None):
            group.files, group.bytes = group.files + 1, group.bytes + source.size
    read.add(corpus.sources.account)
    whole.passed_over_reasons = dict(read.file_reasons)
    whole.passed_over, whole.passed_over_names = read.passed_over, read.passed_over_names
    whole.warnings = list(read.warnings())
    return whole


def _first_of_group(
    source: Source, options: ReadOptions, read: Account, chats: ChatSurvey | None
) -> FileGroup:
    group, found = FileGroup(example=source.name), Account()
    most = min(options.max_docs or _MOST_RECORDS, _WHOLE_RECORDS if chats else SAMPLE_RECORDS)
    most_bytes = None if chats else min(options.byte_limit or MIB, MIB)  # which cuts a document
    options = replace(options, max_docs=most, max_bytes=most_bytes)
    try:
        with explained_os_errors(source.name), tempfile.TemporaryDirectory() as scratch:
            recipe = recipe_for(source, options)
            group.format = recipe.parsing.format
            piece: Piece | None = Piece(source, 0, source.size, recipe)
            if source.is_stream:
                piece = next(
                    Spooler(Path(scratch), options, AnyCharacter()).pipe(source, is_preview=True),
                    None,
                )
            if piece:
                context = Allowance(most, options.byte_limit).imposed_on(piece).context()
                context.steps = (Limit(_MOST_RECORDS, None), *context.steps)
                context.is_preview, found = True, context.account
                if chats:
                    group.chats = chats(documents(context), context)
                else:
                    group.documents = _starts(documents(context))
                if not source.is_stream:
                    group.format = context.parsing.format  # as its first bytes showed
                Audit(options.on_error).judge(source, found)
    except Error as error:
        group.error = str(error)
    if found.columns or (
        options.columns and not chats and group.format and "column" in FORMATS[group.format].options
    ):
        group.column = ", ".join(found.columns) or quoted(options.columns)
        group.left_out = found.left_out
    read.add(found)
    return group


def _starts(batches: Iterable[Batch]) -> list[str]:
    """All the batches are read, for the sake of the warnings."""
    starts: list[str] = []
    for batch in batches:
        texts = list(batch.documents())[batch.continued :][: _DOCUMENTS_SHOWN - len(starts)]
        starts += [text.decode()[:_CHARACTERS_SHOWN] for text in texts]
    return starts
