"""The one table that tells what a file is, by its extension and by its first bytes."""

import json
import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from mmbpe.corpus.memory import ARROW_BYTES
from mmbpe.corpus.sources.decoding import SIGNATURES, as_utf8, encoding_of
from mmbpe.errors import Error
from mmbpe.runtime.sizes import KIB

HEAD_BYTES = 1024  # enough for any signature
TELLING_BYTES = 256 * KIB  # room for a long first record
RECORD_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')

Role = Literal[
    "format",
    "internal",  # a format that no file has
    "compression",
    "archive",  # its members are read as the files of a folder
    "dump",  # looks like text, but most of it is not the text. Always refused.
    "container",  # may hold text. Refused if named, and passed over with a warning if found.
    "binary",  # holds no text. Refused if named, and passed over if found.
]


class FileType(NamedTuple):
    name: str
    role: Role
    extensions: str = ""
    signature: bytes = b""  # a pattern for the first bytes, under any compression
    remedy: str = "Convert it to JSON Lines, Parquet or text"
    reader: str = ""  # a `Format` in this package. It is imported only once it is needed.
    options: frozenset[str] = frozenset()  # that it takes
    memory: int = 0  # that its library takes in a process
    goes_by_extension: bool = False
    has_documents: bool = True

    @property
    def is_unreadable(self) -> bool:
        return self.role not in ("format", "compression")

    def refusal(self, file_name: str) -> Error:
        extension = kind_of(file_name).extension
        what = f"{extension} files ({self.name})" if extension in self.extensions.split() else ""
        return Error(f"{file_name}: mmbpe does not read {what or self.name}. {self.remedy}.")


def _format(
    name: str, reader: str, extensions: str, options: str, signature: bytes = b"", memory: int = 0
) -> FileType:
    taken = frozenset(options.split())
    return FileType(name, "format", extensions, signature, "", reader, taken, memory)


_TEXT = "separator lines encoding"
_RECORDS = "column where group_by"
_NESTED = f"{_RECORDS} records"
_CELLS = f"{_RECORDS} delimiter no_header quoting encoding"
_ARROW_SIGNATURE = rb"ARROW1\0\0|\xff{4}...\0[\x04-\x20]\0{3}"
_TAR_SIGNATURE = rb".{257}ustar(?:\x0000|  \0)"

FALLBACK = _format("text", "text.Text", ".txt .text", _TEXT)
_FORMATS = (
    FALLBACK,
    _format("jsonl", "json.JsonLines", ".jsonl .ndjson .jsonlines .ldjson", f"{_NESTED} encoding"),
    _format("json", "json.AnyJson", ".json", f"{_NESTED} encoding"),
    _format("parquet", "parquet.Parquet", ".parquet .pq .parq", _NESTED, rb"PAR1\x15", ARROW_BYTES),
    _format(
        "arrow",
        "arrow.Arrow",
        ".arrow .arrows .feather .ipc",
        _NESTED,
        _ARROW_SIGNATURE,
        ARROW_BYTES,
    ),
    _format("csv", "csv.Csv", ".csv .tsv", _CELLS)._replace(goes_by_extension=True),
    _format("counts", "counts.Counts", "", "encoding")._replace(
        goes_by_extension=True, has_documents=False
    ),
    _format(
        "tar",
        "tar.Tar",
        ".tar .tgz .tbz2 .txz .tzst",
        f"{_TEXT} {_NESTED} {_CELLS} split",
        _TAR_SIGNATURE,
    )._replace(role="archive", remedy="It does if the name ends in .tar"),
    _format("texts", "texts.Texts", "", _NESTED)._replace(role="internal"),
    _format("spool", "spool.Spool", "", "")._replace(role="internal"),
)
FORMATS = {each.name: each for each in _FORMATS}
FORMAT_CHOICES = tuple(each.name for each in _FORMATS if each.role == "format")

LFS_POINTER = FileType(
    "a Git LFS pointer, which stands in for the real file",
    "dump",
    signature=rb"version https://git-lfs\.github\.com/spec/v1\r?\n",
    remedy="Fetch that with `git lfs pull`",
)
_UNPACK = "Unpack it"
_LEAVE_OUT = "Leave it out"
_TYPES = (
    *_FORMATS,
    FileType("gzip", "compression", ".gz .gzip", SIGNATURES["gzip"]),
    FileType("zstd", "compression", ".zst .zstd", SIGNATURES["zstd"]),
    FileType("xz", "compression", ".xz", SIGNATURES["xz"]),
    FileType("bzip2", "compression", ".bz2", SIGNATURES["bzip2"]),
    FileType(
        "zip",
        "archive",
        ".zip",
        rb"PK(?:\x03\x04|\x05\x06)",
        "It does if the name ends in .zip, outside a tar",
    ),
    LFS_POINTER,
    FileType("WARC or WET web archives", "dump", ".warc .wet", rb"WARC/[01]\.\d+\r?\n"),
    FileType("MediaWiki XML dumps", "dump", "", rb"(?:<\?xml[^>]*>\s*)?<mediawiki\s[^>]*xmlns"),
    FileType("Feather V1", "container", "", rb"FEA1(?=.{0,60}\0)", "Save it as Feather V2"),
    FileType("ORC", "container", ".orc", rb"ORC[\0-\x08\n\x11](?=.*\0)"),
    FileType("Avro", "container", ".avro", rb"Obj\x01"),
    FileType("SQLite", "container", ".sqlite", rb"SQLite format 3\0"),
    FileType("DuckDB", "container", "", rb".{8}DUCK.\0\0"),
    FileType("HDF5", "container", "", rb"\x89HDF\r\n"),
    FileType("TFRecord", "container", ".tfrecord .tfrecords"),
    FileType("MDS shards", "container", ".mds"),
    FileType("Lance", "container", ".lance"),
    FileType("BSON or MessagePack", "container", ".bson .msgpack"),
    FileType("pickles", "container", ".pkl .pickle", rb"\x80[\x04\x05]\x95"),
    FileType("PDF", "container", ".pdf", rb"%PDF-\d\.\d[\r\n]"),
    FileType(
        "office documents",
        "container",
        ".xls .xlsx .doc .docx .pptx .ods .odt .epub",
        rb"\xd0\xcf\x11\xe0\xa1\xb1",
    ),
    FileType("7z", "container", ".7z", rb"7z\xbc\xaf\x27\x1c", _UNPACK),
    FileType("RAR", "container", ".rar", rb"Rar!\x1a\x07", _UNPACK),
    FileType("LZ4", "container", ".lz4", rb"\x04\x22\x4d\x18", _UNPACK),
    FileType("Brotli", "container", ".br", b"", _UNPACK),
    FileType("Snappy", "container", ".snappy .sz", rb"\xff\x06\0\0sNaPpY", _UNPACK),
    FileType("LZMA or lzip", "container", ".lzma .lz", rb"LZIP\x01", _UNPACK),
    FileType("the output of `compress`", "container", "", rb"\x1f\x9d", _UNPACK),
    FileType(
        "pictures or sound",
        "binary",
        ".png .jpg .jpeg .gif .webp .mp3 .mp4 .wav .flac",
        rb"\x89PNG\r\n|\xff\xd8\xff",
        _LEAVE_OUT,
    ),
    FileType("programs", "binary", ".pyc .pyo .so .dll .exe .jar .whl", rb"\x7fELF", _LEAVE_OUT),
    FileType("arrays or weights", "binary", ".npy .npz .pt .safetensors .mdb", b"", _LEAVE_OUT),
)
_BY_EXTENSION = {extension: each for each in _TYPES for extension in each.extensions.split()}
_SIGNED = [each for each in _TYPES if each.signature]
# Group n is empty, and follows the signature of `_SIGNED[n - 1]`.
_SIGNATURES = re.compile(b"|".join(b"(?:%b)()" % each.signature for each in _SIGNED), re.DOTALL)
_RECORD_WITH_TEXT = re.compile(
    rb'\[?\{ ?(".*?)?"(?i:(text|content)": ?"|(messages|conversations)": ?\[)'
)


class NamedKind(NamedTuple):
    """What a name promises."""

    extension: str  # in lower case, under any compression's
    compression: str | None
    type: FileType | None

    @property
    def format(self) -> str | None:
        return self.type.name if self.type and self.type.role == "format" else None

    @property
    def is_tar(self) -> bool:
        return self.type is FORMATS["tar"]

    @property
    def is_zip(self) -> bool:
        return self.extension == ".zip"

    @property
    def is_packed(self) -> bool:
        return bool(self.compression or (self.type and self.type.role == "archive"))

    @property
    def is_unreadable(self) -> bool:
        """An archive, an office document, a picture or the like, which a folder may well hold."""
        return self.type is not None and self.type.is_unreadable and self.type.role != "dump"


def kind_of(name: str) -> NamedKind:
    """`kind_of("a.JSONL.gz")` has the extension `.jsonl` and the compression `gzip`."""
    base = name.rpartition("/")[2].rpartition(os.sep)[2]
    return _kind_of_suffixes(base.lstrip(".").partition(".")[2])


@lru_cache(maxsize=64)
def _kind_of_suffixes(suffixes: str) -> NamedKind:
    stem, extension = os.path.splitext(f"name.{suffixes.lower()}" if suffixes else "name")
    found, compression = _BY_EXTENSION.get(extension), None
    if found and found.role == "compression":
        extension, compression = os.path.splitext(stem)[1], found.name
        found = _BY_EXTENSION.get(extension)
    return NamedKind(extension, compression, found)


def type_of(head: bytes) -> FileType | None:
    """The type whose signature `head` begins with: `type_of(b"PK\\3\\4...").name` is `zip`.

    To see under a compression, ask again with the first `HEAD_BYTES` that it inflates to.
    """
    match = _SIGNATURES.match(head)
    return _SIGNED[match.lastindex - 1] if match and match.lastindex else None


def compression_of(head: bytes) -> str | None:
    found = type_of(head)
    return found.name if found and found.role == "compression" else None


def format_for(
    name: str,
    kind: NamedKind,
    given: str,
    *,
    is_document: bool,
    wants_table: bool,
    wants_records: bool,
    must_have_records: bool,
    look: Callable[[], tuple[bytes, str | None]] | None,
) -> str | None:
    """By a file's name and the options. None leaves it to the worker, who sees its first bytes.

    Where the options could not wait for that, `look` gives those bytes and the --encoding.
    """
    if kind.type and kind.type.reader and kind.type.role == "archive":
        return kind.type.name
    may_be_tar = look and not kind.type and kind.compression and (given or wants_table)
    if look and may_be_tar and format_of(*look()) == "tar":
        return "tar"
    if given or kind.format:
        return given or (FALLBACK.name if is_document else kind.format)
    if kind.type and kind.type.is_unreadable:
        raise kind.type.refusal(name)
    if wants_table:
        return "csv"
    if not wants_records:
        return None
    found = look and format_of(*look(), expects_records=True)
    return found if found not in (None, FALLBACK.name) else "json" if must_have_records else None


def with_records(format: str | None) -> str:
    """For a job that has no use for plain text."""
    return "json" if format in (None, FALLBACK.name) else format or ""


def format_of(head: bytes, encoding: str | None, *, expects_records: bool = False) -> str | None:
    """The format of a file whose name tells nothing. None if it is not one that can be read."""
    if found := type_of(head):
        return found.name if found.reader else None
    if _is_binary(head, encoding):
        return None
    text = next(as_utf8(head[:TELLING_BYTES], iter(()), encoding))
    if RECORD_START.match(text) and (expects_records or _is_json_lines(text.lstrip())):
        return "json"
    return FALLBACK.name


def _is_binary(head: bytes, encoding: str | None) -> bool:
    """Text may have a stray NUL. Binary records begin with their length, which has several."""
    if b"\0" not in (start := head[:HEAD_BYTES]) or encoding_of(head, encoding)[0]:
        return False
    odd = start.count(0) + start[:-3].decode(errors="replace").count("\ufffd")
    return odd > max(len(start) // 64, 1) or start.count(0, 0, 12) > 1


def _is_json_lines(text: bytes) -> bool:
    """One object alone may as well be a program's settings, unless it has a field for text."""
    first, _, rest = text.partition(b"\n")
    if _RECORD_WITH_TEXT.match(first):
        return True
    try:
        return bool(RECORD_START.match(rest) and isinstance(json.loads(first), dict))
    except (ValueError, RecursionError):
        return False


def refuse_other_type(head: bytes, name: str, format: str, *, is_forced: bool) -> None:
    """For a file that is to be read as `format`, by its extension or, if `is_forced`, an option."""
    found = type_of(head)
    if found is None or found.name == format or found.role == "compression":
        return
    if is_forced and format == FALLBACK.name and found is not LFS_POINTER:
        return
    if found.is_unreadable:
        raise found.refusal(name)
    raise Error(f"{name} is not {format}. Pass --format {found.name}.")
