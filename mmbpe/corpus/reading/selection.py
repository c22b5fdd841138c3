"""Takes part of the documents: a sample, the start of each, the first so many, or a share."""

import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import xxhash

from mmbpe.corpus.batch import (
    Batch,
    chosen_from,
    documents_of,
    size_of,
    slice_of,
    with_documents,
)
from mmbpe.corpus.reading.decoding import character_start
from mmbpe.runtime.sizes import KIB

# A document is sampled by this much of its start, so that a huge one need not be held.
_HASHED_BYTES = 128 * KIB


def sampled(batches: Iterable[Batch], fraction: float, seed: int, ignored: int) -> Iterator[Batch]:
    """The first `ignored` bytes of a document play no part."""
    # Mixed first, since xxh3 treats short inputs much alike under seeds that are close.
    seed = xxhash.xxh3_64_intdigest(str(seed).encode())
    threshold = int(fraction * 2**64)
    is_chosen = False  # the latest document
    for batch in batches:
        data = memoryview(batch.data)
        starts = (
            data[start + ignored : min(end, start + _HASHED_BYTES)]
            for start, end in pairwise(batch.offsets.tolist())
        )
        chosen = np.array([xxhash.xxh3_64_intdigest(start, seed) < threshold for start in starts])
        if batch.continued:
            chosen[0] = is_chosen
        is_chosen = chosen[-1]
        if chosen.any():
            yield chosen_from(batch, chosen)


def shortened(batches: Iterable[Batch], most_characters: int) -> Iterator[Batch]:
    room = 0  # characters left for the latest document
    for batch in batches:
        if batch.continued and not room:
            if size_of(batch) == 1:
                continue
            batch = slice_of(batch, 1, size_of(batch))
        if batch.continued or batch.unfinished or np.diff(batch.offsets).max() > most_characters:
            documents = []
            for index, document in enumerate(documents_of(batch)):
                if index or not batch.continued:
                    room = most_characters
                text = str(memoryview(document)[: 4 * room], "utf-8", "ignore")[:room]
                documents.append(text.encode())
                room -= len(text)
            batch = with_documents(batch, documents)
        yield batch._replace(unfinished=batch.unfinished and room > 0)


def limited(
    batches: Iterable[Batch], max_docs: int | None, max_bytes: int | None
) -> Iterator[Batch]:
    """The first documents. The one that crosses `max_bytes` is cut before a character."""
    documents_left, bytes_left = max_docs or sys.maxsize, max_bytes or sys.maxsize
    for batch in batches:
        finished = size_of(batch) - batch.unfinished
        if finished < documents_left and len(batch.data) < bytes_left:
            documents_left -= finished
            bytes_left -= len(batch.data)
            yield batch
            continue
        batch = slice_of(batch, 0, min(documents_left, size_of(batch)))
        if len(batch.data) >= bytes_left:
            end = character_start(batch.data, bytes_left)
            begun = max(int(np.searchsorted(batch.offsets, end)), batch.continued)
            if not begun:
                return
            batch = slice_of(batch, 0, begun)
            batch = batch._replace(data=batch.data[:end], offsets=np.minimum(batch.offsets, end))
        yield batch._replace(unfinished=False)
        return


def numbered(batches: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
    """Each batch with the number of its first document, counting from 0 in the piece."""
    first = 0
    for batch in batches:
        yield first, batch
        first += size_of(batch) - batch.unfinished


def between(batches: Iterable[Batch], first: int, stop: int) -> Iterator[Batch]:
    """The documents numbered from `first` up to `stop`."""
    for number, batch in numbered(batches):
        if number >= stop:
            return
        low, high = max(first - number, 0), min(stop - number, size_of(batch))
        if low < high:
            yield slice_of(batch, low, high)
