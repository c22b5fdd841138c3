"""Evens out a reader's batches: joins small ones, and cuts long documents where that is safe."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mmbpe.corpus.batch import (
    BATCH_BYTES,
    BATCH_DOCUMENTS,
    Batch,
    CutFinder,
    batch_of,
    in_groups,
    joined,
    labels_of,
    size_of,
    slice_of,
)
from mmbpe.corpus.reading.claims import BYTES_PER_UNCUT_BYTE, refuse_if_too_long
from mmbpe.corpus.reading.decoding import character_start
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.unheld import UnheldText
from mmbpe.runtime import budget
from mmbpe.runtime.sizes import format_size

_ORDINARY_BATCH = 2 * BATCH_BYTES


def evened(batches: Iterable[Batch], cutter: CutFinder | None, reading: Reading) -> Iterator[Batch]:
    """`batches` have been `divided`. Without a cutter, every document comes whole."""
    reading.claims.cutter = cutter
    stretch = _Stretch(cutter, reading)
    try:
        for batch in map(joined, in_groups(batches)):
            if batch.continued or batch.unfinished:
                yield from stretch.add(batch)
            else:
                yield batch
        yield from stretch.flush(unfinished=True)  # the piece ends at a cut that the planner found
    except budget.Shortfall as shortfall:
        if (unmet := budget.unmet_needs()) is None:
            raise
        unmet.add(shortfall.size, shortfall.reason, unread=True)  # and on to the next piece


def divided(batch: Batch) -> Iterator[Batch]:
    """Small batches. A long or partial document comes alone, in parts cut at any character."""
    first, count = 0, size_of(batch)
    is_whole = not batch.continued and not batch.unfinished
    if is_whole and len(batch.data) <= 1.5 * BATCH_BYTES and count <= BATCH_DOCUMENTS:
        yield batch
        return
    while first < count:
        start, end = batch.offsets[first : first + 2].tolist()
        stop = int(np.searchsorted(batch.offsets, np.int32(start + BATCH_BYTES), "right")) - 1
        stop = min(stop, first + BATCH_DOCUMENTS, count - batch.unfinished)
        continued = batch.continued and first == 0
        if batch.counts is not None:  # a word is never cut
            stop = max(stop, first + 1)
        if stop > first and not continued:
            yield slice_of(batch, first, stop)
            first = stop
            continue
        first += 1
        unfinished = batch.unfinished and first == count
        group = None if batch.groups is None else batch.groups[first - 1 : first]
        for part in parts_of(memoryview(batch.data)[start:end], continued, unfinished):
            yield part._replace(groups=group)


def parts_of(
    text: memoryview, continued: bool = False, unfinished: bool = False
) -> Iterator[Batch]:
    """One document, or a part of one, in small parts that are cut at any character."""
    while len(text) > BATCH_BYTES:
        cut = character_start(text, BATCH_BYTES)
        yield batch_of([bytes(text[:cut])], continued=continued, unfinished=True)
        text, continued = text[cut:], True
    yield batch_of([bytes(text)], continued=continued, unfinished=unfinished)


class _Stretch:
    """The text of one long document since the last safe cut."""

    def __init__(self, cutter: CutFinder | None, reading: Reading) -> None:
        self._cutter, self._reading = cutter, reading
        self._parts: list[bytes] = []
        self._size = 0  # goes on growing when the parts no longer fit, to name the true need
        self._unheld: UnheldText | None = None
        self._continued = False
        self._labels: list[Any] = []
        self._next_try = 0

    def add(self, part: Batch) -> Iterator[Batch]:
        if not self._size and not self._parts:
            self._continued, self._labels = part.continued, labels_of(part)
        if (
            self._cutter
            and self._size > BATCH_BYTES
            and (cut := self._cutter.cut_within(part.data))
        ):
            self._hold(part.data[:cut])
            yield from self.flush(unfinished=True)
            part = part._replace(data=part.data[cut:])
        self._hold(part.data)
        if not part.unfinished:
            yield from self.flush(unfinished=False)
        elif self._cutter and not self._unheld and self._size > self._next_try:
            # This looks at the whole stretch, so it is tried ever more rarely.
            self._next_try = self._size + self._size // 2
            text = b"".join(self._parts)
            self._parts = [text]
            if cut := self._cutter.last_cut(text):
                self._parts = [text[:cut]]
                yield from self.flush(unfinished=True)
                self._hold(text[cut:])

    def flush(self, *, unfinished: bool) -> Iterator[Batch]:
        if not self._size and (unfinished or not self._parts):
            self._parts = []
            return
        if self._unheld:
            self._unheld.finish()
            self._unheld = None
            name = self._reading.source.name
            reason = f"for {format_size(self._size)} of text in {name} that cannot be cut"
            self._reading.claims.admit("stretch", self._size * BYTES_PER_UNCUT_BYTE, reason)
        batch = batch_of([b"".join(self._parts)], continued=self._continued, unfinished=unfinished)
        self._parts, self._size, self._next_try, self._continued = [], 0, 0, True
        yield Batch(batch.data, batch.offsets, batch.continued, unfinished, *self._labels)
        self._reading.claims.release("stretch")

    def _hold(self, text: bytes) -> None:
        self._size += len(text)
        self._parts.append(text)
        if self._size > _ORDINARY_BATCH:
            what = f"A word, or other text that cannot be cut, in {self._reading.source.name}"
            refuse_if_too_long(self._size, what, "Divide it, or pass --max-doc-chars.")
            need = self._size * BYTES_PER_UNCUT_BYTE
            if self._unheld or not self._reading.claims.can_hold("stretch", need):
                self._unheld = self._unheld or UnheldText(self._reading)
                for part in self._parts:
                    self._unheld.add(part)
                self._parts.clear()
