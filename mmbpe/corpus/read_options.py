"""Which documents to read, and how. All of this can change a job's result."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import TypedDict

from mmbpe.errors import UsageError, require_at_least
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import parse_size

FORMATS = ("text", "jsonl", "json", "parquet", "arrow", "csv", "counts")
QUOTINGS = ("csv", "none")
DEFAULT_SEPARATOR = "<|endoftext|>"

_TAB_NAMES = ("tab", r"\t")
# Recorded only where they are set, so that they change neither a cache's name nor a store.
_LATER_OPTIONS = ("records", "delimiter", "no_header", "quoting", "group_by")


class ReadKeywords(TypedDict, total=False):
    format: str | None
    column: str | int | Sequence[str | int] | None
    records: str | None
    delimiter: str | None
    no_header: bool
    quoting: str | None
    separator: str
    lines: bool
    encoding: str | None
    on_error: str
    max_bytes: int | str | None
    max_docs: int | None
    max_doc_chars: int | None
    sample: float | None
    seed: int
    shard: str | tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The fields are normalised, so that options of equal meaning are equal."""

    format: str | None = None
    column: str | int | Sequence[str | int] | None = ()
    records: str | None = None
    delimiter: str | None = None
    no_header: bool = False
    quoting: str | None = None
    separator: str = DEFAULT_SEPARATOR
    lines: bool = False
    encoding: str | None = None
    on_error: str = "skip"
    max_bytes: int | str | None = None
    max_docs: int | None = None
    max_doc_chars: int | None = None
    sample: float | None = None
    seed: int = 0
    shard: str | tuple[int, int] | None = None
    group_by: str | None = None  # only for ingest
    whole_records: bool = False  # set by a job, not by its user: see reading/whole_records.py

    def __post_init__(self) -> None:
        self._check()
        sample = None if self.sample in (None, 1) else float(self.sample or 0)
        normal = {
            "column": self.columns,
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
        for name, value in normal.items():
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return hash(self.format)  # quick, since a recipe is looked up by it for every file

    @property
    def columns(self) -> tuple[str, ...]:
        given = [self.column] if isinstance(self.column, str | int) else self.column or ()
        return tuple(str(column) if isinstance(column, int) else column for column in given)

    @property
    def describes_csv(self) -> bool:
        return bool(self.delimiter or self.no_header or self.quoting)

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
        share = self.share
        record = {**asdict(self), "column": list(self.columns), "shard": share and list(share)}
        del record["whole_records"]  # the job's own settings tell
        return {key: value for key, value in record.items() if value or key not in _LATER_OPTIONS}

    def _check(self) -> None:
        if self.group_by is not None and not (
            isinstance(self.group_by, str) and self.group_by.strip(".")
        ):
            raise UsageError("--group-by needs the name of a column, such as language.")
        if self.format is not None and self.format not in FORMATS:
            raise UsageError(f"--format must be one of {', '.join(FORMATS)}, not {self.format!r}.")
        if self.on_error not in ("skip", "fail"):
            raise UsageError(f"--on-error must be skip or fail, not {self.on_error!r}.")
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
        if self.quoting not in (None, *QUOTINGS):
            raise UsageError(f"--quoting must be csv or none, not {self.quoting!r}.")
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
