"""Which documents to read, and how. All of this can change a job's result."""

import codecs
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any, TypedDict

from mmbpe.corpus.formats.registry import FORMAT_CHOICES, FORMATS
from mmbpe.errors import UsageError, require_at_least
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import parse_size

DEFAULT_SEPARATOR = "<|endoftext|>"

_TAB_NAMES = ("tab", r"\t")
# Any other option is recorded only where it is set, so that a new one renames no cache.
_ALWAYS_RECORDED = {"format", "column", "separator", "lines", "encoding", "on_error", "shard"}
_ALWAYS_RECORDED |= {"max_bytes", "max_docs", "max_doc_chars", "sample", "seed"}


def _option(explanation: str, metavar: str | None = None, default: Any = None, **more: Any) -> Any:
    """A field that the commands take as an option. `more` is for `click.option`."""
    return field(default=default, metadata={"help": explanation, "metavar": metavar, **more})


class FormatKeywords(TypedDict, total=False):
    """Those of `ReadKeywords` that say how a file becomes records."""

    format: str | None
    column: str | int | Sequence[str | int] | None
    records: str | None
    delimiter: str | None
    no_header: bool
    quoting: str | None
    separator: str
    lines: bool
    encoding: str | None
    on_error: str | None


class ReadKeywords(FormatKeywords, total=False):
    """The options as keywords, for type checkers."""

    split: str | Sequence[str] | None
    where: str | None
    sample: float | None
    seed: int
    max_doc_chars: int | None
    max_docs: int | None
    max_bytes: int | str | None
    shard: str | tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The fields are normalised, so that options of equal meaning are equal."""

    format: str | None = _option(
        "The format of the inputs. [default: by extension, or else by content]",
        choices=FORMAT_CHOICES,
    )
    split: str | Sequence[str] | None = _option(
        "Which split of a dataset to read. Repeatable. [default: train]", "NAME|all", multiple=True
    )
    column: str | int | Sequence[str | int] | None = _option(
        "The field that holds the text, such as messages[].content. Repeat to join several.",
        "PATH",
        multiple=True,
    )
    records: str | None = _option("A list whose items are the records, such as data.", "PATH")
    delimiter: str | None = _option("What separates the cells of a CSV or TSV.", "CHAR")
    no_header: bool = _option("The first row is data. Columns count from 1.", None, False)
    quoting: str | None = _option(
        "Whether quotes enclose cells (csv) or are text (none).", choices=("csv", "none")
    )
    separator: str = _option(
        "What separates the documents of a text file.", "TEXT", DEFAULT_SEPARATOR, show_default=True
    )
    lines: bool = _option("Make each line of a text file a document.", None, False)
    encoding: str | None = _option("The encoding of files without a BOM. [default: utf-8]", "NAME")
    on_error: str | None = _option(
        "What to do with a bad record. [default: skip it, but stop at a file that has many]",
        choices=("skip", "fail"),
    )
    where: str | None = _option(
        """Take only the records for which this holds, as in 'score >= 3 and lang == "de"'.""",
        "EXPRESSION",
    )
    sample: float | None = _option("Take this share of the documents.", "FRACTION", type=float)
    seed: int = _option("Chooses the sample. [default: 0]", "N", 0)
    max_doc_chars: int | None = _option("Cut each document to N characters.", "N", type=int)
    max_docs: int | None = _option("Take only the first N documents.", "N", type=int)
    max_bytes: int | str | None = _option("Take only this much text, from the start.", "SIZE")
    shard: str | tuple[int, int] | None = _option(
        "Take only share I of N of the work, counting from 0.", "I/N"
    )
    group_by: str | None = None  # only for ingest
    whole_records: bool = False  # set by a job that needs more of a record than its text
    by_field: bool = False  # set by a job that wants each of a record's texts: see `fields_of`
    other_columns: tuple[str, ...] = ()  # that whole records keep, though no name shows it
    presumed_column: str | None = None  # taken as if it were chosen, to know an older cache

    def __post_init__(self) -> None:
        self._check()
        sample = None if self.sample in (None, 1) else float(self.sample or 0)
        normal = {
            "column": self.columns,
            "split": self.splits,
            "records": self.records and self.records.removeprefix(".").removesuffix("[]"),
            "delimiter": "\t" if self.delimiter in _TAB_NAMES else self.delimiter,
            "no_header": bool(self.no_header),
            "lines": bool(self.lines),
            "encoding": _codec_name(self.encoding),
            "max_bytes": self.byte_limit,
            "max_docs": self.max_docs and int(self.max_docs),
            "max_doc_chars": self.max_doc_chars and int(self.max_doc_chars),
            "sample": sample,
            "seed": int(self.seed) if sample else 0,
            "shard": self.share,
        }
        if self.where is not None:
            from mmbpe.corpus.where import Expression

            normal["where"] = Expression(self.where).text
        for name, value in normal.items():
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return hash(self.format)  # quick, since a recipe is looked up by it for every file

    @property
    def columns(self) -> tuple[str, ...]:
        given = [self.column] if isinstance(self.column, str | int) else self.column or ()
        return tuple(str(column) if isinstance(column, int) else column for column in given)

    @property
    def splits(self) -> tuple[str, ...]:
        given = [self.split] if isinstance(self.split, str) else self.split or ()
        return ("all",) if "all" in given else tuple(sorted({*map(str, given)}))

    @property
    def byte_limit(self) -> int | None:
        return None if self.max_bytes is None else parse_size(self.max_bytes, "--max-bytes")

    @property
    def share(self) -> tuple[int, int] | None:
        """`shard` as numbers, or None for the whole."""
        if self.shard is None:
            return None
        is_pair = isinstance(self.shard, tuple | list)
        spelled = "/".join(map(str, self.shard)) if is_pair else str(self.shard)
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", spelled)
        if match is None or int(match[1]) >= int(match[2]):
            raise UsageError(
                f"--shard {spelled} is not a share. Write I/N with I from 0 to N - 1, such as 0/8."
            )
        return None if int(match[2]) == 1 else (int(match[1]), int(match[2]))

    def to_json(self) -> Json:
        """What decides the documents of a given file. `split` only chooses files."""
        share = self.share
        record = {**asdict(self), "column": list(self.columns), "shard": share and list(share)}
        record |= {"on_error": self.on_error or "skip", "split": None, "whole_records": None}
        del record["presumed_column"], record["other_columns"]
        return {key: value for key, value in record.items() if value or key in _ALWAYS_RECORDED}

    def refuse_idle(self, formats: Collection[str]) -> None:
        """Refuse an option that none of the `formats` of the inputs takes."""
        taken = {option for name in formats for option in FORMATS[name].options}
        for name in sorted(
            {option for each in FORMATS.values() for option in each.options} - taken
        ):
            if formats and name != "split" and getattr(self, name) != getattr(_DEFAULTS, name):
                takers = [format for format in FORMAT_CHOICES if name in FORMATS[format].options]
                raise UsageError(
                    f"--{name.replace('_', '-')} has no effect on inputs that are read as "
                    f"{' and '.join(sorted(formats))}. Leave it out, or give --format: it applies "
                    f"to {', '.join(takers)}."
                )

    def _check(self) -> None:
        for name, about in self.__dataclass_fields__.items():
            choices, value = about.metadata.get("choices"), getattr(self, name)
            if choices and value is not None and value not in [*choices]:
                option = name.replace("_", "-")
                raise UsageError(f"--{option} must be one of {', '.join(choices)}, not {value!r}.")
        if self.group_by is not None and not (
            isinstance(self.group_by, str) and self.group_by.strip(".")
        ):
            raise UsageError("--group-by needs the name of a column, such as language.")
        if not all(isinstance(column, str) and column for column in self.columns):
            raise UsageError("--column needs a name, such as text or messages[].content.")
        if self.no_header and not all(re.fullmatch("[1-9][0-9]*", name) for name in self.columns):
            raise UsageError("With --no-header, --column takes a number from 1.")
        if self.records is not None and not (
            isinstance(self.records, str) and self.records.strip(".[]")
        ):
            raise UsageError("--records needs the path of a list, such as data or pages[].items.")
        if self.delimiter not in (None, *_TAB_NAMES) and not (
            isinstance(self.delimiter, str) and re.fullmatch('[^"\r\n]', self.delimiter)
        ):
            raise UsageError(f"--delimiter must be one character or tab, not {self.delimiter!r}.")
        if not isinstance(self.separator, str) or re.search("[\ud800-\udfff]", self.separator):
            raise UsageError(f"--separator must be valid text, not {self.separator!r}.")
        if self.lines and self.separator != DEFAULT_SEPARATOR:
            raise UsageError("--lines and --separator both say where documents end. Give one.")
        require_at_least(1, "--max-bytes", self.byte_limit)
        require_at_least(1, "--max-docs", self.max_docs)
        require_at_least(1, "--max-doc-chars", self.max_doc_chars)
        require_at_least(0, "--seed", self.seed)
        if self.sample is not None and not (isinstance(self.sample, Real) and 0 < self.sample <= 1):
            raise UsageError(f"--sample must be above 0 and at most 1, not {self.sample!r}.")


def _codec_name(encoding: str | None) -> str | None:
    """Python's own name for an encoding, or None for UTF-8."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding)  # refuses the codecs that are not for text, such as base64
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"--encoding {encoding!r} is not known. Use a name such as utf-16-le or cp1252."
        ) from None
    name = codecs.lookup(encoding).name
    return None if name in ("utf-8", "utf-8-sig") else name


_DEFAULTS = ReadOptions()
