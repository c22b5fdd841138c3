"""Fetches a rank's coming rows of remote caches, many at a time, while it trains on the others."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from mmbpe.loader.rows import Rows, Sample
from mmbpe.runtime.arrays import Integers
from mmbpe.runtime.threads import Calls

_MOST_TOKENS = 1 << 20  # each takes 16 bytes, or 24 with boundaries
_MOST_ROWS = 1024
_FIRST_ROWS = 8
_ROWS_READ_FOR_ONE_MORE = 4  # so a short run, such as a validation, fetches little in vain


class ReadAhead:
    def __init__(self, rows: Rows, batch_size: int, block_size: int, boundaries: bool) -> None:
        self._rows, self._batch_size, self._boundaries = rows, batch_size, boundaries
        self._most_rows = min(_MOST_TOKENS // block_size, _MOST_ROWS)
        self._calls = Calls[Sample, tuple[Integers, ...]](
            partial(rows.reader, boundaries=boundaries)
        )
        self._begun = deque[int]()  # the rows of each batch
        self._process, self._rows_read = os.getpid(), 0

    def can_go_on(self) -> bool:
        """A fork has none of the threads. And what failed a while ago may work by now."""
        return self._process == os.getpid() and not self._calls.has_failed(self._batch_size)

    def read(self, coming: Callable[[int], list[Sample] | None]) -> tuple[Integers, ...]:
        """`coming` gives the samples of the batch so many steps on, or None past the last."""
        ahead = min(_FIRST_ROWS + self._rows_read // _ROWS_READ_FOR_ONE_MORE, self._most_rows)
        try:
            for step in range(len(self._begun), 1 + max(ahead // self._batch_size, 1)):
                if (samples := coming(step)) is None:
                    break
                self._calls.add(samples)
                self._begun.append(len(samples))
            parts = [self._calls.take() for _ in range(self._begun.popleft())]
        except BaseException:
            self._calls.cancel()
            raise
        self._rows_read += len(parts)
        if padding := self._batch_size - len(parts):
            parts.append(self._rows.read([], padding, self._boundaries))
        batch = [np.concatenate(arrays) for arrays in zip(*(p[:3] for p in parts), strict=True)]
        if self._boundaries:
            batch.append(np.append(np.flatnonzero(batch[2] == 0), batch[2].size).astype(np.int32))
        return tuple(batch)
