"""All that decides which documents a stretch of a file gives, besides its bytes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mmbpe.corpus.listing.file_types import Kind, kind_of
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.source import Source
from mmbpe.errors import Error
from mmbpe.runtime.integrity import canonical_json, checksum


class Recipe(NamedTuple):
    format: str
    compression: str | None = None  # what the name promises; the first bytes decide
    extension: str = ""  # only where the reader goes by it
    is_guess: bool = False  # nothing says that this is text, so the first bytes may say otherwise
    is_optional: bool = False  # if they do, pass it over
    encoding: str | None = None
    separator: str = ""
    lines: bool = False
    columns: tuple[str, ...] = ()
    columns_chosen: bool = False  # by the planner, for all the pieces of a file
    whole_records: bool = False  # a document is JSON, with those of `columns` that its record has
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


@lru_cache(maxsize=64)
def recipe_json(recipe: Recipe) -> bytes:
    """What digests are taken of, and so caches are named by. A field at its default is left out,
    so that a new one changes no name."""
    return canonical_json(
        {
            name: value
            for name, value, default in zip(Recipe._fields, recipe, Recipe(""), strict=True)
            if value != default or name in ("continued", "unfinished")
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
    """The recipe of a whole source, as far as its name tells."""
    kind = kind_of(source.name)
    if options.format is None and kind.is_unreadable:
        raise Error(
            f"{source.name}: mmbpe does not read {kind.extension} files. Unpack or convert it, or "
            "name its format with --format."
        )
    return _recipe_for(kind, source.is_named, options)


@lru_cache(maxsize=64)  # a folder has many files of few kinds
def _recipe_for(kind: Kind, is_named: bool, options: ReadOptions) -> Recipe:
    format = options.format or kind.format or "text"
    is_guess = options.format is None and kind.format is None
    if (is_guess and is_named and options.columns) or (options.whole_records and format == "text"):
        format, is_guess = "json", False
    is_text = format == "text"
    return Recipe(
        format=format,
        compression=kind.compression,
        extension=kind.extension if format in ("csv", "counts") else "",
        is_guess=is_guess,
        is_optional=is_guess and not is_named,
        encoding=options.encoding,
        separator=("\n" if options.lines else options.separator) if is_text else "",
        lines=is_text and options.lines,
        columns=() if is_text else options.columns,
        whole_records=options.whole_records,
        on_error=options.on_error,
        sample=options.sample,
        seed=options.seed,
        max_doc_chars=options.max_doc_chars,
    )
