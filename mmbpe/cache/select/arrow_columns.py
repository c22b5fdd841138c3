"""Kept columns as `--where` takes them, with no Python object for each value."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.columns.values import array_of
from mmbpe.corpus.formats.arrow_values import bits_of, numbers_of, pa
from mmbpe.corpus.formats.tables import values_in
from mmbpe.corpus.where import TextValues, Truth

_EXACT_AS_FLOAT = 1 << 53
_COMPARISONS = {  # UTF-8's bytes have the order of Python's characters
    operator.eq: "equal",
    operator.ne: "not_equal",
    operator.lt: "less",
    operator.le: "less_equal",
    operator.gt: "greater",
    operator.ge: "greater_equal",
}


def values_for_where(column: Any) -> NDArray[Any] | TextValues:
    if pa.types.is_null(column.type):
        column = pa.nulls(len(column), pa.large_string())
    if pa.types.is_large_string(column.type):
        return _ArrowText(column)
    if pa.types.is_boolean(column.type):
        numbers = bits_of(column, 1)
    elif pa.types.is_integer(column.type) and column.null_count:
        numbers = _under_nulls(column)
        if max(-int(numbers.min()), int(numbers.max())) >= _EXACT_AS_FLOAT:
            return values_in(column)
    else:
        return values_in(column)
    return np.where(bits_of(column, 0), numbers, np.nan) if column.null_count else numbers


def _under_nulls(column: Any) -> NDArray[Any]:
    """Whole numbers, with any one where there is a null."""
    buffers = [None, column.buffers()[1]]
    numbers = numbers_of(pa.Array.from_buffers(column.type, len(column), buffers, 0, column.offset))
    assert numbers is not None
    return numbers


class _ArrowText(TextValues):
    def __init__(self, column: Any) -> None:
        self._column = column

    def tested(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Truth | None:
        is_known = bits_of(self._column, 0)
        if operation is operator.is_:
            return Truth(~is_known, is_known)
        literal = right if left is self else left
        texts = literal if isinstance(literal, list) else [literal]
        with suppress(TypeError, UnicodeError):  # a number, or half of a surrogate pair
            "".join(texts).encode()
            if (outcomes := self._outcomes(operation, left, right, texts)) is not None:
                holds = bits_of(outcomes, 1)
                return Truth(is_known & holds, is_known & ~holds)
        return None

    def _outcomes(self, operation: Any, left: Any, right: Any, texts: list[str]) -> Any:
        import pyarrow.compute as compute

        literals = array_of(texts, "string")
        if isinstance(left, list):
            return compute.is_in(self._column, literals)
        if operation is operator.contains:
            return compute.match_substring(self._column, right) if left is self else None
        sides = [self._column if side is self else literals[0] for side in (left, right)]
        return compute.call_function(_COMPARISONS[operation], sides)

    def distinct(self) -> tuple[NDArray[Any], NDArray[Any]]:
        coded = self._column.dictionary_encode(null_encoding="encode")
        return values_in(coded.dictionary), values_in(coded.indices)
