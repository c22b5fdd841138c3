"""How the inputs would be read, from their listing and the start of a few files."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmbpe.corpus.batch import Batch, documents_of
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.listing.file_types import kind_of
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.planning.planner import AnyCharacter
from mmbpe.corpus.planning.streams import Spooler
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.reading.columns import SAMPLE_RECORDS, quoted
from mmbpe.corpus.reading.pipeline import documents
from mmbpe.corpus.reading.recipe import recipe_for
from mmbpe.corpus.source import Source
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.sizes import MIB

_MOST_GROUPS = 12
_FOLDERS_OF_A_KIND = 3
_DOCUMENTS_SHOWN = 3
_CHARACTERS_SHOWN = 300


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
    error: str | None = None


@dataclass(kw_only=True)
class Preview:
    files: int = 0
    bytes: int = 0  # as stored; a stream has none
    groups: list[FileGroup] = field(default_factory=list)
    passed_over: int = 0
    passed_over_names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def preview(corpus: Corpus, options: ReadOptions) -> Preview:
    whole, read = Preview(), ReadStatistics()
    # A folder of records gets a group of its own, since it may well have other columns.
    by_extension: dict[tuple[str, str | None], dict[str, FileGroup]] = {}
    for source in corpus.sources:
        kind, folder = kind_of(source.name), os.path.dirname(source.name)
        groups = by_extension.get(key := (kind.extension, kind.compression), {})
        is_new = not groups or (kind.format not in (None, "text") and folder not in groups)
        if is_new and len(groups) < _FOLDERS_OF_A_KIND and len(whole.groups) < _MOST_GROUPS:
            groups[folder] = _first_of_group(source, options, read)
            by_extension[key] = groups
            whole.groups.append(groups[folder])
        whole.files, whole.bytes = whole.files + 1, whole.bytes + source.size
        if group := groups.get(folder) or next(reversed(groups.values()), None):
            group.files, group.bytes = group.files + 1, group.bytes + source.size
    read.add(corpus.passed_over)
    whole.passed_over, whole.passed_over_names = read.passed_over, read.passed_over_names
    whole.warnings = list(read.warnings())
    return whole


def _first_of_group(source: Source, options: ReadOptions, read: ReadStatistics) -> FileGroup:
    group, found = FileGroup(example=source.name), ReadStatistics()
    most = min(options.max_docs or SAMPLE_RECORDS, SAMPLE_RECORDS)
    options = replace(options, max_docs=most, max_bytes=min(options.byte_limit or MIB, MIB))
    try:
        with explained_os_errors(source.name), tempfile.TemporaryDirectory() as scratch:
            recipe = recipe_for(source, options)
            group.format = recipe.format
            piece: Piece | None = Piece(source, 0, source.size, recipe)
            if source.is_stream:
                piece = next(Spooler(Path(scratch), options, AnyCharacter()).pipe(source), None)
            if piece:
                reading = piece.reading()
                reading.recipe = piece.recipe._replace(max_docs=most, max_bytes=options.byte_limit)
                reading.statistics = found = piece.spooling or found
                group.documents = _starts(documents(reading))
                if not source.is_stream:
                    group.format = reading.recipe.format  # as its first bytes showed
    except Error as error:
        group.error = str(error)
    if found.columns or (options.columns and group.format not in (None, "text", "counts")):
        group.column = ", ".join(found.columns) or quoted(options.columns)
        group.left_out = found.left_out
    read.add(found)
    return group


def _starts(batches: Iterable[Batch]) -> list[str]:
    """All the batches are read, for the sake of the warnings."""
    starts: list[str] = []
    for batch in batches:
        texts = list(documents_of(batch))[batch.continued :][: _DOCUMENTS_SHOWN - len(starts)]
        starts += [text.decode()[:_CHARACTERS_SHOWN] for text in texts]
    return starts
