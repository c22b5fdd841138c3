"""Turns what a caller hands to `encode` and `encode_batch` into batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from mmbpe.corpus.batch import BATCH_DOCUMENTS, Batch, batch_of, batch_spans
from mmbpe.errors import UsageError, warn
from mmbpe.runtime.arrays import bounds_of
from mmbpe.runtime.sizes import GIB, format_size

_LONGEST_TEXT = GIB  # offsets within a batch have 32 bits
_TEXTS_AT_A_TIME = 4096


def utf8_of(text: str, what: str = "The text") -> bytes:
    """Two surrogates that make a character become it, and one alone becomes U+FFFD."""
    try:
        data = str.encode(text)
    except TypeError:
        raise UsageError(f"{what} must be a str, not {type(text).__name__}.") from None
    except UnicodeEncodeError:
        warn("A text holds surrogates, which UTF-8 cannot. Each lone one was encoded as U+FFFD.")
        data = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
    if len(data) > _LONGEST_TEXT:
        raise _too_long(what)
    return data


def batches_of(texts: Any) -> Iterator[Batch]:
    if type(texts).__module__.startswith("pyarrow"):
        return _arrow_batches(texts)
    if isinstance(texts, str | bytes | dict) or not isinstance(texts, Iterable):
        raise UsageError(
            f"encode_batch takes a list or an Arrow array of strings, not a {type(texts).__name__}."
            " For one text, use encode."
        )
    return _string_batches(iter(texts))


def _string_batches(texts: Iterator[str]) -> Iterator[Batch]:
    done = 0
    while group := list(islice(texts, _TEXTS_AT_A_TIME)):
        try:
            lengths = list(map(str.__len__, group))
        except TypeError:
            lengths = [len(utf8_of(text, f"Text {n}")) for n, text in enumerate(group, done)]
        for first, stop in batch_spans(bounds_of(lengths, np.int64), 0, len(group)):
            try:
                documents = list(map(str.encode, group[first:stop]))
            except UnicodeEncodeError:
                documents = list(map(utf8_of, group[first:stop]))
            if len(documents[-1]) > _LONGEST_TEXT:
                raise _too_long(f"Text {done + stop - 1}")
            yield batch_of(documents)
        done += len(group)


def _arrow_batches(texts: Any) -> Iterator[Batch]:
    import pyarrow as pa

    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        raise UsageError(f"encode_batch takes one Arrow column, not a {type(texts).__name__}.")
    kind = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
    if len(texts) and kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise UsageError(f"encode_batch takes an Arrow array of strings, not of {texts.type}.")
    for chunk in texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]:
        for start in range(0, len(chunk), BATCH_DOCUMENTS):
            part = chunk.slice(start, BATCH_DOCUMENTS)
            if pa.types.is_dictionary(part.type):
                part = part.dictionary.cast(pa.large_string()).take(part.indices)
            yield from _large_string_batches(part.cast(pa.large_string()))


def _large_string_batches(strings: Any) -> Iterator[Batch]:
    if strings.null_count:
        raise UsageError("The Arrow array holds a null. Use drop_null() or fill_null('') first.")
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    for first, stop in batch_spans(bounds, 0, len(strings)):
        start, end = int(bounds[first]), int(bounds[stop])
        if end - bounds[stop - 1] > _LONGEST_TEXT:
            raise _too_long("A text")
        text = data.slice(start, end - start).to_pybytes() if end > start else b""
        yield Batch(text, (bounds[first : stop + 1] - start).astype(np.int32))


def _too_long(what: str) -> UsageError:
    return UsageError(
        f"{what} is longer than {format_size(_LONGEST_TEXT)}. Use mmbpe.encode, which streams."
    )
