"""Splits UTF-8 text into words by walking the tables that a regex was compiled to.

A table has a row for each state and a column for each class of characters, then the column `edge`
for the end of the text. A state is named by the index of its row's first cell.
"""

from typing import Final, final

from librt.strings import read_u16_le, read_u32_le
from librt.vecs import vec
from mypy_extensions import i16, i32, i64, u8, u16

from mmbpe.kernels.buffers import Array, assert_within, first_of

ONE_PASS_CELLS: Final = 1 << 16

_REPLACEMENT: Final = 0xFFFD
_SCRATCH_KEPT: Final = 1 << 21  # cells; more is given back, so one huge text is not paid for twice


def decode_wide(data: bytes, at: i64, end: i64) -> i64:
    """The code point that starts with a byte above 127, times 8, plus its length in bytes.

    Invalid UTF-8 gives some code point, and a length that stays within `end`.
    """
    lead: i64 = data[at]
    if lead < 0xE0:
        if lead >= 0xC0 and at + 2 <= end:
            return ((lead & 31) << 6 | i64(data[at + 1]) & 63) << 3 | 2
    elif lead < 0xF0:
        if at + 3 <= end:
            code = (lead & 15) << 12 | (i64(data[at + 1]) & 63) << 6 | i64(data[at + 2]) & 63
            return code << 3 | 3
    elif at + 4 <= end:
        code = (lead & 7) << 18 | (i64(data[at + 1]) & 63) << 12
        code |= (i64(data[at + 2]) & 63) << 6 | i64(data[at + 3]) & 63
        if code < 0x110000:
            return code << 3 | 4
    return _REPLACEMENT << 3 | 1


def _fitted(scratch: vec[i32], size: i64) -> vec[i32]:
    """`scratch` if it has `size` cells and is not wastefully large, else a new vec."""
    if size <= len(scratch) <= _SCRATCH_KEPT:
        return scratch
    return vec[i32](memoryview(bytes(4 * (size + (size >> 3)))).cast("i"))


class Scanner:
    """Every call holds the GIL from start to end, so threads can share a scanner."""

    def __init__(self, classes: Array, edge: i64) -> None:
        self.classes = vec[u8](classes)  # by code point
        self.edge = edge
        self.bounds = vec[i32]()  # word k lies from bounds[k] to bounds[k + 1]
        self.notes = vec[i32]()  # scratch as long as the text, for the scanners that need it
        self.takes_notes = False

    def split_one(self, data: bytes) -> i64:
        """Split `data` into `self.bounds`, which the next call overwrites, and count the words."""
        self.fit(len(data))
        return self.split_part(data, 0, len(data))

    def split_part(self, data: bytes, start: i64, end: i64) -> i64:
        """As `split_one` for `data[start:end]`. It needs `fit(len(data))` first."""
        self.bounds[0] = i32(start)
        return self._add_words(data, start, end, 0)

    def split(self, data: bytes, text_bounds: Array) -> tuple[vec[i32], vec[i32]]:
        """The bounds of the words of each text, and the index among them of each text's bound."""
        texts = vec[i32](text_bounds)
        self.fit(len(data))
        start = i64(texts[0])
        count: i64 = 0
        self.bounds[0] = i32(start)
        texts[0] = 0
        for index in range(1, len(texts)):
            end = i64(texts[index])
            count = self._add_words(data, start, end, count)
            texts[index] = i32(count)
            start = end
        words = first_of(self.bounds, count + 1)
        self.fit(0)
        return words, texts

    def fit(self, size: i64) -> None:
        self.bounds = _fitted(self.bounds, size + 2)
        if self.takes_notes:
            self.notes = _fitted(self.notes, size + 2)

    def _add_words(self, data: bytes, at: i64, end: i64, count: i64) -> i64:
        """Add the words of data[at:end] to the `count` in `self.bounds`; return the new count."""
        raise NotImplementedError


@final
class OnePassScanner(Scanner):
    """Runs the machine of pretokenize/one_pass.py, which writes one word's end per character.

    Each step waits for the load of its state, so a row may go on with columns that take two ASCII
    characters at once. Their cells in `shifts` are for the first, and in `next_shifts` the second.
    These tables have `ONE_PASS_CELLS` cells and lie column by column, each of `column_size` cells.
    That is a power of two, so a cell is `state | the start of its column`.
    """

    def __init__(
        self,
        classes: Array,
        edge: i64,
        column_size: i64,
        moves: Array,
        shifts: Array,
        next_shifts: Array,
        joins: Array,
        pair_columns: Array,
    ) -> None:
        super().__init__(classes, edge)
        self.column_size = column_size
        self.moves = vec[u16](moves)
        self.shifts, self.next_shifts = vec[i16](shifts), vec[i16](next_shifts)
        self.joins = vec[u8](joins)  # empty if no word is left to join
        self.pair_columns = vec[u16](pair_columns)  # by two bytes as a u16; empty if there are none
        self.takes_notes = len(self.joins) > 0

    def _add_words(self, data: bytes, at: i64, end: i64, count: i64) -> i64:
        classes, moves, bounds = self.classes, self.moves, self.bounds
        column_size = self.column_size
        shifts, next_shifts, pair_columns = self.shifts, self.next_shifts, self.pair_columns
        assert len(moves) == ONE_PASS_CELLS
        assert len(shifts) == ONE_PASS_CELLS
        assert len(next_shifts) == ONE_PASS_CELLS
        assert len(classes) >= 1 << 16
        count_before = count
        state: i64 = 0
        while True:
            if len(pair_columns) == 1 << 15:
                while at < end - 1:
                    pair = i64(read_u16_le(data, at))
                    if pair & 0x8080:
                        break
                    cell = state | i64(pair_columns[pair & 0x7FFF])
                    state = i64(moves[cell])
                    count += i64(shifts[cell])
                    assert_within(count, len(bounds))
                    bounds[count] = i32(at)
                    count += i64(next_shifts[cell])
                    assert_within(count, len(bounds))
                    bounds[count] = i32(at + 1)
                    at += 2
                while at < end - 3:  # one character at a time, until two of ASCII come again
                    four = i64(read_u32_le(data, at))
                    if four & 0xE0 == 0xC0:
                        code: i64 = (four & 31) << 6 | four >> 8 & 63
                        size: i64 = 2
                    elif four & 0xF0 == 0xE0:
                        code, size = (four & 15) << 12 | four >> 2 & 63 << 6 | four >> 16 & 63, 3
                    elif four & 0x8080 == 0x8000:
                        code, size = four & 127, 1
                    else:
                        break
                    cell = state | i64(classes[code]) * column_size & ONE_PASS_CELLS - 1
                    state = i64(moves[cell])
                    count += i64(shifts[cell])
                    assert_within(count, len(bounds))
                    bounds[count] = i32(at)
                    at += size
            size = 1
            if at < end:
                code = data[at]
                if code > 127:
                    code = decode_wide(data, at, end)
                    size = code & 7
                    code >>= 3
                assert_within(code, len(classes))
                column = i64(classes[code])
            else:
                column = self.edge
            cell = state | column * column_size & ONE_PASS_CELLS - 1
            state = i64(moves[cell])
            count += i64(shifts[cell])
            assert_within(count, len(bounds))
            bounds[count] = i32(at)
            if self.takes_notes:
                self.notes[count] = i32(self.joins[cell])
            if at >= end:
                return self._join(count_before, count) if self.takes_notes else count
            at += size

    def _join(self, count: i64, total: i64) -> i64:
        """Join each word from `count` to `total` that is noted so to the word before it."""
        bounds, joins = self.bounds, self.notes
        for index in range(count + 1, total + 1):
            count += 1 - i64(joins[index])
            bounds[count] = bounds[index]
        return count


@final
class RetryScanner(Scanner):
    """Runs the automaton of pretokenize/automaton.py from each word's start until it dies."""

    def __init__(
        self, classes: Array, edge: i64, moves: Array, accepts: Array, starts: Array
    ) -> None:
        super().__init__(classes, edge)
        self.moves = vec[i32](moves)
        self.accepts = vec[u8](accepts)
        self.starts = vec[i32](starts)  # by the column of the character before
        self.takes_notes = True
        self.first_open: i64 = 0  # in the last text, where the first attempt to meet its end began

    def settled(self, data: bytes) -> i64:
        """The position before which no attempt depends on what may follow `data`."""
        self.split_one(data)
        self.fit(0)
        return self.first_open

    def _add_words(self, data: bytes, at: i64, end: i64, count: i64) -> i64:
        classes, moves, accepts, bounds = self.classes, self.moves, self.accepts, self.bounds
        # By position, the state of the last attempt to pass. It never accepted from there on, so
        # another in that state can stop. Else <[^>]+> would read to the end at each stray <.
        visitors = self.notes
        for position in range(at, end + 1):
            visitors[position] = 0
        before = self.edge
        in_gap = False
        self.first_open = end
        while at < end:
            start = word_end = at
            state = i64(self.starts[before])
            previous = before
            matched = matched_empty = False
            while True:
                column = self.edge
                size: i64 = 1
                if at < end:
                    code: i64 = data[at]
                    if code > 127:
                        code = decode_wide(data, at, end)
                        size = code & 7
                        code >>= 3
                    column = i64(classes[code])
                elif start < self.first_open:
                    self.first_open = start
                if at == start:  # unless it matches more, the word is this one character
                    word_end, before = at + size, column
                    matched_empty = accepts[state + column] != 0
                elif accepts[state + column]:
                    word_end, before = at, previous
                    matched = True
                state = i64(moves[state + column])
                previous = column
                at += size
                if not state or i64(visitors[at]) == state:
                    break
                visitors[at] = i32(state)
            if matched or matched_empty or not in_gap:
                count += 1
            bounds[count] = i32(word_end)
            in_gap = not matched
            at = word_end
        return count
