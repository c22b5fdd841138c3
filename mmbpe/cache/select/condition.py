"""`select --where`: the reader's expressions, over kept columns and `tokens`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmbpe.cache.columns import column_identity, column_names, documents_at_once, reader_of
from mmbpe.cache.columns.reader import ColumnReader
from mmbpe.cache.read.token_cache import TokenCache, origins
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
        self._latest: dict[Path, tuple[int, dict[str, ColumnReader]]] = {}

    def seconds(self, documents: int, tokens: int) -> float:
        return documents * (2e-8 + 4e-8 * len(self._columns))

    def keeps(self, stretch: DocumentStretch, facts: Facts) -> Bools:
        lengths = np.diff(stretch.bounds)
        if not self._columns:  # which spares importing Arrow
            return self._expression.holds({_TOKENS: lengths})
        from mmbpe.cache.select.arrow_columns import values_for_where

        holds, (at_once, readers) = [], self._readers_of(stretch.cache)
        for done in range(0, len(lengths), at_once):
            start, stop = stretch.start + done, min(stretch.start + done + at_once, stretch.stop)
            _, which, numbers = origins(stretch.cache, start, stop)
            values = {name: values_for_where(readers[name].at(which, numbers)) for name in readers}
            holds.append(self._expression.holds({_TOKENS: lengths[done:][:at_once], **values}))
        return np.concatenate(holds)

    def _readers_of(self, cache: TokenCache) -> tuple[int, dict[str, ColumnReader]]:
        """With how many documents to read at once. Making them reads a file of each base."""
        if cache.path not in self._latest:
            at_once = min(documents_at_once(cache, name) for name in self._columns)
            readers = {name: reader_of(cache, name) for name in self._columns}
            self._latest = {cache.path: (at_once, readers)}
        return self._latest[cache.path]
