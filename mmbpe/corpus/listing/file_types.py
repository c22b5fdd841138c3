"""The one table that tells what a file is: by its extension, and by its first bytes."""

import os
import re
from functools import lru_cache
from typing import Literal, NamedTuple

from mmbpe.errors import Error

HEAD_BYTES = 1024  # enough for any signature

Role = Literal[
    "format",  # a reader of that name takes it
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

    @property
    def is_unreadable(self) -> bool:
        return self.role not in ("format", "compression")

    def refusal(self, file_name: str) -> Error:
        extension = kind_of(file_name).extension
        what = f"{extension} files ({self.name})" if extension in self.extensions.split() else ""
        return Error(f"{file_name}: mmbpe does not read {what or self.name}. {self.remedy}.")


LFS_POINTER = FileType(
    "a Git LFS pointer, which stands in for the real file",
    "dump",
    signature=rb"version https://git-lfs\.github\.com/spec/v1\r?\n",
    remedy="Fetch that with `git lfs pull`",
)
_UNPACK = "Unpack it"
_LEAVE_OUT = "Leave it out"
_TYPES = (
    FileType("text", "format", ".txt .text"),
    FileType("jsonl", "format", ".jsonl .ndjson .jsonlines .ldjson"),
    FileType("json", "format", ".json"),
    FileType("parquet", "format", ".parquet .pq .parq", rb"PAR1\x15"),
    FileType(
        "arrow",
        "format",
        ".arrow .arrows .feather .ipc",
        rb"ARROW1\0\0|\xff{4}...\0[\x04-\x20]\0{3}",
    ),
    FileType("csv", "format", ".csv .tsv"),
    FileType("gzip", "compression", ".gz .gzip", rb"\x1f\x8b\x08"),
    FileType("zstd", "compression", ".zst .zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    FileType("xz", "compression", ".xz", rb"\xfd7zXZ\0"),
    FileType("bzip2", "compression", ".bz2", rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)"),
    FileType(
        "tar",
        "archive",
        ".tar .tgz .tbz2 .txz .tzst",
        rb".{257}ustar(?:\x0000|  \0)",
        "It does if the name ends in .tar",
    ),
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


class NamedKind(NamedTuple):
    """What a name promises."""

    extension: str  # in lower case, under any compression's
    compression: str | None
    type: FileType | None

    @property
    def format(self) -> str | None:
        return self.type.name if self.type and self.type.role == "format" else None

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
