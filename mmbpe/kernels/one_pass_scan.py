"""Runs the machine of pretokenize/regex/one_pass.py, which writes one word's end per character.

Each step waits for the load of its state, so four ASCII characters are taken in one step where
there are tables for that. The ends go to a buffer of a fixed size, which needs no bounds check.
"""

from typing import Final, final

from librt.strings import read_u32_le
from librt.vecs import vec
from mypy_extensions import i16, i32, i64, u8, u16

from mmbpe.kernels.buffers import Array, assert_within
from mmbpe.kernels.scan import Scanner, decode_wide

CELLS: Final = 1 << 16
MOVES: Final = 2 * CELLS  # so that the sum of any two u16 indexes it
STEP_FIELDS: Final = 4
MOST_PAIR_KINDS: Final = 1 << 7
QUAD_COLUMNS: Final = 258 * MOST_PAIR_KINDS  # so that any two bytes index it
OFFSETS: Final = 260  # and likewise
DEEPEST_STACK: Final = 24

_IN_BOUNDS: Final = (1 << 13) - 1
_BOUNDS: Final = _IN_BOUNDS + 4
_WORDS_AT_A_TIME: Final = 1 << 12
_UNSETTLED: Final = DEEPEST_STACK + 2  # ends that may yet move, or be taken back
_LONGEST_STRAY: Final = 12  # bytes amid ASCII, as of a dash and quotation marks around a letter
_LEAST_BYTES: Final = 1 << 10  # scanned between looks at how full the buffer is


@final
class OnePassScanner(Scanner):
    """`moves` and `steps` lie column by column, so a cell is a state plus the start of its column.

    `moves` has the next state. All else waits for that, so it has a dense table that needs no mask.
    The fields in `steps` are the distance from the last end written to the first of this step, the
    distance from there to its last, where in `offsets` its ends' places are, and a spare.
    """

    def __init__(
        self,
        classes: Array,
        edge: i64,
        states: i64,
        moves: Array,
        steps: Array,
        offsets: Array,
        joins: Array,
        pair_kinds: Array,
        quad_columns: Array,
    ) -> None:
        super().__init__(classes, edge)
        self.states = states
        self.moves = vec[u16](moves)
        self.steps = vec[i16](steps)
        self.offsets = vec[i32](offsets)
        self.joins = vec[u8](joins)  # by cell; empty if no word is left to join
        self.pair_kinds = vec[u8](pair_kinds)  # by two bytes as a u16; empty if there are no quads
        self.quad_columns = vec[u16](quad_columns)  # by the kinds of two pairs
        self.bounds = vec[i32]([0] * _BOUNDS)
        self.joined = vec[u8]([0] * _BOUNDS)  # by end: whether its word joins the one before
        self.state: u16 = 0
        self.count: i64 = 0  # the index of the last end written
        self.given: i64 = 0  # and that of the last to be handed out

    def begin(self, start: i64, end: i64) -> None:
        super().begin(start, end)
        self.state, self.count, self.given = 0, 0, 0
        self.bounds[0] = i32(start)

    def next_words(self, data: bytes) -> i64:
        if self.given > 0:
            self._drop_given()
        self.was_plain = True
        while self.at < self.end and self.count < _WORDS_AT_A_TIME + _UNSETTLED:
            stop = min(self.at + max(_WORDS_AT_A_TIME - self.count, i64(_LEAST_BYTES)), self.end)
            while self.at < stop:
                if len(self.pair_kinds) > 0:
                    self._take_ascii(data, stop)
                    self._take_mixed(data, stop)
                if self.at < stop:
                    self._take_one(data)
        self.given = _WORDS_AT_A_TIME
        if self.at >= self.end:
            self._take_one(data)
            self.given, self.has_more = self.count, False
        return self._join() if len(self.joins) > 0 else self.given

    def _drop_given(self) -> None:
        bounds, joined, given = self.bounds, self.joined, self.given
        self.count -= given
        for index in range(self.count + 1):
            bounds[index], joined[index] = bounds[given + index], joined[given + index]

    def _take_ascii(self, data: bytes, stop: i64) -> None:
        moves, steps, offsets, bounds = self.moves, self.steps, self.offsets, self.bounds
        pair_kinds, quad_columns = self.pair_kinds, self.quad_columns
        assert len(moves) == MOVES
        assert len(steps) == STEP_FIELDS * CELLS
        assert len(offsets) == OFFSETS
        assert len(bounds) == _BOUNDS
        assert len(pair_kinds) == 1 << 15
        assert len(quad_columns) == QUAD_COLUMNS
        at, state, count = _position(self.at), self.state, self.count
        while at < _position(stop) - 3:
            four = i64(read_u32_le(data, at))
            if four & 0x80808080:
                break
            quad = i64(pair_kinds[four & 0x7FFF]) * MOST_PAIR_KINDS
            quad += i64(pair_kinds[four >> 16 & 0x7FFF])
            cell = i64(state) + i64(quad_columns[quad])
            state, step = moves[cell], _step(cell)
            first = count + i64(steps[step]) & _IN_BOUNDS
            count, places = first + i64(steps[step + 1]), i64(steps[step + 2]) & 255
            # With every load before the first store, the C compiler moves all four at once.
            a, b = i32(at) + offsets[places], i32(at) + offsets[places + 1]
            c, d = i32(at) + offsets[places + 2], i32(at) + offsets[places + 3]
            bounds[first], bounds[first + 1], bounds[first + 2], bounds[first + 3] = a, b, c, d
            at += 4
        self.at, self.state, self.count = at, state, count

    def _take_mixed(self, data: bytes, stop: i64) -> None:
        """Take characters of up to three bytes one at a time, until four of ASCII come again."""
        moves, steps, states = self.moves, self.steps, self.states
        classes, bounds = self.classes, self.bounds
        assert len(moves) == MOVES
        assert len(steps) == STEP_FIELDS * CELLS
        assert len(bounds) == _BOUNDS
        assert len(classes) >= 1 << 16
        at, state, count = _position(self.at), self.state, self.count
        while at < _position(stop) - 3:
            four = i64(read_u32_le(data, at))
            if four & 0xE0 == 0xC0:
                code: i64 = (four & 31) << 6 | four >> 8 & 63
                size: i64 = 2
            elif four & 0xF0 == 0xE0:
                code, size = (four & 15) << 12 | four >> 2 & 63 << 6 | four >> 16 & 63, 3
            elif four & 0x80 == 0 and four & 0x80808000 != 0:
                code, size = four & 127, 1
            else:
                break
            cell = i64(state) + (i64(classes[code]) * states & CELLS - 1)
            state, count = moves[cell], count + i64(steps[_step(cell)])
            bounds[count & _IN_BOUNDS] = i32(at)
            at += size
        self.was_plain = self.was_plain and at - self.at <= _LONGEST_STRAY
        self.at, self.state, self.count = at, state, count

    def _take_one(self, data: bytes) -> None:
        """Take any character, or the text's end."""
        at, column = self.at, self.edge
        self.at += 1
        if at < self.end:
            code: i64 = data[at]
            if code > 127:
                code = decode_wide(data, at, self.end)
                self.at, self.was_plain = at + (code & 7), False
                code >>= 3
            assert_within(code, len(self.classes))
            column = i64(self.classes[code])
        cell = i64(self.state) + column * self.states
        self.state = self.moves[cell]
        self.count += i64(self.steps[_step(cell)])
        self.bounds[self.count] = i32(at)
        if len(self.joins) > 0:
            self.joined[self.count] = self.joins[cell]

    def _join(self) -> i64:
        """Take away the ends of the given words that the next word joins, and count the others."""
        bounds, joined, given = self.bounds, self.joined, self.given
        count: i64 = 0
        for index in range(1, given + 1):
            if index == self.count or joined[index + 1] == 0:
                count += 1
                bounds[count] = bounds[index]
        bounds[given] = bounds[count]  # where the next word begins
        return count


def _position(at: i64) -> i64:
    """The same, but the C compiler knows that it is not negative and cannot overflow."""
    return at & 0xFFFFFFFF


def _step(cell: i64) -> i64:
    return STEP_FIELDS * (cell & CELLS - 1)
