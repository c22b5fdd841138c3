"""Splits UTF-8 text into words by walking the tables that a regex was compiled to.

A table has a column for each class of characters, then the column `edge` for the end of the text.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u8

from mmbpe.kernels.buffers import Array, first_of, with_room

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


class Scanner:
    """Threads can share one, as long as a text is begun and ended within one call of a kernel."""

    def __init__(self, classes: Array, edge: i64) -> None:
        self.classes = vec[u8](classes)  # by code point
        self.edge = edge
        self.bounds = vec[i32]()  # of the latest words: word k is from bounds[k] to bounds[k + 1]
        self.was_plain = False  # whether those are known to be ASCII, but for stray characters
        self.at: i64 = 0
        self.end: i64 = 0
        self.has_more = False

    def begin(self, start: i64, end: i64) -> None:
        """Start on the text `data[start:end]`. Call `next_words` for as long as it `has_more`."""
        self.at, self.end, self.has_more = start, end, start < end

    def next_words(self, data: bytes) -> i64:
        """Put some words in `self.bounds`, and count them."""
        raise NotImplementedError

    def release(self) -> None:
        """Give back what a huge text took."""

    def split(self, data: bytes, text_bounds: Array) -> tuple[vec[i32], vec[i32]]:
        """The bounds of the words of each text, and the index among them of each text's bound."""
        texts = vec[i32](text_bounds)
        words = with_room(vec[i32]([texts[0]]), len(data) // 3)
        count: i64 = 0
        texts[0] = 0
        for index in range(1, len(texts)):
            self.begin(i64(words[count]), i64(texts[index]))
            while self.has_more:
                more = self.next_words(data)
                words, bounds = with_room(words, count + more + 1), self.bounds
                for word in range(1, more + 1):
                    words[count + word] = bounds[word]
                count += more
            texts[index] = i32(count)
        self.release()
        return first_of(words, count + 1), texts


@final
class RetryScanner(Scanner):
    """Runs the automaton of pretokenize/regex/automaton.py from each word's start until it dies.

    Its tables lie row by row, and a state is named by the index of its row's first cell.
    """

    def __init__(
        self, classes: Array, edge: i64, moves: Array, accepts: Array, starts: Array
    ) -> None:
        super().__init__(classes, edge)
        self.moves = vec[i32](moves)
        self.accepts = vec[u8](accepts)
        self.starts = vec[i32](starts)  # by the column of the character before
        self.visitors = vec[i32]()
        self.first_open: i64 = 0  # in the last text, where the first attempt to meet its end began

    def settled(self, data: bytes) -> i64:
        """The position before which no attempt depends on what may follow `data`."""
        self.begin(0, len(data))
        self.next_words(data)
        self.release()
        return self.first_open

    def release(self) -> None:
        if len(self.visitors) > _SCRATCH_KEPT:
            self.visitors, self.bounds = vec[i32](), vec[i32]()

    def next_words(self, data: bytes) -> i64:
        """All of them at once."""
        classes, moves, accepts, at, end = self.classes, self.moves, self.accepts, self.at, self.end
        if len(self.visitors) < len(data) + 2:
            cells = len(data) + (len(data) >> 3) + 2
            self.visitors, self.bounds = _zeros(cells), _zeros(cells)
        bounds, self.has_more = self.bounds, False
        bounds[0] = i32(at)
        count: i64 = 0
        # By position, the state of the last attempt to pass. It never accepted from there on, so
        # another in that state can stop. Else <[^>]+> would read to the end at each stray <.
        visitors = self.visitors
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


def _zeros(size: i64) -> vec[i32]:
    return vec[i32](memoryview(bytes(4 * size)).cast("i"))
