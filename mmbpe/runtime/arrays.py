"""The few array shapes that the whole package shares."""

from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mmbpe.runtime.files import Sink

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


def write_arrays(file: Sink, *arrays: NDArray[Any]) -> None:
    """Append one row of arrays to a scratch file."""
    file.write(np.array([array.nbytes for array in arrays], np.int64).data)
    for array in arrays:
        file.write(np.ascontiguousarray(array).view(np.uint8).data)


def read_arrays(file: BinaryIO, *dtypes: DTypeLike) -> Iterator[list[Any]]:
    """The rows of `write_arrays`. The `base` of each array is its bytes."""
    while header := file.read(8 * len(dtypes)):
        sizes = zip(np.frombuffer(header, np.int64).tolist(), dtypes, strict=True)
        yield [np.frombuffer(file.read(size), dtype) for size, dtype in sizes]
