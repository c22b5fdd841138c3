"""Turns a word's bytes into the token ids that merging starts from."""

from typing import final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, first_of
from mmbpe.kernels.pairs import BREAK


@final
class Alphabet:
    def __init__(
        self, byte_ids: Array, character_ids: Array, unknown_id: i64, fuse_unknown: bool
    ) -> None:
        """The ids, as int32 and -1 for none, of each byte and each code point.

        With no `character_ids` the unit is the byte. Otherwise a character without an id falls
        back to its bytes. What is left becomes `unknown_id`, or is dropped if that is -1.
        """
        self.byte_ids = vec[i32](byte_ids)
        self.character_ids = vec[i32](character_ids)
        self.unknown_id = unknown_id
        self.fuse_unknown = fuse_unknown
        self.dropped: i64 = 0  # bytes so far that no id stands for

    def is_all_bytes(self) -> bool:
        """Whether every word is spelled with one id for each of its bytes."""
        return len(self.character_ids) == 0 and i32(-1) not in self.byte_ids

    def spell(self, data: bytes, start: i64, end: i64, symbols: vec[i32], size: i64) -> i64:
        """Write the ids of `data[start:end]` at `symbols[size:]`, and return the new size."""
        byte_ids = self.byte_ids
        if len(self.character_ids) == 0:
            written = size
            missing: i32 = 0
            for position in range(start, end):
                symbol = byte_ids[i64(data[position])]
                symbols[written] = symbol
                missing |= symbol
                written += 1
            if missing >= 0:
                return written
        return self._spell_with_fallback(data, start, end, symbols, size)

    def spell_words(self, data: bytes, bounds: Array) -> vec[i32]:
        """The words `data[bounds[k]:bounds[k + 1]]` as a stream of symbols. `bounds` is int32."""
        edges = vec[i32](bounds)
        symbols = vec[i32]([0] * (len(data) + len(edges) - 1))
        if self.is_all_bytes():
            return _spell_bytes(data, edges, self.byte_ids, symbols)
        size: i64 = 0
        for word in range(len(edges) - 1):
            size = self.spell(data, i64(edges[word]), i64(edges[word + 1]), symbols, size)
            symbols[size] = BREAK
            size += 1
        return symbols if size == len(symbols) else first_of(symbols, size)

    def _spell_with_fallback(
        self, data: bytes, start: i64, end: i64, symbols: vec[i32], size: i64
    ) -> i64:
        characters = len(self.character_ids)
        after_unknown = False
        while start < end:
            width: i64 = 1
            if characters > 0:
                width = min(character_width(i64(data[start])), end - start)
                code = code_point(data, start, width)
                if code < characters and self.character_ids[code] >= 0:
                    symbols[size] = self.character_ids[code]
                    size += 1
                    start += width
                    after_unknown = False
                    continue
            missing: i32 = 0
            for offset in range(width):
                symbols[size + offset] = self.byte_ids[i64(data[start + offset])]
                missing |= symbols[size + offset]
            if missing >= 0:
                size += width
            else:
                self.dropped += width
                if self.unknown_id >= 0 and not (after_unknown and self.fuse_unknown):
                    symbols[size] = i32(self.unknown_id)
                    size += 1
            after_unknown = missing < 0
            start += width
        return size


def _spell_bytes(data: bytes, edges: vec[i32], byte_ids: vec[i32], symbols: vec[i32]) -> vec[i32]:
    """The breaks go first, so that one loop does all words and none of their ends is a branch."""
    assert len(byte_ids) == 256
    for word in range(len(edges) - 1):
        symbols[i64(edges[word + 1]) + word] = BREAK
    padded = data + b"\0"
    source: i64 = 0
    for position in range(len(symbols)):
        held = symbols[position]
        symbols[position] = byte_ids[i64(padded[source]) & 255] | held
        source += 1 + i64(held)
    return symbols


def character_width(lead: i64) -> i64:
    """How many bytes of UTF-8 the character has that begins with the byte `lead`."""
    return 1 + i64(lead >= 0xC0) + i64(lead >= 0xE0) + i64(lead >= 0xF0)


def code_point(data: bytes, start: i64, width: i64) -> i64:
    code = i64(data[start])
    if width > 1:
        code &= 0x7F >> width
        for position in range(start + 1, start + width):
            code = code << 6 | i64(data[position]) & 0x3F
    return code


def count_characters(data: bytes, bounds: Array, counts: Array) -> vec[i64]:
    """How often each code point stands in words that occur `counts` (int64) times each.

    The result may end before the last code point.
    """
    edges = vec[i32](bounds)
    weights = vec[i64](counts)
    highest_byte: i64 = 0
    for position in range(len(data)):
        highest_byte = max(highest_byte, i64(data[position]))
    totals = vec[i64]([0] * (0x10000 if highest_byte < 0xF0 else 0x110000))
    for word in range(len(weights)):
        start = i64(edges[word])
        while start < i64(edges[word + 1]):
            width = character_width(i64(data[start]))
            totals[code_point(data, start, width)] += weights[word]
            start += width
    return totals
