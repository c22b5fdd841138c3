"""Turns what a caller hands to `encode` and `encode_batch` into batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from mmbpe.corpus.batch import Batch, batch_of, batch_spans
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
        for first, stop in batch_spans(bounds_of(lengths, np.int64)):
            try:
                documents = list(map(str.encode, group[first:stop]))
            except UnicodeEncodeError:
                documents = list(map(utf8_of, group[first:stop]))
            if len(documents[-1]) > _LONGEST_TEXT:
                raise _too_long(f"Text {done + stop - 1}")
            yield batch_of(documents)
        done += len(group)


def _arrow_batches(texts: Any) -> Iterator[Batch]:
    from mmbpe.corpus.formats.arrow_values import pa, string_batches

    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        raise UsageError(f"encode_batch takes one Arrow column, not a {type(texts).__name__}.")
    kind = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
    if len(texts) and kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise UsageError(f"encode_batch takes an Arrow array of strings, not of {texts.type}.")
    for chunk in texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]:
        for batch in string_batches(chunk, {}, cuts_long=False) if len(chunk) else ():
            if isinstance(batch, int):
                raise UsageError("The Arrow array holds a null. Use drop_null() or fill_null('').")
            yield batch


def _too_long(what: str) -> UsageError:
    return UsageError(
        f"{what} is longer than {format_size(_LONGEST_TEXT)}. Use mmbpe.encode, which streams."
    )
