"""The first byte, the last byte and the length of each token that merging can make."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.alphabet import Alphabet

UNREACHED: Final = -1

_LONG: Final = 4  # it stands for any greater length too


def token_ends(alphabet: Alphabet, triples: vec[i32]) -> vec[i32]:
    """By id, for the three functions below. Empty if some token stands for two unlike texts."""
    size = max(_highest(triples), _highest(alphabet.byte_ids), _highest(alphabet.character_ids))
    ends = vec[i32]([UNREACHED] * (size + 1))
    for byte in range(i64(256)):
        if (id_ := i64(alphabet.byte_ids[byte])) >= 0:
            if ends[id_] != UNREACHED:
                return vec[i32]()
            ends[id_] = _packed(byte, byte, 1)
    for code in range(len(alphabet.character_ids)):
        if (id_ := i64(alphabet.character_ids[code])) >= 0:
            spelled = chr(code).encode("utf-8", "surrogatepass")
            ends[id_] = _packed(spelled[0], spelled[-1], len(spelled))
    found_more = True
    while found_more:  # a merge may stand before those that make its parts
        found_more = False
        for row in range(0, len(triples), 3):
            left, right = ends[i64(triples[row])], ends[i64(triples[row + 1])]
            if left != UNREACHED and right != UNREACHED:
                length = length_of(left) + length_of(right)
                both = _packed(first_byte(left), last_byte(right), length)
                if ends[merged := i64(triples[row + 2])] == UNREACHED:
                    ends[merged], found_more = both, True
                elif ends[merged] != both:
                    return vec[i32]()
    return ends


def first_byte(ends: i32) -> i64:
    return i64(ends) & 0xFF


def last_byte(ends: i32) -> i64:
    return i64(ends) >> 8 & 0xFF


def length_of(ends: i32) -> i64:
    """In bytes, up to four."""
    return i64(ends) >> 16


def _packed(first: i64, last: i64, length: i64) -> i32:
    return i32(first | last << 8 | min(length, i64(_LONG)) << 16)


def _highest(ids: vec[i32]) -> i64:
    highest: i64 = 0
    for id_ in ids:
        highest = max(highest, i64(id_))
    return highest
