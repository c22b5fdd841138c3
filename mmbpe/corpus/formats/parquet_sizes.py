"""How much text the columns of a Parquet file hold, by its footer, so that none is read for it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from mmbpe.corpus.reading.columns import is_prose
from mmbpe.corpus.reading.left_out import is_taken

_LIST_ITEM = re.compile(r"\.(list\.(element|item)|bag\.array_element|array)(?=\.|$)")


def text_sizes_of(chunks: Iterable[Any], columns: Sequence[str]) -> Counter[str]:
    """As `text_sizes`. A chunk's least and greatest values show whether it is prose."""
    sizes: Counter[str] = Counter()
    for chunk in chunks:
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        path = _LIST_ITEM.sub("[]", chunk.path_in_schema).partition(".key_value.")[0]
        size, bounds = chunk.total_uncompressed_size, chunk.statistics
        if bounds is not None and bounds.has_min_max:  # writers leave out long ones
            least, greatest = (
                raw.decode(errors="replace") for raw in (bounds.min_raw, bounds.max_raw)
            )
            is_text = bounds.logical_type.type in ("STRING", "JSON")
            if not is_taken(path, columns) and not (
                is_text and any(map(is_prose, (least, greatest)))
            ):
                continue
            if least == greatest:  # a dictionary holds it only once
                size = bounds.num_values * len(bounds.min_raw)
        elif bounds is not None and not bounds.num_values:
            continue
        sizes[path] += size
    return sizes
