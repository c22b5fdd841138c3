"""The public `Store`."""

import operator
import os
from dataclasses import dataclass, field
from pathlib import Path

from mmbpe.errors import UsageError
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.store.contents import Contents
from mmbpe.store.lookup import count_word, most_common_words


@dataclass(frozen=True, kw_only=True)
class Store:
    """The word counts of a corpus, as `mmbpe.ingest` leaves them on disk. It serves as a path.

    >>> store = mmbpe.ingest(texts=["a cat, a cat"], output="cats.store", pattern="gpt2")
    >>> store.documents, store.bytes, store.words, store.distinct_words
    (1, 12, 5, 4)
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
        """Open a store for reading. Nothing in it is written or locked.

        >>> mmbpe.Store.open("cats.store").words
        5
        """
        contents = Contents.of(path)
        return cls(path=user_path(path), _folder=contents.folder, **contents.totals)

    def count(self, word: str) -> int:
        """How often a word stands in the corpus, spelled as it was split: with its space, if any.

        >>> store.count(" cat"), store.count("cat")
        (2, 0)
        """
        if not isinstance(word, str):
            raise UsageError(f"count takes a word as a string, not {type(word).__name__}.")
        return count_word(self._folder, word.encode(errors="surrogatepass"))

    def most_common(self, n: int | None = None) -> list[tuple[str, int]]:
        """The `n` most frequent words with their counts, or all. Ties come in a fixed order.

        >>> store.most_common(1)
        [(' cat', 2)]
        """
        return most_common_words(self._folder, None if n is None else operator.index(n))

    def __fspath__(self) -> str:
        return os.fspath(self._folder)
