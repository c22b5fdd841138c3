"""Packs lengths into rows. Saved Loader states rely on every choice made here, bit for bit."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, first_of

_TRIES: Final = 24  # at a pair of lengths that ends a row exactly


@final
class LengthPool:
    """The lengths that are yet to be packed. Equal ones are not told apart."""

    def __init__(self, lengths: Array, key: i64) -> None:
        self.items = vec[i32](lengths)
        self.size: i64 = len(self.items)
        longest: i64 = 0
        for index in range(self.size):
            longest = max(longest, i64(self.items[index]))
        self.longest = longest
        self.counts = vec[i32]([0] * (longest + 1))
        for index in range(self.size):
            self.counts[i64(self.items[index])] += 1
        self.stale = vec[i32]([0] * (longest + 1))  # by length: taken, but still among `items`
        self.shorter = vec[i32]([0] * (longest + 1))  # no length in between is left
        for length in range(i64(1), longest + 1):
            self.shorter[length] = i32(length - 1)
        self.state: i64 = key & 0xFFFFFFFF
        self.taken = vec[i32]([0] * self.size)
        self.done: i64 = 0

    def take(self, length: i64) -> i64:
        self.counts[length] -= 1
        self.stale[length] += 1
        self.taken[self.done] = i32(length)
        self.done += 1
        return length

    def count(self, length: i64) -> i64:
        return i64(self.counts[length]) if 0 < length <= self.longest else i64(0)

    def longest_within(self, room: i64) -> i64:
        """0 if none fits."""
        length = found = min(room, self.longest)
        while found > 0 and self.counts[found] == 0:
            found = i64(self.shorter[found])
        while length > found:
            following = i64(self.shorter[length])
            self.shorter[length] = i32(found)
            length = following
        return found

    def any_length(self) -> i64:
        while True:
            self.state = (self.state * 1664525 + 1013904223) & 0xFFFFFFFF
            index = self.state * self.size >> 32
            length = i64(self.items[index])
            if self.stale[length] == 0:
                return length
            self.stale[length] -= 1
            self.size -= 1
            self.items[index] = self.items[self.size]


def pack(lengths: Array, capacity: i64, key: i64) -> tuple[vec[i32], vec[i32]]:
    """The int32 `lengths`, each from 1 to `capacity`, row after row, and where each row ends.

    A row begins with the longest that is left, goes on with lengths drawn by `key`, and ends with
    one or two that fill it exactly.
    """
    pool = LengthPool(lengths, key)
    total = pool.size
    ends = vec[i32]([0] * total)
    rows: i64 = 0
    while pool.done < total:
        room = capacity - pool.take(pool.longest_within(capacity))
        while pool.longest_within(room) > 0:
            room -= _take_next(pool, room)
        ends[rows] = i32(pool.done)
        rows += 1
    return pool.taken, first_of(ends, rows)


def _take_next(pool: LengthPool, room: i64) -> i64:
    best = pool.longest_within(room)
    if room > 2 * best:
        return pool.take(min(pool.any_length(), best))
    roomy: i64 = 0  # a length that leaves room for another
    for _ in range(i64(_TRIES)):
        drawn = pool.any_length()
        rest = room - drawn
        if pool.count(rest) > (i64(1) if rest == drawn else i64(0)):
            return pool.take(drawn) + pool.take(rest)
        if rest > 0 and roomy == 0 and pool.longest_within(rest >> 1) > 0:
            roomy = drawn
    return pool.take(best if best == room or roomy == 0 else roomy)
