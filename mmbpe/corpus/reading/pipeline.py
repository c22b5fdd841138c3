"""The steps from a format's reader to the documents that a recipe takes."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np

from mmbpe.corpus.batch import Batch, size_of
from mmbpe.corpus.reading import selection
from mmbpe.corpus.reading.decoding import repaired
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.sizing import divided
from mmbpe.corpus.reading.whole_records import PLACE_BYTES
from mmbpe.corpus.statistics import no_usable_record


@cache
def reader_of(format: str) -> ModuleType:
    """Imported on first use, since some need pyarrow."""
    return import_module(f"mmbpe.corpus.formats.{'json' if format == 'jsonl' else format}")


def documents(reading: Reading) -> Iterator[Batch]:
    """Small batches of valid text, in which a long document may be cut at any character."""
    if reading.recipe.share is None:
        return _within_limits(reading)
    return _share(reading, *reading.recipe.share)


def _share(reading: Reading, low: int, high: int, whole: int) -> Iterator[Batch]:
    """One pass counts the documents, and only the first share reports what is wrong with them."""
    total = 0
    counting = reading.aside() if low else reading
    for first, batch in selection.numbered(_within_limits(counting)):
        total = first + size_of(batch)
    if low:
        reading.statistics.records = counting.statistics.records + counting.statistics.skipped
    first, stop = (-(-total * bound // whole) for bound in (low, high))
    if first < stop:
        yield from selection.between(_within_limits(reading.aside()), first, stop)


def _within_limits(reading: Reading) -> Iterator[Batch]:
    recipe = reading.recipe
    batches = _valid(reading)
    if recipe.sample:
        ignored = PLACE_BYTES * recipe.whole_records
        batches = selection.sampled(batches, recipe.sample, recipe.seed, ignored)
    if recipe.max_doc_chars:
        batches = selection.shortened(batches, recipe.max_doc_chars)
    if recipe.max_docs or recipe.max_bytes:
        batches = selection.limited(batches, recipe.max_docs, recipe.max_bytes)
    return batches


def _valid(reading: Reading) -> Iterator[Batch]:
    recipe, statistics = reading.recipe, reading.statistics
    is_empty = True
    for unchecked in reader_of(recipe.format).read(reading):
        for batch in divided(unchecked) if size_of(unchecked) else ():
            is_empty = False
            batch, replaced = repaired(batch)
            if replaced:
                statistics.replaced += replaced
                statistics.replaced_in = [reading.source.name]
            first = statistics.records + statistics.skipped + reading.skipped_in_spool
            statistics.records += size_of(batch) - batch.unfinished
            yield batch._replace(records=np.arange(first, first + size_of(batch), dtype=np.int64))
        del unchecked  # a long record must not be held while the next is read
    if (
        is_empty and recipe.is_whole and reading.recipe.format not in ("text", "tar")
    ):  # as it turned out
        raise no_usable_record(reading.source.name, min(statistics.bad_records, default=None))
