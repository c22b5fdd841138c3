"""Where things lie in a cache folder.

    KEY-CONTENT/           a cache: manifest.json, token_lengths.bin and sources.bin
                           or a view, which has only manifest.json and documents.bin
                           With --keep, a cache also has columns.json and CHECKSUM.column
                           A loader adds CONTENT-SETTINGS.counts
    shared/KEY/segments/   the ids, in files named by their checksums
    shared/KEY/journal/    the record of what is encoded already; only builds use it
    shared/KEY/memos/      which cache each set of unchanged files gave
    shared/KEY/columns/    what each unfinished --keep has read, to go on from
    shared/KEY/tokenizer   a copy of the tokenizer, for `select` and `show`
    shared/builds/         the lock and the scratch folder of each running build
    shared/counts/         a loader's counts of caches that are read-only or remote
    shared/views/          a note of each view in another folder that needs a cache of this one
    shared/selecting/VIEW/ the finished tasks of a `select` that is running or was stopped

An encoding key stands for a tokenizer and its options. Only caches of one key share segments.
A portable cache, which an export makes, shares none: it has a segments/ of its own.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from mmbpe.runtime.files import StrPath, user_cache_folder, user_path
from mmbpe.runtime.integrity import StoredFormat

MANIFEST = "manifest.json"
TOKEN_LENGTHS = "token_lengths.bin"
SOURCES = "sources.bin"
DOCUMENTS = "documents.bin"
COLUMNS = "columns.json"
OWN_FILES = (MANIFEST, TOKEN_LENGTHS, SOURCES, DOCUMENTS, COLUMNS)
LAST_USE = "last-use"  # empty; its time is that of an opening that passed over some segments
OWN_SEGMENTS = "segments"  # of a portable cache
SHARED = "shared"
VIEW_NOTES = "views"
SELECTING = "selecting"
SEGMENT_SUFFIX = ".segment"
COLUMN_SUFFIX = ".column"
COUNTS_SUFFIX = ".counts"

ENCODING_KEY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}")
CACHE_NAME = re.compile(rf"({ENCODING_KEY.pattern})-[0-9a-f]{{24}}")
CHECKSUM = re.compile(r"[0-9a-f]{32}")
COUNTS_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}\.counts(\.lock)?")
COLUMN_PART = re.compile(rf"\.?{CHECKSUM.pattern}\.(part|json)(\.[0-9a-f]+\.\w+)?")  # or its draft


FORMAT = StoredFormat(
    "mmbpe token cache",
    3,
    "Delete it, if it is there, and run the command that made the cache again.",
)


def has_cache_files(folder: Path) -> bool:
    """Whether it is a cache or a view, even if its manifest is lost."""
    is_view = bool(CACHE_NAME.fullmatch(folder.name))
    return (folder / TOKEN_LENGTHS).is_file() or (is_view and (folder / DOCUMENTS).is_file())


def cache_folder(cache_dir: StrPath | None) -> Path:
    return user_path(user_cache_folder() / "tokens" if cache_dir is None else cache_dir).resolve()


def counts_folder(root: Path) -> Path:
    return root / SHARED / "counts"


def progress_folder(view: Path) -> Path:
    """What `select` has done so far towards a view."""
    return view.parent / SHARED / SELECTING / view.name


@dataclass(frozen=True)
class KeyFolder:
    """What the caches of one encoding key share."""

    root: Path
    name: str

    @classmethod
    def of(cls, cache: Path) -> "KeyFolder":
        """The inverse of `cache_path`."""
        return cls(cache.parent, cache.name.rpartition("-")[0])

    @property
    def folder(self) -> Path:
        return self.root / SHARED / self.name

    @property
    def segments(self) -> Path:
        return self.folder / "segments"

    @property
    def index(self) -> Path:
        return self.folder / "journal"

    @property
    def memos(self) -> Path:
        return self.folder / "memos"

    @property
    def column_parts(self) -> Path:
        return self.folder / "columns"

    @property
    def tokenizer(self) -> Path:
        return self.folder / "tokenizer"

    def cache_path(self, identity: str) -> Path:
        return self.root / f"{self.name}-{identity[:24]}"
