"""What a file's name says about it."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

_COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".xz": "xz",
    ".bz2": "bzip2",
}
_FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
}
_UNREADABLE = re.compile(
    r"\.(zip|tar|tgz|7z|rar|lz4|br|xlsx?|docx?|ods|pdf|png|jpe?g|gif|webp|mp[34]|wav|flac"
    r"|py[co]|so|dll|exe|npy|npz|pkl|pt|safetensors|sqlite|mdb)"
)
_SIDE_FILE = re.compile(
    r"""\..* | ~\$.* | __pycache__ | __macosx | thumbs\.db | desktop\.ini
    | (readme|licen[cs]e|copying|citation) ([-_.][a-z]{2})? (\.(md|txt|rst|cff|bib))?
    | (dataset_infos?|dataset_dict|state)\.json | .*\.manifest\.json | cache-[0-9a-f]{16}.*\.arrow
    | _success | _(common_)?metadata | (md5|sha\d+)sums(\.txt)?
    | .*\.(lock|crc|md5|sha\d+|incomplete|crdownload)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class Kind(NamedTuple):
    extension: str  # in lower case, under any compression's
    compression: str | None

    @property
    def format(self) -> str | None:
        return _FORMATS.get(self.extension)

    @property
    def is_unreadable(self) -> bool:
        """An archive, an office document, a picture or the like."""
        return self.extension not in _FORMATS and bool(_UNREADABLE.fullmatch(self.extension))


def kind_of(name: str) -> Kind:
    """`kind_of("a.JSONL.gz")` gives `Kind(".jsonl", "gzip")`."""
    base = name[max(name.rfind("/"), name.rfind(os.sep)) + 1 :].lstrip(".")
    dot = base.find(".")
    return _kind_of_suffixes(base[dot:] if dot > 0 else "")


@lru_cache(maxsize=64)
def _kind_of_suffixes(suffixes: str) -> Kind:
    stem, extension = os.path.splitext(f"name{suffixes.lower()}")
    if compression := _COMPRESSIONS.get(extension):
        extension = os.path.splitext(stem)[1]
    return Kind(extension, compression)


def is_side_file(name: str) -> bool:
    """Whether a file or folder of this name goes with a dataset without being part of it."""
    return _SIDE_FILE.fullmatch(name) is not None
