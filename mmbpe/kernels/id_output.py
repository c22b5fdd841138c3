"""Collects ids as they are stored: in one 16-bit unit each if they are narrow, else in two.

They wait in a small buffer of a fixed size, where writing needs no bounds check and misses no
cache. Eight bytes are written whatever the count, and what is too much is overwritten next.
"""

from typing import Any, Final, final

from librt.vecs import extend, vec
from mypy_extensions import i32, i64, u16, u64

IN_STAGED: Final = (1 << 14) - 1
STAGED_UNITS: Final = IN_STAGED + 9
UNITS_AT_ONCE: Final = 4

_FLUSHED_FROM: Final = 1 << 13


@final
class IdOutput:
    def __init__(self, is_narrow: bool) -> None:
        self.is_narrow = is_narrow
        self.unit_bits: i64 = 0 if is_narrow else 1  # an id has `1 << unit_bits` units
        self.staged = vec[u16]([0] * STAGED_UNITS)
        self.size: i64 = 0  # of `staged`
        self.flushed = vec[u16]()
        self.likely_units: i64 = 0

    def begin(self, likely_units: i64) -> None:
        self.size, self.flushed, self.likely_units = 0, vec[u16](), likely_units

    def count(self) -> i64:
        return len(self.flushed) + self.size >> self.unit_bits

    def make_room(self) -> None:
        """After it, 8,192 more units can be staged."""
        if self.size >= _FLUSHED_FROM:
            self._flush(self.likely_units)

    def write(self, id_: i32) -> None:
        self.make_room()
        stage(self.staged, self.size, u64(id_))
        self.size += i64(1) << self.unit_bits

    def staged_id(self, unit: i64) -> i64:
        low = i64(self.staged[unit])
        return low if self.is_narrow else low | i64(self.staged[unit + 1]) << 16

    def take(self) -> vec[u16]:
        self._flush(0)
        units, self.flushed = self.flushed, vec[u16]()
        return units

    def take_list(self) -> list[int]:
        if len(self.flushed) > 0:
            units: Any = self.take()
            return memoryview(units).cast("B").cast("H" if self.is_narrow else "I").tolist()
        return [int(self.staged_id(index << self.unit_bits)) for index in range(self.count())]

    def _flush(self, capacity: i64) -> None:
        staged: Any = self.staged
        units = memoryview(staged)[: self.size]
        if len(self.flushed) == 0:  # from a buffer, the rest of the capacity is left untouched
            self.flushed = vec[u16](units, capacity=capacity)
        else:
            self.flushed = extend(self.flushed, units)
        self.size = 0


def stage(staged: vec[u16], size: i64, units: u64) -> None:
    """The C compiler makes one store of these, once it is told that `staged` has its size."""
    size &= IN_STAGED
    staged[size] = u16(units)
    staged[size + 1] = u16(units >> 16)
    staged[size + 2] = u16(units >> 32)
    staged[size + 3] = u16(units >> 48)
