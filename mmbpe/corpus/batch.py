"""Documents as they travel from a reader to the kernels: one buffer, with offsets and columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.plain_text import is_utf8
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of
from mmbpe.runtime.sizes import KIB

BATCH_BYTES = 512 * KIB
BATCH_DOCUMENTS = 1 << 16

# Our own columns. The name of one of the user's is its path after a dot, as in `.meta.language`.
RECORD = "record"  # the document's number among the records of its piece
PIECE = "piece"  # its piece's number in the task
COUNT = "count"  # for word counts, where each "document" is one word
GROUP = "group"  # its value for --group-by
PLACE = "place"  # of a whole record, which a job may yet find bad: "line 12"
KEPT = "+"  # before the path of a column of --keep, whose values are those of `kept_value`

Columns: TypeAlias = Mapping[str, NDArray[Any]]

_NONE: Columns = {}
_REPLACEMENT = "\ufffd".encode()


class Batch(NamedTuple):
    data: bytes  # the documents end to end
    offsets: Int32s  # document i is data[offsets[i]:offsets[i + 1]]
    continued: bool = False  # the first document began in an earlier batch or piece
    unfinished: bool = False  # the last document goes on in a later batch or piece
    columns: Columns = _NONE  # each with a value for each document

    @property
    def size(self) -> int:
        """How many documents, or parts of documents, it holds."""
        return len(self.offsets) - 1

    def documents(self) -> Iterator[bytes]:
        return (self.data[start:end] for start, end in pairwise(self.offsets.tolist()))

    def with_documents(self, documents: Sequence[bytes]) -> "Batch":
        """With other text for each of its documents."""
        return batch_of(documents, self.continued, self.unfinished, self.columns)

    def with_column(self, name: str, values: NDArray[Any]) -> "Batch":
        return Batch(*self[:4], {**self.columns, name: values})

    def slice(self, first: int, stop: int) -> "Batch":
        offsets = self.offsets[first : stop + 1]
        return Batch(
            self.data[offsets[0] : offsets[-1]],
            offsets - offsets[0],
            self.continued and first == 0,
            self.unfinished and stop == self.size,
            rows_of(self.columns, slice(first, stop)),
        )

    def where(self, chosen: NDArray[np.bool_]) -> "Batch":
        starts, ends = self.offsets[:-1][chosen], self.offsets[1:][chosen]
        return Batch(
            b"".join(map(self.data.__getitem__, map(slice, starts.tolist(), ends.tolist()))),
            bounds_of(ends - starts, np.int32),
            self.continued and bool(chosen[0]),
            self.unfinished and bool(chosen[-1]),
            rows_of(self.columns, chosen),
        )


def batch_of(
    documents: Sequence[bytes],
    continued: bool = False,
    unfinished: bool = False,
    columns: Columns = _NONE,
) -> Batch:
    offsets = np.array([0, *accumulate(map(len, documents))], np.int32)
    return Batch(b"".join(documents), offsets, continued, unfinished, columns)


def column_of(values: Sequence[object]) -> NDArray[np.object_]:
    """Unlike `np.array`, this takes a list among the values as one value."""
    return np.fromiter(values, object, len(values))


def rows_of(columns: Columns, which: slice | NDArray[np.bool_]) -> Columns:
    return {name: values[which] for name, values in columns.items()}


def batch_spans(offsets: Int64s, most: int = BATCH_BYTES) -> Iterator[tuple[int, int]]:
    """Ranges of documents that fit a batch. One too large for it is alone."""
    first, end = 0, len(offsets) - 1
    while first < end:
        stop = int(np.searchsorted(offsets, offsets[first] + most, "right")) - 1
        stop = min(max(stop, first + 1), end)
        yield first, stop
        first = stop


def divided(batch: Batch, most: int) -> Iterable[Batch]:
    """Small batches. A long or partial document comes alone, in parts cut at any character."""
    is_whole = not batch.continued and not batch.unfinished
    if is_whole and len(batch.data) <= 1.5 * most and batch.size <= BATCH_DOCUMENTS:
        return (batch,) if batch.size else ()
    return _divided(batch, most)


def _divided(batch: Batch, most: int) -> Iterator[Batch]:
    first, count = 0, batch.size
    while first < count:
        start, end = batch.offsets[first : first + 2].tolist()
        stop = int(np.searchsorted(batch.offsets, np.int32(start + most), "right")) - 1
        stop = min(stop, first + BATCH_DOCUMENTS, count - batch.unfinished)
        continued = batch.continued and first == 0
        if COUNT in batch.columns:  # a word is never cut
            stop = max(stop, first + 1)
        if stop > first and not continued:
            yield batch.slice(first, stop)
        else:
            stop = first + 1
            text, columns = memoryview(batch.data)[start:end], batch.columns
            unfinished = batch.unfinished and stop == count
            yield from parts_of(text, continued, unfinished, rows_of(columns, slice(first, stop)))
        first = stop


def parts_of(
    text: memoryview, continued: bool, unfinished: bool, columns: Columns
) -> Iterator[Batch]:
    """One document, or a part of one, in small parts that are cut at any character."""
    while len(text) > BATCH_BYTES:
        cut = character_start(text, BATCH_BYTES)
        yield batch_of([bytes(text[:cut])], continued, True, columns)
        text, continued = text[cut:], True
    yield batch_of([bytes(text)], continued, unfinished, columns)


def character_start(data: bytes | memoryview, position: int) -> int:
    """The last position up to `position` where a cut divides no character."""
    for start in range(position, max(position - 4, -1), -1):
        if start == len(data) or data[start] & 0xC0 != 0x80:
            return start
    return position


def joined(batches: Sequence[Batch]) -> Batch:
    """Consecutive batches of whole documents as one."""
    if len(batches) == 1:
        return batches[0]
    lengths = np.concatenate([each.offsets[1:] - each.offsets[:-1] for each in batches])
    columns = {
        name: np.concatenate([each.columns[name] for each in batches])
        for name in batches[0].columns
    }
    data = b"".join(batch.data for batch in batches)
    return Batch(data, bounds_of(lengths, np.int32), columns=columns)


def rebatch(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Joins small batches. One that holds part of a document stays alone."""
    waiting: list[Batch] = []
    size = count = 0
    for batch in batches:
        is_partial = batch.continued or batch.unfinished
        size, count = size + len(batch.data), count + batch.size
        if waiting and (is_partial or size > BATCH_BYTES or count > BATCH_DOCUMENTS):
            yield joined(waiting)
            waiting, size, count = [], len(batch.data), batch.size
        waiting.append(batch)
        if is_partial or size > BATCH_BYTES // 2 or len(waiting) > 1000:
            yield joined(waiting)
            waiting, size, count = [], 0, 0
    if waiting:
        yield joined(waiting)


def repaired(batch: Batch) -> tuple[Batch, int]:
    """`batch` with U+FFFD for each sequence that is not UTF-8, and how many there were."""
    data = batch.data
    if data.isascii():
        return batch, 0
    if is_utf8(data):
        # Two documents that are each invalid can make a character where they meet.
        starts = np.frombuffer(data, np.uint8)[batch.offsets[batch.offsets < len(data)]]
        if not np.any(starts & 0xC0 == 0x80):
            return batch, 0
    replaced = 0
    documents = []
    for document in batch.documents():
        if not is_utf8(document):
            replaced -= document.count(_REPLACEMENT)
            document = document.decode(errors="replace").encode()
            replaced += document.count(_REPLACEMENT)
        documents.append(document)
    return batch.with_documents(documents), replaced
