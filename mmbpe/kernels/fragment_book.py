"""Applies merges to words by looking up what became of their fragments."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, assert_within, first_of
from mmbpe.kernels.pairs import BREAK, ID_BITS, ID_MASK

_HAS_TWO: Final = 42  # the bit above an entry's two ids


@final
class FragmentBook:
    """The tokens of each merged fragment, by its number.

    Most have one or two, so an entry holds the first and the last. That of a longer fragment is
    negative: the complement of where it begins in `long_fragments`.
    """

    def __init__(self, fragments: i64) -> None:
        """With room for so many."""
        self.entries = vec[i64]([0] * fragments)
        self.count: i64 = 0
        self.long_fragments = vec[i32]([BREAK])  # each with its BREAK
        self.fetched: i32 = 0  # keeps the loads that warm the cache from being optimised away

    def add(self, symbols: Array) -> None:
        """The next fragments, as a stream of words (int32)."""
        stream, longs = vec[i32](symbols), self.long_fragments
        first: i64 = 0
        while first < len(stream):
            has_two = i64(stream[first + 1] != BREAK)
            last = first + has_two
            entry = has_two << _HAS_TWO | i64(stream[last]) << ID_BITS | i64(stream[first])
            if stream[last + 1] != BREAK:
                entry = ~len(longs)
                while stream[last + 1] != BREAK:
                    last += 1
                for position in range(first, last + 2):
                    longs = append(longs, stream[position])
            self.entries[self.count] = entry
            self.count += 1
            first = last + 2
        self.long_fragments = longs

    def splice(self, symbols: Array, numbers: Array, lengths: Array) -> vec[i32]:
        """A stream of words (int32), with the merged fragments of these `numbers` (int32) in it.

        For each, `lengths` (int64) has that of the stretch before it, and its own before merging.
        """
        cells, steps, entries = vec[i32](symbols), vec[i64](lengths), self._entries_of(numbers)
        longs = self.long_fragments
        out = vec[i32]([0] * len(cells))  # at first, how many cells to skip before each symbol
        end: i64 = 0
        skipped: i64 = 0
        for index in range(len(entries)):
            entry, cell = entries[index], end + steps[2 * index]
            end = cell + steps[2 * index + 1]
            if entry >= 0:
                assert_within(cell, len(cells))
                cells[cell] = i32(entry & ID_MASK)
                cell += entry >> _HAS_TWO
                assert_within(cell, len(cells))
                cells[cell] = i32(entry >> ID_BITS & ID_MASK)
                cell += 1
            else:
                source = ~entry
                while (token := longs[source]) != BREAK:
                    cells[cell] = token
                    cell, source = cell + 1, source + 1
            out[cell - skipped] = i32(end - cell)
            skipped += end - cell
        source = -1
        for position in range(len(out) - skipped):
            assert_within(position, len(out))
            source += 1 + i64(out[position])
            assert_within(source, len(cells))
            out[position] = cells[source]
        return first_of(out, len(out) - skipped)

    def _entries_of(self, numbers: Array) -> vec[i64]:
        """In a loop of its own, where no store or branch waits for a lookup."""
        listed, entries = vec[i32](numbers), self.entries
        found = vec[i64]([0] * len(listed))
        for index in range(len(listed)):
            number = i64(listed[index])
            assert_within(number, len(entries))
            found[index] = entries[number]
        longs = self.long_fragments
        fetched: i32 = 0
        for index in range(len(found)):
            start = ~found[index] & found[index] >> 63
            assert_within(start, len(longs))
            fetched ^= longs[start]
        self.fetched = fetched
        return found
