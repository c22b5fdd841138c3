"""`select --where`: the reader's expressions, over kept columns and `tokens`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmbpe.cache.columns import column_chunks, column_identity, column_names, reader_of
from mmbpe.cache.columns.reader import ColumnReader
from mmbpe.cache.read.token_cache import TokenCache
from mmbpe.cache.select.passes import Bools, DocumentStretch, Facts
from mmbpe.cache.select.step import StretchStep
from mmbpe.corpus.memory import ARROW_BYTES
from mmbpe.corpus.where import Expression

_TOKENS = "tokens"


class Condition(StretchStep):
    label = "Filtering"

    def __init__(self, where: str, caches: Sequence[TokenCache]) -> None:
        self._expression = expression = Expression(where)
        hides_length = any(_TOKENS in column_names(cache) for cache in caches)
        self._columns = [name for name in expression.columns if name != _TOKENS or hides_length]
        self.title = f"--where {expression.text!r}"
        values = [[column_identity(cache, name) for cache in caches] for name in self._columns]
        self.identity = ["where", expression.text, values]
        self.memory = ARROW_BYTES * bool(self._columns)
        self._latest: dict[Path, list[ColumnReader]] = {}

    def seconds(self, documents: int, tokens: int) -> float:
        return documents * (2e-8 + 4e-8 * len(self._columns))

    def keeps(self, stretch: DocumentStretch, facts: Facts) -> Bools:
        lengths = np.diff(stretch.bounds)
        if not self._columns:  # which spares importing Arrow
            return self._expression.holds({_TOKENS: lengths})
        from mmbpe.cache.select.arrow_columns import values_for_where

        holds, readers, first = [], self._readers_of(stretch.cache), stretch.start
        for start, stop, arrays in column_chunks(stretch.cache, readers, first, stretch.stop):
            values = dict(zip(self._columns, map(values_for_where, arrays), strict=True))
            values.setdefault(_TOKENS, lengths[start - first : stop - first])
            holds.append(self._expression.holds(values))
        return np.concatenate(holds)

    def _readers_of(self, cache: TokenCache) -> list[ColumnReader]:
        """Making them reads a file of each base."""
        if cache.path not in self._latest:
            self._latest = {cache.path: [reader_of(cache, name) for name in self._columns]}
        return self._latest[cache.path]
