"""Documents as they travel from a reader to the kernels: one buffer, with offsets."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of
from mmbpe.runtime.sizes import KIB

BATCH_BYTES = 512 * KIB
BATCH_DOCUMENTS = 1 << 16


class Batch(NamedTuple):
    data: bytes  # valid UTF-8, the documents end to end
    offsets: Int32s  # document i is data[offsets[i]:offsets[i + 1]]
    continued: bool = False  # the first document began in an earlier batch or piece
    unfinished: bool = False  # the last document goes on in a later batch or piece
    counts: Int64s | None = None  # for word counts: each "document" is one word
    records: Int64s | None = None  # each document's number among the records of its piece
    groups: NDArray[np.object_] | None = None  # for --group-by: each document's value


_FIRST_LABEL = Batch._fields.index("counts")  # from here on, each field has an item a document


class CutFinder(Protocol):
    """Finds where a document can be cut in two without changing its words."""

    def cut_within(self, window: bytes) -> int | None:
        """A safe position in any stretch of a document, whatever lies outside it."""

    def last_cut(self, text: bytes) -> int | None:
        """A late safe position above 0, in text that begins at a document's start or a cut."""


def batch_of(
    documents: Sequence[bytes], *, continued: bool = False, unfinished: bool = False
) -> Batch:
    offsets = np.array([0, *accumulate(map(len, documents))], np.int32)
    return Batch(b"".join(documents), offsets, continued, unfinished)


def batch_spans(offsets: Int64s, first: int, end: int) -> Iterator[tuple[int, int]]:
    """Documents `first` up to `end`, in ranges that fit a batch. One too large for it is alone."""
    while first < end:
        stop = int(np.searchsorted(offsets, offsets[first] + BATCH_BYTES, "right")) - 1
        stop = min(max(stop, first + 1), end)
        yield first, stop
        first = stop


def size_of(batch: Batch) -> int:
    """How many documents, or parts of documents, a batch holds."""
    return len(batch.offsets) - 1


def documents_of(batch: Batch) -> Iterator[bytes]:
    return (batch.data[start:end] for start, end in pairwise(batch.offsets.tolist()))


def with_documents(batch: Batch, documents: Sequence[bytes]) -> Batch:
    """`batch` with other text for each of its documents."""
    data, offsets, *_ = batch_of(documents)
    return batch._replace(data=data, offsets=offsets)


def labels_of(batch: Batch, which: slice | NDArray[np.bool_] = slice(None)) -> list[Any]:
    """The `counts`, `records` and `groups` of some documents."""
    labels: Any = batch[_FIRST_LABEL:]
    return [None if each is None else each[which] for each in labels]


def slice_of(batch: Batch, first: int, stop: int) -> Batch:
    """The documents from `first` up to `stop`."""
    offsets = batch.offsets[first : stop + 1]
    return Batch(
        batch.data[offsets[0] : offsets[-1]],
        offsets - offsets[0],
        batch.continued and first == 0,
        batch.unfinished and stop == size_of(batch),
        *labels_of(batch, slice(first, stop)),
    )


def chosen_from(batch: Batch, chosen: NDArray[np.bool_]) -> Batch:
    """The documents for which `chosen` is true."""
    starts, ends = batch.offsets[:-1][chosen], batch.offsets[1:][chosen]
    return Batch(
        b"".join(map(batch.data.__getitem__, map(slice, starts.tolist(), ends.tolist()))),
        bounds_of(ends - starts, np.int32),
        batch.continued and bool(chosen[0]),
        batch.unfinished and bool(chosen[-1]),
        *labels_of(batch, chosen),
    )


def joined(batches: Sequence[Batch]) -> Batch:
    """Consecutive batches as one. No document may run from one of them into the next."""
    if len(batches) == 1:
        return batches[0]
    columns: Any = zip(*(batch[_FIRST_LABEL:] for batch in batches), strict=True)
    labels: list[Any] = [None if each[0] is None else np.concatenate(each) for each in columns]
    return Batch(
        b"".join(batch.data for batch in batches),
        bounds_of(
            np.concatenate([each.offsets[1:] - each.offsets[:-1] for each in batches]), np.int32
        ),
        batches[0].continued,
        batches[-1].unfinished,
        *labels,
    )


def in_groups(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    """Consecutive batches that are worth joining. One that holds part of a document is alone."""
    waiting: list[Batch] = []
    size = count = 0
    for batch in batches:
        is_partial = batch.continued or batch.unfinished
        size, count = size + len(batch.data), count + size_of(batch)
        if waiting and (is_partial or size > BATCH_BYTES or count > BATCH_DOCUMENTS):
            yield waiting
            waiting, size, count = [], len(batch.data), size_of(batch)
        waiting.append(batch)
        if is_partial or size > BATCH_BYTES // 2 or len(waiting) > 1000:
            yield waiting
            waiting, size, count = [], 0, 0
    if waiting:
        yield waiting
