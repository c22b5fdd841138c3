"""The few array shapes that the whole package shares."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Int32s: TypeAlias = NDArray[np.int32]
Int64s: TypeAlias = NDArray[np.int64]
Float64s: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.integer[Any]]

Item = TypeVar("Item", bound=np.generic)


def view(items: Any, dtype: type[Item]) -> NDArray[Item]:
    """A buffer as an array, with no copy. That of a kernel's vec is read-only."""
    return np.frombuffer(items, dtype)


def bounds_of(lengths: Any, dtype: type[Item]) -> NDArray[Item]:
    """Where runs of these lengths begin and end when laid end to end: [2, 3] gives [0, 2, 5]."""
    bounds = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=bounds[1:])
    return bounds


def id_dtype(vocab_size: int) -> np.dtype[np.unsignedinteger[Any]]:
    """The type in which token ids are stored: uint16 for up to 65,536 ids, else uint32."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")
