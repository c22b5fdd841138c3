"""`select(documents=...)`: the user's own numbers or mask, checked a slice at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.arrays import Int64s, bounds_of, rows_at
from mmbpe.runtime.integrity import Hasher

_AT_ONCE = 1 << 16
_EXPECTED = "It takes numbers of documents, or a bool for each document."


class ChosenDocuments:
    title = "documents="

    def __init__(self, given: Any, caches: Sequence[TokenCache]) -> None:
        if isinstance(given, Set):
            raise UsageError("documents= is a set, which has no order. Give sorted(documents).")
        is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        if not is_many or getattr(given, "ndim", 1) != 1:
            shape = f" of the shape {tuple(given.shape)}" if hasattr(given, "shape") else ""
            raise UsageError(f"documents= is of type {type(given).__name__}{shape}. {_EXPECTED}")
        self._given = given if _has_slices(given) else list(given)
        self._caches, self.count, hasher = caches, 0, Hasher()
        for numbers in self.numbers():
            hasher.update(numbers.astype("<i8").data)
            self.count += len(numbers)
        if not self.count:
            raise Error("documents= chooses no document, and a view cannot be empty.")
        self.identity = ["documents", hasher.hexdigest()]

    def numbers(self) -> Iterator[Int64s]:
        given, total = self._given, sum(map(len, self._caches))
        is_mask = _array_of(given[:1]).dtype == bool
        if is_mask and len(given) != total:
            raise UsageError(
                f"documents= is a mask of {len(given):,} bools, for {total:,} documents. "
                "Give a bool for each."
            )
        for start in range(0, len(given), _AT_ONCE):
            values = _array_of(given[start : start + _AT_ONCE])
            if (values.dtype == bool) != is_mask:
                raise UsageError(f"documents= has both bools and numbers. {_EXPECTED}")
            if is_mask:
                values = np.flatnonzero(values) + start
            elif len(wrong := values[(values < 0) | (values >= total)]):
                raise UsageError(
                    f"documents= has {wrong[0]}, but the {total:,} documents have the numbers "
                    f"from 0 to {total - 1}."
                )
            if len(values):
                yield values.astype(np.int64)

    def tokens(self) -> int:
        bounds, tokens = bounds_of([*map(len, self._caches)], np.int64), 0
        for numbers in self.numbers():
            places = bounds.searchsorted(numbers, "right") - 1
            for place in np.flatnonzero(np.bincount(places)).tolist():
                own = numbers[places == place] - bounds[place]
                tokens += int(rows_at(own, partial(_lengths, self._caches[place])).sum())
        return tokens


def _lengths(cache: TokenCache, start: int, stop: int) -> Int64s:
    return np.diff(runs_of(cache).document_bounds(start, stop))


def _has_slices(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or hasattr(given, "__array__")


def _array_of(values: Any) -> NDArray[Any]:
    """Of bools, or of whole numbers."""
    if getattr(values, "null_count", 0) and hasattr(values, "fill_null"):  # pyarrow's
        # A comparison with a null gives a null, and as in --where it does not hold.
        values = values.fill_null(False) if values.type == "bool" else values.to_pylist()
    if hasattr(values, "__array__"):
        if (array := np.asarray(values)).dtype.kind in "biu":
            return array
        values = array.tolist()
    kinds = set(map(type, values))
    if kinds and kinds <= {bool, np.bool_}:
        return np.array(values, bool)
    if kinds & {bool, np.bool_} and any(issubclass(kind, Integral) for kind in kinds - {bool}):
        raise UsageError(f"documents= has both bools and numbers. {_EXPECTED}")
    if strange := {kind for kind in kinds - {np.bool_} if not issubclass(kind, Integral)}:
        value = next(value for value in values if type(value) in strange)
        raise UsageError(f"documents= has {repr(value)[:60]}, not a whole number. {_EXPECTED}")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        return np.array(values, object)
