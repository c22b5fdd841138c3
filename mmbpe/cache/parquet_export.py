"""Writes a cache as Parquet, a row for each document, under the names that TRL looks for."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmbpe.cache.export_chunks import document_bounds
from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import atomic_write

_GROUP_TOKENS = 1 << 21


def write_parquet(cache: TokenCache, path: Path) -> list[Path]:
    from mmbpe.corpus.formats.arrow_values import pa  # isort: skip
    from pyarrow import parquet

    runs = runs_of(cache)
    fields = [("input_ids", pa.list_(pa.int32())), ("assistant_masks", pa.list_(pa.int8()))]
    schema = pa.schema(fields[: 1 + runs.has_mask])
    with atomic_write(path) as file, parquet.ParquetWriter(file, schema, compression="zstd") as out:
        for bounds in _row_groups(cache):
            start, stop = int(bounds[0]), int(bounds[-1])
            columns = [runs.ids(start, stop).astype(np.int32)]
            columns += [runs.mask(start, stop).astype(np.int8)] if runs.has_mask else []
            offsets = (bounds - start).astype(np.int32)
            lists = [pa.ListArray.from_arrays(offsets, values) for values in columns]
            out.write_table(pa.table(lists, schema=schema))
    return [path]


def _row_groups(cache: TokenCache) -> Iterator[Int64s]:
    """The bounds of the documents of each. One longer than a group is a group of its own."""
    for bounds in document_bounds(cache):
        while len(bounds) > 1:
            count = max(int(bounds.searchsorted(bounds[0] + _GROUP_TOKENS, "right")) - 1, 1)
            if (tokens := bounds[count] - bounds[0]) >= 1 << 31:
                raise Error(
                    f"A document has {tokens:,} tokens, more than a row of Parquet can hold. "
                    "Encode again with --separator or --lines."
                )
            yield bounds[: count + 1]
            bounds = bounds[count:]
