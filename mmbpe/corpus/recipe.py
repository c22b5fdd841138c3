"""All that decides which documents a stretch of a file gives, besides its bytes."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any, NamedTuple

from mmbpe.corpus.formats import registry
from mmbpe.corpus.formats.registry import FORMATS, HEAD_BYTES, NamedKind, kind_of
from mmbpe.corpus.memory import MemoryClaims
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.sources.decoding import inflate
from mmbpe.corpus.sources.source import Source
from mmbpe.corpus.steps import Step, steps_for
from mmbpe.errors import UsageError
from mmbpe.runtime.integrity import canonical_json, checksum


class Parsing(NamedTuple):
    """How a file's bytes become records."""

    format: str
    compression: str | None = None  # what the name promises; the first bytes decide
    extension: str = ""  # only where the format goes by it
    is_guess: bool = False  # nothing says that this is text, so the first bytes may say otherwise
    is_optional: bool = False  # if they do, pass it over
    is_forced: bool = False  # by --format
    encoding: str | None = None
    on_error: str = "skip"
    # Of text:
    separator: str = ""
    lines: bool = False
    # Of records:
    records: str = ""
    columns: tuple[str, ...] = ()  # that hold the text
    columns_chosen: bool = False  # by mmbpe, not by the user
    presumed_column: str | None = None
    whole_records: bool = False  # a document is JSON, with those of `columns` that its record has
    other_columns: tuple[str, ...] = ()  # and of these
    by_field: bool = False  # a document is its record's `fields_of`
    values: tuple[str, ...] = ()  # the user's columns that batches carry
    group_by: str = ""
    line_unit: str = "line"  # what a message calls a line: "record" if a JSON array was relined
    # Of CSV:
    delimiter: str = ""
    no_header: bool = False
    quoting: str = ""
    # Of an archive:
    member_format: str | None = None
    layout: str = ""
    splits: tuple[str, ...] = ()

    @property
    def needs_rows(self) -> bool:
        """Whether it takes more than a column of text, and the columns of filters."""
        return self.whole_records or self.by_field or bool(self.group_by)


class Position(NamedTuple):
    """Where in its file a piece lies."""

    is_head: bool = True
    is_whole: bool = True
    continued: bool = False
    unfinished: bool = False
    part: tuple[int, ...] = ()  # which rows, in its format's own terms
    share: tuple[int, int, int] | None = None  # (a, b, n): from a/n of its documents to b/n


class Recipe(NamedTuple):
    parsing: Parsing
    position: Position = Position()
    steps: tuple[Step, ...] = ()

    def at(self, **position: Any) -> "Recipe":
        return self._replace(position=self.position._replace(**position))


# The fields of `Parsing` that stand for each option, where those are not just its namesake.
_FIELDS_OF_OPTION = {"column": ("columns",), "where": ("values",), "split": ("splits",)}
# These lift refusals, follow from the file, or matter only if a record has them.
_UNNAMED = {"is_forced", "layout", "other_columns", "presumed_column"}


@lru_cache(maxsize=64)
def recipe_json(recipe: Recipe) -> bytes:
    """What digests are taken of, and so caches are named by: never rename a field.

    One at its default is left out, so that a new one changes no name.
    """
    named = {"continued": False, "unfinished": False}
    for part in (recipe.parsing, recipe.position):
        fields, defaults = part._asdict(), part._field_defaults
        named |= {key: fields[key] for key in fields if fields[key] != defaults.get(key)}
    for step in recipe.steps:
        named |= {key: value for key, value in asdict(step).items() if value}
    is_all = recipe.parsing.splits == ("all",)
    return canonical_json(
        {key: named[key] for key in named.keys() - _UNNAMED - {"splits" * is_all}}
    )


def digest_of(recipe: Recipe, checksums: Sequence[str]) -> str:
    """The `json_checksum` of the two, with no encoding done twice."""
    return checksum(b'[%b,["%b"]]' % (recipe_json(recipe), '","'.join(checksums).encode()))


def recipe_for(source: Source, options: ReadOptions) -> Recipe:
    """The recipe of a whole source, as far as its name and the options tell."""
    asked = asked_for(options)
    return _recipe(parsing_for(source, asked.parsing), asked.steps)


@lru_cache(maxsize=64)  # so that the files of a folder share one
def _recipe(parsing: Parsing, steps: tuple[Step, ...]) -> Recipe:
    return Recipe(parsing, steps=steps)


@lru_cache(maxsize=16)
def asked_for(options: ReadOptions) -> Recipe:
    """With all the options, before any file is known."""
    steps = steps_for(options)
    parsing = Parsing(
        format=options.format or "",
        encoding=options.encoding,
        on_error=options.on_error or "skip",
        separator="\n" if options.lines else options.separator,
        lines=options.lines,
        records=options.records or "",
        columns=options.columns,
        presumed_column=options.presumed_column,
        whole_records=options.whole_records,
        other_columns=options.other_columns,
        by_field=options.by_field,
        values=tuple(dict.fromkeys(column for step in steps for column in step.columns)),
        group_by=options.group_by or "",
        delimiter=options.delimiter or "",
        no_header=options.no_header,
        quoting=options.quoting or "",
        splits=options.splits,
    )
    return Recipe(parsing, steps=steps)


def parsing_for(source: Source, asked: Parsing) -> Parsing:
    """`asked` has all the options, and the format only if that was given."""
    kind = kind_of(source.name)
    format = registry.format_for(
        source.name,
        kind,
        asked.format,
        is_document=source.is_document,
        wants_table=bool(asked.delimiter or asked.no_header or asked.quoting),
        wants_records=bool(asked.columns or asked.records or asked.values or asked.group_by),
        must_have_records=source.is_named or asked.whole_records,
        look=None if source.is_stream else lambda: (_first_bytes(source), asked.encoding),
    )
    if asked.whole_records:
        format = registry.with_records(format)
    parsing = as_format(format, kind, source.is_named, asked)
    if (asked.group_by or asked.values) and "column" not in FORMATS[parsing.format].options:
        option = "--group-by" if asked.group_by else "--where"
        raise UsageError(
            f"{source.name} has no columns for {option}. Give --format, or leave it out."
        )
    return parsing


@lru_cache(maxsize=64)  # a folder has many files of few kinds
def as_format(format: str | None, kind: NamedKind, is_named: bool, asked: Parsing) -> Parsing:
    """`asked` with only the options that `format` takes. None is text, if it proves to be."""
    entry = FORMATS[format] if format else registry.FALLBACK
    idle = {option for each in FORMATS.values() for option in each.options} - entry.options
    names = {name for each in idle - {"encoding"} for name in _FIELDS_OF_OPTION.get(each, [each])}
    return asked._replace(
        **{name: Parsing._field_defaults[name] for name in names},
        format=entry.name,
        compression=kind.compression,
        extension=kind.extension * entry.goes_by_extension,
        is_guess=format is None,
        is_optional=format is None and not is_named,
        is_forced=bool(asked.format),
        member_format=(asked.format or None) if entry.role == "archive" else None,
    )


def _first_bytes(source: Source) -> bytes:
    head = source.read(0, HEAD_BYTES)
    if compression := registry.compression_of(head):
        blocks = inflate(source.blocks(), compression, source.name, MemoryClaims())
        return next(filter(None, blocks), b"")
    return head
