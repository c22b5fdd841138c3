"""Splits UTF-8 text into words by walking the tables that a regex was compiled to.

A table has a row for each state and a column for each class of characters, with a last column for
the edge of the text. A state is named by the index of its row's first cell.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u8

from mmbpe.kernels.buffers import Array, with_room

# The kinds of word. A gap is scanned a character at a time, and joined afterwards.
MATCH: Final = 0
NEW_GAP: Final = 1  # a character after an empty match, which ends any gap before it
GAP: Final = 2  # a character at which nothing matches

_REPLACEMENT: Final = 0xFFFD


def _decode(data: bytes, at: i64, end: i64) -> i64:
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


@final
class Scanner:
    """Either kind of table: see pretokenize/one_pass.py and pretokenize/automaton.py.

    With no `starts`, the tables are those of a one-pass machine. Otherwise they are those of one
    attempt, and `kinds` is MATCH where it accepts.
    """

    def __init__(
        self,
        classes: Array,
        columns: i64,
        moves: Array,
        kinds: Array,
        shifts: Array,
        starts: Array,
        has_gaps: bool,
    ) -> None:
        self.classes = vec[u8](classes)  # by code point
        self.edge = columns - 1
        self.moves = vec[i32](moves)
        self.kinds = vec[u8](kinds)
        self.shifts = vec[i32](shifts)
        self.starts = vec[i32](starts)
        self.has_gaps = has_gaps
        # Word k of the last split lies from bounds[k] to bounds[k + 1]. The rest is scratch.
        self.bounds = vec[i32]([0] * 64)
        self.word_kinds = vec[i32]([0] * 64)  # of the word that ends at bounds[k]
        self.visitors = vec[i32]([0] * 64)  # by position, the last attempt's state there

    def split_one(self, data: bytes) -> i64:
        """Split `data` into `self.bounds`, which the next call overwrites, and count the words."""
        self._reserve(len(data))
        self.bounds[0] = 0
        return self._split(data, 0, len(data), 0)

    def split(self, data: bytes, text_bounds: Array) -> tuple[vec[i32], vec[i32]]:
        """The bounds of the words of each text, and the index among them of each text's bound."""
        texts = vec[i32](text_bounds)
        self._reserve(len(data))
        start: i64 = i64(texts[0])
        count: i64 = 0
        self.bounds[0] = texts[0]
        texts[0] = 0
        for index in range(1, len(texts)):
            end = i64(texts[index])
            count = self._split(data, start, end, count)
            texts[index] = i32(count)
            start = end
        return self.bounds[: count + 1], texts

    def _reserve(self, size: i64) -> None:
        self.bounds = with_room(self.bounds, size + 2)
        if self.has_gaps:
            self.word_kinds = with_room(self.word_kinds, size + 2)
        if len(self.starts):
            self.visitors = with_room(self.visitors, size + 2)

    def _split(self, data: bytes, start: i64, end: i64, count: i64) -> i64:
        """Add a text's words to the `count` so far, and return the new count."""
        if start >= end:
            return count
        if len(self.starts):
            total = self._attempt_each_word(data, start, end, count)
        else:
            total = self._scan(data, start, end, count)
        return self._join_gaps(count, total) if self.has_gaps else total

    def _scan(self, data: bytes, at: i64, end: i64, count: i64) -> i64:
        classes, moves, shifts, kinds = self.classes, self.moves, self.shifts, self.kinds
        bounds, word_kinds, has_gaps = self.bounds, self.word_kinds, self.has_gaps
        state: i64 = 0
        while at < end:
            code: i64 = data[at]
            size: i64 = 1
            if code > 127:
                code = _decode(data, at, end)
                size = code & 7
                code >>= 3
            cell = state + i64(classes[code])
            count += i64(shifts[cell])
            bounds[count] = i32(at)
            if has_gaps:
                word_kinds[count] = i32(kinds[cell])
            state = i64(moves[cell])
            at += size
        cell = state + self.edge
        count += i64(shifts[cell])
        bounds[count] = i32(end)
        if has_gaps:
            word_kinds[count] = i32(kinds[cell])
        return count

    def _attempt_each_word(self, data: bytes, start: i64, end: i64, count: i64) -> i64:
        classes, moves, kinds, visitors = self.classes, self.moves, self.kinds, self.visitors
        for at in range(start, end + 1):
            visitors[at] = 0
        before = self.edge
        while start < end:
            state = i64(self.starts[before])
            at = start
            word_end = start
            kind: i64 = GAP
            previous = before
            while True:
                column = self.edge
                size: i64 = 1
                if at < end:
                    code: i64 = data[at]
                    if code > 127:
                        code = _decode(data, at, end)
                        size = code & 7
                        code >>= 3
                    column = i64(classes[code])
                accepts = kinds[state + column] == MATCH
                if at == start:
                    word_end = at + size
                    before = column
                    kind = NEW_GAP if accepts else GAP
                elif accepts:
                    word_end = at
                    before = previous
                    kind = MATCH
                state = i64(moves[state + column])
                previous = column
                at += size
                if not state or i64(visitors[at]) == state:
                    break
                visitors[at] = i32(state)
            count += 1
            self.bounds[count] = i32(word_end)
            if self.has_gaps:
                self.word_kinds[count] = i32(kind)
            start = word_end
        return count

    def _join_gaps(self, count: i64, total: i64) -> i64:
        """Join each GAP among the words from `count` to `total` to a gap before it."""
        bounds, word_kinds = self.bounds, self.word_kinds
        in_gap: i64 = 0
        for index in range(count + 1, total + 1):
            kind = i64(word_kinds[index])
            count += 1 - (in_gap & kind >> 1)
            bounds[count] = bounds[index]
            in_gap = (kind + 1) >> 1
        return count
