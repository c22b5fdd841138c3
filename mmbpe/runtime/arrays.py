"""The few array shapes that the whole package shares."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Int32s: TypeAlias = NDArray[np.int32]
Int64s: TypeAlias = NDArray[np.int64]
Float64s: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.integer[Any]]

Item = TypeVar("Item", bound=np.generic)

_LARGEST_GAP_READ = 1 << 11
_MOST_ROWS_READ = 1 << 18


def view(items: Any, dtype: type[Item]) -> NDArray[Item]:
    """A buffer as an array, with no copy. That of a kernel's vec is read-only."""
    return np.frombuffer(items, dtype)


def bounds_of(lengths: Any, dtype: type[Item]) -> NDArray[Item]:
    """Where runs of these lengths begin and end when laid end to end: [2, 3] gives [0, 2, 5]."""
    bounds = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=bounds[1:])
    return bounds


def rows_at(numbers: Int64s, read: Callable[[int, int], NDArray[Item]]) -> NDArray[Item]:
    """Some rows, in any order, of a table of which `read` gives those from a start up to a stop."""
    order = numbers.argsort(kind="stable")
    rising, found = numbers[order], read(0, 0)
    is_far = (np.diff(rising) > _LARGEST_GAP_READ) | (np.diff(rising // _MOST_ROWS_READ) > 0)
    found = np.empty((len(numbers), *found.shape[1:]), found.dtype)
    for low, high in pairwise([0, *np.flatnonzero(is_far) + 1, len(rising)] if len(rising) else ()):
        first = int(rising[low])
        found[order[low:high]] = read(first, int(rising[high - 1]) + 1)[rising[low:high] - first]
    return found


def id_dtype(vocab_size: int) -> np.dtype[np.unsignedinteger[Any]]:
    """The type in which token ids are stored: uint16 for up to 65,536 ids, else uint32."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")
