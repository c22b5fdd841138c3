"""Unigram's segmenter: the pieces that spell a word with the highest sum of scores (Viterbi).

A unit is a character, or a byte where the alphabet is of bytes. Among equal sums the path whose
last piece is the longest wins, as in SentencePiece and Hugging Face.

Hugging Face sums each word from zero. SentencePiece keeps one sum of single precision through a
whole text, so its rounding decides between close paths. `single_precision` does the same.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u8, u64

from mmbpe.kernels.alphabet import Alphabet, character_width, code_point
from mmbpe.kernels.buffers import Array, assert_within

# A node of the trie is two cells of a hash table: `(parent << 21 | unit) << 2 | flags`, and its
# id. Its place follows from a hash of its text, so that it can be fetched before its parent is.
_UNIT_BITS: Final = 21
_IS_PIECE: Final = 1
_HAS_CHILDREN: Final = 2
_FREE: Final = -4
_DEEPEST_FETCHED: Final = 4
_SPREAD: Final = 0x2545F4914F6CDD1D

_UNKNOWN: Final = -1  # in place of an id
_UNREACHED: Final = -1e300
_RESTART: Final = 100_000.0  # SentencePiece sets a sum beyond this back to zero
_ROUNDING: Final = 1 / 128  # so this is the most that a unit can move two sums apart
_STRETCH: Final = 2048  # units of a long word that are worked on at a time


@final
class BestPath:
    def __init__(
        self,
        alphabet: Alphabet,
        pieces: bytes,
        bounds: Array,
        scores: Array,
        unknown_score: float,
        single_precision: bool,
    ) -> None:
        """Id k spells `pieces[bounds[k]:bounds[k + 1]]`, or is no piece if that is empty.

        `bounds` is int32 and `scores` float64. A unit that is no piece costs `unknown_score`,
        and `alphabet` says what becomes of it.
        """
        self.alphabet = alphabet
        self.by_byte = len(alphabet.character_ids) == 0
        self.unknown_score = unknown_score
        self.single_precision = single_precision
        self.total = 0.0  # with single precision: the sum of the text so far
        self.is_sure = True  # whether the last word has the same path after any text
        self.shift: i64 = 0
        self.nodes = vec[i64]()
        self.fetched: i64 = 0  # keeps the compiler from dropping `_fetch_nodes`
        # By unit of the stretch under way: its code and its first byte; and of the best path that
        # ends before it, the sum, the last id and the unit where that starts.
        self.codes = vec[i32]()
        self.starts = vec[i32]()
        self.sums = vec[float]([])
        self.last_ids = vec[i32]()
        self.origins = vec[i32]()
        self.is_close = vec[u8]()  # and whether rounding could make another path the best
        self._widen(_STRETCH)
        edges, by_id = vec[i32](bounds), vec[float](scores)
        self.scores = by_id
        self.widest_score = abs(unknown_score)
        for id_ in range(len(by_id)):
            if edges[id_] < edges[id_ + 1]:
                self.widest_score = max(self.widest_score, abs(by_id[id_]))
        bits: i64 = 4
        while 1 << bits < 3 * len(by_id):
            bits += 1
        while not self._build(pieces, edges, bits):
            bits += 1

    def segment(self, data: bytes, start: i64, end: i64, out: vec[i32], size: i64) -> i64:
        """Write the ids of `data[start:end]` at `out[size:]`, and return the new size."""
        return self._segment(data, start, end, out, size, False)

    def segment_in_text(self, data: bytes, start: i64, end: i64, out: vec[i32], size: i64) -> i64:
        """As `segment`, for the text's next word."""
        return self._segment(data, start, end, out, size, self.single_precision)

    def may_restart_within(self, length: i64) -> bool:
        return abs(self.total) + self.widest_score * float(length + 1) > _RESTART

    def pass_over(self, id_: i64) -> None:
        """Add an id of the text's next word, which was sure, to the sum."""
        self.total = _single(self.total + self.scores[id_])

    def _segment(
        self, data: bytes, start: i64, end: i64, out: vec[i32], size: i64, rounds: bool
    ) -> i64:
        self.is_sure = True
        total = self.total if rounds else 0.0
        most: i64 = _STRETCH
        while start < end:
            units = self._read(data, start, end, most)
            settled = self._find_paths(units, total, i64(self.starts[units]) == end, rounds)
            if settled == 0:
                most *= 4
                continue
            size = self._write_path(data, settled, out, size)
            total, start = self.sums[settled], i64(self.starts[settled])
        if rounds:
            self.total = total
        if len(self.codes) > _STRETCH + 2:
            self._widen(_STRETCH)
        return size

    def _build(self, pieces: bytes, edges: vec[i32], bits: i64) -> bool:
        """False if a table of this size would be too full."""
        root = i64(2) << bits
        self.shift = 64 - bits
        nodes = self.nodes = vec[i64]([_FREE] * root)
        room = root * 5 // 16
        for id_ in range(len(edges) - 1):
            node, digest = root, u64(0)
            for unit in range(self._read_all(pieces, i64(edges[id_]), i64(edges[id_ + 1]))):
                if node < root:
                    nodes[node] |= _HAS_CHILDREN
                key = node << _UNIT_BITS | i64(self.codes[unit])
                digest = _longer(digest, self.codes[unit])
                node = _cell_of(nodes, _home(digest, self.shift), key)
                if nodes[node] == _FREE:
                    nodes[node] = key << 2
                    room -= 1
                    if room == 0:
                        return False
            if node < root:
                nodes[node] |= _IS_PIECE
                nodes[node + 1] = id_
        return True

    def _read_all(self, data: bytes, start: i64, end: i64) -> i64:
        return self._read(data, start, end, max(end - start, i64(1)))

    def _read(self, data: bytes, start: i64, end: i64, most: i64) -> i64:
        """Fill `codes` and `starts` with at most so many units, and count them."""
        if len(self.codes) < most + 2:
            self._widen(most)
        codes, starts, sums, by_byte = self.codes, self.starts, self.sums, self.by_byte
        units: i64 = 0
        while start < end and units < most:
            code = i64(data[start])
            starts[units] = i32(start)
            if code < 0x80 or by_byte:
                start += 1
            else:
                width = character_width(code)
                code = code_point(data, start, width)
                start += width
            codes[units] = i32(code)
            units += 1
            sums[units] = _UNREACHED
        starts[units] = i32(start)
        return units

    def _find_paths(self, units: i64, total: float, ends_word: bool, rounds: bool) -> i64:
        """The last unit that every path passes, whatever follows, or 0."""
        nodes, scores, shift = self.nodes, self.scores, self.shift
        codes, sums, last_ids, origins = self.codes, self.sums, self.last_ids, self.origins
        is_plain = not self.single_precision
        self._fetch_nodes(units)
        sums[0] = total
        settled: i64 = 0
        reach: i64 = 0  # of the pieces so far, and of those that may go on past the stretch
        for origin in range(units):
            if reach == origin and not ends_word and last_ids[origin] != _UNKNOWN:
                settled = origin
            before = sums[origin]
            if rounds and abs(before) > _RESTART:
                for unit in range(origin, reach + 1):
                    if sums[unit] > _UNREACHED:
                        sums[unit] = _single(sums[unit] - before)
                before = 0.0
            node, digest, unit, is_known = len(nodes), u64(0), origin, False
            while True:
                assert_within(unit, len(codes))
                digest = _longer(digest, codes[unit])
                node = _cell_of(nodes, _home(digest, shift), node << _UNIT_BITS | i64(codes[unit]))
                flags = nodes[node]
                unit += 1
                if flags & _IS_PIECE:
                    is_known = is_known or unit == origin + 1
                    reach = max(reach, unit)
                    id_ = nodes[node + 1]
                    assert_within(id_, len(scores))
                    assert_within(unit, len(sums))
                    candidate = before + scores[id_]
                    if not is_plain:
                        self._offer(origin, unit, id_, candidate, rounds)
                    elif candidate > sums[unit]:
                        sums[unit], last_ids[unit], origins[unit] = candidate, i32(id_), i32(origin)
                if not flags & _HAS_CHILDREN:
                    break
                if unit == units:
                    reach = units
                    break
            if not is_known:
                reach = max(reach, origin + 1)
                self._offer(origin, origin + 1, _UNKNOWN, before + self.unknown_score, rounds)
        return units if ends_word else settled

    def _fetch_nodes(self, units: i64) -> None:
        """Bring the likely nodes into the processor's cache, with the misses overlapping."""
        nodes, codes, shift, fetched = self.nodes, self.codes, self.shift, self.fetched
        for origin in range(units - 1):
            digest = _longer(u64(0), codes[origin])
            for unit in range(origin + 1, origin + _DEEPEST_FETCHED):
                digest = _longer(digest, codes[min(unit, units - 1)])
                home = _home(digest, shift)
                assert_within(home, len(nodes))
                fetched ^= nodes[home] if unit < units else i64(0)
        self.fetched = fetched

    def _offer(self, origin: i64, unit: i64, id_: i64, total: float, rounds: bool) -> None:
        if rounds:
            total = _single(total)
        elif self.single_precision:
            lead, doubt = total - self.sums[unit], _ROUNDING * float(unit + 1)
            if lead > -doubt:
                self.is_close[unit] = u8(lead < doubt)
        if total > self.sums[unit]:
            self.sums[unit] = total
            self.last_ids[unit], self.origins[unit] = i32(id_), i32(origin)

    def _write_path(self, data: bytes, last: i64, out: vec[i32], size: i64) -> i64:
        starts, last_ids, origins = self.starts, self.last_ids, self.origins
        following = self.codes  # which have served
        unit = last
        while unit > 0:
            if self.single_precision and (self.is_close[unit] or last_ids[unit] == _UNKNOWN):
                self.is_sure = False
            following[i64(origins[unit])] = i32(unit)
            unit = i64(origins[unit])
        while unit < last:
            first, unit = unit, i64(following[unit])
            if last_ids[unit] != _UNKNOWN:
                out[size] = last_ids[unit]
                size += 1
                continue
            while unit < last and last_ids[i64(following[unit])] == _UNKNOWN:
                unit += 1
            size = self.alphabet.spell(data, i64(starts[first]), i64(starts[unit]), out, size)
        return size

    def _widen(self, units: i64) -> None:
        self.codes = vec[i32]([0] * (units + 2))
        self.starts = vec[i32]([0] * (units + 2))
        self.sums = vec[float]([0.0] * (units + 2))
        self.last_ids = vec[i32]([0] * (units + 2))
        self.origins = vec[i32]([0] * (units + 2))
        self.is_close = vec[u8]([0] * (units + 2))


def _single(value: float) -> float:
    """Rounded to single precision, ties to even, by Veltkamp's splitting."""
    scaled = value * 536870912.0 + value  # 2 ** 29
    return scaled - (scaled - value)


def _longer(digest: u64, code: i32) -> u64:
    return ((digest ^ digest >> 29) + u64(code) + 1) * u64(_SPREAD)


def _home(digest: u64, shift: i64) -> i64:
    return i64(digest >> u64(shift)) << 1


def _cell_of(nodes: vec[i64], cell: i64, key: i64) -> i64:
    """Where the node is, from `cell` on, or else the free cell where it would be."""
    while True:
        assert_within(cell, len(nodes))
        if nodes[cell] >> 2 == key or nodes[cell] == _FREE:
            return cell
        cell = cell + 2 & len(nodes) - 1
