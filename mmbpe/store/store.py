"""The public `Store`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from mmbpe.runtime.files import StrPath, user_path
from mmbpe.store.contents import Contents


@dataclass(frozen=True, kw_only=True)
class Store:
    """The word counts of a corpus, as `mmbpe.ingest` leaves them on disk. It serves as a path.

    >>> store = Store.open("corpus.store")
    >>> store.documents, store.distinct_words
    (22901, 2316292)
    """

    path: Path
    documents: int
    bytes: int  # of text
    words: int
    distinct_words: int
    skipped: int  # bad records
    _folder: Path = field(repr=False)  # absolute

    @classmethod
    def open(cls, path: StrPath) -> "Store":
        """Open a store for reading. Nothing in it is written or locked."""
        contents = Contents.of(path)
        return cls(path=user_path(path), _folder=contents.folder, **contents.totals)

    def __fspath__(self) -> str:
        return os.fspath(self._folder)
