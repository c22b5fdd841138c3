"""All that decides which documents a stretch of a file gives, besides its bytes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mmbpe.corpus.listing.file_types import HEAD_BYTES, NamedKind, compression_of, kind_of
from mmbpe.corpus.read_options import DEFAULT_SEPARATOR, ReadOptions
from mmbpe.corpus.reading.claims import MemoryClaims
from mmbpe.corpus.reading.compression import inflate
from mmbpe.corpus.reading.first_bytes import format_of
from mmbpe.corpus.source import Source
from mmbpe.errors import UsageError
from mmbpe.runtime.integrity import canonical_json, checksum


class Recipe(NamedTuple):
    format: str
    compression: str | None = None  # what the name promises; the first bytes decide
    extension: str = ""  # only where the reader goes by it
    is_guess: bool = False  # nothing says that this is text, so the first bytes may say otherwise
    is_optional: bool = False  # if they do, pass it over
    is_forced: bool = False  # by --format. It only lifts refusals, so digests leave it out.
    encoding: str | None = None
    separator: str = ""
    lines: bool = False
    columns: tuple[str, ...] = ()
    columns_chosen: bool = False  # by the planner, for all the pieces of a file
    whole_records: bool = False  # a document is JSON, with those of `columns` that its record has
    group_by: str = ""
    records: str = ""
    delimiter: str = ""
    no_header: bool = False
    quoting: str = ""
    member_format: str | None = None  # of a tar, if --format gives one
    on_error: str = "skip"
    # Where in its file the piece lies.
    is_head: bool = True
    is_whole: bool = True
    continued: bool = False
    unfinished: bool = False
    part: tuple[int, ...] = ()  # for Parquet and Arrow, which rows
    line_unit: str = "line"  # what a message calls a line: "record" if a JSON array was relined
    # Which of the documents are taken, in the order that these apply.
    sample: float | None = None
    seed: int = 0
    max_doc_chars: int | None = None
    max_docs: int | None = None
    max_bytes: int | None = None
    share: tuple[int, int, int] | None = None  # (a, b, n): from a/n of the way through to b/n

    @property
    def needs_whole_rows(self) -> bool:
        """Whether taking the text straight out of its column would not do."""
        return self.whole_records or bool(self.group_by)


@lru_cache(maxsize=64)
def recipe_json(recipe: Recipe) -> bytes:
    """What digests are taken of, and so caches are named by. A field at its default is left out,
    so that a new one changes no name."""
    return canonical_json(
        {
            name: value
            for name, value, default in zip(Recipe._fields, recipe, Recipe(""), strict=True)
            if (value != default and name != "is_forced") or name in ("continued", "unfinished")
        }
    )


def digest_of(recipe: Recipe, checksums: Sequence[str]) -> str:
    """The `json_checksum` of the two, with no encoding done twice."""
    return checksum(b'[%b,["%b"]]' % (recipe_json(recipe), '","'.join(checksums).encode()))


class Span(NamedTuple):
    """A stretch of a file that can be read by itself."""

    start: int
    end: int
    recipe: Recipe


def recipe_for(source: Source, options: ReadOptions) -> Recipe:
    """The recipe of a whole source, as far as its name and the options tell."""
    kind = kind_of(source.name)
    format = options.format or kind.format
    if _is_tar(source, kind, options):
        format = "tar"
    elif format is None and kind.type and kind.type.is_unreadable:
        raise kind.type.refusal(source.name)
    elif options.whole_records and format == "text":
        format = "json"
    elif format is None and options.describes_csv:
        format = "csv"
    elif format is None and (
        options.columns or options.records or options.whole_records or options.group_by
    ):
        format = _format_with_records(source, options)
    if options.group_by and format in ("text", "counts", None):
        raise UsageError(
            f"{source.name} has no columns for --group-by. Give --format, or leave it out."
        )
    return _recipe_for(kind, format, source.is_named, options)


def member_options(tar: Recipe) -> ReadOptions:
    """The options that apply to each member by itself, as opposed to all the documents."""
    return ReadOptions(
        format=tar.member_format,
        column=tar.columns,
        records=tar.records or None,
        delimiter=tar.delimiter or None,
        no_header=tar.no_header,
        quoting=tar.quoting or None,
        separator=DEFAULT_SEPARATOR if tar.lines else tar.separator,
        lines=tar.lines,
        encoding=tar.encoding,
        on_error=tar.on_error,
        whole_records=tar.whole_records,
        group_by=tar.group_by or None,
    )


def _is_tar(source: Source, kind: NamedKind, options: ReadOptions) -> bool:
    """As far as must be known now. With no such options, the worker finds a nameless one."""
    if kind.type:
        return kind.type.name == "tar"
    if source.is_stream or not kind.compression or not (options.format or options.describes_csv):
        return False
    return format_of(_first_bytes(source), options.encoding) == "tar"


def _first_bytes(source: Source) -> bytes:
    head = source.read(0, HEAD_BYTES)
    if compression := compression_of(head):
        blocks = source.for_a_glance().blocks()
        return next(filter(None, inflate(blocks, compression, source.name, MemoryClaims())), b"")
    return head


def _format_with_records(source: Source, options: ReadOptions) -> str | None:
    """A recipe for text has no columns, so this cannot be left to the worker."""
    found = None
    if not source.is_stream:
        found = format_of(_first_bytes(source), options.encoding, expects_records=True)
    if found not in (None, "text"):
        return found
    return "json" if source.is_named or options.whole_records else None


@lru_cache(maxsize=64)  # a folder has many files of few kinds
def _recipe_for(
    kind: NamedKind, format: str | None, is_named: bool, options: ReadOptions
) -> Recipe:
    is_guess, format = format is None, format or "text"
    is_tar = format == "tar"  # whose members may be of any format
    is_csv, is_text = is_tar or format == "csv", is_tar or format == "text"
    return Recipe(
        format=format,
        compression=kind.compression,
        extension=kind.extension if format in ("csv", "counts") else "",
        is_guess=is_guess,
        is_optional=is_guess and not is_named,
        is_forced=options.format is not None,
        encoding=options.encoding,
        separator=("\n" if options.lines else options.separator) if is_text else "",
        lines=is_text and options.lines,
        columns=() if format == "text" else options.columns,
        whole_records=options.whole_records,
        records="" if format in ("text", "csv") else options.records or "",
        group_by=options.group_by or "",
        delimiter=(options.delimiter or "") * is_csv,
        no_header=options.no_header and is_csv,
        quoting=(options.quoting or "") * is_csv,
        member_format=options.format if is_tar else None,
        on_error=options.on_error,
        sample=options.sample,
        seed=options.seed,
        max_doc_chars=options.max_doc_chars,
    )
